//! Passes of many chunks, and what keeps their batches from harming a shard.

use bson::{Bson, Document, doc};
use rand::SeedableRng;
use rand::distr::{Alphanumeric, SampleString};
use rand::rngs::SmallRng;
use shardgate::{Proxy, Step};

use crate::harness::{Cluster, Db, Shards, code, eventually, number, run};
use crate::moving::long_copies::{Readings, cluster_with, server_status};

/// The recipients of each of the balancer's moves that has succeeded.
async fn passes(cluster: &Cluster) -> Vec<usize> {
    let changelog = cluster.shards.direct[0].database("_shardgate").collection::<Document>("junctures");
    let mut commits = changelog.find(doc! { "scope": "iot.c" }).sort(doc! { "version": 1 }).await.unwrap();
    let mut recipients = Vec::new();
    while commits.advance().await.unwrap() {
        recipients.push(commits.deserialize_current().unwrap().get_array("times").unwrap().len() - 1);
    }
    recipients
}

fn assert_even(counts: &[u64]) {
    assert!(
        counts.iter().max().unwrap() - counts.iter().min().unwrap() < 2300,
        "over 1 MB apart: {counts:?}"
    );
}

#[test]
fn a_first_spread_a_new_shard_and_a_drain_take_one_pass_for_each_donor() {
    run(async {
        let shards = Shards::start(&[1, 1, 1, 1]).await;
        let cluster = Cluster { proxy: Proxy::start(shards.settings()).await.unwrap(), shards };
        let db = cluster.db("iot").await;
        for set in &cluster.shards.sets[1..3] {
            db.admin(doc! { "addShard": set.seed() }).await;
        }
        let readings = Readings::load(&db, Some(doc! { "device": "hashed" }), 36_000).await;
        let earlier = passes(&cluster).await.len();
        db.set_chunk_size("c", 1).await;
        db.await_balance("c").await;
        assert_eq!(passes(&cluster).await[earlier..], [2]);
        assert_even(&db.counts("c").await[..3]);

        db.admin(doc! { "addShard": cluster.shards.sets[3].seed() }).await;
        db.await_balance("c").await;
        assert_eq!(passes(&cluster).await[earlier..], [2, 1, 1, 1]);
        assert_even(&db.counts("c").await);

        db.admin(doc! { "removeShard": "rs1" }).await;
        db.await_balance("c").await;
        assert_eq!((&passes(&cluster).await[earlier + 4..], db.counts("c").await[1]), (&[3][..], 0));
        readings.verify(&db).await;
    });
}

/// Keys of 1 KB stand for the millions of small ones that it takes to outgrow a shard's dirty cache.
#[test]
fn an_index_that_outgrows_the_dirty_cache_is_worked_on_in_stripes() {
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let (db, mut random) = (cluster.db("iot").await, SmallRng::seed_from_u64(7));
        let documents = Vec::from_iter(
            (0..20_000).map(|id| doc! { "_id": id, "k": Alphanumeric.sample_string(&mut random, 1000) }),
        );
        for name in ["whole", "c"] {
            db.collection(name).insert_many(&documents).await.unwrap();
            db.ok(doc! { "createIndexes": name, "indexes": [{ "key": { "k": 1 }, "name": "k" }] }).await;
            db.shard(name, doc! { "k": 1 }).await;
        }
        db.admin(doc! { "fsync": 1 }).await;

        let scans = async || {
            let metrics = server_status(&cluster, 0).await.get_document("metrics").unwrap().clone();
            number(metrics.get_document("queryExecutor").unwrap(), "scannedObjects")
        };
        let stop = cluster.proxy.stop_at("iot.whole", Step::Committed);
        let moving = db.start(
            doc! { "moveChunk": "iot.whole", "find": { "k": "" }, "to": "rs1", "_waitForDelete": true },
        );
        stop.reached().await;
        let before = scans().await;
        drop(stop);
        assert_eq!(code(&moving.await.unwrap()), None);
        // One reading, one look and one delete would examine each document three times.
        assert!(scans().await - before > 4 * 20_000);
        assert_eq!(db.counts("whole").await, [0, 20_000]);
        db.ok(doc! { "drop": "whole" }).await;

        let earlier = passes(&cluster).await.len();
        db.set_chunk_size("c", 1).await;
        db.admin(doc! { "balancerStart": 1 }).await;
        db.await_balance("c").await;
        assert!(passes(&cluster).await.len() - earlier >= 2);
        assert_even(&db.counts("c").await);
        assert_eq!(db.find("c", doc! {}).await, documents);
    });
}

