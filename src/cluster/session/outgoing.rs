//! A caller's command on its way to a mongod.

use std::sync::Arc;

use tokio::time::Instant;

use super::caller::asks_for_term;
use super::delivery::{Replay, Request, outlast_write};
use super::{Answer, Caller, Purpose, was_replayed};
use crate::cluster::backend::{Backend, ConnectionId, Identity, Lane, Pooled, ReadPreference, Server};
use crate::cluster::context::{LiveShard, Shard};
use crate::cluster::fence::{Fence, Pin};
use crate::core::error::{Result, is_shed};
use crate::core::routing::ShardId;
use crate::core::wire::{Doc, DocBuf, Sequence, Timestamp};
use crate::support::clock::SystemClock;
use crate::support::memory::Room;

pub struct Outgoing<'a> {
    pub caller: &'a Caller<'a>,
    pub shard: Arc<Shard>,
    pub body: Doc<'a>,
    pub sequences: &'a [Sequence],
    pub purpose: Purpose<'a>,
    pub preference: ReadPreference,
    pub lane: Lane,
    /// Whether this command starts the caller's transaction on the shard.
    pub starts: bool,
}

impl<'a> Outgoing<'a> {
    /// A write's reply is never refused for want of memory, since the client must learn its outcome.
    fn room(&self) -> Option<&'a Room<'a>> {
        self.caller.room.filter(|_| !self.is_write())
    }
}

