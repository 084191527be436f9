//! Each mistake is made in the collection `sick`, beside a `twin` without it.

use bson::{Document, doc};

use super::{BALANCER, KEYS, find, hot_key, ordinary, populate, scattered, send, watched};
use crate::harness::{Cluster, Db, eventually, rows, run};
use crate::operating::operator::{json, says};

async fn findings(db: &Db, namespace: Option<&str>) -> Vec<Document> {
    let all = rows(&db.admin(doc! { "diagnoseCluster": 1 }).await, "findings");
    all.into_iter().filter(|finding| finding.get_str("ns").ok() == namespace).collect()
}

fn kinds(findings: &[Document]) -> Vec<&str> {
    findings.iter().map(|finding| finding.get_str("kind").unwrap()).collect()
}

/// `words` are from the evidence of the first.
async fn expect(db: &Db, expected: &[&str], words: &str) {
    let found = findings(db, Some(&db.ns("sick"))).await;
    assert_eq!(kinds(&found), expected, "{found:#?}");
    assert!(
        found[0].get_str("evidence").unwrap().contains(words)
            && !found[0].get_str("cure").unwrap().is_empty(),
        "{found:#?}"
    );
    assert_eq!(findings(db, Some(&db.ns("twin"))).await, []);
}

/// Other tests take their share of the samples that are stored, so one round of traffic may leave too few.
async fn send_until_found(db: &Db, command: impl Fn(i64) -> Document) {
    eventually("the doctor finds something", async || {
        send(db, 300, &command).await;
        !findings(db, Some(&db.ns("sick"))).await.is_empty()
    })
    .await;
}

async fn pair(name: &str, sick: impl Fn(i64) -> Document) -> Db {
    let db = watched().await.db(name).await;
    tokio::join!(populate(&db, "sick", sick), populate(&db, "twin", ordinary));
    send(&db, 300, |turn| find("twin", scattered(turn))).await;
    db
}

#[test]
fn a_rising_key() {
    run(async {
        let db = watched().await.db("doctor_rising").await;
        db.ranged("sick", "k", &[100, 200]).await;
        db.shard("twin", doc! { "k": "hashed" }).await;
        for name in ["sick", "twin"] {
            send(&db, 300, |turn| doc! { "insert": name, "documents": [{ "k": 1000 + turn }] }).await;
        }
        expect(&db, &["rising-key"], "which is on rs2").await;
    });
}

#[test]
fn a_hot_range_seen_by_another_proxy() {
    run(async {
        let (db, cluster) = (pair("doctor_range", ordinary).await, watched().await);
        let other = cluster.another_proxy().await;
        send(&cluster.shards.db(&other, &db.name).await, 400, |turn| find("sick", hot_key(turn))).await;
        eventually("its samples have come", async || !findings(&db, Some(&db.ns("sick"))).await.is_empty())
            .await;
        expect(&db, &["hot-range"], "rs0 has").await;
        other.shutdown().await;
    });
}

