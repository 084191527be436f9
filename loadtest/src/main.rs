//! A load tester for any MongoDB URI, benchmarks that run shardgate beside mongos, and the chaos run.

mod bench;
mod chaos;
mod run;
mod usage;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};
use tokio::runtime::Runtime;

use bench::{balancing, compare, constraints, growth, spreading};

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
    /// shardgate beside a plain set, a blind TCP relay (haproxy) and mongos
    Compare(compare::Args),
    /// shardgate's costs with many chunks, shards and clients, and in a large merge and a large move
    Growth,
    /// What a unique index across 3 and 20 shards adds to an insert
    Constraints,
    /// The time to spread a collection and to reshard one, beside mongos's
    Balancing(balancing::Args),
    /// The time to spread 600 MB by a hash under a writer, and to add a shard, beside mongos's
    Spreading(spreading::Args),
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
    bench::allow_many_files();
    match cli.benchmark {
        // The benchmarks keep to one thread, which leaves the other cores to the servers.
        Benchmark::Run(args) => {
            // The driver can panic if its runtime stops while it ends its sessions, so this one never stops.
            let runtime: &Runtime = Box::leak(Box::new(Runtime::new()?));
            tokio::task::spawn_blocking(|| runtime.block_on(run::run(*args))).await?
        }
        Benchmark::Compare(args) => compare::run(&program, &args).await,
        Benchmark::Growth => growth::run(&program).await.and(Ok(true)),
        Benchmark::Constraints => constraints::run(&program).await.and(Ok(true)),
        Benchmark::Balancing(args) => balancing::run(&program, &args).await,
        Benchmark::Spreading(args) => spreading::run(&program, &args).await,
        Benchmark::Chaos(args) => tokio::task::spawn_blocking(move || chaos::run(&program, &args)).await?,
    }
}

fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "MISSED" }
}
