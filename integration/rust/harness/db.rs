//! One test's database, through the proxy and on each shard.

use std::net::SocketAddr;

use bson::{Bson, Document, doc};
use futures_util::TryStreamExt;
use mongodb::{Client, Collection, Database};

use super::{Shards, Socket, code, connect, eventually, number, rows, sorted_ids};

/// Its methods panic on an error, unless they return the reply.
#[derive(Clone)]
pub struct Db {
    pub name: String,
    pub address: SocketAddr,
    pub client: Client,
    direct: Vec<Client>,
}

impl Db {
    pub async fn new(address: SocketAddr, name: &str, shards: &Shards) -> Self {
        let client = connect(&format!("mongodb://{address}/")).await;
        Self { name: name.to_owned(), address, client, direct: shards.direct.clone() }
    }

    pub fn ns(&self, collection: &str) -> String {
        format!("{}.{collection}", self.name)
    }

    pub fn database(&self) -> Database {
        self.client.database(&self.name)
    }

    pub fn collection(&self, name: &str) -> Collection<Document> {
        self.database().collection(name)
    }

    /// This database on one shard, around the proxy.
    pub fn direct(&self, shard: usize) -> Database {
        self.direct[shard].database(&self.name)
    }

    pub async fn socket(&self) -> Socket {
        Socket::connect(self.address).await
    }

    /// A command's reply as it came, on a connection of its own and with no session added.
    pub async fn reply(&self, command: Document) -> Document {
        self.socket().await.command(&self.name, command).await
    }

    pub async fn ok(&self, command: Document) -> Document {
        self.socket().await.ok(&self.name, command).await
    }

    pub async fn admin_reply(&self, command: Document) -> Document {
        self.socket().await.command("admin", command).await
    }

    pub async fn admin(&self, command: Document) -> Document {
        self.socket().await.ok("admin", command).await
    }

    /// Every document of a command's cursor.
    pub async fn query(&self, command: Document) -> Vec<Document> {
        self.socket().await.query(&self.name, command).await
    }

    pub async fn find(&self, collection: &str, filter: Document) -> Vec<Document> {
        self.query(doc! { "find": collection, "filter": filter, "sort": { "_id": 1 } }).await
    }

    pub async fn aggregate(&self, collection: &str, pipeline: &[Document]) -> Vec<Document> {
        self.query(doc! { "aggregate": collection, "pipeline": pipeline, "cursor": {} }).await
    }

    pub async fn insert(&self, collection: &str, documents: impl IntoIterator<Item = Document>) {
        let documents: Vec<_> = documents.into_iter().collect();
        self.ok(doc! { "insert": collection, "documents": documents }).await;
    }

    /// What one shard holds, owned or not, by `_id`.
    pub async fn stored(&self, shard: usize, collection: &str) -> Vec<Document> {
        let collection = self.direct(shard).collection(collection);
        collection.find(doc! {}).sort(doc! { "_id": 1 }).await.unwrap().try_collect().await.unwrap()
    }

    /// The `_id`s that each shard holds.
    pub async fn placement(&self, collection: &str) -> Vec<Vec<i64>> {
        let mut placement = Vec::new();
        for shard in 0..self.direct.len() {
            placement.push(sorted_ids(&self.stored(shard, collection).await));
        }
        placement
    }

    pub async fn shard(&self, collection: &str, key: Document) {
        let command =
            doc! { "shardCollection": self.ns(collection), "key": key, "collation": { "locale": "simple" } };
        self.admin(command).await;
    }

    pub async fn split(&self, collection: &str, middle: Document) {
        self.admin(doc! { "split": self.ns(collection), "middle": middle }).await;
    }

