//! What the catalog keeps, and what a change reads of it, doesn't grow with the number of collections.

use bson::spec::BinarySubtype;
use bson::{Binary, Bson, DateTime, Document, Uuid, doc};
use futures_util::TryStreamExt;
use mongodb::Database;
use shardgate::Proxy;

use crate::harness::socket::session;
use crate::harness::{Cluster, Db, Shards, code, eventually, number, run};

fn catalog(shards: &Shards) -> Database {
    shards.direct[0].database("_shardgate")
}

async fn all(shards: &Shards, name: &str, filter: Document) -> Vec<Document> {
    catalog(shards).collection(name).find(filter).await.unwrap().try_collect().await.unwrap()
}

async fn edit(shards: &Shards, name: &str, update: Document) {
    catalog(shards).collection::<Document>(name).update_many(doc! {}, update).await.unwrap();
}

async fn session_bytes(shards: &Shards) -> usize {
    let records = [all(shards, "retries", doc! {}).await, all(shards, "sessions", doc! {}).await].concat();
    records.iter().map(|record| record.get_binary_generic("sessions").unwrap().len()).sum()
}

/// Runs a retryable increment, and gives the command for retries.
async fn increment(db: &Db, collection: &str) -> Document {
    let update = doc! { "q": { "k": 1 }, "u": { "$inc": { "n": 1 } }, "upsert": true };
    let command = doc! { "update": collection, "updates": [update], "lsid": session(), "txnNumber": 1_i64 };
    db.ok(command.clone()).await;
    command
}

async fn runs_once(db: &Db, retry: &Document) {
    db.ok(retry.clone()).await;
    assert_eq!(number(&db.find(retry.get_str("update").unwrap(), doc! {}).await[0], "n"), 1);
}

/// Starts a proxy, whose first note of the routing's age is then made an hour old.
async fn start_an_hour_later(shards: &Shards) -> Proxy {
    catalog(shards).collection::<Document>("ages").delete_many(doc! {}).await.unwrap();
    let proxy = Proxy::start(shards.settings()).await.unwrap();
    eventually("the age is noted", async || !all(shards, "ages", doc! {}).await.is_empty()).await;
    let then = DateTime::from_millis(DateTime::now().timestamp_millis() - 3_600_000);
    edit(shards, "ages", doc! { "$set": { "at": then } }).await;
    proxy
}

#[test]
fn collections_share_a_donors_sessions_until_the_retry_window_ends() {
    const SESSIONS: usize = 200;
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let db = cluster.db("app").await;
        for _ in 0..SESSIONS {
            db.ok(doc! { "insert": "log", "documents": [{}], "lsid": session(), "txnNumber": 1_i64, "writeConcern": { "w": 1 } }).await;
        }
        let mut retries = Vec::new();
        for name in ["a", "b", "c", "dropped"] {
            db.shard(name, doc! { "k": 1 }).await;
            retries.push(increment(&db, name).await);
            db.move_key(name, doc! { "k": 1 }, 1).await;
        }
        db.ok(doc! { "drop": "dropped" }).await;
        let refused = retries.pop().unwrap();
        // The proxy's own sessions count too, but a second copy would take more than this.
        let Cluster { proxy, shards } = cluster;
        assert!((SESSIONS * 24..SESSIONS * 48).contains(&session_bytes(&shards).await));

        let other = Proxy::start(shards.settings()).await.unwrap();
        for db in [&db, &shards.db(&other, "app").await] {
            for retry in &retries {
                runs_once(db, retry).await;
            }
            assert_eq!(code(&db.reply(refused.clone()).await), Some(217));
        }
        other.shutdown().await;
        proxy.shutdown().await;

        let proxy = start_an_hour_later(&shards).await;
        let db = shards.db(&proxy, "app").await;
        eventually("the sessions are gone", async || session_bytes(&shards).await == 0).await;
        assert_eq!(all(&shards, "retries", doc! { "retired": null }).await, []);
        // The proxy has forgotten them too.
        db.ok(refused).await;
        proxy.shutdown().await;
    });
}

/// Lists more databases, each with a zoned collection like `model.c`, as if they had been there from the start.
async fn add_tenants(shards: &Shards, numbers: std::ops::Range<usize>) {
    let uuids = Vec::from_iter(numbers.map(|number| (format!("tenant{number}"), Uuid::new())));
    for (name, model) in [
        ("databases", doc! { "_id": "model" }),
        ("collections", doc! { "_id": "model.c" }),
        ("chunks", doc! { "ns": "model.c" }),
        ("tags", doc! { "ns": "model.c" }),
    ] {
        let model = all(shards, name, model).await.remove(0);
        let copy = |(database, uuid): &(String, Uuid)| {
            let (mut record, ns) = (model.clone(), format!("{database}.c"));
            record.remove("_id");
            record.extend(match name {
                "databases" => doc! { "_id": database },
                "collections" => doc! { "_id": ns, "uuid": *uuid },
                _ => doc! { "ns": ns, "uuid": *uuid },
            });
            record
        };
        catalog(shards).collection::<Document>(name).insert_many(uuids.iter().map(copy)).await.unwrap();
    }
}

