//! `shardgate add-shard`, `remove-shard` and `move-catalog`.

use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use bson::{Document, doc};
use serde::Deserialize;
use tokio::time::sleep;

use super::remote::{self, Remote, printable};
use super::status::Status;
use super::work::{self, POLL, Work, bytes_bar, count_down};

const BEFORE_STOPPING: &str = "Before you switch a replica set off, take it out of each proxy's `backend` and `catalog`; that needs no restart.";

#[derive(Debug, clap::Args)]
pub struct Add {
    /// The replica set, as NAME/HOST:PORT, with more members after commas
    seed: String,
    /// The shard's name [default: the set's]
    #[arg(long)]
    name: Option<String>,
    /// Wait until the balancer has given it its share
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    work: work::Args,
}

#[derive(Debug, clap::Args)]
#[command(
    after_help = "After Ctrl-C the shard goes on draining. Run the command again to finish, or with --cancel. For a shard \
                  that is gone for good, see `shardgate recover --lost-shard`."
)]
pub struct Remove {
    shard: String,
    /// Where its unsharded data goes [default: the oldest shard that stays]
    #[arg(long, value_name = "SHARD")]
    to: Option<String>,
    /// Stop draining it; what has moved stays moved
    #[arg(long, conflicts_with_all = ["to", "dry_run"])]
    cancel: bool,
    #[command(flatten)]
    work: work::Args,
}

#[derive(Debug, clap::Args)]
pub struct MoveCatalog {
    /// A shard's name, or a replica set as NAME/HOST:PORT
    to: String,
    #[command(flatten)]
    remote: remote::Args,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Draining {
    state: String,
    #[serde(default)]
    dbs_to_move: Vec<String>,
    #[serde(default)]
    collections_to_move: Vec<String>,
    #[serde(default)]
    remaining: Document,
    note: Option<String>,
}

impl Add {
    pub async fn run(self) -> Result<ExitCode> {
        let (work, command) =
            (Work::new(&self.work).await?, doc! { "addShard": &self.seed, "name": &self.name });
        if work.is_dry_run {
            return work.preview(command).await;
        }
        let reply: Document = work.remote.admin(command).await?;
        if self.wait {
            work.await_balance(None).await?;
        }
        let added = format!("Added the shard {}.", reply.get_str("shardAdded")?);
        let mut outcome = reply.get_str("note").map_or(added, printable);
        for (field, what) in [("replacedUsers", "users"), ("replacedRoles", "roles")] {
            if let Ok(names) = reply.get_array(field) {
                let names = Vec::from_iter(names.iter().filter_map(|name| name.as_str())).join(", ");
                outcome += &format!(" These {what} of its own were replaced by the cluster's: {names}.");
            }
        }
        work.conclude(&outcome)
    }
}

impl Remove {
    pub async fn run(self) -> Result<ExitCode> {
        let (work, shard) = (Work::new(&self.work).await?, &self.shard);
        if self.cancel {
            work.remote.admin::<Document>(doc! { "stopShardDraining": shard }).await?;
            return work.conclude(&format!("{shard} stays, and takes data again."));
        }
        let status = Status::read(&work.remote).await?;
        let staying = status.shards.into_iter().find(|other| other.name != *shard && !other.draining);
        let to = self
            .to
            .or(staying.map(|other| other.name))
            .with_context(|| format!("{shard} is the last shard; add another first"))?;
        if to == *shard {
            bail!("--to names the shard that is to leave; choose another");
        }
        if work.is_dry_run {
            return work.preview(doc! { "removeShard": shard, "to": to }).await;
        }
        // A dry run first reports anything that can't be moved, before any data has moved.
        work.remote.admin::<Document>(doc! { "removeShard": shard, "to": &to, "dryRun": true }).await?;
        drain(&work, shard, &to).await?;
        let (mut outcome, catalog) = (
            format!("Removed the shard {shard}. All its data is on the others."),
            Status::read(&work.remote).await?.catalog,
        );
        if catalog != status.catalog {
            outcome += &format!(" The catalog is now on {catalog}.");
        }
        work.conclude(&format!("{outcome} {BEFORE_STOPPING}"))
    }
}

impl MoveCatalog {
    pub async fn run(self) -> Result<ExitCode> {
        let work =
            Work { remote: Remote::new(&self.remote).await?, is_dry_run: false, is_json: self.remote.json };
        work.follow(doc! { "moveCatalog": &self.to }, "_shardgate").await?;
        work.conclude(&format!(
            "The catalog is on {}. {BEFORE_STOPPING}",
            Status::read(&work.remote).await?.catalog
        ))
    }
}

async fn drain(work: &Work, shard: &str, to: &str) -> Result<()> {
    let (bar, mut shown) = (bytes_bar(shard)?, None);
    let mut report: Draining = work.remote.admin(doc! { "removeShard": shard }).await?;
    loop {
        match report.state.as_str() {
            "completed" => return Ok(()),
            "drainingComplete" => {
                return work.remote.admin::<Document>(doc! { "commitShardRemoval": shard }).await.map(drop);
            }
            _ => {}
        }
        let (status, chunks) =
            (Status::read(&work.remote).await?, report.remaining.get_i64("chunks").unwrap_or(0));
        if chunks > 0 && !status.balancer.on {
            bail!(
                "{shard} is draining, but the balancer is stopped; run `shardgate balancer start`, and then this again"
            );
        }
        count_down(&bar, status.bytes_on(shard));
        bar.set_message(format!("{chunks} chunks left"));
        if let Some(database) = report.dbs_to_move.first() {
            bar.finish_and_clear();
            work.follow(doc! { "movePrimary": database, "to": to }, database).await?;
            bar.reset();
        } else if let Some(collection) = report.collections_to_move.first() {
            bar.finish_and_clear();
            work.follow(doc! { "moveCollection": collection, "toShard": to }, collection).await?;
            bar.reset();
        } else {
            if let Some(note) = report.note.filter(|note| shown.replace(note.clone()).as_ref() != Some(note))
            {
                bar.suspend(|| eprintln!("note: {}", printable(&note)));
            }
            sleep(POLL).await;
        }
        // Unlike removeShard, this doesn't start again what somebody has cancelled.
        report = work.remote.admin(doc! { "shardDrainingStatus": shard }).await?;
    }
}
