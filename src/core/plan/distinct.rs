//! `distinct`.

use super::{Plan, Planner};
use crate::core::error::Result;
use crate::core::routing::{Location, ShardId};
use crate::core::wire::{Doc, DocBuf};

/// Each shard gives its values, and we take their union.
#[derive(Debug)]
pub struct Distinct {
    pub parts: Vec<(ShardId, DocBuf)>,
    /// Under a collation, only a shard can tell which values are equal.
    pub collation: Option<DocBuf>,
}

impl<'a> Planner<'a, '_> {
    pub(super) fn distinct(&mut self) -> Result<Plan<'a>> {
        let namespace = self.namespace()?;
        if self.is_view_over_shards(&namespace)? {
            return self.distinct_on_view(namespace);
        }
        let Location::Sharded(collection) = self.locate(&namespace)? else {
            return self.on_one_shard(&[namespace], false);
        };
        let (query, given) = (self.option("query")?.unwrap_or(Doc::EMPTY), self.option("collation")?);
        let targets = self.target(collection, query, given);
        if let Some(shard) = targets.shards.only() {
            return Ok(Plan::Forward(self.forward(shard, false)));
        }
        let part = |shard| Ok((shard, self.command.body.with("query", targets.filter_for(shard, query)?)));
        let collation = given
            .filter(|given| !given.is_empty())
            .map(Doc::to_buf)
            .or(collection.record.default_collation.clone());
        let parts = targets.shards.iter().map(part).collect::<Result<_>>()?;
        Ok(Plan::Distinct(Distinct { parts, collation: collation.filter(|_| !targets.is_simple) }))
    }
}
