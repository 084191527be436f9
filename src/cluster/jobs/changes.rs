//! Follows what clients change in a collection on one shard, up to markers that we write there.

use std::sync::Arc;

use bson::oid::ObjectId;

use super::scan::new_session;
use crate::cluster::backend::{Backend, ControlCursor};
use crate::core::command::majority;
use crate::core::error::{Code, Error, Result};
use crate::core::own_session;
use crate::core::routing::{Namespace, OWN_DATABASE, TEMPORARY_PREFIX};
use crate::core::wire::{Doc, DocBuf, Timestamp, ValueBuf};

const MARKERS: &str = "markers";
/// What a stream that is already open gets when the oplog has turned over.
const POSITION_LOST: Code = Code(136, "CappedPositionLost");

pub struct Changes {
    shard: Arc<Backend>,
    namespace: Namespace,
    stream: Option<ControlCursor>,
    /// A cursor in a session doesn't time out while the job does other work.
    session: DocBuf,
    marker: ObjectId,
    /// A query operator for the collection's `operationType`.
    kinds: Option<DocBuf>,
    has_contents: bool,
    /// A drop or a rename up to this time was of an earlier collection of the name.
    named_since: Option<Timestamp>,
    /// When the last marker was written.
    pub marked: Timestamp,
    /// The start, or the latest event. A majority read after it sees all that we have been told of.
    pub time: Timestamp,
}

/// One batch of the stream.
#[derive(Default)]
pub struct Events {
    pub documents: Vec<Written>,
    /// When the collection was first dropped or renamed, if it was.
    pub replaced: Option<Timestamp>,
    pub has_marker: bool,
}

pub struct Written {
    pub id: ValueBuf,
    pub time: Timestamp,
    pub operation: Operation,
    /// Only a stream [`Changes::with_contents`] keeps the event.
    pub event: Option<DocBuf>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Insert,
    /// A replacement counts as an update.
    Update,
    Delete,
}

impl Changes {
    /// Every write from now on will be reported.
    pub async fn start(shard: Arc<Backend>, namespace: Namespace) -> Result<Self> {
        let mut changes = Changes::since(shard, namespace, Timestamp { time: 0, increment: 0 });
        changes.mark().await?;
        changes.time = changes.marked;
        Ok(changes)
    }

    pub fn since(shard: Arc<Backend>, namespace: Namespace, time: Timestamp) -> Self {
        Changes {
            shard,
            namespace,
            stream: None,
            session: new_session(),
            marker: ObjectId::new(),
            kinds: None,
            has_contents: false,
            named_since: None,
            marked: time,
            time,
        }
    }

    /// Has the shard drop a range deletion's own deletes before it makes events of them.
    pub fn without_deletes(self) -> Self {
        Changes { kinds: Some(raw! { "$ne" => "delete" }), ..self }
    }

    pub fn only_deletes(self) -> Self {
        Changes { kinds: Some(raw! { "$eq" => "delete" }), ..self }
    }

    /// Has the events keep their `fullDocument` or `updateDescription`.
    pub fn with_contents(self) -> Self {
        Changes { has_contents: true, ..self }
    }

    /// Reads on across the swap by which the collection had got its name at this time.
    pub fn named_since(self, time: Option<Timestamp>) -> Self {
        Changes { named_since: time, ..self }
    }

    pub async fn mark(&mut self) -> Result<()> {
        self.marker = ObjectId::new();
        self.marked = write_marker(&self.shard, self.namespace.as_str(), self.marker).await?;
        Ok(())
    }

