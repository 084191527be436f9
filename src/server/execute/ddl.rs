//! A client's side of the jobs that change collections, indexes and views.

use futures_util::future::{join_all, try_join_all};

use crate::cluster::backend::ControlSession;
use crate::cluster::session::{Caller, Purpose};
use crate::core::command::{CommandId, generic};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::records::ShardCopyRecord;
use crate::core::routing::{Collection, Namespace, OWN_DATABASE, ShardSet, TEMPORARY_PREFIX, Table};
use crate::core::task::Task;
use crate::core::wire::{Doc, DocBuf};
use crate::server::admin;

/// Runs a DDL job for a client. Returns `None` if the collection stopped being sharded while the job waited,
/// in which case the caller plans the command again.
pub async fn run_job(
    caller: &Caller<'_>,
    table: &Table,
    scope: Namespace,
    task: Task,
) -> Result<Option<DocBuf>> {
    let collection = table.collection(&scope);
    let mut shards = collection.map(|collection| collection.needed_copies()).unwrap_or_default();
    shards.insert(table.primary(scope.database()));
    if let Task::Alter { command } = &task
        && caller.command.is_strict()
    {
        caller.in_time(check_strictness(caller, table, command.doc())).await?;
    }
    let existing = match (&task, collection) {
        (Task::Alter { command }, Some(collection)) if caller.command.id == CommandId::CreateIndexes => {
            caller.in_time(existing_indexes(caller, collection, command.doc())).await?
        }
        _ => None,
    };
    let reply = match existing {
        Some(reply) => reply,
        None => {
            caller.note_effect();
            caller.in_time(admin::run_job(caller.cluster, scope, task)).await?
        }
    };
    if !reply.doc().flag("ok") {
        return Ok((reply.doc().int("code") != Some(Code::STALE_ROUTING.0.into())).then_some(reply));
    }
    Ok(Some(reply.doc().with("writeConcernError", concern_error(caller, &shards).await)))
}

/// Fails if a change of indexes or options leaves the Stable API, since its job can't be strict.
///
/// A shard judges the command where it can have no effect: in a transaction that is never committed,
/// or on a collection that doesn't exist.
async fn check_strictness(caller: &Caller<'_>, table: &Table, command: Doc<'_>) -> Result<()> {
    let (name, database) = (caller.command.name, caller.command.database);
    let (backend, absent) =
        (caller.cluster.backend(table.primary(database))?, format!("{TEMPORARY_PREFIX}absent"));
    let judge = |result: Result<DocBuf>| match result {
        Err(error) if error.is(Code::API_STRICT) || !error.is_from_shard() || error.is_shed() => Err(error),
        _ => Ok(()),
    };
    if caller.command.id == CommandId::CreateIndexes {
        return judge(ControlSession::new(backend).run(database, command.to_buf(), &[]).await);
    }
    judge(backend.run(database, command.with(name, &absent)).await)?;
    // mongod reads a validator only once it has found the collection.
    let Some(validator) = command.doc("validator") else { return Ok(()) };
    let find = raw! { "find" => absent, "filter" => validator, "apiVersion" => command.get("apiVersion"), "apiStrict" => true };
    judge(backend.run(database, find).await)
}

/// The reply to a `createIndexes` that has nothing to build, which needn't queue behind a move.
///
/// In a transaction, mongod compares the indexes as it always does, but refuses to build any.
async fn existing_indexes(
    caller: &Caller<'_>,
    collection: &Collection,
    command: Doc<'_>,
) -> Result<Option<DocBuf>> {
    let shard_copies = &collection.record.shard_copies;
    if command.get("collectionUUID").is_some_and(|uuid| uuid.as_uuid() != Some(shard_copies[0].uuid)) {
        return Ok(None);
    }
    let command = command.without(&generic::STABLE_API).finish();
    let try_out = async |shard_copy: &ShardCopyRecord| {
        let mut session = ControlSession::new(caller.cluster.backend(shard_copy.shard)?);
        let command = command.doc().with("collectionUUID", shard_copy.uuid);
        let reply = session.run(collection.namespace().database(), command, &[]).await;
        session.abort().await;
        reply
    };
    let needed = collection.needed_copies();
    let trials = Vec::from_iter(shard_copies.iter().filter(|shard_copy| needed.contains(shard_copy.shard)));
    let replies: Result<Vec<DocBuf>> = join_all(trials.into_iter().map(try_out)).await.into_iter().collect();
    let reply = match replies {
        Ok(replies) => replies.into_iter().next().filter(|reply| reply.doc().has("note")),
        Err(error) if error.is(Code::INDEX_OPTIONS_CONFLICT) || error.is(Code::INDEX_KEY_CONFLICT) => {
            Some(error.to_reply())
        }
        Err(error) if error.is_from_shard() => None,
        Err(error) => return Err(error),
    };
    Ok(reply.map(|reply| reply.doc().without(&["$clusterTime", "operationTime"]).finish()))
}

/// Jobs write with majority concern. A client that asks for more waits for it on a write that
/// changes nothing.
async fn concern_error(caller: &Caller<'_>, shards: &ShardSet) -> Option<DocBuf> {
    let concern = caller.command.write_concern?;
    concern.get("w").filter(|w| w.as_str() != Some("majority") && !matches!(w.as_int(), Some(0 | 1)))?;
    let nothing = list![raw! { "q" => raw! { "_id" => raw! { "$in" => list![] } }, "limit" => 1 }];
    let command = raw! { "delete" => "scratch", "deletes" => nothing, "writeConcern" => concern, "$db" => OWN_DATABASE };
    let wait = async |shard| {
        let reply = caller.elevated().ask(shard, command.doc(), Purpose::Look).await?;
        reply.doc().doc("writeConcernError").map_or(Ok(()), |error| Err(Error::from_shard(error.to_buf())))
    };
    let error = try_join_all(shards.iter().map(wait)).await.err()?;
    Some(error.to_reply().doc().without(&["ok", "errorLabels", "$clusterTime", "operationTime"]).finish())
}
