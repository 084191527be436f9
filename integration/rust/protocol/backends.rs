//! Pools, and the errors that drivers decide on, with faults injected into one shard.

use bson::{Document, doc};
use futures_util::future::join_all;
use shardgate::dev::ReplicaSet;
use shardgate::{Proxy, Settings};
use tokio::sync::{Mutex, OnceCell};

use crate::harness::socket::session;
use crate::harness::{Db, Shards, Socket, code, eventually, has_label, number, run};

/// Runs a test with a proxy of its own. Fail points are global to a server, so these tests take turns.
fn with_proxy(name: &str, configure: impl FnOnce(&mut Settings), test: impl AsyncFnOnce(&Db, &mut Socket)) {
    static SHARDS: OnceCell<Mutex<Shards>> = OnceCell::const_new();
    run(async {
        let start =
            async || Mutex::new(Shards::start_with(&[1], &["--setParameter", "enableTestCommands=1"]).await);
        let shards = SHARDS.get_or_init(start).await.lock().await;
        let mut settings = shards.settings();
        configure(&mut settings);
        let proxy = Proxy::start(settings).await.unwrap();
        let db = shards.db(&proxy, name).await;
        db.insert("c", [doc! { "_id": 1, "n": 0 }]).await;
        test(&db, &mut Socket::connect(shards.sets[0].members()[0].address()).await).await;
        proxy.shutdown().await;
    });
}

/// Makes the shard's next `command` on collection `c` go wrong in this way.
async fn fail_once(shard: &mut Socket, db: &Db, command: &str, mut fault: Document) {
    fault.extend(doc! { "failCommands": [command], "namespace": db.ns("c") });
    shard
        .ok("admin", doc! { "configureFailPoint": "failCommand", "mode": { "times": 1 }, "data": fault })
        .await;
}

async fn running_updates(shard: &mut Socket, db: &Db) -> usize {
    let pipeline = vec![doc! { "$currentOp": {} }, doc! { "$match": { "ns": db.ns("c"), "op": "update" } }];
    shard.query("admin", doc! { "aggregate": 1, "pipeline": pipeline, "cursor": {} }).await.len()
}

fn increment() -> Document {
    doc! { "update": "c", "updates": [{ "q": { "_id": 1 }, "u": { "$inc": { "n": 1 } } }] }
}

fn retryable(mut command: Document) -> Document {
    command.extend(doc! { "lsid": session(), "txnNumber": 1_i64 });
    command
}

fn in_transaction(command: Document) -> Document {
    let mut command = retryable(command);
    command.extend(doc! { "startTransaction": true, "autocommit": false });
    command
}

async fn count(db: &Db) -> i64 {
    number(&db.stored(0, "c").await[0], "n")
}

#[test]
fn many_clients_share_a_small_pool() {
    with_proxy(
        "pool_shared",
        |settings| settings.pool_size = 2,
        async |db, shard| {
            let mut created = async || {
                let status = shard.ok("admin", doc! { "serverStatus": 1 }).await;
                number(status.get_document("connections").unwrap(), "totalCreated")
            };
            let before = created().await;
            let replies = join_all((0..200).map(|_| db.ok(doc! { "count": "c", "query": { "n": 0 } }))).await;
            assert!(replies.iter().all(|reply| number(reply, "n") == 1));
            // The allowance is for the proxy's own use: monitoring, the catalog and leases.
            let opened = created().await - before;
            assert!(opened <= 12, "200 clients opened {opened} connections to the shard");
        },
    );
}

#[test]
fn a_full_pool_fails_requests_after_the_wait_limit() {
    let configure = |settings: &mut Settings| (settings.pool_size, settings.pool_wait_ms) = (2, 300);
    with_proxy("pool_full", configure, async |db, shard| {
        // Writes to a document wait on the shard for as long as a transaction there holds it.
        let holder = in_transaction(increment());
        let lsid = holder["lsid"].clone();
        shard.ok(&db.name, holder).await;
        let occupants = join_all((0..3).map(|_| db.ok(increment())));
        let latecomers = async {
            eventually("the pool and a spare are busy", async || running_updates(shard, db).await == 3).await;
            db.ok(doc! { "find": "c" }).await;
            let write = db.reply(retryable(increment())).await;
            let abort = doc! { "abortTransaction": 1, "lsid": lsid, "txnNumber": 1_i64, "autocommit": false };
            shard.ok("admin", abort).await;
            write
        };
        let (_, write) = tokio::join!(occupants, latecomers);

        assert!(write.get_str("errmsg").is_ok_and(|text| text.contains("pool")), "{write}");
        assert!(has_label(&write, "RetryableWriteError"), "nothing was sent, so a retry is safe: {write}");
        assert_eq!(count(db).await, 3);
        db.ok(increment()).await;
    });
}