#[test]
fn a_long_pass_makes_way_for_an_index_and_is_asked_for_again() {
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let db = cluster.db("iot").await;
        let readings = Readings::load(&db, Some(doc! { "device": "hashed" }), 10_000).await;
        db.set_chunk_size("c", 1).await;
        db.set("balancer", doc! { "maxBytesPerSecond": 5000 }).await;
        db.admin(doc! { "balancerStart": 1 }).await;
        eventually("the pass copies", async || db.counts("c").await[1] > 0).await;
        let index = db.ok(doc! { "createIndexes": "c", "indexes": [{ "key": { "n": 1 }, "name": "n" }] });
        tokio::time::timeout(std::time::Duration::from_secs(120), index)
            .await
            .expect("the index waited for the pass");
        assert!(!db.owners("c").await.contains(&1));
        db.set("balancer", doc! { "maxBytesPerSecond": 0 }).await;
        db.await_balance("c").await;
        assert_even(&db.counts("c").await);
        readings.verify(&db).await;
    });
}

async fn fail_point(cluster: &Cluster, shard: usize, name: &str, mode: &str) {
    let data = doc! { "nss": "iot.c", "shouldCheckForInterrupt": true };
    let command = doc! { "configureFailPoint": name, "mode": mode, "data": data };
    cluster.shards.direct[shard].database("admin").run_command(command).await.unwrap();
}

/// With the collection on rs1, since the fail points would stop the catalog on rs0 too.
async fn off_the_catalog() -> (Cluster, Db) {
    let cluster = cluster_with(&[1, 1, 1], &["--setParameter", "enableTestCommands=1"]).await;
    let db = cluster.shards.db(&cluster.proxy, "iot").await;
    db.admin(doc! { "enableSharding": "iot", "primaryShard": "rs1" }).await;
    db.shard("c", doc! { "k": 1 }).await;
    db.insert("c", (0..3000).map(|k| doc! { "_id": k, "k": k })).await;
    (cluster, db)
}

fn move_all() -> Document {
    doc! { "moveChunk": "iot.c", "find": { "k": 0 }, "to": "rs2", "_waitForDelete": true }
}

#[test]
fn a_stuck_batch_is_ended_and_tried_again_smaller() {
    run(async {
        let (cluster, db) = off_the_catalog().await;
        let points = [(2, "hangDuringBatchInsert"), (1, "hangDuringBatchRemove")];
        for (shard, name) in points {
            fail_point(&cluster, shard, name, "alwaysOn").await;
        }
        let moving = db.start(move_all());
        for (shard, name) in points {
            // mongod by itself would end one each minute, and so never four before this wait gives up.
            let aborted = async || {
                number(
                    server_status(&cluster, shard).await.get_document("transactions").unwrap(),
                    "totalAborted",
                )
            };
            eventually("batches have been ended", async || aborted().await >= 4).await;
            fail_point(&cluster, shard, name, "off").await;
        }
        assert_eq!(code(&moving.await.unwrap()), None);
        assert_eq!(db.counts("c").await, [0, 0, 3000]);
    });
}

