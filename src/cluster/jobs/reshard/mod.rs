//! `reshardCollection`. A hidden *draft* of the collection is filled by the new key, as a move fills
//! its recipient, and is then renamed over the original on each shard.
//!
//! [`machine`] decides, [`steps`] says what each step changes in the catalog, and the other files do the I/O.

pub mod machine;
pub mod steps;
mod temporary;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::{sleep, timeout};

use super::copy::work::Outcome;
use super::copy::{Copy, Plan};
use super::leader::Leader;
use super::mover::{announce, perform, within_critical_section};
use super::signals::Signals;
use super::{ddl, direct};
use crate::cluster::catalog::JobRecord;
use crate::cluster::fence::{Awaited, Barrier};
use crate::core::error::Result;
use crate::core::routing::Collection;
use crate::core::task::ReshardSpec;
use crate::support::clock::Moment;
use machine::{Action, Resharder};
use steps::{Reshard, ReshardStep};
pub use temporary::plan;

pub(super) const QUARANTINE_POLL: Duration = Duration::from_millis(250);

struct Driver<'a> {
    leader: &'a Leader,
    job: &'a JobRecord,
    order: &'a Reshard,
    spec: &'a ReshardSpec,
    signals: &'a Signals,
    copy: Option<Copy>,
}

pub(super) async fn run(leader: &Leader, job: &JobRecord, spec: &ReshardSpec, signals: &Signals) {
    let (order, settings) = (Reshard { job: job.id, namespace: job.scope.clone() }, &leader.cluster.settings);
    let mut machine =
        Resharder::new(order.clone(), Duration::from_millis(settings.hold_limit_ms), settings.verify_moves);
    let mut driver = Driver { leader, job, order: &order, spec, signals, copy: None };
    let mut outcome = Ok(Outcome::Done);
    loop {
        if signals.cancelled.is_cancelled() {
            machine.cancel();
        }
        let table = leader.cluster.table();
        machine.set_paused(leader.direct_clients.objects(&table, &job.scope));
        let Some(action) = machine.next(outcome, &table, Moment::now()) else { return };
        announce(leader, &job.scope, signals, action.name()).await;
        outcome =
            within_critical_section(leader, job.id, machine.release_at(&action), driver.act(action)).await;
        if let Err(error) = &outcome {
            tracing::warn!(namespace = %job.scope, %error, "a step of resharding failed");
        }
    }
}

impl Driver<'_> {
    async fn act(&mut self, action: Action) -> Result<Outcome> {
        let (cluster, table, cancelled) =
            (&self.leader.cluster, self.leader.cluster.table(), &self.signals.cancelled);
        match action {
            Action::Commit(ReshardStep::Choose) => {
                let copied = self.copy.iter().flat_map(Copy::marked).collect();
                self.leader.commit(|change| self.order.choose(change, copied)).await?;
            }
            Action::Commit(step) => self.commit(step).await?,
            Action::AwaitRouting(version) => {
                cancelled.run_until_cancelled(cluster.routes.wait_for(|table| table.version > version)).await;
            }
            Action::Pause(duration) => sleep(duration).await,
            Action::Reach(step) => self.leader.hooks.reach(&self.order.namespace, step).await,
            Action::ListTemporary => {
                let namespace = &self.order.namespace;
                direct::first_look(self.leader, namespace, &self.order.original(&table)?.shards_with_copy())
                    .await;
                // The machine hears of the cancellation before it hears of this outcome.
                if cancelled
                    .run_until_cancelled(direct::await_absence(cluster, namespace, self.signals))
                    .await
                    .is_none()
                {
                    return Ok(Outcome::Done);
                }
                let table = cluster.table();
                let plan = plan(cluster, &table, self.order.original(&table)?, self.spec).await?;
                *self.signals.progress.lock() = crate::cluster::catalog::ProgressRecord {
                    total: Some(plan.size.bytes),
                    ..Default::default()
                };
                self.commit(ReshardStep::ListTemporary {
                    pattern: plan.pattern,
                    layout: plan.layout,
                    marks: plan.marks,
                })
                .await?;
            }
            Action::Place => {
                let shard_copies =
                    temporary::create(cluster, self.order.original(&table)?, self.order.temporary(&table)?)
                        .await?;
                self.commit(ReshardStep::Place(shard_copies)).await?;
            }
            Action::Drain { barriers, grace } => {
                // The machine hears of the cancellation before it hears of this outcome.
                cancelled.run_until_cancelled(self.drain(barriers, grace)).await.transpose()?;
            }
            Action::Begin { resumes } => {
                self.copy = None;
                let plan = copy_plan(self.order.original(&table)?, self.order.temporary(&table)?);
                self.copy = Some(plan.begin(cluster, resumes).await?);
            }
            Action::Transfer(work) => {
                return perform(self.leader, self.signals, self.copy.as_mut(), work).await;
            }
            Action::Switch => {
                self.copy = None;
                ddl::switch(self.leader, self.job, self.signals, self.order, self.spec).await?;
            }
        }
        Ok(Outcome::Done)
    }

    async fn commit(&self, step: ReshardStep) -> Result<()> {
        self.leader.commit(|change| self.order.apply(step, change)).await.map(drop)
    }

    async fn drain(&self, mut barriers: Vec<Barrier>, grace: Duration) -> Result<()> {
        let cluster = &self.leader.cluster;
        cluster.fence.pass(&barriers).await?;
        while try_join_all(barriers.iter().map(|barrier| cluster.fence.is_quarantined(barrier.shard)))
            .await?
            .contains(&true)
        {
            self.signals.report("await a struck proxy");
            sleep(QUARANTINE_POLL).await;
            // Only a barrier follows up a strike, and a deposed leader may have made one since.
            cluster.fence.pass(&barriers).await?;
        }
        if !grace.is_zero() {
            barriers.iter_mut().for_each(|barrier| barrier.awaited = Awaited::Any);
            let _ = timeout(grace, cluster.fence.pass(&barriers)).await;
        }
        Ok(())
    }
}

/// It reads even the shards without a chunk: whatever they have would be lost in the switch.
fn copy_plan(original: &Arc<Collection>, temporary: &Arc<Collection>) -> Plan {
    let id = temporary.record.made_by;
    let whole = |shard| (shard, [(temporary.pattern.full_range(), id)].into_iter().collect());
    Plan {
        original: original.clone(),
        donors: original.shards_with_copy(),
        ranges: vec![original.pattern.full_range()],
        target: temporary.clone(),
        destinations: temporary.chunks.all().map(|chunk| (chunk.range.clone(), chunk.shard)).collect(),
        incoming: temporary.chunks.owners().iter().map(whole).collect(),
        id,
        token: temporary.record.version,
        bytes: None,
    }
}
