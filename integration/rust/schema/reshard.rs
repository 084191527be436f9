//! `reshardCollection`.

use bson::{Bson, Document, doc};
use shardgate::Step;

use crate::harness::socket::{batch, session};
use crate::harness::{Db, Traffic, code, eventually, number, only, rows, run, shared};

fn reshard(db: &Db, key: Document) -> Document {
    doc! { "reshardCollection": db.ns("c"), "key": key }
}

pub async fn fixture(name: &str) -> Db {
    let db = shared().await.db(name).await;
    db.ranged("c", "k", &[50]).await;
    db.insert("c", (0..100).map(|id| doc! { "_id": id, "k": id, "g": id % 10, "n": 0 })).await;
    db
}

pub async fn await_no_draft(db: &Db) {
    for shard in 0..3 {
        eventually("the draft is gone", async || db.names_on(shard).await.iter().all(|name| name == "c"))
            .await;
    }
}

#[test]
fn clients_see_no_error_and_lose_nothing_through_two_proxies() {
    run(async {
        let db = shared().await.db("reshard_load").await;
        db.ranged("c", "k", &[100]).await;
        let other = shared().await.another_proxy().await;
        let mut traffic = Traffic::new(&db).await.resting(std::time::Duration::from_millis(20));
        traffic.add_retrying_clients(&db);
        traffic.add_strict_clients(&shared().await.shards.db(&other, &db.name).await).await;
        for key in [doc! { "_id": "hashed" }, doc! { "_id": 1 }, doc! { "k": "hashed" }] {
            traffic.progress().await;
            db.admin(reshard(&db, key.clone())).await;
            assert_eq!(db.listing("c").await.unwrap().get_document("key").unwrap(), &key);
            assert!(db.counts("c").await.iter().all(|count| (60..140).contains(count)));
        }
        traffic.verify(&db).await;
        other.shutdown().await;
        await_no_draft(&db).await;
    });
}

#[test]
fn options_indexes_views_and_late_changes_carry_over() {
    run(async {
        let db = fixture("reshard_schema").await;
        db.ok(doc! { "collMod": "c", "validator": { "n": { "$gte": 0 } }, "changeStreamPreAndPostImages": { "enabled": true } }).await;
        db.ok(doc! { "createIndexes": "c", "indexes": [{ "key": { "n": -1 }, "name": "n", "partialFilterExpression": { "n": 1 } }] }).await;
        db.ok(doc! { "create": "v", "viewOn": "c", "pipeline": [{ "$match": { "g": 3 } }] }).await;
        db.set_chunk_size("c", 7).await;
        let stop = shared().await.proxy.stop_at(&db.ns("c"), Step::Copied);
        let mut command = reshard(&db, doc! { "g": 1 });
        let part = |shard: &str, min: Bson, max: Bson| doc! { "shard": shard, "min": { "g": min }, "max": { "g": max } };
        command.insert(
            "shardDistribution",
            vec![part("rs2", Bson::MinKey, 5.into()), part("rs0", 5.into(), Bson::MaxKey)],
        );
        let resharding = db.start(command);
        stop.reached().await;
        let c = db.collection("c");
        c.update_one(doc! { "k": 0 }, doc! { "$set": { "g": 9 } }).await.unwrap();
        c.delete_one(doc! { "k": 71 }).await.unwrap();
        let unique = doc! { "createIndexes": "c", "indexes": [{ "key": { "k": 1, "n": 1 }, "name": "u", "unique": true }] };
        let indexing = tokio::spawn({
            let db = db.clone();
            async move { db.reply(unique).await }
        });
        // The same `_id` as on rs1, and for another new owner.
        c.insert_one(doc! { "_id": 99, "k": -1, "g": 3, "n": 0 }).await.unwrap();
        assert_eq!(db.query(doc! { "listCollections": 1, "filter": { "type": "collection", "name": { "$ne": "system.views" } } }).await.len(), 1);
        drop(stop);
        assert_eq!((code(&resharding.await.unwrap()), code(&indexing.await.unwrap())), (None, None));

        assert_eq!((db.counts("c").await, db.names_on(1).await), (vec![51, 0, 49], vec![]));
        assert_eq!(db.asked(doc! { "find": "c", "filter": { "g": 3 } }).await.0, [2]);
        assert_eq!(db.find("v", doc! {}).await.len(), 11);
        assert_eq!(
            code(&db.reply(doc! { "insert": "c", "documents": [{ "g": 1, "n": -1 }] }).await),
            Some(121)
        );
        let mut indexes = db.direct(2).collection::<Document>("c").list_index_names().await.unwrap();
        indexes.sort();
        assert_eq!(indexes, ["_id_", "g_1", "k_1", "n", "u"]);
        assert_eq!(number(&db.listing("c").await.unwrap(), "maxChunkSizeBytes"), 7 << 20);
        db.move_key("c", doc! { "g": 3 }, 1).await;
        assert_eq!(db.counts("c").await, [51, 49, 0]);
    });
}

