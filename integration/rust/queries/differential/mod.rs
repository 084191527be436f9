//! Generated commands give the same outcome through the proxy as on one plain replica set.
//!
//! `SHARDGATE_CASES` sets the number of cases and `SHARDGATE_SEED` the first layout's seed.
//! `SHARDGATE_KINDS`, such as `find,group,join`, keeps to some kinds of case.
//! A failure prints a value for `SHARDGATE_REPLAY`, which runs its layout again up to that case.

mod arena;
mod case;
mod commits;
mod compare;
mod data;
mod dice;
mod generate;
mod layout;
mod limits;
mod oracle;
mod shrink;
mod side;
mod tally;

use std::env;
use std::net::SocketAddr;
use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use bson::doc;
use futures_util::FutureExt;
use parking_lot::Mutex;
use shardgate::Step;
use shardgate::dev::ReplicaSet;
use tokio::time::timeout;

use self::arena::{Arena, Verdict};
use self::case::Case;
use self::commits::Commits;
use self::dice::Dice;
use self::generate::generate;
use self::layout::Layout;
use self::shrink::shrink;
use self::tally::Tally;
use crate::harness::{Cluster, Db, RUNTIME, run};

const QUICK_CASES: usize = 3000;
const WORKERS: usize = 4;
const LAYOUT_LIMIT: Duration = Duration::from_secs(900);

/// Shrinking is slow, and one mistake tends to show in many cases.
const REPORTS_PER_KIND: usize = 2;

#[test]
fn the_proxy_answers_as_one_replica_set_does() {
    let (seeds, cases) = plan();
    let (cluster, plain) = RUNTIME.block_on(async {
        tokio::join!(Cluster::start_with(&[1, 1, 1], |own| own.unique_ids = true), plain_set())
    });
    let run = Run {
        cluster: &cluster,
        commits: Commits::new(&cluster),
        reference: plain.1,
        cases,
        tally: Mutex::default(),
    };
    let seeds = Mutex::new(seeds);
    let next_seed = || seeds.lock().next();
    let work = || {
        while let Some(seed) = next_seed() {
            let layout = AssertUnwindSafe(async { timeout(LAYOUT_LIMIT, run.layout(seed)).await.unwrap() });
            if RUNTIME.block_on(layout.catch_unwind()).is_err() {
                run.tally.lock().reports.push(format!("seed {seed} broke off\n{}\n", replay(seed, cases)));
                return;
            }
        }
    };
    std::thread::scope(|scope| (0..WORKERS).for_each(|_| drop(scope.spawn(work))));
    let Commits { on_several_shards, lost_parts, restarts, .. } = run.commits;
    let [joint, lost, restarts] = [on_several_shards, lost_parts, restarts].map(AtomicUsize::into_inner);
    let tally = run.tally.into_inner();
    RUNTIME.block_on(cluster.proxy.shutdown());

    println!("{tally}commits on several shards: {joint}, with {lost} parts lost and redone");
    println!("transactions that had to start again: {restarts}");
    assert!(tally.reports.is_empty(), "\n{}", tally.reports.join("\n"));
    let total = tally.total();
    assert!(total.refused * 100 < total.cases, "1% or more of the cases were refused");
    // A replay may have too few transactions to tell.
    let transactions = tally.of("transaction").cases;
    assert!(
        transactions < 100 || joint.min(lost * 2) * 5 > transactions,
        "too few commits wrote on several shards"
    );
    assert!(restarts <= 5 + transactions / 20, "too many transactions had to start again");
}

/// Guards the test itself: it must pass what is merely unspecified, and catch one lost document.
#[test]
fn two_plain_sets_agree_until_one_loses_a_document() {
    run(async {
        let (subject, reference) = tokio::join!(plain_set(), plain_set());
        let mut layout = Layout::new("differential", 1);
        layout.tables.iter_mut().for_each(|table| table.key = None);
        let mut arena = Arena::new(layout, subject.1, reference.1).await;
        let tally = Mutex::default();
        play(&mut arena, 1, 400, &tally).await;
        let tally = tally.into_inner();
        assert!(tally.reports.is_empty(), "{tally}{}", tally.reports.join("\n"));
        assert!(tally.total().errors < 80, "too many cases test nothing but an error\n{tally}");

        let rest = arena.layout.table("c").documents[1..].to_vec();
        arena.subject.load("c", &rest).await;
        let mut caught = 0;
        for index in 0..200 {
            let case = generate(&mut Dice::seeded(index as u64), &arena.layout, index);
            if case.writes.is_empty() {
                caught += usize::from(matches!(arena.judge(&case, false).await, Verdict::Different(_)));
            }
        }
        assert!(caught >= 10, "only {caught} cases noticed");
    });
}

async fn plain_set() -> (ReplicaSet, SocketAddr) {
    let set = ReplicaSet::start("plain", 1).await.unwrap();
    let address = set.members()[0].address();
    (set, address)
}

