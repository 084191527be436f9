//! The advisor, the doctor, balancing by load, and the HTTP port, all under real traffic.

mod advisor;
mod commits;
mod doctor;
mod health;
mod heat;
mod http;

use std::net::SocketAddr;

use bson::{DateTime, Document, Timestamp, doc};
use shardgate::Settings;
use tokio::sync::{OnceCell, RwLock};

use crate::harness::{Cluster, Db, Socket};

/// The keys are those below it, and each shard has a third.
const KEYS: i64 = 3000;

/// Tests that need the balancer on read this, and those that stop or spoil it write it.
static BALANCER: RwLock<()> = RwLock::const_new(());

/// Three shards whose balancer is on.
async fn watched() -> &'static Cluster {
    static SHARED: OnceCell<Cluster> = OnceCell::const_new();
    let start = async || {
        let cluster = Cluster::start_with(&[1, 1, 1], |settings: &mut Settings| {
            settings.http = Some(([127, 0, 0, 1], 0).into())
        })
        .await;
        cluster.db("start").await.admin(doc! { "balancerStart": 1 }).await;
        cluster
    };
    SHARED.get_or_init(start).await
}

/// Puts a primary's cluster time ahead of the wall clock. Without access control, mongod follows any time that a
/// client shows it.
async fn advance_cluster_time(primary: SocketAddr, seconds: i64) {
    let ahead =
        Timestamp { time: (DateTime::now().timestamp_millis() / 1000 + seconds) as u32, increment: 1 };
    let hash = bson::Binary { subtype: bson::spec::BinarySubtype::Generic, bytes: vec![0; 20] };
    let gossip = doc! { "clusterTime": ahead, "signature": { "hash": hash, "keyId": 0_i64 } };
    let mut socket = Socket::connect(primary).await;
    socket.ok("admin", doc! { "appendOplogNote": 1, "data": {}, "$clusterTime": gossip }).await;
}

/// Goes through all keys, in no order.
fn scattered(turn: i64) -> i64 {
    turn * 1861 % KEYS
}

/// Shards a collection by `k`, and gives it 600 documents.
async fn populate(db: &Db, name: &str, document: impl Fn(i64) -> Document) {
    db.ranged(name, "k", &[KEYS / 3, KEYS * 2 / 3]).await;
    db.ok(doc! { "insert": name, "documents": Vec::from_iter((0..600).map(document)), "ordered": false })
        .await;
}

fn ordinary(turn: i64) -> Document {
    doc! { "k": scattered(turn), "other": turn }
}

/// One after another, on one connection.
async fn send(db: &Db, count: i64, command: impl Fn(i64) -> Document) {
    let mut socket = db.socket().await;
    for turn in 0..count {
        socket.ok(&db.name, command(turn)).await;
    }
}

fn find(name: &str, key: i64) -> Document {
    doc! { "find": name, "filter": { "k": key } }
}

/// Four in five are in the first tenth of the keys.
fn hot_key(turn: i64) -> i64 {
    if turn % 5 == 0 { scattered(turn / 5) } else { scattered(turn) / 10 }
}
