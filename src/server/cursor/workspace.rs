//! The temporary collections of one command on one shard, and how they go away.
//!
//! Their owner keeps a record on that shard fresh. Any proxy drops the collections of a record that
//! has gone stale, and an owner that can't renew its record stops believing what it reads from them.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bson::Uuid;
use bson::oid::ObjectId;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::cluster::backend::{Backend, Lane};
use crate::cluster::context::Cluster;
use crate::core::command::majority;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{OWN_DATABASE, ShardId, TEMPORARY_PREFIX, starting_with};
use crate::core::wire::{Doc, DocBuf};
use crate::support::clock::Moment;

const RECORDS: &str = "workspaces";
const RENEWAL_PERIOD: Duration = Duration::from_secs(10);
/// How long after a renewal began its owner relies on it.
const TRUSTED: Duration = Duration::from_secs(30);
/// The age, by the shard's clock, at which a record is stale and any proxy may drop its collections.
const STALE_MS: i32 = 60_000;
const CLEANUP_PERIOD: Duration = Duration::from_secs(30);
const CLOSE_WAIT: Duration = Duration::from_secs(5);

/// One command's temporary collections on one shard. Dropping this drops them in the background, and
/// [`Workspace::close`] waits for that.
pub struct Workspace {
    pub shard: ShardId,
    record: Arc<Record>,
    collections: usize,
    pub uuids: HashMap<String, Uuid>,
    in_use: DropGuard,
    removed: CancellationToken,
}

struct Record {
    backend: Arc<Backend>,
    id: String,
    database: String,
    renewed: Mutex<Moment>,
    has_writer: AtomicBool,
}

impl Workspace {
    pub async fn open(cluster: &Cluster, shard: ShardId, database: &str) -> Result<Workspace> {
        let (backend, id) = (cluster.backend(shard)?, ObjectId::new().to_hex());
        let record = Arc::new(Record {
            backend,
            id,
            database: database.to_owned(),
            renewed: Moment::now().into(),
            has_writer: false.into(),
        });
        // `w: 1` is enough: the later majority writes to the collections make this record durable too.
        let update =
            raw! { "$set" => raw! { "database" => database }, "$currentDate" => raw! { "renewed" => true } };
        let insert = raw! { "q" => raw! { "_id" => &record.id }, "u" => update, "upsert" => true };
        update_record(&record.backend, insert, raw! { "w" => 1 }).await?;
        let (unused, removed) = (CancellationToken::new(), CancellationToken::new());
        cluster.spawn(Lane::Errand.carry(record.clone().keep(unused.clone(), removed.clone().drop_guard())));
        Ok(Workspace {
            shard,
            record,
            collections: 0,
            uuids: HashMap::new(),
            in_use: unused.drop_guard(),
            removed,
        })
    }

    /// A name for one more collection.
    pub fn next_name(&mut self) -> String {
        self.collections += 1;
        format!("{}{}", prefix(&self.record.id), self.collections)
    }

    /// Fails if another proxy may have dropped the collections, since a join would take a missing one for
    /// empty.
    pub async fn confirm(&self) -> Result<()> {
        let renewed = *self.record.renewed.lock();
        if Moment::now().since(renewed) < TRUSTED { Ok(()) } else { self.record.renew().await }
    }

    /// Guards an `aggregate` that writes. mongod keeps running it if the proxy goes away, and it would store
    /// wrong results if its input were dropped. So it names its input's UUID, and is killed before any drop.
    pub fn guard_writer(&self, command: Doc) -> DocBuf {
        self.record.has_writer.store(true, Ordering::Relaxed);
        let comment = raw! { "workspace" => &self.record.id, "comment" => command.get("comment") };
        let uuid = command.str("aggregate").and_then(|name| self.uuids.get(name));
        command.with("comment", comment).doc().with("collectionUUID", uuid)
    }

    pub async fn close(self) {
        drop(self.in_use);
        let _ = timeout(CLOSE_WAIT, self.removed.cancelled()).await;
    }
}

impl Record {
    async fn keep(self: Arc<Self>, unused: CancellationToken, _removing: DropGuard) {
        let renewing = async {
            loop {
                sleep(RENEWAL_PERIOD).await;
                // `confirm` tries again, and reports a failure.
                let _ = self.renew().await;
            }
        };
        unused.run_until_cancelled(renewing).await;
        let has_writer = self.has_writer.load(Ordering::Relaxed);
        if let Err(error) = remove(&self.backend, &self.id, &self.database, has_writer).await {
            tracing::warn!(%error, "can't drop temporary collections now; a proxy will drop them later");
        }
    }

