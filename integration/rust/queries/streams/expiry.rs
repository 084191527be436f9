//! A TTL index deletes the copies that a move brings or leaves, while their documents live on.

use bson::{DateTime, Document, doc};
use shardgate::Step;

use super::{Stream, summary};
use crate::harness::socket::batch;
use crate::harness::{Cluster, Db, Shards, code, eventually, ids, rows, run};

async fn let_expire(db: &Db, shard: usize, is_on: bool) {
    let admin = db.direct(shard).client().database("admin");
    admin.run_command(doc! { "setParameter": 1, "ttlMonitorEnabled": is_on }).await.unwrap();
}

async fn await_stored(db: &Db, shard: usize, expected: &[i64]) {
    eventually("the rest has expired", async || ids(&db.stored(shard, "c").await) == expected).await;
}

/// The documents 1 to 3 are in one chunk on rs0, and are due. No shard deletes them yet.
async fn fixture(cluster: &Cluster, name: &str) -> Db {
    let db = cluster.db(name).await;
    tokio::join!(let_expire(&db, 0, false), let_expire(&db, 1, false));
    db.ranged("c", "k", &[100]).await;
    db.split("c", doc! { "k": 0 }).await;
    let expiry = doc! {
        "key": { "at": 1 }, "name": "at", "expireAfterSeconds": 0, "partialFilterExpression": { "isKept": false },
    };
    db.ok(doc! { "createIndexes": "c", "indexes": [expiry] }).await;
    db.insert(
        "c",
        (1..=3).map(|id| doc! { "_id": id, "k": id, "at": DateTime::from_millis(0), "isKept": false }),
    )
    .await;
    db
}

/// Puts off the expiry of the document 1, and takes 2 out of the index.
async fn keep_two(db: &Db) {
    for (key, change) in [(1, doc! { "at": DateTime::MAX }), (2, doc! { "isKept": true })] {
        db.collection("c").update_one(doc! { "k": key }, doc! { "$set": change }).await.unwrap();
    }
}

/// Each stream's deletes, up to an insert on each shard that marks the present.
async fn deletes(db: &Db, streams: Vec<Stream>, marks: [i32; 2]) -> Vec<Vec<String>> {
    db.insert("c", marks.map(|key| doc! { "_id": key, "k": key })).await;
    let mut all = Vec::new();
    for mut stream in streams {
        let mut seen = Vec::new();
        while !marks.iter().all(|mark| seen.contains(&format!("insert {mark}"))) {
            seen.extend(stream.batch(100).await.iter().map(restored).map(|event| summary(&event)));
        }
        seen.retain(|event| event.starts_with("delete"));
        seen.sort();
        all.push(seen);
    }
    all
}

fn restored(event: &Document) -> Document {
    event.get_document("moved").unwrap_or(event).clone()
}

#[test]
fn the_expiry_of_a_copy_is_no_delete_of_its_document() {
    run(async {
        let shards = Shards::start_with(&[1, 1], &["--setParameter", "ttlMonitorSleepSecs=1"]).await;
        let cluster = Cluster::on(shards, |_| {}).await;
        on_the_donor(&fixture(&cluster, "donor").await).await;
        on_the_recipient(&cluster, &fixture(&cluster, "recipient").await).await;
    });
}

async fn on_the_donor(db: &Db) {
    let (_, cursor) = batch(&db.ok(doc! { "find": "c", "batchSize": 1 }).await);
    db.admin(doc! { "moveChunk": db.ns("c"), "find": { "k": 1 }, "to": "rs1" }).await;
    let reshaping = doc! { "$replaceWith": { "_id": "$_id", "moved": "$$ROOT" } };
    let reshaped = Stream::open(db.address, &db.name, 1, doc! {}, &[reshaping]).await;
    let plain = Stream::of(db, doc! {}).await;
    let start = plain.token.clone();
    keep_two(db).await;
    // These deletes are real, though their `_id`s live again, on the same shard and on the other.
    for (id, key) in [(4, -4), (5, 105)] {
        db.insert("c", [doc! { "_id": id, "k": -id }]).await;
        db.collection("c").delete_one(doc! { "k": -id }).await.unwrap();
        db.insert("c", [doc! { "_id": id, "k": key }]).await;
    }
    let_expire(db, 0, true).await;
    await_stored(db, 0, &[4]).await;
    assert_eq!(deletes(db, vec![plain, reshaped], [-10, 110]).await, [["delete 4", "delete 5"]; 2]);

    db.ok(doc! { "killCursors": "c", "cursors": [cursor] }).await;
    db.await_settled("c").await;
    let reports = db.config("changelog", doc! { "what": "rangeDeletion.expired", "ns": db.ns("c") }).await;
    let reason = reports[0].get_document("details").unwrap().get_str("reason").unwrap();
    assert!(reason.contains("deleted 3 of the orphans on rs0"), "{reason}");
    assert!(
        reason.contains("2 of them live on")
            && ["_id 1, 2", "_id 2, 1"].iter().any(|ids| reason.ends_with(ids)),
        "{reason}"
    );
    assert!(rows(&db.admin(doc! { "listSavedDocuments": db.ns("c") }).await, "saved").is_empty());
    let late = Stream::of(db, doc! { "resumeAfter": start }).await;
    assert_eq!(deletes(db, vec![late], [-11, 111]).await, [["delete 4", "delete 5"]]);
    let live = Stream::of(db, doc! {}).await;
    let_expire(db, 1, true).await;
    await_stored(db, 1, &[1, 2, 5, 110, 111]).await;
    assert_eq!(deletes(db, vec![live], [-12, 112]).await, [["delete 3"]]);
}

async fn on_the_recipient(cluster: &Cluster, db: &Db) {
    let inserted = DateTime::now().timestamp_millis();
    let stop = cluster.proxy.stop_at(&db.ns("c"), Step::Copied);
    let moving =
        db.start(doc! { "moveChunk": db.ns("c"), "find": { "k": 1 }, "to": "rs1", "_waitForDelete": true });
    stop.reached().await;
    let stream = Stream::of(db, doc! {}).await;
    keep_two(db).await;
    // An insert on another shard in the second before a delete may be the later of the two.
    eventually("the inserts are clearly earlier", async || {
        DateTime::now().timestamp_millis() > inserted + 2000
    })
    .await;
    let_expire(db, 1, true).await;
    await_stored(db, 1, &[]).await;
    // The move won't bring the document 3 again, so this is the only word of its end.
    assert_eq!(deletes(db, vec![stream], [-10, 110]).await, [["delete 3"]]);
    drop(stop);
    assert_eq!(code(&moving.await.unwrap()), None);
    await_stored(db, 1, &[1, 2, 110]).await;
}
