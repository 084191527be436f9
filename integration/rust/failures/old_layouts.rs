//! An old layout outlasts its leader and a primary, and says when it has outlasted the oplog.

use std::time::Duration;

use bson::{Document, doc};
use futures_util::future::join_all;
use shardgate::{Proxy, Step};

use crate::harness::{Cluster, Db, Program, Shards, Traffic, code, connect, eventually, run};
use crate::moving::long_copies::{SHORT_OPLOG, add_megabytes, cluster_with, oplog_end};
use crate::schema::undo::{await_problem, keep, key, undo};

/// The first three are in the renames that set the original aside.
const WHILE_KEEPING: [&str; 5] = ["rename", "rename the rest", "record", "end the swap", "follow"];
const WHILE_UNDOING: [&str; 5] = ["resume", "conclude", "switch", "rename the rest", "end the swap"];

async fn under_writers(db: Db) -> (Db, Traffic) {
    db.admin(doc! { "enableSharding": &db.name, "primaryShard": "rs0" }).await;
    db.shard("c", doc! { "k": "hashed" }).await;
    let mut traffic = Traffic::new(&db).await.resting(Duration::from_millis(200));
    traffic.add_retrying_clients(&db);
    (db, traffic)
}

fn by_id(db: &Db) -> Document {
    keep(db, doc! { "_id": "hashed" })
}

async fn verify(db: &Db, traffic: Traffic) {
    assert_eq!(key(db).await, doc! { "k": "hashed" }, "{}", db.name);
    traffic.verify(db).await;
    assert_eq!([db.names_on(0).await, db.names_on(1).await], [["c"], ["c"]], "{}", db.name);
}

#[test]
fn another_proxy_goes_on_from_each_step_of_keeping_and_of_undoing() {
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let (heir, Cluster { proxy: leader, shards }) = (cluster.another_proxy().await, cluster);
        let steps =
            WHILE_KEEPING.map(|step| (false, step)).into_iter().chain(WHILE_UNDOING.map(|step| (true, step)));
        let cases = join_all(steps.enumerate().map(async |(number, (is_undoing, step))| {
            let (db, mut traffic) = under_writers(shards.db(&heir, &format!("app{number}")).await).await;
            if is_undoing {
                db.admin(by_id(&db)).await;
                traffic.progress().await;
            }
            let stop = leader.stop_at(&db.ns("c"), Step::Before(step));
            let job = db.start(if is_undoing { undo(&db) } else { by_id(&db) });
            stop.reached().await;
            (db, traffic, job, is_undoing, stop)
        }))
        .await;
        drop(leader);
        join_all(cases.into_iter().map(async |(db, mut traffic, job, is_undoing, _stop)| {
            let reply = job.await.unwrap();
            assert_eq!(code(&reply), None, "{}: {reply}", db.name);
            if !is_undoing {
                assert_eq!(key(&db).await, doc! { "_id": "hashed" });
                traffic.progress().await;
                db.admin(undo(&db)).await;
            }
            verify(&db, traffic).await;
        }))
        .await;
    });
}

#[test]
#[ignore = "waits for leases and a quarantine, so `make test-long` runs it"]
fn a_leader_paused_in_the_swap_or_while_following_harms_nothing_when_it_wakes() {
    run(async {
        let shards = Shards::start(&[1, 1]).await;
        let steps = Vec::from_iter(WHILE_KEEPING.iter().enumerate());
        let flags =
            Vec::from_iter(steps.iter().map(|(number, step)| format!("--freeze-at=app{number}.c={step}")));
        let mut leader = Program::serve(&shards, &flags).await;
        shards.add_to(&connect(&format!("mongodb://{}/", leader.address)).await).await;
        let heir = Proxy::start(shards.settings()).await.unwrap();
        let prepare = async |number| under_writers(shards.db(&heir, &format!("app{number}")).await).await;
        let mut cases = join_all((0..steps.len()).map(prepare)).await;
        let jobs = Vec::from_iter(cases.iter().map(|(db, _)| db.start(by_id(db))));
        leader.frozen().await;
        for (job, (_, traffic)) in jobs.into_iter().zip(&mut cases) {
            assert_eq!(code(&job.await.unwrap()), None);
            traffic.progress().await;
        }
        let (first, _) = &cases[0];
        assert!(first.admin_reply(undo(first)).await.get_str("errmsg").unwrap().contains("frozen proxy"));

        leader.process.resume().unwrap();
        join_all(cases.into_iter().map(async |(db, traffic)| {
            db.admin(undo(&db)).await;
            verify(&db, traffic).await;
        }))
        .await;
    });
}

#[test]
#[ignore = "waits for an election, so `make test-long` runs it"]
fn an_old_layout_outlasts_the_primary_that_has_the_catalog_and_its_checkpoint() {
    run(async {
        let cluster = Cluster::start(&[3, 1]).await;
        let (db, mut traffic) = under_writers(cluster.db("app").await).await;
        db.admin(by_id(&db)).await;
        traffic.progress().await;
        cluster.shards.sets[0].primary().await.unwrap().kill();
        cluster.shards.sets[0].primary().await.unwrap();
        traffic.progress().await;
        db.admin(undo(&db)).await;
        verify(&db, traffic).await;
    });
}

#[test]
#[ignore = "waits for a shard that is down, so `make test-long` runs it"]
fn an_undo_fails_before_its_swap_if_a_shard_with_an_empty_part_is_down() {
    run(async {
        let cluster = Cluster::start_with(&[1, 1], |settings| settings.failover_wait_ms = 2000).await;
        let db = cluster.db("app").await;
        db.ranged("c", "k", &[0]).await;
        db.move_key("c", doc! { "k": 0 }, 0).await;
        let mut command = by_id(&db);
        command.insert("shardDistribution", [doc! { "shard": "rs0" }].to_vec());
        db.admin(command).await;
        let member = &cluster.shards.sets[1].members()[0];
        member.kill();
        assert!(db.admin_reply(undo(&db)).await.get_str("errmsg").unwrap().contains("keeps its key"));
        db.insert("c", [doc! { "_id": 1, "k": 1 }]).await;

        member.restart().await.unwrap();
        eventually("the undo succeeds", async || code(&db.admin_reply(undo(&db)).await).is_none()).await;
        assert_eq!((key(&db).await, db.find("c", doc! {}).await.len()), (doc! { "k": 1 }, 1));
    });
}

#[test]
#[ignore = "turns an oplog over, so `make test-long` runs it"]
fn an_old_layout_that_has_fallen_off_the_oplog_never_comes_back() {
    run(async {
        let cluster = cluster_with(&[1], &SHORT_OPLOG).await;
        let db = cluster.db("app").await;
        db.shard("c", doc! { "k": 1 }).await;
        db.admin(by_id(&db)).await;
        db.insert("c", [doc! { "_id": 1, "k": [1] }, doc! { "_id": 2, "k": 2 }]).await;
        await_problem(&db, "_id 1").await;
        let stuck = oplog_end(&cluster, -1).await;
        while oplog_end(&cluster, 1).await <= stuck {
            add_megabytes(&db, "other", 22).await;
        }
        db.collection("c").delete_one(doc! { "_id": 1 }).await.unwrap();
        assert!(db.admin_reply(undo(&db)).await.get_str("errmsg").unwrap().contains("can never catch up"));
        await_problem(&db, "--release").await;
        db.admin(doc! { "releaseOldLayout": "app.c" }).await;
        eventually("the old layout is gone", async || db.names_on(0).await == ["c", "other"]).await;
        assert_eq!(db.find("c", doc! {}).await, [doc! { "_id": 2, "k": 2 }]);
    });
}
