//! What the subcommands that move data share: the dry run, the progress bar and the final message.

use std::collections::HashSet;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use bson::{Document, doc};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::remote::{self, Remote, print_json, printable, say, table};
use super::status::{Job, Status};

pub const POLL: Duration = Duration::from_millis(500);

#[derive(Debug, clap::Args)]
#[group(id = "work")]
pub struct Args {
    #[command(flatten)]
    remote: remote::Args,
    /// Show what would move, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub struct Work {
    pub remote: Remote,
    pub is_dry_run: bool,
    pub is_json: bool,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Preview {
    dry_run: bool,
    moves: Vec<Flow>,
    /// The command for an index that must be built first.
    #[serde(skip_serializing_if = "Option::is_none")]
    needs_index: Option<String>,
}

#[derive(Deserialize, Serialize)]
struct Flow {
    ns: String,
    from: Option<String>,
    to: String,
    bytes: u64,
}

#[derive(Deserialize)]
struct Operations {
    inprog: Vec<Job>,
}

impl Work {
    pub async fn new(args: &Args) -> Result<Work> {
        Ok(Work {
            remote: Remote::new(&args.remote).await?,
            is_dry_run: args.dry_run,
            is_json: args.remote.json,
        })
    }

    /// Runs a command that ends when its job on `scope` does, or previews it.
    pub async fn perform(&self, command: Document, scope: &str, outcome: String) -> Result<ExitCode> {
        if self.is_dry_run {
            return self.preview(command).await;
        }
        self.follow(command, scope).await?;
        self.conclude(&outcome)
    }

    pub async fn preview(&self, command: Document) -> Result<ExitCode> {
        let preview = self.flows(command).await?;
        let row = |flow: &Flow| {
            let from = flow.from.clone().unwrap_or_else(|| "all".to_owned());
            [flow.ns.clone(), from, flow.to.clone(), HumanBytes(flow.bytes).to_string()]
        };
        if self.is_json {
            print_json(&preview)?;
        } else if preview.moves.is_empty() {
            say("Dry run: no data would move. Nothing was changed.")?;
        } else {
            say(table(["Collection", "From", "To", "About"], preview.moves.iter().map(row)))?;
            say(format!(
                "Dry run: about {} would move. Nothing was changed.",
                HumanBytes(preview.total(None))
            ))?;
        }
        if let Some(index) = preview.needs_index.filter(|_| !self.is_json) {
            say(printable(&format!("It needs an index first. In mongosh: {index}")))?;
        }
        Ok(ExitCode::SUCCESS)
    }

    pub async fn follow(&self, command: Document, scope: &str) -> Result<()> {
        let bar = bytes_bar(scope)?;
        let watching = async {
            loop {
                sleep(POLL).await;
                let own = doc! { "currentOp": 1, "shard": "config", "ns": scope, "command.byBalancer": { "$ne": true } };
                // A failed poll for progress is ignored, since only the command's own error matters.
                if let Some(job) = self
                    .remote
                    .admin(own)
                    .await
                    .ok()
                    .and_then(|found: Operations| found.inprog.into_iter().next())
                {
                    bar.set_length(job.approx_bytes_to_copy.unwrap_or(0).max(job.bytes_copied));
                    bar.set_position(job.bytes_copied);
                    bar.set_message(job.step);
                }
            }
        };
        tokio::select! {
            reply = self.remote.admin::<Document>(command) => reply.map(drop),
            never = watching => never,
        }
    }

    /// Waits until the balancer has nothing left to do on a collection, or on any.
    pub async fn await_balance(&self, only: Option<&str>) -> Result<()> {
        let (bar, mut told) = (bytes_bar("Balancing")?, HashSet::new());
        loop {
            let (status, mut is_balanced) = (Status::read(&self.remote).await?, true);
            for collection in status
                .collections
                .iter()
                .filter(|own| own.key.is_some() && own.balanced && only.is_none_or(|only| own.ns == only))
            {
                let reply: Document =
                    self.remote.admin(doc! { "balancerCollectionStatus": &collection.ns }).await?;
                if let Some(line) = collection.direct_use().filter(|line| told.insert(line.clone())) {
                    bar.suspend(|| eprintln!("{}", printable(&line)));
                }
                is_balanced &= reply.get_bool("balancerCompliant")?;
            }
            if is_balanced {
                return Ok(());
            }
            ensure!(
                status.balancer.on,
                "the balancer is stopped, so nothing will move; run `shardgate balancer start`"
            );
            if !bar.is_hidden() {
                count_down(&bar, self.left_to_copy(doc! { "balancerStart": 1 }, only).await?);
                bar.set_message(if status.balancer.in_window { "" } else { "waiting for the window" });
            }
            sleep(POLL).await;
        }
    }

    /// The chunks of a pass change their owners only at its end, so what it has copied is taken off.
    async fn left_to_copy(&self, command: Document, only: Option<&str>) -> Result<u64> {
        let mut passes = doc! { "currentOp": 1, "shard": "config", "command.byBalancer": true };
        passes.extend(only.map(|ns| ("ns".to_owned(), ns.into())));
        let copied =
            self.remote.admin::<Operations>(passes).await?.inprog.iter().map(|job| job.bytes_copied).sum();
        Ok(self.flows(command).await?.total(only).saturating_sub(copied))
    }

    pub fn conclude(&self, outcome: &str) -> Result<ExitCode> {
        if self.is_json {
            print_json(&doc! { "ok": true, "message": outcome })?
        } else {
            say(printable(outcome))?
        }
        Ok(ExitCode::SUCCESS)
    }

    async fn flows(&self, mut command: Document) -> Result<Preview> {
        // This fails unless the server is a proxy. Any other server might ignore `dryRun`, and run the
        // command.
        Status::read(&self.remote).await?;
        command.insert("dryRun", true);
        self.remote.admin(command).await
    }
}

impl Preview {
    fn total(&self, only: Option<&str>) -> u64 {
        self.moves.iter().filter(|flow| only.is_none_or(|only| flow.ns == only)).map(|flow| flow.bytes).sum()
    }
}

/// A bar on stderr that shows only on a terminal, and goes away when dropped.
pub fn bytes_bar(what: &str) -> Result<ProgressBar> {
    let template = "{spinner:.green} {prefix} {bar:24.green/dim} {bytes}/{total_bytes}  {bytes_per_sec}  {eta} left  {msg}";
    let style = ProgressStyle::with_template(template)?.progress_chars("━╸─");
    let bar = ProgressBar::new(0)
        .with_style(style)
        .with_prefix(printable(what))
        .with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(100));
    Ok(bar)
}

/// Advances a bar for work of which only the remainder is known. The largest remainder seen is its length.
pub fn count_down(bar: &ProgressBar, left: u64) {
    let length = bar.length().unwrap_or(0).max(left);
    bar.set_length(length);
    bar.set_position(length - left);
}
