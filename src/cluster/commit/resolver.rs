//! Finishes commits whose own proxy hasn't, and removes their records. Any number of proxies may do so at once.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};

use super::access::{Ended, Ledgers};
use super::redo::redo;
use crate::cluster::fence::LeasedShard;
use crate::cluster::fence::access::{LedgerView, ShardAccess};
use crate::cluster::fence::ledger::{Branch, Decision, Intent, Overwrite};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::ShardId;
use crate::core::wire::Timestamp;
use crate::support::clock::Clock;

const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// Records are deleted in batches, which saves each commit two commands.
const FORGET_PERIOD: Duration = Duration::from_millis(200);
/// This is longer than a driver goes on retrying a write.
const OVERWRITE_KEPT_SECONDS: u32 = 35 * 60;

/// What has become of a commit, once its decider's transaction has ended.
pub enum Verdict {
    /// It has committed, and some participants may have yet to.
    Pending(Decision),
    /// It has committed, and no participant has anything left to do.
    Finished,
    Aborted,
    /// No participant has anything left to do, and the decider no longer knows the outcome.
    Forgotten,
}

/// Aborts the decider's transaction unless it has committed, and reads the decision.
pub async fn verdict(ledgers: &impl Ledgers, id: &str, decider: &Branch) -> Result<Verdict> {
    // A shard leaves the cluster only when it has no decision left.
    let Some(shard) = unless_removed(ledgers, decider.shard).await? else { return Ok(Verdict::Forgotten) };
    let mut ledger = shard.read_ledger(LedgerView::Linearizable).await?;
    while ledger.decision(id).is_none() {
        ledgers.reach("end decider", decider.shard, &[]).await;
        let (term, ended) = (ledger.term, ledgers.abort(decider).await?);
        ledger = shard.read_ledger(LedgerView::Linearizable).await?;
        // In another term, the abort may have gone to a member that didn't have the transaction.
        if ledger.term == term && ledger.decision(id).is_none() {
            return Ok(match ended {
                Ended::Committed => Verdict::Finished,
                Ended::Aborted => Verdict::Aborted,
                Ended::Superseded => Verdict::Forgotten,
            });
        }
    }
    Ok(ledger.decision(id).cloned().map_or(Verdict::Forgotten, Verdict::Pending))
}

/// Returns once a majority of a decided commit's participant has its writes.
pub async fn apply(ledgers: &impl Ledgers, intent: &Intent) -> Result<()> {
    let id = intent.own.shard;
    ledgers.reach("commit participant", id, &intent.namespaces).await;
    if ledgers.commit(&intent.own).await? != Ended::Committed {
        let shard = ledgers.fence().shard(id)?;
        // A redo that finds nothing to do may have seen another's work, which a majority has yet to get.
        while !redo(ledgers, intent).await? {
            if shard.read_ledger(LedgerView::Linearizable).await?.open_intent(&intent.id).is_none() {
                break;
            }
        }
        shard.sweeps.hurry();
    }
    spend(ledgers, id, intent.record_ids());
    Ok(())
}

/// Ends the part of a commit that has no decision, and never will.
pub async fn discard(ledgers: &impl Ledgers, intent: &Intent) -> Result<()> {
    ledgers.abort(&intent.own).await?;
    ledgers.forget(intent.own.shard, &intent.record_ids()).await
}

/// Returns once a majority of every participant has the writes of a decided commit.
pub async fn complete(ledgers: &impl Ledgers, decider: ShardId, decision: &Decision) -> Result<()> {
    let complete_on = async |participant: &ShardId| {
        let Some(shard) = unless_removed(ledgers, *participant).await? else { return Ok(()) };
        match shard.read_ledger(LedgerView::Linearizable).await?.open_intent(&decision.id) {
            Some(intent) => apply(ledgers, intent).await,
            None => Ok(()),
        }
    };
    try_join_all(decision.participants.iter().map(complete_on)).await?;
    spend(ledgers, decider, [decision.record_id()]);
    Ok(())
}

/// A shard that this proxy doesn't know may also be one that it has yet to hear of.
async fn unless_removed<L: Ledgers>(
    ledgers: &L,
    shard: ShardId,
) -> Result<Option<Arc<LeasedShard<L::Shard>>>> {
    if ledgers.fence().shard(shard).is_err() {
        ledgers.reload().await?;
    }
    Ok(ledgers.fence().shard(shard).ok())
}

