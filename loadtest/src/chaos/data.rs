//! The collections. A document's collection, group and key follow from its `_id`.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result};
use bson::{Bson, Document, doc};
use futures_util::TryStreamExt;
use mongodb::{Client, Collection, Cursor, Database};

use super::history::{Stored, Version};

const DATABASE: &str = "chaos";
pub const KEYS: i64 = 6000;
/// Documents that share the field `group`, which isn't the key, so a filter on it asks every shard.
const GROUP: i64 = 40;
const LOADED: i64 = 10 * GROUP;
const CHUNKS: i64 = 6;
/// The `_id`s that each collection has to itself.
const IDS: i64 = 1_000_000_000;
/// It isn't sharded, and has one document for each transfer.
const OUTBOX: &str = "outbox";
/// The catalog's failovers are those of rs0, so the outbox is on another shard.
const PRIMARY_SHARD: &str = "rs1";

#[derive(Clone, Copy)]
pub struct Table {
    name: &'static str,
    is_hashed: bool,
    first_id: i64,
    loaded: i64,
}

pub const TABLES: [Table; 2] = [
    Table { name: "ranged", is_hashed: false, first_id: 0, loaded: LOADED },
    Table { name: "hashed", is_hashed: true, first_id: IDS, loaded: LOADED },
];
/// They are few, so that transfers and plain writes meet. Each balance starts at zero.
pub const ACCOUNTS: Table = Table { name: "accounts", is_hashed: false, first_id: 2 * IDS, loaded: GROUP };
/// Its documents have any key, and checks of their own.
pub const CLAIMS: Table = Table { name: "claims", is_hashed: false, first_id: 0, loaded: 0 };
pub const SHARDED: [Table; 3] = [TABLES[0], TABLES[1], ACCOUNTS];

/// An account's field `notes` has a list of writes of its own, so the checks take it for a document.
pub fn notes_id(account: i64) -> i64 {
    account + IDS
}

pub fn outbox_id(transfer: i64) -> i64 {
    4 * IDS + transfer
}

pub fn outbox(client: &Client) -> Collection<Document> {
    client.database(DATABASE).collection(OUTBOX)
}

pub async fn create(proxy: &Client) -> Result<()> {
    let enable = doc! { "enableSharding": DATABASE, "primaryShard": PRIMARY_SHARD };
    proxy.database("admin").run_command(enable).await?;
    proxy.database(DATABASE).create_collection(OUTBOX).await?;
    for table in SHARDED.into_iter().chain([CLAIMS]) {
        table.create(proxy).await?;
    }
    let name = doc! { "key": { "name": 1 }, "name": "name", "unique": true, "sparse": true };
    proxy.database(DATABASE).run_command(doc! { "createIndexes": CLAIMS.name, "indexes": [name] }).await?;
    Ok(())
}

/// All that the shards hold, read around the proxies.
pub async fn stored(shards: &HashMap<String, Client>, catalog: &Database) -> Result<Vec<Stored>> {
    let mut all = Vec::new();
    for (shard, client) in shards {
        for table in SHARDED {
            let (chunks, mut documents) = (table.chunks(catalog).await?, table.with_positions(client).await?);
            while let Some(document) = documents.try_next().await? {
                let owner = owner(&chunks, document.get_i64("position")?)?;
                for part in [&document].into_iter().chain(document.get_document("notes")) {
                    all.push(as_stored(part, shard, owner)?);
                }
            }
        }
        let mut documents = outbox(client).find(doc! {}).await?;
        while let Some(document) = documents.try_next().await? {
            all.push(as_stored(&document, shard, PRIMARY_SHARD)?);
        }
    }
    Ok(all)
}

pub fn by_key(id: i64) -> Document {
    doc! { "k": key(id), "_id": id }
}

/// Filters for so many ranges of the key, which together match every document.
pub fn key_ranges(count: i64) -> Vec<Document> {
    (0..count).map(|at| doc! { "k": { "$gte": at * KEYS / count, "$lt": (at + 1) * KEYS / count } }).collect()
}

/// Each even `_id` shares its key with the next, so that a transaction on the two stays on one shard.
fn key(id: i64) -> i64 {
    id / 2 * 2477 % KEYS
}

