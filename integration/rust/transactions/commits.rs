//! Commits that nothing disturbs.

use bson::{Document, doc};
use futures_util::future::join_all;

use super::{KEYS, add, adding, await_empty_ledgers, counters, fixture, update};
use crate::harness::{Cluster, code, eventually, has_label, ids, rows, run, shared};

#[test]
fn a_transaction_commits_or_aborts_on_all_of_its_shards() {
    run(async {
        let db = fixture(shared().await, "txn_whole").await;
        let aborted = adding(&db, &KEYS).await;
        db.admin(aborted.ending("abortTransaction")).await;
        assert!(!aborted.outcome(&db).await);

        let mut transaction = aborted.next();
        for key in KEYS.into_iter().rev() {
            transaction.ok(&db, add(key, 1)).await;
        }
        assert_eq!(counters(&db).await, [0, 0, 0]);
        for _ in 0..2 {
            transaction.commit(&db).await;
            assert_eq!(counters(&db).await, [1, 1, 1]);
        }
        assert_eq!(code(&db.admin_reply(transaction.ending("abortTransaction")).await), Some(256));
    });
}

#[test]
fn an_insert_creates_its_collection_on_a_shard_that_is_not_the_first() {
    run(async {
        let db = fixture(shared().await, "txn_creating").await;
        let attempt = async |name: &str, keys: &[i32]| {
            let mut transaction = adding(&db, keys).await;
            transaction.ok(&db, doc! { "insert": name, "documents": [{ "_id": 7 }] }).await;
            transaction.outcome(&db).await
        };
        assert!(attempt("early", &[101]).await);
        // These have a snapshot of rs0 without the collection, so their commits there could fail.
        assert!(!attempt("late", &[101, 1]).await);
        assert!(attempt("late", &[101, 1]).await);
        let mut transaction = adding(&db, &[101, 1]).await;
        db.ok(doc! { "create": "raced" }).await;
        transaction.ok(&db, doc! { "insert": "raced", "documents": [{ "_id": 7 }] }).await;
        let count = i64::from(transaction.outcome(&db).await);
        // Before 7.0 a transaction sees a collection that is newer than its snapshot.
        assert_eq!(db.find("raced", doc! {}).await.len() as i64, count);
        for name in ["early", "late"] {
            assert_eq!(ids(&db.find(name, doc! {}).await), [7]);
        }
        assert_eq!(counters(&db).await, [1 + count, 2 + count, 0]);
    });
}

#[test]
fn an_error_on_one_shard_aborts_all_and_frees_their_locks() {
    run(async {
        let db = fixture(shared().await, "txn_error").await;
        let (mut failing, holding) = (adding(&db, &[1, 101]).await, adding(&db, &[201]).await);
        let conflict = failing.reply(&db, add(201, 1)).await;
        assert!(
            code(&conflict) == Some(112) && has_label(&conflict, "TransientTransactionError"),
            "{conflict}"
        );
        assert!(!failing.outcome(&db).await);
        holding.commit(&db).await;

        let mut failing = adding(&db, &[1, 201]).await;
        let twin = doc! { "insert": "c", "documents": [{ "_id": 101, "k": 101 }] };
        assert_eq!(code(&failing.reply(&db, twin).await), Some(11000));
        assert!(!failing.outcome(&db).await);
        adding(&db, &KEYS).await.commit(&db).await;
        assert_eq!(counters(&db).await, [1, 1, 2]);
    });
}

#[test]
fn another_proxy_reports_a_commit_on_several_shards_only_if_it_happened() {
    run(async {
        let cluster = shared().await;
        let (db, proxy) = (fixture(cluster, "txn_joint_recovery").await, cluster.another_proxy().await);
        let other = cluster.shards.db(&proxy, &db.name).await;
        for is_committed in [false, true, false] {
            let transaction = adding(&db, &[101, 1, 201]).await;
            if is_committed {
                transaction.commit(&db).await;
            }
            assert_eq!(transaction.outcome(&other).await, is_committed);
            assert_eq!(transaction.outcome(&db).await, is_committed, "the proxies must agree");
        }
        assert_eq!(counters(&db).await, [1, 1, 1]);
        proxy.shutdown().await;
    });
}

