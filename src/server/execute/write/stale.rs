//! Keeps a stale orphan from causing a false duplicate key error.
//!
//! During a move, a shard holds copies of documents that may since have been deleted at their owner. A client
//! that reuses such an `_id` under a key of this shard must not be told that it exists.

use std::collections::BTreeSet;

use super::sender::{Sender, identity, owner_of_copy};
use super::unique;
use crate::cluster::backend::ControlSession;
use crate::cluster::jobs::range_deletion::save_if_written;
use crate::cluster::session::{Caller, Purpose};
use crate::core::command::{Command, generic};
use crate::core::error::{Code, Error, Result};
use crate::core::plan::unique::is_of_id;
use crate::core::routing::ShardId;
use crate::core::wire::{Doc, DocBuf, List, ValueBuf};

const LOOKUP_IDS_MAX: usize = 1000;

/// Sends one statement, again if a stale copy was in its way.
pub async fn send_one(
    sender: &Sender<'_>,
    shard: ShardId,
    index: usize,
    statement: Doc<'_>,
) -> Result<DocBuf> {
    let result = unique::send(sender, shard, &[(index, statement)]).await;
    let reply = result.clone().unwrap_or_else(|error| error.to_reply());
    let error = reply.doc().array("writeErrors").docs().next().unwrap_or(reply.doc());
    if sender.caller.transaction.is_some() {
        return check_in_transaction(sender, shard, error).await.and(result);
    }
    if clear(sender, shard, error).await {
        unique::send(sender, shard, &[(index, statement)]).await
    } else {
        result
    }
}

/// Takes the errors that stale copies caused out of a batch's reply, and gives the positions of
/// their statements, which may now run again.
pub async fn clear_for_batch(sender: &Sender<'_>, shard: ShardId, result: &mut Result<DocBuf>) -> Vec<usize> {
    let Ok(reply) = result else { return Vec::new() };
    if sender.caller.transaction.is_some() {
        let first = reply.doc().array("writeErrors").docs().next().unwrap_or(Doc::EMPTY);
        if let Err(error) = check_in_transaction(sender, shard, first).await {
            *result = Err(error);
        }
        return Vec::new();
    }
    let (mut again, mut kept) = (Vec::new(), List::new());
    let errors = reply.doc().array("writeErrors").docs();
    let ids: Vec<_> = errors.clone().filter_map(|error| clashing_id(sender, shard, error)).collect();
    let own = true_duplicates(sender, shard, &ids).await;
    for error in errors {
        let is_own = clashing_id(sender, shard, error).is_some_and(|id| own.contains(&id));
        match error.int("index") {
            Some(index) if !is_own && clear(sender, shard, error).await => again.push(index as usize),
            _ => kept.push(error),
        }
    }
    if !again.is_empty() {
        *reply = reply.doc().with("writeErrors", Some(kept).filter(|kept| !kept.is_empty()));
    }
    again
}

/// Deletes the document that `error` clashed with if it is a stale orphan. Returns whether to send again.
async fn clear(sender: &Sender<'_>, shard: ShardId, error: Doc<'_>) -> bool {
    match clashing_id(sender, shard, error) {
        // If this fails, the client gets the original duplicate key error.
        Some(id) => delete_if_stale(sender, shard, id).await.unwrap_or(false),
        None => false,
    }
}

/// In a transaction the error has already aborted the shard's part, so all of it must start again. If the
/// transaction itself has deleted the document, the copy isn't stale yet, and stays until the move has ended.
async fn check_in_transaction(sender: &Sender<'_>, shard: ShardId, error: Doc<'_>) -> Result<()> {
    let Some(id) = clashing_id(sender, shard, error) else { return Ok(()) };
    let body = sender.caller.command.body.without(&generic::TRANSACTION).finish();
    let command = Command {
        body: body.doc(),
        txn_number: None,
        in_transaction: false,
        starts_transaction: false,
        read_concern: None,
        ..*sender.caller.command
    };
    let caller = Caller { command: &command, transaction: None, ..*sender.caller };
    let (outside, ids) = (Sender::new(&caller, sender.plan)?, std::slice::from_ref(&id));
    let copy = find(&outside, shard, ids, "local").await.unwrap_or_default().pop();
    let Some(owner) = copy.and_then(|copy| owner_of_copy(sender, shard, copy.doc())) else { return Ok(()) };
    if !find(sender, owner, ids, "local").await.is_ok_and(|found| found.is_empty()) {
        return Ok(());
    }
    clear(&outside, shard, error).await;
    let cause =
        "a move has left a copy of a deleted document with this _id on the shard that would be written";
    Err(Error::new(
        Code::NO_SUCH_TRANSACTION,
        format!("{cause}; start the transaction again, or after the move"),
    ))
}

