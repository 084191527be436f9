//! What a copy needs from its donors and its recipients.

use std::sync::Arc;
use std::time::Duration;

use bson::Uuid;
use bson::oid::ObjectId;

use super::super::Size;
use super::super::access::Lead;
use super::super::fencing_token::Counts;
use super::super::signals::Signals;
use super::Plan;
use crate::core::error::{Error, Result};
use crate::core::key::{Key, KeyPattern, KeyRange, RangeMap};
use crate::core::routing::{Collection, Namespace, ShardId};
use crate::core::wire::{Doc, DocBuf, Timestamp, ValueBuf};

pub trait CopyAccess: Lead + Sized {
    type Source: Documents;
    type Changes: ChangeFeed;
    type Batches: BatchWriter<Self::Source>;
    type Watch: DirectWriteWatch;

    /// Takes the fencing token for copies to this shard.
    async fn claim(&self, target: &Collection, shard: ShardId, token: i64) -> Result<Self::Batches>;

    /// Gives the token's document as the claim left it, with its `counts` and its `checkpoint`.
    async fn stored_with_token(&self, batches: &Self::Batches, shard: ShardId) -> Result<DocBuf>;

    /// Writes a marker, and gives a time from which the shard's changes can be followed.
    async fn mark_start(&self, shard: ShardId, namespace: &Namespace) -> Result<Timestamp>;

    /// Whether the donor is scanned faster by the shard key than by `_id`.
    async fn prefers_key(&self, plan: &Plan, donor: ShardId, time: Timestamp) -> Result<bool>;

    async fn source(
        &self,
        collection: &Arc<Collection>,
        shard: ShardId,
        ranges: Vec<KeyRange>,
        is_by_key: bool,
    ) -> Result<Self::Source>;

    fn changes_since(&self, source: &Self::Source, time: Timestamp) -> Self::Changes;

    fn watch(&self, namespace: &Namespace, shard: ShardId, ranges: &RangeMap<ObjectId>) -> Self::Watch;

    /// Commits how far the watch has come.
    async fn record_watch(&self, watch: &Self::Watch) -> Result<()>;

    /// Counts a batch, and waits until the limit on the rate of copying allows for it.
    async fn count_copied(&self, signals: &Signals, batch: Size);
}

/// The documents that one shard has in some ranges of a collection.
pub trait Documents {
    type Scan: Batched;

    fn pattern(&self) -> &KeyPattern;

    /// Its error names the shard.
    fn key_of(&self, pattern: &KeyPattern, document: &DocBuf) -> Result<Key>;

    /// Gives where a document comes in a scan.
    fn position(&self, document: &DocBuf) -> Result<Key>;

    /// Whether a scan from `from` is sure to meet a document.
    fn will_meet(&self, from: &Key, document: &DocBuf) -> Result<bool>;

    /// Reads the ranges from a position on. It may give other documents too.
    fn scan(&self, from: Option<&Key>) -> Self::Scan;

    /// Reads the documents with these `_id`s, in the ranges or not.
    fn lookup(&self, ids: &[ValueBuf]) -> Self::Scan;

    /// Gives those of `ids` whose original, as of `time`, is too young for the recipient's TTL monitor to delete.
    async fn without_expired(
        &self,
        ids: Vec<ValueBuf>,
        time: Timestamp,
        recipient: &Self,
    ) -> Result<Vec<ValueBuf>>;

    /// Gives each recent session on the shard, with the number of its last retryable write.
    async fn sessions_to_record(&self) -> Result<Vec<(Uuid, i64)>>;
}

/// A scan or a lookup. It may read ahead.
pub trait Batched {
    /// Gives `None` after the last batch. A read that starts now sees what a majority had at `time`.
    async fn next_batch(&mut self, time: Timestamp) -> Result<Option<Vec<DocBuf>>>;
}

/// What clients change in a collection on one shard, up to markers that are written there.
pub trait ChangeFeed {
    /// A majority read after this time sees every change that the feed has given.
    fn time(&self) -> Timestamp;

    /// Gives the time at which the last marker was written.
    fn marked(&self) -> Timestamp;

    async fn mark(&mut self) -> Result<()>;

    /// Gives the `_id`s of the next batch, and whether it has the last marker.
    async fn read_dirty(&mut self) -> Result<(Vec<ValueBuf>, bool)>;
}

/// Transactions on a recipient, each under the fencing token. An error ends the current one.
pub trait BatchWriter<S> {
    /// By this time a majority has all that was written under this token or an earlier one.
    fn time(&self) -> Timestamp;

    /// Waits, for a limited time, until the shard has room for a batch.
    async fn wait_for_room(&mut self);

    /// Gives as many of the first items as one batch may have.
    fn fitting<'i, T>(&self, items: &'i [T], bytes: impl Fn(&T) -> usize) -> &'i [T];

    /// Gives the `_id`, the key and the size of each document that has one of these `_id`s.
    async fn find_keys(&mut self, source: &S, ids: &[ValueBuf]) -> Result<Vec<DocBuf>>;

    async fn delete(&mut self, source: &S, ids: &[ValueBuf]) -> Result<()>;

    async fn insert(&mut self, source: &S, documents: Vec<Doc<'_>>) -> Result<()>;

    async fn commit(&mut self, counts: &Counts) -> Result<()>;

    /// Notes how long the statements of a committed batch took, for the size of the next.
    fn took(&mut self, documents: usize, time: Duration);

    async fn abort(&mut self);

    /// Ends a batch that has turned out too large, with the error that a shard gives for that.
    async fn give_up(&mut self) -> Error;

    /// Waits until a batch that has failed `tries` times is worth another try, or gives the error back.
    async fn recover(&mut self, documents: usize, tries: u32, error: Error) -> Result<()>;

    async fn save_checkpoint(&mut self, checkpoint: DocBuf) -> Result<()>;
}

/// Follows what direct clients write to the ranges that a move is copying to one shard.
pub trait DirectWriteWatch {
    /// Lets the watch pass over the move's own inserts in the background.
    fn note_inserts(&self);

    /// Saves those of these copies that a direct client has written, before they are replaced.
    async fn save_written(&self, copies: &[DocBuf]) -> Result<()>;
}
