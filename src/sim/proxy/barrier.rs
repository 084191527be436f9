//! Mirrors `fence/barrier_driver.rs` and `fence/quarantine.rs`.

use std::rc::Rc;
use std::time::Duration;

use bson::oid::ObjectId;
use futures_util::future::try_join_all;

use super::{PATIENCE, Proxy};
use crate::cluster::fence::Barrier;
use crate::cluster::fence::barrier::{BarrierProgress, BarrierStep};
use crate::cluster::fence::gate::{Gate, Revocation};
use crate::core::error::Result;
use crate::core::routing::ShardId;
use crate::core::wire::Timestamp;
use crate::sim::model::Concern;
use crate::sim::world::Safeguard;

const POLL_PAUSE_MAX: Duration = Duration::from_millis(100);

impl Proxy {
    pub(super) async fn pass(self: &Rc<Self>, barriers: &[Barrier]) -> Result<()> {
        try_join_all(barriers.iter().map(|barrier| self.pass_one(barrier))).await.map(drop)
    }

    async fn pass_one(self: &Rc<Self>, barrier: &Barrier) -> Result<()> {
        let (shard, version, clock) = (barrier.shard, barrier.version, &self.process);
        let mut progress = BarrierProgress::new(barrier);
        let (began, mut reached, mut must_raise) = (clock.now(), None, true);
        loop {
            let gate = if must_raise {
                let raise = move |gate: &mut Gate| gate.required = gate.required.max(version);
                self.update_gate(shard, Concern::Majority, raise).await
            } else {
                self.read_gate(shard, Concern::Local).await
            };
            let step = match gate {
                Ok(gate) => progress.next(&gate, clock.now()),
                Err(error)
                    if error.is_transient() && clock.now().since(reached.unwrap_or(began)) < PATIENCE =>
                {
                    progress.forgive_silence();
                    clock.sleep(POLL_PAUSE_MAX).await;
                    continue;
                }
                Err(error) => return Err(error),
            };
            (reached, must_raise) = (Some(clock.now()), step == BarrierStep::Confirm);
            if step != BarrierStep::Wait {
                note!(
                    self.world,
                    "{self} barrier v{version} for {:?} on {shard:?}: {step:?}",
                    barrier.awaited
                );
            }
            match step {
                BarrierStep::Passed => return Ok(()),
                BarrierStep::Confirm => {}
                BarrierStep::Wait => {
                    // Tokio's timers count whole milliseconds.
                    let pause = clock.now().since(began) / 8;
                    clock.sleep(pause.clamp(Duration::from_millis(1), POLL_PAUSE_MAX)).await;
                }
                BarrierStep::Revoke(name) => {
                    self.revoke(shard, name.clone()).await?;
                    if !self.world.has(Safeguard::WaitAfterRevocation) {
                        self.outlast_and_kill(shard, name).await?;
                    }
                }
                BarrierStep::KillOperations(name) => self.outlast_and_kill(shard, name).await?,
            }
        }
    }

    async fn revoke(self: &Rc<Self>, shard: ShardId, name: String) -> Result<()> {
        self.reach("strike", shard).await;
        let world = self.world.clone();
        let revocation = move |gate: &mut Gate| {
            if gate.proxies.remove(&name).is_some() {
                world.count("strikes");
                gate.revoked.insert(name, Revocation { id: ObjectId::new(), killed: None, ended: None });
            }
        };
        self.update_gate(shard, Concern::Majority, revocation).await.map(drop)
    }

    async fn outlast_and_kill(self: &Rc<Self>, shard: ShardId, name: String) -> Result<()> {
        self.reach("expel", shard).await;
        let since = self.latest_time(shard).await?;
        let killed = name.clone();
        self.link(shard)
            .run(Concern::Local, move |member| {
                member.kill_operations(&killed);
                Ok(())
            })
            .await?;
        if self.is_connected(shard, &name).await? && self.world.has(Safeguard::Quarantine) {
            self.world.count("quarantines");
            return self.stamp_revocation(shard, name, |revocation| &mut revocation.killed, since).await;
        }
        self.reach("stamp", shard).await;
        note!(self.world, "{self} forgets the strike of {name} on {shard:?}");
        self.update_gate(shard, Concern::Majority, move |gate| _ = gate.revoked.remove(&name)).await.map(drop)
    }

    pub(super) async fn revocations(self: &Rc<Self>, shard: ShardId) -> Result<Vec<Revocation>> {
        let mut revocations = Vec::new();
        for (name, mut revocation) in self.read_gate(shard, Concern::Local).await?.revoked.clone() {
            if revocation.ended.is_none()
                && revocation.killed.is_some()
                && !self.is_connected(shard, &name).await?
            {
                let now = self.latest_time(shard).await?;
                self.stamp_revocation(shard, name, |revocation| &mut revocation.ended, now).await?;
                revocation.ended = Some(now);
            }
            revocations.push(revocation);
        }
        Ok(revocations)
    }

    async fn stamp_revocation(
        self: &Rc<Self>,
        shard: ShardId,
        name: String,
        event: fn(&mut Revocation) -> &mut Option<Timestamp>,
        time: Timestamp,
    ) -> Result<()> {
        self.reach("stamp", shard).await;
        note!(self.world, "{self} stamps the strike of {name} on {shard:?} with {time}");
        let stamp = move |gate: &mut Gate| {
            if let Some(stamp) = gate.revoked.get_mut(&name).map(event) {
                *stamp = Some(stamp.map_or(time, |old| old.min(time)));
            }
        };
        self.update_gate(shard, Concern::Majority, stamp).await.map(drop)
    }

    async fn is_connected(&self, shard: ShardId, name: &str) -> Result<bool> {
        let link = self.link(shard);
        let ask = |member| {
            let name = name.to_owned();
            link.send(member, move |reply| {
                let is_connected = reply.member.is_connected(&name);
                reply.give(Ok(is_connected));
            })
        };
        Ok(try_join_all(link.servers().into_iter().map(ask)).await?.contains(&true))
    }

    pub(super) fn latest_time(&self, shard: ShardId) -> impl Future<Output = Result<Timestamp>> {
        self.link(shard).run(Concern::Local, |member| Ok(member.latest().time))
    }
}