#[test]
fn a_shards_codes_and_labels_reach_the_client() {
    with_proxy(
        "shard_errors",
        |_| (),
        async |db, shard| {
            fail_once(shard, db, "find", doc! { "errorCode": 8, "errorLabels": ["Homemade"] }).await;
            let reply = db.reply(doc! { "find": "c" }).await;
            assert_eq!((code(&reply), reply.get_str("codeName").ok()), (Some(8), Some("UnknownError")));
            assert!(has_label(&reply, "Homemade"), "{reply}");

            fail_once(shard, db, "update", doc! { "errorCode": 112 }).await;
            let reply = db.reply(in_transaction(increment())).await;
            assert!(code(&reply) == Some(112) && has_label(&reply, "TransientTransactionError"), "{reply}");

            let late = doc! { "code": 64, "errmsg": "too slow", "errInfo": { "wtimeout": true } };
            fail_once(shard, db, "update", doc! { "writeConcernError": late }).await;
            let reply = db.reply(increment()).await;
            assert_eq!(number(reply.get_document("writeConcernError").unwrap(), "code"), 64);
            assert_eq!(count(db).await, 1);
        },
    );
}

#[test]
fn a_lost_connection_is_labelled_retryable_only_where_that_is_safe() {
    with_proxy(
        "lost_connection",
        |_| (),
        async |db, shard| {
            let labels = [
                (increment(), [false, false]),
                (retryable(increment()), [true, false]),
                (in_transaction(increment()), [false, true]),
            ];
            for (command, expected) in labels {
                let before = count(db).await;
                fail_once(shard, db, "update", doc! { "closeConnection": true }).await;
                let reply = db.reply(command.clone()).await;
                if code(&reply).is_none() && expected[0] {
                    // The proxy may make the safe retry itself.
                    assert_eq!(count(db).await, before + 1);
                    continue;
                }
                assert!(code(&reply).is_some(), "{command} gave {reply}");
                let found =
                    ["RetryableWriteError", "TransientTransactionError"].map(|l| has_label(&reply, l));
                assert_eq!(found, expected, "{command} gave {reply}");
            }
        },
    );
}

#[test]
fn a_drivers_retry_applies_once() {
    with_proxy(
        "driver_retry",
        |_| (),
        async |db, shard| {
            let shutting_down = doc! { "code": 91, "errmsg": "shutting down" };
            let faults = [
                doc! { "closeConnection": true },
                doc! { "errorCode": 10107, "errorLabels": ["RetryableWriteError"] },
                doc! { "writeConcernError": shutting_down, "errorLabels": ["RetryableWriteError"] },
            ];
            for (expected, fault) in (1..).zip(faults) {
                fail_once(shard, db, "update", fault).await;
                let done =
                    db.collection("c").update_one(doc! { "_id": 1 }, doc! { "$inc": { "n": 1 } }).await;
                assert_eq!(done.unwrap().modified_count, 1);
                assert_eq!(count(db).await, expected);
            }
        },
    );
}

#[test]
fn a_request_in_flight_outlives_a_broken_connection_of_the_monitor() {
    run(async {
        let shards = Shards::of(vec![ReplicaSet::start_relayed("rs0", 1, &[]).await.unwrap()]).await;
        let (proxy, set) = (Proxy::start(shards.settings()).await.unwrap(), &shards.sets[0]);
        let db = shards.db(&proxy, "monitored").await;
        let held = set.relays()[0].intercept("in flight");
        let writing = db.start_here(doc! { "insert": "c", "documents": [{ "_id": "in flight" }] });
        held.caught().await;

        let mut shard = Socket::connect(set.members()[0].address()).await;
        let mut monitors = async || {
            let waiting =
                doc! { "appName": "shardgate-catalog", "command.maxAwaitTimeMS": { "$exists": true } };
            let pipeline = vec![doc! { "$currentOp": {} }, doc! { "$match": waiting }];
            let found =
                shard.query("admin", doc! { "aggregate": 1, "pipeline": pipeline, "cursor": {} }).await;
            found.iter().map(|operation| number(operation, "connectionId")).max()
        };
        let mut first = None;
        eventually("the monitor is connected", async || {
            first = monitors().await;
            first.is_some()
        })
        .await;
        set.relays()[0].cut("shardgate-catalog");
        eventually("the monitor has connected again", async || monitors().await > first).await;
        drop(held);
        assert_eq!(code(&writing.await.unwrap()), None);
        proxy.shutdown().await;
    });
}
