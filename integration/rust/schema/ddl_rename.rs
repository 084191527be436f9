//! `renameCollection` with a sharded collection on either side.

use bson::{Document, Uuid, doc};
use futures_util::future::join_all;
use shardgate::Step;

use crate::harness::socket::{batch, session};
use crate::harness::{Cluster, Db, code, eventually, ids, number, run, shared};
use crate::schema::ddl::listed_uuid;

fn rename(db: &Db, from: &str, to: &str, drop_target: bool) -> Document {
    doc! { "renameCollection": db.ns(from), "to": db.ns(to), "dropTarget": drop_target }
}

/// Shards on `k`, and puts one document on each shard used; the `_id`s count up from `first`.
async fn fill(db: &Db, name: &str, bounds: &[i32], first: i32) {
    db.ranged(name, "k", bounds).await;
    let keys = [0].iter().chain(bounds);
    db.insert(name, keys.zip(first..).map(|(k, id)| doc! { "_id": id, "k": k })).await;
}

async fn names_on(db: &Db, shard: usize) -> Vec<String> {
    let mut names = db.direct(shard).list_collection_names().await.unwrap();
    names.sort();
    names
}

#[test]
fn a_renamed_collection_keeps_its_chunks_and_views_follow_the_names() {
    run(async {
        let db = shared().await.db("rename_plain").await;
        fill(&db, "a", &[100], 1).await;
        for name in ["a", "b"] {
            db.ok(doc! { "create": format!("over_{name}"), "viewOn": name, "pipeline": [] }).await;
        }
        let uuid = listed_uuid(&db, "a").await;
        let (_, cursor) = batch(&db.ok(doc! { "find": "a", "batchSize": 1 }).await);
        db.admin(rename(&db, "a", "b", false)).await;

        assert_eq!(listed_uuid(&db, "b").await, uuid);
        assert_eq!(ids(&db.find("over_b", doc! {}).await), [1, 2]);
        assert_eq!(db.find("over_a", doc! {}).await, []);
        let chunks = db.config("chunks", doc! { "ns": db.ns("b") }).await;
        assert_eq!(chunks.len(), 2);
        assert_eq!(db.config("collections", doc! { "_id": db.ns("a") }).await, []);
        db.insert("b", [doc! { "_id": 3, "k": 103 }]).await;
        db.move_key("b", doc! { "k": 0 }, 2).await;
        assert_eq!(db.placement("b").await, [vec![], vec![2, 3], vec![1]]);

        db.admin(rename(&db, "b", "a", false)).await;
        assert_eq!(ids(&db.find("over_a", doc! {}).await), [1, 2, 3]);
        assert_eq!(code(&db.reply(doc! { "getMore": cursor, "collection": "a" }).await), Some(175));
    });
}

#[test]
fn a_target_is_replaced_on_every_shard() {
    run(async {
        let db = shared().await.db("rename_target").await;
        tokio::join!(fill(&db, "narrow", &[100], 1), fill(&db, "wide", &[10, 20], 11));
        db.insert("whole", [doc! { "_id": 21, "k": 500 }]).await;
        db.insert("last", [doc! { "_id": 31, "k": 500 }]).await;

        db.admin(rename(&db, "narrow", "wide", true)).await;
        assert_eq!(db.placement("wide").await, [vec![1], vec![2], vec![]]);
        db.admin(rename(&db, "wide", "whole", true)).await;
        assert_eq!(ids(&db.find("whole", doc! {}).await), [1, 2]);
        db.admin(rename(&db, "last", "whole", true)).await;
        assert_eq!(ids(&db.find("whole", doc! { "k": 500 }).await), [31]);
        assert_eq!(join_all((0..3).map(|shard| names_on(&db, shard))).await, [vec!["whole"], vec![], vec![]]);
        assert_eq!(db.config("chunks", doc! { "ns": { "$regex": format!("^{}", db.name) } }).await, []);
    });
}

