//! Keeps a proxy with a stale route away from a shard, since a plain mongod can't.
//!
//! Each request *pins* a routing table. Each shard has a *gate*, in which proxies register and
//! acknowledge the versions that they have moved on to. A proxy uses a shard only under a *lease*,
//! renewed by finding itself still in the gate. A *barrier* passes once no proxy can act on an older
//! version. [`lease`] and [`barrier`] decide; the drivers beside them do the I/O.

pub mod barrier;
mod barrier_driver;
pub mod expiry;
pub mod gate;
mod holder;
mod identity;
pub mod lease;
mod lease_driver;
mod pins;
mod quarantine;
mod standing;
pub mod waits;
mod workspace;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::future::join_all;
use tokio::runtime::Handle;
use tokio::sync::{Mutex, watch};
use tokio_util::sync::CancellationToken;

pub use barrier::{Awaited, Barrier};
pub use gate::GateStore;
pub use holder::{Holder, Peer, Subject};
pub use lease_driver::Shard;
pub use pins::{Pin, Routes};
pub use standing::{Counter, Objection};
pub use workspace::{NOTES, SCRATCH};

use crate::cluster::auth::Account;
use crate::cluster::backend::Backend;
use crate::cluster::catalog::Catalog;
use crate::cluster::metrics::Metrics;
use crate::cluster::traffic::Sampler;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{ShardId, Table};
use crate::support::memory::MergeMemory;
use crate::support::settings::Settings;

pub struct Cluster {
    /// Names this run of this proxy.
    pub incarnation: String,
    pub settings: Settings,
    pub catalog: Arc<Catalog>,
    pub routes: Arc<Routes>,
    pub metrics: Metrics,
    pub sampler: Sampler,
    pub merge_memory: MergeMemory,
    shards: ArcSwap<BTreeMap<ShardId, Arc<Shard>>>,
    first: Arc<Backend>,
    /// Counts the loads that have begun. The lock holds the number of the last that succeeded.
    loads: AtomicU64,
    loading: Mutex<u64>,
    /// The last incarnation that fell silent, and the routing version at that time.
    suspect: watch::Sender<Option<(String, i64)>>,
    witness: identity::Witness,
    runtime: Handle,
    stopped: CancellationToken,
}

impl Cluster {
    /// Loads the routing, and keeps it and the leases fresh until [`Cluster::stop`].
    pub async fn start(
        settings: Settings,
        catalog: Arc<Catalog>,
        first: Arc<Backend>,
    ) -> Result<Arc<Cluster>> {
        let incarnation = format!("{:016x}", rand::random::<u64>());
        let home = Shard::unfenced(catalog.backend.clone(), &incarnation);
        let cluster = Arc::new(Cluster {
            incarnation,
            metrics: Metrics::new(settings.http.is_some()),
            sampler: Sampler::new(&settings),
            merge_memory: MergeMemory::new(settings.max_buffered_mb),
            settings,
            catalog,
            routes: Arc::default(),
            shards: ArcSwap::from_pointee(BTreeMap::from([(ShardId::CATALOG, Arc::new(home))])),
            first,
            loads: AtomicU64::new(0),
            loading: Mutex::default(),
            suspect: watch::Sender::default(),
            witness: Default::default(),
            runtime: Handle::current(),
            stopped: CancellationToken::new(),
        });
        cluster.reload().await?;
        let follower = cluster.clone();
        cluster.spawn(async move {
            let (metrics, sampler) = (&follower.metrics, &follower.sampler);
            tokio::join!(
                follower.catalog.watch(|| follower.table().version),
                follower.follow_catalog(),
                follower.watch_identity(),
                follower.report_holders(),
                metrics.upkeep(),
                sampler.report(&follower.catalog, || follower.table())
            );
        });
        Ok(cluster)
    }

    pub fn table(&self) -> Arc<Table> {
        self.routes.table()
    }

    pub fn shard(&self, id: ShardId) -> Result<Arc<Shard>> {
        let shard = self.shards.load().get(&id).cloned();
        shard.ok_or_else(|| {
            Error::new(Code::SHARD_NOT_FOUND, format!("there is no shard with the number {}", id.0))
        })
    }

    pub fn backend(&self, id: ShardId) -> Result<Arc<Backend>> {
        Ok(self.shard(id)?.backend.clone())
    }

    pub fn default_backend(&self) -> Result<Arc<Backend>> {
        self.backend(self.table().default_shard())
    }

    /// The proxy's own, on every shard. With one, clients must log in.
    pub fn account(&self) -> Option<&Account> {
        self.first.account()
    }

    /// Every replica set in use, the catalog's too.
    pub fn backends(&self) -> Vec<Arc<Backend>> {
        let mut backends: Vec<_> = self.shards.load().values().map(|shard| shard.backend.clone()).collect();
        backends.sort_by_key(Arc::as_ptr);
        backends.dedup_by_key(|backend| Arc::as_ptr(backend));
        backends
    }