/// The layouts' seeds, and the number of cases on each.
fn plan() -> (Range<u64>, usize) {
    let parse = |text: &str| text.parse().unwrap_or_else(|_| panic!("{text:?} should be a whole number"));
    if let Ok(replay) = env::var("SHARDGATE_REPLAY") {
        let (seed, cases) = replay.split_once(':').expect("SHARDGATE_REPLAY should be SEED:CASES");
        return (parse(seed)..parse(seed) + 1, parse(cases) as usize);
    }
    let total = env::var("SHARDGATE_CASES").map_or(QUICK_CASES, |text| parse(&text) as usize);
    let first: u64 = env::var("SHARDGATE_SEED").map_or(1, |text| parse(&text));
    // Setting a layout up costs as much as a few hundred cases.
    let cases = (total / 12).clamp(100, 1000);
    (first..first + total.div_ceil(cases) as u64, cases)
}

fn replay(seed: u64, cases: usize) -> String {
    let kinds =
        env::var("SHARDGATE_KINDS").map(|kinds| format!(" SHARDGATE_KINDS='{kinds}'")).unwrap_or_default();
    format!("replay:{kinds} SHARDGATE_REPLAY={seed}:{cases} cargo test --test integration as_one_replica_set")
}

struct Run<'a> {
    cluster: &'a Cluster,
    commits: Commits<'a>,
    reference: SocketAddr,
    cases: usize,
    tally: Mutex<Tally>,
}

impl Run<'_> {
    async fn layout(&self, seed: u64) {
        let layout = Layout::new("differential", seed);
        let db = self.cluster.shards.db(&self.cluster.proxy, &layout.database).await;
        db.admin(doc! { "enableSharding": &db.name, "primaryShard": format!("rs{}", layout.primary) }).await;
        let mut arena = Arena::new(layout, db.address, self.reference).await;
        arena.commits = Some(&self.commits);
        distribute(&db, &arena.layout).await;

        if let Some(pause) = arena.layout.pause {
            let step = if pause.committed { Step::Committed } else { Step::Copied };
            let stop = self.cluster.proxy.stop_at(&db.ns("c"), step);
            let chunks = db.chunks("c").await;
            let cases = async {
                stop.reached().await;
                play(&mut arena, seed, self.cases, &self.tally).await;
                drop(stop);
            };
            tokio::join!(db.move_chunk("c", &chunks[pause.chunk], pause.to, true), cases);
        } else {
            play(&mut arena, seed, self.cases, &self.tally).await;
        }

        let mut leftovers = arena.leftovers().await;
        for table in &arena.layout.tables {
            let mut stored = 0;
            for shard in 0..3 {
                stored += db.stored(shard, table.name).await.len();
            }
            if stored != table.documents.len() {
                leftovers.get_or_insert(format!("  the shards hold {stored} documents of {}\n", table.name));
            }
        }
        let report = |why| format!("seed {seed}\n{why}{}{}\n", arena.layout, replay(seed, self.cases));
        self.tally.lock().reports.extend(leftovers.map(report));
        let drop_database = || doc! { "dropDatabase": 1 };
        tokio::join!(arena.subject.ok(drop_database()), arena.reference.ok(drop_database()));
    }
}

async fn distribute(db: &Db, layout: &Layout) {
    for table in &layout.tables {
        let Some(key) = &table.key else { continue };
        db.shard(table.name, key.clone()).await;
        for split in &table.splits {
            db.split(table.name, split.clone()).await;
        }
        let chunks = db.chunks(table.name).await;
        assert_eq!(chunks.len(), table.owners.len());
        for (chunk, &owner) in chunks.iter().zip(&table.owners) {
            db.move_chunk(table.name, chunk, owner, true).await;
        }
    }
    for table in &layout.tables {
        db.await_settled(table.name).await;
    }
}

/// Whether a plain set of this wire version can tell the right outcome of this case.
fn can_judge(wire_version: i32, case: &Case) -> bool {
    if wire_version < 25 && case.steps.iter().any(|step| step.name() == "bulkWrite") {
        return false;
    }
    match case.kind {
        // The codes of malformed commands vary, and the proxy gives 8.0's.
        "invalid" => wire_version == 25,
        // 6.0 groups -2 apart from -2.0, drops an `$unwind` index from a sort, and reorders projected fields.
        "find" | "aggregate" | "group" | "join" => wire_version > 17,
        _ => true,
    }
}

async fn play(arena: &mut Arena<'_>, seed: u64, cases: usize, tally: &Mutex<Tally>) {
    let wire_version = arena.reference.ok(doc! { "hello": 1 }).await.get_i32("maxWireVersion").unwrap();
    for index in 0..cases {
        let mut dice = Dice::seeded(seed.wrapping_mul(1_000_003).wrapping_add(index as u64));
        let case = generate(&mut dice, &arena.layout, index);
        if !can_judge(wire_version, &case) {
            continue;
        }
        let verdict = arena.judge(&case, index % 2 == 0).await;
        let counts = tally.lock().add(&case, &verdict);
        if let Verdict::Different(difference) = verdict
            && counts.different <= REPORTS_PER_KIND
        {
            let shrunk = shrink(arena, index, dice.into_tape(), difference).await;
            let report =
                format!("seed {seed}, case {index}: {}\n{shrunk}{}\n", case.kind, replay(seed, index + 1));
            tally.lock().reports.push(report);
        }
    }
}
