//! Splits, merges and moves chunks by itself, on the leader. It only queues the jobs that an operator could.
//!
//! [`policy`] and [`load`] decide, from a picture that [`measure_collection()`] builds.

mod advice;
mod load;
mod measurements;
mod passes;
pub mod policy;
mod sizes;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use bson::oid::ObjectId;
use bson::{Uuid, doc};
use chrono::Timelike;
use rand::seq::SliceRandom;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::cluster::catalog::{BalancerState, Balancing, JobRecord, Queue};
use crate::cluster::context::Cluster;
use crate::cluster::context::waits::Waits;
use crate::cluster::jobs::mover::steps::check_may_move;
use crate::cluster::jobs::shards_of_move;
use crate::core::error::{Code, Error, Result, succeeded};
use crate::core::routing::{Collection, Namespace, ShardSet, Table};
use crate::core::task::{MoveSpec, Task};
use crate::core::wire::DocBuf;
use advice::{Advisor, Job, Memory};
use measurements::measure_collection;
use policy::{Picture, Reason};
use sizes::Sizes;

const LOOK_PERIOD: Duration = Duration::from_millis(500);
const LOOKS_PER_READ: u32 = 10;
const ROUND_PERIOD: Duration = Duration::from_secs(1);
/// After a round, the balancer rests this many times as long as the round took, unless a job changes.
const DUTY: u32 = 10;
const REST_MAX: Duration = Duration::from_secs(30);
/// How long the balancer waits before it tries a failed job again.
const SULK: Duration = Duration::from_secs(30);
const TRIM_PERIOD: Duration = Duration::from_secs(600);

/// The settings that a round acts on. If they change, the round is abandoned.
#[derive(Clone, PartialEq)]
struct Orders {
    settings: Balancing,
    is_in_window: bool,
}

impl Orders {
    async fn read(cluster: &Cluster) -> Result<Self> {
        let settings = cluster.catalog.balancing().await?;
        Ok(Orders { is_in_window: is_in_window(&settings), settings })
    }
}

struct Balancer {
    cluster: Arc<Cluster>,
    state: BalancerState,
    memory: HashMap<Uuid, Memory>,
    /// The jobs that we have queued, until their replies are read.
    queued: HashMap<ObjectId, Job>,
    /// The recent failures: the collection, the move if it was a move that failed, and the time.
    failed: Vec<(Namespace, Option<MoveSpec>, Instant)>,
    /// Whether moves wait for more chunks to be measured, so that the next round must follow at once.
    is_measuring: bool,
    /// The chunks moved since the last entry in `config.actionlog`.
    moved: i32,
    errors: Vec<String>,
}

/// Balances for as long as it is polled.
pub async fn run(cluster: Arc<Cluster>) {
    let (sender, orders) = watch::channel(None);
    tokio::join!(
        follow_orders(&cluster, sender),
        Box::pin(balance(cluster.clone(), orders)),
        trim_logs(&cluster)
    );
}

/// Whether chunks may move at this time of day, on this machine's clock and in its time zone.
pub fn is_in_window(settings: &Balancing) -> bool {
    settings.is_open_at(chrono::Local::now().num_seconds_from_midnight() / 60)
}

pub fn is_own(job: &JobRecord) -> bool {
    matches!(&job.task, Task::Move(spec) if spec.is_by_balancer)
}

/// The collection as the balancer would see it now.
pub async fn picture(
    cluster: &Cluster,
    table: &Table,
    collection: &Collection,
    jobs: &[JobRecord],
) -> Result<Picture> {
    let (settings, state) = tokio::try_join!(cluster.catalog.balancing(), cluster.catalog.balancer_state())?;
    let picture =
        measure_collection(cluster, table, collection, &settings, jobs, &mut Sizes::for_look_at(collection))
            .await?
            .picture;
    Ok(Picture { is_evening: state.evening.contains(table.group(collection)[0].namespace()), ..picture })
}

