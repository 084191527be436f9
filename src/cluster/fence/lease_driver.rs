//! Keeps a shard's lease, and this proxy's acknowledgement in its gate, current.

use std::sync::Arc;
use std::time::Duration;

use super::access::{FenceOwner, ReadLevel, ShardAccess, Sight};
use super::gate::Entry;
use super::lease::{BEAT_PERIOD, Lease, LeaseStep, RENEWAL_PERIOD, RETRY_PAUSE};
use super::{LeasedShard, Routes};
use crate::cluster::backend::Lane;
use crate::core::error::{Error, Result};
use crate::support::clock::Clock;

const IDLE_CONNECTION_KEPT: Duration = Duration::from_secs(300);

impl<S: ShardAccess> LeasedShard<S> {
    /// Runs for as long as it is polled.
    pub async fn keep_lease(&self, owner: &impl FenceOwner<Shard = S>) {
        let keeping = async {
            tokio::join!(
                self.renew(owner),
                self.keep_acknowledging(&owner.fence().routes),
                self.read_at_wanted_times(),
                self.keep_sweeping()
            )
        };
        Lane::Lease.carry(keeping).await;
    }

    /// A member whose majority snapshot has a minimum cluster time is as good as one that renewed the lease
    /// after it. This read writes nothing, and so is quicker than the renewal, which a request otherwise waits for.
    async fn read_at_wanted_times(&self) {
        let mut wanted = self.time_wanted.subscribe();
        while wanted.changed().await.is_ok() {
            let time = wanted.borrow_and_update().filter(|time| Some(*time) > *self.time_reached.lock());
            if let Some(time) = time
                && self.read_gate_after(time).await.is_ok()
            {
                *self.time_reached.lock() = Some(time);
                self.lease_changed.send_replace(());
            }
        }
    }

    async fn renew(&self, owner: &impl FenceOwner<Shard = S>) {
        let mut lease = Lease::clone(&self.lease.load());
        let (trust, clock) = (self.trust(), self.clock());
        loop {
            let was_refused = trust.refusal().is_some();
            let result = self.step(&mut lease, owner).await;
            let is_refused = trust.refusal().is_some();
            match &result {
                Err(error) if is_refused && (!was_refused || lease.registration().is_some()) => {
                    tracing::error!(shard = self.name(), "{error}");
                    lease.forfeit();
                }
                Err(error) if trust.failure().is_none() => {
                    tracing::warn!(shard = self.name(), %error, "can't renew the lease");
                }
                _ => {}
            }
            trust.set_failure(result.as_ref().err().cloned());
            self.lease.store(Arc::new(lease.clone()));
            self.lease_changed.send_replace(());
            match result {
                Ok(pause) => tokio::select! {
                    biased;
                    () = trust.doubted() => {}
                    _ = clock.timeout(pause, self.renewal_wanted.notified()) => {}
                },
                Err(_) => clock.sleep(if is_refused { RENEWAL_PERIOD } else { RETRY_PAUSE }).await,
            }
        }
    }

    /// Gives the pause before the next step.
    async fn step(&self, lease: &mut Lease, owner: &impl FenceOwner<Shard = S>) -> Result<Duration> {
        let (asked, routes) = (self.clock().now(), &owner.fence().routes);
        match lease.next(routes.table().version) {
            LeaseStep::Register(name) => {
                // Not even a registration is written to a shard that is another catalog's.
                self.examine(owner).await?;
                let entry = Entry { acknowledged: routes.acknowledge(self.id), beat: 0 };
                lease.saw(&self.register(&name, &entry).await?, asked);
            }
            LeaseStep::Load(version) => {
                if owner.load_routing().await?.version < version {
                    return Err(Error::internal(
                        "the catalog has yet to give the routing that the shard requires",
                    ));
                }
            }
            LeaseStep::Renew => {
                let learning = self.clock().timeout(RENEWAL_PERIOD, self.learn_defaults());
                let (sight, keys, _) = tokio::join!(self.examine(owner), self.learn_keys(), learning);
                let (seen, time) = sight?;
                keys?;
                lease.saw(&seen, asked);
                lease.renewed_at(time);
                let own = lease.name_prefix();
                let name = lease.registration().map_or("", |registration| &registration.name);
                // Connections of a revoked registration would keep its quarantine open.
                self.close_idle(|app, idle| {
                    idle > IDLE_CONNECTION_KEPT || (app.starts_with(&own) && app != name)
                });
                let Some(entry) = seen.proxies.get(name) else {
                    tracing::warn!(
                        shard = self.name(),
                        "the leader has revoked our lease, since we were silent; registering again"
                    );
                    return Ok(Duration::ZERO);
                };
                if seen.required > routes.table().version {
                    owner.want_routing();
                }
                if entry.acknowledged != routes.acknowledge(self.id) {
                    self.unacknowledged.notify_one();
                }
                return Ok(RENEWAL_PERIOD);
            }
        }
        Ok(Duration::ZERO)
    }

    /// A deposed primary answers majority reads for seconds, so a lease needs `linearizable`.
    async fn examine(&self, owner: &impl FenceOwner<Shard = S>) -> Result<Sight> {
        owner.examine(self, self.inspect_gate(ReadLevel::Linearizable)).await
    }

    async fn keep_acknowledging(&self, routes: &Routes) {
        let (clock, mut changes, mut entry) = (self.clock(), routes.changes(), Entry::default());
        let mut next_beat = clock.now();
        loop {
            let beat = async move {
                // Even a sleep of no length would wait for the timer's next tick.
                if clock.now() < next_beat {
                    clock.sleep(next_beat.since(clock.now())).await;
                }
            };
            // The beat comes first, so that a stream of changes can't make this proxy look silent.
            let is_due = tokio::select! {
                biased;
                () = beat, if !entry.acknowledged.pins.is_empty() => {
                    next_beat = clock.now() + BEAT_PERIOD;
                    true
                }
                () = self.unacknowledged.notified() => true,
                _ = changes.changed() => false,
            };
            let acknowledged = routes.acknowledge(self.id);
            let name = self.registered_name();
            if let Some(name) = name.filter(|_| is_due || acknowledged != entry.acknowledged) {
                entry = Entry { acknowledged, beat: entry.beat + 1 };
                // The next renewal notices a failure.
                let _ = self.acknowledge(&name, &entry).await;
            }
        }
    }

    /// Takes the registration that [`LeasedShard::give_up_lease`] gave out of the gate.
    pub async fn leave(&self, name: Option<&str>) {
        if let Some(name) = name {
            let _ = Lane::Lease.carry(self.unregister(name)).await;
        }
    }
}
