//! Keeps an old layout current, until an operator goes back to it or releases it.
//!
//! The old layout is the temporary collection of a resharding that has copied everything, and only catches up. An
//! undo resumes that resharding from its checkpoint, and lets it go on to its critical section and its swap.

use std::time::Duration;

use bson::oid::ObjectId;
use tokio::sync::watch;

use super::access::JobStore;
use super::copy::rounds::{Next, Rounds};
use super::copy::work::{Outcome, Work};
use super::reshard::machine::{Action, Resharder};
use super::reshard::old_layout::{in_the_way, with_cure};
use super::reshard::steps::{Reshard, ReshardStep};
use super::reshard::{Driver, ReshardAccess};
use super::scopes::Claim;
use super::signals::Signals;
use crate::cluster::catalog::JobRecord;
use crate::cluster::hooks::Step;
use crate::core::error::{Code, Error, Result};
use crate::core::task::{ReshardSpec, Task};
use crate::support::clock::Clock;

/// The step that the job reports while no undo is under way.
const FOLLOWING: &str = "follow";
/// Each attempt changes the routing, so the pause between those that fail grows to the second of these.
const RETRY_PAUSES: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(30));
/// Following needs no catalog, and so mustn't wait long for one that is down.
const QUEUE_WAIT: Duration = Duration::from_secs(2);
/// The catalog's notifier announces new jobs, so this polling only covers a note that was lost.
const LOOK_PERIOD: Duration = Duration::from_secs(2);

struct Keeper<'a, L: ReshardAccess> {
    driver: Driver<'a, L>,
    job_changes: watch::Receiver<()>,
    retry_pause: Duration,
}

/// What an operator has asked for.
enum Wish {
    /// This job waits for the outcome.
    Undo(ObjectId),
    Release,
}

pub async fn run<L: ReshardAccess + JobStore>(
    leader: &L,
    job: &JobRecord,
    spec: &ReshardSpec,
    signals: &Signals,
) {
    let order = Reshard { job: job.id, namespace: job.scope.clone() };
    let driver = Driver { leader, job, order: &order, spec, signals, copy: None };
    let mut keeper = Keeper { driver, job_changes: leader.job_changes(), retry_pause: RETRY_PAUSES.0 };
    let (term, hold_limit) = (leader.term(), leader.settings().hold_limit);
    if order.is_chosen(&term.table()) {
        return keeper.driver.drive(Resharder::new(order.clone(), hold_limit, false)).await;
    }
    while let Wish::Undo(request) = keeper.keep().await {
        // A swap that is refused only after the choice drops the old layout.
        if let Err(error) = leader.check_switch(job, signals, &order).await {
            let reply = Error::new(Code::OPERATION_FAILED, format!("{} keeps its key: {error}", job.scope))
                .to_reply();
            // The request comes up again if this fails.
            let _ = keeper.driver.commit(ReshardStep::Decline { request, reply }).await;
            continue;
        }
        if let Ok(collection) = term.table().sharded(&job.scope) {
            leader.look_for_direct_clients(&job.scope, &collection.shards_with_copy()).await;
        }
        keeper.driver.drive(Resharder::undoing(order.clone(), hold_limit, request)).await;
        if order.temporary(&term.table()).is_err() {
            return;
        }
    }
    let releasing = term.commit(|change| {
        order.release_old_layout(change);
        Ok(())
    });
    // The runner starts the job again if this fails.
    let _ = releasing.await;
}

