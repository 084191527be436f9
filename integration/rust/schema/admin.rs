//! The sharding commands, and the codes that mongos gives for mistakes in them.

use bson::{Bson, Document, doc};
use shardgate::Proxy;

use crate::harness::{Db, Shards, code, ids, number, rows, run, shared};

async fn index(db: &Db, collection: &str, key: Document, unique: bool) {
    let index = doc! { "key": key, "name": "index", "unique": unique };
    db.ok(doc! { "createIndexes": collection, "indexes": [index] }).await;
}

#[test]
fn sets_are_adopted_with_their_data() {
    run(async {
        let shards = Shards::start(&[1, 1]).await;
        for (shard, name) in ["first", "second"].into_iter().enumerate() {
            let collection = shards.direct[shard].database(name).collection("c");
            collection.insert_one(doc! { "_id": shard as i32 }).await.unwrap();
        }
        let proxy = Proxy::start(shards.settings()).await.unwrap();
        let (first, second) = (shards.db(&proxy, "first").await, shards.db(&proxy, "second").await);
        assert_eq!(ids(&first.find("c", doc! {}).await), [0]);

        for _ in 0..2 {
            let added = first.admin(doc! { "addShard": shards.sets[1].seed() }).await;
            assert_eq!(added.get_str("shardAdded").unwrap(), "rs1");
        }
        second.insert("c", [doc! { "_id": 2 }]).await;
        assert_eq!(ids(&second.find("c", doc! {}).await), [1, 2]);
        assert_eq!(second.placement("c").await, [vec![], vec![1, 2]]);

        let listed = rows(&first.admin(doc! { "listShards": 1 }).await, "shards");
        let hosts: Vec<_> = listed.iter().map(|shard| shard.get_str("host").unwrap()).collect();
        assert_eq!(hosts, [shards.sets[0].seed(), shards.sets[1].seed()]);
        assert_eq!(first.config("shards", doc! { "_id": { "$in": ["rs0", "rs1"] } }).await.len(), 2);

        for (command, mode) in [("balancerStart", "full"), ("balancerStop", "off")] {
            first.admin(doc! { command: 1 }).await;
            assert_eq!(first.admin(doc! { "balancerStatus": 1 }).await.get_str("mode").unwrap(), mode);
            let stored = first.config("settings", doc! { "_id": "balancer" }).await;
            assert_eq!(stored[0].get_bool("stopped").unwrap(), mode == "off");
        }
        proxy.shutdown().await;
    });
}

#[test]
fn a_database_lives_on_its_primary_shard() {
    run(async {
        let cluster = shared().await;
        let db = cluster.shards.db(&cluster.proxy, "admin_primary").await;
        for _ in 0..2 {
            db.admin(doc! { "enableSharding": &db.name, "primaryShard": "rs2" }).await;
        }
        db.insert("c", [doc! { "_id": 1 }]).await;
        assert_eq!(db.placement("c").await, [vec![], vec![], vec![1]]);
        assert_eq!(
            db.config("databases", doc! { "_id": &db.name }).await[0].get_str("primary").unwrap(),
            "rs2"
        );
    });
}

