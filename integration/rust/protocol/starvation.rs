//! One client's blocked or large requests don't stall the others.

use bson::{Document, doc};
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use shardgate::{Proxy, Settings};
use tokio::task::JoinHandle;

use crate::harness::socket::session;
use crate::harness::{Cluster, Db, Program, Shards, Socket, code, eventually, number, run};

/// Two shards with fail points. Their collection `app.c` is ranged on `k`, with the keys from 100 on rs1.
async fn start(adjust: impl FnOnce(&mut Settings)) -> (Shards, Proxy, Db) {
    let shards = Shards::start_with(&[1, 1], &["--setParameter", "enableTestCommands=1"]).await;
    let Cluster { proxy, shards } = Cluster::on(shards, adjust).await;
    let db = shards.db(&proxy, "app").await;
    db.ranged("c", "k", &[100]).await;
    db.await_settled("c").await;
    (shards, proxy, db)
}

async fn direct(shards: &Shards, index: usize) -> Socket {
    Socket::connect(shards.sets[index].members()[0].address()).await
}

/// How many operations that match `filter` run on the two shards.
async fn running(shards: &Shards, filter: Document) -> usize {
    let pipeline = [doc! { "$currentOp": {} }, doc! { "$match": filter }];
    let list = doc! { "aggregate": 1, "pipeline": pipeline.as_slice(), "cursor": {} };
    let on = async |index| direct(shards, index).await.query("admin", list.clone()).await.len();
    on(0).await + on(1).await
}

/// Blocks a shard's next commands of this name and namespace for the rest of the test.
async fn stall(shards: &Shards, index: usize, (command, namespace): (&str, &str), times: i32) {
    let data = doc! { "failCommands": [command], "namespace": namespace, "blockConnection": true, "blockTimeMS": 600_000 };
    let stall = doc! { "configureFailPoint": "failCommand", "mode": { "times": times }, "data": data };
    direct(shards, index).await.ok("admin", stall).await;
}

fn increment(id: i32) -> Document {
    doc! { "update": "c", "updates": [{ "q": { "_id": id, "k": id }, "u": { "$inc": { "n": 1 } } }] }
}

fn within(lsid: &Document, mut command: Document) -> Document {
    command.extend(doc! { "lsid": lsid, "txnNumber": 1_i64, "autocommit": false });
    command
}

fn starting(lsid: &Document, command: Document) -> Document {
    let mut command = within(lsid, command);
    command.insert("startTransaction", true);
    command
}

#[test]
fn writes_that_wait_for_a_transaction_starve_neither_it_nor_other_reads() {
    run(async {
        let (shards, proxy, db) = start(|own| (own.pool_size, own.pool_wait_ms) = (8, 600_000)).await;
        db.insert("c", [1, 2].map(|id| doc! { "_id": id, "k": id, "n": 0 })).await;
        let (holder, other) = (session(), session());
        db.ok(starting(&holder, increment(1))).await;
        db.ok(starting(&other, increment(2))).await;
        let waiting: Vec<_> = (0..40).map(|_| db.start_here(increment(1))).collect();
        let updates = async || running(&shards, doc! { "ns": "app.c", "op": "update" }).await;
        eventually("they fill the pool, and their share of its spares", async || updates().await == 9).await;

        // These are just like the writes that wait.
        db.ok(within(&holder, increment(1))).await;
        db.ok(within(&other, increment(2))).await;
        db.admin(within(&other, doc! { "abortTransaction": 1 })).await;
        db.socket().await.ok("elsewhere", doc! { "find": "c" }).await;
        db.insert("beside", [doc! { "_id": 1 }]).await;
        assert_eq!(number(&db.find("c", doc! { "k": 1 }).await[0], "n"), 0);
        assert_eq!(updates().await, 9);

        db.admin(within(&holder, doc! { "commitTransaction": 1 })).await;
        assert!(join_all(waiting).await.iter().all(|reply| code(reply.as_ref().unwrap()).is_none()));
        let counts: Vec<_> = db.find("c", doc! {}).await.iter().map(|found| number(found, "n")).collect();
        assert_eq!(counts, [42, 0]);
        proxy.shutdown().await;
    });
}

/// Its key takes a shard this long to compute.
fn keyless_upsert(collection: &str, tag: i32, milliseconds: i32) -> Document {
    let body = format!("function(tag) {{ sleep({milliseconds}); return tag + 1; }}");
    let update =
        [doc! { "$set": { "k": { "$function": { "body": body, "args": ["$tag"], "lang": "js" } } } }];
    doc! { "update": collection, "updates": [{ "q": { "tag": tag }, "u": update.as_slice(), "upsert": true }] }
}

/// A move needs the leases, barriers and the jobs' connections on both shards.
async fn serves_others(db: &Db) {
    db.insert("other", [doc! { "_id": 1, "k": 1 }]).await;
    db.move_key("other", doc! { "k": 100 }, 0).await;
    db.ok(keyless_upsert("other", 500, 200)).await;
    assert_eq!(db.find("other", doc! { "k": 501 }).await.len(), 1);
}

