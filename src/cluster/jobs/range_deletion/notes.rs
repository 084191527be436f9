//! Remembers which documents of an orphan range were written on the shard itself, so that they are saved before
//! anything deletes them. The notes are kept on that shard, and outlast its oplog.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use bson::oid::ObjectId;
use sha2::{Digest, Sha256};

use super::super::collections::{id_of, with_ids};
use crate::cluster::backend::Backend;
use crate::cluster::catalog::Origin;
use crate::cluster::context::Cluster;
use crate::core::command::majority;
use crate::core::error::Result;
use crate::core::key::{KeyRange, RangeMap};
use crate::core::routing::records::OrphanRangeRecord;
use crate::core::routing::{Collection, OWN_DATABASE, OrphanRange, ShardId};
use crate::core::wire::{Doc, DocBuf, List, ValueBuf};

pub const DIRECT_WRITES: &str = "directWrites";
const BATCH_NOTES_MAX: usize = 5000;

pub struct Notes {
    backend: Arc<Backend>,
    collection: Arc<Collection>,
    ranges: RangeMap<OrphanRangeRecord>,
    /// Whether the ranges have a note, once that is known.
    has_any: Option<bool>,
}

impl Notes {
    /// The ranges are all on the shard of `backend`.
    pub fn new(backend: Arc<Backend>, collection: &Arc<Collection>, ranges: &[&OrphanRange]) -> Self {
        let ranges = ranges.iter().map(|own| (own.range.clone(), own.record.clone())).collect();
        Notes { backend, collection: collection.clone(), ranges, has_any: None }
    }

    /// Takes each `_id` with the id of its range. The first note of a document stands, since it tells
    /// whether the move had left one.
    pub(super) async fn put(&mut self, written: &[(&ValueBuf, ObjectId, Origin)]) -> Result<()> {
        let names: HashMap<_, _> = self.records().map(|record| (record.id, record.first_id())).collect();
        let upsert = |&(id, range, origin): &(&ValueBuf, ObjectId, Origin)| {
            let range = *names.get(&range)?;
            let note = raw! { "$setOnInsert" => raw! { "range" => range, "origin" => origin.name() } };
            Some(raw! { "q" => raw! { "_id" => name_of(range, id) }, "u" => note, "upsert" => true })
        };
        for written in written.chunks(BATCH_NOTES_MAX) {
            self.has_any = Some(true);
            let updates: List = written.iter().filter_map(upsert).collect();
            let command =
                raw! { "update" => DIRECT_WRITES, "updates" => updates, "writeConcern" => majority() };
            self.backend.run(OWN_DATABASE, command).await?;
        }
        Ok(())
    }

    /// Takes every document in the ranges for written, since their shard has just failed to show its writes.
    pub(super) fn doubt(&mut self) {
        let doubted = |(range, record): &(_, OrphanRangeRecord)| {
            (KeyRange::clone(range), OrphanRangeRecord { doubted: true, ..record.clone() })
        };
        self.ranges = self.ranges.iter().map(doubted).collect();
    }

    /// Whether the ranges may have more than a move left there.
    pub async fn raise_doubt(&mut self) -> Result<bool> {
        if self.has_any.is_none() {
            let find =
                raw! { "find" => DIRECT_WRITES, "filter" => self.filter(), "hint" => "_id_", "limit" => 1 };
            self.has_any = Some(!self.backend.read(OWN_DATABASE, find).await?.is_empty());
        }
        Ok(self.has_any == Some(true) || self.records().any(|record| record.doubted))
    }

    /// Saves those of these documents that may have been written here, unless their owner has the same.
    /// `found` needs only each `_id` and key.
    pub async fn save(&mut self, cluster: &Cluster, found: &[DocBuf]) -> Result<()> {
        self.sift(cluster, found, true).await.map(drop)
    }

    /// The `_id`s of those that [`Notes::save`] would save, and of all that were inserted here. One that its
    /// owner has too must go as well, or it would come back once the owner's is deleted.
    pub async fn written(&mut self, cluster: &Cluster, found: &[DocBuf]) -> Result<Vec<(Origin, ValueBuf)>> {
        self.sift(cluster, found, false).await
    }

    /// Removes the notes, once their ranges have been deleted.
    pub async fn forget(&self) -> Result<()> {
        let deletes = list![raw! { "q" => self.filter(), "limit" => 0, "hint" => "_id_" }];
        let command =
            raw! { "delete" => DIRECT_WRITES, "deletes" => deletes, "writeConcern" => raw! { "w" => 1 } };
        self.backend.run(OWN_DATABASE, command).await.map(drop)
    }

