//! Updates that take documents to other shards.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bson::{Bson, Document, bson, doc};
use futures_util::future::join_all;
use shardgate::Step;

use super::{fixture, is_duplicate, retryable, update, user, with_ids};
use crate::harness::{Db, Transaction, code, number, only, run, shared};

fn shift() -> Bson {
    bson!([{ "$set": { "k": { "$mod": [{ "$add": ["$k", 100] }, 300] }, "n": { "$add": ["$n", 1] } } }])
}

fn many(filter: Document, change: Bson) -> Document {
    doc! { "update": "c", "updates": [{ "q": filter, "u": change, "multi": true }] }
}

async fn assert_placed(db: &Db) {
    db.await_settled("c").await;
    let owners = db.owners("c").await;
    for shard in 0..3 {
        for document in db.stored(shard, "c").await {
            assert_eq!(owners[(number(&document, "k") as usize / 100).min(2)], shard, "{document}");
        }
    }
}

#[test]
fn each_kind_of_update_answers_as_on_one_replica_set() {
    run(async {
        let cluster = shared().await;
        let (db, plain) = (with_ids(cluster, "keys_kinds").await, cluster.db("keys_kinds_plain").await);
        let documents =
            || (0..450).map(|id| doc! { "_id": id, "k": id % 300, "n": 0, "list": [{ "x": 1 }, { "x": 2 }] });
        for db in [&db, &plain] {
            db.insert("c", documents()).await;
            db.ok(update(
                doc! { "_id": 1 },
                doc! { "$set": { "empty": bson::Timestamp { time: 0, increment: 0 } } },
            ))
            .await;
        }
        let anew = bson!([{ "$replaceWith": { "k": { "$subtract": [299, "$k"] }, "n": "$n" } }]);
        for write in [
            retryable(update(doc! { "_id": 1, "list.x": 2 }, doc! { "$set": { "k": 201, "list.$.x": 3 } })),
            retryable(update(doc! { "k": 160 }, doc! { "k": 60, "n": 5 })),
            retryable(
                doc! { "findAndModify": "c", "query": { "n": 0 }, "sort": { "_id": -1 }, "update": shift(), "new": true },
            ),
            doc! { "findAndModify": "c", "query": { "_id": 2, "list.x": 2 }, "update": { "$inc": { "k": 100 } }, "fields": { "list.$": 1 } },
            update(doc! { "_id": 3 }, doc! { "$set": { "k": 203 }, "$inc": { "list": 1 } }),
            doc! { "update": "c", "updates": vec![doc! { "q": { "_id": 4 }, "u": shift() }; 4] },
            many(doc! {}, shift()),
            many(doc! { "k": { "$lt": 120 } }, bson!({ "$inc": { "k": 95, "n": 1 } })),
            many(doc! { "_id": { "$lt": 30 } }, anew),
            many(doc! { "_id": { "$gt": 430 } }, bson!({ "$set": { "k": 7 } })),
        ] {
            let outcome = async |db: &Db| {
                let reply = db.reply(write.clone()).await;
                (
                    code(&reply),
                    only(&reply, &["n", "nModified", "value", "lastErrorObject"]),
                    db.find("c", doc! {}).await,
                )
            };
            let (got, again) = (outcome(&db).await, write.contains_key("txnNumber"));
            assert!(!again || outcome(&db).await == got, "a retry of {write}");
            let mut once = write.clone();
            once.extend(again.then(|| ("txnNumber".to_owned(), 2_i64.into())));
            let reply = plain.reply(once).await;
            assert_eq!(
                (got.0, got.1),
                (code(&reply), only(&reply, &["n", "nModified", "value", "lastErrorObject"])),
                "{write}"
            );
            assert!(got.2 == plain.find("c", doc! {}).await, "the documents after {write}");
        }
        assert_placed(&db).await;
    });
}

#[test]
fn a_document_keeps_its_unique_values_and_an_abort_leaves_it_where_it_was() {
    run(async {
        let db = fixture(shared().await, "keys_unique").await;
        db.insert("c", [user(1, "a"), user(201, "b")]).await;
        assert!(
            is_duplicate(&db, update(doc! { "_id": 1 }, doc! { "$set": { "k": 101, "mail": "b" } })).await
        );
        let mut transaction = Transaction::new();
        transaction.ok(&db, many(doc! {}, shift())).await;
        db.admin(transaction.ending("abortTransaction")).await;
        assert_eq!(db.placement("c").await, [vec![1], vec![], vec![201]]);
        let mut transaction = Transaction::new();
        for _ in 0..4 {
            assert_eq!(number(&transaction.ok(&db, many(doc! {}, shift())).await, "nModified"), 2);
        }
        assert!(transaction.outcome(&db).await);
        assert_eq!(db.placement("c").await, [vec![201], vec![1], vec![]]);
    });
}

