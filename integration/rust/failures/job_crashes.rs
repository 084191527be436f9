//! A leader that dies or freezes at each step of the jobs that rebuild or relocate a collection.
//!
//! One job stands at each step, in a database of its own, and one fault then hits them all.

use std::time::Duration;

use bson::{Document, doc};
use futures_util::future::join_all;
use shardgate::Proxy;
use tokio::task::JoinHandle;

use crate::harness::{Cluster, Db, Program, Shards, Traffic, code, connect, eventually, run};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Reshard,
    Unshard,
    MoveCollection,
    /// Stopped in the move of its collection.
    MovePrimary,
    /// Stopped at a step of the database's own.
    HandOver,
    Refine,
}

/// The steps of a move within these jobs are all in `move_crashes`.
const STEPS: [(Kind, &[&str]); 6] = [
    (
        Kind::Reshard,
        &[
            "prepare",
            "announce",
            "barrier",
            "begin",
            "copy",
            "mark",
            "read changes",
            "verify",
            "hold",
            "conclude",
            "commit",
            "switch",
            "rename",
            "rename the rest",
            "record",
        ],
    ),
    (Kind::Unshard, &["copy", "commit", "delete", "rekey"]),
    (Kind::MoveCollection, &["confirm", "prepare", "conclude"]),
    (Kind::MovePrimary, &["confirm", "commit"]),
    (Kind::HandOver, &["hold", "commit", "drop views"]),
    (Kind::Refine, &["rekey"]),
];

struct Case {
    kind: Kind,
    db: Db,
    traffic: Traffic,
    job: Option<JoinHandle<Document>>,
}

fn cases() -> impl Iterator<Item = (Kind, &'static str, String)> {
    STEPS.into_iter().flat_map(|(kind, steps)| {
        steps.iter().map(move |&step| (kind, step, format!("{kind:?}_{}", step.replace(' ', "_"))))
    })
}

impl Case {
    async fn prepare(kind: Kind, db: Db) -> Case {
        db.admin(doc! { "enableSharding": &db.name, "primaryShard": "rs0" }).await;
        if matches!(kind, Kind::Reshard | Kind::Unshard | Kind::Refine) {
            // A hashed key spreads the collection without a move, which would meet the stops.
            db.shard("c", doc! { "k": "hashed" }).await;
        }
        let traffic = Traffic::new(&db).await.resting(Duration::from_millis(500));
        db.ok(doc! { "create": "v", "viewOn": "c", "pipeline": [] }).await;
        if kind == Kind::Refine {
            db.ok(doc! { "createIndexes": "c", "indexes": [{ "key": { "k": "hashed", "_id": 1 }, "name": "refined" }] }).await;
        }
        Case { kind, db, traffic, job: None }
    }

    fn start(&mut self) {
        let (db, name) = (&self.db, self.db.ns("c"));
        self.traffic.add_retrying_clients(db);
        self.job = Some(db.start(match self.kind {
            Kind::Reshard => doc! { "reshardCollection": name, "key": { "_id": "hashed" } },
            Kind::Unshard => doc! { "unshardCollection": name },
            Kind::MoveCollection => doc! { "moveCollection": name, "toShard": "rs1" },
            Kind::MovePrimary | Kind::HandOver => doc! { "movePrimary": &db.name, "to": "rs1" },
            Kind::Refine => doc! { "refineCollectionShardKey": name, "key": { "k": "hashed", "_id": 1 } },
        }));
    }

    async fn verify(self) {
        let (db, reply) = (&self.db, self.job.unwrap().await.unwrap());
        assert_eq!(code(&reply), None, "{}: {reply}", db.name);
        self.traffic.verify(db).await;
        assert_eq!(db.find("v", doc! {}).await.len(), 300, "{}", db.name);
        let (key, names): (_, [&[&str]; 2]) = match self.kind {
            Kind::Reshard => (Some(doc! { "_id": "hashed" }), [&["c", "v"], &["c"]]),
            Kind::Unshard => (None, [&["c", "v"], &[]]),
            Kind::MoveCollection => (Some(doc! { "_id": 1 }), [&["c", "v"], &["c"]]),
            Kind::MovePrimary | Kind::HandOver => (None, [&[], &["c", "v"]]),
            Kind::Refine => (Some(doc! { "k": "hashed", "_id": 1 }), [&["c", "v"], &["c"]]),
        };
        eventually(&format!("{} is tidy", db.name), async || {
            let listed = db.listing("c").await.map(|listed| listed.get_document("key").unwrap().clone());
            listed == key && [db.names_on(0).await, db.names_on(1).await] == names
        })
        .await;
    }
}

