//! From one secured replica set to two shards and back, under a writer.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::time::Duration;

use bson::{Document, doc};
use futures_util::TryStreamExt;
use mongodb::Collection;
use parking_lot::Mutex;

use super::{PASSWORD, Secured, Sets, admin, log_in, role, spread};
use crate::harness::{eventually, number, rows, run};

const LOADED: i64 = 5000;

/// Inserts a document and counts it in another collection, again and again, wherever it is pointed.
struct Writer {
    orders: Mutex<Collection<Document>>,
    written: AtomicI64,
    is_stopping: AtomicBool,
}

impl Writer {
    async fn write(self: Arc<Self>) {
        while !self.is_stopping.load(SeqCst) {
            let (orders, id) = (self.orders.lock().clone(), LOADED + self.written.load(SeqCst));
            orders.insert_one(doc! { "_id": id, "k": id % LOADED }).await.unwrap();
            let totals = orders.client().database("shop").collection::<Document>("totals");
            totals.update_one(doc! { "_id": 0 }, doc! { "$inc": { "n": 1 } }).upsert(true).await.unwrap();
            self.written.fetch_add(1, SeqCst);
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    async fn point_at(&self, uri: &str) {
        *self.orders.lock() = orders(uri).await;
        let target = self.written.load(SeqCst) + 5;
        eventually("the writer has gone on", async || self.written.load(SeqCst) >= target).await;
    }
}

async fn orders(uri: &str) -> Collection<Document> {
    log_in(&format!("{uri}&appName=till"), "shop").await.database("shop").collection("orders")
}

#[test]
fn a_secured_set_is_adopted_sharded_and_given_back_without_a_restart_or_a_lost_write() {
    run(async {
        let sets = Sets::start(&[3, 1]).await;
        let pids = |sets: &Sets| {
            Vec::from_iter(sets.sets.iter().flat_map(|set| set.members()).map(|member| member.pid()))
        };
        let (started, direct, root) = (pids(&sets), sets.uri(0), log_in(&sets.uri(0), "root").await);
        admin(&root, doc! { "createUser": "shop", "pwd": PASSWORD, "roles": [role("readWrite", "shop")] })
            .await;
        let first = orders(&direct).await;
        first
            .insert_many((0..LOADED).map(|id| doc! { "_id": id, "k": id, "padding": "x".repeat(980) }))
            .await
            .unwrap();
        first.create_index(mongodb::IndexModel::builder().keys(doc! { "k": 1 }).build()).await.unwrap();
        let writer =
            Arc::new(Writer { orders: Mutex::new(first), written: 0.into(), is_stopping: false.into() });
        let writing = tokio::spawn(writer.clone().write());

        let cluster = Secured::start(sets).await;
        let around = rows(&admin(&cluster.root, doc! { "listDirectClients": 1 }).await, "clients");
        let names = Vec::from_iter(around.iter().filter_map(|client| client.get_str("appName").ok()));
        assert_eq!(names, ["till"], "{around:?}");
        writer.point_at(&cluster.uri()).await;

        let added = admin(&cluster.root, doc! { "addShard": cluster.sets.sets[1].seed() }).await;
        assert_eq!(added.get("replacedUsers"), Some(&vec!["admin.root", "admin.shardgate"].into()));
        admin(&cluster.root, doc! { "shardCollection": "shop.orders", "key": { "k": 1 } }).await;
        // The leader sees a client that has stayed behind, with no more than the documented role.
        let forgotten = log_in(&format!("{direct}&appName=mongosh"), "shop").await;
        eventually("the direct client is named", async || {
            forgotten.database("shop").collection::<Document>("orders").find_one(doc! {}).await.unwrap();
            admin(&cluster.root, doc! { "clusterStatus": 1 }).await.to_string().contains("mongosh")
        })
        .await;
        admin(&cluster.root, doc! { "configureCollectionBalancing": "shop.orders", "chunkSize": 1 }).await;
        let on_second =
            log_in(&cluster.sets.uri(1), "shop").await.database("shop").collection::<Document>("orders");
        eventually("the collection is balanced", async || {
            let status = admin(&cluster.root, doc! { "balancerCollectionStatus": "shop.orders" }).await;
            status.get_bool("balancerCompliant").unwrap()
                && on_second.count_documents(doc! {}).await.unwrap() > 1500
        })
        .await;

        eventually("the second shard has left", async || {
            admin(&cluster.root, doc! { "removeShard": "rs1" }).await.get_str("state").unwrap() == "completed"
        })
        .await;
        writer.point_at(&direct).await;
        cluster.proxy.shutdown().await;
        writer.point_at(&direct).await;
        writer.is_stopping.store(true, SeqCst);
        writing.await.unwrap();

        let (shop, written) = (root.database("shop"), writer.written.load(SeqCst));
        let stored =
            shop.collection::<Document>("orders").find(doc! {}).sort(doc! { "_id": 1 }).await.unwrap();
        assert_eq!(
            crate::harness::ids(&stored.try_collect::<Vec<_>>().await.unwrap()),
            Vec::from_iter(0..LOADED + written)
        );
        assert_eq!(
            number(&shop.collection("totals").find_one(doc! {}).await.unwrap().unwrap(), "n"),
            written
        );
        assert_eq!(pids(&cluster.sets), started);
        assert!(!shop.list_collection_names().await.unwrap().contains(&"system.profile".to_owned()));
    });
}

#[test]
fn the_documented_role_is_enough_for_every_job_and_users_outlive_the_first_shard() {
    run(async {
        let cluster = Secured::start(Sets::start(&[1, 1]).await).await;
        let (root, db) = (&cluster.root, cluster.root.database("jobs"));
        admin(root, doc! { "addShard": cluster.sets.sets[1].seed() }).await;
        let reader = cluster.user("reader", &[role("read", "jobs")]).await;
        spread(root, "jobs").await;
        for command in [doc! { "undoReshardCollection": "jobs.c" }, doc! { "releaseOldLayout": "jobs.c" }] {
            assert_eq!(super::outcome(&reader.database("admin"), command).await, 13);
        }
        for command in [
            doc! { "createIndexes": "c", "indexes": [{ "key": { "k": 1, "secret": 1 }, "name": "i" }, { "key": { "x": 1 }, "name": "x" }] },
            doc! { "dropIndexes": "c", "index": "x" },
            doc! { "collMod": "c", "validator": { "k": { "$exists": true } }, "writeConcern": { "w": "majority" } },
            doc! { "create": "v", "viewOn": "c", "pipeline": [] },
            doc! { "insert": "plain", "documents": [{ "_id": 1 }] },
            doc! { "update": "c", "updates": [{ "q": { "_id": 9 }, "u": { "$set": { "k": 9 } }, "upsert": true }] },
            doc! { "dbStats": 1 },
        ] {
            assert_eq!(super::outcome(&db, command.clone()).await, 0, "{command}");
        }
        for command in [
            doc! { "analyzeShardKey": "jobs.c", "key": { "k": 1 } },
            doc! { "split": "jobs.c", "find": { "k": 1 } },
            doc! { "refineCollectionShardKey": "jobs.c", "key": { "k": 1, "secret": 1 } },
            doc! { "reshardCollection": "jobs.c", "key": { "_id": "hashed" }, "keepOldLayout": true },
            doc! { "undoReshardCollection": "jobs.c" },
            doc! { "reshardCollection": "jobs.c", "key": { "_id": "hashed" }, "keepOldLayout": true },
            doc! { "releaseOldLayout": "jobs.c" },
            doc! { "renameCollection": "jobs.c", "to": "jobs.d" },
            doc! { "checkCluster": 1 },
            doc! { "clusterStatus": 1 },
            doc! { "currentOp": 1 },
            doc! { "shardCollection": "jobs.e", "key": { "_id": "hashed" } },
            doc! { "unshardCollection": "jobs.d", "toShard": "rs1" },
            doc! { "movePrimary": "jobs", "to": "rs1" },
        ] {
            admin(root, command).await;
        }
        assert_eq!(super::outcome(&db, doc! { "drop": "e" }).await, 0);
        let second = log_in(&cluster.sets.uri(1), "root").await;
        admin(&second, doc! { "createUser": "private", "pwd": PASSWORD, "roles": ["root"] }).await;
        eventually("only its heir's own user keeps the first shard", async || {
            super::outcome(&root.database("admin"), doc! { "removeShard": "rs0" }).await == 20
        })
        .await;
        admin(&second, doc! { "dropUser": "private" }).await;

        // The account gets another role around the proxies, all before the next copy.
        let (first, mut renamed) = (log_in(&cluster.sets.uri(0), "root").await, super::documented_role());
        renamed.insert("createRole", "successor");
        for command in [
            renamed,
            doc! { "updateUser": "shardgate", "roles": ["successor"] },
            doc! { "dropRole": "shardgate" },
        ] {
            admin(&first, command).await;
        }
        eventually("the first shard has left", async || {
            admin(root, doc! { "removeShard": "rs0" }).await.get_str("state").unwrap() == "completed"
        })
        .await;
        for client in [reader, log_in(&cluster.uri(), "reader").await] {
            assert_eq!(
                client.database("jobs").collection::<Document>("d").count_documents(doc! {}).await.unwrap(),
                5
            );
        }
    });
}
