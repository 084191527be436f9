//! Deletes leftover ranges: the donor's copies after a flip, or a recipient's after a roll-back.

mod backlog;
mod bypass;
pub mod machine;
mod pass;

use std::sync::Arc;
use std::time::Duration;

use bson::oid::ObjectId;

use super::hooks;
use super::leader::Leader;
use super::token::{self, Role};
use crate::error::{Error, Result};
use crate::routing::{Collection, Namespace, ShardId};
use crate::wire::Timestamp;
use bypass::Watch;
pub use machine::resume;
use machine::{Action, Outcome, Problem, Sweeper};
use pass::Pass;

/// How often the catalog notes that no client has written a shard's foreign ranges.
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
/// cursors or a delete can outlast the oplog, and the sweep must then still know that there were none.
pub async fn keep_vigil(leader: &Leader, namespace: &Namespace, shard: ShardId) {
    tokio::time::sleep(VIGIL_PERIOD).await;
    let Some(collection) = leader.fence.table().collection(namespace).cloned() else { return };
    let vigil = async {
        if let Some((ranges, time)) = block_written_on(leader, &collection, shard).await? {
            leader.commit(|change| machine::clear(change, namespace, &ranges, time)).await?;
        }
        Ok::<_, Error>(())
    };
    if let Err(error) = vigil.await {
        tracing::debug!(%namespace, %error, "can't look for writes around the proxy just now");
    }
}

/// Blocks the leftovers that were written around the proxy. After a rename a sweep couldn't tell.
pub async fn block_written(leader: &Leader, collection: &Arc<Collection>) -> Result<()> {
    for shard in collection.holders().iter() {
        // A watch that can't see far enough back blocks only the oldest ranges.
        let present = || leader.fence.table().collection(collection.namespace()).cloned();
        while let Some(present) = present().filter(|own| is_watched_on(own, shard))
            && block_written_on(leader, &present, shard).await?.is_none()
        {}
    }
    Ok(())
}

pub fn is_watched_on(collection: &Collection, shard: ShardId) -> bool {
    collection.record.foreign.iter().any(|foreign| foreign.shard == shard && foreign.problem.is_none())
}

/// If it has blocked none, it gives the ranges that it watched, and until when.
async fn block_written_on(
    leader: &Leader,
    collection: &Arc<Collection>,
    shard: ShardId,
) -> Result<Option<(Vec<ObjectId>, Timestamp)>> {
    let watched =
        collection.foreign.iter().filter(|own| own.record.shard == shard && own.record.problem.is_none());
    let watched = Vec::from_iter(watched);
    if watched.is_empty() {
        return Ok(None);
    }
    let mut watch = Watch::new(&leader.fence, collection, &watched)?;
    match &watch.problems(&leader.fence).await?[..] {
        [] => Ok(Some((watched.iter().map(|own| own.record.id).collect(), watch.marked()))),
        problems => block(leader, collection.namespace(), problems).await.and(Ok(None)),
    }
}

async fn block(leader: &Leader, namespace: &Namespace, problems: &[Problem]) -> Result<()> {
    leader.commit(|change| machine::block(change, namespace, problems)).await.map(drop)
}

async fn act(leader: &Leader, sweeper: &Sweeper, pass: &mut Option<Pass>, action: Action) -> Result<Outcome> {
    let (fence, table) = (&leader.fence, leader.fence.table());
    let Some(leftovers) = sweeper.leftovers(&table) else { return Ok(Outcome::Done) };
    let (collection, shard) = (table.sharded(&sweeper.namespace)?, leftovers[0].record.shard);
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
        Action::Finish(time) => drop(leader.commit(|change| sweeper.finish(time, change)).await?),
    }
    Ok(Outcome::Done)
}
