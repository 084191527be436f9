//! What stops a move or its delete: a faulty copy, a write around the proxy, and an operator.

use bson::{Bson, Document, doc};
use shardgate::Step;
use tokio::task::JoinHandle;

use crate::harness::socket::session;
use crate::harness::{Cluster, Db, code, eventually, has_label, rows, run, shared};
use crate::moving::moves::{fixture, hundred};

/// Starts moving the chunk with `k` to a shard. The task gives the reply, once the old copy is gone.
pub fn ask_move(db: &Db, k: i32, to: usize) -> JoinHandle<Document> {
    let command =
        doc! { "moveChunk": db.ns("c"), "find": { "k": k }, "to": format!("rs{to}"), "_waitForDelete": true };
    let db = db.clone();
    tokio::spawn(async move { db.admin_reply(command).await })
}

pub async fn listed(db: &Db, state: &str) -> Document {
    let mut found = None;
    eventually(&format!("a move is {state}"), async || {
        let moves = rows(&db.admin(doc! { "listMoves": 1 }).await, "moves");
        found = moves
            .into_iter()
            .find(|row| row.get("ns") == Some(&db.ns("c").into()) && row.get("state") == Some(&state.into()));
        found.is_some()
    })
    .await;
    found.unwrap()
}

fn message(reply: &Document) -> &str {
    reply.get_str("errmsg").unwrap_or_else(|_| panic!("no error in {reply}"))
}

#[test]
fn a_copy_that_differs_stops_the_move_and_is_named() {
    run(async {
        let db = fixture("guard_verify").await;
        db.insert("c", hundred()).await;
        let stop = shared().await.proxy.stop_at(&db.ns("c"), Step::Before("verify"));
        let moving = ask_move(&db, 0, 1);
        stop.reached().await;
        let copy = db.direct(1).collection::<Document>("c");
        copy.delete_one(doc! { "_id": 41 }).await.unwrap();
        copy.update_one(doc! { "_id": 42 }, doc! { "$set": { "v": 1.0 } }).await.unwrap();
        copy.insert_one(doc! { "_id": 143, "k": 43 }).await.unwrap();
        db.collection("c").update_one(doc! { "k": 44 }, doc! { "$set": { "v": 2 } }).await.unwrap();
        drop(stop);

        let reply = moving.await.unwrap();
        assert!(message(&reply).contains("differs in _id 41, 42, 143;"), "{reply}");
        assert_eq!(db.owners("c").await, [0, 0, 1]);
        assert_eq!(db.find("c", doc! {}).await.len(), 100);
        // The rolled-back copy holds a document that exists nowhere else.
        let blocked = listed(&db, "blocked").await;
        assert!(blocked.get_str("problem").unwrap().contains("143"), "{blocked}");
        assert_eq!(db.stored(1, "c").await.len(), 100);
        assert!(message(&ask_move(&db, 0, 1).await.unwrap()).contains("resumeDelete"));

        db.admin(doc! { "resumeDelete": blocked.get("id") }).await;
        assert_eq!(code(&ask_move(&db, 0, 1).await.unwrap()), None);
        assert_eq!(db.placement("c").await, [vec![], (0..100).collect(), vec![]]);
    });
}

#[test]
fn a_copy_that_has_expired_first_is_no_difference() {
    run(async {
        let db = fixture("guard_expiry").await;
        // Outside the index, so that neither shard's monitor takes it before the test does.
        let expiry = doc! { "key": { "at": 1 }, "name": "at", "expireAfterSeconds": 5, "partialFilterExpression": { "due": true } };
        db.ok(doc! { "createIndexes": "c", "indexes": [expiry] }).await;
        db.insert("c", [doc! { "_id": 1, "k": 1, "at": bson::DateTime::from_millis(0) }]).await;
        let stop = shared().await.proxy.stop_at(&db.ns("c"), Step::Before("verify"));
        let moving = ask_move(&db, 0, 1);
        stop.reached().await;
        db.direct(1).collection::<Document>("c").delete_one(doc! { "_id": 1 }).await.unwrap();
        drop(stop);
        assert_eq!(code(&moving.await.unwrap()), None);
    });
}

