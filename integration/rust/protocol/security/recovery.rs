//! The documented role is enough to know a cluster's replica sets, and to recover them.

use bson::{Document, doc};
use shardgate::Recovery;

use super::{Secured, Sets, admin, log_in};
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
