//! A proxy's way to a modelled shard, and to its gate.

use std::rc::{Rc, Weak};
use std::time::Duration;

use futures_util::future::try_join_all;

use super::Proxy;
use crate::cluster::backend::Trust;
use crate::cluster::fence::access::{GateAccess, LedgerView, ReadLevel, ShardAccess, Sight};
use crate::cluster::fence::gate::{Entry, Gate, OPERATION_TIMEOUT, Revocation, RevocationEvent};
use crate::cluster::fence::ledger::Ledger;
use crate::core::error::{Code, Result};
use crate::core::routing::ShardId;
use crate::core::wire::Timestamp;
use crate::sim::executor::ProcessClock;
use crate::sim::model::{Concern, Event, Link, Member, refusal};
use crate::sim::world::{Safeguard, World};
use crate::support::fresh::Fresh;

const CONFIRMATION_WAIT: Duration = Duration::from_secs(10);

pub struct ModelShard {
    id: ShardId,
    name: String,
    clock: ProcessClock,
    trust: Trust,
    confirmed_term: Fresh<Result<i64>>,
    link: Rc<Link>,
    world: Rc<World>,
    proxy: Weak<Proxy>,
}

impl ModelShard {
    pub fn new(proxy: &Rc<Proxy>, id: ShardId) -> Self {
        ModelShard {
            id,
            name: format!("rs{}", id.0),
            clock: ProcessClock(proxy.process.clone()),
            trust: Trust::default(),
            confirmed_term: Fresh::default(),
            link: proxy.link(id).clone(),
            world: proxy.world.clone(),
            proxy: Rc::downgrade(proxy),
        }
    }

    fn proxy(&self) -> Rc<Proxy> {
        self.proxy.upgrade().expect("a proxy outlives its tasks")
    }

    fn shown(&self, gate: Gate) -> Gate {
        if self.proxy().sees_empty_gates.get() {
            Gate { required: gate.required, ..Gate::default() }
        } else {
            gate
        }
    }

    /// A linearizable read is followed by an empty write. If it `waits`, it does so for a majority to have that.
    async fn read(&self, level: ReadLevel, waits: bool) -> Result<Sight> {
        let is_linearizable = matches!(level, ReadLevel::Linearizable);
        let read = move |member: &Rc<Member>| {
            let latest = member.latest();
            let time = if is_linearizable { member.write(Event::Nothing, |_| {}) } else { latest.time };
            Ok((Gate::clone(&latest.data.gate), Some(time)))
        };
        let concern = if is_linearizable && waits { Concern::Majority } else { Concern::Local };
        self.link.run_within(OPERATION_TIMEOUT, concern, read).await
    }

    async fn update(
        &self,
        concern: Concern,
        update: impl FnOnce(&mut Gate, &Member) + 'static,
    ) -> Result<Gate> {
        let update = |member: &Rc<Member>| {
            let old = member.latest().data.gate.clone();
            let mut gate = Gate::clone(&old);
            update(&mut gate, member);
            if gate != *old {
                member.write(Event::Nothing, |data| data.gate = Rc::new(gate.clone()));
            }
            Ok(gate)
        };
        self.link.run_within(OPERATION_TIMEOUT, concern, update).await
    }
}

impl GateAccess for ModelShard {
    async fn inspect_gate(&self, level: ReadLevel) -> Result<Sight> {
        self.read(level, self.world.has(Safeguard::LinearizableRenewal)).await
    }

    async fn read_gate(&self, level: ReadLevel) -> Result<Sight> {
        self.read(level, true).await.map(|(gate, time)| (self.shown(gate), time))
    }

    async fn read_gate_after(&self, time: Timestamp) -> Result<()> {
        if !self.world.has(Safeguard::RenewalAfterCommit) {
            return Ok(());
        }
        if !self.world.reads_min_times {
            return Err(refusal(Code::EXCEEDED_TIME_LIMIT));
        }
        let read = move |member: &Rc<Member>| member.majority(Some(time), 0).map(drop);
        self.link.run_within(OPERATION_TIMEOUT, Concern::Local, read).await?;
        self.world.count("floors read");
        Ok(())
    }

    async fn raise_gate(&self, version: i64) -> Result<Gate> {
        note!(self.world, "{} raises the gate of {} to v{version}", self.proxy(), self.name);
        self.update(Concern::Majority, move |gate, _| gate.required = gate.required.max(version))
            .await
            .map(|gate| self.shown(gate))
    }

    async fn register(&self, name: &str, entry: &Entry) -> Result<Gate> {
        note!(self.world, "{} registers on {} as {name}", self.proxy(), self.name);
        let (name, entry) = (name.to_owned(), entry.clone());
        self.update(Concern::Majority, |gate, _| _ = gate.proxies.insert(name, entry)).await
    }

