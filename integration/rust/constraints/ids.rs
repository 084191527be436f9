//! One document for each `_id`, whatever the key.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bson::oid::ObjectId;
use bson::{Bson, Document, doc};
use futures_util::future::join_all;

use super::{create, delete, error_in, insert, is_duplicate, retryable, with_ids};
use crate::harness::{Cluster, Db, Transaction, code, number, only, run, shared};

fn of(id: impl Into<Bson>, k: i32) -> Document {
    doc! { "_id": id.into(), "k": k }
}

async fn keys(db: &Db) -> Vec<i64> {
    db.find("c", doc! {}).await.iter().map(|own| number(own, "k")).collect()
}

#[test]
fn an_id_is_refused_under_another_key_with_the_error_of_one_replica_set() {
    run(async {
        let db = with_ids(shared().await, "ids_refused").await;
        db.insert("c", [of("lock", 1)]).await;
        db.insert("plain", [of("lock", 1)]).await;
        let upsert = doc! { "q": of("lock", 201), "u": { "$inc": { "n": 1 } }, "upsert": true };
        for (name, fields) in [
            (
                "insert",
                doc! { "documents": [of("a", 2), of("lock", 101), of("b", 202), of("b", 3)], "ordered": false },
            ),
            ("update", doc! { "updates": [upsert] }),
            (
                "findAndModify",
                doc! { "query": { "k": 102 }, "update": { "$setOnInsert": { "_id": "lock" } }, "upsert": true },
            ),
        ] {
            let outcome = async |collection: &str| {
                let reply = db
                    .reply(Document::from_iter(doc! { name: collection }.into_iter().chain(fields.clone())))
                    .await;
                let error = error_in(&reply);
                let message = error.get_str("errmsg").unwrap().replace(&db.ns(collection), "");
                (
                    only(&reply, &["n"]),
                    only(&error, &["index", "code", "keyPattern", "keyValue"]),
                    message.split("E11000").last().map(str::to_owned),
                )
            };
            assert_eq!(outcome("c").await, outcome("plain").await);
        }
        assert_eq!(db.find("c", doc! {}).await, db.find("plain", doc! {}).await);
    });
}

#[test]
fn racing_inserts_and_upserts_of_an_id_through_two_proxies_leave_one_document() {
    run(async {
        let cluster = shared().await;
        let (db, proxy) = (with_ids(cluster, "ids_racing").await, cluster.another_proxy().await);
        let dbs = [db.clone(), cluster.shards.db(&proxy, &db.name).await];
        let rivals = || dbs.iter().cycle().zip([1, 101, 201, 2, 102, 202]);
        for round in 0..8 {
            let refused =
                join_all(rivals().map(|(db, k)| is_duplicate(db, retryable(insert([of(round, k)]))))).await;
            assert_eq!(refused.iter().filter(|is_refused| !**is_refused).count(), 1);
            let upsert = |k: i32| doc! { "q": { "_id": round + 100 }, "u": { "$inc": { "n": 1 }, "$setOnInsert": { "k": k } }, "upsert": true };
            join_all(rivals().map(|(db, k)| db.ok(doc! { "update": "c", "updates": [upsert(k)] }))).await;
        }
        assert_eq!((keys(&db).await.len(), db.find("c", doc! { "n": 6 }).await.len()), (16, 8));
        proxy.shutdown().await;
    });
}

#[test]
fn a_transaction_may_reuse_an_id_that_it_has_deleted_on_another_shard() {
    run(async {
        let db = with_ids(shared().await, "ids_reused").await;
        let by_id = doc! { "delete": "c", "deletes": [{ "q": of(7, 1), "limit": 1 }] };
        for deletion in [by_id, delete(1), doc! { "findAndModify": "c", "query": { "k": 1 }, "remove": true }]
        {
            db.insert("c", [of(7, 1)]).await;
            let mut transaction = Transaction::new();
            for write in [deletion, insert([of(7.0, 101)]), delete(101), insert([of(7, 201)])] {
                transaction.ok(&db, write).await;
            }
            assert!(transaction.outcome(&db).await);
            assert_eq!(keys(&db).await, [201]);
            db.ok(delete(201)).await;
        }
        let mut transaction = Transaction::new();
        transaction.ok(&db, insert([of(8, 1)])).await;
        assert_eq!(code(&transaction.reply(&db, insert([of(8, 101)])).await), Some(11000));
    });
}

