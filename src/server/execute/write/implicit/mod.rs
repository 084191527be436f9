//! Runs a write that its client sent outside any transaction as *implicit* transactions, since a constraint
//! across shards can be kept only by one.
//!
//! Each covers some consecutive statements. One that fails is aborted and runs again with fewer, until the
//! statement at fault is alone. So the reply is the one that the statements would give one by one.

mod attempt;
mod pages;

use std::collections::BTreeMap;

use futures_util::future::{BoxFuture, try_join_all};

use super::super::Router;
use super::search::check_no_receipt;
use super::sender::Sender;
use super::tally::Tally;
use super::{replay, replay_one};
use crate::cluster::context::may_have_been_new;
use crate::cluster::session::{Caller, Receipt, Settled, was_replayed};
use crate::core::error::{Code, Error, Result};
use crate::core::plan::{Route, Statement, WriteKind, WritePlan};
use crate::core::routing::ShardSet;
use crate::core::wire::{Doc, DocBuf, batches};
use crate::server::authorization::Rules;
use attempt::{Attempt, Outcome, Patience};

/// The most statements in one transaction. Updates run one after another, and so keep their locks for longer.
const INSERTS_MAX: usize = 1000;
const UPDATES_MAX: usize = 20;
const BYTES_MAX: usize = 4 << 20;
/// The most failed statements in one receipt.
const ERRORS_MAX: usize = 1000;

struct Write<'a> {
    router: &'a Router,
    sender: Sender<'a>,
    /// The shards on which an earlier attempt may have run inserts plainly, since it took their `_id`s for new.
    owners: ShardSet,
    /// The statements that an earlier attempt has run plainly.
    replayed: Vec<bool>,
    /// How many statements the next transaction is to have.
    window: usize,
}

impl Router {
    /// The future is boxed because it is recursive: it runs commands through the router that runs it.
    pub(in super::super) fn write_implicitly<'a>(
        &'a self,
        caller: &'a Caller<'a>,
        plan: WritePlan<'a>,
    ) -> BoxFuture<'a, Result<DocBuf>> {
        Box::pin(async move {
            // A write that began with transactions goes on with them, even if it no longer needs any.
            let may_be_plain = !plan.guards.any() || plan.guards.tries_plainly;
            if may_be_plain
                && (plan.history.is_empty()
                    || Write::new(self, caller, &plan)?.on_past_donors(0).await?.is_none())
            {
                if !plan.guards.any() {
                    return super::run(caller, plan).await;
                }
                match try_plainly(caller, &plan).await {
                    Err(error) if error.is(Code::WOULD_CHANGE_SHARD) => {}
                    result => return result,
                }
            }
            Write::new(self, caller, &plan)?.run().await.map_err(Error::without_labels)
        })
    }
}

/// Runs the one statement of a write that can change a shard key. Most such statements change none.
async fn try_plainly(caller: &Caller<'_>, plan: &WritePlan<'_>) -> Result<DocBuf> {
    let sender = Sender::new(caller, plan)?;
    if matches!(plan.statements[0].route, Route::Owner(_)) {
        check_no_receipt(&sender, 0).await?;
    }
    let reply = super::run_statements(&sender, &BTreeMap::new()).await?;
    let error = reply.doc().array("writeErrors").docs().next().map(|error| Error::from_shard(error.to_buf()));
    error.filter(|error| error.is(Code::WOULD_CHANGE_SHARD)).map_or(Ok(reply), Err)
}

impl<'a> Write<'a> {
    fn new(router: &'a Router, caller: &'a Caller<'a>, plan: &'a WritePlan<'a>) -> Result<Self> {
        let documents = plan.statements.iter().map(|own| own.doc);
        let is_unprobed_elsewhere = plan.kind == WriteKind::Insert
            && !plan.guards.values
            && caller.command.is_retryable_write()
            && may_have_been_new(documents);
        let owner = |own: &Statement| if let Route::Owner(shard) = own.route { Some(shard) } else { None };
        let owners = plan.statements.iter().filter(|_| is_unprobed_elsewhere).filter_map(owner).collect();
        Ok(Write {
            router,
            sender: Sender::new(caller, plan)?,
            owners,
            replayed: Vec::new(),
            window: usize::MAX,
        })
    }

