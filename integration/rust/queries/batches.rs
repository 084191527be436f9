//! Batches of updates and deletes, the claims of a queue, and what each shard is sent.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bson::{Document, doc};
use futures_util::future::join_all;
use shardgate::Step;

use crate::harness::socket::session;
use crate::harness::{Db, Transaction, code, eventually, ids, number, rows, run, shared};

async fn filled(name: &str, count: i64) -> Db {
    let db = shared().await.db(name).await;
    db.ranged("c", "k", &[100, 200]).await;
    db.insert("c", (0..count).map(|id| doc! { "_id": id, "k": id * 101 % 300, "n": 0 })).await;
    db.await_settled("c").await;
    for shard in 0..3 {
        db.direct(shard).run_command(doc! { "profile": 2 }).await.unwrap();
    }
    db
}

async fn profiled(db: &Db, mut filter: Document) -> Vec<Vec<Document>> {
    filter.insert("ns", db.ns("c"));
    let find = doc! { "find": "system.profile", "filter": filter, "batchSize": 10_000 };
    let on = async |shard| {
        rows(
            db.direct(shard).run_command(find.clone()).await.unwrap().get_document("cursor").unwrap(),
            "firstBatch",
        )
    };
    join_all((0..3).map(on)).await
}

fn increments(filters: impl IntoIterator<Item = Document>, is_ordered: bool) -> Document {
    let updates =
        Vec::from_iter(filters.into_iter().map(|filter| doc! { "q": filter, "u": { "$inc": { "n": 1 } } }));
    doc! { "update": "c", "updates": updates, "ordered": is_ordered }
}

fn retryable(mut write: Document) -> Document {
    write.extend(doc! { "lsid": session(), "txnNumber": 1_i64 });
    write
}

async fn counters(db: &Db) -> Vec<i64> {
    db.find("c", doc! {}).await.iter().map(|own| number(own, "n")).collect()
}

#[test]
fn a_batch_by_id_looks_once_on_each_shard_and_runs_once() {
    run(async {
        let db = filled("batch_by_id", 60).await;
        // Some ids come twice, and some not at all.
        let filters = || (0..70).chain(0..5).map(|id| doc! { "_id": id });
        for (round, is_ordered) in [(1, false), (2, true)] {
            let reply = db.ok(increments(filters().take(70), is_ordered)).await;
            assert_eq!(
                (number(&reply, "n"), number(&reply, "nModified"), reply.get("retriedStmtIds")),
                (60, 60, None)
            );
            let looks = profiled(&db, doc! { "op": "query", "command.readConcern.level": "local" }).await;
            assert!(looks.iter().all(|own| own.len() == round), "{looks:?}");
        }
        let command = retryable(increments(filters(), false));
        assert_eq!(number(&db.ok(command.clone()).await, "n"), 65);
        // The retry finds one document on another shard.
        db.ok(doc! { "update": "c", "updates": [{ "q": { "_id": 0 }, "u": { "$set": { "k": 250 } } }] })
            .await;
        assert_eq!(number(&db.ok(command).await, "n"), 65);
        assert_eq!(counters(&db).await, Vec::from_iter((0..60).map(|id| if id < 5 { 4 } else { 3 })));

        // With `_id`s that aren't kept unique, each statement still takes one document.
        db.insert("c", [doc! { "_id": 1, "k": 1, "n": 0 }]).await;
        let deletes = Vec::from_iter((0..59).map(|id| doc! { "q": { "_id": id }, "limit": 1 }));
        assert_eq!(number(&db.ok(doc! { "delete": "c", "deletes": deletes }).await, "n"), 59);
        assert_eq!(ids(&db.find("c", doc! {}).await), [1, 59]);
    });
}

