//! The reads on the donor and the writes on the recipient that make up one copy.
//!
//! Every read is a majority read after the latest change that we know of. No write goes by `_id`
//! alone, since the recipient may own another document with that `_id`.

use std::sync::Arc;

use bson::Uuid;
use bson::oid::ObjectId;

use super::super::changes::Changes;
use super::super::collections::{KeyIndex, id_of, key_of, with_ids};
use super::super::retries::{SESSIONS_MAX, recent_sessions};
use super::super::token::{Role, TokenSession, is_worth_retrying};
use super::compare::{Comparison, DONOR, RECIPIENT, expired_on};
use super::machine::{Outcome, Work};
use super::steps::Move;
use crate::backend::{Backend, ControlCursor};
use crate::error::{Code, Error, Result};
use crate::fence::Fence;
use crate::key::KeyRange;
use crate::routing::{Collection, ShardId};
use crate::wire::{Builder, Doc, DocBuf, Sequence, Timestamp, ValueBuf, kind};

/// Larger transactions are no faster, and strain the recipient's cache.
const BATCH_BYTES_MAX: usize = 1024 * 1024;
const BATCH_DOCUMENTS_MAX: i32 = 1000;
const BATCH_TRIES_MAX: u32 = 12;

pub struct Transfer {
    donor: Arc<Backend>,
    donor_uuid: Uuid,
    copying: Scan,
    /// Of the donor and of the recipient.
    verifying: [Scan; 2],
    comparison: Comparison,
    changes: Changes,
    recipient: Recipient,
}

/// One reading of the range on one shard, which starts when its first batch is asked for.
struct Scan {
    backend: Arc<Backend>,
    database: String,
    finds: Vec<Builder>,
    cursor: Option<ControlCursor>,
}

struct Recipient {
    backend: Arc<Backend>,
    session: TokenSession,
    collection: Arc<Collection>,
    uuid: Uuid,
    range: KeyRange,
    documents: i64,
    /// The time of our last write there.
    time: Timestamp,
}

impl Transfer {
    pub async fn begin(
        fence: &Fence,
        order: &Move,
        from: ShardId,
        range_id: ObjectId,
        token: i64,
    ) -> Result<Self> {
        let collection = fence.table().sharded(&order.namespace)?.clone();
        let range = order.spec.bounds.range(&collection.pattern)?;
        let uuid = |shard| {
            collection
                .home(shard)
                .map(|home| home.uuid)
                .ok_or_else(|| Error::internal("a shard lacks the collection"))
        };
        let (donor_uuid, uuid) = (uuid(from)?, uuid(order.spec.to)?);
        let (donor, backend) = (fence.backend(from)?, fence.backend(order.spec.to)?);
        let session = TokenSession::claim(backend.clone(), &collection, Role::Copy, token, range_id).await?;
        let changes = Changes::start(donor.clone(), order.namespace.clone()).await?;
        let scan = |backend: &Arc<Backend>, index: &KeyIndex, uuid| Scan {
            backend: backend.clone(),
            database: order.namespace.database().to_owned(),
            finds: index.scans(&range, uuid),
            cursor: None,
        };
        let theirs = KeyIndex::on(fence, &collection, from).await?;
        let ours = KeyIndex::on(fence, &collection, order.spec.to).await?;
        let copying = scan(&donor, &theirs, donor_uuid);
        let verifying = [scan(&donor, &theirs, donor_uuid), scan(&backend, &ours, uuid)];
        let time = backend.latest_time().await?;
        let recipient = Recipient { backend, session, collection, uuid, range, documents: 0, time };
        Ok(Transfer {
            donor,
            donor_uuid,
            copying,
            verifying,
            comparison: Comparison::default(),
            changes,
            recipient,
        })
    }

    pub async fn perform(&mut self, work: Work) -> Result<Outcome> {
        match work {
            Work::Copy => self.copy().await,
            Work::Mark => self.changes.mark().await.and(Ok(Outcome::Done)),
            Work::ReadChanges => self.read_changes().await,
            Work::Verify => self.verify().await,
            Work::Recheck(ids) => self.recheck(&ids).await.map(Outcome::Differing),
            Work::Sync(ids) => match self.sync(&ids).await {
                Err(error) if error.is(Code::DUPLICATE_KEY) => Ok(Outcome::Collided(error)),
                result => result.and(Ok(Outcome::Done)),
            },
            Work::Evict(ids) => self.recipient.write(&ids, &[]).await.and(Ok(Outcome::Done)),
            Work::Conclude => self.conclude().await,
        }
    }

    async fn copy(&mut self) -> Result<Outcome> {
        let Some(documents) = self.copying.next(self.changes.time).await? else {
            return Ok(Outcome::Copied { dirty: Vec::new(), is_last: true });
        };
        if self.recipient.in_range(&documents, &self.donor)?.len() != documents.len() {
            return Err(Error::internal(
                "the donor's index and the proxy disagree on which keys are in the chunk",
            ));
        }
        let mut dirty = Vec::new();
        for batch in batches(&documents) {
            match self.recipient.write(&[], batch).await {
                // The scan isn't a snapshot: it may meet a document, or a unique value, twice.
                Err(error) if error.is(Code::DUPLICATE_KEY) => dirty.extend(batch.iter().filter_map(id_of)),
                result => result?,
            }
        }
        Ok(Outcome::Copied { dirty, is_last: false })
    }

