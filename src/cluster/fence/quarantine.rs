//! The time after a strike in which the struck proxy may still land a write.
//!
//! It can never acknowledge such a write, but it can send one over any connection that it had. So
//! the quarantine lasts until no member has a connection of that registration.

use std::time::Duration;

use futures_util::future::try_join_all;

use super::Cluster;
use super::gate::{GateStore, Revocation};
use crate::cluster::backend::Backend;
use crate::core::error::Result;
use crate::core::routing::ShardId;
use crate::core::wire::Timestamp;

/// Longer than a driver goes on retrying a write.
const REMEMBERED: Duration = Duration::from_secs(35 * 60);

impl Cluster {
    pub async fn is_quarantined(&self, shard: ShardId) -> Result<bool> {
        Ok(self.revocations(shard).await?.iter().any(|revocation| revocation.ended.is_none()))
    }

    /// The spans of a shard's time in which a write may have been a late one. An open one has no end.
    pub async fn quarantines(&self, shard: ShardId) -> Result<Vec<(Timestamp, Option<Timestamp>)>> {
        Ok(self
            .revocations(shard)
            .await?
            .iter()
            .filter_map(|revocation| Some((revocation.killed?, revocation.ended)))
            .collect())
    }

    /// Brought up to date.
    async fn revocations(&self, shard: ShardId) -> Result<Vec<Revocation>> {
        let backend = self.backend(shard)?;
        let store = GateStore { backend: &backend, cluster_id: self.catalog.cluster_id };
        let mut revocations = Vec::new();
        for (name, mut revocation) in store.read("local").await?.0.revoked {
            match revocation.ended {
                Some(ended)
                    if u64::from(backend.latest_time().await?.time)
                        > u64::from(ended.time) + REMEMBERED.as_secs() =>
                {
                    store.forget(&name).await?;
                    continue;
                }
                None if revocation.killed.is_some() && !is_connected(&backend, &name).await? => {
                    let now = backend.latest_time().await?;
                    store.stamp_revocation(&name, "ended", now).await?;
                    revocation.ended = Some(now);
                }
                _ => {}
            }
            revocations.push(revocation);
        }
        Ok(revocations)
    }
}

/// With no member in sight, it may well be.
pub async fn is_connected(backend: &Backend, name: &str) -> Result<bool> {
    let servers = backend.servers();
    let found =
        try_join_all(servers.iter().map(|server| server.operations(raw! { "appName" => name }))).await?;
    Ok(found.is_empty() || found.iter().any(|operations| !operations.is_empty()))
}
