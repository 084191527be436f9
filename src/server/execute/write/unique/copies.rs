//! Keeps a move's copy from causing a false duplicate in a global index.
//!
//! The copy may have a value that its document has since given up. It is then brought up to date, and the write's
//! transaction runs again. It isn't just deleted, since a cursor from before the move may still need it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::Ordering::Relaxed;

use super::super::sender::{identity, owner_of_copy};
use super::Guard;
use crate::cluster::backend::ControlSession;
use crate::cluster::jobs::range_deletion::save_if_written;
use crate::cluster::session::{Caller, Purpose};
use crate::core::error::{Code, Error, Result};
use crate::core::plan::place;
use crate::core::plan::unique::{Collision, Probe, are_indexed_alike, indexes_of, is_of_id, suspects};
use crate::core::routing::ShardId;
use crate::core::wire::{Doc, DocBuf, ValueBuf};

/// A duplicate is believed only if it comes again within the same such period, and not after another write's long ago.
const DOUBT_PERIOD_MS: i64 = 10_000;
const SUSPECTS_MAX: i64 = 100;
/// A copy's new value may be held by another stale copy, and so on.
const CHAIN_MAX: usize = 4;

impl Guard<'_> {
    /// Fails with a transient error if `error` is a duplicate that a stale copy may have caused.
    pub async fn doubt(&self, shard: ShardId, error: Doc<'_>, sources: &[Doc<'_>]) -> Result<()> {
        let collection = &self.sender.plan.collection;
        if !collection.is_orphaned_on(shard) || indexes_of(collection, error).next().is_none() {
            return Ok(());
        }
        let found = self.suspects(shard, error, sources).await?;
        for copy in &found {
            if self.is_stale(shard, copy.doc()).await? {
                // If this fails, so will the next attempt, which tries again.
                let _ = self.refresh(shard, copy, CHAIN_MAX).await;
                return Err(in_the_way());
            }
        }
        // The value was the transaction's own, or that of a copy which has just gone. A second try tells which.
        let mut hasher = DefaultHasher::new();
        let period = bson::DateTime::now().timestamp_millis() / DOUBT_PERIOD_MS;
        (shard, period, error.doc("keyValue").map(Doc::bytes)).hash(&mut hasher);
        let (hash, doubted) = (hasher.finish(), &self.sender.caller.cluster.doubted_duplicates);
        let is_confirmed = || doubted[hash as usize % doubted.len()].swap(hash, Relaxed) == hash;
        if found.is_empty() && !is_confirmed() { Err(in_the_way()) } else { Ok(()) }
    }

    /// A probe within the transaction can't take orphans out of its way. Only they collide with it in an index that
    /// isn't global, and one may have its `_id`.
    pub(super) async fn unless_orphan(
        &self,
        shard: ShardId,
        probe: &Probe<'_>,
        collision: Collision,
    ) -> Result<Collision> {
        let collection = &self.sender.plan.collection;
        let Some((at, error)) = collision.as_ref().filter(|_| collection.is_orphaned_on(shard)) else {
            return Ok(collision);
        };
        let (error, probed) = (error.to_reply(), probe.original(*at));
        let is_false = match is_of_id(error.doc()) {
            true => self.has_stale_id(shard, probed).await?,
            false => indexes_of(collection, error.doc()).next().is_none(),
        };
        if is_false { Err(in_the_way()) } else { Ok(collision) }
    }

    /// Whether the shard has the document's `_id` only in a copy of a document that is gone. Such a copy is deleted
    /// if it can be.
    async fn has_stale_id(&self, shard: ShardId, document: Doc<'_>) -> Result<bool> {
        let Some(holder) = self.original(shard, document, "local").await? else { return Ok(false) };
        let Some(owner) = owner_of_copy(self.sender, shard, holder.doc()) else { return Ok(false) };
        let (caller, ids) = (self.sender.caller, Vec::from_iter(document.get("_id").map(|id| id.to_buf())));
        let original = match self.transaction.has_written_on(owner) {
            true => self
                .transaction
                .read_ids(caller, owner, self.sender.plan.collection.namespace(), &ids)
                .await?
                .pop(),
            false => self.original(owner, document, "local").await?,
        };
        let key = |own: Doc| place(&self.sender.plan.collection, own).ok();
        let is_false = original.is_none_or(|own| key(own.doc()) == key(document));
        if is_false {
            // If this fails, so will the next attempt, which tries again.
            let _ = self.refresh(shard, &holder, CHAIN_MAX).await;
        }
        Ok(is_false)
    }

    async fn suspects(&self, shard: ShardId, error: Doc<'_>, sources: &[Doc<'_>]) -> Result<Vec<DocBuf>> {
        let mut found = Vec::new();
        for index in indexes_of(&self.sender.plan.collection, error) {
            found.extend(self.find(shard, suspects(index, error, sources), "local").await?);
        }
        Ok(found)
    }

    async fn is_stale(&self, shard: ShardId, document: Doc<'_>) -> Result<bool> {
        let (caller, collection) = (self.sender.caller, &self.sender.plan.collection);
        let Some(owner) = owner_of_copy(self.sender, shard, document) else { return Ok(false) };
        let ids = Vec::from_iter(document.get("_id").map(|id| id.to_buf()));
        let original = match self.transaction.has_written_on(owner) {
            true => self.transaction.read_ids(caller, owner, collection.namespace(), &ids).await?.pop(),
            false => self.original(owner, document, "local").await?,
        };
        Ok(original.is_none_or(|original| !are_indexed_alike(collection, original.doc(), document)))
    }

    /// Replaces a copy by what its owner has now, or deletes it if the owner has nothing under its key.
    async fn refresh(&self, shard: ShardId, copy: &DocBuf, chain: usize) -> Result<()> {
        let (caller, collection) = (self.sender.caller, &self.sender.plan.collection);
        let (database, name) = (caller.command.database, caller.command.subject);
        let Some(owner) = owner_of_copy(self.sender, shard, copy.doc()) else { return Ok(()) };
        let mut session = ControlSession::new(caller.cluster.backend(shard)?);
        let change = |field: &str, change: ValueBuf| {
            raw! { "findAndModify" => name, "query" => identity(self.sender, copy.doc(), true), field => change, "bypassDocumentValidation" => true }
        };
        // The original is read while the copy is locked, or this could undo what the mover has just written.
        let lock = raw! { "$set" => raw! { "shardgateLock" => bson::oid::ObjectId::new() } };
        let locked = session.run(database, change("update", ValueBuf::new(lock)), &[]).await?;
        let Some(copy) = locked.doc().doc("value").map(|copy| locked.share(copy)) else { return Ok(()) };
        let key = |document: &DocBuf| place(collection, document.doc()).ok();
        // A change that could yet be rolled back would never reach the mover.
        let original =
            self.original(owner, copy.doc(), "linearizable").await?.filter(|own| key(own) == key(&copy));
        let command = match &original {
            Some(original) => change(
                "update",
                ValueBuf::new(list![raw! { "$replaceWith" => raw! { "$literal" => original } }]),
            ),
            None => change("remove", ValueBuf::new(true)),
        };
        if let Err(error) = session.run(database, command, &[]).await {
            let sources = Vec::from_iter(original.as_ref().map(DocBuf::doc));
            for other in
                self.suspects(shard, error.to_reply().doc(), &sources).await?.iter().filter(|_| chain > 0)
            {
                let _ = Box::pin(self.refresh(shard, other, chain - 1)).await;
            }
            return Err(error);
        }
        save_if_written(caller.cluster, collection, shard, &[copy]).await?;
        session.commit().await.map(drop)
    }

    async fn original(&self, owner: ShardId, copy: Doc<'_>, level: &str) -> Result<Option<DocBuf>> {
        Ok(self.find(owner, raw! { "filter" => identity(self.sender, copy, false) }, level).await?.pop())
    }

    /// Reads outside the transaction, under the proxy's account. The user sees none of it.
    async fn find(&self, shard: ShardId, query: DocBuf, level: &str) -> Result<Vec<DocBuf>> {
        let command = self.sender.caller.command;
        let mut find =
            raw! { "find" => command.subject, "limit" => SUSPECTS_MAX, "singleBatch" => true }.into_builder();
        find.extend(query.doc()).put("readConcern", raw! { "level" => level }).put("$db", command.database);
        let caller = Caller { transaction: None, ..self.sender.caller.elevated() };
        let reply = caller.ask(shard, find.finish().doc(), Purpose::Look).await?;
        Ok(reply.doc().cursor_batch().docs().map(|found| reply.share(found)).collect())
    }
}

fn in_the_way() -> Error {
    let cause = "a move has left an old copy of a document that had this unique value";
    Error::new(Code::NO_SUCH_TRANSACTION, format!("{cause}; try again, or after the move"))
}
