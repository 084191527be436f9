//! What is particular to the probes for `_id`. One that succeeded within the transaction would show in change
//! streams, so the transaction's own view is read instead.

use std::collections::BTreeSet;

use super::super::stale::owner_of_copy;
use super::Guard;
use crate::cluster::session::Sighting;
use crate::core::error::{Code, Error, Result};
use crate::core::key::Key;
use crate::core::plan::unique::{Collision, Probe};
use crate::core::routing::ShardId;
use crate::core::wire::Doc;

impl Guard<'_> {
    /// Whether another shard may have one of these `_id`s. From now on, this proxy takes none of them for new.
    pub(super) fn may_have_rivals(&self, documents: &[Doc]) -> Result<bool> {
        let (ids, namespace) =
            (documents.iter().filter_map(|own| own.get("_id")), self.sender.plan.collection.namespace());
        match self.sender.caller.cluster.recent_ids.see(namespace, ids) {
            Sighting::InFlight => Err(rival()),
            sighting => Ok(sighting == Sighting::Old),
        }
    }

    /// Follows a probe that has met something on a shard which the transaction has reached.
    pub(super) async fn judge_ids(&self, shard: ShardId, documents: &[Doc<'_>]) -> Result<Collision> {
        let (caller, collection, transaction) =
            (self.sender.caller, &self.sender.plan.collection, self.transaction);
        let ids = Vec::from_iter(documents.iter().filter_map(|own| Some(own.get("_id")?.to_buf())));
        let mut seen = transaction.read_ids(caller, shard, collection.namespace(), &ids).await?;
        seen.retain(|own| owner_of_copy(self.sender, shard, own.doc()).is_none());
        let seen = BTreeSet::from_iter(seen.iter().filter_map(|own| own.doc().get("_id").map(Key::of)));
        if !seen.is_empty() {
            // This probe is sure to fail, and gives mongod's own error. Under a collation, only it can tell where.
            let is_seen = |own: &Doc| own.get("_id").is_some_and(|id| seen.contains(&Key::of(id)));
            let from = documents.iter().position(is_seen).filter(|_| collection.is_simple(None)).unwrap_or(0);
            for (first, probe) in Probe::of_ids(collection, &documents[from..]) {
                if let Some((at, error)) = transaction.probe_within(caller, shard, &probe).await? {
                    return Ok(Some((from + first + at, error)));
                }
            }
            return Err(rival());
        }
        let is_freed = |own: &Doc| {
            own.get("_id").is_some_and(|id| transaction.has_freed(shard, collection.namespace(), id))
        };
        let others = Vec::from_iter(documents.iter().copied().filter(|own| !is_freed(own)));
        for (_, probe) in Probe::of_ids(collection, &others) {
            // The document is newer than the transaction's snapshot. An upsert that runs again will find it.
            if transaction.probe_beside(caller, shard, &probe).await?.is_some() {
                return Err(rival());
            }
        }
        Ok(None)
    }
}

fn rival() -> Error {
    Error::new(Code::WRITE_CONFLICT, "another write has just used this _id; start the transaction again")
}
