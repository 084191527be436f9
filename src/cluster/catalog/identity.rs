//! What the catalog knows of its own replica set, and its side of each shard's counter.

use std::collections::BTreeMap;

use bson::oid::ObjectId;
use bson::{Document, RawDocumentBuf, doc};
use mongodb::options::ReadConcern;
use serde::Deserialize;

use super::home::SEALED;
use super::{Catalog, UNLIMITED, by_id};
use crate::cluster::backend::Membership;
use crate::core::error::Result;
use crate::core::routing::ShardId;

pub(super) const IDENTITY: &str = "identity";
/// A recovery replaces this many bytes of the cluster's id at random. The rest identify the original cluster.
const OWN_BYTES: usize = 4;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct IdentityRecord {
    /// The replica set that held the catalog when a proxy last looked.
    #[serde(rename = "home")]
    pub members: Option<Membership>,
    /// The id that the last recovery gave the cluster.
    pub cluster: Option<ObjectId>,
    /// A recovery has begun to change the gates.
    pub recovering: bool,
    /// That recovery has rebuilt the catalog. The value says whether its mirror was current.
    pub rebuilt: Option<bool>,
    /// The addresses from which the catalog has moved. The gate of a shard that was removed may still name one.
    #[serde(rename = "formerHomes")]
    pub former_homes: Vec<String>,
    /// Each shard's counter, by shard number. Those of removed shards stay, for a proxy that still lists one.
    counters: BTreeMap<String, i64>,
}

impl IdentityRecord {
    pub fn counter(&self, shard: ShardId) -> i64 {
        self.counters.get(&shard.0.to_string()).copied().unwrap_or(0)
    }

    /// Takes in values that the counters are known to have had.
    pub fn raise(&mut self, reached: &[(ShardId, i64)]) {
        for (shard, value) in reached {
            self.counters.insert(shard.0.to_string(), self.counter(*shard).max(*value));
        }
    }
}

impl Catalog {
    /// Reads the record with a majority read, so a deposed primary may return an old one.
    pub async fn identity(&self) -> Result<IdentityRecord> {
        self.read_identity(ReadConcern::majority()).await
    }

    /// Reads the record and the routing version with `linearizable`, so both include every earlier commit.
    pub async fn latest_identity(&self) -> Result<(IdentityRecord, i64)> {
        let version = self.version(ReadConcern::linearizable()).await?;
        Ok((self.read_identity(ReadConcern::linearizable()).await?, version.unwrap_or(0)))
    }

    async fn read_identity(&self, concern: ReadConcern) -> Result<IdentityRecord> {
        let records = self.database().collection::<RawDocumentBuf>(IDENTITY);
        let record = records.find_one(doc! { "_id": IDENTITY }).read_concern(concern).max_time(UNLIMITED);
        record.await?.map_or_else(|| Ok(IdentityRecord::default()), |stored| super::record(&stored, IDENTITY))
    }

    pub async fn put_members(&self, members: &Membership) -> Result<()> {
        self.put_identity(doc! { "$set": { "home": bson::serialize_to_document(members)? } }).await
    }

    /// Adds one to each of these counters, if they all still have these values. Without that condition,
    /// a write that was held up could make a restored catalog look current. Nothing is added while the catalog is sealed
    /// at `version`, since its copy would then look restored.
    pub async fn advance_counters(&self, counters: &[(ShardId, i64)], version: i64) -> Result<()> {
        let mut filter = doc! { "_id": IDENTITY, SEALED: { "$not": { "$gte": version } } };
        let mut values = Document::new();
        for &(shard, value) in counters {
            let field = format!("counters.{}", shard.0);
            filter.insert(&field, (value > 0).then_some(value));
            values.insert(field, value + 1);
        }
        self.collection(IDENTITY).update_one(filter, doc! { "$set": values }).await?;
        Ok(())
    }

    /// Begins a recovery, and returns the cluster's next id. No proxy starts until [`Catalog::end_recovery`].
    pub async fn begin_recovery(&self) -> Result<ObjectId> {
        self.put_identity(doc! { "$set": { "recovering": true } }).await?;
        let mut id = self.cluster_id.bytes();
        id[..OWN_BYTES].copy_from_slice(&rand::random::<[u8; OWN_BYTES]>());
        Ok(ObjectId::from_bytes(id))
    }

    /// Whether this is the cluster's id from before or after some recovery, or that of a copy.
    pub fn is_related(&self, cluster_id: ObjectId) -> bool {
        cluster_id.bytes()[OWN_BYTES..] == self.cluster_id.bytes()[OWN_BYTES..]
    }

    pub async fn end_recovery(&self, cluster_id: ObjectId, members: &Membership) -> Result<()> {
        let version = self.collection("version");
        version.update_one(doc! { "_id": 1 }, doc! { "$set": { "clusterId": cluster_id } }).await?;
        // The proxies that the backup lists belong to the old id.
        self.collection("mongos").delete_many(doc! {}).hint(by_id()).await?;
        let vacate = doc! { "$set": { "proxy": null } };
        self.collection("leader").update_one(doc! { "_id": "leader" }, vacate).await?;
        let fields = doc! { "cluster": cluster_id, "home": bson::serialize_to_document(members)? };
        self.put_identity(doc! { "$set": fields, "$unset": { "recovering": 1, "rebuilt": 1 } }).await
    }

    /// Stores the counters of a rebuilt catalog, and marks it so that an interrupted recovery goes on as it began.
    pub(super) async fn begin_rebuilt(&self, identity: &IdentityRecord, is_exact: bool) -> Result<()> {
        let counters = bson::serialize_to_document(&identity.counters)?;
        self.put_identity(doc! { "$set": { "recovering": true, "rebuilt": is_exact, "counters": counters } })
            .await
    }

    async fn put_identity(&self, update: Document) -> Result<()> {
        self.collection(IDENTITY).update_one(doc! { "_id": IDENTITY }, update).upsert(true).await?;
        Ok(())
    }
}
