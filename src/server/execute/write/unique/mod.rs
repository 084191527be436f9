//! Keeps the global indexes, for the writes of a transaction: each is followed by a probe of every other shard.

mod copies;

use futures_util::future::join_all;

use super::sender::Sender;
use crate::cluster::session::{Caller, Transaction};
use crate::core::error::{Code, Error, Result};
use crate::core::plan::WriteKind;
use crate::core::plan::unique::{Collision, Probe, are_indexed_alike};
use crate::core::routing::ShardId;
use crate::core::wire::{Doc, DocBuf};

struct Guard<'a> {
    sender: &'a Sender<'a>,
    transaction: &'a Transaction,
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
    let caller = Caller { notes_writes: kind != WriteKind::Insert, ..*sender.caller };
    let result = Sender::new(&caller, sender.plan)?.send_as(kind, caller.command.body, shard, batch).await;
    let touched = caller.notes_writes.then(|| transaction.take_touched(shard)).transpose();
    let reply = result.clone().unwrap_or_else(|error| error.to_reply());
    let error = reply.doc().array("writeErrors").docs().next().or(result.is_err().then(|| reply.doc()));
    if let Some(error) = error {
        let found = touched.iter().flatten().flat_map(|touched| touched.values().flatten().map(DocBuf::doc));
        let statement = batch.get(error.int("index").unwrap_or(0) as usize).map(|(_, statement)| *statement);
        guard.doubt(shard, error, &Vec::from_iter(statement.into_iter().chain(found))).await?;
    }
    let collision = match touched {
        // An earlier document may collide too.
        Ok(None) => {
            let stored = batch.iter().take(reply.doc().int("n").unwrap_or(0) as usize);
            guard.probe_others(shard, &Vec::from_iter(stored.map(|(_, document)| *document))).await?
        }
        _ if error.is_some() => None,
        touched => {
            let touched = touched?.unwrap_or_default();
            let ids = Vec::from_iter(touched.keys().cloned());
            let written = transaction.read_ids(sender.caller, shard, collection.namespace(), &ids).await?;
            let has_moved = |new: &Doc| {
                let old = new.get("_id").and_then(|id| touched.get(&id.to_buf())?.as_ref());
                old.is_none_or(|old| !are_indexed_alike(collection, old.doc(), *new))
            };
            let moved = Vec::from_iter(written.iter().map(DocBuf::doc).filter(has_moved));
            guard.probe_others(shard, &moved).await?.map(|(_, error)| (0, error))
        }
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
    async fn probe_others(&self, written: ShardId, documents: &[Doc<'_>]) -> Result<Collision> {
        let collection = &self.sender.plan.collection;
        for (first, probe) in Probe::all(collection, documents) {
            let others = collection.chunks.owners().iter().filter(|shard| *shard != written);
            let outcomes = join_all(others.map(|shard| self.probe(shard, &probe))).await;
            let collisions = outcomes.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten();
            if let Some((at, error)) = collisions.min_by_key(|(at, _)| *at) {
                return Ok(Some((first + at, error)));
            }
        }
        Ok(None)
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
        let collision = transaction.probe_within(caller, shard, probe).await?;
        if let Some((at, error)) = &collision
            && !matches!(beside, Ok(Some((other, _))) if other == *at && !transaction.has_written_on(shard))
        {
            self.doubt(shard, error.to_reply().doc(), &[probe.original(*at)]).await?;
        }
        self.unless_orphan(shard, collision)
    }
}
