//! A shard or a catalog from the past gives no answer, and an outage is never taken for one.

use bson::doc;
use shardgate::{Proxy, Recovery, Step};

use super::*;
use crate::harness::run;
use crate::operating::operator::says;

async fn error_of_scan(db: &Db) -> String {
    let reply = db.reply(doc! { "find": "c" }).await;
    reply.get_str("errmsg").unwrap_or_else(|_| panic!("it answers {reply}")).to_owned()
}

#[test]
fn a_shard_from_the_past_serves_nothing_until_its_loss_is_accepted() {
    run(async {
        let (cluster, db) = start().await;
        let (shards, member) = (&cluster.shards, &cluster.shards.sets[1].members()[0]);
        insert(&db, &[201]).await;
        let old = Backup::of(member).await;
        db.split("c", doc! { "k": 200 }).await;
        db.move_key("c", doc! { "k": 200 }, 0).await;
        insert(&db, &[102]).await;
        // The driver then knows of a later election than the restored set does.
        for _ in 0..2 {
            member.restart().await.unwrap();
            await_all(&db, &[1, 101, 102, 201]).await;
        }
        await_counting(shards).await;

        old.restore(member).await;
        assert_says(&error_of_scan(&db).await, "the shard rs1 was restored from the past");
        let other = cluster.another_proxy().await;
        let newcomer = shards.db(&other, "app").await;
        assert_says(&error_of_scan(&newcomer).await, "the shard rs1 was restored from the past");
        assert_eq!(ids(&newcomer.find("c", doc! { "k": 1 }).await), [1]);
        other.shutdown().await;
        says(&db, "status", 0, "LOCKED OUT").await;
        says(&db, "doctor", 3, "restored from the past").await;
        says(&db, "check", 1, "restored from the past").await;
        says(&db, "move app.c --find {\"k\":1} --to rs1", 1, "restored from the past").await;
        assert_says(&refused_recovery(&Recovery::default(), &shards.settings()).await, "--accept-loss");

        Recovery { accept_loss: true, ..Recovery::default() }.run(&shards.settings()).await.unwrap();
        // Both shards have 201.
        await_all(&db, &[1, 101, 201]).await;
        assert_eq!(db.placement("c").await, [[1, 201], [101, 201]]);
        says(&db, "doctor", 3, "Since a restore").await;
        says(&db, "check", 3, "201").await;
        db.expect_codes("admin", [(117, doc! { "moveChunk": "app.c", "find": { "k": 1 }, "to": "rs1" })])
            .await;
        db.direct(1).collection::<Document>("c").delete_one(doc! { "_id": 201 }).await.unwrap();
        await_movable(&db).await;
        db.move_key("c", doc! { "k": 1 }, 1).await;
        assert_eq!(all(&db).await, [1, 101, 201]);
    });
}

#[test]
fn an_old_copy_is_not_deleted_while_its_owner_is_from_before_the_move() {
    run(async {
        let (cluster, db) = start().await;
        let member = &cluster.shards.sets[1].members()[0];
        let old = Backup::of(member).await;
        let stop = cluster.proxy.stop_at("app.c", Step::Committed);
        db.admin(doc! { "moveChunk": "app.c", "find": { "k": 1 }, "to": "rs1" }).await;
        stop.reached().await;
        await_counting(&cluster.shards).await;
        old.restore(member).await;
        assert_says(&error_of_scan(&db).await, "restored from the past");

        let failed = cluster.proxy.stop_at("app.c", Step::Before("rest"));
        drop(stop);
        failed.reached().await;
        assert_eq!(ids(&db.stored(0, "c").await), [1]);
    });
}

#[test]
fn an_emptied_shard_is_refused_and_serves_again_once_its_data_is_back() {
    run(async {
        let (cluster, db) = start().await;
        let (shards, member) = (&cluster.shards, &cluster.shards.sets[1].members()[0]);
        member.kill();
        let files = Backup(TempDir::new().unwrap());
        copy_files(member.data_path(), files.0.path());
        let empty = async || {
            Backup(TempDir::new().unwrap()).restore(member).await;
            let config =
                doc! { "_id": "rs1", "members": [{ "_id": 0, "host": member.address().to_string() }] };
            Socket::connect(member.address()).await.ok("admin", doc! { "replSetInitiate": config }).await;
            await_primary(member).await;
        };
        empty().await;
        assert_says(&error_of_scan(&db).await, "the shard rs1 was restored from the past or has lost data");
        let mut socket = Socket::connect(member.address()).await;
        assert_eq!(socket.query("_shardgate", doc! { "find": "gate" }).await, []);

        files.restore(member).await;
        await_all(&db, &[1, 101]).await;

        empty().await;
        Recovery { accept_loss: true, ..Recovery::default() }.run(&shards.settings()).await.unwrap();
        await_all(&db, &[1]).await;
        let indexes = Socket::connect(member.address()).await.query("app", doc! { "listIndexes": "c" }).await;
        assert_eq!(indexes.len(), 2);
        crate::operating::audit::expect(&db, &[]).await;
    });
}

