//! Router CPU per read of one document by its key: shardgate beside mongos.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bson::{RawDocumentBuf, doc};
use clap::{Parser, value_parser};
use comfy_table::presets::ASCII_MARKDOWN;
use comfy_table::{CellAlignment, Table};
use futures_util::future::try_join_all;
use mongodb::options::ClientOptions;
use mongodb::{Client, Collection};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::cluster::Cluster;
use crate::{data, usage, verdict};

const CPU_RATIO_MAX: f64 = 1.0 / 3.0;
const WARM_UP: Duration = Duration::from_secs(2);

#[derive(Parser)]
pub struct Args {
    /// Documents in the collection
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = value_parser!(i64).range(1000..))]
    documents: i64,
    /// Connections to the router, each with one read at a time
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = value_parser!(u32).range(1..=1000))]
    connections: u32,
    /// Rounds for each router
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
    /// The length of a round
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u64).range(1..=3600))]
    seconds: u64,
}

struct Contender {
    cluster: Cluster,
    documents: Collection<RawDocumentBuf>,
    rounds: Vec<Round>,
}

#[derive(Clone, Copy, Default)]
struct Round {
    reads: u64,
    elapsed: Duration,
    router_cpu: Duration,
}

/// Returns whether the target was met.
pub async fn run(program: &Path, args: &Args) -> Result<bool> {
    eprintln!("Starting two shards behind shardgate, and two behind mongos");
    let (ours, theirs) = tokio::try_join!(Cluster::shardgate(program, 2), Cluster::mongos(2))?;
    let mut contenders = [Contender::prepare(ours, args).await?, Contender::prepare(theirs, args).await?];
    for round in 1..=args.rounds {
        eprintln!("Round {round} of {}", args.rounds);
        // Taking turns to go first cancels any drift in the machine's speed.
        for turn in [round, round + 1] {
            let contender = &mut contenders[turn as usize % 2];
            let measured = contender.read_for(Duration::from_secs(args.seconds), round, args).await?;
            contender.rounds.push(measured);
        }
    }

    let [ours, theirs] = contenders.each_ref().map(|contender| contender.total().cpu_us_per_read());
    let ratio = ours / theirs;
    let met = ratio <= CPU_RATIO_MAX;
    println!(
        "\nPoint reads: 2 shards, a hashed key, {} documents of {} bytes, {} connections, {} rounds of {} s\n",
        args.documents,
        data::DOCUMENT_BYTES,
        args.connections,
        args.rounds,
        args.seconds
    );
    println!("{}\n", table(&contenders));
    println!(
        "CPU per read is {ratio:.3} of mongos's. Target, at most {CPU_RATIO_MAX:.3}: {}\n",
        verdict(met)
    );
    Ok(met)
}

impl Contender {
    async fn prepare(cluster: Cluster, args: &Args) -> Result<Self> {
        data::load(&cluster, args.documents).await?;
        let mut options = ClientOptions::parse(&cluster.uri).await?;
        options.min_pool_size = Some(args.connections);
        options.max_pool_size = Some(args.connections);
        // A retry would hide an error.
        options.retry_reads = Some(false);
        let documents = data::collection(&Client::with_options(options)?);
        let contender = Self { cluster, documents, rounds: Vec::new() };
        contender.read_for(WARM_UP, 0, args).await?;
        Ok(contender)
    }

    /// Both routers get the same keys in the same round.
    async fn read_for(&self, length: Duration, round: u32, args: &Args) -> Result<Round> {
        let (name, pid) = (self.cluster.router_name(), self.cluster.router_pid()?);
        let cpu_before = usage::cpu_time(pid)?;
        let started = Instant::now();
        let readers = (0..args.connections).map(|reader| {
            let keys = SmallRng::seed_from_u64(u64::from(round) << 32 | u64::from(reader));
            let reader =
                tokio::spawn(read_until(self.documents.clone(), keys, args.documents, started + length));
            async { reader.await? }
        });
        let reads = try_join_all(readers).await.with_context(|| format!("a read through {name} failed"))?;
        let reads = reads.into_iter().sum();
        let router_cpu = usage::cpu_time(pid)? - cpu_before;
        ensure!(
            reads > 0 && !router_cpu.is_zero(),
            "{name} (process {pid}) did {reads} reads in {router_cpu:?} of CPU; is it a wrapper around the router?"
        );
        Ok(Round { reads, elapsed: started.elapsed(), router_cpu })
    }

    fn total(&self) -> Round {
        self.rounds.iter().fold(Round::default(), |sum, round| Round {
            reads: sum.reads + round.reads,
            elapsed: sum.elapsed + round.elapsed,
            router_cpu: sum.router_cpu + round.router_cpu,
        })
    }
}

impl Round {
    fn cpu_us_per_read(&self) -> f64 {
        self.router_cpu.as_secs_f64() * 1e6 / self.reads as f64
    }
}

/// The driver attaches a session and the cluster time to each read, as it does for any application.
async fn read_until(
    documents: Collection<RawDocumentBuf>,
    mut keys: SmallRng,
    count: i64,
    end: Instant,
) -> Result<u64> {
    let mut reads = 0;
    while Instant::now() < end {
        let id = keys.random_range(0..count);
        data::check(id, documents.find_one(doc! { "_id": id }).await?.as_deref())?;
        reads += 1;
    }
    Ok(reads)
}

fn table(contenders: &[Contender]) -> Table {
    let mut table = Table::new();
    table.load_style(ASCII_MARKDOWN);
    table.set_header(["Router", "Reads checked", "Reads/s", "Router CPU per read", "Range over rounds"]);
    for contender in contenders {
        let total = contender.total();
        let costs = || contender.rounds.iter().map(Round::cpu_us_per_read);
        table.add_row([
            contender.cluster.router_name().to_owned(),
            total.reads.to_string(),
            format!("{:.0}", total.reads as f64 / total.elapsed.as_secs_f64()),
            format!("{:.1} us", total.cpu_us_per_read()),
            format!("{:.1} to {:.1} us", costs().fold(f64::MAX, f64::min), costs().fold(0.0, f64::max)),
        ]);
    }
    table.column_iter_mut().skip(1).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table
}