    async fn read_changes(&mut self) -> Result<Outcome> {
        let events = self.changes.read().await?;
        if events.is_replaced {
            let (namespace, donor) = (self.recipient.collection.namespace(), &self.donor.name);
            let cause = format!("{namespace} was dropped or renamed on {donor}, around the proxy");
            return Err(Error::new(Code::OPERATION_FAILED, cause));
        }
        let dirty = events.documents.into_iter().map(|(id, _)| id).collect();
        Ok(Outcome::Changed { dirty, has_marker: events.has_marker })
    }

    async fn verify(&mut self) -> Result<Outcome> {
        let times = [self.changes.time, self.recipient.time];
        for side in self.comparison.turns() {
            if let Some(documents) = self.verifying[side].next(times[side]).await? {
                self.comparison.add(side, &documents);
                return Ok(Outcome::Done);
            }
        }
        Ok(Outcome::Differing(std::mem::take(&mut self.comparison).differing()))
    }

    async fn recheck(&self, ids: &[ValueBuf]) -> Result<Vec<ValueBuf>> {
        let (recipient, namespace) = (&self.recipient, self.recipient.collection.namespace());
        let find = |uuid, time, filter: DocBuf| {
            raw! {
                "find" => namespace.collection(), "filter" => filter, "collectionUUID" => uuid, "readConcern" => read_after(time),
            }
        };
        let mut comparison = Comparison::default();
        for (side, backend, uuid, time) in [
            (RECIPIENT, &recipient.backend, recipient.uuid, recipient.time),
            (DONOR, &self.donor, self.donor_uuid, self.changes.time),
        ] {
            let mut cursor = backend.open(namespace.database(), find(uuid, time, with_ids(ids))).await?;
            while let Some(documents) = cursor.next(Doc::EMPTY).await? {
                comparison.add(side, &recipient.in_range(&documents, backend)?);
            }
        }
        let mut differing = comparison.differing();
        let expired = expired_on(&recipient.backend, namespace).await?;
        if !expired.is_empty() {
            let find =
                find(self.donor_uuid, self.changes.time, with_ids(&differing).doc().with("$or", expired));
            let find = find.doc().with("projection", raw! { "_id" => 1 });
            let excused: Vec<_> =
                self.donor.read(namespace.database(), find).await?.iter().filter_map(id_of).collect();
            differing.retain(|id| !excused.contains(id));
        }
        Ok(differing)
    }

    async fn conclude(&self) -> Result<Outcome> {
        let sessions = recent_sessions(&self.donor).await?;
        if sessions.len() > SESSIONS_MAX {
            let message = format!(
                "{} has over {SESSIONS_MAX} recent sessions, too many to protect their retries; let clients reuse their sessions",
                self.donor.name
            );
            return Err(Error::new(Code::OPERATION_FAILED, message));
        }
        let (documents, floor) = (self.recipient.documents, self.recipient.time);
        Ok(Outcome::Concluded { documents, floor, marked: self.changes.marked, sessions })
    }

    async fn sync(&mut self, ids: &[ValueBuf]) -> Result<()> {
        let namespace = self.recipient.collection.namespace().clone();
        let find = raw! {
            "find" => namespace.collection(), "filter" => with_ids(ids), "collectionUUID" => self.donor_uuid,
            "readConcern" => read_after(self.changes.time), "batchSize" => BATCH_DOCUMENTS_MAX + 1,
        };
        let mut cursor = self.donor.open(namespace.database(), find).await?;
        // The stale copies go in the same transaction as the first of the new ones.
        let mut stale = ids;
        while let Some(documents) = cursor.next(Doc::EMPTY).await? {
            for batch in batches(&self.recipient.in_range(&documents, &self.donor)?) {
                self.recipient.write(std::mem::take(&mut stale), batch).await?;
            }
        }
        self.recipient.write(stale, &[]).await
    }
}

impl Scan {
    /// `None` after the last batch. It sees at least what a majority had at `time`.
    async fn next(&mut self, time: Timestamp) -> Result<Option<Vec<DocBuf>>> {
        let size = raw! { "batchSize" => BATCH_DOCUMENTS_MAX };
        loop {
            if let Some(cursor) = &mut self.cursor
                && let Some(batch) = cursor.next(size.doc()).await?
            {
                return Ok(Some(batch));
            }
            let Some(mut find) = self.finds.pop() else { return Ok(None) };
            find.put("readConcern", read_after(time)).extend(size.doc());
            self.cursor = Some(self.backend.open(&self.database, find.finish()).await?);
        }
    }
}

impl Recipient {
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
                    tokio::time::sleep(std::time::Duration::from_millis(1 << tries.min(8))).await;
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
        let find = raw! { "filter" => with_ids(ids), "projection" => self.collection.pattern.projection(), "batchSize" => ids.len() as i64 + 1 };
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
        let delete = raw! { "deletes" => list![raw! { "q" => with_ids(&copies), "limit" => 0 }] };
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

    fn in_range(&self, documents: &[DocBuf], holder: &Backend) -> Result<Vec<DocBuf>> {
        let mut kept = Vec::with_capacity(documents.len());
        for document in documents {
            if self.range.contains(&key_of(&self.collection.pattern, document.doc(), holder)?) {
                kept.push(document.clone());
            }
        }
        Ok(kept)
    }
}

fn read_after(time: Timestamp) -> DocBuf {
    raw! { "level" => "majority", "afterClusterTime" => time }
}

fn batches(documents: &[DocBuf]) -> impl Iterator<Item = &[DocBuf]> {
    crate::wire::batches(documents, BATCH_BYTES_MAX, |document| document.bytes().len())
}
