//! A job that can't be stored, can't be read or takes long keeps no other from running.

use bson::oid::ObjectId;
use bson::{Document, doc};
use mongodb::Collection;
use tokio::task::JoinHandle;

use crate::harness::{Cluster, Db, Shards, code, eventually, rows, run, shared};

fn jobs(cluster: &Cluster) -> Collection<Document> {
    cluster.shards.direct[0].database("_shardgate").collection("jobs")
}

/// Makes the catalog refuse the documents that don't match.
async fn demand(cluster: &Cluster, collection: &str, validator: Document) {
    let catalog = cluster.shards.direct[0].database("_shardgate");
    catalog.run_command(doc! { "collMod": collection, "validator": validator }).await.unwrap();
}

#[test]
fn a_reply_that_is_too_large_to_store_reaches_its_client_cut_short() {
    run(async {
        let db = shared().await.db("bad_job_size").await;
        db.ranged("c", "k", &[100]).await;
        let reply = db.reply(doc! { "dropIndexes": "c", "index": "x".repeat(9 << 20) }).await;
        assert_eq!(code(&reply), Some(27));
        assert!(reply.get_str("errmsg").unwrap().starts_with("index not found"));
        let long = db.ns(&"x".repeat(9 << 20));
        assert!(code(&db.admin_reply(doc! { "shardCollection": long, "key": { "k": 1 } }).await).is_some());
        db.split("c", doc! { "k": 200 }).await;
    });
}

#[test]
fn a_change_that_the_catalog_refuses_stops_no_other() {
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let db = cluster.db("app").await;
        db.shard("bad", doc! { "k": 1 }).await;
        db.shard("good", doc! { "k": 1 }).await;
        db.insert("bad", [doc! { "_id": 1, "k": 1 }]).await;

        // A split has done nothing yet, and a move can still roll back.
        demand(&cluster, "chunks", doc! { "ns": { "$ne": "app.bad" } }).await;
        let split = doc! { "split": "app.bad", "middle": { "k": 5 } };
        db.expect_codes(
            "admin",
            [(125, split), (125, doc! { "moveChunk": "app.bad", "find": { "k": 1 }, "to": "rs1" })],
        )
        .await;
        assert_eq!(db.owners("bad").await, [0]);
        assert_eq!(db.find("bad", doc! { "k": 1 }).await.len(), 1);

        demand(&cluster, "changelog", doc! { "ns": { "$ne": "app.good" } }).await;
        db.split("good", doc! { "k": 5 }).await;

        // A drop can't go back, so it keeps its collection on hold until it can be recorded.
        db.await_settled("bad").await;
        demand(&cluster, "retries", doc! { "retired.name": { "$ne": "app.bad" } }).await;
        let dropping = db.start_here(doc! { "drop": "bad" });
        let routing = cluster.shards.direct[0].database("_shardgate").collection::<Document>("routing");
        let given_up = async || routing.find_one(doc! { "failures": { "$gte": 5 } }).await.unwrap().is_some();
        eventually("the catalog has refused the drop", given_up).await;
        db.split("good", doc! { "k": 6 }).await;
        assert!(!dropping.is_finished());
        demand(&cluster, "retries", doc! {}).await;
        assert_eq!(code(&dropping.await.unwrap()), None);
        assert_eq!((db.listing("bad").await, db.chunks("good").await.len()), (None, 3));
        cluster.proxy.shutdown().await;
    });
}

