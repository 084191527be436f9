//! The commands that cut, join and move ranges by hand.

use bson::{Bson, Document, doc};

use crate::harness::{Db, number, rows, run, shared};

/// The lower bound of each chunk but the first, with its shard.
async fn layout(db: &Db) -> Vec<(i64, usize)> {
    db.chunks("c").await[1..]
        .iter()
        .map(|chunk| (number(chunk.get_document("min").unwrap(), "k"), Db::owner(chunk)))
        .collect()
}

fn key(value: impl Into<Bson>) -> Document {
    doc! { "k": value.into() }
}

#[test]
fn ranges_move_out_of_chunks_and_chunks_merge() {
    run(async {
        let db = shared().await.db("chunks_merge").await;
        let name = db.ns("c");
        db.shard("c", key(1)).await;
        db.fill("c", 0..100).await;
        db.admin(doc! { "moveRange": &name, "min": key(20), "max": key(40), "toShard": "rs1", "waitForDelete": true }).await;
        for at in [10, 30, 50, 60] {
            db.split("c", key(at)).await;
        }
        assert_eq!(db.counts("c").await, [80, 20, 0]);
        db.expect_codes(
            "admin",
            [
                (13388, doc! { "mergeChunks": &name, "bounds": [key(10), key(30)] }),
                (13388, doc! { "mergeChunks": &name, "bounds": [key(41), key(60)] }),
                (72, doc! { "mergeChunks": &name, "bounds": [key(60), key(40)] }),
                (13388, doc! { "moveRange": &name, "min": key(45), "max": key(55), "toShard": "rs2" }),
                (70, doc! { "moveRange": &name, "min": key(45), "toShard": "rs9" }),
                (72, doc! { "moveRange": &name, "toShard": "rs2" }),
                (118, doc! { "mergeChunks": db.ns("plain"), "bounds": [key(1), key(2)] }),
                (118, doc! { "balancerCollectionStatus": db.ns("plain") }),
                (72, doc! { "configureCollectionBalancing": &name, "chunkSize": 2000 }),
                (72, doc! { "split": &name, "middle": key(5), "dryRun": true }),
            ],
        )
        .await;
        let other = shared().await.another_proxy().await;
        db.admin(doc! { "mergeChunks": &name, "bounds": [key(20), key(40)] }).await;
        assert_eq!(layout(&db).await, [(10, 0), (20, 1), (40, 0), (50, 0), (60, 0)]);
        db.admin(doc! { "mergeAllChunksOnShard": &name, "shard": "rs0" }).await;
        assert_eq!(layout(&db).await, [(20, 1), (40, 0)]);
        let elsewhere = shared().await.shards.db(&other, &db.name).await;
        elsewhere.move_key("c", key(55), 2).await;
        assert_eq!(db.counts("c").await, [20, 20, 60]);
        other.shutdown().await;
    });
}

#[test]
fn split_points_and_open_ranges_follow_the_chunk_size() {
    run(async {
        let db = shared().await.db("chunks_points").await;
        db.ranged("c", "k", &[2500]).await;
        db.fill("c", 0..3000).await;
        db.set_chunk_size("c", 1).await;
        let vector = db.ok(doc! { "splitVector": db.ns("c"), "keyPattern": key(1), "maxChunkSize": 2 }).await;
        let points: Vec<_> =
            rows(&vector, "splitKeys").iter().map(|point| number(point, "k") / 100).collect();
        assert_eq!(points, [10, 20, 25]);

        db.admin(doc! { "moveRange": db.ns("c"), "min": key(100), "toShard": "rs2", "waitForDelete": true })
            .await;
        let moved = db.counts("c").await[2];
        assert!((1000..1050).contains(&moved), "{moved} documents of 1 KB aren't a chunk size");
        let size = doc! { "dataSize": db.ns("c"), "keyPattern": key(1), "min": key(50), "max": key(2600) };
        assert_eq!(number(&db.ok(size).await, "numObjects"), 2550);
    });
}