#[test]
fn a_write_around_the_proxy_stops_the_delete() {
    run(async {
        for (name, step) in [("guard_bypass", Step::Committed), ("guard_bypass_late", Step::Deleting)] {
            let db = fixture(name).await;
            db.insert("c", (0..1500).map(|id| doc! { "_id": id, "k": id / 15 })).await;
            let stop = shared().await.proxy.stop_at(&db.ns("c"), step);
            let moving = ask_move(&db, 0, 1);
            stop.reached().await;
            let left = db.stored(0, "c").await.len();
            assert!(left > 0 && (left == 1500) == (step == Step::Committed), "{left} are left");
            db.insert("c", [doc! { "_id": -1, "k": -1 }]).await;
            db.direct(0).collection("c").insert_one(doc! { "_id": 4711, "k": 99 }).await.unwrap();
            drop(stop);

            let reply = moving.await.unwrap();
            assert!(message(&reply).contains("_id 4711 was written on rs0 around the proxy"), "{reply}");
            assert_eq!(db.stored(0, "c").await.len(), left + 2);
            assert_eq!(db.find("c", doc! {}).await.len(), 1501);
            db.admin(doc! { "resumeDelete": listed(&db, "blocked").await.get("id") }).await;
            eventually("the copy is gone", async || db.placement("c").await[0] == [-1]).await;
        }
    });
}

#[test]
fn an_update_too_large_for_a_change_stream_stops_the_delete_until_it_is_resumed() {
    run(async {
        // The event would name each element by its whole path, in 70 MB.
        let (db, field) = (fixture("guard_huge_event").await, "f".repeat(1000));
        db.insert(
            "c",
            [
                doc! { "_id": 1, "k": 1 },
                doc! { "_id": -1, "k": -1, &field: vec![doc! { "x": 0, "y": "y".repeat(30) }; 70_000] },
            ],
        )
        .await;
        let stop = shared().await.proxy.stop_at(&db.ns("c"), Step::Committed);
        let moving = ask_move(&db, 0, 1);
        stop.reached().await;
        let update = vec![doc! { "$set": { format!("{field}.x"): 1 } }];
        db.collection("c").update_one(doc! { "k": -1 }, update).await.unwrap();
        drop(stop);

        let reply = moving.await.unwrap();
        assert!(message(&reply).contains("too large for a change stream"), "{reply}");
        db.admin(doc! { "resumeDelete": listed(&db, "blocked").await.get("id") }).await;
        eventually("the copy is gone", async || db.placement("c").await[0] == [-1]).await;
    });
}

#[test]
fn an_aborted_copy_is_deleted_though_one_of_its_ids_was_lately_the_recipients_own() {
    run(async {
        let db = fixture("guard_reused").await;
        db.insert("c", [doc! { "_id": 1, "k": 101 }]).await;
        let stop = shared().await.proxy.stop_at(&db.ns("c"), Step::Before("copy"));
        let moving = ask_move(&db, 0, 1);
        stop.reached().await;
        db.collection("c").update_one(doc! { "k": 101 }, doc! { "$set": { "v": 1 } }).await.unwrap();
        db.collection("c").delete_one(doc! { "k": 101 }).await.unwrap();
        db.insert("c", [doc! { "_id": 1, "k": 1 }]).await;
        let copied = shared().await.proxy.stop_at(&db.ns("c"), Step::Before("hold"));
        drop(stop);
        copied.reached().await;
        assert_eq!(db.placement("c").await, [vec![1], vec![1], vec![]]);
        db.admin(doc! { "setAllowMigrations": db.ns("c"), "allowMigrations": false }).await;
        drop(copied);

        assert!(message(&moving.await.unwrap()).contains("disabled"));
        db.await_settled("c").await;
        assert_eq!(db.placement("c").await, [vec![1], vec![], vec![]]);
    });
}

/// The sweep lists its `_id`s ahead of the deletes.
#[test]
fn a_listed_id_is_spared_if_it_has_come_to_mean_another_document() {
    run(async {
        let db = fixture("guard_listed").await;
        let key = |id: i64| (id.pow(3) % 60_013) as f64 / 601.0;
        db.insert("c", (0..6000).map(|id| doc! { "_id": id, "k": key(id) })).await;
        let id = (0..6000).rfind(|&id| key(id) > 90.0).unwrap();
        let stop = shared().await.proxy.stop_at(&db.ns("c"), Step::Deleting);
        let moving = ask_move(&db, 0, 1);
        stop.reached().await;
        assert!((2000..6000).contains(&db.stored(0, "c").await.len()));
        db.collection("c").delete_one(doc! { "_id": id, "k": key(id) }).await.unwrap();
        db.insert("c", [doc! { "_id": id, "k": -1 }]).await;
        drop(stop);

        assert_eq!(code(&moving.await.unwrap()), None);
        assert_eq!(db.stored(0, "c").await, [doc! { "_id": id, "k": -1 }]);
        assert_eq!(db.stored(1, "c").await.len(), 5999);
    });
}

