//! A sharded collection, ready for routing.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock};

use bson::Uuid;

use super::chunks::{Chunk, ChunkMap};
use super::index::unenforceable;
use super::records::{
    Bounds, CollectionRecord, DirectClient, Incomplete, OrphanRangeRecord, RetriesRecord, ShardCopyRecord,
};
use super::{Namespace, ShardId, ShardSet, Table};
use crate::core::error::{Code, Error, Result};
use crate::core::key::{KeyPattern, KeyRange, KeySet, ownership_expr};
use crate::core::wire::{Doc, DocBuf, List, Value, kind};

/// With more runs of chunks than this, a shard would take longer to parse its ranges than to run most queries.
const FILTERED_RUNS_MAX: usize = 500;

#[derive(Debug)]
pub struct Collection {
    pub record: CollectionRecord,
    pub pattern: KeyPattern,
    pub chunks: Arc<ChunkMap>,
    pub orphaned: Vec<OrphanRange>,
    /// Each shard that a range has left, with the routing version at which one last did.
    pub(super) donors: HashMap<ShardId, i64>,
    /// Each shard's ownership expression, with and without the simple collation, built on first use.
    ownership: HashMap<ShardId, [OnceLock<Result<DocBuf>>; 2]>,
}

#[derive(Clone, Debug)]
pub struct OrphanRange {
    pub record: OrphanRangeRecord,
    pub range: KeyRange,
}

impl Collection {
    /// `chunks` and `retries` are those that changed since `old`.
    pub(super) fn new(
        record: CollectionRecord,
        old: Option<&Collection>,
        chunks: impl FnOnce(&KeyPattern) -> Result<Vec<Chunk>>,
        retries: &[RetriesRecord],
    ) -> Result<Self> {
        let pattern = KeyPattern::parse(record.key.doc()).map_err(Error::internal)?;
        // A new key comes with all of its chunks.
        let chunks = match (old.filter(|old| old.pattern == pattern), chunks(&pattern)?) {
            (Some(old), changed) if changed.is_empty() => old.chunks.clone(),
            (old, changed) => {
                let map = ChunkMap::new(old.map(|old| &*old.chunks), changed, &pattern.full_range());
                let gap =
                    || Error::internal(format!("the chunks of {} don't tile its keys", record.namespace));
                Arc::new(map.ok_or_else(gap)?)
            }
        };
        let orphaned = record
            .orphaned
            .iter()
            .map(|record| Ok(OrphanRange { range: record.bounds.range(&pattern)?, record: record.clone() }));
        let orphaned = orphaned.collect::<Result<_>>()?;
        let mut donors = old.map(|old| old.donors.clone()).unwrap_or_default();
        donors.extend(retries.iter().map(|record| (record.shard, record.version)));
        let ownership = chunks.owners().iter().map(|shard| (shard, Default::default())).collect();
        Ok(Collection { record, pattern, chunks, orphaned, donors, ownership })
    }

    pub fn namespace(&self) -> &Namespace {
        &self.record.namespace
    }

    pub fn shards_with_copy(&self) -> ShardSet {
        self.record.shard_copies.iter().map(|shard_copy| shard_copy.shard).collect()
    }

    /// The shards that may have documents of the collection, whether they own them or not.
    pub fn holders(&self) -> ShardSet {
        self.chunks
            .owners()
            .iter()
            .chain(self.record.orphaned.iter().map(|orphaned| orphaned.shard))
            .collect()
    }

    /// The shards that a move is bringing documents to.
    pub fn recipients(&self) -> impl Iterator<Item = ShardId> {
        self.record.orphaned.iter().filter(|orphaned| orphaned.job.is_some()).map(|orphaned| orphaned.shard)
    }

    /// The shards whose copies of the collection can't be spared: its holders, and its database's primary
    /// shard.
    pub fn needed_copies(&self) -> ShardSet {
        self.holders()
            .iter()
            .chain(self.record.shard_copies.first().map(|shard_copy| shard_copy.shard))
            .collect()
    }

