//! Readers that must see one moment of the whole cluster.

use bson::{Document, doc};
use futures_util::TryStreamExt;
use futures_util::future::join_all;
use shardgate::Step;
use tokio_util::sync::CancellationToken;

use super::{KEYS, add, adding, counters, fixture};
use crate::harness::socket::batch;
use crate::harness::{Cluster, Db, Transaction, code, eventually, has_label, number, run, shared};

fn read(key: i32) -> Document {
    doc! { "find": "c", "filter": { "k": key } }
}

fn values(reply: &Document) -> Vec<i64> {
    batch(reply).0.iter().map(|document| number(document, "n")).collect()
}

/// Reads each shard's counter in turn. Gives `None` if the transaction has to be run again.
async fn audit(db: &Db, mut transaction: Transaction) -> Option<Vec<i64>> {
    let mut seen = Vec::new();
    for key in KEYS {
        let reply = transaction.reply(db, read(key)).await;
        if has_label(&reply, "TransientTransactionError") {
            return None;
        }
        seen.extend(values(&reply));
    }
    transaction.outcome(db).await.then_some(seen)
}

#[test]
fn a_snapshot_is_one_moment_of_all_shards_through_any_proxy() {
    run(async {
        let cluster = shared().await;
        let (db, proxy) = (fixture(cluster, "snapshot_everywhere").await, cluster.another_proxy().await);
        let other = cluster.shards.db(&proxy, &db.name).await;
        other.ok(add(201, 5)).await;
        let first =
            db.ok(doc! { "find": "c", "filter": { "k": 1 }, "readConcern": { "level": "snapshot" } }).await;
        let concern = doc! { "level": "snapshot", "atClusterTime": first.get_document("cursor").unwrap().get("atClusterTime") };
        adding(&db, &KEYS).await.commit(&db).await;
        db.ok(add(101, 1)).await;
        for db in [&db, &other] {
            let all = doc! { "find": "c", "sort": { "_id": 1 }, "readConcern": &concern };
            assert_eq!(values(&db.ok(all).await), [0, 0, 5]);
            let sum = doc! { "aggregate": "c", "pipeline": [{ "$group": { "_id": 0, "n": { "$sum": "$n" } } }], "cursor": {}, "readConcern": &concern };
            assert_eq!(values(&db.ok(sum).await), [5]);
            let distinct = db.ok(doc! { "distinct": "c", "key": "n", "readConcern": &concern }).await;
            assert_eq!(distinct.get_array("values").unwrap().len(), 2);
            assert_eq!(distinct.get("atClusterTime"), concern.get("atClusterTime"));
            assert_eq!(audit(db, Transaction::with_concern(concern.clone())).await.unwrap(), [0, 0, 5]);
        }
        proxy.shutdown().await;
    });
}

#[test]
fn a_transaction_that_has_seen_two_moments_does_not_commit() {
    run(async {
        let db = fixture(shared().await, "snapshot_two_moments").await;
        let mut transaction = Transaction::new();
        assert_eq!(values(&transaction.ok(&db, read(1)).await), [0]);
        db.ok(add(1, 1)).await;
        db.ok(add(101, 1)).await;
        let second = values(&transaction.ok(&db, read(101)).await);
        // A transaction may also open at a picked time, and then sees neither write.
        assert_eq!(transaction.outcome(&db).await, second == [0]);

        // Its retry opens at a picked time.
        let mut transaction = transaction.next();
        assert_eq!(values(&transaction.ok(&db, read(1)).await), [1]);
        adding(&db, &KEYS).await.commit(&db).await;
        assert_eq!(values(&transaction.ok(&db, read(101)).await), [1]);
        assert!(transaction.outcome(&db).await);
    });
}

#[test]
fn a_write_that_a_transaction_has_not_read_does_not_abort_it() {
    run(async {
        let db = fixture(shared().await, "snapshot_unrelated").await;
        let mut transaction = Transaction::new();
        transaction.ok(&db, read(1)).await;
        db.insert("c", [doc! { "_id": 2, "k": 2, "n": 7 }]).await;
        transaction.ok(&db, add(101, 1)).await;
        transaction.ok(&db, add(1, 1)).await;
        transaction.commit(&db).await;
        assert_eq!(counters(&db).await, [1, 7, 1, 0]);
    });
}

