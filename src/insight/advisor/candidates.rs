//! The keys that are worth rating.

use std::collections::BTreeMap;

use super::facts::Facts;
use crate::cluster::traffic::samples::by_shape;
use crate::cluster::traffic::shape::equalities;
use crate::core::key::KeyPattern;
use crate::core::wire::{Builder, Doc, DocBuf, Value, ValueBuf};
use crate::insight::sampling::histogram::value_at;

const FIELDS_MAX: usize = 5;
const PAIRS_MAX: usize = 4;

pub fn propose(facts: &Facts) -> Vec<KeyPattern> {
    let shapes = by_shape(facts.operations.iter().map(|operation| &operation.sample));
    let mut weights: BTreeMap<&str, f64> = BTreeMap::new();
    for share in &shapes {
        let clauses = [share.shape.filter()].into_iter().chain(share.shape.filter().array("$and").docs());
        names(clauses).for_each(|path| *weights.entry(path).or_default() += share.weight);
    }
    // An index suggests queries on its first field, even if none was sampled.
    let indexed = facts.indexes.iter().filter_map(|index| names(index.doc().doc("key")).next());
    indexed.for_each(|path| *weights.entry(path).or_default() += 0.5);
    let is_in_data =
        |path: &str| facts.documents.iter().any(|document| value_at(document.doc(), path) != Value::NULL);
    let mut fields: Vec<_> = weights.into_iter().filter(|(path, _)| is_in_data(path)).collect();
    fields.sort_by(|a, b| b.1.total_cmp(&a.1));

    let mut keys = Vec::from_iter(facts.present.iter().map(|present| present.doc().to_buf()));
    for path in fields.iter().take(FIELDS_MAX).map(|(path, _)| *path).chain(["_id"]) {
        keys.extend([
            key(&[(path, true)]),
            key(&[(path, false)]),
            key(&[(path, false), ("_id", false)]),
            key(&[(path, false), ("_id", true)]),
        ]);
    }
    for share in shapes.iter().take(PAIRS_MAX) {
        let (filter, sort) = (share.shape.filter(), share.shape.0.doc().doc("sort"));
        for (first, _) in
            equalities(filter).into_iter().take(2).filter(|(path, _)| *path != "_id" && is_in_data(path))
        {
            let second =
                names([filter].into_iter().chain(sort)).find(|path| *path != first && is_in_data(path));
            keys.extend(second.map(|second| key(&[(first, false), (second, false)])));
        }
    }
    let mut patterns: Vec<KeyPattern> = Vec::new();
    for pattern in keys.iter().filter_map(|key| KeyPattern::parse(key.doc()).ok()) {
        if !patterns.contains(&pattern) {
            patterns.push(pattern);
        }
    }
    patterns
}

fn names<'a>(docs: impl IntoIterator<Item = Doc<'a>>) -> impl Iterator<Item = &'a str> {
    docs.into_iter()
        .flatten()
        .filter_map(|field| str::from_utf8(field.name).ok())
        .filter(|name| !name.starts_with('$'))
}

fn key(fields: &[(&str, bool)]) -> DocBuf {
    let mut key = Builder::new();
    for (path, is_hashed) in fields {
        key.put(path, if *is_hashed { ValueBuf::new("hashed") } else { ValueBuf::new(1) });
    }
    key.finish()
}
