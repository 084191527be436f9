//! A client's transaction: its shards, its pins, and the session that it has on each shard.

use std::collections::BTreeMap;
use std::sync::Arc;

use bson::Uuid;
use parking_lot::Mutex;

use super::Caller;
use super::concern::time_in;
use super::footprint::Footprint;
use super::joint::Joint;
use super::write_set::WriteSet;
use crate::cluster::auth::User;
use crate::cluster::backend::Backend;
use crate::cluster::commit::probes::Probed;
use crate::cluster::commit::snapshot::Snapshot;
use crate::cluster::commit::stand_in::Salt;
use crate::cluster::fence::ledger::Intent;
use crate::cluster::fence::{Holder, Pin, Routes, Subject};
use crate::core::error::{Code, Error, Result};
use crate::core::plan::Access;
use crate::core::routing::records::CATALOG_FORMAT;
use crate::core::routing::{Namespace, ShardId, ShardSet, Table};
use crate::core::wire::{Doc, DocBuf, Timestamp};
use crate::support::clock::Moment;

pub struct Transaction {
    pub number: i64,
    pub(super) user: Option<Arc<User>>,
    pub(super) began: Moment,
    /// The fields by which the client names it.
    pub(super) envelope: DocBuf,
    pub(super) read_concern: Option<DocBuf>,
    pub(super) salt: Salt,
    /// Transactions that begin alike have the same kind.
    pub(super) kind: usize,
    pub(super) state: Mutex<State>,
    turn: tokio::sync::Mutex<()>,
    holder: Arc<Holder>,
}

/// The participants and the decision, in one place.
#[derive(Default)]
pub(super) struct State {
    /// Every statement is planned by this one table.
    pub table: Arc<Table>,
    /// The first shard that a statement goes to. It sees the client's own session, and decides a commit on several shards.
    pub first: Option<ShardId>,
    pub participants: BTreeMap<ShardId, Participant>,
    pub writers: ShardSet,
    pub phase: Phase,
    /// The pins are kept until the deciding shard can no longer commit.
    pub pins: Vec<(Namespace, Pin)>,
    /// Once this is set, the shards that join open the transaction at its time.
    pub snapshot: Option<Arc<Snapshot>>,
    pub footprint: Footprint,
    /// The intents that it sees as open on its first shard, once it has looked.
    pub open_intents: Option<Vec<Intent>>,
    pub write_sets: BTreeMap<ShardId, WriteSet>,
    /// A commit on several shards, from when it is prepared until it has ended on all.
    pub joint: Option<Arc<Joint>>,
    /// The proxy has begun it for a write that its client sent outside any. Such a write promises no one moment.
    pub is_implicit: bool,
    /// Its driver may send no recovery token. So its first shard decides it even if it hasn't written there, since
    /// only there can another proxy find it by the client's session.
    pub may_lack_token: bool,
    pub probed: Probed,
}

pub(super) struct Participant {
    /// The shard keeps the transaction until then, at least.
    pub expires: Moment,
    /// If the transaction didn't open at the time of its snapshot, it sees every write up to this time.
    pub sees: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Phase {
    #[default]
    Open,
    /// The deciding shard has been asked to commit, and only it knows the outcome.
    Committing,
    Aborted,
}

impl State {
    pub fn shards(&self) -> ShardSet {
        self.participants.keys().copied().collect()
    }

    /// Proxies of the catalog's first format know nothing of intents, so until they have all gone a transaction
    /// writes on one shard, in the client's session.
    pub fn may_write_on_several(&self) -> bool {
        self.table.format >= CATALOG_FORMAT
    }

    pub fn has_stand_in_on(&mut self, shard: ShardId) -> bool {
        *self.first.get_or_insert(shard) != shard && self.may_write_on_several()
    }

    /// The shard whose commit is that of the whole transaction, if it has written or may lack a token.
    pub fn decider(&self) -> Option<ShardId> {
        if self.writers.len() > 1 || self.may_lack_token { self.first } else { self.writers.only() }
    }

    /// The shards that must commit together.
    pub fn committers(&self) -> ShardSet {
        let first = self.first.filter(|_| self.may_lack_token && !self.writers.is_empty());
        self.writers.iter().chain(first).collect()
    }
}

impl Transaction {
    pub(super) fn new(caller: &Caller, number: i64, salt: Salt, kind: usize) -> Self {
        let (command, user) = (caller.command, caller.user.cloned());
        let holder = Holder::new(
            Subject::Transaction { session: command.session().unwrap_or_default() },
            caller.peer,
            caller.user,
        );
        Transaction {
            number,
            user,
            began: Moment::now(),
            envelope: envelope_of(caller),
            read_concern: command.read_concern.map(Doc::to_buf),
            salt,
            kind,
            state: Mutex::new(State { may_lack_token: may_lack_token(caller), ..State::default() }),
            turn: tokio::sync::Mutex::default(),
            holder,
        }
    }

