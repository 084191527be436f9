//! A client's transaction: it reads on any shard, and writes on one.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Caller;
use crate::cluster::auth::User;
use crate::cluster::fence::{Holder, Pin, Routes, Subject};
use crate::core::error::{Code, Error, Result};
use crate::core::plan::{Access, snapshot_across_shards};
use crate::core::routing::{Namespace, ShardId, ShardSet, Table};
use crate::core::wire::{Doc, DocBuf};
use crate::support::clock::Moment;

pub struct Transaction {
    pub number: i64,
    pub(super) user: Option<Arc<User>>,
    pub(super) began: Moment,
    /// The fields that name it to a shard.
    pub(super) envelope: DocBuf,
    pub(super) read_concern: Option<DocBuf>,
    pub(super) state: Mutex<State>,
    holder: Arc<Holder>,
}

/// The participants and the decision, in one place.
#[derive(Default)]
pub(super) struct State {
    /// Every statement is planned by this one table.
    pub table: Arc<Table>,
    pub participants: ShardSet,
    pub writer: Option<ShardId>,
    pub phase: Phase,
    /// The pins are kept until the writer can no longer commit.
    pub pins: Vec<(Namespace, Pin)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Phase {
    #[default]
    Open,
    /// The deciding shard has been asked to commit, and only it knows the outcome.
    Committing,
    Aborted,
}

impl Transaction {
    pub(super) fn new(caller: &Caller, number: i64) -> Self {
        let (command, user) = (caller.command, caller.user.cloned());
        let envelope = command.derive(raw! {}).finish().doc().without(&["$db", "comment"]).finish();
        let read_concern = command.read_concern.map(Doc::to_buf);
        let holder = Holder::new(
            Subject::Transaction { session: command.session().unwrap_or_default() },
            caller.peer,
            caller.user,
        );
        Transaction {
            number,
            user,
            began: Moment::now(),
            envelope,
            read_concern,
            state: Mutex::default(),
            holder,
        }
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
                let is_unfiltered = state
                    .table
                    .collection(namespace)
                    .is_none_or(|collection| !collection.record.may_have_orphans);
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

    /// True if the shard is new to the transaction, which must then be started there.
    pub(super) fn join(&self, shard: ShardId) -> Result<bool> {
        let mut state = self.state.lock();
        if state.phase == Phase::Aborted {
            return Err(aborted());
        }
        if state.participants.contains(shard) {
            return Ok(false);
        }
        let level = self.read_concern.as_ref().and_then(|concern| concern.doc().str("level"));
        if level == Some("snapshot") && !state.participants.is_empty() {
            return Err(snapshot_across_shards());
        }
        state.participants.insert(shard);
        Ok(true)
    }

    /// The shard has shed the statement that was to start the transaction there.
    pub(super) fn leave(&self, shard: ShardId) {
        let mut state = self.state.lock();
        state.participants = state.participants.iter().filter(|&other| other != shard).collect();
    }

    /// Whether it has ended without a trace, so that its number is still free.
    pub fn has_reached_no_shard(&self) -> bool {
        let state = self.state.lock();
        state.phase == Phase::Aborted && state.participants.is_empty()
    }

    /// Only a statement that changed something counts as a write, so one that merely looked on other shards is
    /// welcome.
    pub(super) fn wrote_on(&self, shard: ShardId) -> Result<()> {
        let mut state = self.state.lock();
        match *state.writer.get_or_insert(shard) {
            first if first == shard => Ok(()),
            first => Err(Error::unsupported(format!(
                "a transaction can write on only one shard, and this one wrote on {} and on {}, so it was aborted; \
                 give the documents that change together the same shard key value",
                state.table.shard_name(first),
                state.table.shard_name(shard),
            ))),
        }
    }

    /// Drivers send this back with the commit, so that another proxy can learn the outcome.
    pub fn recovery_token(&self) -> DocBuf {
        let state = self.state.lock();
        raw! { "recoveryShardId" => state.writer.map(|writer| state.table.shard_name(writer)) }
    }

    /// Whether it is open, and pins `scope` by a table older than `version`.
    pub(super) fn holds_up(&self, scope: &Namespace, version: i64) -> bool {
        let state = self.state.lock();
        state.phase == Phase::Open
            && state.table.version < version
            && state.pins.iter().any(|(pinned, _)| pinned.overlaps(scope))
    }

    /// Only the first statement on a shard names the snapshot, but any may read a collection that has moved since.
    pub fn check_snapshot(&self, access: &Access) -> Result<()> {
        let time =
            self.read_concern.as_ref().and_then(|concern| concern.doc().get("atClusterTime")?.as_timestamp());
        let Some(time) = time else { return Ok(()) };
        let table = self.table();
        let shard_copies = access
            .namespaces
            .iter()
            .filter_map(|name| table.collection(name))
            .flat_map(|own| &own.record.shard_copies);
        let min_cluster_times = shard_copies
            .filter(|shard_copy| access.shards.contains(shard_copy.shard))
            .filter_map(|shard_copy| shard_copy.min_cluster_time);
        super::concern::check_snapshot(time, min_cluster_times.max())
    }

    pub(super) fn is_pinning(&self) -> bool {
        !self.state.lock().pins.is_empty()
    }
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
