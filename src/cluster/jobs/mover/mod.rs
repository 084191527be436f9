//! Moves ranges of one donor to their recipients in one pass: announce, copy, catch up, enter the critical
//! section, commit the migration. A range deletion then removes the donor's orphans.
//!
//! [`machine`] decides, [`steps`] says what each step changes in the catalog, and this file drives them.

pub mod machine;
pub mod steps;

use std::collections::BTreeMap;
use std::time::Duration;

use bson::Uuid;
use bson::oid::ObjectId;
use futures_util::FutureExt;
use futures_util::future::try_join_all;

use super::access::{JobSettings, Lead};
use super::copy::access::CopyAccess;
use super::copy::work::{Outcome, Work};
use super::copy::{Copies, Plan};
use super::direct;
use super::signals::Signals;
use crate::cluster::fence::access::ShardAccess;
use crate::cluster::hooks;
use crate::core::error::{Code, Error, Result};
use crate::core::key::RangeMap;
use crate::core::routing::{Collection, Namespace, ShardId};
use crate::core::wire::{DocBuf, Timestamp};
use crate::support::clock::{Clock, Moment};
use machine::{Action, Mover};
use steps::{Move, MoveStep};

/// For how long the balancer's move goes on copying while a user's job waits for it.
const COURTESY: Duration = Duration::from_secs(10);

pub trait MoveAccess: CopyAccess {
    /// Fails unless the donor can scan ranges of the shard key.
    async fn check_donor(&self, collection: &Collection, from: ShardId) -> Result<()>;

    /// Gives the recipient its copy of the collection, and fails if it has a document in its ranges.
    /// Gives that copy's UUID, and a time from before that check.
    async fn prepare_recipient(
        &self,
        order: &Move,
        collection: &Collection,
        from: ShardId,
        to: ShardId,
    ) -> Result<(ShardId, Uuid, Timestamp)>;

    fn count_move(&self, has_succeeded: bool);
}

struct Driver<'a, L: MoveAccess> {
    leader: &'a L,
    order: &'a Move,
    copy: Option<Copies<L>>,
    signals: &'a Signals,
    asked_to_make_way: Option<Moment>,
}

