//! The gate document of a shard, and the reads and writes of it.

use std::collections::BTreeMap;
use std::time::Duration;

use bson::oid::ObjectId;
use serde::{Deserialize, Serialize};

use super::Counter;
use crate::cluster::backend::Backend;
use crate::cluster::catalog::check_format;
use crate::core::command::majority;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::records::FORMAT;
use crate::core::routing::{Namespace, OWN_DATABASE};
use crate::core::wire::{Doc, DocBuf, Timestamp, read_record};

/// A gate operation is tried again rather than waited for.
pub const OPERATION_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Gate {
    pub format: i32,
    /// `None` if the replica set has no gate.
    pub cluster: Option<ObjectId>,
    pub counter: Option<Counter>,
    /// The routing version that a proxy must have before it may start to use the shard.
    pub required: i64,
    /// By registration, which is also the `appName` of its connections.
    pub proxies: BTreeMap<String, Entry>,
    #[serde(rename = "struck")]
    pub revoked: BTreeMap<String, Revocation>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub acknowledged: Acknowledgement,
    /// Rises while a proxy with old pins is alive.
    pub beat: i64,
}

/// "I have loaded this version, and only these pins are older."
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Acknowledgement {
    pub loaded: i64,
    pub pins: Vec<OldPins>,
}

/// The oldest versions pinned on one namespace, by kind of pin.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OldPins {
    pub namespace: Namespace,
    pub writes: i64,
    pub commands: i64,
    pub unfiltered: i64,
    pub any: i64,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Revocation {
    pub id: ObjectId,
    /// When its lease had run out. Its operations have since been killed.
    #[serde(rename = "expelled")]
    pub killed: Option<Timestamp>,
    /// When its last connection was gone.
    pub ended: Option<Timestamp>,
}

/// Names one of the two times of a [`Revocation`].
#[derive(Clone, Copy, Debug)]
pub enum RevocationEvent {
    Killed,
    Ended,
}

impl OldPins {
    pub fn none(namespace: Namespace, loaded: i64) -> Self {
        OldPins { namespace, writes: loaded, commands: loaded, unfiltered: loaded, any: loaded }
    }
}

impl Gate {
    /// Reads the gate of a replica set that may be no shard, or another cluster's.
    pub async fn on(backend: &Backend) -> Result<Gate> {
        parse(
            backend
                .read(OWN_DATABASE, raw! { "find" => "gate" })
                .await?
                .first()
                .map_or(Doc::EMPTY, DocBuf::doc),
        )
    }
}

pub struct GateStore<'a> {
    pub backend: &'a Backend,
    pub cluster_id: ObjectId,
}

