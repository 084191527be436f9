//! `checkCluster` finds what was done around the proxy, and nothing else.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use bson::{Bson, Document, doc};
use shardgate::{Proxy, Step};

use crate::harness::{Cluster, Db, Traffic, code, number, rows, run, shared};

/// The replies of a whole check.
pub async fn steps(db: &Db, scope: impl Into<Bson>) -> Vec<Document> {
    let (mut command, mut steps) = (doc! { "checkCluster": scope.into() }, Vec::new());
    loop {
        let step = db.admin(command.clone()).await;
        let resume = step.get("resume").cloned();
        steps.push(step);
        let Some(resume) = resume else { return steps };
        command.insert("resume", resume);
    }
}

fn all(steps: &[Document], field: &str) -> Vec<Document> {
    steps.iter().flat_map(|step| rows(step, field)).collect()
}

/// Each finding in the database, as `kind collection: problem`.
pub async fn findings(db: &Db) -> Vec<String> {
    let steps = steps(db, &db.name).await;
    assert_eq!(all(&steps, "unchecked"), []);
    all(&steps, "findings").iter().map(line).collect()
}

fn line(finding: &Document) -> String {
    let [kind, ns, problem] = ["kind", "ns", "problem"].map(|field| finding.get_str(field).unwrap());
    format!("{kind} {}: {problem}", ns.split_once('.').unwrap().1)
}

/// Fails unless there is one finding for each entry, with its start and the rest in it.
pub async fn expect(db: &Db, expected: &[(&str, &str)]) {
    let found = findings(db).await;
    let is_found =
        |(start, part): &(&str, &str)| found.iter().any(|f| f.starts_with(start) && f.contains(part));
    assert!(found.len() == expected.len() && expected.iter().all(is_found), "{found:#?}");
}

async fn plant(db: &Db, shard: usize, collection: &str, document: Document) {
    db.direct(shard).collection(collection).insert_one(document).await.unwrap();
}

