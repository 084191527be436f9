//! A catalog in memory, for tests of the pure parts.

use std::sync::Arc;

use bson::Uuid;
use bson::oid::ObjectId;

use super::records::{Bounds, CollectionRecord, RoutingRecord, ShardCopyRecord, ShardRecord};
use super::{Change, Edit};
use super::{Marks, Namespace, ShardId, Snapshot, Table};
use crate::core::key::KeyPattern;
use crate::core::wire::DocBuf;

/// A catalog that starts with the shards rs0, rs1 and rs2.
#[derive(Clone)]
pub struct MemoryCatalog {
    pub table: Arc<Table>,
    /// The snapshot that a proxy with the previous table would load.
    stored: Snapshot,
    /// The replies of the jobs that have finished.
    pub replies: Vec<DocBuf>,
}

/// Extended JSON, as BSON.
pub fn json(text: &str) -> DocBuf {
    let document: bson::Document =
        serde_json::from_str(text).unwrap_or_else(|error| panic!("{text}: {error}"));
    DocBuf::try_from(&document).unwrap()
}

impl MemoryCatalog {
    pub fn new() -> Self {
        let shard = |n| ShardRecord::new(&format!("rs{n}"), format!("rs{n}/host:1"), ShardId(n));
        let stored = Snapshot {
            routing: RoutingRecord::first(1),
            shards: (0..3).map(shard).collect(),
            removals: Some(Vec::new()),
            sessions: Vec::new(),
            databases: Vec::new(),
            collections: Vec::new(),
            chunks: Vec::new(),
            retries: Vec::new(),
            zones: Vec::new(),
        };
        MemoryCatalog {
            table: Arc::new(Table::default().advanced(stored.clone()).unwrap()),
            stored,
            replies: Vec::new(),
        }
    }

    pub fn commit(&mut self, build: impl FnOnce(&mut Change)) {
        let table = self.table.clone();
        let mut change = Change::new(&table);
        build(&mut change);
        let stored = &mut self.stored;
        stored.routing = RoutingRecord { epoch: stored.routing.epoch, ..change.routing() };
        stored.removals = Some(Vec::from_iter(change.removal()));
        (stored.databases, stored.collections) = (Vec::new(), Vec::new());
        (stored.chunks, stored.retries, stored.sessions) = (Vec::new(), Vec::new(), Vec::new());
        for edit in change.edits {
            match edit {
                Edit::Collection(record) => {
                    stored.collections.retain(|old| old.uuid != record.uuid);
                    stored.collections.push(record);
                }
                Edit::Database(record) => stored.databases.push(record),
                Edit::Sessions(shard, sessions) => {
                    stored.sessions.extend(sessions.records(shard, change.version))
                }
                Edit::Chunk(chunk) => stored.chunks.push(chunk),
                Edit::Retries(retries) => stored.retries.push(retries),
                Edit::Finished { reply, .. } => self.replies.push(reply),
                Edit::Started(..)
                | Edit::Successor { .. }
                | Edit::OrderingPoint(_)
                | Edit::Log { .. }
                | Edit::ForgetCollection(_)
                | Edit::RenameCollection(..)
                | Edit::ForgetChunks(_) => {}
                other => panic!("{other:?} isn't modelled"),
            }
        }
        self.table = Arc::new(table.advanced(stored.clone()).unwrap());
    }

    /// Raises the epoch, as a new leader does.
    pub fn raise_epoch(&mut self) {
        self.stored.routing.epoch += 1;
        self.commit(|_| {});
    }

    /// The chunks between the cuts go to rs0, rs1, rs2 and round again.
    pub fn shard(
        &mut self,
        namespace: &str,
        key: &str,
        cuts: &[&str],
        adjust: impl FnOnce(&mut CollectionRecord),
    ) {
        let pattern = KeyPattern::parse(json(key).doc()).unwrap();
        let whole = pattern.full_range();
        let cuts = cuts.iter().map(|cut| json(cut));
        let bounds: Vec<DocBuf> = [pattern.bound_doc(&whole.min)]
            .into_iter()
            .chain(cuts)
            .chain([pattern.bound_doc(&whole.max)])
            .collect();
        self.commit(|change| {
            let shard_copy = |n| ShardCopyRecord {
                shard: ShardId(n as u16),
                uuid: Uuid::from_bytes([n as u8; 16]),
                min_cluster_time: None,
            };
            let namespace = Namespace::parse(namespace).unwrap();
            let mut record = CollectionRecord::new(namespace, json(key), change.stamp(), ObjectId::new());
            record.shard_copies = (0..3.min(bounds.len() - 1)).map(shard_copy).collect();
            adjust(&mut record);
            for (index, pair) in bounds.windows(2).enumerate() {
                let bounds = Bounds { min: pair[0].clone(), max: pair[1].clone() };
                change.put_chunk(
                    &record,
                    ObjectId::new(),
                    bounds,
                    ShardId(index as u16 % 3),
                    Marks::default(),
                );
            }
            change.put_collection(record);
        });
    }
}