#[test]
fn no_reader_with_a_snapshot_or_a_session_sees_half_of_a_commit() {
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let db = fixture(&cluster, "snapshot_torn").await;
        let (transaction, stop) = (
            adding(&db, &[1, 101]).await,
            cluster.proxy.stop_at(&db.ns("c"), Step::Before("commit participant")),
        );
        let reading = async {
            stop.reached().await;
            let seen = db.ok(read(1)).await;
            assert_eq!(values(&seen), [1]);
            let with = |concern: Document| doc! { "find": "c", "sort": { "_id": 1 }, "readConcern": concern };
            let time = seen.get("operationTime");
            assert_eq!(
                code(&db.reply(with(doc! { "level": "snapshot", "atClusterTime": time })).await),
                Some(246)
            );
            // These wait until the sweep has finished the commit.
            let reads =
                [doc! { "level": "snapshot" }, doc! { "afterClusterTime": time }].map(|own| db.ok(with(own)));
            assert_eq!(Vec::from_iter(join_all(reads).await.iter().map(values)), [[1, 1]; 2]);
            drop(stop);
        };
        assert!(tokio::join!(transaction.outcome(&db), reading).0);
    });
}

#[test]
fn a_causal_read_looks_for_commits_from_a_shards_first_one_on_and_not_before() {
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let (proxy, db) = (cluster.another_proxy().await, fixture(&cluster, "snapshot_first").await);
        let other = cluster.shards.db(&proxy, &db.name).await;
        let after = |seen: &Document| {
            doc! { "find": "c", "filter": { "k": 101 }, "readConcern": { "afterClusterTime": seen.get("operationTime") } }
        };
        let own = cluster.shards.direct[1].database("_shardgate");
        own.run_command(doc! { "profile": 2 }).await.unwrap();
        let profile = own.collection::<Document>("system.profile");
        let looks = async || profile.count_documents(doc! { "ns": "_shardgate.commits" }).await.unwrap();
        eventually("causal reads skip the ledger", async || {
            let before = looks().await;
            for _ in 0..10 {
                other.ok(after(&other.ok(add(1, 0)).await)).await;
            }
            looks().await == before
        })
        .await;

        let (transaction, stop) = (
            adding(&db, &[1, 101]).await,
            cluster.proxy.stop_at(&db.ns("c"), Step::Before("commit participant")),
        );
        let reading = async {
            stop.reached().await;
            let seen = other.ok(read(1)).await;
            assert_eq!(values(&seen), [1]);
            let mut hasty = after(&seen);
            hasty.insert("maxTimeMS", 300);
            // On a slow machine, a sweep may have finished the commit by now.
            let reply = other.reply(hasty).await;
            assert!(code(&reply) == Some(50) || values(&reply) == [1], "{reply}");
            drop(stop);
            assert_eq!(values(&other.ok(after(&seen)).await), [1]);
        };
        assert!(tokio::join!(transaction.outcome(&db), reading).0);
        proxy.shutdown().await;
    });
}

#[test]
fn a_transaction_on_one_shard_does_not_commit_on_half_of_another() {
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let db = fixture(&cluster, "snapshot_one_shard").await;
        let (transaction, stop) = (
            adding(&db, &[1, 101]).await,
            cluster.proxy.stop_at(&db.ns("c"), Step::Before("commit participant")),
        );
        let reading = async {
            stop.reached().await;
            // This copies the commit's effect from rs0 to rs1, which has yet to get its own part.
            db.insert("c", [doc! { "_id": 102, "k": 102, "n": values(&db.ok(read(1)).await)[0] }]).await;
            let (mut reader, find) =
                (Transaction::new(), doc! { "find": "c", "filter": { "k": { "$gt": 100 } } });
            let seen = values(&reader.ok(&db, find).await);
            assert_eq!(reader.outcome(&db).await, seen == [1, 1], "{seen:?}");
            drop(stop);
        };
        assert!(tokio::join!(transaction.outcome(&db), reading).0);
    });
}

#[test]
fn readers_finish_under_a_steady_stream_of_commits_and_see_each_whole() {
    run(async {
        let cluster = shared().await;
        let (db, proxy) = (fixture(cluster, "snapshot_steady").await, cluster.another_proxy().await);
        let (other, done) = (cluster.shards.db(&proxy, &db.name).await, CancellationToken::new());
        let writing = async {
            while !done.is_cancelled() {
                adding(&db, &KEYS).await.outcome(&db).await;
            }
        };
        let reading = async {
            let _done = done.drop_guard_ref();
            for round in 0..30 {
                let mut session = other.client.start_session().snapshot(true).await.unwrap();
                let mut cursor = other.collection("c").find(doc! {}).session(&mut session).await.unwrap();
                let found: Vec<_> = cursor.stream(&mut session).try_collect().await.unwrap();
                assert!(found.iter().all(|own| own.get("n") == found[0].get("n")), "{found:?}");

                let concern = doc! { "level": (["local", "majority", "snapshot"][round % 3]) };
                let seen = loop {
                    if let Some(seen) = audit(&other, Transaction::with_concern(concern.clone())).await {
                        break seen;
                    }
                };
                assert_eq!(seen, [seen[0]; 3], "{concern}");
            }
        };
        tokio::join!(writing, reading);
        assert!(counters(&db).await[0] > 0);
        proxy.shutdown().await;
    });
}
