//! Finds the catalog, or makes it around the first shard.

use std::sync::Arc;

use bson::oid::ObjectId;
use bson::{Document, doc};
use mongodb::options::WriteConcern;
use tokio::sync::{Notify, watch};

use super::home::Home;
use super::{Catalog, UNLIMITED, check_up_to, database_on, notifier, schema};
use crate::cluster::backend::Backend;
use crate::core::error::Result;
use crate::core::routing::ShardId;
use crate::core::routing::records::{CATALOG_FORMAT, RoutingRecord, ShardRecord};
use crate::support::settings::Settings;

/// What to do about a catalog that is gone.
pub const LOST_CURE: &str = "If the catalog is lost, rebuild it from the shards with `shardgate recover --rebuild-catalog`, \
                             or restore it from a backup and run `shardgate recover`";

impl Catalog {
    /// Finds the catalog on this replica set, or on the one that it has moved to. This writes nothing but the end of
    /// such a move.
    pub async fn find(set: Arc<Backend>, settings: &Settings) -> Result<Option<Catalog>> {
        let set = Home::new(set.clone(), settings).locate(set).await?;
        Ok(cluster_on(&set).await?.map(|cluster_id| Catalog::at(set, cluster_id, settings)))
    }

    /// Makes the catalog of a new cluster, unless another proxy has just done so.
    pub async fn create(set: Arc<Backend>, first: &ShardRecord, settings: &Settings) -> Result<Catalog> {
        schema::create_collections(&set).await?;
        create(&set, &database_on(&set), first).await?;
        Catalog::find(set, settings).await?.ok_or_else(super::deleted)
    }

    /// The catalog on this very replica set, which need not have one yet.
    pub fn at(set: Arc<Backend>, cluster_id: ObjectId, settings: &Settings) -> Catalog {
        Catalog {
            home: Home::new(set, settings),
            cluster_id,
            routing_changed: Notify::new(),
            jobs_changed: watch::Sender::new(()),
            notifier: Default::default(),
            recent_ordering_points: Default::default(),
        }
    }

    /// Creates what a catalog of an earlier release, or a restored one, lacks.
    pub async fn complete(&self) -> Result<()> {
        schema::create_collections(&self.backend()).await?;
        notifier::install(&self.backend()).await
    }

    pub async fn shards(&self) -> Result<Vec<ShardRecord>> {
        self.records_in("shards", doc! {}).await
    }

    pub async fn has_removed(&self, shard: ShardId) -> Result<bool> {
        let former = self.collection("formerShards");
        Ok(former.find_one(doc! { "_id": i32::from(shard.0) }).max_time(UNLIMITED).await?.is_some())
    }
}

pub(super) async fn cluster_on(backend: &Backend) -> Result<Option<ObjectId>> {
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