#[test]
fn a_catalog_from_the_past_stops_its_proxies_and_its_old_deletes_destroy_nothing() {
    run(async {
        let (Cluster { proxy, shards }, db) = start().await;
        // At the backup, an open cursor keeps rs1's old copy of 101 from being deleted.
        let mut reader = db.socket().await;
        let cursor = reader.ok("app", doc! { "find": "c", "batchSize": 0 }).await;
        db.admin(doc! { "moveChunk": "app.c", "find": { "k": 101 }, "to": "rs0" }).await;
        let member = &shards.sets[0].members()[0];
        let old = Backup::of(member).await;
        let id = cursor.get_document("cursor").unwrap().get("id");
        reader.ok("app", doc! { "killCursors": "c", "cursors": [id] }).await;
        db.move_key("c", doc! { "k": 101 }, 1).await;
        insert(&db, &[102]).await;
        await_counting(&shards).await;

        old.restore(member).await;
        assert_says(&error_of_scan(&db).await, "restored from the past");
        eventually("the catalog is named", async || error_of_scan(&db).await.contains("the catalog on rs0"))
            .await;
        drop(proxy);
        assert_says(
            &refused_start(&shards.settings()).await,
            "the catalog on rs0 was restored from the past",
        );
        assert_says(&refused_recovery(&Recovery::default(), &shards.settings()).await, "--accept-loss");

        Recovery { accept_loss: true, ..Recovery::default() }.run(&shards.settings()).await.unwrap();
        let proxy = Proxy::start(shards.settings()).await.unwrap();
        let db = shards.db(&proxy, "app").await;
        assert_says(&error_of_scan(&db).await, "run `shardgate check --repair`");
        says(&db, "doctor", 3, "app.c: incomplete").await;
        says(&db, "check", 3, "102").await;
        await_counting(&shards).await;
        assert_eq!(ids(&db.stored(1, "c").await), [101, 102]);
        says(&db, "check --repair", 0, "").await;
        await_all(&db, &[1, 101, 102]).await;
    });
}

#[test]
fn failovers_roll_backs_and_crashes_lock_nothing_out() {
    run(async {
        let cluster = Cluster::start(&[1, 3]).await;
        let db = cluster.db("app").await;
        db.ranged("c", "k", &[100]).await;
        insert(&db, &[1, 101]).await;
        let (shards, set) = (&cluster.shards, &cluster.shards.sets[1]);
        let other = cluster.another_proxy().await;

        // The primary takes a counter that no other member gets, and rolls it back when it returns.
        let primary = set.primary().await.unwrap();
        let secondaries = || set.members().iter().filter(|member| member.address() != primary.address());
        secondaries().for_each(Server::kill);
        let mut socket = Socket::connect(primary.address()).await;
        let raise = doc! { "q": {}, "u": { "$inc": { "counter.value": 1_i64 } } };
        socket
            .command("_shardgate", doc! { "update": "gate", "updates": [raise], "writeConcern": { "w": 1 } })
            .await;
        primary.kill();
        for member in secondaries() {
            member.restart().await.unwrap();
        }
        await_all(&db, &[1, 101]).await;
        primary.restart().await.unwrap();
        shards.sets[0].members()[0].restart().await.unwrap();
        await_all(&db, &[1, 101]).await;
        set.step_down().await.unwrap();
        await_counting(shards).await;

        // As the earlier release left the cluster.
        let Cluster { proxy, shards } = cluster;
        await_all(&shards.db(&other, "app").await, &[1, 101]).await;
        tokio::join!(proxy.shutdown(), other.shutdown());
        shards.direct[0].database("_shardgate").collection::<Document>("identity").drop().await.unwrap();
        for set in &shards.direct {
            let gate = set.database("_shardgate").collection::<Document>("gate");
            gate.update_one(doc! {}, doc! { "$unset": { "counter": 1 } }).await.unwrap();
        }
        let proxy = Proxy::start(shards.settings()).await.unwrap();
        assert_eq!(all(&shards.db(&proxy, "app").await).await, [1, 101]);
        await_counting(&shards).await;
        let report = Recovery::default().run(&shards.settings()).await.unwrap();
        assert_says(&report.outcome, "Nothing to recover");
    });
}

