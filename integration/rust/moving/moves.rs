//! What a move could get wrong, with the mover stopped at each of its steps.

use std::time::Duration;

use bson::{Bson, Document, doc};
use futures_util::TryStreamExt;
use shardgate::Step;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::harness::socket::{batch, session};
use crate::harness::{Cluster, Db, code, eventually, ids, number, only, run, shared, sorted_ids};

/// Collection `c` with the chunks below 0 and from 0 to 100 on rs0, and the rest on rs1.
pub async fn fixture(name: &str) -> Db {
    let db = shared().await.db(name).await;
    db.ranged("c", "k", &[100]).await;
    db.split("c", doc! { "k": 0 }).await;
    db
}

/// Starts moving the chunk from 0 to 100. The task ends when the donor's copy is gone.
fn start_move(db: &Db, to: usize) -> JoinHandle<()> {
    let db = db.clone();
    tokio::spawn(async move { db.move_key("c", doc! { "k": 0 }, to).await })
}

pub fn hundred() -> impl Iterator<Item = Document> {
    (0..100).map(|k| doc! { "_id": k, "k": k, "v": 1 })
}

async fn every_count_is(db: Db, expected: i64) {
    assert_eq!(ids(&db.find("c", doc! {}).await), Vec::from_iter(0..expected));
    assert_eq!(db.collection("c").count_documents(doc! {}).await.unwrap(), expected as u64);
    assert_eq!(number(&db.ok(doc! { "count": "c", "query": { "v": 1 } }).await, "n"), expected);
    let sum = db.aggregate("c", &[doc! { "$group": { "_id": null, "sum": { "$sum": "$v" } } }]).await;
    assert_eq!(number(&sum[0], "sum"), expected);
}

#[test]
fn counts_leave_out_copies_at_every_step() {
    run(async {
        let db = fixture("move_counts").await;
        // More than the mover deletes in one batch, so that some are left when it stops.
        db.insert("c", (0..2500).map(|id| doc! { "_id": id, "k": id % 100, "v": 1 })).await;
        let steps = [Step::Copied, Step::BeforeCommit, Step::Committed, Step::Deleting];
        for (step, to) in steps.into_iter().zip([1, 0, 1, 0]) {
            let on_hold = matches!(step, Step::BeforeCommit);
            let stop = shared().await.proxy.stop_at(&db.ns("c"), step);
            let moving = start_move(&db, to);
            stop.reached().await;
            assert!(db.placement("c").await.concat().len() > 2500, "there should be copies to leave out");
            let counting = tokio::spawn(every_count_is(db.clone(), 2500));
            if on_hold {
                // Reads wait out a hold. The pause only lets them run into it.
                sleep(Duration::from_millis(100)).await;
                drop(stop);
                counting.await.unwrap();
            } else {
                counting.await.unwrap();
                drop(stop);
            }
            moving.await.unwrap();
            assert_eq!(db.stored(to, "c").await.len(), 2500);
            assert_eq!(db.stored(1 - to, "c").await, []);
        }
    });
}

#[test]
fn a_cursor_from_before_the_move_meets_each_document_once() {
    run(async {
        let db = fixture("move_cursor").await;
        db.insert("c", hundred()).await;
        let cursor = db.collection("c").find(doc! {}).batch_size(10).await.unwrap();
        db.admin(doc! { "moveChunk": db.ns("c"), "find": { "k": 0 }, "to": "rs1" }).await;
        assert_eq!(db.stored(1, "c").await.len(), 100);

        let seen: Vec<_> = cursor.try_collect().await.unwrap();
        assert_eq!(sorted_ids(&seen), Vec::from_iter(0..100));
        eventually("the donor's copy is gone", async || db.stored(0, "c").await.is_empty()).await;
    });
}

#[test]
fn a_transaction_across_the_cut_over_is_kept_or_fails_whole() {
    run(async {
        let db = fixture("move_transaction").await;
        let stop = shared().await.proxy.stop_at(&db.ns("c"), Step::Copied);
        let mut session = db.client.start_session().await.unwrap();
        let moving = start_move(&db, 1);
        stop.reached().await;
        session.start_transaction().await.unwrap();
        db.collection("c").insert_one(doc! { "_id": 1, "k": 5 }).session(&mut session).await.unwrap();
        drop(stop);
        // Either order is right. The pause makes it likely that the hold meets the open transaction.
        sleep(Duration::from_millis(300)).await;
        let kept = if session.commit_transaction().await.is_ok() { vec![1] } else { vec![] };
        moving.await.unwrap();
        assert_eq!(db.placement("c").await, [vec![], kept, vec![]]);
    });
}

#[test]
fn a_transaction_from_before_the_move_is_kept_or_fails_whole() {
    run(async {
        let db = fixture("move_older_transaction").await;
        let mut session = db.client.start_session().await.unwrap();
        session.start_transaction().await.unwrap();
        db.collection("c").insert_one(doc! { "_id": 1, "k": 5 }).session(&mut session).await.unwrap();
        let moving = start_move(&db, 1);
        sleep(Duration::from_millis(300)).await;
        let kept = if session.commit_transaction().await.is_ok() { vec![1] } else { vec![] };
        moving.await.unwrap();
        assert_eq!(db.placement("c").await, [vec![], kept, vec![]]);
    });
}

