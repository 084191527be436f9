//! Statistics and operations, summed over the shards.

use bson::{Document, doc};
use shardgate::Step;

use crate::harness::{Db, Socket, code, eventually, number, rows, run, shared};

/// Of each document in the fixture.
const BYTES: i64 = 21;

/// Collection `c`: 1200 documents on rs0, and 300 on rs1.
async fn fixture(name: &str) -> Db {
    let db = shared().await.db(name).await;
    db.ranged("c", "k", &[1200]).await;
    db.insert("c", (0..1500).map(|id| doc! { "_id": id, "k": id })).await;
    db
}

async fn each_document_counts_once(db: &Db) {
    let figures = |reply: &Document, names: [&str; 2]| names.map(|name| number(reply, name));
    let all = [1500, 1500 * BYTES];
    let stats = db.ok(doc! { "collStats": "c" }).await;
    assert_eq!(figures(&stats, ["count", "size"]), all);
    let stats = db.ok(doc! { "dbStats": 1 }).await;
    assert_eq!(figures(&stats, ["objects", "dataSize"]), all);
    assert_eq!(figures(&stats, ["collections", "indexes"]), [1, 2]);
    assert_eq!(figures(&db.ok(doc! { "dataSize": db.ns("c") }).await, ["numObjects", "size"]), all);
    let part =
        doc! { "dataSize": db.ns("c"), "keyPattern": { "k": 1 }, "min": { "k": 1100 }, "max": { "k": 1250 } };
    assert_eq!(figures(&db.ok(part).await, ["numObjects", "size"]), [150, 150 * BYTES]);
    let validation = db.ok(doc! { "validate": "c" }).await;
    assert_eq!((number(&validation, "nrecords"), validation.get_bool("valid").unwrap()), (1500, true));

    let sums = doc! {
        "_id": null, "count": { "$sum": "$count" }, "owned": { "$sum": "$storageStats.count" },
        "orphans": { "$sum": "$storageStats.numOrphanDocs" },
    };
    let pipeline = [doc! { "$collStats": { "count": {}, "storageStats": {} } }, doc! { "$group": sums }];
    let sums = db.aggregate("c", &pipeline).await.remove(0);
    assert_eq!(figures(&sums, ["count", "owned"]), [1500, 1500]);
    assert_eq!(number(&sums, "orphans"), db.placement("c").await.concat().len() as i64 - 1500);
}

#[test]
fn statistics_count_each_document_once_at_every_step_of_a_move() {
    run(async {
        let db = fixture("stats_move").await;
        each_document_counts_once(&db).await;
        for (step, to) in [(Step::Copied, 2), (Step::Committed, 0), (Step::Deleting, 2)] {
            let (stop, mover) = (shared().await.proxy.stop_at(&db.ns("c"), step), db.clone());
            let moving = tokio::spawn(async move { mover.move_key("c", doc! { "k": 0 }, to).await });
            stop.reached().await;
            assert!(db.placement("c").await.concat().len() > 1500);
            each_document_counts_once(&db).await;
            drop(stop);
            moving.await.unwrap();
        }
    });
}

#[test]
fn statistics_name_their_shards() {
    run(async {
        let db = fixture("stats_shape").await;
        db.insert("whole", [doc! { "_id": 1 }]).await;
        db.ok(doc! { "create": "view", "viewOn": "c", "pipeline": [] }).await;
        let stats = db.ok(doc! { "collStats": "c", "scale": 1000 }).await;
        assert_eq!(
            ["size", "avgObjSize", "nchunks", "nindexes"].map(|name| number(&stats, name)),
            [31, BYTES, 2, 2]
        );
        assert_eq!(number(stats.get_document("shards").unwrap().get_document("rs1").unwrap(), "size"), 6);
        assert_eq!(db.ok(doc! { "collStats": "whole" }).await.get_str("primary").unwrap(), "rs0");
        let raw = db.ok(doc! { "dbStats": 1 }).await.get_document("raw").unwrap().clone();
        assert_eq!(raw.keys().map(|host| &host[..4]).collect::<Vec<_>>(), ["rs0/", "rs1/"]);

        let shards = async |collection, first: Document| {
            let found = db.aggregate(collection, &[first, doc! { "$sort": { "shard": 1 } }]).await;
            found.iter().map(|row| row.get_str("shard").unwrap().to_owned()).collect::<Vec<_>>()
        };
        assert_eq!(shards("c", doc! { "$indexStats": {} }).await, ["rs0", "rs0", "rs1", "rs1"]);
        assert_eq!(shards("c", doc! { "$collStats": {} }).await, ["rs0", "rs1"]);
        assert_eq!(shards("whole", doc! { "$collStats": {} }).await, ["rs0"]);
        let mistakes = [
            (166, doc! { "collStats": "view" }),
            (166, doc! { "validate": "view" }),
            (2, doc! { "collStats": "c", "scale": 0 }),
        ];
        db.expect_codes(&db.name, mistakes).await;
    });
}