#[test]
fn a_retry_is_answered_from_history_and_an_idle_cursor_ends_with_an_error() {
    run(async {
        let cluster = crate::harness::Cluster::start(&[1, 1]).await;
        let db = cluster.db("reshard_retry").await;
        db.ranged("c", "k", &[50]).await;
        db.insert("c", (0..100).map(|id| doc! { "_id": id, "k": id, "n": 0 })).await;
        let updates: Vec<_> =
            (40..60).map(|id| doc! { "q": { "k": id }, "u": { "$inc": { "n": 1 } } }).collect();
        let write = doc! { "update": "c", "updates": updates, "lsid": session(), "txnNumber": 1_i64 };
        let (original, lsid) = (db.ok(write.clone()).await, session());
        let cursor = batch(&db.ok(doc! { "find": "c", "batchSize": 2, "lsid": &lsid }).await).1;
        db.admin(doc! { "reshardCollection": db.ns("c"), "key": { "_id": 1 }, "shardDistribution": [{ "shard": "rs0" }] }).await;
        assert_eq!(
            code(&db.reply(doc! { "getMore": cursor, "collection": "c", "lsid": &lsid }).await),
            Some(175)
        );
        // By now rs1, which has half of the history, no longer has the collection.
        db.admin(reshard(&db, doc! { "_id": "hashed" })).await;
        assert_eq!(only(&db.ok(write).await, &["n", "nModified"]), only(&original, &["n", "nModified"]));
        assert_eq!(
            db.find("c", doc! { "n": { "$gt": 0 } })
                .await
                .iter()
                .map(|found| number(found, "n"))
                .collect::<Vec<_>>(),
            [1; 20]
        );
    });
}

#[test]
fn it_shows_its_progress_and_can_be_aborted() {
    run(async {
        let db = fixture("reshard_abort").await;
        let abort = doc! { "abortReshardCollection": db.ns("c") };
        let stop = shared().await.proxy.stop_at(&db.ns("c"), Step::Copied);
        let resharding = db.start(reshard(&db, doc! { "g": 1 }));
        stop.reached().await;
        let pipeline = [
            doc! { "$currentOp": {} },
            doc! { "$match": { "originatingCommand.reshardCollection": db.ns("c") } },
        ];
        let job = async || {
            db.socket()
                .await
                .query("admin", doc! { "aggregate": 1, "pipeline": pipeline.to_vec(), "cursor": {} })
                .await
                .remove(0)
        };
        eventually("the progress shows", async || number(&job().await, "documentsCopied") == 100).await;
        assert_eq!(number(&job().await, "bytesCopied"), number(&job().await, "approxBytesToCopy"));
        db.expect_codes("admin", [(338, reshard(&db, doc! { "n": 1 }))]).await;
        let aborting = db.start(abort.clone());
        eventually("the abort is asked for", async || job().await.get_bool("killPending").unwrap()).await;
        // A later job runs only once the leader has read the queue again.
        db.set_chunk_size("c", 5).await;
        drop(stop);
        assert_eq!((code(&aborting.await.unwrap()), code(&resharding.await.unwrap())), (None, Some(341)));
        assert_eq!((db.counts("c").await, db.owners("c").await), (vec![50, 50, 0], vec![0, 1]));
        db.expect_codes("admin", [(339, abort)]).await;
        await_no_draft(&db).await;
    });
}

#[test]
fn what_the_new_key_cannot_hold_is_named_and_nothing_changes() {
    run(async {
        let db = fixture("reshard_refused").await;
        let refusal =
            async |key| db.admin_reply(reshard(&db, key)).await.get_str("errmsg").unwrap().to_owned();
        db.insert("c", [doc! { "_id": 7, "k": 77, "g": 7, "list": [1] }]).await;
        assert!(refusal(doc! { "g": 1 }).await.contains("_id: 7"));
        assert!(refusal(doc! { "list": 1 }).await.contains("_id 7"));
        db.ok(doc! { "createIndexes": "c", "indexes": [{ "key": { "k": 1, "_id": 1 }, "name": "u", "unique": true }] }).await;
        assert!(refusal(doc! { "n": 1 }).await.contains("unique index"));
        let plain = doc! { "reshardCollection": db.ns("plain"), "key": { "g": 1 } };
        db.expect_codes("admin", [(26, plain), (2, reshard(&db, doc! { "g": -1 }))]).await;
        let before = db.listing("c").await;
        db.admin(reshard(&db, doc! { "k": 1 })).await;
        let mut preview = reshard(&db, doc! { "k": "hashed" });
        preview.insert("dryRun", true);
        assert_eq!(rows(&db.admin(preview).await, "moves").len(), 3);
        assert_eq!(db.listing("c").await.unwrap().get("uuid"), before.unwrap().get("uuid"));
        assert_eq!(db.counts("c").await, [50, 51, 0]);
        await_no_draft(&db).await;
    });
}
