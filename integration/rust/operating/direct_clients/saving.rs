//! Each delete and swap saves what a client wrote directly.

use bson::doc;
use shardgate::{Proxy, Step};

use super::{around, entry, just_moved, resume, saved};
use crate::harness::{Cluster, code, eventually, rows, run, shared};
use crate::moving::move_guards::{ask_move, listed};
use crate::moving::moves::{fixture, hundred};
use crate::moving::strays::paused_proxy;
use crate::operating::commands::on;

#[test]
fn a_resumed_delete_saves_every_direct_write_and_the_operator_is_told() {
    run(async {
        let (db, stop) = just_moved("saving_resumed").await;
        around(&db, 0).insert_many((1000..1600).map(|id| doc! { "_id": id, "k": 5 })).await.unwrap();
        drop(stop);
        listed(&db, "blocked").await;
        // The message that blocked the delete names none of these.
        let large = doc! { "_id": 1600, "k": 5, "text": "x".repeat(16 * 1024 * 1024 - 40) };
        around(&db, 0).insert_one(&large).await.unwrap();
        around(&db, 0).update_one(doc! { "_id": 7 }, doc! { "$set": { "v": 2_i64 } }).await.unwrap();
        // These leave a stale copy, which is no write.
        db.collection("c").update_one(doc! { "k": 8 }, doc! { "$set": { "v": 3 } }).await.unwrap();
        db.collection("c").delete_one(doc! { "k": 9 }).await.unwrap();
        resume(&db).await;

        let mut expected =
            Vec::from_iter((1000..1600).map(|id| entry("inserted", doc! { "_id": id, "k": 5 })));
        expected.extend([entry("inserted", large), entry("updated", doc! { "_id": 7, "k": 7, "v": 2_i64 })]);
        assert!(saved(&db).await == expected);
        let status = on(&db, &["status"]).await.1;
        assert!(status.contains("saving_resumed.c has 602 saved documents"), "{status}");
        let (exit, shown, _) = on(&db, &["saved", &db.ns("c")]).await;
        let lines = Vec::from_iter(shown.lines());
        assert_eq!((exit, lines.last()), (0, Some(&"// 602 saved documents.")));
        let at = lines.iter().position(|line| *line == r#"{_id: 7, k: 7, v: Long("2")}"#).unwrap();
        let id = lines[at - 1].trim_start_matches("// ").split(':').next().unwrap();

        assert_eq!(on(&db, &["saved", "elsewhere", "--discard", id]).await.0, 1);
        assert_eq!(on(&db, &["saved", &db.name, "--discard", id]).await.0, 0);
        assert_eq!(saved(&db).await.len(), 601);
        let bad = [
            (14, doc! { "listSavedDocuments": {} }),
            (14, doc! { "discardSavedDocuments": 1, "ids": [1] }),
            (40414, doc! { "discardSavedDocuments": 1 }),
        ];
        db.expect_codes("admin", bad).await;
    });
}

#[test]
fn a_delete_in_a_quarantine_saves_each_version_that_it_meets() {
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let db = cluster.db("app").await;
        db.shard("c", doc! { "k": 1 }).await;
        db.insert("c", hundred()).await;
        let paused = paused_proxy(&cluster).await;
        db.admin(doc! { "moveChunk": "app.c", "find": { "k": 1 }, "to": "rs1" }).await;
        for version in [1, 2] {
            around(&db, 0).insert_one(doc! { "_id": 500, "k": 5, "v": version }).await.unwrap();
            eventually("it is swept", async || db.stored(0, "c").await.is_empty()).await;
        }
        paused.shutdown().await;

        let found = saved(&db).await;
        let has = |version: i32| found.contains(&entry("late", doc! { "_id": 500, "k": 5, "v": version }));
        assert!(found.len() == 2 && has(1) && has(2), "{found:?}");
        let findings = rows(&db.admin(doc! { "diagnoseCluster": 1 }).await, "findings");
        let finding = findings.iter().find(|own| own.get_str("kind").unwrap() == "saved-documents").unwrap();
        assert!(finding.get_str("evidence").unwrap().contains("keeps 2 of them"), "{finding}");
    });
}

