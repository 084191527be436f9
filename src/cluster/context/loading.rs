//! Loads the routing from the catalog, and starts or ends the leases of the shards that it adds or removes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::future::join;
use tokio::sync::Mutex;

use super::{Cluster, LiveLedgers, LiveShard, Shard};
use crate::cluster::backend::{Backend, Lane};
use crate::cluster::commit::resolver;
use crate::cluster::fence::access::{FenceOwner, Sight};
use crate::cluster::fence::lease::LEASE;
use crate::cluster::fence::{Fence, Routes};
use crate::core::error::{Error, Result};
use crate::core::routing::{ShardId, Table};
use crate::support::future::outlined;

/// Lets one load serve all who asked before it began, so that many change streams can't hold up a lease.
#[derive(Default)]
pub struct Loads {
    begun: AtomicU64,
    /// The number of the last load that succeeded. Its lock is held during each load.
    last: Mutex<u64>,
}

impl Loads {
    /// Awaits `load`, unless a load that began after this call has succeeded, or the table has reached `version`.
    pub async fn share(
        &self,
        routes: &Routes,
        version: i64,
        load: impl Future<Output = Result<()>>,
    ) -> Result<Arc<Table>> {
        let begun = self.begun.load(Ordering::SeqCst);
        let mut last = self.last.lock().await;
        if *last <= begun && routes.table().version < version {
            let number = self.begun.fetch_add(1, Ordering::SeqCst) + 1;
            load.await?;
            *last = number;
        }
        Ok(routes.table())
    }
}

impl FenceOwner for Arc<Cluster> {
    type Shard = LiveShard;

    fn fence(&self) -> &Fence<LiveShard> {
        &self.fence
    }

    fn examine(
        &self,
        shard: &Shard,
        reading: impl Future<Output = Result<Sight>>,
    ) -> impl Future<Output = Result<Sight>> {
        self.check_identity(shard, reading)
    }

    async fn load_routing(&self) -> Result<Arc<Table>> {
        self.check_catalog()?;
        self.reload().await
    }

    fn want_routing(&self) {
        self.catalog.routing_changed.notify_one();
    }
}

impl Cluster {
    /// Gives a table with everything that the catalog had committed before the call.
    pub async fn reload(self: &Arc<Self>) -> Result<Arc<Table>> {
        self.reload_unless_at(i64::MAX).await
    }

    /// Like [`Cluster::reload`], but any table of at least this version will do, such as one from a load under way.
    pub async fn reload_unless_at(self: &Arc<Self>, version: i64) -> Result<Arc<Table>> {
        self.loads.share(&self.routes, version, outlined(|| self.load())).await
    }

    async fn load(self: &Arc<Self>) -> Result<()> {
        let old = self.table();
        let snapshot = self.catalog.load(old.version).await?;
        if snapshot.routing.version <= old.version {
            return Ok(());
        }
        // Whatever this table routes is then later than all that the leader had seen when it made the table.
        snapshot.routing.time.inspect(|time| _ = self.clock.advance(*time));
        let table = Arc::new(old.advanced(snapshot)?);
        let shards = Arc::clone(&self.fence.shards());
        let mut added = Vec::new();
        for record in table.shards().iter().filter(|record| !shards.contains_key(&record.number)) {
            let backend = match &self.named {
                (named, Some(number)) if *number == record.number => named.clone(),
                _ => {
                    // A backend's monitors stay on the runtime that starts them, and this may be a client's thread.
                    let (cluster, seed) = (self.clone(), record.host.clone());
                    let start = async move { Backend::from_seed(&seed, &cluster.settings).await };
                    Arc::new(self.runtime.spawn(start).await.map_err(Error::internal)??)
                }
            };
            backend.share_clock(&self.clock);
            let latency = self.metrics.shard_latency(&record.name);
            let access = LiveShard::new(backend, self.catalog.cluster_id, latency);
            added.push(Shard::new(record.number, access, &self.incarnation));
        }
        // The counters are noted before any lease is taken, so that a shard from the past gets none.
        if !added.is_empty() {
            self.witness.note_catalog(&self.catalog.identity().await?, added.iter().map(|shard| shard.id));
        }
        added.iter().for_each(|shard| shard.backend.trust().set_guarded(true));
        // Clients read `config` from the catalog's replica set, as from a shard that needs no lease.
        let home = self.catalog.backend();
        let is_new = shards.get(&ShardId::CATALOG).is_none_or(|old| !Arc::ptr_eq(&old.backend, &home));
        let home = is_new.then(|| LiveShard::new(home, self.catalog.cluster_id, None));
        let home = home.map(|access| Shard::new(ShardId::CATALOG, access, &self.incarnation));
        let published = Vec::from_iter(added.iter().cloned().chain(home));
        self.fence.publish(table, &published).into_iter().for_each(|shard| self.let_go(shard));
        added.into_iter().for_each(|shard| self.start_leasing(shard));
        Ok(())
    }

    fn start_leasing(self: &Arc<Self>, shard: Arc<Shard>) {
        let cluster = self.clone();
        self.spawn(async move {
            let ledgers = LiveLedgers(&cluster);
            let attending = Lane::Barrier.carry(resolver::attend(&ledgers, &shard));
            shard.removed.run_until_cancelled(join(shard.keep_lease(&cluster), attending)).await;
        });
    }

    /// Ends the lease on a removed shard. Its gate stays, and keeps out a proxy that wakes with older routes.
    fn let_go(&self, shard: Arc<Shard>) {
        shard.removed.cancel();
        shard.backend.trust().set_guarded(false);
        let catalog = self.catalog.clone();
        self.spawn(async move {
            // Requests that ask every shard may be under way, so the lease is left to run out.
            tokio::time::sleep(LEASE).await;
            shard.leave(shard.give_up_lease().as_deref()).await;
            if !Arc::ptr_eq(&shard.backend, &catalog.backend()) {
                shard.backend.close().await;
            }
        });
    }

    pub(super) async fn follow_catalog(self: &Arc<Self>) {
        loop {
            self.catalog.routing_changed.notified().await;
            while let Err(error) = self.reload().await {
                tracing::warn!(%error, "can't load the routing; serving by the last one");
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
        }
    }
}
