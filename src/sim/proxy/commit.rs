//! Stands in for the code in `session` that ends a transaction, on its own proxy or on another. The steps of a
//! commit on several shards are the real ones. Each answer tells whether the transaction has committed, and
//! after an error that is unknown.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;

use super::exchange::Kind;
use super::ledgers::{ModelLedgers, branch};
use super::transaction::Phase;
use super::{FAILOVER_WAIT, Proxy, Transaction};
use crate::cluster::commit::access::Ended;
use crate::cluster::commit::protocol::Commit;
use crate::cluster::commit::resolver::{self, Verdict};
use crate::cluster::fence::ledger::Intent;
use crate::core::error::{Code, Result};
use crate::core::routing::ShardId;
use crate::sim::model::{Concern, Ending, Name, Reply, namespace_of, refusal};
use crate::sim::rivals::check_values;

const ABORT_WAIT: Duration = Duration::from_secs(5);
const EXPIRY_PERIOD: Duration = Duration::from_secs(1);
/// mongod writes a note before it tells a majority's commit that there is no such transaction.
const CLIENT_COMMIT: Ending = Ending { otherwise: Concern::Linearizable, ..Ending::COMMIT };

pub fn commit_id(name: Name) -> String {
    format!("{}-{}", name.session, name.number)
}

impl Transaction {
    pub async fn commit(&self) -> Result<bool> {
        self.prepare().await;
        if self.phase.get() == Phase::Aborted {
            return Ok(false);
        }
        let (proxy, joint) = (&self.proxy, self.joint.borrow().clone());
        if let Some((commit, intents)) = joint.as_deref() {
            let has_committed = commit.conclude(&ModelLedgers(proxy), self, intents).await?;
            self.phase.set(if has_committed { Phase::Committing } else { Phase::Aborted });
            drop((self.joint.take(), self.pins.take()));
            proxy.world.count(if has_committed { "joint commits" } else { "joint aborts" });
            return Ok(has_committed);
        }
        if self.check_leases().await.is_err() {
            self.abandon().await;
            return proxy.outcome_on(self.decider(), self.name).await;
        }
        let has_committed = has_committed(proxy.release(self.decider(), self.name, CLIENT_COMMIT).await?)?;
        drop(self.pins.take());
        Ok(has_committed)
    }

    /// Does all that comes before the decider's commit, or else aborts.
    async fn prepare(&self) {
        let _alone = self.preparing.lock().await;
        let mut joint = None;
        if self.phase.get() == Phase::Open && self.shards() != [self.decider()] {
            joint =
                self.proxy.process.timeout(FAILOVER_WAIT, self.prepare_joint()).await.and_then(Result::ok);
            if joint.is_none() {
                self.abandon().await;
            }
        }
        if self.phase.get() == Phase::Open {
            self.phase.set(Phase::Committing);
            self.joint.replace(joint.map(Rc::new));
        }
    }

    async fn prepare_joint(&self) -> Result<(Commit, Vec<Intent>)> {
        let own = |shard| branch(shard, self.name_on(shard));
        let commit = Commit {
            id: commit_id(self.name),
            decider: own(self.decider()),
            participants: self
                .shards()
                .into_iter()
                .filter(|shard| *shard != self.decider())
                .map(own)
                .collect(),
            namespaces: self.pins.borrow().keys().copied().map(namespace_of).collect(),
        };
        let intents = commit.prepare(&ModelLedgers(&self.proxy), self).await?;
        Ok((commit, intents))
    }

