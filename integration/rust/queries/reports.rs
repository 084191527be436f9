//! Seeing where the data is, and what `config` lets clients write.

use bson::{Document, doc};
use shardgate::Step;

use crate::harness::{Db, code, eventually, number, only, rows, run, shared};

async fn on_admin(db: &Db, pipeline: &[Document]) -> Vec<Document> {
    db.socket().await.query("admin", doc! { "aggregate": 1, "pipeline": pipeline, "cursor": {} }).await
}

#[test]
fn the_distribution_tells_owned_documents_from_orphans_and_a_move_can_be_killed() {
    run(async {
        let (cluster, db) = (shared().await, shared().await.db("reports_where").await);
        db.ranged("c", "k", &[30]).await;
        db.fill("c", 0..100).await;
        db.insert("plain", [doc! {}]).await;
        let stop = cluster.proxy.stop_at(&db.ns("c"), Step::Copied);
        let moving = db.start(doc! { "moveChunk": db.ns("c"), "find": { "k": 0 }, "to": "rs1" });
        stop.reached().await;
        let found = on_admin(
            &db,
            &[doc! { "$shardedDataDistribution": {} }, doc! { "$match": { "ns": db.ns("c") } }],
        )
        .await;
        let counts = |part: &Document| {
            (
                number(part, "numOwnedDocuments"),
                number(part, "numOrphanedDocs"),
                number(part, "ownedSizeBytes") / 1000,
            )
        };
        assert_eq!(
            rows(&found[0], "shards").iter().map(counts).collect::<Vec<_>>(),
            [(30, 0, 30), (70, 30, 71)]
        );

        let job = on_admin(
            &db,
            &[doc! { "$currentOp": {} }, doc! { "$match": { "command.moveChunk": db.ns("c") } }],
        )
        .await
        .remove(0);
        db.admin(doc! { "killOp": 1, "op": job.get("opid") }).await;
        db.set_chunk_size("c", 5).await;
        drop(stop);
        assert_eq!(code(&moving.await.unwrap()), Some(11601));
        db.admin(doc! { "cleanupOrphaned": db.ns("c") }).await;
        assert_eq!(db.counts("c").await, [30, 70, 0]);

        let pipeline = [doc! { "$listClusterCatalog": { "shards": true } }, doc! { "$sort": { "ns": 1 } }];
        let listed = db.query(doc! { "aggregate": 1, "pipeline": pipeline.to_vec(), "cursor": {} }).await;
        assert_eq!(
            listed.iter().map(|row| only(row, &["ns", "sharded", "shards"])).collect::<Vec<_>>(),
            [
                doc! { "ns": db.ns("c"), "sharded": true, "shards": ["rs0", "rs1"] },
                doc! { "ns": db.ns("plain"), "sharded": false, "shards": ["rs0"] }
            ]
        );
        db.expect_codes(
            &db.name,
            [(
                6789102,
                doc! { "aggregate": 1, "pipeline": [{ "$shardedDataDistribution": {} }], "cursor": {} },
            )],
        )
        .await;
    });
}

#[test]
fn a_key_is_analysed_over_all_shards() {
    run(async {
        let db = shared().await.db("reports_key").await;
        db.ranged("c", "k", &[300]).await;
        db.insert(
            "c",
            (0..400).map(
                |n| doc! { "k": n, "tenant": if n % 2 == 0 { 0 } else { n * 7919 % 20 + 1 }, "list": [n] },
            ),
        )
        .await;
        let indexes = ["tenant", "list"].map(|field| doc! { "key": { field: 1 }, "name": field });
        db.ok(doc! { "createIndexes": "c", "indexes": indexes.to_vec() }).await;
        let analyze = |field: &str| doc! { "analyzeShardKey": db.ns("c"), "key": { field: 1 } };
        let of =
            async |field| db.admin(analyze(field)).await.get_document("keyCharacteristics").unwrap().clone();
        let (rising, skewed) = (of("k").await, of("tenant").await);
        let order = |found: &Document| {
            found.get_document("monotonicity").unwrap().get_str("type").unwrap().to_owned()
        };
        assert_eq!((number(&rising, "numDistinctValues"), order(&rising)), (400, "monotonic".into()));
        assert_eq!((number(&skewed, "numDistinctValues"), order(&skewed)), (11, "not monotonic".into()));
        assert_eq!(
            rows(&skewed, "mostCommonValues")[0],
            doc! { "value": { "tenant": 0 }, "frequency": 200_i64 }
        );
        db.expect_codes("admin", [(20, analyze("unindexed")), (2, analyze("list"))]).await;
    });
}

#[test]
fn config_lists_the_proxies_and_takes_no_other_writes() {
    run(async {
        let db = shared().await.db("reports_config").await;
        db.shard("c", doc! { "k": 1 }).await;
        let other = shared().await.another_proxy().await;
        let named = doc! { "_id": { "$regex": format!(":{}$", other.address().port()) }, "ping": { "$type": "date" } };
        eventually("the proxy is listed", async || db.config("mongos", named.clone()).await.len() == 1).await;
        other.shutdown().await;
        assert_eq!(db.config("mongos", named).await, []);
        let update = |collection: &str, change: Document| doc! { "update": collection, "updates": [{ "q": { "_id": db.ns("c") }, "u": change }] };
        let writes = [
            update("collections", doc! { "$set": { "key": { "x": 1 } } }),
            update("collections", doc! { "$set": { "noBalance": true, "unique": true } }),
            update("chunks", doc! { "$set": { "noBalance": true } }),
            doc! { "insert": "tags", "documents": [{}] },
            doc! { "insert": "mine", "documents": [{}] },
            doc! { "drop": "settings" },
            doc! { "aggregate": "shards", "pipeline": [{ "$out": "settings" }], "cursor": {} },
        ];
        db.expect_codes("config", writes.map(|write| (13, write))).await;
    });
}
