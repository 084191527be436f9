//! Keeps a proxy with a stale route away from a shard, since a plain mongod can't.
//!
//! Each request *pins* a routing table. Each shard has a *gate*, in which proxies register and
//! acknowledge the versions that they have moved on to. A proxy uses a shard only under a *lease*,
//! which it renews by finding itself still in the gate. A *barrier* passes once no proxy can act on an
//! older version. [`lease`] and [`barrier`] decide, and the drivers beside them act through [`access`].
//! [`doubts`] keeps writes off the documents of a transaction that a shard may have lost during its commit.

pub mod access;
mod admission;
pub mod barrier;
mod barrier_driver;
pub mod doubts;
mod doubts_driver;
pub mod expiry;
pub mod gate;
mod holder;
pub mod lease;
mod lease_driver;
pub mod ledger;
mod pins;
mod quarantine;
mod standing;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use futures_util::future::join_all;
use tokio::sync::watch;

pub use admission::LeasedShard;
pub use barrier::{Awaited, Barrier};
pub use gate::GateStore;
pub use holder::{Holder, Peer, Subject};
pub use pins::{Pin, Routes};
pub use standing::{Counter, Objection, locked_out};

use crate::core::error::{Code, Error, Result};
use crate::core::routing::{ShardId, Table};
use crate::support::clock::Clock;
use access::ShardAccess;

const LEAVE_WAIT: Duration = Duration::from_secs(2);

type Shards<S> = BTreeMap<ShardId, Arc<LeasedShard<S>>>;

/// One proxy's pins and leases, and the barriers that it passes as the leader.
pub struct Fence<S: ShardAccess> {
    pub routes: Arc<Routes>,
    pub clock: S::Clock,
    /// How long a request waits for a primary or a lease.
    pub failover_wait: Duration,
    shards: ArcSwap<Shards<S>>,
    /// The last incarnation that fell silent, and the routing version at that time.
    suspect: watch::Sender<Option<(String, i64)>>,
}

impl<S: ShardAccess> Fence<S> {
    pub fn new(clock: S::Clock, failover_wait: Duration) -> Self {
        let shards = ArcSwap::default();
        Fence { routes: Arc::default(), clock, failover_wait, shards, suspect: watch::Sender::default() }
    }

    pub fn shard(&self, id: ShardId) -> Result<Arc<LeasedShard<S>>> {
        let shard = self.shards.load().get(&id).cloned();
        shard.ok_or_else(|| {
            Error::new(Code::SHARD_NOT_FOUND, format!("there is no shard with the number {}", id.0))
        })
    }

    pub fn shards(&self) -> Guard<Arc<Shards<S>>> {
        self.shards.load()
    }

    /// Makes `table` the current one, and gives the shards that it no longer has. The `added` shards go in
    /// first and the removed ones go last, so that a request finds every shard of the current table.
    pub fn publish(&self, table: Arc<Table>, added: &[Arc<LeasedShard<S>>]) -> Vec<Arc<LeasedShard<S>>> {
        let mut shards = BTreeMap::clone(&self.shards.load());
        shards.extend(added.iter().map(|shard| (shard.id, shard.clone())));
        self.shards.store(Arc::new(shards.clone()));
        self.routes.publish(table.clone());
        let removed = shards.extract_if(.., |&id, _| id != ShardId::CATALOG && table.shard(id).is_err());
        let removed = removed.map(|(_, shard)| shard).collect();
        self.shards.store(Arc::new(shards));
        removed
    }

    /// Gives up the leases, calls `stop_tasks`, and leaves the gates, so that no barrier waits for this proxy.
    pub async fn leave(&self, stop_tasks: impl FnOnce()) {
        let shards = self.shards.load_full();
        // In this order, a write is either counted here or refused for want of a lease.
        let names: Vec<_> = shards.values().map(|shard| (shard, shard.give_up_lease())).collect();
        let has_writes = self.routes.has_writes();
        stop_tasks();
        // If a write may still be running, the proxy stays listed, so that a barrier kills that write.
        if !has_writes {
            let leaving = join_all(names.iter().map(|(shard, name)| shard.leave(name.as_deref())));
            self.clock.timeout(LEAVE_WAIT, leaving).await;
        }
    }
}
