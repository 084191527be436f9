//! The commands that end transactions and sessions, and the upkeep of what clients leave behind.

use std::sync::Arc;
use std::time::Duration;

use bson::Uuid;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::{Router, fan_out};
use crate::cluster::auth::User;
use crate::cluster::commit::snapshot::pause;
use crate::cluster::context::LiveLedgers;
use crate::cluster::fence::access::{LedgerView, ShardAccess};
use crate::cluster::session::{Caller, Transaction};
use crate::core::command::{Command, CommandId};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{ShardSet, Table};
use crate::core::wire::{Doc, DocBuf, List};
use crate::server::authorization::{Rules, fresh_privileges};

/// This is long enough for the commit of a dead proxy to be finished.
const COMMIT_WAIT: Duration = Duration::from_secs(6);
const COMMIT_POLL: Duration = Duration::from_millis(10);
const UPKEEP_PERIOD: Duration = Duration::from_millis(500);
/// This is well within the 30 minutes after which a shard ends an idle session and its cursors.
const REFRESH_PERIOD: Duration = Duration::from_secs(300);

impl Router {
    pub(super) async fn end_transaction(&self, caller: &Caller<'_>) -> Result<DocBuf> {
        if caller.command.database != "admin" {
            return Err(Error::new(
                Code::UNAUTHORIZED,
                format!("{} runs only on the database admin", caller.command.name),
            ));
        }
        let result = match caller.command.id {
            CommandId::CommitTransaction => self.sessions.commit(caller).await,
            _ => self.sessions.abort(caller).await,
        };
        self.cursors.end_transaction(caller).await;
        result
    }

    /// The transaction that a command has run in, if this proxy has it.
    pub fn transaction_of(&self, command: &Command, user: Option<&Arc<User>>) -> Option<Arc<Transaction>> {
        self.sessions.find(&Caller::new(&self.cluster, command, user)).ok()?
    }

    pub(super) async fn on_sessions(&self, caller: &Caller<'_>) -> Result<DocBuf> {
        let command = caller.command;
        let entries = command.subject.as_array().unwrap_or(Doc::EMPTY);
        let id = |entry: Doc| entry.doc("lsid").unwrap_or(entry).get("id")?.as_uuid();
        let named: Vec<Uuid> = entries.docs().filter_map(id).collect();
        let is_any = matches!(command.id, CommandId::KillAllSessions | CommandId::KillAllSessionsByPattern);
        if let Some(user) = caller.user.filter(|_| is_any) {
            let privileges = &*fresh_privileges(user, &self.cluster, command.name).await?;
            Rules { user, privileges, command }.declared()?;
        }
        let kills = is_any || command.id == CommandId::KillSessions;
        let means_all = kills && entries.is_empty() && command.subject.as_array().is_some();
        let is_named = |user: &Arc<User>| {
            entries
                .docs()
                .any(|entry| entry.str("user") == Some(&user.name) && entry.str("db") == Some(&user.database))
        };
        let is_meant = |user: Option<&Arc<User>>, session: Option<Uuid>| {
            (is_any || User::serial_of(user) == User::serial_of(caller.user))
                && (means_all || session.is_some_and(|id| named.contains(&id)) || user.is_some_and(is_named))
        };
        if command.id == CommandId::RefreshSessions {
            self.cursors.refresh_sessions(&is_meant);
        } else {
            tokio::join!(self.cursors.end_sessions(&is_meant), self.sessions.end(&self.cluster, &is_meant));
        }
        let shards = self.cluster.table().shard_ids();
        let telling = fan_out::broadcast(caller, &shards);
        match command.id {
            _ if (is_any || means_all) && shards.len() > 1 => self.between_commits(&shards, telling).await,
            // A client that is closing shouldn't wait for a shard that is down.
            CommandId::EndSessions => {
                timeout(Duration::from_secs(1), telling).await.unwrap_or(Ok(raw! { "ok" => 1.0 }))
            }
            _ => telling.await,
        }
    }