pub fn group(id: i64) -> (Document, Range<i64>) {
    let first = id - id % GROUP;
    (doc! { "group": id / GROUP }, first..first + GROUP)
}

pub fn document(id: i64, write: i64) -> Document {
    let mut document = doc! { "_id": id, "k": key(id), "serial": id, "group": id / GROUP, "n": 1_i64, "sum": write, "writes": [write] };
    if ACCOUNTS.loaded().contains(&id) {
        document.insert("notes", self::document(notes_id(id), write));
    }
    document
}

pub fn update(write: i64) -> Document {
    doc! { "$inc": { "n": 1_i64, "sum": write }, "$push": { "writes": write } }
}

pub fn credit(write: i64, amount: i64) -> Document {
    doc! { "$inc": { "n": 1_i64, "sum": write, "balance": amount }, "$push": { "writes": write } }
}

pub fn note(write: i64) -> Document {
    doc! { "$inc": { "notes.n": 1_i64, "notes.sum": write }, "$push": { "notes.writes": write } }
}

pub fn balance(document: &Document) -> i64 {
    document.get_i64("balance").unwrap_or(0)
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
        self.first_id..self.first_id + self.loaded
    }

    pub fn all(self) -> Range<i64> {
        self.first_id..self.first_id + IDS
    }

    async fn create(self, proxy: &Client) -> Result<()> {
        let (admin, namespace) = (proxy.database("admin"), self.namespace());
        let key = if self.is_hashed { Bson::from("hashed") } else { Bson::from(1) };
        // One collection opts out, so that its inserts run plainly, as those of new ObjectIds do.
        let unique_ids = self.name != TABLES[0].name;
        admin
            .run_command(doc! { "shardCollection": &namespace, "key": { "k": key }, "uniqueIds": unique_ids })
            .await?;
        let mut indexes = vec![doc! { "key": { "group": 1 }, "name": "group" }];
        // Every write changes `n`, so on one collection all of them run as transactions that probe the other shards.
        indexes.extend(
            self.is_hashed.then(|| doc! { "key": { "serial": 1, "n": 1 }, "name": "serial", "unique": true }),
        );
        proxy.database(DATABASE).run_command(doc! { "createIndexes": self.name, "indexes": indexes }).await?;
        for chunk in 1..CHUNKS {
            let step = if self.is_hashed { i64::MAX / (CHUNKS / 2) } else { KEYS / CHUNKS };
            let middle = if self.is_hashed { (chunk - CHUNKS / 2) * step + 12_345 } else { chunk * step };
            admin.run_command(doc! { "split": &namespace, "middle": { "k": middle } }).await?;
        }
        Ok(())
    }

    /// In key order, from the catalog's own replica set.
    pub async fn chunks(self, catalog: &Database) -> Result<Vec<Document>> {
        let chunks = catalog.collection("chunks");
        Ok(chunks.find(doc! { "ns": self.namespace() }).sort(doc! { "min": 1 }).await?.try_collect().await?)
    }

    /// A shard's documents, each with its `position` among the bounds of the chunks.
    async fn with_positions(self, shard: &Client) -> Result<Cursor<Document>> {
        let position =
            if self.is_hashed { doc! { "$toHashedIndexKey": "$k" }.into() } else { Bson::from("$k") };
        Ok(self.on(shard).aggregate([doc! { "$set": { "position": position } }]).await?)
    }
}

fn as_stored(document: &Document, shard: &str, owner: &str) -> Result<Stored> {
    Ok(Stored {
        version: version(document),
        writes: document.get_array("writes")?.iter().filter_map(Bson::as_i64).collect(),
        balance: balance(document),
        shard: shard.into(),
        owner: owner.into(),
    })
}

fn owner(chunks: &[Document], position: i64) -> Result<&str> {
    // The first chunk's bound is MinKey.
    let min =
        |chunk: &Document| chunk.get_document("min").and_then(|min| min.get_i64("k")).unwrap_or(i64::MIN);
    let chunk = chunks.iter().rfind(|chunk| min(chunk) <= position).context("the chunks leave a gap")?;
    Ok(chunk.get_str("shard")?)
}
