//! Zones, from before a collection is sharded until it is dropped.

use bson::{Bson, Document, doc};

use crate::harness::{Cluster, Db, run};

fn range(db: &Db, collection: &str, min: Document, max: Document, zone: impl Into<Bson>) -> Document {
    doc! { "updateZoneKeyRange": db.ns(collection), "min": min, "max": max, "zone": zone.into() }
}

#[test]
fn zones_place_chunks_and_follow_their_collection() {
    run(async {
        let cluster = Cluster::start(&[1, 1, 1]).await;
        let db = cluster.db("zoned").await;
        let keys =
            |min: i32, max: i32, zone: Bson| range(&db, "c", doc! { "k": min }, doc! { "k": max }, zone);
        for (shard, zone) in [("rs1", "eu"), ("rs2", "us"), ("rs2", "us")] {
            db.admin(doc! { "addShardToZone": shard, "zone": zone }).await;
        }
        db.shard("c", doc! { "k": 1, "_id": 1 }).await;
        db.shard("hashed", doc! { "k": "hashed" }).await;
        db.insert("c", (0..100).map(|id| doc! { "_id": id, "k": id })).await;
        db.admin(keys(10, 30, "eu".into())).await;
        db.admin(keys(30, 60, "us".into())).await;
        db.expect_codes(
            "admin",
            [
                (177, keys(70, 80, "moon".into())),
                (178, keys(20, 40, "eu".into())),
                (9, keys(80, 70, "eu".into())),
                (61, range(&db, "c", doc! { "x": 1 }, doc! { "x": 2 }, "eu")),
                (72, range(&db, "hashed", doc! { "k": 1 }, doc! { "k": 2 }, "eu")),
                (70, doc! { "addShardToZone": "rs9", "zone": "eu" }),
                (163, doc! { "removeShardFromZone": "rs1", "zone": "eu" }),
                (163, doc! { "removeShard": "rs1" }),
            ],
        )
        .await;
        assert_eq!(db.violation("c").await.as_deref(), Some("zoneViolation"));
        db.admin(doc! { "balancerStart": 1 }).await;
        db.await_balance("c").await;
        assert_eq!(db.counts("c").await, [50, 20, 30]);

        // Draining keeps to the zone, though rs0 has no more than the other.
        db.admin(doc! { "addShardToZone": "rs2", "zone": "eu" }).await;
        db.admin(doc! { "removeShard": "rs1" }).await;
        db.await_balance("c").await;
        assert_eq!(db.counts("c").await, [50, 0, 50]);
        db.admin(doc! { "stopShardDraining": "rs1" }).await;

        db.admin(keys(30, 60, Bson::Null)).await;
        db.admin(doc! { "renameCollection": db.ns("c"), "to": db.ns("d") }).await;
        let tags = db.config("tags", doc! {}).await;
        let expected = doc! { "ns": db.ns("d"), "min": { "k": 10, "_id": Bson::MinKey }, "tag": "eu" };
        assert_eq!(
            tags.iter().map(|tag| crate::harness::only(tag, &["ns", "min", "tag"])).collect::<Vec<_>>(),
            [expected]
        );
        db.expect_codes("admin", [(2, doc! { "reshardCollection": db.ns("d"), "key": { "_id": 1 } })]).await;
        let zones = [doc! { "zone": "us", "min": { "_id": Bson::MinKey }, "max": { "_id": Bson::MaxKey } }];
        db.admin(doc! { "reshardCollection": db.ns("d"), "key": { "_id": 1 }, "zones": zones.to_vec() })
            .await;
        assert_eq!(db.counts("d").await, [0, 0, 100]);
        db.ok(doc! { "drop": "d" }).await;
        assert_eq!(db.config("tags", doc! {}).await, []);

        db.admin(doc! { "balancerStop": 1 }).await;
        db.admin(range(&db, "early", doc! { "region": "eu" }, doc! { "region": "ev" }, "eu")).await;
        let key = doc! { "region": 1, "k": "hashed" };
        db.admin(doc! { "shardCollection": db.ns("early"), "key": key, "presplitHashedZones": true }).await;
        assert_eq!(db.owners("early").await[1..3], [1, 2]);
    });
}
