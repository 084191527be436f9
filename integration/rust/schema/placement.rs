//! `moveCollection`, `unshardCollection` and `movePrimary`.

use std::time::Duration;

use bson::{Document, doc};
use shardgate::Step;

use crate::harness::socket::{batch, session};
use crate::harness::{Db, Traffic, code, eventually, number, run, shared};

fn move_to(db: &Db, collection: &str, shard: &str) -> Document {
    doc! { "moveCollection": db.ns(collection), "toShard": shard }
}

async fn await_unlisted(db: &Db, collection: &str) {
    eventually("the collection is unlisted", async || db.listing(collection).await.is_none()).await;
}

#[test]
fn a_collection_goes_through_every_placement_under_clients() {
    run(async {
        let db = shared().await.db("placed_load").await;
        let mut traffic = Traffic::new(&db).await.resting(Duration::from_millis(20));
        db.ok(doc! { "createIndexes": "c", "indexes": [{ "key": { "k": 1 }, "name": "k" }] }).await;
        traffic.add_retrying_clients(&db);
        traffic.add_strict_clients(&db).await;
        let name = db.ns("c");
        for (command, counts) in [
            (move_to(&db, "c", "rs1"), [0, 300, 0]),
            (doc! { "shardCollection": &name, "key": { "k": 1 } }, [0, 300, 0]),
            (doc! { "moveRange": &name, "min": { "k": 200 }, "toShard": "rs0" }, [100, 200, 0]),
            (doc! { "unshardCollection": &name, "toShard": "rs2" }, [0, 0, 300]),
            (move_to(&db, "c", "rs0"), [300, 0, 0]),
            (doc! { "movePrimary": &db.name, "to": "rs1" }, [0, 300, 0]),
        ] {
            traffic.progress().await;
            db.admin(command.clone()).await;
            eventually(&format!("{command} has left no copy"), async || db.counts("c").await == counts).await;
        }
        await_unlisted(&db, "c").await;
        traffic.verify(&db).await;
        assert_eq!((db.names_on(0).await, db.names_on(2).await), (vec![], vec![]));
    });
}

#[test]
fn a_moved_collection_behaves_as_an_unsharded_one() {
    run(async {
        let db = shared().await.db("placed_rules").await;
        db.ok(doc! { "create": "c", "collation": { "locale": "en", "strength": 2 } }).await;
        db.ok(doc! { "createIndexes": "c", "indexes": [{ "key": { "mail": 1 }, "name": "mail", "unique": true }] }).await;
        db.insert("c", (0..1500).map(|n| doc! { "_id": format!("{}{n}", ["a", "B"][n % 2]), "mail": format!("m{n}"), "n": n as i32 })).await;
        db.insert("home", [doc! { "_id": 1, "mail": "m1" }]).await;
        db.ok(doc! { "create": "v", "viewOn": "c", "pipeline": [{ "$match": { "n": { "$lt": 3 } } }] }).await;
        let (lsid, increment) = (session(), doc! { "q": { "n": 5 }, "u": { "$inc": { "hits": 1 } } });
        let write = doc! { "update": "c", "updates": [increment], "lsid": session(), "txnNumber": 1_i64 };
        db.ok(write.clone()).await;
        let cursor = batch(&db.ok(doc! { "find": "c", "batchSize": 10, "lsid": &lsid }).await).1;
        let moving = db.start(move_to(&db, "c", "rs2"));
        eventually("it has moved", async || db.listing("c").await.is_some() && db.owners("c").await == [2])
            .await;
        assert_eq!(
            batch(&db.ok(doc! { "getMore": cursor, "collection": "c", "lsid": lsid }).await).0.len(),
            1490
        );
        assert_eq!(code(&moving.await.unwrap()), None);
        db.admin(doc! { "cleanupOrphaned": db.ns("c") }).await;
        assert_eq!(db.counts("c").await, [0, 0, 1500]);

        assert_eq!(number(&db.ok(write).await, "nModified"), 1);
        assert_eq!(db.find("c", doc! { "_id": "b5", "hits": 1 }).await.len(), 1);
        assert_eq!(
            code(&db.reply(doc! { "insert": "c", "documents": [{ "mail": "M7" }] }).await),
            Some(11000)
        );
        db.ok(doc! { "createIndexes": "c", "indexes": [{ "key": { "n": 1 }, "name": "n", "unique": true }] })
            .await;
        db.ok(doc! { "update": "c", "updates": [{ "q": { "n": -1 }, "u": { "$set": { "mail": "new" } }, "multi": true, "upsert": true }] }).await;
        assert_eq!(db.find("v", doc! {}).await.len(), 4);
        let join =
            doc! { "$lookup": { "from": "c", "localField": "mail", "foreignField": "mail", "as": "found" } };
        assert_eq!(db.aggregate("home", &[join]).await[0].get_array("found").unwrap().len(), 1);
        let merge = [
            doc! { "$project": { "_id": 0, "n": { "$literal": 1 }, "seen": "yes" } },
            doc! { "$merge": { "into": "c", "on": "n" } },
        ];
        db.ok(doc! { "aggregate": "home", "pipeline": merge.to_vec(), "cursor": {}, "collation": { "locale": "en", "strength": 2 } }).await;
        assert_eq!(db.find("c", doc! { "seen": "yes" }).await.len(), 1);
        assert!(!db.ok(doc! { "collStats": "c" }).await.get_bool("sharded").unwrap());
        db.expect_codes(
            &db.name,
            [(115, doc! { "aggregate": "home", "pipeline": [{ "$out": "c" }], "cursor": {} })],
        )
        .await;
        db.expect_codes(
            "admin",
            [
                (118, doc! { "split": db.ns("c"), "middle": { "_id": 1 } }),
                (26, doc! { "unshardCollection": db.ns("c") }),
            ],
        )
        .await;
        crate::operating::audit::expect(&db, &[]).await;
    });
}

