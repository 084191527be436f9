//! A proxy that dies, and primaries that step down, at each step of a commit.
//!
//! One commit stands at each step, on a collection of its own, and one fault then hits them all.

use std::net::SocketAddr;

use bson::doc;
use futures_util::future::join_all;
use shardgate::{Proxy, Step};

use super::{KEYS, add, adding, await_empty_ledgers, counters, spread, write_once};
use crate::harness::socket::{body, message};
use crate::harness::{Cluster, Db, Program, Shards, Socket, Transaction, run};

/// Each step, and whether the commit has been decided by then.
const STEPS: [(&str, bool); 6] = [
    ("read writes", false),
    ("store intent", false),
    ("write marker", false),
    ("commit decider", false),
    ("commit participant", true),
    ("forget", true),
];

fn database(kind: &str, step: &str) -> String {
    format!("{kind}_{}", step.replace(' ', "_"))
}

fn freezing(database: &str, step: &str) -> String {
    format!("--freeze-at={database}.c={step}")
}

async fn fixtures(cluster: &Cluster, names: impl Iterator<Item = String>) -> Vec<Db> {
    join_all(names.map(async |name| spread(cluster.db(&name).await, cluster.shards.sets.len()).await)).await
}

/// Sends a commit to a proxy that won't answer it.
async fn doomed(address: SocketAddr, db: &Db, shards: &Shards) -> (Transaction, Socket) {
    let db = Db::new(address, &db.name, shards).await;
    let (transaction, mut socket) = (adding(&db, &KEYS[..shards.sets.len()]).await, db.socket().await);
    socket.send(&message(0, &[body("admin", transaction.ending("commitTransaction"))])).await;
    (transaction, socket)
}

/// Adds 10 to each document, and checks that each then also has the transaction's 1, or that none has.
async fn verify(db: &Db, shards: usize, has_committed: bool) {
    for key in &KEYS[..shards] {
        assert!(write_once(db, add(*key, 10)).await);
    }
    assert_eq!(counters(db).await, vec![10 + i64::from(has_committed); shards], "{}", db.name);
}

#[test]
fn a_commit_is_whole_or_absent_after_its_proxy_is_killed_at_each_step() {
    run(async {
        // A transaction that has stored no intent keeps its locks until this limit, as behind mongos.
        let limit = ["--setParameter", "transactionLifetimeLimitSeconds=24"];
        let cluster = Cluster::on(Shards::start_with(&[1, 1, 1], &limit).await, |_| {}).await;
        // A client that has died too never asks for the outcome.
        let cases =
            Vec::from_iter(["asked", "unasked"].into_iter().flat_map(|kind| STEPS.map(|own| (kind, own))));
        let dbs = fixtures(&cluster, cases.iter().map(|(kind, (step, _))| database(kind, step))).await;
        let flags =
            Vec::from_iter(cases.iter().zip(&dbs).map(|((_, (step, _)), db)| freezing(&db.name, step)));
        let mut victim = Program::serve(&cluster.shards, &flags).await;
        let commits = join_all(dbs.iter().map(|db| doomed(victim.address, db, &cluster.shards))).await;
        victim.frozen().await;
        drop(victim);
        join_all(cases.iter().zip(&dbs).zip(&commits).map(
            async |(((kind, (_, is_decided)), db), (transaction, _))| {
                if *kind == "asked" {
                    assert_eq!(transaction.outcome(db).await, *is_decided, "{}", db.name);
                    assert_eq!(counters(db).await, [i64::from(*is_decided); 3], "{}", db.name);
                }
                verify(db, 3, *is_decided).await;
            },
        ))
        .await;
        await_empty_ledgers(&cluster.shards).await;
    });
}

#[test]
fn a_commit_is_whole_after_its_proxy_is_killed_at_each_step_of_a_redo() {
    run(async {
        let (cluster, steps) = (Cluster::start(&[1, 1]).await, ["redo", "commit redo"]);
        let mut dbs = fixtures(&cluster, steps.iter().map(|step| database("redone", step))).await;
        let Cluster { proxy, shards } = cluster;
        proxy.shutdown().await;
        let flags = Vec::from_iter(dbs.iter().map(|db| freezing(&db.name, "commit participant")));
        let mut victim = Program::serve(&shards, &flags).await;
        let commits = join_all(dbs.iter().map(|db| doomed(victim.address, db, &shards))).await;
        victim.frozen().await;
        drop(victim);
        shards.sets[1].members()[0].restart().await.unwrap();

        let flags = Vec::from_iter(dbs.iter().zip(steps).map(|(db, step)| freezing(&db.name, step)));
        Program::serve(&shards, &flags).await.frozen().await;
        let proxy = Proxy::start(shards.settings()).await.unwrap();
        for (db, (transaction, _)) in dbs.iter_mut().zip(commits) {
            *db = shards.db(&proxy, &db.name).await;
            verify(db, 2, true).await;
            assert!(transaction.outcome(db).await);
        }
        await_empty_ledgers(&shards).await;
    });
}

#[test]
fn a_commit_is_whole_or_absent_after_each_of_its_shards_steps_down_at_each_step() {
    run(async {
        let cluster = Cluster::start(&[2, 2, 2]).await;
        let dbs = fixtures(&cluster, STEPS.iter().map(|(step, _)| database("at", step))).await;
        for set in &cluster.shards.sets {
            let stop_at = |(db, (step, _)): (&Db, (&'static str, bool))| {
                cluster.proxy.stop_at(&db.ns("c"), Step::Before(step))
            };
            let stops = Vec::from_iter(dbs.iter().zip(STEPS).map(stop_at));
            let transactions = join_all(dbs.iter().map(|db| adding(db, &KEYS))).await;
            let commits = join_all(dbs.iter().zip(&transactions).map(|(db, own)| own.outcome(db)));
            // These wait for the transactions' locks, and so are the first to find them gone.
            let writes =
                join_all(dbs.iter().map(|db| join_all(KEYS.map(|key| write_once(db, add(key, 10))))));
            let fault = async {
                join_all(stops.iter().map(|stop| stop.reached())).await;
                set.step_down().await.unwrap();
                drop(stops);
            };
            let (outcomes, written, ()) = tokio::join!(commits, writes, fault);
            for (((db, (_, is_decided)), has_committed), written) in
                dbs.iter().zip(STEPS).zip(outcomes).zip(written)
            {
                assert!(has_committed || !is_decided, "{}", db.name);
                for (found, is_known) in counters(db).await.into_iter().zip(written) {
                    let rest = found - i64::from(has_committed);
                    assert!(
                        rest == 10 || (rest == 0 && !is_known),
                        "{} has {found} after {}",
                        db.name,
                        set.name()
                    );
                }
                db.collection("c").update_many(doc! {}, doc! { "$set": { "n": 0 } }).await.unwrap();
            }
        }
        await_empty_ledgers(&cluster.shards).await;
    });
}