#[test]
fn update_many_meets_each_document_once() {
    run(async {
        // Every round of catching up copies the whole chunk again, which on a busy machine outlasts the default.
        let cluster = Cluster::start_with(&[1, 1], |settings| settings.hold_limit_ms = 3000).await;
        let db = cluster.db("app").await;
        db.ranged("c", "k", &[100]).await;
        db.split("c", doc! { "k": 0 }).await;
        db.insert("c", (0..1000).map(|id| doc! { "_id": id, "k": id % 200, "n": 0 })).await;
        let mut rounds = 0;
        for to in [1, 0, 1, 0] {
            let moving = start_move(&db, to);
            let least = rounds + 13;
            while rounds < least || !moving.is_finished() {
                let done =
                    db.collection("c").update_many(doc! {}, doc! { "$inc": { "n": 1 } }).await.unwrap();
                assert_eq!((done.matched_count, done.modified_count), (1000, 1000));
                rounds += 1;
            }
            moving.await.unwrap();
        }
        assert_eq!(db.find("c", doc! { "n": rounds }).await.len(), 1000);
        assert_eq!(db.placement("c").await.concat().len(), 1000);
    });
}

#[test]
fn a_retried_write_does_not_run_again_on_the_new_owner() {
    run(async {
        let db = fixture("move_retry").await;
        db.insert("c", [doc! { "_id": 1, "k": 5, "n": 0 }]).await;
        let increment = doc! { "$inc": { "n": 1 } };
        let mut writes = [
            doc! { "update": "c", "updates": [{ "q": { "k": 5 }, "u": &increment }] },
            doc! { "update": "c", "updates": [{ "q": { "_id": 1 }, "u": &increment }] },
            doc! { "findAndModify": "c", "query": { "k": 5 }, "update": &increment },
            doc! { "insert": "c", "documents": [{ "_id": 2, "k": 6 }] },
            doc! { "findAndModify": "c", "query": { "_id": 3 }, "update": { "k": 7 }, "upsert": true },
        ];
        let mut originals = Vec::new();
        for write in &mut writes {
            write.extend(doc! { "lsid": session(), "txnNumber": 1_i64 });
            originals.push(db.ok(write.clone()).await);
        }
        let other = shared().await.another_proxy().await;
        let elsewhere = shared().await.shards.db(&other, &db.name).await;
        for (to, via) in [(1, &db), (2, &elsewhere)] {
            start_move(&db, to).await.unwrap();
            for (write, original) in writes.iter().zip(&originals) {
                let outcome = |reply: &Document| only(reply, &["n", "nModified", "value", "lastErrorObject"]);
                let retry = via.ok(write.clone()).await;
                assert_eq!(outcome(&retry), outcome(original), "{write}");
            }
            let expected =
                [doc! { "_id": 1, "k": 5, "n": 3 }, doc! { "_id": 2, "k": 6 }, doc! { "_id": 3, "k": 7 }];
            assert_eq!(db.find("c", doc! {}).await, expected);
        }
        other.shutdown().await;
    });
}

#[test]
fn writes_after_the_copy_reach_the_recipient() {
    run(async {
        let db = fixture("move_leaving").await;
        db.insert("c", (1..=4).map(|id| doc! { "_id": id, "k": id + 4 })).await;
        let stop = shared().await.proxy.stop_at(&db.ns("c"), Step::Copied);
        let moving = start_move(&db, 1);
        stop.reached().await;
        let c = db.collection("c");
        c.delete_one(doc! { "_id": 1 }).await.unwrap();
        c.insert_one(doc! { "_id": 1, "k": -5 }).await.unwrap();
        c.delete_one(doc! { "_id": 2 }).await.unwrap();
        c.update_one(doc! { "_id": 3 }, doc! { "$set": { "v": 1 } }).await.unwrap();
        c.insert_one(doc! { "_id": 5, "k": 9 }).await.unwrap();
        drop(stop);
        moving.await.unwrap();

        assert_eq!(db.placement("c").await, [vec![1], vec![3, 4, 5], vec![]]);
        assert_eq!(db.find("c", doc! { "_id": 1 }).await, [doc! { "_id": 1, "k": -5 }]);
        assert_eq!(db.find("c", doc! { "k": 7 }).await, [doc! { "_id": 3, "k": 7, "v": 1 }]);
    });
}

