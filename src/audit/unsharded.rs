//! Finds documents of unsharded collections away from their database's primary shard, where no
//! request looks for them.

use std::sync::Arc;

use futures_util::future::try_join_all;

use super::calm::Calm;
use super::finding::{Finding, Report};
use super::{Audit, is_internal};
use crate::backend::Backend;
use crate::error::Result;
use crate::fence::Fence;
use crate::jobs::Listed;
use crate::routing::{Namespace, ShardId, TEMPORARY_PREFIX, Table};
use crate::shell::{self, DURABLE, EXACT};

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
        audit.fence.backend(shard)?.run("admin", command).await
    };
    let replies = try_join_all(table.shard_ids().iter().map(list)).await?;
    let listed = replies.iter().flat_map(|reply| reply.doc().array("databases").docs());
    let names = listed.filter_map(|database| database.str("name")).filter(|name| !is_internal(name));
    Ok(names.filter(|&name| Some(name) > after.map(Namespace::as_str)).min().map(Namespace::of_database))
}

pub async fn check(
    audit: &Audit<'_>,
    table: &Table,
    database: &Namespace,
    report: &mut Report,
) -> Result<()> {
    let scope = audit.scope.as_ref().unwrap_or(database);
    for shard in table.shards().iter().map(|shard| shard.number) {
        if shard == table.primary(database.as_str()) {
            continue;
        }
        for namespace in names(&*audit.fence.backend(shard)?, scope).await? {
            // mongod makes collections of its own wherever a profiler or an aggregation runs.
            let name = namespace.collection();
            let is_own =
                ["system.", "tmp.agg_out.", TEMPORARY_PREFIX].iter().any(|own| name.starts_with(own));
            if !is_own && table.collection(&namespace).is_none() {
                confirm(audit.fence, &namespace, shard, report).await?;
            }
        }
    }
    Ok(())
}

/// What a shard has within `scope`, views included.
pub async fn names(backend: &Backend, scope: &Namespace) -> Result<Vec<Namespace>> {
    let filter = raw! { "name" => (!scope.is_database()).then(|| scope.collection()) };
    let list = raw! { "listCollections" => 1, "nameOnly" => true, "filter" => filter };
    let listed = backend.read(scope.database(), list).await?;
    let names = listed.iter().filter_map(|entry| entry.doc().str("name"));
    Ok(names.map(|name| Namespace::new(scope.database(), name)).collect())
}

async fn confirm(
    fence: &Arc<Fence>,
    namespace: &Namespace,
    shard: ShardId,
    report: &mut Report,
) -> Result<()> {
    let backend = fence.backend(shard)?;
    let mut calm = Calm::for_documents(fence, namespace);
    while let Some(table) = calm.next().await? {
        let primary = table.primary(namespace.database());
        if table.collection(namespace).is_some()
            || primary == shard
            || !has_documents(&backend, namespace).await?
        {
            return Ok(());
        }
        if calm.has_lasted(&table).await? {
            report.findings.push(finding(
                &backend,
                namespace,
                table.shard_name(shard),
                table.shard_name(primary),
            ));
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

fn finding(backend: &Backend, namespace: &Namespace, shard: &str, primary: &str) -> Finding {
    let (source, target) = (shell::collection_on(backend, namespace), shell::through_proxy(namespace));
    Finding {
        kind: "stray-collection",
        namespace: namespace.clone(),
        shards: vec![shard.to_owned()],
        problem: format!("it isn't sharded and lives on {primary}, but {shard} has documents under its name"),
        advice: format!(
            "Insert them through the proxy, and delete each on {shard}; this stops at an _id that {primary} has. \
             If they aren't wanted, drop the collection on {shard} instead"
        ),
        commands: vec![format!(
            "stray = {source}; stray.find({{}}, {{}}, {EXACT}).forEach(document => \
             {target}.insertOne(document, {DURABLE}) && stray.deleteOne({{_id: {{$eq: document._id}}}}))"
        )],
    }
}