#[test]
fn a_batch_by_id_follows_documents_that_change_shards() {
    run(async {
        let db = filled("batch_travel", 8).await;
        let shift = doc! { "update": "c", "updates": [{ "q": { "_id": 3 }, "u": [{ "$set": { "k": { "$mod": [{ "$add": ["$k", 100] }, 300] } } }] }] };
        let is_over = AtomicBool::new(false);
        let travel = async {
            for _ in 0..40 {
                db.ok(shift.clone()).await;
            }
            is_over.store(true, Relaxed);
        };
        let count = async {
            let mut rounds = 0;
            while !is_over.load(Relaxed) {
                let reply = db.ok(increments((0..8).map(|id| doc! { "_id": id }), rounds % 2 == 0)).await;
                assert_eq!(number(&reply, "n"), 8);
                rounds += 1;
            }
            rounds
        };
        let ((), rounds) = tokio::join!(travel, count);
        assert_eq!(counters(&db).await, [rounds; 8]);
    });
}

/// Runs an ordered batch, which stalls at the document 0 while `change` takes the document 3 from that shard.
async fn around_a_departure(name: &str, updates: &[Document], change: Document) -> (Db, Document) {
    let (db, mut rival) = (filled(name, 7).await, Transaction::new());
    rival.ok(&db, increments([doc! { "k": 0 }], true)).await;
    let batch =
        db.start_here(retryable(doc! { "update": "c", "updates": updates, "writeConcern": { "w": 1 } }));
    let stalled = doc! { "currentOp": 1, "ns": db.ns("c"), "writeConflicts": { "$gt": 0 } };
    eventually("the batch stalls", async || !rows(&db.admin(stalled.clone()).await, "inprog").is_empty())
        .await;
    db.ok(doc! { "update": "c", "updates": [{ "q": { "_id": 3 }, "u": { "$set": change } }] }).await;
    db.admin(rival.ending("abortTransaction")).await;
    (db, batch.await.unwrap())
}

#[test]
fn a_statement_that_follows_its_document_undoes_no_later_one_and_hides_none() {
    run(async {
        let set = |id: i32, n: i32| doc! { "q": { "_id": id }, "u": { "$set": { "n": n } } };
        let miss = doc! { "q": { "_id": 6, "n": 9 }, "u": { "$set": { "n": 1 } } };
        let (db, reply) =
            around_a_departure("batch_repeat", &[set(3, 0), set(3, 2), set(0, 1), miss], doc! { "k": 150 })
                .await;
        assert_eq!((number(&reply, "n"), counters(&db).await), (3, vec![1, 0, 0, 2, 0, 0, 0]));

        let updates = [set(0, 1), doc! { "q": { "_id": 3 }, "u": { "$inc": { "n": 1 } } }, set(6, 1)];
        let (_, reply) =
            around_a_departure("batch_late_error", &updates, doc! { "k": 150, "n": "text" }).await;
        assert_eq!((number(&reply, "ok"), code(&reply)), (0, Some(217)));
    });
}

#[test]
fn an_ordered_batch_waits_for_its_concern_at_the_end_and_stops_at_an_error() {
    run(async {
        let db = filled("batch_ordered", 30).await;
        let by_key = |id: i64| doc! { "k": id * 101 % 300 };
        let mut command = increments((0..30).map(by_key), true);
        command.insert("writeConcern", doc! { "w": 5 });
        let reply = db.reply(command).await;
        assert_eq!(
            (number(&reply, "n"), number(reply.get_document("writeConcernError").unwrap(), "code")),
            (30, 100)
        );

        db.ok(doc! { "update": "c", "updates": [{ "q": by_key(20), "u": { "$set": { "n": "text" } } }] })
            .await;
        let reply = db.reply(increments((0..10).chain(0..30).map(by_key), true)).await;
        assert_eq!(
            (code(&reply), number(&reply, "n"), number(&rows(&reply, "writeErrors")[0], "index")),
            (Some(14), 30, 30)
        );
        db.collection("c").delete_one(by_key(20)).await.unwrap();
        assert_eq!(counters(&db).await, [vec![3; 10], vec![2; 10], vec![1; 9]].concat());
    });
}

