//! Shards that are slow, unleased, lagging or dead, as the doctor, the log and the page show them.

use std::time::Duration;

use bson::oid::ObjectId;
use bson::{DateTime, Document, Timestamp, doc};
use shardgate::dev::ReplicaSet;
use tempfile::NamedTempFile;

use super::advance_cluster_time;
use super::http::{get, metrics};
use crate::harness::{Cluster, Db, Program, Shards, Socket, eventually, rows, run};
use crate::operating::operator::says;
use crate::queries::lagging_reads::Secondary;

const TEST_COMMANDS: [&str; 2] = ["--setParameter", "enableTestCommands=1"];

/// The findings about the whole cluster, each as its kind, its problem and its evidence.
async fn findings(db: &Db) -> Vec<String> {
    let all = rows(&db.admin(doc! { "diagnoseCluster": 1 }).await, "findings");
    let text =
        |own: &Document| ["kind", "problem", "evidence"].map(|field| own.get_str(field).unwrap()).join(" ");
    all.iter().map(text).filter(|own| !own.starts_with("balancer-stopped")).collect()
}

/// Waits until the doctor has one finding for each of these beginnings, and no other.
async fn await_findings(db: &Db, expected: &[&str]) {
    eventually(&format!("the doctor finds {expected:?}"), async || {
        let found = findings(db).await;
        found.len() == expected.len() && found.iter().zip(expected).all(|(own, start)| own.starts_with(start))
    })
    .await;
}

/// Makes rs1 delay or fail commands. Without `data` it stops that.
async fn spoil(cluster: &Cluster, data: Option<Document>) {
    let mode = if data.is_some() { "alwaysOn" } else { "off" };
    let command =
        doc! { "configureFailPoint": "failCommand", "mode": mode, "data": data.unwrap_or_default() };
    cluster.shards.direct[1].database("admin").run_command(command).await.unwrap();
}

fn delay(command: &str, ms: i32) -> Option<Document> {
    Some(doc! { "failCommands": [command], "blockConnection": true, "blockTimeMS": ms })
}

#[test]
fn a_shard_is_named_as_it_slows_loses_its_lease_and_dies() {
    run(async {
        let shards = Shards::start_with(&[1, 1], &TEST_COMMANDS).await;
        let cluster = Cluster::on(shards, |own| own.http = Some(([127, 0, 0, 1], 0).into())).await;
        let db = cluster.db("app").await;
        db.ranged("c", "k", &[10]).await;
        a_slow_query_is_logged_with_its_shard_and_raises_no_alarm(&cluster, &db).await;
        a_revoked_lease_is_named_while_its_proxy_is_connected(&cluster, &db).await;
        db.ok(doc! { "drop": "c" }).await;

        spoil(&cluster, delay("find", 2000)).await;
        says(&db, "doctor", 3, "slow-shard\n  The shard rs1 is slow").await;

        spoil(&cluster, Some(doc! { "failCommands": ["find"], "errorCode": 2 })).await;
        eventually("the lease has lapsed", async || {
            metrics(&cluster.proxy).await["lease_seconds{shard=rs1}"] == 0.0
        })
        .await;
        await_findings(&db, &["lease-lost The shard rs1 has a primary"]).await;

        spoil(&cluster, None).await;
        the_page_shows_an_outage_at_once(&cluster).await;
    });
}

async fn a_slow_query_is_logged_with_its_shard_and_raises_no_alarm(cluster: &Cluster, db: &Db) {
    let log = NamedTempFile::new().unwrap();
    let flags = ["--log-format=json", "--slow-ms=1000", "--drain-ms=0"].map(str::to_owned);
    let mut program = Program::serve_logging(&cluster.shards, &flags, log.reopen().unwrap()).await;
    spoil(cluster, delay("distinct", 1500)).await;
    let (mut other, mut own) = (Socket::connect(program.address).await, db.socket().await);
    let distinct = doc! { "distinct": "c", "key": "k" };
    let (_, _, found) =
        tokio::join!(other.ok("app", distinct.clone()), own.ok("app", distinct), findings(db));
    assert!(found.is_empty(), "{found:#?}");
    program.terminate().await;

    let log = std::fs::read_to_string(&log).unwrap();
    let mut lines = log.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let slow = lines.find(|line| line["command"] == "distinct").expect(&log);
    assert!(slow["shard"] == "rs1" && slow["shard_ms"].as_u64() >= Some(1400), "{slow}");
}

async fn a_revoked_lease_is_named_while_its_proxy_is_connected(cluster: &Cluster, db: &Db) {
    let name = "shardgate-frozen-1";
    let mut frozen = Socket::connect(cluster.shards.sets[1].members()[0].address()).await;
    let client = doc! {
        "application": { "name": name }, "driver": { "name": "test", "version": "1" }, "os": { "type": "any" },
    };
    frozen.ok("admin", doc! { "hello": 1, "client": client }).await;
    let gate = cluster.shards.direct[1].database("_shardgate").collection::<Document>("gate");
    let revocation = doc! { "id": ObjectId::new(), "expelled": Timestamp { time: 1, increment: 1 } };
    gate.update_one(doc! {}, doc! { "$set": { format!("struck.{name}"): revocation } }).await.unwrap();
    await_findings(db, &["lease-revoked A silent proxy has lost its lease on the shard rs1"]).await;
    drop(frozen);
    await_findings(db, &[]).await;
    gate.update_one(doc! {}, doc! { "$unset": { "struck": 1 } }).await.unwrap();
}

async fn the_page_shows_an_outage_at_once(cluster: &Cluster) {
    let page = async || get(&cluster.proxy, "/", "Host: localhost\r\n").await.1;
    eventually("all is clear", async || page().await.contains("All clear")).await;
    cluster.shards.sets[1].members()[0].kill();
    eventually("the death is noticed", async || {
        metrics(&cluster.proxy).await["shard_has_primary{shard=rs1}"] == 0.0
    })
    .await;
    let shown = page().await;
    assert!(shown.contains("shard-down") && !shown.contains("All clear"), "{shown}");

    cluster.shards.sets[0].members()[0].kill();
    let shown = page().await;
    assert!(shown.contains("catalog-down") && !shown.contains("The balancer is"), "{shown}");
}

#[test]
fn a_member_is_named_for_its_clock_its_lag_and_its_death() {
    run(async {
        let set = ReplicaSet::start_relayed("rs0", 2, &TEST_COMMANDS).await.unwrap();
        let shards = Shards::of(vec![set]).await;
        let mut secondary = Secondary::of(&shards, 0).await;
        let cluster = Cluster::on(shards, |_| {}).await;
        let (db, set) = (cluster.db("app").await, &cluster.shards.sets[0]);
        await_findings(&db, &[]).await;

        let primary = set.primary().await.unwrap().address();
        let at = set.members().iter().position(|member| member.address() != primary).unwrap();
        let member = format!("member {} of the shard rs0", set.relays()[at].address());
        set.relays()[at].edit_replies(|reply| {
            if let Ok(time) = reply.get_datetime_mut("localTime") {
                *time = DateTime::from_system_time(time.to_system_time() - Duration::from_secs(90));
            }
        });
        let clock = format!("clock-off The clock of the {member} is off. It is 90 s behind");
        await_findings(&db, &[&clock]).await;

        secondary.stall().await;
        // Lag is measured in cluster time, so a leap saves waiting for it.
        advance_cluster_time(primary, 30).await;
        await_findings(&db, &[&format!("lagging-member The {member} lags"), &clock]).await;

        set.members()[at].kill();
        await_findings(&db, &[&format!("member-down The {member} serves nothing")]).await;
    });
}
