//! Keeps a snapshot session on one shard, through whichever proxies its reads come.
//!
//! The time that a driver sends back is from one replica set's clock, and means nothing to another.

use super::Caller;
use crate::cluster::context::NOTES;
use crate::core::error::Result;
use crate::core::plan::snapshot_across_shards;
use crate::core::routing::{OWN_DATABASE, ShardId};
use crate::core::wire::{Doc, DocBuf, Value};

/// Call with the reply to a snapshot read outside a transaction, before the client gets it.
pub async fn keep_on_shard(caller: &Caller<'_>, shard: ShardId, reply: Doc<'_>) -> Result<()> {
    let Some(session) = caller.command.session().filter(|_| caller.cluster.table().shards().len() > 1) else {
        return Ok(());
    };
    let id = |time: Value| -> DocBuf {
        raw! { "session" => session, "snapshot" => time }
    };
    let first = caller.cluster.shard(caller.cluster.table().default_shard())?;
    if let Some(time) = caller.command.read_concern.and_then(|concern| concern.get("atClusterTime")) {
        // Without a note the client chose the time itself, for this shard.
        let notes = first
            .backend
            .read(OWN_DATABASE, raw! { "find" => NOTES, "filter" => raw! { "_id" => id(time) } })
            .await?;
        let is_here = notes.iter().all(|note| note.doc().int("shard") == Some(shard.0.into()));
        return if is_here { Ok(()) } else { Err(snapshot_across_shards()) };
    }
    let Some(time) = reply.doc("cursor").unwrap_or(reply).get("atClusterTime") else { return Ok(()) };
    let note = raw! { "shard" => i32::from(shard.0), "made" => bson::DateTime::now() };
    let updates = list![raw! { "q" => raw! { "_id" => id(time) }, "u" => note, "upsert" => true }];
    first
        .with_workspace()
        .await?
        .run(OWN_DATABASE, raw! { "update" => NOTES, "updates" => updates })
        .await
        .map(drop)
}
