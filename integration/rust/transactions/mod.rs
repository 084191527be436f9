//! Transactions and snapshots over several shards.

mod aborts;
mod clock;
mod commits;
mod crashes;
mod orphans;
mod redo;
mod snapshots;

use bson::{Document, doc};

use crate::harness::socket::session;
use crate::harness::{Cluster, Db, Shards, Transaction, code, eventually, has_label, number};

/// The key of each shard's document, which is also its `_id`.
const KEYS: [i32; 3] = [1, 101, 201];

async fn fixture(cluster: &Cluster, name: &str) -> Db {
    spread(cluster.db(name).await, cluster.shards.sets.len()).await
}

/// Gives `c` one document on each shard.
async fn spread(db: Db, shards: usize) -> Db {
    db.ranged("c", "k", &[100, 200][..shards - 1]).await;
    db.insert("c", KEYS[..shards].iter().map(|k| doc! { "_id": k, "k": k, "n": 0 })).await;
    db.await_settled("c").await;
    db
}

fn update(filter: Document, change: Document) -> Document {
    doc! { "update": "c", "updates": [{ "q": filter, "u": change }] }
}

fn add(key: i32, amount: i32) -> Document {
    update(doc! { "_id": key, "k": key }, doc! { "$inc": { "n": amount } })
}

/// An open transaction that has added 1 to each of these documents. The first one's shard decides it.
async fn adding(db: &Db, keys: &[i32]) -> Transaction {
    let mut transaction = Transaction::new();
    for key in keys {
        transaction.ok(db, add(*key, 1)).await;
    }
    transaction
}

async fn counters(db: &Db) -> Vec<i64> {
    db.find("c", doc! {}).await.iter().map(|document| number(document, "n")).collect()
}

/// Repeats a retryable write until its outcome is known. Gives false if the proxy says that it never will be.
async fn write_once(db: &Db, mut write: Document) -> bool {
    write.extend(doc! { "lsid": session(), "txnNumber": 1_i64, "writeConcern": { "w": "majority" } });
    let mut reply = Document::new();
    eventually("the write has an outcome", async || {
        reply = db.reply(write.clone()).await;
        !has_label(&reply, "RetryableWriteError")
    })
    .await;
    assert!(matches!(code(&reply), None | Some(217)), "{reply}");
    code(&reply).is_none()
}

/// Waits until the shards have no record left of any commit, but for those that outlast a driver's retries.
async fn await_empty_ledgers(shards: &Shards) {
    for client in &shards.direct {
        let ledger = client.database("_shardgate").collection::<Document>("commits");
        let records = doc! { "_id": { "$ne": "switch" }, "overwrite": null };
        eventually("a ledger is empty", async || {
            ledger.count_documents(records.clone()).await.is_ok_and(|count| count == 0)
        })
        .await;
    }
}