#[test]
fn unsharding_stops_at_a_repeated_id_and_else_leaves_a_plain_collection() {
    run(async {
        let db = shared().await.db("placed_unshard").await;
        let unshard = doc! { "unshardCollection": db.ns("c") };
        db.ranged("c", "k", &[10, 20]).await;
        db.insert("c", (0..30).map(|id| doc! { "_id": id, "k": id }).chain([doc! { "_id": 3, "k": 25 }]))
            .await;
        db.expect_codes(
            "admin",
            [(11000, unshard.clone()), (26, move_to(&db, "c", "rs1")), (26, move_to(&db, "none", "rs1"))],
        )
        .await;
        assert_eq!(db.find("c", doc! {}).await.len(), 31);

        let delete = doc! { "delete": "c", "deletes": [{ "q": { "_id": 3, "k": 25 }, "limit": 1 }], "lsid": session(), "txnNumber": 1_i64 };
        db.ok(delete.clone()).await;
        db.admin(unshard).await;
        await_unlisted(&db, "c").await;
        assert_eq!(code(&db.reply(delete).await), Some(217));
        db.ok(
            doc! { "update": "c", "updates": [{ "q": {}, "u": { "$set": { "k": [1, 2] } }, "multi": true }] },
        )
        .await;
        assert_eq!((db.counts("c").await, db.names_on(1).await), (vec![30, 0, 0], vec![]));
    });
}

