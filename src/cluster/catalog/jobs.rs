//! The queue of jobs. Any proxy adds to it, and the leader works it off.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bson::oid::ObjectId;
use bson::{RawDocumentBuf, doc};
use futures_util::TryStreamExt;
use mongodb::error::{ErrorKind, WriteFailure};
use mongodb::options::ReadConcern;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{Catalog, UNLIMITED};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::Namespace;
use crate::core::task::Task;
use crate::core::wire::{DOCUMENT_BYTES_MAX, DocBuf, read_record};

/// This is far more than any valid namespace. A shorter invalid name gets the shard's own error.
const SCOPE_BYTES_MAX: usize = 64 * 1024;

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

/// A job that this proxy can't run: a newer proxy queued it, or it is damaged.
#[derive(Clone, Debug)]
pub struct UnreadableJob {
    /// The job's id, or all zeros if its `_id` is not an ObjectId.
    pub id: ObjectId,
    pub kind: String,
    /// The job's namespace, which stays reserved since the job may be half done.
    pub scope: Option<Namespace>,
    /// Whether the job is known not to have started, and so has changed nothing.
    pub is_queued: bool,
    pub cancelled: bool,
    /// A message that names the job, the cause and the cure.
    pub problem: String,
}

/// The unfinished jobs, oldest first.
#[derive(Default)]
pub struct Queue {
    pub jobs: Vec<JobRecord>,
    pub unreadable: Vec<UnreadableJob>,
}

impl Queue {
    /// Whether a job on this scope would wait for one that can't be read.
    pub fn is_reserved(&self, scope: &Namespace) -> bool {
        self.unreadable.iter().filter_map(|job| job.scope.as_ref()).any(|own| own.overlaps(scope))
    }
}

fn read(stored: RawDocumentBuf) -> Result<JobRecord, UnreadableJob> {
    read_record(stored.as_bytes()).map_err(|error| {
        let id = stored.get_object_id("_id").ok();
        let is_queued = id.is_some() && stored.get_bool("started").is_ok_and(|started| !started);
        let stored = DocBuf::from(stored);
        let job = stored.doc();
        let kind = job.doc("task").and_then(|task| task.first()).map_or(&b"job"[..], |kind| kind.name);
        let kind = format!("{:.64}", String::from_utf8_lossy(kind));
        let (name, cause) = (job.get("_id").map(|id| format!("{id:?}")).unwrap_or_default(), error.to_string());
        let name = id.map_or(name, |id| id.to_hex());
        let cure = if is_queued { ", or end it with cancelMove" } else { "" };
        UnreadableJob {
            id: id.unwrap_or(ObjectId::from_bytes([0; 12])),
            scope: job.str("scope").map(Namespace::of_database),
            is_queued,
            cancelled: job.flag("cancelled"),
            problem: format!(
                "this shardgate can't read the job {name:.64} ({kind}), and other jobs on its namespace wait for it; \
                 upgrade every proxy to the release that queued it{cure}. The cause: {cause:.120}"
            ),
            kind,
        }
    })
}