    /// The oldest wire version that a shard speaks.
    pub fn wire_version(&self) -> Option<i32> {
        self.shards.load().values().filter_map(|shard| shard.backend.wire_version()).min()
    }

    /// Gives a table with everything that the catalog had committed before the call.
    pub async fn reload(self: &Arc<Self>) -> Result<Arc<Table>> {
        self.reload_unless_at(i64::MAX).await
    }

    /// The same, or any table of at least this version that a load under way brings.
    pub async fn reload_unless_at(self: &Arc<Self>, version: i64) -> Result<Arc<Table>> {
        let begun = self.loads.load(Ordering::SeqCst);
        let mut last = self.loading.lock().await;
        // One load serves all who asked before it began, so many change streams can't hold up a lease.
        if *last <= begun && self.table().version < version {
            let number = self.loads.fetch_add(1, Ordering::SeqCst) + 1;
            self.load().await?;
            *last = number;
        }
        Ok(self.table())
    }

    async fn load(self: &Arc<Self>) -> Result<()> {
        let old = self.table();
        let snapshot = self.catalog.load(old.version).await?;
        if snapshot.routing.version <= old.version {
            return Ok(());
        }
        let table = Arc::new(old.advanced(snapshot)?);
        let mut shards = BTreeMap::clone(&self.shards.load());
        let mut added = Vec::new();
        for record in table.shards().iter().filter(|record| !shards.contains_key(&record.number)) {
            let backend = match record.number {
                ShardId::FIRST => self.first.clone(),
                _ => {
                    // Its monitors stay on the runtime that starts them, and this may be a client's thread.
                    let (cluster, seed) = (self.clone(), record.host.clone());
                    let start = async move { Backend::from_seed(&seed, &cluster.settings).await };
                    Arc::new(self.runtime.spawn(start).await.map_err(Error::internal)??)
                }
            };
            let latency = self.metrics.shard_latency(&record.name);
            added.push(Arc::new(Shard::new(record.number, backend, &self.incarnation, latency)));
        }
        // Before any lease, so that a shard from the past gets none.
        if !added.is_empty() {
            self.witness.note_catalog(&self.catalog.identity().await?, added.iter().map(|shard| shard.id));
        }
        added.iter().for_each(|shard| shard.backend.trust().set_guarded(true));
        shards.extend(added.iter().map(|shard| (shard.id, shard.clone())));
        self.shards.store(Arc::new(shards.clone()));
        self.routes.publish(table.clone());
        let removed: Vec<_> =
            shards.extract_if(.., |&id, _| id != ShardId::CATALOG && table.shard(id).is_err()).collect();
        self.shards.store(Arc::new(shards));
        removed.into_iter().for_each(|(_, shard)| self.let_go(shard));
        added.into_iter().for_each(|shard| self.start_leasing(shard));
        Ok(())
    }

    fn start_leasing(self: &Arc<Self>, shard: Arc<Shard>) {
        let cluster = self.clone();
        self.spawn(async move {
            shard.removed.run_until_cancelled(shard.keep_lease(&cluster)).await.unwrap_or_default()
        });
    }

    /// Its gate stays, and keeps out a proxy that wakes with routes from before.
    fn let_go(&self, shard: Arc<Shard>) {
        shard.removed.cancel();
        shard.backend.trust().set_guarded(false);
        let cluster_id = self.catalog.cluster_id;
        self.spawn(async move {
            // For requests that ask every shard, and are under way.
            tokio::time::sleep(lease::LEASE).await;
            shard.leave(cluster_id, shard.give_up_lease().as_deref()).await;
            // The first replica set may be the catalog's too.
            if shard.id != ShardId::FIRST {
                shard.backend.close().await;
            }
        });
    }

    async fn follow_catalog(self: &Arc<Self>) {
        loop {
            self.catalog.routing_changed.notified().await;
            while let Err(error) = self.reload().await {
                tracing::warn!(%error, "can't load the routing; serving by the last one");
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
        }
    }

    /// Runs a task, away from the threads that serve clients, until it ends or the proxy stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(self.stopped.clone().run_until_cancelled_owned(task));
    }

    /// Leaves the gates, so that no barrier waits for this proxy, and closes the connections.
    pub async fn stop(&self) {
        let shards = self.shards.load_full();
        // In this order, a write is either counted here or refused for want of a lease.
        let names: Vec<_> = shards.values().map(|shard| (shard, shard.give_up_lease())).collect();
        let has_writes = self.routes.has_writes();
        self.abandon();
        // A write that may still be running must be killed by a strike.
        if !has_writes {
            let leaving = join_all(
                names.iter().map(|(shard, name)| shard.leave(self.catalog.cluster_id, name.as_deref())),
            );
            let _ = tokio::time::timeout(Duration::from_secs(2), leaving).await;
        }
        join_all(self.backends().iter().map(|backend| backend.close())).await;
    }

    /// Stops all tasks at once, as a crash would.
    pub fn abandon(&self) {
        self.stopped.cancel();
    }
}
