//! A leader that dies or freezes, and primaries that step down, at each step of a move.
//!
//! One move stands at each step, on a collection of its own, and one fault then hits them all.

use std::net::SocketAddr;
use std::time::Duration;

use bson::doc;
use futures_util::future::join_all;
use shardgate::Step;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::harness::{Cluster, Db, Program, Shards, Traffic, connect, eventually, run};

/// The actions of the mover, and from `await readers` on those of the sweep.
const STEPS: [&str; 17] = [
    "prepare",
    "announce",
    "barrier",
    "begin",
    "copy",
    "mark",
    "read changes",
    "sync",
    "verify",
    "hold",
    "conclude",
    "commit",
    "await readers",
    "check quarantine",
    "claim",
    "delete",
    "finish",
];

/// So many moves at once can take longer than the default to catch up.
const HOLD_LIMIT_MS: u64 = 3000;

/// A chunk that goes back and forth under writers. Not every move has changes to sync.
struct Shuttle {
    db: Db,
    traffic: Traffic,
    last: CancellationToken,
    moving: JoinHandle<usize>,
}

fn database(step: &str) -> String {
    format!("at_{}", step.replace(' ', "_"))
}

impl Shuttle {
    async fn at_each_step(address: SocketAddr, shards: &Shards) -> Vec<Self> {
        join_all(STEPS.map(async |step| Self::start(Db::new(address, &database(step), shards).await).await))
            .await
    }

    async fn start(db: Db) -> Self {
        db.admin(doc! { "enableSharding": &db.name, "primaryShard": "rs0" }).await;
        db.shard("c", doc! { "k": 1 }).await;
        db.split("c", doc! { "k": 50 }).await;
        let mut traffic = Traffic::new(&db).await.resting(Duration::from_millis(400));
        traffic.add_retrying_clients(&db);
        let (mover, last) = (db.clone(), CancellationToken::new());
        let is_last = last.clone();
        let moving = tokio::spawn(async move {
            let mut owner = 0;
            while !is_last.is_cancelled() {
                owner = 1 - owner;
                mover.move_key("c", doc! { "k": 50 }, owner).await;
            }
            owner
        });
        Self { db, traffic, last, moving }
    }

    /// Waits until the move under way has succeeded, and has left no copy.
    async fn arrive(&mut self) {
        self.last.cancel();
        let owner = (&mut self.moving).await.unwrap_or_else(|_| panic!("the move {} failed", self.db.name));
        assert_eq!(self.db.owners("c").await, [0, owner], "{}", self.db.name);
    }

    async fn verify(self) {
        self.traffic.verify(&self.db).await;
    }
}

/// A leader that has frozen itself with a move at each step, and the proxy that has the clients.
async fn frozen_leader() -> (Program, Cluster, Vec<Shuttle>) {
    let shards = Shards::start(&[1, 1]).await;
    let mut flags = STEPS.map(|step| format!("--freeze-at={}.c={step}", database(step))).to_vec();
    flags.push(format!("--hold-limit-ms={HOLD_LIMIT_MS}"));
    let mut leader = Program::serve(&shards, &flags).await;
    // A job has run, so it leads.
    shards.add_to(&connect(&format!("mongodb://{}/", leader.address)).await).await;
    let mut settings = shards.settings();
    settings.hold_limit_ms = HOLD_LIMIT_MS;
    let proxy = shardgate::Proxy::start(settings).await.unwrap();
    let shuttles = Shuttle::at_each_step(proxy.address(), &shards).await;
    leader.frozen().await;
    (leader, Cluster { proxy, shards }, shuttles)
}

#[test]
fn another_proxy_finishes_the_moves_of_a_leader_killed_at_each_step() {
    run(async {
        let (leader, _cluster, mut shuttles) = frozen_leader().await;
        drop(leader);
        join_all(shuttles.iter_mut().map(Shuttle::arrive)).await;
        join_all(shuttles.into_iter().map(Shuttle::verify)).await;
    });
}

#[test]
#[ignore = "takes minutes, so `make test-long` runs it"]
fn a_leader_paused_past_its_lease_at_each_step_harms_nothing_when_it_wakes() {
    run(async {
        let (leader, cluster, mut shuttles) = frozen_leader().await;
        shuttles.iter().for_each(|shuttle| shuttle.last.cancel());
        // So many moves at once can keep the woken proxy from its gate for long enough to lose its lease again.
        shuttles.iter().for_each(|shuttle| shuttle.traffic.expect_revocations());
        // Its connections stay open, so the old copies stay in quarantine until it wakes.
        for shuttle in &mut shuttles {
            let unfinished = doc! { "scope": shuttle.db.ns("c"), "finished": null };
            let jobs = cluster.shards.direct[0].database("_shardgate").collection::<bson::Document>("jobs");
            eventually("the move has committed", async || {
                jobs.count_documents(unfinished.clone()).await.unwrap() == 0
            })
            .await;
            shuttle.traffic.progress().await;
        }
        leader.process.resume().unwrap();
        join_all(shuttles.iter_mut().map(Shuttle::arrive)).await;

        // The ranges go back to where the old leader meant to delete them, and it serves again.
        join_all(shuttles.into_iter().map(async |mut shuttle| {
            let woken = Db::new(leader.address, &shuttle.db.name, &cluster.shards).await;
            shuttle.traffic.add_retrying_clients(&woken);
            woken.move_key("c", doc! { "k": 50 }, 1 - shuttle.db.owners("c").await[1]).await;
            shuttle.verify().await;
        }))
        .await;
    });
}

#[test]
#[ignore = "takes minutes, so `make test-long` runs it"]
fn moves_outlive_a_step_down_of_each_primary_at_each_step() {
    run(async {
        let cluster = Cluster::start_with(&[2, 2], |settings| settings.hold_limit_ms = HOLD_LIMIT_MS).await;
        let stop_at = |step| cluster.proxy.stop_at(&format!("{}.c", database(step)), Step::Before(step));
        let stops = STEPS.map(stop_at);
        let mut shuttles = Shuttle::at_each_step(cluster.proxy.address(), &cluster.shards).await;
        join_all(stops.iter().map(|stop| stop.reached())).await;
        // There are two sets, and a step-down that is refused for a lagging secondary interrupts writes too.
        shuttles.iter().for_each(|shuttle| shuttle.traffic.expect_several_failovers());
        for set in &cluster.shards.sets {
            set.step_down().await.unwrap();
        }
        drop(stops);
        join_all(shuttles.iter_mut().map(Shuttle::arrive)).await;
        join_all(shuttles.into_iter().map(Shuttle::verify)).await;
    });
}