/// Gives the move's reply, or none if it has gone back into the queue to make way.
pub async fn run<L: MoveAccess>(leader: &L, order: Move, signals: &Signals) -> Option<DocBuf> {
    let (JobSettings { hold_limit, verifies, .. }, clock) = (leader.settings(), leader.term().clock());
    let mut mover = Mover::new(order.clone(), hold_limit, verifies, clock.now());
    let mut driver = Driver { leader, order: &order, copy: None, signals, asked_to_make_way: None };
    let (mut outcome, mut last_reply) = (Ok(Outcome::Done), None);
    loop {
        if signals.cancelled.is_cancelled() {
            mover.cancel();
        }
        let table = leader.term().table();
        // Each member is asked, since that also keeps it watched.
        let members = order.members(&table);
        mover.set_paused(
            members.iter().filter(|own| leader.awaits_direct_clients(&table, &own.namespace)).count() > 0,
        );
        let Some(action) = mover.next(outcome, &table, clock.now()) else {
            let outcome = last_reply.as_ref().map(|reply: &DocBuf| reply.doc().int("code"));
            // A move that was cancelled has neither succeeded nor failed.
            if let Some(code) = outcome.filter(|code| *code != Some(Code::INTERRUPTED.0.into())) {
                leader.count_move(code.is_none());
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
pub async fn announce<L: Lead>(leader: &L, namespace: &Namespace, signals: &Signals, action: &'static str) {
    // The manual names this target for `RUST_LOG`.
    tracing::debug!(target: "shardgate::jobs::mover", %namespace, action, "moving");
    signals.report(if direct::is_used(&leader.term().table(), namespace) {
        direct::AWAITING
    } else {
        action
    });
    leader.reach(namespace, hooks::Step::Before(action)).await;
}

/// Ends the job's critical section if the action is still under way at `release`. The action is left to finish,
/// since a batch cut short would spoil the whole copy.
pub async fn within_critical_section<L: Lead, T>(
    leader: &L,
    job: ObjectId,
    release: Option<Moment>,
    acting: impl Future<Output = T>,
) -> T {
    let Some(release) = release else { return acting.await };
    let (mut acting, clock) = (std::pin::pin!(acting), leader.term().clock());
    tokio::select! {
        biased;
        outcome = &mut acting => outcome,
        () = clock.sleep(release.since(clock.now())) => {
            let releasing = leader.term().commit(|change| {
                change.release(job);
                Ok(())
            });
            tokio::join!(acting, releasing).0
        }
    }
}

/// Does one step of a copy, and keeps to the limit on its rate.
pub async fn perform<L: CopyAccess>(
    leader: &L,
    signals: &Signals,
    copy: Option<&mut Copies<L>>,
    work: Work,
) -> Result<Outcome> {
    let copy = copy.ok_or_else(|| Error::internal("the copy hasn't begun"))?;
    let outcome = copy.perform(work).await;
    leader.count_copied(signals, copy.take_copied()).await;
    outcome
}

impl<L: MoveAccess> Driver<'_, L> {
    async fn act(&mut self, action: Action) -> Result<Outcome> {
        let term = self.leader.term();
        let (fence, clock) = (term.fence(), term.clock());
        match action {
            Action::Commit(step) => {
                if let MoveStep::CommitMigration { from, conclusion, .. } = &step {
                    let (table, Move { namespace, spec, .. }) = (term.table(), self.order);
                    let (from, to) = (table.shard_name(*from), table.shard_name(spec.to));
                    let (ranges, documents) =
                        (spec.ranges().count(), conclusion.documents.values().sum::<i64>());
                    tracing::info!(%namespace, from, to, ranges, documents, min = ?spec.bounds.min, "committing a move");
                }
                self.leader.term().commit(|change| self.order.apply(step, change)).await?;
            }
            Action::Pass(barriers) => {
                match self.signals.cancelled.run_until_cancelled(fence.pass(&barriers)).await {
                    Some(passed) => passed?,
                    None => return Ok(Outcome::Interrupted),
                }
            }
            Action::PassOrMakeWay(barriers) => return self.or_make_way(fence.pass(&barriers)).await,
            Action::AwaitRouting(version) => {
                // The delete that we wait for can't end while a recipient is away.
                let next = async {
                    let changed = || fence.routes.wait_for(|table| table.version > version);
                    while clock.timeout(Duration::from_secs(1), changed()).await.is_none() {
                        for to in self.order.spec.recipients().iter() {
                            fence.shard(to)?.latest_time().await?;
                        }
                    }
                    Ok(())
                };
                return self.or_make_way(next).await;
            }
            Action::Pause(duration) if self.has_direct_clients() => {
                return self.or_make_way(clock.sleep(duration).map(Ok)).await;
            }
            Action::Pause(duration) => clock.sleep(duration).await,
            Action::Reach(step) => self.leader.reach(&self.order.namespace, step).await,
            Action::Prepare { from } => {
                let (members, mut prepared) = (self.order.members(&term.table()), Vec::new());
                for Move { namespace, .. } in &members {
                    self.leader.look_for_direct_clients(namespace, &[from].into_iter().collect()).await;
                    if direct::is_used(&term.table(), namespace)
                        && let Outcome::Interrupted = self
                            .or_make_way(direct::await_absence(&fence.routes, namespace, self.signals))
                            .await?
                    {
                        return Ok(Outcome::Interrupted);
                    }
                }
                for member in &members {
                    prepared.extend(self.prepare(member, from).await?);
                }
                return Ok(Outcome::Prepared(prepared));
            }
            Action::Begin { from, token, resumes } => {
                self.copy = None;
                let mut all = Vec::new();
                for member in self.order.members(&term.table()) {
                    all.push(self.plan(&member, from, token)?.begin(self.leader, resumes).await?);
                }
                self.copy = Some(Copies::new(all));
            }
            Action::Transfer(work) => return self.transfer(work).await,
        }
        Ok(Outcome::Done)
    }

    fn has_direct_clients(&self) -> bool {
        let table = self.leader.term().table();
        self.order.members(&table).iter().any(|own| direct::is_used(&table, &own.namespace))
    }

    async fn or_make_way(&self, wait: impl Future<Output = Result<()>>) -> Result<Outcome> {
        // A wait that is as good as over is worth finishing.
        let interrupted = async {
            self.signals.make_way.cancelled().await;
            self.leader.term().clock().sleep(Duration::from_millis(250)).await;
        };
        tokio::select! {
            biased;
            result = wait => result.and(Ok(Outcome::Done)),
            () = interrupted => Ok(Outcome::Interrupted),
            () = self.signals.cancelled.cancelled() => Ok(Outcome::Interrupted),
        }
    }

    /// The balancer's move makes way for a user's job, since it can take hours and can be asked for again.
    async fn transfer(&mut self, work: Work) -> Result<Outcome> {
        for copy in self.copy.iter().flat_map(|copies| &copies.all).filter(|_| work == Work::Save) {
            copy.record_watches(self.leader).await?;
        }
        let may_make_way = self.order.spec.is_by_balancer && matches!(work, Work::Copy | Work::Verify);
        let courtesy = async {
            self.signals.make_way.cancelled().await;
            let clock = self.leader.term().clock();
            let deadline = *self.asked_to_make_way.get_or_insert(clock.now()) + COURTESY;
            clock.sleep(deadline.since(clock.now())).await;
        };
        tokio::select! {
            biased;
            outcome = perform(self.leader, self.signals, self.copy.as_mut(), work) => return outcome,
            () = courtesy, if may_make_way => {}
        }
        // This ends the batch that was under way.
        self.copy = None;
        Ok(Outcome::Interrupted)
    }

    fn plan(&self, order: &Move, from: ShardId, token: i64) -> Result<Plan> {
        let table = self.leader.term().table();
        let (collection, copies) = (table.sharded(&order.namespace)?, order.incoming(&table));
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
            incoming: BTreeMap::from_iter(order.spec.recipients().iter().map(on)),
            id: copies.first().ok_or_else(|| Error::internal("the move isn't announced"))?.record.id,
            token,
            bytes: order.spec.bytes,
            refuses_misplaced: false,
        })
    }

    async fn prepare(&self, order: &Move, from: ShardId) -> Result<Vec<(ShardId, Uuid, Timestamp)>> {
        let (table, recipients) = (self.leader.term().table(), order.spec.recipients());
        let collection = table.sharded(&order.namespace)?;
        self.leader.check_donor(collection, from).await?;
        let prepared = try_join_all(
            recipients.iter().map(|to| self.leader.prepare_recipient(order, collection, from, to)),
        );
        prepared.await
    }
}
