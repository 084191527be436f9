//! `find`.

use super::hint::ordering_index;
use super::planner::{Targets, optional_count};
use super::{Forward, Plan, Planner, Scatter};
use super::{Lifetime, MergeSpec, OWNED, SLICE, SORT_KEY, Slice};
use crate::core::error::{Error, Result};
use crate::core::key::{KeyPattern, compare, equality};
use crate::core::routing::{Location, Namespace};
use crate::core::wire::{Builder, Doc, DocBuf, Element, Value, kind};

/// mongod's default for the number of documents in a first batch.
pub const FIRST_BATCH: u64 = 101;

/// The fields of a scattered `find` that don't go to the shards as they are.
const OURS: [&str; 8] =
    ["filter", "projection", "skip", "limit", "batchSize", "singleBatch", "allowPartialResults", SLICE];

impl<'a> Planner<'a, '_> {
    // Kept out of line, this hot path spans fewer pages of code than it would among the other commands.
    #[inline(never)]
    pub(super) fn find(&mut self) -> Result<Plan<'a>> {
        let namespace = self.namespace()?;
        if let Some(slice) = self.option(SLICE)? {
            return self.find_slice(namespace, Slice::parse(slice)?);
        }
        if self.is_view_over_shards(&namespace)? {
            return self.find_on_view(namespace);
        }
        let Location::Sharded(collection) = self.locate(&namespace)? else {
            let shard = self.whole(&namespace)?;
            let lifetime =
                if self.command.body.flag("tailable") { Lifetime::Tailing } else { Lifetime::Finite };
            return Ok(Plan::Forward(Forward { lifetime, ..self.forward(shard, false) }));
        };
        let filter = self.option("filter")?.unwrap_or(Doc::EMPTY);
        let targets = self.target(collection, filter, self.option("collation")?);
        // Only a merge can leave out a shard that is down. A snapshot needs that shard's time, so it can't.
        let may_leave_out = self.command.body.flag("allowPartialResults") && !self.is_snapshot_read();
        match targets.shards.only().filter(|_| !may_leave_out) {
            Some(shard) => Ok(Plan::Forward(self.forward(shard, false))),
            None => self.scatter_find(namespace, &targets, filter).map(Plan::Scatter),
        }
    }

    /// Each shard gets what it would for the whole `find`, with its ownership filter.
    #[cold]
    fn find_slice(&mut self, namespace: Namespace, slice: Slice) -> Result<Plan<'a>> {
        let Location::Sharded(collection) = self.locate(&namespace)? else { return Err(Slice::outdated()) };
        let filter = self.option("filter")?.unwrap_or(Doc::EMPTY);
        let targets = self.target(collection, filter, self.option("collation")?);
        let mut scatter = self.scatter_find(namespace, &targets, filter)?;
        slice.cut(collection, &mut scatter.parts).and(Ok(Plan::Scatter(scatter)))
    }

    fn scatter_find(&self, namespace: Namespace, targets: &Targets, filter: Doc) -> Result<Scatter> {
        let body = self.command.body;
        let skip = optional_count(body, "skip")?.unwrap_or(0);
        let limit = optional_count(body, "limit")?.filter(|&limit| limit > 0);
        let first_batch = optional_count(body, "batchSize")?.unwrap_or(FIRST_BATCH);
        let projection = self.option("projection")?;
        let picks =
            (limit.is_some() || skip > 0 || body.flag("singleBatch")) && equality(filter, "_id").is_none();
        let index = match targets.shards.len() {
            1 => None,
            _ => ordering_index(self.command, body, filter, picks)?,
        };
        let (descending, mut projection) =
            merge_order(self.option("sort")?, index.is_some(), filter, projection);
        let is_by_distance = is_near(filter) && directions(self.option("sort")?).is_empty();
        if is_by_distance && body.flag("returnKey") {
            return Err(Error::unsupported(
                "returnKey hides the distances that $near is merged by; leave it out",
            ));
        }
        // mongod refuses `$expr` beside a positional projection, so the shards only mark what they own.
        let mut marks =
            targets.collection.record.may_have_orphans && is_positional(projection.as_ref().map(DocBuf::doc));
        // `returnKey` overrides every field of a projection but a sort key, and would lose the mark.
        if marks && body.flag("returnKey") {
            let kept = projection.iter().flat_map(DocBuf::doc).filter(|field| !field.name.ends_with(b".$"));
            let mut fields = Builder::new();
            kept.for_each(|field| _ = fields.put(field.name, field.value));
            (projection, marks) = (Some(fields.finish()), false);
        }
        // Any one shard may hold all that is skipped and all that is kept.
        let from_each = |count: u64| count.saturating_add(skip).min(i64::MAX as u64) as i64;
        let mut shared = body.without(&OURS);
        shared.put("limit", limit.filter(|_| !marks).map(from_each));
        shared.put("batchSize", if first_batch == 0 { 0 } else { from_each(first_batch) });
        let part = |shard| {
            let mut part = shared.clone();
            if let Some(fields) = projection.as_mut().filter(|_| marks) {
                *fields = fields.doc().with(OWNED, targets.collection.ownership(shard, targets.is_simple)?);
                part.put("filter", filter);
            } else {
                part.put("filter", targets.filter_for(shard, filter)?);
            }
            Ok((shard, part.put("projection", &projection).finish()))
        };
        Ok(Scatter {
            namespace,
            parts: targets.shards.iter().map(part).collect::<Result<_>>()?,
            merge: MergeSpec { descending, index, skip, limit, needs_rework: marks || is_by_distance },
            first_batch: first_batch as usize,
            is_single_batch: body.flag("singleBatch"),
            allows_partial: body.flag("allowPartialResults"),
        })
    }
}

