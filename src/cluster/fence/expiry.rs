//! Makes a shard refuse a write that arrives long after its proxy last held the lease.
//!
//! Most late writes can change only an orphan. One that picks its own document, changes many, or changes a key
//! can harm the documents that the shard still owns. Such a write gets an expression that fails once the
//! shard's clock has passed a limit. mongod evaluates it before it changes anything, and a barrier that has
//! revoked a lease waits for that limit before it takes the proxy for harmless.

use crate::core::command::CommandId;
use crate::core::wire::{Doc, DocBuf, List, Timestamp, kind};

/// For how long after a renewal of the lease, by the shard's cluster time, a write may begin.
const SECONDS: u32 = 10;
const CONVERSION_FAILURE: i64 = 241;

/// From this time on, a shard refuses what was sent under a lease that was renewed at `renewed` or before.
pub fn limit_after(renewed: Timestamp) -> Timestamp {
    Timestamp { time: renewed.time.saturating_add(SECONDS), increment: 0 }
}

/// The command with its limit. An insert can have none, and the shard refuses a malformed `let` anyway.
pub fn limited(command: Doc, renewed: Timestamp) -> Option<DocBuf> {
    let is_in_time = raw! { "$lt" => list!["$$CLUSTER_TIME", limit_after(renewed)] };
    let check = raw! { "$toInt" => raw! { "$cond" => list![is_in_time, 1, message(renewed)] } };
    match CommandId::of_body(command) {
        CommandId::Update | CommandId::Delete | CommandId::FindAndModify => {
            let given = command.get("let").filter(|given| given.kind != kind::NULL);
            let variables = given.map_or(Some(Doc::EMPTY), |given| given.as_doc())?;
            Some(command.with("let", variables.with("shardgateExpiry", check)))
        }
        // A pipeline's `let` can't read the clock, so the check goes before the stage that writes.
        CommandId::Aggregate => {
            let (stages, check) = (
                Vec::from_iter(command.array("pipeline").docs()),
                raw! { "$match" => raw! { "$expr" => check } },
            );
            let (last, others) = stages.split_last()?;
            Some(
                command
                    .with("pipeline", others.iter().copied().chain([check.doc(), *last]).collect::<List>()),
            )
        }
        _ => None,
    }
}

/// Whether the shard refused the command for its limit, and so has run none of its statements.
pub fn has_expired(reply: Doc, renewed: Timestamp) -> bool {
    let error = reply.array("writeErrors").docs().next().unwrap_or(reply);
    let replayed = reply.array("retriedStmtIds").iter().count() as i64;
    // Other errors may quote the whole command, and with it the message.
    error.int("code") == Some(CONVERSION_FAILURE)
        && error.str("errmsg").is_some_and(|text| text.contains(&format!("'{}'", message(renewed))))
        && reply.int("n") <= Some(replayed)
}

/// With the time in it, no error that quotes a client's data is taken for this one.
fn message(renewed: Timestamp) -> String {
    format!("shardgate: a write under the lease of {}.{} arrived too late", renewed.time, renewed.increment)
}
