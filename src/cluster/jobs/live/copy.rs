//! Reads a copy's documents from real donors, and writes them to real recipients.

use std::sync::Arc;
use std::time::Duration;

use bson::Uuid;
use bson::oid::ObjectId;
use futures_util::future::try_join_all;

use super::super::batches::Batches;
use super::super::changes::Changes;
use super::super::collections::{expired_on, id_of, indexes, key_of, key_with_size, with_ids};
use super::super::copy::Plan;
use super::super::copy::access::{BatchWriter, Batched, ChangeFeed, CopyAccess, DirectWriteWatch, Documents};
use super::super::fencing_token::{Counts, Role};
use super::super::leader::Leader;
use super::super::range_deletion::Incoming;
use super::super::retries::sessions_to_record;
use super::super::scan::{PAGE_RECORDS, Scan, Source, WHOLE_SCAN_SHARE, read_after};
use super::super::signals::Signals;
use super::super::{Size, size_of};
use crate::core::error::{Error, Result};
use crate::core::key::{Key, KeyPattern, KeyRange, RangeMap};
use crate::core::routing::{Collection, Namespace, ShardId};
use crate::core::wire::{Doc, DocBuf, Sequence, Timestamp, Value, ValueBuf};

/// Below this, no order of a scan is much better than another.
const SMALL_BYTES: i64 = 4 * 1024 * 1024;
/// The key's order must jump about so many times further than that of `_id` to be the worse one.
const STRIDE_MARGIN: u64 = 8;

impl CopyAccess for Leader {
    type Source = Source;
    type Changes = Changes;
    type Batches = Batches;
    type Watch = Incoming;

    async fn claim(&self, target: &Collection, shard: ShardId, token: i64) -> Result<Batches> {
        Batches::claim(&self.cluster, target, shard, Role::Copy, token).await
    }

    async fn stored_with_token(&self, batches: &Batches, shard: ShardId) -> Result<DocBuf> {
        batches.token.stored(&*self.cluster.backend(shard)?).await
    }

    async fn mark_start(&self, shard: ShardId, namespace: &Namespace) -> Result<Timestamp> {
        Ok(Changes::start(self.cluster.backend(shard)?, namespace.clone()).await?.time)
    }

    /// The key's index gives only the wanted documents. But by a hashed key each is on a page of its own,
    /// so a large share of a collection is read faster by `_id`, which mostly follows the stored order.
    async fn prefers_key(&self, plan: &Plan, donor: ShardId, time: Timestamp) -> Result<bool> {
        let Some(bytes) = plan.bytes.filter(|&bytes| bytes >= SMALL_BYTES) else { return Ok(true) };
        let cluster = &*self.cluster;
        let size = async |shard| size_of(&*cluster.backend(shard)?, plan.original.namespace()).await;
        let sizes = try_join_all(plan.incoming.keys().copied().chain([donor]).map(size)).await?;
        if bytes * WHOLE_SCAN_SHARE < sizes.iter().map(|size| size.bytes).sum() {
            return Ok(true);
        }
        let chunks = plan.ranges.iter().flat_map(|range| plan.original.chunks.within(range));
        // A scan by the key can't pause among the documents of one key.
        if chunks.into_iter().any(|chunk| chunk.marks.is_jumbo) {
            return Ok(false);
        }
        let stride = async |ranges, is_by_key| {
            Source::new(cluster, &plan.original, donor, ranges, is_by_key).await?.stride(time).await
        };
        let whole = vec![plan.original.pattern.full_range()];
        let (by_key, by_id) = tokio::try_join!(stride(plan.ranges.clone(), true), stride(whole, false))?;
        Ok(by_key <= PAGE_RECORDS.max(by_id * STRIDE_MARGIN))
    }

    async fn source(
        &self,
        collection: &Arc<Collection>,
        shard: ShardId,
        ranges: Vec<KeyRange>,
        is_by_key: bool,
    ) -> Result<Source> {
        Source::new(&self.cluster, collection, shard, ranges, is_by_key).await
    }

    fn changes_since(&self, source: &Source, time: Timestamp) -> Changes {
        Changes::since(source.backend.clone(), source.collection.namespace().clone(), time)
            .named_since(source.min_cluster_time())
    }

    fn watch(&self, namespace: &Namespace, shard: ShardId, ranges: &RangeMap<ObjectId>) -> Incoming {
        Incoming::new(&self.cluster, namespace, shard, ranges)
    }

    async fn record_watch(&self, watch: &Incoming) -> Result<()> {
        watch.record(self).await
    }

    async fn count_copied(&self, signals: &Signals, batch: Size) {
        self.meter.count(&self.cluster, signals, batch).await;
    }
}

impl Documents for Source {
    type Scan = Scan;

    fn pattern(&self) -> &KeyPattern {
        &self.collection.pattern
    }

    fn key_of(&self, pattern: &KeyPattern, document: &DocBuf) -> Result<Key> {
        key_of(pattern, document.doc(), &self.backend)
    }

