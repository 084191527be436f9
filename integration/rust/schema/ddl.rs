//! Commands that change a sharded collection's indexes and options.

use bson::{Bson, Document, Uuid, doc};
use shardgate::Step;

use crate::harness::socket::{batch, session};
use crate::harness::{Db, code, eventually, ids, number, run, shared};

/// Collection `c`: `_id` 1 on rs0, and 2 and 3 on rs1.
async fn fixture(name: &str) -> Db {
    let db = shared().await.db(name).await;
    db.ranged("c", "k", &[100]).await;
    db.insert("c", documents()).await;
    db
}

fn documents() -> [Document; 3] {
    [
        doc! { "_id": 1, "k": 1, "v": 1 },
        doc! { "_id": 2, "k": 101, "v": 2 },
        doc! { "_id": 3, "k": 101, "v": 2 },
    ]
}

fn create_index(name: &str, key: Document, options: Document) -> Document {
    let mut index = doc! { "key": key, "name": name };
    index.extend(options);
    doc! { "createIndexes": "c", "indexes": [index] }
}

async fn indexes(db: &Db, shard: usize, collection: &str) -> Vec<Document> {
    let reply = db.direct(shard).run_command(doc! { "listIndexes": collection }).await.unwrap();
    let mut indexes = batch(&reply).0;
    indexes.sort_by_key(|index| index.get_str("name").unwrap().to_owned());
    indexes
}

pub async fn listed_uuid(db: &Db, collection: &str) -> Bson {
    let listed = db.query(doc! { "listCollections": 1, "filter": { "name": collection } }).await;
    listed[0].get_document("info").unwrap()["uuid"].clone()
}

#[test]
fn each_change_answers_and_ends_as_on_an_unsharded_twin() {
    run(async {
        let db = fixture("ddl_twin").await;
        db.insert("twin", documents()).await;
        db.ok(doc! { "createIndexes": "twin", "indexes": [{ "key": { "k": 1 }, "name": "k_1" }] }).await;
        let kv = || doc! { "k": 1, "v": 1 };
        let mut concerned = create_index("w", doc! { "w": 1 }, doc! {});
        concerned.insert("writeConcern", doc! { "w": 5 });
        for command in [
            doc! { "create": "c" },
            doc! { "create": "c", "capped": true, "size": 4096 },
            create_index("v", doc! { "v": 1 }, doc! {}),
            create_index("v", doc! { "v": 1 }, doc! { "background": true }),
            create_index("v", doc! { "other": 1 }, doc! {}),
            create_index("other", doc! { "v": 1 }, doc! {}),
            create_index("bad", doc! { "v": "nonsense" }, doc! {}),
            // Only rs1 has duplicates.
            create_index("kv", kv(), doc! { "unique": true }),
            create_index("kv", kv(), doc! {}),
            doc! { "collMod": "c", "index": { "name": "kv", "prepareUnique": true } },
            doc! { "collMod": "c", "index": { "name": "kv", "unique": true } },
            doc! { "collMod": "c", "index": { "name": "v", "hidden": true } },
            doc! { "collMod": "c", "index": { "name": "absent", "hidden": true } },
            doc! { "collMod": "c", "validator": { "v": { "$gt": 0 } } },
            doc! { "collMod": "c", "cappedSize": 4096 },
            doc! { "collMod": "c", "collectionUUID": Uuid::new() },
            concerned,
            doc! { "dropIndexes": "c", "index": ["w", "absent"] },
            doc! { "dropIndexes": "c", "index": "_id_" },
            doc! { "dropIndexes": "c", "index": { "v": 1 } },
            doc! { "drop": "c", "collectionUUID": Uuid::new() },
            doc! { "reIndex": "c" },
            doc! { "compact": "c" },
            doc! { "planCacheClear": "c" },
        ] {
            let mut for_twin = command.clone();
            for_twin.insert(command.keys().next().unwrap(), "twin");
            let (reply, expected) = (db.reply(command.clone()).await, db.reply(for_twin).await);
            let fields =
                ["ok", "code", "numIndexesAfter", "note", "nIndexesWas", "hidden_new", "writeConcernError"];
            for field in fields.into_iter().filter(|&field| field == "code" || code(&expected).is_none()) {
                assert_eq!(reply.get(field), expected.get(field), "{command} gave {reply}, not {expected}");
            }
            let expected = indexes(&db, 0, "twin").await;
            assert_eq!(indexes(&db, 0, "c").await, expected, "{command}");
            assert_eq!(indexes(&db, 1, "c").await, expected, "{command}");
        }
        let invalid = [1, 101].map(|k| (121, doc! { "insert": "c", "documents": [{ "k": k, "v": 0 }] }));
        db.expect_codes(&db.name, invalid).await;
    });
}

