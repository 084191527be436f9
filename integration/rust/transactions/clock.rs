//! The one cluster time.

use bson::{Document, Timestamp, doc};

use super::{KEYS, add, adding, counters, fixture};
use crate::harness::{Cluster, Socket, code, run, shared};

fn ahead(seconds: u32) -> Document {
    let time =
        Timestamp { time: (bson::DateTime::now().timestamp_millis() / 1000) as u32 + seconds, increment: 1 };
    let hash = bson::Binary { subtype: bson::spec::BinarySubtype::Generic, bytes: vec![0; 20] };
    doc! { "ping": 1, "$clusterTime": { "clusterTime": time, "signature": { "hash": hash, "keyId": 0_i64 } } }
}

#[test]
fn each_of_a_clients_writes_has_a_later_time_on_any_shard_through_any_proxy() {
    run(async {
        let cluster = shared().await;
        let (db, proxy) = (fixture(cluster, "clock_order").await, cluster.another_proxy().await);
        let (other, mut last) = (cluster.shards.db(&proxy, &db.name).await, db.ok(add(1, 1)).await);
        for round in 0..60 {
            // Most writes go to one shard, whose own clock would run ahead of the others'.
            let mut write = add([1, 1, 1, 101, 201][round % 5], 1);
            write.insert("$clusterTime", last.get("$clusterTime"));
            let reply = [&db, &other][round % 2].ok(write).await;
            assert!(
                reply.get_timestamp("operationTime").unwrap() > last.get_timestamp("operationTime").unwrap()
            );
            last = reply;
        }
        proxy.shutdown().await;
    });
}

#[test]
fn neither_a_client_nor_a_shard_drags_the_clock_far_ahead() {
    run(async {
        let cluster = Cluster::start(&[1, 1, 1]).await;
        let db = fixture(&cluster, "clock_skew").await;
        let is_near = async |key| {
            let limit =
                ahead(600).get_document("$clusterTime").unwrap().get_timestamp("clusterTime").unwrap();
            db.ok(add(key, 1)).await.get_timestamp("operationTime").unwrap() < limit
        };
        db.admin(ahead(86_400)).await;
        assert!(is_near(1).await);

        let primary = cluster.shards.sets[2].primary().await.unwrap().address();
        Socket::connect(primary).await.ok("admin", ahead(86_400)).await;
        assert!(!is_near(201).await);
        assert!(is_near(101).await);
        adding(&db, &[1, 101]).await.commit(&db).await;
        let commit = db.admin_reply(adding(&db, &KEYS).await.ending("commitTransaction")).await;
        let snapshot = db.reply(doc! { "find": "c", "readConcern": { "level": "snapshot" } }).await;
        for refusal in [commit, snapshot] {
            assert!(
                code(&refusal).is_some() && refusal.get_str("errmsg").unwrap().contains("rs2"),
                "{refusal}"
            );
        }
        assert_eq!(counters(&db).await, [2, 2, 1]);
    });
}
