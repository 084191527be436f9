//! Starts each job when its turn comes, and the range deletions and other errands that the routing calls for.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use bson::Uuid;
use bson::oid::ObjectId;

use super::access::{JobStore, Lead};
use super::ddl;
use super::errands::{Chore, Errand, TICK, is_ready_to_end_filtering};
use super::scopes::{Claim, Rank};
use super::signals::Signals;
use crate::cluster::catalog::{JobRecord, Queue, UnreadableJob};
use crate::core::routing::records::ReshardingState;
use crate::core::routing::{Collection, ShardId, Table};
use crate::core::task::Task;
use crate::support::clock::{Clock, Moment};

/// The catalog's notifier tells of new jobs, so an idle runner looks only in case a notification was lost.
const IDLE_TICK: Duration = Duration::from_secs(2);
const QUEUE_WAIT: Duration = Duration::from_secs(5);
/// A collection keeps its ownership filter this long after its last range deletion, so that a run of
/// moves waits only once for unfiltered cursors.
const FILTER_END_DELAY: Duration = Duration::from_secs(1);
/// How long DDL waits behind a move before the move, if it is only waiting too, makes way.
const DDL_PATIENCE: Duration = Duration::from_secs(1);

/// Runs errands side by side. Dropping it stops them all.
pub trait Tasks {
    type Id: Hash + Eq;

    fn spawn(&mut self, errand: Errand) -> Self::Id;

    /// Gives the next errand to end, or `None` if none is running.
    async fn next_ended(&mut self) -> Option<Self::Id>;

    fn shuffle<T>(&self, items: &mut [T]);
}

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

struct Runner<T: Tasks> {
    tasks: T,
    running: HashMap<T::Id, Running>,
    /// Since when each job has waited for its turn.
    waiting: HashMap<ObjectId, Moment>,
    /// Since when each collection that is still filtered has had no orphans and no job.
    quiet: HashMap<Uuid, Moment>,
    /// What the log has already said of jobs that can't be read.
    logged: HashSet<String>,
}

/// Dropping this stops all the work at once, as a crash would.
pub async fn run(leader: &(impl Lead + JobStore), tasks: impl Tasks) {
    let (term, clock, mut changes) = (leader.term(), leader.term().clock(), leader.job_changes());
    let (running, waiting, quiet, logged) = Default::default();
    let mut runner = Runner { tasks, running, waiting, quiet, logged };
    runner.start_aside(Work::Upkeep, || Errand::Chore(Chore::Upkeep));
    loop {
        let (mut is_idle, mut version) = (false, i64::MAX);
        if let Some(Ok(mut queue)) = clock.timeout(QUEUE_WAIT, leader.queue()).await {
            let (table, jobs, now) = (term.table(), std::mem::take(&mut queue.jobs), clock.now());
            runner.pass_over(&queue.unreadable);
            is_idle = jobs.iter().all(|job| job.task.is_keeper())
                && table.eventful().all(|collection| !collection.record.may_have_orphans);
            version = table.version;
            runner.start_direct_client_watches(&table);
            runner.start_range_deletions(&table);
            runner.start_ending_filters(&table, &jobs, now);
            runner.start_tidying(&table, &jobs);
            runner.start_jobs(jobs, &table, &queue, now);
        }
        tokio::select! {
            biased;
            Some(ended) = runner.tasks.next_ended() => drop(runner.running.remove(&ended)),
            _ = changes.changed() => {}
            _ = term.fence().routes.wait_for(|table| table.version > version), if is_idle => {}
            () = clock.sleep(if is_idle { IDLE_TICK } else { TICK }) => {}
        }
    }
}

/// A table lists its collections in no fixed order, and a simulated run must depend only on its seed.
fn by_name<'t>(collections: impl Iterator<Item = &'t Arc<Collection>>) -> Vec<&'t Arc<Collection>> {
    let mut collections = Vec::from_iter(collections);
    collections.sort_unstable_by(|a, b| a.namespace().cmp(b.namespace()));
    collections
}

