//! Reads what a cluster has, other than documents.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};

use super::manifest::{Entry, Layout};
use super::remote::Remote;
use crate::core::error::Code;
use crate::core::plan::Slice;
use crate::core::routing::{Namespace, is_internal, is_scratch};
use crate::core::wire::DocBuf;

/// The collections and views that a backup has, without their indexes.
pub async fn entries(remote: Remote<'_>) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for database in remote.databases().await?.iter().filter(|name| *name == "admin" || !is_internal(name)) {
        let all = remote.collections(database).await?;
        let names = BTreeSet::from_iter(all.iter().map(|(name, _)| name.clone()));
        for (namespace, listed) in all {
            let entry = Entry { namespace, listed, indexes: Vec::new(), contents: None };
            let name = entry.namespace.collection();
            let is_hidden = name.starts_with("system.") || is_scratch(name);
            ensure!(
                names.contains(&entry.source()),
                "the time-series collection {} has no collection of buckets, so this shardgate can't back it up; use \
                 backups of the replica sets, with `shardgate restore-point`",
                entry.namespace
            );
            if !is_hidden || name == "system.js" || entry.is_of_accounts() {
                entries.push(entry);
            }
        }
    }
    Ok(entries)
}

/// Leaves out those that are still being built, which may yet fail.
pub async fn indexes(remote: Remote<'_>, namespace: &Namespace) -> Result<Vec<DocBuf>> {
    let list = raw! { "listIndexes" => namespace.collection(), "includeBuildUUIDs" => true };
    match remote.read(namespace.database(), list).await {
        // The change stream will show that it has been dropped or replaced.
        Err(error) if error.is(Code::NAMESPACE_NOT_FOUND) || error.is(Code::NOT_SUPPORTED_ON_VIEW) => {
            Ok(Vec::new())
        }
        listed => Ok(listed?.into_iter().filter(|index| !index.doc().has("buildUUID")).collect()),
    }
}

/// Divides a collection's shards among up to `most` readers. Gives nothing if one shard has it all.
pub async fn slices(remote: Remote<'_>, namespace: &Namespace, most: usize) -> Result<Vec<Slice>> {
    let find = raw! { "find" => "collections", "filter" => raw! { "_id" => namespace.as_str() } };
    let Some(record) = remote.read("config", find).await?.pop() else { return Ok(Vec::new()) };
    let own = raw! { "$match" => raw! { "uuid" => record.doc().get("uuid") } };
    let pipeline = list![own, raw! { "$group" => raw! { "_id" => "$shard" } }];
    let owners = raw! { "aggregate" => "chunks", "pipeline" => pipeline, "cursor" => raw! {} };
    let count = remote.read("config", owners).await?.len().min(most) as u64;
    let version = record.doc().int("version").unwrap_or(0).unsigned_abs();
    Ok((0..count).filter(|_| count > 1).map(|index| Slice { index, count, version }).collect())
}

pub async fn layout(remote: Remote<'_>) -> Result<Layout> {
    let group = raw! { "$group" => raw! { "_id" => "$uuid", "owners" => raw! { "$addToSet" => "$shard" } } };
    let (shards, databases, collections, tags, settings, owners) = tokio::try_join!(
        remote.config("shards"),
        remote.config("databases"),
        remote.config("collections"),
        remote.config("tags"),
        remote.config("settings"),
        remote.read(
            "config",
            raw! { "aggregate" => "chunks", "pipeline" => list![group], "cursor" => raw! {} }
        ),
    )?;
    let owners =
        BTreeMap::from_iter(owners.iter().map(|own| (own.doc().get("_id").map(|id| id.bytes), own.doc())));
    let with_owners = |record: &DocBuf| {
        let own = owners.get(&record.doc().get("uuid").map(|id| id.bytes));
        record.doc().with("owners", own.and_then(|own| own.get("owners")))
    };
    Ok(Layout {
        shards,
        databases,
        collections: collections.iter().map(with_owners).collect(),
        tags,
        settings,
    })
}
