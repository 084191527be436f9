//! With the catalog's replica set down, the other shards go on serving.

use std::time::Duration;

use bson::doc;
use shardgate::Proxy;
use shardgate::Step;
use tokio::time::{Instant, sleep};

use crate::harness::{Db, Shards, Traffic, code, eventually, number, run};
use crate::operating::audit;
use crate::operating::operator::output;

/// Longer than a lease, and than the silence after which another proxy takes the lead.
const OUTAGE: Duration = Duration::from_secs(7);

#[test]
fn shards_serve_while_a_separate_catalog_is_down() {
    run(outage(true));
}

#[test]
fn shards_serve_while_the_first_shard_and_its_catalog_are_down() {
    run(outage(false));
}

/// The catalog is on rs0, and all data on rs1 and rs2.
async fn outage(is_separate: bool) {
    let shards = Shards::start(&[1, 1, 1]).await;
    let mut settings = shards.settings();
    if is_separate {
        (settings.backend, settings.catalog) = (shards.sets[1].uri(), Some(shards.sets[0].uri()));
    }
    let leader = Proxy::start(settings.clone()).await.unwrap();
    let db = shards.db(&leader, "app").await;
    shards.add_to(&db.client).await;
    db.admin(doc! { "enableSharding": "app", "primaryShard": "rs1" }).await;
    for collection in ["c", "held"] {
        db.shard(collection, doc! { "k": 1 }).await;
        db.split(collection, doc! { "k": 100 }).await;
    }
    db.move_key("c", doc! { "k": 100 }, 2).await;
    db.insert("held", [doc! { "_id": 1, "k": 1, "n": 0 }, doc! { "_id": 2, "k": 100, "n": 0 }]).await;
    db.insert("plain", [doc! { "_id": 1, "n": 0 }]).await;
    let follower = Proxy::start(settings).await.unwrap();
    let other = shards.db(&follower, "app").await;
    let mut traffic = Traffic::new(&db).await;
    traffic.add_retrying_clients(&db);
    traffic.add_strict_clients(&other).await;
    traffic.progress().await;

    let (stop, mover) = (leader.stop_at(&db.ns("held"), Step::BeforeCommit), db.clone());
    let moving = tokio::spawn(async move {
        mover.admin_reply(doc! { "moveChunk": "app.held", "find": { "k": 100 }, "to": "rs2" }).await
    });
    stop.reached().await;
    let catalog = &shards.sets[0].members()[0];
    catalog.kill();
    drop(stop);
    let waiting = other.collection("held");
    let waiting =
        tokio::spawn(async move { waiting.update_one(doc! { "k": 100 }, doc! { "$inc": { "n": 1 } }).await });

    let (began, mut rounds) = (Instant::now(), 0);
    reports_what_it_can(&follower, is_separate).await;
    loop {
        let is_past_the_lease = began.elapsed() > OUTAGE;
        for proxy in [&leader, &follower] {
            // A new client each time, which has to shake hands too.
            serves(&shards.db(proxy, "app").await).await;
            rounds += 1;
        }
        traffic.progress().await;
        if is_past_the_lease {
            break;
        }
        sleep(Duration::from_millis(500)).await;
    }
    assert!(!waiting.is_finished(), "only the catalog releases a hold");

    catalog.restart().await.unwrap();
    assert_eq!(waiting.await.unwrap().unwrap().modified_count, 1);
    let reply = moving.await.unwrap();
    assert!(code(&reply).is_none() || reply.get_str("errmsg").unwrap().contains("catalog"), "{reply}");
    eventually("the move ends", async || db.placement("held").await == [vec![], vec![1], vec![2]]).await;
    let counts: Vec<_> = db.find("held", doc! {}).await.iter().map(|held| number(held, "n")).collect();
    assert_eq!(counts, [rounds, 1]);
    assert_eq!(number(&db.find("plain", doc! {}).await[0], "n"), rounds);
    other.move_key("c", doc! { "k": 0 }, 2).await;
    traffic.verify(&db).await;
    audit::expect(&db, &[]).await;
    eventually("the doctor finds the catalog well", async || {
        !db.admin(doc! { "diagnoseCluster": 1 }).await.to_string().contains("catalog")
    })
    .await;
    tokio::join!(leader.shutdown(), follower.shutdown());
}

async fn reports_what_it_can(proxy: &Proxy, is_separate: bool) {
    let uri = proxy.uri();
    // On a busy machine, a shard may once be too slow to count as up.
    let status = eventually("the other shards show as up", async || {
        let (_, json, complaint) = output(&uri, "status --json").await;
        let shown: serde_json::Value = serde_json::from_str(&json).expect(&complaint);
        assert!(shown["catalogProblem"].is_string() && shown.get("jobs").is_none(), "{shown}");
        let up = shown["shards"].as_array().unwrap().iter().filter(|shard| shard["up"] == true);
        Vec::from_iter(up.map(|shard| &shard["name"])) == ["rs1", "rs2"]
    });
    let (text, doctor, ()) = tokio::join!(output(&uri, "status"), output(&uri, "doctor --json"), status);
    assert!(text.0 == 1 && text.1.contains("app.held") && text.2.contains("incomplete"), "{text:?}");

    let shown: serde_json::Value = serde_json::from_str(&doctor.1).expect(&doctor.2);
    let has = |kind: &str| shown["findings"].as_array().unwrap().iter().any(|own| own["kind"] == kind);
    assert_eq!((doctor.0, has("catalog-down"), has("shard-down")), (3, true, !is_separate), "{shown}");
}

/// Adds one to the counters on rs1.
async fn serves(db: &Db) {
    let mut session = db.client.start_session().await.unwrap();
    let increment = doc! { "$inc": { "n": 1 } };
    // The traffic may change what the transaction has read, and it then starts again.
    let work = async |session: &mut mongodb::ClientSession| {
        assert!(db.collection("c").find_one(doc! { "k": 200 }).session(&mut *session).await?.is_some());
        db.collection("plain").update_one(doc! {}, increment.clone()).session(session).await
    };
    session.start_transaction().and_run2(work).await.unwrap();
    db.collection("held").update_one(doc! { "k": 1 }, increment).await.unwrap();
    // Neither by key nor by `_id`, so its choice of shard is recorded.
    let keyless = db
        .collection("c")
        .update_one(doc! { "single": { "$gte": 0 } }, doc! { "$set": { "seen": true } })
        .await;
    assert_eq!(keyless.unwrap().matched_count, 1);
    let total = db.aggregate("c", &[doc! { "$group": { "_id": null, "n": { "$sum": 1 } } }]).await;
    assert_eq!(number(&total[0], "n"), Traffic::DOCUMENTS);
    db.admin(doc! { "ping": 1 }).await;
    let held = db.reply(doc! { "find": "held", "filter": { "k": 100 }, "maxTimeMS": 50 }).await;
    assert_eq!(code(&held), Some(50), "{held}");
}
