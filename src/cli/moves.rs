//! `shardgate moves`.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use bson::oid::ObjectId;
use bson::{Document, doc};
use serde::{Deserialize, Serialize, Serializer};

use super::remote::{self, Remote, print_json, printable, say, table};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    remote: remote::Args,
    /// Cancel this move, unless it has committed; its chunk stays where it is
    #[arg(long, value_name = "ID", value_parser = id)]
    cancel: Option<ObjectId>,
    /// Let this blocked delete go on; what was written to its range around the proxy is saved first
    #[arg(long, value_name = "ID", value_parser = id, conflicts_with = "cancel")]
    resume_delete: Option<ObjectId>,
    /// Move and reshard this collection even while clients use it on a shard itself
    #[arg(long, value_name = "NS", conflicts_with_all = ["cancel", "resume_delete"])]
    allow_direct_clients: Option<String>,
    /// Undo --allow-direct-clients
    #[arg(long, value_name = "NS", conflicts_with_all = ["cancel", "resume_delete", "allow_direct_clients"])]
    await_direct_clients: Option<String>,
}

#[derive(Deserialize, Serialize)]
struct Listing {
    moves: Vec<Move>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Move {
    #[serde(serialize_with = "as_hex")]
    id: ObjectId,
    ns: String,
    min: Document,
    max: Document,
    from: Option<String>,
    to: Option<String>,
    /// The other ranges that move in the same pass.
    #[serde(default)]
    other_ranges: Vec<Range>,
    state: String,
    #[serde(default)]
    cancelled: bool,
    problem: Option<String>,
    waits_for: Option<String>,
    #[serde(default)]
    held_up_by: Vec<Obstacle>,
}

#[derive(Deserialize, Serialize)]
struct Range {
    min: Document,
    max: Document,
    to: String,
}

/// A cursor, a transaction or a proxy that a move or a range deletion waits for.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Obstacle {
    kind: String,
    id: Option<String>,
    ns: Option<String>,
    proxy: Option<String>,
    client: Option<String>,
    app_name: Option<String>,
    user: Option<String>,
    age_seconds: Option<i64>,
    idle_seconds: Option<i64>,
    cure: String,
}

#[derive(Deserialize, Serialize)]
struct Cancelled {
    cancelled: bool,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let remote = Remote::new(&args.remote).await?;
    if let Some(id) = args.cancel {
        let reply: Cancelled = remote.admin(doc! { "cancelMove": id }).await?;
        if args.remote.json {
            print_json(&reply)?;
        }
        ensure!(reply.cancelled, "the move {id} was not cancelled: it committed or failed first");
        if !args.remote.json {
            say(format!("Cancelled the move {id}. Its chunk stays where it is."))?;
        }
    } else if let Some(id) = args.resume_delete {
        remote.admin::<Document>(doc! { "resumeDelete": id }).await?;
        if args.remote.json {
            print_json(&doc! { "resumed": true })?;
        } else {
            say(format!("The delete {id} goes on. `shardgate status` counts the documents that it saves."))?;
        }
    } else if let Some(name) = args.allow_direct_clients.as_ref().or(args.await_direct_clients.as_ref()) {
        let allows = args.allow_direct_clients.is_some();
        remote
            .admin::<Document>(doc! { "setAllowDirectClients": name, "allowDirectClients": allows })
            .await?;
        if args.remote.json {
            print_json(&doc! { "allowDirectClients": allows })?;
        } else {
            let verb = if allows { "no longer wait" } else { "wait" };
            say(printable(&format!("The moves of {name} {verb} for its direct clients.")))?;
        }
    } else {
        let listing: Listing = remote.admin(doc! { "listMoves": 1 }).await?;
        if args.remote.json { print_json(&listing)? } else { say(listing.text())? }
    }
    Ok(ExitCode::SUCCESS)
}

impl Listing {
    fn text(&self) -> String {
        if self.moves.is_empty() {
            return "No chunk is moving, and no copy is left to delete.".to_owned();
        }
        let (mut rows, mut notes) = (Vec::new(), String::new());
        for Move {
            id,
            ns,
            min,
            max,
            from,
            to,
            other_ranges,
            state,
            cancelled,
            problem,
            waits_for,
            held_up_by,
        } in &self.moves
        {
            let state = if *cancelled { format!("{state}, cancelled") } else { state.clone() };
            let [from, to] = [from, to].map(|shard| shard.clone().unwrap_or_default());
            rows.push([id.to_hex(), ns.clone(), min.to_string(), max.to_string(), from, to, state]);
            for Range { min, max, to } in other_ranges {
                rows.push(["", "", &min.to_string(), &max.to_string(), "", to, ""].map(str::to_owned));
            }
            notes.extend(problem.iter().map(|problem| format!("\n{id}: {}", printable(problem))));
            notes.extend(waits_for.iter().map(|cause| format!("\n{id} waits for {}.", printable(cause))));
            notes.extend(held_up_by.iter().map(Obstacle::text));
        }
        format!("{}{notes}", table(["Id", "Collection", "Min", "Max", "From", "To", "State"], rows))
    }
}

impl Obstacle {
    fn text(&self) -> String {
        let seconds = |count: Option<i64>| count.map(|count| format!("{count} s"));
        let facts = [
            ("id", self.id.clone()),
            ("on", self.ns.clone()),
            ("open for", seconds(self.age_seconds)),
            ("idle for", seconds(self.idle_seconds)),
            ("client", self.client.clone()),
            ("appName", self.app_name.clone()),
            ("user", self.user.clone()),
            (if self.kind == "proxy" { "appName" } else { "proxy" }, self.proxy.clone()),
        ];
        let facts: Vec<_> =
            facts.into_iter().filter_map(|(name, value)| Some(format!("{name} {}", value?))).collect();
        format!(
            "\n  {}\n    {}",
            printable(&format!("A {}: {}", self.kind, facts.join(", "))),
            printable(&self.cure)
        )
    }
}

fn id(text: &str) -> Result<ObjectId, &'static str> {
    ObjectId::parse_str(text).map_err(|_| "expected an id of 24 hex digits, as `shardgate moves` lists them")
}

fn as_hex<S: Serializer>(id: &ObjectId, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&id.to_hex())
}