#[test]
fn a_shard_that_cannot_show_its_writes_saves_what_differs_from_the_owner() {
    run(async {
        let ((db, stop), field) = (just_moved("saving_blind").await, "f".repeat(1000));
        // The event of this update is too large for a change stream, which therefore sees nothing after it.
        let wide = doc! { "_id": -1, "k": -1, &field: vec![doc! { "x": 0, "y": "y".repeat(30) }; 70_000] };
        db.insert("c", [wide]).await;
        let update = vec![doc! { "$set": { format!("{field}.x"): 1 } }];
        db.collection("c").update_one(doc! { "k": -1 }, update).await.unwrap();
        db.collection("c").delete_one(doc! { "k": -1 }).await.unwrap();
        around(&db, 0).insert_one(doc! { "_id": 500, "k": 5 }).await.unwrap();
        drop(stop);
        resume(&db).await;

        let documents = Vec::from_iter(saved(&db).await.into_iter().map(|(_, document)| document));
        assert_eq!(documents, [doc! { "_id": 500, "k": 5 }]);
    });
}

#[test]
fn a_direct_write_is_saved_after_a_rename_and_from_a_client_that_takes_its_id() {
    run(async {
        let (db, stop) = just_moved("saving_renamed").await;
        around(&db, 0).insert_one(doc! { "_id": 500, "k": 5 }).await.unwrap();
        // The orphan makes room for this insert, under a key that rs0 owns.
        db.insert("c", [doc! { "_id": 500, "k": -5 }]).await;
        db.collection("c").delete_one(doc! { "k": -5 }).await.unwrap();

        let renaming = shared().await.proxy.stop_at(&db.ns("c"), Step::BeforeRename);
        let rename = db.start(doc! { "renameCollection": db.ns("c"), "to": db.ns("d") });
        renaming.reached().await;
        around(&db, 0).insert_one(doc! { "_id": 501, "k": 5 }).await.unwrap();
        drop(renaming);
        assert_eq!(code(&rename.await.unwrap()), None);
        let moved = rows(&db.admin(doc! { "listSavedDocuments": db.ns("d") }).await, "saved");
        assert_eq!(moved.len(), 1);
        db.admin(doc! { "renameCollection": db.ns("d"), "to": db.ns("c") }).await;
        drop(stop);
        resume(&db).await;
        assert_eq!(saved(&db).await, [500, 501].map(|id| entry("inserted", doc! { "_id": id, "k": 5 })));
    });
}

#[test]
fn the_swap_of_resharding_saves_what_was_written_after_the_last_round() {
    run(async {
        let db = fixture("saving_swap").await;
        db.insert("c", hundred()).await;
        let [before, after] = [Step::BeforeRename, Step::HalfRenamed];
        let proxy = &shared().await.proxy;
        let (before, after) = (proxy.stop_at(&db.ns("c"), before), proxy.stop_at(&db.ns("c"), after));
        let resharding = db.start(doc! { "reshardCollection": db.ns("c"), "key": { "_id": "hashed" } });
        before.reached().await;
        around(&db, 0).insert_one(doc! { "_id": 500, "k": 5 }).await.unwrap();
        around(&db, 0).update_one(doc! { "_id": 1 }, doc! { "$set": { "v": 2 } }).await.unwrap();
        around(&db, 0).replace_one(doc! { "_id": 2 }, doc! { "k": 2 }).await.unwrap();
        around(&db, 0).delete_one(doc! { "_id": 3 }).await.unwrap();
        drop(before);
        after.reached().await;
        // By now rs0 has the new collection, and rs1 still has the old one.
        around(&db, 0).insert_one(doc! { "_id": 600, "k": 5 }).await.unwrap();
        around(&db, 1).insert_one(doc! { "_id": 501, "k": 105 }).await.unwrap();
        drop(after);
        assert_eq!(code(&resharding.await.unwrap()), None);

        let found = saved(&db).await;
        let origins =
            Vec::from_iter(found.iter().map(|(origin, own)| (&**origin, own.get_i32("_id").unwrap())));
        assert_eq!(
            origins,
            [("change", 1), ("deleted", 3), ("inserted", 500), ("inserted", 501), ("updated", 2)]
        );
        let change = found[0].1.get_document("updateDescription").unwrap();
        assert_eq!(change.get_document("updatedFields").unwrap(), &doc! { "v": 2 });
        assert_eq!([&found[2].1, &found[4].1], [&doc! { "_id": 500, "k": 5 }, &doc! { "_id": 2, "k": 2 }]);
        assert!(db.placement("c").await[0].contains(&600));
    });
}

