//! Gives errors the labels that tell a driver whether to retry.

use crate::core::command::{Command, Retry};
use crate::core::error::{Code, Error, RETRYABLE, has_label};
use crate::core::wire::{DocBuf, List};

/// A shard's error keeps its own labels. The proxy's errors get one exactly when a retry is safe.
pub fn of_error(error: &Error, command: &Command) -> DocBuf {
    let label = match error {
        _ if error.is_from_shard() && error.to_reply().doc().has("errorLabels") => None,
        _ if error.is(Code::NO_SUCH_TRANSACTION) => Some("TransientTransactionError"),
        _ if error.is(Code::SNAPSHOT_UNAVAILABLE) && command.in_transaction => {
            Some("TransientTransactionError")
        }
        // A failed statement has aborted its transaction. A failed commit may not have.
        _ if error.is_conflict() && command.in_transaction && command.spec().retry != Retry::Alone => {
            Some("TransientTransactionError")
        }
        _ => retry_label(command).filter(|_| error.is_transient()),
    };
    label.map_or_else(|| error.to_reply(), |label| error.to_reply().doc().with("errorLabels", list![label]))
}

/// The label for a retry that is safe however much of the command has run. A retryable write or a commit
/// is never applied twice, a failed transaction has been aborted, and a change stream has its resume token.
fn retry_label(command: &Command) -> Option<&'static str> {
    match command.spec().retry {
        Retry::Alone => command.txn_number.map(|_| "RetryableWriteError"),
        _ if command.in_transaction => Some("TransientTransactionError"),
        _ if command.txn_number.is_some() => Some("RetryableWriteError"),
        Retry::Resume => Some("ResumableChangeStreamError"),
        Retry::Usual => None,
    }
}

/// Removes the labels by which one shard says that nothing ran, since another part of the command may have.
pub fn after_effects(reply: DocBuf, command: &Command) -> DocBuf {
    let labels = reply.doc().array("errorLabels");
    if labels.is_empty() {
        return reply;
    }
    let was_retryable = has_label(reply.doc(), RETRYABLE) && !reply.doc().flag("ok");
    let safe = retry_label(command).filter(|label| was_retryable && !has_label(reply.doc(), label));
    let labels = labels.values().filter_map(|label| label.as_str());
    let kept: List =
        labels.filter(|label| ![RETRYABLE, "NoWritesPerformed"].contains(label)).chain(safe).collect();
    reply.doc().with("errorLabels", (!kept.is_empty()).then_some(kept))
}