    async fn run(&mut self) -> Result<DocBuf> {
        if self.sender.plan.kind == WriteKind::FindAndModify {
            self.replayed = vec![false];
            return match replay_one(&self.sender).await? {
                Some(reply) => Ok(reply),
                None => Ok(self
                    .settle(0)
                    .await?
                    .ok_or_else(|| Error::internal("a findAndModify is unsettled"))?
                    .reply),
            };
        }
        loop {
            if let Some(reply) = self.run_batch().await? {
                return Ok(reply);
            }
        }
    }

    /// Gives `None` if it must start again, since an earlier attempt has run a statement plainly meanwhile.
    async fn run_batch(&mut self) -> Result<Option<DocBuf>> {
        let (caller, plan) = (self.sender.caller, self.sender.plan);
        let (mut tally, mut first, count) = (Tally::new(caller.command, plan), 0, plan.statements.len());
        let shards = plan.history.iter().chain(self.owners.iter()).collect();
        self.replayed = replay(&self.sender, &shards, &mut tally).await?;
        while self.replayed[first..].contains(&false) && !tally.has_stopped() {
            let (end, result) = match self.settle(first).await {
                Ok(Some(settled)) => (first + settled.count, Ok(settled.reply)),
                Ok(None) => return Ok(None),
                Err(error) => (count, Err(error)),
            };
            tally.add(vec![((first..end).collect(), result)])?;
            first = end.min(count);
        }
        Ok(Some(tally.into_reply()))
    }

    /// Whether an attempt that took the document's `_id` for new has inserted it.
    async fn has_run_plainly(&self, index: usize) -> Result<bool> {
        let statement = &self.sender.plan.statements[index];
        match statement.route {
            Route::Owner(shard) if self.owners.contains(shard) => {
                let probe = self.sender.never_matching(statement.doc);
                Ok(was_replayed(self.sender.probe(shard, &[(index, probe.doc())]).await?.doc()))
            }
            _ => Ok(false),
        }
    }

    /// Runs statements from `first` on, until one transaction has committed. The reply counts from `first`. Gives
    /// `None` as [`Write::run_batch`] does.
    async fn settle(&mut self, first: usize) -> Result<Option<Settled>> {
        let (caller, plan) = (self.sender.caller, self.sender.plan);
        if let Some(settled) = self.on_past_donors(first).await? {
            return Ok(Some(settled));
        }
        let (receipt, home) = (self.receipt(first), plan.home(first));
        let (mut errors, mut next, mut has_looked) = (Vec::new(), first, false);
        let mut patience = Patience::new(caller)?;
        loop {
            let is_full = errors.len() >= if plan.is_ordered { 1 } else { ERRORS_MAX };
            let (positions, end) = if is_full { (Vec::new(), next) } else { self.next_statements(next) };
            let seal = |reply: Option<DocBuf>| self.sealed(first, end, &errors, &positions, reply);
            let statements = Vec::from_iter(positions.iter().map(|at| plan.statements[*at].doc));
            let attempt = Attempt {
                router: self.router,
                caller,
                plan,
                receipt: receipt.as_ref().map(|own| (own, home)),
            };
            let outcome = match statements[..] {
                [] if receipt.is_none() => return seal(None).map(Some),
                [statement] if is_multi(plan, statement) => match receipt {
                    Some(_) => Outcome::Failed(
                        0,
                        Error::new(Code::INVALID_OPTIONS, "a retryable write can't have multi"),
                    ),
                    None => {
                        return seal(Some(pages::run(&attempt, &self.sender, positions[0]).await?)).map(Some);
                    }
                },
                [] => {
                    self.authorize()?;
                    attempt.run(&[], seal).await?
                }
                _ => attempt.run(&statements, seal).await?,
            };
            // An earlier attempt's own writes may be why this one has failed.
            let is_suspect =
                matches!(outcome, Outcome::Failed(..)) && !std::mem::replace(&mut has_looked, true);
            if let Some(receipt) =
                receipt.as_ref().filter(|_| is_suspect || matches!(outcome, Outcome::Repeated))
                && let Some(settled) = receipt.read(home).await?
            {
                return Ok(Some(settled));
            }
            match outcome {
                Outcome::Committed(settled) => {
                    self.window = self.window.saturating_mul(2);
                    return Ok(Some(settled));
                }
                Outcome::Failed(_, error) if plan.kind == WriteKind::FindAndModify => return Err(error),
                Outcome::Failed(at, _) if positions.len() > 1 => self.window = at.max(1),
                Outcome::Failed(..)
                    if !positions.is_empty() && self.has_run_plainly(positions[0]).await? =>
                {
                    return Ok(None);
                }
                Outcome::Failed(_, error) => {
                    errors.push((*positions.first().ok_or_else(|| error.clone())?, error));
                    next = end;
                }
                Outcome::Conflicted(error) => {
                    self.window = (positions.len() / 2).max(1);
                    patience.wait(caller, error).await?;
                }
                Outcome::Repeated => {
                    patience.wait(caller, Error::internal("a receipt keeps being rolled back")).await?
                }
            }
        }
    }

