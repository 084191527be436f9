//! `reshardCollection`. A temporary resharding collection is filled by the new key, as a move fills its
//! recipient, and is then renamed over the original on each shard.
//!
//! [`machine`] decides, [`steps`] says what each step changes in the catalog, and this file drives them.

pub mod machine;
pub mod old_layout;
pub mod steps;
pub mod temporary;

use std::sync::Arc;
use std::time::Duration;

use bson::Uuid;
use futures_util::future::try_join_all;

use super::access::JobSettings;
use super::copy::access::CopyAccess;
use super::copy::work::Outcome;
use super::copy::{Copies, Copy, Plan};
use super::direct;
use super::mover::{announce, perform, within_critical_section};
use super::signals::Signals;
use crate::cluster::catalog::{JobRecord, ProgressRecord};
use crate::cluster::fence::{Awaited, Barrier};
use crate::core::error::Result;
use crate::core::routing::{Collection, ShardId, Table};
use crate::core::task::{OldLayout, ReshardSpec};
use crate::support::clock::Clock;
use machine::{Action, Resharder};
use steps::{Reshard, ReshardStep};
pub use temporary::plan;

pub(super) const QUARANTINE_POLL: Duration = Duration::from_millis(250);
/// An old layout falls behind while its undo waits for a quarantine to end.
const UNDO_WAIT_MAX: Duration = Duration::from_secs(30);

pub trait ReshardAccess: CopyAccess {
    /// Chooses the new chunks, and changes nothing.
    async fn plan_chunks(
        &self,
        table: &Table,
        original: &Collection,
        spec: &ReshardSpec,
    ) -> Result<temporary::Plan>;

    /// Makes the temporary resharding collection on its shards, and gives its UUIDs, the primary shard's first.
    async fn create_temporary(
        &self,
        original: &Collection,
        temporary: &Collection,
    ) -> Result<Vec<(ShardId, Uuid)>>;

    /// Fails if the shards would refuse to do the next.
    async fn check_switch(&self, job: &JobRecord, signals: &Signals, order: &Reshard) -> Result<()>;

    /// Renames it over the original on each shard. That finishes the job, unless it gives an error.
    async fn switch(
        &self,
        job: &JobRecord,
        signals: &Signals,
        order: &Reshard,
        spec: &ReshardSpec,
    ) -> Result<()>;
}

pub(super) struct Driver<'a, L: ReshardAccess> {
    pub leader: &'a L,
    pub job: &'a JobRecord,
    pub order: &'a Reshard,
    pub spec: &'a ReshardSpec,
    pub signals: &'a Signals,
    pub copy: Option<Copies<L>>,
}

pub(super) async fn run<L: ReshardAccess>(
    leader: &L,
    job: &JobRecord,
    spec: &ReshardSpec,
    signals: &Signals,
) {
    let order = Reshard { job: job.id, namespace: job.scope.clone() };
    let JobSettings { hold_limit, verifies, .. } = leader.settings();
    let mut driver = Driver { leader, job, order: &order, spec, signals, copy: None };
    driver.drive(Resharder::new(order.clone(), hold_limit, verifies)).await;
}

