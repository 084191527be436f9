//! A cluster knows its own replica sets from copies of them, and from their past.

mod catalog_moves;
mod copies;
mod joining;
mod losses;
mod members;
mod old_layouts;
mod restores;

use std::fs;
use std::net::SocketAddr;
use std::path::Path;

use bson::{Document, doc};
use mongodb::Client;
use shardgate::dev::{ReplicaSet, Server};
use shardgate::{Proxy, Recovery, Settings};
use tempfile::TempDir;

use crate::harness::{Cluster, Db, Shards, Socket, code, eventually, ids, number, rows};

/// `app.c` has the documents 1 on rs0, and 101 on rs1.
async fn start() -> (Cluster, Db) {
    let cluster = Cluster::start(&[1, 1]).await;
    let db = cluster.db("app").await;
    db.ranged("c", "k", &[100]).await;
    insert(&db, &[1, 101]).await;
    db.await_settled("c").await;
    (cluster, db)
}

async fn insert(db: &Db, keys: &[i32]) {
    db.insert("c", keys.iter().map(|key| doc! { "_id": key, "k": key })).await;
}

async fn all(db: &Db) -> Vec<i64> {
    ids(&db.find("c", doc! {}).await)
}

/// Waits until the collection can be read, and has these documents.
async fn await_all(db: &Db, expected: &[i64]) {
    let find = doc! { "find": "c", "maxTimeMS": 500 };
    eventually("the shards serve", async || code(&db.reply(find.clone()).await).is_none()).await;
    assert_eq!(all(db).await, expected);
}

async fn own(set: &Client, collection: &str) -> Document {
    set.database("_shardgate").collection(collection).find_one(doc! {}).await.unwrap().unwrap()
}

/// Waits until a backup that was taken before the call is from the past.
async fn await_counting(shards: &Shards) {
    await_counting_on(shards, 0).await;
}

/// The same with the catalog on this set.
async fn await_counting_on(shards: &Shards, home: usize) {
    let counter = async || {
        let counters = own(&shards.direct[home], "identity").await.get_document("counters").cloned();
        counters.ok().filter(|counters| counters.contains_key("1")).map_or(0, |own| number(&own, "1"))
    };
    let target = counter().await + 3;
    eventually("the counters have risen", async || counter().await >= target).await;
}

/// The shard's row in `clusterStatus`.
async fn status(db: &Db, shard: usize) -> Document {
    rows(&db.admin(doc! { "clusterStatus": 1 }).await, "shards").remove(shard)
}

fn settings_for(set: &str, member: SocketAddr) -> Settings {
    let mut settings = Settings::new(format!("mongodb://{member}/?replicaSet={set}"));
    settings.listen.set_port(0);
    settings
}

fn with_catalog(mut settings: Settings, set: &ReplicaSet) -> Settings {
    settings.catalog = Some(set.uri());
    settings
}

async fn refused_start(settings: &Settings) -> String {
    format!("{:#}", Proxy::start(settings.clone()).await.err().expect("the proxy has started"))
}

async fn refused_recovery(recovery: &Recovery, settings: &Settings) -> String {
    format!("{:#}", recovery.run(settings).await.unwrap_err())
}

#[track_caller]
fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "`{words}` is not in: {text}");
}

/// A member's files, as a snapshot of its disk has them.
struct Backup(TempDir);

impl Backup {
    async fn of(member: &Server) -> Backup {
        let (backup, mut socket) = (Backup(TempDir::new().unwrap()), Socket::connect(member.address()).await);
        socket.ok("admin", doc! { "fsync": 1, "lock": true }).await;
        copy_files(member.data_path(), backup.0.path());
        socket.ok("admin", doc! { "fsyncUnlock": 1 }).await;
        backup
    }

    async fn restore(&self, member: &Server) {
        member.kill();
        fs::remove_dir_all(member.data_path()).unwrap();
        copy_files(self.0.path(), member.data_path());
        member.restart().await.unwrap();
    }

    /// On another port, as the only member of a set that keeps the original's name and id.
    async fn restore_elsewhere(&self, set: &str) -> Server {
        let copy = Server::mongod(&["--replSet", set]).await.unwrap();
        self.restore(&copy).await;
        let mut socket = Socket::connect(copy.address()).await;
        eventually("the copy goes by its own address", async || {
            let members = [doc! { "_id": 0, "host": copy.address().to_string() }];
            let config = doc! { "_id": set, "version": 1, "members": members.to_vec() };
            code(&socket.command("admin", doc! { "replSetReconfig": config, "force": true }).await).is_none()
        })
        .await;
        await_primary(&copy).await;
        copy
    }
}

async fn await_primary(member: &Server) {
    eventually("it is the primary", async || {
        let hello = Socket::connect(member.address()).await.ok("admin", doc! { "hello": 1 }).await;
        hello.get_bool("isWritablePrimary").unwrap()
    })
    .await;
}

fn copy_files(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if from.is_dir() {
            copy_files(&from, &to);
        } else if let Err(error) = fs::copy(from, to) {
            // mongod renames the journal files that it has made in advance.
            assert_eq!(error.kind(), std::io::ErrorKind::NotFound);
        }
    }
}

/// Waits until the leader has found no misplaced document after a recovery.
async fn await_movable(db: &Db) {
    let is_clear = async || !db.listing("c").await.unwrap().contains_key("restored");
    eventually("the collection may move", is_clear).await;
    db.await_settled("c").await;
}
