//! The two collections. A document's collection, group and key follow from its `_id`.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result};
use bson::{Bson, Document, doc};
use futures_util::TryStreamExt;
use mongodb::{Client, Collection};

use super::history::{Stored, Version};

const DATABASE: &str = "chaos";
const KEYS: i64 = 6000;
/// Documents that share the field `group`, which isn't the key, so a filter on it asks every shard.
const GROUP: i64 = 40;
const LOADED: i64 = 10 * GROUP;
const CHUNKS: i64 = 6;

#[derive(Clone, Copy)]
pub struct Table {
    name: &'static str,
    is_hashed: bool,
    first_id: i64,
}

pub const TABLES: [Table; 2] = [
    Table { name: "ranged", is_hashed: false, first_id: 0 },
    Table { name: "hashed", is_hashed: true, first_id: 1_000_000_000 },
];

/// Each even `_id` shares its key with the next, so that a transaction on the two stays on one shard.
pub fn key(id: i64) -> i64 {
    id / 2 * 2477 % KEYS
}

pub fn group(id: i64) -> (Document, Range<i64>) {
    let first = id - id % GROUP;
    (doc! { "group": id / GROUP }, first..first + GROUP)
}

pub fn document(id: i64, write: i64) -> Document {
    doc! { "_id": id, "k": key(id), "group": id / GROUP, "n": 1_i64, "sum": write, "writes": [write] }
}

pub fn update(write: i64) -> Document {
    doc! { "$inc": { "n": 1_i64, "sum": write }, "$push": { "writes": write } }
}

/// A field that is missing gives a version that the checks reject.
pub fn version(document: &Document) -> Version {
    let field = |name| document.get_i64(name).unwrap_or(-1);
    Version(field("_id"), field("n").try_into().unwrap_or(0), field("sum"))
}

impl Table {
    pub fn namespace(self) -> String {
        format!("{DATABASE}.{}", self.name)
    }

    pub fn on(self, client: &Client) -> Collection<Document> {
        client.database(DATABASE).collection(self.name)
    }

    /// The documents that are there from the start, and that get the updates.
    pub fn loaded(self) -> Range<i64> {
        self.first_id..self.first_id + LOADED
    }

    pub fn all(self) -> Range<i64> {
        self.first_id..self.first_id + TABLES[1].first_id
    }

    pub async fn create(self, proxy: &Client) -> Result<()> {
        let (admin, namespace) = (proxy.database("admin"), self.namespace());
        let key = if self.is_hashed { Bson::from("hashed") } else { Bson::from(1) };
        admin.run_command(doc! { "shardCollection": &namespace, "key": { "k": key } }).await?;
        let index = doc! { "key": { "group": 1 }, "name": "group" };
        proxy.database(DATABASE).run_command(doc! { "createIndexes": self.name, "indexes": [index] }).await?;
        for chunk in 1..CHUNKS {
            let step = if self.is_hashed { i64::MAX / (CHUNKS / 2) } else { KEYS / CHUNKS };
            let middle = if self.is_hashed { (chunk - CHUNKS / 2) * step + 12_345 } else { chunk * step };
            admin.run_command(doc! { "split": &namespace, "middle": { "k": middle } }).await?;
        }
        Ok(())
    }

    /// In key order, from the catalog's own replica set.
    pub async fn chunks(self, catalog: &mongodb::Database) -> Result<Vec<Document>> {
        let chunks = catalog.collection("chunks");
        Ok(chunks.find(doc! { "ns": self.namespace() }).sort(doc! { "min": 1 }).await?.try_collect().await?)
    }

    /// All that the shards hold, read around the proxies.
    pub async fn stored(self, shards: &HashMap<String, Client>, chunks: &[Document]) -> Result<Vec<Stored>> {
        let position =
            if self.is_hashed { doc! { "$toHashedIndexKey": "$k" }.into() } else { Bson::from("$k") };
        let mut stored = Vec::new();
        for (shard, client) in shards {
            let mut documents =
                self.on(client).aggregate([doc! { "$set": { "position": &position } }]).await?;
            while let Some(document) = documents.try_next().await? {
                stored.push(Stored {
                    version: version(&document),
                    writes: document.get_array("writes")?.iter().filter_map(Bson::as_i64).collect(),
                    shard: shard.clone(),
                    owner: owner(chunks, document.get_i64("position")?)?,
                });
            }
        }
        Ok(stored)
    }
}

fn owner(chunks: &[Document], position: i64) -> Result<String> {
    // The first chunk's bound is MinKey.
    let min =
        |chunk: &Document| chunk.get_document("min").and_then(|min| min.get_i64("k")).unwrap_or(i64::MIN);
    let chunk = chunks.iter().rfind(|chunk| min(chunk) <= position).context("the chunks leave a gap")?;
    Ok(chunk.get_str("shard")?.to_owned())
}
