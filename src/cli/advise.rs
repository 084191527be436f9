//! `shardgate advise`.

use std::process::ExitCode;

use anyhow::Result;
use bson::{Document, doc};
use indicatif::{HumanBytes, HumanCount};
use serde::Deserialize;

use super::remote::{self, Remote, print_json, printable, say};

#[derive(Debug, clap::Args)]
#[command(
    after_help = "Changes nothing. It goes by a sample of the documents, and by the traffic of the last hour."
)]
pub struct Args {
    /// DATABASE.COLLECTION, or a DATABASE for a plan for all its collections
    namespace: String,
    /// Rate this key, written as region:1,device:hashed, instead of proposing some; may be repeated
    #[arg(long = "key", value_name = "KEY", value_parser = super::values::key)]
    keys: Vec<Document>,
    /// Plan for so many shards [default: as many as there are, or 3 if there is only one]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(2..=1000))]
    shards: Option<i32>,
    /// Go by the traffic of only the last so many seconds, such as those since an import
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(i32).range(1..=3600))]
    last: Option<i32>,
    #[command(flatten)]
    remote: remote::Args,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Advice {
    ns: String,
    shards: u64,
    documents: u64,
    bytes: u64,
    sampled_documents: u64,
    sampled_reads: u64,
    sampled_writes: u64,
    shapes: Vec<Shape>,
    doubts: Vec<String>,
    keys: Vec<Rating>,
    conclusion: String,
    commands: Vec<String>,
}

