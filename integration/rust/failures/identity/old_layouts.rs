//! A restore while an old layout is kept, or is being set aside.

use bson::doc;
use shardgate::{Proxy, Recovery, Step};

use super::{Backup, await_all, await_counting, await_primary, insert, start};
use crate::harness::{Cluster, Db, Shards, eventually, run};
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
fn a_recovery_releases_an_old_layout_of_which_a_part_is_from_the_past() {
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
        eventually("the old layout is gone", async || db.names_on(1).await.is_empty()).await;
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