    /// Killing all sessions also kills the stand-ins of commits that have been decided, so it waits for a gap.
    async fn between_commits<T>(&self, shards: &ShardSet, kill: impl Future<Output = T>) -> T {
        let ledgers = LiveLedgers(&self.cluster);
        let used: ShardSet = shards
            .iter()
            .filter(|&id| self.cluster.shard(id).is_ok_and(|own| own.may_have_intents()))
            .collect();
        let is_idle = async |id| {
            let Ok(shard) = self.cluster.shard(id) else { return true };
            shard.read_ledger(LedgerView::Local).await.is_ok_and(|ledger| ledger.open.is_empty())
        };
        // A commit that has waited for long goes ahead, and ends the pause for all.
        let quieting = async {
            loop {
                pause(&ledgers, &used, true).await;
                if join_all(used.iter().map(is_idle)).await.into_iter().all(|is_idle| is_idle) {
                    break;
                }
                sleep(COMMIT_POLL).await;
            }
        };
        let _ = timeout(COMMIT_WAIT, quieting).await;
        let outcome = kill.await;
        pause(&ledgers, &used, false).await;
        outcome
    }

    /// Expires cursors and transactions, clears the way for moves, and refreshes users. It never returns.
    pub async fn upkeep(&self) {
        tokio::join!(
            self.expire(),
            self.make_way(),
            self.cursors.make_way(&self.cluster),
            self.users.stay_fresh(&self.cluster)
        );
    }

    async fn make_way(&self) {
        let mut seen = 0;
        loop {
            let insists = |table: &Table| {
                table.version > seen && table.critical_sections.iter().any(|section| section.record.insists)
            };
            let table = self.cluster.routes.wait_for(insists).await;
            seen = table.version;
            self.sessions.make_way(&self.cluster, &table).await;
        }
    }

    async fn expire(&self) {
        let mut refreshed = Instant::now();
        loop {
            sleep(UPKEEP_PERIOD).await;
            self.cursors.expire(Duration::from_millis(self.cluster.settings.cursor_timeout_ms)).await;
            self.sessions.expire(&self.cluster).await;
            let is_orphaned = |user: Option<&Arc<User>>, _| user.is_some_and(|user| user.is_dropped());
            tokio::join!(
                self.cursors.end_sessions(&is_orphaned),
                self.sessions.end(&self.cluster, &is_orphaned)
            );
            if refreshed.elapsed() > REFRESH_PERIOD {
                refreshed = Instant::now();
                let _ = timeout(Duration::from_secs(5), self.refresh_cursors()).await;
            }
        }
    }

    /// Keeps the cursors' sessions alive on the shards, since a sorted merge may leave one shard's cursor
    /// untouched for a long time while its client reads on.
    async fn refresh_cursors(&self) {
        let mut sessions = self.cursors.sessions();
        sessions.sort_by_key(|(user, _)| User::serial_of(user.as_ref()));
        let table = self.cluster.table();
        let backends = table.shards().iter().filter_map(|shard| self.cluster.backend(shard.number).ok());
        let servers: Vec<_> = backends.flat_map(|backend| backend.servers()).collect();
        for own in sessions.chunk_by(|a, b| User::serial_of(a.0.as_ref()) == User::serial_of(b.0.as_ref())) {
            let ids: List = own.iter().map(|(_, id)| raw! { "id" => id }).collect();
            let (user, command) = (own[0].0.as_ref(), raw! { "refreshSessions" => ids });
            join_all(servers.iter().map(|server| server.run_as(user, "admin", command.clone()))).await;
        }
    }

    /// Whether a client is in the middle of something that only this proxy can finish.
    pub fn is_engaged(&self) -> bool {
        self.sessions.has_open_transaction() || self.cursors.is_being_read(Duration::from_secs(1))
    }

    /// Ends every cursor and transaction.
    pub async fn close(&self) {
        tokio::join!(self.cursors.end_sessions(&|_, _| true), self.sessions.end(&self.cluster, &|_, _| true));
    }
}
