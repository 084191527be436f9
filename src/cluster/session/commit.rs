//! How a transaction ends.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use sha2::{Digest, Sha256};

use super::transaction::{Phase, Transaction, aborted};
use super::{Caller, Purpose, Sessions};
use crate::cluster::backend::{Backend, Lane};
use crate::cluster::context::Cluster;
use crate::core::command::majority;
use crate::core::error::{Code, Error, Result, fully_succeeded, succeeded};
use crate::core::routing::ShardId;
use crate::core::wire::DocBuf;
use crate::support::clock::Moment;

/// Younger transactions aren't worth asking their shards about.
const EXPIRY_CHECK_AGE: Duration = Duration::from_secs(5);

impl Sessions {
    pub async fn commit(&self, caller: &Caller<'_>) -> Result<DocBuf> {
        match self.find(caller)? {
            Some(transaction) => transaction.commit(caller).await,
            None => recover(caller).await,
        }
    }

    pub async fn abort(&self, caller: &Caller<'_>) -> Result<DocBuf> {
        let Some(transaction) = self.find(caller)? else {
            return caller.ask(written_shard(caller)?, caller.command.body, Purpose::Release).await;
        };
        let (participants, phase) = {
            let mut state = transaction.state.lock();
            let phase = state.phase;
            if phase == Phase::Open {
                state.phase = Phase::Aborted;
            }
            (state.participants.clone(), phase)
        };
        let ask = |shard| caller.ask(shard, caller.command.body, Purpose::Release);
        let results = join_all(participants.iter().map(ask)).await;
        if phase != Phase::Committing {
            transaction.unpin();
        }
        results.into_iter().reduce(Result::and).unwrap_or_else(|| Err(aborted()))
    }
}

impl Transaction {
    /// The shards that only read commit first. If one of them has lost the transaction, what it
    /// read may have been cut short, so the writer aborts.
    async fn commit(&self, caller: &Caller<'_>) -> Result<DocBuf> {
        let (participants, writer, phase) = {
            let state = self.state.lock();
            (state.participants.clone(), state.writer, state.phase)
        };
        let Some(decider) = writer.or(participants.iter().next()).filter(|_| phase != Phase::Aborted) else {
            return Err(aborted());
        };
        if phase == Phase::Open {
            // Only a majority's commit keeps what was read from being rolled back.
            let concern =
                caller.command.write_concern.map_or_else(majority, |concern| match concern.int("w") {
                    Some(0 | 1) => concern.to_buf(),
                    _ => concern.with("w", "majority"),
                });
            let body = caller.command.body.with("writeConcern", concern);
            let commit =
                async |shard| fully_succeeded(caller.ask(shard, body.doc(), Purpose::Release).await?);
            let committed =
                try_join_all(participants.iter().filter(|&shard| shard != decider).map(commit)).await;
            if let Err(error) = committed {
                self.abandon(caller.cluster).await;
                // Another attempt at this commit may have got further.
                if self.state.lock().phase != Phase::Aborted {
                    return recover_on(caller, decider).await;
                }
                return Err(Error::new(
                    Code::NO_SUCH_TRANSACTION,
                    format!("the transaction was aborted: {error}"),
                ));
            }
            let mut state = self.state.lock();
            if state.phase == Phase::Aborted {
                return Err(aborted());
            }
            state.phase = Phase::Committing;
        }
        // After a lease was revoked the range may have moved on, and then only a past commit may be reported.
        let shard = caller.cluster.shard(decider)?;
        for pin in self.pins() {
            if shard
                .admit(Some(&pin), caller.cluster.failover_wait())
                .await
                .is_err_and(|error| error.is(Code::HOST_UNREACHABLE))
            {
                self.abandon(caller.cluster).await;
                return recover_on(caller, decider).await;
            }
        }
        let reply = caller.send(decider, caller.command.body, &[], Purpose::Release).await?.reply;
        if reply.doc().flag("ok") || reply.doc().int("code") == Some(Code::NO_SUCH_TRANSACTION.0.into()) {
            self.unpin();
        }
        Ok(reply)
    }

