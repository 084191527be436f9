//! A catalog or a shard is gone for good.

use std::time::Duration;

use bson::doc;
use futures_util::StreamExt;
use shardgate::Step;

use super::*;
use crate::harness::{Traffic, driver_code, only, run};
use crate::operating::operator::{output, says};

/// Waits until a set's mirror has the routing and these bytes, such as a setting's name.
pub async fn await_mirror(shards: &Shards, home: usize, keeper: usize, word: &str) {
    eventually("the mirror is current", async || {
        let version = own(&shards.direct[home], "routing").await.get_i64("version").unwrap();
        let mirror = shards.direct[keeper].database("_shardgate").collection::<Document>("catalogMirror");
        let last = mirror.find_one(doc! { "version": version }).sort(doc! { "_id": -1 }).await.unwrap();
        last.is_some_and(|last| {
            String::from_utf8_lossy(last.get_binary_generic("rows").unwrap()).contains(word)
        })
    })
    .await;
}

async fn recover(shards: &Shards, backend: usize, flags: &str) -> (i32, String) {
    let (code, stdout, stderr) =
        output("", &format!("recover --backend {} {flags}", shards.sets[backend].uri())).await;
    (code, stdout + &stderr)
}

/// What an operator has set up, as `config` shows it.
async fn layout(db: &Db) -> Vec<Document> {
    let mut all =
        Vec::from_iter(db.chunks("c").await.iter().map(|chunk| only(chunk, &["min", "max", "shard"])));
    all.push(only(&db.listing("c").await.unwrap(), &["uuid", "key", "noBalance", "globalIndexes"]));
    all.extend(db.config("tags", doc! {}).await.iter().map(|zone| only(zone, &["ns", "min", "max", "tag"])));
    for name in ["shards", "settings"] {
        all.extend(db.socket().await.query("config", doc! { "find": name, "sort": { "_id": 1 } }).await);
    }
    all
}