#[test]
fn existing_data_is_sharded_in_place_then_split_and_moved() {
    run(async {
        let db = shared().await.db("admin_in_place").await;
        db.insert("c", (0..6).map(|k| doc! { "_id": k, "k": k })).await;
        index(&db, "c", doc! { "k": 1 }, false).await;
        for _ in 0..2 {
            let reply = db.admin(doc! { "shardCollection": db.ns("c"), "key": { "k": 1 } }).await;
            assert_eq!(reply.get_str("collectionsharded").unwrap(), db.ns("c"));
        }
        assert_eq!(db.placement("c").await, [Vec::from_iter(0..6), vec![], vec![]]);
        let entry = db.config("collections", doc! { "_id": db.ns("c") }).await.remove(0);
        assert_eq!(entry.get_document("key").unwrap(), &doc! { "k": 1 });

        db.split("c", doc! { "k": 4 }).await;
        db.admin(doc! { "split": db.ns("c"), "find": { "k": 0 } }).await;
        let chunks = db.chunks("c").await;
        let bounds = |side| Vec::from_iter(chunks.iter().map(|c| c.get_document(side).unwrap()["k"].clone()));
        assert_eq!(bounds("min"), [Bson::MinKey, 2.into(), 4.into()]);
        assert_eq!(bounds("max"), [2.into(), 4.into(), Bson::MaxKey]);

        db.move_chunk("c", &chunks[1], 1, true).await;
        for _ in 0..2 {
            db.move_key("c", doc! { "k": 5 }, 2).await;
        }
        assert_eq!(db.owners("c").await, [0, 1, 2]);
        assert_eq!(db.placement("c").await, [[0, 1], [2, 3], [4, 5]]);
    });
}

#[test]
fn an_empty_hashed_collection_starts_on_every_shard() {
    run(async {
        let db = shared().await.db("admin_hashed").await;
        db.shard("h", doc! { "k": "hashed" }).await;
        db.insert("h", (0..300).map(|k| doc! { "_id": k, "k": k })).await;
        let sizes: Vec<_> = db.placement("h").await.iter().map(Vec::len).collect();
        assert!(sizes.iter().all(|&size| size > 60) && sizes.iter().sum::<usize>() == 300, "{sizes:?}");

        // Each document sits where mongod's own hash of its key says.
        for chunk in db.chunks("h").await {
            let hash = doc! { "$toHashedIndexKey": "$k" };
            let [min, max] = ["min", "max"].map(|side| chunk.get_document(side).unwrap()["k"].clone());
            let within = doc! { "$expr": { "$and": [{ "$gte": [&hash, min] }, { "$lt": [&hash, max] }] } };
            let owner = db.direct(Db::owner(&chunk)).collection::<Document>("h");
            let on_owner = owner.count_documents(within.clone()).await.unwrap();
            assert_eq!(on_owner as usize, db.find("h", within).await.len());
        }
    });
}

#[test]
fn indexes_and_drops_reach_every_shard() {
    run(async {
        let db = shared().await.db("admin_ddl").await;
        for name in ["dropped", "kept"] {
            db.shard(name, doc! { "k": "hashed" }).await;
            db.insert(name, (0..30).map(|k| doc! { "_id": k, "k": k })).await;
        }
        index(&db, "kept", doc! { "v": 1 }, false).await;
        db.ok(doc! { "drop": "dropped" }).await;
        for shard in 0..3 {
            assert_eq!(db.direct(shard).list_collection_names().await.unwrap(), ["kept"]);
            let names = db.direct(shard).collection::<Document>("kept").list_index_names().await.unwrap();
            assert!(names.contains(&"index".to_owned()), "rs{shard} has {names:?}");
        }
        db.insert("dropped", (0..30).map(|k| doc! { "_id": k, "k": k })).await;
        assert_eq!(db.stored(0, "dropped").await.len(), 30, "the name should be unsharded again");

        db.ok(doc! { "dropDatabase": 1 }).await;
        for shard in 0..3 {
            assert!(db.direct(shard).list_collection_names().await.unwrap().is_empty());
        }
        assert_eq!(db.config("collections", doc! { "_id": db.ns("kept") }).await, []);
        assert_eq!(number(&db.ok(doc! { "count": "kept" }).await, "n"), 0);
    });
}

