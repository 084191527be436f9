//! A proxy's watch for a shard or a catalog that is no longer the one that it knew.

use std::collections::HashMap;
use std::sync::OnceLock;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{Cluster, Shard};
use crate::cluster::backend::Membership;
use crate::cluster::catalog::IdentityRecord;
use crate::cluster::fence::access::{GateAccess, ReadLevel, Sight};
use crate::cluster::fence::gate::OPERATION_TIMEOUT;
use crate::cluster::fence::locked_out;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::ShardId;
use crate::core::routing::records::ShardRecord;

const PERIOD: Duration = Duration::from_secs(2);
/// How long a start waits for the other shards, once one has vouched for the catalog.
const STRAGGLER_WAIT: Duration = Duration::from_secs(2);
const PROBLEM_WAIT: Duration = Duration::from_secs(2);
const START_POLL: Duration = Duration::from_millis(5);

/// The highest values that this proxy has seen. A majority had each of them.
#[derive(Default)]
pub(super) struct Witness {
    seen: Mutex<HashMap<ShardId, Seen>>,
    /// Once the catalog is no longer to be trusted, this holds the reason until the proxy ends.
    fault: OnceLock<Error>,
    disowned: CancellationToken,
}

#[derive(Clone, Copy, Default)]
struct Seen {
    in_catalog: i64,
    in_gate: i64,
    required: i64,
}

impl Seen {
    fn is_ahead_of(self, counter: i64, version: i64) -> bool {
        self.in_catalog > counter || self.in_gate > counter + 1 || self.required > version
    }
}

impl Witness {
    fn note(&self, shard: ShardId, new: Seen) -> Seen {
        let mut all = self.seen.lock();
        let old = all.entry(shard).or_default();
        *old = Seen {
            in_catalog: old.in_catalog.max(new.in_catalog),
            in_gate: old.in_gate.max(new.in_gate),
            required: old.required.max(new.required),
        };
        *old
    }

    pub(super) fn note_catalog(&self, record: &IdentityRecord, shards: impl Iterator<Item = ShardId>) {
        shards.for_each(|id| _ = self.note(id, Seen { in_catalog: record.counter(id), ..Seen::default() }));
    }
}

impl Cluster {
    /// Awaits a linearizable read of the gate, and lets requests and jobs reach the shard only if it is in
    /// step with the catalog.
    pub(super) async fn check_identity(
        &self,
        shard: &Shard,
        reading: impl Future<Output = Result<Sight>>,
    ) -> Result<Sight> {
        let (backend, cluster_id) = (&shard.backend, self.catalog.cluster_id);
        let refuse = |cause: Error| {
            backend.trust().refuse(cause.clone());
            cause
        };
        self.check_catalog().map_err(refuse)?;
        let (outages, before) = (backend.trust().outages(), self.witness.note(shard.id, Seen::default()));
        let (gate, time) = reading.await?;
        if let Some(objection) = gate.objection(cluster_id, shard.id, before.in_catalog.max(before.in_gate)) {
            return Err(refuse(objection.to_error(self.table().shard_name(shard.id), &gate)));
        }
        let shown = Seen { in_gate: gate.count_for(shard.id), required: gate.required, in_catalog: 0 };
        let seen = self.witness.note(shard.id, shown);
        // Only the first read of a gate may need the catalog, which can be down. The watch compares the later
        // ones.
        if !backend.trust().has_been_cleared() && seen.is_ahead_of(seen.in_catalog, self.table().version) {
            let silent = |_| Error::new(Code::EXCEEDED_TIME_LIMIT, "the catalog doesn't answer");
            timeout(OPERATION_TIMEOUT, self.compare_catalog()).await.map_err(silent)??;
        }
        self.check_catalog().map_err(refuse)?;
        backend.clear(outages);
        Ok((gate, time))
    }

    /// Why this proxy can't use the shard just now, for an operator.
    pub async fn problem_of(&self, id: ShardId) -> Option<String> {
        let shard = self.shard(id).ok()?;
        let answer =
            tokio::join!(shard.admit(None, PROBLEM_WAIT), timeout(PROBLEM_WAIT, shard.backend.latest_time()));
        match (shard.backend.trust().refusal(), answer) {
            (Some(refusal), _) => Some(refusal.to_string()),
            (None, (Ok(_), Ok(Ok(_)))) => None,
            (None, (_, Ok(Err(error)))) if shard.backend.has_primary() => Some(error.to_string()),
            (None, _) => Some(match shard.backend.trust().failure() {
                Some(failure) if shard.backend.has_primary() => {
                    format!("this proxy gets no lease: {failure}")
                }
                _ => "no primary answers; if its members have changed, give them with `shardgate add-shard`"
                    .to_owned(),
            }),
        }
    }

    /// Fails once the catalog is known to be from the past, or to serve a recovered cluster.
    pub fn check_catalog(&self) -> Result<()> {
        self.witness.fault.get().cloned().map_or(Ok(()), Err)
    }

