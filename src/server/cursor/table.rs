//! The open cursors, by id.

mod expiry;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bson::Uuid;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::Shelf;
use super::ahead::{ReadAhead, Reader};
use super::{Cursor, Source};
use crate::cluster::auth::{Privileges, Resource, User};
use crate::cluster::context::Cluster;
use crate::cluster::fence::{Holder, Subject};
use crate::cluster::session::{Caller, Selection};
use crate::core::command::{Command, CommandId, mistyped};
use crate::core::error::{Code, Error, Result, is_shed};
use crate::core::routing::Namespace;
use crate::core::wire::{DocBuf, List};
use crate::server::authorization::{Rules, fresh_privileges};
use crate::server::watch::Finder;
use crate::support::clock::Moment;
use expiry::Watched;

/// A cursor that buffers no more than this is accepted even when memory is short.
const SMALL_BYTES: usize = 16 * 1024;

#[derive(Default)]
pub struct Cursors {
    entries: Mutex<HashMap<i64, Entry>>,
    buffered: Arc<AtomicUsize>,
    read_ahead: Arc<ReadAhead>,
    watched: Watched,
    /// Set once the proxy has told drivers to go elsewhere.
    leaving: CancellationToken,
}

struct Entry {
    /// The cursor, or `None` while a `getMore` has borrowed it.
    cursor: Option<Cursor>,
    namespace: String,
    /// The user who opened the cursor, with that user's privileges at the time.
    owner: Option<(Arc<User>, Arc<Privileges>)>,
    is_elevated: bool,
    session: Option<Uuid>,
    transaction: Option<i64>,
    /// The `getMore` with which the proxy reads ahead in the client's session.
    envelope: DocBuf,
    holder: Arc<Holder>,
    never_times_out: bool,
    is_finite: bool,
    used: Moment,
    /// When its session may last have been used for something else.
    refreshed: Moment,
    charge: Charge,
    /// Interrupts the `getMore` that has borrowed the cursor.
    killed: CancellationToken,
}

/// A cursor's part of the bytes that all of them buffer.
struct Charge(Arc<AtomicUsize>, usize);

/// Removes the entry of a cursor that wasn't put back, however its `getMore` ended.
struct Borrowed<'a>(&'a Cursors, i64);

impl Cursors {
    /// Stores a cursor, and returns its id for the client. That is `id`, which the reply has, unless it is
    /// taken.
    pub fn insert(&self, cursor: Cursor, mut id: i64, caller: &Caller) -> Result<i64> {
        let (command, bytes) = (caller.command, cursor.buffered_bytes());
        // A `bulkWrite` was checked before it ran. Its writes are done now, and the cursor has their results.
        if command.id != CommandId::BulkWrite {
            self.check_room(caller, bytes)?;
        }
        let envelope = command.derive(raw! { "getMore" => id }).finish().doc().without(&["comment"]).finish();
        let (charge, mut cursors) = (self.charge(bytes), self.entries.lock());
        while cursors.contains_key(&id) {
            id = rand::random_range(1..i64::MAX);
        }
        let subject = Subject::Cursor { id, namespace: Namespace::of_database(&cursor.namespace) };
        let holder = Holder::new(subject, caller.peer, caller.user);
        cursor.pin.iter().for_each(|pin| pin.name(&holder));
        let now = Moment::now();
        let mut entry = Entry {
            namespace: cursor.namespace.clone(),
            is_finite: cursor.is_finite(),
            cursor: Some(cursor),
            owner: caller.user.map(|user| (user.clone(), user.privileges.load_full())),
            is_elevated: caller.is_elevated,
            session: command.session(),
            transaction: transaction_of(command),
            envelope,
            holder,
            never_times_out: command.body.flag("noCursorTimeout"),
            used: now,
            refreshed: now,
            charge,
            killed: CancellationToken::new(),
        };
        entry.make_way(caller.cluster, &self.read_ahead);
        cursors.insert(id, entry);
        Ok(id)
    }

