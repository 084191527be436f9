//! What is on a shard without belonging there: stale copies, late writes, and old collections.

use bson::{Document, doc};
use mongodb::Client;
use shardgate::Step;

use crate::harness::socket::session;
use crate::harness::{Cluster, Socket, code, connect, eventually, number, rows, run, shared};
use crate::moving::move_guards::listed;

#[test]
fn an_id_deleted_at_its_owner_is_free_on_a_shard_that_still_has_a_copy() {
    run(async {
        let cluster = shared().await;
        // The copy is first the recipient's, which owns k 200, and then the donor's, which owns k -5.
        for (name, step, k) in
            [("stale_incoming", Step::Copied, 200), ("stale_leftover", Step::Committed, -5)]
        {
            let db = cluster.db(name).await;
            db.ranged("c", "k", &[100]).await;
            db.split("c", doc! { "k": 0 }).await;
            db.insert("c", (1..=5).map(|id| doc! { "_id": id, "k": id })).await;
            let (stop, mover) = (cluster.proxy.stop_at(&db.ns("c"), step), db.clone());
            let moving = tokio::spawn(async move { mover.move_key("c", doc! { "k": 0 }, 1).await });
            stop.reached().await;
            db.ok(doc! { "delete": "c", "deletes": [{ "q": { "_id": { "$lt": 5 } }, "limit": 0 }] }).await;

            let documents: Vec<_> = [1, 6, 2, 5, 7].iter().map(|id| doc! { "_id": id, "k": k }).collect();
            let inserted = db.reply(doc! { "insert": "c", "documents": documents }).await;
            assert_eq!(
                (number(&inserted, "n"), code(&inserted)),
                (3, Some(11000)),
                "only _id 5 exists: {inserted}"
            );
            assert_eq!(number(&rows(&inserted, "writeErrors")[0], "index"), 3);
            db.ok(
                doc! { "update": "c", "updates": [{ "q": { "_id": 3 }, "u": { "k": k }, "upsert": true }] },
            )
            .await;
            db.ok(doc! { "findAndModify": "c", "query": { "_id": 4, "k": k }, "update": { "k": k }, "upsert": true }).await;
            drop(stop);
            moving.await.unwrap();
            let expected: Vec<_> =
                (1..=6).map(|id| doc! { "_id": id, "k": if id == 5 { 5 } else { k } }).collect();
            assert_eq!(db.find("c", doc! {}).await, expected);
            assert_eq!(db.placement("c").await.concat().len(), 6);
        }
    });
}

#[test]
fn a_collection_that_the_recipient_already_has_loses_its_own_indexes_or_stops_the_move() {
    run(async {
        let db = shared().await.db("old_collection").await;
        db.shard("c", doc! { "k": 1 }).await;
        db.insert("c", [doc! { "_id": 1, "k": 1, "at": bson::DateTime::from_millis(0) }]).await;
        let expiry = doc! { "key": { "at": 1 }, "name": "expiry", "expireAfterSeconds": 0 };
        db.direct(1).run_command(doc! { "createIndexes": "c", "indexes": [expiry] }).await.unwrap();
        db.move_key("c", doc! { "k": 1 }, 1).await;
        assert_eq!(
            db.direct(1).collection::<Document>("c").list_index_names().await.unwrap(),
            ["_id_", "k_1"]
        );

        db.direct(2).collection("c").insert_one(doc! { "_id": 2, "k": 2 }).await.unwrap();
        let refusal = db.admin_reply(doc! { "moveChunk": db.ns("c"), "find": { "k": 1 }, "to": "rs2" }).await;
        assert_eq!(code(&refusal), Some(48));
        assert_eq!(db.placement("c").await, [vec![], vec![1], vec![2]]);
    });
}

/// Plays a proxy that was paused with a write in hand: listed in rs0's gate, connected, and silent.
pub async fn paused_proxy(cluster: &Cluster) -> Client {
    let entry = doc! { "acknowledged": { "loaded": 0_i64, "pins": [] }, "beat": 0_i64 };
    let gate = cluster.shards.direct[0].database("_shardgate").collection::<Document>("gate");
    gate.update_one(doc! {}, doc! { "$set": { "proxies.paused": entry } }).await.unwrap();
    let paused = connect(&format!("{}&appName=paused", cluster.shards.sets[0].uri())).await;
    paused.database("admin").run_command(doc! { "ping": 1 }).await.unwrap();
    paused
}

