//! `shardgate-load run`: a workload, on any MongoDB URI.

mod events;
mod keys;
mod ledger;
mod operations;
mod report;
mod tally;
mod target;
mod trial;
mod workload;

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bson::{Bson, Document};
use clap::value_parser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use events::Event;
use keys::Keys;
use operations::Operations;
use report::Report;
use target::Target;
use trial::Trial;
use workload::Workload;

#[derive(clap::Args)]
pub struct Args {
    /// ycsb-a to ycsb-f, readings, orders, top-k, group, or a TOML file of your own
    workload: String,
    /// A proxy, a mongos or a replica set, as [LABEL=]URI. Give several to compare them
    #[arg(long = "uri", value_name = "URI", required = true, env = "SHARDGATE_URI", hide_env_values = true)]
    uris: Vec<String>,
    /// The shard key, like tenant:1,_id:hashed. Give several to compare them [default: the workload's, or _id:hashed]
    #[arg(long = "key", value_name = "KEY")]
    shard_keys: Vec<String>,
    /// Which documents get the operations [default: the workload's]
    #[arg(long, value_name = "HOW")]
    keys: Option<Keys>,
    /// How many documents are loaded first
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = value_parser!(i64).range(1..=1_000_000_000))]
    documents: i64,
    /// Connections, each with one operation at a time
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = value_parser!(u32).range(1..=10_000))]
    connections: u32,
    /// Operations per second, with latency counted from when each was due [default: as fast as replies come]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    rate: Option<u32>,
    /// How long to measure
    #[arg(long, value_name = "N", default_value_t = 30, value_parser = value_parser!(u32).range(1..=86_400))]
    seconds: u32,
    /// How long to run before that
    #[arg(long, value_name = "SECONDS", default_value_t = 3, value_parser = value_parser!(u32).range(0..=86_400))]
    warm_up: u32,
    /// On routers, after so many seconds: '10s move', '10s add-shard NAME/HOST:PORT', or '10s {"balancerStart": 1}'
    #[arg(long = "event", value_name = "EVENT", value_parser = |text: &str| text.parse::<Event>().map_err(|error| error.to_string()))]
    events: Vec<Event>,
    /// At the end, read everything and account for each acknowledged write
    #[arg(long)]
    verify: bool,
    /// Picks the documents' values and the operations
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// The only database that is written to. It must be empty, or from an earlier run
    #[arg(long, value_name = "NAME", default_value = "shardgate_load_run")]
    database: String,
    /// Also write every figure to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Also write a page with charts, which needs no other file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

/// Returns whether every event took place.
pub async fn run(args: Args) -> Result<bool> {
    let mut workload = Workload::load(&args.workload)?;
    (workload.seed, workload.keys) = (args.seed, args.keys.unwrap_or(workload.keys));
    let own = [workload.key.clone().unwrap_or_else(|| "_id:hashed".to_owned())];
    let texts = if args.shard_keys.is_empty() { &own[..] } else { &args.shard_keys };
    let keys =
        texts.iter().map(|text| Ok((text, shard_key(text, &workload)?))).collect::<Result<Vec<_>>>()?;
    let is_in_time = |event: &Event| event.at.as_secs() < args.seconds.into();
    ensure!(args.events.iter().all(is_in_time), "an event comes after the end; raise --seconds");
    // Whatever can be refused is, before anything is written.
    let mut targets = Vec::new();
    for uri in &args.uris {
        targets.push(Target::connect(uri, &args.database, args.connections).await?);
    }
    ensure!(
        args.events.is_empty() || targets.iter().any(|target| target.is_router),
        "--event needs a router's URI"
    );
    let create =
        |path: &PathBuf| File::create(path).with_context(|| format!("can't write {}", path.display()));
    let (json, html) =
        (args.json.as_ref().map(create).transpose()?, args.html.as_ref().map(create).transpose()?);

    let mut trials = Vec::new();
    for target in &targets {
        for (text, key) in keys.iter().take(if target.is_router { keys.len() } else { 1 }) {
            let label = if target.is_router && keys.len() > 1 {
                format!("{} by {text}", target.label)
            } else {
                target.label.clone()
            };
            trials.push(try_out(target, &workload, key, &args, &label).await.context(label)?);
        }
    }
    let report = Report::new(&args, trials);
    writeln!(std::io::stdout(), "{}", report.text())?;
    json.map(|file| serde_json::to_writer(std::io::BufWriter::new(file), &report)).transpose()?;
    html.map(|mut file| file.write_all(report.page().as_bytes())).transpose()?;
    Ok(report.trials.iter().flat_map(|trial| &trial.events).all(|event| event.error.is_none()))
}

async fn try_out(
    target: &Target,
    workload: &Workload,
    key: &Document,
    args: &Args,
    label: &str,
) -> Result<Trial> {
    let style = ProgressStyle::with_template("{prefix} {bar:30.green/dim} {human_pos}/{human_len}  {msg}")?;
    let bar = ProgressBar::new(args.documents as u64).with_style(style).with_prefix(label.to_owned());
    let bar = bar.with_message("loading").with_finish(ProgressFinish::AndClear);
    target
        .load(workload, key, args.documents, |count| bar.inc(count))
        .await
        .context("can't load the documents")?;
    let operations = Arc::new(Operations::new(workload.clone(), args.documents, target.collection()));
    bar.set_length(args.seconds.into());
    bar.reset();
    let trial = trial::run(target, &operations, args, &bar).await?;
    bar.set_message("verifying");
    let verified_writes =
        if args.verify { Some(operations.verify().await.context("verification failed")?) } else { None };
    Ok(Trial { label: label.to_owned(), verified_writes, ..trial })
}

fn shard_key(text: &str, workload: &Workload) -> Result<Document> {
    let field = |part: &str| {
        let (name, kind) =
            part.split_once(':').map_or((part.trim(), "1"), |(name, kind)| (name.trim(), kind.trim()));
        ensure!(
            workload.has_field(name),
            "the key {text} names {name:?}, which the workload's documents don't have"
        );
        ensure!(matches!(kind, "1" | "hashed"), "write the key {text} like tenant:1,_id:hashed");
        Ok((name.to_owned(), if kind == "1" { Bson::Int32(1) } else { kind.into() }))
    };
    text.split(',').map(field).collect()
}
