//! A move that can't succeed ends with a clear error and its chunk whole, and can be asked for again.

use bson::{Document, Timestamp, doc};
use rustix::process::{Pid, Signal, kill_process};
use shardgate::{Proxy, Settings, Step};
use tokio::sync::{Mutex, OnceCell};
use tokio::task::JoinHandle;

use crate::harness::{Db, Shards, code, eventually, number, run};
use crate::operating::audit;

/// More than one batch of the mover.
const DOCUMENTS: i64 = 1200;

/// Collection `c`, with one chunk, on rs0.
struct Scene<'a> {
    shards: &'a Shards,
    proxy: Proxy,
    db: Db,
    increments: i64,
}

/// Faults are global to a server, so these tests take turns.
fn with_faults(name: &str, configure: impl FnOnce(&mut Settings), test: impl AsyncFnOnce(&mut Scene)) {
    static SHARDS: OnceCell<Mutex<Shards>> = OnceCell::const_new();
    run(async {
        let start = async || {
            Mutex::new(Shards::start_with(&[1, 1], &["--setParameter", "enableTestCommands=1"]).await)
        };
        let shards = SHARDS.get_or_init(start).await.lock().await;
        let mut settings = shards.settings();
        configure(&mut settings);
        let mut scene = Scene::new(&shards, settings, name).await;
        test(&mut scene).await;
        scene.finish().await;
    });
}

impl<'a> Scene<'a> {
    async fn new(shards: &'a Shards, settings: Settings, name: &str) -> Self {
        let proxy = Proxy::start(settings).await.unwrap();
        let db = shards.db(&proxy, name).await;
        shards.add_to(&db.client).await;
        db.shard("c", doc! { "k": 1 }).await;
        db.insert("c", (0..DOCUMENTS).map(|k| doc! { "_id": k, "k": k, "n": 0 })).await;
        Scene { shards, proxy, db, increments: 0 }
    }

    fn start_move(&self) -> JoinHandle<Document> {
        let db = self.db.clone();
        tokio::spawn(async move {
            db.admin_reply(doc! { "moveChunk": db.ns("c"), "find": { "k": 0 }, "to": "rs1" }).await
        })
    }

    /// Adds one to the first ten documents.
    async fn write(&mut self) {
        let done = self
            .db
            .collection("c")
            .update_many(doc! { "k": { "$lt": 10 } }, doc! { "$inc": { "n": 1 } })
            .await;
        assert_eq!(done.unwrap().modified_count, 10);
        self.increments += 1;
    }

    async fn fail_on_recipient(&self, mode: impl Into<bson::Bson>, mut fault: Document) {
        fault.insert("namespace", self.db.ns("c"));
        let command = doc! { "configureFailPoint": "failCommand", "mode": mode.into(), "data": fault };
        self.shards.direct[1].database("admin").run_command(command).await.unwrap();
    }

    async fn heal_recipient(&self) {
        self.fail_on_recipient("off", doc! {}).await;
    }

    async fn expect_failure(&mut self, reply: &Document, parts: &[&str]) {
        let message = reply.get_str("errmsg").unwrap_or_default();
        assert!(parts.iter().all(|part| message.contains(part)), "{reply}");
        assert_eq!(self.db.owners("c").await, [0]);
        let logged = doc! { "ns": self.db.ns("c"), "details.errmsg": message };
        assert!(!self.db.config("changelog", logged).await.is_empty());
        self.write().await;
        self.expect_whole().await;
    }

    async fn expect_whole(&self) {
        let counts: Vec<_> =
            self.db.find("c", doc! {}).await.iter().map(|found| number(found, "n")).collect();
        assert_eq!(counts, Vec::from_iter((0..DOCUMENTS).map(|k| if k < 10 { self.increments } else { 0 })));
    }

    /// With the fault gone, and a proxy of the usual settings, the move succeeds.
    async fn finish(mut self) {
        self.proxy.shutdown().await;
        self.proxy = Proxy::start(self.shards.settings()).await.unwrap();
        self.db = self.shards.db(&self.proxy, &self.db.name).await;
        self.db.move_key("c", doc! { "k": 0 }, 1).await;
        assert_eq!(self.db.placement("c").await, [vec![], (0..DOCUMENTS).collect()]);
        self.expect_whole().await;
        audit::expect(&self.db, &[]).await;
        self.proxy.shutdown().await;
    }
}

