//! The pieces of work that the runner starts, each as a task of its own.

use std::time::Duration;

use bson::oid::ObjectId;

use super::access::{JobStore, Lead};
use super::keeper;
use super::mover::steps::Move;
use super::mover::{self, MoveAccess};
use super::range_deletion::{self, RangeDeletionAccess};
use super::reshard::{self, ReshardAccess};
use super::signals::Signals;
use crate::cluster::catalog::{JobRecord, ProgressRecord, UnreadableJob};
use crate::core::error::{Code, Error, succeeded};
use crate::core::routing::records::CollectionRecord;
use crate::core::routing::{Namespace, ShardId};
use crate::core::task::Task;
use crate::support::clock::Clock;

/// How often a busy runner reads the queue. A job that turns out to have ended rests as long.
pub const TICK: Duration = Duration::from_millis(250);
const TIDY_PAUSE: Duration = Duration::from_secs(5);
const PROGRESS_PERIOD: Duration = Duration::from_millis(500);

pub enum Errand {
    Job(ObjectId, Signals),
    /// End a cancelled job that this proxy can't read.
    Dismiss(ObjectId),
    DeleteRange(Namespace, ObjectId),
    EndFiltering(Namespace),
    /// Queue this job, and wait for it.
    Tidy(Namespace, Task),
    Chore(Chore),
}

/// Work for which the simulator has no model.
pub enum Chore {
    Upkeep,
    WatchDirectClients(ShardId),
    WatchDirectWrites(Namespace, ShardId),
}

pub trait ErrandAccess: MoveAccess + ReshardAccess + RangeDeletionAccess + JobStore {
    /// Runs a job that is neither a move nor resharding.
    async fn run_script(&self, job: &JobRecord, signals: &Signals);

    async fn do_chore(&self, chore: Chore);
}

pub async fn run<L: ErrandAccess>(leader: &L, errand: Errand) {
    match errand {
        Errand::Job(id, signals) => tokio::select! {
            biased;
            () = run_job(leader, id, &signals) => {}
            () = publish_progress(leader, id, &signals) => {}
        },
        Errand::Dismiss(id) => dismiss(leader, id).await,
        Errand::DeleteRange(namespace, id) => Box::pin(range_deletion::run(leader, namespace, id)).await,
        Errand::EndFiltering(namespace) => end_filtering(leader, &namespace).await,
        Errand::Tidy(namespace, task) => {
            if leader.run_job(namespace, task).await.and_then(succeeded).is_err() {
                leader.term().clock().sleep(TIDY_PAUSE).await;
            }
        }
        Errand::Chore(chore) => Box::pin(leader.do_chore(chore)).await,
    }
}

async fn run_job<L: ErrandAccess>(leader: &L, id: ObjectId, signals: &Signals) {
    let Ok(Some(Ok(job))) = leader.find_unfinished(id).await else {
        return leader.term().clock().sleep(TICK).await;
    };
    if job.cancelled {
        signals.cancelled.cancel();
    }
    // A copy goes on from its checkpoint, and so does the report of it.
    if job.started
        && let Ok([reported]) = leader.progress_of(id).await.as_deref()
    {
        *signals.progress.lock() = reported.clone();
    }
    match &job.task {
        Task::Move(spec) => {
            signals.progress.lock().total = spec.bytes;
            let order = Move { job: id, namespace: job.scope, spec: spec.clone(), is_part: false };
            drop(Box::pin(mover::run(leader, order, signals)).await);
        }
        Task::Reshard(spec) if job.task.is_keeper() => {
            Box::pin(keeper::run(leader, &job, spec, signals)).await
        }
        Task::Reshard(spec) => Box::pin(reshard::run(leader, &job, spec, signals)).await,
        _ => leader.run_script(&job, signals).await,
    }
}

/// Ends a job that can't be read, if it has certainly changed nothing.
async fn dismiss<L: Lead + JobStore>(leader: &L, id: ObjectId) {
    let Ok(Some(Err(UnreadableJob { is_queued: true, .. }))) = leader.find_unfinished(id).await else {
        return leader.term().clock().sleep(TICK).await;
    };
    let reply = Error::new(Code::INTERRUPTED, "the job was cancelled before it began").to_reply();
    let finishing = leader.term().commit(|change| {
        change.finish(id, reply);
        Ok(())
    });
    // The runner tries again if this fails.
    let _ = finishing.await;
}

async fn publish_progress<L: Lead + JobStore>(leader: &L, job: ObjectId, signals: &Signals) {
    let mut published = ProgressRecord { job, ..ProgressRecord::default() };
    loop {
        leader.term().clock().sleep(PROGRESS_PERIOD).await;
        let progress = ProgressRecord { job, ..signals.progress.lock().clone() };
        if progress != published && leader.put_progress(&progress).await.is_ok() {
            published = progress;
        }
    }
}

/// Whether requests still carry an ownership filter for the collection, though it has no orphans left.
pub fn is_ready_to_end_filtering(record: &CollectionRecord) -> bool {
    record.may_have_orphans && record.orphaned.is_empty() && !record.restored
}

async fn end_filtering<L: Lead>(leader: &L, namespace: &Namespace) {
    let ending = leader.term().commit(|change| {
        let record = &change.table.sharded(namespace)?.record;
        if is_ready_to_end_filtering(record) {
            // A request with a needless filter is still right, so open transactions may go on.
            change.adjust_collection(CollectionRecord { may_have_orphans: false, ..record.clone() });
        }
        Ok(())
    });
    // It fails only if the collection is gone.
    let _ = ending.await;
}