    async fn acknowledge(&self, name: &str, entry: &Entry) -> Result<()> {
        let (name, entry) = (name.to_owned(), entry.clone());
        let set =
            move |gate: &mut Gate, _: &Member| gate.proxies.get_mut(&name).map_or((), |old| *old = entry);
        self.update(Concern::Local, set).await.map(drop)
    }

    async fn unregister(&self, name: &str) -> Result<()> {
        let name = name.to_owned();
        self.update(Concern::Majority, move |gate, _| _ = gate.proxies.remove(&name)).await.map(drop)
    }

    async fn revoke(&self, name: &str) -> Result<()> {
        note!(self.world, "{} revokes the lease of {name} on {}", self.proxy(), self.name);
        self.proxy().reach("revoke", self.id).await;
        let (world, name) = (self.world.clone(), name.to_owned());
        let revoke = move |gate: &mut Gate, member: &Member| {
            if gate.proxies.remove(&name).is_some() {
                world.count("revocations");
                // A barrier doesn't wait out a lease whose operations it finds killed already.
                let killed = (!world.has(Safeguard::WaitAfterRevocation)).then(|| {
                    member.kill_operations(&name);
                    member.latest().time
                });
                gate.revoked.insert(name, Revocation { id: world.object_id(), killed, ended: None });
            }
        };
        self.update(Concern::Majority, revoke).await.map(drop)
    }

    async fn stamp_revocation(&self, name: &str, event: RevocationEvent, time: Timestamp) -> Result<()> {
        self.proxy().reach("stamp", self.id).await;
        note!(self.world, "{} stamps {name} on {} as {event:?} at {time}", self.proxy(), self.name);
        if matches!(event, RevocationEvent::Killed) {
            self.world.count("quarantines");
        }
        let name = name.to_owned();
        let stamp = move |gate: &mut Gate, _: &Member| {
            let Some(revocation) = gate.revoked.get_mut(&name) else { return };
            let stamp = match event {
                RevocationEvent::Killed => &mut revocation.killed,
                RevocationEvent::Ended => &mut revocation.ended,
            };
            *stamp = Some(stamp.map_or(time, |old| old.min(time)));
        };
        self.update(Concern::Majority, stamp).await.map(drop)
    }

    async fn forget_revocation(&self, name: &str) -> Result<()> {
        self.proxy().reach("stamp", self.id).await;
        note!(self.world, "{} forgets the revocation of {name} on {}", self.proxy(), self.name);
        let name = name.to_owned();
        self.update(Concern::Majority, move |gate, _| _ = gate.revoked.remove(&name)).await.map(drop)
    }
}

impl ShardAccess for ModelShard {
    type Clock = ProcessClock;

    fn clock(&self) -> &ProcessClock {
        &self.clock
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn trust(&self) -> &Trust {
        &self.trust
    }

    fn has_primary(&self) -> bool {
        self.link.has_primary()
    }

    async fn latest_time(&self) -> Result<Timestamp> {
        self.link.run(Concern::Local, |member| Ok(member.latest().time)).await
    }

    async fn confirm_term(&self) -> Result<i64> {
        self.proxy().reach("confirm term", self.id).await;
        let is_linearizable = self.world.has(Safeguard::LinearizableConfirmation);
        let concern = if is_linearizable { Concern::Linearizable } else { Concern::Local };
        let confirming = self.link.run_within(CONFIRMATION_WAIT, concern, |member| Ok(member.election()));
        let term = self.confirmed_term.get(confirming).await?;
        Ok(if self.world.has(Safeguard::ProbedTerm) { term } else { 0 })
    }

    async fn is_connected(&self, name: &str) -> Result<bool> {
        let ask = |member| {
            let name = name.to_owned();
            self.link.send(member, move |reply| {
                let is_connected = reply.member.is_connected(&name);
                reply.give(Ok(is_connected));
            })
        };
        let answers = try_join_all(self.link.servers().into_iter().map(ask)).await?;
        Ok(answers.contains(&true) && self.world.has(Safeguard::Quarantine))
    }

    async fn kill_operations(&self, name: &str) -> Result<()> {
        self.proxy().reach("expel", self.id).await;
        let name = name.to_owned();
        let kill = move |member: &Rc<Member>| {
            member.kill_operations(&name);
            Ok(())
        };
        self.link.run(Concern::Local, kill).await
    }

    async fn read_ledger(&self, view: LedgerView) -> Result<Ledger> {
        self.proxy().read_ledger(self.id, view).await
    }

    async fn learn_keys(&self) -> Result<()> {
        Ok(())
    }

    async fn learn_defaults(&self) {}

    fn close_idle(&self, is_unwanted: impl Fn(&str, Duration) -> bool) {
        self.link.idle.borrow_mut().retain(|socket| !is_unwanted(&socket.name, Duration::ZERO));
    }
}
