//! `find`.

use super::planner::{Targets, optional_count};
use super::{Forward, Plan, Planner, Scatter};
use crate::cursor::{Lifetime, MergeSpec, SORT_KEY};
use crate::error::{Error, Result};
use crate::key::compare;
use crate::routing::{Location, Namespace};
use crate::wire::{Doc, DocBuf, Value, kind};

/// mongod's default.
pub const FIRST_BATCH: u64 = 101;

impl<'a> Planner<'a, '_> {
    pub(super) fn find(&mut self) -> Result<Plan<'a>> {
        let namespace = self.namespace()?;
        let Location::Sharded(collection) = self.locate(&namespace)? else {
            let shard = self.whole(&namespace)?;
            let lifetime =
                if self.command.body.flag("tailable") { Lifetime::Tailing } else { Lifetime::Finite };
            return Ok(Plan::Forward(Forward { lifetime, ..self.forward(shard, false) }));
        };
        let filter = self.option("filter")?.unwrap_or(Doc::EMPTY);
        let targets = self.target(collection, filter, self.option("collation")?);
        match targets.shards.only() {
            Some(shard) => Ok(Plan::Forward(self.forward(shard, false))),
            None => self.scatter_find(namespace, &targets, filter),
        }
    }

    fn scatter_find(&self, namespace: Namespace, targets: &Targets, filter: Doc) -> Result<Plan<'a>> {
        let body = self.command.body;
        let skip = optional_count(body, "skip")?.unwrap_or(0);
        let limit = optional_count(body, "limit")?.filter(|&limit| limit > 0);
        let first_batch = optional_count(body, "batchSize")?.unwrap_or(FIRST_BATCH);
        let descending = directions(self.option("sort")?);
        if descending.is_empty() && is_near(filter) {
            return Err(Error::unsupported(
                "$near is not supported across shards; add the shard key or a sort",
            ));
        }
        let projection = self.option("projection")?;
        let projection =
            if descending.is_empty() { projection.map(Doc::to_buf) } else { Some(with_sort_key(projection)) };
        // Any one shard may hold all that is skipped and all that is kept.
        let from_each = |count: u64| count.saturating_add(skip).min(i64::MAX as u64) as i64;
        let mut shared = body.without(&[
            "filter",
            "projection",
            "skip",
            "limit",
            "batchSize",
            "singleBatch",
            "allowPartialResults",
        ]);
        shared.put("projection", projection).put("limit", limit.map(from_each));
        shared.put("batchSize", if first_batch == 0 { 0 } else { from_each(first_batch) });
        let part =
            |shard| Ok((shard, shared.clone().put("filter", targets.filter_for(shard, filter)?).finish()));
        Ok(Plan::Scatter(Scatter {
            namespace,
            parts: targets.shards.iter().map(part).collect::<Result<_>>()?,
            merge: MergeSpec { descending, skip, limit },
            first_batch: first_batch as usize,
            is_single_batch: body.flag("singleBatch"),
            allows_partial: body.flag("allowPartialResults"),
        }))
    }
}

/// Per sort field, whether it descends. The shards reject a malformed sort.
pub fn directions(sort: Option<Doc>) -> Vec<bool> {
    let fields = sort.unwrap_or(Doc::EMPTY).iter().filter(|field| field.name != b"$natural");
    // Every `$meta` sort, such as by text score, descends.
    fields.map(|field| field.value.as_doc().is_some() || compare(field.value, ZERO).is_lt()).collect()
}

const ZERO: Value = Value { kind: kind::INT32, bytes: &[0; 4] };

pub fn with_sort_key(projection: Option<Doc>) -> DocBuf {
    projection.unwrap_or(Doc::EMPTY).with(SORT_KEY, raw! { "$meta" => "sortKey" })
}

/// Such a filter sorts by distance.
pub fn is_near(filter: Doc) -> bool {
    filter.iter().any(|field| match field.name {
        b"$and" => field.value.as_array().is_some_and(|clauses| clauses.docs().any(is_near)),
        _ => field
            .value
            .as_doc()
            .is_some_and(|test| ["$near", "$nearSphere", "$geoNear"].iter().any(|name| test.has(name))),
    })
}