    /// Fails unless there is room for one more cursor that buffers this many bytes.
    pub fn check_room(&self, caller: &Caller, bytes: usize) -> Result<()> {
        let limit = caller.cluster.settings.max_cursors;
        if self.entries.lock().len() >= limit {
            return Err(full(format!("this proxy has {limit} open cursors, which is its max_cursors")));
        }
        self.check_memory(caller, bytes)
    }

    fn check_memory(&self, caller: &Caller, bytes: usize) -> Result<()> {
        let limit = caller.cluster.settings.max_buffered_mb;
        let is_small = bytes <= SMALL_BYTES && caller.command.id != CommandId::BulkWrite;
        if !is_small && self.buffered.load(Relaxed) + bytes > limit << 20 {
            return Err(full(format!(
                "this proxy's cursors hold {limit} MiB of unread documents, which is its max_buffered_mb"
            )));
        }
        Ok(())
    }

    fn charge(&self, bytes: usize) -> Charge {
        self.buffered.fetch_add(bytes, Relaxed);
        Charge(self.buffered.clone(), bytes)
    }

    pub async fn get_more(&self, caller: &Caller<'_>, finder: &dyn Finder) -> Result<DocBuf> {
        let id = caller.command.subject.as_int().ok_or_else(|| mistyped("getMore"))?;
        if caller.command.body.int("batchSize").is_some_and(|size| size < 0) {
            return Err(Error::new(Code::BAD_VALUE, "batchSize must not be negative"));
        }
        let (mut cursor, killed) = self.borrow(id, caller)?;
        let _borrowed = Borrowed(self, id);
        // A change stream has no end to wait for at shutdown, and its driver resumes it on another proxy.
        let is_stream = matches!(cursor.source, Source::Changes(_));
        let reply = tokio::select! {
            biased;
            () = self.leaving.cancelled(), if is_stream => Err(self.interruption(id)),
            reply = killed.run_until_cancelled(cursor.more(caller, finder, id)) => {
                reply.unwrap_or_else(|| Err(self.interruption(id)))
            }
        };
        // An error ends the cursor, so it mustn't look retryable: a second `getMore` would find no cursor.
        let reply = reply.inspect_err(|_| caller.note_effect())?;
        if (reply.doc().cursor_id() != 0 || is_shed(reply.doc()))
            && let Some(entry) = self.entries.lock().get_mut(&id)
        {
            let bytes = cursor.buffered_bytes();
            self.check_memory(caller, bytes.saturating_sub(entry.charge.1))?;
            entry.charge = self.charge(bytes);
            (entry.cursor, entry.used) = (Some(cursor), Moment::now());
            entry.holder.note_use();
            entry.make_way(caller.cluster, &self.read_ahead);
        }
        Ok(reply)
    }

    fn interruption(&self, id: i64) -> Error {
        match self.leaving.is_cancelled() {
            true => Error::new(
                Code::SHUTTING_DOWN,
                format!("cursor id {id} has ended, since this proxy is stopping"),
            ),
            false => Error::new(Code::CURSOR_KILLED, format!("cursor id {id} was killed")),
        }
    }

    /// Ends each change stream at its present or next `getMore`, with an error that drivers resume from.
    pub fn send_streams_away(&self) {
        self.leaving.cancel();
    }

    /// An empty shelf that keeps up to `memory_max` bytes in memory.
    pub fn shelf(&self, cluster: &Cluster, memory_max: usize) -> Shelf {
        Shelf::new(self.read_ahead.clone(), memory_max, cluster.settings.max_read_ahead_mb << 20)
    }

    /// Reads ahead for the cursors that a move waits for, for as long as it is polled. A cursor that is being
    /// opened or read when the move is announced is handled when it enters the table.
    pub async fn make_way(&self, cluster: &Arc<Cluster>) {
        let mut seen = 0;
        loop {
            let table = cluster.routes.wait_for(|table| table.version > seen).await;
            seen = table.version;
            if table.eventful().any(|collection| collection.recipients().next().is_some()) {
                self.entries.lock().values_mut().for_each(|entry| entry.make_way(cluster, &self.read_ahead));
            }
        }
    }

