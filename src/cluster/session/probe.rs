//! Asks a shard whether documents that a transaction has written elsewhere collide with its own.
//!
//! The transaction's write comes first, and keeps its locks until the commit. So of two rivals, the probe of at
//! least one meets the other's write.

use std::collections::BTreeSet;

use super::moment::WRITES_MAX;
use super::{Caller, Purpose, Transaction};
use crate::cluster::backend::Lane;
use crate::core::error::{Code, Error, Result, fully_succeeded};
use crate::core::plan::Access;
use crate::core::plan::unique::{Collision, Probe};
use crate::core::routing::{Namespace, ShardId};
use crate::core::wire::{Doc, DocBuf, Sequence, Timestamp};

impl Transaction {
    /// Probes in a transaction beside this one, which sees the shard as it is now and leaves no trace.
    pub async fn probe_beside(
        &self,
        caller: &Caller<'_>,
        shard: ShardId,
        probe: &Probe<'_>,
    ) -> Result<Collision> {
        let mut obstacles = Vec::new();
        loop {
            match self.probe_once(caller, shard, probe, probe.clearing(shard, &obstacles)?).await? {
                Some((_, error)) if probe.note_obstacle(shard, &error, &mut obstacles) => {}
                collision => return Ok(collision),
            }
        }
    }

    async fn probe_once(
        &self,
        caller: &Caller<'_>,
        shard: ShardId,
        probe: &Probe<'_>,
        clearing: Option<DocBuf>,
    ) -> Result<Collision> {
        let sessions = &caller.cluster.spare_sessions;
        let beside = Caller { transaction: None, lane: Lane::Transaction, ..caller.elevated() };
        let session = sessions.take();
        let send = async |fields: DocBuf, sequences: &[Sequence], starts: bool| {
            let mut body = fields.into_builder();
            body.extend(session.envelope().doc()).put("startTransaction", starts.then_some(true));
            let body = body.put("$db", caller.command.database).finish();
            beside.send(shard, body.doc(), sequences, Purpose::Probe).await
        };
        let starts = clearing.is_none();
        if let Some(clearing) = clearing {
            fully_succeeded(send(clearing, &[], true).await?.reply)?;
        }
        let (body, documents) = probe.insertion(true);
        let reply = send(body, &[documents], starts).await?.reply;
        sessions.give_back(session);
        self.judge(shard, probe, reply)
    }

    /// Probes in this transaction, which sees its own writes. A collision aborts it on the shard.
    pub async fn probe_within(
        &self,
        caller: &Caller<'_>,
        shard: ShardId,
        probe: &Probe<'_>,
    ) -> Result<Collision> {
        let send = async |fields: DocBuf, sequences: &[Sequence]| {
            let body = self.own_command(caller.command.database, fields);
            caller.elevated().send(shard, body.doc(), sequences, Purpose::Record).await
        };
        let (body, documents) = probe.hidden_insertion();
        let collision = self.judge(shard, probe, send(body, &[documents]).await?.reply)?;
        for command in probe.removal().into_iter().filter(|_| collision.is_none()) {
            fully_succeeded(send(command, &[]).await?.reply)?;
        }
        Ok(collision)
    }

    /// A probe or a write that goes to the shard now sees all of its writes up to this time. `None` if the
    /// transaction sees the shard at the time of its snapshot.
    pub fn view_of(&self, caller: &Caller<'_>, shard: ShardId) -> Result<Option<Timestamp>> {
        let reached = caller.cluster.backend(shard)?.gossip().reached();
        Ok(self.state.lock().participants.get(&shard).map_or(Some(reached), |own| own.sees))
    }

    /// Fails if a document may have collided with itself, as it was on a shard that it has just left. That shard's
    /// part of the commit may have come later than the other's, or than this transaction's `view` of it.
    pub async fn check_not_own(
        caller: &Caller<'_>,
        (shard, view): (ShardId, Option<Timestamp>),
        namespace: &Namespace,
        documents: &[Doc<'_>],
    ) -> Result<()> {
        let Some(view) = view else { return Ok(()) };
        let access = Access {
            namespaces: [namespace.clone()].into(),
            shards: [shard].into_iter().collect(),
            ..Access::default()
        };
        // Picking a time waits for the commits that are under way.
        caller.pick_time(&access).await?;
        let writes =
            caller.cluster.backend(shard)?.writes_after(view, &access.namespaces, WRITES_MAX).await?;
        let ids = BTreeSet::from_iter(documents.iter().filter_map(|own| Some(own.get("_id")?.to_buf())));
        match writes
            .is_some_and(|writes| !writes.iter().any(|write| write.in_transaction && ids.contains(&write.id)))
        {
            true => Ok(()),
            false => Err(Error::new(Code::WRITE_CONFLICT, "the document has just changed shards")),
        }
    }

    fn judge(&self, shard: ShardId, probe: &Probe, reply: DocBuf) -> Result<Collision> {
        let (term, collision) = (reply.doc().term(), probe.collision(reply)?);
        let term = term.ok_or_else(|| Error::internal("a shard's reply to a write names no election"))?;
        self.state.lock().probed.note(shard, term);
        Ok(collision)
    }

    pub(super) async fn confirm_probes(&self, caller: &Caller<'_>) -> Result<()> {
        let probed = self.state.lock().probed.clone();
        caller.in_time(probed.confirm(&caller.cluster.fence)).await
    }
}
