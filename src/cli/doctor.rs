//! `shardgate doctor`.

use std::process::ExitCode;

use anyhow::Result;
use bson::doc;
use indicatif::HumanCount;
use serde::{Deserialize, Serialize};

use super::check::FOUND;
use super::remote::{self, Remote, print_json, printable, say};

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Diagnosis {
    findings: Vec<Finding>,
    unchecked: Vec<String>,
    shards: u64,
    collections: u64,
    sampled_statements: u64,
}

#[derive(Deserialize, Serialize)]
struct Finding {
    kind: String,
    ns: Option<String>,
    problem: String,
    evidence: String,
    cure: String,
}

pub async fn run(args: remote::Args) -> Result<ExitCode> {
    let diagnosis: Diagnosis = Remote::for_report(&args).await?.admin(doc! { "diagnoseCluster": 1 }).await?;
    if args.json {
        print_json(&diagnosis)?;
    } else {
        diagnosis.lines().iter().try_for_each(|line| say(printable(line)))?;
    }
    Ok(if diagnosis.findings.is_empty() { ExitCode::SUCCESS } else { FOUND.into() })
}

impl Diagnosis {
    fn lines(&self) -> Vec<String> {
        let finding = |Finding { kind, ns, problem, evidence, cure }: &Finding| {
            let head = format!("{}: {kind}", ns.as_deref().unwrap_or("The cluster"));
            [
                head,
                format!("  {problem}"),
                format!("  Evidence: {evidence}"),
                format!("  Cure: {cure}"),
                String::new(),
            ]
        };
        let counted = |count: u64, what: &str| {
            format!("{} {what}{}", HumanCount(count), if count == 1 { "" } else { "s" })
        };
        let verdict = if self.findings.is_empty() {
            "All clear".to_owned()
        } else {
            counted(self.findings.len() as u64, "finding")
        };
        let [shards, collections, statements] = [
            (self.shards, "shard"),
            (self.collections, "sharded collection"),
            (self.sampled_statements, "sampled statement"),
        ]
        .map(|(count, what)| counted(count, what));
        let unchecked = self.unchecked.iter().map(|note| format!("Not judged: {note}."));
        self.findings
            .iter()
            .flat_map(finding)
            .chain(unchecked)
            .chain([format!("{verdict}: {shards}, {collections}, {statements}.")])
            .collect()
    }
}
