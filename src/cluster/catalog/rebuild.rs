//! Turns a shard's [mirror](super::mirror) back into a catalog.

use std::collections::BTreeMap;

use bson::oid::ObjectId;
use bson::{RawDocument, RawDocumentBuf, doc};
use mongodb::options::ReadConcern;
use serde::Serialize;

use super::home::{points_elsewhere, routing_on};
use super::identity::IDENTITY;
use super::mirror::{self, Entry, WHOLE};
use super::open::cluster_on;
use super::{Catalog, IdentityRecord, JobRecord, by_id, deleted, named, records, snapshot};
use crate::cluster::backend::Backend;
use crate::core::error::Result;
use crate::core::routing::{Change, Edit, ShardId, Table};
use crate::core::wire::DocBuf;

/// The catalog as a shard's mirror has it.
pub struct Mirrored {
    pub table: Table,
    pub cluster_id: ObjectId,
    pub identity: IdentityRecord,
    /// The jobs that had started, and not finished.
    pub jobs: Vec<JobRecord>,
    pub last_former_shard: Option<ShardId>,
    entries: Vec<Entry>,
}

impl Mirrored {
    /// `None` if the shard has no mirror.
    pub async fn read(shard: &Backend) -> Result<Option<Mirrored>> {
        let (entries, mut table) = (mirror::read(shard).await?, Table::default());
        for entry in &entries {
            table = table.advanced(snapshot(&entry.rows, entry.is_partial)?)?;
        }
        let Some(Entry { rows, .. }) = entries.last() else { return Ok(None) };
        let cluster_id = named(rows, "version").find_map(|own| own.get_object_id("clusterId").ok());
        let former = named(rows, "formerShards").filter_map(|own| own.get_i32("_id").ok()).max();
        Ok(Some(Mirrored {
            table,
            cluster_id: cluster_id.ok_or_else(deleted)?,
            identity: records(rows, IDENTITY)?.pop().unwrap_or_default(),
            jobs: records(rows, "jobs")?,
            last_former_shard: former.map(|number| ShardId(number as u16)),
            entries,
        }))
    }

    /// The records of a collection that each entry has whole.
    fn latest(&self, name: &str) -> Vec<RawDocumentBuf> {
        self.entries
            .last()
            .into_iter()
            .flat_map(|own| named(&own.rows, name))
            .map(RawDocument::to_owned)
            .collect()
    }

    /// The last state of each record of a collection that the entries have only the changes of.
    fn gathered(&self, name: &str) -> Vec<RawDocumentBuf> {
        let all = self.entries.iter().flat_map(|entry| named(&entry.rows, name));
        let id =
            |record: &RawDocument| DocBuf::from(record.to_owned()).doc().get("_id").map(|id| id.to_buf());
        BTreeMap::from_iter(all.map(|record| (id(record), record.to_owned()))).into_values().collect()
    }

    /// No entry says which chunks are gone, so only the table knows.
    fn chunks(&self) -> Result<Vec<RawDocumentBuf>> {
        let mut change = Change { version: self.table.version, ..Change::new(&self.table) };
        for collection in self.table.collections().chain(self.table.temporary_collections()) {
            for chunk in collection.chunks.all() {
                change.put_chunk(
                    &collection.record,
                    chunk.id,
                    collection.bounds(&chunk.range),
                    chunk.shard,
                    chunk.marks,
                );
            }
        }
        stored(
            change
                .edits
                .iter()
                .filter_map(|edit| if let Edit::Chunk(chunk) = edit { Some(chunk) } else { None }),
        )
    }
}

impl Catalog {
    /// The cluster id and the routing version of the catalog that this very replica set holds, as far as it has them.
    /// A catalog that has moved away has no version.
    pub async fn present(&self) -> Result<Option<(ObjectId, Option<i64>)>> {
        let set = self.backend();
        let (routing, cluster_id) =
            tokio::try_join!(routing_on(&set, ReadConcern::majority()), cluster_on(&set))?;
        let routing = routing.filter(|own| !points_elsewhere(own));
        Ok(cluster_id.map(|id| (id, routing.and_then(|own| own.get_i64("version").ok()))))
    }

    /// Stores the mirrored catalog, marked as being recovered. An older catalog keeps its saved documents and its logs.
    pub async fn rebuild(&self, mirrored: &Mirrored, is_exact: bool) -> Result<()> {
        self.complete().await?;
        // Until these two are back, nobody takes the rest for a catalog.
        let last = ["routing", "version"];
        for name in last.into_iter().rev().chain(["removals", "ages"]) {
            self.replace(name, Vec::new()).await?;
        }
        let table = &mirrored.table;
        let collections = table.collections().chain(table.temporary_collections()).map(|own| &own.record);
        self.replace("collections", stored(collections)?).await?;
        self.replace("databases", stored(table.databases())?).await?;
        self.replace("tags", stored(table.zones())?).await?;
        self.replace("chunks", mirrored.chunks()?).await?;
        self.replace("leader", stored([doc! { "_id": "leader" }])?).await?;
        for name in ["retries", "sessions", "junctures"] {
            self.replace(name, mirrored.gathered(name)).await?;
        }
        for name in WHOLE.into_iter().chain(["shards", "formerShards", IDENTITY]) {
            self.replace(name, mirrored.latest(name)).await?;
        }
        self.begin_rebuilt(&mirrored.identity, is_exact).await?;
        for name in last {
            self.replace(name, mirrored.latest(name)).await?;
        }
        Ok(())
    }

    async fn replace(&self, name: &str, records: Vec<RawDocumentBuf>) -> Result<()> {
        let collection = self.database().collection::<RawDocumentBuf>(name);
        collection.delete_many(doc! {}).hint(by_id()).await?;
        if !records.is_empty() {
            collection.insert_many(records).await?;
        }
        Ok(())
    }
}

fn stored(records: impl IntoIterator<Item = impl Serialize>) -> Result<Vec<RawDocumentBuf>> {
    records.into_iter().map(|record| Ok(bson::serialize_to_raw_document_buf(&record)?)).collect()
}
