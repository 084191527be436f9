//! The queue of jobs. Any proxy adds to it, and the leader works it off.

use std::time::Duration;

use bson::doc;
use bson::oid::ObjectId;
use futures_util::TryStreamExt;
use mongodb::options::ReadConcern;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::Catalog;
use crate::error::{Error, Result};
use crate::routing::records::Bounds;
use crate::routing::{Namespace, ShardId};
use crate::wire::DocBuf;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobRecord {
    #[serde(rename = "_id")]
    pub id: ObjectId,
    /// Jobs whose scopes overlap run one after another.
    pub scope: Namespace,
    pub task: Task,
    pub started: bool,
    /// An operator wants this move to end where it began.
    pub cancelled: bool,
    /// The command's reply as BSON, once the job has finished.
    pub reply: Option<bson::Binary>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Task {
    AddShard {
        seed: String,
        name: Option<String>,
    },
    /// Lists a database in the catalog.
    PlaceDatabase {
        primary: Option<ShardId>,
    },
    /// Unlists a dropped database.
    ForgetDatabase {},
    Shard(ShardSpec),
    Split {
        uuid: bson::Uuid,
        at: DocBuf,
    },
    Move(MoveSpec),
    /// Lets a blocked sweep go on, and delete what was written until `accepted`.
    ResumeDelete {
        range: ObjectId,
        accepted: bson::Timestamp,
    },
    Drop {
        /// The client's `collectionUUID`.
        uuid: Option<bson::Uuid>,
    },
    Rename {
        to: Namespace,
        command: DocBuf,
    },
    /// An index command or `collMod`, for every shard of a collection.
    Alter {
        command: DocBuf,
    },
    /// A command that makes, changes or drops a view beside sharded collections.
    View {
        command: DocBuf,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShardSpec {
    pub key: DocBuf,
    pub unique: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MoveSpec {
    pub uuid: bson::Uuid,
    pub bounds: Bounds,
    pub to: ShardId,
}

impl Catalog {
    /// Queues a job and waits for its reply. The job goes on if the caller goes away.
    pub async fn run_job(&self, scope: Namespace, task: Task) -> Result<DocBuf> {
        let changes = self.job_changes();
        let job =
            JobRecord { id: ObjectId::new(), scope, task, started: false, cancelled: false, reply: None };
        self.jobs().insert_one(&job).await?;
        self.reply_of(job.id, changes).await
    }

    /// Waits for the move's reply. `None` if there is no such move, or it has ended.
    pub async fn cancel_move(&self, id: ObjectId) -> Result<Option<DocBuf>> {
        let changes = self.job_changes();
        let unfinished = doc! { "_id": id, "task.move": { "$exists": true }, "finished": null };
        match self.jobs().update_one(unfinished, doc! { "$set": { "cancelled": true } }).await?.matched_count
        {
            0 => Ok(None),
            _ => self.reply_of(id, changes).await.map(Some),
        }
    }

    async fn reply_of(&self, id: ObjectId, mut changes: watch::Receiver<()>) -> Result<DocBuf> {
        loop {
            let _ = tokio::time::timeout(Duration::from_secs(1), changes.changed()).await;
            let found = self.jobs().find_one(doc! { "_id": id }).await?;
            if let Some(reply) = found.and_then(|found| found.reply) {
                return DocBuf::at(reply.bytes.into())
                    .ok_or_else(|| Error::internal("a job's reply is damaged"));
            }
        }
    }

    pub async fn unfinished_jobs(&self) -> Result<Vec<JobRecord>> {
        let jobs = self.jobs().find(doc! { "finished": null }).sort(doc! { "_id": 1 }).await?;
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
        self.database.collection("jobs")
    }
}
