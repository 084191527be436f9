//! Makes a batch retryable for a client that hasn't, since only a retryable one can take the quick ways.
//!
//! It runs in one of the proxy's spare sessions, and the proxy retries it once, as a driver would.

use futures_util::future::BoxFuture;

use super::super::Router;
use super::{deferral, located};
use crate::cluster::context::Claim;
use crate::cluster::session::Caller;
use crate::core::command::Command;
use crate::core::error::{Error, Result};
use crate::core::plan::WritePlan;
use crate::core::wire::{DocBuf, Message};

pub fn would_pay(caller: &Caller, plan: &WritePlan) -> bool {
    let command = caller.command;
    command.txn_number.is_none()
        && !["stmtId", "stmtIds"].iter().any(|name| command.body.has(name))
        && plan.is_plain_batch()
        && (deferral::would_pay(caller, plan) || located::would_pay(plan))
        // A statement that changed nothing runs again in a retry, and would undo a later one for the same document.
        && deferral::repeats(plan).is_some_and(|repeats| repeats.is_empty())
}

impl Router {
    /// The future is boxed because it is recursive: it runs commands through the router that runs it.
    pub(in super::super) fn write_retryably<'a>(
        &'a self,
        caller: &'a Caller<'a>,
        claim: Claim<'a>,
    ) -> BoxFuture<'a, Result<DocBuf>> {
        Box::pin(async move {
            let session = self.cluster.spare_sessions.take();
            let mut body = caller.command.body.without(&["lsid"]);
            body.extend(session.envelope().doc().iter().filter(|field| field.name != b"autocommit"));
            let message = Message { body: body.finish(), sequences: caller.command.sequences.to_vec() };
            let command = Command::parse(&message)?;
            let caller = &Caller { command: &command, is_lent: true, ..*caller };
            let mut result = self.outside_transaction_with(caller, claim).await;
            if is_interrupted(&result) {
                result = self.outside_transaction(caller).await;
            } else if result.is_ok() {
                self.cluster.spare_sessions.give_back(session);
            }
            Ok(result
                .map_err(Error::without_labels)?
                .doc()
                .without(&["retriedStmtIds", "errorLabels"])
                .finish())
        })
    }
}

fn is_interrupted(result: &Result<DocBuf>) -> bool {
    let is_transient = |reply: &DocBuf| {
        let failure =
            reply.doc().doc("writeConcernError").or(Some(reply.doc()).filter(|own| !own.flag("ok")));
        failure.is_some_and(|own| Error::from_shard(own.to_buf()).is_transient())
    };
    result.as_ref().map_or_else(Error::is_transient, is_transient)
}