#[test]
fn a_hashed_key_starts_with_the_chunks_asked_for() {
    run(async {
        let db = shared().await.db("chunks_initial").await;
        db.admin(doc! { "shardCollection": db.ns("empty"), "key": key("hashed"), "numInitialChunks": 6 })
            .await;
        assert_eq!(db.owners("empty").await, [0, 0, 1, 1, 2, 2]);
        db.fill("full", 0..10).await;
        db.ok(doc! { "createIndexes": "full", "indexes": [{ "key": key("hashed"), "name": "k" }] }).await;
        db.admin(doc! { "shardCollection": db.ns("full"), "key": key("hashed"), "numInitialChunks": 4 })
            .await;
        assert_eq!(db.owners("full").await, [0; 4]);
        db.admin(
            doc! { "reshardCollection": db.ns("full"), "key": { "_id": "hashed" }, "numInitialChunks": 3000 },
        )
        .await;
        assert_eq!((db.chunks("full").await.len(), db.find("full", doc! {}).await.len()), (3000, 10));
        let too_many =
            doc! { "shardCollection": db.ns("x"), "key": key("hashed"), "numInitialChunks": 1_000_000 };
        db.expect_codes("admin", [(72, too_many)]).await;
    });
}

#[test]
fn refining_keeps_every_owner_and_lets_one_value_split() {
    run(async {
        let db = shared().await.db("chunks_refine").await;
        let refine = |key: Document| doc! { "refineCollectionShardKey": db.ns("c"), "key": key };
        db.ranged("c", "k", &[5]).await;
        db.insert("c", (0..100).map(|id| doc! { "_id": id, "k": id % 10, "n": id, "tags": [id] })).await;
        let indexes = [
            doc! { "key": { "k": 1, "tags": 1 }, "name": "tags" },
            doc! { "key": { "n": 1, "k": 1 }, "name": "reversed" },
        ];
        db.ok(doc! { "createIndexes": "c", "indexes": indexes.to_vec() }).await;
        let wrong = [doc! { "k": 1, "n": 1 }, doc! { "n": 1, "k": 1 }, doc! { "k": 1, "tags": 1 }];
        db.expect_codes("admin", wrong.map(|key| (72, refine(key)))).await;

        // A cursor keeps the donor's copy, so the refinement meets a leftover.
        let (mut socket, lsid) = (db.socket().await, crate::harness::socket::session());
        let opened = socket.ok(&db.name, doc! { "find": "c", "batchSize": 2, "sort": { "_id": 1 }, "filter": { "k": 7 }, "lsid": &lsid }).await;
        db.admin(doc! { "moveChunk": db.ns("c"), "find": key(7), "to": "rs2" }).await;
        db.ok(doc! { "createIndexes": "c", "indexes": [{ "key": { "k": 1, "n": 1 }, "name": "refined" }] })
            .await;
        db.admin(refine(doc! { "k": 1, "n": 1 })).await;
        assert_eq!(db.find("c", doc! {}).await.len(), 100);
        let more =
            doc! { "getMore": crate::harness::socket::batch(&opened).1, "collection": "c", "lsid": lsid };
        assert_eq!(crate::harness::socket::batch(&socket.ok(&db.name, more).await).0.len(), 8);
        assert_eq!(db.chunks("c").await[1].get_document("min").unwrap(), &doc! { "k": 5, "n": Bson::MinKey });

        db.split("c", doc! { "k": 9, "n": 50 }).await;
        db.move_key("c", doc! { "k": 9, "n": 99 }, 1).await;
        assert_eq!((db.counts("c").await, db.find("c", key(9)).await.len()), (vec![50, 5, 45], 10));
    });
}

#[test]
fn a_chunk_is_measured_by_a_longer_index_too() {
    run(async {
        let db = shared().await.db("chunks_measured").await;
        for (name, index) in [("falling", doc! { "k": 1, "n": -1 }), ("arrays", doc! { "k": 1, "tags": 1 })] {
            db.insert(name, (0..100).map(|key| doc! { "_id": key, "k": key, "n": 1, "tags": [1] })).await;
            db.ok(doc! { "createIndexes": name, "indexes": [{ "key": index, "name": "longer" }] }).await;
            db.shard(name, key(1)).await;
            let preview = doc! { "moveRange": db.ns(name), "min": key(10), "max": key(30), "toShard": "rs1", "dryRun": true };
            let each = number(&db.ok(doc! { "collStats": name }).await, "avgObjSize");
            assert_eq!(number(&rows(&db.admin(preview).await, "moves")[0], "bytes"), 20 * each, "{name}");
        }
    });
}