#[test]
fn a_database_moves_with_its_views_and_what_is_made_meanwhile() {
    run(async {
        let db = shared().await.db("placed_primary").await;
        let command = doc! { "movePrimary": &db.name, "to": "rs2" };
        db.ranged("sharded", "k", &[10]).await;
        db.insert("sharded", (0..20).map(|id| doc! { "_id": id, "k": id })).await;
        db.ok(doc! { "create": "plain", "validator": { "n": { "$gt": 0 } } }).await;
        db.insert("plain", [doc! { "n": 1 }]).await;
        db.ok(doc! { "create": "view", "viewOn": "plain", "pipeline": [{ "$unionWith": "sharded" }] }).await;
        db.ok(doc! { "create": "log", "capped": true, "size": 4096 }).await;
        db.ok(doc! { "create": "series", "timeseries": { "timeField": "t" } }).await;
        let refusal = db.admin_reply(command.clone()).await;
        assert!(
            ["placed_primary.log", "placed_primary.series"]
                .iter()
                .all(|name| refusal.get_str("errmsg").unwrap().contains(name)),
            "{refusal}"
        );
        db.expect_codes(
            "admin",
            [(20, move_to(&db, "log", "rs1")), (26, doc! { "movePrimary": "no_such_database", "to": "rs1" })],
        )
        .await;
        assert_eq!(db.names_on(2).await, [""; 0]);
        db.ok(doc! { "drop": "log" }).await;
        db.ok(doc! { "drop": "series" }).await;

        let stop = shared().await.proxy.stop_at(&db.name, Step::Before("hold"));
        let moving = db.start(command);
        stop.reached().await;
        db.insert("late", [doc! { "_id": 1 }]).await;
        drop(stop);
        assert_eq!(code(&moving.await.unwrap()), None);
        await_unlisted(&db, "plain").await;
        await_unlisted(&db, "late").await;
        assert_eq!(db.names_on(2).await, ["late", "plain", "sharded", "view"]);
        assert_eq!(
            (db.names_on(0).await, db.counts("sharded").await),
            (vec!["sharded".to_owned()], vec![10, 10, 0])
        );
        assert_eq!((db.find("view", doc! {}).await.len(), db.find("late", doc! {}).await.len()), (21, 1));
        assert_eq!(code(&db.reply(doc! { "insert": "plain", "documents": [{ "n": 0 }] }).await), Some(121));
        db.ok(doc! { "createIndexes": "sharded", "indexes": [{ "key": { "x": 1 }, "name": "x" }] }).await;
        crate::operating::audit::expect(&db, &[]).await;
    });
}

#[test]
fn a_change_stream_ends_rather_than_show_a_move_there_and_back() {
    run(async {
        let db = shared().await.db("placed_watch").await;
        db.insert("c", [doc! { "_id": 1 }]).await;
        let (lsid, watch) = (
            session(),
            |options: Document| doc! { "aggregate": "c", "pipeline": [{ "$changeStream": options }], "cursor": {} },
        );
        let opened =
            db.ok(watch(doc! {}).into_iter().chain([("lsid".into(), lsid.clone().into())]).collect()).await;
        db.admin(move_to(&db, "c", "rs1")).await;
        db.admin(move_to(&db, "c", "rs0")).await;
        await_unlisted(&db, "c").await;
        db.insert("c", [doc! { "_id": 2 }]).await;
        let (more, mut events) =
            (doc! { "getMore": batch(&opened).1, "collection": "c", "lsid": lsid }, Vec::new());
        while events.is_empty() {
            events = batch(&db.ok(more.clone()).await).0;
        }
        assert_eq!((events.len(), events[0].get("fullDocument")), (1, Some(&doc! { "_id": 2 }.into())));
    });
}

#[test]
fn a_database_that_is_moving_to_a_dead_shard_stays_whole_and_its_job_can_be_killed() {
    run(async {
        let cluster =
            crate::harness::Cluster::start_with(&[1, 1], |settings| settings.failover_wait_ms = 2000).await;
        let db = cluster.db("placed_dead").await;
        db.ok(doc! { "create": "v", "viewOn": "c", "pipeline": [] }).await;
        let stop = cluster.proxy.stop_at(&db.name, Step::Before("hold"));
        let moving = db.start(doc! { "movePrimary": &db.name, "to": "rs1" });
        stop.reached().await;
        let job = crate::harness::rows(
            &db.admin(doc! { "currentOp": 1, "command.movePrimary": &db.name }).await,
            "inprog",
        )
        .remove(0);
        cluster.shards.sets[1].members()[0].kill();
        drop(stop);
        db.admin(doc! { "killOp": 1, "op": job.get("opid") }).await;
        assert_eq!(code(&moving.await.unwrap()), Some(341));
        db.insert("c", [doc! {}]).await;
        assert_eq!(db.find("v", doc! {}).await.len(), 1);
    });
}
