//! A durable choice of shard for a retryable write that could pick a document on any.
//!
//! A shard never runs a statement twice, but an original still in transit and its retry could each
//! pick another shard. So each records its pick first. The first attempt may change its pick until a
//! second attempt shows up; from then on the pick is final for both.

use bson::oid::ObjectId;

use super::sender::Sender;
use crate::cluster::context::NOTES;
use crate::cluster::session::Caller;
use crate::core::command::majority;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{OWN_DATABASE, ShardId};
use crate::core::wire::{Doc, DocBuf, Encode};

pub struct Choice<'a> {
    sender: &'a Sender<'a>,
    id: DocBuf,
    attempt: ObjectId,
}

impl<'a> Choice<'a> {
    /// Returns `None` unless the write is retryable.
    pub fn new(sender: &'a Sender<'a>, index: usize) -> Option<Self> {
        let command = sender.caller.command;
        let number = command.txn_number.filter(|_| !command.in_transaction)?;
        let id = raw! { "session" => command.session()?, "number" => number, "statement" => sender.statement_id(index) };
        Some(Choice { sender, id, attempt: ObjectId::new() })
    }

    /// Succeeds if the statement may run on `shard`.
    pub async fn claim(&self, shard: ShardId) -> Result<()> {
        let is_ours =
            raw! { "$eq" => list![raw! { "$ifNull" => list!["$attempt", self.attempt] }, self.attempt] };
        let picked = raw! { "attempt" => self.attempt, "shard" => i32::from(shard.0), "made" => "$$NOW" };
        let made_final = raw! { "attempt" => "contested", "shard" => "$shard", "made" => "$made" };
        let update = list![raw! { "$replaceWith" => raw! { "$cond" => list![is_ours, picked, made_final] } }];
        let note = amend_note(self.sender.caller, &self.id, update).await?;
        if note.doc().int("shard") == Some(shard.0.into()) {
            return Ok(());
        }
        let cause = "another attempt at this retryable write picked a document on another shard, and may yet change it";
        Err(Error::new(
            Code::INCOMPLETE_HISTORY,
            format!("{cause}; check whether it did, or write by _id or shard key"),
        ))
    }
}

/// Makes or updates a note that all attempts at a write see, and gives it as it then stands.
pub async fn amend_note(caller: &Caller<'_>, id: &DocBuf, update: impl Encode) -> Result<DocBuf> {
    let home = caller.cluster.shard(caller.cluster.table().primary(caller.command.database))?;
    let backend = caller.in_time(home.with_workspace()).await?;
    let command = raw! {
        "findAndModify" => NOTES, "query" => raw! { "_id" => id }, "update" => update,
        "upsert" => true, "new" => true, "writeConcern" => majority(),
    };
    let reply = caller.in_time(backend.run(OWN_DATABASE, command)).await?;
    Ok(reply.share(reply.doc().doc("value").unwrap_or(Doc::EMPTY)))
}
