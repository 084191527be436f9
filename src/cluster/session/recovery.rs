//! Ends a transaction that another proxy has run, by the recovery token that its driver sends.
//!
//! Committing it would go around the pins of that proxy, so it is aborted unless it has committed.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::commit::with_majority;
use super::joint::commit_id;
use super::transaction::{aborted, envelope_of, session_in, with_session};
use super::{Caller, Purpose};
use crate::cluster::backend::Lane;
use crate::cluster::commit::resolver::{self, Verdict};
use crate::cluster::commit::stand_in::Salt;
use crate::cluster::context::LiveLedgers;
use crate::cluster::fence::ledger::Branch;
use crate::core::error::{Code, Error, Result, succeeded};
use crate::core::routing::ShardId;
use crate::core::wire::{Doc, DocBuf};

/// A shard that doesn't answer in this time aborts its part at the lifetime limit.
pub(super) const ABORT_WAIT: Duration = Duration::from_secs(2);

pub(super) struct Recovery<'a> {
    caller: &'a Caller<'a>,
    envelope: DocBuf,
    /// The shard whose commit is that of the whole, if the transaction has written.
    decider: Option<ShardId>,
    /// The first shard, and the salt of the stand-ins on the others.
    first: Option<(ShardId, Salt)>,
}

impl<'a> Recovery<'a> {
    pub async fn new(caller: &'a Caller<'a>) -> Result<Self> {
        let Some(token) = caller.command.body.doc("recoveryToken") else {
            let message =
                "this proxy didn't run the transaction, and needs its recoveryToken to find the outcome";
            return Err(Error::new(Code(50940, "Location50940"), message));
        };
        let (names, mut table) =
            (["recoveryShardId", "firstShardId"].map(|field| token.str(field)), caller.cluster.table());
        if names.iter().flatten().any(|name| table.shard_named(name).is_err()) {
            table = caller.in_time(caller.cluster.reload()).await?;
        }
        let [decider, first] = names.map(|name| name.map(|name| table.shard_named(name)).transpose());
        Ok(Recovery {
            caller,
            envelope: envelope_of(caller),
            decider: decider?,
            first: first?.zip(token.int("salt").map(Salt::of)),
        })
    }

    /// Stands for a token that names this shard as the first and the decider. It has no real salt, so it is good
    /// only for [`Recovery::outcome`].
    pub fn assuming(caller: &'a Caller<'a>, first: ShardId) -> Self {
        Recovery {
            caller,
            envelope: envelope_of(caller),
            decider: Some(first),
            first: Some((first, Salt::of(0))),
        }
    }

    pub async fn commit(&self) -> Result<DocBuf> {
        let outcome = self.outcome().await;
        if outcome.as_ref().is_err_and(|error| error.is(Code::NO_SUCH_TRANSACTION)) {
            self.abort_all().await;
        }
        outcome
    }

    /// Aborts the decider's part unless it has committed, and otherwise finishes the commit.
    pub async fn outcome(&self) -> Result<DocBuf> {
        // A transaction that wrote nothing can safely run again.
        let decider = self.decider.ok_or_else(aborted)?;
        if let Some(Verdict::Pending(decision)) = self.verdict().await? {
            let ledgers = LiveLedgers(self.caller.cluster);
            let completing =
                resolver::patiently(&ledgers, || resolver::complete(&ledgers, decider, &decision));
            self.caller.in_time(completing).await?;
        }
        let reply = outcome_on(self.caller, decider, self.envelope_on(decider).doc()).await?;
        // The reply's time must be after the commit of every shard, and the decider's is only after its own.
        Ok(match self.first {
            Some(_) => reply.doc().without(&["operationTime", "$clusterTime"]).finish(),
            None => reply,
        })
    }

