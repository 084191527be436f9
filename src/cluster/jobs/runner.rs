//! Starts each job when its turn comes, and the deletes and settling that the routing calls for.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use bson::Uuid;
use bson::oid::ObjectId;
use rand::seq::SliceRandom;
use tokio::task::{Id, JoinSet};
use tokio::time::{Instant, sleep, timeout};

use super::leader::Leader;
use super::scopes::{Claim, Rank};
use super::signals::Signals;
use super::{ddl, direct, mover, range_deletion, reshard, upkeep};
use crate::cluster::catalog::{JobRecord, ProgressRecord, Queue, UnreadableJob};
use crate::core::error::{Code, Error, succeeded};
use crate::core::routing::records::{CollectionRecord, ReshardingState};
use crate::core::routing::{Namespace, ShardId, Table};
use crate::core::task::Task;

const TICK: Duration = Duration::from_millis(250);
/// With nothing to do. The catalog's bell tells of new jobs, so this only covers a note that was lost.
const IDLE_TICK: Duration = Duration::from_secs(2);
/// A collection stays unsettled this long after its last delete, so that a run of moves waits only
/// once for unfiltered cursors.
const FILTER_END_DELAY: Duration = Duration::from_secs(1);
/// How long DDL waits behind a move before the move, if it is only waiting too, makes way.
const DDL_PATIENCE: Duration = Duration::from_secs(1);
const TIDY_PAUSE: Duration = Duration::from_secs(5);
const PROGRESS_PERIOD: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Job(ObjectId),
    RangeDeletion(Uuid, ShardId),
    DirectWrites(Uuid, ShardId),
    DirectClientWatch(ShardId),
    EndFiltering(Uuid),
    Tidy(Uuid),
    Upkeep,
}

struct Running {
    work: Work,
    claim: Claim,
    signals: Signals,
}

struct Runner {
    leader: Arc<Leader>,
    tasks: JoinSet<()>,
    running: HashMap<Id, Running>,
    /// Since when each job has waited for its turn.
    waiting: HashMap<ObjectId, Instant>,
    /// Since when each unsettled collection has had nothing going on.
    quiet: HashMap<Uuid, Instant>,
    /// What the log has already said of jobs that can't be read.
    logged: HashSet<String>,
}

/// Dropping this stops all the work at once, as a crash would.
pub async fn run(leader: Arc<Leader>) {
    let cluster = leader.cluster.clone();
    let mut changes = cluster.catalog.job_changes();
    let mut runner = Runner {
        leader,
        tasks: JoinSet::new(),
        running: HashMap::new(),
        waiting: HashMap::new(),
        quiet: HashMap::new(),
        logged: HashSet::new(),
    };
    let leader = runner.leader.clone();
    runner.spawn(Running::aside(Work::Upkeep), async move { upkeep::run(&leader).await });
    loop {
        let (mut is_idle, mut version) = (false, i64::MAX);
        if let Ok(Ok(mut queue)) = timeout(Duration::from_secs(5), cluster.catalog.queue()).await {
            let (table, jobs) = (cluster.table(), std::mem::take(&mut queue.jobs));
            runner.pass_over(&queue.unreadable);
            is_idle =
                jobs.is_empty() && table.eventful().all(|collection| !collection.record.may_have_orphans);
            version = table.version;
            runner.start_direct_client_watches(&table);
            runner.start_range_deletions(&table);
            runner.start_ending_filters(&table, &jobs);
            runner.start_tidying(&table, &jobs);
            runner.start_jobs(jobs, &table, &queue);
        }
        tokio::select! {
            _ = changes.changed() => {}
            () = sleep(if is_idle { IDLE_TICK } else { TICK }) => {}
            _ = cluster.routes.wait_for(|table| table.version > version), if is_idle => {}
            Some(ended) = runner.tasks.join_next_with_id() => {
                runner.running.remove(&ended.map_or_else(|panic| panic.id(), |(id, ())| id));
            }
        }
    }
}

impl Runner {
    /// Names each job that can't be read once, and ends those that an operator has cancelled.
    fn pass_over(&mut self, unreadable: &[UnreadableJob]) {
        let logged = std::mem::take(&mut self.logged);
        for job in unreadable {
            if !logged.contains(&job.problem) {
                tracing::error!(namespace = ?job.scope, "{}", job.problem);
            }
            self.logged.insert(job.problem.clone());
            if job.cancelled && job.is_queued && !self.is_running(Work::Job(job.id)) {
                let (leader, id) = (self.leader.clone(), job.id);
                self.spawn(Running::aside(Work::Job(id)), async move { dismiss(&leader, id).await });
            }
        }
    }