/// Polls the balancer's settings into `sender`, and cancels the moves that they no longer allow.
async fn follow_orders(cluster: &Cluster, sender: watch::Sender<Option<Orders>>) {
    let (mut changes, mut may_have_jobs) = (cluster.catalog.job_changes(), true);
    for turn in (0..LOOKS_PER_READ).cycle() {
        // Read the jobs now and then without a notification too, since one may be lost.
        may_have_jobs |= changes.borrow_and_update().has_changed() || turn == 0;
        let look = async {
            let orders = Orders::read(cluster).await?;
            let (table, may_move) = (cluster.table(), orders.settings.is_on && orders.is_in_window);
            may_have_jobs |= sender.send_if_modified(|old| old.replace(orders.clone()) != Some(orders));
            let jobs = if may_have_jobs { cluster.catalog.unfinished_jobs().await? } else { Vec::new() };
            may_have_jobs = !jobs.is_empty();
            for job in jobs.iter().filter(|job| is_own(job) && !job.cancelled) {
                if !may_move
                    || !table.collection(&job.scope).is_some_and(|own| {
                        !own.record.no_balance && table.group(own).iter().all(|own| own.record.may_move())
                    })
                {
                    cluster.catalog.mark_cancelled(job.id).await?;
                }
            }
            Ok::<_, Error>(())
        };
        // The error is ignored, since the task that follows the routing reports a catalog that is down.
        let _ = look.await;
        sleep(LOOK_PERIOD).await;
    }
}

async fn trim_logs(cluster: &Cluster) {
    loop {
        sleep(TRIM_PERIOD).await;
        let _ = cluster.catalog.trim_logs().await;
    }
}

async fn balance(cluster: Arc<Cluster>, mut orders: watch::Receiver<Option<Orders>>) {
    let state = loop {
        match cluster.catalog.balancer_state().await {
            Ok(state) => break state,
            Err(_) => sleep(LOOK_PERIOD).await,
        }
    };
    let mut jobs = cluster.catalog.job_changes();
    let (memory, queued, failed, errors) = Default::default();
    let mut balancer =
        Balancer { cluster, state, memory, queued, failed, is_measuring: false, moved: 0, errors };
    loop {
        let (present, began) = (orders.borrow_and_update().clone(), Instant::now());
        jobs.mark_unchanged();
        let round = async {
            if let Some(present) = &present
                && let Err(error) = balancer.round(present).await
            {
                tracing::debug!(%error, "a round of the balancer failed");
            }
            let rest = (began.elapsed() * DUTY).clamp(ROUND_PERIOD, REST_MAX);
            let rest = if std::mem::take(&mut balancer.is_measuring) { began.elapsed() / DUTY } else { rest };
            tokio::select! {
                _ = jobs.changed() => {}
                () = sleep(rest) => {}
            }
        };
        tokio::select! {
            () = round => {}
            _ = orders.changed() => {}
        }
    }
}

impl Balancer {
    async fn round(&mut self, orders: &Orders) -> Result<()> {
        let (cluster, before) = (self.cluster.clone(), self.state.clone());
        if !orders.settings.is_on && !self.state.is_in_round {
            return Ok(());
        }
        let queue = cluster.catalog.queue().await?;
        let jobs = &queue.jobs;
        self.read_replies(jobs).await?;
        let mut wanted = Vec::new();
        if orders.settings.is_on {
            wanted = self.look_over(&*cluster.reload().await?, orders, &queue).await;
            self.state.rounds += 1;
        }
        // `balancerStop` writes the settings and then reads this, so one of the two sees the other.
        let is_in_round = !wanted.is_empty() || !self.queued.is_empty() || jobs.iter().any(is_own);
        let state = BalancerState { is_in_round, at: Some(bson::DateTime::now()), ..self.state.clone() };
        self.state.is_in_round |= is_in_round;
        cluster.catalog.put_balancer_state(&state).await?;
        self.state = state;
        // Check the settings again: they may have changed, and a small move would end before the next poll.
        if !wanted.is_empty() && Orders::read(&cluster).await? == *orders {
            for job in wanted {
                self.queued.insert(cluster.catalog.queue_job(job.0.clone(), job.1.clone()).await?, job);
            }
        }
        if !self.errors.is_empty() || (before.is_in_round && !is_in_round) {
            let (errors, moved) = (std::mem::take(&mut self.errors), std::mem::take(&mut self.moved));
            // mongosh reads the first spelling, and mongos writes the second.
            let mut details = doc! { "errorOccured": !errors.is_empty(), "errorOccurred": !errors.is_empty(), "chunksMoved": moved };
            details.extend(errors.into_iter().next().map(|error| ("errmsg".to_owned(), error.into())));
            cluster.catalog.log_round(details).await?;
        }
        Ok(())
    }

