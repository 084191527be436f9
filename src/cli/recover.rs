//! `shardgate recover`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use bson::oid::ObjectId;
use shardgate::{Recovery, Settings};

use super::remote::{print_json, printable, say};

#[derive(Debug, clap::Args)]
#[command(after_help = "It talks to the replica sets, and needs no running proxy. It deletes no document.")]
pub struct Args {
    /// Any shard that is up
    #[arg(long, value_name = "URI", env = "SHARDGATE_BACKEND", hide_env_values = true)]
    backend: Option<String>,
    /// The replica set that holds the catalog [default: the one that the backend knows]
    #[arg(long, value_name = "URI", env = "SHARDGATE_CATALOG", hide_env_values = true)]
    catalog: Option<String>,
    /// A proxy's TOML file; flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Holds the password for a URI that names only a user
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// A shard's new address, as SET/HOST:PORT, or SHARD=SET/HOST:PORT if its replica set has a new name; repeat it
    /// for each shard that has one
    #[arg(long = "shard", value_name = "SET")]
    shards: Vec<String>,
    /// The name that `shardgate restore-point` gave to the time that every replica set was restored to
    #[arg(long, value_name = "NAME")]
    restore_point: Option<ObjectId>,
    /// Make a lost catalog anew from the shards, on the backend or on the replica set in --catalog
    #[arg(long, conflicts_with = "restore_point")]
    rebuild_catalog: bool,
    /// Remove a shard that is gone for good; --dry-run reports what goes with it. Repeat it for each such shard
    #[arg(long = "lost-shard", value_name = "SHARD")]
    lost_shards: Vec<String>,
    /// Go on with a shard or a catalog from the past, without the writes that it has lost
    #[arg(long)]
    accept_loss: bool,
    /// Give a catalog on new hosts the shards of the original, which is gone for good
    #[arg(long)]
    take_over: bool,
    /// Run the checks, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Print one JSON object instead of text
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let Args {
        backend,
        catalog,
        config,
        password_file,
        shards,
        restore_point,
        rebuild_catalog,
        lost_shards,
        accept_loss,
        take_over,
        dry_run,
        json,
    } = args;
    let mut settings = config.map_or_else(|| Ok(Settings::new("")), |path| Settings::load(&path))?;
    settings.backend = backend.unwrap_or(settings.backend);
    settings.catalog = catalog.or(settings.catalog);
    settings.password_file = password_file.or(settings.password_file);
    ensure!(!settings.backend.is_empty(), "no backend; pass the --backend or the --config of a proxy");
    settings.validate()?;
    let report =
        Recovery { shards, restore_point, rebuild_catalog, lost_shards, accept_loss, take_over, dry_run }
            .run(&settings)
            .await?;
    if json {
        print_json(&report)?;
    } else {
        report.findings.iter().chain([&report.outcome]).try_for_each(|line| say(printable(line)))?;
    }
    Ok(ExitCode::SUCCESS)
}