    fn start_jobs(&mut self, mut jobs: Vec<JobRecord>, table: &Table, queue: &Queue) {
        jobs.sort_by_key(|job| (!job.started, Rank::of(&job.task)));
        self.waiting.retain(|id, _| jobs.iter().any(|job| job.id == *id));
        let mut reserved: Vec<Claim> = Vec::new();
        for job in jobs.into_iter() {
            if let Some(running) = self.running.values().find(|running| running.work == Work::Job(job.id)) {
                if job.cancelled {
                    running.signals.cancelled.cancel();
                }
                continue;
            }
            let claim = Claim::of(&job, table);
            // One that has started ran beside it before, and may have a hold to release.
            if !job.started && claim.scopes().iter().any(|scope| queue.is_reserved(scope)) {
                continue;
            }
            let in_the_way: Vec<&Running> =
                self.running.values().filter(|running| running.claim.clashes(&claim)).collect();
            if in_the_way.is_empty() && !reserved.iter().any(|other| other.clashes(&claim)) {
                let (leader, signals) = (self.leader.clone(), Signals::default());
                self.spawn(
                    Running { work: Work::Job(job.id), claim, signals: signals.clone() },
                    async move {
                        tokio::select! {
                            () = run_job(&leader, job.id, &signals) => {}
                            () = publish_progress(&leader, job.id, &signals) => {}
                        }
                    },
                );
                continue;
            }
            let has_waited = self.waiting.entry(job.id).or_insert_with(Instant::now).elapsed() > DDL_PATIENCE;
            if has_waited {
                let yielding = in_the_way.iter().filter(|running| running.claim.rank > claim.rank);
                yielding.for_each(|running| running.signals.make_way.cancel());
            }
            reserved.push(claim);
        }
    }

    /// Queues the jobs that take out of the catalog what it no longer needs.
    fn start_tidying(&mut self, table: &Table, jobs: &[JobRecord]) {
        let abandoned = table
            .temporary_collections()
            .filter(|temporary| temporary.record.temporary == Some(ReshardingState::Abandoned));
        let returned = table.eventful().filter(|collection| ddl::can_untrack(table, collection));
        for (collection, task) in abandoned
            .map(|temporary| (temporary, Task::Discard {}))
            .chain(returned.map(|own| (own, Task::Untrack {})))
        {
            let (work, namespace) = (Work::Tidy(collection.record.uuid), collection.namespace().clone());
            if !self.is_running(work) && !jobs.iter().any(|job| job.scope.overlaps(&namespace)) {
                let leader = self.leader.clone();
                self.spawn(Running::aside(work), async move {
                    if leader.cluster.catalog.run_job(namespace, task).await.and_then(succeeded).is_err() {
                        sleep(TIDY_PAUSE).await;
                    }
                });
            }
        }
    }

    fn start_direct_client_watches(&mut self, table: &Table) {
        for shard in table.shard_ids().iter() {
            if !self.is_running(Work::DirectClientWatch(shard)) {
                let leader = self.leader.clone();
                self.spawn(Running::aside(Work::DirectClientWatch(shard)), async move {
                    direct::keep_watch(&leader, shard).await
                });
            }
        }
    }

    fn start_range_deletions(&mut self, table: &Table) {
        for collection in table.eventful() {
            for shard in collection.record.orphaned.iter().map(|orphaned| orphaned.shard) {
                let work = Work::DirectWrites(collection.record.uuid, shard);
                if !self.is_running(work) {
                    let (leader, namespace) = (self.leader.clone(), collection.namespace().clone());
                    self.spawn(Running::aside(work), async move {
                        range_deletion::watch_for_direct_writes(&leader, &namespace, shard).await
                    });
                }
            }
            let mut due_ranges: Vec<_> =
                collection.record.orphaned.iter().filter(|orphaned| orphaned.is_due()).collect();
            // In any order, so that one which can't be finished holds up no other.
            due_ranges.shuffle(&mut rand::rng());
            // An aborted copy waits for no reader, and its move waits for it.
            due_ranges.sort_by_key(|due_range| due_range.token.is_none());
            for due_range in due_ranges {
                let work = Work::RangeDeletion(collection.record.uuid, due_range.shard);
                if !self.is_running(work) {
                    let (leader, namespace, id) =
                        (self.leader.clone(), collection.namespace().clone(), due_range.id);
                    self.spawn(Running::aside(work), async move {
                        range_deletion::run(&leader, namespace, id).await
                    });
                }
            }
        }
    }