    pub fn copy_on(&self, shard: ShardId) -> Option<&ShardCopyRecord> {
        self.record.shard_copies.iter().find(|shard_copy| shard_copy.shard == shard)
    }

    pub fn is_orphaned_on(&self, shard: ShardId) -> bool {
        self.record.orphaned.iter().any(|orphaned| orphaned.shard == shard)
    }

    /// Whether the shard may hold a document with the same `_id` as one that it owns.
    pub fn has_orphans_on(&self, shard: ShardId) -> bool {
        let is_keyed_by_id = self.pattern.fields().iter().all(|field| field.path == "_id");
        !is_keyed_by_id && self.is_orphaned_on(shard)
    }

    /// Whether a new document's `_id` must be looked for on the other shards.
    pub fn guards_ids(&self) -> bool {
        self.record.unique_ids == Some(true) && !self.pattern.is_within_id()
    }

    /// Whether a request compares strings as bytes, given its own `collation`.
    pub fn is_simple(&self, collation: Option<Doc>) -> bool {
        let collation = collation.filter(|given| !given.is_empty());
        let collation = collation.or(self.record.default_collation.as_ref().map(DocBuf::doc));
        collation.is_none_or(|collation| collation.str("locale") == Some("simple"))
    }

    /// Refuses a `createIndexes` for a unique index that couldn't be enforced.
    pub fn check_new_indexes(&self, command: Doc) -> Result<()> {
        let mut indexes = command.array("indexes").docs().filter(|_| !self.record.unsplittable);
        let cause = indexes
            .find_map(|index| unenforceable(index, &self.pattern, self.is_simple(index.doc("collation"))));
        cause.map_or(Ok(()), |cause| Err(Error::new(Code::CANNOT_CREATE_INDEX, cause)))
    }

    /// An expression that is true for the documents that `shard` owns.
    pub fn ownership(&self, shard: ShardId, is_simple: bool) -> Result<DocBuf> {
        let build = || {
            ownership_expr(&self.pattern, &self.chunks.ranges_of(shard), is_simple)
                .map_err(|error| Error::unsupported(error.to_string()))
        };
        match self.ownership.get(&shard) {
            Some(cached) => cached[usize::from(is_simple)].get_or_init(build).clone(),
            None => build(),
        }
    }

    /// Whether requests carry the whole ownership filter, which also keeps out what later moves bring.
    pub fn filters_by_owner(&self) -> bool {
        self.record.may_have_orphans && (self.record.restored || self.chunks.run_count() <= FILTERED_RUNS_MAX)
    }

    /// An expression that is false for the orphans that `shard` may have now, if it may have any. With many chunks it
    /// is far shorter than [`Collection::ownership`], but it passes what later moves bring.
    pub fn not_orphaned(&self, shard: ShardId, is_simple: bool) -> Result<Option<DocBuf>> {
        let own = self.orphaned.iter().filter(|own| own.record.shard == shard);
        let mut ranges = Vec::from_iter(own.map(|own| own.range.clone()));
        if ranges.is_empty() {
            return Ok(None);
        }
        ranges.sort_by(|a, b| a.min.cmp(&b.min));
        match ownership_expr(&self.pattern, &ranges, is_simple) {
            Ok(is_orphan) => Ok(Some(raw! { "$not" => list![is_orphan] })),
            Err(_) => self.ownership(shard, is_simple).map(Some),
        }
    }

