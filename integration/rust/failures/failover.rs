//! Serving goes on when a shard changes its primary.

use bson::doc;

use crate::harness::{Cluster, Socket, Traffic, code, eventually, run};

#[test]
fn clients_outlive_a_step_down_and_a_kill_of_the_primary() {
    run(async {
        // The set that fails over also holds the catalog.
        let cluster = Cluster::start(&[3, 1]).await;
        let set = &cluster.shards.sets[0];
        let db = cluster.db("app").await;
        db.ranged("c", "k", &[200]).await;
        let mut traffic = Traffic::new(&db).await;
        traffic.add_retrying_clients(&db);
        traffic.progress().await;

        let first = set.primary().await.unwrap().address();
        eventually("the primary steps down", async || {
            let step_down = doc! { "replSetStepDown": 5, "secondaryCatchUpPeriodSecs": 4 };
            code(&Socket::connect(first).await.command("admin", step_down).await).is_none()
        })
        .await;
        let second = set.primary().await.unwrap();
        assert_ne!(second.address(), first);
        traffic.progress().await;

        second.kill();
        set.primary().await.unwrap();
        traffic.progress().await;

        db.move_key("c", doc! { "k": 0 }, 1).await;
        traffic.verify(&db).await;
        cluster.proxy.shutdown().await;
    });
}
