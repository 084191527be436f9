//! `shardgate shard`, `unshard`, `reshard`, `colocate` and `move`.

use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use bson::{Bson, Document, doc};

use super::remote::{Remote, printable};
use super::status::Status;
use super::values;
use super::work::{self, Work};

const GOES_ON: &str = "After Ctrl-C the job goes on, and `shardgate status` shows it.";

#[derive(Debug, clap::Args)]
pub struct Shard {
    /// The collection, as DATABASE.COLLECTION
    namespace: String,
    /// The shard key, as region:1,device:hashed or as a document
    #[arg(long, value_parser = values::key)]
    key: Document,
    /// Make the key unique
    #[arg(long)]
    unique: bool,
    /// Whether _id stays unique across shards [default: the leader's unique_ids]
    #[arg(long, value_name = "BOOL")]
    unique_ids: Option<bool>,
    /// How many chunks a hashed key starts with
    #[arg(long, value_name = "N")]
    chunks: Option<u32>,
    /// Keep it on the same shards as this collection, whose key has the same values
    #[arg(long, value_name = "COLLECTION", conflicts_with = "chunks")]
    with: Option<String>,
    /// Wait until the balancer has spread it
    #[arg(long)]
    wait: bool,
    /// Go on even if the collection's name or a field of the key looks misspelt
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    work: work::Args,
}

#[derive(Debug, clap::Args)]
#[command(after_help = GOES_ON)]
pub struct Unshard {
    /// The collection, as DATABASE.COLLECTION
    namespace: String,
    /// Where it goes [default: its database's primary shard]
    #[arg(long, value_name = "SHARD")]
    to: Option<String>,
    /// Stop the unsharding that is under way
    #[arg(long, conflicts_with_all = ["to", "dry_run"])]
    abort: bool,
    #[command(flatten)]
    work: work::Args,
}

#[derive(Debug, clap::Args)]
#[command(after_help = GOES_ON)]
pub struct Reshard {
    /// The collection, as DATABASE.COLLECTION
    namespace: String,
    /// The new key, as region:1,device:hashed or as a document
    #[arg(long, value_parser = values::key, required_unless_present = "ending")]
    key: Option<Document>,
    /// How many chunks it starts with [default: one for each shard]
    #[arg(long, value_name = "N")]
    chunks: Option<u32>,
    /// Its zones under the new key, as in '[{zone: "eu", min: {site: "a"}, max: {site: "f"}}]'; '[]' for none
    #[arg(long, value_name = "ARRAY", value_parser = values::value)]
    zones: Option<Bson>,
    /// Keep it on the same shards as this collection, whose key has the same values
    #[arg(long, value_name = "COLLECTION", conflicts_with_all = ["chunks", "zones"])]
    with: Option<String>,
    /// Go on even if the key is the same, or has a field that no document has
    #[arg(long)]
    force: bool,
    /// Keep the old layout current after the swap, until --undo or --release
    #[arg(long, conflicts_with = "with")]
    keep_old: bool,
    #[command(flatten)]
    ending: Ending,
    #[command(flatten)]
    work: work::Args,
}

/// The ways to end a resharding, or the keeping of its old layout.
#[derive(Debug, clap::Args)]
#[group(id = "ending", multiple = false)]
#[group(conflicts_with_all = ["key", "chunks", "zones", "with", "force", "keep_old", "dry_run"])]
struct Ending {
    /// Stop the resharding that is under way
    #[arg(long)]
    abort: bool,
    /// Go back to the old layout that --keep-old has kept
    #[arg(long)]
    undo: bool,
    /// Drop the old layout that --keep-old has kept
    #[arg(long)]
    release: bool,
}

#[derive(Debug, clap::Args)]
#[command(after_help = GOES_ON)]
pub struct Colocate {
    /// The collection, as DATABASE.COLLECTION
    namespace: String,
    /// Join the group of this collection, whose key has the same values
    #[arg(long, value_name = "COLLECTION", required_unless_present = "leave")]
    with: Option<String>,
    /// Leave its group; no data moves
    #[arg(long, conflicts_with = "with")]
    leave: bool,
    #[command(flatten)]
    work: work::Args,
}

#[derive(Debug, clap::Args)]
#[command(after_help = GOES_ON)]
pub struct Move {
    /// DATABASE.COLLECTION, or a DATABASE to move its primary shard
    namespace: String,
    #[arg(long, value_name = "SHARD")]
    to: String,
    /// Move the chunk that has this key, as in '{device: 7}'
    #[arg(long, value_name = "DOCUMENT", value_parser = values::document)]
    find: Option<Document>,
    /// Move the chunk however large it is
    #[arg(long, requires = "find")]
    force_jumbo: bool,
    #[command(flatten)]
    work: work::Args,
}

