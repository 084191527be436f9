//! The catalog's collections, with their indexes and rules.

use std::time::Duration;

use super::saved::SAVED;
use super::{ORDERING_POINTS_KEPT, TRAFFIC_KEPT, settings};
use crate::cluster::backend::Backend;
use crate::core::command::majority;
use crate::core::error::{Code, Result};
use crate::core::routing::OWN_DATABASE;
use crate::core::wire::{DocBuf, List};

const HOUR: Duration = Duration::from_secs(3600);
const LOGS_KEPT: Duration = Duration::from_secs(30 * 24 * 3600);
const MOVES_VIEW: &str = "migrationCoordinators";
/// This collection is created last, so if it exists, all do. A catalog of format 1 lacks it.
const LAST: &str = "ages";

/// Creates the collections and indexes that are missing. Several proxies may do so at once.
pub async fn create_collections(backend: &Backend) -> Result<()> {
    let last = raw! { "listCollections" => 1, "filter" => raw! { "name" => LAST } };
    if !backend.read(OWN_DATABASE, last).await?.is_empty() {
        return Ok(());
    }
    let index = |field: &str, kept: Option<Duration>| {
        let seconds = kept.map(|kept| kept.as_secs() as i64);
        raw! { "key" => raw! { field => 1 }, "name" => field, "expireAfterSeconds" => seconds }
    };
    let by_name = raw! { "key" => raw! { "ns" => 1, "at" => 1 }, "name" => "ns" };
    for (name, indexes) in [
        ("chunks", list![index("version", None), index("uuid", None)]),
        ("databases", list![index("version", None)]),
        ("collections", list![index("revision", None), index("uuid", None)]),
        ("tags", list![index("version", None)]),
        ("removals", list![index("version", None)]),
        ("sessions", list![index("version", None)]),
        ("retries", list![index("version", None), index("uuid", None), index("retired.at", Some(HOUR))]),
        ("junctures", list![index("version", None), index("at", Some(ORDERING_POINTS_KEPT))]),
        ("jobs", list![index("finished", Some(HOUR))]),
        ("progress", list![index("at", Some(HOUR))]),
        (SAVED, list![index("ns", None)]),
        ("traffic", list![index("at", Some(TRAFFIC_KEPT)), by_name]),
        ("mongos", list![index("ping", Some(24 * HOUR))]),
        ("changelog", list![index("time", Some(LOGS_KEPT))]),
        ("actionlog", list![index("time", Some(LOGS_KEPT))]),
    ] {
        // By default a build on a catalog that is in use would wait for a member that is down.
        let command = raw! { "createIndexes" => name, "indexes" => indexes, "commitQuorum" => "majority" };
        backend.run(OWN_DATABASE, command).await?;
    }
    for name in ["routing", "version", "shards", "formerShards", "settings", "leader"] {
        create(backend, raw! { "create" => name }).await?;
    }
    backend.run(OWN_DATABASE, raw! { "collMod" => "settings", "validator" => settings::rules() }).await?;
    let view = raw! { "create" => MOVES_VIEW, "viewOn" => "jobs", "pipeline" => moves() };
    create(backend, view).await?;
    create(backend, raw! { "create" => LAST, "writeConcern" => majority() }).await
}

pub async fn create(backend: &Backend, command: DocBuf) -> Result<()> {
    match backend.run(OWN_DATABASE, command).await {
        Err(error) if !error.is(Code::NAMESPACE_EXISTS) => Err(error),
        _ => Ok(()),
    }
}

/// The running moves, with the fields by which MongoDB lists them.
fn moves() -> List {
    let running = raw! { "task.move" => raw! { "$exists" => true }, "started" => true, "finished" => raw! { "$exists" => false } };
    let is_chunk = raw! { "$match" => raw! { "$expr" => raw! { "$eq" => list!["$min", "$$min"] } } };
    let donor = raw! {
        "from" => "chunks", "localField" => "task.move.uuid", "foreignField" => "uuid",
        "let" => raw! { "min" => "$task.move.bounds.min" }, "pipeline" => list![is_chunk], "as" => "chunk",
    };
    let recipient =
        raw! { "from" => "shards", "localField" => "task.move.to", "foreignField" => "number", "as" => "to" };
    let fields = raw! {
        "nss" => "$scope", "collectionUuid" => "$task.move.uuid", "range" => "$task.move.bounds",
        "donorShardId" => raw! { "$first" => "$chunk.shard" }, "recipientShardId" => raw! { "$first" => "$to._id" },
    };
    list![
        raw! { "$match" => running },
        raw! { "$lookup" => donor },
        raw! { "$lookup" => recipient },
        raw! { "$project" => fields }
    ]
}
