//! Keeping the old layout after a resharding, going back to it, and releasing it.

use std::time::Duration;

use bson::{Document, doc};
use shardgate::Step;

use super::reshard::{await_no_draft, fixture};
use crate::harness::socket::session;
use crate::harness::{Db, Traffic, code, eventually, number, only, rows, run, shared};
use crate::operating::operator::{json, says};

pub fn keep(db: &Db, key: Document) -> Document {
    doc! { "reshardCollection": db.ns("c"), "key": key, "keepOldLayout": true }
}

pub fn undo(db: &Db) -> Document {
    doc! { "undoReshardCollection": db.ns("c") }
}

pub async fn key(db: &Db) -> Document {
    db.listing("c").await.unwrap().get_document("key").unwrap().clone()
}

/// The collection's row among the old layouts of `clusterStatus`.
pub async fn old_layout(db: &Db) -> Option<Document> {
    let all = rows(&db.admin(doc! { "clusterStatus": 1 }).await, "oldLayouts");
    all.into_iter().find(|row| row.get_str("ns").unwrap() == db.ns("c"))
}

pub async fn await_problem(db: &Db, words: &str) {
    let has_it =
        async || old_layout(db).await.unwrap().get_str("problem").is_ok_and(|own| own.contains(words));
    eventually(&format!("the status says `{words}`"), has_it).await;
}

async fn refusal(db: &Db, command: Document) -> String {
    db.admin_reply(command).await.get_str("errmsg").unwrap().to_owned()
}

#[test]
fn going_back_under_writers_loses_nothing_and_restores_the_key_and_the_chunks() {
    run(async {
        let db = shared().await.db("undo_story").await;
        db.ranged("c", "k", &[100]).await;
        let (name, other) = (db.ns("c"), shared().await.another_proxy().await);
        let mut traffic = Traffic::new(&db).await.resting(Duration::from_millis(20));
        traffic.add_retrying_clients(&db);
        traffic.add_strict_clients(&shared().await.shards.db(&other, &db.name).await).await;
        traffic.progress().await;

        says(&db, &format!("reshard {name} --key _id:hashed --keep-old"), 0, "--undo").await;
        assert_eq!(key(&db).await, doc! { "_id": "hashed" });
        traffic.progress().await;
        says(&db, "status", 0, &format!("The old layout of {name}, by {{ \"k\": 1 }}")).await;
        eventually("the old layout keeps up", async || {
            let row = old_layout(&db).await.unwrap();
            number(&row, "secondsKept") > number(&row, "secondsBehind") + 1
        })
        .await;

        assert_eq!(json(&db, &format!("reshard {name} --undo")).await["ok"], true);
        assert_eq!((key(&db).await, db.owners("c").await), (doc! { "k": 1 }, vec![0, 1]));
        traffic.verify(&db).await;
        assert_eq!((db.counts("c").await, old_layout(&db).await), (vec![100, 200, 0], None));
        says(&db, &format!("reshard {name} --undo"), 1, "no old layout").await;
        other.shutdown().await;
        await_no_draft(&db).await;
        db.move_key("c", doc! { "k": 0 }, 2).await;
        assert_eq!(db.counts("c").await, [0, 200, 100]);
    });
}

