//! DDL that arrives while a move stands at one of its steps.

use bson::{Document, doc};
use futures_util::future::join_all;
use shardgate::Step;

use crate::harness::{Db, code, eventually, ids, run, shared};
use crate::operating::audit;

/// With whether the move's job has ended by then, and only its sweep is left.
const STOPS: [(Step, bool); 5] = [
    (Step::Before("announce"), false),
    (Step::Copied, false),
    (Step::BeforeCommit, false),
    (Step::Committed, true),
    (Step::Before("delete"), true),
];

/// At each stop, moves the keys from 10 up of collection `c` from rs0 to rs1, which doesn't have it yet.
/// `then` runs as soon as the DDL is done, and `check` once all is quiet.
fn race(name: &str, ddl: impl Fn(&Db) -> Document, then: impl AsyncFn(&Db), check: impl AsyncFn(&Db)) {
    let case = async |(index, (step, has_committed)): (usize, (Step, bool))| {
        let cluster = shared().await;
        let db = cluster.db(&format!("race_{name}_{index}")).await;
        db.shard("c", doc! { "k": 1 }).await;
        db.ok(doc! { "createIndexes": "c", "indexes": [{ "key": { "old": 1 }, "name": "old" }] }).await;
        db.split("c", doc! { "k": 10 }).await;
        db.insert("c", twenty()).await;
        let stop = cluster.proxy.stop_at(&db.ns("c"), step);
        let moving = db.admin_reply(doc! { "moveChunk": db.ns("c"), "find": { "k": 10 }, "to": "rs1" });
        let racing = async {
            stop.reached().await;
            let command = ddl(&db);
            let changing = async {
                if command.contains_key("renameCollection") {
                    db.admin(command).await
                } else {
                    db.ok(command).await
                };
                then(&db).await;
            };
            if has_committed {
                changing.await;
                return drop(stop);
            }
            let jobs = cluster.shards.direct[0].database("_shardgate").collection::<Document>("jobs");
            let queued = doc! { "scope": db.ns("c"), "finished": null, "task.move": null };
            let release = async {
                // Under a hold, `dropDatabase` waits before it queues anything.
                let is_held = step == Step::BeforeCommit && name == "drop_database";
                eventually("the DDL is queued", async || {
                    jobs.find_one(queued.clone()).await.unwrap().is_some() || is_held
                })
                .await;
                drop(stop);
            };
            tokio::join!(changing, release);
        };
        let (moved, ()) = tokio::join!(moving, racing);
        // A move that made way finds its collection gone.
        assert!(matches!(code(&moved), None | Some(117 | 118)), "at {step:?}: {moved}");
        tokio::join!(db.await_settled("c"), db.await_settled("d"));
        check(&db).await;
        audit::expect(&db, &[]).await;
    };
    run(async { drop(join_all(STOPS.into_iter().enumerate().map(case)).await) });
}

fn twenty() -> impl Iterator<Item = Document> {
    (0..20).map(|k| doc! { "_id": k, "k": k })
}

/// The successor has keys in the range that the old collection's sweep is about to delete.
async fn reuse_the_name(db: &Db) {
    db.insert("c", twenty()).await;
    db.ok(doc! { "createIndexes": "c", "indexes": [{ "key": { "k": 1 }, "name": "k_1" }] }).await;
    db.shard("c", doc! { "k": 1 }).await;
}

async fn the_successor_is_whole(db: &Db) {
    assert_eq!(db.placement("c").await, [(0..20).collect(), vec![], vec![]]);
    assert_eq!(ids(&db.find("c", doc! {}).await), Vec::from_iter(0..20));
}

async fn has_moved(db: &Db, collection: &str) {
    assert_eq!(db.placement(collection).await, [(0..10).collect(), (10..20).collect(), vec![]]);
    assert_eq!(ids(&db.find(collection, doc! {}).await), Vec::from_iter(0..20));
}

async fn has_indexes(db: &Db, expected: &[&str]) {
    has_moved(db, "c").await;
    for shard in 0..2 {
        let mut names = db.direct(shard).collection::<Document>("c").list_index_names().await.unwrap();
        names.sort();
        assert_eq!(names, expected, "{} on rs{shard}", db.name);
    }
}

#[test]
fn drop_races_a_move() {
    race("drop", |_| doc! { "drop": "c" }, reuse_the_name, the_successor_is_whole);
}

#[test]
fn drop_database_races_a_move() {
    race("drop_database", |_| doc! { "dropDatabase": 1 }, reuse_the_name, the_successor_is_whole);
}

#[test]
fn rename_races_a_move() {
    race(
        "rename",
        |db| doc! { "renameCollection": db.ns("c"), "to": db.ns("d") },
        reuse_the_name,
        async |db| {
            the_successor_is_whole(db).await;
            db.move_key("d", doc! { "k": 10 }, 1).await;
            has_moved(db, "d").await;
        },
    );
}

#[test]
fn create_indexes_races_a_move() {
    let create = doc! { "createIndexes": "c", "indexes": [{ "key": { "k": 1, "v": 1 }, "name": "new", "unique": true }] };
    race(
        "create",
        |_| create.clone(),
        async |_| (),
        async |db| has_indexes(db, &["_id_", "k_1", "new", "old"]).await,
    );
}

#[test]
fn drop_indexes_races_a_move() {
    let drop = doc! { "dropIndexes": "c", "index": "*" };
    race("drop_indexes", |_| drop.clone(), async |_| (), async |db| has_indexes(db, &["_id_", "k_1"]).await);
}

#[test]
fn coll_mod_races_a_move() {
    // No document that is being moved passes it.
    let change = doc! { "collMod": "c", "validator": { "v": { "$exists": true } } };
    race(
        "coll_mod",
        |_| change.clone(),
        async |_| (),
        async |db| {
            has_moved(db, "c").await;
            db.expect_codes(
                &db.name,
                [0, 10].map(|k| (121, doc! { "insert": "c", "documents": [{ "k": k }] })),
            )
            .await;
        },
    );
}
