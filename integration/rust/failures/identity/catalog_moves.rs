//! The catalog changes its replica set while clients and jobs go on.

use std::time::Duration;

use bson::doc;
use shardgate::Step;

use super::*;
use crate::harness::{Program, Traffic, connect, run};
use crate::operating::operator::{json, says};

async fn home(db: &Db) -> String {
    db.admin(doc! { "clusterStatus": 1 }).await.get_str("catalog").unwrap().to_owned()
}

async fn start_from(shards: &Shards, set: usize) -> Proxy {
    let mut settings = shards.settings();
    settings.backend = shards.sets[set].uri();
    Proxy::start(settings).await.unwrap()
}

#[test]
fn the_first_set_retires_and_takes_nothing_with_it() {
    run(async {
        let cluster = Cluster::start(&[1, 1, 1]).await;
        let (db, other, shards) = (cluster.db("app").await, cluster.another_proxy().await, &cluster.shards);
        let beside = shards.db(&other, "app").await;
        db.ranged("c", "k", &[100, 200]).await;
        assert_eq!(code(&db.set("chunksize", doc! { "value": 77 }).await), None);
        let mut traffic = Traffic::new(&db).await.resting(Duration::from_millis(20));
        traffic.add_strict_clients(&db).await;
        traffic.add_retrying_clients(&beside);

        db.admin(doc! { "balancerStart": 1 }).await;
        says(&beside, "remove-shard rs0", 0, "The catalog is now on rs1.").await;
        db.admin(doc! { "balancerStop": 1 }).await;
        // The address of a removed shard still leads to the catalog.
        start_from(shards, 0).await.shutdown().await;
        shards.sets[0].members()[0].kill();
        traffic.progress().await;
        beside.move_key("c", doc! { "k": 150 }, 2).await;

        let late = start_from(shards, 2).await;
        let anew = shards.db(&late, "app").await;
        says(&anew, "move-catalog rs9", 1, "the shards are rs1, rs2").await;
        // The second move finds the records that the first has left.
        for set in ["rs2", "rs1"] {
            assert_eq!(json(&anew, &format!("move-catalog {set}")).await["ok"], true);
            anew.admin(doc! { "mergeAllChunksOnShard": db.ns("c"), "shard": "rs2" }).await;
            for db in [&db, &beside, &anew] {
                assert_eq!(home(db).await, set);
                assert_eq!(db.chunks("c").await, anew.chunks("c").await);
                assert_eq!(number(&db.config("settings", doc! { "_id": "chunksize" }).await[0], "value"), 77);
            }
        }
        assert_eq!(db.config("changelog", doc! { "what": "moveCatalog" }).await.len(), 3);

        shards.sets[0].members()[0].restart().await.unwrap();
        await_primary(&shards.sets[0].members()[0]).await;
        db.admin(doc! { "addShard": shards.sets[0].seed() }).await;
        db.move_key("c", doc! { "k": 250 }, 0).await;
        traffic.verify(&db).await;
        says(&db, "check", 0, "").await;
    });
}

#[test]
fn what_is_written_during_a_move_of_the_catalog_arrives_once() {
    run(async {
        let (cluster, db) = start().await;
        let (other, sets) = (cluster.another_proxy().await, &cluster.shards.direct);
        let beside = cluster.shards.db(&other, "app").await;
        let copied = cluster.proxy.stop_at("_shardgate", Step::Before("leave catalog"));
        let moving = db.start(doc! { "moveCatalog": "rs1" });
        copied.reached().await;

        // A second split at the same key would fail.
        let split = beside.start(doc! { "split": db.ns("c"), "middle": { "k": 50 } });
        let balancer = beside.start(doc! { "balancerStart": 1 });
        let setting = tokio::spawn({
            let beside = beside.clone();
            async move { beside.set("chunksize", doc! { "value": 77 }).await }
        });
        let has = async |name, filter| {
            sets[0].database("_shardgate").collection::<Document>(name).count_documents(filter).await.unwrap()
                > 0
        };
        eventually("the old catalog has writes that its copy lacks", async || {
            has("jobs", doc! { "task.split": { "$exists": true }, "finished": null }).await
                && has("settings", doc! { "mode": "full" }).await
        })
        .await;
        insert(&beside, &[2, 102]).await;
        drop(copied);

        for reply in [moving, split, balancer, setting] {
            let reply = reply.await.unwrap();
            assert_eq!(code(&reply), None, "{reply}");
        }
        assert_eq!(home(&beside).await, "rs1");
        assert_eq!(db.admin(doc! { "balancerStatus": 1 }).await.get_str("mode").unwrap(), "full");
        assert_eq!(db.config("settings", doc! { "value": 77 }).await.len(), 1);
        assert_eq!(db.config("changelog", doc! { "what": "split" }).await.len(), 2);
        assert_eq!(all(&db).await, [1, 2, 101, 102]);
    });
}

