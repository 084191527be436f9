//! The one way in which a client's work reaches a shard: under the lease, in its transaction, and
//! within its time limit.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::concern::translate;
use super::delivery::deliver;
use super::outgoing::Outgoing;
use super::write_set::Tracker;
use super::{Effects, Transaction};
use crate::cluster::auth::User;
use crate::cluster::backend::{Lane, ReadPreference, Server, lifted_time_limit};
use crate::cluster::context::{Cluster, Shard};
use crate::cluster::fence::{Peer, Pin, expiry};
use crate::cluster::metrics::Reach;
use crate::core::command::{Command, CommandId};
use crate::core::error::{Code, Error, Result, succeeded};
use crate::core::routing::{Namespace, ShardId};
use crate::core::wire::{Builder, Doc, DocBuf, Sequence, Timestamp, Value, ValueBuf};
use crate::support::future::boxed;
use crate::support::memory::Room;

/// This many tries are enough for a write that waits behind transactions for minutes.
const EXPIRIES_MAX: u32 = 30;

#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub cluster: &'a Arc<Cluster>,
    pub command: &'a Command<'a>,
    /// `None` for the proxy's own work, and if there is no authentication.
    pub user: Option<&'a Arc<User>>,
    /// Shards see the proxy's account instead of the user, whose right to this has been checked.
    pub is_elevated: bool,
    pub pin: Option<&'a Pin>,
    pub transaction: Option<&'a Transaction>,
    /// The command's `maxTimeMS` is one budget for all that we do for it.
    pub deadline: Option<Instant>,
    /// Each shard's data agrees with the routing only from its minimum cluster time on.
    pub min_cluster_times: &'a [(ShardId, Timestamp)],
    /// The time at which its reads go, if it is a snapshot read outside a transaction.
    pub snapshot: Option<Timestamp>,
    pub reach: Option<&'a Reach>,
    pub effects: Option<&'a Effects>,
    pub peer: Option<&'a Peer<'a>>,
    /// Its reads and writes take this lane, also those that run beside its transaction.
    pub lane: Lane,
    /// Only a request that merges its shards' replies has room set aside.
    pub room: Option<&'a Room<'a>>,
    /// Its transaction notes which documents each write changes, for [`Transaction::take_touched`].
    pub notes_writes: bool,
    /// Its batch runs in a session that the proxy has lent it, and so is known to name no document twice.
    pub is_lent: bool,
}

#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    /// Follows the client's read preference.
    Read,
    /// A read that a write depends on, and so goes to the primary.
    Look,
    Write,
    /// A `getMore`, for the member that has the cursor.
    More(&'a Arc<Server>, Lane),
    /// A command of the proxy's own, by which it keeps track of the caller's transaction.
    Record,
    /// A write in a transaction of its own that never commits. It waits for redos as any write does.
    Probe,
    /// A commit, an abort or a kill.
    Release,
}

pub struct Answer {
    pub reply: DocBuf,
    pub server: Arc<Server>,
    /// For a write that reports one, the member's election term.
    pub term: Option<i64>,
}

impl<'a> Caller<'a> {
    pub fn new(cluster: &'a Arc<Cluster>, command: &'a Command<'a>, user: Option<&'a Arc<User>>) -> Self {
        let deadline = command.max_time_ms.map(|limit| Instant::now() + Duration::from_millis(limit as u64));
        Caller {
            cluster,
            command,
            user,
            is_elevated: false,
            pin: None,
            transaction: None,
            deadline,
            min_cluster_times: &[],
            snapshot: None,
            reach: None,
            effects: None,
            peer: None,
            room: None,
            notes_writes: false,
            is_lent: false,
            lane: if command.continues_transaction() { Lane::Transaction } else { Lane::Client },
        }
    }

    /// In a transaction, the account acts in the user's session.
    pub fn elevated(&self) -> Self {
        Caller { is_elevated: true, ..*self }
    }