    /// Shards on one field. What lies below the first bound is on rs0, from there on rs1, and so on.
    pub async fn ranged(&self, collection: &str, field: &str, bounds: &[impl Into<Bson> + Clone]) {
        self.shard(collection, doc! { field: 1 }).await;
        let keys: Vec<_> = bounds.iter().map(|bound| doc! { field: bound.clone().into() }).collect();
        for key in &keys {
            self.split(collection, key.clone()).await;
        }
        for (index, key) in keys.into_iter().enumerate() {
            self.move_key(collection, key, index + 1).await;
        }
    }

    /// Moves the chunk that holds this key, and waits until the donor's copy is gone.
    pub async fn move_key(&self, collection: &str, key: Document, to: usize) {
        let to = format!("rs{to}");
        self.admin(doc! { "moveChunk": self.ns(collection), "find": key, "to": to, "_waitForDelete": true })
            .await;
    }

    /// Moves a chunk, given as in `config.chunks`.
    pub async fn move_chunk(&self, collection: &str, chunk: &Document, to: usize, wait_for_delete: bool) {
        self.admin(doc! {
            "moveChunk": self.ns(collection),
            "bounds": [chunk.get("min"), chunk.get("max")],
            "to": format!("rs{to}"),
            "_waitForDelete": wait_for_delete,
        })
        .await;
    }

    pub async fn config(&self, collection: &str, filter: Document) -> Vec<Document> {
        self.socket().await.query("config", doc! { "find": collection, "filter": filter }).await
    }

    /// The collection's entries in `config.chunks`, in key order.
    pub async fn chunks(&self, collection: &str) -> Vec<Document> {
        let entry = self.config("collections", doc! { "_id": self.ns(collection) }).await.remove(0);
        let find = doc! { "find": "chunks", "filter": { "uuid": entry.get("uuid") }, "sort": { "min": 1 } };
        self.socket().await.query("config", find).await
    }

    /// The shard that owns each chunk, in key order.
    pub async fn owners(&self, collection: &str) -> Vec<usize> {
        self.chunks(collection).await.iter().map(Self::owner).collect()
    }

    /// The shard named by an entry of `config.chunks`.
    pub fn owner(chunk: &Document) -> usize {
        chunk.get_str("shard").unwrap().trim_start_matches("rs").parse().unwrap()
    }

    /// Inserts documents of about 1 KB, with `k` as the key and an `_id` that no other key has.
    pub async fn fill(&self, collection: &str, keys: impl IntoIterator<Item = i64>) {
        let documents = keys.into_iter().map(|key| doc! { "k": key, "padding": "x".repeat(980) });
        self.collection(collection).insert_many(documents).ordered(false).await.unwrap();
    }

    pub async fn set_chunk_size(&self, collection: &str, megabytes: i32) {
        self.admin(doc! { "configureCollectionBalancing": self.ns(collection), "chunkSize": megabytes })
            .await;
    }

    /// The reply to an upsert into `config.settings`.
    pub async fn set(&self, id: &str, fields: Document) -> Document {
        let update = doc! { "q": { "_id": id }, "u": { "$set": fields }, "upsert": true };
        self.socket().await.command("config", doc! { "update": "settings", "updates": [update] }).await
    }

    /// What the balancer has yet to see to.
    pub async fn violation(&self, collection: &str) -> Option<String> {
        let status = self.admin(doc! { "balancerCollectionStatus": self.ns(collection) }).await;
        status.get_str("firstComplianceViolation").ok().map(str::to_owned)
    }

    pub async fn await_balance(&self, collection: &str) {
        eventually("the collection is balanced", async || self.violation(collection).await.is_none()).await;
        self.admin(doc! { "cleanupOrphaned": self.ns(collection) }).await;
    }

    /// Waits for the routing change that follows a move by a second, and for the proxy to have it. It
    /// would abort a transaction that began before it and meets the collection after it.
    pub async fn await_settled(&self, collection: &str) {
        let unsettled = doc! { "_id": self.ns(collection), "unsettled": true };
        // A proxy loads only what a majority has, so a flush after a local read could miss the change.
        let find =
            doc! { "find": "collections", "filter": unsettled, "readConcern": { "level": "majority" } };
        eventually("it settles", async || self.socket().await.query("config", find.clone()).await.is_empty())
            .await;
        self.admin(doc! { "flushRouterConfig": 1 }).await;
    }