    fn start_ending_filters(&mut self, table: &Table, jobs: &[JobRecord]) {
        let was_quiet = std::mem::take(&mut self.quiet);
        for record in
            table.eventful().map(|collection| &collection.record).filter(|record| is_free_of_orphans(record))
        {
            if jobs.iter().any(|job| job.scope == record.namespace)
                || self.is_running(Work::EndFiltering(record.uuid))
            {
                continue;
            }
            let since = was_quiet.get(&record.uuid).copied().unwrap_or_else(Instant::now);
            self.quiet.insert(record.uuid, since);
            if since.elapsed() >= FILTER_END_DELAY {
                let (leader, namespace) = (self.leader.clone(), record.namespace.clone());
                self.spawn(Running::aside(Work::EndFiltering(record.uuid)), async move {
                    end_filtering(&leader, &namespace).await
                });
            }
        }
    }

    fn is_running(&self, work: Work) -> bool {
        self.running.values().any(|running| running.work == work)
    }

    fn spawn(&mut self, running: Running, task: impl Future<Output = ()> + Send + 'static) {
        self.running.insert(self.tasks.spawn(task).id(), running);
    }
}

impl Running {
    /// Work that excludes no job.
    fn aside(work: Work) -> Self {
        Running { work, claim: Claim::default(), signals: Signals::default() }
    }
}

async fn run_job(leader: &Leader, id: ObjectId, signals: &Signals) {
    let Ok(Some(job)) = leader.cluster.catalog.unfinished_job(id).await else { return sleep(TICK).await };
    if job.cancelled {
        signals.cancelled.cancel();
    }
    // A copy goes on from its checkpoint, and so does the report of it.
    if job.started
        && let Ok([reported]) = leader.cluster.catalog.progress_of(vec![id]).await.as_deref()
    {
        *signals.progress.lock() = reported.clone();
    }
    match &job.task {
        Task::Move(spec) => {
            signals.progress.lock().total = spec.bytes;
            let order =
                mover::steps::Move { job: id, namespace: job.scope, spec: spec.clone(), is_part: false };
            drop(Box::pin(mover::run(leader, order, signals)).await);
        }
        Task::Reshard(spec) => Box::pin(reshard::run(leader, &job, spec, signals)).await,
        _ => Box::pin(ddl::run(leader, &job, signals)).await,
    }
}

/// Ends a job that can't be read, if it has certainly changed nothing.
async fn dismiss(leader: &Leader, id: ObjectId) {
    let Ok(Some(Err(UnreadableJob { is_queued: true, .. }))) =
        leader.cluster.catalog.find_unfinished(id).await
    else {
        return sleep(TICK).await;
    };
    let reply = Error::new(Code::INTERRUPTED, "the job was cancelled before it began").to_reply();
    // The runner tries again if this fails.
    let _ = leader
        .commit(|change| {
            change.finish(id, reply);
            Ok(())
        })
        .await;
}

async fn publish_progress(leader: &Leader, job: ObjectId, signals: &Signals) {
    let mut published = ProgressRecord { job, ..ProgressRecord::default() };
    loop {
        sleep(PROGRESS_PERIOD).await;
        let progress = ProgressRecord { job, ..signals.progress.lock().clone() };
        if progress != published && leader.cluster.catalog.put_progress(&progress).await.is_ok() {
            published = progress;
        }
    }
}

fn is_free_of_orphans(record: &CollectionRecord) -> bool {
    record.may_have_orphans && record.orphaned.is_empty() && !record.restored
}

async fn end_filtering(leader: &Leader, namespace: &Namespace) {
    // It fails only if the collection is gone.
    let _ = leader
        .commit(|change| {
            let record = &change.table.sharded(namespace)?.record;
            if is_free_of_orphans(record) {
                change.put_collection(CollectionRecord { may_have_orphans: false, ..record.clone() });
            }
            Ok(())
        })
        .await;
}
