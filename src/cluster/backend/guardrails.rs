//! Keeps `notablescan` and `defaultMaxTimeMS`, which are meant for clients, from stopping the proxy's
//! queries.

use crate::core::command::CommandId;
use crate::core::wire::{Doc, DocBuf};

/// The error code with which a server with `notablescan` refuses a collection scan.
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
    // A statement in a transaction can't be repeated, since the refusal has aborted the transaction.
    let may_repeat = || is_read(command) && !command.has("hint") && !command.has("autocommit");
    (reply.int("code") == Some(NO_PLAN) && may_repeat()).then(|| command.with("hint", raw! { "_id" => 1 }))
}
