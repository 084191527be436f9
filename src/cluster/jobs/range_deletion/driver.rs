//! Carries out what the [`RangeDeleter`] decides.

use std::sync::Arc;

use bson::oid::ObjectId;

use super::super::access::Lead;
use super::machine::{self, Action, Outcome, Problem, RangeDeleter};
use crate::cluster::fence::access::ShardAccess;
use crate::cluster::hooks;
use crate::core::error::{Error, Result};
use crate::core::routing::records::Incomplete;
use crate::core::routing::{Collection, Namespace, OrphanRange, ShardId, ShardSet};
use crate::support::clock::Clock;

/// The ranges that each of these takes are all on one shard.
pub trait RangeDeletionAccess: Lead {
    /// One pass over the ranges, under one fencing token.
    type Pass;

    /// Raises the fencing token under which copies are written to the shard.
    async fn seal(&self, collection: &Collection, shard: ShardId, token: i64) -> Result<()>;

    /// Takes a new fencing token. The inner error says why the ranges may hold more than a move left there.
    async fn begin_pass(
        &self,
        collection: &Arc<Collection>,
        ranges: &[&OrphanRange],
    ) -> Result<Result<Self::Pass, Vec<Problem>>>;

    /// Deletes one batch, or finds that none is left.
    async fn delete_batch(&self, pass: &mut Self::Pass) -> Result<Outcome>;

    /// Saves what direct clients have deleted in the ranges, for a repair to list.
    async fn save_direct_deletes(&self, collection: &Arc<Collection>, ranges: &[&OrphanRange]) -> Result<()>;

    /// Removes the notes of direct clients' writes to the ranges.
    async fn forget_direct_writes(&self, collection: &Arc<Collection>, ranges: &[&OrphanRange])
    -> Result<()>;
}

pub async fn run<L: RangeDeletionAccess>(leader: &L, namespace: Namespace, id: ObjectId) {
    let pause = leader.settings().delete_pause;
    let mut deleter = RangeDeleter::new(namespace, id, pause, &leader.term().table());
    let (mut pass, mut outcome) = (None, Ok(Outcome::Done));
    while let Some(action) = deleter.next(outcome, &leader.term().table()) {
        leader.reach(&deleter.namespace, hooks::Step::Before(action.name())).await;
        outcome = act(leader, &deleter, &mut pass, action).await;
        if let Err(error) = &outcome
            && deleter.due_ranges(&leader.term().table()).is_some()
        {
            tracing::warn!(namespace = %deleter.namespace, %error, "can't delete a moved range yet");
        }
    }
}

async fn act<L: RangeDeletionAccess>(
    leader: &L,
    deleter: &RangeDeleter,
    pass: &mut Option<L::Pass>,
    action: Action,
) -> Result<Outcome> {
    let term = leader.term();
    let (fence, table) = (term.fence(), term.table());
    let Some(ranges) = deleter.due_ranges(&table) else { return Ok(Outcome::Done) };
    let (collection, shard) = (table.sharded(&deleter.namespace)?, ranges[0].record.shard);
    if matches!(action, Action::Claim | Action::Delete) {
        // An owner that was restored from the past may lack what is about to be deleted here.
        if let Some(Incomplete::ReplacedOn(_)) = collection.record.incomplete {
            collection.check_complete(&table)?;
        }
        let chunks = ranges.iter().flat_map(|orphaned| collection.chunks.within(&orphaned.range));
        for owner in ShardSet::from_iter(chunks.map(|chunk| chunk.shard)).iter() {
            fence.shard(owner)?.trust().refusal().map_or(Ok(()), Err)?;
        }
    }
    match action {
        Action::Pass(barrier) => tokio::select! {
            biased;
            _ = fence.routes.wait_for(|table| deleter.due_ranges(table).is_none()) => {}
            // An aborted copy waits for no reader, and a move may wait for it.
            _ = fence.routes.wait_for(|table| deleter.is_before_aborted_copy(table)) => return Ok(Outcome::Yielded),
            result = fence.pass(std::slice::from_ref(&barrier)) => result?,
        },
        Action::Seal(token) => leader.seal(collection, shard, token).await?,
        Action::CheckQuarantine => return fence.is_quarantined(shard).await.map(Outcome::Quarantined),
        Action::Claim => match leader.begin_pass(collection, &ranges).await? {
            Ok(begun) => *pass = Some(begun),
            Err(problems) => return Ok(Outcome::Blocked(problems)),
        },
        Action::Delete => {
            let pass = pass.as_mut().ok_or_else(|| Error::internal("the sweep has no token"))?;
            return leader.delete_batch(pass).await;
        }
        Action::Pause(duration) if duration.is_zero() => {}
        Action::Pause(duration) => term.clock().sleep(duration).await,
        Action::Reach(step) => leader.reach(&deleter.namespace, step).await,
        Action::Block(problems) => {
            term.commit(|change| machine::block(change, &deleter.namespace, &problems)).await?;
        }
        Action::Finish(time) => {
            leader.save_direct_deletes(collection, &ranges).await?;
            term.commit(|change| deleter.finish(time, change)).await?;
            leader.forget_direct_writes(collection, &ranges).await?;
        }
    }
    Ok(Outcome::Done)
}