/// The `_id` in a duplicate key error that an orphan may have caused.
fn clashing_id(sender: &Sender, shard: ShardId, error: Doc) -> Option<ValueBuf> {
    let is_duplicate = error.int("code") == Some(Code::DUPLICATE_KEY.0.into());
    let may_be_copy = sender.plan.collection.has_orphans_on(shard);
    let key = error.doc("keyValue").filter(|_| is_of_id(error));
    Some(key.filter(|_| is_duplicate && may_be_copy)?.get("_id")?.to_buf())
}

/// Those of `ids` that are the shard's own documents. They are read in bulk, since a repeated import has
/// many.
async fn true_duplicates(sender: &Sender<'_>, shard: ShardId, ids: &[ValueBuf]) -> BTreeSet<ValueBuf> {
    let mut own = BTreeSet::new();
    for ids in ids.chunks(LOOKUP_IDS_MAX) {
        let found = find(sender, shard, ids, "local").await.unwrap_or_default();
        let found = found.iter().filter(|found| owner_of_copy(sender, shard, found.doc()).is_none());
        own.extend(found.filter_map(|found| Some(found.doc().get("_id")?.to_buf())));
    }
    own
}

async fn delete_if_stale(sender: &Sender<'_>, shard: ShardId, id: ValueBuf) -> Result<bool> {
    let (caller, id) = (sender.caller, &[id]);
    // The range deletion or the mover may have deleted it just now. But under a collation the error gives no
    // `_id` that can be found.
    let Some(copy) = find(sender, shard, id, "local").await?.pop() else {
        return Ok(sender.plan.collection.record.default_collation.is_none());
    };
    let Some(owner) = owner_of_copy(sender, shard, copy.doc()) else { return Ok(false) };
    // A delete that could yet be rolled back would never reach the mover, which would miss the copy.
    let is_gone = async || find(sender, owner, id, "linearizable").await.map(|found| found.is_empty());
    if !is_gone().await? {
        return Ok(false);
    }
    // The `_id` may be back at its owner, and copied afresh. So ask again while the copy is locked.
    let mut session = ControlSession::new(caller.cluster.backend(shard)?);
    let deletes = list![raw! { "q" => identity(sender, copy.doc(), true), "limit" => 1 }];
    let delete = raw! { "delete" => caller.command.subject, "deletes" => deletes };
    match session.run(caller.command.database, delete, &[]).await {
        // The mover or the range deletion is writing it, and the statement will wait for them.
        Err(error) if error.is(Code::WRITE_CONFLICT) => return Ok(true),
        result => drop(result?),
    }
    if !is_gone().await? {
        session.abort().await;
        return Ok(false);
    }
    save_if_written(caller.cluster, &sender.plan.collection, shard, &[copy]).await?;
    session.commit().await.and(Ok(true))
}

/// Reads the `_id` and shard key of the documents with these `ids`, as many as fit one reply.
async fn find(sender: &Sender<'_>, shard: ShardId, ids: &[ValueBuf], level: &str) -> Result<Vec<DocBuf>> {
    let (caller, pattern) = (sender.caller, &sender.plan.collection.pattern);
    let find = raw! {
        "find" => caller.command.subject, "filter" => raw! { "_id" => raw! { "$in" => ids.iter().collect::<List>() } },
        "projection" => pattern.projection(), "batchSize" => ids.len() as i64, "singleBatch" => true,
        "readConcern" => raw! { "level" => level },
    };
    // This uses the proxy's account, since the user may only be allowed to insert. The user sees none of it.
    let reply =
        caller.elevated().ask(shard, caller.command.derive(find).finish().doc(), Purpose::Look).await?;
    Ok(reply.doc().cursor_batch().docs().map(|found| reply.share(found)).collect())
}
