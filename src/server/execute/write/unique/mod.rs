//! Keeps the global indexes and `_id` unique, for the writes of a transaction: each is followed by a probe of every other shard.

mod copies;

use futures_util::future::join_all;

use super::sender::Sender;
use crate::cluster::commit::probes::shards_to_probe;
use crate::cluster::context::Sighting;
use crate::cluster::session::{Caller, Transaction};
use crate::core::error::{Code, Error, Result};
use crate::core::plan::WriteKind;
use crate::core::plan::unique::{Collision, Probe, are_indexed_alike, is_of_id};
use crate::core::routing::ShardId;
use crate::core::wire::{Doc, DocBuf, upserted};
use crate::support::future::boxed;

pub struct Guard<'a> {
    pub sender: &'a Sender<'a>,
    pub transaction: &'a Transaction,
}

/// Sends a batch to a shard, and keeps the constraints that span shards.
pub async fn send(sender: &Sender<'_>, shard: ShardId, batch: &[(usize, Doc<'_>)]) -> Result<DocBuf> {
    match sender.caller.transaction.filter(|_| sender.plan.guards.need_probes()) {
        Some(transaction) => boxed(|| send_and_probe(sender, transaction, shard, batch)).await,
        None => sender.send(shard, batch).await,
    }
}

/// Sends inserts, or one other statement, and answers as a shard with all the documents would.
async fn send_and_probe(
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
    let collision = if kind == WriteKind::Insert {
        // An earlier document may collide too. So may the failed one's `_id`, which mongod would name first.
        let is_duplicate = error.is_some_and(|own| own.has("keyValue") && !is_of_id(own));
        let tried = batch.iter().take(reply.doc().int("n").unwrap_or(0) as usize + usize::from(is_duplicate));
        guard.probe_others(shard, &Vec::from_iter(tried.map(|(_, own)| *own)), true).await?
    } else if error.is_none() {
        let (mut touched, new) = (touched?.unwrap_or_default(), upserted(reply.doc()).next());
        touched.extend(new.map(|id| (id.to_buf(), None)));
        let ids = Vec::from_iter(touched.keys().cloned());
        let written = transaction.read_ids(sender.caller, shard, collection.namespace(), &ids).await?;
        let has_moved = |new: &Doc| {
            let old = new.get("_id").and_then(|id| touched.get(&id.to_buf())?.as_ref());
            old.is_none_or(|old| !are_indexed_alike(collection, old.doc(), *new))
        };
        let moved = Vec::from_iter(written.iter().map(DocBuf::doc).filter(has_moved));
        guard.probe_others(shard, &moved, new.is_some()).await?.map(|(_, error)| (0, error))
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
        let has_ids = self.sender.plan.collection.guards_ids();
        if has_ids {
            self.may_have_rivals(documents)?;
        }
        self.probe_each(written, documents, has_ids, false).await
    }

    async fn probe_others(
        &self,
        written: ShardId,
        documents: &[Doc<'_>],
        are_new: bool,
    ) -> Result<Collision> {
        let has_ids = are_new && self.sender.plan.guards.ids && self.may_have_rivals(documents)?;
        self.probe_each(&[written], documents, has_ids, are_new).await
    }

    /// Whether another shard may have one of these `_id`s. From now on, this proxy takes none of them for new.
    fn may_have_rivals(&self, documents: &[Doc]) -> Result<bool> {
        let (ids, namespace) =
            (documents.iter().filter_map(|own| own.get("_id")), self.sender.plan.collection.namespace());
        match self.sender.caller.cluster.recent_ids.see(namespace, ids) {
            Sighting::InFlight => {
                Err(Error::new(Code::WRITE_CONFLICT, "another write is inserting this _id"))
            }
            sighting => Ok(sighting == Sighting::Old),
        }
    }

    /// Gives the first collision. As on mongod, one of `_id`s comes before one of values.
    async fn probe_each(
        &self,
        written: &[ShardId],
        documents: &[Doc<'_>],
        has_ids: bool,
        are_new: bool,
    ) -> Result<Collision> {
        let collection = &self.sender.plan.collection;
        if !has_ids && collection.record.global_indexes.is_empty() {
            return Ok(None);
        }
        for (first, probe) in Probe::all(collection, documents, has_ids) {
            let probe_on = async |shard| {
                let view = (shard, self.transaction.view_of(self.sender.caller, shard)?);
                let collision = self.probe(shard, &probe).await?;
                if let Some((at, _)) = collision.as_ref().filter(|_| !are_new) {
                    let (caller, document) = (self.sender.caller, [probe.original(*at)]);
                    Box::pin(Transaction::check_not_own(caller, view, collection.namespace(), &document))
                        .await?;
                }
                Ok(collision)
            };
            let outcomes = join_all(Vec::from_iter(shards_to_probe(collection, written).map(probe_on))).await;
            let collisions = outcomes.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten();
            if let Some((at, error)) =
                collisions.min_by_key(|(at, error)| (*at, !is_of_id(error.to_reply().doc())))
            {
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
        self.unless_orphan(shard, probe, collision).await
    }
}
