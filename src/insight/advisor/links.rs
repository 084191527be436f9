//! Finds the fields by which an application ties two collections together, in its joins and its transactions.

use std::collections::{BTreeMap, BTreeSet};

use super::facts::{Facts, Operation};
use super::rating::Rating;
use crate::cluster::traffic::shape::equalities;
use crate::core::key::hash;
use crate::core::wire::Value;
use crate::insight::sampling::histogram::value_at;

/// A link needs this many samples.
const SAMPLES_MIN: usize = 10;
/// Two fields are linked if they are equal in this share of the transactions that write both collections.
const AGREEMENT_MIN: f64 = 0.75;

/// A collection, by its position, and one of its fields.
pub type End = (usize, String);

pub struct Link {
    pub ends: [End; 2],
    /// About how many joins or transactions it stands for.
    pub weight: f64,
    pub is_by_join: bool,
}

/// For each transaction, its weight, and the hashes of the values that it wrote under each path.
type Written<'a> = BTreeMap<i64, (f64, BTreeSet<(&'a str, i64)>)>;

/// The strongest first. Each collection comes with its rated keys.
pub fn among(all: &[(Facts, Vec<Rating>)]) -> Vec<Link> {
    let mut sums: BTreeMap<([End; 2], bool), (usize, f64)> = BTreeMap::new();
    let mut add = |mut ends: [End; 2], is_by_join, weight| {
        ends.sort();
        let (count, sum) = sums.entry((ends, is_by_join)).or_default();
        (*count, *sum) = (*count + 1, *sum + weight);
    };
    let written = Vec::from_iter(all.iter().map(|(facts, keys)| written(facts, keys)));
    let mut shared: BTreeMap<[usize; 2], usize> = BTreeMap::new();
    for (at, (facts, _)) in all.iter().enumerate() {
        for sample in facts.operations.iter().map(|own| &own.sample) {
            let Some((name, local, foreign)) = sample.shape.join() else { continue };
            if let Some(other) = all
                .iter()
                .position(|(own, _)| own.namespace.collection() == name)
                .filter(|other| *other != at)
            {
                add([(other, local.to_owned()), (at, foreign.to_owned())], true, sample.weight);
            }
        }
        for (other, theirs) in written.iter().enumerate().skip(at + 1) {
            for ((weight, own), (_, theirs)) in
                written[at].iter().filter_map(|(id, own)| Some((own, theirs.get(id)?)))
            {
                *shared.entry([at, other]).or_default() += 1;
                let equal = own
                    .iter()
                    .flat_map(|a| theirs.iter().filter(move |b| a.1 == b.1).map(move |b| (a.0, b.0)));
                for (a, b) in BTreeSet::from_iter(equal) {
                    add([(at, a.to_owned()), (other, b.to_owned())], false, *weight);
                }
            }
        }
    }
    let is_firm = |(ends, is_by_join): &([End; 2], bool), count: usize| {
        let all = shared.get(&[ends[0].0, ends[1].0]).copied().unwrap_or(0);
        count >= SAMPLES_MIN && (*is_by_join || count as f64 >= AGREEMENT_MIN * all as f64)
    };
    let firm = sums.into_iter().filter(|(link, (count, _))| is_firm(link, *count));
    let mut links =
        Vec::from_iter(firm.map(|((ends, is_by_join), (_, weight))| Link { ends, weight, is_by_join }));
    links.sort_by(|a, b| b.weight.total_cmp(&a.weight));
    links
}

fn written<'a>(facts: &'a Facts, keys: &'a [Rating]) -> Written<'a> {
    let paths = BTreeSet::from_iter(keys.iter().map(|key| key.pattern.fields()[0].path.as_str()));
    let mut written = Written::new();
    for Operation { sample, document } in &facts.operations {
        let Some(id) = sample.transaction else { continue };
        let (_, values) = written.entry(id).or_insert((sample.weight, BTreeSet::new()));
        let stored =
            document.iter().flat_map(|own| paths.iter().map(|path| (*path, value_at(own.doc(), path))));
        values.extend(
            stored.filter(|(_, value)| *value != Value::NULL).map(|(path, value)| (path, hash(value))),
        );
        values.extend(
            equalities(sample.shape.filter())
                .into_iter()
                .map(|(path, _)| path)
                .zip(sample.digests.iter().copied()),
        );
    }
    written
}