#[test]
fn a_job_that_cannot_be_read_is_named_and_reserves_only_its_scope() {
    run(async {
        let cluster = Cluster::start(&[1]).await;
        let db = cluster.db("app").await;
        db.shard("reserved", doc! { "k": 1 }).await;
        db.shard("free", doc! { "k": 1 }).await;
        let (queued, started) = (ObjectId::new(), ObjectId::new());
        let newer = |id, scope, started| doc! { "_id": id, "scope": scope, "task": { "compress": {} }, "started": started, "cancelled": false };
        let strange =
            [newer(queued, "app.reserved", false), newer(started, "other", true), doc! { "_id": 7 }];
        jobs(&cluster).insert_many(strange).await.unwrap();

        let waiting = db.start(doc! { "split": "app.reserved", "middle": { "k": 1 } });
        let split = doc! { "scope": "app.reserved", "task.split": { "$exists": true }, "finished": null };
        eventually("it is queued", async || jobs(&cluster).find_one(split.clone()).await.unwrap().is_some())
            .await;
        db.split("free", doc! { "k": 1 }).await;
        db.split("free", doc! { "k": 2 }).await;
        assert_eq!(db.chunks("reserved").await.len(), 1);

        let moves = rows(&db.admin(doc! { "listMoves": 1 }).await, "moves");
        assert_eq!(Vec::from_iter(moves.iter().map(|row| row.get_str("state").unwrap())), ["unreadable"; 3]);
        let problem = moves[1].get_str("problem").unwrap();
        assert!(problem.contains(&queued.to_hex()) && problem.contains("compress"), "{problem}");
        let status = rows(&db.admin(doc! { "clusterStatus": 1 }).await, "jobs");
        assert_eq!(
            Vec::from_iter(status.iter().map(|row| row.get_str("ns").unwrap())),
            ["", "app.reserved", "other"]
        );

        db.expect_codes("admin", [(115, doc! { "cancelMove": started })]).await;
        assert!(db.admin(doc! { "cancelMove": queued }).await.get_bool("cancelled").unwrap());
        assert_eq!(code(&waiting.await.unwrap()), None);
        cluster.proxy.shutdown().await;
    });
}

/// Starts a build of the indexes `a` and `b`, and returns when rs0 has finished and rs1 is in the middle of it.
async fn start_build(db: &Db) -> JoinHandle<Document> {
    let indexes = ["a", "b"].map(|name| doc! { "key": { name: 1 }, "name": name });
    let building = db.start_here(doc! { "createIndexes": "c", "indexes": indexes.to_vec() });
    for (shard, field) in [(0, "key"), (1, "buildUUID")] {
        eventually("the build has got there", async || {
            let list = doc! { "listIndexes": "c", "includeBuildUUIDs": true };
            let listed = db.direct(shard).run_command(list).await.unwrap();
            let last = rows(listed.get_document("cursor").unwrap(), "firstBatch").pop().unwrap();
            let index = last.get_document("spec").unwrap_or(&last);
            last.contains_key(field) && matches!(index.get_str("name"), Ok("a" | "b"))
        })
        .await;
    }
    building
}

#[test]
fn a_drop_ends_an_index_build() {
    run(async {
        let shards = Shards::start_with(&[1, 1], &["--setParameter", "enableTestCommands=1"]).await;
        let Cluster { proxy, shards } = Cluster::on(shards, |_| {}).await;
        let db = shards.db(&proxy, "app").await;
        let hang = async |mode| {
            let command = doc! { "configureFailPoint": "hangAfterStartingIndexBuild", "mode": mode };
            shards.direct[1].database("admin").run_command(command).await.unwrap();
        };
        let prepare = async || {
            hang("off").await;
            db.ranged("c", "k", &[100]).await;
            db.insert("c", [doc! { "k": 1 }, doc! { "k": 101 }]).await;
            db.ok(doc! { "createIndexes": "c", "indexes": [{ "key": { "old": 1 }, "name": "old" }] }).await;
            hang("alwaysOn").await;
        };
        prepare().await;

        // None of these concerns the whole build.
        let building = start_build(&db).await;
        db.ok(doc! { "dropIndexes": "c", "index": "old" }).await;
        db.expect_codes("app", [(12587, doc! { "dropIndexes": "c", "index": "a" })]).await;
        assert!(!building.is_finished());
        db.ok(doc! { "dropIndexes": "c", "index": ["a", "b"] }).await;
        assert_eq!(code(&building.await.unwrap()), Some(276));
        let building = start_build(&db).await;
        db.ok(doc! { "dropIndexes": "c", "index": "*" }).await;
        assert_eq!(code(&building.await.unwrap()), Some(276));
        for shard in 0..2 {
            let names = db.direct(shard).collection::<Document>("c").list_index_names().await.unwrap();
            assert_eq!(names, ["_id_", "k_1"]);
        }

        let building = start_build(&db).await;
        db.ok(doc! { "drop": "c" }).await;
        assert_eq!(code(&building.await.unwrap()), Some(276));
        prepare().await;
        let building = start_build(&db).await;
        db.ok(doc! { "dropDatabase": 1 }).await;
        assert_eq!(code(&building.await.unwrap()), Some(276));
        assert!(db.names_on(0).await.is_empty() && db.names_on(1).await.is_empty());
        proxy.shutdown().await;
    });
}
