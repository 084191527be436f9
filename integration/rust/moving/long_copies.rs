//! Jobs that outlast a cursor's time-out, the oplog, their leader or a primary.

use bson::{Bson, Document, Timestamp, doc};
use shardgate::{Proxy, Step};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::harness::{Cluster, Db, Program, Shards, code, connect, eventually, number, run};

const DEVICES: i64 = 1500;

/// Documents of about 500 bytes in `c`, under a client that updates, deletes and inserts them.
pub struct Readings {
    stop: CancellationToken,
    /// Gives each document's counter.
    writer: JoinHandle<Vec<i64>>,
}

/// Under a collation that ignores case, these are in another order than their bytes are.
fn id(number: i64) -> String {
    format!("{}{number:06}", ["a", "B", "c", "D"][number as usize / 2000 % 4])
}

fn reading(number: i64, n: i64) -> Document {
    doc! { "_id": id(number), "device": number % DEVICES, "hour": number / 300, "number": number, "n": n, "text": "x".repeat(410) }
}

impl Readings {
    pub async fn load(db: &Db, key: Option<Document>, count: i64) -> Readings {
        let collection = db.collection("c");
        collection.insert_many((0..count).map(|number| reading(number, 0))).await.unwrap();
        if let Some(key) = key {
            db.ok(doc! { "createIndexes": "c", "indexes": [{ "key": &key, "name": "key" }] }).await;
            db.shard("c", key).await;
        }
        let stop = CancellationToken::new();
        let is_over = stop.clone();
        let writer = tokio::spawn(async move {
            let mut counters = vec![0; count as usize];
            while !is_over.is_cancelled() {
                let number = rand::random_range(0..count);
                let (filter, n) = (
                    doc! { "_id": id(number), "device": number % DEVICES, "hour": number / 300 },
                    &mut counters[number as usize],
                );
                *n += 1;
                if number % 3 == 0 {
                    assert_eq!(collection.delete_one(filter).await.unwrap().deleted_count, 1);
                    collection.insert_one(reading(number, *n)).await.unwrap();
                } else {
                    let updated = collection.update_one(filter, doc! { "$inc": { "n": 1 } }).await.unwrap();
                    assert_eq!(updated.modified_count, 1);
                }
                tokio::time::sleep(std::time::Duration::from_millis(5)).await;
            }
            counters
        });
        Readings { stop, writer }
    }

    pub async fn verify(self, db: &Db) {
        self.stop.cancel();
        let counters = self.writer.await.expect("the writer failed");
        let find =
            doc! { "find": "c", "projection": { "_id": 0, "number": 1, "n": 1 }, "sort": { "number": 1 } };
        let found =
            Vec::from_iter(db.query(find).await.iter().map(|row| (number(row, "number"), number(row, "n"))));
        let wrong =
            (0..).zip(counters.iter().copied()).zip(&found).find(|(expected, found)| expected != *found);
        assert_eq!((wrong, found.len()), (None, counters.len()));
        let stored = async || db.counts("c").await.iter().sum::<u64>();
        eventually("no copy is left", async || stored().await == counters.len() as u64).await;
    }
}

pub async fn server_status(cluster: &Cluster, shard: usize) -> Document {
    cluster.shards.direct[shard].database("admin").run_command(doc! { "serverStatus": 1 }).await.unwrap()
}

async fn metric(cluster: &Cluster, shard: usize, group: &str, name: &str) -> i64 {
    let status = server_status(cluster, shard).await;
    number(status.get_document("metrics").unwrap().get_document(group).unwrap(), name)
}

/// Its balancer stays on.
pub async fn cluster_with(members: &[usize], mongod_args: &[&str]) -> Cluster {
    let shards = Shards::start_with(members, mongod_args).await;
    let proxy = Proxy::start(shards.settings()).await.unwrap();
    shards.add_to(&connect(&proxy.uri()).await).await;
    Cluster { proxy, shards }
}

