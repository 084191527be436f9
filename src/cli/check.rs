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
/// The time between lines of progress when stderr is not a terminal.
const LOG_PERIOD: Duration = Duration::from_secs(10);

#[derive(Debug, clap::Args)]
#[command(after_help = "Changes nothing without --repair, and may run beside writes and moves.\n\
                        Exits with 0 if all is sound or repaired, 3 if something is left, and 1 if it couldn't check.")]
pub struct Args {
    /// A database, or database.collection; by default all
    #[arg(value_name = "NS")]
    namespace: Option<String>,
    #[command(flatten)]
    remote: remote::Args,
    /// The most findings to list of one kind in one collection; the rest are counted
    #[arg(long, value_name = "N", default_value_t = 100)]
    limit: u64,
    /// Put hidden and saved documents where they belong, and list the conflicts
    #[arg(long)]
    repair: bool,
    /// Show what --repair would do, and change nothing
    #[arg(long, requires = "repair")]
    dry_run: bool,
    /// Also insert the saved documents that the cluster lacks and that may have been deleted on purpose
    #[arg(long, requires = "repair")]
    insert_missing: bool,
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
    #[serde(default)]
    repairs: Vec<Repair>,
    resume: Option<Bson>,
}

#[derive(Deserialize, Serialize)]
struct Repair {
    ns: String,
    action: String,
    document: String,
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
    /// The number of findings by collection and kind, including those beyond `--limit`.
    counts: BTreeMap<String, BTreeMap<String, u64>>,
    findings: Vec<Finding>,
    unchecked: Vec<Unchecked>,
    inserted: u64,
    /// How many documents were discarded because the cluster already has them.
    discarded: u64,
    /// The first inserts and discards, up to `--limit`.
    repairs: Vec<Repair>,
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
        outcome.print(&args, &mut io::stdout().lock())?;
    }
    for Unchecked { ns, reason } in &outcome.unchecked {
        let subject = ns.as_ref().map_or(String::new(), |ns| format!(" {ns}"));
        eprintln!("{}", printable(&format!("error: couldn't finish checking{subject}: {reason}")));
    }
    Ok(match (outcome.left(&args), outcome.unchecked.len()) {
        (0, 0) => ExitCode::SUCCESS,
        (0, _) => ExitCode::FAILURE,
        _ => ExitCode::from(FOUND),
    })
}

impl Outcome {
    async fn gather(&mut self, args: &Args) -> Result<()> {
        let remote = Remote::new(&args.remote).await?;
        let scope = args.namespace.as_deref().map_or(Bson::Int32(1), Bson::from);
        let mut command = match args.repair {
            true => {
                doc! { "repairCluster": scope, "dryRun": args.dry_run, "insertMissing": args.insert_missing }
            }
            false => doc! { "checkCluster": scope },
        };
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
            for repair in step.repairs {
                *if repair.action == "insert" { &mut self.inserted } else { &mut self.discarded } += 1;
                self.repairs.extend((self.inserted + self.discarded <= args.limit).then_some(repair));
            }
            let Some(resume) = step.resume else { return Ok(()) };
            command.insert("resume", resume);
        }
    }

    fn total(&self) -> u64 {
        self.counts.values().flat_map(BTreeMap::values).sum()
    }

    /// How many faults remain: the findings, and in a dry run the repairs too.
    fn left(&self, args: &Args) -> u64 {
        self.total() + if args.dry_run { self.inserted + self.discarded } else { 0 }
    }

    fn print_repairs(&self, args: &Args, out: &mut impl Write) -> io::Result<()> {
        for Repair { ns, action, document } in &self.repairs {
            writeln!(out, "{}", comment(&format!("[{action}] {ns}: {document}.")))?;
        }
        let (inserted, discarded) = (counted(self.inserted, "document"), HumanCount(self.discarded));
        match args.dry_run {
            true => writeln!(
                out,
                "// Dry run: a repair would insert {inserted}, and discard {discarded} that the cluster already has.\n"
            ),
            false => writeln!(
                out,
                "// Inserted {inserted}, and discarded {discarded} that the cluster already had.\n"
            ),
        }
    }

    /// All but the commands is a comment, so that any part can be pasted into mongosh.
    fn print(&self, args: &Args, out: &mut impl Write) -> io::Result<()> {
        if args.repair {
            self.print_repairs(args, out)?;
        }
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
            return if self.unchecked.is_empty() && self.left(args) == 0 {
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
        if self.findings.iter().all(|finding| finding.commands.is_empty()) {
            return Ok(());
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

/// Formats text as a one-line comment for mongosh.
pub fn comment(text: &str) -> String {
    format!("// {}", printable(text).replace(['\u{2028}', '\u{2029}'], " "))
}

pub fn counted(count: u64, thing: &str) -> String {
    format!("{} {thing}{}", HumanCount(count), if count == 1 { "" } else { "s" })
}
