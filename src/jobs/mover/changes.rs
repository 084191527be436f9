//! Follows what changes in a collection on the donor, up to markers that we write there.

use std::sync::Arc;

use bson::Uuid;
use bson::oid::ObjectId;

use crate::backend::{Backend, ControlCursor, majority};
use crate::error::{Code, Error, Result};
use crate::routing::{Namespace, OWN_DATABASE};
use crate::wire::{Doc, DocBuf, Timestamp, ValueBuf};

const MARKERS: &str = "markers";
/// Sessions idle for longer have expired, and their drivers no longer retry.
const RETRY_WINDOW_MS: i64 = 35 * 60 * 1000;
/// As many as fit a catalog record.
const SESSIONS_MAX: usize = 600_000;

pub struct Changes {
    donor: Arc<Backend>,
    namespace: Namespace,
    stream: Option<ControlCursor>,
    marker: ObjectId,
    /// The start, or the latest event. A majority read after it sees all that we have been told of.
    pub time: Timestamp,
}

impl Changes {
    /// Every write from now on will be reported.
    pub async fn start(donor: Arc<Backend>, namespace: Namespace) -> Result<Self> {
        let time = Timestamp { time: 0, increment: 0 };
        let mut changes = Changes { donor, namespace, stream: None, marker: ObjectId::new(), time };
        changes.time = changes.write_marker(majority()).await?;
        Ok(changes)
    }

    /// The stream tells only of what a majority has, so this write needn't wait for one.
    pub async fn mark(&mut self) -> Result<()> {
        self.marker = ObjectId::new();
        self.write_marker(raw! { "w" => 1 }).await.map(drop)
    }

    async fn write_marker(&self, concern: DocBuf) -> Result<Timestamp> {
        let replace = raw! { "q" => raw! { "_id" => self.namespace.as_str() }, "u" => raw! { "marker" => self.marker }, "upsert" => true };
        let command = raw! { "update" => MARKERS, "updates" => list![replace], "writeConcern" => concern };
        let reply = self.donor.run(OWN_DATABASE, command).await?;
        reply.doc().operation_time().ok_or_else(|| Error::internal("a write reports no time"))
    }

    /// The `_id`s in the next batch of events, and whether the last marker was among them.
    pub async fn read(&mut self) -> Result<(Vec<ValueBuf>, bool)> {
        let mut stream = match self.stream.take() {
            Some(stream) => stream,
            None => self.donor.open("admin", self.command()).await?,
        };
        let events = stream.next(raw! { "maxTimeMS" => 250, "batchSize" => 10_000 }.doc()).await?;
        let events =
            events.ok_or_else(|| Error::new(Code::CURSOR_NOT_FOUND, "the donor's change stream ended"))?;
        self.stream = Some(stream);
        let (mut ids, mut has_marker) = (Vec::new(), false);
        for event in events.iter().map(DocBuf::doc) {
            self.time = self
                .time
                .max(event.get("clusterTime").and_then(|time| time.as_timestamp()).unwrap_or(self.time));
            match (event.get("marker"), event.doc("documentKey").and_then(|key| key.get("_id"))) {
                (Some(marker), _) => has_marker |= marker.bytes == self.marker.bytes(),
                (None, Some(id)) => ids.push(id.to_buf()),
                (None, None) => {
                    let cause = format!(
                        "{} was dropped or renamed on {}, around the proxy",
                        self.namespace, self.donor.name
                    );
                    return Err(Error::new(Code::OPERATION_FAILED, cause));
                }
            }
        }
        if ids.is_empty() && !has_marker && self.donor.primary().await?.address != self.stream_address() {
            // The marker may have been rolled back.
            return Err(Error::new(Code::HOST_UNREACHABLE, format!("{} has a new primary", self.donor.name)));
        }
        Ok((ids, has_marker))
    }

    fn stream_address(&self) -> &str {
        self.stream.as_ref().map_or("", |stream| &stream.server.address)
    }

    /// One stream over the whole set, so that markers arrive in order with the collection's events.
    fn command(&self) -> DocBuf {
        let named = |field: &str, database: &str, collection: &str| raw! { format!("{field}.db") => database, format!("{field}.coll") => collection };
        let (database, collection) = (self.namespace.database(), self.namespace.collection());
        let markers =
            named("ns", OWN_DATABASE, MARKERS).doc().with("documentKey._id", self.namespace.as_str());
        let is_marker = raw! { "$eq" => list!["$ns.db", OWN_DATABASE] };
        let marker = raw! { "$cond" => list![is_marker, "$fullDocument.marker", "$$REMOVE"] };
        let pipeline = list![
            raw! { "$changeStream" => raw! { "allChangesForCluster" => true, "startAtOperationTime" => self.time } },
            raw! { "$match" => raw! { "$or" => list![named("ns", database, collection), named("to", database, collection), markers] } },
            raw! { "$project" => raw! { "documentKey" => 1, "clusterTime" => 1, "marker" => marker } },
        ];
        raw! { "aggregate" => 1, "pipeline" => pipeline, "cursor" => raw! { "batchSize" => 10_000 } }
    }

    /// Each recent session on the donor, with the number of its last retryable write.
    pub async fn sessions(&self) -> Result<Vec<(Uuid, i64)>> {
        let is_recent = raw! { "$gt" => list!["$lastWriteDate", raw! { "$subtract" => list!["$$NOW", RETRY_WINDOW_MS] }] };
        let filter = raw! { "$expr" => is_recent, "_id.txnUUID" => raw! { "$exists" => false } };
        let find = raw! { "find" => "transactions", "filter" => filter, "projection" => raw! { "txnNum" => 1 }, "batchSize" => 1_000_000 };
        let session = |row: Doc| Some((row.doc("_id")?.get("id")?.as_uuid()?, row.int("txnNum")?));
        let sessions: Vec<_> =
            self.donor.read("config", find).await?.iter().filter_map(|row| session(row.doc())).collect();
        if sessions.len() > SESSIONS_MAX {
            let cause = format!(
                "{} has over {SESSIONS_MAX} recent sessions, too many to protect their retries",
                self.donor.name
            );
            return Err(Error::new(
                Code::OPERATION_FAILED,
                format!("{cause}; let clients reuse their sessions"),
            ));
        }
        Ok(sessions)
    }
}
