//! One implicit transaction, from its first statement to its commit or its abort.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, sleep};

use super::super::super::Router;
use crate::cluster::hooks::Step;
use crate::cluster::session::{Caller, Receipt, Settled, Transaction};
use crate::core::command::Command;
use crate::core::error::{Code, Error, Result, succeeded};
use crate::core::plan::{WriteKind, WritePlan, plan};
use crate::core::routing::ShardId;
use crate::core::wire::{Doc, DocBuf, Message, Sequence};

const LOCK_TIMEOUT: Code = Code(24, "LockTimeout");
const PAUSE_MAX: Duration = Duration::from_millis(50);
/// A shard aborts a transaction some time after its lifetime limit.
const LIFETIMES_WAITED: u32 = 2;

pub struct Attempt<'a> {
    pub router: &'a Router,
    /// The client's write, with its pin.
    pub caller: &'a Caller<'a>,
    pub plan: &'a WritePlan<'a>,
    /// The receipt of a retryable write, and the shard that is to keep it.
    pub receipt: Option<(&'a Receipt<'a>, ShardId)>,
}

/// Except in the first case, nothing has been written.
pub enum Outcome {
    Committed(Settled),
    /// The statement at this position has failed, or the statements are too large together.
    Failed(usize, Error),
    /// Another transaction was in the way.
    Conflicted(Error),
    /// Another attempt at the write has left its receipt.
    Repeated,
}

/// A plain write waits for the transactions that are in its way, so an implicit one runs again and again.
pub struct Patience {
    until: Instant,
    pause: Duration,
}

impl Patience {
    pub fn new(caller: &Caller) -> Result<Self> {
        let lifetime = caller.cluster.default_backend()?.transaction_lifetime();
        Ok(Patience { until: Instant::now() + lifetime * LIFETIMES_WAITED, pause: Duration::from_millis(1) })
    }

    pub async fn wait(&mut self, caller: &Caller<'_>, conflict: Error) -> Result<()> {
        if Instant::now() >= self.until {
            return Err(Error::new(
                Code::WRITE_CONFLICT,
                format!("this write kept failing, and has not run: {conflict}"),
            ));
        }
        let pause = self.pause.mul_f64(rand::random());
        self.pause = PAUSE_MAX.min(self.pause * 2);
        caller.in_time(sleep(pause).map(Ok)).await
    }
}

