//! Reads whose answer needs more than a merge by sort key: distances, marks, pages and plans.

use bson::{Document, doc};
use shardgate::Step;

use crate::harness::socket::batch;
use crate::harness::{Cluster, Db, code, ids, number, rows, run, shared, sorted_ids};

/// Even `_id`s on rs0 and odd ones on rs1, further from the origin as they rise.
async fn fixture(cluster: &Cluster, name: &str, count: i32) -> Db {
    let db = cluster.db(name).await;
    db.ranged("c", "k", &[100]).await;
    db.split("c", doc! { "k": 0 }).await;
    let document =
        |id: i32| doc! { "_id": id, "k": id % 2 * 100, "at": [f64::from(id) / 10.0, 0.0], "a": [-1, id] };
    db.insert("c", (0..count).rev().map(document)).await;
    db
}

#[test]
fn near_and_positional_projections_are_exact_while_a_shard_holds_copies() {
    run(async {
        let db = fixture(shared().await, "near", 10).await;
        db.ok(doc! { "createIndexes": "c", "indexes": [{ "key": { "at": "2d" }, "name": "at" }] }).await;
        let (stop, mover) = (shared().await.proxy.stop_at(&db.ns("c"), Step::Copied), db.clone());
        let moving = tokio::spawn(async move { mover.move_key("c", doc! { "k": 0 }, 1).await });
        stop.reached().await;

        let near = doc! { "at": { "$near": [0, 0] } };
        let found = db
            .query(doc! { "find": "c", "filter": &near, "skip": 1, "limit": 5, "projection": { "_id": 1 } })
            .await;
        assert_eq!(found, Vec::from_iter((1..6).map(|id| doc! { "_id": id })));
        let (filter, fields) = (doc! { "a": { "$gte": 0 } }, doc! { "a.$": 1 });
        let found = db.query(doc! { "find": "c", "filter": &filter, "projection": &fields, "sort": { "_id": 1 }, "limit": 7 }).await;
        assert_eq!(found, Vec::from_iter((0..7).map(|id| doc! { "_id": id, "a": [id] })));

        let update = doc! { "$set": { "seen": true } };
        let changed = db.ok(doc! { "findAndModify": "c", "query": filter, "sort": { "_id": -1 }, "fields": fields, "update": update }).await;
        assert_eq!(changed.get_document("value").unwrap(), &doc! { "_id": 9, "a": [9] });
        for nearest in 0..3 {
            let removed = db.ok(doc! { "findAndModify": "c", "query": &near, "remove": true }).await;
            assert_eq!(number(removed.get_document("value").unwrap(), "_id"), nearest);
        }
        drop(stop);
        moving.await.unwrap();
    });
}

#[test]
fn pages_of_an_unsorted_query_fit_together() {
    run(async {
        let db = fixture(shared().await, "pages", 700).await;
        let mut paged = Vec::new();
        for skip in (0..700).step_by(150) {
            paged.extend(ids(&db.query(doc! { "find": "c", "skip": skip, "limit": 150 }).await));
        }
        assert_eq!(paged, ids(&db.query(doc! { "find": "c" }).await));
        assert_eq!(paged.len(), 700);
    });
}

#[test]
fn explain_names_the_shards_that_were_asked_and_writes_nothing() {
    run(async {
        let db = fixture(shared().await, "explain", 10).await;
        let cases: [(Document, &str, &[&str], i64); 6] = [
            (doc! { "find": "c", "filter": { "k": 100 } }, "SINGLE_SHARD", &["rs1"], 5),
            (doc! { "find": "unsharded" }, "SINGLE_SHARD", &["rs0"], 0),
            (doc! { "find": "c" }, "SHARD_MERGE", &["rs0", "rs1"], 10),
            (doc! { "find": "c", "sort": { "a": 1 }, "limit": 3 }, "SHARD_MERGE_SORT", &["rs0", "rs1"], 3),
            (doc! { "count": "c", "query": { "a": 1 } }, "SHARD_MERGE", &["rs0", "rs1"], 0),
            (doc! { "delete": "c", "deletes": [{ "q": {}, "limit": 0 }] }, "SHARD_WRITE", &["rs0", "rs1"], 0),
        ];
        for (command, stage, shards, returned) in cases {
            let reply = db.ok(doc! { "explain": &command, "verbosity": "executionStats" }).await;
            let plan = reply.get_document("queryPlanner").unwrap().get_document("winningPlan").unwrap();
            let asked = rows(plan, "shards");
            assert_eq!(plan.get_str("stage").unwrap(), stage, "{command}");
            assert_eq!(Vec::from_iter(asked.iter().map(|shard| shard.get_str("shardName").unwrap())), shards);
            assert!(asked.iter().all(|shard| shard.contains_key("winningPlan")));
            assert_eq!(
                number(reply.get_document("executionStats").unwrap(), "nReturned"),
                returned,
                "{command}"
            );
        }
        assert_eq!(db.find("c", doc! {}).await.len(), 10);

        let count = doc! { "$group": { "_id": 1, "n": { "$sum": 1 } } };
        for (filter, shards) in [(doc! { "k": 0 }, &["rs0"][..]), (doc! {}, &["rs0", "rs1"])] {
            let reply = db
                .ok(doc! { "aggregate": "c", "pipeline": [{ "$match": filter }, &count], "explain": true })
                .await;
            assert_eq!(Vec::from_iter(reply.get_document("shards").unwrap().keys()), shards);
            assert_eq!(reply.get_document("splitPipeline").is_ok(), shards.len() > 1);
        }
    });
}

#[test]
fn one_time_limit_covers_a_command_and_a_lost_shard_fails_it_unless_a_part_will_do() {
    run(async {
        let mut cluster = Cluster::start(&[1, 1]).await;
        let db = fixture(&cluster, "partial", 4).await;
        // Each statement fits the limit, and together they don't.
        let slow =
            |k| doc! { "q": { "k": k, "$where": "sleep(400) || true" }, "u": { "$set": { "seen": true } } };
        let updates = Vec::from_iter([0, 100].repeat(4).into_iter().map(slow));
        assert_eq!(
            code(&db.reply(doc! { "update": "c", "updates": updates, "maxTimeMS": 1500 }).await),
            Some(50)
        );

        let mut settings = cluster.shards.settings();
        settings.failover_wait_ms = 2000;
        let proxy = shardgate::Proxy::start(settings).await.unwrap();
        let db = cluster.shards.db(&proxy, &db.name).await;
        let (_, id) = batch(&db.ok(doc! { "find": "c", "batchSize": 0, "allowPartialResults": true }).await);
        drop(cluster.shards.sets.pop());
        let more = db.ok(doc! { "getMore": id, "collection": "c" }).await;
        assert_eq!(sorted_ids(&batch(&more).0), [0, 2]);
        assert!(more.get_document("cursor").unwrap().get_bool("partialResultsReturned").unwrap());
        assert!(code(&db.reply(doc! { "find": "c" }).await).is_some());
        let reply = db.ok(doc! { "find": "c", "sort": { "_id": 1 }, "allowPartialResults": true }).await;
        let cursor = reply.get_document("cursor").unwrap();
        assert_eq!(
            (ids(&rows(cursor, "firstBatch")), cursor.get_bool("partialResultsReturned").ok()),
            (vec![0, 2], Some(true))
        );
    });
}