#[test]
fn workers_claim_each_job_once_and_in_order_without_chasing_it() {
    run(async {
        let db = filled("batch_claims", 120).await;
        let work = async |_| {
            let (mut socket, mut taken) = (db.socket().await, Vec::new());
            let claim = || {
                retryable(
                    doc! { "findAndModify": "c", "query": { "n": 0 }, "sort": { "_id": 1 }, "update": { "$set": { "n": 1 } } },
                )
            };
            while let Ok(job) = socket.ok(&db.name, claim()).await.get_document("value") {
                taken.push(number(job, "_id"));
            }
            assert!(taken.is_sorted());
            taken
        };
        let mut taken = join_all((0..16).map(work)).await.concat();
        taken.sort_unstable();
        assert_eq!(taken, Vec::from_iter(0..120));
        let looks = profiled(&db, doc! { "op": "query" }).await.concat().len();
        assert!(looks < 120 * 3 * 5, "{looks} looks");
    });
}

#[test]
fn each_shard_gets_only_its_own_values_of_an_in() {
    run(async {
        let db = filled("batch_in", 300).await;
        let filter = doc! { "k": { "$in": [250, 1, 150, 2] }, "n": 0 };
        assert_eq!(db.find("c", filter.clone()).await.len(), 4);
        let sent = |own: &Vec<Document>| {
            own[0]
                .get_document("command")
                .unwrap()
                .get_document("filter")
                .unwrap()
                .get("k")
                .unwrap()
                .to_string()
        };
        let sent = Vec::from_iter(
            profiled(&db, doc! { "op": "query", "command.filter.n": 0 }).await.iter().map(sent),
        );
        assert_eq!(sent, [r#"{ "$in": [1, 2] }"#, r#"{ "$in": [150] }"#, r#"{ "$in": [250] }"#]);
        let update =
            doc! { "update": "c", "updates": [{ "q": filter, "u": { "$inc": { "n": 1 } }, "multi": true }] };
        assert_eq!(number(&db.ok(update).await, "n"), 4);
    });
}

#[test]
fn among_many_chunks_the_filter_names_the_orphans_and_later_moves_wait_for_it() {
    run(async {
        let cluster = shared().await;
        let db = cluster.db("batch_many_chunks").await;
        db.admin(doc! { "shardCollection": db.ns("c"), "key": { "k": 1 } }).await;
        let bound = |at: i32| match at {
            0 => doc! { "k": bson::Bson::MinKey },
            600 => doc! { "k": bson::Bson::MaxKey },
            _ => doc! { "k": at },
        };
        let ranges = Vec::from_iter(
            (0..600)
                .map(|at| doc! { "shard": format!("rs{}", at % 3), "min": bound(at), "max": bound(at + 1) }),
        );
        db.admin(doc! { "reshardCollection": db.ns("c"), "key": { "k": 1 }, "forceRedistribution": true, "shardDistribution": ranges }).await;
        db.insert("c", (0..600).map(|id| doc! { "_id": id, "k": id })).await;

        let stop = cluster.proxy.stop_at(&db.ns("c"), Step::Copied);
        let moving = db.start(doc! { "moveChunk": db.ns("c"), "find": { "k": 3 }, "to": "rs1" });
        stop.reached().await;
        db.direct(1).run_command(doc! { "profile": 2 }).await.unwrap();
        let mut cursor = db.collection("c").find(doc! {}).sort(doc! { "k": 1 }).batch_size(2).await.unwrap();
        let sent = profiled(&db, doc! { "command.batchSize": 2 }).await.concat()[0].to_string();
        assert!(sent.contains("$not") && !sent.contains("598"), "{sent}");
        drop(stop);
        assert_eq!(code(&moving.await.unwrap()), None);
        db.admin(doc! { "moveChunk": db.ns("c"), "find": { "k": 597 }, "to": "rs1" }).await;
        let mut seen = Vec::new();
        while cursor.advance().await.unwrap() {
            seen.push(cursor.deserialize_current().unwrap());
        }
        assert_eq!(ids(&seen), Vec::from_iter(0..600));
        assert_eq!(db.collection("c").count_documents(doc! {}).await.unwrap(), 600);
    });
}
