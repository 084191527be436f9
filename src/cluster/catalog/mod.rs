//! Durable metadata, in the database `_shardgate` of the catalog's replica set.

mod ages;
mod commit;
mod home;
mod identity;
mod jobs;
mod leader;
mod members;
mod mirror;
mod notifier;
mod open;
mod ordering_points;
mod profilers;
mod rebuild;
mod reports;
mod saved;
mod schema;
mod settings;
mod transfer;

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
pub use mirror::{MIRROR, Mirror};
pub use open::LOST_CURE;
pub use ordering_points::ORDERING_POINTS_KEPT;
pub use profilers::ProfilerRecord;
pub use rebuild::Mirrored;
pub use reports::{BalancerState, ProgressRecord, TRAFFIC_KEPT};
pub use saved::{Origin, Saved};
pub use settings::{Balancing, CHUNK_MEGABYTES};
pub use transfer::Transfer;

use crate::cluster::backend::Backend;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::records::{CATALOG_FORMAT, FORMAT, RoutingRecord};
use crate::core::routing::{OWN_DATABASE, ShardId, Snapshot};
use crate::core::wire::read_record;

/// The `maxTimeMS` of each read, which the set's `defaultMaxTimeMS` would otherwise cut short.
const UNLIMITED: Duration = Duration::ZERO;

pub struct Catalog {
    home: home::Home,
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
        let (rows, is_partial) = self.rows_since(known, &[]).await?;
        snapshot(&rows, is_partial)
    }

    /// Gives the records that are newer than `known`, each under the name of its collection, and those that the
    /// stages `more` add. The flag is false if it had to read all databases, collections and zones.
    async fn rows_since(&self, known: i64, more: &[Document]) -> Result<(Vec<RawDocumentBuf>, bool)> {
        if known > 0 {
            let rows = self.rows(known, true, more).await?;
            let routing = routing_in(&rows)?;
            if routing.version <= known || routing.has_removals_after(known) {
                return Ok((rows, true));
            }
        }
        Ok((self.rows(known, false, more).await?, false))
    }

    /// Reads all the routing collections with one aggregation, which takes one round trip.
    async fn rows(&self, known: i64, is_partial: bool, more: &[Document]) -> Result<Vec<RawDocumentBuf>> {
        let changed = |name: &str, field: &str| union(name, doc! { field: { "$gt": known } });
        let listed =
            |name: &str, field: &str| if is_partial { changed(name, field) } else { union(name, doc! {}) };
        let mut pipeline = vec![
            tagged("routing"),
            union("shards", doc! {}),
            listed("databases", "version"),
            listed("collections", "revision"),
            listed("tags", "version"),
            changed("chunks", "version"),
            changed("retries", "version"),
            changed("sessions", "version"),
        ];
        pipeline.extend(is_partial.then(|| changed("removals", "version")));
        pipeline.extend_from_slice(more);
        let pipeline = &pipeline;
        self.read_at_home(|home| async move {
            let routing = database_on(&home).collection::<Document>("routing");
            let rows = routing.aggregate(pipeline.clone()).max_time(UNLIMITED).batch_size(1_000_000);
            let rows: Vec<RawDocumentBuf> =
                rows.read_concern(ReadConcern::snapshot()).with_type().await?.try_collect().await?;
            let has_left = named(&rows, "routing").any(home::points_elsewhere);
            Ok((!has_left).then_some(rows))
        })
        .await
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
        database_on(&self.backend())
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

/// The stage that puts each record under the name of its collection.
fn tagged(name: &str) -> Document {
    doc! { "$replaceWith": { name: "$$ROOT" } }
}

/// The stage that adds a collection's matching records to the rows.
fn union(name: &str, filter: Document) -> Document {
    doc! { "$unionWith": { "coll": name, "pipeline": [{ "$match": filter }, tagged(name)] } }
}

fn named<'r>(rows: &'r [RawDocumentBuf], name: &'r str) -> impl Iterator<Item = &'r RawDocument> {
    rows.iter().filter_map(move |row| row.get_document(name).ok())
}

fn routing_in(rows: &[RawDocumentBuf]) -> Result<RoutingRecord> {
    let routing = named(rows, "routing").next().ok_or_else(deleted)?;
    check_up_to(routing.get_i32("format").unwrap_or(0), CATALOG_FORMAT)?;
    record(routing, "routing")
}

fn deleted() -> Error {
    Error::internal("the catalog has been deleted")
}

fn snapshot(rows: &[RawDocumentBuf], is_partial: bool) -> Result<Snapshot> {
    Ok(Snapshot {
        routing: routing_in(rows)?,
        shards: records(rows, "shards")?,
        removals: is_partial.then(|| records(rows, "removals")).transpose()?,
        databases: records(rows, "databases")?,
        collections: records(rows, "collections")?,
        chunks: records(rows, "chunks")?,
        retries: records(rows, "retries")?,
        sessions: records(rows, "sessions")?,
        zones: records(rows, "tags")?,
    })
}

fn records<T: DeserializeOwned>(rows: &[RawDocumentBuf], name: &str) -> Result<Vec<T>> {
    named(rows, name).map(|stored| record(stored, name)).collect()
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
