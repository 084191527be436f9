//! Shards of different versions. `make test-versions` sets `OTHER_MONGO_BIN`; without it both are alike.

use std::path::PathBuf;

use bson::doc;
use shardgate::Proxy;
use shardgate::dev::{ReplicaSet, mongo_bin};

use crate::harness::{Shards, Traffic, number, run};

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
