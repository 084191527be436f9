//! shardgate beside a plain set, a blind relay and mongos, in interleaved rounds.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum, value_parser};

use super::cluster::Cluster;
use super::data::DOCUMENT_BYTES;
use super::figures::Limit::{self, Share};
use super::figures::{self, CONTENDERS, MONGOS, PLAIN, Row, SHARDGATE};
use super::moving::Chunk;
use super::requests::{INSERTED, Load, READ, Request, Round, UPDATED};
use super::streams::Watched;
use crate::usage;

const DOCUMENTS: i64 = 100_000;
const CONNECTIONS: usize = 32;
const IDLE_CLIENTS: usize = 5000;
const MOVED_MEGABYTES: usize = 60;
const MOVES_MAX: u64 = 3;
const TRANSFER_ROUNDS_MAX: u64 = 4;

#[derive(Clone, Parser)]
pub struct Args {
    /// Rounds of each kind of work, for each contender; transfers get four at most, moves three, and streams a fixed number
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u64).range(1..))]
    rounds: u64,
    /// The length of a round of requests
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u64).range(1..=3600))]
    seconds: u64,
    /// Run only these parts
    #[arg(
        long,
        value_name = "PART",
        value_delimiter = ',',
        default_value = "reads,writes,transfers,stream-delay,idle-streams,memory,moves"
    )]
    only: Vec<Part>,
    /// Draw the ratios into this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Reads,
    Writes,
    Transfers,
    StreamDelay,
    IdleStreams,
    Memory,
    Moves,
}

/// Returns whether every limit was kept.
pub async fn run(program: &Path, args: &Args) -> Result<bool> {
    eprintln!("Starting a plain set, a relay, mongos and shardgate");
    let clusters = tokio::try_join!(
        Cluster::plain(),
        Cluster::relay(),
        Cluster::mongos(2),
        Cluster::shardgate(program, 2)
    )?;
    let clusters = <[Cluster; CONTENDERS]>::from(clusters);
    let (loads, mut rows) = (clusters.each_ref().map(|cluster| Load::new(cluster, DOCUMENTS)), Vec::new());
    if args.only.contains(&Part::Reads) || args.only.contains(&Part::Memory) {
        for cluster in &clusters {
            cluster.spread(READ, DOCUMENTS).await?;
        }
    }
    if args.only.contains(&Part::Reads) {
        rows.extend(reads(&loads, args).await?);
    }
    if args.only.contains(&Part::Writes) {
        for cluster in &clusters {
            tokio::try_join!(cluster.spread(UPDATED, DOCUMENTS), cluster.spread(INSERTED, 0))?;
        }
        rows.extend(writes(&loads, args).await?);
    }
    if args.only.contains(&Part::Transfers) {
        rows.extend(transfers(&loads, args).await?);
    }
    if args.only.contains(&Part::StreamDelay) || args.only.contains(&Part::IdleStreams) {
        rows.extend(streams(&clusters, args).await?);
    }
    if args.only.contains(&Part::Memory) {
        let mut row = Row::new("Memory with 5,000 idle clients", "MB", Share(0.10));
        for router in [MONGOS, SHARDGATE] {
            let _idle = loads[router].crowd(IDLE_CLIENTS).await?;
            row.add(router, usage::memory_bytes(clusters[router].router_pid()?)? as f64 / 1e6);
        }
        rows.push(row);
    }
    if args.only.contains(&Part::Moves) {
        rows.extend(moves(&clusters, args).await?);
    }
    println!("\nMedians of the rounds, with the least and the most.\n\n{}\n", figures::table(&rows));
    if let Some(path) = &args.chart {
        std::fs::write(path, figures::chart(&rows))
            .with_context(|| format!("can't write {}", path.display()))?;
    }
    Ok(rows.iter().all(Row::is_met))
}

