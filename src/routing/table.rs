//! The table itself, and how the next one is built from the last.

use std::collections::HashMap;
use std::sync::Arc;

use super::records::{
    Bounds, ChunkRecord, CollectionRecord, DatabaseRecord, DraftState, HoldRecord, RetriesRecord,
    RoutingRecord, ShardRecord, ZoneRecord,
};
use super::retired::Retired;
use super::{Chunk, Collection, Marks, Namespace, ShardId, ShardSet};
use crate::error::{Code, Error, Result};
use crate::key::{KeyPattern, KeyRange};
use crate::wire::Doc;

#[derive(Debug, Default)]
pub struct Table {
    pub version: i64,
    pub epoch: i64,
    pub holds: Vec<Hold>,
    shards: Vec<ShardRecord>,
    databases: HashMap<String, (DatabaseRecord, ShardId)>,
    collections: HashMap<Namespace, Arc<Collection>>,
    zones: Vec<ZoneRecord>,
    retired: Retired,
}

#[derive(Debug, PartialEq)]
pub struct Hold {
    pub record: HoldRecord,
    pub range: Option<KeyRange>,
}

#[derive(Clone, Copy)]
pub enum Location<'a> {
    Whole(ShardId),
    Sharded(&'a Arc<Collection>),
}

/// One consistent read of the catalog. Chunks and retries are only those newer than the last table.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub routing: RoutingRecord,
    pub shards: Vec<ShardRecord>,
    pub databases: Vec<DatabaseRecord>,
    pub collections: Vec<CollectionRecord>,
    pub chunks: Vec<ChunkRecord>,
    pub retries: Vec<RetriesRecord>,
    pub zones: Vec<ZoneRecord>,
}

impl Table {
    pub fn advanced(&self, snapshot: Snapshot) -> Result<Table> {
        let RoutingRecord { version, epoch, .. } = snapshot.routing;
        let mut table =
            Table { version, epoch, shards: snapshot.shards, zones: snapshot.zones, ..Table::default() };
        table.shards.sort_by_key(|shard| shard.number);
        table.retired = self.retired.with(&snapshot.retries);
        for database in snapshot.databases {
            let primary = table.shard_named(&database.primary)?;
            table.databases.insert(database.name.clone(), (database, primary));
        }
        let known: HashMap<_, _> = self.collections.values().map(|old| (old.record.uuid, old)).collect();
        let mut changes: HashMap<_, (Vec<ChunkRecord>, Vec<RetriesRecord>)> = HashMap::new();
        snapshot.chunks.into_iter().for_each(|chunk| changes.entry(chunk.uuid).or_default().0.push(chunk));
        snapshot
            .retries
            .into_iter()
            .for_each(|retries| changes.entry(retries.uuid).or_default().1.push(retries));
        for record in snapshot.collections {
            let collection = match (known.get(&record.uuid), changes.remove(&record.uuid)) {
                (Some(&old), None)
                    if (old.record.version, old.record.revision) == (record.version, record.revision) =>
                {
                    old.clone()
                }
                (old, changed) => {
                    let (chunks, retries) = changed.unwrap_or_default();
                    let parse = |pattern: &KeyPattern| table.parse_chunks(chunks, pattern);
                    Arc::new(Collection::new(record, old.map(|old| &***old), parse, &retries)?)
                }
            };
            table.collections.insert(collection.namespace().clone(), collection);
        }
        for record in snapshot.routing.holds {
            let bounded = record.range.as_ref().zip(table.collection(&record.scope));
            let range = bounded.map(|(bounds, collection)| bounds.range(&collection.pattern)).transpose()?;
            table.holds.push(Hold { record, range });
        }
        Ok(table)
    }

    fn parse_chunks(&self, records: Vec<ChunkRecord>, pattern: &KeyPattern) -> Result<Vec<Chunk>> {
        let parse = |ChunkRecord { id, min, max, shard, jumbo, split_at, .. }| {
            let (range, marks) = (Bounds { min, max }.range(pattern)?, Marks { is_jumbo: jumbo, split_at });
            Ok(Chunk { id, range, shard: self.shard_named(&shard)?, marks })
        };
        records.into_iter().map(parse).collect()
    }

    pub fn shards(&self) -> &[ShardRecord] {
        &self.shards
    }

    pub fn shard_ids(&self) -> ShardSet {
        self.shards.iter().map(|shard| shard.number).collect()
    }

    /// The home of `admin`, and of every database that the catalog doesn't list: the oldest shard.
    pub fn default_shard(&self) -> ShardId {
        self.shards.first().map_or(ShardId::FIRST, |shard| shard.number)
    }

    pub fn shard(&self, id: ShardId) -> Result<&ShardRecord> {
        let shard = self.shards.iter().find(|shard| shard.number == id);
        shard.ok_or_else(|| Error::new(Code::SHARD_NOT_FOUND, "the shard has been removed; choose another"))
    }