/// Has records deleted soon.
pub fn spend(ledgers: &impl Ledgers, shard: ShardId, record_ids: impl IntoIterator<Item = String>) {
    if let Ok(shard) = ledgers.fence().shard(shard) {
        shard.sweeps.spent.lock().extend(record_ids);
    }
}

/// Repeats a step for as long as a request waits for a failover.
pub async fn patiently<T, F: Future<Output = Result<T>>>(
    ledgers: &impl Ledgers,
    step: impl Fn() -> F,
) -> Result<T> {
    let fence = ledgers.fence();
    let began = fence.clock.now();
    loop {
        match step().await {
            Err(error) if error.is_transient() && fence.clock.now().since(began) < fence.failover_wait => {
                fence.clock.sleep(RETRY_PAUSE).await;
            }
            // Such an error would tell the client that the transaction is aborted.
            Err(error) => {
                let cause = format!("the transaction's outcome is unknown: {error}");
                return Err(Error::new(
                    Code::HOST_UNREACHABLE,
                    format!("{cause}; commit it again to find out"),
                ));
            }
            done => return done,
        }
    }
}

/// Resolves the overdue intents that the shard's sweeps show, and tidies its ledger. It never returns.
pub async fn attend<L: Ledgers>(ledgers: &L, shard: &LeasedShard<L::Shard>) {
    let resolving = async {
        let mut sweeps = shard.sweeps.changes();
        while sweeps.changed().await.is_ok() {
            let doubts = shard.sweeps.doubts().clone();
            join_all(doubts.overdue(shard.clock().now()).map(|(intent, _)| resolve(ledgers, shard, intent)))
                .await;
        }
    };
    let tidying = async {
        let mut sweeps = shard.sweeps.changes();
        while sweeps.changed().await.is_ok() {
            let _ = tidy(ledgers, shard).await;
        }
    };
    let forgetting = async {
        loop {
            shard.clock().sleep(FORGET_PERIOD).await;
            let spent = std::mem::take(&mut *shard.sweeps.spent.lock());
            // What this misses, a later sweep finds.
            if !spent.is_empty() {
                let _ = ledgers.forget(shard.id, &spent).await;
            }
        }
    };
    tokio::join!(biased; resolving, tidying, forgetting);
}

async fn resolve<L: Ledgers>(ledgers: &L, shard: &LeasedShard<L::Shard>, intent: &Intent) {
    let resolving = async {
        match verdict(ledgers, &intent.id, &intent.decider).await? {
            Verdict::Pending(_) => apply(ledgers, intent).await.map(|()| "committed"),
            // A decision goes only after a majority of every participant has committed.
            _ => discard(ledgers, intent).await.map(|()| "aborted"),
        }
    };
    let (name, namespaces) = (shard.name(), &intent.namespaces);
    match resolving.await {
        Ok(outcome) => {
            ledgers.count(outcome);
            tracing::info!(shard = name, ?namespaces, outcome, "finished a commit that had stalled");
            shard.sweeps.hurry();
        }
        Err(error) => {
            tracing::warn!(shard = name, ?namespaces, %error, "can't finish a commit yet");
            shard.clock().sleep(FORGET_PERIOD).await;
        }
    }
}

/// Removes the records that a proxy has left behind. It goes by what a majority has, since a marker that was
/// rolled back would leave its intent to be redone.
async fn tidy<L: Ledgers>(ledgers: &L, shard: &LeasedShard<L::Shard>) -> Result<()> {
    let (doubts, now) = (shard.sweeps.doubts().clone(), shard.clock().now());
    let is_old = |own: &&Overwrite| {
        doubts.time() > Some(Timestamp { time: own.until.time + OVERWRITE_KEPT_SECONDS, increment: 0 })
    };
    spend(ledgers, shard.id, doubts.overwrites.iter().filter(is_old).map(Overwrite::record_id));
    if !doubts.has_abandoned(now) {
        return Ok(());
    }
    let ledger = shard.read_ledger(LedgerView::Snapshot(None)).await?;
    let marked = ledger.marked.iter().filter(|intent| doubts.is_abandoned(&intent.id, now));
    spend(ledgers, shard.id, marked.flat_map(Intent::record_ids).chain(ledger.strays));
    let decisions = ledger.decisions.iter().filter(|decision| doubts.is_abandoned(&decision.id, now));
    join_all(decisions.map(|decision| complete(ledgers, shard.id, decision))).await;
    Ok(())
}
