//! The router's peak memory while it merges two shards' sorted streams.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bson::doc;
use clap::{Parser, value_parser};
use mongodb::Client;

use crate::cluster::Cluster;
use crate::{data, usage, verdict};

const PEAK_MB_MAX: f64 = 100.0;

#[derive(Parser)]
pub struct Args {
    /// Documents to merge
    #[arg(long, value_name = "N", default_value_t = 1_000_000, value_parser = value_parser!(i64).range(1000..))]
    documents: i64,
    /// Measure mongos instead, for comparison
    #[arg(long)]
    mongos: bool,
}

/// Returns whether the target was met.
pub async fn run(program: &Path, args: &Args) -> Result<bool> {
    eprintln!("Starting two shards and a router");
    let cluster =
        if args.mongos { Cluster::mongos(2).await? } else { Cluster::shardgate(program, 2).await? };
    let (name, pid) = (cluster.router_name(), cluster.router_pid()?);
    let peak_mb = || usage::peak_memory_bytes(pid).map(|bytes| bytes as f64 / 1e6);
    data::load(&cluster, args.documents).await?;

    let before_mb = peak_mb()?;
    let started = Instant::now();
    merge(&cluster, args.documents).await.with_context(|| format!("the merge through {name} failed"))?;
    let (seconds, after_mb) = (started.elapsed().as_secs_f64(), peak_mb()?);

    let met = after_mb < PEAK_MB_MAX;
    println!(
        "\nSorted merge: 2 shards, {} documents of {} bytes, each checked and in order, in {seconds:.1} s\n",
        args.documents,
        data::DOCUMENT_BYTES
    );
    println!(
        "{name} peaked at {after_mb:.1} MB ({before_mb:.1} MB before the merge). Target, under {PEAK_MB_MAX} MB: {}\n",
        verdict(met)
    );
    Ok(met)
}

/// Hashing interleaves the shards' `_id`s. With no batch size, the router may fill 16 MiB replies.
async fn merge(cluster: &Cluster, count: i64) -> Result<()> {
    let documents = data::collection(&Client::with_uri_str(&cluster.uri).await?);
    let mut cursor = documents.find(doc! {}).sort(doc! { "_id": 1 }).await?;
    for id in 0..count {
        data::check(id, cursor.advance().await?.then(|| cursor.current()))?;
    }
    ensure!(!cursor.advance().await?, "more than the {count} stored documents came back");
    Ok(())
}
