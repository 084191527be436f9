//! Moves ranges of one donor to their recipients in one pass: announce, copy, catch up, hold, flip. The
//! donor's copies are deleted by a sweep.
//!
//! [`machine`] decides, [`steps`] says what each step changes in the catalog, and this file does the I/O.

pub mod machine;
pub mod steps;

use std::collections::BTreeMap;
use std::time::Duration;

use bson::Uuid;
use bson::oid::ObjectId;
use futures_util::FutureExt;
use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::collections::replicate;
use super::copy::work::{Outcome, Work};
use super::copy::{Copy, Plan};
use super::leader::Leader;
use super::signals::Signals;
use super::{KeyIndex, direct, hooks};
use crate::core::error::{Code, Error, Result};
use crate::core::key::RangeMap;
use crate::core::routing::{Collection, Namespace, ShardId};
use crate::core::wire::{DocBuf, Timestamp};
use crate::support::clock::Moment;
use machine::{Action, Mover};
use steps::{Move, MoveStep};

/// For how long the balancer's move goes on copying while a user's job waits for it.
const COURTESY: Duration = Duration::from_secs(10);

struct Driver<'a> {
    leader: &'a Leader,
    order: &'a Move,
    copy: Option<Copy>,
    signals: &'a Signals,
    asked_to_make_way: Option<Instant>,
}

/// Gives the move's reply, or none if it has gone back into the queue to make way.
pub async fn run(leader: &Leader, order: Move, signals: &Signals) -> Option<DocBuf> {
    let settings = &leader.cluster.settings;
    let hold_limit = Duration::from_millis(settings.hold_limit_ms);
    let mut mover = Mover::new(order.clone(), hold_limit, settings.verify_moves, Moment::now());
    let mut driver = Driver { leader, order: &order, copy: None, signals, asked_to_make_way: None };
    let (mut outcome, mut last_reply) = (Ok(Outcome::Done), None);
    loop {
        if signals.cancelled.is_cancelled() {
            mover.cancel();
        }
        let table = leader.cluster.table();
        mover.set_paused(leader.direct_clients.objects(&table, &order.namespace));
        let Some(action) = mover.next(outcome, &table, Moment::now()) else {
            let outcome = last_reply.as_ref().map(|reply: &DocBuf| reply.doc().int("code"));
            // One that was cancelled has neither moved nor failed.
            if let Some(code) = outcome.filter(|code| *code != Some(Code::INTERRUPTED.0.into())) {
                leader.cluster.metrics.move_ended(code.is_none());
            }
            return last_reply;
        };
        announce(leader, &order.namespace, signals, action.name()).await;
        last_reply = match &action {
            Action::Commit(
                MoveStep::CommitMigration { reply, .. } | MoveStep::RollBack { reply: Some(reply) },
            ) => Some(reply.clone()),
            _ => None,
        };
        outcome =
            within_critical_section(leader, order.job, mover.release_at(&action), driver.act(action)).await;
        if let Err(error) = &outcome {
            tracing::warn!(namespace = %order.namespace, %error, "a step of a move failed");
        }
    }
}

/// Tells operators, and tests, which action comes next.
pub async fn announce(leader: &Leader, namespace: &Namespace, signals: &Signals, action: &'static str) {
    // The manual names this target for `RUST_LOG`.
    tracing::debug!(target: "shardgate::jobs::mover", %namespace, action, "moving");
    signals.report(if direct::is_used(&leader.cluster.table(), namespace) {
        direct::AWAITING
    } else {
        action
    });
    leader.hooks.reach(namespace, hooks::Step::Before(action)).await;
}

