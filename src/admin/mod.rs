//! The sharding commands. They check what they can at once, and leave the changes to jobs.

mod chunks;
mod moves;

use std::sync::Arc;

use crate::catalog::{ShardSpec, Task};
use crate::command::{Command, mistyped};
use crate::error::{Code, Error, Result};
use crate::fence::Fence;
use crate::key::KeyPattern;
use crate::routing::{Namespace, OWN_DATABASE, Table};
use crate::wire::{DocBuf, List};

pub async fn run(fence: &Arc<Fence>, command: &Command<'_>) -> Result<DocBuf> {
    if command.database != "admin" {
        return Err(Error::new(
            Code::UNAUTHORIZED,
            format!("{} may only be run against the admin database", command.name),
        ));
    }
    match command.name {
        "checkCluster" => return crate::audit::run(fence, command).await,
        "listMoves" => return moves::list(fence).await,
        _ => {}
    }
    // What another proxy has just reported done must be seen here.
    let table = fence.reload().await?;
    match command.name {
        "addShard" | "addshard" => {
            let name = command
                .body
                .get("name")
                .map(|name| name.as_str().map(str::to_owned).ok_or_else(|| mistyped("name")));
            let task = Task::AddShard { seed: subject(command)?.to_owned(), name: name.transpose()? };
            run_job(fence, Namespace::of_database(OWN_DATABASE), task).await
        }
        "listShards" | "listshards" => {
            let shards = table
                .shards()
                .iter()
                .map(|shard| raw! { "_id" => &shard.name, "host" => &shard.host, "state" => shard.state });
            Ok(raw! { "shards" => shards.collect::<List>(), "ok" => 1.0 })
        }
        "enableSharding" | "enablesharding" => enable_sharding(fence, command, &table).await,
        "shardCollection" | "shardcollection" => shard_collection(fence, command).await,
        "split" => chunks::split(fence, command, &table).await,
        "moveChunk" | "movechunk" => chunks::move_chunk(fence, command, &table).await,
        "cancelMove" => moves::cancel(fence, command).await,
        "resumeDelete" => moves::resume_delete(fence, command, &table).await,
        "balancerStart" | "balancerStop" => {
            fence.catalog.set_balancer(command.name == "balancerStart").await.and(Ok(raw! { "ok" => 1.0 }))
        }
        "balancerStatus" => {
            let mode = if fence.catalog.is_balancer_on().await? { "full" } else { "off" };
            Ok(raw! { "mode" => mode, "inBalancerRound" => false, "numBalancerRounds" => 0i64, "ok" => 1.0 })
        }
        "flushRouterConfig" | "flushrouterconfig" => Ok(raw! { "flushed" => true, "ok" => 1.0 }),
        name => Err(Error::new(Code::COMMAND_NOT_FOUND, format!("no such command: '{name}'"))),
    }
}

/// The job's reply, once this proxy routes by what the job did.
pub async fn run_job(fence: &Arc<Fence>, scope: Namespace, task: Task) -> Result<DocBuf> {
    let reply = fence.catalog.run_job(scope, task).await?;
    fence.reload().await.and(Ok(reply))
}

async fn enable_sharding(fence: &Arc<Fence>, command: &Command<'_>, table: &Table) -> Result<DocBuf> {
    let database = subject(command)?;
    Namespace::check_database(database)?;
    check_user_database(database)?;
    let primary = command
        .body
        .get("primaryShard")
        .map(|name| table.shard_named(name.as_str().ok_or_else(|| mistyped("primaryShard"))?));
    run_job(fence, Namespace::of_database(database), Task::PlaceDatabase { primary: primary.transpose()? })
        .await
}

async fn shard_collection(fence: &Arc<Fence>, command: &Command<'_>) -> Result<DocBuf> {
    let (namespace, body) = (Namespace::parse(subject(command)?)?, command.body);
    check_user_database(namespace.database())?;
    if namespace.collection().starts_with("system.") {
        return Err(Error::new(
            Code::ILLEGAL_OPERATION,
            format!("{namespace} belongs to mongod, and can't be sharded"),
        ));
    }
    let key = body.get("key").ok_or_else(|| {
        Error::new(Code(40414, "IDLFailedToParse"), "shardCollection needs the field 'key'")
    })?;
    let key = key.as_doc().ok_or_else(|| mistyped("key"))?;
    let pattern = KeyPattern::parse(key).map_err(|error| Error::new(Code::BAD_VALUE, error.to_string()))?;
    let unique = body.flag("unique");
    if unique && pattern.is_hashed() {
        return Err(Error::new(
            Code::INVALID_OPTIONS,
            "a hashed key can't be unique; add a unique index on the field itself",
        ));
    }
    if body
        .doc("collation")
        .is_some_and(|collation| !collation.is_empty() && collation.str("locale") != Some("simple"))
    {
        return Err(Error::new(
            Code::BAD_VALUE,
            "shard keys are compared as bytes; give the collation {locale: \"simple\"} or none",
        ));
    }
    if let Some(option) = ["timeseries", "presplitHashedZones"].into_iter().find(|option| body.flag(option)) {
        return Err(Error::unsupported(format!(
            "the option {option} of shardCollection is not supported; leave it out"
        )));
    }
    run_job(fence, namespace, Task::Shard(ShardSpec { key: key.to_buf(), unique })).await
}

fn check_user_database(database: &str) -> Result<()> {
    if ["admin", "config", "local", OWN_DATABASE].contains(&database) {
        return Err(Error::new(
            Code::ILLEGAL_OPERATION,
            format!("the database {database} can't be sharded; use one of your own"),
        ));
    }
    Ok(())
}

fn subject<'a>(command: &Command<'a>) -> Result<&'a str> {
    command.subject.as_str().ok_or_else(|| mistyped(command.name))
}