    /// Waits until the balancer has begun and ended a look at every collection.
    pub async fn await_round(&self) {
        let rounds = async || number(&self.admin(doc! { "balancerStatus": 1 }).await, "numBalancerRounds");
        let target = rounds().await + 2;
        eventually("the balancer has made a round", async || rounds().await >= target).await;
    }

    /// How many documents each shard holds, owned or not.
    pub async fn counts(&self, collection: &str) -> Vec<u64> {
        let mut counts = Vec::new();
        for shard in 0..self.direct.len() {
            counts.push(
                self.direct(shard).collection::<Document>(collection).count_documents(doc! {}).await.unwrap(),
            );
        }
        counts
    }

    /// The names that one shard has in this database.
    pub async fn names_on(&self, shard: usize) -> Vec<String> {
        let mut names = self.direct(shard).list_collection_names().await.unwrap();
        names.retain(|name| !name.starts_with("system."));
        names.sort();
        names
    }

    /// The collection's entry in `config.collections`.
    pub async fn listing(&self, collection: &str) -> Option<Document> {
        self.config("collections", doc! { "_id": self.ns(collection) }).await.pop()
    }

    /// Runs a sharding command in the background.
    pub fn start(&self, command: Document) -> tokio::task::JoinHandle<Document> {
        let db = self.clone();
        tokio::spawn(async move { db.admin_reply(command).await })
    }

    /// The same for a command on this database.
    pub fn start_here(&self, command: Document) -> tokio::task::JoinHandle<Document> {
        let db = self.clone();
        tokio::spawn(async move { db.reply(command).await })
    }

    /// The shards whose profilers saw this command's collection used, and the command's reply.
    pub async fn asked(&self, command: Document) -> (Vec<usize>, Document) {
        let ns = self.ns(command.values().next().and_then(Bson::as_str).unwrap());
        let before = self.profiled(&ns).await;
        let reply = self.ok(command).await;
        let after = self.profiled(&ns).await;
        ((0..after.len()).filter(|&shard| after[shard] > before[shard]).collect(), reply)
    }

    async fn profiled(&self, ns: &str) -> Vec<u64> {
        let mut counts = Vec::new();
        for shard in 0..self.direct.len() {
            let database = self.direct(shard);
            database.run_command(doc! { "profile": 2 }).await.unwrap();
            let profile = database.collection::<Document>("system.profile");
            counts.push(profile.count_documents(doc! { "ns": ns }).await.unwrap());
        }
        counts
    }

    /// How many idle cursors the shards hold on a collection.
    pub async fn open_cursors(&self, collection: &str) -> usize {
        let mut total = 0;
        for client in &self.direct {
            let pipeline = [
                doc! { "$currentOp": { "idleCursors": true, "allUsers": true } },
                doc! { "$match": { "type": "idleCursor", "ns": self.ns(collection) } },
            ];
            let cursor = client.database("admin").aggregate(pipeline).await.unwrap();
            total += cursor.try_collect::<Vec<_>>().await.unwrap().len();
        }
        total
    }

    /// Runs each command and fails with all those whose error code isn't the one given.
    pub async fn expect_codes(&self, database: &str, expected: impl IntoIterator<Item = (i64, Document)>) {
        let mut wrong = Vec::new();
        for (want, command) in expected {
            let reply = self.socket().await.command(database, command.clone()).await;
            let explained = reply.contains_key("errmsg") || !rows(&reply, "writeErrors").is_empty();
            if code(&reply) != Some(want) || !explained {
                wrong.push(format!("{command} should fail with {want}, but gave {reply}"));
            }
        }
        assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    }
}