impl Request for Outgoing<'_> {
    type Shard = LiveShard;
    type Prepared = Option<DocBuf>;
    type Connection = Pooled;
    type Receipt = (Arc<Server>, ConnectionId);
    type Reply = DocBuf;
    type Answer = Answer;

    fn fence(&self) -> &Fence<LiveShard> {
        &self.caller.cluster.fence
    }

    fn shard(&self) -> &Shard {
        &self.shard
    }

    fn pin(&self) -> Option<&Pin> {
        self.caller.pin
    }

    fn is_write(&self) -> bool {
        matches!(self.purpose, Purpose::Write | Purpose::Probe)
    }

    fn in_transaction(&self) -> bool {
        self.caller.transaction.is_some() || matches!(self.purpose, Purpose::Probe)
    }

    fn in_time<T>(&self, wait: impl Future<Output = Result<T>>) -> impl Future<Output = Result<T>> {
        self.caller.in_time(wait)
    }

    fn prepare(&self) -> impl Future<Output = Result<Option<DocBuf>>> {
        self.caller.concern(&self.shard, self.body, self.purpose, self.starts, self.preference.is_primary())
    }

    async fn connect(&self, name: &Arc<str>) -> Result<Pooled> {
        // The catalog's replica set may not know the user at all.
        let user = self.caller.shard_user().filter(|_| self.shard.id != ShardId::CATALOG);
        let identity = Identity { app_name: name, user, command: self.body };
        match self.purpose {
            Purpose::More(server, _) => server.clone().connect(self.lane, identity, false).await,
            _ => self.shard.backend.connect(&self.preference, self.lane, identity).await,
        }
    }

    fn term_of(&self, connection: &Pooled) -> i64 {
        connection.server.term()
    }

    fn receipt(&self, connection: &Pooled) -> Self::Receipt {
        (connection.server.clone(), connection.id())
    }

    async fn send(&self, concern: Option<DocBuf>, connection: &mut Pooled) -> Result<DocBuf> {
        let id = self.shard.id;
        let body = self.caller.finish(id, self.body, concern, self.starts, self.purpose);
        self.caller.reach.inspect(|reach| reach.add(id));
        // A tailing cursor waits by design, so its time says nothing of the shard's latency.
        let timer = self.shard.latency.as_ref().filter(|_| self.lane != Lane::Tail);
        let timer = timer.map(|latency| (latency, Instant::now()));
        let room = self.room().map(|room| (room, id.0));
        let reply = connection.exchange_within(body, self.sequences, room).await?;
        timer.inspect(|(latency, began)| latency.record(began.elapsed()));
        Ok(reply)
    }

    #[cold]
    fn keep_pin(&self, (server, connection): &Self::Receipt, name: &Arc<str>, pin: Pin) {
        let (backend, server, connection, name) =
            (self.shard.backend.clone(), server.clone(), *connection, name.clone());
        self.caller.cluster.spawn(Lane::Errand.carry(async move {
            outlast_write(&SystemClock, pin, || has_ended(&backend, &server, connection, &name)).await;
        }));
    }

    fn receive(&self, reply: DocBuf, (server, _): Self::Receipt) -> Result<Answer> {
        if let Some(refusal) = self.room().and_then(Room::refusal) {
            return Err(self.caller.discard(&server, &reply, refusal));
        }
        if self.shard.id == ShardId::CATALOG {
            // The catalog's replica set may have a clock of its own.
            let reply = reply.doc().without(&["$clusterTime", "operationTime"]).finish();
            return Ok(Answer { reply, server, term: None });
        }
        if !self.is_write() {
            if !asks_for_term(self.body, self.purpose) {
                return Ok(Answer { reply, server, term: None });
            }
            self.shard.backend.hear_write(Some(Doc::EMPTY), reply.doc());
            return Ok(Answer { reply: reply.doc().without(&["$replData"]).finish(), server, term: None });
        }
        if server.is_suspect() {
            self.shard.sweeps.shake();
        }
        let term = match self.in_transaction() {
            true => reply.doc().term(),
            false => self.shard.backend.hear_write(self.body.doc("writeConcern"), reply.doc()),
        };
        let reply = if asks_for_term(self.body, self.purpose) {
            reply.doc().without(&["$replData"]).finish()
        } else {
            reply
        };
        Ok(Answer { reply, server, term })
    }

    fn term_in(&self, answer: &Answer) -> Option<i64> {
        answer.term
    }

    fn accept(&self, answer: &Answer) -> Result<Option<Replay>> {
        let (Caller { transaction, command, pin, .. }, reply) = (self.caller, answer.reply.doc());
        if let Some(transaction) = transaction.filter(|_| self.starts && is_shed(reply)) {
            transaction.leave(self.shard.id);
        }
        if let Some(transaction) = transaction.filter(|_| self.is_write() && has_written(reply)) {
            transaction.wrote_on(self.shard.id)?;
        }
        let is_sharded =
            || pin.zip(command.namespace()).is_some_and(|(pin, name)| pin.table.collection(&name).is_some());
        let is_replay = command.is_retryable_write() && was_replayed(reply) && is_sharded();
        let replayed = || reply.array("retriedStmtIds").iter().count() as i64;
        Ok(is_replay.then(|| Replay {
            has_written_more: reply.int("n") > Some(replayed()),
            is_batch: replayed() > 1,
        }))
    }

    async fn last_write_time(&self) -> Result<Option<Timestamp>> {
        let Caller { cluster, command, .. } = self.caller;
        let find = raw! { "find" => "transactions", "filter" => raw! { "_id.id" => command.session(), "txnNum" => command.txn_number } };
        let sessions = cluster.backend(self.shard.id)?.read("config", find).await?;
        let time = |session: &DocBuf| session.doc().doc("lastWriteOpTime")?.get("ts")?.as_timestamp();
        Ok(sessions.iter().filter_map(time).max())
    }
}

/// Whether nothing that was sent over this connection can still be running on the shard's primary.
async fn has_ended(backend: &Backend, server: &Server, connection: ConnectionId, name: &str) -> Result<bool> {
    let primary = backend.primary().await?;
    let filter = raw! { "connectionId" => connection.number, "appName" => name };
    Ok(primary.address != server.address
        || primary.operations(filter).await?.is_empty()
        || connection.is_from_before(primary.run("admin", raw! { "hello" => 1 }).await?.doc()))
}

/// A reply that doesn't count what it changed, such as that of `create`, counts as a write.
fn has_written(reply: Doc) -> bool {
    let counts: &[&str] = match reply.doc("lastErrorObject") {
        _ if !reply.flag("ok") => return false,
        Some(outcome) => return outcome.flag("n"),
        None if reply.has("nInserted") => &["nInserted", "nModified", "nUpserted", "nDeleted"],
        None if reply.has("nModified") => &["nModified", "upserted"],
        None if reply.has("n") => &["n"],
        None => return true,
    };
    counts.iter().any(|count| reply.flag(count))
}