#[test]
fn a_move_outlasts_the_time_out_of_cursors() {
    run(async {
        let limits = [
            "--setParameter",
            "cursorTimeoutMillis=500",
            "--setParameter",
            "clientCursorMonitorFrequencySecs=1",
        ];
        let cluster = cluster_with(&[1, 1], &limits).await;
        let db = cluster.db("iot").await;
        let readings = Readings::load(&db, None, 14_000).await;
        let stop_at = |step| cluster.proxy.stop_at("iot.c", step);
        let (mut stop, moving) =
            (stop_at(Step::Before("verify")), db.start(doc! { "moveCollection": "iot.c", "toShard": "rs1" }));
        // The second stop is in the middle of the verification's scans.
        for (waits, next) in [(1, Step::Before("verify")), (2, Step::Before("announce"))] {
            stop.reached().await;
            let mut direct =
                crate::harness::Socket::connect(cluster.shards.sets[0].members()[0].address()).await;
            direct.ok("iot", doc! { "find": "c", "batchSize": 1 }).await;
            eventually("a cursor has timed out", async || {
                metric(&cluster, 0, "cursor", "timedOut").await >= waits
            })
            .await;
            drop(std::mem::replace(&mut stop, stop_at(next)));
        }
        tokio::select! {
            reply = moving => assert_eq!(code(&reply.unwrap()), None),
            () = stop.reached() => panic!("the copy began again"),
        }
        assert_eq!(metric(&cluster, 0, "cursor", "timedOut").await, 2);
        readings.verify(&db).await;
    });
}

pub const SHORT_OPLOG: [&str; 4] = ["--oplogSize", "30", "--syncdelay", "1"];

pub async fn oplog_end(cluster: &Cluster, direction: i32) -> Timestamp {
    let oplog = cluster.shards.direct[0].database("local").collection::<Document>("oplog.rs");
    let entry = oplog.find_one(doc! {}).sort(doc! { "$natural": direction }).await.unwrap();
    entry.unwrap().get_timestamp("ts").unwrap()
}

pub async fn add_megabytes(db: &Db, collection: &str, megabytes: i32) {
    for k in 0..megabytes {
        db.insert(collection, (0..10).map(|_| doc! { "k": k, "text": "x".repeat(100_000) })).await;
    }
}

#[test]
fn resharding_outlasts_the_oplog_that_its_own_inserts_turn_over() {
    run(async {
        let cluster = cluster_with(&[1], &SHORT_OPLOG).await;
        let db = cluster.db("iot").await;
        db.shard("c", doc! { "k": 1 }).await;
        add_megabytes(&db, "c", 80).await;
        // mongod trims its oplog only after checkpoints, so the copy must take some seconds.
        db.set("balancer", doc! { "maxBytesPerSecond": 12_000_000 }).await;
        let again = cluster.proxy.stop_at("iot.c", Step::Before("roll back"));
        let resharding = db.start(doc! { "reshardCollection": "iot.c", "key": { "_id": "hashed" } });
        tokio::select! {
            reply = resharding => assert_eq!(code(&reply.unwrap()), None),
            () = again.reached() => panic!("the copy began again"),
        }
        assert_eq!(db.counts("c").await, [800]);
    });
}

#[test]
fn a_range_deletion_that_waits_outlasts_the_oplog() {
    run(async {
        let cluster = cluster_with(&[1, 1], &SHORT_OPLOG).await;
        let db = cluster.db("iot").await;
        db.shard("c", doc! { "k": 1 }).await;
        db.fill("c", 0..100).await;
        let stop = cluster.proxy.stop_at("iot.c", Step::Committed);
        let moving =
            db.start(doc! { "moveChunk": "iot.c", "find": { "k": 0 }, "to": "rs1", "_waitForDelete": true });
        stop.reached().await;
        let commit = oplog_end(&cluster, -1).await;
        while oplog_end(&cluster, 1).await <= commit {
            add_megabytes(&db, "other", 22).await;
            let seen =
                doc! { "_id": "iot.c", "foreign.untouched": { "$gte": oplog_end(&cluster, -1).await } };
            eventually("the catalog has caught up", async || {
                !db.config("collections", seen.clone()).await.is_empty()
            })
            .await;
        }
        drop(stop);
        assert_eq!(code(&moving.await.unwrap()), None);
        assert_eq!(db.counts("c").await, [0, 100]);
    });
}

const LONG: i64 = 24_000;