#[test]
fn a_writer_that_outruns_the_copy_ends_the_move() {
    with_faults(
        "outrun",
        |settings| settings.hold_limit_ms = 50,
        async |scene| {
            // Copying any write takes longer than a hold may last, and there is one before each hold.
            let slow = doc! { "failCommands": ["insert"], "blockConnection": true, "blockTimeMS": 100 };
            scene.fail_on_recipient("alwaysOn", slow).await;
            let before_hold = |scene: &Scene| scene.proxy.stop_at(&scene.db.ns("c"), Step::Before("hold"));
            let (mut stop, mut moving) = (before_hold(scene), scene.start_move());
            let reply = loop {
                tokio::select! {
                    reply = &mut moving => break reply.unwrap(),
                    () = stop.reached() => scene.write().await,
                }
                stop = before_hold(scene);
            };
            scene.expect_failure(&reply, &["stays on rs0", "hold_limit_ms"]).await;
            scene.heal_recipient().await;
        },
    );
}

#[test]
fn a_full_recipient_ends_the_move_and_its_copy_goes_when_it_can() {
    with_faults(
        "full",
        |_| (),
        async |scene| {
            let full = doc! { "failCommands": ["insert", "delete"], "errorCode": 14031 };
            scene.fail_on_recipient(doc! { "skip": 1 }, full).await;
            let reply = scene.start_move().await.unwrap();
            scene.expect_failure(&reply, &["move failed"]).await;
            assert!(!scene.db.stored(1, "c").await.is_empty(), "the first batch should have got through");
            audit::expect(&scene.db, &[]).await;
            scene.heal_recipient().await;
            eventually("the copy is deleted", async || scene.db.stored(1, "c").await.is_empty()).await;
        },
    );
}

#[test]
fn a_recipient_that_dies_under_the_hold_frees_the_range() {
    let configure = |settings: &mut Settings| settings.failover_wait_ms = 3000;
    with_faults("dead", configure, async |scene| {
        let moving = scene.lose_recipient(|recipient| recipient.kill()).await;
        scene.write().await;
        scene.expect_whole().await;
        scene.expect_failure(&moving.await.unwrap(), &["rs1"]).await;
        scene.shards.sets[1].members()[0].restart().await.unwrap();
    });
}

#[test]
fn a_recipient_that_falls_silent_under_the_hold_frees_the_range() {
    with_faults(
        "silent",
        |_| {},
        async |scene| {
            let pid = Pid::from_raw(scene.shards.sets[1].members()[0].pid().unwrap().cast_signed()).unwrap();
            let moving = scene.lose_recipient(|_| kill_process(pid, Signal::STOP).unwrap()).await;
            scene.write().await;
            scene.expect_whole().await;
            assert_eq!(scene.db.owners("c").await, [0]);
            kill_process(pid, Signal::CONT).unwrap();
            moving.await.unwrap();
            scene.expect_whole().await;
        },
    );
}

impl Scene<'_> {
    /// Starts a move, and returns once it has put the range on hold with a write still to copy.
    async fn lose_recipient(&mut self, lose: impl FnOnce(&shardgate::dev::Server)) -> JoinHandle<Document> {
        let namespace = self.db.ns("c");
        let (before_hold, moving) = (self.proxy.stop_at(&namespace, Step::Before("hold")), self.start_move());
        before_hold.reached().await;
        self.write().await;
        let under_hold = self.proxy.stop_at(&namespace, Step::Before("barrier"));
        drop(before_hold);
        under_hold.reached().await;
        lose(&self.shards.sets[1].members()[0]);
        moving
    }

    /// Fills the donor's oplog until all that it has now is gone.
    async fn turn_over_oplog(&self) {
        let donor = &self.shards.direct[0];
        let oplog = donor.database("local").collection::<Document>("oplog.rs");
        let edge = async |direction: i32| -> Option<Timestamp> {
            oplog.find_one(doc! {}).sort(doc! { "$natural": direction }).await.ok()??.get_timestamp("ts").ok()
        };
        let newest = edge(-1).await.unwrap();
        eventually("the oplog has turned over", async || {
            self.db.insert("filler", [doc! { "text": "x".repeat(500_000) }]).await;
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            edge(1).await > Some(newest)
        })
        .await;
    }
}

#[test]
fn a_lost_oplog_position_starts_the_copy_again_until_the_move_gives_up() {
    run(async {
        // mongod keeps what its last checkpoint needs, so those must be frequent.
        let shards = Shards::start_with(&[1, 1], &["--oplogSize", "1", "--syncdelay", "1"]).await;
        let mut scene = Scene::new(&shards, shards.settings(), "oplog").await;
        let copied = |scene: &Scene| scene.proxy.stop_at(&scene.db.ns("c"), Step::Copied);
        let (mut stop, mut moving) = (copied(&scene), scene.start_move());
        let reply = loop {
            tokio::select! {
                reply = &mut moving => break reply.unwrap(),
                () = stop.reached() => scene.write().await,
            }
            scene.turn_over_oplog().await;
            stop = copied(&scene);
        };
        assert!(code(&reply).is_some() && scene.increments > 1, "after {} copies: {reply}", scene.increments);
        scene.expect_failure(&reply, &["oplog"]).await;
        scene.finish().await;
    });
}
