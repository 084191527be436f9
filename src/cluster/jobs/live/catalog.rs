//! The real catalog, as the election and the jobs use it.

use std::sync::Arc;
use std::time::Duration;

use bson::oid::ObjectId;
use tokio::sync::watch;

use super::super::access::{JobStore, LeaderStore};
use super::super::leader::Leader;
use super::super::term::ChangeStore;
use crate::cluster::catalog::{JobRecord, LeaderRecord, ProgressRecord, Queue, UnreadableJob};
use crate::cluster::context::Cluster;
use crate::core::error::Result;
use crate::core::routing::{Change, Namespace, Table};
use crate::core::task::Task;
use crate::core::wire::DocBuf;

impl ChangeStore for Arc<Cluster> {
    async fn store_change(&self, change: &Change<'_>) -> Result<()> {
        self.catalog.commit(change, Some(self.clock.now())).await
    }

    async fn load_unless_at(&self, version: i64) -> Result<Arc<Table>> {
        self.reload_unless_at(version).await
    }

    fn announce_change(&self, change: &Change) {
        self.catalog.announce(change);
    }

    async fn rule_out(&self, change: &Change<'_>, wait: Duration) -> Result<bool> {
        self.catalog.rule_out(change, wait).await
    }

    async fn abort_stalled(&self) -> Result<()> {
        self.catalog.abort_stalled().await
    }
}

impl LeaderStore for Arc<Cluster> {
    fn incarnation(&self) -> &str {
        &self.incarnation
    }

    async fn leader_record(&self) -> Result<LeaderRecord> {
        self.catalog.leader().await
    }

    async fn has_hung_up(&self, proxy: &str) -> bool {
        self.catalog.has_hung_up(proxy).await
    }

    async fn take_lead(&self, seen: &LeaderRecord) -> Result<Option<i64>> {
        self.catalog.take_lead(&self.incarnation, seen).await
    }

    async fn beat(&self) -> Result<bool> {
        self.catalog.beat(&self.incarnation).await
    }

    async fn has_unfinished_jobs(&self) -> Result<bool> {
        // Following an old layout passes no barrier.
        Ok(self.catalog.unfinished_jobs().await?.iter().any(|job| !job.task.is_keeper()))
    }
}

impl JobStore for Leader {
    async fn queue(&self) -> Result<Queue> {
        self.cluster.catalog.queue().await
    }

    fn job_changes(&self) -> watch::Receiver<()> {
        self.cluster.catalog.job_changes()
    }

    async fn find_unfinished(&self, id: ObjectId) -> Result<Option<Result<JobRecord, UnreadableJob>>> {
        self.cluster.catalog.find_unfinished(id).await
    }

    async fn run_job(&self, scope: Namespace, task: Task) -> Result<DocBuf> {
        self.cluster.catalog.run_job(scope, task).await
    }

    async fn progress_of(&self, id: ObjectId) -> Result<Vec<ProgressRecord>> {
        self.cluster.catalog.progress_of(vec![id]).await
    }

    async fn put_progress(&self, progress: &ProgressRecord) -> Result<()> {
        self.cluster.catalog.put_progress(progress).await
    }
}
