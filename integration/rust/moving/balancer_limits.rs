//! What holds the balancer back: its rate, its switch, its window and replication lag.

use bson::{Document, doc};
use shardgate::Proxy;

use crate::harness::{Cluster, Db, Shards, code, eventually, number, rows, run};
use crate::queries::lagging_reads::Secondary;

async fn running_moves(db: &Db) -> Vec<Document> {
    rows(&db.admin(doc! { "currentOp": 1, "command.moveChunk": db.ns("c") }).await, "inprog")
}

/// From so many hours from now, for two hours.
fn window(hours: i64) -> Document {
    let at = |hours| (chrono::Local::now() + chrono::TimeDelta::hours(hours)).format("%H:%M").to_string();
    doc! { "activeWindow": { "start": at(hours), "stop": at(hours + 2) } }
}

#[test]
fn disjoint_pairs_move_at_once_under_one_rate_until_stopped_or_out_of_the_window() {
    run(async {
        let cluster = Cluster::start(&[1, 1, 1, 1]).await;
        let db = cluster.db("limits").await;
        db.ranged("c", "k", &[3600]).await;
        db.fill("c", 0..7200).await;
        for (id, wrong) in [
            ("chunksize", doc! { "value": 0 }),
            ("chunksize", doc! { "value": 2000 }),
            ("chunkSize", doc! { "value": 8 }),
            ("balancer", doc! { "activeWindow": { "start": "25:00", "stop": "06:00" } }),
            ("balancer", doc! { "activeWindow": { "start": "23:00" } }),
            ("balancer", doc! { "activeWindow": "23:00-06:00" }),
            ("balancer", doc! { "maxBytesPerSecond": -1 }),
        ] {
            assert_eq!(code(&db.set(id, wrong.clone()).await), Some(121), "{wrong}");
        }
        assert_eq!(code(&db.set("chunksize", doc! { "value": 1 }).await), None);
        db.set("balancer", doc! { "maxBytesPerSecond": 100 }).await;
        db.admin(doc! { "balancerStart": 1 }).await;
        eventually("two moves copy side by side", async || {
            running_moves(&db).await.iter().filter(|job| number(job, "bytesCopied") > 0).count() == 2
        })
        .await;
        let coordinators = db.config("migrationCoordinators", doc! { "nss": db.ns("c") }).await;
        let ends = coordinators
            .iter()
            .flat_map(|one| ["donorShardId", "recipientShardId"].map(|end| one.get_str(end).unwrap()));
        assert_eq!(ends.collect::<std::collections::BTreeSet<_>>().len(), 4, "{coordinators:?}");

        db.admin(doc! { "balancerStop": 1 }).await;
        assert_eq!(running_moves(&db).await, []);
        assert!(!db.admin(doc! { "balancerStatus": 1 }).await.get_bool("inBalancerRound").unwrap());
        db.admin(doc! { "balancerStart": 1 }).await;
        eventually("it moves again", async || !running_moves(&db).await.is_empty()).await;
        db.set("balancer", window(3)).await;
        eventually("the window has shut", async || running_moves(&db).await.is_empty()).await;
        db.set("balancer", doc! { "maxBytesPerSecond": 0 }).await;
        db.await_round().await;
        db.admin(doc! { "cleanupOrphaned": db.ns("c") }).await;
        assert_eq!(db.counts("c").await, [3600, 3600, 0, 0]);

        db.set("balancer", window(-1)).await;
        db.await_balance("c").await;
        assert!(db.counts("c").await.iter().all(|count| (1000..2600).contains(count)));
    });
}

#[test]
fn a_shard_whose_secondary_lags_gets_no_chunk_until_it_has_caught_up() {
    run(async {
        let shards = Shards::start_with(&[1, 2], &["--setParameter", "enableTestCommands=1"]).await;
        let mut secondary = Secondary::of(&shards, 1).await;
        let proxy = Proxy::start(shards.settings()).await.unwrap();
        let db = shards.db(&proxy, "lag").await;
        shards.add_to(&db.client).await;
        db.set("balancer", doc! { "maxLagSeconds": 3 }).await;
        db.shard("c", doc! { "k": 1 }).await;
        db.fill("c", 0..3500).await;
        secondary.stall().await;
        eventually("the lag shows", async || {
            number(&rows(&db.admin(doc! { "clusterStatus": 1 }).await, "shards")[1], "lagSeconds") > 6
        })
        .await;
        db.set_chunk_size("c", 1).await;
        eventually("the chunk has split", async || db.chunks("c").await.len() > 1).await;
        db.await_round().await;
        assert_eq!((db.counts("c").await, running_moves(&db).await), (vec![3500, 0], vec![]));
        secondary.catch_up().await;
        db.await_balance("c").await;
        assert!(db.counts("c").await[1] > 1000);
    });
}

#[test]
fn a_window_that_has_just_shut_lets_no_move_start() {
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let db = cluster.db("shut").await;
        db.shard("c", doc! { "k": 1 }).await;
        let allow = |is_allowed: bool| {
            db.admin(doc! { "setAllowMigrations": db.ns("c"), "allowMigrations": is_allowed })
        };
        allow(false).await;
        db.set_chunk_size("c", 1).await;
        db.fill("c", 0..3500).await;
        for key in (500..3500).step_by(500) {
            db.split("c", doc! { "k": key }).await;
        }
        db.admin(doc! { "balancerStart": 1 }).await;

        // The job starts a round, which may come before the balancer's next look at its settings.
        for _ in 0..4 {
            allow(false).await;
            db.set("balancer", window(0)).await;
            db.await_round().await;
            db.set("balancer", window(3)).await;
            allow(true).await;
            db.await_round().await;
        }
        assert_eq!(db.config("changelog", doc! { "what": "moveChunk.from" }).await, []);
        assert_eq!(db.counts("c").await, [3500, 0]);
    });
}
