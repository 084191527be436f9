//! What an operator sees of commits on several shards, and of what is in their way.

use bson::{DateTime, Document, doc};
use serde_json::json;
use shardgate::{Proxy, Step, Stop};
use tokio::task::JoinHandle;

use super::advance_cluster_time;
use super::http::{get, metrics};
use crate::harness::{Cluster, Db, eventually, rows, run};
use crate::operating::operator::{json, output, says};

/// A name that must reach the page as text.
const NAME: &str = "<i>accounts";

/// Each of three shards has the accounts from ten times its number on.
async fn bank() -> (Cluster, Db) {
    let cluster = Cluster::start_with(&[1, 1, 1], |own| own.http = Some(([127, 0, 0, 1], 0).into())).await;
    let db = cluster.db("bank").await;
    db.ranged(NAME, "_id", &[10, 20]).await;
    db.insert(NAME, [0, 10, 11, 20].map(|id| doc! { "_id": id, "n": 0 })).await;
    db.await_settled(NAME).await;
    (cluster, db)
}

/// Sets `n` to 1 in the accounts, deletes the `closed` one, and commits up to the step. The first account's shard
/// decides.
async fn commit_until(
    proxy: &Proxy,
    db: &Db,
    step: &'static str,
    ids: [i32; 2],
    closed: Option<i32>,
) -> (Stop, JoinHandle<()>) {
    let (accounts, mut session) = (db.collection(NAME), db.client.start_session().await.unwrap());
    session.start_transaction().await.unwrap();
    for id in ids {
        accounts
            .update_one(doc! { "_id": id }, doc! { "$set": { "n": 1 } })
            .session(&mut session)
            .await
            .unwrap();
    }
    if let Some(id) = closed {
        accounts.delete_one(doc! { "_id": id }).session(&mut session).await.unwrap();
    }
    let stop = proxy.stop_at(&db.ns(NAME), Step::Before(step));
    let commit = tokio::spawn(async move { session.commit_transaction().await.unwrap() });
    stop.reached().await;
    (stop, commit)
}

async fn finding(db: &Db, kind: &str) -> Option<String> {
    let all = rows(&db.admin(doc! { "diagnoseCluster": 1 }).await, "findings");
    all.iter().find(|own| own.get_str("kind").unwrap() == kind).map(Document::to_string)
}

async fn await_doubt(proxy: &Proxy, shard: &str, seconds: f64) {
    let name = format!("commit_doubt_seconds{{shard={shard}}}");
    eventually("the doubt has lasted", async || metrics(proxy).await[&name] >= seconds).await;
}

async fn await_no_doubt(db: &Db) {
    let ask = doc! { "clusterStatus": 1, "commitsOnly": true };
    eventually("no doubt is left", async || rows(&db.admin(ask.clone()).await, "commitsInDoubt").is_empty())
        .await;
}

#[test]
fn a_commit_whose_deciding_shard_is_down_is_shown_until_it_has_finished() {
    run(async {
        let (cluster, db) = bank().await;
        let (proxy, decider) = (&cluster.proxy, &cluster.shards.sets[2].members()[0]);
        let (stop, commit) = commit_until(proxy, &db, "commit participant", [20, 10], None).await;
        decider.kill();
        await_doubt(proxy, "rs1", 6.0).await;

        let mut doubts = json(&db, "status").await["commitsInDoubt"].take();
        assert!(doubts[0]["seconds"].take().as_u64() >= Some(6));
        let expected = json!({
            "shard": "rs1", "commits": 1, "namespaces": [db.ns(NAME)], "seconds": null, "decidingShard": "rs2",
            "waitsFor": "rs2",
        });
        assert_eq!(doubts, json!([expected]));
        says(&db, "status", 0, "Commits in doubt").await;
        says(&db, "doctor", 3, "the deciding shard is rs2. Collections: bank.<i>accounts.\n  Cure: Bring back a majority of the members of rs2").await;
        let (series, (_, page)) = (metrics(proxy).await, get(proxy, "/", "Host: localhost\r\n").await);
        assert_eq!(
            (series["commits_in_doubt{shard=rs0}"], series["commits_in_doubt{shard=rs1}"]),
            (0.0, 1.0)
        );
        let shown = page.split_once("Commits in doubt").unwrap().1;
        assert!(shown.contains("<td>bank.&lt;i&gt;accounts</td>") && !page.contains(NAME), "{page}");

        decider.restart().await.unwrap();
        await_no_doubt(&db).await;
        assert_eq!(db.find(NAME, doc! { "n": 1 }).await.len(), 2);
        assert_eq!(finding(&db, "commit-in-doubt").await, None);
        drop(stop);
        commit.await.unwrap();
    });
}

