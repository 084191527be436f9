//! Finds a moment at which the shards must agree with the catalog.
//!
//! Jobs record each step before they take it, and strike the record only afterwards. So what is read
//! between two loads of the same routing, with no DDL under way, is accounted for by that routing.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::cluster::fence::Fence;
use crate::core::error::Result;
use crate::core::routing::{Namespace, Table};
use crate::core::task::Task;

const PATIENCE: Duration = Duration::from_secs(15);
const PAUSE: Duration = Duration::from_millis(50);

/// Read the shards after each [`Calm::next`], and believe what you saw if [`Calm::has_lasted`].
pub struct Calm<'a> {
    fence: &'a Arc<Fence>,
    namespace: &'a Namespace,
    /// Changes of indexes and options show in the jobs and in the version of the whole routing only.
    is_for_schema: bool,
    deadline: Option<Instant>,
}

impl<'a> Calm<'a> {
    pub fn for_documents(fence: &'a Arc<Fence>, namespace: &'a Namespace) -> Self {
        Calm { fence, namespace, is_for_schema: false, deadline: None }
    }

    pub fn for_schema(fence: &'a Arc<Fence>, namespace: &'a Namespace) -> Self {
        Calm { is_for_schema: true, ..Calm::for_documents(fence, namespace) }
    }

    /// The latest table, once no DDL is under way. `None` when the patience has run out.
    pub async fn next(&mut self) -> Result<Option<Arc<Table>>> {
        loop {
            match self.deadline {
                None => self.deadline = Some(Instant::now() + PATIENCE),
                Some(deadline) if Instant::now() >= deadline => return Ok(None),
                Some(_) => sleep(PAUSE).await,
            }
            let table = self.fence.reload().await?;
            let is_frozen = table.holds_on(self.namespace).any(|hold| hold.range.is_none());
            if !is_frozen && !self.is_being_altered().await? {
                return Ok(Some(table));
            }
        }
    }

    pub async fn has_lasted(&self, table: &Table) -> Result<bool> {
        let now = self.fence.reload().await?;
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
        let jobs = self.fence.catalog.unfinished_jobs().await?;
        Ok(jobs
            .iter()
            .any(|job| job.started && job.scope == *self.namespace && !matches!(job.task, Task::Move(_))))
    }
}
