//! Durable metadata, in the database `_shardgate` of the catalog's replica set.

mod ages;
mod commit;
mod identity;
mod jobs;
mod leader;
mod members;
mod notifier;
mod open;
mod ordering_points;
mod profilers;
mod reports;
mod saved;
mod schema;
mod settings;

use std::sync::Arc;
use std::time::Duration;

use bson::oid::ObjectId;
use bson::{Document, RawDocument, RawDocumentBuf, doc};
use futures_util::TryStreamExt;
use mongodb::options::{DatabaseOptions, Hint, ReadConcern, WriteConcern};
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, watch};

pub use identity::IdentityRecord;
pub use jobs::{JobRecord, Queue, UnreadableJob};
pub use leader::LeaderRecord;
pub use members::{MEMBER_LAPSE, Members};
pub use ordering_points::ORDERING_POINTS_KEPT;
pub use profilers::ProfilerRecord;
pub use reports::{BalancerState, ProgressRecord, TRAFFIC_KEPT};
pub use saved::{Origin, Saved};
pub use settings::{Balancing, CHUNK_MEGABYTES};

use crate::cluster::backend::Backend;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::records::{CATALOG_FORMAT, FORMAT};
use crate::core::routing::{OWN_DATABASE, ShardId, Snapshot};
use crate::core::wire::read_record;

/// The `maxTimeMS` of each read, which the set's `defaultMaxTimeMS` would otherwise cut short.
const UNLIMITED: Duration = Duration::ZERO;

pub struct Catalog {
    pub backend: Arc<Backend>,
    pub cluster_id: ObjectId,
    /// Notified whenever the routing may have changed.
    pub routing_changed: Notify,
    jobs_changed: watch::Sender<()>,
    notifier: notifier::Notifier,
    recent_ordering_points: ordering_points::Recent,
}

impl Catalog {
    /// Reads the routing from one snapshot. `known` is the version that the caller already has.
    pub async fn load(&self, known: i64) -> Result<Snapshot> {
        if known > 0 {
            let snapshot = self.read(known, true).await?;
            if snapshot.routing.version <= known || snapshot.routing.has_removals_after(known) {
                return Ok(snapshot);
            }
        }
        self.read(known, false).await
    }

    /// Reads all the routing collections with one aggregation, which takes one round trip.
    async fn read(&self, known: i64, is_partial: bool) -> Result<Snapshot> {
        let tagged = |name: &str| doc! { "$replaceWith": { name: "$$ROOT" } };
        let all = |name: &str| doc! { "$unionWith": { "coll": name, "pipeline": [tagged(name)] } };
        let changed = |name: &str, field: &str| {
            let newer = doc! { "$match": { field: { "$gt": known } } };
            doc! { "$unionWith": { "coll": name, "pipeline": [newer, tagged(name)] } }
        };
        let listed = |name: &str, field: &str| if is_partial { changed(name, field) } else { all(name) };
        let mut pipeline = vec![
            tagged("routing"),
            all("shards"),
            listed("databases", "version"),
            listed("collections", "revision"),
            listed("tags", "version"),
            changed("chunks", "version"),
            changed("retries", "version"),
            changed("sessions", "version"),
        ];
        pipeline.extend(is_partial.then(|| changed("removals", "version")));
        let routing = self.collection("routing");
        let rows = routing.aggregate(pipeline).max_time(UNLIMITED).read_concern(ReadConcern::snapshot());
        let rows: Vec<RawDocumentBuf> = rows.batch_size(1_000_000).with_type().await?.try_collect().await?;

        let routing = rows.iter().find_map(|row| row.get_document("routing").ok());
        check_up_to(routing.and_then(|routing| routing.get_i32("format").ok()).unwrap_or(0), CATALOG_FORMAT)?;
        Ok(Snapshot {
            routing: records(&rows, "routing")?
                .pop()
                .ok_or_else(|| Error::internal("the catalog has been deleted"))?,
            shards: records(&rows, "shards")?,
            removals: is_partial.then(|| records(&rows, "removals")).transpose()?,
            databases: records(&rows, "databases")?,
            collections: records(&rows, "collections")?,
            chunks: records(&rows, "chunks")?,
            retries: records(&rows, "retries")?,
            sessions: records(&rows, "sessions")?,
            zones: records(&rows, "tags")?,
        })
    }

    /// The highest number of a shard that has been removed.
    pub async fn last_former_shard(&self) -> Result<Option<ShardId>> {
        let former = self
            .collection("formerShards")
            .find_one(doc! {})
            .sort(doc! { "_id": -1 })
            .max_time(UNLIMITED)
            .await?;
        Ok(former.and_then(|former| former.get_i32("_id").ok()).map(|number| ShardId(number as u16)))
    }

    /// The records in the collection `name` that match `filter`.
    async fn records_in<T: DeserializeOwned>(&self, name: &str, filter: Document) -> Result<Vec<T>> {
        let rows = self.database().collection(name).find(filter).max_time(UNLIMITED).await?;
        rows.try_collect::<Vec<RawDocumentBuf>>().await?.iter().map(|stored| record(stored, name)).collect()
    }

    fn collection(&self, name: &str) -> mongodb::Collection<Document> {
        self.database().collection(name)
    }

    fn database(&self) -> mongodb::Database {
        database_on(&self.backend)
    }
}

/// The hint for each filter that no index serves, which a set with `notablescan` would otherwise refuse.
fn by_id() -> Hint {
    Hint::Keys(doc! { "_id": 1 })
}

fn database_on(backend: &Backend) -> mongodb::Database {
    let options = DatabaseOptions::builder().read_concern(ReadConcern::majority());
    backend
        .driver()
        .database_with_options(OWN_DATABASE, options.write_concern(WriteConcern::majority()).build())
}

/// Fails if a gate has a newer format than this release can read.
pub fn check_format(format: i32) -> Result<()> {
    check_up_to(format, FORMAT)
}

fn check_up_to(format: i32, highest: i32) -> Result<()> {
    if format > highest {
        return Err(Error::unsupported(format!(
            "the cluster is stored in format {format}, and this shardgate reads up to {highest}; upgrade shardgate"
        )));
    }
    Ok(())
}

fn records<T: DeserializeOwned>(rows: &[RawDocumentBuf], name: &str) -> Result<Vec<T>> {
    rows.iter().filter_map(|row| row.get_document(name).ok()).map(|stored| record(stored, name)).collect()
}

fn record<T: DeserializeOwned>(stored: &RawDocument, name: &str) -> Result<T> {
    read_record(stored.as_bytes())
        .map_err(|error| Error::internal(format!("a record in the catalog's {name} is damaged: {error}")))
}

/// Every error of the driver is about the catalog, since nothing else is reached through the driver.
impl From<mongodb::error::Error> for Error {
    fn from(error: mongodb::error::Error) -> Self {
        let cause = match *error.kind {
            // The driver's own message is a dump of the whole topology.
            mongodb::error::ErrorKind::ServerSelection { .. } => {
                "its replica set has no primary in reach".to_owned()
            }
            other => other.to_string(),
        };
        Error::new(Code::HOST_UNREACHABLE, format!("the catalog failed to answer: {cause}"))
    }
}
