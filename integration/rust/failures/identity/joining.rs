//! What `addShard` gives a replica set, and which it refuses.

use bson::doc;
use shardgate::Proxy;

use super::members::reconfigure;
use super::*;
use crate::harness::{only, run};

#[test]
fn a_new_shard_gets_the_default_concerns_and_must_outlast_a_member() {
    run(async {
        let shards = Shards::start(&[1, 1, 1, 2]).await;
        let proxy = Proxy::start(shards.settings()).await.unwrap();
        let db = shards.db(&proxy, "app").await;
        let defaults = async |set: usize| {
            let reply =
                shards.direct[set].database("admin").run_command(doc! { "getDefaultRWConcern": 1 }).await;
            only(&reply.unwrap(), &["defaultReadConcern", "defaultWriteConcern"])
        };
        let set = |level: &str, write: Document| {
            doc! { "setDefaultRWConcern": 1, "defaultReadConcern": { "level": level }, "defaultWriteConcern": write }
        };
        shards.direct[1].database("admin").run_command(set("majority", doc! { "w": 1 })).await.unwrap();
        db.admin(doc! { "addShard": shards.sets[1].seed() }).await;
        assert_eq!(defaults(1).await, defaults(0).await);
        db.admin(set("majority", doc! { "w": "majority", "wtimeout": 9000 })).await;
        db.admin(doc! { "addShard": shards.sets[2].seed() }).await;
        assert_eq!(defaults(2).await, defaults(0).await);

        let (arbiter, psa) = (Server::mongod(&["--replSet", "rs3"]).await.unwrap(), &shards.sets[3]);
        // mongod asks for an explicit default before an arbiter joins.
        shards.direct[3].database("admin").run_command(set("local", doc! { "w": 1 })).await.unwrap();
        let member = doc! { "_id": 9, "host": arbiter.address().to_string(), "arbiterOnly": true };
        reconfigure(psa.primary().await.unwrap(), |members| members.push(member.clone().into())).await;
        let reply = db.admin_reply(doc! { "addShard": psa.seed() }).await;
        assert_says(reply.get_str("errmsg").unwrap(), "has an arbiter");
        let alone = settings_for("rs3", psa.members()[0].address());
        assert_says(&refused_start(&alone).await, "has an arbiter");
        assert!(!shards.direct[3].list_database_names().await.unwrap().contains(&"_shardgate".to_owned()));
    });
}

#[test]
fn after_the_loss_of_the_catalog_no_message_advises_a_drop() {
    run(async {
        let shards = Shards::start(&[1, 1, 1]).await;
        let settings = with_catalog(shards.settings(), &shards.sets[2]);
        let proxy = Proxy::start(settings.clone()).await.unwrap();
        let db = shards.db(&proxy, "app").await;
        db.admin(doc! { "addShard": shards.sets[1].seed() }).await;
        db.ranged("c", "k", &[100]).await;
        insert(&db, &[1, 101]).await;
        shards.direct[2].database("_shardgate").drop().await.unwrap();
        eventually("the proxy notices", async || code(&db.reply(doc! { "find": "c" }).await).is_some()).await;
        drop(proxy);

        let advises_restoring = |message: &str| {
            assert!(message.contains("from a backup") && !message.contains("drop"), "{message}");
        };
        advises_restoring(&refused_start(&settings).await);
        advises_restoring(&refused_start(&shards.settings()).await);

        shards.direct[0].database("_shardgate").drop().await.unwrap();
        let proxy = Proxy::start(shards.settings()).await.unwrap();
        let db = shards.db(&proxy, "app").await;
        let add = async || {
            let reply = db.admin_reply(doc! { "addShard": shards.sets[1].seed() }).await;
            reply.get_str("errmsg").unwrap_or_default().to_owned()
        };
        advises_restoring(&add().await);
        shards.direct[1].database("_shardgate").drop().await.unwrap();
        let clash = add().await;
        assert!(clash.contains("has a database app") && !clash.contains("drop"), "{clash}");
    });
}
