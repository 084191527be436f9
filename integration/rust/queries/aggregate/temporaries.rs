//! Merge parts that need a temporary collection, and what becomes of it.

use bson::{Document, doc};
use futures_util::TryStreamExt;
use shardgate::Proxy;

use super::{Twins, aggregate, by_id, thirty};
use crate::harness::socket::batch;
use crate::harness::{Db, Shards, eventually, run, shared};

async fn temporaries(db: &Db) -> Vec<String> {
    let mut names = db.direct(0).list_collection_names().await.unwrap();
    names.retain(|name| name.starts_with("_shardgate"));
    names
}

/// Opens a cursor that reads a temporary collection, and gives its id.
async fn open_cursor(db: &Db) -> i64 {
    // A plain field as `startWith` would need none.
    let graph = doc! { "from": "c", "startWith": ["$up"], "connectFromField": "up", "connectToField": "_id", "as": "m" };
    let mut command = aggregate("c", &[doc! { "$graphLookup": graph }]);
    command.insert("cursor", doc! { "batchSize": 1 });
    batch(&db.ok(command).await).1
}

#[test]
fn documents_without_an_id_keep_their_order_beyond_16_mb() {
    run(async {
        let twins = Twins::new("agg_large").await;
        twins.insert("c", thirty()).await;
        let pad = doc! { "$reduce": { "input": { "$range": [0, 10] }, "initialValue": "x".repeat(300), "in": { "$concat": ["$$value", "$$value"] } } };
        let pipeline = [
            doc! { "$sort": { "n": -1 } },
            doc! { "$project": { "_id": 0, "n": 1, "g": 1, "copy": [0, 1], "pad": pad } },
            doc! { "$unwind": "$copy" },
            doc! { "$lookup": { "from": "c", "localField": "n", "foreignField": "n", "as": "m" } },
            doc! { "$group": { "_id": "$g", "ids": { "$push": "$m._id" }, "bytes": { "$sum": { "$bsonSize": "$$ROOT" } } } },
            by_id(),
        ];
        let mut command = aggregate("c", &pipeline);
        command.insert("readConcern", doc! { "level": "majority" });
        let groups = twins.agree_on(command).await;
        assert!(groups.iter().map(|group| group.get_i32("bytes").unwrap()).sum::<i32>() > 16 << 20);
        assert_eq!(temporaries(&twins.db).await, [""; 0]);
    });
}

#[test]
fn a_temporary_collection_is_hidden_and_ends_with_its_cursor() {
    run(async {
        let db = Twins::new("agg_hidden").await.db;
        db.insert("c", thirty()).await;
        let id = open_cursor(&db).await;
        assert_eq!(temporaries(&db).await.len(), 1);
        assert_eq!(db.database().list_collection_names().await.unwrap().len(), 2);
        db.ok(doc! { "killCursors": "c", "cursors": [id] }).await;
        assert_eq!(temporaries(&db).await, [""; 0]);

        let rest = db.query(doc! { "getMore": open_cursor(&db).await, "collection": "c" }).await;
        assert_eq!(rest.len(), 29);
        eventually("the collection is dropped", async || temporaries(&db).await.is_empty()).await;
    });
}

#[test]
fn a_crashed_proxys_collections_are_dropped_and_a_live_ones_are_not() {
    run(async {
        let shards = Shards::start(&[1, 1]).await;
        let start = async || Proxy::start(shards.settings()).await.unwrap();
        let live = start().await;
        let db = shards.db(&live, "app").await;
        shards.add_to(&db.client).await;
        db.ranged("c", "k", &[100]).await;
        db.insert("c", thirty()).await;

        let crashing = start().await;
        open_cursor(&shards.db(&crashing, "app").await).await;
        drop(crashing);
        let abandoned = temporaries(&db).await;
        // As if its last renewal were long ago.
        let records = shards.direct[0].database("_shardgate").collection::<Document>("workspaces");
        records
            .update_many(doc! {}, doc! { "$set": { "renewed": bson::DateTime::from_millis(0) } })
            .await
            .unwrap();
        let id = open_cursor(&db).await;

        let next = start().await;
        eventually("one record is left", async || records.count_documents(doc! {}).await.unwrap() == 1).await;
        let left = temporaries(&db).await;
        assert!(abandoned.len() == 1 && left.len() == 1 && left != abandoned, "{abandoned:?}, then {left:?}");
        let rest = db.query(doc! { "getMore": id, "collection": "c" }).await;
        assert!(rest.len() == 29 && rest.iter().all(|document| !document.get_array("m").unwrap().is_empty()));
        tokio::join!(live.shutdown(), next.shutdown());
    });
}

#[test]
fn a_databases_change_stream_leaves_out_temporary_collections() {
    run(async {
        let (db, watched) = (Twins::new("agg_watch").await.db, shared().await.db("agg_watched").await);
        db.insert("c", thirty()).await;
        let mut changes = watched.database().watch().await.unwrap();
        let pad = doc! { "$set": { "pad": { "$range": [0, 20_000] } } };
        db.aggregate("c", &[pad, doc! { "$merge": { "into": { "db": &watched.name, "coll": "copy" } } }])
            .await;
        let first = changes.try_next().await.unwrap().unwrap();
        assert_eq!(first.ns.unwrap().coll.unwrap(), "copy");
    });
}

#[test]
fn a_pipeline_that_writes_runs_to_its_end_when_its_client_leaves() {
    run(async {
        let db = Twins::new("agg_left").await.db;
        db.insert("c", thirty()).await;
        let graph = doc! { "from": "c", "startWith": "$up", "connectFromField": "up", "connectToField": "_id", "as": "m" };
        let slow =
            doc! { "$set": { "n": { "$sum": { "$range": [0, { "$add": [{ "$size": "$m" }, 300_000] }] } } } };
        let command = aggregate("c", &[doc! { "$graphLookup": graph }, slow, doc! { "$out": "joined" }]);
        let client = db.clone();
        let leaving = tokio::spawn(async move { client.ok(command).await });
        eventually("the pipeline has begun", async || {
            leaving.is_finished() || !temporaries(&db).await.is_empty()
        })
        .await;
        leaving.abort();
        let is_joined = doc! { "m.0": { "$exists": true } };
        eventually("all is written", async || db.find("joined", is_joined.clone()).await.len() == 30).await;
        eventually("the collection is dropped", async || temporaries(&db).await.is_empty()).await;
    });
}

#[test]
fn a_long_chain_of_joins_agrees() {
    run(async {
        let twins = Twins::new("agg_chain").await;
        twins.insert("c", thirty().take(3)).await;
        let join = doc! { "$lookup": { "from": "c", "localField": "up", "foreignField": "_id", "as": "m" } };
        let pipeline: Vec<_> = std::iter::repeat_n(join, 150).chain([by_id()]).collect();
        assert_eq!(twins.agree("c", &pipeline).await.len(), 3);
    });
}
