//! This proxy as a member of a replica set, for drivers whose URI has `replicaSet`.
//!
//! Such a driver drops any server that says it is a router, and keeps no transaction on the server that began it.
//! So the proxies agree on one primary, which the driver follows.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use bson::oid::ObjectId;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::Frontend;
use super::status::host_name;
use crate::cluster::catalog::{MEMBER_LAPSE, Members};
use crate::cluster::context::Cluster;
use crate::core::routing::records::CATALOG_FORMAT;
use crate::core::wire::{DocBuf, List};

const REPORT_PERIOD: Duration = Duration::from_millis(500);
const REPORT_WAIT: Duration = Duration::from_secs(2);

pub struct Member {
    set: String,
    host: String,
    /// The members as the catalog last gave them, and the number of times that they have changed.
    view: watch::Sender<(Members, i64)>,
}

/// What one `hello` says about the set.
pub struct Description {
    pub is_primary: bool,
    pub fields: DocBuf,
    pub changes: i64,
}

impl Member {
    pub async fn join(cluster: &Cluster, address: SocketAddr) -> Result<Member> {
        let (set, table) = (cluster.settings.replica_set_name.clone(), cluster.table());
        ensure!(
            table.shards().iter().all(|shard| shard.set() != set),
            "replica_set_name is {set}, which is a shard's name too, so a driver could take that shard's members for \
             proxies and go around them; choose another"
        );
        // In the older format, no shard's part of a transaction tells the outcome of the whole.
        ensure!(
            table.format >= CATALOG_FORMAT,
            "replica_set_listen works only once every proxy has been upgraded; upgrade them without it first"
        );
        let host = match &cluster.settings.replica_set_host {
            Some(host) => host.to_lowercase(),
            None if address.ip().is_unspecified() => {
                format!("{}:{}", host_name(), address.port()).to_lowercase()
            }
            None => address.to_string(),
        };
        let members = cluster.catalog.report_member(&set, &host, true).await?;
        tracing::info!("clients with replicaSet={set} reach this proxy at {host}");
        Ok(Member { set, host, view: watch::Sender::new((members, 0)) })
    }

    pub fn changes(&self) -> i64 {
        self.view.borrow().1
    }

    pub async fn changed_since(&self, changes: i64) {
        let _ = self.view.subscribe().wait_for(|(_, now)| *now != changes).await;
    }

    pub fn describe(&self) -> Description {
        let (Members { members, primary, term }, changes) = self.view.borrow().clone();
        let (is_primary, mut election) = (primary == self.host, [0; 12]);
        election[4..].copy_from_slice(&term.to_be_bytes());
        let fields = raw! {
            "secondary" => !is_primary,
            "setName" => &self.set,
            "setVersion" => 1,
            "hosts" => members.iter().map(|member| &member.host).collect::<List>(),
            "primary" => primary,
            "me" => &self.host,
            "electionId" => is_primary.then(|| ObjectId::from_bytes(election)),
            // No proxy lags behind another. The shards' members are chosen by their own lag.
            "lastWrite" => raw! { "lastWriteDate" => bson::DateTime::now() },
        };
        Description { is_primary, fields, changes }
    }

    fn publish(&self, members: Members) {
        self.view.send_if_modified(|(known, changes)| {
            let has_changed = *known != members;
            if known.primary != members.primary {
                tracing::info!("clients with replicaSet={} now go to {}", self.set, members.primary);
            }
            (*known, *changes) = (members, *changes + i64::from(has_changed));
            has_changed
        });
    }
}

impl Frontend {
    /// Reports to the catalog until the proxy sends drivers away. While the catalog is down, the last view stays.
    pub async fn stay_member(self: Arc<Self>) {
        let (Some(member), catalog) = (&self.member, &self.router.cluster.catalog) else { return };
        let mut failed: Option<Instant> = None;
        while self.leaving.run_until_cancelled(sleep(REPORT_PERIOD)).await.is_some() {
            // The primary couldn't report during an outage of the catalog either, and gets time to do so.
            let may_replace = failed.is_none_or(|failed| failed.elapsed() > MEMBER_LAPSE);
            match timeout(REPORT_WAIT, catalog.report_member(&member.set, &member.host, may_replace)).await {
                Ok(Ok(members)) => member.publish(members),
                _ => failed = Some(Instant::now()),
            }
        }
        self.step_down().await;
    }

    /// If this fails, another member takes over after the lapse.
    pub async fn step_down(&self) {
        if let Some(member) = &self.member {
            let _ = self.router.cluster.catalog.step_down_member(&member.set, &member.host).await;
        }
    }
}
