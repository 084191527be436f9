//! How a transaction ends on the proxy that has run it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join, join_all, try_join_all};
use tokio::time::timeout;

use super::joint::{Joint, LiveStatements};
use super::moment::Habits;
use super::recovery::{Recovery, outcome_on};
use super::transaction::{Phase, Transaction, aborted};
use super::{Caller, Purpose, Sessions, search};
use crate::cluster::backend::{Backend, Lane};
use crate::cluster::context::{Cluster, LiveLedgers};
use crate::cluster::fence::ledger::LEDGER;
use crate::core::command::majority;
use crate::core::error::{Code, Error, Result, fully_succeeded};
use crate::core::routing::{OWN_DATABASE, ShardId, ShardSet};
use crate::core::wire::{DocBuf, Value};
use crate::support::clock::Moment;
use crate::support::future::boxed;

const ABORT_WAIT: Duration = Duration::from_secs(5);

impl Sessions {
    pub async fn commit(&self, caller: &Caller<'_>) -> Result<DocBuf> {
        match self.find_to_end(caller)? {
            Some(own) => own.commit(&Caller { transaction: Some(&own), ..*caller }, &self.habits).await,
            None if search::is_needed(caller) => boxed(|| search::commit(caller)).await,
            None => boxed(|| async { Recovery::new(caller).await?.commit().await }).await,
        }
    }

    pub async fn abort(&self, caller: &Caller<'_>) -> Result<DocBuf> {
        let Some(transaction) = self.find_to_end(caller)? else {
            if search::is_needed(caller) {
                return boxed(|| search::abort(caller)).await;
            }
            return boxed(|| async { Recovery::new(caller).await?.abort().await }).await;
        };
        let (shards, phase) = {
            let mut state = transaction.state.lock();
            let phase = state.phase;
            if phase == Phase::Open {
                state.phase = Phase::Aborted;
            }
            // Once a commit has begun, the other shards follow its decider.
            let decider = state.decider().filter(|_| phase == Phase::Committing);
            (decider.map_or(state.shards(), |decider| [decider].into_iter().collect()), phase)
        };
        let caller = &Caller { transaction: Some(&transaction), ..*caller };
        let ask = |shard| caller.ask(shard, caller.command.body, Purpose::Release);
        let results = join_all(shards.iter().map(ask)).await;
        if phase != Phase::Committing {
            transaction.unpin();
        }
        results.into_iter().reduce(Result::and).unwrap_or_else(|| Err(aborted()))
    }

    /// A first statement that reached no shard from here may have been sent again, under the same number, to another
    /// proxy. This proxy's record then says nothing of the outcome.
    fn find_to_end(&self, caller: &Caller) -> Result<Option<Arc<Transaction>>> {
        let can_ask_shards = || {
            search::is_needed(caller)
                || caller.command.body.doc("recoveryToken").is_some_and(|token| !token.is_empty())
        };
        Ok(self.find(caller)?.filter(|own| !(own.has_reached_no_shard() && can_ask_shards())))
    }
}

impl Transaction {
    async fn commit(&self, caller: &Caller<'_>, habits: &Habits) -> Result<DocBuf> {
        let decider = {
            // While a first statement is on its way, no shard knows the transaction, and another proxy that is asked
            // to commit it reports an abort.
            let is_early = self.is_busy() && search::is_needed(caller);
            let _alone = self.take_turn().await;
            if is_early && self.is_open() {
                self.abandon(caller.cluster).await;
            }
            let (decider, phase, is_alone) = {
                let state = self.state.lock();
                (
                    state.decider().or(state.participants.keys().next().copied()),
                    state.phase,
                    state.participants.len() == 1 && state.probed.is_empty(),
                )
            };
            let decider = decider.filter(|_| phase != Phase::Aborted).ok_or_else(aborted)?;
            let joint = match phase {
                Phase::Open if !is_alone || self.may_see_half(caller) => {
                    boxed(|| self.prepare_or_abort(caller, decider, habits)).await?
                }
                _ => None,
            };
            let mut state = self.state.lock();
            match state.phase {
                Phase::Open => (state.phase, state.joint) = (Phase::Committing, joint.map(Arc::new)),
                Phase::Committing => {}
                Phase::Aborted => return Err(aborted()),
            }
            decider
        };
        let joint = self.state.lock().joint.clone();
        if let Some(joint) = joint {
            return boxed(|| self.conclude(caller, &joint)).await;
        }
        if self.check_leases(caller, decider).await.is_err() {
            self.abandon(caller.cluster).await;
            return boxed(|| async {
                outcome_on(caller, decider, self.envelope_on(decider, false).doc()).await
            })
            .await;
        }
        let reply = caller.send(decider, caller.command.body, &[], Purpose::Release).await?.reply;
        if reply.doc().flag("ok") || reply.doc().int("code") == Some(Code::NO_SUCH_TRANSACTION.0.into()) {
            self.unpin();
        }
        // A repeated joint commit must still give a time after that of every shard's part.
        let is_joint = self.state.lock().committers().len() > 1;
        Ok(if is_joint { reply.doc().without(&["operationTime", "$clusterTime"]).finish() } else { reply })
    }

