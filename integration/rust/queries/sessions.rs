//! Transactions, causal reads and retries, across shards and proxies.

use bson::{Document, doc};
use shardgate::Proxy;

use crate::harness::socket::{batch, session};
use crate::harness::{
    Cluster, Db, Shards, Socket, Transaction, code, connect, has_label, ids, number, run, shared,
};

/// `_id` 1 on rs0 and `_id` 2 on rs1.
async fn fixture(cluster: &Cluster, name: &str) -> Db {
    let db = cluster.db(name).await;
    db.ranged("c", "k", &[100]).await;
    db.insert("c", [doc! { "_id": 1, "k": 1, "n": 0 }, doc! { "_id": 2, "k": 101, "n": 0 }]).await;
    db
}

fn increment(filter: Document) -> Document {
    doc! { "update": "c", "updates": [{ "q": filter, "u": { "$inc": { "n": 1 } } }] }
}

async fn counters(db: &Db) -> Vec<i64> {
    db.find("c", doc! {}).await.iter().map(|document| number(document, "n")).collect()
}

#[test]
fn a_transaction_reads_on_any_shard_and_writes_on_one() {
    run(async {
        let (db, mut transaction) = (fixture(shared().await, "txn_one_writer").await, Transaction::new());
        assert_eq!(
            ids(&db
                .query(transaction.wrap(doc! { "find": "c", "sort": { "_id": 1 }, "batchSize": 1 }))
                .await),
            [1, 2]
        );
        db.ok(transaction.wrap(increment(doc! { "_id": 2 }))).await;
        // This asks both shards, and changes documents on one.
        let many = doc! { "update": "c", "updates": [{ "q": { "n": 1 }, "u": { "$inc": { "n": 1 } }, "multi": true }] };
        db.ok(transaction.wrap(many)).await;
        assert_eq!(counters(&db).await, [0, 0]);
        for _ in 0..2 {
            db.admin(transaction.wrap(doc! { "commitTransaction": 1 })).await;
        }
        assert_eq!(counters(&db).await, [0, 2]);
    });
}

#[test]
fn another_proxy_reports_a_commit_only_if_it_happened() {
    run(async {
        let cluster = shared().await;
        let (db, proxy) = (fixture(cluster, "txn_recovery").await, cluster.another_proxy().await);
        let other = cluster.shards.db(&proxy, &db.name).await;
        for is_committed in [true, false] {
            let mut transaction = Transaction::new();
            let token = db.ok(transaction.wrap(increment(doc! { "k": 101 }))).await.remove("recoveryToken");
            let commit = transaction.wrap(doc! { "commitTransaction": 1, "recoveryToken": token });
            if is_committed {
                db.admin(commit.clone()).await;
            }
            let recovered = other.admin_reply(commit.clone()).await;
            assert_eq!(code(&recovered), (!is_committed).then_some(251));
            assert_eq!(has_label(&recovered, "TransientTransactionError"), !is_committed);
            assert_eq!(code(&db.admin_reply(commit).await), code(&recovered), "the proxies must agree");
        }
        assert_eq!(counters(&db).await, [0, 1]);
        proxy.shutdown().await;
    });
}

#[test]
fn a_keyless_write_that_is_retried_through_two_proxies_at_once_applies_once() {
    run(async {
        let cluster = shared().await;
        let (db, proxy) = (fixture(cluster, "retry_race").await, cluster.another_proxy().await);
        let other = cluster.shards.db(&proxy, &db.name).await;
        for round in 0..20 {
            // Once it has run, the document on the other shard is the one that matches.
            let mut write = increment(doc! { "n": round / 2 });
            write.extend(doc! { "lsid": session(), "txnNumber": 1_i64 });
            let replies = tokio::join!(db.reply(write.clone()), other.reply(write));
            for reply in [replies.0, replies.1] {
                assert!(code(&reply).map_or_else(|| number(&reply, "n") == 1, |code| code == 217), "{reply}");
            }
            assert_eq!(counters(&db).await.iter().sum::<i64>(), round + 1);
        }
        proxy.shutdown().await;
    });
}