#[test]
fn a_commit_is_shown_while_its_other_shard_or_the_catalog_is_down() {
    run(async {
        let (cluster, db) = bank().await;
        for down in [1, 0] {
            db.collection(NAME).update_many(doc! {}, doc! { "$set": { "n": 0 } }).await.unwrap();
            let (stop, commit) = commit_until(&cluster.proxy, &db, "commit participant", [0, 10], None).await;
            let member = &cluster.shards.sets[down].members()[0];
            member.kill();
            await_doubt(&cluster.proxy, "rs1", 6.0).await;
            let row = first_row(&output(&cluster.proxy.uri(), "status").await.1);
            assert_eq!([&row[0], &row[1], &row[4], &row[5]], ["rs1", "1", "rs0", &format!("rs{down}")]);

            member.restart().await.unwrap();
            await_no_doubt(&db).await;
            drop(stop);
            commit.await.unwrap();
            assert_eq!(db.find(NAME, doc! { "n": 1 }).await.len(), 2);
        }
    });
}

/// The cells of the first row in the table of commits in doubt.
fn first_row(status: &str) -> Vec<String> {
    let row = status.lines().skip_while(|line| !line.contains("Commits in doubt")).nth(2).expect(status);
    row.split(['│', '┆']).skip(1).map(|cell| cell.trim().to_owned()).collect()
}

#[test]
fn a_transaction_that_lacks_writes_is_loud_until_its_versions_are_discarded() {
    run(async {
        let (cluster, db) = bank().await;
        let (stop, commit) = commit_until(&cluster.proxy, &db, "commit participant", [0, 10], Some(11)).await;
        cluster.shards.direct[1].database("admin").run_command(doc! { "killAllSessions": [] }).await.ok();
        let there = db.direct(1).collection::<Document>(NAME);
        there.update_many(doc! {}, doc! { "$set": { "n": 7 } }).await.unwrap();
        drop(stop);
        commit.await.unwrap();

        assert_eq!(metrics(&cluster.proxy).await["commit_recoveries_total{outcome=conflicted}"], 1.0);
        let loud = "A COMMITTED TRANSACTION LACKS SOME OF ITS WRITES";
        says(&db, "status", 0, &format!("bank.{NAME} has 2 saved documents. {loud}")).await;
        says(&db, "doctor", 3, &format!("bank.{NAME}: partial-transaction\n  {loud}")).await;
        says(&db, "check", 3, "lacks the write of a committed transaction").await;
        says(&db, "check --repair", 3, "a committed transaction deleted it").await;
        says(&db, "saved", 0, "// A committed transaction wrote this version").await;
        says(&db, "saved", 0, "// A committed transaction deleted this document").await;
        assert_eq!(finding(&db, "saved-documents").await, None);

        for saved in json(&db, "saved").await["saved"].as_array().unwrap() {
            says(&db, &format!("saved --discard {}", saved["id"].as_str().unwrap()), 0, "Discarded 1").await;
        }
        assert_eq!(finding(&db, "partial-transaction").await, None);
    });
}

#[test]
fn a_write_that_a_redo_has_replaced_is_not_called_a_partial_transaction() {
    run(async {
        let (cluster, db) = bank().await;
        let (stop, commit) = commit_until(&cluster.proxy, &db, "commit participant", [0, 10], None).await;
        let (redo, member) =
            (cluster.proxy.stop_at(&db.ns(NAME), Step::Before("redo")), &cluster.shards.sets[1].members()[0]);
        member.kill();
        member.restart().await.unwrap();
        redo.reached().await;
        let there = db.direct(1).collection::<Document>(NAME);
        there.update_one(doc! { "_id": 10 }, doc! { "$set": { "n": 7 } }).await.unwrap();
        drop((redo, stop));
        commit.await.unwrap();

        assert_eq!(db.find(NAME, doc! { "n": 1 }).await.len(), 2);
        says(&db, "status", 0, "has 1 saved document. The recovery of a committed transaction replaced")
            .await;
        says(&db, "doctor", 3, &format!("bank.{NAME}: overwritten-writes")).await;
        says(&db, "saved", 0, "// A write that no proxy acknowledged").await;
        assert_eq!(metrics(&cluster.proxy).await["commit_recoveries_total{outcome=conflicted}"], 0.0);
    });
}

