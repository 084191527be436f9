//! A shard that loses its part of a transaction after the commit has been decided.

use bson::{Document, doc};
use shardgate::Step;

use super::{add, adding, await_empty_ledgers, counters, fixture, update};
use crate::harness::{Cluster, Db, Transaction, eventually, run};

/// Commits, but first has rs1 lose the transaction without an election, and runs `meanwhile` before the redo.
async fn commit_with_loss(
    cluster: &Cluster,
    db: &Db,
    transaction: &Transaction,
    meanwhile: impl Future<Output = ()>,
) {
    let stop_at = |step| cluster.proxy.stop_at(&db.ns("c"), Step::Before(step));
    let (committing, redoing) = (stop_at("commit participant"), stop_at("redo"));
    let fault = async {
        committing.reached().await;
        cluster.shards.direct[1].database("admin").run_command(doc! { "killAllSessions": [] }).await.ok();
        meanwhile.await;
        drop(committing);
        redoing.reached().await;
        drop(redoing);
    };
    tokio::join!(async { assert!(transaction.outcome(db).await) }, fault);
}

async fn saved(cluster: &Cluster) -> Vec<Document> {
    let db = cluster.shards.db(&cluster.proxy, "_shardgate").await;
    db.stored(0, "savedDocuments").await
}

#[test]
fn a_redo_writes_what_each_kind_of_statement_did() {
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let db = fixture(&cluster, "redo_kinds").await;
        db.ok(doc! { "createIndexes": "c", "indexes": [{ "key": { "k": 1, "u": 1 }, "name": "u", "unique": true }] }).await;
        db.insert("c", (0..12).map(|u| doc! { "_id": 1000 + u, "k": 150, "u": u, "odd": u % 2 == 1 })).await;
        let mut transaction = adding(&db, &[1, 101]).await;
        let set = |id: i32, u: i32| update(doc! { "_id": id, "k": 150 }, doc! { "$set": { "u": u } });
        let many = |filter: Document, change: Document| doc! { "update": "c", "updates": [{ "q": filter, "u": change, "multi": true }] };
        for statement in [
            // The first two trade their unique values.
            set(1000, -1),
            set(1001, 0),
            set(1000, 1),
            doc! { "insert": "c", "documents": [{ "k": 151, "$literal": { "a.b": "$n" } }, { "_id": 5.5, "k": 152 }] },
            many(doc! { "odd": true }, doc! { "$currentDate": { "at": { "$type": "timestamp" } } }),
            many(doc! { "k": 150, "$sampleRate": 0.5 }, doc! { "$set": { "sampled": true } }),
            doc! { "update": "c", "updates": [{ "q": { "k": 160 }, "u": [{ "$set": { "r": { "$rand": {} } } }], "upsert": true }] },
            doc! { "update": "c", "updates": [{ "q": { "k": 150, "u": 4 }, "u": { "u": 40, "k": 150 } }, { "q": { "k": 150, "u": 40 }, "u": { "$inc": { "u": 1 } } }] },
            doc! { "findAndModify": "c", "query": { "k": 150 }, "sort": { "u": -1 }, "update": { "$set": { "last": true } } },
            doc! { "findAndModify": "c", "query": { "k": 150, "u": 7 }, "remove": true },
            doc! { "delete": "c", "deletes": [{ "q": { "k": 150, "u": { "$in": [8, 9] } }, "limit": 0 }, { "q": { "k": 150, "u": { "$in": [5, 6] } }, "limit": 1 }] },
            doc! { "insert": "c", "documents": [{ "_id": 1008, "k": 153 }] },
        ] {
            transaction.ok(&db, statement).await;
        }
        let expected = db.query(transaction.wrap(doc! { "find": "c", "sort": { "_id": 1 } })).await;
        commit_with_loss(&cluster, &db, &transaction, async {}).await;
        // As text, the order of the fields counts too.
        assert_eq!(format!("{:?}", db.find("c", doc! {}).await), format!("{expected:?}"));
        assert_eq!(saved(&cluster).await, []);
        await_empty_ledgers(&cluster.shards).await;
    });
}

#[test]
fn a_redo_never_overwrites_an_acknowledged_write() {
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let db = fixture(&cluster, "redo_rivals").await;
        let other_field = update(doc! { "k": 101 }, doc! { "$set": { "m": 1 } });
        let transaction = adding(&db, &[1, 101]).await;
        commit_with_loss(&cluster, &db, &transaction, async { _ = db.ok(other_field).await }).await;
        assert_eq!(db.stored(1, "c").await, [doc! { "_id": 101, "k": 101, "n": 1, "m": 1 }]);
        assert_eq!(saved(&cluster).await, []);

        let transaction = adding(&db, &[1, 101]).await;
        commit_with_loss(&cluster, &db, &transaction, async { _ = db.ok(add(101, 10)).await }).await;
        assert_eq!(counters(&db).await, [2, 11]);
        let saved = format!("{:?}", saved(&cluster).await);
        assert!(saved.contains("unapplied"), "{saved}");
    });
}

#[test]
fn a_shard_that_would_soon_abort_a_transaction_takes_no_part_in_its_commit() {
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let db = fixture(&cluster, "redo_lifetime").await;
        let limit = doc! { "setParameter": 1, "transactionLifetimeLimitSeconds": 7 };
        cluster.shards.direct[1].database("admin").run_command(limit).await.unwrap();
        let mut commits = 0;
        eventually("the proxy knows the limit", async || {
            let reply = db.admin_reply(adding(&db, &[1, 101]).await.ending("commitTransaction")).await;
            commits += i64::from(!reply.contains_key("errmsg"));
            reply.get_str("errmsg").is_ok_and(|text| text.contains("transactionLifetimeLimitSeconds"))
        })
        .await;
        assert_eq!(counters(&db).await, [commits; 2]);
    });
}