    /// The positions of the next transaction's statements, and the position after them.
    fn next_statements(&self, next: usize) -> (Vec<usize>, usize) {
        let plan = self.sender.plan;
        let most = if plan.kind == WriteKind::Insert { INSERTS_MAX } else { UPDATES_MAX };
        let left = (next..plan.statements.len()).filter(|at| !self.replayed[*at]);
        let left = Vec::from_iter(left.take(self.window.min(most)));
        let doc = |at: &usize| plan.statements[*at].doc;
        let fitting = batches(&left, BYTES_MAX, |at| doc(at).bytes().len()).next().unwrap_or_default();
        let alike = fitting
            .chunk_by(|a, b| !is_multi(plan, doc(a)) && !is_multi(plan, doc(b)))
            .next()
            .unwrap_or_default();
        (alike.to_vec(), alike.last().map_or(plan.statements.len(), |last| last + 1))
    }

    /// Puts a transaction's reply together with the errors of the statements before its own.
    fn sealed(
        &self,
        first: usize,
        end: usize,
        errors: &[(usize, Error)],
        positions: &[usize],
        reply: Option<DocBuf>,
    ) -> Result<Settled> {
        let (count, plan) = (end - first, self.sender.plan);
        if let Some(reply) = reply.as_ref().filter(|_| plan.kind == WriteKind::FindAndModify) {
            let reply = raw! { "lastErrorObject" => reply.doc().get("lastErrorObject"), "value" => reply.doc().get("value"), "ok" => 1.0 };
            return Ok(Settled { count, reply });
        }
        let mut tally = Tally::new(self.sender.caller.command, plan);
        tally.add(Vec::from_iter(
            reply.map(|reply| (positions.iter().map(|at| at - first).collect(), Ok(reply))),
        ))?;
        errors.iter().try_for_each(|(at, error)| tally.reject(at - first, error))?;
        // The commit comes later than any time in the reply.
        Ok(Settled { count, reply: tally.into_reply().doc().without(&["operationTime"]).finish() })
    }

    /// A receipt is written under the proxy's account, and perhaps no shard has seen the user.
    fn authorize(&self) -> Result<()> {
        let (Caller { user, command, .. }, plan) = (self.sender.caller, self.sender.plan);
        let action = if plan.kind == WriteKind::Insert { "insert" } else { "update" };
        user.map_or(Ok(()), |user| {
            Rules { user, privileges: &user.privileges.load(), command }
                .on(action, plan.collection.namespace())
        })
    }

    fn receipt(&self, first: usize) -> Option<Receipt<'a>> {
        Receipt::new(self.sender.caller, self.sender.statement_id(first))
    }

    async fn on_past_donors(&self, first: usize) -> Result<Option<Settled>> {
        let Some(receipt) = self.receipt(first) else { return Ok(None) };
        let found = try_join_all(self.sender.plan.history.iter().map(|shard| receipt.read(shard))).await?;
        Ok(found.into_iter().flatten().next())
    }
}

fn is_multi(plan: &WritePlan, statement: Doc) -> bool {
    plan.kind == WriteKind::Update && statement.flag("multi")
}
