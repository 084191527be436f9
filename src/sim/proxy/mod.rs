//! One run of a proxy. The production code drives it, and the files here implement the traits through
//! which that code reaches the catalog and the shards.

mod catalog;
mod commit;
mod copy;
mod exchange;
mod leader;
mod ledger_reads;
mod ledgers;
mod mover;
mod probe;
mod range_deletion;
mod redo;
mod requests;
mod reshard;
mod scan;
mod shard;
mod snapshots;
mod stale_copies;
mod stream;
mod token;
mod transaction;
mod unique;

use std::cell::{Cell, RefCell};
use std::fmt;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, watch};

pub use requests::{Level, Retry};
pub use transaction::Transaction;
pub use unique::{Take, Taken};

use super::executor::{MILLISECOND, Process, ProcessClock, TaskId, Time};
use super::model::{Catalog, Concern, FIRST_TIME, Link, Mark};
use super::world::{Family, SHARDS, World};
use crate::cluster::commit::resolver;
use crate::cluster::commit::snapshot::Snapshots;
use crate::cluster::context::Loads;
use crate::cluster::fence::access::{FenceOwner, ShardAccess, Sight};
use crate::cluster::fence::{Fence, LeasedShard};
use crate::core::error::Result;
use crate::core::routing::{ShardId, Table};
use crate::core::wire::Timestamp;
use ledgers::ModelLedgers;
use shard::ModelShard;

/// The default of `failover_wait_ms`.
const FAILOVER_WAIT: Duration = Duration::from_secs(30);

pub struct Proxy {
    pub incarnation: String,
    pub process: Rc<Process>,
    /// There is one link for each replica set, in their order.
    pub links: Vec<Rc<Link>>,
    /// The replica set that the last step named.
    pub target: Cell<usize>,
    world: Rc<World>,
    fence: Fence<ModelShard>,
    loads: Loads,
    cluster_time: Rc<Cell<Timestamp>>,
    snapshots: Snapshots,
    /// The transactions' writes that its redos have saved instead, until it raises the alarm.
    unapplied: RefCell<Vec<Mark>>,
    /// The tasks that keep its leases.
    leasing: RefCell<Vec<TaskId>>,
    routing_changed: Notify,
    jobs_changed: watch::Sender<()>,
    /// While this is set, its barriers find nobody in the gates.
    sees_empty_gates: Cell<bool>,
    /// The task of its campaign. A proxy has one for as long as it serves.
    campaign: RefCell<Option<TaskId>>,
}

impl Proxy {
    pub fn start(world: &Rc<World>) -> Rc<Self> {
        let (process, incarnation) = (Process::new(&world.executor), format!("p{}", world.serial()));
        let cluster_time = Rc::new(Cell::new(FIRST_TIME));
        let link = |set| Link::new(world, &process, &cluster_time, set);
        let proxy = Rc::new(Proxy {
            links: world.sets.iter().map(link).collect(),
            target: Cell::new(0),
            world: world.clone(),
            fence: Fence::new(ProcessClock(process.clone()), FAILOVER_WAIT),
            loads: Loads::default(),
            cluster_time,
            snapshots: Snapshots::default(),
            unapplied: RefCell::default(),
            leasing: RefCell::default(),
            routing_changed: Notify::new(),
            jobs_changed: watch::Sender::default(),
            sees_empty_gates: Cell::new(false),
            campaign: RefCell::default(),
            incarnation,
            process,
        });
        note!(world, "{proxy} starts");
        proxy.spawn(async |proxy| {
            proxy.reload_at_last().await;
            proxy.campaign.replace(Some(proxy.spawn(leader::campaign)));
            loop {
                proxy.routing_changed.notified().await;
                proxy.reload_at_last().await;
            }
        });
        proxy
    }

    pub fn is_serving(&self) -> bool {
        self.process.is_alive() && self.campaign.borrow().is_some()
    }

    /// Whether it runs, and each shard's true gate lists it.
    pub fn is_healthy(&self) -> bool {
        self.is_serving()
            && self.process.is_awake()
            && (0..SHARDS as u16).all(|id| self.is_listed(ShardId(id)))
    }

    pub fn pins_a_write(&self) -> bool {
        self.fence.routes.has_writes()
    }

    pub fn has_lease(&self, shard: ShardId) -> bool {
        self.fence.shard(shard).is_ok_and(|shard| !shard.lease_left().is_zero())
    }

