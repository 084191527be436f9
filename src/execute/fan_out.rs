//! Commands that go to several shards at once.

use std::collections::BTreeMap;

use futures_util::future::join_all;

use crate::error::{Error, Result};
use crate::routing::{OWN_DATABASE, ShardId, ShardSet};
use crate::session::{Caller, Purpose};
use crate::wire::{Builder, Doc, DocBuf, List};

async fn ask_each(
    caller: &Caller<'_>,
    shards: &ShardSet,
    purpose: Purpose<'_>,
) -> Result<Vec<(ShardId, DocBuf)>> {
    let ask = async |shard| Ok((shard, caller.ask(shard, caller.command.body, purpose).await?));
    join_all(shards.iter().map(ask)).await.into_iter().collect()
}

/// Each shard's reply to its own command, or the first failure once all have answered.
pub async fn ask_parts(caller: &Caller<'_>, parts: &[(ShardId, DocBuf)]) -> Result<Vec<DocBuf>> {
    join_all(parts.iter().map(|(shard, body)| caller.ask(*shard, body.doc(), Purpose::Read)))
        .await
        .into_iter()
        .collect()
}

pub async fn broadcast(caller: &Caller<'_>, shards: &ShardSet) -> Result<DocBuf> {
    let replies = ask_each(caller, shards, Purpose::Release).await?;
    replies.into_iter().next().map(|(_, reply)| reply).ok_or_else(|| Error::internal("there is no shard"))
}

pub async fn list_databases(caller: &Caller<'_>, shards: &ShardSet) -> Result<DocBuf> {
    let table = caller.fence.table();
    let replies = ask_each(caller, shards, Purpose::Read).await?;
    let mut databases: BTreeMap<&str, Vec<(ShardId, Doc)>> = BTreeMap::new();
    for (shard, reply) in &replies {
        for database in reply.doc().array("databases").docs() {
            let name = database.str("name").unwrap_or_default();
            let is_served = table.primary(name) == *shard
                || table.collections_in(name).any(|own| own.home(*shard).is_some());
            if is_served && name != OWN_DATABASE && name != "local" {
                databases.entry(name).or_default().push((*shard, database));
            }
        }
    }
    if caller.command.body.flag("nameOnly") {
        return Ok(
            raw! { "databases" => databases.keys().map(|name| raw! { "name" => name }).collect::<List>(), "ok" => 1.0 },
        );
    }
    let size =
        |parts: &[(ShardId, Doc)]| parts.iter().filter_map(|(_, part)| part.int("sizeOnDisk")).sum::<i64>();
    let rows = databases.iter().map(|(name, parts)| {
        let mut sizes = Builder::new();
        for (shard, part) in parts {
            sizes.put(table.shard_name(*shard), part.get("sizeOnDisk"));
        }
        let is_empty = parts.iter().all(|(_, part)| part.flag("empty"));
        raw! { "name" => name, "sizeOnDisk" => size(parts), "empty" => is_empty, "shards" => sizes.finish() }
    });
    let total: i64 = databases.values().map(|parts| size(parts)).sum();
    Ok(
        raw! { "databases" => rows.collect::<List>(), "totalSize" => total, "totalSizeMb" => total >> 20, "ok" => 1.0 },
    )
}