#[test]
fn two_attempts_at_a_write_that_invents_its_key_store_one_document() {
    run(async {
        let cluster = shared().await;
        let (db, proxy) = (cluster.db("retry_invented").await, cluster.another_proxy().await);
        let other = cluster.shards.db(&proxy, &db.name).await;
        db.shard("by_id", doc! { "_id": "hashed" }).await;
        db.shard("by_k", doc! { "k": "hashed" }).await;
        other.admin(doc! { "flushRouterConfig": 1 }).await;
        let random = doc! { "$set": { "k": { "$floor": { "$multiply": [{ "$rand": {} }, 1e9] } } } };
        for round in 1..=20 {
            let upsert = doc! { "q": { "_id": round }, "u": [&random], "upsert": true };
            for mut write in [
                doc! { "insert": "by_id", "documents": [{}, {}] },
                doc! { "update": "by_k", "updates": [upsert] },
            ] {
                write.extend(doc! { "lsid": session(), "txnNumber": 1_i64 });
                let replies = tokio::join!(db.reply(write.clone()), other.reply(write));
                let codes = [code(&replies.0), code(&replies.1)];
                assert!(
                    codes.contains(&None) && codes.iter().flatten().all(|&code| code == 217),
                    "{replies:?}"
                );
            }
            let stored = async |name| db.counts(name).await.iter().sum::<u64>();
            assert_eq!((stored("by_id").await, stored("by_k").await), (2 * round as u64, round as u64));
        }
        proxy.shutdown().await;
    });
}

#[test]
fn a_transaction_does_not_commit_on_a_read_that_could_be_rolled_back() {
    run(async {
        let shards = Shards::start_with(&[1, 2], &["--setParameter", "enableTestCommands=1"]).await;
        let cluster = Cluster { proxy: Proxy::start(shards.settings()).await.unwrap(), shards };
        cluster.shards.add_to(&connect(&cluster.proxy.uri()).await).await;
        let (db, mut transaction) = (fixture(&cluster, "txn_speculative").await, Transaction::new());
        db.await_settled("c").await;
        let set = &cluster.shards.sets[1];
        let primary = set.primary().await.unwrap().address();
        let secondary = set.members().iter().find(|member| member.address() != primary).unwrap();
        let mut secondary = Socket::connect(secondary.address()).await;
        let stall = |mode| doc! { "configureFailPoint": "stopReplProducer", "mode": mode };
        secondary.ok("admin", stall("alwaysOn")).await;

        let mut unreplicated = increment(doc! { "k": 101 });
        unreplicated.insert("writeConcern", doc! { "w": 1 });
        db.ok(unreplicated).await;
        let read = doc! { "find": "c", "filter": { "k": 101 }, "readConcern": { "level": "majority" } };
        assert_eq!(number(&db.query(transaction.wrap(read)).await[0], "n"), 1, "such a read is speculative");
        db.ok(transaction.wrap(increment(doc! { "k": 1 }))).await;
        let commit = doc! { "commitTransaction": 1, "writeConcern": { "w": "majority", "wtimeout": 200 } };
        let reply = db.admin_reply(transaction.wrap(commit)).await;
        assert!(has_label(&reply, "TransientTransactionError"), "{reply}");
        secondary.ok("admin", stall("off")).await;
        assert_eq!(counters(&db).await, [0, 1]);
    });
}

#[test]
fn killing_a_session_ends_its_cursor_and_its_transaction_on_every_shard() {
    run(async {
        let db = fixture(shared().await, "kill_session").await;
        for ending in ["killSessions", "endSessions"] {
            let write = Transaction::new().wrap(increment(doc! { "k": 101 }));
            let lsid = write.get_document("lsid").unwrap();
            let (_, cursor) = batch(&db.ok(doc! { "find": "c", "batchSize": 0, "lsid": lsid }).await);
            db.ok(write.clone()).await;
            db.admin(doc! { ending: [lsid] }).await;
            assert_eq!(
                code(&db.reply(doc! { "getMore": cursor, "collection": "c", "lsid": lsid }).await),
                Some(43)
            );
            assert_eq!(db.open_cursors("c").await, 0);
            db.ok(increment(doc! { "k": 101 })).await;
        }
        assert_eq!(counters(&db).await, [0, 2]);
    });
}

#[test]
fn a_causal_read_on_a_secondary_sees_a_write_made_through_another_proxy() {
    run(async {
        let cluster = Cluster::start(&[1, 2]).await;
        let (db, proxy) = (fixture(&cluster, "causal").await, cluster.another_proxy().await);
        let other = cluster.shards.db(&proxy, &db.name).await;
        for round in 1..=30 {
            let mut write = increment(doc! { "k": 101 });
            write.insert("writeConcern", doc! { "w": 1 });
            let mut written = db.ok(write).await;
            let read = doc! {
                "find": "c", "sort": { "_id": 1 }, "$readPreference": { "mode": "secondaryPreferred" },
                "readConcern": { "afterClusterTime": written.remove("operationTime") },
                "$clusterTime": written.remove("$clusterTime"),
            };
            assert_eq!(number(&other.query(read).await[1], "n"), round);
        }
        proxy.shutdown().await;
    });
}
