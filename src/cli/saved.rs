//! `shardgate saved`.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use bson::{Bson, Document, doc};
use serde::{Deserialize, Serialize};

use super::check::{comment, counted};
use super::remote::{self, Remote, print_json, say};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A database, or database.collection; by default all
    #[arg(value_name = "NS")]
    namespace: Option<String>,
    #[command(flatten)]
    remote: remote::Args,
    /// Delete these saved documents for good
    #[arg(long, value_name = "ID", num_args = 1..)]
    discard: Vec<String>,
}

#[derive(Default, Deserialize, Serialize)]
struct Page {
    saved: Vec<Saved>,
}

#[derive(Deserialize, Serialize)]
struct Saved {
    id: String,
    ns: String,
    shard: String,
    origin: String,
    at: bson::DateTime,
    document: Document,
    #[serde(skip_serializing_if = "Option::is_none")]
    explanation: Option<String>,
}

#[derive(Deserialize, Serialize)]
struct Discarded {
    discarded: u64,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let remote = Remote::new(&args.remote).await?;
    let scope = args.namespace.as_deref().map_or(Bson::Int32(1), Bson::from);
    if args.discard.is_empty() {
        return list(&remote, scope, args.remote.json).await.and(Ok(ExitCode::SUCCESS));
    }
    let reply: Discarded =
        remote.admin(doc! { "discardSavedDocuments": scope, "ids": &args.discard }).await?;
    if args.remote.json {
        print_json(&reply)?;
    } else {
        say(format!("Discarded {}.", counted(reply.discarded, "saved document")))?;
    }
    ensure!(
        reply.discarded == args.discard.len() as u64,
        "not every id names a saved document; take them from `shardgate saved`"
    );
    Ok(ExitCode::SUCCESS)
}

async fn list(remote: &Remote, scope: Bson, is_json: bool) -> Result<()> {
    let (mut after, mut count, mut all) = (String::new(), 0, Page::default());
    loop {
        let page: Page = remote.admin(doc! { "listSavedDocuments": &scope, "after": &after }).await?;
        let Some(last) = page.saved.last() else { break };
        (after, count) = (last.id.clone(), count + page.saved.len() as u64);
        if is_json {
            all.saved.extend(page.saved);
        } else {
            page.saved.iter().try_for_each(Saved::print)?;
        }
    }
    if is_json { print_json(&all) } else { say(comment(&format!("{}.", counted(count, "saved document")))) }
}

impl Saved {
    /// The document is written as mongosh reads it, with its exact types.
    fn print(&self) -> Result<()> {
        let Saved { id, ns, shard, origin, at, document, explanation } = self;
        say(comment(&format!("{id}: {ns}, from {shard}, {origin}, saved at {at}")))?;
        explanation.iter().try_for_each(|text| say(comment(text)))?;
        say(shardgate::shell_literal(document).unwrap_or_else(|| comment(&document.to_string())))
    }
}
