//! `shardgate check` finds what direct clients wrote, and `--repair` puts it back.

use bson::{Document, doc};
use serde_json::Value;
use shardgate::Step;

use super::{around, entry, just_moved, resume, saved};
use crate::harness::{Db, code, ids, run, shared};
use crate::moving::move_guards::listed;
use crate::moving::moves::{fixture, hundred};
use crate::operating::audit::expect;
use crate::operating::commands::on;

/// The exit code, how many documents were inserted and discarded, and each finding as `kind: problem`.
async fn repair(db: &Db, flags: &[&str]) -> (i32, [u64; 2], Vec<String>) {
    let (exit, out, errors) = on(db, &[&["check", &db.name, "--repair", "--json"], flags].concat()).await;
    let outcome: Value = serde_json::from_str(&out).unwrap_or_else(|_| panic!("{errors}"));
    assert_eq!(outcome["unchecked"], serde_json::json!([]));
    let line =
        |own: &Value| format!("{}: {}", own["kind"].as_str().unwrap(), own["problem"].as_str().unwrap());
    let mut findings = Vec::from_iter(outcome["findings"].as_array().unwrap().iter().map(line));
    findings.sort();
    (exit, ["inserted", "discarded"].map(|field| outcome[field].as_u64().unwrap()), findings)
}

#[track_caller]
fn assert_each_has(findings: &[String], parts: &[&str]) {
    let is_as_expected =
        findings.len() == parts.len() && findings.iter().zip(parts).all(|(a, b)| a.contains(b));
    assert!(is_as_expected, "{findings:#?}");
}

#[test]
fn misplaced_documents_go_to_their_owners_and_conflicts_are_kept() {
    run(async {
        let db = fixture("repair_misplaced").await;
        db.insert("c", hundred()).await;
        let unique = doc! { "key": { "k": 1, "u": 1 }, "name": "u", "unique": true, "partialFilterExpression": { "u": 1 } };
        db.ok(doc! { "createIndexes": "c", "indexes": [unique] }).await;
        db.insert("c", [doc! { "_id": 100, "k": 0, "u": 1 }]).await;
        let missing = Vec::from_iter((1000..1150).map(|id| doc! { "_id": id, "k": 5, "n": 1_i64 }));
        let conflicts = [doc! { "_id": 2, "k": 2, "v": 9 }, doc! { "_id": 200, "k": 0, "u": 1 }];
        let same = doc! { "_id": 1, "k": 1, "v": 1 };
        around(&db, 1).insert_many(missing.iter().chain(&conflicts).chain([&same])).await.unwrap();

        let before = db.placement("c").await;
        let (exit, counts, findings) = repair(&db, &["--dry-run"]).await;
        assert_eq!((exit, counts, db.placement("c").await, saved(&db).await), (3, [151, 1], before, vec![]));
        assert_each_has(&findings, &["conflict: the document with _id 2 from rs1"]);

        let (exit, counts, findings) = repair(&db, &[]).await;
        assert_eq!((exit, counts), (3, [150, 1]));
        assert_each_has(&findings, &["another document with this _id", "duplicate key"]);
        assert_eq!(db.find("c", doc! { "k": 5, "n": 1 }).await, missing);
        assert_eq!(db.find("c", doc! { "k": 2 }).await, [doc! { "_id": 2, "k": 2, "v": 1 }]);
        assert_eq!(db.counts("c").await, [251, 0, 0]);
        assert_eq!(saved(&db).await, conflicts.map(|own| entry("misplaced", own)));
        expect(&db, &[("saved c", "_id 2 from rs1"), ("saved c", "_id 200 from rs1")]).await;

        db.collection("c").delete_many(doc! { "_id": { "$in": [2, 100] } }).await.unwrap();
        let (exit, out, _) = on(&db, &["check", &db.name, "--repair"]).await;
        assert!(exit == 0 && out.contains("Inserted 2 documents"), "{out}");
        expect(&db, &[]).await;
        assert_eq!(on(&db, &["check", "--dry-run"]).await.0, 2);
    });
}

