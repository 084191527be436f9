//! Collections that share their chunks.

use bson::{Bson, Document, doc};
use shardgate::{Proxy, Step};

use crate::harness::{Cluster, Db, Shards, Traffic, code, eventually, number, run, shared};
use crate::operating::audit;
use crate::operating::operator::says;

/// Each chunk's lower bound and shard.
async fn layout(db: &Db, name: &str) -> Vec<(Vec<Bson>, usize)> {
    let bound = |chunk: &Document| chunk.get_document("min").unwrap().values().cloned().collect();
    db.chunks(name).await.iter().map(|chunk| (bound(chunk), Db::owner(chunk))).collect()
}

/// The order `n` belongs to the user whose `k` is `n`.
async fn add_orders(db: &Db) {
    db.insert("orders", (0..300).map(|id| doc! { "_id": id, "user": id, "n": 0 })).await;
    db.ok(doc! { "createIndexes": "orders", "indexes": [{ "key": { "user": 1 }, "name": "user" }] }).await;
}

fn joining(db: &Db, command: &str) -> Document {
    doc! { command: db.ns("orders"), "key": { "user": 1 }, "colocateWith": db.ns("c") }
}

async fn assert_together(db: &Db) {
    assert_eq!(layout(db, "orders").await, layout(db, "c").await);
    eventually("the documents lie together", async || {
        db.placement("orders").await == db.placement("c").await
    })
    .await;
    let listings = [db.listing("c").await.unwrap(), db.listing("orders").await.unwrap()];
    assert!(
        listings[0].contains_key("colocation")
            && listings[0].get("colocation") == listings[1].get("colocation")
    );
}

async fn shop(cluster: &Cluster, name: &str) -> Db {
    let db = cluster.db(name).await;
    db.ranged("c", "k", &[100, 200]).await;
    db.insert("c", (0..300).map(|id| doc! { "_id": id, "k": id })).await;
    add_orders(&db).await;
    db.admin(joining(&db, "shardCollection")).await;
    assert_together(&db).await;
    db
}

