//! Finds a moment at which the shards must agree with the catalog.
//!
//! Jobs record each step before they take it, and remove the record only afterwards. So what is read between
//! two loads of the same routing, with no DDL under way, is accounted for by that routing.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::cluster::context::Cluster;
use crate::core::error::Result;
use crate::core::routing::{Namespace, Table};
use crate::core::task::Task;

const PATIENCE: Duration = Duration::from_secs(15);
const PAUSE: Duration = Duration::from_millis(50);

/// Read the shards after each [`Calm::next`], and believe what you saw if [`Calm::has_lasted`].
pub struct Calm<'a> {
    cluster: &'a Arc<Cluster>,
    namespace: &'a Namespace,
    /// Changes of indexes and options show in the jobs and in the version of the whole routing only.
    is_for_schema: bool,
    deadline: Option<Instant>,
}

impl<'a> Calm<'a> {
    pub fn for_documents(cluster: &'a Arc<Cluster>, namespace: &'a Namespace) -> Self {
        Calm { cluster, namespace, is_for_schema: false, deadline: None }
    }

    pub fn for_schema(cluster: &'a Arc<Cluster>, namespace: &'a Namespace) -> Self {
        Calm { is_for_schema: true, ..Calm::for_documents(cluster, namespace) }
    }

    /// The latest table, once no DDL is under way. `None` once `PATIENCE` has passed since the first call.
    pub async fn next(&mut self) -> Result<Option<Arc<Table>>> {
        loop {
            match self.deadline {
                None => self.deadline = Some(Instant::now() + PATIENCE),
                Some(deadline) if Instant::now() >= deadline => return Ok(None),
                Some(_) => sleep(PAUSE).await,
            }
            let table = self.cluster.reload().await?;
            let is_frozen = table.critical_sections_on(self.namespace).any(|section| section.range.is_none());
            if !is_frozen && !self.is_being_altered().await? {
                return Ok(Some(table));
            }
        }
    }

    pub async fn has_lasted(&self, table: &Table) -> Result<bool> {
        let now = self.cluster.reload().await?;
        Ok(if self.is_for_schema {
            now.version == table.version
        } else {
            now.routes_alike(table, self.namespace)
        })
    }

    async fn is_being_altered(&self) -> Result<bool> {
        if !self.is_for_schema {
            return Ok(false);
        }
        let jobs = self.cluster.catalog.unfinished_jobs().await?;
        let alters = |task: &Task| !matches!(task, Task::Move(_)) && !task.is_keeper();
        Ok(jobs.iter().any(|job| job.started && job.scope == *self.namespace && alters(&job.task)))
    }
}
