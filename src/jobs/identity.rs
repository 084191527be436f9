//! The leader's part in a cluster's identity: it raises the counters, follows the replica sets'
//! members, and ends the care that a collection gets after a restore.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::KeyIndex;
use super::leader::Leader;
use crate::backend::Membership;
use crate::error::Result;
use crate::fence::gate::OPERATION_TIMEOUT;
use crate::fence::{Counter, Fence, GateStore};
use crate::routing::records::{CollectionRecord, ShardRecord};
use crate::routing::{Collection, ShardId};

/// A backup that is older than two of these is noticed when it is restored.
pub const COUNTER_PERIOD: Duration = Duration::from_secs(2);
/// A change of the routing is counted sooner, since a backup from before it has other ranges.
const COUNTER_PAUSE: Duration = Duration::from_millis(250);
const REVIEW_PERIOD: Duration = Duration::from_secs(2);

/// Runs for as long as the leader leads.
pub async fn run(leader: &Leader) {
    let counting = async {
        loop {
            let version = leader.fence.table().version;
            if let Err(error) = count(leader).await {
                tracing::debug!(%error, "can't raise the shards' counters");
            }
            sleep(COUNTER_PAUSE).await;
            let change = leader.fence.routes.wait_for(|table| table.version > version);
            let _ = timeout(COUNTER_PERIOD - COUNTER_PAUSE, change).await;
        }
    };
    let reviewing = async {
        loop {
            sleep(REVIEW_PERIOD).await;
            let table = leader.fence.table();
            for collection in table.eventful().filter(|collection| collection.record.restored) {
                if let Err(error) = review(leader, collection).await {
                    tracing::debug!(namespace = %collection.namespace(), %error, "can't look for misplaced documents");
                }
            }
        }
    };
    tokio::join!(counting, reviewing);
}

async fn count(leader: &Leader) -> Result<()> {
    let (fence, table) = (&leader.fence, leader.fence.table());
    let (record, home) = tokio::try_join!(fence.catalog.identity(), fence.catalog.backend.membership())?;
    let advance = async |shard: &ShardRecord| {
        let value = record.counter(shard.number);
        let members = timeout(OPERATION_TIMEOUT, advance(fence, shard.number, value, &home)).await;
        Some((shard.number, value, members.ok()?.ok()??))
    };
    let advanced = Vec::from_iter(join_all(table.shards().iter().map(advance)).await.into_iter().flatten());
    if advanced.is_empty() {
        return Ok(());
    }
    let counters = Vec::from_iter(advanced.iter().map(|&(shard, value, _)| (shard, value)));
    fence.catalog.advance_counters(&counters).await?;
    // A set with another id is a new one at the old address, which only an operator may accept.
    if record.home.as_ref().is_none_or(|old| *old != home && old.id == home.id) {
        fence.catalog.put_home(&home).await?;
    }
    for (id, _, members) in advanced {
        if !members.has_same_hosts(&Membership::at(&table.shard(id)?.host)) {
            leader.commit(|change| change.put_address(id, &members.host)).await?;
        }
    }
    Ok(())
}

/// Gives the shard's members, if its counter is now one above `value`.
async fn advance(fence: &Fence, id: ShardId, value: i64, catalog: &Membership) -> Result<Option<Membership>> {
    let backend = fence.backend(id)?;
    // The other shards' counters mustn't wait for one that is down.
    if !backend.has_primary() {
        return Ok(None);
    }
    let (home, version, at) = (backend.membership().await?, fence.table().version, bson::DateTime::now());
    let counter = Counter { shard: id, value: value + 1, version, at, home, catalog: catalog.host.clone() };
    let store = GateStore { backend: &backend, cluster: fence.catalog.cluster };
    Ok(store.advance(&counter).await?.then_some(counter.home))
}

/// The collection may settle and move again once no shard has a document in another's range.
async fn review(leader: &Leader, collection: &Collection) -> Result<()> {
    let (fence, owners) = (&leader.fence, collection.chunks.owners());
    for home in &collection.record.homes {
        let (backend, index) =
            (fence.backend(home.shard)?, KeyIndex::on(fence, collection, home.shard).await?);
        let others = Vec::from_iter(owners.iter().filter(|&owner| owner != home.shard));
        for range in others.into_iter().flat_map(|owner| collection.chunks.ranges_of(owner)) {
            if index.first_in(&backend, &range, home.uuid).await?.is_some() {
                return Ok(());
            }
        }
    }
    let clear = leader.commit(|change| {
        let record = &change.table.sharded(collection.namespace())?.record;
        if record.revision == collection.record.revision {
            change.adjust_collection(CollectionRecord { restored: false, ..record.clone() });
        }
        Ok(())
    });
    clear.await.map(drop)
}
