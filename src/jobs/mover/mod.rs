//! Moves one chunk: announce, copy, catch up, hold, flip. The donor's copy is deleted by a sweep.
//!
//! [`machine`] and [`rounds`] decide, [`steps`] says what each step changes in the catalog, and this file and
//! [`transfer`] do the I/O.

pub(super) mod compare;
pub mod machine;
pub(super) mod recipient;
pub mod rounds;
pub(super) mod scan;
pub mod steps;
mod transfer;
mod verification;

use std::time::Duration;

use bson::oid::ObjectId;
use tokio::time::{sleep, timeout};

use super::collections::replicate;
use super::leader::Leader;
use super::signals::Signals;
use super::{KeyIndex, hooks};
use crate::clock::Moment;
use crate::error::{Code, Error, Result};
use crate::routing::{Namespace, ShardId};
use crate::wire::DocBuf;
use machine::{Action, Mover};
use rounds::Outcome;
use steps::{Move, Step};
use transfer::Transfer;

struct Driver<'a> {
    leader: &'a Leader,
    order: &'a Move,
    transfer: Option<Transfer>,
    signals: &'a Signals,
}

/// Gives the move's reply, or none if it has gone back into the queue to make way.
pub async fn run(leader: &Leader, order: Move, signals: &Signals) -> Option<DocBuf> {
    let settings = &leader.fence.settings;
    let hold_limit = Duration::from_millis(settings.hold_limit_ms);
    let mut mover = Mover::new(order.clone(), hold_limit, settings.verify_moves, Moment::now());
    let mut driver = Driver { leader, order: &order, transfer: None, signals };
    let (mut outcome, mut last_reply) = (Ok(Outcome::Done), None);
    loop {
        if signals.cancelled.is_cancelled() {
            mover.cancel();
        }
        let Some(action) = mover.next(outcome, &leader.fence.table(), Moment::now()) else {
            let outcome = last_reply.as_ref().map(|reply: &DocBuf| reply.doc().int("code"));
            // One that was cancelled has neither moved nor failed.
            if let Some(code) = outcome.filter(|code| *code != Some(Code::INTERRUPTED.0.into())) {
                leader.fence.metrics.move_ended(code.is_none());
            }
            return last_reply;
        };
        announce(leader, &order.namespace, signals, action.name()).await;
        last_reply = match &action {
            Action::Commit(Step::Flip { reply, .. } | Step::RollBack { reply: Some(reply) }) => {
                Some(reply.clone())
            }
            _ => None,
        };
        outcome = within_hold(leader, order.job, mover.release_at(&action), driver.act(action)).await;
        if let Err(error) = &outcome {
            tracing::warn!(namespace = %order.namespace, %error, "a step of a move failed");
        }
    }
}

/// Tells operators, and tests, which action comes next.
pub async fn announce(leader: &Leader, namespace: &Namespace, signals: &Signals, action: &'static str) {
    tracing::debug!(%namespace, action, "moving");
    signals.report(action);
    leader.hooks.reach(namespace, hooks::Step::Before(action)).await;
}

/// Releases the job's hold if the action is still under way at `release`. The action is left to
/// finish, since a batch cut short would spoil the whole copy.
pub async fn within_hold<T>(
    leader: &Leader,
    job: ObjectId,
    release: Option<Moment>,
    acting: impl Future<Output = T>,
) -> T {
    let Some(release) = release else { return acting.await };
    let mut acting = std::pin::pin!(acting);
    tokio::select! {
        outcome = &mut acting => outcome,
        () = sleep(release.since(Moment::now())) => {
            let releasing = leader.commit(|change| {
                change.release(job);
                Ok(())
            });
            tokio::join!(acting, releasing).0
        }
    }
}