#[test]
fn an_unseen_clients_write_to_a_copy_is_saved_before_the_move_copies_over_it() {
    run(async {
        let db = fixture("saving_incoming").await;
        db.insert("c", hundred()).await;
        let copied = shared().await.proxy.stop_at(&db.ns("c"), Step::Copied);
        let moving = ask_move(&db, 0, 1);
        copied.reached().await;
        around(&db, 1).update_one(doc! { "k": 5 }, doc! { "$set": { "v": 2 } }).await.unwrap();
        db.collection("c")
            .update_many(doc! { "k": { "$in": [5, 6] } }, doc! { "$set": { "v": 3 } })
            .await
            .unwrap();
        drop(copied);
        assert_eq!(code(&moving.await.unwrap()), None);
        assert_eq!(saved(&db).await, [entry("updated", doc! { "_id": 5, "k": 5, "v": 2 })]);
    });
}

#[test]
fn a_direct_delete_of_an_orphan_is_saved_and_listed_as_a_conflict() {
    run(async {
        let (db, stop) = just_moved("saving_deleted").await;
        around(&db, 0).delete_many(doc! { "_id": { "$in": [3, 4] } }).await.unwrap();
        // Neither of these leaves a document that should be gone.
        db.collection("c").delete_one(doc! { "k": 4 }).await.unwrap();
        db.insert("c", [doc! { "_id": 500, "k": -5 }]).await;
        db.collection("c").delete_one(doc! { "k": -5 }).await.unwrap();
        drop(stop);
        db.await_settled("c").await;

        let found = saved(&db).await;
        assert!(
            matches!(&found[..], [(origin, own)] if origin == "deleted" && own.get_i32("_id") .unwrap() == 3),
            "{found:?}"
        );
        let (exit, report, _) = on(&db, &["check", &db.ns("c"), "--repair"]).await;
        assert!(exit == 3 && report.contains("it was deleted there, and lives on"), "{report}");
    });
}

#[test]
fn a_known_clients_delete_of_an_orphan_is_saved_in_spite_of_a_ttl_index() {
    run(async {
        let (db, stop) = just_moved("saving_deleted_ttl").await;
        let expiry = doc! { "key": { "at": 1 }, "name": "at", "expireAfterSeconds": 0 };
        db.ok(doc! { "createIndexes": "c", "indexes": [expiry] }).await;
        db.admin(doc! { "setAllowDirectClients": db.ns("c"), "allowDirectClients": true }).await;
        around(&db, 0).delete_one(doc! { "_id": 3 }).await.unwrap();
        drop(stop);
        db.await_settled("c").await;
        let found = saved(&db).await;
        assert!(matches!(&found[..], [(origin, _)] if origin == "deleted"), "{found:?}");
    });
}

#[test]
fn an_insert_just_before_the_drop_of_an_emptied_collection_outlives_a_crash() {
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let db = cluster.db("app").await;
        db.insert("c", hundred()).await;
        db.admin(doc! { "moveCollection": "app.c", "toShard": "rs1" }).await;
        let [dropping, saving] =
            ["drop empty", "save last writes"].map(|step| cluster.proxy.stop_at("app.c", Step::Before(step)));
        db.admin(doc! { "moveCollection": "app.c", "toShard": "rs0" }).await;
        dropping.reached().await;
        around(&db, 1).insert_one(doc! { "_id": 500 }).await.unwrap();
        drop(dropping);
        saving.reached().await;
        let Cluster { proxy, shards } = cluster;
        drop(proxy);

        let successor = Proxy::start(shards.settings()).await.unwrap();
        let db = shards.db(&successor, "app").await;
        eventually("it is unlisted", async || db.listing("c").await.is_none()).await;
        assert_eq!(saved(&db).await, [entry("inserted", doc! { "_id": 500 })]);
    });
}