#[test]
fn slow_trials_of_upserts_stall_no_lease_no_job_and_no_other_client() {
    run(async {
        let (shards, _proxy, db) = start(|_| {}).await;
        db.ranged("other", "k", &[100]).await;
        let slow: Vec<_> = (0..70).map(|tag| db.start_here(keyless_upsert("c", tag, 600_000))).collect();
        let long = doc! { "command.findAndModify": "scratch", "secs_running": { "$gte": 1 } };
        eventually("a trial takes long", async || running(&shards, long.clone()).await > 0).await;

        serves_others(&db).await;
        assert!(!slow.iter().any(JoinHandle::is_finished));
        slow.iter().for_each(JoinHandle::abort);
    });
}

#[test]
fn stalled_notes_of_retryable_writes_stall_no_lease_no_job_and_no_other_client() {
    run(async {
        let (shards, _proxy, db) = start(|own| own.pool_wait_ms = 600_000).await;
        db.ranged("other", "k", &[100]).await;
        db.insert("c", [doc! { "_id": 1, "k": 1 }]).await;
        stall(&shards, 0, ("findAndModify", "_shardgate.notes"), 1000).await;
        let keyless = || {
            let updates = [doc! { "q": {}, "u": { "$set": { "seen": true } } }];
            doc! { "update": "c", "updates": updates.as_slice(), "lsid": session(), "txnNumber": 1_i64 }
        };
        let stalled: Vec<_> = (0..80).map(|_| db.start_here(keyless())).collect();
        let notes = async || running(&shards, doc! { "command.findAndModify": "notes" }).await;
        eventually("they have all the connections for such work", async || notes().await >= 64).await;

        serves_others(&db).await;
        assert!(!stalled.iter().any(JoinHandle::is_finished));
        stalled.iter().for_each(JoinHandle::abort);
    });
}

#[test]
#[cfg(target_os = "linux")]
fn many_large_merges_take_turns_within_the_memory_limit() {
    const CAP_KIB: u64 = 250 << 10;
    const GROUPS: i64 = 120;
    run(async {
        let shards = Shards::start(&[1, 1]).await;
        // With fewer connections than merges, those that wait for memory could keep them all.
        let flags = ["--max-buffered-mb", "96", "--pool-size", "8", "--pool-wait-ms", "600000"];
        let program = Program::serve(&shards, &flags.map(String::from)).await;
        let db = Db::new(program.address, "app", &shards).await;
        shards.add_to(&db.client).await;
        db.admin(doc! { "balancerStop": 1 }).await;
        db.ranged("c", "k", &[GROUPS / 2]).await;
        let text = "x".repeat(100_000);
        db.insert("c", (0..GROUPS).map(|k| doc! { "k": k, "group": k, "text": &text })).await;

        let pipeline = [
            doc! { "$group": { "_id": "$group", "text": { "$max": "$text" } } },
            doc! { "$group": { "_id": null, "bytes": { "$sum": { "$strLenBytes": "$text" } } } },
        ];
        let groups = join_all((0..24).map(|_| db.aggregate("c", &pipeline)));
        let page = doc! { "find": "c", "sort": { "k": 1 }, "skip": GROUPS - 1 };
        let pages = join_all((0..24).map(|_| db.query(page.clone())));
        let (groups, pages) = tokio::join!(groups, pages);
        assert!(groups.iter().all(|found| number(&found[0], "bytes") == GROUPS * 100_000));
        assert!(pages.iter().all(|found| found.len() == 1 && number(&found[0], "k") == GROUPS - 1));
        let peak = program.peak_memory_kib();
        assert!(peak < CAP_KIB, "{peak} KiB");
    });
}

#[test]
fn merges_beyond_those_that_may_wait_for_memory_are_refused_and_leave_no_cursor() {
    run(async {
        let adjust =
            |own: &mut Settings| (own.pool_size, own.pool_wait_ms, own.max_buffered_mb) = (1, 600_000, 96);
        let (shards, _proxy, db) = start(adjust).await;
        db.insert("c", (0..20).map(|k| doc! { "k": k, "text": "x".repeat(1 << 19) })).await;
        // Each merge gets 10 MB from rs0, and the first keeps that while it waits for rs1.
        stall(&shards, 1, ("find", "app.c"), 1).await;
        let find = doc! { "find": "c", "sort": { "k": 1 }, "batchSize": 19 };
        let holder = db.start_here(find.clone());
        let is_stalled = async || running(&shards, doc! { "command.find": "c" }).await == 1;
        eventually("one has the memory", async || db.open_cursors("c").await == 1 && is_stalled().await)
            .await;
        let mut others: FuturesUnordered<_> = (0..12).map(|_| db.start_here(find.clone())).collect();

        // Eight times the pool's size may wait.
        for _ in 8..12 {
            let reply = others.next().await.unwrap().unwrap();
            assert_eq!(code(&reply), Some(146), "{:.300}", reply.to_string());
            assert!(reply.get_str("errmsg").unwrap().contains("max_buffered_mb"));
        }
        eventually("the refused have no cursor", async || db.open_cursors("c").await == 9).await;
        assert_eq!(db.query(doc! { "find": "c", "projection": { "k": 1 } }).await.len(), 20);
        others.iter().chain([&holder]).for_each(JoinHandle::abort);
    });
}