    /// Holds only one reply's documents at a time.
    async fn sift(
        &mut self,
        cluster: &Cluster,
        found: &[DocBuf],
        saves: bool,
    ) -> Result<Vec<(Origin, ValueBuf)>> {
        let (origins, mut ids) = (self.origins(found).await?, Vec::new());
        if origins.is_empty() {
            return Ok(ids);
        }
        let namespace = self.collection.namespace();
        let mut cursor = self.backend.open(namespace.database(), self.find(origins.keys())).await?;
        while let Some(batch) = cursor.next(Doc::EMPTY).await? {
            let origin = |own: &DocBuf| id_of(own).and_then(|id| origins.get(&id).copied());
            let (inserted, others) =
                batch.into_iter().partition(|own| !saves && origin(own) == Some(Origin::Inserted));
            let unique = self.not_at_owner(cluster, others).await?.into_iter().chain::<Vec<DocBuf>>(inserted);
            let unique = Vec::from_iter(unique.map(|own| (origin(&own).unwrap_or(Origin::Unknown), own)));
            if saves {
                cluster.catalog.save(namespace, &self.backend.name, &unique).await?;
            }
            ids.extend(unique.iter().filter_map(|(origin, own)| Some((*origin, id_of(own)?))));
        }
        Ok(ids)
    }

    /// The `_id`s among `found` that have a note, or are in a doubted range.
    async fn origins(&mut self, found: &[DocBuf]) -> Result<BTreeMap<ValueBuf, Origin>> {
        let (mut origins, mut names) = (BTreeMap::new(), HashMap::new());
        if !self.raise_doubt().await? {
            return Ok(origins);
        }
        for document in found {
            let key = self.collection.pattern.key_of(document.doc()).ok();
            if let Some((range, id)) = key.and_then(|key| self.ranges.get(&key)).zip(id_of(document)) {
                origins.extend(range.doubted.then(|| (id.clone(), Origin::Unknown)));
                names.insert(name_of(range.first_id(), &id), id);
            }
        }
        let filter = raw! { "_id" => raw! { "$in" => names.keys().collect::<List>() } };
        for note in
            self.backend.read(OWN_DATABASE, raw! { "find" => DIRECT_WRITES, "filter" => filter }).await?
        {
            let id = note.doc().str("_id").and_then(|name| names.remove(name));
            origins.extend(id.map(|id| (id, Origin::of(note.doc()))));
        }
        Ok(origins)
    }

    /// Leaves out each document that a majority of its owner has, byte for byte.
    async fn not_at_owner(&self, cluster: &Cluster, mut documents: Vec<DocBuf>) -> Result<Vec<DocBuf>> {
        let (table, namespace) = (cluster.table(), self.collection.namespace());
        let collection = table.sharded(namespace)?;
        let mut ids: BTreeMap<ShardId, Vec<ValueBuf>> = BTreeMap::new();
        for document in &documents {
            if let Ok(key) = collection.pattern.key_of(document.doc()) {
                ids.entry(collection.chunks.owner(&key)).or_default().extend(id_of(document));
            }
        }
        let mut unique: HashSet<DocBuf> = documents.iter().cloned().collect();
        for (owner, ids) in ids {
            let find = self.find(&ids).doc().with("readConcern", raw! { "level" => "majority" });
            let mut cursor = cluster.backend(owner)?.open(namespace.database(), find).await?;
            while let Some(batch) = cursor.next(Doc::EMPTY).await? {
                batch.iter().for_each(|owned| _ = unique.remove(owned));
            }
        }
        documents.retain(|document| unique.contains(document));
        Ok(documents)
    }

    fn find<'i>(&self, ids: impl IntoIterator<Item = &'i ValueBuf>) -> DocBuf {
        let ids = Vec::from_iter(ids.into_iter().cloned());
        raw! { "find" => self.collection.namespace().collection(), "filter" => with_ids(&ids), "batchSize" => ids.len() as i64 + 1 }
    }

    fn filter(&self) -> DocBuf {
        raw! { "range" => raw! { "$in" => self.records().map(OrphanRangeRecord::first_id).collect::<List>() } }
    }

    fn records(&self) -> impl Iterator<Item = &OrphanRangeRecord> {
        self.ranges.iter().map(|(_, record)| record)
    }
}

/// A note is known by a digest, since an `_id` can be as large as a document.
fn name_of(range: ObjectId, id: &ValueBuf) -> String {
    let digest = Sha256::new().chain_update([id.value().kind]).chain_update(id.value().bytes).finalize();
    format!("{range} {}", hex::encode(&digest[..16]))
}