/// Starts the command at a low rate, and returns once half of the documents are behind a checkpoint.
async fn half_copy(cluster: &Cluster, db: &Db, command: Document) -> JoinHandle<Document> {
    db.set("balancer", doc! { "maxBytesPerSecond": 1_000_000 }).await;
    let (job, tokens) =
        (db.start(command), cluster.shards.direct[1].database("_shardgate").collection::<Document>("tokens"));
    eventually("half is copied", async || inserted(cluster).await >= LONG * 3 / 5).await;
    db.set("balancer", doc! { "maxBytesPerSecond": 1 }).await;
    assert!(tokens.find_one(doc! { "checkpoint": { "$exists": true } }).await.unwrap().is_some());
    job
}

async fn inserted(cluster: &Cluster) -> i64 {
    metric(cluster, 1, "document", "inserted").await
}

/// The server's own count includes the batches that met a duplicate, which under a collation most do.
async fn committed_inserts(cluster: &Cluster) -> i64 {
    let oplog = cluster.shards.direct[1].database("local").collection::<Document>("oplog.rs");
    let pipeline = [
        doc! { "$unwind": "$o.applyOps" },
        doc! { "$match": { "o.applyOps.op": "i", "o.applyOps.ns": { "$regex": "^iot" } } },
        doc! { "$count": "n" },
    ];
    let mut count = oplog.aggregate(pipeline).await.unwrap();
    assert!(count.advance().await.unwrap());
    number(&count.deserialize_current().unwrap(), "n")
}

/// A copy that began again would have deleted its first attempt, or dropped it, and inserted all anew.
async fn finish(cluster: &Cluster, db: &Db, job: JoinHandle<Document>, readings: Readings) {
    let again = cluster.proxy.stop_at("iot.c", Step::Before("roll back"));
    db.set("balancer", doc! { "maxBytesPerSecond": 0 }).await;
    tokio::select! {
        reply = job => assert_eq!(code(&reply.unwrap()), None),
        () = again.reached() => panic!("the copy began again"),
    }
    let inserted = committed_inserts(cluster).await;
    assert!((LONG..LONG * 3 / 2).contains(&inserted), "{inserted} inserts");
    readings.verify(db).await;
    assert_eq!(db.counts("c").await, [0, LONG as u64]);
}

async fn through_a_new_leader(options: Document, key: Option<Document>, command: Document) {
    let shards = Shards::start(&[1, 1]).await;
    let leader = Program::serve(&shards, &[]).await;
    // A job has run, so it leads.
    shards.add_to(&connect(&format!("mongodb://{}/", leader.address)).await).await;
    let cluster = Cluster { proxy: Proxy::start(shards.settings()).await.unwrap(), shards };
    let db = cluster.db("iot").await;
    db.ok([("create".to_owned(), Bson::from("c"))].into_iter().chain(options).collect()).await;
    let readings = Readings::load(&db, key, LONG).await;
    let job = half_copy(&cluster, &db, command).await;
    drop(leader);
    finish(&cluster, &db, job, readings).await;
}

#[test]
fn a_new_leader_goes_on_with_a_collection_whose_ids_have_a_collation() {
    let options = doc! { "collation": { "locale": "en", "strength": 2 } };
    run(through_a_new_leader(options, None, doc! { "moveCollection": "iot.c", "toShard": "rs1" }));
}

#[test]
fn a_new_leader_goes_on_with_a_resharding() {
    let command = doc! { "reshardCollection": "iot.c", "key": { "device": "hashed" }, "shardDistribution": [{ "shard": "rs1" }] };
    run(through_a_new_leader(doc! {}, Some(doc! { "device": 1 }), command));
}

#[test]
fn a_move_by_the_keys_order_goes_on_after_its_donor_fails_over() {
    run(async {
        let cluster = Cluster::start(&[2, 1]).await;
        let db = cluster.db("iot").await;
        // This key follows the stored order, and many documents share each of its values.
        let readings = Readings::load(&db, Some(doc! { "hour": 1 }), LONG).await;
        let job =
            half_copy(&cluster, &db, doc! { "moveChunk": "iot.c", "find": { "hour": 0 }, "to": "rs1" }).await;
        cluster.shards.sets[0].step_down().await.unwrap();
        finish(&cluster, &db, job, readings).await;
    });
}
