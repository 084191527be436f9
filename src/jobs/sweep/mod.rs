//! Deletes a leftover range: the donor's copy after a flip, or the recipient's after a roll-back.

mod bypass;
pub mod machine;

use std::sync::Arc;
use std::time::Duration;

use bson::Uuid;
use bson::oid::ObjectId;

use super::KeyIndex;
use super::collections::{id_of, key_of, with_ids};
use super::hooks;
use super::leader::Leader;
use super::token::{self, Role, TokenSession};
use crate::backend::Backend;
use crate::error::{Code, Error, Result};
use crate::fence::Fence;
use crate::key::KeyRange;
use crate::routing::{Collection, Namespace};
use crate::wire::{DocBuf, batches};
use bypass::Watch;
pub use machine::resume;
use machine::{Action, Outcome, Sweeper};

const BATCH_DOCUMENTS_MAX: i64 = 1000;
const BATCH_KEY_BYTES_MAX: usize = 1024 * 1024;

/// One pass over the range, under one token.
struct Pass {
    backend: Arc<Backend>,
    collection: Arc<Collection>,
    uuid: Uuid,
    index: KeyIndex,
    session: TokenSession,
    watch: Watch,
    /// What is left. Starting each batch at the range's first key would wade through the deleted ones.
    rest: KeyRange,
    batch_size: i64,
}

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
            // The backlog may be longer than a batch's transaction can wait.
            let mut watch = Watch::new(backend.clone(), collection.clone(), leftover)?;
            if let Some(problem) = watch.problem(fence).await? {
                return Ok(Outcome::Blocked(problem));
            }
            *pass = Some(Pass {
                watch,
                index: KeyIndex::on(fence, collection, leftover.shard).await?,
                session: TokenSession::claim(
                    backend.clone(),
                    collection,
                    Role::Sweep,
                    leader.draw_token(),
                    leftover.id,
                )
                .await?,
                rest: leftover.bounds.range(&collection.pattern)?,
                backend,
                collection: collection.clone(),
                uuid: collection.uuid_on(leftover.shard)?,
                batch_size: BATCH_DOCUMENTS_MAX,
            });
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

impl Pass {
    async fn delete(&mut self, fence: &Fence) -> Result<Outcome> {
        match self.delete_batch(fence).await {
            Err(error) if error.is(Code::TRANSACTION_TOO_LARGE) && self.batch_size > 1 => {
                self.batch_size /= 2;
                Ok(Outcome::Done)
            }
            result => result,
        }
    }

    /// Finds and deletes in one transaction, so an `_id` can't come to mean another document in between.
    async fn delete_batch(&mut self, fence: &Fence) -> Result<Outcome> {
        let pattern = &self.collection.pattern;
        let mut found: Vec<DocBuf> = Vec::new();
        for mut find in self.index.scans(&self.rest, self.uuid) {
            find.put("projection", pattern.projection()).put("singleBatch", true);
            find.put("limit", self.batch_size).put("batchSize", self.batch_size);
            let reply = self.session.run(find.finish(), &[]).await?;
            found.extend(reply.doc().cursor_batch().docs().map(|document| reply.share(document)));
            if !found.is_empty() {
                break;
            }
        }
        let batch = batches(&found, BATCH_KEY_BYTES_MAX, |document| document.bytes().len())
            .next()
            .unwrap_or_default();
        let keys = batch.iter().map(|document| key_of(pattern, document.doc(), &self.backend));
        let keys = keys.collect::<Result<Vec<_>>>().and_then(|keys| {
            match keys.iter().all(|key| self.rest.contains(key)) {
                true => Ok(keys),
                false => Err(Error::internal(
                    "the shard's index and the proxy disagree on which keys are in the range",
                )),
            }
        });
        let ids: Vec<_> = batch.iter().filter_map(id_of).filter(|_| keys.is_ok()).collect();
        let deletes = list![raw! { "q" => with_ids(&ids), "limit" => 0, "hint" => "_id_" }];
        let delete = raw! { "delete" => self.collection.namespace().collection(), "deletes" => deletes, "collectionUUID" => self.uuid };
        // The check covers all that the transaction's snapshot has, and a later write conflicts with the delete.
        let (problem, deleted) = tokio::join!(self.watch.problem(fence), self.session.run(delete, &[]));
        if let Some(problem) = problem? {
            self.session.abort().await;
            return Ok(Outcome::Blocked(problem));
        }
        let mut keys = keys?;
        // With nothing left, the commit proves that we still had the token, and that a majority has what we saw.
        let time = self.session.commit(-deleted?.doc().int("n").unwrap_or(0)).await?;
        if batch.is_empty() {
            return Ok(Outcome::Empty(time));
        }
        self.rest.min = keys
            .pop()
            .filter(|key| !key.is_max() && self.index.is_ordered())
            .unwrap_or_else(|| self.rest.min.clone());
        Ok(Outcome::Done)
    }
}
