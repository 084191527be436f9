//! With `apiStrict`, a sharded collection allows and refuses what an unsharded one does, whatever the
//! proxy adds to the command.

use bson::{Bson, Document, doc};
use futures_util::TryStreamExt;
use mongodb::options::{ClientOptions, ServerApi, ServerApiVersion};
use mongodb::{Client, Database};
use shardgate::Step;

use crate::harness::{Db, code, driver_code, only, run, shared};

/// The same documents are in `plain`, and in `c` over two shards.
async fn twins(name: &str) -> (Db, Database) {
    let db = shared().await.db(name).await;
    db.ranged("c", "k", &[100]).await;
    db.split("c", doc! { "k": 0 }).await;
    for collection in ["c", "plain"] {
        let document = |id: i32| doc! { "_id": id, "k": id % 2 * 100 + id, "n": id, "place": [id, 0] };
        db.insert(collection, (0..10).map(document)).await;
        let indexes =
            [doc! { "key": { "n": -1 }, "name": "n" }, doc! { "key": { "place": "2d" }, "name": "place" }];
        db.ok(doc! { "createIndexes": collection, "indexes": &indexes[..] }).await;
        db.ok(doc! { "create": format!("{collection}.view"), "viewOn": collection }).await;
    }
    let mut options = ClientOptions::parse(format!("mongodb://{}/", db.address)).await.unwrap();
    options.server_api = Some(ServerApi::builder().version(ServerApiVersion::V1).strict(true).build());
    let strict = Client::with_options(options).unwrap().database(name);
    (db, strict)
}

/// The documents or counts that a command gives, or its error's code.
async fn outcome(strict: &Database, command: Document) -> Result<Vec<Document>, i32> {
    let result = match command.keys().next().map(String::as_str) {
        Some("find" | "aggregate") => {
            async { strict.run_cursor_command(command).await?.try_collect().await }.await
        }
        _ => strict.run_command(command).await.map(|reply| {
            assert_eq!(code(&reply), None, "{reply}");
            vec![only(&reply, &["n", "nModified", "value"])]
        }),
    };
    result.map_err(|error| driver_code(&error).unwrap_or_else(|| panic!("{error}")))
}

/// `commands` gives each command for a collection, with whether it is in the Stable API.
async fn compare(strict: &Database, commands: impl Fn(&str) -> Vec<(bool, Document)>) {
    for ((is_stable, sharded), (_, plain)) in commands("c").into_iter().zip(commands("plain")) {
        let expected = outcome(strict, plain).await;
        assert_eq!(expected.as_ref().err(), (!is_stable).then_some(&323), "{sharded}");
        assert_eq!(outcome(strict, sharded.clone()).await, expected, "{sharded}");
    }
}

fn pipeline(collection: &str, stages: &[Document]) -> Document {
    doc! { "aggregate": collection, "pipeline": stages, "cursor": { "batchSize": 2 } }
}

fn unstable() -> Document {
    doc! { "$meta": "indexKey" }
}

#[test]
fn indexes_and_options_change_under_the_strict_api() {
    run(async {
        let (db, strict) = twins("strict_definitions").await;
        let index = |c: &str, key: Bson| doc! { "createIndexes": c, "indexes": [{ "key": { "t": key }, "name": "t" }] };
        compare(&strict, |c| {
            vec![
                (false, index(c, "text".into())),
                (true, index(c, 1.into())),
                (true, index(c, 1.into())),
                (true, doc! { "collMod": c, "index": { "name": "t", "hidden": true } }),
                (true, doc! { "collMod": c, "validator": { "n": { "$gte": 0 } } }),
                (false, doc! { "collMod": c, "validator": { "$expr": unstable() } }),
                (false, doc! { "collMod": c, "changeStreamPreAndPostImages": { "enabled": true } }),
                (true, doc! { "dropIndexes": c, "index": "n" }),
            ]
        })
        .await;
        let mut names = db.direct(1).collection::<Document>("c").list_index_names().await.unwrap();
        names.sort();
        assert_eq!(names, ["_id_", "k_1", "place", "t"]);
        compare(&strict, |c| vec![(true, doc! { "drop": format!("{c}.view") }), (true, doc! { "drop": c })])
            .await;
    });
}

#[test]
fn reads_and_writes_work_under_the_strict_api_during_a_move() {
    run(async {
        let (db, strict) = twins("strict_data").await;
        let stop = shared().await.proxy.stop_at(&db.ns("c"), Step::Copied);
        let moving = db.start(doc! { "moveChunk": db.ns("c"), "find": { "k": 0 }, "to": "rs1" });
        stop.reached().await;
        let (sort, increment) = (doc! { "$sort": { "n": 1 } }, doc! { "$inc": { "v": 1 } });
        compare(&strict, |c| {
            let join = doc! { "$lookup": { "from": c, "localField": "n", "foreignField": "_id", "as": "same" } };
            // So much goes through a temporary collection.
            let large = doc! { "$set": { "padding": { "$range": [0, 100_000] } } };
            let numbered = doc! { "$setWindowFields": { "sortBy": { "n": 1 }, "output": { "rank": { "$rank": {} } } } };
            let out = doc! { "$out": format!("{c}.out") };
            let write = |stage: Document| pipeline(c, &[large.clone(), numbered.clone(), stage, out.clone()]);
            vec![
                (true, doc! { "find": c, "sort": { "n": -1 }, "skip": 1, "limit": 5, "batchSize": 2 }),
                (true, doc! { "find": c, "filter": { "place": { "$near": [0, 0] } } }),
                (true, doc! { "find": c, "hint": "n", "limit": 9, "batchSize": 0 }),
                (false, doc! { "find": c, "hint": "n", "returnKey": true }),
                (true, doc! { "explain": { "find": c, "hint": "n" } }),
                (true, doc! { "find": format!("{c}.view"), "sort": { "n": 1 } }),
                (true, doc! { "count": c, "query": { "n": { "$gt": 2 } } }),
                (true, pipeline(c, &[sort.clone(), join])),
                (true, pipeline(c, &[doc! { "$sample": { "size": 3 } }, doc! { "$count": "n" }])),
                (true, pipeline(c, &[doc! { "$group": { "_id": { "$type": "$$NOW" }, "n": { "$avg": "$n" } } }])),
                (false, write(doc! { "$set": { "key": unstable() } })),
                (true, write(doc! { "$set": { "padding": { "$size": "$padding" } } })),
                (true, doc! { "find": format!("{c}.out"), "sort": { "n": 1 } }),
                (true, pipeline(c, &[doc! { "$set": { "v": 0 } }, doc! { "$match": { "k": { "$gte": 100 } } }, doc! { "$merge": c }])),
                (true, doc! { "insert": c, "documents": [{ "_id": 10, "k": 10, "n": 10 }, { "_id": 11, "k": 111, "n": 11 }] }),
                (true, doc! { "update": c, "updates": [{ "q": {}, "u": &increment, "multi": true }] }),
                (true, doc! { "update": c, "updates": [{ "q": { "_id": 12 }, "u": { "$set": { "k": 12 } }, "upsert": true }] }),
                (true, doc! { "findAndModify": c, "query": {}, "hint": "n", "update": &increment }),
                (true, doc! { "delete": c, "deletes": [{ "q": { "n": 3 }, "limit": 1 }] }),
            ]
        })
        .await;
        drop(stop);
        assert_eq!(code(&moving.await.unwrap()), None);
    });
}
