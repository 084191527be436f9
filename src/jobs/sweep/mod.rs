//! Deletes a leftover range: the donor's copy after a flip, or the recipient's after a roll-back.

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
use crate::routing::{Collection, Namespace};
use bypass::Watch;
pub use machine::resume;
use machine::{Action, Outcome, Sweeper};
use pass::Pass;

pub async fn run(leader: &Leader, namespace: Namespace, id: ObjectId) {
    let mut sweeper =
        Sweeper::new(namespace, id, Duration::from_millis(leader.fence.settings.delete_pause_ms));
    let (mut pass, mut outcome) = (None, Ok(Outcome::Done));
    while let Some(action) = sweeper.next(outcome, &leader.fence.table()) {
        leader.hooks.reach(&sweeper.namespace, hooks::Step::Before(action.name())).await;
        outcome = act(leader, &sweeper, &mut pass, action).await;
        if let Err(error) = &outcome
            && sweeper.leftover(&leader.fence.table()).is_some()
        {
            tracing::warn!(namespace = %sweeper.namespace, %error, "can't delete a moved range yet");
        }
    }
}

/// Blocks the leftovers that were written around the proxy. After a rename a sweep couldn't tell.
pub async fn block_written(leader: &Leader, collection: &Arc<Collection>) -> Result<()> {
    for leftover in collection.record.foreign.iter().filter(|leftover| leftover.problem.is_none()) {
        let mut watch = Watch::new(leader.fence.backend(leftover.shard)?, collection.clone(), leftover)?;
        if let Some(problem) = watch.problem(&leader.fence).await? {
            leader
                .commit(|change| machine::block(change, collection.namespace(), leftover.id, problem))
                .await?;
        }
    }
    Ok(())
}

async fn act(leader: &Leader, sweeper: &Sweeper, pass: &mut Option<Pass>, action: Action) -> Result<Outcome> {
    let (fence, table) = (&leader.fence, leader.fence.table());
    let Some(leftover) = sweeper.leftover(&table) else { return Ok(Outcome::Done) };
    let (collection, backend) = (table.sharded(&sweeper.namespace)?, fence.backend(leftover.shard)?);
    match action {
        Action::Pass(barrier) => tokio::select! {
            result = fence.pass(std::slice::from_ref(&barrier)) => result?,
            _ = fence.routes.wait_for(|table| sweeper.leftover(table).is_none()) => {}
        },
        Action::Seal(token) => token::raise(&backend, collection, Role::Copy, token, None).await?,
        Action::CheckQuarantine => {
            return fence.is_quarantined(leftover.shard).await.map(Outcome::Quarantined);
        }
        Action::Claim => {
            // The writes to check may take longer than a batch's transaction can wait.
            let mut watch = Watch::new(backend, collection.clone(), leftover)?;
            if let Some(problem) = watch.problem(fence).await? {
                return Ok(Outcome::Blocked(problem));
            }
            *pass = Some(Pass::claim(leader, collection, leftover, watch).await?);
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
        Action::Block(problem) => {
            tracing::error!(namespace = %sweeper.namespace, "stopped deleting a moved range: {problem}");
            leader.commit(|change| sweeper.block(problem, change)).await?;
        }
        Action::Finish(time) => drop(leader.commit(|change| sweeper.finish(time, change)).await?),
    }
    Ok(Outcome::Done)
}
