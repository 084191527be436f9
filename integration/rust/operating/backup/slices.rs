//! The `find`s by which a backup reads several shards at once.

use bson::{Document, doc};
use shardgate::Step;

use crate::harness::{Db, code, eventually, number, run, shared, sorted_ids};

fn slice(name: &str, index: i32, count: i32, version: i64) -> Document {
    doc! { "find": name, "shardgateSlice": { "index": index, "count": count, "version": version } }
}

async fn version(db: &Db) -> i64 {
    number(&db.listing("c").await.unwrap(), "version")
}

/// The proxy loads a change a moment after the catalog has it, and refuses the new version until then.
async fn halves(db: &Db) -> [Vec<i64>; 2] {
    let is_loaded = async || code(&db.reply(slice("c", 0, 2, version(db).await)).await).is_none();
    eventually("the proxy has the routing", is_loaded).await;
    let half = async |index| sorted_ids(&db.query(slice("c", index, 2, version(db).await)).await);
    [half(0).await, half(1).await]
}

#[test]
fn slices_have_each_document_once_and_are_refused_under_another_routing() {
    run(async {
        let cluster = shared().await;
        let db = cluster.db("backup_slices").await;
        db.ranged("c", "k", &[100, 200]).await;
        db.split("c", doc! { "k": 50 }).await;
        db.insert("c", [1, 51, 101, 201].map(|k| doc! { "_id": k, "k": k })).await;
        db.await_settled("c").await;
        let before = version(&db).await;

        let stop = cluster.proxy.stop_at(&db.ns("c"), Step::Copied);
        let moving = db.start(
            doc! { "moveChunk": db.ns("c"), "find": { "k": 51 }, "to": "rs1", "_waitForDelete": true },
        );
        stop.reached().await;
        assert_eq!(db.stored(1, "c").await.len(), 2);
        assert_eq!(halves(&db).await, [vec![1, 51, 201], vec![101]]);
        let during = version(&db).await;
        drop(stop);
        assert_eq!(code(&moving.await.unwrap()), None);
        db.await_settled("c").await;
        assert_eq!(halves(&db).await, [vec![1, 201], vec![51, 101]]);

        let now = version(&db).await;
        let refused = [
            (13388, slice("c", 0, 2, before)),
            (13388, slice("c", 0, 2, during)),
            (13388, slice("c", 0, 4, now)),
            (13388, slice("unsharded", 0, 2, now)),
            (2, slice("c", 2, 2, now)),
            (2, slice("c", 0, 0, now)),
        ];
        db.expect_codes(&db.name, refused).await;
    });
}
