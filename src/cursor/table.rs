//! The open cursors, by id.

use std::collections::HashMap;
use std::time::Duration;

use bson::Uuid;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::Cursor;
use crate::clock::Moment;
use crate::command::{Command, mistyped};
use crate::error::{Code, Error, Result};
use crate::session::{Caller, SESSION_TIMEOUT};
use crate::wire::{DocBuf, List};

#[derive(Default)]
pub struct Cursors(Mutex<HashMap<i64, Entry>>);

struct Entry {
    /// `None` while a `getMore` has it.
    cursor: Option<Cursor>,
    namespace: String,
    session: Option<Uuid>,
    transaction: Option<i64>,
    never_times_out: bool,
    used: Moment,
    /// Interrupts that `getMore`.
    killed: CancellationToken,
}

/// Removes the entry of a cursor that wasn't put back, however its `getMore` ended.
struct Borrowed<'a>(&'a Cursors, i64);

impl Cursors {
    /// Gives the id for the client: the one that its reply already has, unless that is taken.
    pub fn insert(&self, cursor: Cursor, mut id: i64, command: &Command) -> i64 {
        let mut cursors = self.0.lock();
        while cursors.contains_key(&id) {
            id = rand::random_range(1..i64::MAX);
        }
        let entry = Entry {
            namespace: cursor.namespace.clone(),
            cursor: Some(cursor),
            session: command.session(),
            transaction: transaction_of(command),
            never_times_out: command.body.flag("noCursorTimeout"),
            used: Moment::now(),
            killed: CancellationToken::new(),
        };
        cursors.insert(id, entry);
        id
    }

    pub async fn get_more(&self, caller: &Caller<'_>) -> Result<DocBuf> {
        let id = caller.command.subject.as_int().ok_or_else(|| mistyped("getMore"))?;
        if caller.command.body.int("batchSize").is_some_and(|size| size < 0) {
            return Err(Error::new(Code::BAD_VALUE, "batchSize must not be negative"));
        }
        let (mut cursor, killed) = self.borrow(id, caller.command)?;
        let _borrowed = Borrowed(self, id);
        let reply = killed.run_until_cancelled(cursor.more(caller, id)).await;
        let reply =
            reply.ok_or_else(|| Error::new(Code::CURSOR_KILLED, format!("cursor id {id} was killed")))??;
        if reply.doc().cursor_id() != 0
            && let Some(entry) = self.0.lock().get_mut(&id)
        {
            (entry.cursor, entry.used) = (Some(cursor), Moment::now());
        }
        Ok(reply)
    }

    fn borrow(&self, id: i64, command: &Command) -> Result<(Cursor, CancellationToken)> {
        let mut cursors = self.0.lock();
        let entry = cursors.get_mut(&id).ok_or_else(|| {
            Error::new(
                Code::CURSOR_NOT_FOUND,
                format!("cursor id {id} not found: it ended, timed out, or is another proxy's"),
            )
        })?;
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

    pub async fn kill_cursors(&self, command: &Command<'_>) -> Result<DocBuf> {
        let ids = command.body.get("cursors").and_then(|ids| ids.as_array());
        let ids: Option<Vec<i64>> = ids.and_then(|ids| ids.values().map(|id| id.as_int()).collect());
        let (mut killed, mut not_found, mut entries) = (List::new(), List::new(), Vec::new());
        for id in ids.ok_or_else(|| mistyped("cursors"))? {
            let entry = self.0.lock().remove(&id);
            if entry.is_some() { &mut killed } else { &mut not_found }.push(id);
            entries.extend(entry);
        }
        kill(entries).await;
        Ok(raw! {
            "cursorsKilled" => killed, "cursorsNotFound" => not_found,
            "cursorsAlive" => list![], "cursorsUnknown" => list![], "ok" => 1.0,
        })
    }

    /// Kills a cursor whose client has left in the middle of a stream.
    pub async fn abandon(&self, id: i64) {
        let entry = self.0.lock().remove(&id);
        kill(entry.into_iter().collect()).await;
    }

    /// Kills the cursors of the given sessions, or all cursors.
    pub async fn end_sessions(&self, sessions: Option<&[Uuid]>) {
        self.kill_where(|entry| {
            sessions.is_none_or(|sessions| entry.session.is_some_and(|own| sessions.contains(&own)))
        })
        .await;
    }

    /// The shards end a transaction's cursors with it.
    pub async fn end_transaction(&self, command: &Command<'_>) {
        let session = command.session();
        self.kill_where(|entry| {
            entry.session == session && entry.transaction.is_some_and(|own| Some(own) <= command.txn_number)
        })
        .await;
    }

    pub fn refresh_sessions(&self, sessions: &[Uuid]) {
        let mut cursors = self.0.lock();
        let refreshed =
            cursors.values_mut().filter(|entry| entry.session.is_some_and(|own| sessions.contains(&own)));
        refreshed.for_each(|entry| entry.used = Moment::now());
    }

    /// The sessions that have a cursor.
    pub fn sessions(&self) -> Vec<Uuid> {
        self.0.lock().values().filter_map(|entry| entry.session).collect()
    }

    pub async fn expire(&self, timeout: Duration) {
        let now = Moment::now();
        self.kill_where(|entry| {
            let timeout =
                if entry.never_times_out { entry.session.map(|_| SESSION_TIMEOUT) } else { Some(timeout) };
            entry.cursor.is_some() && timeout.is_some_and(|timeout| now.since(entry.used) > timeout)
        })
        .await;
    }

    async fn kill_where(&self, is_doomed: impl Fn(&Entry) -> bool) {
        let entries = self.0.lock().extract_if(|_, entry| is_doomed(entry)).map(|(_, entry)| entry).collect();
        kill(entries).await;
    }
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
        let mut cursors = self.0.0.lock();
        if cursors.get(&self.1).is_some_and(|entry| entry.cursor.is_none()) {
            cursors.remove(&self.1);
        }
    }
}
