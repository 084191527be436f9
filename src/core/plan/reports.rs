//! Pipelines that start with a stage by which each shard, or the proxy, reports on itself.

use super::operations::operation_stages;
use super::references::references;
use super::{Forward, Plan, Planner};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Collection, Location, Namespace, ShardId};
use crate::core::wire::{Doc, DocBuf, List};

/// The `let` variable that carries the result of [`Plan::CountOrphans`] back to the planner: by how many
/// documents each orphan range has changed.
pub const ORPHAN_COUNT_CHANGES: &str = "shardgateForeignChanges";

/// The field that carries the result of [`Plan::GatherRows`] back to the planner. No shard gets it.
pub const ROWS: &str = "$shardgateRows";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rows {
    Jobs,
    Distribution,
    Catalog,
}

impl<'a> Planner<'a, '_> {
    /// Plans a pipeline that starts with a reporting stage, such as `$collStats`. `None` for any other.
    pub(super) fn report(&mut self, namespace: &Namespace, stages: &[Doc]) -> Result<Option<Plan<'a>>> {
        let Some((&first, rest)) = stages.split_first() else { return Ok(None) };
        let table = self.table;
        if let Some(wanted) = wanted_rows(first, namespace)? {
            return self.own_rows(wanted, namespace, first, rest).map(Some);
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
                let options = first.doc("$collStats").filter(|_| !collection.orphaned.is_empty());
                let changes = self.option("let")?.and_then(|variables| variables.doc(ORPHAN_COUNT_CHANGES));
                if options.is_some() && changes.is_none() {
                    return Ok(Some(Plan::CountOrphans(namespace.clone())));
                }
                let part = |shard| {
                    let owned = options.zip(changes).and_then(|(options, changes)| {
                        count_as_orphans(orphan_count(collection, shard, changes), options)
                    });
                    (shard, [first.to_buf(), label(shard)].into_iter().chain(owned).collect())
                };
                collection.holders().iter().map(part).collect()
            }
        };
        self.aggregate_rows(namespace, parts, rest).map(Some)
    }

    fn own_rows(
        &mut self,
        wanted: Rows,
        namespace: &Namespace,
        first: Doc,
        rest: &[Doc],
    ) -> Result<Plan<'a>> {
        let (table, Some(rows)) = (self.table, self.gathered_rows()) else {
            return Ok(Plan::GatherRows(wanted));
        };
        let (filters, rest) = rest.split_at(rest.iter().take_while(|stage| stage.has("$match")).count());
        let filtered = |stages: Vec<DocBuf>| {
            stages.into_iter().chain(filters.iter().map(|filter| filter.to_buf())).collect()
        };
        let mut parts = vec![(table.default_shard(), filtered(vec![rows]))];
        if wanted == Rows::Jobs {
            let own = |shard| [first.to_buf()].into_iter().chain(operation_stages(table, shard)).collect();
            parts.extend(table.shard_ids().iter().map(|shard| (shard, filtered(own(shard)))));
        }
        self.aggregate_rows(namespace, parts, rest)
    }

    /// The rows that the proxy has gathered, as a `$documents` stage to start a pipeline with.
    pub(super) fn gathered_rows(&self) -> Option<DocBuf> {
        Some(raw! { "$documents" => raw! { "$literal" => self.command.body.get(ROWS)? } })
    }
}

fn wanted_rows(first: Doc, namespace: &Namespace) -> Result<Option<Rows>> {
    let is_admin = namespace.database() == "admin";
    let refuse = |code, cure: &str| Err(Error::new(code, format!("{first:?} runs only as {cure}")));
    match first.first().map(|stage| stage.name) {
        Some(b"$currentOp") if is_admin => Ok(Some(Rows::Jobs)),
        Some(b"$shardedDataDistribution") if is_admin && namespace.collection() == "$cmd.aggregate" => {
            Ok(Some(Rows::Distribution))
        }
        Some(b"$shardedDataDistribution") => {
            refuse(Code(6789102, "Location6789102"), "{aggregate: 1} on the admin database")
        }
        Some(b"$listClusterCatalog") if namespace.collection() == "$cmd.aggregate" => Ok(Some(Rows::Catalog)),
        Some(b"$listClusterCatalog") => {
            refuse(Code(9621301, "Location9621301"), "{aggregate: 1}, on a database")
        }
        _ => Ok(None),
    }
}

fn orphan_count(collection: &Collection, shard: ShardId, changes: Doc) -> i64 {
    let ranges = collection.record.orphaned.iter().filter(|orphaned| orphaned.shard == shard);
    ranges
        .map(|range| range.documents.saturating_add(changes.int(&range.id.to_hex()).unwrap_or(0)))
        .fold(0, i64::saturating_add)
}

/// A stage that takes orphans out of the counts. `size` keeps them, since mongosh subtracts `numOrphanDocs`
/// times `avgObjSize` itself.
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