impl Attempt<'_> {
    /// `seal` makes the reply to keep from that of the statements. After an error the outcome may be unknown.
    pub async fn run(
        &self,
        statements: &[Doc<'_>],
        seal: impl FnOnce(Option<DocBuf>) -> Result<Settled>,
    ) -> Result<Outcome> {
        let (Attempt { router, caller, .. }, cluster) = (self, self.caller.cluster);
        let pin = caller.pin.ok_or_else(|| Error::internal("a write has no pin"))?;
        if let Some((_, home)) = self.receipt {
            caller.in_time(cluster.shard(home)?.with_workspace()).await?;
        }
        let session = cluster.spare_sessions.take();
        let message = self.message(statements, session.envelope().doc());
        let command = Command::parse(&message)?;
        let transaction = router.sessions.begin(&Caller { command: &command, ..**caller }).await?;
        transaction.make_implicit(self.plan.collection.namespace(), pin, self.receipt.map(|(_, home)| home));
        let within = Caller { command: &command, transaction: Some(&transaction), ..**caller };
        let outcome = match self.write(&within, &transaction, statements.is_empty(), seal).await {
            Ok(Outcome::Committed(settled)) => self.commit(&command, settled).await,
            other => other,
        };
        let outcome = outcome.or_else(judge);
        if !matches!(outcome, Ok(Outcome::Committed(_))) {
            transaction.abandon(cluster).await;
        }
        if outcome.is_ok() {
            cluster.spare_sessions.give_back(session);
        }
        outcome
    }

    /// The client's command with these statements, as the first of a transaction.
    fn message(&self, statements: &[Doc], envelope: Doc) -> Message {
        let (kind, field) = (self.plan.kind, self.plan.kind.batch_field());
        let left_out = [field, "lsid", "txnNumber", "stmtId", "stmtIds", "writeConcern", "$readPreference"];
        let mut body = self.caller.command.body.without(&left_out);
        let sequence =
            (kind != WriteKind::FindAndModify).then(|| Sequence::new(field, statements.iter().copied()));
        Message {
            body: body.extend(envelope).put("startTransaction", true).finish(),
            sequences: Vec::from_iter(sequence),
        }
    }

    /// Gives `Committed` if only the commit is left to do.
    async fn write(
        &self,
        within: &Caller<'_>,
        transaction: &Transaction,
        is_empty: bool,
        seal: impl FnOnce(Option<DocBuf>) -> Result<Settled>,
    ) -> Result<Outcome> {
        let mut reply = None;
        if !is_empty {
            // The write's pin is older than any critical section, which therefore waits for it.
            let planned = plan(within.command, &transaction.table(), &|| within.cluster.wire_version())?;
            let written = match self
                .router
                .execute(within, planned.plan, within.pin.cloned())
                .await
                .and_then(succeeded)
            {
                Err(error) if self.plan.kind == WriteKind::FindAndModify && !is_passing(&error) => {
                    return Ok(Outcome::Failed(0, error));
                }
                written => written?,
            };
            if let Some(error) = written.doc().array("writeErrors").docs().next() {
                let error = Error::from_shard(error.to_buf());
                return match error.statement().filter(|_| !is_passing(&error)) {
                    Some(at) => Ok(Outcome::Failed(at, error)),
                    None => Err(error),
                };
            }
            reply = Some(written);
        }
        let settled = seal(reply)?;
        Ok(match self.receipt {
            Some((receipt, home)) if !receipt.write(within, transaction, home, &settled).await? => {
                Outcome::Repeated
            }
            _ => Outcome::Committed(settled),
        })
    }

    async fn commit(&self, statement: &Command<'_>, Settled { count, reply }: Settled) -> Result<Outcome> {
        if cfg!(feature = "hooks") {
            self.caller
                .cluster
                .hooks
                .reach(self.plan.collection.namespace(), Step::Before("commit implicit"))
                .await;
        }
        let fields = raw! { "commitTransaction" => 1, "writeConcern" => self.caller.command.write_concern };
        let message = Message {
            body: statement.derive(fields).finish().doc().with("$db", "admin"),
            sequences: Vec::new(),
        };
        let command = Command::parse(&message)?;
        let (began, limit) =
            (Instant::now(), command.write_concern.and_then(|concern| concern.int("wtimeout")));
        let committed = self.router.sessions.commit(&Caller { command: &command, ..*self.caller }).await;
        let is_late = limit.is_some_and(|limit| (1..=began.elapsed().as_millis() as i64).contains(&limit));
        let committed = match committed.and_then(succeeded) {
            Err(error) if error.is(Code::NO_SUCH_TRANSACTION) && is_late => {
                let cause = format!("this write has not run, since its wtimeout has passed: {error}");
                return Err(Error::new(Code::EXCEEDED_TIME_LIMIT, cause));
            }
            committed => committed?,
        };
        let concern_error = committed.doc().doc("writeConcernError");
        // As for any write, the driver is to retry if a change of primary has cut the wait short.
        let is_retried = self.receipt.is_some()
            && concern_error.is_some_and(|own| Error::from_shard(own.to_buf()).is_transient());
        let mut reply = reply.into_builder();
        reply
            .put("writeConcernError", concern_error)
            .put("errorLabels", is_retried.then(|| list!["RetryableWriteError"]));
        Ok(Outcome::Committed(Settled { count, reply: reply.finish() }))
    }
}

/// Only errors that say that the transaction is aborted become outcomes.
fn judge(error: Error) -> Result<Outcome> {
    if error.is_conflict() || error.is(LOCK_TIMEOUT) {
        return Ok(Outcome::Conflicted(error));
    }
    if is_too_large(&error) { Ok(Outcome::Failed(0, error)) } else { Err(error) }
}

/// Whether an error is about the state that a shard or the transaction is in, and not about a statement.
fn is_passing(error: &Error) -> bool {
    let codes = [Code::WRITE_CONFLICT, Code::NO_SUCH_TRANSACTION, Code::MAX_TIME_EXPIRED, Code::INTERRUPTED];
    error.is_transient() || codes.iter().any(|code| error.is(*code))
}

pub fn is_too_large(error: &Error) -> bool {
    error.is(Code::TRANSACTION_TOO_BIG) || error.is(Code::TRANSACTION_TOO_LARGE)
}
