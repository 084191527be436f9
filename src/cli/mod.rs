//! The command line. Results go to stdout; logs and progress go to stderr.

mod advise;
mod backup;
mod balancer;
mod check;
mod collections;
mod demo;
mod dev;
mod direct;
mod doctor;
mod doubts;
#[cfg(feature = "hooks")]
mod freeze;
mod logs;
mod moves;
mod recover;
mod remote;
mod saved;
mod serve;
mod shards;
mod status;
mod stop;
mod values;
mod work;

use std::io::{self, Write};
use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tracing::level_filters::LevelFilter;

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
    /// Show the shards, the balancer, where each collection is, and the jobs under way
    Status(remote::Args),
    /// Propose shard keys for a collection or a whole database, or rate your own, from its data and its traffic
    Advise(advise::Args),
    /// Name what is wrong with a live cluster's keys, load and balancing
    #[command(
        after_help = "Changes nothing. Exits with 0 if all is clear, 3 if it found something, and 1 if it couldn't look."
    )]
    Doctor(remote::Args),
    /// Add a replica set as a shard, or correct a shard's address
    AddShard(shards::Add),
    /// Move everything off a shard, and remove it
    RemoveShard(shards::Remove),
    /// Bring the catalog to another shard, or to a replica set of its own
    MoveCatalog(shards::MoveCatalog),
    /// Shard a collection; the balancer then spreads it
    Shard(collections::Shard),
    /// Bring a sharded collection back to one shard
    Unshard(collections::Unshard),
    /// Give a sharded collection another key, while clients go on
    Reshard(collections::Reshard),
    /// Keep a sharded collection on the same shards as another, or stop that
    Colocate(collections::Colocate),
    /// Move a chunk, an unsharded collection or a database to another shard
    Move(collections::Move),
    /// Show, start, stop or set up the balancer
    Balancer(balancer::Args),
    /// Audit a live cluster through a proxy, and say how to mend what is wrong
    Check(check::Args),
    /// List the moves and deletes that are under way, or cancel or resume one
    Moves(moves::Args),
    /// Save one moment of the whole cluster in a folder
    Backup(backup::Backup),
    /// Load a backup into a cluster of any number of shards
    Restore(backup::Restore),
    /// Name one time to which your own backups of all replica sets can be restored
    RestorePoint(remote::Args),
    /// Put a cluster back into service after a restore or the loss of a shard or the catalog, or a copy of one on other hosts
    Recover(recover::Args),
    /// Show the documents that were saved from a delete or in a transaction's recovery, or discard some
    Saved(saved::Args),
    /// Print the script that lets a shell complete these commands
    Completions { shell: clap_complete::Shell },
}

impl Cli {
    pub async fn run(self) -> Result<ExitCode> {
        match self.command {
            Command::Serve(args) => {
                logs::start(LevelFilter::INFO, args.log_format);
                serve::run(*args).await
            }
            Command::Dev(args) => {
                logs::start(LevelFilter::WARN, logs::Format::Text);
                dev::run(args).await
            }
            Command::Status(args) => status::run(args).await,
            Command::Advise(args) => advise::run(args).await,
            Command::Doctor(args) => doctor::run(args).await,
            Command::AddShard(args) => args.run().await,
            Command::RemoveShard(args) => args.run().await,
            Command::MoveCatalog(args) => args.run().await,
            Command::Shard(args) => args.run().await,
            Command::Unshard(args) => args.run().await,
            Command::Reshard(args) => args.run().await,
            Command::Colocate(args) => args.run().await,
            Command::Move(args) => args.run().await,
            Command::Balancer(args) => args.run().await,
            Command::Check(args) => check::run(args).await,
            Command::Moves(args) => moves::run(args).await,
            Command::Backup(args) => args.run().await,
            Command::Restore(args) => args.run().await,
            Command::RestorePoint(args) => backup::restore_point(args).await,
            Command::Recover(args) => recover::run(args).await,
            Command::Saved(args) => saved::run(args).await,
            Command::Completions { shell } => {
                // The script is buffered, since `generate` panics if it writes to a closed pipe.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "shardgate", &mut script);
                Ok(io::stdout().write_all(&script).map(|()| ExitCode::SUCCESS)?)
            }
        }
    }
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    text.parse().map_err(|_| "expected an IP address and a port, like 127.0.0.1:27017")
}

/// A bar on stderr that shows only on a terminal, and goes away when dropped.
fn progress(step: &'static str, length: u64) -> Result<ProgressBar> {
    let template = "{spinner:.green} {prefix:8} {bar:36.green/dim} {human_pos}/{human_len}  {msg}";
    let style = ProgressStyle::with_template(template)?.progress_chars("━╸─");
    let bar =
        ProgressBar::new(length).with_style(style).with_prefix(step).with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(100));
    Ok(bar)
}
