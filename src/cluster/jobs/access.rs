//! What the election and the jobs need from the catalog and from their leader.

use std::time::Duration;

use bson::oid::ObjectId;
use tokio::sync::watch;

use super::term::{ChangeStore, Term};
use crate::cluster::catalog::{JobRecord, LeaderRecord, ProgressRecord, Queue, UnreadableJob};
use crate::cluster::hooks::Step;
use crate::core::error::Result;
use crate::core::routing::{Namespace, ShardSet, Table};
use crate::core::task::Task;
use crate::core::wire::DocBuf;

/// The catalog's record of who leads.
pub trait LeaderStore: ChangeStore + Clone {
    /// Names this run of this proxy.
    fn incarnation(&self) -> &str;

    async fn leader_record(&self) -> Result<LeaderRecord>;

    /// Whether the connection over which that leader beats is gone for certain.
    async fn has_hung_up(&self, proxy: &str) -> bool;

    /// Replaces the leader if its record is still as `seen`, and gives the new epoch.
    async fn take_lead(&self, seen: &LeaderRecord) -> Result<Option<i64>>;

    /// Gives false if another proxy has taken over.
    async fn beat(&self) -> Result<bool>;

    async fn has_unfinished_jobs(&self) -> Result<bool>;
}

/// The catalog's queue of jobs.
pub trait JobStore {
    async fn queue(&self) -> Result<Queue>;

    fn job_changes(&self) -> watch::Receiver<()>;

    /// Reads linearizably, since after a failover a majority read may show a finished job as it was before.
    async fn find_unfinished(&self, id: ObjectId) -> Result<Option<Result<JobRecord, UnreadableJob>>>;

    /// Queues a job and waits for its reply.
    async fn run_job(&self, scope: Namespace, task: Task) -> Result<DocBuf>;

    async fn progress_of(&self, id: ObjectId) -> Result<Vec<ProgressRecord>>;

    async fn put_progress(&self, progress: &ProgressRecord) -> Result<()>;
}

pub struct JobSettings {
    pub hold_limit: Duration,
    pub verifies: bool,
    pub delete_pause: Duration,
}

/// The leader, as every job's driver sees it.
pub trait Lead {
    type Cluster: ChangeStore;

    fn term(&self) -> &Term<Self::Cluster>;

    fn settings(&self) -> JobSettings;

    /// Tests stop a job here, and the simulator aims its faults here.
    async fn reach(&self, namespace: &Namespace, step: Step);

    /// Whether a job must put off its critical section, since the collection may have direct clients.
    fn awaits_direct_clients(&self, table: &Table, namespace: &Namespace) -> bool;

    /// Names the collection's direct clients on these shards in its record. It commits, so it must not be cancelled.
    async fn look_for_direct_clients(&self, namespace: &Namespace, shards: &ShardSet);
}
