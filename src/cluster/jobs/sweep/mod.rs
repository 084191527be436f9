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

use super::hooks;
use super::leader::Leader;
use super::token::{self, Role};
use crate::cluster::fence::Fence;
use crate::core::error::{Error, Result};
use crate::core::routing::records::Incomplete;
use crate::core::routing::{Collection, Foreign, Namespace, ShardId, ShardSet};
use crate::core::wire::{DocBuf, Timestamp};
use bypass::Watch;
pub use incoming::Incoming;
pub use machine::resume;
use machine::{Action, Look, Outcome, Problem, Sweeper};
pub use notes::{DIRECT_WRITES, Notes};
use pass::Pass;

/// How often the leader looks for clients' writes to a shard's foreign ranges.
const VIGIL_PERIOD: Duration = Duration::from_secs(5);

pub async fn run(leader: &Leader, namespace: Namespace, id: ObjectId) {
    let pause = Duration::from_millis(leader.fence.settings.delete_pause_ms);
    let mut sweeper = Sweeper::new(namespace, id, pause, &leader.fence.table());
    let (mut pass, mut outcome) = (None, Ok(Outcome::Done));
    while let Some(action) = sweeper.next(outcome, &leader.fence.table()) {
        leader.hooks.reach(&sweeper.namespace, hooks::Step::Before(action.name())).await;
        outcome = act(leader, &sweeper, &mut pass, action).await;
        if let Err(error) = &outcome
            && sweeper.leftovers(&leader.fence.table()).is_some()
        {
            tracing::warn!(namespace = %sweeper.namespace, %error, "can't delete a moved range yet");
        }
    }
}

/// Looks, after a while, for writes around the proxy to a shard's foreign ranges. A copy, a wait for
/// cursors or a blocked delete can outlast the oplog, and the sweep must then still know them all.
pub async fn keep_vigil(leader: &Leader, namespace: &Namespace, shard: ShardId) {
    let Some(before) = leader.fence.table().collection(namespace).cloned() else { return };
    tokio::time::sleep(VIGIL_PERIOD).await;
    let Some(collection) = leader.fence.table().collection(namespace).cloned() else { return };
    // A move that is copying looks at its own ranges.
    let earlier: HashMap<_, _> = before.record.foreign.iter().map(|own| (own.id, own.untouched)).collect();
    let mut ranges = ranges_on(&collection, shard);
    ranges.retain(|Foreign { record, .. }| {
        record.job.is_none() || earlier.get(&record.id).is_none_or(|time| *time == record.untouched)
    });
    if let Err(error) = look_and_record(leader, &collection, ranges).await {
        tracing::debug!(%namespace, %error, "can't look for writes around the proxy just now");
    }
}

/// Notes the writes to a blocked range until `accepted`. [`resume`] may follow.
pub async fn accept(leader: &Leader, namespace: &Namespace, id: ObjectId, accepted: Timestamp) -> Result<()> {
    loop {
        let collection = leader.fence.table().sharded(namespace)?.clone();
        let is_behind = |own: &&Foreign| own.record.id == id && own.record.untouched < accepted;
        let Some(range) = collection.foreign.iter().find(is_behind) else { break };
        look_and_record(leader, &collection, vec![range]).await?;
    }
    // Format 1 blocked a range without notes, and after a rename the oplog no longer shows why.
    let collection = leader.fence.table().sharded(namespace)?.clone();
    if let Some(range) = collection.foreign.iter().find(|own| own.record.id == id)
        && !Notes::new(leader.fence.backend(range.record.shard)?, &collection, &[range]).raise_doubt().await?
    {
        leader.commit(|change| machine::doubt(change, namespace, id)).await?;
    }
    Ok(())
}

/// Notes the last writes under the old name, which no later watch would see.
pub async fn problems_before_rename(
    fence: &Fence,
    collection: &Arc<Collection>,
    shard: ShardId,
    to: &Namespace,
) -> Result<Vec<Problem>> {
    Ok(look(fence, collection, to, ranges_on(collection, shard)).await?.problems)
}

/// The notes on these ranges of one shard, with every write so far.
pub async fn fresh_notes(
    fence: &Fence,
    collection: &Arc<Collection>,
    shard: ShardId,
    ranges: Vec<&Foreign>,
) -> Result<Notes> {
    let problems = look(fence, collection, collection.namespace(), ranges.clone()).await?.problems;
    let mut ranges = Vec::from_iter(ranges.into_iter().cloned());
    for Foreign { record, .. } in &mut ranges {
        record.doubted |= problems.iter().any(|own| own.range == record.id && own.is_blind);
    }
    Ok(Notes::new(fence.backend(shard)?, collection, &Vec::from_iter(&ranges)))
}