    fn position(&self, document: &DocBuf) -> Result<Key> {
        Source::position(self, document)
    }

    fn will_meet(&self, from: &Key, document: &DocBuf) -> Result<bool> {
        Source::will_meet(self, from, document)
    }

    fn scan(&self, from: Option<&Key>) -> Scan {
        Source::scan(self, from)
    }

    fn lookup(&self, ids: &[ValueBuf]) -> Scan {
        Source::lookup(self, ids)
    }

    /// Each shard's TTL monitor runs in its own time, so a copy can be gone before its original.
    async fn without_expired(
        &self,
        mut ids: Vec<ValueBuf>,
        time: Timestamp,
        recipient: &Source,
    ) -> Result<Vec<ValueBuf>> {
        if ids.is_empty() {
            return Ok(ids);
        }
        let Source { backend, collection, .. } = recipient;
        // A document's age alone excuses it, whether or not a partial index has it.
        let by_age = |index: &DocBuf| index.doc().without(&["partialFilterExpression"]).finish();
        let indexes = Vec::from_iter(indexes(backend, collection.namespace()).await?.iter().map(by_age));
        let expired = expired_on(backend, &indexes).await?;
        let namespace = self.collection.namespace();
        if !expired.is_empty() {
            let find = raw! {
                "find" => namespace.collection(), "filter" => with_ids(&ids).doc().with("$or", expired),
                "projection" => raw! { "_id" => 1 }, "readConcern" => read_after(time),
            };
            let excused: Vec<_> =
                self.backend.read(namespace.database(), find).await?.iter().filter_map(id_of).collect();
            ids.retain(|id| !excused.contains(id));
        }
        Ok(ids)
    }

    async fn sessions_to_record(&self) -> Result<Vec<(Uuid, i64)>> {
        sessions_to_record(&self.backend).await
    }
}

impl Batched for Scan {
    async fn next_batch(&mut self, time: Timestamp) -> Result<Option<Vec<DocBuf>>> {
        self.next(time).await
    }
}

impl ChangeFeed for Changes {
    fn time(&self) -> Timestamp {
        self.time
    }

    fn marked(&self) -> Timestamp {
        self.marked
    }

    async fn mark(&mut self) -> Result<()> {
        Changes::mark(self).await
    }

    async fn read_dirty(&mut self) -> Result<(Vec<ValueBuf>, bool)> {
        Changes::read_dirty(self).await
    }
}

impl BatchWriter<Source> for Batches {
    fn time(&self) -> Timestamp {
        self.token.time
    }

    async fn wait_for_room(&mut self) {
        self.pace.wait().await;
    }

    fn fitting<'i, T>(&self, items: &'i [T], bytes: impl Fn(&T) -> usize) -> &'i [T] {
        self.pace.first(items, bytes)
    }

    async fn find_keys(&mut self, source: &Source, ids: &[ValueBuf]) -> Result<Vec<DocBuf>> {
        self.find(source, ids, key_with_size(&source.collection.pattern)).await
    }

    async fn delete(&mut self, source: &Source, ids: &[ValueBuf]) -> Result<()> {
        Batches::delete(self, source, ids).await
    }

    async fn insert(&mut self, source: &Source, documents: Vec<Doc<'_>>) -> Result<()> {
        let has_empty_time = |document: &Doc| document.values().any(Value::is_empty_timestamp);
        let (delicate, plain): (Vec<Doc>, Vec<Doc>) = documents.into_iter().partition(has_empty_time);
        let command = |name| source.command(name).put("bypassDocumentValidation", true).finish();
        if !plain.is_empty() {
            self.run(command("insert"), &[Sequence::new("documents", plain)]).await?;
        }
        // An insert would fill in an empty timestamp; an upsert by pipeline doesn't.
        for document in delicate {
            let pipeline = list![raw! { "$replaceWith" => raw! { "$literal" => document } }];
            let upsert = raw! { "q" => with_ids(&[]), "u" => pipeline, "upsert" => true };
            self.run(command("update"), &[Sequence::new("updates", [upsert.doc()])]).await?;
        }
        Ok(())
    }

    async fn commit(&mut self, counts: &Counts) -> Result<()> {
        Batches::commit(self, counts).await
    }

    fn took(&mut self, documents: usize, time: Duration) {
        self.pace.took(documents, time);
    }

    async fn abort(&mut self) {
        self.token.abort().await;
    }

    async fn give_up(&mut self) -> Error {
        Batches::give_up(self).await
    }

    async fn recover(&mut self, documents: usize, tries: u32, error: Error) -> Result<()> {
        Batches::recover(self, documents, tries, error).await
    }

    async fn save_checkpoint(&mut self, checkpoint: DocBuf) -> Result<()> {
        self.token.save(checkpoint).await
    }
}

impl DirectWriteWatch for Incoming {
    fn note_inserts(&self) {
        self.catch_up_soon();
    }

    async fn save_written(&self, copies: &[DocBuf]) -> Result<()> {
        self.save(copies).await
    }
}
