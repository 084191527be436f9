//! `removeShard`, down to the way back.

use std::time::Duration;

use bson::{Document, doc};
use shardgate::Proxy;

use crate::harness::socket::session;
use crate::harness::{Cluster, Db, Traffic, code, eventually, number, rows, run};

async fn remove(db: &Db, shard: &str) -> Document {
    db.admin(doc! { "removeShard": shard }).await
}

async fn await_removal(db: &Db, shard: &str) {
    eventually("the shard is removed", async || {
        remove(db, shard).await.get_str("state").unwrap() == "completed"
    })
    .await;
}

async fn listed(db: &Db) -> Vec<(String, bool)> {
    let shards = rows(&db.admin(doc! { "listShards": 1 }).await, "shards");
    shards
        .iter()
        .map(|shard| (shard.get_str("_id").unwrap().to_owned(), shard.contains_key("draining")))
        .collect()
}

#[test]
fn a_shard_drains_leaves_and_comes_back() {
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let db = cluster.db("leaving").await;
        db.ranged("c", "k", &[100]).await;
        let mut traffic = Traffic::new(&db).await.resting(Duration::from_millis(20));
        traffic.add_retrying_clients(&db);
        db.insert("moved", [doc! { "_id": 1 }]).await;
        db.admin(doc! { "moveCollection": db.ns("moved"), "toShard": "rs1" }).await;
        let retry = doc! { "update": "c", "updates": [{ "q": { "k": 200 }, "u": { "$inc": { "x": 1 } } }], "lsid": session(), "txnNumber": 1_i64 };
        db.ok(retry.clone()).await;

        assert_eq!(remove(&db, "rs1").await.get_str("state").unwrap(), "started");
        let report = remove(&db, "rs1").await;
        assert_eq!(
            (report.get_str("state").unwrap(), number(report.get_document("remaining").unwrap(), "chunks")),
            ("ongoing", 1)
        );
        assert!(report.get_str("note").unwrap().contains("balancer is stopped"), "{report}");
        assert_eq!(report.get_array("collectionsToMove").unwrap(), &[db.ns("moved").into()]);
        let onto = doc! { "moveChunk": db.ns("c"), "find": { "k": 0 }, "to": "rs1" };
        db.expect_codes(
            "admin",
            [(20, doc! { "removeShard": "rs0" }), (70, doc! { "removeShard": "rs9" }), (70, onto)],
        )
        .await;
        db.admin(doc! { "stopShardDraining": "rs1" }).await;
        assert_eq!(listed(&db).await, [("rs0".into(), false), ("rs1".into(), false)]);

        remove(&db, "rs1").await;
        db.admin(doc! { "balancerStart": 1 }).await;
        db.admin(doc! { "moveCollection": db.ns("moved"), "toShard": "rs0" }).await;
        db.await_balance("c").await;
        assert_eq!(listed(&db).await, [("rs0".into(), false), ("rs1".into(), true)]);
        await_removal(&db, "rs1").await;
        assert_eq!((listed(&db).await.len(), db.names_on(1).await), (1, vec![]));
        assert_eq!(code(&db.reply(retry).await), Some(217));
        traffic.progress().await;

        cluster.shards.add_to(&db.client).await;
        db.move_key("c", doc! { "k": 200 }, 1).await;
        traffic.verify(&db).await;
        assert_eq!(db.counts("c").await, [100, 200]);
    });
}

#[test]
fn the_first_shard_can_leave_and_the_last_one_then_has_everything() {
    run(async {
        let Cluster { proxy, shards } = Cluster::start(&[1, 1]).await;
        let (db, unlisted) = (shards.db(&proxy, "back").await, shards.db(&proxy, "unlisted").await);
        db.ranged("c", "k", &[100]).await;
        unlisted.insert("c", [doc! { "_id": 1 }]).await;
        let mut traffic = Traffic::new(&db).await.resting(Duration::from_millis(20));
        traffic.add_retrying_clients(&db);
        db.admin(doc! { "balancerStart": 1 }).await;
        assert_eq!(
            remove(&db, "rs0").await.get_array("dbsToMove").unwrap(),
            &["back".into(), "unlisted".into()]
        );
        for name in ["back", "unlisted"] {
            db.admin(doc! { "movePrimary": name, "to": "rs1" }).await;
        }
        await_removal(&db, "rs0").await;
        traffic.verify(&db).await;
        proxy.shutdown().await;

        let proxy = Proxy::start(shards.settings()).await.unwrap();
        let (db, new) = (shards.db(&proxy, "back").await, shards.db(&proxy, "new").await);
        new.insert("c", [doc! { "_id": 1 }]).await;
        assert_eq!(listed(&db).await, [("rs1".into(), false)]);
        assert_eq!(db.find("c", doc! {}).await.len(), 300);
        db.admin(doc! { "buildInfo": 1 }).await;
        proxy.shutdown().await;
        assert_eq!(
            [db.counts("c").await, unlisted.counts("c").await, new.counts("c").await],
            [[0, 300], [0, 1], [0, 1]]
        );
        let mut left = shards.direct[0].list_database_names().await.unwrap();
        left.sort();
        assert_eq!(left, ["_shardgate", "admin", "config", "local"]);
    });
}
