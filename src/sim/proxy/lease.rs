//! Mirrors `fence/lease_driver.rs`.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use super::{PATIENCE, Proxy};
use crate::cluster::fence::Pin;
use crate::cluster::fence::gate::{Entry, Gate, OPERATION_TIMEOUT};
use crate::cluster::fence::lease::{BEAT_PERIOD, Lease, LeaseStep, RENEWAL_PERIOD, RETRY_PAUSE};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::ShardId;
use crate::core::wire::Timestamp;
use crate::sim::model::{Concern, Event, Member};
use crate::sim::world::Safeguard;

pub struct Shard {
    lease: RefCell<Lease>,
    lease_changed: Notify,
    is_given_up: Cell<bool>,
    unacknowledged: Notify,
    renewal_wanted: Notify,
    time_reached: Cell<Option<Timestamp>>,
}

impl Shard {
    pub fn new(incarnation: &str) -> Self {
        Shard {
            lease: RefCell::new(Lease::new(incarnation)),
            lease_changed: Notify::new(),
            is_given_up: Cell::new(false),
            unacknowledged: Notify::new(),
            renewal_wanted: Notify::new(),
            time_reached: Cell::default(),
        }
    }

    pub fn give_up_lease(&self) -> Option<Arc<str>> {
        self.is_given_up.set(true);
        self.name()
    }

    fn name(&self) -> Option<Arc<str>> {
        self.lease.borrow().registration().map(|registration| registration.name.clone())
    }

    fn check<T>(&self, check: impl Fn(&Lease) -> Option<T>) -> Option<T> {
        check(&self.lease.borrow()).filter(|_| !self.is_given_up.get())
    }
}

impl Proxy {
    pub fn has_lease(&self, shard: ShardId) -> bool {
        self.shard(shard).check(|lease| lease.permit(self.process.now()).map(drop)).is_some()
    }

    pub(super) fn is_listed(&self, shard: ShardId) -> bool {
        let gate = &self.link(shard).set.primary().latest().data.gate;
        self.shard(shard).name().is_some_and(|name| gate.proxies.contains_key(&*name))
    }

    pub(super) async fn admit(&self, shard: ShardId, pin: &Pin) -> Result<Arc<str>> {
        let time = pin.min_cluster_time(shard).filter(|_| self.world.has(Safeguard::RenewalAfterCommit));
        if !self.shard(shard).lease.borrow().has_reached(time) {
            self.shard(shard).renewal_wanted.notify_one();
            if self.world.reads_min_times && self.shard(shard).time_reached.get() < time {
                let read = move |member: &Rc<Member>| member.majority(time, 0).map(drop);
                if self.link(shard).run(Concern::Local, read).await.is_ok() {
                    self.world.count("floors read");
                    self.shard(shard).time_reached.update(|old| old.max(time));
                }
            }
        }
        let has_reached =
            |lease: &Lease| lease.has_reached(time) || self.shard(shard).time_reached.get() >= time;
        let permit = |lease: &Lease| lease.permit(self.process.now()).filter(|_| has_reached(lease)).cloned();
        let permit =
            self.wait(shard, permit).await.ok_or_else(|| Error::new(Code::NO_SUCH_MEMBER, "no lease"))?;
        if !pin.is_as_new_as(permit.min_routing_version) {
            return Err(Error::new(Code::HOST_UNREACHABLE, "the pin is older than the registration"));
        }
        Ok(permit.name)
    }

    pub(super) async fn still_holds(&self, shard: ShardId, name: &str) -> bool {
        self.wait(shard, |lease| lease.confirms(name, self.process.now())).await.unwrap_or(false)
    }

    async fn wait<T>(&self, shard: ShardId, check: impl Fn(&Lease) -> Option<T>) -> Option<T> {
        let shard = self.shard(shard);
        let waiting = async {
            loop {
                if let Some(found) = shard.check(&check) {
                    return found;
                }
                shard.lease_changed.notified().await;
            }
        };
        self.process.timeout(PATIENCE, waiting).await
    }

    pub(super) async fn renew(&self, id: ShardId) {
        let shard = self.shard(id);
        let mut lease = shard.lease.borrow().clone();
        loop {
            let result = self.step(id, &mut lease).await;
            shard.lease.replace(lease.clone());
            shard.lease_changed.notify_waiters();
            match result {
                Ok(pause) => drop(self.process.timeout(pause, shard.renewal_wanted.notified()).await),
                Err(_) => self.process.sleep(RETRY_PAUSE).await,
            }
        }
    }