#[test]
fn a_lost_catalog_is_rebuilt_as_it_was() {
    run(async {
        let shards = Shards::start(&[1, 1, 1]).await;
        let proxy = Proxy::start(with_catalog(shards.settings(), &shards.sets[2])).await.unwrap();
        let db = shards.db(&proxy, "app").await;
        db.admin(doc! { "addShard": shards.sets[1].seed() }).await;
        db.admin(doc! { "balancerStop": 1 }).await;
        db.ranged("c", "k", &[100]).await;
        let mut traffic = Traffic::new(&db).await.resting(Duration::from_millis(20));
        traffic.add_strict_clients(&db).await;
        // The log has chunks and a collection that are gone by its end.
        db.split("c", doc! { "k": 50 }).await;
        db.split("c", doc! { "k": 200 }).await;
        db.move_key("c", doc! { "k": 200 }, 0).await;
        db.admin(doc! { "mergeChunks": db.ns("c"), "bounds": [{ "k": bson::Bson::MinKey }, { "k": 100 }] })
            .await;
        db.shard("dropped", doc! { "k": "hashed" }).await;
        db.ok(doc! { "drop": "dropped" }).await;
        db.admin(doc! { "addShardToZone": "rs1", "zone": "z" }).await;
        db.admin(
            doc! { "updateZoneKeyRange": db.ns("c"), "min": { "k": 100 }, "max": { "k": 200 }, "zone": "z" },
        )
        .await;
        db.await_settled("c").await;

        // The old copy of a document that its owner has deleted must not come back.
        db.shard("d", doc! { "k": 1 }).await;
        db.insert("d", [doc! { "_id": 1, "k": 1 }, doc! { "_id": 2, "k": 2 }]).await;
        let deletion = proxy.stop_at(&db.ns("d"), Step::Before("await readers"));
        db.admin(doc! { "moveChunk": db.ns("d"), "find": { "k": 1 }, "to": "rs1" }).await;
        deletion.reached().await;
        db.ok(doc! { "delete": "d", "deletes": [{ "q": { "k": 1 }, "limit": 1 }] }).await;
        db.set("chunksize", doc! { "value": 77 }).await;
        await_mirror(&shards, 2, 0, "chunksize").await;
        let before = layout(&db).await;
        assert_says(&recover(&shards, 1, "--rebuild-catalog").await.1, "as recent as its mirrors");

        shards.sets[2].members()[0].kill();
        let survivors = Shards { sets: Vec::new(), direct: shards.direct[..2].to_vec() };
        traffic.verify(&survivors.db(&proxy, "app").await).await;
        let documents = db.find("c", doc! {}).await;
        drop(proxy);
        assert_says(
            &recover(&shards, 1, "--rebuild-catalog --dry-run").await.1,
            "It can be recovered. Nothing",
        );
        // The first run is interrupted once it has begun to change the gates.
        let (mut settings, old) = (shards.settings(), own(&shards.direct[0], "gate").await);
        settings.backend = shards.sets[1].uri();
        let rebuild = Recovery { rebuild_catalog: true, ..Recovery::default() };
        let has_new_id = async || own(&shards.direct[0], "gate").await.get("cluster") != old.get("cluster");
        tokio::select! {
            ended = rebuild.run(&settings) => panic!("{ended:?}"),
            () = eventually("a gate has changed", has_new_id) => {}
        }
        assert_says(&refused_start(&settings).await, "run `shardgate recover`");
        let (code, report) = recover(&shards, 1, "--rebuild-catalog --json").await;
        assert_eq!(code, 0, "{report}");
        assert_says(&report, r#""Recovered. Start the proxies.""#);

        let proxy = Proxy::start(shards.settings()).await.unwrap();
        let db = shards.db(&proxy, "app").await;
        assert_eq!((layout(&db).await, db.find("c", doc! {}).await), (before, documents));
        assert_eq!((db.listing("dropped").await, ids(&db.find("d", doc! {}).await)), (None, vec![2]));
        eventually("the orphans are gone", async || db.stored(0, "d").await.is_empty()).await;
        db.move_key("c", doc! { "k": 0 }, 1).await;
        says(&db, "check", 0, "").await;
    });
}

#[test]
fn the_other_shards_outlive_the_first_set_and_its_catalog() {
    run(async {
        let cluster = Cluster::start(&[1, 1, 1]).await;
        let db = cluster.db("app").await;
        db.ranged("c", "k", &[100, 200]).await;
        db.ok(doc! { "createIndexes": "c", "indexes": [{ "key": { "x": 1 }, "name": "x" }] }).await;
        db.ok(doc! { "create": "view", "viewOn": "c", "pipeline": [] }).await;
        insert(&db, &[1, 101, 201]).await;
        // The catalog is lost in a critical section, so nobody can know whether the move has committed.
        let section = cluster.proxy.stop_at(&db.ns("c"), Step::BeforeCommit);
        let _moving = db.start(doc! { "moveChunk": db.ns("c"), "find": { "k": 201 }, "to": "rs1" });
        section.reached().await;
        await_mirror(&cluster.shards, 0, 1, "").await;
        let Cluster { proxy, shards } = cluster;
        shards.sets[0].members()[0].kill();
        drop(proxy);

        assert_says(&recover(&shards, 2, "--rebuild-catalog --accept-loss").await.1, "--lost-shard");
        let (code, report) = recover(&shards, 2, "--rebuild-catalog --lost-shard rs0 --dry-run").await;
        assert_eq!(code, 0, "{report}");
        for words in
            ["app.c loses 1 of its 3 chunks", "The database app", "A job was changing app.c", "--accept-loss"]
        {
            assert_says(&report, words);
        }
        assert_eq!(recover(&shards, 2, "--rebuild-catalog --lost-shard rs0 --accept-loss").await.0, 0);

        let proxy = Proxy::start(settings_for("rs1", shards.sets[1].members()[0].address())).await.unwrap();
        let db = shards.db(&proxy, "app").await;
        output(&proxy.uri(), "check --repair").await;
        await_all(&db, &[101, 201]).await;
        insert(&db, &[2]).await;
        assert_eq!(
            (ids(&db.find("view", doc! {}).await), db.owners("c").await),
            (vec![2, 101, 201], vec![1, 1, 2])
        );
    });
}

#[test]
fn a_lost_shard_is_removed_while_the_others_serve() {
    run(async {
        let cluster = Cluster::start(&[1, 1, 1]).await;
        let (db, shards) = (cluster.db("app").await, &cluster.shards);
        db.ranged("c", "k", &[100]).await;
        let mut traffic = Traffic::new(&db).await.resting(Duration::from_millis(20));
        traffic.add_retrying_clients(&db);
        db.ranged("d", "k", &[100, 200]).await;
        db.insert("d", [1, 101, 201].map(|key| doc! { "_id": key, "k": key })).await;
        let away = shards.db(&cluster.proxy, "away").await;
        away.admin(doc! { "enableSharding": "away", "primaryShard": "rs2" }).await;
        away.shard("c", doc! { "k": 1 }).await;
        insert(&away, &[1]).await;
        let mut stream = db.collection("d").watch().await.unwrap();
        stream.next_if_any().await.unwrap();
        let token = stream.resume_token();
        drop(stream);

        assert_says(
            &recover(shards, 0, "--lost-shard rs2 --accept-loss").await.1,
            "stop all its members first",
        );
        shards.sets[2].members()[0].kill();
        assert_says(&recover(shards, 0, "--lost-shard rs9").await.1, "the shards are rs0, rs1, rs2");
        let (code, report) = recover(shards, 1, "--lost-shard rs2").await;
        assert_eq!(code, 1);
        for words in ["app.d loses 1 of its 3 chunks: from", "away.c loses all", "add --accept-loss"] {
            assert_says(&report, words);
        }
        assert_eq!(db.config("shards", doc! {}).await.len(), 3);
        assert_eq!(recover(shards, 1, "--lost-shard rs2 --accept-loss").await.0, 0);

        db.admin(doc! { "flushRouterConfig": 1 }).await;
        db.insert("d", [doc! { "_id": 202, "k": 202 }]).await;
        insert(&away, &[2]).await;
        assert_eq!((ids(&db.find("d", doc! {}).await), all(&away).await), (vec![1, 101, 202], vec![2]));
        let resumed = db.collection("d").watch().resume_after(token).await;
        assert_eq!(resumed.err().as_ref().and_then(driver_code), Some(286));
        let mut stream = db.collection("d").watch().await.unwrap();
        db.insert("d", [doc! { "_id": 203, "k": 203 }]).await;
        stream.next().await.unwrap().unwrap();
        db.collection("d").watch().resume_after(stream.resume_token()).await.unwrap();

        eventually("it may move", async || !db.listing("d").await.unwrap().contains_key("restored")).await;
        db.move_key("d", doc! { "k": 202 }, 1).await;
        let survivors = Shards { sets: Vec::new(), direct: shards.direct[..2].to_vec() };
        traffic.verify(&survivors.db(&cluster.proxy, "app").await).await;
    });
}

#[test]
fn a_rebuild_notices_what_the_shards_have_lost_and_spares_another_catalog() {
    run(async {
        let (Cluster { proxy, shards }, db) = start().await;
        let member = |set: usize| &shards.sets[set].members()[0];
        await_mirror(&shards, 0, 1, "").await;
        let old = Backup::of(member(1)).await;
        await_counting(&shards).await;

        let staging = old.restore_elsewhere("rs1").await;
        let settings = with_catalog(settings_for("rs1", staging.address()), &shards.sets[0]);
        let rebuild =
            Recovery { rebuild_catalog: true, accept_loss: true, take_over: true, ..Recovery::default() };
        assert_says(&refused_recovery(&rebuild, &settings).await, "as recent as its mirrors");
        assert_eq!(all(&db).await, [1, 101]);

        proxy.shutdown().await;
        old.restore(member(1)).await;
        await_primary(member(1)).await;
        shards.direct[0].database("_shardgate").collection::<Document>("routing").drop().await.unwrap();
        db.direct(0).collection::<Document>("c").drop().await.unwrap();
        let (code, report) = recover(&shards, 0, "--rebuild-catalog").await;
        assert_eq!(code, 1);
        for words in
            ["The shard rs1 is from the past", "app.c was dropped or replaced on rs0", "add --accept-loss"]
        {
            assert_says(&report, words);
        }
    });
}

#[test]
fn what_was_sharded_after_the_last_mirror_is_whole_though_its_primary_shard_is_lost() {
    run(async {
        let cluster = Cluster::start(&[1, 1, 1]).await;
        let (db, shards) = (cluster.db("app").await, &cluster.shards);
        db.shard("known", doc! { "k": 1 }).await;
        await_mirror(shards, 0, 2, "app.known").await;
        let mirror =
            |set: usize| shards.direct[set].database("_shardgate").collection::<Document>("catalogMirror");
        let version = own(&shards.direct[0], "routing").await.get_i64("version").unwrap();
        db.ranged("c", "k", &[100, 200]).await;
        insert(&db, &[1, 101, 201]).await;
        db.await_settled("c").await;
        await_mirror(shards, 0, 1, "").await;
        await_mirror(shards, 0, 2, "").await;
        shards.sets[0].members()[0].kill();
        for set in [1, 2] {
            mirror(set).delete_many(doc! { "version": { "$gt": version } }).await.unwrap();
        }
        let Cluster { proxy, shards } = cluster;
        drop(proxy);

        let (code, report) = recover(&shards, 1, "--rebuild-catalog --lost-shard rs0 --accept-loss").await;
        assert!(code == 0 && report.contains("The catalog is from the past"), "{report}");
        let proxy = Proxy::start(settings_for("rs2", shards.sets[2].members()[0].address())).await.unwrap();
        let db = shards.db(&proxy, "app").await;
        assert!(super::code(&db.reply(doc! { "find": "c" }).await).is_some());
        output(&proxy.uri(), "check --repair").await;
        await_all(&db, &[101, 201]).await;
    });
}