/// For a delete of orphans outside a sweep. `found` needs only each `_id` and key.
pub async fn save_if_written(
    fence: &Fence,
    collection: &Arc<Collection>,
    shard: ShardId,
    found: &[DocBuf],
) -> Result<()> {
    fresh_notes(fence, collection, shard, ranges_on(collection, shard)).await?.save(fence, found).await
}

fn ranges_on(collection: &Collection, shard: ShardId) -> Vec<&Foreign> {
    collection.foreign.iter().filter(|own| own.record.shard == shard).collect()
}

async fn look_and_record(
    leader: &Leader,
    collection: &Arc<Collection>,
    watched: Vec<&Foreign>,
) -> Result<()> {
    let namespace = collection.namespace();
    let look = look(&leader.fence, collection, namespace, watched).await?;
    if !look.ranges.is_empty() {
        leader.commit(|change| machine::record(change, namespace, &look)).await?;
    }
    Ok(())
}

/// The ranges are all on one shard, which has the collection under `name`.
async fn look(
    fence: &Fence,
    collection: &Arc<Collection>,
    name: &Namespace,
    mut watched: Vec<&Foreign>,
) -> Result<Look> {
    let mut look = Look::of(&watched);
    while !watched.is_empty() {
        let mut watch = Watch::new(fence, collection, &watched)?.stored_as(name);
        let problems = watch.problems(fence).await?;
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

async fn act(leader: &Leader, sweeper: &Sweeper, pass: &mut Option<Pass>, action: Action) -> Result<Outcome> {
    let (fence, table) = (&leader.fence, leader.fence.table());
    let Some(leftovers) = sweeper.leftovers(&table) else { return Ok(Outcome::Done) };
    let (collection, shard) = (table.sharded(&sweeper.namespace)?, leftovers[0].record.shard);
    if matches!(action, Action::Claim | Action::Delete) {
        // An owner that was restored from the past may lack what is about to be deleted here.
        if let Some(Incomplete::ReplacedOn(_)) = collection.record.incomplete {
            collection.check_complete(&table)?;
        }
        let chunks = leftovers.iter().flat_map(|left| collection.chunks.within(&left.range));
        for owner in ShardSet::from_iter(chunks.map(|chunk| chunk.shard)).iter() {
            fence.backend(owner)?.trust().refusal().map_or(Ok(()), Err)?;
        }
    }
    match action {
        Action::Pass(barrier) => tokio::select! {
            result = fence.pass(std::slice::from_ref(&barrier)) => result?,
            _ = fence.routes.wait_for(|table| sweeper.leftovers(table).is_none()) => {}
            // An aborted copy waits for no reader, and a move may wait for it.
            _ = fence.routes.wait_for(|table| sweeper.is_before_aborted_copy(table)) => return Ok(Outcome::Yielded),
        },
        Action::Seal(token) => {
            token::raise(&*fence.backend(shard)?, collection, Role::Copy, token, None).await?;
        }
        Action::CheckQuarantine => {
            return fence.is_quarantined(shard).await.map(Outcome::Quarantined);
        }
        Action::Claim => {
            // The writes to check may take longer than a batch's transaction can wait.
            let mut watch = Watch::new(fence, collection, &leftovers)?;
            let problems = watch.problems(fence).await?;
            if !problems.is_empty() {
                return Ok(Outcome::Blocked(problems));
            }
            *pass = Some(Pass::claim(leader, collection, &leftovers, watch).await?);
        }
        Action::Delete => {
            return pass
                .as_mut()
                .ok_or_else(|| Error::internal("the sweep has no token"))?
                .delete(fence)
                .await;
        }
        Action::Pause(duration) if duration.is_zero() => {}
        Action::Pause(duration) => tokio::time::sleep(duration).await,
        Action::Reach(step) => leader.hooks.reach(&sweeper.namespace, step).await,
        Action::Block(problems) => block(leader, &sweeper.namespace, &problems).await?,
        Action::Finish(time) => {
            deletes::save_direct(fence, collection, &leftovers).await?;
            leader.commit(|change| sweeper.finish(time, change)).await?;
            // A note that stays behind names a range that is gone, and so does no harm.
            let _ = Notes::new(fence.backend(shard)?, collection, &leftovers).forget().await;
        }
    }
    Ok(Outcome::Done)
}