    fn borrow(&self, id: i64, caller: &Caller) -> Result<(Cursor, CancellationToken)> {
        let (command, mut cursors) = (caller.command, self.entries.lock());
        let entry = cursors.get_mut(&id).ok_or_else(|| {
            Error::new(
                Code::CURSOR_NOT_FOUND,
                format!("cursor id {id} not found: it ended, timed out, or is another proxy's"),
            )
        })?;
        entry.check_reader(id, caller)?;
        let collection = command.body.str("collection").ok_or_else(|| mistyped("collection"))?;
        let mismatch = match (entry.session, command.session()) {
            _ if entry.namespace.split_once('.') != Some((command.database, collection)) => {
                Some((Code::UNAUTHORIZED, "namespace"))
            }
            (None, Some(_)) => Some((Code(50736, "Location50736"), "session")),
            (Some(_), None) => Some((Code(50737, "Location50737"), "session")),
            (own, given) if own != given => Some((Code(50738, "Location50738"), "session")),
            _ => match (entry.transaction, transaction_of(command)) {
                (None, Some(_)) => Some((Code(50739, "Location50739"), "transaction")),
                (Some(_), None) => Some((Code(50740, "Location50740"), "transaction")),
                (own, given) => (own != given).then_some((Code(50741, "Location50741"), "transaction")),
            },
        };
        if let Some((code, what)) = mismatch {
            return Err(Error::new(
                code,
                format!("getMore must use the {what} in which cursor id {id} was opened"),
            ));
        }
        let cursor = entry
            .cursor
            .take()
            .ok_or_else(|| Error::new(Code::CURSOR_IN_USE, format!("cursor id {id} is in use")))?;
        Ok((cursor, entry.killed.clone()))
    }

    pub async fn kill_cursors(&self, caller: &Caller<'_>) -> Result<DocBuf> {
        let ids = caller.command.body.get("cursors").and_then(|ids| ids.as_array());
        let ids: Option<Vec<i64>> = ids.and_then(|ids| ids.values().map(|id| id.as_int()).collect());
        let (mut killed, mut not_found, mut entries) = (List::new(), List::new(), Vec::new());
        let ids = ids.ok_or_else(|| mistyped("cursors"))?;
        self.check_killer(&ids, caller).await?;
        for id in ids {
            let entry = self.entries.lock().remove(&id);
            if entry.is_some() { &mut killed } else { &mut not_found }.push(id);
            entries.extend(entry);
        }
        kill(entries).await;
        Ok(raw! {
            "cursorsKilled" => killed, "cursorsNotFound" => not_found,
            "cursorsAlive" => list![], "cursorsUnknown" => list![], "ok" => 1.0,
        })
    }

    async fn check_killer(&self, ids: &[i64], caller: &Caller<'_>) -> Result<()> {
        let others: Vec<Namespace> = {
            let cursors = self.entries.lock();
            let others = ids.iter().filter_map(|id| cursors.get(id)).filter(|entry| !entry.is_of(caller));
            others.map(|entry| Namespace::of_database(&entry.namespace)).collect()
        };
        let Some(user) = caller.user.filter(|_| !others.is_empty()) else { return Ok(()) };
        let privileges = &*fresh_privileges(user, caller.cluster, caller.command.name).await?;
        let rules = Rules { user, privileges, command: caller.command };
        match privileges.allow("killAnyCursor", Resource::Cluster) {
            true => Ok(()),
            false => others.iter().try_for_each(|namespace| rules.on("killAnyCursor", namespace)),
        }
    }

    pub fn is_open(&self, id: i64) -> bool {
        self.entries.lock().contains_key(&id)
    }

    /// Kills a cursor that its client can't continue, since their connection is lost.
    pub async fn abandon(&self, id: i64) {
        let entry = self.entries.lock().remove(&id);
        kill(entry.into_iter().collect()).await;
    }

