//! A shard sheds requests, with the labels on which a driver sends any command again.

use bson::{Document, bson, doc};

use crate::harness::socket::{batch, session};
use crate::harness::{Cluster, Db, Shards, Transaction, code, has_label, ids, number, rows, run};

const SHED: i64 = 462;

/// The collection `c` has the keys 0 to 99 on rs0, and 100 to 199 on rs1.
async fn fixture(cluster: &Cluster, name: &str) -> Db {
    let db = cluster.db(name).await;
    db.ranged("c", "_id", &[100]).await;
    db.insert("c", (0..200).map(|id| doc! { "_id": id, "n": 0 })).await;
    db.await_settled("c").await;
    db
}

/// Has rs1 shed these commands so many times, or else until it is told otherwise.
async fn shed(db: &Db, commands: &[&str], namespace: Option<&str>, times: Option<i32>) {
    let labels = ["SystemOverloadedError", "RetryableError", "NoWritesPerformed"];
    let mut data = doc! { "failCommands": commands, "errorCode": SHED, "errorLabels": &labels[..] };
    data.extend(namespace.map(|name| ("namespace".to_owned(), db.ns(name).into())));
    let mode = times.map_or(bson!("alwaysOn"), |times| bson!({ "times": times }));
    let fail = doc! { "configureFailPoint": "failCommand", "mode": mode, "data": data };
    db.direct(1).client().database("admin").run_command(fail).await.unwrap();
}

async fn recover(db: &Db) {
    shed(db, &["insert"], None, Some(0)).await;
}

#[track_caller]
fn assert_is_shed(reply: &Document, may_be_repeated: bool) {
    assert_eq!(code(reply), Some(SHED), "{reply}");
    for label in ["RetryableError", "NoWritesPerformed"] {
        assert_eq!(has_label(reply, label), may_be_repeated, "{reply}");
    }
}

/// The counters of the first document on each shard.
async fn counters(db: &Db) -> [i64; 2] {
    let found = db.find("c", doc! { "_id": { "$in": [0, 100] } }).await;
    [number(&found[0], "n"), number(&found[1], "n")]
}

fn increment(keys: &[i32]) -> Document {
    let updates = keys.iter().map(|key| doc! { "q": { "_id": key }, "u": { "$inc": { "n": 1 } } });
    doc! { "update": "c", "updates": Vec::from_iter(updates) }
}

fn in_transaction(mut command: Document, lsid: &Document, starts: bool) -> Document {
    command.extend(doc! { "lsid": lsid, "txnNumber": 1_i64, "autocommit": false });
    command.extend(starts.then(|| ("startTransaction".to_owned(), true.into())));
    command
}

#[test]
fn a_shed_request_may_be_repeated_only_if_nothing_ran() {
    run(async {
        let shards = Shards::start_with(&[1, 1], &["--setParameter", "enableTestCommands=1"]).await;
        let cluster = Cluster::on(shards, |_| {}).await;
        writes(&fixture(&cluster, "writes").await).await;
        cursors(&fixture(&cluster, "cursors").await).await;
        transactions(&fixture(&cluster, "transactions").await).await;
        definitions(&fixture(&cluster, "definitions").await).await;
        elsewhere(&cluster, &fixture(&cluster, "elsewhere").await).await;
    });
}

/// The proxy that was shed must not take the transaction for aborted, since it has committed through another.
async fn elsewhere(cluster: &Cluster, db: &Db) {
    let (other, mut transaction) = (cluster.another_proxy().await, Transaction::new());
    shed(db, &["update"], Some("c"), None).await;
    assert_is_shed(&transaction.clone().reply(db, increment(&[100])).await, true);
    recover(db).await;
    let through_other = cluster.shards.db(&other, &db.name).await;
    transaction.ok(&through_other, increment(&[100])).await;
    transaction.commit(&through_other).await;
    assert!(transaction.outcome(db).await);
    assert_eq!(counters(db).await, [0, 1]);
    other.shutdown().await;
}