    /// A statement holds this while it runs, and a commit until the deciding shard may be asked. A client that
    /// has given up on a statement may commit while that still runs, and the commit must know all that it did.
    pub async fn take_turn(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.turn.lock().await
    }

    /// Whether one of its commands is running.
    pub(super) fn is_busy(&self) -> bool {
        self.turn.try_lock().is_err()
    }

    pub fn table(&self) -> Arc<Table> {
        self.state.lock().table.clone()
    }

    /// Takes the table for the whole transaction. False if it is already out of date for the first statement.
    pub fn adopt(&self, routes: &Arc<Routes>, table: Arc<Table>, access: &Access) -> bool {
        {
            let mut state = self.state.lock();
            (state.table, state.pins) = (table, Vec::new());
            if state.phase != Phase::Open {
                return true;
            }
        }
        self.pin(routes, access).is_ok()
    }

    /// Makes it an implicit transaction, under the pin of its write. `first` is the shard that is to decide.
    pub fn make_implicit(&self, namespace: &Namespace, pin: &Pin, first: Option<ShardId>) {
        let mut state = self.state.lock();
        (state.table, state.pins) = (pin.table.clone(), vec![(namespace.clone(), pin.clone())]);
        (state.first, state.is_implicit, state.may_lack_token) = (first, true, false);
    }

    pub fn is_open(&self) -> bool {
        self.state.lock().phase == Phase::Open
    }

    pub fn is_implicit(&self) -> bool {
        self.state.lock().is_implicit
    }

    pub fn has_written_on(&self, shard: ShardId) -> bool {
        self.state.lock().writers.contains(shard)
    }

    pub fn has_reached(&self, shard: ShardId) -> bool {
        self.state.lock().participants.contains_key(&shard)
    }

    /// Pins a statement's namespaces until the transaction ends, and gives the statement its own pin.
    pub fn pin(&self, routes: &Arc<Routes>, access: &Access) -> Result<Option<Pin>> {
        let mut state = self.state.lock();
        match state.phase {
            Phase::Open => {}
            Phase::Committing => {
                return Err(Error::new(Code::TRANSACTION_COMMITTED, "the transaction has been committed"));
            }
            Phase::Aborted => return Err(aborted()),
        }
        self.holder.note_use();
        let mut statement = None;
        for namespace in &access.namespaces {
            let at =
                state.pins.iter().position(|(pinned, _)| pinned == namespace).unwrap_or(state.pins.len());
            if at == state.pins.len() {
                // A later statement may write anywhere, and read without a filter.
                let namespaces = [namespace.clone()].into();
                let is_unfiltered =
                    state.table.collection(namespace).is_none_or(|collection| !collection.filters_by_owner());
                let whole = Access {
                    namespaces,
                    shards: state.table.shard_ids(),
                    writes: true,
                    is_unfiltered,
                    must_expire: false,
                    is_cursor: false,
                };
                let pin =
                    routes.pin(state.table.clone(), whole).ok_or_else(|| rerouted(&access.namespaces))?;
                pin.name(&self.holder);
                state.pins.push((namespace.clone(), pin));
            }
            statement.get_or_insert_with(|| state.pins[at].1.clone());
        }
        Ok(statement)
    }

    pub(super) fn pins(&self) -> Vec<Pin> {
        self.state.lock().pins.iter().map(|(_, pin)| pin.clone()).collect()
    }

    pub(super) fn namespaces(&self) -> Vec<Namespace> {
        self.state.lock().pins.iter().map(|(namespace, _)| namespace.clone()).collect()
    }

    /// True if the shard is new to the transaction, which must then be started there.
    pub(super) fn join(&self, shard: ShardId, backend: &Backend) -> Result<bool> {
        let mut state = self.state.lock();
        if state.phase == Phase::Aborted {
            return Err(aborted());
        }
        if state.participants.contains_key(&shard) {
            return Ok(false);
        }
        let participant = Participant {
            expires: Moment::now() + backend.transaction_lifetime(),
            sees: state.snapshot.is_none().then(|| backend.gossip().reached()),
        };
        state.participants.insert(shard, participant);
        Ok(true)
    }

    /// The read concern of the statement that starts the transaction on a shard.
    pub(super) fn opening_concern(&self) -> Option<DocBuf> {
        match &self.state.lock().snapshot {
            Some(own) if self.named_time().is_none() => {
                Some(raw! { "level" => "snapshot", "atClusterTime" => own.time })
            }
            _ => self.read_concern.clone(),
        }
    }

    /// The `atClusterTime` that the client has asked for.
    pub(super) fn named_time(&self) -> Option<Timestamp> {
        time_in(self.read_concern.as_ref()?.doc(), "atClusterTime")
    }