    pub async fn abort(&self) -> Result<DocBuf> {
        let shard = self.decider.or(self.first.map(|(first, _)| first)).ok_or_else(aborted)?;
        let session = session_in(self.envelope.doc(), self.salt_on(shard), None);
        let reply = self
            .caller
            .ask(shard, with_session(self.caller.command.body, session).doc(), Purpose::Release)
            .await;
        if !matches!(self.verdict().await?, Some(Verdict::Pending(_))) {
            self.abort_all().await;
        }
        reply
    }

    /// Gives `None` unless the transaction may have been committed on several shards.
    async fn verdict(&self) -> Result<Option<Verdict>> {
        let Some((shard, _)) = self.first.filter(|(first, _)| self.decider == Some(*first)) else {
            return Ok(None);
        };
        let session = session_in(self.envelope.doc(), None, self.caller.user.map(|user| &**user));
        let decider = Branch { shard, envelope: with_session(self.envelope.doc(), session) };
        let (ledgers, id) = (LiveLedgers(self.caller.cluster), commit_id(decider.envelope.doc()));
        self.caller
            .in_time(resolver::patiently(&ledgers, || resolver::verdict(&ledgers, &id, &decider)))
            .await
            .map(Some)
    }

    /// Frees the transaction's locks. The token may be from before it reached its last shard, so all are asked.
    async fn abort_all(&self) {
        let abort_on = |shard| abort_part(self.caller, shard, self.salt_on(shard));
        if self.first.is_some() {
            let _ =
                timeout(ABORT_WAIT, join_all(self.caller.cluster.table().shard_ids().iter().map(abort_on)))
                    .await;
        }
    }

    fn salt_on(&self, shard: ShardId) -> Option<Salt> {
        self.first.filter(|(first, _)| *first != shard).map(|(_, salt)| salt)
    }

    fn envelope_on(&self, shard: ShardId) -> DocBuf {
        with_session(self.envelope.doc(), session_in(self.envelope.doc(), self.salt_on(shard), None))
    }
}

/// Frees the locks that the caller's transaction has on one shard, in the stand-in of this salt if there is one.
pub(super) async fn abort_part(caller: &Caller<'_>, shard: ShardId, salt: Option<Salt>) -> Result<DocBuf> {
    let envelope = envelope_of(caller);
    let envelope = with_session(envelope.doc(), session_in(envelope.doc(), salt, None));
    let abort = raw! { "abortTransaction" => 1, "writeConcern" => raw! { "w" => 1 } };
    let abort = abort.into_builder().extend(envelope.doc()).finish();
    caller.cluster.backend(shard)?.run_in(Lane::Release, caller.user, abort).await
}

/// Aborts the transaction on one shard. A refusal because it has committed is the one proof of success.
pub(super) async fn outcome_on(caller: &Caller<'_>, shard: ShardId, envelope: Doc<'_>) -> Result<DocBuf> {
    let caller = Caller { transaction: None, ..*caller };
    let ending = |name| {
        let fields = raw! { name => 1, "writeConcern" => with_majority(&caller), "$db" => "admin" };
        fields.into_builder().extend(envelope).finish()
    };
    let reply = caller.send(shard, ending("abortTransaction").doc(), &[], Purpose::Release).await?.reply;
    if let Some(unsure) = reply.doc().doc("writeConcernError") {
        let cause = Error::from_shard(unsure.to_buf());
        return Err(Error::new(
            Code::HOST_UNREACHABLE,
            format!("the transaction's outcome is unknown: {cause}"),
        ));
    }
    match succeeded(reply) {
        Ok(_) => Err(aborted()),
        // A repeated commit changes nothing, and waits for the majority.
        Err(error) if error.is(Code::TRANSACTION_COMMITTED) => {
            Ok(caller.send(shard, ending("commitTransaction").doc(), &[], Purpose::Release).await?.reply)
        }
        Err(error) if error.is(Code::NO_SUCH_TRANSACTION) => Err(aborted()),
        Err(error) => Err(error),
    }
}
