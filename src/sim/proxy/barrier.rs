//! Mirrors `fence/barrier_driver.rs` and `fence/quarantine.rs`.

use std::rc::Rc;
use std::time::Duration;

use bson::oid::ObjectId;
use futures_util::future::try_join_all;

use super::{PATIENCE, Proxy};
use crate::cluster::fence::Barrier;
use crate::cluster::fence::barrier::{Passage, Step};
use crate::cluster::fence::gate::{Gate, Strike};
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
        let mut passage = Passage::new(barrier);
        let (began, mut reached, mut must_raise) = (clock.now(), None, true);
        loop {
            let gate = if must_raise {
                let raise = move |gate: &mut Gate| gate.required = gate.required.max(version);
                self.update_gate(shard, Concern::Majority, raise).await
            } else {
                self.read_gate(shard, Concern::Local).await
            };
            let step = match gate {
                Ok(gate) => passage.next(&gate, clock.now()),
                Err(error)
                    if error.is_transient() && clock.now().since(reached.unwrap_or(began)) < PATIENCE =>
                {
                    passage.forgive_silence();
                    clock.sleep(POLL_PAUSE_MAX).await;
                    continue;
                }
                Err(error) => return Err(error),
            };
            (reached, must_raise) = (Some(clock.now()), step == Step::Confirm);
            if step != Step::Wait {
                note!(
                    self.world,
                    "{self} barrier v{version} for {:?} on {shard:?}: {step:?}",
                    barrier.awaited
                );
            }
            match step {
                Step::Passed => return Ok(()),
                Step::Confirm => {}
                Step::Wait => {
                    // Tokio's timers count whole milliseconds.
                    let pause = clock.now().since(began) / 8;
                    clock.sleep(pause.clamp(Duration::from_millis(1), POLL_PAUSE_MAX)).await;
                }
                Step::Strike(name) => {
                    self.strike(shard, name.clone()).await?;
                    if !self.world.has(Safeguard::WaitAfterStrike) {
                        self.expel(shard, name).await?;
                    }
                }
                Step::Expel(name) => self.expel(shard, name).await?,
            }
        }
    }

    async fn strike(self: &Rc<Self>, shard: ShardId, name: String) -> Result<()> {
        self.reach("strike", shard).await;
        let world = self.world.clone();
        let strike = move |gate: &mut Gate| {
            if gate.proxies.remove(&name).is_some() {
                world.count("strikes");
                gate.struck.insert(name, Strike { id: ObjectId::new(), expelled: None, ended: None });
            }
        };
        self.update_gate(shard, Concern::Majority, strike).await.map(drop)
    }

    async fn expel(self: &Rc<Self>, shard: ShardId, name: String) -> Result<()> {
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
            return self.stamp_strike(shard, name, |strike| &mut strike.expelled, since).await;
        }
        self.reach("stamp", shard).await;
        note!(self.world, "{self} forgets the strike of {name} on {shard:?}");
        self.update_gate(shard, Concern::Majority, move |gate| _ = gate.struck.remove(&name)).await.map(drop)
    }

    pub(super) async fn strikes(self: &Rc<Self>, shard: ShardId) -> Result<Vec<Strike>> {
        let mut strikes = Vec::new();
        for (name, mut strike) in self.read_gate(shard, Concern::Local).await?.struck.clone() {
            if strike.ended.is_none() && strike.expelled.is_some() && !self.is_connected(shard, &name).await?
            {
                let now = self.latest_time(shard).await?;
                self.stamp_strike(shard, name, |strike| &mut strike.ended, now).await?;
                strike.ended = Some(now);
            }
            strikes.push(strike);
        }
        Ok(strikes)
    }

    async fn stamp_strike(
        self: &Rc<Self>,
        shard: ShardId,
        name: String,
        event: fn(&mut Strike) -> &mut Option<Timestamp>,
        time: Timestamp,
    ) -> Result<()> {
        self.reach("stamp", shard).await;
        note!(self.world, "{self} stamps the strike of {name} on {shard:?} with {time}");
        let stamp = move |gate: &mut Gate| {
            if let Some(stamp) = gate.struck.get_mut(&name).map(event) {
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
