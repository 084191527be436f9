//! Streams while shards join, leave and fail.

use bson::{Document, doc};
use shardgate::Proxy;

use super::Stream;
use crate::harness::{Shards, code, eventually, run};

#[test]
fn a_stream_from_before_the_proxy_follows_shards_that_join_and_leave() {
    run(async {
        let shards = Shards::start(&[1, 1]).await;
        let direct = shards.sets[0].members()[0].address();
        let before = Stream::open(direct, "d", "c", doc! {}, &[]).await.token;
        let mut settings = shards.settings();
        settings.failover_wait_ms = 5000;
        let proxy = Proxy::start(settings).await.unwrap();
        let db = shards.db(&proxy, "d").await;
        db.insert("c", [doc! { "_id": 1 }]).await;
        let mut live = Stream::of(&db, doc! { "resumeAfter": &before }).await;
        assert_eq!(live.summary(1).await, ["insert 1"]);

        // With one shard, tokens also work without the proxy.
        db.insert("c", [doc! { "_id": 2 }]).await;
        let mut back = Stream::open(direct, "d", "c", doc! { "resumeAfter": &live.token }, &[]).await;
        assert_eq!(back.summary(1).await, ["insert 2"]);

        // What the set did before it joined, or does after it has left, is not the cluster's.
        let foreign = async || {
            db.direct(1).collection::<Document>("c").insert_one(doc! { "_id": 99 }).await.unwrap();
            db.direct(1).drop().await.unwrap();
        };
        foreign().await;
        shards.add_to(&db.client).await;
        db.ranged("c", "_id", &[0]).await;
        db.insert("c", [doc! { "_id": 3 }]).await;
        eventually("the shard has left", async || {
            db.admin(doc! { "removeShard": "rs1" }).await.get_str("state").unwrap() == "completed"
        })
        .await;
        foreign().await;
        db.insert("c", [doc! { "_id": 4 }]).await;
        assert_eq!(live.summary(3).await, ["insert 2", "insert 3", "insert 4"]);
        let mut late = Stream::of(&db, doc! { "resumeAfter": &before }).await;
        assert_eq!(late.summary(4).await, ["insert 1", "insert 2", "insert 3", "insert 4"]);

        let length = |stream: &Stream| stream.token.get_str("_data").unwrap().len();
        let alone = length(&Stream::of(&db, doc! {}).await);
        // Until the stream has read the shard to its end, and its token no longer names it.
        while length(&live) > alone {
            db.insert("other", [doc! {}]).await;
            assert_eq!(live.batch(1).await, []);
        }
        shards.sets[1].members()[0].kill();
        db.insert("c", [doc! { "_id": 5 }]).await;
        assert_eq!(live.summary(1).await, ["insert 5"]);
        let watch = doc! { "aggregate": "c", "pipeline": [{ "$changeStream": { "resumeAfter": before } }], "cursor": {} };
        assert_eq!(code(&db.reply(watch).await), Some(286));
    });
}

#[test]
fn a_dead_shard_stops_only_the_streams_that_need_it_and_loses_them_nothing() {
    run(async {
        let cluster =
            crate::harness::Cluster::start_with(&[1, 1], |settings| settings.failover_wait_ms = 5000).await;
        let (near, far) = (cluster.db("near").await, cluster.db("far").await);
        far.ranged("c", "_id", &[0]).await;
        let (mut whole, mut spread) = (Stream::of(&near, doc! {}).await, Stream::of(&far, doc! {}).await);
        far.ok(doc! { "insert": "c", "documents": [{ "_id": 1 }], "writeConcern": { "w": "majority" } })
            .await;
        let member = &cluster.shards.sets[1].members()[0];
        member.kill();
        let mut reply = doc! { "ok": 1 };
        while code(&reply).is_none() {
            reply = spread.socket.command("far", doc! { "getMore": spread.id, "collection": "c" }).await;
        }
        assert!(crate::harness::has_label(&reply, "ResumableChangeStreamError"), "{reply}");
        let mut fresh = Stream::of(&near, doc! {}).await;
        near.insert("c", [doc! { "_id": 2 }]).await;
        assert_eq!([whole.summary(1).await, fresh.summary(1).await], [["insert 2"]; 2]);

        member.restart().await.unwrap();
        eventually("the shard serves again", async || {
            code(&far.reply(doc! { "count": "c" }).await).is_none()
        })
        .await;
        assert_eq!(
            Stream::of(&far, doc! { "resumeAfter": spread.token }).await.summary(1).await,
            ["insert 1"]
        );
        near.admin(doc! { "moveCollection": "near.c", "toShard": "rs1" }).await;
        near.insert("c", [doc! { "_id": 3 }]).await;
        assert_eq!([whole.summary(1).await, fresh.summary(1).await], [["insert 3"]; 2]);
    });
}