    pub async fn end_sessions(&self, is_ended: Selection<'_>) {
        self.kill_where(|entry| is_ended(entry.user(), entry.session)).await;
    }

    /// Kills a transaction's cursors, as the shards do when it ends.
    pub async fn end_transaction(&self, caller: &Caller<'_>) {
        let (session, number) = (caller.command.session(), caller.command.txn_number);
        self.kill_where(|entry| {
            entry.session == session
                && entry.is_of(caller)
                && entry.transaction.is_some_and(|own| Some(own) <= number)
        })
        .await;
    }

    /// The sessions that have a cursor, each with the user that the shards see.
    pub fn sessions(&self) -> Vec<(Option<Arc<User>>, Uuid)> {
        let of = |entry: &Entry| Some((entry.user().filter(|_| !entry.is_elevated).cloned(), entry.session?));
        self.entries.lock().values().filter_map(of).collect()
    }

    /// How many are open, and the bytes that they buffer.
    pub fn usage(&self) -> (usize, usize) {
        (self.entries.lock().len(), self.buffered.load(Relaxed))
    }

    /// Whether some client has been reading toward a cursor's end within this time.
    pub fn is_being_read(&self, within: Duration) -> bool {
        let now = Moment::now();
        self.entries
            .lock()
            .values()
            .any(|entry| entry.is_finite && (entry.cursor.is_none() || now.since(entry.used) < within))
    }

    async fn kill_where(&self, is_doomed: impl Fn(&Entry) -> bool) {
        let entries =
            self.entries.lock().extract_if(|_, entry| is_doomed(entry)).map(|(_, entry)| entry).collect();
        kill(entries).await;
    }
}

impl Entry {
    fn make_way(&mut self, cluster: &Arc<Cluster>, common: &Arc<ReadAhead>) {
        if let Some(cursor) = self.cursor.as_mut().filter(|_| cluster.settings.max_read_ahead_mb > 0) {
            cursor.make_way(|| Reader {
                common: common.clone(),
                cluster: cluster.clone(),
                user: self.owner.as_ref().map(|(user, _)| user.clone()),
                envelope: self.envelope.clone(),
            });
        }
    }

    fn user(&self) -> Option<&Arc<User>> {
        self.owner.as_ref().map(|(user, _)| user)
    }

    fn is_of(&self, caller: &Caller) -> bool {
        User::serial_of(self.user()) == User::serial_of(caller.user)
    }

    /// Checks that the caller may still read the cursor. The shards can't, since they aren't asked for
    /// buffered documents, and `config` is read under the proxy's account.
    fn check_reader(&self, id: i64, caller: &Caller) -> Result<()> {
        if !self.is_of(caller) {
            return Err(Error::new(Code::UNAUTHORIZED, format!("cursor id {id} was opened by another user")));
        }
        let namespace = Namespace::of_database(&self.namespace);
        match &self.owner {
            Some((user, first)) if self.is_elevated && !user.privileges.load().include(first) => {
                Err(Error::new(
                    Code::UNAUTHORIZED,
                    format!("the user has lost privileges since cursor id {id} was opened"),
                ))
            }
            Some((user, first)) if first.allow_on("find", &namespace) => {
                Rules { user, privileges: &user.privileges.load(), command: caller.command }
                    .on("find", &namespace)
            }
            _ => Ok(()),
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

fn full(cause: String) -> Error {
    Error::new(Code::OUT_OF_MEMORY, format!("{cause}; close those that are left unread, or raise it"))
}

async fn kill(entries: Vec<Entry>) {
    entries.iter().for_each(|entry| entry.killed.cancel());
    join_all(entries.into_iter().filter_map(|entry| entry.cursor).map(Cursor::kill)).await;
}

fn transaction_of(command: &Command) -> Option<i64> {
    command.txn_number.filter(|_| command.in_transaction)
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        let mut cursors = self.0.entries.lock();
        if cursors.get(&self.1).is_some_and(|entry| entry.cursor.is_none()) {
            cursors.remove(&self.1);
        }
    }
}