#[test]
fn databases_are_filtered_by_their_totals() {
    run(async {
        let db = fixture("stats_list").await;
        let list = async |filter: Document, is_name_only: bool| {
            let command = doc! { "listDatabases": 1, "filter": filter, "nameOnly": is_name_only };
            rows(&db.admin(command).await, "databases")
        };
        assert_eq!(
            list(doc! { "name": { "$in": [&db.name, "_shardgate", "local"] } }, true).await,
            [doc! { "name": &db.name }]
        );
        let sum = doc! { "$eq": ["$sizeOnDisk", { "$add": ["$shards.rs0", "$shards.rs1"] }] };
        assert_eq!(list(doc! { "name": &db.name, "$expr": sum }, false).await.len(), 1);
        let config = db.socket().await.query("config", doc! { "listCollections": 1, "nameOnly": true }).await;
        let has = |name| config.iter().any(|row| row.get_str("name").unwrap() == name);
        assert!(has("chunks") && !has("jobs"), "{config:?}");
    });
}

#[test]
fn an_operation_is_listed_under_its_shard_and_killed_there() {
    run(async {
        let db = fixture("stats_operations").await;
        let slow = doc! { "find": "c", "filter": { "k": { "$gte": 1200 }, "$where": "sleep(500) || false" } };
        let client = db.clone();
        let running = tokio::spawn(async move { client.reply(slow).await });
        let filter = doc! { "ns": db.ns("c"), "command.find": "c" };
        let mut found = Vec::new();
        eventually("the find runs", async || {
            let command = doc! { "currentOp": 1 }.into_iter().chain(filter.clone()).collect();
            found = rows(&db.admin(command).await, "inprog");
            !found.is_empty()
        })
        .await;
        let id = found[0].get_str("opid").unwrap();
        assert!(id.starts_with("rs1:") && found[0].get_str("shard").unwrap() == "rs1", "{found:?}");

        let pipeline = [doc! { "$currentOp": { "idleConnections": true, "idleCursors": true } }];
        let all = db
            .socket()
            .await
            .query("admin", doc! { "aggregate": 1, "pipeline": &pipeline[..], "cursor": {} })
            .await;
        assert!(all.iter().any(|operation| operation.get_str("opid").is_ok_and(|own| own == id)));
        let is_own = |operation: &&Document| {
            operation.get_str("appName").is_ok_and(|name| name == "shardgate")
                && operation.get_str("ns").is_ok_and(|ns| ns.starts_with("_shardgate."))
        };
        assert_eq!(all.iter().find(is_own), None);

        db.admin(doc! { "killOp": 1, "op": id }).await;
        assert_eq!(code(&running.await.unwrap()), Some(11601));
        db.expect_codes(
            "admin",
            [(28625, doc! { "killOp": 1, "op": 5 }), (70, doc! { "killOp": 1, "op": "x:5" })],
        )
        .await;
    });
}

#[test]
fn server_status_counts_this_proxys_own_traffic() {
    run(async {
        let (cluster, db) = (shared().await, fixture("stats_server").await);
        let proxy = cluster.another_proxy().await;
        let mut socket = Socket::connect(proxy.address()).await;
        socket
            .ok(&db.name, doc! { "insert": "c", "documents": [{ "k": 1 }, { "k": 2 }, { "k": 2000 }] })
            .await;
        socket.ok(&db.name, doc! { "find": "c", "limit": 1 }).await;
        let status = socket.ok("admin", doc! { "serverStatus": 1 }).await;
        proxy.shutdown().await;

        let figure = |section, name| number(status.get_document(section).unwrap(), name);
        assert_eq!(status.get_str("process").unwrap(), "mongos");
        assert_eq!(status.get("version"), db.admin(doc! { "buildInfo": 1 }).await.get("version"));
        assert_eq!(
            ["insert", "query", "update", "command"].map(|name| figure("opcounters", name)),
            [3, 1, 0, 1]
        );
        assert_eq!((figure("connections", "current"), figure("network", "numRequests")), (1, 3));
        assert!(figure("network", "bytesOut") > 0);
    });
}
