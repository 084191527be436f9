//! Views whose definitions are more than the catalog stores.

use bson::{Document, doc};

use super::ranged;
use crate::harness::{ids, run, shared};

fn view(verb: &str, name: &str, megabytes: usize) -> Document {
    let filter = doc! { "text": { "$ne": "x".repeat(megabytes << 20) } };
    doc! { verb: name, "viewOn": "c", "pipeline": [{ "$match": filter }] }
}

#[test]
fn a_view_that_the_catalog_cannot_store_is_not_made() {
    run(async {
        let db = ranged("hard_views", [1, 101].map(|k| doc! { "_id": k, "k": k })).await;
        db.expect_codes(&db.name, [(16, view("create", "huge", 9))]).await;
        db.ok(view("create", "small", 0)).await;
        db.expect_codes(&db.name, [(16, view("collMod", "small", 9))]).await;
        assert_eq!(db.names_on(0).await, ["c", "small"]);
        assert_eq!(ids(&db.find("small", doc! {}).await), [1, 101]);

        db.direct(0).run_command(view("create", "direct", 9)).await.unwrap();
        db.expect_codes(&db.name, [(16, view("create", "later", 0))]).await;
        db.ok(doc! { "drop": "small" }).await;
        assert_eq!(db.find("small", doc! {}).await, []);
        db.ok(doc! { "dropDatabase": 1 }).await;
    });
}

#[test]
fn a_collection_does_not_leave_views_that_the_catalog_cannot_store() {
    run(async {
        let db = shared().await.db("hard_views_left").await;
        db.insert("c", [doc! { "_id": 1 }]).await;
        db.ok(view("create", "huge", 9)).await;
        let leave = doc! { "moveCollection": db.ns("c"), "toShard": "rs1" };
        let shard = doc! { "shardCollection": db.ns("c"), "key": { "_id": 1 } };
        db.expect_codes("admin", [(16, leave.clone()), (16, leave), (16, shard)]).await;
        assert_eq!(db.listing("c").await, None);
        assert_eq!(ids(&db.find("huge", doc! {}).await), [1]);
        db.ok(doc! { "dropDatabase": 1 }).await;
    });
}