#[test]
fn what_shards_could_not_keep_is_refused() {
    run(async {
        let db = fixture("ddl_refused").await;
        db.ok(create_index("v", doc! { "v": 1 }, doc! {})).await;
        let collated = doc! { "unique": true, "collation": { "locale": "en", "strength": 2 } };
        let refused = [
            (67, create_index("u", doc! { "u": 1, "_id": 1 }, doc! { "unique": true })),
            (67, create_index("u", doc! { "k": 1, "_id": 1 }, collated)),
            (67, create_index("u", doc! { "k": "text" }, doc! { "unique": true })),
            (72, doc! { "collMod": "c", "index": { "name": "v", "prepareUnique": true } }),
            (72, doc! { "collMod": "c", "index": { "name": "k_1", "hidden": true } }),
            (370, doc! { "dropIndexes": "c", "index": "k_1" }),
            (28769, doc! { "convertToCapped": "c", "size": 4096 }),
            (115, doc! { "cloneCollectionAsCapped": "c", "toCollection": "d", "size": 4096 }),
            (115, doc! { "analyze": "c" }),
            (115, doc! { "dbHash": 1 }),
            (115, doc! { "profile": 2 }),
            (59, doc! { "dbCheck": 1 }),
        ];
        db.expect_codes(&db.name, refused).await;
        let own = [
            (13, doc! { "renameCollection": "_shardgate.chunks", "to": db.ns("mine") }),
            (13, doc! { "renameCollection": db.ns("c"), "to": "_shardgate.chunks", "dropTarget": true }),
            (
                59,
                doc! { "internalRenameIfOptionsAndIndexesMatch": 1, "from": db.ns("c"), "to": "_shardgate.gate" },
            ),
            (115, doc! { "fsync": 1, "lock": true }),
            (115, doc! { "setUserWriteBlockMode": 1, "global": true }),
        ];
        db.expect_codes("admin", own).await;
        db.ok(doc! { "dropIndexes": "c", "index": "*" }).await;
        assert_eq!(db.collection("c").list_index_names().await.unwrap(), ["_id_", "k_1"]);
    });
}

#[test]
fn capped_and_time_series_collections_work_unsharded_only() {
    run(async {
        let db = fixture("ddl_kinds").await;
        db.ok(doc! { "create": "capped", "capped": true, "size": 4096, "max": 2 }).await;
        db.ok(doc! { "create": "series", "timeseries": { "timeField": "at" } }).await;
        for name in ["capped", "series"] {
            db.insert(name, (1..=3).map(|id| doc! { "_id": id, "at": bson::DateTime::now() })).await;
            db.ok(doc! { "collStats": name }).await;
            db.expect_codes("admin", [(72, doc! { "shardCollection": db.ns(name), "key": { "at": 1 } })])
                .await;
        }
        assert_eq!(ids(&db.find("capped", doc! {}).await), [2, 3]);
        assert_eq!(ids(&db.find("series", doc! {}).await), [1, 2, 3]);
    });
}

#[test]
fn the_listed_uuid_names_the_collection_on_every_shard() {
    run(async {
        let db = fixture("ddl_uuid").await;
        let uuid = listed_uuid(&db, "c").await;
        db.ok(doc! { "insert": "c", "documents": [{ "_id": 4, "k": 104 }], "collectionUUID": &uuid }).await;
        assert_eq!(db.query(doc! { "find": "c", "collectionUUID": &uuid }).await.len(), 4);
        db.expect_codes(&db.name, [(361, doc! { "find": "c", "collectionUUID": Uuid::new() })]).await;
        db.ok(doc! { "collMod": "c", "validationLevel": "off", "collectionUUID": &uuid }).await;
        db.ok(doc! { "drop": "c", "collectionUUID": &uuid }).await;
        assert_eq!(db.placement("c").await.concat().len(), 0);
    });
}

#[test]
fn existing_indexes_are_confirmed_in_a_move_and_in_a_transaction() {
    run(async {
        let db = fixture("ddl_existing").await;
        let mut command = create_index("v", doc! { "v": 1 }, doc! {});
        db.ok(command.clone()).await;
        let (stop, mover) = (shared().await.proxy.stop_at(&db.ns("c"), Step::Copied), db.clone());
        let moving = tokio::spawn(async move { mover.move_key("c", doc! { "k": 1 }, 2).await });
        stop.reached().await;
        assert_eq!(number(&db.ok(command.clone()).await, "numIndexesAfter"), 3);
        let transaction = doc! { "lsid": session(), "txnNumber": 1_i64, "autocommit": false };
        command.extend(transaction.clone());
        command.insert("startTransaction", true);
        db.ok(command).await;
        db.admin(doc! { "commitTransaction": 1 }.into_iter().chain(transaction).collect()).await;
        drop(stop);
        moving.await.unwrap();
    });
}

#[test]
fn stale_copies_do_not_fail_a_unique_index() {
    run(async {
        let db = fixture("ddl_leftovers").await;
        let stop = shared().await.proxy.stop_at(&db.ns("c"), Step::Committed);
        db.admin(doc! { "moveChunk": db.ns("c"), "find": { "k": 101 }, "to": "rs2" }).await;
        stop.reached().await;
        db.ok(doc! { "delete": "c", "deletes": [{ "q": { "_id": 3 }, "limit": 0 }] }).await;
        let (client, command) =
            (db.clone(), create_index("kv", doc! { "k": 1, "v": 1 }, doc! { "unique": true }));
        let building = tokio::spawn(async move { client.ok(command).await });
        eventually("the owner has the index", async || indexes(&db, 2, "c").await.len() == 3).await;
        drop(stop);
        building.await.unwrap();
        assert_eq!(indexes(&db, 1, "c").await, indexes(&db, 2, "c").await);
    });
}
