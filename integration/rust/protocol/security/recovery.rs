//! The documented role is enough to know a cluster's replica sets, and to recover them.

use bson::{Document, doc};
use shardgate::{Proxy, Recovery};

use super::{PASSWORD, PROXY_PASSWORD, Secured, Sets, admin, log_in, outcome, spread};
use crate::harness::{eventually, only, run};

#[test]
fn the_documented_role_copies_default_concerns_and_recovers_a_shard() {
    run(async {
        let cluster = Secured::start(Sets::start(&[1, 1]).await).await;
        let defaults = doc! { "defaultReadConcern": { "level": "majority" } };
        admin(
            &cluster.root,
            doc! { "setDefaultRWConcern": 1, "defaultReadConcern": { "level": "majority" } },
        )
        .await;
        admin(&cluster.root, doc! { "addShard": cluster.sets.sets[1].seed() }).await;
        let second = log_in(&cluster.sets.uri(1), "root").await;
        assert_eq!(
            only(&admin(&second, doc! { "getDefaultRWConcern": 1 }).await, &["defaultReadConcern"]),
            defaults
        );

        admin(&cluster.root, doc! { "shardCollection": "app.c", "key": { "k": "hashed" } }).await;
        let gate = second.database("_shardgate").collection::<Document>("gate");
        let counted = doc! { "counter.value": { "$gte": 2 }, "counter.home.id": { "$type": "objectId" } };
        eventually("the set's id is known", async || gate.find_one(counted.clone()).await.unwrap().is_some())
            .await;
        gate.drop().await.unwrap();
        second.database("app").drop().await.unwrap();
        let serves = async || {
            cluster.root.database("app").collection::<Document>("c").count_documents(doc! {}).await.is_ok()
        };
        eventually("the shard is locked out", async || !serves().await).await;

        Recovery { accept_loss: true, ..Recovery::default() }.run(&cluster.sets.settings()).await.unwrap();
        eventually("it serves again", serves).await;
    });
}

#[test]
fn the_documented_role_moves_the_catalog_and_rebuilds_it() {
    run(async {
        let Secured { proxy, sets, root } = Secured::start(Sets::start(&[1, 1]).await).await;
        admin(&root, doc! { "addShard": sets.sets[1].seed() }).await;
        admin(&root, doc! { "balancerStop": 1 }).await;
        spread(&root, "app").await;
        admin(&root, doc! { "createUser": "reader", "pwd": PASSWORD, "roles": ["readAnyDatabase"] }).await;
        let reader = log_in(&sets.uri_of(&proxy), "reader").await;
        assert_eq!(outcome(&reader.database("admin"), doc! { "moveCatalog": "rs1" }).await, 13);
        admin(&root, doc! { "moveCatalog": "rs1" }).await;
        admin(&root, doc! { "moveCatalog": "rs0" }).await;
        let second = log_in(&sets.uri(1), "root").await;
        let mirror = second.database("_shardgate").collection::<Document>("catalogMirror");
        let routing =
            log_in(&sets.uri(0), "root").await.database("_shardgate").collection::<Document>("routing");
        eventually("the mirror is current", async || {
            let version = only(&routing.find_one(doc! {}).await.unwrap().unwrap(), &["version"]);
            mirror.find_one(version).await.unwrap().is_some()
        })
        .await;
        proxy.shutdown().await;
        sets.sets[0].members()[0].kill();

        let mut settings = sets.settings();
        settings.backend = sets.uri(1).replace("://", &format!("://shardgate:{PROXY_PASSWORD}@"));
        let recovery = Recovery {
            rebuild_catalog: true,
            lost_shards: vec!["rs0".into()],
            accept_loss: true,
            ..Recovery::default()
        };
        admin(&second, doc! { "createUser": "local", "pwd": PASSWORD, "roles": ["root"] }).await;
        assert!(recovery.run(&settings).await.unwrap_err().to_string().contains("own users admin.local"));
        admin(&second, doc! { "dropUser": "local" }).await;
        recovery.run(&settings).await.unwrap();
        let proxy = Proxy::start(settings).await.unwrap();
        let kept = log_in(&sets.uri_of(&proxy), "reader").await.database("app").collection::<Document>("c");
        assert_eq!(kept.count_documents(doc! {}).await.unwrap(), 2);
    });
}