#[test]
fn a_catalog_from_the_past_learns_of_later_shards_databases_and_sharded_collections() {
    run(async {
        let shards = Shards::start(&[1, 1, 1]).await;
        let settings = with_catalog(shards.settings(), &shards.sets[2]);
        let proxy = Proxy::start(settings.clone()).await.unwrap();
        let (db, later) = (shards.db(&proxy, "app").await, shards.db(&proxy, "later").await);
        let member = &shards.sets[2].members()[0];
        let old = Backup::of(member).await;
        db.admin(doc! { "addShard": shards.sets[1].seed() }).await;
        db.ranged("c", "k", &[100]).await;
        insert(&db, &[1, 101]).await;
        db.admin(doc! { "enableSharding": "later", "primaryShard": "rs1" }).await;
        insert(&later, &[5]).await;
        eventually("the first shard knows of the second", async || {
            let gate = own(&shards.direct[0], "gate").await;
            gate.get_document("counter")
                .is_ok_and(|own| rows(own, "shards").len() == 2 && number(own, "value") > 3)
        })
        .await;
        proxy.shutdown().await;

        old.restore(member).await;
        await_primary(member).await;
        assert_says(
            &refused_recovery(&Recovery::default(), &settings).await,
            "The shard rs1 has been added since",
        );
        Recovery { accept_loss: true, ..Recovery::default() }.run(&settings).await.unwrap();
        let proxy = Proxy::start(settings).await.unwrap();
        let (db, later) = (shards.db(&proxy, "app").await, shards.db(&proxy, "later").await);
        assert_eq!(all(&later).await, [5]);
        assert_says(&error_of_scan(&db).await, "run `shardgate check --repair`");
        says(&db, "check --repair", 0, "").await;
        await_all(&db, &[1, 101]).await;
        eventually("it is a plain collection again", async || db.listing("c").await.is_none()).await;
    });
}

#[test]
fn a_collection_that_is_replaced_on_one_shard_is_not_served_until_that_is_undone_or_accepted() {
    run(async {
        let (cluster, db) = start().await;
        let rename = async |from: &str, to: &str| {
            let command = doc! { "renameCollection": db.ns(from), "to": db.ns(to), "dropTarget": true };
            cluster.shards.direct[1].database("admin").run_command(command).await.unwrap();
        };
        let await_refusal = async || {
            eventually("it is noticed", async || code(&db.reply(doc! { "find": "c" }).await).is_some()).await;
            assert_says(&error_of_scan(&db).await, "app.c was dropped, renamed or restored on the shard rs1");
        };
        rename("c", "aside").await;
        await_refusal().await;
        rename("aside", "c").await;
        await_all(&db, &[1, 101]).await;

        // As `mongorestore --drop` of an older dump leaves it.
        db.direct(1).collection("dump").insert_one(doc! { "_id": 102, "k": 102 }).await.unwrap();
        rename("dump", "c").await;
        await_refusal().await;
        let settings = cluster.shards.settings();
        assert_says(&refused_recovery(&Recovery::default(), &settings).await, "--accept-loss");
        Recovery { accept_loss: true, ..Recovery::default() }.run(&settings).await.unwrap();
        await_all(&db, &[1, 102]).await;
        await_movable(&db).await;
        db.move_key("c", doc! { "k": 1 }, 1).await;
        assert_eq!(all(&db).await, [1, 102]);

        // With no shard left that has it, accepting the loss frees the name.
        for shard in [0, 1] {
            db.direct(shard).collection::<Document>("c").drop().await.unwrap();
        }
        await_refusal().await;
        Recovery { accept_loss: true, ..Recovery::default() }.run(&settings).await.unwrap();
        await_all(&db, &[]).await;
        assert_eq!(db.listing("c").await, None);
    });
}

#[test]
fn a_half_filled_draft_from_the_past_replaces_no_collection() {
    run(async {
        let (Cluster { proxy, shards }, db) = start().await;
        insert(&db, &[2, 3, 4, 102, 103, 104]).await;
        let [filling, swapping] =
            [Step::Before("begin"), Step::HalfRenamed].map(|step| proxy.stop_at("app.c", step));
        let _resharding = db.start(doc! { "reshardCollection": "app.c", "key": { "_id": "hashed" } });
        filling.reached().await;
        let member = &shards.sets[1].members()[0];
        let old = Backup::of(member).await;
        drop(filling);
        swapping.reached().await;
        await_counting(&shards).await;
        let swapped = ids(&db.stored(0, "c").await);
        drop(proxy);

        old.restore(member).await;
        await_primary(member).await;
        Recovery { accept_loss: true, ..Recovery::default() }.run(&shards.settings()).await.unwrap();
        let proxy = Proxy::start(shards.settings()).await.unwrap();
        let db = shards.db(&proxy, "app").await;
        says(&db, "check --repair", 0, "").await;
        // Only what had gone from rs0 into the draft on rs1 is lost.
        let kept = [1, 2, 3, 4].into_iter().filter(|id| swapped.contains(id)).chain(101..=104);
        await_all(&db, &Vec::from_iter(kept)).await;
    });
}