/// The most documents that one of the catalog's operations read, while a collection was sharded, split and dropped.
async fn most_read(shards: &Shards) -> i64 {
    let proxy = Proxy::start(shards.settings()).await.unwrap();
    let db = shards.db(&proxy, "app").await;
    db.admin(doc! { "enableSharding": "app" }).await;
    catalog(shards).run_command(doc! { "profile": 2 }).await.unwrap();
    db.shard("c", doc! { "k": 1 }).await;
    db.split("c", doc! { "k": 1 }).await;
    db.ok(doc! { "drop": "c" }).await;
    catalog(shards).run_command(doc! { "profile": 0 }).await.unwrap();
    proxy.shutdown().await;
    let operations = all(shards, "system.profile", doc! { "docsExamined": { "$exists": true } }).await;
    catalog(shards).collection::<Document>("system.profile").drop().await.unwrap();
    operations.iter().map(|operation| number(operation, "docsExamined")).max().unwrap()
}

#[test]
fn a_change_reads_as_little_among_3000_tenants_as_among_30() {
    run(async {
        let cluster = Cluster::start(&[1]).await;
        let db = cluster.db("model").await;
        db.shard("c", doc! { "k": 1 }).await;
        db.admin(doc! { "addShardToZone": "rs0", "zone": "z" }).await;
        db.admin(doc! { "updateZoneKeyRange": "model.c", "min": { "k": 0 }, "max": { "k": 9 }, "zone": "z" })
            .await;
        let Cluster { proxy, shards } = cluster;
        proxy.shutdown().await;
        for tenants in [0..30, 30..3000] {
            add_tenants(&shards, tenants.clone()).await;
            let most = most_read(&shards).await;
            assert!((1..15).contains(&most), "{most} among {} tenants", tenants.end);
        }
    });
}

#[test]
fn a_catalog_of_format_1_opens_whole_and_is_raised_once_no_older_proxy_runs() {
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let db = cluster.db("app").await;
        for name in ["a", "b", "gone"] {
            db.shard(name, doc! { "k": 1 }).await;
        }
        db.admin(doc! { "addShardToZone": "rs0", "zone": "z" }).await;
        db.admin(
            doc! { "updateZoneKeyRange": "app.zoned", "min": { "k": 0 }, "max": { "k": 9 }, "zone": "z" },
        )
        .await;
        let first = increment(&db, "a").await;
        db.move_key("a", doc! { "k": 1 }, 1).await;
        let Cluster { proxy, shards } = cluster;
        proxy.shutdown().await;

        // Takes away all that format 1 lacks, and gives the collection its own copy of the sessions.
        for name in ["sessions", "removals", "ages"] {
            catalog(&shards).collection::<Document>(name).drop().await.unwrap();
        }
        for name in ["databases", "collections", "tags"] {
            catalog(&shards).collection::<Document>(name).drop_indexes().await.unwrap();
        }
        let Some(Bson::Binary(id)) = first.get_document("lsid").unwrap().get("id") else { panic!("{first}") };
        let own =
            Binary { subtype: BinarySubtype::Generic, bytes: [&id.bytes[..], &1_i64.to_le_bytes()].concat() };
        edit(&shards, "retries", doc! { "$set": { "sessions": own }, "$unset": { "shared": 1 } }).await;
        edit(&shards, "tags", doc! { "$unset": { "version": 1 } }).await;
        edit(&shards, "routing", doc! { "$set": { "format": 1 }, "$unset": { "upgraded": 1, "expired": 1 } })
            .await;
        edit(&shards, "version", doc! { "$set": { "format": 1 } }).await;
        let proxies = catalog(&shards).collection::<Document>("mongos");
        proxies.insert_one(doc! { "_id": "older:1", "ping": DateTime::MAX }).await.unwrap();

        // What is stored meanwhile is all that an older proxy needs.
        let proxy = Proxy::start(shards.settings()).await.unwrap();
        let db = shards.db(&proxy, "app").await;
        let second = increment(&db, "b").await;
        db.move_key("b", doc! { "k": 1 }, 1).await;
        db.ok(doc! { "drop": "gone" }).await;
        db.expect_codes("admin", [(118, doc! { "split": "app.gone", "middle": { "k": 1 } })]).await;
        assert_eq!(all(&shards, "sessions", doc! {}).await, []);
        assert_eq!(all(&shards, "routing", doc! { "format": 1 }).await.len(), 1);

        proxies.delete_one(doc! { "_id": "older:1" }).await.unwrap();
        eventually("the format is raised", async || {
            !all(&shards, "version", doc! { "format": 2 }).await.is_empty()
        })
        .await;
        // This replaces the record that has the collection's own copy.
        db.split("a", doc! { "k": 100 }).await;
        db.move_key("a", doc! { "k": 100 }, 0).await;
        db.move_key("a", doc! { "k": 100 }, 1).await;
        let other = Proxy::start(shards.settings()).await.unwrap();
        for db in [&db, &shards.db(&other, "app").await] {
            runs_once(db, &first).await;
            runs_once(db, &second).await;
        }
        let still_in_use = db.admin_reply(doc! { "removeShardFromZone": "rs0", "zone": "z" }).await;
        assert!(code(&still_in_use).is_some(), "{still_in_use}");
        let indexes =
            catalog(&shards).collection::<Document>("collections").list_index_names().await.unwrap();
        assert_eq!(indexes, ["_id_", "revision", "uuid"]);
        other.shutdown().await;
        proxy.shutdown().await;
    });
}
