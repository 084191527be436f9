//! The time after a strike in which the struck proxy may still land a write.
//!
//! It can never acknowledge such a write, but it can send one over any connection that it had. So
//! the quarantine lasts until no member has a connection of that registration.

use std::time::Duration;

use futures_util::future::try_join_all;

use super::Fence;
use super::gate::{GateStore, Strike};
use crate::cluster::backend::Backend;
use crate::core::error::Result;
use crate::core::routing::ShardId;
use crate::core::wire::Timestamp;

/// Longer than a driver goes on retrying a write.
const REMEMBERED: Duration = Duration::from_secs(35 * 60);

impl Fence {
    pub async fn is_quarantined(&self, shard: ShardId) -> Result<bool> {
        Ok(self.strikes(shard).await?.iter().any(|strike| strike.ended.is_none()))
    }

    /// The spans of a shard's time in which a write may have been a late one. An open one has no end.
    pub async fn quarantines(&self, shard: ShardId) -> Result<Vec<(Timestamp, Option<Timestamp>)>> {
        Ok(self
            .strikes(shard)
            .await?
            .iter()
            .filter_map(|strike| Some((strike.expelled?, strike.ended)))
            .collect())
    }

    /// Brought up to date.
    async fn strikes(&self, shard: ShardId) -> Result<Vec<Strike>> {
        let backend = self.backend(shard)?;
        let store = GateStore { backend: &backend, cluster: self.catalog.cluster };
        let mut strikes = Vec::new();
        for (name, mut strike) in store.read("local").await?.0.struck {
            match strike.ended {
                Some(ended)
                    if u64::from(backend.latest_time().await?.time)
                        > u64::from(ended.time) + REMEMBERED.as_secs() =>
                {
                    store.forget(&name).await?;
                    continue;
                }
                None if strike.expelled.is_some() && !is_connected(&backend, &name).await? => {
                    let now = backend.latest_time().await?;
                    store.stamp_strike(&name, "ended", now).await?;
                    strike.ended = Some(now);
                }
                _ => {}
            }
            strikes.push(strike);
        }
        Ok(strikes)
    }
}

/// With no member in sight, it may well be.
pub async fn is_connected(backend: &Backend, name: &str) -> Result<bool> {
    let servers = backend.servers();
    let found =
        try_join_all(servers.iter().map(|server| server.operations(raw! { "appName" => name }))).await?;
    Ok(found.is_empty() || found.iter().any(|operations| !operations.is_empty()))
}