#[test]
fn a_hot_value() {
    run(async {
        let db = pair("doctor_value", ordinary).await;
        let update = |turn| doc! { "q": { "k": if turn % 3 == 0 { scattered(turn) } else { 1861 } }, "u": { "$inc": { "n": 1 } } };
        send_until_found(
            &db,
            |turn| doc! { "update": "sick", "updates": [update(turn)], "writeConcern": { "w": 1 } },
        )
        .await;
        expect(&db, &["hot-value"], r#"{k: Long("1861")}, on rs1"#).await;
    });
}

#[test]
fn queries_that_scatter() {
    run(async {
        let db = pair("doctor_scatter", ordinary).await;
        send_until_found(&db, |turn| doc! { "find": "sick", "filter": { "other": turn } }).await;
        expect(&db, &["scatter"], "`find {other: ?}` (100%)").await;
    });
}

#[test]
fn faults_in_the_keys_of_documents() {
    let lacking: fn(i64) -> Document = |turn| {
        if turn % 4 == 0 {
            doc! {}
        } else {
            ordinary(turn)
        }
    };
    run(async {
        for (kind, document, words) in [
            ("null-keys", lacking, "missing in 25%"),
            ("few-values", |turn| doc! { "k": turn % 6 * 500 }, "have 6 values"),
            (
                "huge-value",
                |turn| {
                    if turn % 3 == 0 {
                        doc! { "k": 1500 }
                    } else {
                        ordinary(turn)
                    }
                },
                "{k: 1500} is in 33%",
            ),
        ] {
            let db = pair(&format!("doctor_{kind}"), document).await;
            let mut found = findings(&db, Some(&db.ns("sick"))).await;
            // Its inserts may have been hot too.
            found.retain(|finding| !finding.get_str("kind").unwrap().starts_with("hot-"));
            assert!(
                kinds(&found) == [kind] && found[0].get_str("evidence").unwrap().contains(words),
                "{found:#?}"
            );
            assert_eq!(findings(&db, Some(&db.ns("twin"))).await, []);
        }
    });
}

#[test]
fn jumbo_chunks() {
    run(async {
        let (db, _on) = (pair("doctor_jumbo", ordinary).await, BALANCER.read().await);
        for (name, step) in [("sick", 0), ("twin", 1)] {
            db.set_chunk_size(name, 1).await;
            db.insert(
                name,
                (0..15).map(|turn| doc! { "k": 7 + turn * step, "padding": "x".repeat(100_000) }),
            )
            .await;
        }
        // The catalog shows the mark a moment before the proxy has loaded it.
        eventually("a chunk is jumbo", async || !findings(&db, Some(&db.ns("sick"))).await.is_empty()).await;
        expect(&db, &["jumbo-chunks"], "on rs0").await;
    });
}

#[test]
fn indexes_that_differ() {
    run(async {
        let db = pair("doctor_indexes", ordinary).await;
        let index =
            |name| doc! { "createIndexes": name, "indexes": [{ "key": { "other": 1 }, "name": "other" }] };
        db.direct(2).run_command(index("sick")).await.unwrap();
        db.ok(index("twin")).await;
        expect(&db, &["index-mismatch"], "is on rs2, but not on rs0").await;
    });
}

#[test]
fn orphans_that_wait_for_a_cursor() {
    run(async {
        let db = pair("doctor_orphans", ordinary).await;
        let reader =
            db.collection("sick").find(doc! { "k": { "$gte": 0, "$lt": 500 } }).batch_size(1).await.unwrap();
        for name in ["twin", "sick"] {
            db.split(name, doc! { "k": 100 }).await;
            db.admin(doc! { "moveChunk": db.ns(name), "find": { "k": 0 }, "to": "rs1" }).await;
        }
        eventually("they have waited long", async || {
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            !findings(&db, Some(&db.ns("sick"))).await.is_empty()
        })
        .await;
        expect(&db, &["waiting-orphans"], "rs0 has kept").await;
        drop(reader);
        db.admin(doc! { "cleanupOrphaned": db.ns("sick") }).await;
        assert_eq!(findings(&db, Some(&db.ns("sick"))).await, []);
    });
}

#[test]
fn a_stopped_balancer_and_what_it_leaves_undone() {
    run(async {
        let (uneven, zoned) = (pair("doctor_uneven", ordinary).await, pair("doctor_zones", ordinary).await);
        let _alone = BALANCER.write().await;
        uneven.admin(doc! { "balancerStop": 1 }).await;
        assert_eq!(kinds(&findings(&uneven, None).await), ["balancer-stopped"]);

        for (name, keys) in [("sick", KEYS / 3), ("twin", KEYS)] {
            uneven.set_chunk_size(name, 1).await;
            uneven
                .insert(
                    name,
                    (0..45).map(|turn| doc! { "k": scattered(turn) % keys, "padding": "x".repeat(100_000) }),
                )
                .await;
        }
        expect(&uneven, &["uneven-shards"], "rs0 has 4.").await;

        zoned.admin(doc! { "addShardToZone": "rs2", "zone": "east" }).await;
        for (name, min) in [("sick", 1500), ("twin", 2500)] {
            zoned.admin(doc! { "updateZoneKeyRange": zoned.ns(name), "min": { "k": min }, "max": { "k": KEYS }, "zone": "east" }).await;
        }
        expect(&zoned, &["zone-violation"], r#"from {k: 1500} belong in "east", but are on rs1"#).await;

        zoned.admin(doc! { "balancerStart": 1 }).await;
        for db in [&uneven, &zoned] {
            db.await_balance("sick").await;
            assert!(
                !kinds(&findings(db, Some(&db.ns("sick"))).await).iter().any(|kind| [
                    "uneven-shards",
                    "zone-violation"
                ]
                .contains(kind))
            );
        }
        assert_eq!(findings(&zoned, None).await, []);
        let moves = zoned
            .config(
                "changelog",
                doc! { "ns": zoned.ns("sick"), "details.reason": "its shard is not in its zone" },
            )
            .await;
        assert_eq!(moves.len(), 1);
    });
}

#[test]
fn the_terminal_gives_an_all_clear_and_then_names_a_stuck_balancer_and_a_dead_shard() {
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let db = cluster.db("app").await;
        db.ranged("c", "k", &[KEYS / 2]).await;
        db.admin(doc! { "balancerStart": 1 }).await;
        send(&db, 200, |turn| find("c", scattered(turn))).await;
        says(&db, "doctor", 0, "All clear: 2 shards, 1 sharded collection, 200 sampled statements.\n").await;
        assert_eq!(json(&db, "doctor").await["findings"], serde_json::json!([]));

        // A document that no move has put there stops the one that the zone asks for.
        db.direct(1).collection("c").insert_one(doc! { "k": 5 }).await.unwrap();
        db.admin(doc! { "addShardToZone": "rs1", "zone": "all" }).await;
        db.admin(
            doc! { "updateZoneKeyRange": "app.c", "min": { "k": 0 }, "max": { "k": 10 }, "zone": "all" },
        )
        .await;
        eventually("the move has failed", async || !findings(&db, None).await.is_empty()).await;
        says(&db, "doctor", 3, "balancer-stuck\n  The balancer is on, but gets nowhere.\n  Evidence: Its last try failed on app.c: the shard rs1 already has").await;

        cluster.shards.sets[1].members()[0].kill();
        eventually("the death is noticed", async || {
            kinds(&findings(&db, None).await).contains(&"shard-down")
        })
        .await;
        says(&db, "doctor", 3, "Not judged: app.c: rs1 is down.").await;
    });
}
