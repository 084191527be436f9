//! Finds the catalog, or makes it around the first shard.

use std::sync::Arc;

use bson::oid::ObjectId;
use bson::{Document, doc};
use mongodb::options::WriteConcern;
use tokio::sync::{Notify, watch};

use super::{Catalog, UNLIMITED, check_up_to, database_on, notifier, schema};
use crate::cluster::backend::Backend;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::records::{CATALOG_FORMAT, RoutingRecord, ShardRecord};
use crate::core::routing::{OWN_DATABASE, ShardId};

impl Catalog {
    /// Opens the catalog, and creates it for a new cluster. `joined` is the cluster id in the first shard's
    /// gate, and `last_seen` is the catalog's address there. The gate must be read before this call.
    pub async fn open(
        backend: Arc<Backend>,
        first: ShardRecord,
        joined: Option<ObjectId>,
        last_seen: Option<&str>,
    ) -> Result<Catalog> {
        let (set, catalog_set) = (&first.name, &backend.name);
        let refuse = |message: String| Err(Error::new(Code::ILLEGAL_OPERATION, message));
        if cluster_on(&backend).await?.is_none() {
            if joined.is_some() {
                let last = last_seen.map(|address| format!(", last seen on {address}"));
                return refuse(format!(
                    "{set} is a shard of a cluster, but {catalog_set} doesn't have its catalog{}. Give every proxy of a \
                     cluster the same --backend and --catalog. If the catalog is lost, restore it from a backup and \
                     run `shardgate recover`; without it, {set} may have only a part of each collection",
                    last.unwrap_or_default()
                ));
            }
            schema::create_collections(&backend).await?;
            create(&backend, &database_on(&backend), &first).await?;
        }
        let catalog = Catalog::find(backend.clone()).await?;
        let former = doc! { "_id": i32::from(ShardId::FIRST.0), "name": set };
        let listed = catalog.shards().await?.into_iter().find(|shard| shard.number == ShardId::FIRST);
        let is_first = listed.as_ref().is_some_and(|shard| shard.set() == set)
            || catalog.collection("formerShards").find_one(former).max_time(UNLIMITED).await?.is_some();
        // A first shard that was removed keeps its old gate through a recovery.
        if !is_first || (listed.is_some() && joined.is_some_and(|joined| joined != catalog.cluster_id)) {
            return refuse(format!(
                "the replica set {set} is not the first shard of the catalog on {catalog_set}; give every proxy of a \
                 cluster the same --backend and --catalog, or, after a restore, run `shardgate recover`"
            ));
        }
        schema::create_collections(&backend).await?;
        notifier::install(&backend).await?;
        Ok(catalog)
    }

    /// Finds the catalog on this replica set, without checking its first shard. This writes nothing.
    pub async fn find(backend: Arc<Backend>) -> Result<Catalog> {
        let Some(cluster_id) = cluster_on(&backend).await? else {
            let cure =
                format!("give the right --catalog, or restore the database {OWN_DATABASE} from a backup");
            return Err(Error::new(
                Code::ILLEGAL_OPERATION,
                format!("{} has no catalog; {cure}", backend.name),
            ));
        };
        Ok(Catalog {
            backend,
            cluster_id,
            routing_changed: Notify::new(),
            jobs_changed: watch::Sender::new(()),
            notifier: Default::default(),
            recent_ordering_points: Default::default(),
        })
    }

    pub async fn shards(&self) -> Result<Vec<ShardRecord>> {
        self.records_in("shards", doc! {}).await
    }
}

async fn cluster_on(backend: &Backend) -> Result<Option<ObjectId>> {
    let version = database_on(backend).collection::<Document>("version");
    let version = version.find_one(doc! {}).max_time(UNLIMITED).await?.unwrap_or_default();
    check_up_to(version.get_i32("format").unwrap_or(0), CATALOG_FORMAT)?;
    Ok(version.get_object_id("clusterId").ok())
}

/// Creates the catalog. If several proxies start at once, one transaction wins and the others find its work.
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
