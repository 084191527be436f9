//! `moveChunk`, `moveRange` and `cleanupOrphaned`.

use super::preview::Preview;
use super::{Request, ok};
use crate::cluster::jobs::mover::steps::check_may_move;
use crate::cluster::jobs::{KeyIndex, size_of};
use crate::core::error::{Code, Error, Result};
use crate::core::key::KeyRange;
use crate::core::routing::records::OrphanRangeRecord;
use crate::core::routing::{Collection, Namespace, ShardId, Table};
use crate::core::task::{MoveSpec, Rechunk, Task};
use crate::core::wire::{DocBuf, Value};

impl Request<'_> {
    pub(super) async fn move_chunk(&self) -> Result<DocBuf> {
        let collection = self.sharded()?;
        let to = self.recipient("to")?;
        self.move_keys(collection, &self.named_chunk(collection)?.range, to).await
    }

    /// `moveRange`. Given only one bound, it moves up to one chunk size of data from that bound.
    pub(super) async fn move_range(&self) -> Result<DocBuf> {
        let (collection, invalid) =
            (self.sharded()?, |cause: String| Error::new(Code::INVALID_OPTIONS, cause));
        let (to, chunks) = (self.recipient("toShard")?, &collection.chunks);
        let bound = |name| {
            let bound = self.optional(name, Value::as_doc)?;
            bound
                .map(|bound| {
                    collection.pattern.parse_bound(bound).map_err(|error| invalid(error.to_string()))
                })
                .transpose()
        };
        let (min, max) = (bound("min")?, bound("max")?);
        let chunk = match (&min, &max) {
            (Some(min), _) => chunks.containing(min),
            (_, Some(max)) => {
                chunks.all().find(|chunk| chunk.range.max >= *max).unwrap_or(chunks.containing(max))
            }
            _ => return Err(invalid("moveRange needs min, max or both".to_owned())),
        };
        let mut range = KeyRange {
            min: min.clone().unwrap_or(chunk.range.min.clone()),
            max: max.clone().unwrap_or(chunk.range.max.clone()),
        };
        if range.min >= range.max {
            return Err(invalid("the range is empty; min must be less than max".to_owned()));
        }
        if range.max > chunk.range.max {
            let end = collection.pattern.bound_doc(&chunk.range.max);
            return Err(Error::new(
                Code::STALE_ROUTING,
                format!("the range spans several chunks; end it at {end:?}, or merge them first"),
            ));
        }
        let limit = self.cluster.catalog.balancing().await?.chunk_bytes_of(&collection.record);
        if max.is_none() {
            range.max =
                self.cuts(collection, chunk.shard, &range, limit, 1).await?.pop().unwrap_or(range.max);
        } else if min.is_none() {
            range.min = self
                .cuts(collection, chunk.shard, &range, limit, usize::MAX)
                .await?
                .pop()
                .unwrap_or(range.min);
        }
        self.move_keys(collection, &range, to).await
    }

    /// `range` is within one chunk.
    async fn move_keys(&self, collection: &Collection, range: &KeyRange, to: ShardId) -> Result<DocBuf> {
        let (namespace, chunk) = (collection.namespace(), collection.chunks.containing(&range.min));
        check_may_move(collection)?;
        let bytes = if chunk.shard == to { None } else { self.check_size(collection, range).await? };
        if self.is_dry_run() {
            let mut preview = Preview::default();
            preview.add(&self.table, namespace, (chunk.shard, to), bytes.unwrap_or(0));
            return Ok(preview.reply());
        }
        let bounds = collection.bounds(range);
        if chunk.range != *range {
            self.rechunk(
                collection,
                Rechunk::Cut { at: vec![bounds.min.clone(), bounds.max.clone()], is_by_hand: true },
            )
            .await?;
        }
        let spec = MoveSpec { bytes, ..MoveSpec::new(collection.record.uuid, bounds, to) };
        let reply = self.job(namespace.clone(), Task::Move(spec)).await?;
        if self.body.flag("_waitForDelete") || self.body.flag("waitForDelete") {
            self.await_deletes(namespace, Some(range), "the chunk has moved, but ").await?;
        }
        Ok(reply)
    }

    /// Refuses a range that is too large to move, and returns its bytes. Returns `None` without measuring if
    /// the shard has too little data for that to matter.
    async fn check_size(&self, collection: &Collection, range: &KeyRange) -> Result<Option<i64>> {
        let chunk = collection.chunks.containing(&range.min);
        let backend = self.cluster.backend(chunk.shard)?;
        let (settings, whole) =
            tokio::try_join!(self.cluster.catalog.balancing(), size_of(&backend, collection.namespace()))?;
        let limit = 2 * settings.chunk_bytes_of(&collection.record);
        if whole.bytes <= limit / 128 && !self.is_dry_run() {
            return Ok(None);
        }
        let bytes = KeyIndex::on(self.cluster, collection, chunk.shard)
            .await?
            .measure(&backend, range, collection.uuid_on(chunk.shard)?, true)
            .await?
            .bytes;
        if bytes > limit && !self.body.flag("forceJumbo") {
            let cause = format!("the chunk has about {bytes} bytes, over twice the chunk size");
            return Err(Error::new(
                Code(153, "ChunkTooBig"),
                format!("{cause}; split it, or move it whole with forceJumbo: true"),
            ));
        }
        Ok(Some(bytes))
    }

    pub(super) async fn await_orphans(&self) -> Result<DocBuf> {
        self.await_deletes(&self.namespace()?, None, "").await.and(Ok(ok()))
    }

    /// Waits for the range deletions that are pending now, and not for those of later moves.
    async fn await_deletes(
        &self,
        namespace: &Namespace,
        range: Option<&KeyRange>,
        preamble: &str,
    ) -> Result<()> {
        let now = self.cluster.table().version;
        let left = |table: &Table| -> Vec<OrphanRangeRecord> {
            let orphaned =
                table.collection(namespace).into_iter().flat_map(|collection| &collection.orphaned);
            let ours = orphaned.filter(|left| {
                left.record.job.is_none()
                    && left.record.since <= now
                    && range.is_none_or(|range| left.range.overlaps(range))
            });
            ours.map(|left| left.record.clone()).collect()
        };
        let table =
            self.cluster.routes.wait_for(|table| left(table).iter().all(|left| left.problem.is_some())).await;
        match left(&table).iter().find_map(OrphanRangeRecord::blockage) {
            Some(blockage) => Err(Error::new(Code::OPERATION_FAILED, format!("{preamble}{blockage}"))),
            None => Ok(()),
        }
    }
}
