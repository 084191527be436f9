//! The mover's writes on one shard. None goes by `_id` alone, since that shard may own another
//! document with that `_id`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bson::Uuid;
use bson::oid::ObjectId;

use super::super::batch_size::BatchSize;
use super::super::collections::{id_of, key_of, with_ids};
use super::super::token::{Role, TokenSession, is_worth_retrying};
use crate::backend::Backend;
use crate::error::{Code, Error, Result};
use crate::fence::Fence;
use crate::key::KeyRange;
use crate::routing::{Collection, ShardId};
use crate::wire::{Doc, DocBuf, Sequence, Timestamp, ValueBuf, kind};

/// Larger transactions are no faster, and strain the recipient's cache.
const BATCH_BYTES_MAX: usize = 1024 * 1024;
const BATCH_TRIES_MAX: u32 = 12;

pub struct Recipient {
    pub backend: Arc<Backend>,
    session: TokenSession,
    pub collection: Arc<Collection>,
    pub uuid: Uuid,
    range: KeyRange,
    batch_size: BatchSize,
    pub documents: i64,
    /// The time of our last write there.
    pub time: Timestamp,
}

impl Recipient {
    /// Takes the token. The shard counts the documents under `range_id`.
    pub async fn claim(
        fence: &Fence,
        collection: &Arc<Collection>,
        shard: ShardId,
        range: KeyRange,
        range_id: ObjectId,
        token: i64,
    ) -> Result<Self> {
        let (backend, uuid) = (fence.backend(shard)?, collection.uuid_on(shard)?);
        let session = TokenSession::claim(backend.clone(), collection, Role::Copy, token, range_id).await?;
        let time = backend.latest_time().await?;
        let (collection, batch_size) = (collection.clone(), BatchSize::default());
        Ok(Recipient { backend, session, collection, uuid, range, batch_size, documents: 0, time })
    }

    /// Inserts what a scan gave, and gives the `_id`s that must be copied again. A scan isn't a
    /// snapshot: it may meet a document, or a unique value, twice.
    pub async fn add(&mut self, mut documents: &[DocBuf]) -> Result<Vec<ValueBuf>> {
        let mut dirty = Vec::new();
        while let Some(batch) = self.take_batch(&mut documents) {
            let began = Instant::now();
            match self.write(&[], batch).await {
                Err(error) if error.is(Code::DUPLICATE_KEY) => dirty.extend(batch.iter().filter_map(id_of)),
                Err(error) => return Err(error),
                Ok(()) => self.batch_size.took(batch.len(), began.elapsed()),
            }
        }
        Ok(dirty)
    }

    fn take_batch<'d>(&self, documents: &mut &'d [DocBuf]) -> Option<&'d [DocBuf]> {
        let batch = self.batch_size.first(documents, BATCH_BYTES_MAX, |document| document.bytes().len())?;
        documents.split_off(..batch.len())
    }

    /// The stale copies go in the same transaction as the first of the new ones.
    pub async fn replace(&mut self, mut stale: &[ValueBuf], mut documents: &[DocBuf]) -> Result<()> {
        while let Some(batch) = self.take_batch(&mut documents) {
            self.write(std::mem::take(&mut stale), batch).await?;
        }
        self.write(stale, &[]).await
    }

    /// Deletes the copies of `stale` that are in the range, and inserts `documents`.
    async fn write(&mut self, stale: &[ValueBuf], documents: &[DocBuf]) -> Result<()> {
        let mut pending = vec![(stale, documents, 1)];
        while let Some((stale, documents, tries)) = pending.pop() {
            match self.transact(stale, documents).await {
                Err(error) if error.is(Code::TRANSACTION_TOO_LARGE) && stale.len() + documents.len() > 1 => {
                    let (deletes, inserts) =
                        (stale.split_at(stale.len() / 2), documents.split_at(documents.len() / 2));
                    pending.extend([
                        (&[][..], inserts.1, 1),
                        (&[], inserts.0, 1),
                        (deletes.1, &[], 1),
                        (deletes.0, &[], 1),
                    ]);
                }
                Err(error) if is_worth_retrying(&error) && tries < BATCH_TRIES_MAX => {
                    tokio::time::sleep(Duration::from_millis(1 << tries.min(8))).await;
                    pending.push((stale, documents, tries + 1));
                }
                result => result?,
            }
        }
        Ok(())
    }

    async fn transact(&mut self, stale: &[ValueBuf], documents: &[DocBuf]) -> Result<()> {
        let deleted = self.delete(stale).await?;
        if deleted == 0 && documents.is_empty() {
            self.session.abort().await;
            return Ok(());
        }
        self.insert(documents).await?;
        let change = documents.len() as i64 - deleted;
        self.time = self.session.commit(change).await?;
        self.documents += change;
        Ok(())
    }

    async fn delete(&mut self, ids: &[ValueBuf]) -> Result<i64> {
        if ids.is_empty() {
            return Ok(0);
        }
        let find = raw! { "filter" => with_ids(ids), "hint" => "_id_", "projection" => self.collection.pattern.projection(), "batchSize" => ids.len() as i64 + 1 };
        let reply = self.session.run(self.command("find", find), &[]).await?;
        if reply.doc().cursor_id() != 0 {
            self.session.abort().await;
            return Err(Error::new(Code::TRANSACTION_TOO_LARGE, "the keys of a batch don't fit one reply"));
        }
        let found: Vec<DocBuf> =
            reply.doc().cursor_batch().docs().map(|document| reply.share(document)).collect();
        let copies: Vec<ValueBuf> = self.in_range(&found, &self.backend)?.iter().filter_map(id_of).collect();
        if copies.is_empty() {
            return Ok(0);
        }
        let delete =
            raw! { "deletes" => list![raw! { "q" => with_ids(&copies), "limit" => 0, "hint" => "_id_" }] };
        Ok(self.session.run(self.command("delete", delete), &[]).await?.doc().int("n").unwrap_or(0))
    }

    async fn insert(&mut self, documents: &[DocBuf]) -> Result<()> {
        let has_empty_time = |document: &Doc| {
            document.values().any(|value| value.kind == kind::TIMESTAMP && value.bytes == [0; 8])
        };
        let (delicate, plain): (Vec<Doc>, Vec<Doc>) =
            documents.iter().map(DocBuf::doc).partition(has_empty_time);
        let options = raw! { "bypassDocumentValidation" => true };
        if !plain.is_empty() {
            self.session
                .run(self.command("insert", options.clone()), &[Sequence::new("documents", plain)])
                .await?;
        }
        // An insert would fill in an empty timestamp; an upsert by pipeline doesn't.
        for document in delicate {
            let pipeline = list![raw! { "$replaceWith" => raw! { "$literal" => document } }];
            let upsert = raw! { "q" => with_ids(&[]), "u" => pipeline, "upsert" => true };
            self.session
                .run(self.command("update", options.clone()), &[Sequence::new("updates", [upsert.doc()])])
                .await?;
        }
        Ok(())
    }

    fn command(&self, name: &str, fields: DocBuf) -> DocBuf {
        let command =
            raw! { name => self.collection.namespace().collection(), "collectionUUID" => self.uuid };
        command.doc().without(&[]).extend(fields.doc()).finish()
    }

    pub fn in_range(&self, documents: &[DocBuf], holder: &Backend) -> Result<Vec<DocBuf>> {
        let mut kept = Vec::with_capacity(documents.len());
        for document in documents {
            if self.range.contains(&key_of(&self.collection.pattern, document.doc(), holder)?) {
                kept.push(document.clone());
            }
        }
        Ok(kept)
    }
}
