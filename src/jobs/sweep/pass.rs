//! One pass over a leftover range, under one token.

use std::sync::Arc;
use std::time::Instant;

use bson::Uuid;

use super::super::KeyIndex;
use super::super::batch_size::BatchSize;
use super::super::collections::{id_of, key_of, with_ids};
use super::super::leader::Leader;
use super::super::token::{Role, TokenSession};
use super::backlog::{Backlog, is_scattered};
use super::bypass::Watch;
use super::machine::Outcome;
use crate::backend::Backend;
use crate::error::{Code, Error, Result};
use crate::fence::Fence;
use crate::key::{Key, KeyRange};
use crate::routing::Collection;
use crate::routing::records::ForeignRecord;
use crate::wire::{Builder, DocBuf, ValueBuf};

const BATCH_KEY_BYTES_MAX: usize = 1024 * 1024;

pub struct Pass {
    backend: Arc<Backend>,
    collection: Arc<Collection>,
    uuid: Uuid,
    index: KeyIndex,
    session: TokenSession,
    watch: Watch,
    /// What is left. Starting each batch at the range's first key would wade through the deleted ones.
    rest: KeyRange,
    backlog: Backlog,
    batch_size: BatchSize,
}

impl Pass {
    pub async fn claim(
        leader: &Leader,
        collection: &Arc<Collection>,
        leftover: &ForeignRecord,
        watch: Watch,
    ) -> Result<Self> {
        let backend = leader.fence.backend(leftover.shard)?;
        let index = KeyIndex::on(&leader.fence, collection, leftover.shard).await?;
        let (token, is_paced) = (leader.draw_token(), leader.fence.settings.delete_pause_ms > 0);
        Ok(Pass {
            session: TokenSession::claim(backend.clone(), collection, Role::Sweep, token, leftover.id)
                .await?,
            rest: leftover.bounds.range(&collection.pattern)?,
            uuid: collection.uuid_on(leftover.shard)?,
            collection: collection.clone(),
            backlog: Backlog::default(),
            batch_size: if is_paced { BatchSize::steady() } else { BatchSize::default() },
            backend,
            index,
            watch,
        })
    }

    /// Finds and deletes a batch in one transaction, so an `_id` can't come to mean another document in between.
    pub async fn delete(&mut self, fence: &Fence) -> Result<Outcome> {
        let result = match self.backlog.take(&self.batch_size, BATCH_KEY_BYTES_MAX) {
            Some(ids) => self.delete_listed(&ids, fence).await,
            None => self.delete_first(fence).await,
        };
        match result {
            Err(error) if error.is(Code::TRANSACTION_TOO_LARGE) && self.batch_size.halve_for_good() => {
                Ok(Outcome::Done)
            }
            result => result,
        }
    }

    /// Deletes the documents with these `_id`s that are in the range.
    async fn delete_listed(&mut self, ids: &[ValueBuf], fence: &Fence) -> Result<Outcome> {
        let (began, mut find) = (Instant::now(), Builder::new());
        find.put("find", self.collection.namespace().collection()).put("collectionUUID", self.uuid);
        find.put("filter", with_ids(ids)).put("hint", "_id_");
        let mut found = self.find(find).await?;
        let pattern = &self.collection.pattern;
        found.retain(|document| pattern.key_of(document.doc()).is_ok_and(|key| self.rest.contains(&key)));
        Ok(match self.commit(&found, began, fence).await? {
            // Only a scan can tell that the range is empty.
            Outcome::Empty(_) => Outcome::Done,
            outcome => outcome,
        })
    }

    /// Deletes the first documents of what is left, by the key's index.
    async fn delete_first(&mut self, fence: &Fence) -> Result<Outcome> {
        let (began, size, mut found) = (Instant::now(), self.batch_size.get(), Vec::new());
        for mut find in self.index.scans(&self.rest, self.uuid) {
            find.put("showRecordId", true);
            found = self.find(find).await?;
            if !found.is_empty() {
                break;
            }
        }
        let batch = self
            .batch_size
            .first(&found, BATCH_KEY_BYTES_MAX, |document| document.bytes().len())
            .unwrap_or_default();
        let last = match self.last_key(batch) {
            Ok(last) => last,
            Err(error) => {
                self.session.abort().await;
                // A write around the proxy is the likely cause, and its message has the cure.
                return self.watch.problem(fence).await?.map(Outcome::Blocked).ok_or(error);
            }
        };
        let outcome = self.commit(batch, began, fence).await?;
        if let (Outcome::Done, true) = (&outcome, self.index.is_ordered()) {
            if let Some(last) = last.filter(|key| !key.is_max()) {
                self.rest.min = last;
            }
            if found.len() == size && is_scattered(&found) {
                let find = self.index.scan(&self.rest, self.uuid);
                self.backlog =
                    Backlog::read(&self.backend, self.collection.namespace().database(), find).await?;
            }
        }
        Ok(outcome)
    }

    /// Fails unless all of the documents are in the range.
    fn last_key(&self, documents: &[DocBuf]) -> Result<Option<Key>> {
        documents.iter().try_fold(None, |_, document| {
            let key = key_of(&self.collection.pattern, document.doc(), &self.backend)?;
            match self.rest.contains(&key) {
                true => Ok(Some(key)),
                false => Err(Error::internal(
                    "the shard's index and the proxy disagree on which keys are in the range",
                )),
            }
        })
    }

    /// Gives the keys and `_id`s of up to a batch.
    async fn find(&mut self, mut find: Builder) -> Result<Vec<DocBuf>> {
        let size = self.batch_size.get() as i64;
        find.put("projection", self.collection.pattern.projection()).put("singleBatch", true);
        let reply = self.session.run(find.put("limit", size).put("batchSize", size).finish(), &[]).await?;
        Ok(reply.doc().cursor_batch().docs().map(|document| reply.share(document)).collect())
    }

    /// Deletes what the transaction has found, and ends it.
    async fn commit(&mut self, documents: &[DocBuf], began: Instant, fence: &Fence) -> Result<Outcome> {
        let ids: Vec<_> = documents.iter().filter_map(id_of).collect();
        let deletes = list![raw! { "q" => with_ids(&ids), "limit" => 0, "hint" => "_id_" }];
        let delete = raw! { "delete" => self.collection.namespace().collection(), "deletes" => deletes, "collectionUUID" => self.uuid };
        // The check covers all that the transaction's snapshot has, and a later write conflicts with the delete.
        let (problem, deleted) = tokio::join!(self.watch.problem(fence), self.session.run(delete, &[]));
        if let Some(problem) = problem? {
            self.session.abort().await;
            return Ok(Outcome::Blocked(problem));
        }
        // With nothing left, the commit proves that we still had the token, and that a majority has what we saw.
        let time = self.session.commit(-deleted?.doc().int("n").unwrap_or(0)).await?;
        self.batch_size.took(documents.len(), began.elapsed());
        Ok(if documents.is_empty() { Outcome::Empty(time) } else { Outcome::Done })
    }
}
