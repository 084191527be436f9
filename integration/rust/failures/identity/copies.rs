//! A copy of the catalog gets the original's shards only once the original is gone.

use bson::doc;
use futures_util::TryStreamExt;
use shardgate::{Proxy, Recovery};

use super::*;
use crate::harness::{connect, run};
use crate::operating::operator::says;

#[test]
fn a_staging_copy_leaves_production_alone_and_runs_on_copies_of_all_shards() {
    run(async {
        let (cluster, db) = start().await;
        let shards = &cluster.shards;
        await_counting(shards).await;
        let copy = async |set: usize| {
            Backup::of(&shards.sets[set].members()[0]).await.restore_elsewhere(&format!("rs{set}")).await
        };
        let (first, second) = tokio::join!(copy(0), copy(1));
        let (staging, before) = (settings_for("rs0", first.address()), own(&shards.direct[1], "gate").await);

        assert_says(&refused_start(&staging).await, "If it is a copy");
        let mut recovery = Recovery { accept_loss: true, take_over: true, ..Recovery::default() };
        assert_says(&refused_recovery(&recovery, &staging).await, "the original catalog is running");
        let mixed = with_catalog(staging.clone(), &shards.sets[0]);
        assert_says(&refused_start(&mixed).await, "may be a copy of it");
        assert_says(&refused_recovery(&recovery, &mixed).await, "is still running");
        let correction = db.admin_reply(doc! { "addShard": format!("rs1/{}", second.address()) }).await;
        assert_says(correction.get_str("errmsg").unwrap(), "another replica set of the same name");
        let after = own(&shards.direct[1], "gate").await;
        for field in ["cluster", "required"] {
            assert_eq!(after.get(field), before.get(field));
        }
        assert_eq!(after.get_document("proxies").unwrap().len(), 1);

        (recovery.shards, recovery.take_over) = (vec![format!("rs1/{}", second.address())], false);
        recovery.run(&staging).await.unwrap();
        let proxy = Proxy::start(staging).await.unwrap();
        let copied = shards.db(&proxy, "app").await;
        insert(&copied, &[102]).await;
        await_movable(&copied).await;
        copied.move_key("c", doc! { "k": 101 }, 0).await;
        assert_eq!(all(&copied).await, [1, 101, 102]);

        insert(&db, &[103]).await;
        assert_eq!(db.placement("c").await, [vec![1], vec![101, 103]]);
    });
}

/// As mongorestore does it: into a new replica set, where every collection has a new UUID.
async fn copy_documents(from: &Client, to: &Client) {
    for database in ["app", "_shardgate"].map(|name| from.database(name)) {
        for name in database.list_collection_names().filter(doc! { "type": "collection" }).await.unwrap() {
            let found = database.collection::<Document>(&name).find(doc! {}).await.unwrap();
            let documents: Vec<_> = found.try_collect().await.unwrap();
            if !name.starts_with("system.") && !documents.is_empty() {
                to.database(database.name())
                    .collection::<Document>(&name)
                    .insert_many(documents)
                    .await
                    .unwrap();
            }
        }
    }
}

#[test]
fn a_restored_catalog_takes_over_the_shards_only_when_the_original_is_gone() {
    run(async {
        let (Cluster { proxy, shards }, _) = start().await;
        proxy.shutdown().await;
        let copy = ReplicaSet::start("rs0", 1).await.unwrap();
        copy_documents(&shards.direct[0], &connect(&copy.uri()).await).await;
        let (settings, original) =
            (settings_for("rs0", copy.members()[0].address()), &shards.sets[0].members()[0]);
        original.kill();

        assert_says(&refused_start(&settings).await, "shardgate recover");
        assert_says(&refused_recovery(&Recovery::default(), &settings).await, "--take-over");
        let recover = tokio::process::Command::new(env!("CARGO_BIN_EXE_shardgate"))
            .args(["recover", "--backend", &settings.backend, "--take-over"])
            .output();
        let recovered = recover.await.unwrap();
        assert!(recovered.status.success(), "{recovered:?}");
        let proxy = Proxy::start(settings).await.unwrap();
        let db = shards.db(&proxy, "app").await;
        await_movable(&db).await;
        db.move_key("c", doc! { "k": 1 }, 1).await;
        assert_eq!(all(&db).await, [1, 101]);

        original.restart().await.unwrap();
        let stale = Proxy::start(shards.settings()).await.unwrap();
        let old = shards.db(&stale, "app").await;
        let reply = old.reply(doc! { "find": "c", "filter": { "k": 101 } }).await;
        assert_says(reply.get_str("errmsg").unwrap(), &format!("whose catalog is on {}", copy.seed()));
        assert!(status(&old, 1).await.get_bool("lockedOut").unwrap());
        let back = Recovery { accept_loss: true, take_over: true, ..Recovery::default() };
        assert_says(&refused_recovery(&back, &shards.settings()).await, "in use by the running proxies");
    });
}

#[test]
fn a_copy_of_a_catalog_that_recorded_no_identity_leaves_a_running_cluster_alone() {
    run(async {
        let shards = Shards::start(&[1, 1]).await;
        let _proxy = Proxy::start(with_catalog(shards.settings(), &shards.sets[1])).await.unwrap();
        let copy = Backup::of(&shards.sets[1].members()[0]).await.restore_elsewhere("rs1").await;
        // As the earlier release left it.
        Socket::connect(copy.address()).await.ok("_shardgate", doc! { "drop": "identity" }).await;
        let mut staging = shards.settings();
        staging.catalog = Some(settings_for("rs1", copy.address()).backend);
        assert_says(&refused_start(&staging).await, "none of them leads the catalog");
        assert_eq!(own(&shards.direct[0], "gate").await.get_document("proxies").unwrap().len(), 1);
    });
}

#[test]
fn a_copy_of_a_cluster_of_one_shard_takes_no_later_shard_of_the_original() {
    run(async {
        let shards = Shards::start(&[1, 1, 1]).await;
        let proxy = Proxy::start(shards.settings()).await.unwrap();
        let copy = Backup::of(&shards.sets[0].members()[0]).await.restore_elsewhere("rs0").await;
        shards.db(&proxy, "app").await.admin(doc! { "addShard": shards.sets[1].seed() }).await;
        await_counting(&shards).await;

        let staging = Proxy::start(settings_for("rs0", copy.address())).await.unwrap();
        let db = shards.db(&staging, "app").await;
        // The copy's own record of a removal now has the number of the original's shard.
        db.admin(doc! { "addShard": shards.sets[2].seed() }).await;
        says(&db, "remove-shard rs2", 0, "").await;
        let reply = db.admin_reply(doc! { "addShard": shards.sets[1].seed() }).await;
        assert_says(reply.get_str("errmsg").unwrap(), "is a shard of another cluster");
    });
}