    async fn renew(&self) -> Result<()> {
        let began = Moment::now();
        let filter = raw! { "_id" => &self.id, "abandoned" => raw! { "$ne" => true } };
        let renewal = raw! { "q" => filter, "u" => raw! { "$currentDate" => raw! { "renewed" => true } } };
        if !update_record(&self.backend, renewal, majority()).await? {
            let cause =
                "this proxy lost touch with a shard for so long that the query's temporary data was dropped";
            return Err(Error::new(Code::CURSOR_KILLED, format!("{cause}; run the query again")));
        }
        *self.renewed.lock() = began;
        Ok(())
    }
}

/// Drops what crashed proxies have left, for as long as it is polled.
pub async fn drop_abandoned_workspaces(cluster: Arc<Cluster>) {
    loop {
        let shards = cluster.table().shard_ids();
        let drops = shards.iter().map(|shard| timeout(CLEANUP_PERIOD, drop_abandoned_on(&cluster, shard)));
        for error in join_all(drops).await.into_iter().flatten().filter_map(Result::err) {
            tracing::debug!(%error, "can't look for abandoned temporary collections");
        }
        sleep(CLEANUP_PERIOD).await;
    }
}

async fn drop_abandoned_on(cluster: &Cluster, shard: ShardId) -> Result<()> {
    let backend = cluster.backend(shard)?;
    let limit = raw! { "$subtract" => list!["$$NOW", STALE_MS] };
    let stale = raw! { "$expr" => raw! { "$lt" => list!["$renewed", limit] } };
    for record in backend.read(OWN_DATABASE, raw! { "find" => RECORDS, "filter" => &stale }).await? {
        let (Some(id), Some(database)) = (record.doc().str("_id"), record.doc().str("database")) else {
            continue;
        };
        let mark = raw! { "q" => stale.doc().with("_id", id), "u" => raw! { "$set" => raw! { "abandoned" => true } } };
        if update_record(&backend, mark, majority()).await? {
            remove(&backend, id, database, true).await?;
        }
    }
    Ok(())
}

/// Runs an update of the records, and returns whether it matched one.
async fn update_record(backend: &Backend, statement: DocBuf, concern: DocBuf) -> Result<bool> {
    let update = raw! { "update" => RECORDS, "updates" => list![statement], "writeConcern" => concern };
    Ok(backend.run(OWN_DATABASE, update).await?.doc().flag("n"))
}

/// Drops a workspace's collections. Its record is deleted last, so that whatever fails here is tried again.
async fn remove(backend: &Backend, id: &str, database: &str, may_have_writer: bool) -> Result<()> {
    if may_have_writer {
        kill_writer(backend, id).await?;
    }
    let filter = raw! { "name" => starting_with(&prefix(id)) };
    let concern = raw! { "w" => 1 };
    for listed in backend
        .read(database, raw! { "listCollections" => 1, "nameOnly" => true, "filter" => filter })
        .await?
    {
        match backend
            .run(database, raw! { "drop" => listed.doc().get("name"), "writeConcern" => &concern })
            .await
        {
            Err(error) if !error.is(Code::NAMESPACE_NOT_FOUND) => return Err(error),
            _ => {}
        }
    }
    let deletes = list![raw! { "q" => raw! { "_id" => id }, "limit" => 1 }];
    backend
        .run(OWN_DATABASE, raw! { "delete" => RECORDS, "deletes" => deletes, "writeConcern" => concern })
        .await
        .map(drop)
}

async fn kill_writer(backend: &Backend, id: &str) -> Result<()> {
    let primary = backend.primary().await?;
    loop {
        let running =
            primary.operations(raw! { "command.comment.workspace" => id, "active" => true }).await?;
        let Some(operation) = running.first() else { return Ok(()) };
        primary.run("admin", raw! { "killOp" => 1, "op" => operation.doc().get("opid") }).await?;
        sleep(Duration::from_millis(50)).await;
    }
}

fn prefix(id: &str) -> String {
    format!("{TEMPORARY_PREFIX}{id}.")
}
