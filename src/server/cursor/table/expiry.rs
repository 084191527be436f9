//! Ends idle cursors. As on mongod, one that has a session lives for as long as that is in use.
//!
//! Requests keep no record of their sessions, which would cost each a lock. They only mark the sessions
//! of the cursors that have been idle for a while, and mostly there are none.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arc_swap::ArcSwap;
use bson::Uuid;

use super::{Cursors, Entry};
use crate::cluster::auth::User;
use crate::cluster::session::{SESSION_TIMEOUT, Selection};
use crate::core::command::Command;
use crate::support::clock::Moment;

/// A session is watched once its cursor has been idle for the time-out divided by this.
const UNWATCHED_PART: u32 = 16;

#[derive(Default)]
pub struct Watched {
    /// Whether any session is watched. While none is, a request reads nothing but this flag.
    has_any: AtomicBool,
    /// For each watched session, by user and id, whether it has been used since the last look.
    sessions: ArcSwap<HashMap<(u64, Uuid), Arc<AtomicBool>>>,
}

impl Cursors {
    pub fn note_session(&self, command: &Command, user: Option<&Arc<User>>) {
        if self.watched.has_any.load(Relaxed)
            && let Some(id) = command.session()
            && let Some(is_used) = self.watched.sessions.load().get(&(User::serial_of(user), id))
        {
            is_used.store(true, Relaxed);
        }
    }

    pub fn refresh_sessions(&self, is_refreshed: Selection) {
        let mut cursors = self.entries.lock();
        let refreshed = cursors.values_mut().filter(|entry| is_refreshed(entry.user(), entry.session));
        refreshed.for_each(|entry| entry.refreshed = Moment::now());
    }

    pub async fn expire(&self, timeout: Duration) {
        let now = Moment::now();
        self.watch_sessions(timeout, now);
        self.kill_where(|entry| {
            let idle = now.since(entry.used).min(now.since(entry.refreshed));
            entry.cursor.is_some() && entry.timeout(timeout).is_some_and(|timeout| idle > timeout)
        })
        .await;
    }

    fn watch_sessions(&self, timeout: Duration, now: Moment) {
        let (before, mut after) = (self.watched.sessions.load_full(), HashMap::new());
        let used: HashMap<_, _> =
            before.iter().map(|(key, is_used)| (key, is_used.swap(false, Relaxed))).collect();
        for entry in self.entries.lock().values_mut() {
            let Some((id, timeout)) = entry.session.zip(entry.timeout(timeout)) else { continue };
            if now.since(entry.used) > timeout / UNWATCHED_PART {
                let key = (User::serial_of(entry.user()), id);
                // Until its first look, the session may have been used unseen.
                if entry.refreshed <= entry.used || used.get(&key).is_none_or(|&is_used| is_used) {
                    entry.refreshed = now;
                }
                after.insert(key, before.get(&key).cloned().unwrap_or_default());
            }
        }
        self.watched.has_any.store(!after.is_empty(), Relaxed);
        self.watched.sessions.store(Arc::new(after));
    }
}

impl Entry {
    fn timeout(&self, usual: Duration) -> Option<Duration> {
        if self.never_times_out { self.session.map(|_| SESSION_TIMEOUT) } else { Some(usual) }
    }
}