    /// The `lsid` and `txnNumber` for a shard, unless they are the client's. `is_elevated` is for the proxy's
    /// account, which must name the session's user too.
    pub(super) fn session_on(&self, shard: ShardId, is_elevated: bool) -> Option<(DocBuf, i64)> {
        let salt = self.state.lock().has_stand_in_on(shard).then_some(self.salt);
        let user = self.user.as_deref().filter(|_| is_elevated);
        (salt.is_some() || user.is_some()).then(|| session_in(self.envelope.doc(), salt, user))
    }

    /// The fields that name the transaction to a shard.
    pub(super) fn envelope_on(&self, shard: ShardId, is_elevated: bool) -> DocBuf {
        let session = self.session_on(shard, is_elevated);
        session.map_or_else(|| self.envelope.clone(), |session| with_session(self.envelope.doc(), session))
    }

    /// The shard has shed the statement that was to start the transaction there.
    pub(super) fn leave(&self, shard: ShardId) {
        self.state.lock().participants.remove(&shard);
    }

    /// Whether it has ended without a trace, so that its number is still free.
    pub fn has_reached_no_shard(&self) -> bool {
        let state = self.state.lock();
        state.phase == Phase::Aborted && state.participants.is_empty()
    }

    /// Only a statement that changed something counts as a write, so one that merely looked on other shards
    /// leaves the commit as cheap as it was.
    pub(super) fn wrote_on(&self, shard: ShardId) -> Result<()> {
        let mut state = self.state.lock();
        if !state.may_write_on_several() && state.writers.iter().any(|other| other != shard) {
            return Err(Error::unsupported(
                "a transaction can write on several shards only once every proxy has been upgraded, so this one was \
                 aborted; upgrade or stop the older proxies, which `shardgate status` lists",
            ));
        }
        state.writers.insert(shard);
        Ok(())
    }

    /// Drivers send this back with the commit or the abort, so that another proxy can end the transaction.
    pub fn recovery_token(&self) -> DocBuf {
        let state = self.state.lock();
        let name = |shard: Option<ShardId>| shard.map(|shard| state.table.shard_name(shard));
        let first = state.first.filter(|_| state.may_write_on_several() && state.table.shards().len() > 1);
        raw! { "recoveryShardId" => name(state.decider()), "firstShardId" => name(first), "salt" => first.map(|_| self.salt.number()) }
    }

    /// Whether it is open, and pins `scope` by a table older than `version`.
    pub(super) fn holds_up(&self, scope: &Namespace, version: i64) -> bool {
        let state = self.state.lock();
        state.phase == Phase::Open
            && state.table.version < version
            && state.pins.iter().any(|(pinned, _)| pinned.overlaps(scope))
    }

    pub(super) fn is_pinning(&self) -> bool {
        !self.state.lock().pins.is_empty()
    }

    /// Whether it has ended on every shard, so that the session's next transaction can have the same stand-ins.
    pub(super) fn has_ended(&self) -> bool {
        let state = self.state.lock();
        state.phase != Phase::Open && state.pins.is_empty() && state.joint.is_none()
    }
}

pub(super) fn may_lack_token(caller: &Caller) -> bool {
    caller.peer.is_some_and(|peer| peer.sees_replica_set)
}

/// The fields by which a client's command names its transaction.
pub(super) fn envelope_of(caller: &Caller) -> DocBuf {
    caller.command.derive(raw! {}).finish().doc().without(&["$db", "comment"]).finish()
}

/// The `lsid` and `txnNumber` of a client's envelope, for the stand-in of this salt and naming this user.
pub(super) fn session_in(envelope: Doc, salt: Option<Salt>, user: Option<&User>) -> (DocBuf, i64) {
    let (lsid, number) = (envelope.doc("lsid").unwrap_or(Doc::EMPTY), envelope.int("txnNumber").unwrap_or(0));
    let id = lsid.get("id").and_then(|id| id.as_uuid()).unwrap_or(Uuid::from_bytes([0; 16]));
    let (id, number) = salt.map_or((id, number), |salt| salt.apply(id, number));
    let lsid = lsid.with("id", id);
    (user.map_or_else(|| lsid.clone(), |user| lsid.doc().with("uid", &user.digest()[..])), number)
}

pub(super) fn with_session(envelope: Doc, (lsid, number): (DocBuf, i64)) -> DocBuf {
    envelope.without(&["lsid", "txnNumber"]).put("lsid", lsid).put("txnNumber", number).finish()
}

pub(super) fn aborted() -> Error {
    Error::new(Code::NO_SUCH_TRANSACTION, "the transaction has been aborted; start it again")
}

/// Gives the error for a transaction whose snapshot of a shard may be from before the documents came or left.
pub fn rerouted(namespaces: &[Namespace]) -> Error {
    let message = format!(
        "the routing of {namespaces:?} has changed since the transaction began, or is about to; start it again"
    );
    Error::new(Code::NO_SUCH_TRANSACTION, message)
}
