//! A load tester for any MongoDB URI, benchmarks that run shardgate beside mongos, and the chaos run.

mod balancing;
mod chaos;
mod cluster;
mod data;
mod merge_memory;
mod point_reads;
mod run;
mod usage;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};
use tokio::runtime::Runtime;

/// A load tester, and shardgate's benchmarks. These start their own servers, and fail if they miss their target
#[derive(Parser)]
#[command(
    version,
    after_help = "mongod and mongos come from the folder in MONGO_BIN, or from where `make bench` installs them."
)]
struct Cli {
    /// The shardgate program to measure [default: the one beside this program]
    #[arg(long, value_name = "FILE", global = true)]
    shardgate: Option<PathBuf>,
    #[command(subcommand)]
    benchmark: Benchmark,
}

#[derive(Subcommand)]
enum Benchmark {
    /// Run a workload against any MongoDB URI, and check every reply
    Run(Box<run::Args>),
    /// Router CPU per point read, beside mongos's; the target is a third at most
    PointReads(point_reads::Args),
    /// The router's peak memory over a large sorted merge; the target is under 100 MB
    MergeMemory(merge_memory::Args),
    /// The time to spread a collection and to reshard one, beside mongos's
    Balancing(balancing::Args),
    /// Every benchmark, at its default size
    All,
    /// Moves chunks under load while proxies, members and connections fail, and checks every operation
    Chaos(chaos::Args),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(Cli::parse()).await {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        }
    }
}

/// Returns whether every target was met.
async fn run(cli: Cli) -> Result<bool> {
    let path = cli.shardgate.unwrap_or(std::env::current_exe()?.with_file_name("shardgate"));
    ensure!(
        path.is_file() || matches!(cli.benchmark, Benchmark::Run(_)),
        "{} is missing; run `cargo build --release --workspace`, or pass --shardgate",
        path.display()
    );
    let program = std::path::absolute(path)?;
    if cfg!(debug_assertions) {
        eprintln!("warning: this is a debug build; for figures that mean something, build with --release");
    }
    match cli.benchmark {
        // The benchmarks keep to one thread, which leaves the other cores to the servers.
        Benchmark::Run(args) => {
            tokio::task::spawn_blocking(|| Runtime::new()?.block_on(run::run(*args))).await?
        }
        Benchmark::PointReads(args) => point_reads::run(&program, &args).await,
        Benchmark::MergeMemory(args) => merge_memory::run(&program, &args).await,
        Benchmark::Balancing(args) => balancing::run(&program, &args).await,
        Benchmark::Chaos(args) => tokio::task::spawn_blocking(move || chaos::run(&program, &args)).await?,
        Benchmark::All => {
            let reads = point_reads::run(&program, &point_reads::Args::parse_from(["all"])).await?;
            let merge = merge_memory::run(&program, &merge_memory::Args::parse_from(["all"])).await?;
            let balancing = balancing::run(&program, &balancing::Args::parse_from(["all"])).await?;
            Ok(reads && merge && balancing)
        }
    }
}

fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "MISSED" }
}
