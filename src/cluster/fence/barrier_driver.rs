//! Passes barriers, and revokes the leases of silent proxies that are in their way.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};

use super::access::{ReadLevel, ShardAccess};
use super::barrier::{Awaited, Barrier, BarrierProgress, BarrierStep};
use super::expiry::limit_after;
use super::gate::RevocationEvent;
use super::lease::incarnation_of;
use super::{Fence, LeasedShard};
use crate::cluster::backend::Lane;
use crate::core::error::Result;
use crate::core::routing::ShardId;
use crate::support::clock::Clock;

const POLL_PAUSE_MAX: Duration = Duration::from_millis(100);
const EXPIRY_POLL: Duration = Duration::from_millis(250);
/// This is longer than it takes to revoke a dead proxy's lease, so only a wait for clients is logged.
const FIRST_REPORT: Duration = Duration::from_secs(10);

impl<S: ShardAccess> Fence<S> {
    /// Waits for live proxies as long as it takes, and fails if a shard stays out of reach.
    pub async fn pass(&self, barriers: &[Barrier]) -> Result<()> {
        let passing = try_join_all(barriers.iter().map(|barrier| self.pass_one(barrier, None)));
        Lane::Barrier.carry(passing).await.map(drop)
    }

    /// Notes that a proxy has fallen silent, for [`Fence::revoke_suspects`].
    pub fn suspect(&self, incarnation: &str) {
        self.suspect.send_replace(Some((incarnation.to_owned(), self.routes.table().version)));
    }

    /// Revokes a silent proxy's leases on all shards at once, so that jobs don't wait them out one
    /// after another. Only speed depends on it.
    pub async fn revoke_suspects(&self) {
        let mut suspects = self.suspect.subscribe();
        loop {
            let suspect = suspects.borrow_and_update().clone();
            if let Some((incarnation, version)) = &suspect {
                let table = self.routes.table();
                let shards = table.shards().iter();
                join_all(shards.map(|shard| self.revoke_suspect(shard.number, incarnation, *version))).await;
            }
            let _ = suspects.changed().await;
        }
    }

    async fn revoke_suspect(&self, shard: ShardId, incarnation: &str, version: i64) -> Result<()> {
        let barrier = Barrier { shard, version, namespaces: Vec::new(), awaited: Awaited::Writes };
        Lane::Barrier.carry(self.pass_one(&barrier, Some(incarnation))).await
    }

    async fn pass_one(&self, barrier: &Barrier, suspect: Option<&str>) -> Result<()> {
        let (shard, clock) = (self.shard(barrier.shard)?, &self.clock);
        let mut progress = BarrierProgress::new(barrier).suspecting(suspect);
        let (began, mut next_report) = (clock.now(), FIRST_REPORT);
        let (mut reached, mut must_raise) = (began, true);
        loop {
            let gate = if must_raise {
                shard.raise_gate(barrier.version).await
            } else {
                shard.read_gate(ReadLevel::Local).await.map(|(gate, _)| gate)
            };
            let step = match gate {
                Ok(gate) => progress.next(&gate, clock.now()),
                Err(error) if error.is_transient() && clock.now().since(reached) < self.failover_wait => {
                    progress.forgive_silence();
                    clock.sleep(POLL_PAUSE_MAX).await;
                    continue;
                }
                Err(error) => return Err(error),
            };
            (reached, must_raise) = (clock.now(), step == BarrierStep::Confirm);
            match step {
                BarrierStep::Passed
                    if barrier.awaited == Awaited::Unfiltered || barrier.namespaces.is_empty() =>
                {
                    return Ok(());
                }
                // A proxy that has lost its lease leaves no pin, but its commit may still have to be redone.
                BarrierStep::Passed => {
                    return shard.await_commits(|intent| intent.touches(&barrier.namespaces)).await;
                }
                BarrierStep::Confirm => {}
                BarrierStep::Wait => {
                    let waited = reached.since(began);
                    if waited >= next_report {
                        next_report *= 4;
                        let (shard, namespaces) = (shard.name(), &barrier.namespaces);
                        tracing::info!(shard, ?namespaces, "a job waits for {}", barrier.awaited.describe());
                    }
                    clock.sleep((waited / 8).min(POLL_PAUSE_MAX)).await;
                }
                BarrierStep::Revoke(name) => {
                    tracing::warn!(
                        shard = shard.name(),
                        proxy = name,
                        "revoking the lease of a silent proxy"
                    );
                    shard.revoke(&name).await?;
                    if suspect.is_none() {
                        self.suspect(incarnation_of(&name));
                    }
                }
                BarrierStep::KillOperations(name) => outlast_and_kill::<S>(&shard, &name).await?,
            }
        }
    }
}

/// Kills the operations of a revoked registration until the shard would refuse its harmful late writes.
async fn outlast_and_kill<S: ShardAccess>(shard: &LeasedShard<S>, name: &str) -> Result<()> {
    let limit = limit_after(shard.latest_time().await?);
    tracing::info!(
        shard = shard.name(),
        proxy = name,
        ?limit,
        "the late writes under a revoked lease expire at this cluster time"
    );
    loop {
        // A linearizable read is a write too, and so moves the clock of an idle shard.
        let (gate, now) = shard.read_gate(ReadLevel::Linearizable).await?;
        if gate.revoked.get(name).is_none_or(|revocation| revocation.killed.is_some()) {
            return Ok(());
        }
        // Killing a transaction whose commit may be decided would free its documents ahead of the redo.
        shard.await_commits(|intent| name.starts_with(&intent.proxy)).await?;
        shard.kill_operations(name).await?;
        // A dead proxy has no connection left, and so needs no quarantine.
        if !shard.is_connected(name).await? {
            return shard.forget_revocation(name).await;
        }
        match now.filter(|now| *now >= limit) {
            Some(now) => return shard.stamp_revocation(name, RevocationEvent::Killed, now).await,
            None => shard.clock().sleep(EXPIRY_POLL).await,
        }
    }
}
