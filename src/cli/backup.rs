//! `shardgate backup`, `restore` and `restore-point`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use bson::{DateTime, Document, Timestamp, doc};
use indicatif::{HumanBytes, ProgressStyle};
use serde::Deserialize;
use serde_json::json;
use shardgate::Summary;

use super::check::counted;
use super::remote::{self, Remote, print_json, printable, say};
use super::stop::Stop;
use super::work::bytes_bar;

#[derive(Debug, clap::Args)]
#[command(
    after_help = "Clients, transactions and moves go on meanwhile. mongorestore can load the backup too."
)]
pub struct Backup {
    /// A new or empty folder
    #[arg(long, value_name = "DIR")]
    to: PathBuf,
    #[command(flatten)]
    remote: remote::Args,
}

#[derive(Debug, clap::Args)]
#[command(
    after_help = "Exits with 3 if duplicates kept some documents or unique indexes out, which it names."
)]
pub struct Restore {
    /// A folder that `shardgate backup` has written
    #[arg(long, value_name = "DIR")]
    from: PathBuf,
    /// Restore just this database, or this DATABASE.COLLECTION
    #[arg(long, value_name = "NAME")]
    only: Option<String>,
    /// Replace the collections and settings that the cluster already has, and lose what they hold now
    #[arg(long)]
    overwrite: bool,
    /// Verify the backup's files and check the cluster, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    remote: remote::Args,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Point {
    name: String,
    cluster_time: Timestamp,
    shards: Vec<Shard>,
    catalog: String,
}

#[derive(Deserialize)]
struct Shard {
    #[serde(rename = "_id")]
    name: String,
    host: String,
}

impl Backup {
    pub async fn run(self) -> Result<ExitCode> {
        let (remote, mut stop) = (Remote::new(&self.remote).await?, Stop::listen()?);
        // This explains a wrong address, login or privilege before the folder is touched.
        remote.admin::<Document>(doc! { "pickSnapshotTime": 1 }).await?;
        let style =
            ProgressStyle::with_template("{spinner:.green} {prefix} {bytes}  {bytes_per_sec}  {msg}")?;
        let progress = bytes_bar("Backup")?.with_style(style);
        let backup = shardgate::Backup { client: remote.client, to: self.to, progress };
        let summary = stop.or(backup.run()).await;
        drop(backup);
        summary.map_or_else(Ok, |summary| conclude("Saved", &summary?, self.remote.json))
    }
}

impl Restore {
    pub async fn run(self) -> Result<ExitCode> {
        let Restore { from, only, overwrite, dry_run, remote: args } = self;
        let remote = Remote::new(&args).await?;
        // This fails unless the server is a proxy.
        remote.admin::<Document>(doc! { "clusterStatus": 1, "commitsOnly": true }).await?;
        let (client, progress) = (remote.client, bytes_bar("Restore")?);
        let summary = shardgate::Restore { client, from, only, overwrite, dry_run, progress }.run().await?;
        let verb = if dry_run {
            "Dry run: the files are whole, and nothing was changed. It would restore"
        } else {
            "Restored"
        };
        conclude(verb, &summary, args.json)
    }
}

fn conclude(verb: &str, summary: &Summary, is_json: bool) -> Result<ExitCode> {
    let Summary { time, collections, documents, bytes, notes, problems } = summary;
    if is_json {
        print_json(&json!({
            "ok": problems.is_empty(), "time": date(*time), "clusterTime": { "t": time.time, "i": time.increment },
            "collections": collections, "documents": documents, "bytes": bytes, "notes": notes, "problems": problems,
        }))?;
    } else {
        let (documents, bytes) =
            (counted(documents.unsigned_abs(), "document"), HumanBytes(bytes.unsigned_abs()));
        let collections = counted(*collections as u64, "collection");
        say(format!("{verb} {documents} ({bytes}) in {collections}, as of {}.", date(*time)))?;
        notes.iter().chain(problems).try_for_each(|note| say(printable(note)))?;
    }
    Ok(ExitCode::from(if problems.is_empty() { 0 } else { 3 }))
}

pub async fn restore_point(args: remote::Args) -> Result<ExitCode> {
    let point: Point = Remote::new(&args).await?.admin(doc! { "createRestorePoint": 1 }).await?;
    let Point { name, cluster_time: time, shards, catalog } = point;
    let mut sets = Vec::from_iter(shards.iter().filter_map(|shard| shard.host.split('/').next()));
    if !sets.contains(&catalog.as_str()) {
        sets.push(&catalog);
    }
    // mongorestore stops before the entry at its limit.
    let limit = format!("{}:{}", time.time, u64::from(time.increment) + 1);
    if args.json {
        print_json(&json!({
            "name": name, "time": date(time), "clusterTime": { "t": time.time, "i": time.increment }, "oplogLimit": limit,
            "replicaSets": sets, "shards": Vec::from_iter(shards.iter().map(|shard| &shard.name)),
        }))?;
    } else {
        say(format!("Restore point {name}, at {}. Keep these lines with your backups.", date(time)))?;
        say(printable(&format!(
            "1. Restore each of {} up to and including Timestamp({}, {}). For mongorestore: --oplogReplay --oplogLimit {limit}",
            sets.join(", "),
            time.time,
            time.increment
        )))?;
        say(format!(
            "2. Run: shardgate recover --restore-point {name} --backend URI --shard SHARD=SET/HOST:PORT ..."
        ))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn date(time: Timestamp) -> String {
    DateTime::from_millis(i64::from(time.time) * 1000).try_to_rfc3339_string().unwrap_or_default()
}