async fn reads(loads: &[Load<'_>], args: &Args) -> Result<[Row; 4]> {
    let busy = rounds("point reads", loads, Request::Read, CONNECTIONS, args).await?;
    let alone = rounds("point reads on one connection", loads, Request::Read, 1, args).await?;
    let top = rounds("top 50", loads, Request::Top, CONNECTIONS, args).await?;
    let mut added = Row::new("Latency added to a point read", "us", Share(0.50));
    for round in &alone {
        (1..CONTENDERS).for_each(|at| added.add(at, round[at].latency - round[PLAIN].latency));
    }
    Ok([
        row("Router CPU per point read", "us", Share(0.20), &busy, |round| round.router_cpu),
        row("Router CPU per scatter top 50", "us", Share(0.25), &top, |round| round.router_cpu),
        added,
        row("Time per read at saturation", "us", Share(0.50), &busy, |round| Some(round.time)),
    ])
}

async fn writes(loads: &[Load<'_>], args: &Args) -> Result<[Row; 3]> {
    let updates = rounds("point updates", loads, Request::Update, CONNECTIONS, args).await?;
    let ordered = rounds("ordered inserts", loads, Request::Insert { is_ordered: true }, 1, args).await?;
    let unordered =
        rounds("unordered inserts", loads, Request::Insert { is_ordered: false }, CONNECTIONS, args).await?;
    for load in loads {
        load.audit().await?;
    }
    Ok([
        row("Router CPU per point update", "us", Share(0.20), &updates, |round| round.router_cpu),
        row("Router CPU per unordered insert of 100", "us", Share(0.25), &unordered, |round| {
            round.router_cpu
        }),
        row("Time of an ordered insert of 100", "ms", Share(0.33), &ordered, |round| Some(round.time / 1e3)),
    ])
}

async fn transfers(loads: &[Load<'_>], args: &Args) -> Result<[Row; 3]> {
    for load in loads {
        load.open_accounts().await?;
    }
    let args = &Args { rounds: args.rounds.min(TRANSFER_ROUNDS_MAX), ..args.clone() };
    let busy = rounds("transfers", loads, Request::Transfer, CONNECTIONS, args).await?;
    let alone = rounds("transfers on one connection", loads, Request::Transfer, 1, args).await?;
    for load in loads {
        load.audit_accounts().await?;
    }
    Ok([
        row("Latency of a two-shard transfer", "ms", Share(1.0), &alone, |round| Some(round.latency / 1e3)),
        row("Router CPU per transfer", "us", Share(0.33), &busy, |round| round.router_cpu),
        row("Shards' CPU per transfer", "us", Limit::None, &busy, |round| Some(round.shards_cpu)),
    ])
}

async fn streams(clusters: &[Cluster], args: &Args) -> Result<Vec<Row>> {
    let [has_delay, has_idle] = [Part::StreamDelay, Part::IdleStreams].map(|part| args.only.contains(&part));
    let mut delay = Row::new("Delay of an event beside an idle shard", "ms", Limit::Figure(100.0));
    let mut idle = Row::new("Shards' CPU under 300 idle streams", "ms/s", Share(1.0));
    for router in [MONGOS, SHARDGATE] {
        eprintln!("Measuring change streams on {}", clusters[router].name());
        let watched = Watched::new(&clusters[router]).await?;
        if has_delay {
            watched.delays().await?.into_iter().for_each(|value| delay.add(router, value));
        }
        if has_idle {
            watched.idle_costs().await?.into_iter().for_each(|value| idle.add(router, value));
        }
    }
    Ok(has_delay.then_some(delay).into_iter().chain(has_idle.then_some(idle)).collect())
}

async fn moves(clusters: &[Cluster], args: &Args) -> Result<[Row; 2]> {
    eprintln!("Measuring moves");
    let mut chunks = Vec::new();
    for router in [MONGOS, SHARDGATE] {
        chunks.push((router, Chunk::new(&clusters[router], "moved", MOVED_MEGABYTES, DOCUMENT_BYTES).await?));
    }
    let mut time = Row::new("Moving 60 MB under a writer", "s", Share(1.0));
    let mut stall = Row::new("Worst write stall in that move", "ms", Share(1.0));
    for _ in 0..args.rounds.min(MOVES_MAX) {
        for (router, chunk) in &mut chunks {
            let moved = chunk.move_over().await?;
            eprintln!(
                "  {} took {:.1?}; the slowest update took {:.0?}, from {:.2?}",
                clusters[*router].name(),
                moved.time,
                moved.stall,
                moved.stalled_at
            );
            time.add(*router, moved.time.as_secs_f64());
            stall.add(*router, moved.stall.as_secs_f64() * 1e3);
        }
        chunks.reverse();
    }
    Ok([time, stall])
}

/// Each round has a result for each contender. They take turns to go first, which cancels any drift in the machine's speed.
async fn rounds(
    what: &str,
    loads: &[Load<'_>],
    request: Request,
    connections: usize,
    args: &Args,
) -> Result<Vec<Vec<Round>>> {
    eprintln!("Measuring {what}");
    let mut all = Vec::new();
    for seed in 0..args.rounds {
        let (first, mut round) = (seed as usize % loads.len(), Vec::new());
        for load in loads.iter().cycle().skip(first).take(loads.len()) {
            round.push(load.round(request, connections, Duration::from_secs(args.seconds), seed).await?);
        }
        round.rotate_right(first);
        all.push(round);
    }
    Ok(all)
}

fn row(
    name: &'static str,
    unit: &'static str,
    limit: Limit,
    rounds: &[Vec<Round>],
    figure: fn(&Round) -> Option<f64>,
) -> Row {
    let mut row = Row::new(name, unit, limit);
    for (contender, round) in rounds.iter().flat_map(|round| round.iter().enumerate()) {
        figure(round).into_iter().for_each(|value| row.add(contender, value));
    }
    row
}