impl Shard {
    pub async fn run(self) -> Result<ExitCode> {
        let (work, name) = (Work::new(&self.work).await?, &self.namespace);
        let command = doc! { "shardCollection": name, "key": &self.key, "unique": self.unique, "uniqueIds": self.unique_ids, "numInitialChunks": self.chunks.map(i64::from), "checkFields": !self.force, "colocateWith": beside(name, self.with.as_deref()) };
        if !self.force {
            check_name(&work.remote, name).await?;
        }
        super::direct::warn(&work.remote).await;
        if work.is_dry_run {
            return work.preview(command).await;
        }
        work.follow(command, name).await?;
        let mut outcome = format!("{name} is sharded by {}.", self.key);
        if self.wait {
            work.await_balance(Some(name)).await?;
            outcome.extend(Status::read(&work.remote).await?.why_unspread(name));
        }
        work.conclude(&outcome)
    }
}

impl Unshard {
    pub async fn run(self) -> Result<ExitCode> {
        let (work, name) = (Work::new(&self.work).await?, &self.namespace);
        if self.abort {
            return work
                .perform(doc! { "abortUnshardCollection": name }, name, format!("{name} stays sharded."))
                .await;
        }
        let mut command = doc! { "unshardCollection": name };
        command.extend(self.to.map(|to| ("toShard".to_owned(), to.into())));
        work.perform(command, name, format!("{name} is no longer sharded.")).await
    }
}

impl Reshard {
    pub async fn run(self) -> Result<ExitCode> {
        let (work, name) = (Work::new(&self.work).await?, &self.namespace);
        let Some(key) = self.key else {
            let (command, outcome) = match self.ending {
                Ending { undo: true, .. } => ("undoReshardCollection", "has its old key and chunks again"),
                Ending { release: true, .. } => {
                    ("releaseOldLayout", "keeps its key, and its old layout is released")
                }
                _ => ("abortReshardCollection", "keeps its key"),
            };
            return work.perform(doc! { command: name }, name, format!("{name} {outcome}.")).await;
        };
        let command = doc! {
            "reshardCollection": name, "key": &key, "numInitialChunks": self.chunks.map(i64::from), "forceRedistribution": self.force,
            "zones": self.zones, "colocateWith": beside(name, self.with.as_deref()), "keepOldLayout": self.keep_old,
        };
        let mut outcome = format!("{name} is sharded by {key}.");
        if self.keep_old {
            // An older proxy would ignore the option, and drop the old layout.
            ensure!(
                Status::read(&work.remote).await?.old_layouts.is_some(),
                "this proxy's release can't keep an old layout; upgrade every proxy first"
            );
            outcome +=
                &format!(" Its old layout is kept until `shardgate reshard {name} --undo` or `--release`.");
        }
        work.perform(command, name, outcome).await
    }
}

impl Colocate {
    pub async fn run(self) -> Result<ExitCode> {
        let (work, name, with) =
            (Work::new(&self.work).await?, &self.namespace, beside(&self.namespace, self.with.as_deref()));
        let outcome = with
            .as_ref()
            .map_or(format!("{name} is in no group."), |with| format!("{name} is co-located with {with}."));
        work.perform(doc! { "setColocation": name, "colocateWith": with }, name, outcome).await
    }
}

impl Move {
    pub async fn run(self) -> Result<ExitCode> {
        let (work, name, to) = (Work::new(&self.work).await?, &self.namespace, &self.to);
        let (command, what) = match self.find {
            Some(find) => (
                doc! { "moveChunk": name, "find": &find, "to": to, "forceJumbo": self.force_jumbo },
                format!("The chunk with {find}"),
            ),
            None if name.contains('.') => {
                let is_sharded = Status::read(&work.remote)
                    .await?
                    .collections
                    .iter()
                    .any(|own| own.ns == *name && own.key.is_some());
                ensure!(
                    !is_sharded,
                    "{name} is sharded; name a chunk with --find, or run `shardgate unshard` to move all of it"
                );
                (doc! { "moveCollection": name, "toShard": to }, name.clone())
            }
            None => (doc! { "movePrimary": name, "to": to }, format!("The database {name}")),
        };
        work.perform(command, name, format!("{what} is on {to}.")).await
    }
}

/// The namespace of a collection in the same database, which may be given without that database.
fn beside(namespace: &str, other: Option<&str>) -> Option<String> {
    let database = namespace.split('.').next().unwrap_or_default();
    other.map(|other| if other.contains('.') { other.to_owned() } else { format!("{database}.{other}") })
}

/// Refuses a name that looks misspelt. `shardCollection` creates a missing collection, so a typo would leave
/// the real one unsharded.
async fn check_name(remote: &Remote, namespace: &str) -> Result<()> {
    let Some((database, _)) = namespace.split_once('.') else { return Ok(()) };
    let (databases, mut names) = (remote.databases().await?, Vec::new());
    if let Some(database) = shardgate::closest(database, &databases) {
        names.extend(remote.collections(database).await?.iter().map(|name| format!("{database}.{name}")));
    }
    match shardgate::closest(namespace, &names) {
        Some(meant) if meant != namespace => bail!(printable(&format!(
            "{namespace} doesn't exist; did you mean {meant}? To create and shard {namespace}, add --force"
        ))),
        _ => Ok(()),
    }
}
