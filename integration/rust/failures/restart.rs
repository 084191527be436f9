//! Routing outlives the proxy, wherever the catalog is kept.

use bson::doc;
use shardgate::Proxy;
use shardgate::dev::ReplicaSet;

use crate::harness::socket::session;
use crate::harness::{Db, Program, Shards, connect, ids, number, run};

#[test]
fn routing_and_retry_history_survive_a_clean_restart_with_a_catalog_of_its_own() {
    run(async {
        let (shards, catalog) = tokio::join!(Shards::start(&[1, 1]), ReplicaSet::start("catalog", 1));
        let catalog = catalog.unwrap();
        let mut settings = shards.settings();
        settings.catalog = Some(catalog.uri());

        let proxy = Proxy::start(settings.clone()).await.unwrap();
        let db = shards.db(&proxy, "app").await;
        lay_out(&shards, &db).await;
        let increment = doc! {
            "update": "c",
            "updates": [{ "q": { "k": 1 }, "u": { "$inc": { "n": 1 } } }],
            "lsid": session(),
            "txnNumber": 1_i64,
        };
        db.ok(increment.clone()).await;
        db.move_key("c", doc! { "k": 1 }, 1).await;
        db.move_key("c", doc! { "k": 101 }, 0).await;
        proxy.shutdown().await;

        let proxy = Proxy::start(settings).await.unwrap();
        let db = shards.db(&proxy, "app").await;
        let retry = db.ok(increment).await;
        assert_eq!((number(&retry, "n"), number(&retry, "nModified")), (1, 1), "{retry}");
        assert_eq!(db.find("c", doc! { "k": 1 }).await, [doc! { "_id": 1, "k": 1, "n": 1 }]);
        db.insert("c", [doc! { "_id": 3, "k": 3 }, doc! { "_id": 4, "k": 104 }]).await;
        assert_eq!(db.placement("c").await, [[2, 4], [1, 3]]);

        let chunks_on = async |uri: String| {
            let chunks = connect(&uri).await.database("_shardgate").collection::<bson::Document>("chunks");
            chunks.count_documents(doc! {}).await.unwrap()
        };
        assert_eq!((chunks_on(catalog.uri()).await, chunks_on(shards.sets[0].uri()).await), (2, 0));
        proxy.shutdown().await;
    });
}

#[test]
fn routing_and_moves_survive_sigkill() {
    run(async {
        let shards = Shards::start(&[1, 1]).await;
        let process = Program::serve(&shards, &[]).await;
        lay_out(&shards, &Db::new(process.address, "app", &shards).await).await;
        drop(process);

        let process = Program::serve(&shards, &[]).await;
        let db = Db::new(process.address, "app", &shards).await;
        assert_eq!(ids(&db.find("c", doc! {}).await), [1, 2]);
        db.insert("c", [doc! { "_id": 3, "k": 3 }, doc! { "_id": 4, "k": 104 }]).await;
        assert_eq!(db.placement("c").await, [[1, 3], [2, 4]]);

        // This has to take over the dead proxy's jobs, and get past its lease.
        db.move_key("c", doc! { "k": 101 }, 0).await;
        assert_eq!(db.placement("c").await, [vec![1, 2, 3, 4], vec![]]);
    });
}

/// Puts `_id` 1 on rs0 and `_id` 2 on rs1.
async fn lay_out(shards: &Shards, db: &Db) {
    shards.add_to(&db.client).await;
    db.admin(doc! { "balancerStop": 1 }).await;
    db.admin(doc! { "enableSharding": &db.name, "primaryShard": "rs0" }).await;
    db.ranged("c", "k", &[100]).await;
    db.insert("c", [doc! { "_id": 1, "k": 1 }, doc! { "_id": 2, "k": 101 }]).await;
}

#[test]
fn a_transaction_that_a_dead_proxy_left_open_on_the_catalog_stops_no_job() {
    run(async {
        let limit = ["--setParameter", "transactionLifetimeLimitSeconds=3600"];
        let shards = Shards::start_with(&[1], &limit).await;
        let dead = connect(&format!("{}&appName=shardgate-catalog", shards.sets[0].uri())).await;
        let leave_open = async || {
            let mut session = dead.start_session().await.unwrap();
            session.start_transaction().await.unwrap();
            let routing = dead.database("_shardgate").collection::<bson::Document>("routing");
            routing
                .update_one(doc! {}, doc! { "$inc": { "version": 1 } })
                .session(&mut session)
                .await
                .unwrap();
            session
        };
        let proxy = Proxy::start(shards.settings()).await.unwrap();
        let mut under_a_leader = leave_open().await;
        shards.db(&proxy, "app").await.shard("c", doc! { "k": 1 }).await;
        proxy.shutdown().await;

        let mut before_an_election = leave_open().await;
        let proxy = Proxy::start(shards.settings()).await.unwrap();
        shards.db(&proxy, "app").await.split("c", doc! { "k": 0 }).await;
        assert!(under_a_leader.commit_transaction().await.is_err());
        assert!(before_an_election.commit_transaction().await.is_err());
        proxy.shutdown().await;
    });
}
