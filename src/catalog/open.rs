//! Finds the catalog, or makes it around the first shard.

use std::sync::Arc;
use std::time::Duration;

use bson::oid::ObjectId;
use bson::{Document, doc};
use mongodb::options::{DatabaseOptions, ReadConcern, WriteConcern};
use tokio::sync::{Notify, watch};

use super::{Catalog, check_format};
use crate::backend::{Backend, majority};
use crate::error::{Code, Error, Result};
use crate::routing::records::{FORMAT, RoutingRecord, ShardRecord};
use crate::routing::{OWN_DATABASE, ShardId};

const JOBS_KEPT: Duration = Duration::from_secs(3600);
const CHANGELOG_KEPT: Duration = Duration::from_secs(30 * 24 * 3600);

impl Catalog {
    /// `joined` is the cluster that the first shard's gate names, read before this call.
    pub async fn open(
        backend: Arc<Backend>,
        first: ShardRecord,
        joined: Option<ObjectId>,
    ) -> Result<Catalog> {
        let options = DatabaseOptions::builder().read_concern(ReadConcern::majority());
        let options = options.write_concern(WriteConcern::majority()).build();
        let database = backend.driver.database_with_options(OWN_DATABASE, options);
        let version = database.collection::<Document>("version");
        if version.find_one(doc! {}).await?.is_none() && joined.is_none() {
            create(&backend, &database, &first).await?;
        }
        let version = version.find_one(doc! {}).await?.unwrap_or_default();
        check_format(version.get_i32("format").unwrap_or(FORMAT))?;
        let listed = doc! { "_id": &first.name, "number": i32::from(ShardId::FIRST.0) };
        let is_first = database.collection::<Document>("shards").find_one(listed).await?.is_some();
        match version.get_object_id("clusterId") {
            Ok(cluster) if is_first && joined.is_none_or(|joined| joined == cluster) => Ok(Catalog {
                backend,
                cluster,
                routing_changed: Notify::new(),
                jobs_changed: watch::Sender::new(()),
                database,
            }),
            _ => Err(Error::new(
                Code::ILLEGAL_OPERATION,
                format!(
                    "the replica set {} is not the first shard of a catalog on {}; \
                     give every proxy of a cluster the same --backend and --catalog",
                    first.name, backend.name
                ),
            )),
        }
    }
}

/// Safe when several proxies start at once: one transaction wins, and the others find its work.
async fn create(backend: &Backend, database: &mongodb::Database, first: &ShardRecord) -> Result<()> {
    let index = |field: &str, kept: Option<Duration>| {
        let seconds = kept.map(|kept| kept.as_secs() as i64);
        raw! { "key" => raw! { field => 1 }, "name" => field, "expireAfterSeconds" => seconds }
    };
    for (name, indexes) in [
        ("chunks", list![index("version", None), index("uuid", None)]),
        ("retries", list![index("version", None), index("retired.at", Some(JOBS_KEPT))]),
        ("jobs", list![index("finished", Some(JOBS_KEPT))]),
        ("changelog", list![index("time", Some(CHANGELOG_KEPT))]),
    ] {
        backend.run(OWN_DATABASE, raw! { "createIndexes" => name, "indexes" => indexes }).await?;
    }
    for name in ["routing", "version", "shards", "databases", "collections", "settings", "leader"] {
        match backend.run(OWN_DATABASE, raw! { "create" => name, "writeConcern" => majority() }).await {
            Err(error) if !error.is(Code::NAMESPACE_EXISTS) => return Err(error),
            _ => {}
        }
    }
    let routing = RoutingRecord { format: FORMAT, version: 1, epoch: 0, holds: Vec::new() };

    let mut session = backend.driver.start_session().await?;
    let transaction = session.start_transaction().write_concern(WriteConcern::majority());
    let insert = async |session: &mut mongodb::ClientSession| {
        let version = doc! { "$setOnInsert": { "clusterId": ObjectId::new(), "format": FORMAT } };
        let versions = database.collection::<Document>("version");
        let result =
            versions.update_one(doc! { "_id": 1 }, version).upsert(true).session(&mut *session).await?;
        if result.upserted_id.is_some() {
            database.collection::<ShardRecord>("shards").insert_one(first).session(&mut *session).await?;
            let leader = doc! { "_id": "leader" };
            database.collection::<Document>("leader").insert_one(leader).session(&mut *session).await?;
            database.collection::<RoutingRecord>("routing").insert_one(&routing).session(session).await?;
        }
        Ok(())
    };
    transaction.and_run2(insert).await?;
    Ok(())
}