#[test]
fn a_transaction_past_the_size_limit_commits_nothing_and_says_so() {
    run(async {
        let db = fixture(shared().await, "txn_too_large").await;
        let large = |id: i32| doc! { "insert": "c", "documents": [{ "_id": id, "k": 101, "text": "x".repeat(7 << 20) }] };
        for (count, expected) in [(5, Some(257)), (3, None)] {
            let mut transaction = adding(&db, &[1]).await;
            for id in 0..count {
                transaction.ok(&db, large(1000 + id)).await;
            }
            let reply = db.admin_reply(transaction.ending("commitTransaction")).await;
            assert_eq!(code(&reply), expected, "{reply}");
            if expected.is_some() {
                assert!(reply.get_str("errmsg").unwrap().contains("32 MiB"), "{reply}");
                assert!(!reply.contains_key("errorLabels"), "a driver would run it again for ever");
                assert_eq!(db.counts("c").await, [1, 1, 1]);
            }
        }
        assert_eq!(db.counts("c").await, [1, 4, 1]);
        assert_eq!(db.stored(0, "c").await, [doc! { "_id": 1, "k": 1, "n": 1 }]);
    });
}

#[test]
fn a_drivers_rival_transactions_keep_a_rule_that_spans_shards() {
    run(async {
        let db = fixture(shared().await, "txn_driver").await;
        // Each moves one unit to the next shard, and notes the sum that it has seen.
        let transfer = async |round: usize| {
            let mut session = db.client.start_session().await.unwrap();
            let work = async |session: &mut mongodb::ClientSession| {
                let (from, to, mut sum) = (KEYS[round % 3], KEYS[(round + 1) % 3], 0);
                for (key, amount) in [(from, -1), (to, 1)] {
                    let change = doc! { "$inc": { "n": amount } };
                    db.collection("c").update_one(doc! { "k": key }, change).session(&mut *session).await?;
                }
                for key in KEYS {
                    let found = db.collection("c").find_one(doc! { "k": key }).session(&mut *session).await?;
                    sum += found.unwrap().get_i32("n").unwrap();
                }
                db.collection("sums").insert_one(doc! { "sum": sum }).session(session).await
            };
            session.start_transaction().and_run2(work).await.unwrap();
        };
        join_all((0..3).map(async |client| {
            for round in 0..9 {
                transfer(client + round).await;
            }
        }))
        .await;
        assert_eq!(counters(&db).await, [0, 0, 0]);
        assert_eq!(db.find("sums", doc! { "sum": 0 }).await.len(), 27);
        assert_eq!(db.find("sums", doc! { "sum": { "$ne": 0 } }).await, Vec::<Document>::new());
    });
}

#[test]
fn a_commit_waits_for_a_statement_that_still_runs() {
    run(async {
        let db = fixture(shared().await, "txn_overtaken").await;
        let mut transaction = adding(&db, &[1, 101]).await;
        let slow = update(doc! { "k": 201, "$where": "sleep(300) || true" }, doc! { "$inc": { "n": 1 } });
        let statement = db.start_here(transaction.wrap(slow));
        let running = doc! { "currentOp": 1, "ns": db.ns("c"), "active": true };
        eventually("the statement runs", async || {
            statement.is_finished() || !rows(&db.admin(running.clone()).await, "inprog").is_empty()
        })
        .await;
        transaction.commit(&db).await;
        assert_eq!(code(&statement.await.unwrap()), None);
        assert_eq!(counters(&db).await, [1, 1, 1]);
    });
}

#[test]
fn a_ledger_larger_than_one_reply_is_swept() {
    run(async {
        let cluster = Cluster::start(&[1, 1]).await;
        let db = fixture(&cluster, "txn_large_ledger").await;
        let stray = |id| doc! { "_id": format!("{id}.marker"), "padding": "x".repeat(1 << 20) };
        let ledger = cluster.shards.direct[1].database("_shardgate").collection("commits");
        ledger.insert_many((0..20).map(stray)).await.unwrap();
        await_empty_ledgers(&cluster.shards).await;
        adding(&db, &[1, 101]).await.commit(&db).await;
    });
}

#[test]
fn a_move_waits_for_a_transaction_on_several_shards() {
    run(async {
        let db = fixture(shared().await, "txn_moved").await;
        let mut transaction = adding(&db, &[1]).await;
        transaction.ok(&db, update(doc! { "k": 101 }, doc! { "$set": { "n": 1 } })).await;
        let (has_committed, ()) =
            tokio::join!(transaction.outcome(&db), db.move_key("c", doc! { "k": 101 }, 2));
        let n = i64::from(has_committed);
        assert_eq!(counters(&db).await, [n, n, 0]);
        assert_eq!(db.counts("c").await, [1, 0, 2]);
    });
}
