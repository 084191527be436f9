//! Reads outside transactions that must agree with a cluster time: snapshots, and those of causal sessions.

use super::Router;
use crate::cluster::fence::Pin;
use crate::cluster::session::{Caller, time_in};
use crate::core::command::Command;
use crate::core::error::Result;
use crate::core::plan::{Access, Plan};
use crate::core::routing::{ShardId, Table};
use crate::core::wire::{Doc, DocBuf, Timestamp};

/// A cluster of one shard leaves both to that shard.
pub fn depends_on_time(command: &Command, table: &Table, plan: &Plan, access: &Access) -> bool {
    command
        .read_concern
        .is_some_and(|concern| concern.has("afterClusterTime") || concern.str("level") == Some("snapshot"))
        && matches!(
            plan,
            Plan::Forward(_) | Plan::Scatter(_) | Plan::Count(_) | Plan::Distinct(_) | Plan::Aggregate(_)
        )
        && command.spec().is_query
        && !access.shards.contains(ShardId::CATALOG)
        && (table.shards().len() > 1 || !matches!(plan, Plan::Forward(_)))
}

impl Router {
    /// Gives `None` if the read must be planned again.
    pub(super) async fn read_in_time(
        &self,
        caller: &Caller<'_>,
        plan: Plan<'_>,
        pin: Pin,
        access: Access,
    ) -> Result<Option<DocBuf>> {
        let concern = caller.command.read_concern.unwrap_or(Doc::EMPTY);
        let is_malformed = concern.has("atClusterTime")
            && (concern.has("afterClusterTime") || time_in(concern, "atClusterTime").is_none());
        if concern.str("level") == Some("snapshot") && !is_malformed {
            let time = caller.pick_time(&access).await?;
            // After a move, the donor's copy lacks the writes that the snapshot has on the recipient.
            let current = self.cluster.table();
            if !access.namespaces.iter().all(|namespace| pin.table.routes_alike(&current, namespace)) {
                return Ok(None);
            }
            let reply = self.execute(&Caller { snapshot: Some(time), ..*caller }, plan, Some(pin)).await?;
            return Ok(Some(with_time(reply, time)));
        }
        if let Some(time) = time_in(concern, "afterClusterTime") {
            let allows_partial = matches!(&plan, Plan::Scatter(scatter) if scatter.allows_partial);
            caller.await_commits(&access, time, allows_partial).await?;
        }
        self.execute(caller, plan, Some(pin)).await.map(Some)
    }
}

/// A snapshot session names this time in its later reads.
fn with_time(reply: DocBuf, time: Timestamp) -> DocBuf {
    match reply.doc().doc("cursor") {
        _ if !reply.doc().flag("ok") => reply,
        Some(cursor) if cursor.has("atClusterTime") => reply,
        Some(cursor) => reply.doc().with("cursor", cursor.with("atClusterTime", time)),
        None => reply.doc().with("atClusterTime", time),
    }
}