async fn writes(db: &Db) {
    db.insert("source", [0, 100].map(|id| doc! { "_id": id })).await;
    let add = doc! { "into": "c", "whenMatched": [{ "$set": { "n": { "$add": ["$n", 1] } } }] };
    let merge = doc! { "aggregate": "source", "pipeline": [{ "$merge": add }], "cursor": {} };
    shed(db, &["aggregate"], None, None).await;
    assert_is_shed(&db.reply(merge.clone()).await, false);
    shed(db, &["aggregate"], None, Some(1)).await;
    db.ok(merge).await;
    assert_eq!(counters(db).await, [2, 1]);

    shed(db, &["update"], Some("c"), None).await;
    assert_is_shed(&db.reply(increment(&[100])).await, true);
    assert_is_shed(&db.reply(increment(&[100, 0])).await, true);
    let partly = db.reply(increment(&[0, 100])).await;
    assert_is_shed(&partly, false);
    assert_eq!((number(&partly, "n"), number(&rows(&partly, "writeErrors")[0], "index")), (1, 1));
    let mut retryable = increment(&[0, 100]);
    retryable.extend(doc! { "lsid": session(), "txnNumber": 1_i64 });
    let failed = db.reply(retryable.clone()).await;
    assert_is_shed(&failed, false);
    assert!(has_label(&failed, "RetryableWriteError"), "{failed}");
    recover(db).await;
    assert_eq!(number(&db.ok(retryable).await, "n"), 2);
    assert_eq!(counters(db).await, [4, 2]);

    shed(db, &["count"], Some("c"), None).await;
    assert_is_shed(&db.reply(doc! { "count": "c" }).await, true);
    shed(db, &["fsync"], None, None).await;
    assert_is_shed(&db.admin_reply(doc! { "fsync": 1 }).await, false);
    recover(db).await;
}

async fn cursors(db: &Db) {
    for (filter, expected) in [(doc! { "_id": { "$gte": 100 } }, 100..200), (doc! {}, 0..200)] {
        let find = doc! { "find": "c", "filter": filter, "sort": { "_id": 1 }, "batchSize": 2 };
        let (mut seen, id) = batch(&db.ok(find).await);
        let more = doc! { "getMore": id, "collection": "c", "batchSize": 1000 };
        shed(db, &["getMore"], Some("c"), None).await;
        // A merge first gives what it has.
        let refusal = loop {
            match db.reply(more.clone()).await {
                reply if code(&reply).is_some() => break reply,
                reply => seen.extend(batch(&reply).0),
            }
        };
        assert_is_shed(&refusal, true);
        recover(db).await;
        seen.extend(batch(&db.ok(more).await).0);
        assert_eq!(ids(&seen), Vec::from_iter(expected));
    }

    let watch = doc! { "aggregate": "c", "pipeline": [{ "$changeStream": {} }], "cursor": {} };
    let more = doc! { "getMore": batch(&db.ok(watch).await).1, "collection": "c", "maxTimeMS": 60_000 };
    shed(db, &["getMore"], Some("c"), Some(1)).await;
    db.insert("c", [doc! { "_id": 200 }]).await;
    assert_eq!(batch(&db.ok(more.clone()).await).0.len(), 1);
    shed(db, &["getMore"], Some("c"), None).await;
    let ended = db.reply(more).await;
    assert_is_shed(&ended, false);
    assert!(has_label(&ended, "ResumableChangeStreamError"), "{ended}");
    recover(db).await;
}

async fn transactions(db: &Db) {
    let commit = doc! { "commitTransaction": 1 };
    // The shed statement is the transaction's first, or else its first on that shard.
    for starts in [true, false] {
        let lsid = session();
        if !starts {
            db.ok(in_transaction(doc! { "find": "c", "filter": { "_id": 0 } }, &lsid, true)).await;
        }
        let write = in_transaction(increment(&[100]), &lsid, starts);
        shed(db, &["update"], Some("c"), Some(1)).await;
        assert_is_shed(&db.reply(write.clone()).await, true);
        db.ok(write).await;
        shed(db, &["commitTransaction"], None, Some(1)).await;
        db.admin(in_transaction(commit.clone(), &lsid, false)).await;
    }
    assert_eq!(counters(db).await, [0, 2]);

    let lsid = session();
    shed(db, &["update"], Some("c"), None).await;
    let aborted = db.reply(in_transaction(increment(&[0, 100]), &lsid, true)).await;
    assert_is_shed(&aborted, false);
    assert!(has_label(&aborted, "TransientTransactionError"), "{aborted}");
    recover(db).await;
    assert_eq!(code(&db.admin_reply(in_transaction(commit, &lsid, false)).await), Some(251));
    assert_eq!(counters(db).await, [0, 2]);
}

async fn definitions(db: &Db) {
    db.ok(doc! { "createIndexes": "c", "indexes": [{ "key": { "n": 1 }, "name": "n" }] }).await;
    // More often than one request is retried.
    shed(db, &["dropIndexes"], None, Some(5)).await;
    db.ok(doc! { "dropIndexes": "c", "index": "n" }).await;
    for shard in 0..2 {
        assert_eq!(db.direct(shard).collection::<Document>("c").list_index_names().await.unwrap(), ["_id_"]);
    }
}