#[test]
fn every_kind_of_write_comes_back_with_its_retries_and_the_zones() {
    run(async {
        let db = fixture("undo_writes").await;
        let (name, c) = (db.ns("c"), db.collection("c"));
        db.admin(doc! { "addShardToZone": "rs0", "zone": "undo" }).await;
        db.admin(doc! { "updateZoneKeyRange": &name, "min": { "k": 0 }, "max": { "k": 9 }, "zone": "undo" })
            .await;
        db.ok(doc! { "createIndexes": "c", "indexes": [{ "key": { "k": 1, "g": 1 }, "name": "u", "unique": true }] }).await;
        let add = |k: i32| {
            let updates = [doc! { "q": { "k": k }, "u": { "$inc": { "n": 1 } } }];
            doc! { "update": "c", "updates": updates.to_vec(), "lsid": session(), "txnNumber": 1_i64 }
        };
        let retried = [add(60), add(61)];
        db.ok(retried[0].clone()).await;

        // rs1 has only the old layout, and rs2 only the new one.
        let mut command = keep(&db, doc! { "g": 1 });
        command.extend(doc! { "zones": [], "shardDistribution": [{ "shard": "rs0" }, { "shard": "rs2" }] });
        db.admin(command).await;
        assert_eq!(db.config("tags", doc! { "ns": &name }).await, []);
        db.ok(retried[1].clone()).await;
        c.insert_one(doc! { "_id": 100, "k": 100, "g": 9 }).await.unwrap();
        c.delete_many(doc! { "g": 7 }).await.unwrap();
        // These change the old key, the new key, and which document has a unique value.
        for (id, fields) in [(1, doc! { "k": 200 }), (2, doc! { "g": 9 }), (13, doc! { "k": 1, "g": 1 })] {
            c.update_one(doc! { "_id": id }, doc! { "$set": fields }).await.unwrap();
        }
        let before = db.find("c", doc! {}).await;

        db.admin(doc! { "removeShardFromZone": "rs0", "zone": "undo" }).await;
        assert!(refusal(&db, undo(&db)).await.contains("addShardToZone"));
        db.admin(doc! { "addShardToZone": "rs0", "zone": "undo" }).await;
        let stray = db.direct(1).collection::<Document>("c");
        stray.insert_one(doc! { "_id": 999 }).await.unwrap();
        assert!(refusal(&db, undo(&db)).await.contains("didn't come through a proxy"));
        stray.drop().await.unwrap();
        db.admin(undo(&db)).await;
        for write in retried {
            assert_eq!(number(&db.ok(write).await, "n"), 1);
        }
        assert_eq!((db.find("c", doc! {}).await, db.counts("c").await), (before, vec![44, 47, 0]));
        let zones = db.config("tags", doc! { "ns": &name }).await;
        assert_eq!(
            Vec::from_iter(zones.iter().map(|zone| only(zone, &["max"]))),
            [doc! { "max": { "k": 9 } }]
        );
        db.ok(doc! { "drop": "c" }).await;
        db.admin(doc! { "removeShardFromZone": "rs0", "zone": "undo" }).await;
    });
}

#[test]
fn a_document_that_the_old_key_cannot_hold_puts_the_undo_off_until_it_is_mended() {
    run(async {
        let db = fixture("undo_array").await;
        db.admin(keep(&db, doc! { "g": 1 })).await;
        db.insert("c", [doc! { "_id": 500, "k": [1, 2], "g": 1 }, doc! { "_id": 501, "k": 60, "g": 1 }])
            .await;
        await_problem(&db, "_id 500").await;
        let findings = rows(&db.admin(doc! { "diagnoseCluster": 1 }).await, "findings");
        let mut own = findings.iter().filter(|finding| finding.get_str("ns").ok() == Some(&db.ns("c")));
        assert!(own.any(|finding| finding.get_str("kind").unwrap() == "old-layout-stalled"), "{findings:?}");
        assert!(refusal(&db, undo(&db)).await.contains("change or delete that document"));
        assert_eq!((key(&db).await, db.find("c", doc! {}).await.len()), (doc! { "g": 1 }, 102));

        db.collection("c").update_one(doc! { "_id": 500 }, doc! { "$set": { "k": 1 } }).await.unwrap();
        db.admin(undo(&db)).await;
        assert_eq!((key(&db).await, db.counts("c").await), (doc! { "k": 1 }, vec![51, 51, 0]));
    });
}