impl GateStore<'_> {
    /// Makes the gate if need be, and so claims the replica set for this cluster.
    pub async fn raise(&self, version: i64) -> Result<Gate> {
        self.upsert(raw! { "$max" => raw! { "required" => version, "format" => FORMAT } }).await
    }

    pub async fn register(&self, name: &str, entry: &Entry) -> Result<Gate> {
        let set =
            raw! { format!("proxies.{name}") => DocBuf::from(bson::serialize_to_raw_document_buf(entry)?) };
        self.upsert(raw! { "$set" => set, "$max" => raw! { "format" => FORMAT } }).await
    }

    /// Stores the counter, if the gate has that value already or the one before.
    pub async fn advance(&self, counter: &Counter) -> Result<bool> {
        let shard = i32::from(counter.shard.0);
        let values = raw! { "$in" => list![counter.value - 1, counter.value] };
        let mut before = list![raw! { "counter.shard" => shard, "counter.value" => values }];
        before.extend(
            (counter.value == 1)
                .then(|| raw! { "counter.shard" => raw! { "$not" => raw! { "$gte" => shard } } }),
        );
        let set = raw! { "counter" => DocBuf::from(bson::serialize_to_raw_document_buf(counter)?) };
        let update =
            raw! { "q" => self.filter(None).doc().with("$or", before), "u" => raw! { "$set" => set } };
        let reply =
            self.run(raw! { "update" => "gate", "updates" => list![update], "writeConcern" => majority() });
        Ok(reply.await?.doc().flag("n"))
    }

    /// Replaces the gate, whosever it is. Every proxy must register again, and load the counter's version.
    pub async fn reset(&self, counter: &Counter) -> Result<()> {
        let gate = raw! {
            "cluster" => self.cluster_id, "format" => FORMAT, "required" => counter.version,
            "counter" => DocBuf::from(bson::serialize_to_raw_document_buf(counter)?),
        };
        let replace = raw! { "q" => raw! { "_id" => "gate" }, "u" => gate, "upsert" => true };
        self.run(raw! { "update" => "gate", "updates" => list![replace], "writeConcern" => majority() })
            .await
            .map(drop)
    }

    /// The gate, if it is this cluster's.
    pub async fn read(&self, level: &str) -> Result<(Gate, Option<Timestamp>)> {
        let (gate, time) = self.inspect(level).await?;
        Ok((if gate.cluster == Some(self.cluster_id) { gate } else { Gate::default() }, time))
    }

    /// Gives the shard's time too, which for a linearizable read a majority has reached.
    pub async fn inspect(&self, level: &str) -> Result<(Gate, Option<Timestamp>)> {
        let find = raw! { "find" => "gate", "filter" => raw! { "_id" => "gate" }, "readConcern" => raw! { "level" => level } };
        let reply = self.run(find).await?;
        Ok((
            parse(reply.doc().cursor_batch().docs().next().unwrap_or(Doc::EMPTY))?,
            reply.doc().operation_time(),
        ))
    }

    /// Returns once the primary's majority snapshot has this time.
    pub async fn read_after(&self, time: Timestamp) -> Result<()> {
        let concern = raw! { "level" => "majority", "afterClusterTime" => time };
        self.run(raw! { "find" => "gate", "filter" => self.filter(None), "readConcern" => concern })
            .await
            .map(drop)
    }

    /// An acknowledgement needs no majority, since it states a fact, and a lost one is written again.
    pub async fn acknowledge(&self, name: &str, entry: &Entry) -> Result<()> {
        let field = format!("proxies.{name}");
        let set = raw! { &field => DocBuf::from(bson::serialize_to_raw_document_buf(entry)?) };
        self.update(&field, raw! { "$set" => set }, raw! { "w" => 1 }).await
    }

    pub async fn leave(&self, name: &str) -> Result<()> {
        self.remove(&format!("proxies.{name}")).await
    }

    pub async fn revoke(&self, name: &str) -> Result<()> {
        let field = format!("proxies.{name}");
        let revocation = raw! { format!("struck.{name}") => raw! { "id" => ObjectId::new() } };
        self.update(&field, raw! { "$unset" => raw! { &field => 1 }, "$set" => revocation }, majority()).await
    }

    pub async fn stamp_revocation(&self, name: &str, event: RevocationEvent, time: Timestamp) -> Result<()> {
        let event = match event {
            RevocationEvent::Killed => "expelled",
            RevocationEvent::Ended => "ended",
        };
        let field = format!("struck.{name}");
        self.update(&field, raw! { "$min" => raw! { format!("{field}.{event}") => time } }, majority()).await
    }

    pub async fn forget(&self, name: &str) -> Result<()> {
        self.remove(&format!("struck.{name}")).await
    }

    async fn remove(&self, field: &str) -> Result<()> {
        self.update(field, raw! { "$unset" => raw! { field => 1 } }, majority()).await
    }

    async fn update(&self, existing: &str, update: DocBuf, concern: DocBuf) -> Result<()> {
        let updates = list![raw! { "q" => self.filter(Some(existing)), "u" => update }];
        self.run(raw! { "update" => "gate", "updates" => updates, "writeConcern" => concern }).await.map(drop)
    }

    async fn upsert(&self, update: DocBuf) -> Result<Gate> {
        let command = raw! {
            "findAndModify" => "gate", "query" => self.filter(None), "update" => update,
            "upsert" => true, "new" => true, "writeConcern" => majority(),
        };
        let mut result = self.run(command.clone()).await;
        // Two proxies may race to make the gate. A second clash is with another cluster's.
        if result.as_ref().is_err_and(|error| error.is(Code::DUPLICATE_KEY)) {
            result = self.run(command).await;
        }
        match result {
            Err(error) if error.is(Code::DUPLICATE_KEY) => Err(Error::new(
                Code::ILLEGAL_OPERATION,
                format!(
                    "{} is a shard of another cluster, and a replica set can serve only one",
                    self.backend.name
                ),
            )),
            result => parse(result?.doc().doc("value").unwrap_or(Doc::EMPTY)),
        }
    }

    fn filter(&self, existing: Option<&str>) -> DocBuf {
        let filter = raw! { "_id" => "gate", "cluster" => self.cluster_id };
        existing.map_or(filter.clone(), |field| filter.doc().with(field, raw! { "$exists" => true }))
    }

    async fn run(&self, command: DocBuf) -> Result<DocBuf> {
        let command = command.doc().with("maxTimeMS", OPERATION_TIMEOUT.as_millis() as i64);
        let result = tokio::time::timeout(OPERATION_TIMEOUT, self.backend.run(OWN_DATABASE, command)).await;
        match result {
            Ok(result) if !result.as_ref().is_err_and(|error| error.is(Code::MAX_TIME_EXPIRED)) => result,
            _ => Err(Error::new(
                Code::EXCEEDED_TIME_LIMIT,
                format!("{} has no primary with a majority", self.backend.name),
            )),
        }
    }
}

fn parse(gate: Doc) -> Result<Gate> {
    check_format(gate.int("format").unwrap_or(0) as i32)?;
    Ok(read_record(gate.bytes())?)
}