    /// Aborts it everywhere, unless it has committed. Only a commit in doubt keeps its pins.
    pub async fn abandon(&self, cluster: &Cluster) {
        let (participants, is_in_doubt) = {
            let mut state = self.state.lock();
            let is_committing = state.phase == Phase::Committing;
            if state.phase == Phase::Aborted || (is_committing && state.pins.is_empty()) {
                return;
            }
            if !is_committing {
                state.phase = Phase::Aborted;
            }
            (state.participants.clone(), is_committing)
        };
        let has_ended = async |shard| match cluster.backend(shard) {
            Ok(backend) => !self
                .abort_on(&backend)
                .await
                .is_err_and(|error| error.is_transient() && !error.is(Code::NO_SUCH_TRANSACTION)),
            Err(_) => true,
        };
        let aborting = join_all(participants.iter().map(has_ended));
        let ended = tokio::time::timeout(Duration::from_secs(5), aborting).await;
        if !is_in_doubt || ended.is_ok_and(|ended| ended.iter().all(|&has_ended| has_ended)) {
            self.unpin();
        }
    }

    async fn abort_on(&self, backend: &Backend) -> Result<DocBuf> {
        let abort = raw! { "abortTransaction" => 1, "writeConcern" => raw! { "w" => 1 } };
        let abort = abort.doc().without(&[]).extend(self.envelope.doc()).finish();
        match (backend.run_in(Lane::Release, self.user.as_ref(), abort).await, &self.user) {
            // The user has been dropped, or has a new password.
            (Err(error), Some(user))
                if error.is(Code::AUTHENTICATION_FAILED) || error.is(Code::UNAUTHORIZED) =>
            {
                let digest = Sha256::digest(format!("{}@{}", user.name, user.database));
                let lsid = self.envelope.doc().doc("lsid").map(|lsid| lsid.with("uid", &digest[..]));
                backend
                    .run("admin", raw! { "killAllSessionsByPattern" => list![raw! { "lsid" => lsid }] })
                    .await
            }
            (result, _) => result,
        }
    }

    /// The shards keep the time limit; we only follow, so that a forgotten transaction stops
    /// holding up moves.
    pub(super) async fn expire(&self, cluster: &Cluster, now: Moment) {
        if now.since(self.began) < EXPIRY_CHECK_AGE {
            return;
        }
        let shard =
            self.state.lock().participants.iter().next().unwrap_or_else(|| cluster.table().default_shard());
        let limit = async {
            let ask = raw! { "getParameter" => 1, "transactionLifetimeLimitSeconds" => 1 };
            cluster
                .backend(shard)
                .ok()?
                .run("admin", ask)
                .await
                .ok()?
                .doc()
                .int("transactionLifetimeLimitSeconds")
        };
        let seconds = tokio::time::timeout(Duration::from_secs(1), limit).await.ok().flatten().unwrap_or(60);
        if now.since(self.began).as_secs() as i64 > seconds {
            self.abandon(cluster).await;
        }
    }

    fn unpin(&self) {
        self.state.lock().pins.clear();
    }
}

/// Committing a transaction that we didn't run would go around the pins of the proxy that did.
async fn recover(caller: &Caller<'_>) -> Result<DocBuf> {
    recover_on(caller, written_shard(caller)?).await
}

/// Aborts the transaction. A shard's refusal because it has committed is the one proof of success.
async fn recover_on(caller: &Caller<'_>, shard: ShardId) -> Result<DocBuf> {
    let ending = |name| {
        let concern =
            caller.command.write_concern.map_or_else(majority, |concern| concern.with("w", "majority"));
        caller.command.derive(raw! { name => 1, "writeConcern" => concern }).finish()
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

fn written_shard(caller: &Caller) -> Result<ShardId> {
    let Some(token) = caller.command.body.doc("recoveryToken") else {
        let message =
            "this proxy didn't run the transaction, and needs its recoveryToken to find the outcome";
        return Err(Error::new(Code(50940, "Location50940"), message));
    };
    // A transaction that wrote nothing can safely run again.
    caller.cluster.table().shard_named(token.str("recoveryShardId").ok_or_else(aborted)?)
}