/// A shard whose cache is full makes the marker wait, for room that the deletes would pin.
#[test]
fn a_range_deletion_has_written_nothing_while_it_waits_for_its_marker() {
    run(async {
        let (cluster, db) = off_the_catalog().await;
        let stop = cluster.proxy.stop_at("iot.c", Step::Before("delete"));
        let moving = db.start(move_all());
        stop.reached().await;
        let donor = &cluster.shards.direct[1];
        let mut blocker = donor.start_session().await.unwrap();
        let markers = donor.database("_shardgate").collection::<Document>("markers");
        eventually("the marker is locked", async || {
            blocker.start_transaction().await.unwrap();
            let lock = markers.update_one(doc! { "_id": "iot.c" }, doc! { "$set": { "locked": true } });
            lock.session(&mut blocker).await.is_ok() || blocker.abort_transaction().await.is_err()
        })
        .await;
        drop(stop);
        let batch = doc! { "appName": "shardgate", "active": false, "transaction.timeInactiveMicros": { "$gt": 300_000 } };
        let waiting = [doc! { "$currentOp": { "allUsers": true } }, doc! { "$match": batch }];
        eventually("a batch waits", async || {
            donor.database("admin").aggregate(waiting.clone()).await.unwrap().advance().await.unwrap()
        })
        .await;
        // This conflicts with any delete that is not yet committed.
        let copies = db.direct(1).collection::<Document>("c");
        assert_eq!(copies.delete_many(doc! {}).session(&mut blocker).await.unwrap().deleted_count, 3000);
        blocker.abort_transaction().await.unwrap();
        assert_eq!(code(&moving.await.unwrap()), None);
    });
}

#[test]
fn a_collection_larger_than_the_cache_spreads_with_many_indexes_and_large_documents() {
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let db = cluster.db("iot").await;
        let indexes = Vec::from_iter(
            (0..6).map(|at| doc! { "key": { format!("tags.f{at}"): 1 }, "name": format!("f{at}") }),
        );
        db.ok(doc! { "createIndexes": "c", "indexes": indexes }).await;
        let readings = Readings::load(&db, Some(doc! { "device": "hashed" }), 8000).await;
        let tag = || Document::from_iter((0..6).map(|at| (format!("f{at}"), rand::random::<i64>().into())));
        for first in (0..400).step_by(50) {
            let document = |id: i64| {
                let (text, tags) = if id % 50 == 0 { (4_000_000, 1000) } else { (100_000, 30) };
                doc! { "_id": -1 - id, "device": -1 - id, "text": "x".repeat(text), "tags": Vec::from_iter((0..tags).map(|_| tag())) }
            };
            db.collection("c").insert_many((first..first + 50).map(document)).await.unwrap();
        }
        let cache = doc! { "setParameter": 1, "wiredTigerEngineRuntimeConfig": "cache_size=64M" };
        for shard in &cluster.shards.direct {
            shard.database("admin").run_command(cache.clone()).await.unwrap();
        }
        db.set_chunk_size("c", 8).await;
        db.admin(doc! { "balancerStart": 1 }).await;
        db.await_balance("c").await;
        assert!(db.counts("c").await.iter().all(|&count| count > 0));
        assert_eq!(
            db.collection("c").delete_many(doc! { "_id": { "$lt": 0 } }).await.unwrap().deleted_count,
            400
        );
        assert_eq!(db.config("changelog", doc! { "details.note": "aborted" }).await, []);
        readings.verify(&db).await;
    });
}

#[test]
fn a_direct_write_is_not_forgotten_when_the_look_for_it_fails() {
    run(async {
        let (cluster, db) = off_the_catalog().await;
        let stop = cluster.proxy.stop_at("iot.c", Step::Deleting);
        let moving = db.start(move_all());
        stop.reached().await;
        // The first `find` is the batch's own, and the second looks the written document up.
        let data =
            doc! { "failCommands": ["find"], "namespace": "iot.c", "appName": "shardgate", "errorCode": 262 };
        let fail = |mode: Bson| {
            let (admin, command) = (
                cluster.shards.direct[1].database("admin"),
                doc! { "configureFailPoint": "failCommand", "mode": mode, "data": &data },
            );
            async move { number(&admin.run_command(command).await.unwrap(), "count") }
        };
        db.direct(1)
            .collection::<Document>("c")
            .update_one(doc! { "_id": 2999 }, doc! { "$set": { "v": 1 } })
            .await
            .unwrap();
        let before = fail(doc! { "skip": 1 }.into()).await;
        drop(stop);
        let wait =
            doc! { "waitForFailPoint": "failCommand", "timesEntered": before + 1, "maxTimeMS": 20_000 };
        // The leader's periodic look may have found the write first, and then nothing fails.
        let _ = cluster.shards.direct[1].database("admin").run_command(wait).await;
        fail("off".into()).await;
        let reply = moving.await.unwrap();
        assert!(reply.get_str("errmsg").is_ok_and(|cause| cause.contains("_id 2999 was written")), "{reply}");
    });
}