#[test]
fn a_group_splits_merges_and_moves_as_one_until_a_member_leaves() {
    run(async {
        let db = shop(shared().await, "colocated_chunks").await;
        db.split("orders", doc! { "user": 50 }).await;
        db.split("c", doc! { "k": 250 }).await;
        db.move_key("orders", doc! { "user": 50 }, 1).await;
        db.admin(doc! { "mergeChunks": db.ns("c"), "bounds": [{ "k": 50 }, { "k": 200 }] }).await;
        assert_eq!(db.owners("orders").await, [0, 1, 2, 2]);
        assert_together(&db).await;
        says(&db, "status", 0, "with colocated_chunks.orders").await;

        let join = doc! { "$lookup": { "from": "orders", "localField": "k", "foreignField": "user", "as": "orders" } };
        let (asked, reply) = db
            .asked(doc! { "aggregate": "c", "pipeline": [{ "$match": { "k": 60 } }, join], "cursor": {} })
            .await;
        assert!(asked == [1] && reply.to_string().contains(r#""user": 60"#), "{reply}");

        db.admin(doc! { "setAllowMigrations": db.ns("orders"), "allowMigrations": false }).await;
        let moving = doc! { "moveChunk": db.ns("c"), "find": { "k": 0 }, "to": "rs2" };
        assert_eq!(code(&db.admin_reply(moving.clone()).await), Some(117));
        db.admin(doc! { "setAllowMigrations": db.ns("orders"), "allowMigrations": true }).await;

        says(&db, "colocate colocated_chunks.orders --leave", 0, "is in no group").await;
        db.admin(moving).await;
        db.split("orders", doc! { "user": 270.0 }).await;
        db.move_key("orders", doc! { "user": 270 }, 0).await;
        assert_eq!(
            (db.owners("c").await, db.owners("orders").await),
            (vec![2, 1, 2, 2], vec![0, 1, 2, 2, 0])
        );
        says(&db, "colocate colocated_chunks.orders --with c --dry-run", 0, "would move").await;
        says(&db, "colocate colocated_chunks.orders --with c", 0, "is co-located with colocated_chunks.c")
            .await;
        assert_together(&db).await;
        audit::expect(&db, &[]).await;
    });
}

#[test]
fn a_member_can_be_replaced_resharded_and_unsharded() {
    run(async {
        let db = shop(shared().await, "colocated_ddl").await;
        db.aggregate("c", &[doc! { "$project": { "user": "$k" } }, doc! { "$out": "orders" }]).await;
        assert_together(&db).await;
        db.admin(doc! { "reshardCollection": db.ns("orders"), "key": { "_id": "hashed" } }).await;
        db.move_key("c", doc! { "k": 0 }, 1).await;
        db.expect_codes("admin", [
            (72, doc! { "setColocation": db.ns("orders"), "colocateWith": db.ns("c") }),
            (72, doc! { "setColocation": db.ns("c"), "colocateWith": db.ns("c") }),
            (118, doc! { "setColocation": db.ns("c"), "colocateWith": db.ns("absent") }),
            (2, doc! { "setColocation": db.ns("c") }),
            (72, doc! { "shardCollection": "colocated_other.c", "key": { "k": 1 }, "colocateWith": db.ns("c") }),
        ]).await;
        db.admin(joining(&db, "reshardCollection")).await;
        assert_together(&db).await;
        db.expect_codes(
            "admin",
            [(20, doc! { "refineCollectionShardKey": db.ns("c"), "key": { "k": 1, "_id": 1 } })],
        )
        .await;
        db.admin(doc! { "unshardCollection": db.ns("orders"), "toShard": "rs0" }).await;
        assert_eq!((db.owners("c").await, db.counts("orders").await), (vec![1, 1, 2], vec![300, 0, 0]));
    });
}

#[test]
fn the_balancer_goes_by_the_whole_group_and_so_do_zones_and_drains() {
    run(async {
        let cluster = Cluster::start(&[1, 1, 1]).await;
        let db = cluster.db("colocated_balance").await;
        db.insert("c", (0..300).map(|id| doc! { "_id": id, "k": id })).await;
        db.insert("orders", (0..300).map(|id| doc! { "_id": id, "user": id, "text": "x".repeat(25_000) }))
            .await;
        says(&db, "shard colocated_balance.orders --key user:1 --dry-run", 0, "It needs an index first")
            .await;
        db.ok(doc! { "createIndexes": "orders", "indexes": [{ "key": { "user": 1 }, "name": "user" }] })
            .await;
        db.ok(doc! { "createIndexes": "c", "indexes": [{ "key": { "k": 1 }, "name": "k" }] }).await;
        db.admin(doc! { "balancerStart": 1 }).await;
        says(
            &db,
            "shard colocated_balance.c --key k:1 --wait",
            0,
            "the balancer starts once two shards differ by",
        )
        .await;
        says(&db, "shard colocated_balance.orders --key user:1 --with c", 0, "is sharded").await;
        db.set_chunk_size("orders", 1).await;
        db.await_balance("c").await;
        assert_together(&db).await;
        assert!(db.counts("c").await.iter().all(|count| (60..=140).contains(count)));

        db.admin(doc! { "addShardToZone": "rs1", "zone": "first" }).await;
        db.admin(doc! { "updateZoneKeyRange": db.ns("orders"), "min": { "user": 0 }, "max": { "user": 120 }, "zone": "first" }).await;
        db.admin(doc! { "startShardDraining": "rs2" }).await;
        db.await_balance("c").await;
        assert_together(&db).await;
        let placement = db.placement("c").await;
        assert!(
            placement[1].starts_with(&Vec::from_iter(0..120)) && placement[2].is_empty(),
            "{placement:?}"
        );
        assert_eq!(db.config("tags", doc! { "ns": db.ns("c"), "max": { "k": 120 } }).await.len(), 1);
    });
}

#[test]
fn a_group_changes_owner_in_one_commit_under_load_whenever_its_leader_dies() {
    run(async {
        let shards = Shards::start(&[1, 1, 1]).await;
        let mut leader = Proxy::start(shards.settings()).await.unwrap();
        let db = shards.db(&leader, "colocated_crashes").await;
        shards.add_to(&db.client).await;
        db.ranged("c", "k", &[100, 200]).await;
        add_orders(&db).await;
        db.admin(joining(&db, "shardCollection")).await;
        let mut increments = 0;
        for (turn, step) in [Step::Copied, Step::Before("verify"), Step::BeforeCommit].into_iter().enumerate()
        {
            let next = Proxy::start(shards.settings()).await.unwrap();
            let db = shards.db(&next, "colocated_crashes").await;
            db.collection("c").delete_many(doc! {}).await.unwrap();
            let mut traffic = Traffic::new(&db).await;
            traffic.add_strict_clients(&db).await;
            let (stop, to) = (leader.stop_at(&db.ns("c"), step), (turn + 1) % 3);
            let moving =
                db.start(doc! { "moveChunk": db.ns("c"), "find": { "k": 0 }, "to": format!("rs{to}") });
            stop.reached().await;
            drop(leader);
            while !moving.is_finished() {
                db.collection("orders").update_many(doc! {}, doc! { "$inc": { "n": 1 } }).await.unwrap();
                increments += 1;
                let join = doc! { "$lookup": { "from": "orders", "localField": "k", "foreignField": "user", "as": "own" } };
                let joined = db
                    .aggregate("c", &[join, doc! { "$unwind": "$own" }, doc! { "$replaceWith": "$own" }])
                    .await;
                assert!(joined.len() == 300 && joined.iter().all(|order| number(order, "n") == increments));
            }
            assert_eq!(code(&moving.await.unwrap()), None);
            traffic.verify(&db).await;
            assert_together(&db).await;
            let versions = [db.chunks("c").await[0].clone(), db.chunks("orders").await[0].clone()];
            assert_eq!(
                (Db::owner(&versions[0]), versions[0].get("version")),
                (to, versions[1].get("version"))
            );
            leader = next;
        }
        audit::expect(&shards.db(&leader, "colocated_crashes").await, &[]).await;
        leader.shutdown().await;
    });
}
