//! Builds the next routing table from the last one and the catalog's newer records, reusing what is
//! unchanged.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bson::Uuid;

use super::records::{
    Bounds, ChunkRecord, CollectionRecord, DatabaseRecord, RemovalRecord, RetriesRecord, RoutingRecord,
    SessionsRecord, ShardRecord, ZoneRecord,
};
use super::table::CriticalSection;
use super::{Chunk, Collection, Marks, Table};
use crate::core::error::Result;
use crate::core::key::KeyPattern;

/// One consistent read of the catalog. Chunks, retries and sessions are only those newer than the last table.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub routing: RoutingRecord,
    pub shards: Vec<ShardRecord>,
    /// If this is set, the databases, collections and zones are also only those newer than the last table.
    pub removals: Option<Vec<RemovalRecord>>,
    pub databases: Vec<DatabaseRecord>,
    pub collections: Vec<CollectionRecord>,
    pub chunks: Vec<ChunkRecord>,
    pub retries: Vec<RetriesRecord>,
    pub sessions: Vec<SessionsRecord>,
    pub zones: Vec<ZoneRecord>,
}

/// The new chunks and retry records of each collection.
type Parts = HashMap<Uuid, (Vec<ChunkRecord>, Vec<RetriesRecord>)>;

impl Table {
    pub fn advanced(&self, mut snapshot: Snapshot) -> Result<Table> {
        let RoutingRecord { format, version, epoch, upgraded, expired, critical_sections, .. } =
            snapshot.routing;
        snapshot.shards.sort_by_key(|shard| shard.number);
        let (retired, donors) = (self.retired.clone(), self.donors.clone());
        let shards = snapshot.shards;
        let mut table =
            Table { format, version, epoch, upgraded, expired, shards, retired, donors, ..Table::default() };
        if expired > self.expired {
            table.donors.expire(expired);
        }
        table.donors.load(&snapshot.sessions, &snapshot.retries, expired);
        table.retired.load(&snapshot.retries);

        let mut parts = Parts::new();
        snapshot.chunks.into_iter().for_each(|chunk| parts.entry(chunk.uuid).or_default().0.push(chunk));
        for retries in snapshot.retries.into_iter().filter(|retries| retries.retired.is_none()) {
            parts.entry(retries.uuid).or_default().1.push(retries);
        }
        let mut records = snapshot.collections;
        let known: Vec<_> = match &snapshot.removals {
            None => self.collections.values().collect(),
            Some(removals) => {
                table.keep_from(self, removals);
                records.extend(table.records_of(&parts, &records));
                // The last table has a renamed collection under its old name, which is among the removals.
                let removed = removals.iter().flat_map(|removal| &removal.collections);
                let names = removed.chain(records.iter().map(|record| &record.namespace));
                names.filter_map(|name| self.collection(name)).collect()
            }
        };
        let known: HashMap<_, _> = known.into_iter().map(|old| (old.record.uuid, old)).collect();

        for database in snapshot.databases {
            let primary = table.shard_named(&database.primary)?;
            table.databases.insert(database.name.clone(), Arc::new((database, primary)));
        }
        if !snapshot.zones.is_empty() {
            table.forget_zones(snapshot.zones.iter().map(|zone| zone.id).collect());
            Arc::make_mut(&mut table.zones).extend(snapshot.zones);
        }
        for record in records {
            let collection = match (known.get(&record.uuid), parts.remove(&record.uuid)) {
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
            table.list(collection);
        }
        for record in critical_sections {
            let bounded = record.range.as_ref().zip(table.collection(&record.scope));
            let range = bounded.map(|(bounds, collection)| bounds.range(&collection.pattern)).transpose()?;
            table.critical_sections.push(CriticalSection { record, range });
        }
        Ok(table)
    }

    /// Takes over the old table's entries, less the removed ones. Any that was listed again after its removal
    /// comes back with the newer records.
    fn keep_from(&mut self, old: &Table, removals: &[RemovalRecord]) {
        (self.databases, self.zones) = (old.databases.clone(), old.zones.clone());
        (self.collections, self.eventful) = (old.collections.clone(), old.eventful.clone());
        for removal in removals {
            removal.databases.iter().for_each(|name| self.databases.remove(name));
            for name in &removal.collections {
                self.collections.remove(name.as_str());
                self.eventful.remove(name.as_str());
            }
        }
        self.forget_zones(removals.iter().flat_map(|removal| &removal.zones).copied().collect());
    }

    fn forget_zones(&mut self, ids: HashSet<bson::oid::ObjectId>) {
        if !ids.is_empty() {
            Arc::make_mut(&mut self.zones).retain(|zone| !ids.contains(&zone.id));
        }
    }

    /// The known records of the collections that have new chunks or retry records, but no record in `newer`.
    fn records_of(&self, parts: &Parts, newer: &[CollectionRecord]) -> Vec<CollectionRecord> {
        let newer: HashSet<_> = newer.iter().map(|record| record.uuid).collect();
        let find = |uuid: Uuid, chunks: &[ChunkRecord]| {
            let named = chunks.first().and_then(|chunk| self.collection(&chunk.ns));
            named.filter(|named| named.record.uuid == uuid).or_else(|| self.with_uuid(uuid))
        };
        let others = parts.iter().filter(|(uuid, _)| !newer.contains(uuid));
        others.filter_map(|(uuid, (chunks, _))| Some(find(*uuid, chunks)?.record.clone())).collect()
    }

    fn list(&mut self, collection: Arc<Collection>) {
        let (name, record) = (collection.namespace().clone(), &collection.record);
        match record.may_have_orphans
            || record.unsplittable
            || record.temporary.is_some()
            || !record.orphaned.is_empty()
        {
            true => self.eventful.insert(name.clone(), collection.clone()),
            false => self.eventful.remove(name.as_str()),
        }
        self.collections.insert(name, collection);
    }

    fn parse_chunks(&self, records: Vec<ChunkRecord>, pattern: &KeyPattern) -> Result<Vec<Chunk>> {
        let parse = |ChunkRecord { id, min, max, shard, jumbo, split_at, .. }| {
            let (range, marks) = (Bounds { min, max }.range(pattern)?, Marks { is_jumbo: jumbo, split_at });
            Ok(Chunk { id, range, shard: self.shard_named(&shard)?, marks })
        };
        records.into_iter().map(parse).collect()
    }
}