#[test]
fn a_refused_rename_changes_nothing() {
    run(async {
        let db = shared().await.db("rename_refused").await;
        fill(&db, "a", &[100], 1).await;
        db.insert("whole", [doc! { "_id": 9 }]).await;
        db.ok(doc! { "create": "view", "viewOn": "a", "pipeline": [] }).await;
        db.direct(1).collection("stray").insert_one(doc! { "_id": 8 }).await.unwrap();
        let refused = [
            (20, rename(&db, "a", "a", true)),
            (20, rename(&db, "a", "system.x", true)),
            (20, rename(&db, "a", &"x".repeat(255), true)),
            (73, rename(&db, "a", ".x", true)),
            (48, rename(&db, "a", "whole", false)),
            (48, rename(&db, "whole", "a", false)),
            (48, rename(&db, "a", "view", true)),
            (48, rename(&db, "a", "stray", true)),
            (166, rename(&db, "view", "a", true)),
            (26, rename(&db, "absent", "a", true)),
            (115, doc! { "renameCollection": db.ns("a"), "to": "rename_elsewhere.a" }),
            (361, doc! { "renameCollection": db.ns("a"), "to": db.ns("b"), "collectionUUID": Uuid::new() }),
            (361, doc! { "renameCollection": db.ns("a"), "to": db.ns("whole"), "dropTarget": Uuid::new() }),
            (14, doc! { "renameCollection": db.ns("a"), "to": db.ns("whole"), "dropTarget": 1 }),
        ];
        db.expect_codes("admin", refused).await;
        assert_eq!(ids(&db.find("a", doc! {}).await), [1, 2]);
        assert_eq!(names_on(&db, 0).await, ["a", "system.views", "view", "whole"]);
    });
}

#[test]
fn half_deleted_leftovers_stay_uncounted_and_are_swept_under_the_new_name() {
    run(async {
        let (cluster, db) = (shared().await, shared().await.db("rename_leftovers").await);
        fill(&db, "a", &[100], 0).await;
        db.insert("a", (2..1500).map(|id| doc! { "_id": id, "k": id % 100 })).await;
        let deleting = cluster.proxy.stop_at(&db.ns("a"), Step::Deleting);
        let resumed = cluster.proxy.stop_at(&db.ns("b"), Step::Committed);
        db.admin(doc! { "moveChunk": db.ns("a"), "find": { "k": 0 }, "to": "rs1" }).await;
        deleting.reached().await;
        db.admin(rename(&db, "a", "b", false)).await;
        drop(deleting);
        resumed.reached().await;

        assert!((1..1499).contains(&db.stored(0, "b").await.len()));
        assert_eq!(number(&db.ok(doc! { "count": "b" }).await, "n"), 1500);
        assert_eq!(db.find("b", doc! {}).await.len(), 1500);
        drop(resumed);
        eventually("the leftovers are gone", async || db.stored(0, "b").await.is_empty()).await;
    });
}

#[test]
fn another_proxy_finishes_a_rename_from_every_step() {
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let steps = [Step::BeforeRename, Step::HalfRenamed, Step::Renamed];
        let cases = steps.into_iter().flat_map(|step| [(step, false), (step, true)]).enumerate();
        let stopped = join_all(cases.map(async |(index, (step, has_target))| {
            let db = cluster.db(&format!("crash{index}")).await;
            fill(&db, "a", &[100], 1).await;
            if has_target {
                fill(&db, "b", &[5], 11).await;
            }
            let stop = cluster.proxy.stop_at(&db.ns("a"), step);
            tokio::select! {
                reply = db.admin_reply(rename(&db, "a", "b", has_target)) => panic!("not stopped: {reply}"),
                () = stop.reached() => (db.name.clone(), stop),
            }
        }))
        .await;
        let successor = cluster.another_proxy().await;
        drop(cluster.proxy);

        for (name, _) in &stopped {
            let db = cluster.shards.db(&successor, name).await;
            // It waits for the hold, and so for the end of the job.
            assert_eq!(ids(&db.find("b", doc! {}).await), [1, 2]);
            assert_eq!(db.placement("b").await, [[1], [2]]);
            assert_eq!([names_on(&db, 0).await, names_on(&db, 1).await], [["b"], ["b"]]);
        }
    });
}

#[test]
fn a_retry_after_a_drop_or_a_rename_does_not_run_again() {
    run(async {
        let db = shared().await.db("retired").await;
        let rename = doc! { "renameCollection": db.ns("renamed"), "to": db.ns("other") };
        for (name, database, removal) in
            [("dropped", "retired", doc! { "drop": "dropped" }), ("renamed", "admin", rename)]
        {
            db.ranged(name, "k", &[100]).await;
            let mut insert = doc! { "insert": name, "documents": [{ "_id": 1, "k": 101 }], "lsid": session(), "txnNumber": 1_i64 };
            db.ok(insert.clone()).await;
            db.socket().await.ok(database, removal).await;
            assert_eq!(code(&db.reply(insert.clone()).await), Some(217));
            assert_eq!(db.find(name, doc! {}).await, []);
            insert.insert("txnNumber", 2_i64);
            db.ok(insert).await;
        }
    });
}