#[test]
fn a_short_lifetime_limit_and_a_clock_that_is_ahead_are_named() {
    run(async {
        let (cluster, db) = bank().await;
        let (proxy, limit) = (&cluster.proxy, "short-transaction-limit");
        assert_eq!((finding(&db, limit).await, finding(&db, "clock-skew").await), (None, None));
        for (seconds, words) in
            [(10, "only 2 s to write on both that and rs1"), (8, "No transaction that begins")]
        {
            let set = doc! { "setParameter": 1, "transactionLifetimeLimitSeconds": seconds };
            cluster.shards.direct[1].database("admin").run_command(set).await.unwrap();
            eventually(words, async || finding(&db, limit).await.is_some_and(|own| own.contains(words)))
                .await;
        }

        advance_cluster_time(cluster.shards.sets[2].members()[0].address(), 3600).await;
        eventually("it is noticed", async || metrics(proxy).await["shard_clock_skewed{shard=rs2}"] == 1.0)
            .await;
        assert_eq!(metrics(proxy).await["shard_clock_skewed{shard=rs1}"], 0.0);
        says(&db, "doctor", 3, "clock-skew\n  The clock of the shard rs2 is too far ahead.").await;
        says(&db, "status", 0, "rs2: the cluster time of the shard rs2 is").await;
        assert!(get(proxy, "/", "Host: localhost\r\n").await.1.contains(">clock ahead<"));
    });
}

#[test]
fn a_participant_is_named_if_its_version_aborts_transactions_under_cache_pressure() {
    run(async {
        let ((cluster, db), kind) = (bank().await, "cache-pressure-aborts");
        assert_eq!(finding(&db, kind).await, None);
        let (stop, commit) = commit_until(&cluster.proxy, &db, "commit participant", [0, 10], None).await;
        drop(stop);
        commit.await.unwrap();
        let set = async |period| {
            let set = doc! { "setParameter": 1, "cachePressureQueryPeriodMilliseconds": period };
            cluster.shards.direct[1].database("admin").run_command(set).await.is_ok()
        };
        if set(500).await {
            eventually("it is named", async || {
                finding(&db, kind).await.is_some_and(|own| own.contains("rs1"))
            })
            .await;
            assert!(set(0).await);
        }
        assert_eq!(finding(&db, kind).await, None);
    });
}

#[test]
fn older_proxies_are_listed_while_they_keep_the_old_format() {
    run(async {
        let Cluster { proxy, shards } = Cluster::start(&[1, 1]).await;
        proxy.shutdown().await;
        let catalog = |name| shards.direct[0].database("_shardgate").collection::<Document>(name);
        for name in ["routing", "version"] {
            catalog(name).update_one(doc! {}, doc! { "$set": { "format": 1 } }).await.unwrap();
        }
        let proxies = [
            doc! { "_id": "older:1", "ping": DateTime::MAX },
            doc! { "_id": "gone:1", "ping": DateTime::from_millis(0) },
        ];
        catalog("mongos").insert_many(proxies).await.unwrap();
        let proxy = Proxy::start(shards.settings()).await.unwrap();
        let db = shards.db(&proxy, "app").await;
        assert_eq!(json(&db, "status").await["olderProxies"], json!(["older:1"]));
        says(&db, "status", 0, "older proxies are upgraded or stopped: older:1.").await;
        says(&db, "doctor", 3, "These keep the catalog at format 1: older:1.").await;

        catalog("mongos").delete_one(doc! { "_id": "older:1" }).await.unwrap();
        assert_eq!(json(&db, "status").await["olderProxies"], json!([]));
        assert_eq!(finding(&db, "older-proxies").await, None);
    });
}
