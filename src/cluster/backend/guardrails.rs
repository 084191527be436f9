//! Keeps a set's guards against its clients' costly queries from stopping the proxy's own.

use crate::core::command::CommandId;
use crate::core::wire::{Doc, DocBuf};

/// What a server with `notablescan` answers.
const NO_PLAN: i64 = 291;

fn is_read(command: Doc) -> bool {
    CommandId::of_body(command).spec().is_query
}

/// The `maxTimeMS` to add to a command. `defaultMaxTimeMS` binds the reads that name none, and 0 is no limit.
pub fn lifted_time_limit(command: Doc) -> Option<i32> {
    (is_read(command) && !command.has("maxTimeMS")).then_some(0)
}

/// What to send in place of a read that `notablescan` has refused: a scan of the `_id` index is allowed.
pub fn around_notablescan(command: Doc, reply: Doc) -> Option<DocBuf> {
    // The refusal has ended a transaction.
    let may_repeat = || is_read(command) && !command.has("hint") && !command.has("autocommit");
    (reply.int("code") == Some(NO_PLAN) && may_repeat()).then(|| command.with("hint", raw! { "_id" => 1 }))
}
