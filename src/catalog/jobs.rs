//! The queue of jobs. Any proxy adds to it, and the leader works it off.

use std::time::Duration;

use bson::doc;
use bson::oid::ObjectId;
use futures_util::TryStreamExt;
use mongodb::options::ReadConcern;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{Catalog, Task, UNLIMITED};
use crate::error::{Error, Result};
use crate::routing::Namespace;
use crate::wire::DocBuf;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobRecord {
    #[serde(rename = "_id")]
    pub id: ObjectId,
    /// Jobs whose scopes overlap run one after another.
    pub scope: Namespace,
    pub task: Task,
    pub started: bool,
    /// An operator wants this job to stop.
    pub cancelled: bool,
    /// The command's reply as BSON, once the job has finished.
    pub reply: Option<bson::Binary>,
}

impl Catalog {
    /// Queues a job and waits for its reply. The job goes on if the caller goes away.
    pub async fn run_job(&self, scope: Namespace, task: Task) -> Result<DocBuf> {
        let changes = self.job_changes();
        self.await_reply(self.queue_job(scope, task).await?, changes).await
    }

    pub async fn queue_job(&self, scope: Namespace, task: Task) -> Result<ObjectId> {
        let job =
            JobRecord { id: ObjectId::new(), scope, task, started: false, cancelled: false, reply: None };
        self.jobs().insert_one(&job).await?;
        self.bell.ring_for_jobs();
        Ok(job.id)
    }

    /// False if there is no such job that can be cancelled, or it has ended.
    pub async fn mark_cancelled(&self, id: ObjectId) -> Result<bool> {
        let kinds = Task::CANCELLABLE.map(|kind| doc! { format!("task.{kind}"): { "$exists": true } });
        let unfinished = doc! { "_id": id, "$or": kinds.to_vec(), "finished": null };
        let marked = self.jobs().update_one(unfinished, doc! { "$set": { "cancelled": true } }).await?;
        self.bell.ring_for_jobs();
        Ok(marked.matched_count > 0)
    }

    /// Waits for the job's reply. `None` if [`Catalog::mark_cancelled`] finds no job.
    pub async fn cancel_job(&self, id: ObjectId) -> Result<Option<DocBuf>> {
        let changes = self.job_changes();
        match self.mark_cancelled(id).await? {
            false => Ok(None),
            true => self.await_reply(id, changes).await.map(Some),
        }
    }

    /// `None` until the job has finished.
    pub async fn reply_of(&self, id: ObjectId) -> Result<Option<DocBuf>> {
        let reply =
            self.jobs().find_one(doc! { "_id": id }).max_time(UNLIMITED).await?.and_then(|found| found.reply);
        let damaged = || Error::internal("a job's reply is damaged");
        reply.map(|reply| DocBuf::at(reply.bytes.into()).ok_or_else(damaged)).transpose()
    }

    async fn await_reply(&self, id: ObjectId, mut changes: watch::Receiver<()>) -> Result<DocBuf> {
        loop {
            let _ = tokio::time::timeout(Duration::from_secs(1), changes.changed()).await;
            if let Some(reply) = self.reply_of(id).await? {
                return Ok(reply);
            }
        }
    }

    pub async fn unfinished_jobs(&self) -> Result<Vec<JobRecord>> {
        let jobs =
            self.jobs().find(doc! { "finished": null }).max_time(UNLIMITED).sort(doc! { "_id": 1 }).await?;
        Ok(jobs.try_collect().await?)
    }

    /// For certain. After a failover, a majority read may show a finished job as it was before.
    pub async fn unfinished_job(&self, id: ObjectId) -> Result<Option<JobRecord>> {
        let jobs = self.jobs();
        let find = jobs.find_one(doc! { "_id": id, "finished": null });
        Ok(find.read_concern(ReadConcern::linearizable()).max_time(Duration::from_secs(5)).await?)
    }

    pub fn job_changes(&self) -> watch::Receiver<()> {
        self.jobs_changed.subscribe()
    }

    fn jobs(&self) -> mongodb::Collection<JobRecord> {
        self.database().collection("jobs")
    }
}