    /// Fails unless data may go to this shard.
    pub fn check_open(&self, id: ShardId) -> Result<()> {
        match self.shard(id)? {
            ShardRecord { draining: true, name, .. } => Err(Error::new(
                Code::SHARD_NOT_FOUND,
                format!(
                    "the shard {name} is draining, and takes no data; choose another, or run stopShardDraining"
                ),
            )),
            _ => Ok(()),
        }
    }

    pub fn shard_name(&self, id: ShardId) -> &str {
        self.shards.iter().find(|shard| shard.number == id).map_or("config", |shard| &shard.name)
    }

    /// By name, or by `set/host:port` as `listShards` shows it.
    pub fn shard_named(&self, name: &str) -> Result<ShardId> {
        let shard = self.shards.iter().find(|shard| shard.name == name || shard.host == name);
        shard.map(|shard| shard.number).ok_or_else(|| {
            let names: Vec<&str> = self.shards.iter().map(|shard| shard.name.as_str()).collect();
            Error::new(
                Code::SHARD_NOT_FOUND,
                format!("there is no shard {name:?}; the shards are {}", names.join(", ")),
            )
        })
    }

    pub fn database(&self, name: &str) -> Option<&DatabaseRecord> {
        self.databases.get(name).map(|(record, _)| record)
    }

    pub fn databases(&self) -> impl Iterator<Item = &DatabaseRecord> {
        self.databases.values().map(|(record, _)| record)
    }

    /// The home of a database's unsharded collections and its views.
    pub fn primary(&self, database: &str) -> ShardId {
        self.databases.get(database).map_or_else(|| self.default_shard(), |(_, primary)| *primary)
    }

    pub fn collection(&self, namespace: &Namespace) -> Option<&Arc<Collection>> {
        self.collections.get(namespace)
    }

    pub fn sharded(&self, namespace: &Namespace) -> Result<&Arc<Collection>> {
        self.collection(namespace).ok_or_else(|| {
            Error::new(
                Code::NOT_SHARDED,
                format!("{namespace} is not sharded; run shardCollection on it first"),
            )
        })
    }

    /// Those that clients know.
    pub fn collections(&self) -> impl Iterator<Item = &Arc<Collection>> {
        self.collections.values().filter(|collection| collection.record.draft.is_none())
    }

    pub fn drafts(&self) -> impl Iterator<Item = &Arc<Collection>> {
        self.collections.values().filter(|collection| collection.record.draft.is_some())
    }

    /// Whether resharding may by now have replaced the collection on some shard.
    pub fn is_being_replaced(&self, namespace: &Namespace) -> bool {
        let has_chosen = |job| {
            self.drafts().any(|own| own.record.made_by == job && own.record.draft == Some(DraftState::Chosen))
        };
        self.holds.iter().any(|hold| hold.record.scope == *namespace && has_chosen(hold.record.job))
    }

    /// A collection can have zones before it is sharded.
    pub fn zones(&self) -> &[ZoneRecord] {
        &self.zones
    }

    pub fn zones_of<'a>(&'a self, namespace: &'a Namespace) -> impl Iterator<Item = &'a ZoneRecord> {
        self.zones.iter().filter(move |zone| zone.ns == *namespace)
    }

    pub fn collections_in(&self, database: &str) -> impl Iterator<Item = &Arc<Collection>> {
        self.collections().filter(move |collection| collection.namespace().database() == database)
    }

    pub fn locate(&self, namespace: &Namespace) -> Location<'_> {
        match self.collection(namespace) {
            Some(collection) => Location::Sharded(collection),
            None => Location::Whole(self.primary(namespace.database())),
        }
    }

    /// A view's `viewOn`, `pipeline` and `collation`. Only views beside sharded collections are known.
    pub fn view(&self, namespace: &Namespace) -> Option<Doc<'_>> {
        let views = &self.database(namespace.database())?.views;
        views.iter().find(|view| view.name == namespace.collection()).map(|view| view.options.doc())
    }

    pub fn retired(&self) -> &Retired {
        &self.retired
    }

    pub fn holds_on<'a>(&'a self, namespace: &Namespace) -> impl Iterator<Item = &'a Hold> {
        self.holds.iter().filter(|hold| hold.record.scope.overlaps(namespace))
    }

    /// Whether a plan for `namespace` made from one table is as good under the other.
    pub fn routes_alike(&self, other: &Table, namespace: &Namespace) -> bool {
        let versions = |table: &Table| -> (ShardId, Option<i64>, Option<i64>) {
            // An entry that only restates the default changes nothing.
            let primary = table.primary(namespace.database());
            let database = table.database(namespace.database());
            let database =
                database.filter(|record| primary != table.default_shard() || !record.views.is_empty());
            let collection = match table.collection(namespace) {
                Some(collection) => Some(collection.record.version),
                // Whether a database has sharded collections decides how its views and itself are treated.
                None if namespace.is_database() || *namespace == namespace.views() => table
                    .collections_in(namespace.database())
                    .map(|collection| collection.record.version)
                    .max(),
                None => None,
            };
            (primary, database.map(|record| record.version), collection)
        };
        self.version == other.version
            || (versions(self) == versions(other) && self.holds_on(namespace).eq(other.holds_on(namespace)))
    }
}