impl<L: ReshardAccess + JobStore> Keeper<'_, L> {
    /// No failure gives the old layout up, since most causes pass or can be mended.
    async fn keep(&mut self) -> Wish {
        let Driver { job, signals, .. } = self.driver;
        signals.report(FOLLOWING);
        while !signals.cancelled.is_cancelled() {
            let error = match self.follow().await {
                Ok(wish) => return wish,
                Err(error) => with_cure(&error, &job.scope),
            };
            self.driver.copy = None;
            tracing::warn!(namespace = %job.scope, %error, "an old layout can't catch up");
            signals.progress.lock().problem = Some((bson::DateTime::now(), error.to_string()));
            let pause = self.retry_pause;
            self.retry_pause = (pause * 2).min(RETRY_PAUSES.1);
            if let Some(wish) = self.rest(pause).await {
                return wish;
            }
        }
        Wish::Release
    }

    /// Goes on from the checkpoint, and stores another after each round.
    async fn follow(&mut self) -> Result<Wish> {
        let Driver { leader, job, signals, .. } = self.driver;
        let (clock, hold_limit) = (leader.term().clock(), leader.settings().hold_limit);
        self.driver.commit(ReshardStep::Resume).await?;
        self.driver.act(Action::Begin { resumes: true }).await?;
        let mut rounds = Rounds::new(hold_limit, false, clock.now());
        rounds.is_paused = true;
        let (mut next, mut marked) = (Next::Work(Work::Copy), None);
        while !signals.cancelled.is_cancelled() {
            let outcome = match next {
                Next::Work(work) => {
                    if work == Work::Mark {
                        marked = Some(bson::DateTime::now());
                    }
                    self.driver.act(Action::Transfer(work)).await?
                }
                Next::Reach(_) => Outcome::Done,
                // Paused rounds rest only when the copy has all that came before their last marker.
                Next::Pause(pause) => {
                    self.driver.act(Action::Transfer(Work::Save)).await?;
                    self.note_caught_up(marked);
                    leader.reach(&job.scope, Step::Before(FOLLOWING)).await;
                    match self.rest(pause).await {
                        Some(wish) => return Ok(wish),
                        None => Outcome::Done,
                    }
                }
                other => return Err(Error::internal(format!("paused rounds asked for {other:?}"))),
            };
            next = rounds.next(outcome, false, clock.now()).map_err(|failure| {
                failure.into_error(
                    &format!("{} keeps its key", job.scope),
                    "a shard of its old layout",
                    hold_limit,
                )
            })?;
        }
        Ok(Wish::Release)
    }

    fn note_caught_up(&mut self, time: Option<bson::DateTime>) {
        let mut progress = self.driver.signals.progress.lock();
        (progress.caught_up, progress.problem, self.retry_pause) = (time, None, RETRY_PAUSES.0);
    }

    /// Answers the jobs that wait for this one, until the time is up or an operator has a wish.
    async fn rest(&mut self, duration: Duration) -> Option<Wish> {
        let Driver { leader, signals, .. } = self.driver;
        let clock = leader.term().clock();
        let end = clock.now() + duration;
        loop {
            self.job_changes.mark_unchanged();
            if let Some(request) = self.answer_jobs().await {
                return Some(Wish::Undo(request));
            }
            let left = end.since(clock.now());
            tokio::select! {
                biased;
                () = signals.cancelled.cancelled() => return Some(Wish::Release),
                () = clock.sleep(left.min(LOOK_PERIOD)) => if left <= LOOK_PERIOD { return None },
                Ok(()) = self.job_changes.changed() => {}
            }
        }
    }

    /// Refuses the jobs that would wait for as long as the old layout is kept, and gives the one that asks for an
    /// undo. What fails here is tried again at the next look.
    async fn answer_jobs(&self) -> Option<ObjectId> {
        let Driver { leader, job: own, .. } = self.driver;
        let (term, clock) = (leader.term(), leader.term().clock());
        let (queue, table) = (clock.timeout(QUEUE_WAIT, leader.queue()).await?.ok()?, term.table());
        let claim = Claim::of(own, &table);
        for job in queue.jobs.iter().filter(|job| !job.started && Claim::of(job, &table).clashes(&claim)) {
            // After a failover the queue may still list an undo that has been declined.
            leader.find_unfinished(job.id).await.ok()??.ok()?;
            if matches!(job.task, Task::UndoReshard { keeper } if keeper == own.id) {
                return Some(job.id);
            }
            let refusing = term.commit(|change| {
                change.finish(job.id, in_the_way(&own.scope).to_reply());
                Ok(())
            });
            refusing.await.ok()?;
        }
        None
    }
}