#[test]
fn a_new_object_id_needs_no_other_shard_but_is_refused_the_second_time() {
    run(async {
        let cluster = Cluster::start_with(&[1, 1], |own| own.unique_ids = true).await;
        let db = cluster.db("ids_new").await;
        db.ranged("c", "k", &[100]).await;
        let id = ObjectId::new();
        db.insert("c", [of(id, 1)]).await;
        assert!(is_duplicate(&db, insert([of(id, 101)])).await);
        let upsert = doc! { "findAndModify": "c", "query": { "k": 2 }, "update": { "$set": { "n": 1 } }, "upsert": true, "new": true };
        let made = db.ok(upsert).await.get_document("value").unwrap()["_id"].clone();
        assert!(is_duplicate(&db, insert([of(made, 102)])).await);

        cluster.shards.set_paused(1, true);
        db.ok(retryable(insert([of(ObjectId::new(), 3), of(ObjectId::new(), 4)]))).await;
        let mut chosen = insert([of("chosen", 5)]);
        chosen.insert("maxTimeMS", 300);
        assert!(code(&db.reply(chosen).await).is_some());
        cluster.shards.set_paused(1, false);
        assert_eq!(keys(&db).await.len(), 4);
    });
}

#[test]
fn a_retried_insert_runs_once_whichever_attempts_take_its_ids_for_new() {
    run(async {
        let cluster = shared().await;
        let (db, proxy) = (with_ids(cluster, "ids_retried").await, cluster.another_proxy().await);
        let other = cluster.shards.db(&proxy, &db.name).await;
        let inserted = async |db: &Db, write: &Document| number(&db.ok(write.clone()).await, "n");
        // The first attempt takes them for new, and the second has seen them.
        let write = retryable(insert([of(ObjectId::new(), 1), of(ObjectId::new(), 101)]));
        assert_eq!(inserted(&db, &write).await, 2);
        db.ok(delete(1)).await;
        assert_eq!(inserted(&db, &write).await, 2);
        // The first has seen them, and the second is on a proxy that hasn't.
        let documents = [of(ObjectId::new(), 2), of(ObjectId::new(), 102)];
        db.insert("c", documents[..1].to_vec()).await;
        db.ok(delete(2)).await;
        let write = retryable(insert(documents));
        assert_eq!((inserted(&db, &write).await, inserted(&other, &write).await), (2, 2));
        assert_eq!(keys(&db).await, [101, 2, 102]);
        proxy.shutdown().await;
    });
}

#[test]
fn a_collection_can_opt_out_and_keeps_working_with_the_duplicates_that_it_then_gets() {
    run(async {
        let db = with_ids(shared().await, "ids_opted_out").await;
        let set = |are_unique: bool| db.admin(doc! { "setUniqueIds": db.ns("c"), "uniqueIds": are_unique });
        let counting = retryable(
            doc! { "update": "c", "updates": [{ "q": of(1, 1), "u": { "$inc": { "n": 1 } }, "upsert": true }] },
        );
        db.ok(counting.clone()).await;
        set(false).await;
        db.ok(counting).await;
        db.insert("c", [of(1, 101)]).await;
        set(true).await;
        assert!(is_duplicate(&db, insert([of(1, 201)])).await);
        db.ok(doc! { "update": "c", "updates": [{ "q": { "_id": 1 }, "u": { "$inc": { "n": 10 } }, "multi": true, "upsert": true }] }).await;
        let counter = async |k: i32| number(&db.find("c", doc! { "k": k }).await[0], "n");
        assert_eq!((counter(1).await, counter(101).await), (11, 10));
    });
}

#[test]
fn ids_stay_unique_when_the_key_stops_being_the_id() {
    run(async {
        let db = shared().await.db("ids_rekeyed").await;
        for name in ["c", "d"] {
            db.admin(doc! { "shardCollection": db.ns(name), "key": { "_id": 1 }, "uniqueIds": true }).await;
            db.ok(
                doc! { "createIndexes": name, "indexes": [{ "key": { "_id": 1, "k": 1 }, "name": "both" }] },
            )
            .await;
            db.insert(name, (0..20).map(|id| of(id, id))).await;
        }
        db.admin(doc! { "reshardCollection": db.ns("c"), "key": { "k": "hashed" } }).await;
        db.admin(doc! { "refineCollectionShardKey": db.ns("d"), "key": { "_id": 1, "k": 1 } }).await;
        db.split("d", of(0, 5)).await;
        db.move_key("d", of(0, 5), 1).await;
        for (name, k) in ["c", "d"].into_iter().flat_map(|name| (1..9).map(move |k| (name, k))) {
            assert!(is_duplicate(&db, doc! { "insert": name, "documents": [of(0, k)] }).await);
        }
    });
}

#[test]
fn an_insert_of_a_new_object_id_that_is_held_for_a_global_index_goes_on() {
    run(async {
        let cluster = shared().await;
        let db = with_ids(cluster, "ids_held").await;
        let is_made = AtomicBool::new(false);
        let inserts = async {
            while !is_made.load(Relaxed) {
                db.insert("c", [of(ObjectId::new(), 1)]).await;
            }
        };
        let making = async {
            db.ok(create(doc! { "key": { "mail": 1 }, "sparse": true })).await;
            is_made.store(true, Relaxed);
        };
        tokio::join!(making, inserts);
        assert!(!keys(&db).await.is_empty());
    });
}
