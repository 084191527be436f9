//! The commands that end transactions and sessions, and the upkeep of what clients leave behind.

use std::time::Duration;

use bson::Uuid;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::{Router, fan_out};
use crate::error::{Code, Error, Result};
use crate::routing::Table;
use crate::session::Caller;
use crate::wire::{Doc, DocBuf, List};

const UPKEEP_PERIOD: Duration = Duration::from_millis(500);
/// Well within the 30 minutes after which a shard ends an idle session, and its cursors.
const REFRESH_PERIOD: Duration = Duration::from_secs(300);

impl Router {
    pub(super) async fn end_transaction(&self, caller: &Caller<'_>) -> Result<DocBuf> {
        if caller.command.database != "admin" {
            return Err(Error::new(
                Code::UNAUTHORIZED,
                format!("{} runs only on the database admin", caller.command.name),
            ));
        }
        let result = match caller.command.name {
            "commitTransaction" => self.sessions.commit(caller).await,
            _ => self.sessions.abort(caller).await,
        };
        self.cursors.end_transaction(caller.command).await;
        result
    }

    pub(super) async fn on_sessions(&self, caller: &Caller<'_>) -> Result<DocBuf> {
        let command = caller.command;
        let entries = command.subject.as_array().unwrap_or(Doc::EMPTY);
        let id = |entry: Doc| entry.doc("lsid").unwrap_or(entry).get("id")?.as_uuid();
        let named: Vec<Uuid> = entries.docs().filter_map(id).collect();
        let means_all =
            command.name.starts_with("kill") && entries.is_empty() && command.subject.as_array().is_some();
        if command.name == "refreshSessions" {
            self.cursors.refresh_sessions(&named);
        } else {
            let sessions = (!means_all).then_some(&named[..]);
            tokio::join!(self.cursors.end_sessions(sessions), self.sessions.end(&self.fence, sessions));
        }
        let shards = self.fence.table().shard_ids();
        let telling = fan_out::broadcast(caller, &shards);
        match command.name {
            // A client that is closing shouldn't wait for a shard that is down.
            "endSessions" => {
                timeout(Duration::from_secs(1), telling).await.unwrap_or(Ok(raw! { "ok" => 1.0 }))
            }
            _ => telling.await,
        }
    }

    /// Runs for as long as it is polled.
    pub async fn upkeep(&self) {
        tokio::join!(self.expire(), self.make_way());
    }

    async fn make_way(&self) {
        let mut seen = 0;
        loop {
            let insists =
                |table: &Table| table.version > seen && table.holds.iter().any(|hold| hold.record.insists);
            let table = self.fence.routes.wait_for(insists).await;
            seen = table.version;
            self.sessions.make_way(&self.fence, &table).await;
        }
    }

    async fn expire(&self) {
        let mut refreshed = Instant::now();
        loop {
            sleep(UPKEEP_PERIOD).await;
            self.cursors.expire(Duration::from_millis(self.fence.settings.cursor_timeout_ms)).await;
            self.sessions.expire(&self.fence).await;
            if refreshed.elapsed() > REFRESH_PERIOD {
                refreshed = Instant::now();
                let _ = timeout(Duration::from_secs(5), self.refresh_cursors()).await;
            }
        }
    }

    /// A sorted merge may leave one shard's cursor untouched for long while its client reads on.
    async fn refresh_cursors(&self) {
        let sessions: List = self.cursors.sessions().into_iter().map(|id| raw! { "id" => id }).collect();
        let table = self.fence.table();
        let backends = table.shards().iter().filter_map(|shard| self.fence.backend(shard.number).ok());
        let servers: Vec<_> =
            backends.flat_map(|backend| backend.servers()).filter(|_| !sessions.is_empty()).collect();
        join_all(servers.iter().map(|server| server.run("admin", raw! { "refreshSessions" => &sessions })))
            .await;
    }

    /// Ends every cursor and transaction.
    pub async fn close(&self) {
        tokio::join!(self.cursors.end_sessions(None), self.sessions.end(&self.fence, None));
    }
}
