//! One run of a proxy: the real state machines, driven as the product's drivers drive them.
//!
//! Each function has the name of the one that it mirrors, and must change when that one does.

mod barrier;
mod copy;
mod jobs;
mod lease;
mod mover;
mod range_deletion;
mod requests;
mod reshard;
mod stream;
mod token;

use std::cell::{Cell, RefCell};
use std::fmt;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::{Mutex, Notify};

pub use requests::{Level, Retry};

use super::executor::{MILLISECOND, Process, Time};
use super::model::{Catalog, Concern, Link};
use super::world::{SHARDS, World};
use crate::cluster::fence::Routes;
use crate::core::error::Result;
use crate::core::routing::{ShardId, Table};
use lease::Shard;

/// The default of `failover_wait_ms`.
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Proxy {
    pub incarnation: String,
    pub process: Rc<Process>,
    /// By replica set.
    pub links: Vec<Rc<Link>>,
    /// The replica set that the last step named.
    pub target: Cell<usize>,
    world: Rc<World>,
    routes: Arc<Routes>,
    shards: Vec<Shard>,
    loading: Mutex<()>,
    routing_changed: Notify,
    jobs_changed: Notify,
    /// Its campaign, once it serves.
    campaign: RefCell<Option<usize>>,
}

impl Proxy {
    pub fn start(world: &Rc<World>) -> Rc<Self> {
        let (process, incarnation) = (Process::new(&world.executor), format!("p{}", world.serial()));
        let link = |set| Link::new(&world.executor, &process, &world.weather, set);
        let proxy = Rc::new(Proxy {
            links: world.sets.iter().map(link).collect(),
            shards: (0..SHARDS).map(|_| Shard::new(&incarnation)).collect(),
            target: Cell::new(0),
            world: world.clone(),
            routes: Arc::default(),
            loading: Mutex::default(),
            routing_changed: Notify::new(),
            jobs_changed: Notify::new(),
            campaign: RefCell::default(),
            incarnation,
            process,
        });
        note!(world, "{proxy} starts");
        proxy.spawn(async |proxy| {
            proxy.reload_at_last().await;
            for shard in (0..SHARDS as u16).map(ShardId) {
                proxy.spawn(async move |proxy| proxy.renew(shard).await);
                proxy.spawn(async move |proxy| proxy.acknowledge(shard).await);
            }
            proxy.campaign.replace(Some(proxy.spawn(async |proxy| proxy.campaign().await)));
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

    pub fn spawn(self: &Rc<Self>, task: impl AsyncFnOnce(Rc<Self>) + 'static) -> usize {
        self.process.spawn(task(self.clone()))
    }

    pub fn table(&self) -> Arc<Table> {
        self.routes.table()
    }

    /// The catalog's bell tells of a write that a majority has at `time`.
    pub fn hear_of_change(self: &Rc<Self>, time: Time) {
        let (proxy, world) = (self.clone(), &self.world);
        let time = time.max(self.catalog().cut_until.get()) + world.roll(0..3 * MILLISECOND);
        world.at(time, move || {
            proxy.routing_changed.notify_one();
            proxy.jobs_changed.notify_one();
        });
    }

    /// A machine that is lost leaves its connections open for a while.
    pub fn crash(&self, lingering: Time) {
        self.process.kill();
        let sockets: Vec<_> = self.links.iter().map(|link| link.idle.take()).collect();
        self.world.at(self.world.now() + lingering, move || drop(sockets));
    }

    /// `Proxy::shutdown` and `Fence::stop`, with no time for requests to end.
    pub async fn shutdown(&self) {
        if let Some(campaign) = self.campaign.take() {
            self.world.abort(campaign);
        }
        self.process.timeout(Duration::from_secs(1), self.resign()).await;
        let names: Vec<_> = self.shards.iter().map(Shard::give_up_lease).collect();
        if !self.routes.has_writes() {
            let leaving = names.into_iter().zip(0..).map(|(name, shard)| self.leave(ShardId(shard), name));
            self.process.timeout(Duration::from_secs(2), join_all(leaving)).await;
        }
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

    async fn reload(&self) -> Result<Arc<Table>> {
        let _alone = self.loading.lock().await;
        let old = self.table();
        let table = self.read_catalog(|catalog| catalog.routing.table.clone()).await?;
        if table.version <= old.version {
            return Ok(old);
        }
        note!(self.world, "{self} loads v{}", table.version);
        self.routes.publish(table.clone());
        Ok(table)
    }

    async fn reload_at_last(&self) {
        while self.reload().await.is_err() {
            self.process.sleep(Duration::from_millis(500)).await;
        }
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.incarnation)
    }
}