    async fn read_replies(&mut self, unfinished: &[JobRecord]) -> Result<()> {
        self.failed.retain(|(_, _, at)| at.elapsed() < SULK);
        let ended: Vec<_> =
            self.queued.keys().filter(|&&id| !unfinished.iter().any(|job| job.id == id)).copied().collect();
        for id in ended {
            let reply = self.cluster.catalog.reply_of(id).await?;
            match (self.queued.remove(&id), reply.map(succeeded)) {
                (Some((namespace, Task::Move(spec))), Some(reply)) => self.note_move(namespace, spec, reply),
                (_, Some(Err(error))) if error.is(Code::INTERRUPTED) => {}
                (Some((namespace, _)), Some(Err(error))) => self.fail(namespace, None, &error),
                _ => {}
            }
        }
        Ok(())
    }

    fn note_move(&mut self, namespace: Namespace, spec: MoveSpec, reply: Result<DocBuf>) {
        let table = self.cluster.table();
        let chunks = table.collection(&namespace).map_or(0, |collection| {
            spec.key_ranges(collection).map(|(range, _)| collection.chunks.within(&range).count()).sum()
        });
        self.memory.entry(spec.uuid).or_default().note_pass(chunks, reply.is_ok());
        match reply {
            Ok(_) => self.moved += chunks as i32,
            Err(error) if error.is(Code::INTERRUPTED) => {}
            Err(error) => self.fail(namespace, Some(spec), &error),
        }
    }

    fn fail(&mut self, namespace: Namespace, spec: Option<MoveSpec>, error: &Error) {
        tracing::warn!(%namespace, %error, "the balancer will try again later");
        self.errors.push(format!("{namespace}: {error}"));
        self.failed.push((namespace, spec, Instant::now()));
    }

    async fn look_over(&mut self, table: &Table, orders: &Orders, queue: &Queue) -> Vec<Job> {
        let jobs = &queue.jobs;
        // A move that only waits leaves its shards to other collections.
        let stalled = Waits::read(&self.cluster, table).await.stalled(jobs, table);
        let mut busy: ShardSet = jobs
            .iter()
            .filter(|job| !stalled.contains(&job.id) && (job.started || !queue.is_reserved(&job.scope)))
            .filter_map(|job| shards_of_move(job, table))
            .flat_map(|shards| Vec::from_iter(shards.iter()))
            .collect();
        let is_behind =
            |shard| self.cluster.backend(shard).is_ok_and(|backend| backend.lag() > orders.settings.lag_max);
        let is_down = |shard| !self.cluster.backend(shard).is_ok_and(|backend| backend.has_primary());
        let down: ShardSet = table.shard_ids().iter().filter(|&shard| is_down(shard)).collect();
        busy.extend(table.shard_ids().iter().filter(|&shard| is_behind(shard) || down.contains(shard)));
        let mut collections: Vec<_> =
            table.collections().filter(|own| !own.record.unsplittable && !own.record.no_balance).collect();
        // The first of a group stands for all.
        collections.retain(|own| table.group(own)[0].namespace() == own.namespace());
        let uuids: HashSet<Uuid> = collections.iter().map(|own| own.record.uuid).collect();
        self.memory.retain(|uuid, _| uuids.contains(uuid));
        self.state
            .evening
            .retain(|name| table.collection(name).is_some_and(|own| uuids.contains(&own.record.uuid)));
        // Shuffle, so that each collection gets its turn at the shards.
        collections.shuffle(&mut rand::rng());
        let mut wanted = Vec::new();
        for collection in collections {
            let group = table.group_names(collection.namespace());
            let is_other = |job: &JobRecord| {
                let is_joining =
                    matches!(&job.task, Task::Colocate { with: Some(model) } if group.contains(model));
                (is_joining || group.iter().any(|name| job.scope.overlaps(name)))
                    && (!matches!(job.task, Task::Move(_)) || stalled.contains(&job.id))
            };
            // Measuring a collection on a shard that is down would keep the other collections waiting.
            let is_out_of_reach = collection.chunks.owners().iter().any(|shard| down.contains(shard));
            if is_out_of_reach
                || group.iter().any(|name| queue.is_reserved(name))
                || jobs.iter().any(is_other)
                || self.failed.iter().any(|(name, spec, _)| name == collection.namespace() && spec.is_none())
            {
                continue;
            }
            match self.advise(table, collection, orders, jobs, &mut busy).await {
                Ok(jobs) => wanted.extend(jobs),
                // Neither is a failure: a failover passes by itself, and DDL may have replaced the
                // collection.
                Err(error)
                    if error.is_transient()
                        || !table.routes_alike(&self.cluster.table(), collection.namespace()) => {}
                Err(error) => self.fail(collection.namespace().clone(), None, &error),
            }
        }
        wanted
    }