async fn frozen_leader() -> (Program, Cluster, Vec<Case>) {
    let shards = Shards::start(&[1, 1]).await;
    let flag = |(kind, step, name)| {
        format!("--freeze-at={name}{}={step}", if kind == Kind::HandOver { "" } else { ".c" })
    };
    let mut leader = Program::serve(&shards, &cases().map(flag).collect::<Vec<_>>()).await;
    shards.add_to(&connect(&format!("mongodb://{}/", leader.address)).await).await;
    let proxy = Proxy::start(shards.settings()).await.unwrap();
    let mut cases = join_all(
        cases().map(async |(kind, _, name)| Case::prepare(kind, shards.db(&proxy, &name).await).await),
    )
    .await;
    cases.iter_mut().for_each(Case::start);
    leader.frozen().await;
    (leader, Cluster { proxy, shards }, cases)
}

#[test]
fn another_proxy_finishes_the_jobs_of_a_leader_killed_at_each_step() {
    run(async {
        let (leader, _cluster, cases) = frozen_leader().await;
        drop(leader);
        join_all(cases.into_iter().map(Case::verify)).await;
    });
}

#[test]
#[ignore = "takes minutes, so `make test-long` runs it"]
fn a_leader_paused_at_each_step_harms_nothing_when_it_wakes() {
    run(async {
        let (leader, _cluster, mut cases) = frozen_leader().await;
        // These need no quarantine to end, so they are done before the old leader goes on with them.
        for case in cases
            .iter_mut()
            .filter(|case| ["Reshard_switch", "Reshard_rename", "HandOver_commit"].contains(&&*case.db.name))
        {
            eventually("the job has ended", async || case.job.as_ref().unwrap().is_finished()).await;
            case.traffic.progress().await;
        }
        leader.process.resume().unwrap();
        join_all(cases.into_iter().map(Case::verify)).await;
    });
}

#[test]
fn a_removal_survives_its_leaders_death_at_each_step() {
    run(async {
        let shards = Shards::start(&[1, 1]).await;
        for step in ["drop copies", "unlist"] {
            let mut leader = Program::serve(&shards, &[format!("--freeze-at=_shardgate={step}")]).await;
            shards.add_to(&connect(&format!("mongodb://{}/", leader.address)).await).await;
            let proxy = Proxy::start(shards.settings()).await.unwrap();
            let db = shards.db(&proxy, &step.replace(' ', "_")).await;
            db.ranged("c", "k", &[0]).await;
            db.fill("c", 0..10).await;
            db.move_key("c", doc! { "k": 0 }, 0).await;
            db.admin(doc! { "removeShard": "rs1" }).await;
            let removing = db.start(doc! { "removeShard": "rs1" });
            leader.frozen().await;
            drop(leader);
            assert_eq!(removing.await.unwrap().get_str("state").unwrap(), "completed");
            assert_eq!((db.find("c", doc! {}).await.len(), db.names_on(1).await), (10, vec![]));
            proxy.shutdown().await;
        }
    });
}

#[test]
fn a_paused_leaders_change_of_a_collection_does_not_undo_a_later_one() {
    run(async {
        let shards = Shards::start(&[1, 1]).await;
        let mut leader = Program::serve(&shards, &["--freeze-at=app.c=alter".to_owned()]).await;
        shards.add_to(&connect(&format!("mongodb://{}/", leader.address)).await).await;
        let proxy = Proxy::start(shards.settings()).await.unwrap();
        let db = shards.db(&proxy, "app").await;
        db.shard("c", doc! { "k": "hashed" }).await;
        let level = |level| db.ok(doc! { "collMod": "c", "validationLevel": level });
        tokio::join!(level("off"), leader.frozen());
        level("moderate").await;

        leader.process.resume().unwrap();
        // It serves again only after it has learnt of the new leader.
        let woken = Db::new(leader.address, "app", &shards).await;
        eventually("it serves", async || code(&woken.reply(doc! { "find": "c" }).await).is_none()).await;
        leader.terminate().await;
        for shard in 0..2 {
            let listed = db.direct(shard).run_command(doc! { "listCollections": 1 }).await.unwrap();
            assert!(listed.to_string().contains("moderate"), "{listed}");
        }
        proxy.shutdown().await;
    });
}