    /// After a lease was revoked the range may have moved on, and then only a past commit may be reported.
    pub(super) async fn check_leases(&self) -> Result<()> {
        let (shard, pins) = (self.proxy.fence.shard(self.decider())?, self.pins.borrow().clone());
        for pin in pins.values() {
            match shard.admit(Some(pin), FAILOVER_WAIT).await {
                Err(error) if error.is(Code::HOST_UNREACHABLE) => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    /// Lets go of the transaction when its time is up, or its client has given up or gone on.
    pub fn abandon_after(self: Rc<Self>, wait: Duration) {
        self.proxy.clone().spawn(async move |proxy| {
            proxy.process.sleep(wait).await;
            while self.phase.get() == Phase::Open || !self.pins.borrow().is_empty() {
                self.abandon().await;
                proxy.process.sleep(EXPIRY_PERIOD).await;
            }
        });
    }

    /// Aborts it everywhere, unless it has committed. Only a commit in doubt keeps its pins.
    pub(super) async fn abandon(&self) {
        let (proxy, is_in_doubt, joint) =
            (&self.proxy, self.phase.get() == Phase::Committing, self.joint.borrow().clone());
        if self.phase.get() == Phase::Aborted || (is_in_doubt && self.pins.borrow().is_empty()) {
            return;
        }
        if !is_in_doubt {
            self.phase.set(Phase::Aborted);
        }
        if let Some((commit, _)) = joint.as_deref() {
            match proxy.process.timeout(ABORT_WAIT, commit.is_decided(&ModelLedgers(proxy))).await {
                Some(Ok(false)) => {}
                Some(Ok(true)) => return drop(self.pins.take()),
                Some(Err(error)) if error.is(Code::TRANSACTION_TOO_OLD) => return drop(self.pins.take()),
                _ => return,
            }
        }
        let abort = |shard| proxy.end(shard, self.name_on(shard), Ending::ABORT);
        let ended = proxy.process.timeout(ABORT_WAIT, join_all(self.shards().into_iter().map(abort))).await;
        if !is_in_doubt || ended.is_some_and(|ended| ended.iter().all(Result::is_ok)) {
            drop(self.pins.take());
        }
    }

    fn shards(&self) -> Vec<ShardId> {
        self.participants.borrow().keys().copied().collect()
    }
}

impl Proxy {
    /// Answers a commit of another proxy's transaction. It uses only what the recovery token says of that.
    pub async fn recover(self: &Rc<Self>, transaction: &Transaction) -> Result<bool> {
        let (ledgers, shard, name) = (ModelLedgers(self), transaction.decider(), transaction.name);
        let (id, decider) = (commit_id(name), branch(shard, name));
        self.world.count("commits retried on another proxy");
        let verdict = resolver::patiently(&ledgers, || resolver::verdict(&ledgers, &id, &decider)).await?;
        if let Verdict::Pending(decision) = verdict {
            resolver::patiently(&ledgers, || resolver::complete(&ledgers, shard, &decision)).await?;
        }
        let has_committed = self.outcome_on(shard, name).await?;
        if !has_committed {
            let abort = |shard| self.end(shard, transaction.name_on(shard), Ending::ABORT);
            self.process.timeout(ABORT_WAIT, join_all(self.table().shard_ids().iter().map(abort))).await;
        }
        Ok(has_committed)
    }

    /// Ends a transaction under the lease, as its client would.
    pub(super) async fn release(
        self: &Rc<Self>,
        shard: ShardId,
        name: Name,
        ending: Ending,
    ) -> Result<Ended> {
        let world = self.world.clone();
        let serve = move |reply: Reply<Ended>, _| {
            reply.end(name, ending);
            check_values(&world);
        };
        let ended = self.exchange((shard, None), Kind::Own, serve).await;
        note!(self.world, "{self} ends {name:?} on {shard:?}: {ended:?}");
        ended
    }

    /// Aborts the transaction on one shard, unless it has committed.
    async fn outcome_on(self: &Rc<Self>, shard: ShardId, name: Name) -> Result<bool> {
        match self.release(shard, name, Ending { commits: false, ..CLIENT_COMMIT }).await? {
            Ended::Committed => has_committed(self.release(shard, name, CLIENT_COMMIT).await?),
            ended => has_committed(ended),
        }
    }
}

fn has_committed(ended: Ended) -> Result<bool> {
    match ended {
        Ended::Superseded => Err(refusal(Code::TRANSACTION_TOO_OLD)),
        _ => Ok(ended == Ended::Committed),
    }
}
