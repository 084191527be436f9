//! Deletes leftover ranges: the donor's copies after a flip, or a recipient's after a roll-back.

mod backlog;
mod bypass;
mod deletes;
mod incoming;
pub mod machine;
mod notes;
mod pass;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bson::oid::ObjectId;

use super::fencing_token::{self, Role};
use super::hooks;
use super::leader::Leader;
use crate::cluster::context::Cluster;
use crate::core::error::{Error, Result};
use crate::core::routing::records::Incomplete;
use crate::core::routing::{Collection, Namespace, OrphanRange, ShardId, ShardSet};
use crate::core::wire::{DocBuf, Timestamp};
use bypass::Watch;
pub use incoming::Incoming;
pub use machine::resume;
use machine::{Action, Look, Outcome, Problem, RangeDeleter};
pub use notes::{DIRECT_WRITES, Notes};
use pass::Pass;

/// How often the leader looks for clients' writes to a shard's foreign ranges.
const DIRECT_WRITES_PERIOD: Duration = Duration::from_secs(5);

pub async fn run(leader: &Leader, namespace: Namespace, id: ObjectId) {
    let pause = Duration::from_millis(leader.cluster.settings.delete_pause_ms);
    let mut deleter = RangeDeleter::new(namespace, id, pause, &leader.cluster.table());
    let (mut pass, mut outcome) = (None, Ok(Outcome::Done));
    while let Some(action) = deleter.next(outcome, &leader.cluster.table()) {
        leader.hooks.reach(&deleter.namespace, hooks::Step::Before(action.name())).await;
        outcome = act(leader, &deleter, &mut pass, action).await;
        if let Err(error) = &outcome
            && deleter.due_ranges(&leader.cluster.table()).is_some()
        {
            tracing::warn!(namespace = %deleter.namespace, %error, "can't delete a moved range yet");
        }
    }
}

/// Looks, after a while, for writes around the proxy to a shard's foreign ranges. A copy, a wait for
/// cursors or a blocked delete can outlast the oplog, and the sweep must then still know them all.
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

/// For a delete of orphans outside a sweep. `found` needs only each `_id` and key.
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

async fn block(leader: &Leader, namespace: &Namespace, problems: &[Problem]) -> Result<()> {
    leader.commit(|change| machine::block(change, namespace, problems)).await.map(drop)
}

async fn act(
    leader: &Leader,
    deleter: &RangeDeleter,
    pass: &mut Option<Pass>,
    action: Action,
) -> Result<Outcome> {
    let (cluster, table) = (&leader.cluster, leader.cluster.table());
    let Some(due_ranges) = deleter.due_ranges(&table) else { return Ok(Outcome::Done) };
    let (collection, shard) = (table.sharded(&deleter.namespace)?, due_ranges[0].record.shard);
    if matches!(action, Action::Claim | Action::Delete) {
        // An owner that was restored from the past may lack what is about to be deleted here.
        if let Some(Incomplete::ReplacedOn(_)) = collection.record.incomplete {
            collection.check_complete(&table)?;
        }
        let chunks = due_ranges.iter().flat_map(|left| collection.chunks.within(&left.range));
        for owner in ShardSet::from_iter(chunks.map(|chunk| chunk.shard)).iter() {
            cluster.backend(owner)?.trust().refusal().map_or(Ok(()), Err)?;
        }
    }
    match action {
        Action::Pass(barrier) => tokio::select! {
            result = cluster.fence.pass(std::slice::from_ref(&barrier)) => result?,
            _ = cluster.routes.wait_for(|table| deleter.due_ranges(table).is_none()) => {}
            // An aborted copy waits for no reader, and a move may wait for it.
            _ = cluster.routes.wait_for(|table| deleter.is_before_aborted_copy(table)) => return Ok(Outcome::Yielded),
        },
        Action::Seal(token) => {
            fencing_token::raise(&*cluster.backend(shard)?, collection, Role::Copy, token, None).await?;
        }
        Action::CheckQuarantine => {
            return cluster.fence.is_quarantined(shard).await.map(Outcome::Quarantined);
        }
        Action::Claim => {
            // The writes to check may take longer than a batch's transaction can wait.
            let mut watch = Watch::new(cluster, collection, &due_ranges)?;
            let problems = watch.problems(cluster).await?;
            if !problems.is_empty() {
                return Ok(Outcome::Blocked(problems));
            }
            *pass = Some(Pass::claim(leader, collection, &due_ranges, watch).await?);
        }
        Action::Delete => {
            return pass
                .as_mut()
                .ok_or_else(|| Error::internal("the sweep has no token"))?
                .delete(cluster)
                .await;
        }
        Action::Pause(duration) if duration.is_zero() => {}
        Action::Pause(duration) => tokio::time::sleep(duration).await,
        Action::Reach(step) => leader.hooks.reach(&deleter.namespace, step).await,
        Action::Block(problems) => block(leader, &deleter.namespace, &problems).await?,
        Action::Finish(time) => {
            deletes::save_direct(cluster, collection, &due_ranges).await?;
            leader.commit(|change| deleter.finish(time, change)).await?;
            // A note that stays behind names a range that is gone, and so does no harm.
            let _ = Notes::new(cluster.backend(shard)?, collection, &due_ranges).forget().await;
        }
    }
    Ok(Outcome::Done)
}