#[test]
fn what_would_part_the_layouts_is_refused_until_the_release() {
    run(async {
        let db = fixture("undo_release").await;
        let name = db.ns("c");
        db.expect_codes("admin", [(339, undo(&db)), (72, keep(&db, doc! { "k": 1 }))]).await;
        db.admin(keep(&db, doc! { "g": 1 })).await;
        db.shard("a", doc! { "k": 1 }).await;
        db.expect_codes(&db.name, [(117, doc! { "dropDatabase": 1 })]).await;
        assert!(db.listing("a").await.is_some());
        db.ok(doc! { "drop": "a" }).await;
        let index = |key: Document, name: &str| doc! { "createIndexes": "c", "indexes": [{ "key": key, "name": name }] };
        let changes = [
            index(doc! { "n": 1 }, "n"),
            doc! { "collMod": "c", "validationLevel": "off" },
            doc! { "drop": "c" },
        ];
        db.expect_codes(&db.name, changes.map(|command| (117, command))).await;
        let jobs = [
            doc! { "renameCollection": &name, "to": db.ns("d") },
            doc! { "moveChunk": &name, "find": { "g": 0 }, "to": "rs2" },
            doc! { "reshardCollection": &name, "key": { "n": 1 } },
            doc! { "unshardCollection": &name },
            doc! { "movePrimary": &db.name, "to": "rs1" },
            doc! { "removeShard": "rs1" },
        ];
        db.expect_codes("admin", jobs.map(|command| (117, command))).await;
        says(&db, &format!("reshard {name} --abort"), 1, "--undo").await;

        // Applications repeat these at each start.
        db.admin(doc! { "enableSharding": &db.name }).await;
        db.shard("c", doc! { "g": 1 }).await;
        db.ok(index(doc! { "k": 1 }, "k_1")).await;
        says(&db, &format!("check {name}"), 0, "").await;
        assert_eq!(db.database().list_collection_names().await.unwrap(), ["c"]);
        assert_eq!(number(&db.ok(doc! { "dbStats": 1 }).await, "objects"), 100);

        assert_eq!(json(&db, &format!("reshard {name} --release")).await["ok"], true);
        assert_eq!((key(&db).await, old_layout(&db).await), (doc! { "g": 1 }, None));
        db.expect_codes("admin", [(339, undo(&db))]).await;
        db.ok(index(doc! { "n": 1 }, "n")).await;
        await_no_draft(&db).await;
        assert_eq!(db.find("c", doc! {}).await.len(), 100);
    });
}

#[test]
fn direct_writes_around_the_swap_are_refused_saved_or_followed() {
    run(async {
        let db = fixture("undo_direct").await;
        let (name, around) = (db.ns("c"), db.direct(0).collection::<Document>("c"));
        let mut command = keep(&db, doc! { "g": 1 });
        command.insert("shardDistribution", [doc! { "shard": "rs0" }].to_vec());
        around.insert_one(doc! { "_id": 500, "k": 70, "g": 0 }).await.unwrap();
        assert!(refusal(&db, command.clone()).await.contains("_id 500 is on a shard that doesn't own it"));
        around.delete_one(doc! { "_id": 500 }).await.unwrap();

        let proxy = &shared().await.proxy;
        let [set_aside, swapped] =
            ["record", "end the swap"].map(|step| proxy.stop_at(&name, Step::Before(step)));
        let resharding = db.start(command);
        set_aside.reached().await;
        around.insert_one(doc! { "_id": 501, "k": 1, "g": 0 }).await.unwrap();
        drop(set_aside);
        swapped.reached().await;
        around.insert_one(doc! { "_id": 502, "k": 70, "g": 0 }).await.unwrap();
        drop(swapped);
        assert_eq!(code(&resharding.await.unwrap()), None);

        let saved = rows(&db.admin(doc! { "listSavedDocuments": &name }).await, "saved");
        assert!(saved.len() == 1 && saved[0].to_string().contains("501"), "{saved:?}");
        db.admin(undo(&db)).await;
        assert_eq!(db.find("c", doc! { "k": 70 }).await.len(), 2);
    });
}
