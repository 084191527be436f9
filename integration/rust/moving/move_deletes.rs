//! `deleteMany` counts and removes each document once, wherever its copies are.

use bson::doc;
use shardgate::Step;

use crate::harness::{Db, eventually, run, shared};

/// Each group has this many documents, over all keys.
const GROUP: i64 = 40;

async fn fill(db: &Db, group: i64) {
    db.insert("c", (0..GROUP).map(|n| doc! { "_id": group * GROUP + n, "k": n * 5, "group": group })).await;
}

async fn empty(db: &Db, group: i64) {
    let delete =
        async || db.collection("c").delete_many(doc! { "group": group }).await.unwrap().deleted_count;
    assert_eq!((delete().await, delete().await), (GROUP as u64, 0), "group {group}");
}

#[test]
fn delete_many_meets_each_document_once() {
    run(async {
        let cluster = shared().await;
        let db = cluster.db("move_delete_many").await;
        db.ranged("c", "k", &[100]).await;
        db.split("c", doc! { "k": 50 }).await;
        // Ten groups are alive, so that a copy always has some that are deleted later.
        for group in 0..10 {
            fill(&db, group).await;
        }
        let mut oldest = 0;
        let mut turn = async || {
            empty(&db, oldest).await;
            fill(&db, oldest + 10).await;
            oldest += 1;
        };
        let start_move = |to| {
            let db = db.clone();
            tokio::spawn(async move { db.move_key("c", doc! { "k": 50 }, to).await })
        };
        for (step, to) in
            [(Step::Copied, 1), (Step::Before("hold"), 0), (Step::Committed, 1), (Step::Before("delete"), 0)]
        {
            let (stop, moving) = (cluster.proxy.stop_at(&db.ns("c"), step), start_move(to));
            stop.reached().await;
            turn().await;
            drop(stop);
            while !moving.is_finished() {
                turn().await;
            }
            moving.await.unwrap();
        }
        let alive = Vec::from_iter(oldest * GROUP..(oldest + 10) * GROUP);
        eventually("each live document is stored once, and no other", async || {
            let mut stored = db.placement("c").await.concat();
            stored.sort_unstable();
            stored == alive
        })
        .await;
    });
}
