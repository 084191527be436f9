//! Pipelines that start with a stage by which each shard reports on itself.

use super::aggregate::references;
use super::operations::operation_stages;
use super::survey::holders;
use super::{Forward, Plan, Planner};
use crate::error::{Error, Result};
use crate::routing::{Collection, Location, Namespace, ShardId};
use crate::wire::{Doc, DocBuf, List};

/// The variable in which [`Plan::CountForeign`] returns: by how much each foreign range has grown.
pub const FOREIGN_CHANGES: &str = "shardgateForeignChanges";

impl<'a> Planner<'a, '_> {
    /// `None` for any other pipeline.
    pub(super) fn report(&mut self, namespace: &Namespace, stages: &[Doc]) -> Result<Option<Plan<'a>>> {
        let Some((&first, rest)) = stages.split_first() else { return Ok(None) };
        let table = self.table;
        if first.has("$currentOp") && namespace.database() == "admin" {
            let (filters, rest) = rest.split_at(rest.iter().take_while(|stage| stage.has("$match")).count());
            let part = |shard| {
                let own = [first.to_buf()].into_iter().chain(operation_stages(table, shard));
                (shard, own.chain(filters.iter().map(|filter| filter.to_buf())).collect())
            };
            return self
                .aggregate_rows(namespace, table.shard_ids().iter().map(part).collect(), rest)
                .map(Some);
        }
        if first.has("$shardedDataDistribution") {
            return Err(Error::unsupported(
                "$shardedDataDistribution is not supported; run $collStats or getShardDistribution() on each collection",
            ));
        }
        if !["$collStats", "$indexStats", "$planCacheStats"].iter().any(|name| first.has(name)) {
            return Ok(None);
        }
        let label =
            |shard| raw! { "$set" => raw! { "shard" => raw! { "$literal" => table.shard_name(shard) } } };
        let parts = match self.locate(namespace)? {
            Location::Whole(shard)
                if references(rest.iter().copied(), namespace.database())?.all().next().is_none() =>
            {
                let pipeline: List = [first, label(shard).doc()].iter().chain(rest).collect();
                let body = Some(self.command.body.with("pipeline", pipeline));
                return Ok(Some(Plan::Forward(Forward { body, ..self.forward(shard, false) })));
            }
            Location::Whole(shard) => vec![(shard, vec![first.to_buf(), label(shard)])],
            Location::Sharded(collection) => {
                let options = first.doc("$collStats").filter(|_| !collection.foreign.is_empty());
                let changes = self.option("let")?.and_then(|variables| variables.doc(FOREIGN_CHANGES));
                if options.is_some() && changes.is_none() {
                    return Ok(Some(Plan::CountForeign(namespace.clone())));
                }
                let part = |shard| {
                    let owned = options.zip(changes).and_then(|(options, changes)| {
                        count_as_orphans(foreign_documents(collection, shard, changes), options)
                    });
                    (shard, [first.to_buf(), label(shard)].into_iter().chain(owned).collect())
                };
                holders(collection).iter().map(part).collect()
            }
        };
        self.aggregate_rows(namespace, parts, rest).map(Some)
    }
}

fn foreign_documents(collection: &Collection, shard: ShardId, changes: Doc) -> i64 {
    let ranges = collection.record.foreign.iter().filter(|foreign| foreign.shard == shard);
    ranges
        .map(|range| range.documents.saturating_add(changes.int(&range.id.to_hex()).unwrap_or(0)))
        .fold(0, i64::saturating_add)
}

/// Takes foreign documents out of the counts. `size` keeps them, since mongosh takes off
/// `numOrphanDocs` times `avgObjSize` itself.
fn count_as_orphans(documents: i64, options: Doc) -> Option<DocBuf> {
    let less = |count: &str| raw! { "$max" => list![0, raw! { "$subtract" => list![count, documents] }] };
    let has_storage = options.has("storageStats");
    let fields = raw! {
        "count" => options.has("count").then(|| less("$count")),
        "storageStats.count" => has_storage.then(|| less("$storageStats.count")),
        "storageStats.numOrphanDocs" => has_storage.then(|| raw! { "$min" => list!["$storageStats.count", documents] }),
    };
    (documents > 0 && !fields.doc().is_empty()).then(|| raw! { "$set" => fields })
}