#[test]
fn a_blocked_range_hides_no_write_and_no_stale_copy_comes_back() {
    run(async {
        let (db, stop) = just_moved("repair_blocked").await;
        around(&db, 0).insert_one(doc! { "_id": 500, "k": 5 }).await.unwrap();
        around(&db, 0)
            .update_many(doc! { "_id": { "$in": [6, 7] } }, doc! { "$set": { "v": 2 } })
            .await
            .unwrap();
        db.collection("c").update_one(doc! { "k": 8 }, doc! { "$set": { "v": 3 } }).await.unwrap();
        db.collection("c").delete_many(doc! { "k": { "$in": [6, 9] } }).await.unwrap();
        drop(stop);
        listed(&db, "blocked").await;
        around(&db, 0).insert_one(doc! { "_id": 501, "k": 5 }).await.unwrap();
        let expected = [
            ("blocked-delete c", "around the proxy"),
            ("direct-write c", "_id 500 is in a range that has left rs0, and was inserted"),
            ("direct-write c", "_id 501 "),
            ("direct-write c", "_id 6 "),
            ("direct-write c", "_id 7 is in a range that has left rs0, and was updated"),
        ];
        expect(&db, &expected).await;

        let (_, counts, findings) = repair(&db, &[]).await;
        assert_eq!(counts, [2, 0]);
        assert_each_has(&findings, &["blocked-delete", "conflict: the document with _id 6", "_id 7"]);
        assert_eq!(ids(&db.find("c", doc! { "k": { "$gte": 5, "$lt": 10 } }).await), [5, 7, 8, 500, 501]);

        resume(&db).await;
        let (_, counts, findings) = repair(&db, &[]).await;
        assert_eq!(counts, [0, 0]);
        assert_each_has(&findings, &["deleted on purpose", "another document with this _id"]);
        let (_, counts, findings) = repair(&db, &["--insert-missing"]).await;
        assert_eq!((counts, findings.len()), ([1, 0], 1));
        assert_eq!(db.find("c", doc! { "k": 6 }).await, [doc! { "_id": 6, "k": 6, "v": 2 }]);
    });
}

#[test]
fn what_is_written_where_an_unsharded_collection_was_is_found_and_put_back() {
    run(async {
        let cluster = shared().await;
        let db = cluster.db("repair_unsharded").await;
        db.insert("c", hundred()).await;
        db.insert("plain", [doc! { "_id": 0 }]).await;
        let stop = cluster.proxy.stop_at(&db.ns("c"), Step::Committed);
        let moved = db.admin_reply(doc! { "moveCollection": db.ns("c"), "toShard": "rs1" }).await;
        assert_eq!(code(&moved), None);
        stop.reached().await;
        around(&db, 0).insert_one(doc! { "_id": 500 }).await.unwrap();
        let found = crate::operating::audit::findings(&db).await;
        assert!(
            found.iter().any(|own| own.starts_with("direct-write c") && own.contains("500")),
            "{found:?}"
        );
        drop(stop);
        resume(&db).await;
        db.await_settled("c").await;
        around(&db, 0).insert_one(doc! { "_id": 501 }).await.unwrap();
        let strays = (0..600).map(|id| doc! { "_id": id });
        db.direct(2).collection::<Document>("plain").insert_many(strays).await.unwrap();
        let expected =
            [("saved c", "500"), ("misplaced c", "501"), ("stray-collection plain", "rs2 has 600 documents")];
        expect(&db, &expected).await;

        assert_eq!(repair(&db, &["--dry-run"]).await, (3, [601, 1], vec![]));
        assert_eq!(repair(&db, &[]).await, (0, [601, 1], vec![]));
        assert_eq!([db.counts("c").await, db.counts("plain").await], [[0, 102, 0], [600, 0, 0]]);
        expect(&db, &[]).await;
    });
}

#[test]
fn a_repair_brings_back_nothing_that_was_deleted_or_dropped_and_takes_nothing_of_another_application() {
    run(async {
        let (db, stop) = just_moved("repair_restraint").await;
        let (repeated, forgotten) = (doc! { "_id": 500, "k": 5 }, doc! { "_id": 501, "k": 5 });
        around(&db, 0).insert_one(&repeated).await.unwrap();
        db.insert("c", [repeated.clone()]).await;
        db.direct(2).collection::<Document>("own").insert_one(doc! { "_id": 1 }).await.unwrap();
        drop(stop);
        listed(&db, "blocked").await;
        let (_, counts, findings) = repair(&db, &[]).await;
        assert_eq!((counts, db.counts("own").await), ([0, 1], vec![0, 0, 1]));
        assert_each_has(&findings, &["blocked-delete", "stray-collection"]);
        db.direct(2).collection::<Document>("own").drop().await.unwrap();

        db.collection("c").delete_one(repeated).await.unwrap();
        around(&db, 0).insert_one(&forgotten).await.unwrap();
        resume(&db).await;
        assert_eq!(saved(&db).await, [entry("inserted", forgotten)]);
        db.ok(doc! { "drop": "c" }).await;
        db.ok(doc! { "create": "c" }).await;
        let (_, counts, findings) = repair(&db, &[]).await;
        assert_eq!(counts, [0, 0]);
        assert_each_has(&findings, &["deleted on purpose"]);
    });
}