    async fn step(&self, id: ShardId, lease: &mut Lease) -> Result<Duration> {
        let asked = self.process.now();
        match lease.next(self.table().version) {
            LeaseStep::Register(name) => {
                note!(self.world, "{self} registers on {id:?} as {name}");
                let entry = Entry { acknowledged: self.routes.acknowledge(id), beat: 0 };
                let register = move |gate: &mut Gate| drop(gate.proxies.insert(name.to_string(), entry));
                lease.saw(&*self.update_gate(id, Concern::Majority, register).await?, asked);
            }
            LeaseStep::Load(version) => {
                if self.reload().await?.version < version {
                    return Err(Error::internal("the gate is ahead of the catalog"));
                }
            }
            LeaseStep::Renew => {
                let is_careful = self.world.has(Safeguard::LinearizableRenewal);
                let concern = if is_careful { Concern::Majority } else { Concern::Local };
                // A linearizable read is followed by an empty write, for which it waits.
                let read = |member: &Rc<Member>| {
                    Ok((member.latest().data.gate.clone(), member.write(Event::Nothing, |_| {})))
                };
                let (seen, time) = self.link(id).run_within(OPERATION_TIMEOUT, concern, read).await?;
                lease.saw(&seen, asked);
                lease.renewed_at(Some(time));
                let name = lease.registration().map_or("", |registration| &registration.name);
                self.link(id).idle.borrow_mut().retain(|socket| *socket.name == *name);
                let Some(entry) = seen.proxies.get(name) else {
                    note!(self.world, "{self} finds itself struck from {id:?}");
                    return Ok(Duration::ZERO);
                };
                if seen.required > self.table().version {
                    self.routing_changed.notify_one();
                }
                if entry.acknowledged != self.routes.acknowledge(id) {
                    self.shard(id).unacknowledged.notify_one();
                }
                return Ok(RENEWAL_PERIOD);
            }
        }
        Ok(Duration::ZERO)
    }

    pub(super) async fn acknowledge(&self, id: ShardId) {
        let (shard, mut changes, mut entry) = (self.shard(id), self.routes.changes(), Entry::default());
        let mut next_beat = self.process.now();
        loop {
            let beat = async {
                self.process.sleep(next_beat.since(self.process.now())).await;
                next_beat = self.process.now() + BEAT_PERIOD;
            };
            let is_due = tokio::select! {
                biased;
                () = beat, if !entry.acknowledged.pins.is_empty() => true,
                _ = changes.changed() => false,
                () = shard.unacknowledged.notified() => true,
            };
            let acknowledged = self.routes.acknowledge(id);
            if let Some(name) = shard.name().filter(|_| is_due || acknowledged != entry.acknowledged) {
                entry = Entry { acknowledged, beat: entry.beat + 1 };
                let entry = entry.clone();
                let set = move |gate: &mut Gate| gate.proxies.get_mut(&*name).map_or((), |old| *old = entry);
                let _ = self.update_gate(id, Concern::Local, set).await;
            }
        }
    }

    pub(super) async fn leave(&self, id: ShardId, name: Option<Arc<str>>) {
        if let Some(name) = name {
            let _ =
                self.update_gate(id, Concern::Majority, move |gate| drop(gate.proxies.remove(&*name))).await;
        }
    }

    pub(super) fn read_gate(&self, id: ShardId, concern: Concern) -> impl Future<Output = Result<Rc<Gate>>> {
        self.link(id).run_within(OPERATION_TIMEOUT, concern, |member| Ok(member.latest().data.gate.clone()))
    }

    pub(super) fn update_gate(
        &self,
        id: ShardId,
        concern: Concern,
        update: impl FnOnce(&mut Gate) + 'static,
    ) -> impl Future<Output = Result<Rc<Gate>>> {
        self.link(id).run_within(OPERATION_TIMEOUT, concern, |member| {
            let old = member.latest().data.gate.clone();
            let mut gate = old.clone();
            update(Rc::make_mut(&mut gate));
            if gate != old {
                member.write(Event::Nothing, |data| data.gate = gate.clone());
            }
            Ok(gate)
        })
    }

    fn shard(&self, id: ShardId) -> &Shard {
        &self.shards[usize::from(id.0)]
    }
}