fn is_duplicate(error: &mongodb::error::Error) -> bool {
    matches!(&*error.kind, ErrorKind::Write(WriteFailure::WriteError(own)) if own.code == Code::DUPLICATE_KEY.0)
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
        if job.scope.as_str().len() > SCOPE_BYTES_MAX {
            return Err(Error::new(Code::INVALID_NAMESPACE, "the name is too long; use at most 255 bytes"));
        }
        if bson::serialize_to_vec(&job)?.len() > DOCUMENT_BYTES_MAX {
            return Err(Error::new(
                Code::TOO_LARGE,
                "the command is too large to queue; keep it under 16 MiB",
            ));
        }
        let insert = || async {
            match self.jobs().insert_one(&job).await {
                Err(error) if is_duplicate(&error) => Ok(()),
                inserted => Ok(inserted.map(drop)?),
            }
        };
        self.durably(insert).await?;
        self.notifier.notify_of_jobs();
        Ok(job.id)
    }

    /// Asks a job to stop. Returns false if the job doesn't exist, has finished, or can't be cancelled.
    pub async fn mark_cancelled(&self, id: ObjectId) -> Result<bool> {
        let kinds = Task::CANCELLABLE.map(|kind| doc! { format!("task.{kind}"): { "$exists": true } });
        let unfinished = match self.find_unfinished(id).await? {
            Some(Err(job)) if job.is_queued => doc! { "_id": id, "started": false, "finished": null },
            Some(Err(job)) => return Err(Error::unsupported(job.problem)),
            _ => doc! { "_id": id, "$or": kinds.to_vec(), "finished": null },
        };
        let is_marked = AtomicBool::new(false);
        let mark = || async {
            let marked =
                self.jobs().update_one(unfinished.clone(), doc! { "$set": { "cancelled": true } }).await?;
            Ok(is_marked.fetch_or(marked.matched_count > 0, Relaxed))
        };
        self.durably(mark).await?;
        self.notifier.notify_of_jobs();
        Ok(is_marked.into_inner())
    }

    /// Cancels a job and waits for its reply. Returns `None` if [`Catalog::mark_cancelled`] finds no job.
    pub async fn cancel_job(&self, id: ObjectId) -> Result<Option<DocBuf>> {
        let changes = self.job_changes();
        match self.mark_cancelled(id).await? {
            false => Ok(None),
            true => self.await_reply(id, changes).await.map(Some),
        }
    }

    /// The job's reply, or `None` until the job has finished.
    pub async fn reply_of(&self, id: ObjectId) -> Result<Option<DocBuf>> {
        let jobs = self.collection("jobs");
        let found =
            jobs.find_one(doc! { "_id": id }).projection(doc! { "reply": 1 }).max_time(UNLIMITED).await?;
        let reply = found.and_then(|found| found.get_binary_generic("reply").ok().cloned());
        let damaged = || Error::internal("a job's reply is damaged");
        reply.map(|reply| DocBuf::at(reply.into()).ok_or_else(damaged)).transpose()
    }

    async fn await_reply(&self, id: ObjectId, mut changes: watch::Receiver<()>) -> Result<DocBuf> {
        loop {
            let _ = tokio::time::timeout(Duration::from_secs(1), changes.changed()).await;
            if let Some(reply) = self.reply_of(id).await? {
                return Ok(reply);
            }
        }
    }

    pub async fn queue(&self) -> Result<Queue> {
        let jobs = self.jobs().clone_with_type::<RawDocumentBuf>();
        let mut rows = jobs.find(doc! { "finished": null }).max_time(UNLIMITED).await?;
        let mut queue = Queue::default();
        while let Some(row) = rows.try_next().await? {
            match read(row) {
                Ok(job) => queue.jobs.push(job),
                Err(job) => queue.unreadable.push(job),
            }
        }
        // Sort here: with a sort by `_id` in the query, mongod might scan the finished jobs too.
        queue.jobs.sort_by_key(|job| job.id);
        queue.unreadable.sort_by_key(|job| job.id);
        Ok(queue)
    }

    /// The unfinished jobs that this proxy can read.
    pub async fn unfinished_jobs(&self) -> Result<Vec<JobRecord>> {
        Ok(self.queue().await?.jobs)
    }

    /// Reads with `linearizable`, since after a failover a majority read may show a finished job as
    /// unfinished.
    pub async fn unfinished_job(&self, id: ObjectId) -> Result<Option<JobRecord>> {
        Ok(self.find_unfinished(id).await?.and_then(Result::ok))
    }

    /// Like [`Catalog::unfinished_job`], but also returns a job that this proxy can't read.
    pub async fn find_unfinished(&self, id: ObjectId) -> Result<Option<Result<JobRecord, UnreadableJob>>> {
        // A job that ran though a transfer had missed it would be queued again, and run twice.
        let find = || async {
            let jobs = self.jobs().clone_with_type::<RawDocumentBuf>();
            let find = jobs.find_one(doc! { "_id": id, "finished": null });
            let find = find.read_concern(ReadConcern::linearizable()).max_time(Duration::from_secs(5));
            Ok(self.backend().hurry(find.into_future()).await?)
        };
        Ok(self.durably(find).await?.map(read))
    }

    pub fn job_changes(&self) -> watch::Receiver<()> {
        self.jobs_changed.subscribe()
    }

    fn jobs(&self) -> mongodb::Collection<JobRecord> {
        self.database().collection("jobs")
    }
}
