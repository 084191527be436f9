//! Saves what a direct client wrote to a collection between a job's last look at it and the drop or the swap
//! that followed. No critical section stops such a client, and by now only the oplog has its writes.

use std::collections::BTreeMap;

use bson::Uuid;
use bson::oid::ObjectId;

use super::changes::{Changes, Operation, Written};
use crate::cluster::backend::Backend;
use crate::cluster::catalog::Origin;
use crate::cluster::context::Cluster;
use crate::core::command::majority;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Namespace, OWN_DATABASE, ShardId};
use crate::core::wire::{Doc, DocBuf, Timestamp, ValueBuf};

/// The drops on a shard whose last writes have yet to be saved.
pub const DROPS: &str = "drops";

/// It fails only for a cause that may pass, since its job can't go back.
pub async fn save_last_writes(
    cluster: &Cluster,
    namespace: &Namespace,
    shard: ShardId,
    since: Timestamp,
) -> Result<()> {
    let (backend, mut writes) = (cluster.backend(shard)?, Vec::new());
    let changes = Changes::since(backend.clone(), namespace.clone(), since).with_contents();
    unless_lost(cluster, namespace, &backend, read(changes, &mut writes).await).await?;
    writes.retain(|written| written.time > since);
    let last: BTreeMap<&ValueBuf, usize> = writes.iter().map(|written| &written.id).zip(0..).collect();
    let entries = writes.iter().zip(0..).map(|(written, at)| entry(written, last[&written.id] == at));
    cluster.catalog.save(namespace, &backend.name, &Vec::from_iter(entries)).await
}

/// Gives back an error of reading the oplog if another try may succeed, and otherwise reports it.
pub async fn unless_lost(
    cluster: &Cluster,
    namespace: &Namespace,
    shard: &Backend,
    read: Result<()>,
) -> Result<()> {
    let may_pass = [Code::INTERRUPTED, Code::CURSOR_NOT_FOUND, Code::CURSOR_KILLED];
    match read {
        Err(error) if !error.is_transient() && !may_pass.iter().any(|&code| error.is(code)) => {
            let reason =
                format!("{} can't show what was last written there around the proxy: {error}", shard.name);
            tracing::error!(%namespace, "{reason}");
            cluster.catalog.log_decision("savedDocuments.error", namespace, &reason).await
        }
        read => read,
    }
}

/// Stores the shard's time ahead of a drop, and gives it. After a crash, that of the first attempt stands.
pub async fn announce_drop(
    backend: &Backend,
    job: ObjectId,
    namespace: &Namespace,
    uuid: Uuid,
) -> Result<Timestamp> {
    let fields = raw! { "ns" => namespace.as_str(), "since" => backend.latest_time().await? };
    let command = raw! {
        "findAndModify" => DROPS, "query" => note_of(job, uuid), "update" => raw! { "$setOnInsert" => fields },
        "upsert" => true, "new" => true, "writeConcern" => majority(),
    };
    let reply = backend.run(OWN_DATABASE, command).await?;
    let since = reply.doc().doc("value").and_then(|note| note.get("since")?.as_timestamp());
    since.ok_or_else(|| Error::internal("the note of a drop has no time"))
}

pub async fn forget_drop(backend: &Backend, job: ObjectId, uuid: Uuid) -> Result<()> {
    let deletes = list![raw! { "q" => note_of(job, uuid), "limit" => 1 }];
    let command = raw! { "delete" => DROPS, "deletes" => deletes, "writeConcern" => majority() };
    backend.run(OWN_DATABASE, command).await.map(drop)
}

/// The drops that a job has announced and not forgotten.
pub async fn announced_drops(backend: &Backend, job: ObjectId) -> Result<Vec<(Namespace, Uuid)>> {
    let parse =
        |note: Doc| Some((Namespace::parse(note.str("ns")?).ok()?, note.doc("_id")?.get("uuid")?.as_uuid()?));
    let find = raw! { "find" => DROPS, "filter" => raw! { "_id.job" => job }, "hint" => "_id_" };
    Ok(backend.read(OWN_DATABASE, find).await?.iter().filter_map(|note| parse(note.doc())).collect())
}

/// A note that an ended job has left must not lend its time to a later drop.
fn note_of(job: ObjectId, uuid: Uuid) -> DocBuf {
    raw! { "_id" => raw! { "job" => job, "uuid" => uuid } }
}

/// Reads up to the drop or the swap. Later writes went to the collection that has the name now.
async fn read(mut changes: Changes, writes: &mut Vec<Written>) -> Result<()> {
    changes.mark().await?;
    loop {
        let events = changes.read().await?;
        let is_earlier = |written: &Written| events.replaced.is_none_or(|end| written.time < end);
        writes.extend(events.documents.into_iter().filter(is_earlier));
        if events.replaced.is_some() || events.has_marker {
            return Ok(());
        }
    }
}

/// An inserted document that was written again is not to be put back as it was.
pub fn entry(written: &Written, is_last: bool) -> (Origin, DocBuf) {
    let event = written.event.clone().unwrap_or_default();
    let change = raw! { "_id" => &written.id, "clusterTime" => written.time };
    match (written.operation, event.doc().doc("fullDocument")) {
        (Operation::Insert, Some(document)) if is_last => (Origin::Inserted, event.share(document)),
        (_, Some(document)) => (Origin::Updated, event.share(document)),
        (Operation::Delete, None) => (Origin::Deleted, change),
        (_, None) => {
            (Origin::Change, change.doc().with("updateDescription", event.doc().get("updateDescription")))
        }
    }
}
