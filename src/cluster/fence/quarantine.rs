//! The time after a lease is revoked in which its proxy may still land a write.
//!
//! The proxy can never acknowledge such a write, but it can send one over any connection that it had. So
//! the quarantine lasts until no member has a connection of that registration.

use std::time::Duration;

use super::Fence;
use super::access::{ReadLevel, ShardAccess};
use super::gate::{Revocation, RevocationEvent};
use crate::core::error::Result;
use crate::core::routing::ShardId;
use crate::core::wire::Timestamp;

/// A quarantine that has ended is remembered for longer than a driver goes on retrying a write.
const REMEMBERED: Duration = Duration::from_secs(35 * 60);

impl<S: ShardAccess> Fence<S> {
    pub async fn is_quarantined(&self, shard: ShardId) -> Result<bool> {
        Ok(self.revocations(shard).await?.iter().any(|revocation| revocation.ended.is_none()))
    }

    /// Gives the spans of a shard's time in which a write may have been a late one. An open one has no end.
    pub async fn quarantines(&self, shard: ShardId) -> Result<Vec<(Timestamp, Option<Timestamp>)>> {
        let revocations = self.revocations(shard).await?;
        Ok(revocations.iter().filter_map(|revocation| Some((revocation.killed?, revocation.ended))).collect())
    }

    /// Reads the gate's revocations. Nothing else ends a quarantine or forgets an old one, so this does both.
    async fn revocations(&self, shard: ShardId) -> Result<Vec<Revocation>> {
        let (shard, mut revocations) = (self.shard(shard)?, Vec::new());
        for (name, mut revocation) in shard.read_gate(ReadLevel::Local).await?.0.revoked {
            match revocation.ended {
                Some(ended)
                    if u64::from(shard.latest_time().await?.time)
                        > u64::from(ended.time) + REMEMBERED.as_secs() =>
                {
                    shard.forget_revocation(&name).await?;
                    continue;
                }
                None if revocation.killed.is_some() && !shard.is_connected(&name).await? => {
                    let now = shard.latest_time().await?;
                    shard.stamp_revocation(&name, RevocationEvent::Ended, now).await?;
                    revocation.ended = Some(now);
                }
                _ => {}
            }
            revocations.push(revocation);
        }
        Ok(revocations)
    }
}
