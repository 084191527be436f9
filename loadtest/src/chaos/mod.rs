//! Moves chunks under load while things break, records every operation, and checks the record.

mod bank;
mod check;
mod claims;
mod clients;
mod data;
mod faults;
mod history;
mod movers;
mod outcomes;
mod report;
mod stalls;
mod testbed;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mongodb::Client;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use clients::{ROLES, Worker, Workload};
use data::{CLAIMS, SHARDED};
use faults::Faults;
use history::{Event, History, Ledger, Recorder};
use testbed::Testbed;

const SHARDS: usize = 3;
const PROXIES: usize = 2;
const SETTLE_LIMIT: Duration = Duration::from_secs(120);
/// With a generous threshold the driver uses both proxies, and not only the quicker.
const CLIENT_OPTIONS: &str =
    "w=majority&serverSelectionTimeoutMS=3000&heartbeatFrequencyMS=500&localThresholdMS=1000";

#[derive(clap::Args)]
pub struct Args {
    /// For how long new faults begin
    #[arg(long, default_value_t = 1200, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Picks the faults and the operations, though not how they interleave [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// Make the clients rest so many times as long, for a machine that they would saturate
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=4))]
    rest: u64,
    /// Where the history and the proxies' logs go, replacing the last run's
    #[arg(long, value_name = "FOLDER", default_value = "target/chaos")]
    output: PathBuf,
    /// Run nothing, and check this history of an earlier run
    #[arg(long, value_name = "FILE", conflicts_with_all = ["seconds", "seed", "rest", "output"])]
    check: Option<PathBuf>,
}

/// Returns whether every promise was kept.
pub fn run(program: &Path, args: &Args) -> Result<bool> {
    let path = args.check.clone().unwrap_or(args.output.join("history.jsonl"));
    if args.check.is_none() {
        fs::create_dir_all(&args.output).with_context(|| format!("can't make {}", args.output.display()))?;
        // All replication passes through the relays, which a single busy thread would hold up.
        tokio::runtime::Runtime::new()?.block_on(record(program, args, &path))?;
    }
    Ok(report::print(&History::load(&path)?))
}

async fn record(program: &Path, args: &Args, path: &Path) -> Result<()> {
    let seed = args.seed.unwrap_or_else(|| rand::random::<u32>().into());
    println!("Chaos for {} s with the seed {seed}; the history goes to {}", args.seconds, path.display());
    let mut rng = SmallRng::seed_from_u64(seed);
    let testbed = Testbed::start(program, &args.output).await?;
    let workload = Arc::new(Workload::new(Recorder::create(path)?));
    let recorder = &workload.recorder;
    eprintln!("{:7.1} s  is {}", 0.0, bson::DateTime::now());
    let tasks = start_load(&testbed, &workload, args.rest, &mut rng).await?;

    let duration = Duration::from_secs(args.seconds.into());
    let mut outcomes = vec![Faults { testbed: &testbed, recorder }.run(duration, rng).await];
    // The last stall ends only with a success after it.
    sleep(Duration::from_secs(2)).await;
    workload.stop.cancel();
    outcomes.extend(tasks.join_all().await);
    outcomes.push(settle(&testbed).await);
    outcomes.push(claims::check_free(&testbed.proxies[0].client().await?).await);
    outcomes.extend(testbed.proxies.iter().map(testbed::Proxy::check_log));
    for error in outcomes.into_iter().filter_map(Result::err) {
        recorder.record(Event::Trouble(format!("{error:#}")))?;
    }
    for migration in testbed.migrations(bson::DateTime::MIN, recorder).await? {
        recorder.record(Event::Migration(migration))?;
    }
    for ledger in drained_ledgers(&testbed).await? {
        recorder.record(Event::Ledger(ledger))?;
    }
    for stored in data::stored(&testbed.direct, &testbed.catalog).await? {
        recorder.record(Event::Stored(stored))?;
    }
    Ok(())
}

/// Each role runs three times: through each proxy alone, and with a driver that knows both.
async fn start_load(
    testbed: &Testbed,
    workload: &Arc<Workload>,
    rest_factor: u64,
    rng: &mut SmallRng,
) -> Result<JoinSet<Result<()>>> {
    let (mut tasks, first) = (JoinSet::new(), testbed.proxies[0].client().await?);
    data::create(&first).await?;
    for table in SHARDED {
        workload.load(&first, table).await?;
    }
    for table in SHARDED.into_iter().chain([CLAIMS]) {
        let chunks: Arc<[_]> =
            table.chunks(&testbed.catalog).await?.into_iter().map(movers::Chunk::new).collect();
        for proxy in &testbed.proxies {
            let (proxy, rng) = (proxy.client().await?, SmallRng::from_rng(rng));
            tasks.spawn(movers::run(
                workload.clone(),
                proxy,
                testbed.catalog.clone(),
                table.namespace(),
                chunks.clone(),
                rng,
            ));
        }
    }
    let hosts: Vec<_> = testbed.proxies.iter().map(|proxy| proxy.relay.address().to_string()).collect();
    for via in (0..PROXIES).map(Some).chain([None]) {
        let hosts = via.map_or(hosts.join(","), |proxy| hosts[proxy].clone());
        let client = Client::with_uri_str(format!("mongodb://{hosts}/?{CLIENT_OPTIONS}")).await?;
        let mut worker = || Worker {
            workload: workload.clone(),
            client: client.clone(),
            via,
            rng: SmallRng::from_rng(rng),
        };
        for (role, rest_ms) in ROLES {
            tasks.spawn(worker().run(role, rest_ms * rest_factor));
        }
        tasks.spawn(worker().contend(rest_factor));
    }
    Ok(tasks)
}

/// Gives the ledgers once they have drained, or as they are when the time for that is up.
async fn drained_ledgers(testbed: &Testbed) -> Result<Vec<Ledger>> {
    let deadline = Instant::now() + SETTLE_LIMIT;
    loop {
        let ledgers = testbed.ledgers().await?;
        if ledgers.iter().all(|ledger| ledger.pending().is_empty()) || Instant::now() >= deadline {
            return Ok(ledgers);
        }
        sleep(Duration::from_millis(250)).await;
    }
}

async fn settle(testbed: &Testbed) -> Result<()> {
    let deadline = Instant::now() + SETTLE_LIMIT;
    while !testbed.is_settled().await? {
        ensure!(
            Instant::now() < deadline,
            "jobs or copies remain {SETTLE_LIMIT:?} after the last move was asked for"
        );
        sleep(Duration::from_millis(250)).await;
    }
    Ok(())
}