#[test]
fn a_leader_that_wakes_in_the_middle_of_a_move_of_the_catalog_harms_nothing() {
    run(async {
        let shards = Shards::start(&[1, 1]).await;
        for (round, step) in ["copy catalog", "leave catalog", "use catalog"].into_iter().enumerate() {
            let mut leader = Program::serve(&shards, &[format!("--freeze-at=_shardgate={step}")]).await;
            shards.add_to(&connect(&format!("mongodb://{}/", leader.address)).await).await;
            let (proxy, to) = (start_from(&shards, 1).await, ["rs1", "rs0"][round % 2]);
            let db = shards.db(&proxy, "app").await;
            let (reply, ()) = tokio::join!(db.admin(doc! { "moveCatalog": to }), leader.frozen());
            assert_eq!(reply.get_str("catalog").unwrap(), to);
            db.admin(doc! { "addShardToZone": "rs1", "zone": step }).await;

            leader.process.resume().unwrap();
            let woken = Db::new(leader.address, "app", &shards).await;
            woken.admin(doc! { "addShardToZone": "rs0", "zone": step }).await;
            leader.terminate().await;
            assert_eq!(db.config("shards", doc! { "tags": step }).await.len(), 2);
            proxy.shutdown().await;
        }
    });
}

#[test]
fn a_proxy_that_slept_until_the_old_set_was_gone_finds_the_catalog_through_the_shards() {
    run(async {
        let shards = Shards::start(&[1, 1]).await;
        let proxy = Proxy::start(shards.settings()).await.unwrap();
        let (db, own_set) = (shards.db(&proxy, "app").await, &shards.sets[1]);
        db.admin(doc! { "moveCatalog": own_set.seed() }).await;
        let sleeper = Program::serve(&shards, &[]).await;
        sleeper.process.pause().unwrap();
        db.admin(doc! { "moveCatalog": "rs0" }).await;
        own_set.members()[0].kill();

        sleeper.process.resume().unwrap();
        let woken = Db::new(sleeper.address, "app", &shards).await;
        eventually("it has the new catalog", async || {
            let status = woken.admin(doc! { "clusterStatus": 1, "allowPartialResults": true }).await;
            status.get_str("catalog").unwrap() == "rs0"
        })
        .await;
        woken.shard("c", doc! { "k": 1 }).await;
        assert!(db.listing("c").await.is_some());
    });
}

#[test]
fn neither_a_copy_nor_the_past_of_a_former_home_is_taken_for_the_catalog() {
    run(async {
        let (Cluster { proxy, shards }, db) = start().await;
        let before = Backup::of(&shards.sets[0].members()[0]).await;
        db.admin(doc! { "moveCatalog": "rs1" }).await;
        let copy = Backup::of(&shards.sets[0].members()[0]).await.restore_elsewhere("rs0").await;
        let mut staging = settings_for("rs0", copy.address());
        assert_says(&refused_start(&staging).await, "If it is a copy");
        staging.catalog = Some(staging.backend.clone());
        assert_says(&refused_start(&staging).await, "is a copy of");

        await_counting_on(&shards, 1).await;
        proxy.shutdown().await;
        before.restore(&shards.sets[0].members()[0]).await;
        await_primary(&shards.sets[0].members()[0]).await;
        let (recovery, mut settings) =
            (Recovery { accept_loss: true, ..Recovery::default() }, shards.settings());
        assert_says(&refused_start(&settings).await, "from the past");
        assert_says(&refused_recovery(&recovery, &settings).await, "has since moved to rs1");
        settings.backend = shards.sets[1].uri();
        recovery.run(&settings).await.unwrap();
        let proxy = start_from(&shards, 0).await;
        let db = shards.db(&proxy, "app").await;
        assert_eq!((all(&db).await, home(&db).await), (vec![1, 101], "rs1".to_owned()));
        db.admin(doc! { "moveCatalog": "rs0" }).await;
        assert_eq!(db.owners("c").await, [0, 1]);
    });
}
