//! Moves one chunk: announce, copy, catch up, hold, flip. The donor's copy is deleted by a sweep.
//!
//! [`machine`] decides, [`steps`] says what each step changes in the catalog, and this file and
//! [`transfer`] do the I/O.

mod compare;
pub mod machine;
pub mod steps;
mod transfer;
mod verification;

use std::time::Duration;

use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::collections::{KeyIndex, replicate};
use super::hooks;
use super::leader::Leader;
use crate::catalog::{JobRecord, MoveSpec};
use crate::clock::Moment;
use crate::error::{Code, Error, Result};
use crate::routing::ShardId;
use machine::{Action, Mover, Outcome};
use steps::{Move, Step};
use transfer::Transfer;

/// What the runner can ask of a move.
#[derive(Clone, Default)]
pub struct Signals {
    /// Go back into the queue, if the move is only waiting.
    pub make_way: CancellationToken,
    cancelled: CancellationToken,
}

impl Signals {
    /// Roll back for good, unless the flip has begun.
    pub fn cancel(&self) {
        self.cancelled.cancel();
    }
}

struct Driver<'a> {
    leader: &'a Leader,
    order: &'a Move,
    transfer: Option<Transfer>,
    signals: Signals,
}

/// Returns when the job has finished, or has gone back into the queue to make way.
pub async fn run(leader: &Leader, job: &JobRecord, spec: &MoveSpec, signals: Signals) {
    let order = Move { job: job.id, namespace: job.scope.clone(), spec: spec.clone() };
    let settings = &leader.fence.settings;
    let mut mover = Mover::new(
        order.clone(),
        Duration::from_millis(settings.hold_limit_ms),
        settings.verify_moves,
        Moment::now(),
    );
    let mut driver = Driver { leader, order: &order, transfer: None, signals: signals.clone() };
    let mut outcome = Ok(Outcome::Done);
    loop {
        if job.cancelled || signals.cancelled.is_cancelled() {
            mover.cancel();
        }
        let Some(action) = mover.next(outcome, &leader.fence.table(), Moment::now()) else { return };
        tracing::debug!(namespace = %order.namespace, action = action.name(), "moving");
        leader.hooks.reach(&order.namespace, hooks::Step::Before(action.name())).await;
        let release = mover.release_at(&action);
        let mut acting = std::pin::pin!(driver.act(action));
        outcome = match release {
            None => acting.await,
            // The action is left to finish, since a batch cut short would spoil the whole copy.
            Some(release) => tokio::select! {
                outcome = &mut acting => outcome,
                () = sleep(release.since(Moment::now())) => {
                    tokio::join!(acting, leader.commit(|change| order.apply(Step::Release, change))).0
                }
            },
        };
        if let Err(error) = &outcome {
            tracing::warn!(namespace = %order.namespace, %error, "a step of a move failed");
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
                return transfer.perform(work).await;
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