    /// Deals out the values of an `$in` on `path`, each to the shards that may have a match. Gives `None` unless the
    /// key starts with that path.
    pub fn values_by_owner<'v>(
        &self,
        path: &str,
        values: impl Iterator<Item = Value<'v>>,
        is_simple: bool,
    ) -> Option<BTreeMap<ShardId, List>> {
        if self.pattern.fields()[0].path != path {
            return None;
        }
        let mut dealt: BTreeMap<ShardId, List> = BTreeMap::new();
        for value in values {
            // In a filter, a document could be taken for operators.
            let filter = match value.kind {
                kind::DOCUMENT => raw! { path => raw! { "$in" => list![value] } },
                _ => raw! { path => value },
            };
            let owners = self.chunks.owners_of(&KeySet::of_filter(filter.doc(), &self.pattern, is_simple));
            owners.iter().for_each(|shard| dealt.entry(shard).or_default().push(value));
        }
        Some(dealt)
    }

    /// Whether each key has the same owner in both.
    pub fn is_placed_like(&self, other: &Collection) -> bool {
        self.pattern.is_shaped_like(&other.pattern)
            && self.chunks.is_like(&other.chunks)
            && !self.record.unsplittable
            && !other.record.unsplittable
    }

    /// Whether both are in one co-location group. A recovery may have parted two that the catalog still lists so.
    pub fn is_colocated_with(&self, other: &Collection) -> bool {
        self.record.colocation.is_some()
            && self.record.colocation == other.record.colocation
            && self.namespace().database() == other.namespace().database()
            && self.is_placed_like(other)
    }

    /// The shard of an unsplittable collection: one that isn't sharded, but is away from its primary shard.
    pub fn placed_on(&self) -> Option<ShardId> {
        self.chunks.owners().only().filter(|_| self.record.unsplittable)
    }

    /// Whether clients use the collection around the proxy. While they do, none of its data changes owner.
    pub fn has_direct_clients(&self) -> bool {
        !self.record.direct_clients.is_empty()
    }

    /// Fails while the owners of the chunks may lack documents, since answers could then be partial.
    pub fn check_complete(&self, table: &Table) -> Result<()> {
        let namespace = self.namespace();
        let message = match self.record.incomplete {
            None => return Ok(()),
            Some(Incomplete::Misplaced) => format!(
                "since a restore, some documents of {namespace} are on shards that don't own them, so it isn't \
                 served; run `shardgate check --repair`, which puts them where they belong"
            ),
            Some(Incomplete::ReplacedOn(shard)) => format!(
                "{namespace} was dropped, renamed or restored on the shard {}, around the proxy, so it isn't served; \
                 rename it back there, or run `shardgate recover --accept-loss` to go on with what that shard has now",
                table.shard_name(shard)
            ),
        };
        Err(Error::new(Code::OPERATION_FAILED, message))
    }

    /// The collection's UUID on a shard that must have a copy of it.
    pub fn uuid_on(&self, shard: ShardId) -> Result<Uuid> {
        self.copy_on(shard)
            .map(|shard_copy| shard_copy.uuid)
            .ok_or_else(|| Error::internal("a shard lacks the collection"))
    }

    pub fn bounds(&self, range: &KeyRange) -> Bounds {
        Bounds { min: self.pattern.bound_doc(&range.min), max: self.pattern.bound_doc(&range.max) }
    }
}

impl Bounds {
    /// The same values under the field names of a key of the same shape.
    pub fn under(&self, pattern: &KeyPattern) -> Bounds {
        let renamed = |bound: &DocBuf| pattern.bound_doc(&bound.doc().values().collect());
        Bounds { min: renamed(&self.min), max: renamed(&self.max) }
    }

    pub fn range(&self, pattern: &KeyPattern) -> Result<KeyRange> {
        let key = |bound: &DocBuf| pattern.parse_bound(bound.doc()).map_err(Error::internal);
        Ok(KeyRange { min: key(&self.min)?, max: key(&self.max)? })
    }
}

impl DirectClient {
    /// Describes the client for a message, as in `"app" at host writes on rs0`.
    pub fn describe(&self, table: &Table) -> String {
        let name = self
            .app_name
            .as_ref()
            .map_or("a client without an appName".to_owned(), |name| format!("{name:?}"));
        format!(
            "{name} at {} {} on {}",
            self.host,
            if self.writes { "writes" } else { "reads" },
            table.shard_name(self.shard)
        )
    }
}
