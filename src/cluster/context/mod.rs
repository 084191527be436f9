//! What one proxy knows of its cluster, and what all of its requests and jobs share.

mod announcement;
mod clock;
mod identity;
mod ledgers;
mod lines;
mod loading;
mod new_ids;
mod shard;
mod spare;
mod upgrade;
pub mod waits;
mod workspace;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

pub use ledgers::LiveLedgers;
pub use loading::Loads;
pub use new_ids::{Claim, RecentIds, Sighting, may_have_been_new};
pub use shard::{LiveShard, Shard};
pub use spare::SpareSessions;
pub use workspace::{NOTES, RECEIPTS, SCRATCH};

use crate::cluster::auth::Account;
use crate::cluster::backend::{Backend, ClusterClock};
use crate::cluster::catalog::Catalog;
use crate::cluster::commit::snapshot::Snapshots;
use crate::cluster::fence::{Fence, Routes};
use crate::cluster::hooks::Hooks;
use crate::cluster::metrics::Metrics;
use crate::cluster::traffic::Sampler;
use crate::core::error::Result;
use crate::core::routing::{ShardId, Table};
use crate::support::clock::SystemClock;
use crate::support::memory::MergeMemory;
use crate::support::settings::Settings;

pub struct Cluster {
    /// Names this run of this proxy.
    pub incarnation: String,
    pub settings: Settings,
    pub catalog: Arc<Catalog>,
    pub clock: Arc<ClusterClock>,
    pub fence: Fence<LiveShard>,
    /// These are the fence's routes, which most requests need without the rest of it.
    pub routes: Arc<Routes>,
    pub hooks: Arc<Hooks>,
    pub metrics: Metrics,
    pub sampler: Sampler,
    pub merge_memory: MergeMemory,
    /// The KiB that open transactions may still keep of the documents that they have changed.
    pub write_set_memory: Arc<Semaphore>,
    pub snapshots: Snapshots,
    /// The sessions of implicit transactions and of probes.
    pub spare_sessions: SpareSessions,
    pub recent_ids: RecentIds,
    pub lines: lines::Lines,
    /// Hashes of recent duplicates in global indexes whose cause wasn't found. One that comes again is believed.
    pub doubted_duplicates: [AtomicU64; 32],
    /// The replica set that the setting `backend` names, with its number if it is a shard.
    named: (Arc<Backend>, Option<ShardId>),
    loads: Loads,
    witness: identity::Witness,
    runtime: Handle,
    stopped: CancellationToken,
}

impl Cluster {
    /// Loads the routing, and keeps it and the leases fresh until [`Cluster::stop`].
    pub async fn start(
        settings: Settings,
        catalog: Arc<Catalog>,
        named: (Arc<Backend>, Option<ShardId>),
    ) -> Result<Arc<Cluster>> {
        let incarnation = format!("{:016x}", rand::random::<u64>());
        let clock = Arc::new(ClusterClock::new(settings.max_clock_skew_ms));
        clock.compare_wall_clocks([named.0.gossip().wall_lead()].into_iter());
        let fence = Fence::new(SystemClock, Duration::from_millis(settings.failover_wait_ms));
        let cluster = Arc::new(Cluster {
            incarnation,
            metrics: Metrics::new(settings.http.is_some()),
            sampler: Sampler::new(&settings),
            merge_memory: MergeMemory::new(settings.max_buffered_mb),
            write_set_memory: Arc::new(Semaphore::new(settings.max_buffered_mb * 1024)),
            snapshots: Snapshots::default(),
            spare_sessions: SpareSessions::default(),
            recent_ids: RecentIds::default(),
            lines: Default::default(),
            doubted_duplicates: Default::default(),
            settings,
            catalog,
            clock,
            hooks: Arc::default(),
            routes: fence.routes.clone(),
            fence,
            named,
            loads: Loads::default(),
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
                follower.compare_wall_clocks(),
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
        self.fence.shard(id)
    }

    pub fn backend(&self, id: ShardId) -> Result<Arc<Backend>> {
        Ok(self.shard(id)?.backend.clone())
    }

    pub fn default_backend(&self) -> Result<Arc<Backend>> {
        self.backend(self.table().default_shard())
    }

    /// Gives the account that the proxy uses on its backend. If there is one, clients must log in.
    pub fn account(&self) -> Option<&Account> {
        self.named.0.account()
    }

    /// Gives every replica set in use, including the catalog's.
    pub fn backends(&self) -> Vec<Arc<Backend>> {
        let mut backends: Vec<_> = self.fence.shards().values().map(|shard| shard.backend.clone()).collect();
        backends.sort_by_key(Arc::as_ptr);
        backends.dedup_by_key(|backend| Arc::as_ptr(backend));
        backends
    }

    /// Gives the oldest wire version that a shard speaks.
    pub fn wire_version(&self) -> Option<i32> {
        self.fence.shards().values().filter_map(|shard| shard.backend.wire_version()).min()
    }

    /// How long a request waits for a primary or a lease.
    pub fn failover_wait(&self) -> Duration {
        self.fence.failover_wait
    }

    /// Runs a task, away from the threads that serve clients, until it ends or the proxy stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(self.stopped.clone().run_until_cancelled_owned(task));
    }

    /// Leaves the gates, so that no barrier waits for this proxy, and closes the connections.
    pub async fn stop(&self) {
        self.fence.leave(|| self.abandon()).await;
        join_all(self.backends().iter().map(|backend| backend.close())).await;
    }

    /// Stops all tasks at once, as a crash would.
    pub fn abandon(&self) {
        self.stopped.cancel();
    }
}
