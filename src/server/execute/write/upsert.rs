//! An upsert that matches nothing, and whose new key we can't tell: a shard builds the document in
//! a transaction that is then aborted, and exactly that document goes to its owner.

use std::time::Duration;

use super::sender::{Sender, nothing};
use crate::cluster::backend::ControlSession;
use crate::cluster::context::SCRATCH;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{OWN_DATABASE, ShardId};
use crate::core::wire::{Doc, DocBuf};
use crate::server::authorization::Rules;

/// The most trial upserts at once on a shard. Each keeps one of mongod's write tickets, of which there may be
/// just four, and a lease's renewal needs one too.
const TRIALS_MAX: usize = 3;
const TRIALS_OF_COLLECTION_MAX: usize = 2;

pub async fn build(sender: &Sender<'_>, statement: Doc<'_>, shard: ShardId) -> Result<DocBuf> {
    let shard = sender.caller.cluster.shard(shard)?;
    let backend = shard.with_workspace().await?.clone();
    let kind = sender.plan.kind;
    let default_collation = sender.plan.collection.record.default_collation.as_ref().map(DocBuf::doc);
    let command = raw! {
        "findAndModify" => SCRATCH, "upsert" => true, "new" => true,
        "query" => statement.get(kind.filter_field()), "update" => statement.get(kind.update_field()),
        "arrayFilters" => statement.get("arrayFilters"), "let" => sender.caller.command.body.get("let"),
        "collation" => statement.doc("collation").or(default_collation),
        // `notablescan` refuses to scan even an empty collection.
        "hint" => "_id_",
    };
    // The client's expressions are about to run under the proxy's account.
    if let Some(user) = sender.caller.user {
        let rules = Rules { user, privileges: &user.privileges.load(), command: sender.caller.command };
        rules.on("update insert", sender.plan.collection.namespace())?;
    }
    if sender.caller.user.is_some() && command.doc().mentions("$$USER_ROLES") {
        return Err(Error::unsupported(
            "an upsert that uses $$USER_ROLES must name the whole shard key in its filter",
        ));
    }
    let mut session = ControlSession::new(backend).for_request(sender.caller.command);
    let building = async {
        let of_collection =
            shard.trials.of(sender.plan.collection.namespace().as_str(), TRIALS_OF_COLLECTION_MAX);
        let of_shard = shard.trials.of((), TRIALS_MAX);
        let _turn = (of_collection.acquire().await, of_shard.acquire().await);
        try_out(&mut session, command).await
    };
    let reply = sender.caller.in_time(building).await.map_err(|error| error.without_labels())?;
    session.abort().await;
    reply
        .doc()
        .doc("value")
        .map(|document| reply.share(document))
        .ok_or_else(|| Error::internal("an upsert built nothing"))
}

async fn try_out(session: &mut ControlSession, command: DocBuf) -> Result<DocBuf> {
    // Another upsert of the same `_id` may be trying out its own.
    let mut tries = 0;
    loop {
        match session.run(OWN_DATABASE, command.clone(), &[]).await {
            Err(error) if is_worth_repeating(&error) && tries < 100 => tries += 1,
            result => return result,
        }
        tokio::time::sleep(Duration::from_millis(rand::random_range(1..=tries))).await;
    }
}

/// A wait for a connection or a primary has already timed out, and a shed request has already been retried,
/// so neither is repeated.
fn is_worth_repeating(error: &Error) -> bool {
    error.is_transient() && !error.is_shed() && (error.is_from_shard() || error.is(Code::HOST_UNREACHABLE))
}

/// The statement, turned into one that inserts exactly `document` and answers as an upsert does.
pub fn insertion(sender: &Sender, statement: Doc, document: &DocBuf) -> DocBuf {
    let kind = sender.plan.kind;
    let statement = statement
        .without(&["arrayFilters", "hint", "sort", "c"])
        .finish()
        .doc()
        .with(kind.filter_field(), nothing());
    statement
        .doc()
        .with(kind.update_field(), list![raw! { "$replaceWith" => raw! { "$literal" => document } }])
}