/// Whether the proxy can do the ownership filter's work on what a shard gives for this `find`. Each
/// document must show its key, and none that is dropped may have used up a limit.
pub fn can_be_filtered_by_proxy(find: Doc, pattern: &KeyPattern) -> bool {
    let projection = find.doc("projection").unwrap_or(Doc::EMPTY);
    !find.has("limit")
        && !find.has("returnKey")
        && pattern.fields().iter().all(|field| shows(projection, field.path.as_bytes()))
}

/// Whether a projection surely leaves the value at `path` as it is.
fn shows(projection: Doc, path: &[u8]) -> bool {
    fn steps(path: &[u8]) -> impl Iterator<Item = &[u8]> {
        path.split(|&byte| byte == b'.')
    }
    let switch = |field: &Element| field.value.as_bool().or(field.value.as_int().map(|number| number != 0));
    let fields = || projection.iter().filter(|field| field.name != SORT_KEY.as_bytes());
    let mut related = fields().filter(|field| steps(field.name).next() == steps(path).next()).peekable();
    if related.peek().is_none() {
        return path.starts_with(b"_id.")
            || path == b"_id"
            || fields().all(|field| switch(&field) == Some(false));
    }
    let covers = |name| path.strip_prefix(name).is_some_and(|rest| matches!(rest, [] | [b'.', ..]));
    related.all(|field| covers(field.name) && switch(&field) == Some(true))
}

/// Per sort field, whether it descends. The shards reject a malformed sort.
pub fn directions(sort: Option<Doc>) -> Vec<bool> {
    let fields = sort.unwrap_or(Doc::EMPTY).iter().filter(|field| field.name != b"$natural");
    // Every `$meta` sort, such as by text score, descends.
    fields.map(|field| field.value.as_doc().is_some() || compare(field.value, ZERO).is_lt()).collect()
}

const ZERO: Value = Value { kind: kind::INT32, bytes: &[0; 4] };

/// The directions to merge by, and a projection that also gives each document's sort key.
pub fn merge_order(
    sort: Option<Doc>,
    is_by_index: bool,
    filter: Doc,
    projection: Option<Doc>,
) -> (Vec<bool>, Option<DocBuf>) {
    let (descending, meta) = match directions(sort) {
        descending if !descending.is_empty() => (descending, "sortKey"),
        _ if is_near(filter) => (vec![false], "geoNearDistance"),
        _ if is_by_index => (vec![false], "indexKey"),
        none => return (none, projection.map(Doc::to_buf)),
    };
    (descending, Some(projection.unwrap_or(Doc::EMPTY).with(SORT_KEY, raw! { "$meta" => meta })))
}

pub fn is_positional(projection: Option<Doc>) -> bool {
    projection.is_some_and(|fields| fields.iter().any(|field| field.name.ends_with(b".$")))
}

/// Whether the filter has `$near` or one of its variants, and so sorts by distance.
pub fn is_near(filter: Doc) -> bool {
    filter.iter().any(|field| match field.name {
        b"$and" => field.value.as_array().is_some_and(|clauses| clauses.docs().any(is_near)),
        _ => field
            .value
            .as_doc()
            .is_some_and(|test| ["$near", "$nearSphere", "$geoNear"].iter().any(|name| test.has(name))),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::routing::fixture::json;

    #[test]
    fn only_a_find_that_shows_the_whole_key_and_has_no_limit_is_sifted() {
        let is_filtered_by_proxy = |key, find: &str| {
            can_be_filtered_by_proxy(json(find).doc(), &KeyPattern::parse(json(key).doc()).unwrap())
        };
        let (k, dotted, id) = (r#"{"k": 1}"#, r#"{"a.b": 1, "k": "hashed"}"#, r#"{"_id": 1}"#);
        for (key, projection, expected) in [
            (k, "{}", true),
            (k, r#"{"k": true, "v": "$w"}"#, true),
            (k, r#"{"kk": 0, "_id": false, "_shardgateSortKey": {"$meta": "sortKey"}}"#, true),
            (k, r#"{"kk": 1}"#, false),
            (k, r#"{"_id": 1}"#, false),
            (k, r#"{"_id": 0, "v": "$k"}"#, false),
            (k, r#"{"k": 0}"#, false),
            (k, r#"{"k": "$v"}"#, false),
            (k, r#"{"k": {"x": 1}}"#, false),
            (k, r#"{"k.x": 1}"#, false),
            (k, r#"{"k.x": 0}"#, false),
            (dotted, r#"{"a": 1, "k": 1}"#, true),
            (dotted, r#"{"a.b": 1.0, "k": 1}"#, true),
            (dotted, r#"{"a.b": 1}"#, false),
            (dotted, r#"{"a.bc": 1, "k": 1}"#, false),
            (dotted, r#"{"a": 0}"#, false),
            (id, r#"{"v": 1}"#, true),
            (id, r#"{"v": 1, "_id": 0}"#, false),
        ] {
            assert_eq!(
                is_filtered_by_proxy(key, &format!(r#"{{"projection": {projection}}}"#)),
                expected,
                "{key} {projection}"
            );
        }
        assert!(
            !is_filtered_by_proxy(k, r#"{"limit": 500}"#)
                && !is_filtered_by_proxy(k, r#"{"returnKey": true}"#)
        );
    }
}