/// Releases the job's hold if the action is still under way at `release`. The action is left to
/// finish, since a batch cut short would spoil the whole copy.
pub async fn within_critical_section<T>(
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

/// Does one step of a copy, and keeps to the limit on its rate.
pub async fn perform(
    leader: &Leader,
    signals: &Signals,
    copy: Option<&mut Copy>,
    work: Work,
) -> Result<Outcome> {
    let copy = copy.ok_or_else(|| Error::internal("the copy hasn't begun"))?;
    let outcome = copy.perform(work).await;
    leader.meter.count(&leader.cluster, signals, std::mem::take(&mut copy.copied)).await;
    outcome
}

impl Driver<'_> {
    async fn act(&mut self, action: Action) -> Result<Outcome> {
        let cluster = &self.leader.cluster;
        match action {
            Action::Commit(step) => {
                if let MoveStep::CommitMigration { from, conclusion, .. } = &step {
                    let (table, Move { namespace, spec, .. }) = (cluster.table(), self.order);
                    let (from, to) = (table.shard_name(*from), table.shard_name(spec.to));
                    let (ranges, documents) =
                        (spec.ranges().count(), conclusion.documents.values().sum::<i64>());
                    tracing::info!(%namespace, from, to, ranges, documents, min = ?spec.bounds.min, "flipping a chunk");
                }
                self.leader.commit(|change| self.order.apply(step, change)).await?;
            }
            Action::Pass(barriers) => {
                match self.signals.cancelled.run_until_cancelled(cluster.fence.pass(&barriers)).await {
                    Some(passed) => passed?,
                    None => return Ok(Outcome::Interrupted),
                }
            }
            Action::PassOrMakeWay(barriers) => return self.or_make_way(cluster.fence.pass(&barriers)).await,
            Action::AwaitRouting(version) => {
                // The delete that we wait for can't end while a recipient is away.
                let next = async {
                    let changed = || cluster.routes.wait_for(|table| table.version > version);
                    while timeout(Duration::from_secs(1), changed()).await.is_err() {
                        for to in self.order.spec.recipients().iter() {
                            cluster.backend(to)?.latest_time().await?;
                        }
                    }
                    Ok(())
                };
                return self.or_make_way(next).await;
            }
            Action::Pause(duration) if direct::is_used(&cluster.table(), &self.order.namespace) => {
                return self.or_make_way(sleep(duration).map(Ok)).await;
            }
            Action::Pause(duration) => sleep(duration).await,
            Action::Reach(step) => self.leader.hooks.reach(&self.order.namespace, step).await,
            Action::Prepare { from } => {
                let namespace = &self.order.namespace;
                direct::first_look(self.leader, namespace, &[from].into_iter().collect()).await;
                if direct::is_used(&cluster.table(), namespace)
                    && let Outcome::Interrupted =
                        self.or_make_way(direct::await_absence(cluster, namespace, self.signals)).await?
                {
                    return Ok(Outcome::Interrupted);
                }
                return self.prepare(from).await;
            }
            Action::Begin { from, token, resumes } => {
                self.copy = None;
                self.copy = Some(self.plan(from, token)?.begin(cluster, resumes).await?);
            }
            Action::Transfer(work) => return self.transfer(work).await,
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

    /// The balancer's move of many chunks can take hours, and it can ask for it again. So it makes way.
    async fn transfer(&mut self, work: Work) -> Result<Outcome> {
        if let (Work::Save, Some(copy)) = (&work, &self.copy) {
            copy.record_watches(self.leader).await?;
        }
        let may_make_way = self.order.spec.is_by_balancer && matches!(work, Work::Copy | Work::Verify);
        let courtesy = async {
            self.signals.make_way.cancelled().await;
            sleep_until(*self.asked_to_make_way.get_or_insert_with(Instant::now) + COURTESY).await;
        };
        tokio::select! {
            outcome = perform(self.leader, self.signals, self.copy.as_mut(), work) => return outcome,
            () = courtesy, if may_make_way => {}
        }
        // This ends the batch that was under way.
        self.copy = None;
        Ok(Outcome::Interrupted)
    }

    fn plan(&self, from: ShardId, token: i64) -> Result<Plan> {
        let table = self.leader.cluster.table();
        let (collection, copies) = (table.sharded(&self.order.namespace)?, self.order.incoming(&table));
        let on = |to| {
            let own = copies.iter().filter(|copy| copy.record.shard == to);
            (to, own.map(|copy| (copy.range.clone(), copy.record.id)).collect())
        };
        let destinations: RangeMap<_> =
            copies.iter().map(|copy| (copy.range.clone(), copy.record.shard)).collect();
        Ok(Plan {
            original: collection.clone(),
            donors: [from].into_iter().collect(),
            ranges: destinations.joined(),
            target: collection.clone(),
            destinations,
            incoming: BTreeMap::from_iter(self.order.spec.recipients().iter().map(on)),
            id: copies.first().ok_or_else(|| Error::internal("the move isn't announced"))?.record.id,
            token,
            bytes: self.order.spec.bytes,
        })
    }

    async fn prepare(&self, from: ShardId) -> Result<Outcome> {
        let (table, recipients) = (self.leader.cluster.table(), self.order.spec.recipients());
        let collection = table.sharded(&self.order.namespace)?;
        KeyIndex::on(&self.leader.cluster, collection, from).await?;
        let prepared = try_join_all(recipients.iter().map(|to| self.prepare_on(collection, from, to)));
        prepared.await.map(Outcome::Prepared)
    }

    /// Checks a recipient before the catalog records its ranges as foreign there, since whatever is
    /// in a foreign range may be deleted.
    async fn prepare_on(
        &self,
        collection: &Collection,
        from: ShardId,
        to: ShardId,
    ) -> Result<(ShardId, Uuid, Timestamp)> {
        let (cluster, Move { namespace, spec, .. }) = (&self.leader.cluster, self.order);
        let (donor, recipient) = (cluster.backend(from)?, cluster.backend(to)?);
        let uuid = replicate(&donor, &recipient, namespace, collection.copy_on(to).is_some()).await?;
        let (index, time) = (KeyIndex::on(cluster, collection, to).await?, recipient.latest_time().await?);
        for (bounds, _) in spec.ranges().filter(|(_, own)| *own == to) {
            if let Some(misplaced_one) =
                index.first_in(&recipient, &bounds.range(&collection.pattern)?, uuid).await?
            {
                let message = format!(
                    "the shard {} already has {misplaced_one:?} in this range, and no move put it there; \
                     `shardgate check --repair` puts it where it belongs",
                    recipient.name
                );
                return Err(Error::new(Code::OPERATION_FAILED, message));
            }
        }
        Ok((to, uuid, time))
    }
}
