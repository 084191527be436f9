//! Finds the catalog, or makes it around the first shard.

use std::sync::Arc;

use bson::oid::ObjectId;
use bson::{Document, doc};
use mongodb::options::WriteConcern;
use tokio::sync::{Notify, watch};

use super::{Catalog, UNLIMITED, bell, check_up_to, database_on, schema};
use crate::backend::Backend;
use crate::error::{Code, Error, Result};
use crate::routing::records::{CATALOG_FORMAT, RoutingRecord, ShardRecord};
use crate::routing::{OWN_DATABASE, ShardId};

impl Catalog {
    /// `joined` is the cluster that the first shard's gate names, read before this call.
    pub async fn open(
        backend: Arc<Backend>,
        first: ShardRecord,
        joined: Option<ObjectId>,
    ) -> Result<Catalog> {
        let database = database_on(&backend);
        let version = database.collection::<Document>("version");
        if version.find_one(doc! {}).max_time(UNLIMITED).await?.is_none() && joined.is_none() {
            schema::furnish(&backend).await?;
            create(&backend, &database, &first).await?;
        }
        let version = version.find_one(doc! {}).max_time(UNLIMITED).await?.unwrap_or_default();
        check_up_to(version.get_i32("format").unwrap_or(0), CATALOG_FORMAT)?;
        let listed = doc! { "_id": &first.name, "number": i32::from(ShardId::FIRST.0) };
        let former = doc! { "_id": i32::from(ShardId::FIRST.0), "name": &first.name };
        let is_first =
            database.collection::<Document>("shards").find_one(listed).max_time(UNLIMITED).await?.is_some()
                || database
                    .collection::<Document>("formerShards")
                    .find_one(former)
                    .max_time(UNLIMITED)
                    .await?
                    .is_some();
        match version.get_object_id("clusterId") {
            Ok(cluster) if is_first && joined.is_none_or(|joined| joined == cluster) => {
                schema::furnish(&backend).await?;
                bell::install(&backend).await?;
                let (routing_changed, jobs_changed) = (Notify::new(), watch::Sender::new(()));
                Ok(Catalog {
                    backend,
                    cluster,
                    routing_changed,
                    jobs_changed,
                    bell: Default::default(),
                    recent_junctures: Default::default(),
                })
            }
            _ => Err(Error::new(
                Code::ILLEGAL_OPERATION,
                format!(
                    "the replica set {} is not the first shard of a catalog on {}; \
                     give every proxy of a cluster the same --backend and --catalog, or, if the set has left its \
                     cluster, drop the database {OWN_DATABASE} on it",
                    first.name, backend.name
                ),
            )),
        }
    }
}

/// Safe when several proxies start at once: one transaction wins, and the others find its work.
async fn create(backend: &Backend, database: &mongodb::Database, first: &ShardRecord) -> Result<()> {
    let routing = RoutingRecord::first(0);

    let mut session = backend.driver().start_session().await?;
    let transaction = session.start_transaction().write_concern(WriteConcern::majority());
    let insert = async |session: &mut mongodb::ClientSession| {
        let version = doc! { "$setOnInsert": { "clusterId": ObjectId::new(), "format": CATALOG_FORMAT } };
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
