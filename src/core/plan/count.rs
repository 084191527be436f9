//! `count`.

use bson::oid::ObjectId;

use super::planner::{optional_count, optional_number};
use super::{Plan, Planner};
use crate::core::error::Result;
use crate::core::routing::{Location, Namespace, ShardId};
use crate::core::wire::{Doc, DocBuf};

/// A count in which each shard counts its part, and the proxy adds them up.
#[derive(Debug)]
pub struct Count {
    pub namespace: Namespace,
    pub parts: Vec<(ShardId, DocBuf)>,
    pub skip: u64,
    pub limit: Option<u64>,
    /// A count from metadata can't be filtered, so the orphans in these ranges are subtracted. Each entry has
    /// the shard, the range's id, and the number of documents that the range began with.
    pub orphaned: Vec<(ShardId, ObjectId, i64)>,
    /// For a pipeline: the document that the count goes into, and under which name.
    pub row: Option<(DocBuf, String)>,
}

impl<'a> Planner<'a, '_> {
    pub(super) fn count(&mut self) -> Result<Plan<'a>> {
        let namespace = self.namespace()?;
        if self.is_view_over_shards(&namespace)? {
            return self.count_on_view(namespace);
        }
        let Location::Sharded(collection) = self.locate(&namespace)? else {
            return self.on_one_shard(&[namespace], false);
        };
        let body = self.command.body;
        let query = self.option("query")?.unwrap_or(Doc::EMPTY);
        let targets = self.target(collection, query, self.option("collation")?);
        if let Some(shard) = targets.shards.only() {
            return Ok(Plan::Forward(self.forward(shard, false)));
        }
        let skip = optional_count(body, "skip")?.unwrap_or(0);
        let limit = optional_number(body, "limit")?.map(i64::unsigned_abs).filter(|&limit| limit > 0);
        let is_estimate = query.is_empty() && !body.has("hint");
        let part = |shard| {
            let mut part = body.without(&["query", "skip", "limit"]);
            if !is_estimate {
                part.put("query", targets.filter_for(shard, query)?);
                part.put("limit", limit.map(|limit| limit.saturating_add(skip).min(i64::MAX as u64) as i64));
            }
            Ok((shard, part.finish()))
        };
        let orphaned = collection
            .record
            .orphaned
            .iter()
            .filter(|orphaned| is_estimate && targets.shards.contains(orphaned.shard));
        Ok(Plan::Count(Count {
            namespace,
            parts: targets.shards.iter().map(part).collect::<Result<_>>()?,
            skip,
            limit,
            orphaned: orphaned.map(|orphaned| (orphaned.shard, orphaned.id, orphaned.documents)).collect(),
            row: None,
        }))
    }
}
