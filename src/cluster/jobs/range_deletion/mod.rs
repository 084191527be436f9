//! Deletes orphans: the donor's after a migration commit, or a recipient's after a roll-back.

mod backlog;
pub mod bypass;
pub mod deletes;
mod driver;
mod incoming;
pub mod machine;
mod notes;
pub mod pass;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bson::oid::ObjectId;

use super::leader::Leader;
use crate::cluster::context::Cluster;
use crate::core::error::Result;
use crate::core::routing::{Collection, Namespace, OrphanRange, ShardId};
use crate::core::wire::{DocBuf, Timestamp};
use bypass::Watch;
pub use driver::{RangeDeletionAccess, run};
pub use incoming::Incoming;
pub use machine::resume;
use machine::{Look, Problem};
pub use notes::{DIRECT_WRITES, Notes};

/// How often the leader looks for clients' writes to a shard's orphan ranges.
const DIRECT_WRITES_PERIOD: Duration = Duration::from_secs(5);

/// Looks, after a while, for writes around the proxy to a shard's orphan ranges. A copy, a wait for cursors or
/// a blocked delete can outlast the oplog, and the range deletion must then still know them all.
pub async fn watch_for_direct_writes(leader: &Leader, namespace: &Namespace, shard: ShardId) {
    let Some(before) = leader.cluster.table().collection(namespace).cloned() else { return };
    tokio::time::sleep(DIRECT_WRITES_PERIOD).await;
    let Some(collection) = leader.cluster.table().collection(namespace).cloned() else { return };
    // A move that is copying looks at its own ranges.
    let earlier: HashMap<_, _> = before.record.orphaned.iter().map(|own| (own.id, own.untouched)).collect();
    let mut ranges = ranges_on(&collection, shard);
    ranges.retain(|OrphanRange { record, .. }| {
        record.job.is_none() || earlier.get(&record.id).is_none_or(|time| *time == record.untouched)
    });
    if let Err(error) = look_and_record(leader, &collection, ranges).await {
        tracing::debug!(%namespace, %error, "can't look for writes around the proxy just now");
    }
}

/// Notes the writes to a blocked range until `accepted`. [`resume`] may follow.
pub async fn accept(leader: &Leader, namespace: &Namespace, id: ObjectId, accepted: Timestamp) -> Result<()> {
    loop {
        let collection = leader.cluster.table().sharded(namespace)?.clone();
        let is_behind = |own: &&OrphanRange| own.record.id == id && own.record.untouched < accepted;
        let Some(range) = collection.orphaned.iter().find(is_behind) else { break };
        look_and_record(leader, &collection, vec![range]).await?;
    }
    // Format 1 blocked a range without notes, and after a rename the oplog no longer shows why.
    let collection = leader.cluster.table().sharded(namespace)?.clone();
    if let Some(range) = collection.orphaned.iter().find(|own| own.record.id == id)
        && !Notes::new(leader.cluster.backend(range.record.shard)?, &collection, &[range])
            .raise_doubt()
            .await?
    {
        leader.commit(|change| machine::doubt(change, namespace, id)).await?;
    }
    Ok(())
}

/// Notes the last writes under the old name, which no later watch would see.
pub async fn problems_before_rename(
    cluster: &Cluster,
    collection: &Arc<Collection>,
    shard: ShardId,
    to: &Namespace,
) -> Result<Vec<Problem>> {
    Ok(look(cluster, collection, to, ranges_on(collection, shard)).await?.problems)
}

/// The notes on these ranges of one shard, with every write so far.
pub async fn fresh_notes(
    cluster: &Cluster,
    collection: &Arc<Collection>,
    shard: ShardId,
    ranges: Vec<&OrphanRange>,
) -> Result<Notes> {
    let problems = look(cluster, collection, collection.namespace(), ranges.clone()).await?.problems;
    let mut ranges = Vec::from_iter(ranges.into_iter().cloned());
    for OrphanRange { record, .. } in &mut ranges {
        record.doubted |= problems.iter().any(|own| own.range == record.id && own.is_blind);
    }
    Ok(Notes::new(cluster.backend(shard)?, collection, &Vec::from_iter(&ranges)))
}

/// Saves the written ones among orphans that something other than a range deletion is about to delete. `found`
/// needs only each `_id` and key.
pub async fn save_if_written(
    cluster: &Cluster,
    collection: &Arc<Collection>,
    shard: ShardId,
    found: &[DocBuf],
) -> Result<()> {
    fresh_notes(cluster, collection, shard, ranges_on(collection, shard)).await?.save(cluster, found).await
}

fn ranges_on(collection: &Collection, shard: ShardId) -> Vec<&OrphanRange> {
    collection.orphaned.iter().filter(|own| own.record.shard == shard).collect()
}

async fn look_and_record(
    leader: &Leader,
    collection: &Arc<Collection>,
    watched: Vec<&OrphanRange>,
) -> Result<()> {
    let namespace = collection.namespace();
    let look = look(&leader.cluster, collection, namespace, watched).await?;
    if !look.ranges.is_empty() {
        leader.commit(|change| machine::record(change, namespace, &look)).await?;
    }
    Ok(())
}

/// The ranges are all on one shard, which has the collection under `name`.
async fn look(
    cluster: &Cluster,
    collection: &Arc<Collection>,
    name: &Namespace,
    mut watched: Vec<&OrphanRange>,
) -> Result<Look> {
    let mut look = Look::of(&watched);
    while !watched.is_empty() {
        let mut watch = Watch::new(cluster, collection, &watched)?.stored_as(name);
        let problems = watch.problems(cluster).await?;
        // A watch that can't see far enough back judges only the oldest ranges.
        let blind = Vec::from_iter(problems.iter().filter(|own| own.is_blind).map(|own| own.range));
        watched.retain(|own| !blind.is_empty() && !blind.contains(&own.record.id));
        look.problems.extend(problems);
        look.time = watch.marked();
    }
    Ok(look)
}
