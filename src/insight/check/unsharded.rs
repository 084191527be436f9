//! Finds documents of unsharded collections away from their database's primary shard, where no
//! request looks for them.

use std::sync::Arc;

use futures_util::future::try_join_all;

use super::calm::Calm;
use super::finding::{Finding, Report, repair_command};
use super::repair::Hidden;
use super::scan::above;
use super::{Audit, is_internal};
use crate::cluster::backend::Backend;
use crate::cluster::catalog::Origin;
use crate::cluster::context::Cluster;
use crate::cluster::jobs::{Listed, size_of};
use crate::core::error::Result;
use crate::core::routing::{Namespace, ShardId, Table, is_scratch};
use crate::core::wire::{DocBuf, ValueBuf};

const PAGE_DOCUMENTS: i64 = 500;

/// The first database after `after` that any shard has.
pub async fn next_database(
    audit: &Audit<'_>,
    table: &Table,
    after: Option<&Namespace>,
) -> Result<Option<Namespace>> {
    if let Some(scope) = &audit.scope {
        return Ok(after.is_none().then(|| Namespace::of_database(scope.database())));
    }
    let list = async |shard| {
        let command = raw! { "listDatabases" => 1, "nameOnly" => true };
        audit.cluster.backend(shard)?.run("admin", command).await
    };
    let replies = try_join_all(table.shard_ids().iter().map(list)).await?;
    let listed = replies.iter().flat_map(|reply| reply.doc().array("databases").docs());
    let names = listed.filter_map(|database| database.str("name")).filter(|name| !is_internal(name));
    Ok(names.filter(|&name| Some(name) > after.map(Namespace::as_str)).min().map(Namespace::of_database))
}

/// Each unlisted collection of a database that a shard other than its primary one has, in order.
pub async fn misplaced_ones(
    audit: &Audit<'_>,
    table: &Table,
    database: &str,
) -> Result<Vec<(Namespace, ShardId)>> {
    let (scope, mut misplaced_ones) =
        (audit.scope.clone().unwrap_or(Namespace::of_database(database)), Vec::new());
    for shard in table.shard_ids().iter().filter(|&shard| shard != table.primary(database)) {
        for namespace in names(&*audit.cluster.backend(shard)?, &scope).await? {
            if can_be_misplaced(&namespace) && table.collection(&namespace).is_none() {
                misplaced_ones.push((namespace, shard));
            }
        }
    }
    misplaced_ones.sort();
    Ok(misplaced_ones)
}

/// mongod makes collections of its own wherever a profiler or an aggregation runs, and so does the proxy.
pub fn can_be_misplaced(namespace: &Namespace) -> bool {
    let name = namespace.collection();
    !is_internal(namespace.database()) && !name.starts_with("system.") && !is_scratch(name)
}

/// The next documents of a misplaced collection, for a repair. A collection that can't be repaired is
/// reported.
pub async fn page(
    cluster: &Arc<Cluster>,
    (namespace, shard): (&Namespace, ShardId),
    after: Option<&ValueBuf>,
    report: &mut Report,
) -> Result<Vec<Hidden>> {
    let backend = cluster.backend(shard)?;
    if Listed::read(&backend, namespace).await?.is_none_or(|listed| listed.immovability().is_some())
        || !is_on_primary(cluster, namespace).await?
    {
        return confirm(cluster, namespace, shard, report).await.and(Ok(Vec::new()));
    }
    let find = raw! {
        "find" => namespace.collection(), "filter" => above(after), "sort" => raw! { "_id" => 1 },
        "projection" => raw! { "_id" => 1 }, "batchSize" => PAGE_DOCUMENTS, "singleBatch" => true,
    };
    let hidden = |found: &DocBuf| {
        Some(Hidden { shard, id: found.doc().get("_id")?.to_buf(), origin: Origin::Misplaced, finding: None })
    };
    Ok(backend.read(namespace.database(), find).await?.iter().filter_map(hidden).collect())
}

/// Whether the collection exists on its database's primary shard. If not, the one on another shard may belong
/// to an application that rightly uses that shard directly.
async fn is_on_primary(cluster: &Cluster, namespace: &Namespace) -> Result<bool> {
    let primary = cluster.backend(cluster.table().primary(namespace.database()))?;
    Ok(Listed::read(&primary, namespace).await?.is_some())
}

/// What a shard has within `scope`, views included.
pub async fn names(backend: &Backend, scope: &Namespace) -> Result<Vec<Namespace>> {
    let filter = raw! { "name" => (!scope.is_database()).then(|| scope.collection()) };
    let list = raw! { "listCollections" => 1, "nameOnly" => true, "filter" => filter };
    let listed = backend.read(scope.database(), list).await?;
    let names = listed.iter().filter_map(|entry| entry.doc().str("name"));
    Ok(names.map(|name| Namespace::new(scope.database(), name)).collect())
}

pub async fn confirm(
    cluster: &Arc<Cluster>,
    namespace: &Namespace,
    shard: ShardId,
    report: &mut Report,
) -> Result<()> {
    let backend = cluster.backend(shard)?;
    let mut calm = Calm::for_documents(cluster, namespace);
    while let Some(table) = calm.next().await? {
        let primary = table.primary(namespace.database());
        if table.collection(namespace).is_some()
            || primary == shard
            || !has_documents(&backend, namespace).await?
        {
            return Ok(());
        }
        if calm.has_lasted(&table).await? {
            let (shard, primary) = (table.shard_name(shard), table.shard_name(primary));
            let mut finding = finding(&backend, namespace, shard, primary).await?;
            if !is_on_primary(cluster, namespace).await? {
                finding.advice = format!(
                    "A repair leaves it, since it may belong to an application that uses {shard} itself. To bring it \
                     into the cluster, stop that application, and create the collection and its indexes through a proxy first"
                );
            }
            report.findings.push(finding);
            return Ok(());
        }
    }
    report.give_up(namespace, "a copy on another shard");
    Ok(())
}

/// An empty collection hides nothing, and a move that failed early may leave one.
async fn has_documents(backend: &Backend, namespace: &Namespace) -> Result<bool> {
    if Listed::read(backend, namespace).await?.is_none_or(|listed| listed.kind() == "view") {
        return Ok(false);
    }
    let find = raw! {
        "find" => namespace.collection(), "limit" => 1, "projection" => raw! { "_id" => 1 },
        "readConcern" => raw! { "level" => "linearizable" },
    };
    Ok(!backend.read(namespace.database(), find).await?.is_empty())
}

async fn finding(backend: &Backend, namespace: &Namespace, shard: &str, primary: &str) -> Result<Finding> {
    let (documents, advice) = match Listed::existing(backend, namespace).await?.immovability() {
        Some(what) => (
            "documents".to_owned(),
            format!(
                "No repair can move them, since the collection is {what}. Dump it on {shard}, and restore it through a proxy"
            ),
        ),
        None => {
            let count = size_of(backend, namespace).await?.documents.max(1);
            (
                format!("{count} document{}", if count == 1 { "" } else { "s" }),
                format!("Run {}", repair_command(namespace)),
            )
        }
    };
    Ok(Finding {
        kind: "stray-collection",
        namespace: namespace.clone(),
        shards: vec![shard.to_owned()],
        problem: format!(
            "it isn't sharded and lives on {primary}, but {shard} has {documents} under its name"
        ),
        advice,
        commands: Vec::new(),
    })
}