impl<L: ReshardAccess> Driver<'_, L> {
    pub async fn drive(&mut self, mut machine: Resharder) {
        let Driver { leader, job, signals, .. } = *self;
        let mut outcome = Ok(Outcome::Done);
        loop {
            if signals.cancelled.is_cancelled() {
                machine.cancel();
            }
            let table = leader.term().table();
            machine.set_paused(leader.awaits_direct_clients(&table, &job.scope));
            let Some(action) = machine.next(outcome, &table, leader.term().clock().now()) else { return };
            announce(leader, &job.scope, signals, action.name()).await;
            outcome =
                within_critical_section(leader, job.id, machine.release_at(&action), self.act(action)).await;
            if let Err(error) = &outcome {
                tracing::warn!(namespace = %job.scope, %error, "a step of resharding failed");
            }
        }
    }

    pub async fn act(&mut self, action: Action) -> Result<Outcome> {
        let (term, table, cancelled) =
            (self.leader.term(), self.leader.term().table(), &self.signals.cancelled);
        match action {
            Action::Commit(ReshardStep::Choose) => {
                let copied = self.copy.iter().flat_map(|own| &own.all).flat_map(Copy::marked).collect();
                self.leader.term().commit(|change| self.order.choose(change, copied)).await?;
            }
            Action::Commit(step) => self.commit(step).await?,
            Action::AwaitRouting(version) => {
                cancelled
                    .run_until_cancelled(term.fence().routes.wait_for(|table| table.version > version))
                    .await;
            }
            Action::Pause(duration) => term.clock().sleep(duration).await,
            Action::Reach(step) => self.leader.reach(&self.order.namespace, step).await,
            Action::ListTemporary => {
                let namespace = &self.order.namespace;
                self.leader
                    .look_for_direct_clients(namespace, &self.order.original(&table)?.shards_with_copy())
                    .await;
                // The machine hears of the cancellation before it hears of this outcome.
                if cancelled
                    .run_until_cancelled(direct::await_absence(&term.fence().routes, namespace, self.signals))
                    .await
                    .is_none()
                {
                    return Ok(Outcome::Done);
                }
                let table = term.table();
                let plan = self.leader.plan_chunks(&table, self.order.original(&table)?, self.spec).await?;
                *self.signals.progress.lock() =
                    ProgressRecord { total: Some(plan.size.bytes), ..Default::default() };
                self.commit(ReshardStep::ListTemporary {
                    pattern: plan.pattern,
                    layout: plan.layout,
                    marks: plan.marks,
                })
                .await?;
            }
            Action::Place => {
                let shard_copies = self
                    .leader
                    .create_temporary(self.order.original(&table)?, self.order.temporary(&table)?)
                    .await?;
                self.commit(ReshardStep::Place(shard_copies)).await?;
            }
            Action::Drain { barriers, grace } => {
                // The machine hears of the cancellation before it hears of this outcome.
                cancelled.run_until_cancelled(self.drain(barriers, grace)).await.transpose()?;
            }
            Action::Begin { resumes } => {
                self.copy = None;
                let original = match self.spec.old_layout {
                    // Following moves nothing, so it goes on while moves are disabled.
                    OldLayout::Follow => table.sharded(&self.order.namespace)?,
                    _ => self.order.original(&table)?,
                };
                let plan = copy_plan(original, self.order.temporary(&table)?, self.spec);
                self.copy = Some(Copies::new(vec![plan.begin(self.leader, resumes).await?]));
            }
            Action::Transfer(work) => {
                return perform(self.leader, self.signals, self.copy.as_mut(), work).await;
            }
            Action::Switch => {
                self.copy = None;
                self.leader.switch(self.job, self.signals, self.order, self.spec).await?;
            }
        }
        Ok(Outcome::Done)
    }

    pub async fn commit(&self, step: ReshardStep) -> Result<()> {
        self.leader.term().commit(|change| self.order.apply(step, change)).await.map(drop)
    }

    async fn drain(&self, mut barriers: Vec<Barrier>, grace: Duration) -> Result<()> {
        let (fence, clock) = (self.leader.term().fence(), self.leader.term().clock());
        fence.pass(&barriers).await?;
        let began = clock.now();
        while try_join_all(barriers.iter().map(|barrier| fence.is_quarantined(barrier.shard)))
            .await?
            .contains(&true)
        {
            if self.spec.old_layout == OldLayout::Follow && clock.now().since(began) > UNDO_WAIT_MAX {
                return Err(old_layout::in_quarantine(&self.order.namespace));
            }
            self.signals.report("await a revoked lease");
            clock.sleep(QUARANTINE_POLL).await;
            // Only a barrier follows up a revocation, and a deposed leader may have made one since.
            fence.pass(&barriers).await?;
        }
        if !grace.is_zero() {
            barriers.iter_mut().for_each(|barrier| barrier.awaited = Awaited::Any);
            clock.timeout(grace, fence.pass(&barriers)).await;
        }
        Ok(())
    }
}

/// The copy reads even the shards without a chunk, since whatever they have would be lost in the switch.
fn copy_plan(original: &Arc<Collection>, temporary: &Arc<Collection>, spec: &ReshardSpec) -> Plan {
    let id = temporary.record.made_by;
    let whole = |shard| (shard, [(temporary.pattern.full_range(), id)].into_iter().collect());
    // The swap waits for each shard that has the temporary collection, so one that is down must fail the copy first.
    // An old layout may be on shards that have no chunk of either layout.
    let recipients = match spec.old_layout {
        OldLayout::Follow => temporary.shards_with_copy(),
        _ => temporary.chunks.owners().clone(),
    };
    Plan {
        original: original.clone(),
        donors: original.shards_with_copy(),
        ranges: vec![original.pattern.full_range()],
        target: temporary.clone(),
        destinations: temporary.chunks.all().map(|chunk| (chunk.range.clone(), chunk.shard)).collect(),
        incoming: recipients.iter().map(whole).collect(),
        id,
        token: temporary.record.version,
        bytes: None,
        refuses_misplaced: spec.old_layout == OldLayout::Keep,
    }
}
