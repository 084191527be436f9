//! The records that commits on several shards leave on one shard.
//!
//! Each record's `_id` is its commit's id with a suffix. A shard that takes part gets an *intent* outside the
//! transaction, and a *marker* inside it. The shard that decides gets a *decision* inside its transaction.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::core::error::Result;
use crate::core::routing::{Namespace, ShardId};
use crate::core::wire::{Doc, DocBuf, Timestamp, read_record};

pub const LEDGER: &str = "commits";
/// The record by which a reader asks new commits to wait. The shard's first commit makes it, and it stays.
pub const SWITCH: &str = "switch";
const MARKER: &str = ".marker";
const DECISION: &str = ".decision";
const OVERWRITE: &str = ".overwrite";

/// A transaction, as any proxy can name it to one shard.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Branch {
    pub shard: ShardId,
    /// Its `lsid` with its user, its `txnNumber`, and its other fields that each command must repeat.
    pub envelope: DocBuf,
}

/// Says that a transaction must commit on this shard if its decision exists, and holds what it has written.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Intent {
    pub id: String,
    pub own: Branch,
    pub decider: Branch,
    /// How the gate's names for the transaction's proxy begin. The proxy may register again while it commits.
    pub proxy: String,
    /// The shard's election term, which the transaction can't outlive.
    pub term: i64,
    /// A cluster time from before the intent was stored.
    pub time: Timestamp,
    pub namespaces: Vec<Namespace>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decision {
    pub id: String,
    /// The shards that have an intent.
    pub participants: Vec<ShardId>,
}

/// The span of a shard's time in which a redo has overwritten writes that nobody had acknowledged.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Overwrite {
    pub id: String,
    pub from: Timestamp,
    pub until: Timestamp,
}

/// One read of a shard's records.
#[derive(Default)]
pub struct Ledger {
    pub term: i64,
    pub time: Option<Timestamp>,
    /// The intents without a marker, whose transactions have yet to commit here.
    pub open: Vec<Intent>,
    /// The intents with one.
    pub marked: Vec<Intent>,
    pub decisions: Vec<Decision>,
    pub overwrites: Vec<Overwrite>,
    /// The `_id`s of the markers and further pieces whose intents have gone.
    pub strays: Vec<String>,
    /// Whether the shard has ever had an intent.
    pub is_used: bool,
}

#[derive(Deserialize)]
struct Record {
    #[serde(rename = "_id")]
    id: String,
    intent: Option<Intent>,
    decision: Option<Decision>,
    overwrite: Option<Overwrite>,
}

impl Ledger {
    pub fn new<'a>(
        term: i64,
        time: Option<Timestamp>,
        records: impl Iterator<Item = Doc<'a>>,
    ) -> Result<Ledger> {
        let (mut ledger, mut intents, mut others) =
            (Ledger { term, time, ..Ledger::default() }, Vec::new(), BTreeSet::new());
        for record in records {
            match read_record(record.bytes())? {
                Record { intent: Some(intent), .. } => intents.push(intent),
                Record { decision: Some(decision), .. } => ledger.decisions.push(decision),
                Record { overwrite: Some(overwrite), .. } => ledger.overwrites.push(overwrite),
                Record { id, .. } if id == SWITCH => ledger.is_used = true,
                Record { id, .. } => drop(others.insert(id)),
            }
        }
        let heads = BTreeSet::from_iter(intents.iter().map(|intent| intent.id.as_str()));
        ledger.strays = others.iter().filter(|id| !heads.contains(commit_of(id))).cloned().collect();
        (ledger.marked, ledger.open) =
            intents.into_iter().partition(|intent| others.contains(&marker_id(&intent.id)));
        Ok(ledger)
    }

    pub fn decision(&self, id: &str) -> Option<&Decision> {
        self.decisions.iter().find(|decision| decision.id == id)
    }

    pub fn open_intent(&self, id: &str) -> Option<&Intent> {
        self.open.iter().find(|intent| intent.id == id)
    }
}

impl Intent {
    pub fn touches(&self, scopes: &[Namespace]) -> bool {
        self.namespaces.iter().any(|own| scopes.iter().any(|scope| scope.overlaps(own)))
    }

    /// Its record, without what the transaction has written.
    pub fn record(&self) -> Result<DocBuf> {
        record(self.id.clone(), "intent", self)
    }

    /// The `_id`s of its record and of its marker.
    pub fn record_ids(&self) -> [String; 2] {
        [self.id.clone(), marker_id(&self.id)]
    }
}

impl Decision {
    pub fn record(&self) -> Result<DocBuf> {
        record(self.record_id(), "decision", self)
    }

    pub fn record_id(&self) -> String {
        format!("{}{DECISION}", self.id)
    }
}

impl Overwrite {
    pub fn record(&self) -> Result<DocBuf> {
        record(self.record_id(), "overwrite", self)
    }

    pub fn record_id(&self) -> String {
        format!("{}{OVERWRITE}", self.id)
    }
}

pub fn marker_id(commit: &str) -> String {
    format!("{commit}{MARKER}")
}

/// The id of the commit that a record belongs to, which is also the `_id` of its intent.
pub fn commit_of(record_id: &str) -> &str {
    record_id.split_once('.').map_or(record_id, |(commit, _)| commit)
}

fn record(id: String, kind: &str, content: &impl Serialize) -> Result<DocBuf> {
    Ok(raw! { "_id" => id, kind => DocBuf::from(bson::serialize_to_raw_document_buf(content)?) })
}