#[test]
fn mistakes_in_sharding_a_collection_get_mongos_codes() {
    run(async {
        let db = shared().await.db("admin_shard_mistakes").await;
        db.shard("sharded", doc! { "k": 1 }).await;
        db.insert("unindexed", [doc! { "k": 1 }]).await;
        db.insert("multikey", [doc! { "k": [1, 2] }]).await;
        index(&db, "multikey", doc! { "k": 1 }, false).await;
        index(&db, "unique", doc! { "email": 1, "_id": 1 }, true).await;
        db.ok(doc! { "create": "capped", "capped": true, "size": 4096 }).await;
        db.ok(doc! { "create": "view", "viewOn": "unindexed", "pipeline": [] }).await;

        let shard = |name: &str, key: Document| doc! { "shardCollection": db.ns(name), "key": key };
        db.expect_codes(&db.name, [(13, shard("new", doc! { "k": 1 }))]).await;
        let mistakes = [
            (73, doc! { "shardCollection": &db.name, "key": { "k": 1 } }),
            (20, doc! { "shardCollection": "admin.c", "key": { "k": 1 } }),
            (2, shard("new", doc! {})),
            (2, shard("new", doc! { "k": -1 })),
            (2, shard("new", doc! { "k": "text" })),
            (2, shard("new", doc! { "k": "hashed", "j": "hashed" })),
            (23, shard("sharded", doc! { "j": 1 })),
            (72, shard("unindexed", doc! { "k": 1 })),
            (72, shard("multikey", doc! { "k": 1 })),
            (72, shard("unique", doc! { "k": 1 })),
            (72, shard("capped", doc! { "k": 1 })),
            (72, doc! { "shardCollection": db.ns("new"), "key": { "k": "hashed" }, "unique": true }),
            (166, shard("view", doc! { "k": 1 })),
        ];
        db.expect_codes("admin", mistakes).await;
        let ours = doc! { "_id": { "$regex": format!("^{}\\.", db.name) } };
        assert_eq!(db.config("collections", ours).await.len(), 1);
    });
}

#[test]
fn mistakes_with_shards_and_chunks_get_mongos_codes() {
    run(async {
        let cluster = shared().await;
        let db = cluster.db("admin_chunk_mistakes").await;
        db.shard("c", doc! { "k": 1 }).await;
        db.split("c", doc! { "k": 0 }).await;
        db.shard("h", doc! { "k": "hashed" }).await;
        db.insert("plain", [doc! { "k": 1 }]).await;

        let mistakes = [
            (70, doc! { "enableSharding": "admin_never_made", "primaryShard": "nowhere" }),
            (48, doc! { "enableSharding": &db.name, "primaryShard": "rs1" }),
            (20, doc! { "addShard": cluster.shards.sets[1].seed(), "name": "alias" }),
            (118, doc! { "split": db.ns("plain"), "middle": { "k": 1 } }),
            (87, doc! { "split": db.ns("h"), "middle": { "k": "text" } }),
            (118, doc! { "moveChunk": db.ns("plain"), "find": { "k": 1 }, "to": "rs1" }),
            (70, doc! { "moveChunk": db.ns("c"), "find": { "k": 1 }, "to": "nowhere" }),
            (656450, doc! { "moveChunk": db.ns("c"), "find": { "other": 1 }, "to": "rs1" }),
            (656452, doc! { "moveChunk": db.ns("c"), "bounds": [{ "k": 1 }, { "k": 2 }], "to": "rs1" }),
        ];
        db.expect_codes("admin", mistakes).await;
        for middle in [doc! { "k": 0 }, doc! { "other": 1 }] {
            let reply = db.admin_reply(doc! { "split": db.ns("c"), "middle": middle }).await;
            assert!(code(&reply).is_some(), "{reply}");
        }
        assert_eq!(db.owners("c").await, [0, 0]);

        let unique = doc! { "key": { "email": 1, "_id": 1 }, "name": "email", "unique": true };
        let mistakes = [
            (67, doc! { "createIndexes": "c", "indexes": [unique] }),
            (61, doc! { "insert": "c", "documents": [{ "k": [1, 2] }] }),
            (61, doc! { "insert": "h", "documents": [{ "k": [] }] }),
            (43, doc! { "getMore": 12345_i64, "collection": "c" }),
        ];
        db.expect_codes(&db.name, mistakes).await;
        assert_eq!(db.find("c", doc! {}).await, []);
    });
}
