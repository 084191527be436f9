//! What a replica set stores. A copy shares all that a write leaves alone.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;

use super::refusal;
use crate::cluster::catalog::{JobRecord, LeaderRecord};
use crate::cluster::commit::change::Change;
use crate::cluster::fence::gate::Gate;
use crate::cluster::fence::ledger::marker_id;
use crate::core::error::{Code, Result};
use crate::core::key::{Key, KeyRange};
use crate::core::routing::fixture::MemoryCatalog;
use crate::core::routing::records::CriticalSectionRecord;
use crate::core::routing::{Edit, Namespace, ShardId, Table};
use crate::core::wire::{DocBuf, Timestamp, ValueBuf};

/// A document's `_id`: its collection's number times [`KEYS`], plus its shard key.
pub type Id = i32;
pub const KEYS: Id = 1000;

/// The number of a client's write.
pub type Mark = usize;
/// A document: the insert that made it, and then each increment, so that a check can name the one
/// that is lost or doubled.
pub type Marks = Rc<[Mark]>;

#[derive(Clone, Default)]
pub struct Data {
    pub gate: Rc<Gate>,
    pub documents: Rc<BTreeMap<Id, Marks>>,
    /// The copies that resharding fills, by the routing version that named each.
    pub temporary_collections: Rc<BTreeMap<i64, BTreeMap<Id, Marks>>>,
    /// For each collection, the last temporary resharding collection that took its place. It stands for the
    /// collection's UUID.
    pub generations: Rc<BTreeMap<Id, i64>>,
    /// Each collection has a fencing token for each role.
    pub tokens: Rc<BTreeMap<(Id, Role), i64>>,
    /// Each checkpoint is stored beside the token that guards it.
    pub checkpoints: Rc<BTreeMap<(Id, Role), DocBuf>>,
    /// `config.transactions`, by client.
    pub sessions: Rc<BTreeMap<u8, Session>>,
    /// The number of each session's last transaction that has committed.
    pub commits: Rc<BTreeMap<i64, i64>>,
    /// The records of commits on several shards, by `_id`.
    pub ledger: Rc<BTreeMap<String, DocBuf>>,
    pub catalog: Option<Rc<Catalog>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Copy,
    RangeDeletion,
}

/// A session's last retryable write.
#[derive(Clone, Copy)]
pub struct Session {
    pub number: i64,
    pub time: Timestamp,
}

#[derive(Clone)]
pub struct Catalog {
    pub routing: Rc<MemoryCatalog>,
    pub leader: LeaderRecord,
    /// The unfinished ones.
    pub jobs: Rc<Vec<JobRecord>>,
}

impl Data {
    pub fn catalog(&self) -> &Catalog {
        self.catalog.as_ref().expect("this replica set should have the catalog")
    }

    pub fn catalog_mut(&mut self) -> &mut Catalog {
        Rc::make_mut(self.catalog.as_mut().expect("this replica set should have the catalog"))
    }

    /// Gives the documents of this temporary resharding collection, or without one those of the clients'
    /// collections.
    pub fn holding(&self, temporary: Option<i64>) -> Result<&BTreeMap<Id, Marks>> {
        let Some(temporary) = temporary else { return Ok(&self.documents) };
        self.temporary_collections.get(&temporary).ok_or_else(|| refusal(Code::UUID_MISMATCH))
    }

    /// What the intent with this `_id` holds, if there is one.
    pub fn changes_of(&self, intent: &str) -> Option<Vec<Change>> {
        let (_, changes) = self.ledger.get(intent)?.doc().get("changes")?.as_binary()?;
        Some(Change::decode(Bytes::copy_from_slice(changes)).expect("the model damages no record"))
    }

    /// The documents of the intents that have no marker.
    pub fn intended(&self) -> impl Iterator<Item = Id> {
        let open = self.ledger.keys().filter(|id| !self.ledger.contains_key(&marker_id(id)));
        let changes = open.filter_map(|id| self.changes_of(id)).flatten();
        changes.filter_map(|change| Some(change.id.value().as_int()? as Id))
    }

    pub fn documents_in(&self, ids: Range<Id>) -> impl Iterator<Item = (Id, Marks)> {
        self.documents.range(ids).map(|(id, marks)| (*id, marks.clone()))
    }
}

impl Catalog {
    pub fn apply(&mut self, critical_sections: Vec<CriticalSectionRecord>, edits: Vec<Edit>) {
        for edit in &edits {
            match edit {
                Edit::Finished { job, .. } => Rc::make_mut(&mut self.jobs).retain(|other| other.id != *job),
                Edit::Started(id, is_started) => {
                    let jobs = Rc::make_mut(&mut self.jobs).iter_mut();
                    jobs.filter(|job| job.id == *id).for_each(|job| job.started = *is_started);
                }
                _ => {}
            }
        }
        Rc::make_mut(&mut self.routing)
            .commit(|change| (change.critical_sections, change.edits) = (critical_sections, edits));
    }
}

pub fn namespace_of(collection: Id) -> Namespace {
    Namespace::new("db", &collection.to_string())
}

pub fn collection_of(namespace: &Namespace) -> Id {
    namespace.collection().parse().expect("a collection is named for its number")
}

pub fn ids_of(collection: Id, range: &KeyRange) -> Range<Id> {
    let number = |key: &Key| Some(key.values().next()?.as_int()? as Id);
    let first = collection * KEYS;
    first + number(&range.min).unwrap_or(0)..first + number(&range.max).unwrap_or(KEYS)
}

/// Each collection has a unique index, in which a document has the same value as this other one of its chunk.
pub fn twin_of(id: Id) -> Id {
    id ^ 1
}

pub fn key_of(id: Id) -> Key {
    Key::of(ValueBuf::new(id % KEYS).value())
}

pub fn owner_of(table: &Table, id: Id) -> ShardId {
    table.sharded(&namespace_of(id / KEYS)).unwrap().chunks.owner(&key_of(id))
}

/// Stores each value under its key. `None` deletes.
pub fn store<K: Ord + Clone, V: Clone>(
    stored: &mut Rc<BTreeMap<K, V>>,
    writes: impl IntoIterator<Item = (K, Option<V>)>,
) {
    for (key, value) in writes {
        drop(match value {
            Some(value) => Rc::make_mut(stored).insert(key, value),
            None => Rc::make_mut(stored).remove(&key),
        });
    }
}
