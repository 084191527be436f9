//! The leader's part in a cluster's identity: it raises the counters, follows the replica sets'
//! members, mirrors the routing, and watches for what a restore does to single collections.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::leader::Leader;
use super::{mirrors, restores};
use crate::cluster::backend::Membership;
use crate::cluster::catalog::IdentityRecord;
use crate::cluster::context::Cluster;
use crate::cluster::fence::gate::OPERATION_TIMEOUT;
use crate::cluster::fence::{Counter, GateStore};
use crate::core::error::Result;
use crate::core::routing::ShardId;
use crate::core::routing::records::ShardRecord;

/// A backup that is older than two of these is noticed when it is restored.
pub const COUNTER_PERIOD: Duration = Duration::from_secs(2);
/// A change of the routing is counted sooner, since a backup from before it has other ranges.
const COUNTER_PAUSE: Duration = Duration::from_millis(250);

/// Runs for as long as the leader leads.
pub async fn run(leader: &Leader) {
    let counting = async {
        loop {
            let version = leader.cluster.table().version;
            if let Err(error) = count(leader).await {
                tracing::debug!(%error, "can't raise the shards' counters");
            }
            sleep(COUNTER_PAUSE).await;
            let change = leader.cluster.routes.wait_for(|table| table.version > version);
            let _ = timeout(COUNTER_PERIOD - COUNTER_PAUSE, change).await;
        }
    };
    tokio::join!(counting, restores::run(leader), mirrors::run(leader));
}

async fn count(leader: &Leader) -> Result<()> {
    let (cluster, table) = (&leader.cluster, leader.cluster.table());
    let home = cluster.catalog.backend();
    let (record, catalog) = tokio::try_join!(cluster.catalog.identity(), home.membership())?;
    let advance = async |shard: &ShardRecord| {
        let value = record.counter(shard.number);
        let members = timeout(OPERATION_TIMEOUT, advance(cluster, shard.number, &record, &catalog)).await;
        Some((shard.number, value, members.ok()?.ok()??))
    };
    let advanced = Vec::from_iter(join_all(table.shards().iter().map(advance)).await.into_iter().flatten());
    if advanced.is_empty() {
        return Ok(());
    }
    let counters = Vec::from_iter(advanced.iter().map(|&(shard, value, _)| (shard, value)));
    cluster.catalog.advance_counters(&counters, table.version).await?;
    // A set with another id is a new one at the old address, which only an operator may accept.
    if record.members.as_ref().is_none_or(|old| *old != catalog && old.id == catalog.id) {
        cluster.catalog.put_members(&catalog).await?;
    }
    for (id, _, members) in advanced {
        if !members.has_same_hosts(&Membership::at(&table.shard(id)?.host)) {
            leader.commit(|change| change.put_address(id, &members.host)).await?;
        }
    }
    Ok(())
}

/// Gives the shard's members, if its counter is now one above the catalog's.
async fn advance(
    cluster: &Cluster,
    id: ShardId,
    record: &IdentityRecord,
    catalog: &Membership,
) -> Result<Option<Membership>> {
    let backend = cluster.backend(id)?;
    // The other shards' counters mustn't wait for one that is down.
    if !backend.has_primary() {
        return Ok(None);
    }
    let (members, table, at) = (backend.membership().await?, cluster.table(), bson::DateTime::now());
    let (version, catalog, shards) = (table.version, catalog.host.clone(), table.shards().to_vec());
    let reached = Vec::from_iter(table.shard_ids().iter().map(|shard| (shard, record.counter(shard))));
    let counter =
        Counter { shard: id, value: record.counter(id) + 1, version, at, members, catalog, shards, reached };
    let store = GateStore { backend: &backend, cluster_id: cluster.catalog.cluster_id };
    Ok(store.advance(&counter).await?.then_some(counter.members))
}