/// The advice for a whole database.
#[derive(Deserialize)]
struct Plan {
    database: String,
    shards: u64,
    collections: Vec<Proposal>,
    doubts: Vec<String>,
    commands: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Proposal {
    ns: String,
    bytes: u64,
    key: Option<String>,
    colocate_with: Option<String>,
    reasons: Vec<String>,
}

#[derive(Deserialize)]
struct Shape {
    shape: String,
    share: f64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Rating {
    key: String,
    is_present: bool,
    verdict: String,
    trend: String,
    values: u64,
    values_in_sample: u64,
    frequent: Vec<Frequent>,
    missing: f64,
    arrays: f64,
    bytes_spread: Vec<f64>,
    writes_spread: Vec<f64>,
    single_shard_reads: Option<f64>,
    single_shard_writes: Option<f64>,
    single_shard_transactions: Option<f64>,
    faults: Vec<String>,
    refusals: Vec<String>,
    ids: Option<String>,
}

#[derive(Deserialize)]
struct Frequent {
    value: String,
    share: f64,
}

const SHARES_SHOWN: usize = 8;

pub async fn run(args: Args) -> Result<ExitCode> {
    let command = doc! { "adviseShardKey": args.namespace, "keys": args.keys, "shards": args.shards, "lastSeconds": args.last };
    let mut reply: Document = Remote::new(&args.remote).await?.admin(command).await?;
    if args.remote.json {
        for name in ["ok", "$clusterTime", "operationTime"] {
            reply.remove(name);
        }
        print_json(&reply)?;
    } else {
        let lines = match reply.contains_key("database") {
            true => bson::deserialize_from_document::<Plan>(reply)?.lines(),
            false => bson::deserialize_from_document::<Advice>(reply)?.lines(),
        };
        say(Vec::from_iter(lines.iter().map(|line| printable(line))).join("\n"))?;
    }
    Ok(ExitCode::SUCCESS)
}

impl Advice {
    fn lines(&self) -> Vec<String> {
        let [all, sampled, reads, writes] =
            [self.documents, self.sampled_documents, self.sampled_reads, self.sampled_writes].map(HumanCount);
        let mut lines = vec![
            format!(
                "{} has {all} documents in {}. This is for {} shards.",
                self.ns,
                HumanBytes(self.bytes),
                self.shards
            ),
            format!("Sampled {sampled} documents, {reads} reads and {writes} writes."),
        ];
        lines.extend(self.shapes.iter().map(|own| format!("  {:>4}  {}", percent(own.share), own.shape)));
        for key in &self.keys {
            lines.push(String::new());
            lines.extend(key.lines());
        }
        [lines, ending(&self.doubts, &self.conclusion, &self.commands)].concat()
    }
}

impl Plan {
    fn lines(&self) -> Vec<String> {
        let mut lines = vec![format!("A plan for {} on {} shards.", self.database, self.shards)];
        for own in &self.collections {
            let with = own.colocate_with.as_ref().map(|with| format!(", with {with}")).unwrap_or_default();
            let what = own
                .key
                .as_ref()
                .map_or("leave it as it is".to_owned(), |key| format!("shard by {key}{with}"));
            lines.extend([String::new(), format!("{} ({}): {what}", own.ns, HumanBytes(own.bytes))]);
            lines.extend(own.reasons.iter().map(|reason| format!("  {reason}")));
        }
        let conclusion =
            if self.commands.is_empty() { "There is nothing to do." } else { "Run these in order." };
        [lines, ending(&self.doubts, conclusion, &self.commands)].concat()
    }
}

fn ending(doubts: &[String], conclusion: &str, commands: &[String]) -> Vec<String> {
    let mut lines =
        if doubts.is_empty() { Vec::new() } else { vec![String::new(), "The evidence is thin:".to_owned()] };
    lines.extend(doubts.iter().map(|doubt| format!("  {doubt}")));
    lines.extend([
        String::new(),
        format!("{conclusion}{}", if commands.is_empty() { "" } else { " In mongosh:" }),
    ]);
    lines.extend(commands.iter().map(|command| format!("  {command}")));
    lines
}

impl Rating {
    fn lines(&self) -> Vec<String> {
        let about = if self.values == self.values_in_sample { "" } else { "about " };
        let trend = match self.trend.as_str() {
            "rises" | "falls" => format!("its first field {}", self.trend),
            "none" => "doesn't rise".to_owned(),
            _ => "may or may not rise".to_owned(),
        };
        let frequent: Vec<_> =
            self.frequent.iter().map(|own| format!("{} {}", own.value, percent(own.share))).collect();
        let seen = |share: Option<f64>| share.map_or("?".to_owned(), percent);
        let transactions =
            self.single_shard_transactions.map(|share| format!(", {} of transactions", percent(share)));
        let facts = [
            (
                "Values",
                format!(
                    "{about}{}; missing {}, arrays {}; {trend}",
                    HumanCount(self.values),
                    percent(self.missing),
                    percent(self.arrays)
                ),
            ),
            (
                "Most frequent",
                if frequent.is_empty() { "none occurs twice".to_owned() } else { frequent.join(", ") },
            ),
            ("Bytes by shard", spread(&self.bytes_spread)),
            ("Writes by shard", spread(&self.writes_spread)),
            (
                "On one shard",
                format!(
                    "{} of reads, {} of writes{}",
                    seen(self.single_shard_reads),
                    seen(self.single_shard_writes),
                    transactions.unwrap_or_default()
                ),
            ),
        ];
        let faults = self.faults.iter().map(|fault| ("Fault", fault.clone()));
        let rows = facts
            .into_iter()
            .chain(self.ids.clone().map(|advice| ("Unique _id", advice)))
            .chain(faults)
            .chain(self.refusals.iter().map(|refusal| ("Refused", refusal.clone())));
        let head = format!(
            "{}{}: {}",
            self.key,
            if self.is_present { ", the present key" } else { "" },
            self.verdict
        );
        [head].into_iter().chain(rows.map(|(label, text)| format!("  {label:<16} {text}"))).collect()
    }
}

fn spread(shares: &[f64]) -> String {
    match shares {
        [] => "?".to_owned(),
        [most, .., least] if shares.len() > SHARES_SHOWN => {
            format!("{} down to {}", percent(*most), percent(*least))
        }
        _ => Vec::from_iter(shares.iter().map(|share| percent(*share))).join(" "),
    }
}

fn percent(share: f64) -> String {
    format!("{:.1$}%", share * 100.0, usize::from(share > 0.0 && share < 0.01))
}