#[test]
fn a_rename_does_not_hide_a_write_around_the_proxy() {
    run(async {
        let db = fixture("guard_rename").await;
        db.insert("c", hundred()).await;
        let stop = shared().await.proxy.stop_at(&db.ns("c"), Step::Committed);
        db.admin(doc! { "moveChunk": db.ns("c"), "find": { "k": 0 }, "to": "rs1" }).await;
        stop.reached().await;
        db.direct(0).collection("c").insert_one(doc! { "_id": 4711, "k": 99 }).await.unwrap();
        db.admin(doc! { "renameCollection": db.ns("c"), "to": db.ns("d") }).await;
        db.admin(doc! { "renameCollection": db.ns("d"), "to": db.ns("c") }).await;
        drop(stop);
        assert!(listed(&db, "blocked").await.get_str("problem").unwrap().contains("4711"));
        assert_eq!(db.stored(0, "c").await.len(), 101);
    });
}

#[test]
fn a_move_that_waits_for_a_transaction_can_be_cancelled() {
    run(async {
        let db = fixture("guard_cancel_drain").await;
        let stop = shared().await.proxy.stop_at(&db.ns("c"), Step::Copied);
        let moving = ask_move(&db, 0, 1);
        stop.reached().await;
        let mut session = db.client.start_session().await.unwrap();
        session.start_transaction().await.unwrap();
        db.collection("c").insert_one(doc! { "_id": 1, "k": 5 }).session(&mut session).await.unwrap();
        let draining = shared().await.proxy.stop_at(&db.ns("c"), Step::Before("barrier"));
        drop(stop);
        draining.reached().await;
        let id = listed(&db, "holding").await.get("id").cloned();
        drop(draining);
        assert!(db.admin(doc! { "cancelMove": id }).await.get_bool("cancelled").unwrap());
        assert_eq!(code(&moving.await.unwrap()), Some(11601));
        session.commit_transaction().await.unwrap();
        assert_eq!(db.stored(0, "c").await.len(), 1);
    });
}

#[test]
fn a_running_and_a_queued_move_are_listed_and_cancelled() {
    run(async {
        let db = fixture("guard_cancel").await;
        db.insert("c", hundred()).await;
        // An open transaction keeps the first move waiting.
        db.insert("c", (100..110).map(|k| doc! { "_id": k, "k": k })).await;
        db.await_settled("c").await;
        let mut session = db.client.start_session().await.unwrap();
        session.start_transaction().await.unwrap();
        db.collection("c").find_one(doc! {}).session(&mut session).await.unwrap();
        let running = ask_move(&db, 0, 1);
        let first = listed(&db, "waiting").await;
        assert_eq!((first.get_str("from").unwrap(), first.get_str("to").unwrap()), ("rs0", "rs1"));
        let queued = ask_move(&db, -1, 2);
        for (row, moving) in [(listed(&db, "queued").await, queued), (first, running)] {
            assert!(db.admin(doc! { "cancelMove": row.get("id") }).await.get_bool("cancelled").unwrap());
            assert_eq!(code(&moving.await.unwrap()), Some(11601));
            db.expect_codes("admin", [(2, doc! { "cancelMove": row.get("id") })]).await;
        }
        session.abort_transaction().await.unwrap();
        assert_eq!(db.owners("c").await, [0, 0, 1]);
        assert_eq!(db.placement("c").await, [(0..100).collect(), (100..110).collect(), vec![]]);
        let unknown = Bson::from(bson::oid::ObjectId::new());
        db.expect_codes("admin", [(14, doc! { "cancelMove": "1" }), (2, doc! { "resumeDelete": unknown })])
            .await;
    });
}

#[test]
fn transactions_that_outlast_every_hold_are_aborted_with_a_transient_label() {
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let db = cluster.db("app").await;
        db.ranged("c", "k", &[100]).await;
        let hold = || cluster.proxy.stop_at(&db.ns("c"), Step::Before("hold"));
        let mut stop = hold();
        let moving = ask_move(&db, 0, 1);
        let is_holding = async || db.admin(doc! { "listMoves": 1 }).await.to_string().contains("holding");
        for id in 0..4 {
            stop.reached().await;
            let envelope = doc! { "lsid": session(), "txnNumber": 1_i64, "autocommit": false };
            let within = |mut command: Document| {
                command.extend(envelope.clone());
                command
            };
            db.ok(within(
                doc! { "insert": "c", "documents": [{ "_id": id, "k": 5 }], "startTransaction": true },
            ))
            .await;
            let commit = within(doc! { "commitTransaction": 1 });
            if id < 3 {
                drop(std::mem::replace(&mut stop, hold()));
                eventually("the range is on hold", is_holding).await;
                eventually("the hold is released", async || !is_holding().await).await;
                db.admin(commit).await;
                continue;
            }
            drop(stop);
            assert_eq!(code(&moving.await.unwrap()), None);
            let aborted = db.admin_reply(commit).await;
            assert!(has_label(&aborted, "TransientTransactionError"), "{aborted}");
            break;
        }
        assert_eq!(db.placement("c").await, [vec![], vec![0, 1, 2]]);
    });
}
