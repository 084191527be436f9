//! Keeps the global indexes and `_id` unique, for the writes of a transaction: each is followed by a probe of every other shard.

mod copies;
mod ids;

use futures_util::future::join_all;

use super::sender::Sender;
use crate::cluster::commit::probes::shards_to_probe;
use crate::cluster::session::{Caller, Transaction, upserted};
use crate::core::error::{Code, Error, Result};
use crate::core::plan::WriteKind;
use crate::core::plan::unique::{Collision, Probe, are_indexed_alike};
use crate::core::routing::ShardId;
use crate::core::wire::{Doc, DocBuf};

pub struct Guard<'a> {
    pub sender: &'a Sender<'a>,
    pub transaction: &'a Transaction,
}

/// Sends inserts, or one other statement, and answers as a shard with all the documents would.
pub async fn send(
    sender: &Sender<'_>,
    transaction: &Transaction,
    shard: ShardId,
    batch: &[(usize, Doc<'_>)],
) -> Result<DocBuf> {
    let (guard, kind, collection) =
        (Guard { sender, transaction }, sender.plan.kind, &sender.plan.collection);
    let caller =
        Caller { notes_writes: kind != WriteKind::Insert && sender.plan.guards.values, ..*sender.caller };
    let result = Sender::new(&caller, sender.plan)?.send_as(kind, caller.command.body, shard, batch).await;
    let touched = caller.notes_writes.then(|| transaction.take_touched(shard)).transpose();
    let reply = result.clone().unwrap_or_else(|error| error.to_reply());
    let error = reply.doc().array("writeErrors").docs().next().or(result.is_err().then(|| reply.doc()));
    if let Some(error) = error {
        let found = touched.iter().flatten().flat_map(|touched| touched.values().flatten().map(DocBuf::doc));
        let statement = batch.get(error.int("index").unwrap_or(0) as usize).map(|(_, statement)| *statement);
        guard.doubt(shard, error, &Vec::from_iter(statement.into_iter().chain(found))).await?;
    }
    let upserted = Vec::from_iter(upserted(reply.doc()).map(|id| raw! { "_id" => id }));
    // mongod names `_id` first, if a document collides in several indexes.
    let is_duplicate = error
        .and_then(|own| own.doc("keyPattern"))
        .is_some_and(|key| key.iter().any(|own| own.name != b"_id"));
    let collision = if kind == WriteKind::Insert {
        // An earlier document may collide too.
        let stored = reply.doc().int("n").unwrap_or(0) as usize;
        let tried =
            Vec::from_iter(batch.iter().take(stored + usize::from(is_duplicate)).map(|(_, own)| *own));
        guard.probe_others(&[shard], &tried, &tried[..stored.min(tried.len())]).await?
    } else if error.is_none() {
        let touched = touched?.unwrap_or_default();
        let ids = Vec::from_iter(touched.keys().cloned());
        let written = transaction.read_ids(sender.caller, shard, collection.namespace(), &ids).await?;
        let has_moved = |new: &Doc| {
            let old = new.get("_id").and_then(|id| touched.get(&id.to_buf())?.as_ref());
            old.is_none_or(|old| !are_indexed_alike(collection, old.doc(), *new))
        };
        let moved = Vec::from_iter(written.iter().map(DocBuf::doc).filter(has_moved));
        let new = Vec::from_iter(upserted.iter().map(DocBuf::doc));
        guard.probe_others(&[shard], &new, &moved).await?.map(|(_, error)| (0, error))
    } else {
        None
    };
    match collision {
        None => result,
        Some((_, error)) if kind == WriteKind::FindAndModify => Err(Error::from_shard(error.to_reply())),
        Some((at, error)) => {
            Ok(raw! { "n" => at as i32, "writeErrors" => list![error.to_write_error(at)], "ok" => 1.0 })
        }
    }
}

impl Guard<'_> {
    /// Probes for documents that have changed shards.
    pub async fn probe_arrivals(&self, written: &[ShardId], documents: &[Doc<'_>]) -> Result<Collision> {
        let collection = &self.sender.plan.collection;
        let with_ids = if collection.guards_ids() { documents } else { &[] };
        self.may_have_rivals(with_ids)?;
        self.probe_each(written, with_ids, documents).await
    }

    /// `new` are the documents that a statement has made, and `changed` those to which it has given values.
    async fn probe_others(
        &self,
        written: &[ShardId],
        new: &[Doc<'_>],
        changed: &[Doc<'_>],
    ) -> Result<Collision> {
        let may_collide = self.sender.plan.guards.ids && self.may_have_rivals(new)?;
        self.probe_each(written, if may_collide { new } else { &[] }, changed).await
    }

    /// Gives the first collision. As on mongod, one of `_id`s comes before one of values.
    async fn probe_each(
        &self,
        written: &[ShardId],
        with_ids: &[Doc<'_>],
        with_values: &[Doc<'_>],
    ) -> Result<Collision> {
        let collection = &self.sender.plan.collection;
        let with_values = if collection.record.global_indexes.is_empty() { &[] } else { with_values };
        let probes = [Probe::of_ids(collection, with_ids), Probe::of_values(collection, with_values)];
        let on = async |shard: ShardId| {
            let mut collisions = Vec::new();
            for (first, probe) in probes.iter().flatten() {
                let Some((at, error)) = self.probe(shard, probe).await? else { continue };
                collisions.push((first + at, !probe.is_of_ids(), error));
                // The collision may have ended the transaction on this shard.
                if self.transaction.has_reached(shard) {
                    break;
                }
            }
            Ok::<_, Error>(collisions)
        };
        let others = shards_to_probe(collection, written);
        let collisions = join_all(others.map(on)).await.into_iter().collect::<Result<Vec<_>>>()?;
        let first = collisions.into_iter().flatten().min_by_key(|(at, is_of_values, _)| (*at, *is_of_values));
        Ok(first.map(|(at, _, error)| (at, error)))
    }

    async fn probe(&self, shard: ShardId, probe: &Probe<'_>) -> Result<Collision> {
        let (caller, transaction) = (self.sender.caller, self.transaction);
        let beside = transaction.probe_beside(caller, shard, probe).await;
        let has_met_one =
            beside.as_ref().map_or_else(|error| error.is(Code::WRITE_CONFLICT), Option::is_some);
        // What it has met may be a write of this transaction, or be newer than this transaction's snapshot.
        if !has_met_one || !transaction.has_reached(shard) {
            return beside;
        }
        if probe.is_of_ids() {
            return self.judge_ids(shard, probe.originals()).await;
        }
        let collision = transaction.probe_within(caller, shard, probe).await?;
        if let Some((at, error)) = &collision
            && !matches!(beside, Ok(Some((other, _))) if other == *at && !transaction.has_written_on(shard))
        {
            self.doubt(shard, error.to_reply().doc(), &[probe.originals()[*at]]).await?;
        }
        self.unless_orphan(shard, collision)
    }
}
