//! The `shardgate` program.

mod cli;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use tokio::runtime::Runtime;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// For tasks that are busy when the program ends, such as a lookup of a host name.
const EXIT_WAIT: Duration = Duration::from_secs(1);

fn run() -> Result<ExitCode> {
    let runtime = Runtime::new().context("can't start the threads")?;
    let result = runtime.block_on(cli::Cli::parse().run());
    runtime.shutdown_timeout(EXIT_WAIT);
    result
}

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("error: {}", format!("{error:#}").trim_end());
        ExitCode::FAILURE
    })
}