#[test]
fn attempts_take_effect_once_at_the_same_time_and_after_the_two_keys_have_come_to_one_shard() {
    run(async {
        let db = with_ids(shared().await, "keys_retried").await;
        db.insert("c", (0..4).map(|id| doc! { "_id": id, "k": id / 2, "n": 0 })).await;
        let change = |k: i32| doc! { "$set": { "k": k }, "$inc": { "n": 1 } };
        let writes =
            [update(doc! { "k": 0 }, change(100)), update(doc! { "_id": 2 }, change(101))].map(retryable);
        for _ in 0..2 {
            for reply in join_all(writes.iter().cycle().take(8).map(|write| db.ok(write.clone()))).await {
                assert_eq!(number(&reply, "nModified"), 1);
            }
            let counters = Vec::from_iter(db.find("c", doc! {}).await.iter().map(|own| number(own, "n")));
            assert_eq!((counters[0] + counters[1], &counters[2..]), (1, &[1, 0][..]));
            db.move_key("c", doc! { "k": 100 }, 0).await;
        }
    });
}

#[test]
fn documents_change_shards_at_each_stage_of_a_move_and_of_a_resharding() {
    run(async {
        let cluster = shared().await;
        let db = with_ids(cluster, "keys_moving").await;
        db.insert("c", (0..6).map(|id| doc! { "_id": id, "k": id * 50, "n": 0 })).await;
        let (mut shifts, reshard) = (0, doc! { "reshardCollection": db.ns("c"), "key": { "k": "hashed" } });
        let chunk = |to: &str| doc! { "moveChunk": db.ns("c"), "find": { "k": 100 }, "to": to, "_waitForDelete": true };
        for (step, job) in
            [(Step::Copied, chunk("rs2")), (Step::Committed, chunk("rs1")), (Step::Copied, reshard)]
        {
            assert_placed(&db).await;
            let stop = cluster.proxy.stop_at(&db.ns("c"), step);
            let shifting = async {
                stop.reached().await;
                for _ in 0..4 {
                    assert_eq!(number(&db.ok(many(doc! {}, shift())).await, "nModified"), 6);
                }
                drop(stop);
            };
            tokio::join!(db.admin(job), shifting);
            shifts += 4;
            let expected =
                (0..6).map(|id| doc! { "_id": id, "k": (id * 50 + shifts * 100) % 300, "n": shifts });
            assert_eq!(db.find("c", doc! {}).await, Vec::from_iter(expected));
            assert_eq!(db.placement("c").await.concat().len(), 6);
            let saved = db.admin(doc! { "listSavedDocuments": db.ns("c") }).await;
            assert!(!saved.to_string().contains("\"k\""), "{saved}");
        }
    });
}

#[test]
fn a_snapshot_has_a_travelling_document_once_and_no_update_of_it_is_lost() {
    run(async {
        let db = with_ids(shared().await, "keys_snapshots").await;
        db.insert("c", [doc! { "_id": 1, "k": 1, "n": 0, "plain": 0 }]).await;
        // A proxy looks twice only once it knows of commits on several shards.
        for _ in 0..3 {
            db.ok(update(doc! { "_id": 1 }, shift())).await;
        }
        let is_over = AtomicBool::new(false);
        let travel = async {
            let shifted = async |_| number(&db.ok(retryable(update(doc! { "_id": 1 }, shift()))).await, "n");
            for turn in 0..15 {
                assert_eq!(join_all([turn, turn].map(shifted)).await, [1, 1]);
            }
            is_over.store(true, Relaxed);
        };
        let read = async {
            while !is_over.load(Relaxed) {
                assert_eq!(
                    db.query(doc! { "find": "c", "readConcern": { "level": "snapshot" } }).await.len(),
                    1
                );
            }
        };
        let count = async {
            let mut counted = 0;
            while !is_over.load(Relaxed) {
                let (filter, change) = (doc! { "_id": 1 }, bson!({ "$inc": { "plain": 1 } }));
                let reply =
                    db.ok(if counted % 2 == 0 { update(filter, change) } else { many(filter, change) }).await;
                assert_eq!(number(&reply, "n"), 1);
                counted += 1;
            }
            counted
        };
        let ((), (), counted) = tokio::join!(travel, read, count);
        assert_eq!(db.find("c", doc! {}).await, [doc! { "_id": 1, "k": 1, "n": 33, "plain": counted }]);
    });
}
