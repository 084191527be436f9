//! The command line. Results go to stdout; logs and progress go to stderr.

mod demo;
mod dev;
mod serve;
mod stop;

use std::io::{self, IsTerminal};
use std::net::SocketAddr;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

/// A sharding proxy for plain MongoDB replica sets
#[derive(Debug, Parser)]
#[command(version, after_help = "Logs go to stderr; set RUST_LOG=shardgate=debug for more.")]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run a proxy in front of a replica set, and print its URI when it is ready
    Serve(Box<serve::Args>),
    /// Run a throwaway cluster on this machine: three replica sets and a proxy
    Dev(dev::Args),
}

impl Cli {
    pub async fn run(self) -> Result<ExitCode> {
        match self.command {
            Command::Serve(args) => {
                start_logs(LevelFilter::INFO);
                serve::run(*args).await
            }
            Command::Dev(args) => {
                start_logs(LevelFilter::WARN);
                dev::run(args).await
            }
        }
    }
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    text.parse().map_err(|_| "expected an IP address and a port, like 127.0.0.1:27017")
}

fn start_logs(default: LevelFilter) {
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::builder().with_default_directive(default.into()).from_env_lossy())
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .init();
}
