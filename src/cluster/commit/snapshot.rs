//! Picks the cluster times at which all shards can be read as one.
//!
//! A commit lands on its decider a moment before it lands on a participant. At a time in between it is *torn*:
//! the decider's snapshot has its decision, and the participant's has its intent without the marker.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use parking_lot::Mutex;

use super::access::Ledgers;
use crate::cluster::fence::access::{LedgerView, ShardAccess};
use crate::cluster::fence::ledger::Ledger;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Namespace, ShardId, ShardSet};
use crate::core::wire::Timestamp;
use crate::support::clock::Clock;
use crate::support::fresh::Fresh;

/// A shard that takes longer is left for the reads that need it to check.
const SHARD_WAIT: Duration = Duration::from_secs(1);
/// This is longer than it takes to finish a dead proxy's commit. A commit that stays torn for longer than this
/// stops only the reads of its own collections.
const TEAR_WAIT: Duration = Duration::from_secs(6);
const TEAR_POLL_MAX: Duration = Duration::from_millis(100);
const SNAPSHOTS_KEPT: usize = 1024;

/// What picking a time needs, beside the ledgers.
pub trait Pauses: Ledgers {
    /// Asks the commits that have yet to store their intents on the shard to wait, or lets them go on.
    async fn pause_commits(&self, shard: ShardId, is_paused: bool) -> Result<()>;

    /// Returns once a majority of the shard has every write up to `time`, and no more can come.
    async fn reach_time(&self, shard: ShardId, time: Timestamp) -> Result<()>;
}

/// One cluster time, and what is known to be torn at it.
pub struct Snapshot {
    pub time: Timestamp,
    /// For each shard that has been checked, the collections that lack a part of a committed transaction.
    torn: Mutex<BTreeMap<ShardId, Vec<Namespace>>>,
}

#[derive(Default)]
pub struct Snapshots {
    last: Fresh<Arc<Snapshot>>,
    recent: Mutex<VecDeque<Arc<Snapshot>>>,
}

impl Snapshots {
    /// Gives a snapshot with every write that was acknowledged before the call. One choice serves all who asked
    /// before it began.
    pub async fn latest(&self, ledgers: &impl Pauses) -> Arc<Snapshot> {
        self.last.get(self.choose(ledgers)).await
    }

    /// Gives the snapshot at a time that a client has named.
    pub fn at(&self, time: Timestamp) -> Arc<Snapshot> {
        let mut recent = self.recent.lock();
        if let Some(known) = recent.iter().find(|known| known.time == time) {
            return known.clone();
        }
        let snapshot = Arc::new(Snapshot { time, torn: Mutex::default() });
        recent.truncate(SNAPSHOTS_KEPT - 1);
        recent.push_front(snapshot.clone());
        snapshot
    }

    async fn choose(&self, ledgers: &impl Pauses) -> Arc<Snapshot> {
        let (clock, mut shards) = (&ledgers.fence().clock, answering(ledgers).await);
        let (began, mut paused) = (clock.now(), ShardSet::default());
        let snapshot = loop {
            let snapshot = self.at(ledgers.now());
            if snapshot.unchecked(&shards).is_empty() && !snapshot.is_torn() {
                break snapshot;
            }
            let read = async |shard| {
                Some((shard, clock.timeout(SHARD_WAIT, snapshot.read(ledgers, shard)).await?.ok()?))
            };
            let seen = BTreeMap::from_iter(join_all(shards.iter().map(read)).await.into_iter().flatten());
            shards = seen.keys().copied().collect();
            shards.iter().for_each(|shard| snapshot.judge(shard, &seen));
            let waited = clock.now().since(began);
            if !snapshot.is_torn() || waited >= TEAR_WAIT {
                break snapshot;
            }
            if paused.is_empty() {
                paused = shards.clone();
                pause(ledgers, &paused, true).await;
            } else {
                clock.sleep((waited / 8).min(TEAR_POLL_MAX)).await;
                // The commit may be another proxy's, and this proxy's clock then doesn't move by itself.
                shards = answering(ledgers).await;
            }
        };
        pause(ledgers, &paused, false).await;
        snapshot
    }
}

/// Takes the cluster time past the last write of each shard that answers, and gives those shards.
pub async fn answering(ledgers: &impl Ledgers) -> ShardSet {
    let fence = ledgers.fence();
    let ask = async |id| {
        let shard = fence.shard(id).ok().filter(|shard| shard.has_primary())?;
        fence.clock.timeout(SHARD_WAIT, shard.latest_time()).await?.ok().and(Some(id))
    };
    join_all(fence.routes.table().shard_ids().iter().map(ask)).await.into_iter().flatten().collect()
}

/// A commit that misses the request only makes the choice take longer.
pub async fn pause(ledgers: &impl Pauses, shards: &ShardSet, is_paused: bool) {
    let clock = &ledgers.fence().clock;
    join_all(shards.iter().map(|shard| clock.timeout(SHARD_WAIT, ledgers.pause_commits(shard, is_paused))))
        .await;
}

impl Snapshot {
    /// Makes these shards readable at this time, and fails if the namespaces there lack a part of a commit.
    pub async fn check(
        &self,
        ledgers: &impl Pauses,
        shards: &ShardSet,
        namespaces: &[Namespace],
    ) -> Result<()> {
        let unchecked = self.unchecked(shards);
        let read = async |shard| Ok::<_, Error>((shard, self.read(ledgers, shard).await?));
        let mut seen = BTreeMap::from_iter(try_join_all(unchecked.iter().map(read)).await?);
        let deciders = seen.values().flat_map(|ledger| &ledger.open).map(|intent| intent.decider.shard);
        let deciders: ShardSet = deciders.filter(|decider| !seen.contains_key(decider)).collect();
        seen.extend(try_join_all(deciders.iter().map(read)).await?);
        unchecked.iter().for_each(|shard| self.judge(shard, &seen));
        let torn = self.torn.lock();
        let mut torn = shards.iter().filter_map(|shard| torn.get(&shard)).flatten();
        match torn.find(|own| namespaces.iter().any(|read| read.overlaps(own))) {
            None => Ok(()),
            Some(namespace) => Err(Error::new(
                Code::SNAPSHOT_UNAVAILABLE,
                format!(
                    "at the cluster time {}, a transaction that wrote to {namespace} had committed on only some of \
                     its shards; read a newer snapshot",
                    self.time
                ),
            )),
        }
    }

    fn unchecked(&self, shards: &ShardSet) -> ShardSet {
        let torn = self.torn.lock();
        shards.iter().filter(|shard| !torn.contains_key(shard)).collect()
    }

    fn is_torn(&self) -> bool {
        self.torn.lock().values().any(|namespaces| !namespaces.is_empty())
    }

    async fn read(&self, ledgers: &impl Pauses, shard: ShardId) -> Result<Ledger> {
        ledgers.reach_time(shard, self.time).await?;
        ledgers.fence().shard(shard)?.read_ledger(LedgerView::Snapshot(Some(self.time))).await
    }

    /// Records what is torn on the shard, if `seen` has the ledger of each decider that matters.
    fn judge(&self, shard: ShardId, seen: &BTreeMap<ShardId, Ledger>) {
        let mut torn = Vec::new();
        for intent in seen.get(&shard).into_iter().flat_map(|ledger| &ledger.open) {
            let Some(decider) = seen.get(&intent.decider.shard) else { return };
            torn.extend(intent.namespaces.iter().filter(|_| decider.decision(&intent.id).is_some()).cloned());
        }
        self.torn.lock().insert(shard, torn);
    }
}
