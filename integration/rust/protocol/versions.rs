//! Shards of different versions. `make test-versions` sets `OTHER_MONGO_BIN`; without it both are alike.

use std::path::PathBuf;

use bson::{Bson, Document, doc};
use shardgate::Proxy;
use shardgate::dev::{ReplicaSet, mongo_bin};

use crate::harness::{Cluster, Shards, Traffic, code, number, rows, run};

#[test]
fn the_oldest_shard_sets_the_wire_version_and_chunks_move_both_ways() {
    run(async {
        let other = std::env::var_os("OTHER_MONGO_BIN").map_or_else(|| mongo_bin().unwrap(), PathBuf::from);
        let (first, second) =
            tokio::join!(ReplicaSet::start("rs0", 1), ReplicaSet::start_from(&other, "rs1", 1));
        let shards = Shards::of(vec![first.unwrap(), second.unwrap()]).await;
        let proxy = Proxy::start(shards.settings()).await.unwrap();
        let db = shards.db(&proxy, "app").await;
        shards.add_to(&db.client).await;
        db.admin(doc! { "enableSharding": "app", "primaryShard": "rs0" }).await;
        db.shard("c", doc! { "k": 1 }).await;
        db.split("c", doc! { "k": 100 }).await;

        let mut traffic = Traffic::new(&db).await;
        traffic.add_strict_clients(&db).await;
        for to in [1, 0, 1] {
            db.move_key("c", doc! { "k": 100 }, to).await;
        }
        traffic.verify(&db).await;

        let advertised = number(&db.admin(doc! { "hello": 1 }).await, "maxWireVersion");
        let mut oldest = 25;
        for shard in &shards.direct {
            let hello = shard.database("admin").run_command(doc! { "hello": 1 }).await.unwrap();
            oldest = oldest.min(number(&hello, "maxWireVersion"));
        }
        assert_eq!(advertised, oldest);
        proxy.shutdown().await;
    });
}

/// Lists the simple collation with each index that has no other, as mongod does from 9.0.
fn list_simple_collation(reply: &mut Document) {
    let Ok(Ok(batch)) = reply.get_document_mut("cursor").map(|cursor| cursor.get_array_mut("firstBatch"))
    else {
        return;
    };
    for index in batch.iter_mut().filter_map(Bson::as_document_mut) {
        if ["v", "key", "name"].iter().all(|field| index.contains_key(field))
            && !index.contains_key("collation")
        {
            index.insert("collation", doc! { "locale": "simple" });
        }
    }
}

#[test]
fn an_index_that_is_listed_with_the_simple_collation_counts_as_simple() {
    run(async {
        let (first, second) =
            tokio::join!(ReplicaSet::start_relayed("rs0", 1, &[]), ReplicaSet::start("rs1", 1));
        let shards = Shards::of(vec![first.unwrap(), second.unwrap()]).await;
        shards.sets[0].relays()[0].edit_replies(list_simple_collation);
        let cluster = Cluster::on(shards, |_| {}).await;
        let db = cluster.db("app").await;
        let index = doc! { "key": { "k": 1 }, "name": "k", "unique": true };
        db.ok(doc! { "createIndexes": "c", "indexes": [index] }).await;
        db.insert("c", (0..20).map(|id| doc! { "_id": id, "k": format!("{id:02}") })).await;
        assert!(db.query(doc! { "listIndexes": "c" }).await.iter().all(|own| own.contains_key("collation")));

        db.shard("c", doc! { "k": 1 }).await;
        db.split("c", doc! { "k": "10" }).await;
        db.move_key("c", doc! { "k": "10" }, 1).await;
        assert_eq!(db.counts("c").await, [10, 10]);
        let findings = rows(&db.admin(doc! { "diagnoseCluster": 1 }).await, "findings");
        assert_eq!(findings.iter().find(|own| own.get_str("ns").is_ok()), None);
        assert!(code(&db.reply(doc! { "dropIndexes": "c", "index": "k" }).await).is_some());
        db.move_key("c", doc! { "k": "10" }, 0).await;
        db.admin(doc! { "reshardCollection": "app.c", "key": { "k": "hashed" } }).await;
        assert_eq!(db.find("c", doc! {}).await.len(), 20);
    });
}
