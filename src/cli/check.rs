//! `shardgate check`.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use bson::{Bson, doc};
use indicatif::{HumanCount, ProgressBar};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::remote::{self, Remote, print_json, printable};

pub const FOUND: u8 = 3;
/// Between lines of progress where stderr is no terminal.
const LOG_PERIOD: Duration = Duration::from_secs(10);

#[derive(Debug, clap::Args)]
#[command(after_help = "Changes nothing, and may run beside writes and moves.\n\
                        Exits with 0 if all is sound, 3 if it found something, and 1 if it couldn't check.")]
pub struct Args {
    /// A database, or database.collection; by default all
    #[arg(value_name = "NS")]
    namespace: Option<String>,
    #[command(flatten)]
    remote: remote::Args,
    /// The most findings to list of one kind in one collection; the rest are counted
    #[arg(long, value_name = "N", default_value_t = 100)]
    limit: u64,
}

/// The reply to one `checkCluster`.
#[derive(Deserialize)]
struct Step {
    stage: String,
    ns: Option<String>,
    documents: u64,
    estimate: Option<i64>,
    findings: Vec<Finding>,
    unchecked: Vec<Unchecked>,
    resume: Option<Bson>,
}

#[derive(Deserialize, Serialize)]
struct Finding {
    kind: String,
    ns: String,
    shards: Vec<String>,
    problem: String,
    advice: String,
    commands: Vec<String>,
}

#[derive(Deserialize, Serialize)]
struct Unchecked {
    ns: Option<String>,
    reason: String,
}

#[derive(Default, Serialize)]
struct Outcome {
    collections: u64,
    documents: u64,
    /// By collection and kind, listed or not.
    counts: BTreeMap<String, BTreeMap<String, u64>>,
    findings: Vec<Finding>,
    unchecked: Vec<Unchecked>,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let mut outcome = Outcome::default();
    // What was found before a failure is worth having.
    if let Err(error) = outcome.gather(&args).await {
        outcome.unchecked.push(Unchecked { ns: None, reason: format!("{error:#}") });
    }
    if args.remote.json {
        print_json(&outcome)?;
    } else {
        outcome.print(&mut io::stdout().lock())?;
    }
    for Unchecked { ns, reason } in &outcome.unchecked {
        let subject = ns.as_ref().map_or(String::new(), |ns| format!(" {ns}"));
        eprintln!("{}", printable(&format!("error: couldn't finish checking{subject}: {reason}")));
    }
    Ok(match (outcome.total(), outcome.unchecked.len()) {
        (0, 0) => ExitCode::SUCCESS,
        (0, _) => ExitCode::FAILURE,
        _ => ExitCode::from(FOUND),
    })
}

impl Outcome {
    async fn gather(&mut self, args: &Args) -> Result<()> {
        let remote = Remote::new(&args.remote).await?;
        let mut command =
            doc! { "checkCluster": args.namespace.as_deref().map_or(Bson::Int32(1), Bson::from) };
        let mut progress = Progress { bar: super::progress("Checking", 0)?, logged: Instant::now() };
        loop {
            let step: Step = remote.admin(command.clone()).await?;
            progress.show(&step);
            self.collections += u64::from(step.stage == "schema");
            self.documents += step.documents;
            self.unchecked.extend(step.unchecked);
            for finding in step.findings {
                let count = self
                    .counts
                    .entry(finding.ns.clone())
                    .or_default()
                    .entry(finding.kind.clone())
                    .or_default();
                *count += 1;
                self.findings.extend((*count <= args.limit).then_some(finding));
            }
            let Some(resume) = step.resume else { return Ok(()) };
            command.insert("resume", resume);
        }
    }

    fn total(&self) -> u64 {
        self.counts.values().flat_map(BTreeMap::values).sum()
    }

    /// All but the commands is a comment, so that any part can be pasted into mongosh.
    fn print(&self, out: &mut impl Write) -> io::Result<()> {
        for Finding { kind, ns, problem, advice, commands, .. } in &self.findings {
            writeln!(out, "{}", comment(&format!("[{kind}] {ns}: {problem}.")))?;
            writeln!(
                out,
                "{}",
                comment(&format!("{advice}{}", if commands.is_empty() { "." } else { ":" }))
            )?;
            commands.iter().try_for_each(|command| writeln!(out, "{command}"))?;
            writeln!(out)?;
        }
        let checked = format!(
            "{} in {}",
            counted(self.documents, "document"),
            counted(self.collections, "sharded collection")
        );
        if self.total() == 0 {
            return if self.unchecked.is_empty() {
                writeln!(out, "Checked {checked}: all is sound.")
            } else {
                Ok(())
            };
        }
        writeln!(out, "// Checked {checked}: {}.", counted(self.total(), "finding"))?;
        for (ns, kinds) in &self.counts {
            let kinds: Vec<_> =
                kinds.iter().map(|(kind, &count)| format!("{} {kind}", HumanCount(count))).collect();
            writeln!(out, "{}", comment(&format!("  {ns}: {}", kinds.join(", "))))?;
        }
        if self.total() > self.findings.len() as u64 {
            writeln!(
                out,
                "// Only {} are listed; raise --limit for more.",
                HumanCount(self.findings.len() as u64)
            )?;
        }
        writeln!(
            out,
            "// The commands are for a mongosh that is connected to a proxy, and can reach the shards."
        )
    }
}

/// A bar on a terminal, and otherwise a line now and then.
struct Progress {
    bar: ProgressBar,
    logged: Instant,
}

impl Progress {
    fn show(&mut self, step: &Step) {
        let (bar, name) = (&self.bar, printable(step.ns.as_deref().unwrap_or_default()));
        if let Some(estimate) = step.estimate {
            bar.set_position(0);
            bar.set_length(estimate.max(0).unsigned_abs());
        }
        bar.inc(step.documents);
        let length = bar.length().unwrap_or(0).max(bar.position());
        bar.set_length(length);
        if !io::stderr().is_terminal() && (step.estimate.is_some() || self.logged.elapsed() >= LOG_PERIOD) {
            eprintln!(
                "Checking {name}: {} of about {}",
                HumanCount(bar.position()),
                counted(length, "document")
            );
            self.logged = Instant::now();
        }
        bar.set_message(name);
    }
}

/// A line that mongosh passes over.
pub fn comment(text: &str) -> String {
    format!("// {}", printable(text).replace(['\u{2028}', '\u{2029}'], " "))
}

pub fn counted(count: u64, thing: &str) -> String {
    format!("{} {thing}{}", HumanCount(count), if count == 1 { "" } else { "s" })
}