    pub async fn read(&mut self) -> Result<Events> {
        let mut stream = match self.stream.take() {
            Some(stream) => stream,
            None => self.shard.open("admin", self.command()).await?,
        };
        let batch = stream.next(raw! { "maxTimeMS" => 250, "batchSize" => 10_000 }.doc()).await;
        let lost = |error| {
            Error::new(Code::HISTORY_LOST, format!("the oplog of {} is too short: {error}", self.shard.name))
        };
        let batch = batch.map_err(|error| if error.is(POSITION_LOST) { lost(error) } else { error })?;
        let batch =
            batch.ok_or_else(|| Error::new(Code::CURSOR_NOT_FOUND, "a shard's change stream ended"))?;
        if batch.is_empty() && self.shard.primary().await?.address != stream.server.address {
            // The old one may be cut off, and never hear of the marker.
            return Err(Error::new(Code::HOST_UNREACHABLE, format!("{} has a new primary", self.shard.name)));
        }
        self.stream = Some(stream);
        let mut events = Events::default();
        for event in batch.iter().map(DocBuf::doc) {
            let time = event.get("clusterTime").and_then(|time| time.as_timestamp()).unwrap_or(self.time);
            self.time = self.time.max(time);
            match (event.get("marker"), event.doc("documentKey").and_then(|key| key.get("_id"))) {
                (Some(marker), _) => events.has_marker |= marker.bytes == self.marker.bytes(),
                (None, Some(id)) => {
                    let operation = match event.str("operationType") {
                        Some("insert") => Operation::Insert,
                        Some("delete") => Operation::Delete,
                        _ => Operation::Update,
                    };
                    let event = self.has_contents.then(|| event.to_buf());
                    events.documents.push(Written { id: id.to_buf(), time, operation, event });
                }
                (None, None) if Some(time) <= self.named_since || is_setting_aside(event) => {}
                (None, None) => events.replaced = events.replaced.or(Some(time)),
            }
        }
        Ok(events)
    }

    /// The `_id`s of the next batch, and whether it has the last marker.
    pub async fn read_dirty(&mut self) -> Result<(Vec<ValueBuf>, bool)> {
        let events = self.read().await?;
        if events.replaced.is_some() {
            let cause =
                format!("{} was dropped or renamed on {}, around the proxy", self.namespace, self.shard.name);
            return Err(Error::new(Code::OPERATION_FAILED, cause));
        }
        Ok((events.documents.into_iter().map(|written| written.id).collect(), events.has_marker))
    }

    /// One stream over the whole set, so that markers arrive in order with the collection's events.
    fn command(&self) -> DocBuf {
        let markers = named("ns", &Namespace::new(OWN_DATABASE, MARKERS));
        let markers = markers.doc().with("documentKey._id", self.namespace.as_str());
        let own = named("ns", &self.namespace).doc().with("operationType", &self.kinds);
        let wanted = list![own, named("to", &self.namespace), markers];
        let is_marker = raw! { "$eq" => list!["$ns.db", OWN_DATABASE] };
        let marker = raw! { "$cond" => list![is_marker, "$fullDocument.marker", "$$REMOVE"] };
        let contents = self.has_contents.then_some(1);
        let fields = raw! {
            "documentKey" => 1, "operationType" => 1, "clusterTime" => 1, "lsid" => 1, "to" => 1, "marker" => marker,
            "fullDocument" => contents, "updateDescription" => contents,
        };
        let pipeline = list![
            raw! { "$changeStream" => raw! { "allChangesForCluster" => true, "startAtOperationTime" => self.time } },
            raw! { "$match" => raw! { "$or" => wanted } },
            raw! { "$project" => fields },
            // Our own batches touch only ranges that the shard doesn't own.
            raw! { "$match" => raw! { "$expr" => raw! { "$not" => list![own_session::is_own("$lsid.id")] } } },
        ];
        raw! { "aggregate" => 1, "pipeline" => pipeline, "cursor" => raw! { "batchSize" => 10_000 }, "lsid" => &self.session }
    }
}

/// Whether the event is the rename by which resharding sets an old layout aside, ahead of its swap.
pub fn is_setting_aside(event: Doc) -> bool {
    event.doc("to").and_then(|to| to.str("coll")).is_some_and(|name| name.starts_with(TEMPORARY_PREFIX))
}

/// A filter for the change events whose `field` is this collection.
pub fn named(field: &str, namespace: &Namespace) -> DocBuf {
    raw! { format!("{field}.db") => namespace.database(), format!("{field}.coll") => namespace.collection() }
}

/// A time on the shard after all that it has done so far, which its change streams are sure to reach.
pub async fn mark_time(shard: &Backend) -> Result<Timestamp> {
    write_marker(shard, "", ObjectId::new()).await
}

/// A marker that a failover could roll back would be waited for in vain.
async fn write_marker(shard: &Backend, id: &str, marker: ObjectId) -> Result<Timestamp> {
    let replace = raw! { "q" => raw! { "_id" => id }, "u" => raw! { "marker" => marker }, "upsert" => true };
    let command = raw! { "update" => MARKERS, "updates" => list![replace], "writeConcern" => majority() };
    let reply = shard.run(OWN_DATABASE, command).await?;
    reply.doc().operation_time().ok_or_else(|| Error::internal("a write reports no time"))
}
