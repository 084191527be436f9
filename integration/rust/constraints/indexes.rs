//! How an index becomes global, and stops being so.

use bson::doc;
use shardgate::Step;

use super::{create, delete, fixture, insert, is_duplicate, mails, user};
use crate::harness::{Db, code, eventually, only, run, shared};

async fn names(db: &Db, shard: usize) -> Vec<String> {
    db.direct(shard).collection::<bson::Document>("c").list_index_names().await.unwrap()
}

#[test]
fn a_build_fails_on_duplicates_across_shards_and_admits_none_while_it_looks() {
    run(async {
        let cluster = shared().await;
        let db = cluster.db("unique_build").await;
        db.ranged("c", "k", &[100, 200]).await;
        db.insert(
            "c",
            (0..3000).map(|id| doc! { "_id": id + 1000, "k": id % 300, "mail": format!("m{id}") }),
        )
        .await;
        db.insert("c", [user(-1, "twice"), user(301, "twice")]).await;
        let index = create(doc! { "key": { "mail": 1 } });
        let expected = doc! { "code": 11000, "keyPattern": { "mail": 1 }, "keyValue": { "mail": "twice" } };
        assert_eq!(only(&db.reply(index.clone()).await, &["code", "keyPattern", "keyValue"]), expected);
        for shard in 0..3 {
            assert_eq!(names(&db, shard).await, ["_id_", "k_1"]);
        }
        assert!(!is_duplicate(&db, insert([user(302, "m0")])).await);
        for k in [301, 302] {
            db.ok(delete(k)).await;
        }
        let stop = cluster.proxy.stop_at(&db.ns("c"), Step::Before("find duplicates"));
        let building = db.start_here(index.clone());
        stop.reached().await;
        assert!(is_duplicate(&db, insert([user(303, "twice")])).await);
        drop(stop);
        assert_eq!(code(&building.await.unwrap()), None);
        db.ok(index).await;
        db.ok(doc! { "dropIndexes": "c", "index": "*" }).await;
        assert!(!is_duplicate(&db, insert([user(303, "twice")])).await);
    });
}

#[test]
fn an_index_is_kept_through_sharding_refining_resharding_renaming_and_the_way_back() {
    run(async {
        let db = shared().await.db("unique_kept").await;
        db.ok(create(doc! { "key": { "mail": 1 }, "collation": { "locale": "en", "strength": 2 } })).await;
        db.ok(create(doc! { "key": { "k": 1, "seat": 1 }, "name": "seat" })).await;
        db.ok(doc! { "createIndexes": "c", "indexes": [{ "key": { "k": 1, "j": 1 }, "name": "key" }] }).await;
        let listed = db.query(doc! { "listIndexes": "c" }).await;
        db.insert(
            "c",
            [
                doc! { "_id": 1, "k": 1, "j": 1, "mail": "a" },
                doc! { "_id": 101, "k": 101, "j": 101, "mail": "b" },
            ],
        )
        .await;
        let check = async || {
            for (k, j, mail) in [(2, 2, "B"), (102, 102, "A"), (1, 500, "c")] {
                assert!(is_duplicate(&db, insert([doc! { "k": k, "j": j, "mail": mail }])).await, "{k}");
            }
        };
        db.ranged("c", "k", &[100]).await;
        check().await;
        db.admin(doc! { "refineCollectionShardKey": db.ns("c"), "key": { "k": 1, "j": 1 } }).await;
        db.split("c", doc! { "k": 1, "j": 400 }).await;
        db.move_key("c", doc! { "k": 1, "j": 500 }, 2).await;
        check().await;
        db.admin(doc! { "reshardCollection": db.ns("c"), "key": { "j": "hashed" } }).await;
        check().await;
        for (from, to) in [("c", "d"), ("d", "c")] {
            db.admin(doc! { "renameCollection": db.ns(from), "to": db.ns(to) }).await;
        }
        check().await;
        db.admin(doc! { "unshardCollection": db.ns("c"), "toShard": "rs0" }).await;
        eventually("the collection is unlisted", async || db.listing("c").await.is_none()).await;
        check().await;
        let now = db.query(doc! { "listIndexes": "c" }).await;
        assert!(listed.iter().all(|index| now.contains(index)), "{now:?}");
        assert_eq!(mails(&db).await, ["a", "b"]);
    });
}

#[test]
fn what_probes_could_not_judge_is_refused() {
    run(async {
        let db = fixture(shared().await, "unique_refused").await;
        let refused = [
            doc! { "key": { "a": 1, "_id": 1 } },
            doc! { "key": { "a": 1 }, "partialFilterExpression": { "_id": { "$gt": 1 } } },
        ];
        db.expect_codes(&db.name, refused.map(|index| (67, create(index)))).await;
    });
}