    fn is_listed(&self, shard: ShardId) -> bool {
        let gate = &self.link(shard).set.primary().latest().data.gate;
        let name = self.fence.shard(shard).ok().and_then(|shard| shard.registered_name());
        name.is_some_and(|name| gate.proxies.contains_key(&*name))
    }

    async fn latest_time(&self, shard: ShardId) -> Result<Timestamp> {
        self.fence.shard(shard)?.latest_time().await
    }

    pub fn spawn(self: &Rc<Self>, task: impl AsyncFnOnce(Rc<Self>) + 'static) -> TaskId {
        self.process.spawn(task(self.clone()))
    }

    pub fn table(&self) -> Arc<Table> {
        self.fence.routes.table()
    }

    /// The catalog's notifier tells of a write that a majority has at `time`.
    pub fn hear_of_change(self: &Rc<Self>, time: Time) {
        let (proxy, world) = (self.clone(), &self.world);
        let time = time.max(self.catalog().cut_until.get()) + world.roll(0..3 * MILLISECOND);
        world.at(time, move || {
            proxy.routing_changed.notify_one();
            proxy.jobs_changed.send_replace(());
        });
    }

    /// A machine that is lost leaves its connections open for a while.
    pub fn crash(&self, lingering: Time) {
        self.process.kill();
        let sockets: Vec<_> = self.links.iter().map(|link| link.idle.take()).collect();
        self.world.at(self.world.now() + lingering, move || drop(sockets));
    }

    /// Resigns and leaves the gates, with no time for requests to end.
    pub async fn shutdown(&self) {
        if let Some(campaign) = self.campaign.take() {
            self.world.abort(campaign);
        }
        self.process.timeout(Duration::from_secs(1), self.resign()).await;
        self.fence.leave(|| self.leasing.take().into_iter().for_each(|task| self.world.abort(task))).await;
        self.crash(0);
    }

    /// A named gap between two steps, at which faults and clients can be aimed.
    async fn reach(self: &Rc<Self>, step: &'static str, shard: ShardId) {
        self.target.set(shard.0.into());
        self.world.spring_traps(step, self);
        self.process.gap().await;
    }

    fn link(&self, shard: ShardId) -> &Rc<Link> {
        &self.links[usize::from(shard.0)]
    }

    fn catalog(&self) -> &Rc<Link> {
        &self.links[self.world.catalog_set]
    }

    /// A majority read, which a deposed primary answers too.
    fn read_catalog<T: 'static>(&self, read: fn(&Catalog) -> T) -> impl Future<Output = Result<T>> {
        self.catalog().run(Concern::Local, move |member| Ok(read(member.majority(None, 0)?.0.data.catalog())))
    }

    async fn load(self: &Rc<Self>) -> Result<()> {
        let table = self.read_catalog(|catalog| catalog.routing.table.clone()).await?;
        if table.version <= self.table().version {
            return Ok(());
        }
        note!(self.world, "{self} loads v{}", table.version);
        let new = (0..SHARDS as u16).map(ShardId).filter(|&id| self.fence.shard(id).is_err());
        let added =
            Vec::from_iter(new.map(|id| LeasedShard::new(id, ModelShard::new(self, id), &self.incarnation)));
        self.fence.publish(table, &added);
        // In the other families this would find nothing to do.
        for shard in added.iter().filter(|_| self.world.family == Family::Transactions) {
            let shard = shard.clone();
            self.spawn(async move |proxy| resolver::attend(&ModelLedgers(&proxy), &shard).await);
        }
        let keep = |shard: Arc<LeasedShard<ModelShard>>| {
            self.spawn(async move |proxy| shard.keep_lease(&proxy).await)
        };
        self.leasing.borrow_mut().extend(added.into_iter().map(keep));
        Ok(())
    }

    async fn reload_at_last(self: &Rc<Self>) {
        while self.load_routing().await.is_err() {
            self.process.sleep(Duration::from_millis(500)).await;
        }
    }
}

impl FenceOwner for Rc<Proxy> {
    type Shard = ModelShard;

    fn fence(&self) -> &Fence<ModelShard> {
        &self.fence
    }

    /// No replica set of the model is ever restored from the past, so every gate is the right one.
    async fn examine(
        &self,
        _: &LeasedShard<ModelShard>,
        reading: impl Future<Output = Result<Sight>>,
    ) -> Result<Sight> {
        reading.await
    }

    async fn load_routing(&self) -> Result<Arc<Table>> {
        self.loads.share(&self.fence.routes, i64::MAX, self.load()).await
    }

    fn want_routing(&self) {
        self.routing_changed.notify_one();
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.incarnation)
    }
}
