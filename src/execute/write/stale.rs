//! Keeps a stale foreign copy from posing as a duplicate.
//!
//! During a move, a shard holds copies of documents that may since have been deleted at their owner.
//! A client that reuses such an `_id` under a key of this shard must not be told that it exists.

use super::search::identity;
use super::sender::Sender;
use crate::error::{Code, Result, fully_succeeded};
use crate::routing::ShardId;
use crate::session::Purpose;
use crate::wire::{Doc, DocBuf, List};

/// Sends one statement, again if a stale copy was in its way.
pub async fn send_one(
    sender: &Sender<'_>,
    shard: ShardId,
    index: usize,
    statement: Doc<'_>,
) -> Result<DocBuf> {
    let result = sender.send(shard, &[(index, statement)]).await;
    let reply = result.clone().unwrap_or_else(|error| error.to_reply());
    let error = reply.doc().array("writeErrors").docs().next().unwrap_or(reply.doc());
    if clear(sender, shard, error).await { sender.send(shard, &[(index, statement)]).await } else { result }
}

/// Takes the errors that stale copies caused out of a batch's reply, and gives the positions of
/// their statements, which may now run again.
pub async fn clear_for_batch(sender: &Sender<'_>, shard: ShardId, result: &mut Result<DocBuf>) -> Vec<usize> {
    let Ok(reply) = result else { return Vec::new() };
    let (mut again, mut kept) = (Vec::new(), List::new());
    for error in reply.doc().array("writeErrors").docs() {
        match error.int("index") {
            Some(index) if clear(sender, shard, error).await => again.push(index as usize),
            _ => kept.push(error),
        }
    }
    if !again.is_empty() {
        *reply = reply.doc().with("writeErrors", Some(kept).filter(|kept| !kept.is_empty()));
    }
    again
}

/// Deletes the document that `error` clashed with, if it is such a copy, and says whether it did.
async fn clear(sender: &Sender<'_>, shard: ShardId, error: Doc<'_>) -> bool {
    let is_duplicate = error.int("code") == Some(Code::DUPLICATE_KEY.0.into());
    let id =
        error.doc("keyValue").filter(|key| is_duplicate && key.iter().map(|field| field.name).eq([b"_id"]));
    // The error has already ended a transaction.
    match id.filter(|_| sender.plan.collection.has_foreign_on(shard) && sender.caller.transaction.is_none()) {
        // On a failure the client gets the duplicate, as it would have.
        Some(id) => delete_if_stale(sender, shard, raw! { "_id" => raw! { "$eq" => id.get("_id") } })
            .await
            .unwrap_or(false),
        None => false,
    }
}

async fn delete_if_stale(sender: &Sender<'_>, shard: ShardId, id: DocBuf) -> Result<bool> {
    let (caller, collection) = (sender.caller, &sender.plan.collection);
    let find = async |shard, level: &str| -> Result<Option<DocBuf>> {
        let find = raw! {
            "find" => caller.command.subject, "filter" => &id, "projection" => collection.pattern.projection(),
            "readConcern" => raw! { "level" => level },
        };
        let reply = caller.ask(shard, caller.command.derive(find).finish().doc(), Purpose::Look).await?;
        Ok(reply.doc().cursor_batch().docs().next().map(Doc::to_buf))
    };
    // The sweep or the mover may have deleted it just now. But under a collation the error gives no
    // `_id` that can be found.
    let Some(copy) = find(shard, "local").await? else {
        return Ok(collection.record.default_collation.is_none());
    };
    let Ok(key) = collection.pattern.key_of(copy.doc()) else { return Ok(false) };
    let is_foreign = collection
        .foreign
        .iter()
        .any(|foreign| foreign.record.shard == shard && foreign.range.contains(&key));
    // A delete that could yet be rolled back would never reach the mover, which would miss the copy.
    if !is_foreign || find(collection.chunks.owner(&key), "linearizable").await?.is_some() {
        return Ok(false);
    }
    let deletes = list![raw! { "q" => identity(sender, copy.doc(), true), "limit" => 1 }];
    let delete =
        caller.command.derive(raw! { "delete" => caller.command.subject, "deletes" => deletes }).finish();
    fully_succeeded(caller.ask(shard, delete.doc(), Purpose::Write).await?).and(Ok(true))
}