#[test]
fn an_id_that_the_recipient_already_has_stops_the_move() {
    run(async {
        let db = fixture("move_clash").await;
        let (moved, resident) = (doc! { "_id": 4711, "k": 5 }, doc! { "_id": 4711, "k": 105 });
        db.insert("c", hundred().chain([moved.clone(), resident.clone()])).await;
        let reply = db.admin_reply(doc! { "moveChunk": db.ns("c"), "find": { "k": 0 }, "to": "rs1" }).await;
        assert!(reply.get_str("errmsg").is_ok_and(|text| text.contains("4711")), "{reply}");
        assert_eq!(db.owners("c").await, [0, 0, 1]);
        assert_eq!(db.find("c", doc! { "_id": 4711, "k": 5 }).await, [moved]);
        assert_eq!(db.find("c", doc! { "k": 105 }).await, [resident]);
        assert_eq!(db.find("c", doc! {}).await.len(), 102);

        // What the first attempt copied must not bring a deleted document back.
        db.collection("c").delete_many(doc! { "k": { "$in": [0, 105] } }).await.unwrap();
        start_move(&db, 1).await.unwrap();
        assert_eq!(db.placement("c").await, [vec![], (1..100).chain([4711]).collect(), vec![]]);
    });
}

#[test]
fn a_watcher_never_sees_the_movers_writes() {
    run(async {
        let db = fixture("move_watch").await;
        db.insert("c", [doc! { "_id": 1, "k": 5 }]).await;
        let opened =
            db.reply(doc! { "aggregate": "c", "pipeline": [{ "$changeStream": {} }], "cursor": {} }).await;
        start_move(&db, 1).await.unwrap();
        db.collection("c").update_one(doc! { "k": 5 }, doc! { "$set": { "v": 1 } }).await.unwrap();
        let (mut events, id) = batch(&opened);
        while events.is_empty() {
            events = batch(&db.ok(doc! { "getMore": id, "collection": "c" }).await).0;
        }
        db.ok(doc! { "killCursors": "c", "cursors": [id] }).await;
        let kinds: Vec<_> = events.iter().map(|event| event.get_str("operationType").unwrap()).collect();
        assert_eq!(kinds, ["update"]);
    });
}

#[test]
fn the_outermost_keys_move_with_their_chunks() {
    run(async {
        let db = shared().await.db("move_extremes").await;
        db.shard("c", doc! { "k": 1 }).await;
        db.split("c", doc! { "k": 0 }).await;
        db.insert("c", [doc! { "_id": 1, "k": Bson::MinKey }, doc! { "_id": 2, "k": Bson::MaxKey }]).await;
        db.move_key("c", doc! { "k": -1 }, 1).await;
        db.move_key("c", doc! { "k": 1 }, 2).await;
        assert_eq!(db.placement("c").await, [vec![], vec![1], vec![2]]);
    });
}

#[test]
fn a_move_takes_indexes_options_and_odd_values_along() {
    run(async {
        let db = shared().await.db("move_options").await;
        db.insert("c", [doc! { "_id": 1, "k": 1, "$odd.name": -0.0, "old": true }]).await;
        db.ok(doc! { "collMod": "c", "validator": { "old": { "$exists": false } } }).await;
        let indexes =
            [doc! { "key": { "k": 1 }, "name": "k_1" }, doc! { "key": { "v": -1 }, "name": "by_v" }];
        db.ok(doc! { "createIndexes": "c", "indexes": &indexes[..] }).await;
        let before = db.stored(0, "c").await;
        db.ranged("c", "k", &[0]).await;

        assert_eq!(db.stored(1, "c").await[0].to_vec().unwrap(), before[0].to_vec().unwrap());
        let names = db.direct(1).collection::<Document>("c").list_index_names().await.unwrap();
        assert!(names.contains(&"by_v".to_owned()), "{names:?}");
        let invalid = doc! { "insert": "c", "documents": [{ "k": 2, "old": true }] };
        assert_eq!(code(&db.reply(invalid).await), Some(121));
    });
}

#[test]
fn a_transaction_is_refused_a_snapshot_from_before_the_move() {
    run(async {
        let db = fixture("move_old_snapshot").await;
        db.insert("c", hundred()).await;
        let then = db.direct(1).run_command(doc! { "ping": 1 }).await.unwrap().remove("operationTime");
        start_move(&db, 1).await.unwrap();
        let find = doc! {
            "find": "c", "filter": { "k": 5 }, "readConcern": { "level": "snapshot", "atClusterTime": then },
            "lsid": session(), "txnNumber": 1_i64, "autocommit": false, "startTransaction": true,
        };
        db.expect_codes(&db.name, [(239, find)]).await;
    });
}

#[test]
fn index_keys_leave_out_copies_beside_a_positional_projection() {
    run(async {
        let db = fixture("move_return_key").await;
        db.insert("c", [doc! { "_id": 1, "k": 5, "list": [1] }]).await;
        let stop = shared().await.proxy.stop_at(&db.ns("c"), Step::Copied);
        let moving = start_move(&db, 1);
        stop.reached().await;
        let find = doc! {
            "find": "c", "filter": { "list": 1 }, "projection": { "list.$": 1 }, "sort": { "k": -1 },
            "returnKey": true, "hint": { "k": 1 },
        };
        assert_eq!(db.query(find).await, [doc! { "k": 5 }]);
        drop(stop);
        moving.await.unwrap();
    });
}
