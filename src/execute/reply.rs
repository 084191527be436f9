//! What every reply needs: the labels of an error, and the times that drivers pass around.

use super::Router;
use crate::command::Command;
use crate::error::{Code, Error};
use crate::wire::{DocBuf, Timestamp};

/// A shard's error keeps its own labels. Ours get one exactly when a retry is safe: a retryable
/// write or a commit is never applied twice, and a failed transaction has been aborted.
pub fn of_error(error: &Error, command: &Command) -> DocBuf {
    let ends_transaction = matches!(command.name, "commitTransaction" | "abortTransaction");
    let label = match error {
        _ if error.is_from_shard() && error.to_reply().doc().has("errorLabels") => None,
        _ if error.is(Code::NO_SUCH_TRANSACTION) => Some("TransientTransactionError"),
        _ if !error.is_transient() => None,
        _ if command.in_transaction && !ends_transaction => Some("TransientTransactionError"),
        _ if command.txn_number.is_some() => Some("RetryableWriteError"),
        _ => (command.name == "getMore").then_some("ResumableChangeStreamError"),
    };
    label.map_or_else(|| error.to_reply(), |label| error.to_reply().doc().with("errorLabels", list![label]))
}

impl Router {
    /// Adds the times to a reply that didn't come from a shard as it is. Drivers need them for
    /// causal sessions; we use only the fact that they come back.
    pub fn stamp(&self, reply: DocBuf) -> DocBuf {
        if reply.doc().has("$clusterTime") {
            return reply;
        }
        let known = self.fence.default_backend().ok().and_then(|first| first.cluster_time());
        let Some(known) = known else { return reply };
        let latest: Option<Timestamp> = known.doc().get("clusterTime").and_then(|time| time.as_timestamp());
        let own = reply.doc().operation_time();
        let missing = latest.filter(|_| !reply.doc().has("operationTime"));
        let mut stamped = reply.into_builder();
        stamped
            .put("$clusterTime", known.doc().with("clusterTime", latest.max(own)))
            .put("operationTime", missing)
            .finish()
    }
}