impl<T: Tasks> Runner<T> {
    /// Names each job that can't be read once, and ends those that an operator has cancelled.
    fn pass_over(&mut self, unreadable: &[UnreadableJob]) {
        let logged = std::mem::take(&mut self.logged);
        for job in unreadable {
            if !logged.contains(&job.problem) {
                tracing::error!(namespace = ?job.scope, "{}", job.problem);
            }
            self.logged.insert(job.problem.clone());
            if job.cancelled && job.is_queued {
                self.start_aside(Work::Job(job.id), || Errand::Dismiss(job.id));
            }
        }
    }

    fn start_jobs(&mut self, mut jobs: Vec<JobRecord>, table: &Table, queue: &Queue, now: Moment) {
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
            // A job that has started ran beside the unreadable one before, and may have a critical section to end.
            if !job.started && claim.scopes().iter().any(|scope| queue.is_reserved(scope)) {
                continue;
            }
            let in_the_way: Vec<&Running> =
                self.running.values().filter(|running| running.claim.clashes(&claim)).collect();
            if in_the_way.is_empty() && !reserved.iter().any(|other| other.clashes(&claim)) {
                let signals = Signals::default();
                let id = self.tasks.spawn(Errand::Job(job.id, signals.clone()));
                self.running.insert(id, Running { work: Work::Job(job.id), claim, signals });
                continue;
            }
            if now.since(*self.waiting.entry(job.id).or_insert(now)) > DDL_PATIENCE {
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
        let discards = by_name(abandoned).into_iter().map(|temporary| (temporary, Task::Discard {}));
        for (collection, task) in
            discards.chain(by_name(returned).into_iter().map(|own| (own, Task::Untrack {})))
        {
            let namespace = collection.namespace();
            if !jobs.iter().any(|job| job.scope.overlaps(namespace)) {
                self.start_aside(Work::Tidy(collection.record.uuid), || {
                    Errand::Tidy(namespace.clone(), task)
                });
            }
        }
    }

    fn start_direct_client_watches(&mut self, table: &Table) {
        for shard in table.shard_ids().iter() {
            self.start_aside(Work::DirectClientWatch(shard), || {
                Errand::Chore(Chore::WatchDirectClients(shard))
            });
        }
    }

    fn start_range_deletions(&mut self, table: &Table) {
        for collection in by_name(table.eventful()) {
            let (record, namespace) = (&collection.record, collection.namespace());
            for shard in record.orphaned.iter().map(|range| range.shard) {
                let watch = || Errand::Chore(Chore::WatchDirectWrites(namespace.clone(), shard));
                self.start_aside(Work::DirectWrites(record.uuid, shard), watch);
            }
            let mut due = Vec::from_iter(record.orphaned.iter().filter(|range| range.is_due()));
            // The order is random, so that a range which can't be finished holds up no other.
            self.tasks.shuffle(&mut due);
            // An aborted copy waits for no reader, and its move waits for it.
            due.sort_by_key(|range| range.token.is_none());
            for range in due {
                let delete = || Errand::DeleteRange(namespace.clone(), range.id);
                self.start_aside(Work::RangeDeletion(record.uuid, range.shard), delete);
            }
        }
    }

    fn start_ending_filters(&mut self, table: &Table, jobs: &[JobRecord], now: Moment) {
        let was_quiet = std::mem::take(&mut self.quiet);
        for collection in by_name(table.eventful().filter(|own| is_ready_to_end_filtering(&own.record))) {
            let (record, work) = (&collection.record, Work::EndFiltering(collection.record.uuid));
            let group = table.group_names(&record.namespace);
            if jobs.iter().any(|job| group.contains(&job.scope)) || self.is_running(work) {
                continue;
            }
            let since = was_quiet.get(&record.uuid).copied().unwrap_or(now);
            self.quiet.insert(record.uuid, since);
            if now.since(since) >= FILTER_END_DELAY {
                self.start_aside(work, || Errand::EndFiltering(record.namespace.clone()));
            }
        }
    }

    fn is_running(&self, work: Work) -> bool {
        self.running.values().any(|running| running.work == work)
    }

    /// Starts work that excludes no job, unless it is running already.
    fn start_aside(&mut self, work: Work, errand: impl FnOnce() -> Errand) {
        if !self.is_running(work) {
            let running = Running { work, claim: Claim::default(), signals: Signals::default() };
            self.running.insert(self.tasks.spawn(errand()), running);
        }
    }
}