    async fn advise(
        &mut self,
        table: &Table,
        collection: &Collection,
        orders: &Orders,
        jobs: &[JobRecord],
        busy: &mut ShardSet,
    ) -> Result<Vec<Job>> {
        let (cluster, settings, namespace) = (&*self.cluster, &orders.settings, collection.namespace());
        let memory = self.memory.entry(collection.record.uuid).or_default();
        let mut measurements =
            measure_collection(cluster, table, collection, settings, jobs, &mut memory.sizes).await?;
        for (scope, spec, _) in &self.failed {
            if let Some(spec) = spec
                && scope == namespace
                && spec.others.is_empty()
                && let Some(index) =
                    measurements.ranges.iter().position(|range| collection.bounds(range) == spec.bounds)
            {
                measurements.picture.pieces[index].barred.insert(spec.to);
            }
        }
        let group = table.group(collection);
        let is_moving = jobs.iter().any(|job| group.iter().any(|own| job.scope == *own.namespace()));
        measurements.picture.is_evening = self.state.evening.contains(namespace);
        let is_evening = measurements.picture.violation() == Some(Reason::Imbalance)
            || (measurements.picture.is_evening && is_moving);
        measurements.picture.is_evening = is_evening;
        self.state.evening.retain(|name| name != namespace);
        self.state.evening.extend(is_evening.then(|| namespace.clone()));

        let has_splits = measurements.picture.pieces.iter().any(|piece| piece.is_to_split);
        let mut advisor = Advisor { cluster, settings, collection, measurements };
        // A split waits for the collection's moves, and so no new one starts before it.
        let mut wanted = if is_moving { Vec::new() } else { advisor.splits(memory).await? };
        let may_move = orders.is_in_window
            && group.iter().all(|own| check_may_move(own).is_ok() && !own.has_direct_clients());
        if may_move && wanted.is_empty() && !is_moving {
            wanted = advisor.cooling(table, memory, busy).await?;
            if !wanted.is_empty() {
                return Ok(wanted);
            }
        }
        let picture = &advisor.measurements.picture;
        let is_measuring = picture.is_unmeasured() && picture.violation().is_some();
        self.is_measuring |= may_move && is_measuring;
        let awaits_splits = (is_moving && has_splits) || (!wanted.is_empty() && picture.is_unsplit());
        if may_move && !is_measuring && !awaits_splits {
            wanted.extend(advisor.moves(memory, busy).await?);
        }
        if orders.is_in_window && wanted.is_empty() && !is_moving {
            wanted.extend(advisor.tidying());
        }
        Ok(wanted)
    }
}