impl Driver<'_> {
    async fn act(&mut self, action: Action) -> Result<Outcome> {
        let fence = &self.leader.fence;
        match action {
            Action::Commit(step) => {
                if let Step::Flip { from, documents, .. } = &step {
                    let (table, namespace) = (fence.table(), &self.order.namespace);
                    let (from, to) = (table.shard_name(*from), table.shard_name(self.order.spec.to));
                    tracing::info!(%namespace, from, to, documents, min = ?self.order.spec.bounds.min, "flipping a chunk");
                }
                self.leader.commit(|change| self.order.apply(step, change)).await?;
            }
            Action::Pass(barriers) => {
                match self.signals.cancelled.run_until_cancelled(fence.pass(&barriers)).await {
                    Some(passed) => passed?,
                    None => return Ok(Outcome::Interrupted),
                }
            }
            Action::PassOrMakeWay(barriers) => return self.or_make_way(fence.pass(&barriers)).await,
            Action::AwaitRouting(version) => {
                // The delete that we wait for can't end while the recipient is away.
                let next = async {
                    let changed = || fence.routes.wait_for(|table| table.version > version);
                    while timeout(Duration::from_secs(1), changed()).await.is_err() {
                        fence.backend(self.order.spec.to)?.latest_time().await?;
                    }
                    Ok(())
                };
                return self.or_make_way(next).await;
            }
            Action::Pause(duration) => sleep(duration).await,
            Action::Reach(step) => self.leader.hooks.reach(&self.order.namespace, step).await,
            Action::Prepare { from } => return self.prepare(from).await,
            Action::Begin { from, range, token } => {
                self.transfer = None;
                self.transfer = Some(Transfer::begin(fence, self.order, from, range, token).await?);
            }
            Action::Transfer(work) => {
                let transfer =
                    self.transfer.as_mut().ok_or_else(|| Error::internal("the copy hasn't begun"))?;
                let outcome = transfer.perform(work).await;
                self.leader.meter.count(fence, self.signals, std::mem::take(&mut transfer.copied)).await;
                return outcome;
            }
        }
        Ok(Outcome::Done)
    }

    async fn or_make_way(&self, wait: impl Future<Output = Result<()>>) -> Result<Outcome> {
        // A wait that is as good as over is worth finishing.
        let interrupted = async {
            self.signals.make_way.cancelled().await;
            sleep(Duration::from_millis(250)).await;
        };
        tokio::select! {
            result = wait => result.and(Ok(Outcome::Done)),
            () = interrupted => Ok(Outcome::Interrupted),
            () = self.signals.cancelled.cancelled() => Ok(Outcome::Interrupted),
        }
    }

    /// Checks the recipient before the catalog records the range as foreign there, since whatever is
    /// in a foreign range may be deleted.
    async fn prepare(&self, from: ShardId) -> Result<Outcome> {
        let (fence, Move { namespace, spec, .. }) = (&self.leader.fence, self.order);
        let table = fence.table();
        let collection = table.sharded(namespace)?;
        let (donor, recipient) = (fence.backend(from)?, fence.backend(spec.to)?);
        KeyIndex::on(fence, collection, from).await?;
        let uuid = replicate(&donor, &recipient, namespace, collection.home(spec.to).is_some()).await?;
        let index = KeyIndex::on(fence, collection, spec.to).await?;
        let (time, mut strays) = (recipient.latest_time().await?, Vec::new());
        for mut scan in index.scans(&spec.bounds.range(&collection.pattern)?, uuid) {
            let first = scan.put("projection", collection.pattern.projection()).put("limit", 1).finish();
            strays.extend(recipient.read(namespace.database(), first).await?);
        }
        match strays.first() {
            None => Ok(Outcome::Prepared { uuid, time }),
            Some(stray) => Err(Error::new(
                Code::OPERATION_FAILED,
                format!(
                    "the shard {} already has {stray:?} in this range, and no move put it there; \
                     delete it on that shard, and insert it through a proxy if it is wanted",
                    recipient.name
                ),
            )),
        }
    }
}