#[test]
fn each_kind_of_damage_is_named_and_left_as_it_is() {
    run(async {
        let db = shared().await.db("audit_damage").await;
        db.ranged("c", "k", &[100]).await;
        db.ranged("lost", "k", &[100]).await;
        db.insert("c", (0..200).map(|k| doc! { "_id": k, "k": k })).await;
        db.insert("plain", [doc! { "_id": 1 }]).await;
        let index = |name: &str| doc! { "key": { name: 1 }, "name": name };
        db.ok(doc! { "createIndexes": "c", "indexes": [index("a"), index("b")] }).await;
        db.direct(2).create_collection("empty").await.unwrap();
        expect(&db, &[]).await;

        plant(&db, 1, "c", doc! { "_id": "astray", "k": 5 }).await;
        plant(&db, 2, "c", doc! { "_id": Bson::MaxKey }).await;
        plant(&db, 0, "c", doc! { "_id": Bson::MinKey, "k": [1, 2] }).await;
        plant(&db, 1, "c", doc! { "_id": 7, "k": 7 }).await;
        plant(&db, 2, "plain", doc! { "_id": 2 }).await;
        db.insert("c", [doc! { "_id": 8.0, "k": 108 }]).await;
        for command in [
            doc! { "dropIndexes": "c", "index": "a" },
            doc! { "collMod": "c", "index": { "name": "b", "hidden": true } },
            doc! { "createIndexes": "c", "indexes": [index("extra")] },
            doc! { "collMod": "c", "changeStreamPreAndPostImages": { "enabled": true } },
            doc! { "drop": "lost" },
        ] {
            db.direct(1).run_command(command).await.unwrap();
        }
        let stored = async || [db.stored(0, "c").await, db.stored(1, "c").await, db.stored(2, "c").await];
        let before = stored().await;
        let expected = [
            ("misplaced c", r#"_id "astray" is on rs1, but its key {k: 5} belongs to rs0"#),
            ("misplaced c", "_id MaxKey() is on rs2, but its key {k: null}"),
            ("misplaced c", "_id 7 is on rs1"),
            ("invalid-key c", "_id MinKey() on rs0"),
            ("duplicate-id c", "{k: 8} on rs0 and {k: 108} on rs1"),
            ("stray-collection plain", "rs2 has 1 document "),
            ("index c", r#""a" is on rs0, but not on rs1"#),
            ("index c", r#""b" differs between rs1 and rs0, in hidden"#),
            ("index c", r#""extra" is on rs1, but not on rs0"#),
            ("options c", "changeStreamPreAndPostImages is {enabled: true} on rs1"),
            ("lost-collection lost", "on rs1"),
        ];
        expect(&db, &expected).await;
        assert_eq!(stored().await, before);
        assert_eq!(all(&steps(&db, db.ns("plain")).await, "findings").len(), 1);

        let bad = [
            (26, doc! { "checkCluster": db.ns("misspelt") }),
            (73, doc! { "checkCluster": "a b" }),
            (20, doc! { "checkCluster": "config" }),
            (14, doc! { "checkCluster": {} }),
            (2, doc! { "checkCluster": 1, "resume": "start" }),
        ];
        db.expect_codes("admin", bad).await;
    });
}

#[test]
fn a_large_collection_is_read_in_steps_and_its_ids_meet_under_its_collation() {
    run(async {
        let db = shared().await.db("audit_large").await;
        db.ok(doc! { "create": "c", "collation": { "locale": "en", "strength": 2 } }).await;
        db.ranged("c", "at.k", &[1]).await;
        let id = |n: i32| match n % 3 {
            0 => Bson::from(n),
            1 => Bson::from(format!("{}{n}", if n % 2 == 0 { "a" } else { "B" })),
            _ => Bson::from(doc! { "n": n }),
        };
        db.insert("c", (0..25_000).map(|n| doc! { "_id": id(n), "at": { "k": n % 2 } })).await;
        let twins = [Bson::from(0_i64), "A4".into(), doc! { "n": 24_998.0 }.into()];
        db.insert("c", twins.map(|id| doc! { "_id": id, "at": { "k": 1 } })).await;

        db.direct(0).run_command(doc! { "profile": 2 }).await.unwrap();
        let steps = steps(&db, db.ns("c")).await;
        let counts: Vec<_> = steps.iter().map(|step| number(step, "documents")).collect();
        assert!(counts.iter().sum::<i64>() == 25_003 && counts.iter().all(|&n| n < 25_000), "{counts:?}");
        let found: Vec<_> = all(&steps, "findings").iter().map(line).collect();
        assert!(found.len() == 3 && found.iter().all(|f| f.starts_with("duplicate-id")), "{found:#?}");
        let profile = db.direct(0).collection::<Document>("system.profile");
        let reads = async |least: i32| {
            profile.count_documents(doc! { "ns": db.ns("c"), "keysExamined": { "$gt": least } }).await
        };
        assert!(reads(1000).await.unwrap() > 0);
        assert_eq!(reads(2010).await.unwrap(), 0, "each page should start where the last one ended");
    });
}

#[test]
fn the_copies_of_a_move_are_no_findings_and_hide_none() {
    run(async {
        let cluster = shared().await;
        let db = cluster.db("audit_steps").await;
        db.ranged("c", "k", &[100]).await;
        db.insert("c", (0..1200).map(|id| doc! { "_id": id, "k": id % 100 })).await;
        plant(&db, 0, "c", doc! { "_id": -1, "k": 100 }).await;
        for (step, to) in
            [(Step::Copied, 2), (Step::BeforeCommit, 0), (Step::Committed, 2), (Step::Deleting, 0)]
        {
            let stop = cluster.proxy.stop_at(&db.ns("c"), step);
            let checking = async {
                stop.reached().await;
                assert!(db.placement("c").await.concat().len() > 1201);
                expect(&db, &[("misplaced c", "_id -1 is on rs0")]).await;
                drop(stop);
            };
            tokio::join!(db.move_key("c", doc! { "k": 0 }, to), checking);
        }
    });
}

#[test]
fn writes_moves_and_ddl_cause_no_finding() {
    run(async {
        let db = shared().await.db("audit_load").await;
        db.ranged("c", "k", &[150]).await;
        db.ranged("other", "k", &[1]).await;
        let mut traffic = Traffic::new(&db).await;
        traffic.add_retrying_clients(&db);
        let is_moving = AtomicBool::new(true);
        let moves = async {
            let chunks = db.chunks("c").await;
            for (index, to) in [(0, 2), (1, 0), (0, 1), (1, 2), (0, 0), (1, 1)] {
                db.move_chunk("c", &chunks[index], to, false).await;
            }
            is_moving.store(false, SeqCst);
        };
        // One `_id` hops between the shards, and so can be seen on both.
        let hops = async {
            let other = db.collection("other");
            for k in [0, 1].into_iter().cycle().take_while(|_| is_moving.load(SeqCst)) {
                other.insert_one(doc! { "_id": 1, "k": k }).await.unwrap();
                other.delete_one(doc! { "k": k }).await.unwrap();
            }
        };
        let ddl = async {
            while is_moving.load(SeqCst) {
                db.ok(doc! { "createIndexes": "other", "indexes": [{ "key": { "v": 1 }, "name": "v" }] })
                    .await;
                db.ok(doc! { "dropIndexes": "other", "index": "v" }).await;
            }
        };
        let checks = async {
            while is_moving.load(SeqCst) {
                assert_eq!(all(&steps(&db, &db.name).await, "findings"), []);
            }
        };
        tokio::join!(moves, hops, ddl, checks);
        traffic.verify(&db).await;
    });
}

#[test]
fn a_rename_that_is_half_done_causes_no_finding() {
    run(async {
        let cluster = shared().await;
        let db = cluster.db("audit_rename").await;
        db.ranged("c", "k", &[1]).await;
        db.insert("c", (0..2).map(|k| doc! { "_id": k, "k": k })).await;
        let stop = cluster.proxy.stop_at(&db.ns("c"), Step::Renamed);
        let checking = async {
            stop.reached().await;
            // The pause only lets the check run into the rename.
            let release = async move {
                tokio::time::sleep(std::time::Duration::from_secs(1)).await;
                drop(stop);
            };
            tokio::join!(steps(&db, db.ns("c")), steps(&db, db.ns("d")), release)
        };
        let (_, (old, new, ())) =
            tokio::join!(db.admin(doc! { "renameCollection": db.ns("c"), "to": db.ns("d") }), checking);
        assert_eq!(all(&[old, new].concat(), "findings"), []);
    });
}

#[test]
fn a_misplaced_document_outlives_every_move() {
    run(async {
        let db = shared().await.db("audit_stray").await;
        db.ranged("c", "k", &[100]).await;
        db.split("c", doc! { "k": 0 }).await;
        db.insert("c", (-50..150).map(|k| doc! { "_id": k, "k": k })).await;
        // Its key is the first beyond the chunk that will come and go, and that chunk has its `_id`.
        let stray = doc! { "_id": -7, "k": 0, "precious": true };
        plant(&db, 1, "c", stray.clone()).await;
        let refused = async |k: i32, cause: &str| {
            let reply =
                db.admin_reply(doc! { "moveChunk": db.ns("c"), "find": { "k": k }, "to": "rs1" }).await;
            assert!(code(&reply).is_some() && reply.get_str("errmsg").unwrap().contains(cause), "{reply}");
        };
        refused(0, "no move put it there").await;
        refused(-1, "clashes").await;
        db.collection("c").delete_one(doc! { "k": -7 }).await.unwrap();
        for (k, to) in [(-1, 1), (0, 2), (-1, 0), (100, 2)] {
            db.move_key("c", doc! { "k": k }, to).await;
        }
        db.split("c", doc! { "k": 1 }).await;
        db.move_key("c", doc! { "k": 1 }, 1).await;
        db.move_key("c", doc! { "k": 1 }, 0).await;
        refused(0, "no move put it there").await;
        db.await_settled("c").await;

        assert_eq!(db.stored(1, "c").await, [stray]);
        expect(&db, &[("misplaced c", "_id -7 is on rs1, but its key {k: 0} belongs to rs2")]).await;
    });
}

#[test]
fn chunks_that_do_not_tile_are_found_also_when_the_catalog_no_longer_loads() {
    run(async {
        let cluster = Cluster::start(&[1]).await;
        let db = cluster.db("app").await;
        db.shard("c", doc! { "k": 1 }).await;
        for k in [10, 20, 30] {
            db.split("c", doc! { "k": k }).await;
        }
        assert_eq!(all(&steps(&db, 1).await, "findings"), []);
        let catalog = cluster.shards.direct[0].database("_shardgate");
        let chunks = catalog.collection::<Document>("chunks");
        chunks.delete_one(doc! { "min.k": 30 }).await.unwrap();
        chunks.update_one(doc! { "min.k": 10 }, doc! { "$set": { "max.k": 25 } }).await.unwrap();
        let faults = "two chunks have the keys from {k: 20} to {k: 25}; no chunk has the keys from {k: 30} to {k: MaxKey()}";
        expect(&db, &[("chunks c", faults)]).await;
        assert!(Proxy::start(cluster.shards.settings()).await.is_err());

        chunks.update_one(doc! { "min.k": 10 }, doc! { "$set": { "version": 1_000_000_i64 } }).await.unwrap();
        catalog
            .collection::<Document>("routing")
            .update_one(doc! {}, doc! { "$inc": { "version": 1 } })
            .await
            .unwrap();
        let first = db.admin(doc! { "checkCluster": 1 }).await;
        assert!(line(&rows(&first, "findings")[0]).contains(faults), "{first}");
    });
}
