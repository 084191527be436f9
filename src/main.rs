//! The `shardgate` program.

mod cli;

use std::mem::ManuallyDrop;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use tokio::runtime::Runtime;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn run() -> Result<ExitCode> {
    // The runtime ends only with the process, since the driver can panic if it stops while sessions are ended.
    let runtime = ManuallyDrop::new(Runtime::new().context("can't start the threads")?);
    runtime.block_on(cli::Cli::parse().run())
}

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("error: {}", format!("{error:#}").trim_end());
        ExitCode::FAILURE
    })
}