    /// Gives the user whom the shards see.
    pub fn shard_user(&self) -> Option<&'a Arc<User>> {
        self.user.filter(|_| !self.is_elevated)
    }

    /// Sends a command once. Only one that is all of the client's work may go so, since a shard's
    /// error then holds for the client as it is. Any other goes by [`Caller::send`].
    pub async fn relay(
        &self,
        id: ShardId,
        body: Doc<'_>,
        sequences: &[Sequence],
        purpose: Purpose<'_>,
    ) -> Result<Answer> {
        match (self.transaction, self.pin) {
            // A transaction's statements need no expiry, since its commit must follow under the same lease.
            (Some(transaction), _) => {
                boxed(|| self.relay_in(transaction, id, body, sequences, purpose)).await
            }
            (None, Some(pin)) if pin.must_expire && matches!(purpose, Purpose::Write) => {
                boxed(|| self.relay_expiring(id, body, sequences)).await
            }
            _ => self.exchange(id, body, sequences, purpose).await,
        }
    }

    /// Keeps track of what the transaction reads and writes, in case it goes on to another shard.
    async fn relay_in(
        &self,
        transaction: &Transaction,
        shard: ShardId,
        body: Doc<'_>,
        sequences: &[Sequence],
        purpose: Purpose<'_>,
    ) -> Result<Answer> {
        let is_tracked = matches!(purpose, Purpose::Write)
            && (transaction.state.lock().has_stand_in_on(shard) || self.notes_writes);
        let answer = if is_tracked {
            let name = body.first().and_then(|first| first.value.as_str()).unwrap_or_default();
            let namespace = Namespace::new(body.str("$db").unwrap_or_default(), name);
            let tracker = Tracker { caller: self, transaction, shard, namespace };
            boxed(|| tracker.send(body, sequences)).await?
        } else {
            self.exchange(shard, body, sequences, purpose).await?
        };
        let mut state = transaction.state.lock();
        if matches!(purpose, Purpose::Read | Purpose::Look | Purpose::Write)
            && state.table.shards().len() > 1
            && !state.is_implicit
            && answer.reply.doc().flag("ok")
        {
            state.footprint.note(shard, body, sequences, answer.reply.doc());
        }
        Ok(answer)
    }

    /// A write can also expire while it waits on the shard, or if the shard's clock jumps. It then goes again.
    async fn relay_expiring(&self, id: ShardId, body: Doc<'_>, sequences: &[Sequence]) -> Result<Answer> {
        let (shard, failover_wait) = (self.cluster.shard(id)?, self.cluster.failover_wait());
        for _ in 0..EXPIRIES_MAX {
            self.in_time(shard.admit(self.pin, failover_wait)).await?;
            let renewed = shard.renewed().ok_or_else(|| Error::internal("a lease has no time"))?;
            let limited = expiry::limited(body, renewed);
            let body = limited.as_ref().map_or(body, DocBuf::doc);
            let answer = self.exchange(id, body, sequences, Purpose::Write).await?;
            if !expiry::has_expired(answer.reply.doc(), renewed) {
                return Ok(answer);
            }
            self.in_time(shard.renew_after(renewed, failover_wait)).await?;
        }
        let cause = format!("the shard {} kept beginning this write too late", shard.backend.name);
        Err(Error::new(Code::HOST_UNREACHABLE, format!("{cause}, so it has not run; send it again")))
    }

    pub(super) async fn exchange(
        &self,
        id: ShardId,
        body: Doc<'_>,
        sequences: &[Sequence],
        purpose: Purpose<'_>,
    ) -> Result<Answer> {
        let shard = self.cluster.shard(id)?;
        let preference = match purpose {
            Purpose::Read if self.transaction.is_none() => {
                ReadPreference::parse(self.command.read_preference)?
            }
            _ => ReadPreference::PRIMARY.clone(),
        };
        let starts = match (self.transaction, purpose) {
            (None, _) | (_, Purpose::More(..) | Purpose::Release) => false,
            (Some(transaction), _) => transaction.join(id, &shard.backend)?,
        };
        let lane = match purpose {
            Purpose::Release => Lane::Release,
            Purpose::More(_, Lane::Tail) => Lane::Tail,
            // An earlier part of its first statement may have taken locks.
            _ if self.transaction.is_some() && !starts => Lane::Transaction,
            _ => self.lane,
        };
        let _wait = self.reach.map(|reach| reach.wait_for(id));
        deliver(&Outgoing { caller: self, shard, body, sequences, purpose, preference, lane, starts }).await
    }

    /// Kills the cursor of a reply that there is no memory for, and gives the request's error.
    #[cold]
    pub(super) fn discard(&self, server: &Arc<Server>, reply: &DocBuf, refusal: Error) -> Error {
        let (id, lsid) = (reply.doc().cursor_id(), self.command.lsid.map(Doc::to_buf));
        if let Some(namespace) =
            reply.doc().doc("cursor").and_then(|cursor| cursor.str("ns")).filter(|_| id != 0)
        {
            tokio::spawn(server.kill_cursor(namespace, id, lsid.as_ref()));
        }
        if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) { expired() } else { refusal }
    }

    /// Like [`Caller::send`], with a reply of `ok: 0` as an error.
    pub async fn ask(&self, shard: ShardId, body: Doc<'_>, purpose: Purpose<'_>) -> Result<DocBuf> {
        succeeded(self.send(shard, body, &[], purpose).await?.reply)
    }

    /// Bounds a wait of our own. The shards keep the time limit for what they run.
    pub async fn in_time<T>(&self, wait: impl Future<Output = Result<T>>) -> Result<T> {
        let Some(deadline) = self.deadline else { return wait.await };
        if Instant::now() >= deadline {
            return Err(expired());
        }
        tokio::time::timeout_at(deadline, wait).await.map_err(|_| expired())?
    }

    pub(super) async fn concern(
        &self,
        shard: &Shard,
        body: Doc<'_>,
        purpose: Purpose<'_>,
        starts: bool,
        is_primary: bool,
    ) -> Result<Option<DocBuf>> {
        let own;
        let given = match (self.transaction, self.snapshot) {
            (Some(transaction), _) if starts => {
                own = transaction.opening_concern();
                own.as_ref().map(DocBuf::doc)
            }
            _ if matches!(
                purpose,
                Purpose::More(..) | Purpose::Record | Purpose::Probe | Purpose::Release
            ) =>
            {
                return Ok(None);
            }
            (Some(_), _) if self.command.starts_transaction => None,
            // A write acts on the latest data, whatever the set's default read concern.
            (None, _) if matches!(purpose, Purpose::Look) => {
                return Ok(Some(
                    body.doc("readConcern").map_or_else(|| raw! { "level" => "local" }, Doc::to_buf),
                ));
            }
            (None, Some(time)) => {
                own = Some(raw! { "level" => "snapshot", "atClusterTime" => time });
                own.as_ref().map(DocBuf::doc)
            }
            _ => self.command.read_concern.and_then(|_| body.doc("readConcern")),
        };
        let min_cluster_time =
            self.min_cluster_times.iter().filter(|(id, _)| *id == shard.id).map(|(_, time)| *time).max();
        translate(given, is_primary, min_cluster_time, shard).await
    }

    /// Replaces the fields that mean something else on a shard than they do on a router.
    pub(super) fn finish(
        &self,
        shard: ShardId,
        body: Doc,
        read_concern: Option<DocBuf>,
        starts: bool,
        purpose: Purpose,
    ) -> DocBuf {
        let mut builder = Builder::with_capacity(body.bytes().len() + 192);
        let session =
            self.transaction.and_then(|transaction| transaction.session_on(shard, self.is_elevated));
        for field in body {
            match field.name {
                b"startTransaction" if matches!(purpose, Purpose::Probe) => {
                    builder.put(field.name, true);
                }
                b"$clusterTime" | b"readConcern" | b"startTransaction" | b"recoveryToken" | b"$replData" => {}
                b"lsid" if let Some((lsid, _)) = &session => drop(builder.put(field.name, lsid)),
                b"txnNumber" if let Some((_, number)) = &session => drop(builder.put(field.name, number)),
                b"maxTimeMS" if self.deadline.is_some() => {}
                b"collectionUUID" => drop(builder.put(field.name, self.uuid_on(shard, field.value))),
                // Without a reply we couldn't tell when the write has ended, and its pin may go.
                b"writeConcern"
                    if field.value.as_doc().is_some_and(|concern| concern.int("w") == Some(0)) =>
                {
                    builder.put(field.name, field.value.as_doc().map(|concern| concern.with("w", 1)));
                }
                _ => drop(builder.put(field.name, field.value)),
            }
        }
        let is_more =
            || matches!(purpose, Purpose::More(..)) || CommandId::of_body(body) == CommandId::GetMore;
        let left = self.deadline.filter(|_| !is_more());
        let left =
            left.map(|deadline| deadline.saturating_duration_since(Instant::now()).as_millis() as i64 + 1);
        // A set's default limit is for its clients' reads, not for a part of a write or for the catalog.
        let is_own =
            matches!(purpose, Purpose::Look | Purpose::Record | Purpose::Probe) || shard == ShardId::CATALOG;
        let lifted = || is_own.then(|| lifted_time_limit(body)).flatten();
        builder
            .put("maxTimeMS", left.map(|left| left.min(i32::MAX.into())).or_else(|| lifted().map(i64::from)));
        builder.put("readConcern", read_concern).put("$replData", asks_for_term(body, purpose).then_some(1));
        builder.put("startTransaction", starts.then_some(true)).finish()
    }

    /// Clients know a sharded collection by its UUID on the primary shard, and each shard has its own.
    fn uuid_on(&self, shard: ShardId, given: Value) -> ValueBuf {
        let collection =
            self.pin.zip(self.command.namespace()).and_then(|(pin, name)| pin.table.collection(&name));
        let meant =
            collection.filter(|collection| given.as_uuid() == Some(collection.record.shard_copies[0].uuid));
        meant
            .and_then(|collection| collection.copy_on(shard))
            .map_or(given.to_buf(), |shard_copy| ValueBuf::new(shard_copy.uuid))
    }
}

/// Whether to ask for the member's term and for how far a majority has got. The replies of `insert`, `update` and
/// `delete` tell both by themselves.
pub(super) fn asks_for_term(body: Doc, purpose: Purpose) -> bool {
    body.first().is_some_and(|first| match purpose {
        Purpose::Write => !matches!(first.name, b"insert" | b"update" | b"delete"),
        Purpose::Release => first.name == b"commitTransaction",
        _ => false,
    })
}

fn expired() -> Error {
    Error::new(Code::MAX_TIME_EXPIRED, "operation exceeded time limit")
}