    async fn prepare_or_abort(
        &self,
        caller: &Caller<'_>,
        decider: ShardId,
        habits: &Habits,
    ) -> Result<Option<Joint>> {
        let limit = caller
            .command
            .write_concern
            .and_then(|concern| concern.int("wtimeout"))
            .filter(|limit| *limit > 0);
        let limit = limit.map_or(caller.cluster.failover_wait(), |limit| Duration::from_millis(limit as u64));
        let slow = |_| Err(Error::new(Code::EXCEEDED_TIME_LIMIT, "a shard has no majority"));
        let error = match timeout(limit, self.prepare(caller, decider, habits)).await.unwrap_or_else(slow) {
            Ok(joint) => return Ok(joint),
            Err(error) => error,
        };
        self.abandon(caller.cluster).await;
        // Another attempt would meet the proxy's own refusals again.
        let is_final =
            !error.is_from_shard() && !error.is_transient() && !error.is(Code::SNAPSHOT_UNAVAILABLE);
        Err(match is_final || error.is(Code::TRANSACTION_TOO_LARGE) || error.is(Code::UNAUTHORIZED) {
            true => error.without_labels(),
            false => Error::new(Code::NO_SUCH_TRANSACTION, format!("the transaction was aborted: {error}")),
        })
    }

    /// Does all that comes before the decider's commit. The shards that only read commit now. If one of them has
    /// lost the transaction, what it read may have been cut short, so the others abort.
    async fn prepare(&self, caller: &Caller<'_>, decider: ShardId, habits: &Habits) -> Result<Option<Joint>> {
        let (shards, writers, table) = {
            let state = self.state.lock();
            (state.shards(), state.committers(), state.table.clone())
        };
        self.confirm_probes(caller).await?;
        self.check_moment(caller, habits).await?;
        // Only a majority's commit keeps what was read from being rolled back.
        let concern = match caller.command.write_concern {
            Some(concern) if writers.len() < 2 && matches!(concern.int("w"), Some(0 | 1)) => concern.to_buf(),
            _ => with_majority(caller),
        };
        let body = caller.command.body.with("writeConcern", concern);
        let commit = async |shard| fully_succeeded(caller.ask(shard, body.doc(), Purpose::Release).await?);
        let readers = try_join_all(
            shards.iter().filter(|&shard| shard != decider && !writers.contains(shard)).map(commit),
        );
        if writers.len() < 2 {
            return readers.await.and(Ok(None));
        }
        // A resolver ends the decider's transaction by aborting it, which does nothing to one that has yet to start.
        if !shards.contains(decider) {
            return Err(aborted());
        }
        shards.iter().try_for_each(|shard| caller.cluster.backend(shard)?.check_clock())?;
        caller.cluster.exclude_older_proxies(&writers).await?;
        // With an older token, another proxy would ask the wrong shard for the outcome.
        let token = caller.command.body.doc("recoveryToken");
        if token.is_some_and(|token| token.str("recoveryShardId") != Some(table.shard_name(decider))) {
            return Err(Error::new(
                Code::NO_SUCH_TRANSACTION,
                "the client has missed the reply to one of its writes",
            ));
        }
        caller.cluster.announce_intents(writers.iter().filter(|shard| *shard != decider)).await?;
        let (ledgers, statements) =
            (LiveLedgers(caller.cluster), LiveStatements { transaction: self, caller, decider });
        let commit = statements.commit(&writers);
        let (read, intents) = join(readers, commit.prepare(&ledgers, &statements)).await;
        read.and(intents.map(|intents| Some(Joint { commit, intents })))
    }

    async fn conclude(&self, caller: &Caller<'_>, joint: &Joint) -> Result<DocBuf> {
        let (ledgers, decider) = (LiveLedgers(caller.cluster), joint.commit.decider.shard);
        let statements = LiveStatements { transaction: self, caller, decider };
        let has_committed =
            caller.in_time(joint.commit.conclude(&ledgers, &statements, &joint.intents)).await?;
        let writers = {
            let mut state = self.state.lock();
            (state.phase, state.joint) =
                (if has_committed { Phase::Committing } else { Phase::Aborted }, None);
            state.writers.clone()
        };
        self.unpin();
        if !has_committed {
            return Err(aborted());
        }
        Ok(raw! { "writeConcernError" => await_concern(caller, &writers).await?, "ok" => 1.0 })
    }