    /// Returns when [`Cluster::check_catalog`] begins to fail.
    pub async fn disowned(&self) {
        self.witness.disowned.cancelled().await;
    }

    /// Only a shard on another replica set can show that the catalog is from the past, so a start
    /// waits for one as long as a failover may take.
    pub async fn await_witnesses(&self) -> Result<()> {
        let began = Instant::now();
        let mut others = Vec::from_iter(self.fence.shards().values().map(|shard| shard.backend.clone()));
        others.retain(|backend| backend.name != self.catalog.backend().name);
        loop {
            self.check_catalog()?;
            let mut trusts = others.iter().map(|backend| backend.trust());
            let has_vouched = trusts.clone().any(|trust| trust.has_been_cleared());
            if trusts.all(|trust| trust.has_been_cleared() || trust.refusal().is_some())
                || (has_vouched && began.elapsed() >= STRAGGLER_WAIT)
            {
                return self.check_catalog();
            }
            if began.elapsed() >= self.failover_wait() {
                tracing::warn!(
                    "starting, though no other shard is in reach to show that the catalog is current"
                );
                return Ok(());
            }
            sleep(START_POLL).await;
        }
    }

    /// Runs for as long as it is polled.
    pub(super) async fn watch_identity(&self) {
        let compare = async {
            while self.check_catalog().is_ok() {
                sleep(PERIOD).await;
                // An outage shows elsewhere, and proves nothing.
                let _ = timeout(self.failover_wait(), self.compare_catalog()).await;
            }
        };
        let follow = async {
            loop {
                sleep(PERIOD / 2).await;
                join_all(self.table().shards().iter().map(|record| self.look_for(record))).await;
            }
        };
        let find_catalog = async {
            loop {
                sleep(PERIOD / 2).await;
                let _ = timeout(self.failover_wait(), self.look_for_catalog()).await;
            }
        };
        tokio::join!(compare, follow, find_catalog);
    }

    /// Asks the gates where the catalog is, in case it has moved and its old replica set was switched off before this
    /// proxy noticed.
    async fn look_for_catalog(&self) -> Option<()> {
        let (home, table) = (Some(self.catalog.backend()).filter(|home| !home.has_primary())?, self.table());
        let shards = Vec::from_iter(table.shard_ids().iter().flat_map(|id| self.shard(id)));
        let up = shards.iter().filter(|shard| shard.backend.has_primary());
        let gates = join_all(up.map(|shard| shard.read_gate(ReadLevel::Local))).await;
        let latest =
            gates.into_iter().flatten().filter_map(|(gate, _)| gate.counter).max_by_key(|own| own.version);
        let latest = latest.filter(|own| own.version > table.version && own.catalog_set() != home.name)?;
        self.catalog.look_at(&latest.catalog, latest.version).await.ok()
    }

    /// What was seen is taken before the catalog is read, so the catalog must have all of it.
    async fn compare_catalog(&self) -> Result<()> {
        let (table, seen) = (self.table(), self.witness.seen.lock().clone());
        let ahead = |record: &IdentityRecord, version| {
            let ahead = seen.iter().filter(|(id, seen)| seen.is_ahead_of(record.counter(**id), version));
            ahead.map(|(id, _)| *id).max()
        };
        let (mut record, mut version) = (self.catalog.identity().await?, table.version);
        if ahead(&record, version).is_some() {
            (record, version) = self.catalog.latest_identity().await?;
        }
        let set = &self.catalog.backend().name;
        if record.recovering || record.cluster.is_some_and(|id| id != self.catalog.cluster_id) {
            self.disown(format!("`shardgate recover` has run on the catalog on {set}; restart this proxy"));
        } else if let Some(shard) = ahead(&record, version) {
            self.disown(format!(
                "the catalog on {set} was restored from the past or has lost data: the shard {} has seen a later \
                 one, so its routing may be wrong and nothing is served; bring back the latest data of {set}, or \
                 stop the proxies and run `shardgate recover`, and then start them again",
                table.shard_name(shard)
            ));
        }
        self.witness.note_catalog(&record, table.shard_ids().iter());
        self.check_catalog()
    }

    fn disown(&self, cause: String) {
        let fault = self.witness.fault.get_or_init(|| locked_out(cause));
        self.backends().iter().for_each(|backend| backend.trust().refuse(fault.clone()));
        self.witness.disowned.cancel();
    }

    /// Finds a shard at the address that the catalog has, if the driver doesn't.
    async fn look_for(&self, record: &ShardRecord) -> Option<()> {
        let (shard, listed) = (self.shard(record.number).ok()?, Membership::at(&record.host));
        let overlooked = async || match shard.lease_left().is_zero() && self.check_catalog().is_ok() {
            true => shard.backend.overlooked_members(listed.hosts()).await,
            false => None,
        };
        overlooked().await?;
        // After an ordinary election, the driver needs only a moment.
        sleep(PERIOD).await;
        let hosts = overlooked().await?;
        tracing::info!(shard = record.name, ?hosts, "looking for the shard's members anew");
        shard.backend.rediscover(&hosts).ok()
    }
}