#[test]
fn a_late_write_under_a_revoked_lease_is_neither_seen_nor_acknowledged_by_its_retry() {
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let db = cluster.db("late").await;
        db.ranged("c", "k", &[100]).await;
        db.split("c", doc! { "k": 0 }).await;
        db.insert("c", [doc! { "_id": 1, "k": 1, "n": 0 }]).await;
        let paused = paused_proxy(&cluster).await;

        let stop = cluster.proxy.stop_at(&db.ns("c"), Step::Committed);
        db.admin(doc! { "moveChunk": db.ns("c"), "find": { "k": 1 }, "to": "rs1" }).await;
        let write = doc! {
            "update": "c", "updates": [{ "q": { "_id": 1 }, "u": { "$inc": { "n": 1 } } }],
            "lsid": session(), "txnNumber": 1_i64,
        };
        let mut donor = Socket::connect(cluster.shards.sets[0].members()[0].address()).await;
        assert_eq!(number(&donor.ok(&db.name, write.clone()).await, "nModified"), 1);
        assert_eq!(code(&db.reply(write).await), Some(217));
        drop(stop);
        eventually("the donor's copy is swept", async || db.stored(0, "c").await.is_empty()).await;

        donor.ok(&db.name, doc! { "insert": "c", "documents": [{ "_id": 2, "k": 2 }] }).await;
        assert_eq!(db.find("c", doc! {}).await, [doc! { "_id": 1, "k": 1, "n": 0 }]);
        paused.shutdown().await;
        db.await_settled("c").await;
        assert_eq!(db.placement("c").await, [vec![], vec![1]]);
    });
}

#[test]
fn a_document_that_a_late_update_carries_into_a_moved_range_is_not_swept_away() {
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let db = cluster.db("late_key").await;
        db.ranged("c", "k", &[100]).await;
        db.split("c", doc! { "k": 0 }).await;
        db.insert("c", [doc! { "_id": 1, "k": 1 }, doc! { "_id": 2, "k": -2 }]).await;
        let paused = paused_proxy(&cluster).await;

        let stop = cluster.proxy.stop_at(&db.ns("c"), Step::Committed);
        db.admin(doc! { "moveChunk": db.ns("c"), "find": { "k": 1 }, "to": "rs1" }).await;
        // As a move of its old range would have.
        db.direct(1).collection("c").insert_one(doc! { "_id": 2, "k": -2 }).await.unwrap();
        let late = paused.database(&db.name).collection::<Document>("c");
        late.update_many(doc! {}, doc! { "$set": { "k": 2 } }).await.unwrap();
        drop(stop);
        let blocked = listed(&db, "blocked").await;
        assert!(blocked.get_str("problem").unwrap().contains("_id 2 is only on rs0"), "{blocked}");

        db.direct(1).collection::<Document>("c").delete_one(doc! { "_id": 2 }).await.unwrap();
        db.insert("c", db.stored(0, "c").await.pop()).await;
        paused.shutdown().await;
        db.admin(doc! { "resumeDelete": blocked.get("id") }).await;
        db.await_settled("c").await;
        assert_eq!(db.find("c", doc! {}).await, [doc! { "_id": 1, "k": 1 }, doc! { "_id": 2, "k": 2 }]);
        assert_eq!(db.placement("c").await, [vec![], vec![1, 2]]);
    });
}

#[test]
fn a_collection_is_not_sharded_while_a_proxy_with_a_revoked_lease_could_write_it_as_an_unsharded_one() {
    run(async {
        let cluster = Cluster::start(&[1]).await;
        let db = cluster.db("late_shard").await;
        db.insert("c", [doc! { "_id": 1 }]).await;
        let paused = paused_proxy(&cluster).await;
        let shard = doc! { "shardCollection": db.ns("c"), "key": { "_id": 1 } };
        db.expect_codes("admin", [(117, shard.clone())]).await;
        assert_eq!(db.listing("c").await, None);
        paused.shutdown().await;
        eventually("it is sharded", async || code(&db.admin_reply(shard.clone()).await).is_none()).await;
    });
}
