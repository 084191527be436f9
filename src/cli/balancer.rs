//! `shardgate balancer`.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use bson::{Document, doc};

use super::remote::{Remote, print_json, say};
use super::status::Status;
use super::work::{self, Work};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[arg(value_enum, default_value = "status")]
    action: Action,
    /// Set the size at which chunks split, in MB
    #[arg(long, value_name = "MB", value_parser = clap::value_parser!(i32).range(1..=1024))]
    chunk_size: Option<i32>,
    /// Let chunks move only at these local times, as 23:00-06:00; `always` lifts that
    #[arg(long, value_name = "FROM-TO", value_parser = window)]
    window: Option<Document>,
    /// Limit all copying to so many MB a second; 0 lifts that
    #[arg(long, value_name = "MB", value_parser = rate)]
    max_rate: Option<f64>,
    /// Balance this collection by its load too
    #[arg(long, value_name = "NS")]
    by_load: Option<String>,
    /// Balance this collection by its size alone again
    #[arg(long, value_name = "NS", conflicts_with = "by_load")]
    by_size: Option<String>,
    #[command(flatten)]
    work: work::Args,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Action {
    Status,
    Start,
    /// Roll back its moves, and start no more
    Stop,
    /// Wait until every collection is balanced
    Wait,
}

impl Args {
    pub async fn run(self) -> Result<ExitCode> {
        let work = Work::new(&self.work).await?;
        let (changes, collection) = (self.changes(), self.by_load.as_ref().or(self.by_size.as_ref()));
        if work.is_dry_run {
            ensure!(
                changes.is_empty() && collection.is_none() && self.action != Action::Stop,
                "--dry-run shows what the balancer would move as it is set now; leave the rest out"
            );
            return work.preview(doc! { "balancerStart": 1 }).await;
        }
        // This fails unless the server is a proxy. Any other server would accept the writes to
        // `config.settings`.
        Status::read(&work.remote).await?;
        if let Some(name) = collection {
            work.remote
                .admin::<Document>(
                    doc! { "configureCollectionBalancing": name, "balanceByLoad": self.by_load.is_some() },
                )
                .await?;
        }
        for (id, update) in changes {
            set(&work.remote, id, update).await?;
        }
        match self.action {
            Action::Status => {}
            Action::Start => drop(work.remote.admin::<Document>(doc! { "balancerStart": 1 }).await?),
            Action::Stop => drop(work.remote.admin::<Document>(doc! { "balancerStop": 1 }).await?),
            Action::Wait => work.await_balance(None).await?,
        }
        let status = Status::read(&work.remote).await?;
        if work.is_json {
            print_json(&status.balancer)?
        } else {
            say(status.balancing())?
        }
        Ok(ExitCode::SUCCESS)
    }

    fn changes(&self) -> Vec<(&'static str, Document)> {
        let window = self.window.as_ref().map(|window| match window.is_empty() {
            true => ("balancer", doc! { "$unset": { "activeWindow": 1 } }),
            false => ("balancer", doc! { "$set": { "activeWindow": window } }),
        });
        let size = self.chunk_size.map(|size| ("chunksize", doc! { "$set": { "value": size } }));
        let rate = self
            .max_rate
            .map(|rate| ("balancer", doc! { "$set": { "maxBytesPerSecond": rate * f64::from(1 << 20) } }));
        window.into_iter().chain(size).chain(rate).collect()
    }
}

async fn set(remote: &Remote, id: &str, update: Document) -> Result<()> {
    let command =
        doc! { "findAndModify": "settings", "query": { "_id": id }, "update": update, "upsert": true };
    remote.run::<Document>("config", command).await.map(drop)
}

fn window(text: &str) -> Result<Document, &'static str> {
    let time = |text: &str| {
        chrono::NaiveTime::parse_from_str(text.trim(), "%H:%M")
            .ok()
            .map(|time| time.format("%H:%M").to_string())
    };
    match text.split_once('-').and_then(|(start, stop)| time(start).zip(time(stop))) {
        Some((start, stop)) if start != stop => Ok(doc! { "start": start, "stop": stop }),
        None if text == "always" => Ok(Document::new()),
        _ => Err("expected two different times, like 23:00-06:00, or `always`"),
    }
}

fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|rate: &f64| rate.is_finite() && *rate >= 0.0)
        .ok_or("expected a number of MB, like 20 or 0.5")
}