    /// After a lease was revoked the range may have moved on, and then only a past commit may be reported.
    pub(super) async fn check_leases(&self, caller: &Caller<'_>, shard: ShardId) -> Result<()> {
        let shard = caller.cluster.shard(shard)?;
        for pin in self.pins() {
            match shard.admit(Some(&pin), caller.cluster.failover_wait()).await {
                Err(error) if error.is(Code::HOST_UNREACHABLE) => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    /// Aborts it everywhere, unless it has committed. Only a commit in doubt keeps its pins.
    pub async fn abandon(&self, cluster: &Arc<Cluster>) {
        let (shards, is_in_doubt, joint) = {
            let mut state = self.state.lock();
            let is_committing = state.phase == Phase::Committing;
            if state.phase == Phase::Aborted || (is_committing && state.pins.is_empty()) {
                return;
            }
            if !is_committing {
                state.phase = Phase::Aborted;
            }
            (state.shards(), is_committing, state.joint.clone())
        };
        if let Some(joint) = joint {
            match timeout(ABORT_WAIT, Box::pin(joint.commit.is_decided(&LiveLedgers(cluster)))).await {
                Ok(Ok(false)) => {}
                // Barriers wait for the intents from here on, and whoever sweeps their shards finishes them.
                Ok(Ok(true)) => return self.unpin(),
                Ok(Err(error)) if error.is(Code::TRANSACTION_TOO_OLD) => return self.unpin(),
                _ => return,
            }
        }
        let has_ended = async |shard| match cluster.backend(shard) {
            Ok(backend) => !self
                .abort_on(shard, &backend)
                .await
                .is_err_and(|error| error.is_transient() && !error.is(Code::NO_SUCH_TRANSACTION)),
            Err(_) => true,
        };
        let ended = timeout(ABORT_WAIT, join_all(shards.iter().map(has_ended))).await;
        if !is_in_doubt || ended.is_ok_and(|ended| ended.iter().all(|&has_ended| has_ended)) {
            self.unpin();
        }
    }

    /// Aborts it, unless its client has asked for the commit. The driver may then ask again on any connection.
    pub async fn abandon_unless_committing(&self, cluster: &Arc<Cluster>) {
        let _alone = self.take_turn().await;
        if self.is_open() {
            self.abandon(cluster).await;
        }
    }

    /// This goes under the proxy's account, since the user may have been dropped or have a new password.
    async fn abort_on(&self, shard: ShardId, backend: &Backend) -> Result<DocBuf> {
        let abort = raw! { "abortTransaction" => 1, "writeConcern" => raw! { "w" => 1 } };
        let abort = abort.into_builder().extend(self.envelope_on(shard, true).doc()).finish();
        backend.run_in(Lane::Release, None, abort).await
    }

    /// The shards keep the time limit. The proxy only follows, so that a forgotten transaction stops holding up
    /// moves.
    pub(super) async fn expire(&self, cluster: &Arc<Cluster>, now: Moment) {
        let first = self.state.lock().participants.values().map(|own| own.expires).min();
        let unstarted = || Some(self.began + cluster.default_backend().ok()?.transaction_lifetime());
        if first.or_else(unstarted).is_some_and(|expires| now > expires + Duration::from_secs(1)) {
            self.abandon(cluster).await;
        }
    }

    fn unpin(&self) {
        let mut state = self.state.lock();
        (state.pins, state.write_sets, state.footprint, state.open_intents, state.snapshot) =
            Default::default();
    }
}

/// The client's write concern, with `w: "majority"`.
pub(super) fn with_majority(caller: &Caller) -> DocBuf {
    caller.command.write_concern.map_or_else(majority, |concern| concern.with("w", "majority"))
}

/// A joint commit has waited for a majority. This waits for a client that asks for other members,
/// and gives the first shard's `writeConcernError`.
async fn await_concern(caller: &Caller<'_>, writers: &ShardSet) -> Result<Option<DocBuf>> {
    let is_met = |w: Value| w.as_str() == Some("majority") || matches!(w.as_int(), Some(0 | 1));
    let Some(concern) = caller.command.write_concern.filter(|concern| !concern.get("w").is_none_or(is_met))
    else {
        return Ok(None);
    };
    // A write that changes nothing waits for all that the shard has done before it.
    let nothing = raw! { "q" => raw! { "_id" => "" }, "limit" => 1 };
    let body = raw! { "delete" => LEDGER, "deletes" => list![nothing], "writeConcern" => concern, "$db" => OWN_DATABASE };
    let outside = Caller { transaction: None, ..caller.elevated() };
    let answers =
        try_join_all(writers.iter().map(|shard| outside.send(shard, body.doc(), &[], Purpose::Release)))
            .await?;
    let failure = |reply: &DocBuf| match reply.doc().flag("ok") {
        true => reply.doc().doc("writeConcernError").map(|error| error.to_buf()),
        false => Some(raw! { "code" => reply.doc().get("code"), "errmsg" => reply.doc().get("errmsg") }),
    };
    Ok(answers.iter().find_map(|answer| failure(&answer.reply)))
}
