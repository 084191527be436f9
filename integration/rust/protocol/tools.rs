//! What MongoDB's own tools and scripts ask of a cluster, beyond reads and writes.

use bson::spec::BinarySubtype;
use bson::{Binary, Document, doc};

use crate::harness::{Db, code, only, rows, run, shared};

#[test]
fn a_sharded_file_has_the_digest_of_an_unsharded_one() {
    run(async {
        let db = shared().await.db("file_digest").await;
        db.shard("fs.chunks", doc! { "files_id": 1, "n": 1 }).await;
        db.split("fs.chunks", doc! { "files_id": 7, "n": 40 }).await;
        db.move_key("fs.chunks", doc! { "files_id": 7, "n": 40 }, 1).await;
        let chunk = |file: i32, n: i32| {
            let subtype = if n == 3 { BinarySubtype::BinaryOld } else { BinarySubtype::Generic };
            doc! { "files_id": file, "n": n, "data": Binary { subtype, bytes: vec![n as u8; 100] } }
        };
        let index = doc! { "key": { "files_id": 1, "n": 1 }, "name": "files_id_1_n_1" };
        db.ok(doc! { "createIndexes": "plain.chunks", "indexes": [index] }).await;
        for name in ["fs.chunks", "plain.chunks"] {
            db.insert(name, (0..70).map(|n| chunk(7, n)).chain([chunk(8, 0), chunk(8, 2)])).await;
        }
        for (file, error) in [(7, None), (8, Some(10040)), (9, None)] {
            let (sharded, plain) = tokio::join!(
                db.reply(doc! { "filemd5": file }),
                db.reply(doc! { "filemd5": file, "root": "plain" })
            );
            let fields = ["numChunks", "md5", "code"];
            assert_eq!((only(&sharded, &fields), code(&sharded)), (only(&plain, &fields), error));
        }
    });
}

async fn inconsistencies(db: &Db, command: Document) -> Vec<String> {
    let found = db.query(command).await;
    found.iter().map(|found| found.get_str("type").unwrap().to_owned()).collect()
}

#[test]
fn metadata_is_checked_for_a_collection_and_a_database() {
    run(async {
        let db = shared().await.db("metadata").await;
        let all = doc! { "checkMetadataConsistency": 1, "checkIndexes": true };
        assert!(inconsistencies(&db, all.clone()).await.is_empty());
        for name in ["a", "b"] {
            db.ranged(name, "k", &[0]).await;
        }
        assert!(inconsistencies(&db, all.clone()).await.is_empty());
        let index = doc! { "createIndexes": "b", "indexes": [{ "key": { "x": 1 }, "name": "x" }] };
        db.direct(1).run_command(index).await.unwrap();
        db.direct(1).run_command(doc! { "collMod": "a", "validator": { "x": 1 } }).await.unwrap();
        let found = inconsistencies(&db, all).await;
        assert_eq!(
            (&*found[0], &**found.last().unwrap()),
            ("CollectionOptionsMismatch", "InconsistentIndex")
        );
        assert!(inconsistencies(&db, doc! { "checkMetadataConsistency": "b" }).await.is_empty());
        db.ok(doc! { "dropDatabase": 1 }).await;
    });
}

#[test]
fn the_doctor_names_a_collection_that_has_come_back_unsharded() {
    run(async {
        let db = shared().await.db("restored").await;
        let cures = async || {
            let findings = rows(&db.admin(doc! { "diagnoseCluster": 1 }).await, "findings");
            let own = findings.iter().filter(|own| {
                own.get_str("kind").is_ok_and(|kind| kind == "no-longer-sharded")
                    && own.get_str("ns").is_ok_and(|ns| ns == "restored.c")
            });
            Vec::from_iter(own.map(|own| own.get_str("cure").unwrap().to_owned()))
        };
        db.shard("c", doc! { "k": "hashed" }).await;
        db.ok(doc! { "drop": "c" }).await;
        assert!(cures().await.is_empty());
        db.ok(doc! { "create": "c" }).await;
        assert!(cures().await[0].contains(r#"sh.shardCollection("restored.c", {k: "hashed"}, false"#));
        db.shard("c", doc! { "k": 1 }).await;
        db.admin(doc! { "unshardCollection": "restored.c" }).await;
        assert!(cures().await.is_empty());
    });
}
