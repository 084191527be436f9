//! A restore while an old layout is kept, or is being set aside.

use bson::doc;
use shardgate::{Proxy, Recovery, Step};

use super::losses::await_mirror;
use super::{Backup, await_all, await_counting, await_primary, insert, start};
use crate::harness::{Cluster, Db, Shards, eventually, ids, run};
use crate::schema::undo::{keep, key, undo};

/// Restores rs1, recovers, and starts a proxy.
async fn recover(shards: &Shards, backup: Backup) -> (Proxy, Db) {
    let member = &shards.sets[1].members()[0];
    backup.restore(member).await;
    await_primary(member).await;
    Recovery { accept_loss: true, ..Recovery::default() }.run(&shards.settings()).await.unwrap();
    let proxy = Proxy::start(shards.settings()).await.unwrap();
    let db = shards.db(&proxy, "app").await;
    (proxy, db)
}

#[test]
#[ignore = "restarts a shard, so `make test-long` runs it"]
fn a_recovery_leaves_aside_an_old_layout_of_which_a_part_is_from_the_past() {
    run(async {
        let (Cluster { proxy, shards }, db) = start().await;
        let mut command = keep(&db, doc! { "_id": 1 });
        command.insert("shardDistribution", [doc! { "shard": "rs0" }].to_vec());
        db.admin(command).await;
        let backup = Backup::of(&shards.sets[1].members()[0]).await;
        insert(&db, &[102]).await;
        await_counting(&shards).await;
        drop(proxy);

        let (_proxy, db) = recover(&shards, backup).await;
        db.expect_codes("admin", [(339, undo(&db))]).await;
        await_all(&db, &[1, 101, 102]).await;
        assert!(db.names_on(1).await[0].starts_with("_shardgate.tmp.old."));
    });
}

#[test]
#[ignore = "restarts a shard, so `make test-long` runs it"]
fn a_recovery_puts_back_an_original_that_was_set_aside() {
    run(async {
        let (Cluster { proxy, shards }, db) = start().await;
        let [filling, set_aside] = ["begin", "record"].map(|step| proxy.stop_at("app.c", Step::Before(step)));
        let _resharding = db.start(keep(&db, doc! { "_id": "hashed" }));
        filling.reached().await;
        let backup = Backup::of(&shards.sets[1].members()[0]).await;
        drop(filling);
        set_aside.reached().await;
        await_counting(&shards).await;
        drop(proxy);

        let (_proxy, db) = recover(&shards, backup).await;
        await_all(&db, &[1, 101]).await;
        assert_eq!(key(&db).await, doc! { "k": 1 });
        eventually("only the original is left", async || db.names_on(0).await == ["c"]).await;
    });
}

#[test]
#[ignore = "restarts a shard, so `make test-long` runs it"]
fn a_shard_from_before_the_swap_brings_no_deleted_document_back_on_another() {
    run(async {
        let (Cluster { proxy, shards }, db) = start().await;
        let backup = Backup::of(&shards.sets[1].members()[0]).await;
        let mut command = keep(&db, doc! { "_id": 1 });
        command.insert("shardDistribution", [doc! { "shard": "rs0" }].to_vec());
        db.admin(command).await;
        await_counting(&shards).await;
        let following = proxy.stop_at("app.c", Step::Before("follow"));
        following.reached().await;
        db.collection("c").delete_one(doc! { "_id": 1 }).await.unwrap();
        drop(proxy);

        let (_proxy, db) = recover(&shards, backup).await;
        assert_eq!(ids(&db.find("c", doc! {}).await), [101]);
    });
}

#[test]
#[ignore = "waits for leases to end, so `make test-long` runs it"]
fn a_resharding_can_still_be_undone_after_the_catalog_is_rebuilt() {
    run(async {
        let (Cluster { proxy, shards }, db) = start().await;
        db.admin(keep(&db, doc! { "_id": "hashed" })).await;
        proxy.stop_at("app.c", Step::Before("follow")).reached().await;
        await_mirror(&shards, 0, 1, "").await;
        insert(&db, &[102]).await;
        drop(proxy);
        shards.direct[0].database("_shardgate").collection::<bson::Document>("routing").drop().await.unwrap();

        Recovery { rebuild_catalog: true, ..Recovery::default() }.run(&shards.settings()).await.unwrap();
        let proxy = Proxy::start(shards.settings()).await.unwrap();
        let db = shards.db(&proxy, "app").await;
        insert(&db, &[2]).await;
        db.admin(undo(&db)).await;
        assert_eq!(db.placement("c").await, [vec![1, 2], vec![101, 102]]);
    });
}

#[test]
#[ignore = "restarts a shard, so `make test-long` runs it"]
fn a_shard_that_loses_all_during_the_swap_takes_nothing_from_another() {
    run(async {
        let (Cluster { proxy, shards }, db) = start().await;
        db.ok(doc! { "createIndexes": "c", "indexes": [{ "key": { "x": 1 }, "name": "x" }] }).await;
        insert(&db, &Vec::from_iter(2..20)).await;
        await_counting(&shards).await;
        let set_aside = proxy.stop_at("app.c", Step::Before("record"));
        let _resharding = db.start(keep(&db, doc! { "_id": "hashed" }));
        set_aside.reached().await;
        drop(proxy);
        for name in ["app", "_shardgate"] {
            shards.direct[1].database(name).drop().await.unwrap();
        }

        Recovery { accept_loss: true, ..Recovery::default() }.run(&shards.settings()).await.unwrap();
        let kept = ids(&db.stored(0, "c").await);
        assert!((1..20).all(|id| kept.contains(&id)), "{kept:?}");
        let indexes = db.direct(0).collection::<bson::Document>("c").list_index_names().await.unwrap();
        assert!(indexes.contains(&"x".to_owned()), "{indexes:?}");
    });
}
