//! The I/O of barriers.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use tokio::time::{Instant, sleep};

use super::Cluster;
use super::barrier::{Awaited, Barrier, BarrierProgress, BarrierStep};
use super::expiry::limit_after;
use super::gate::GateStore;
use super::lease::incarnation_of;
use super::quarantine::is_connected;
use crate::cluster::backend::{Backend, Lane};
use crate::core::error::{Code, Error, Result};
use crate::support::clock::Moment;

const POLL_PAUSE_MAX: Duration = Duration::from_millis(100);
const EXPIRY_POLL: Duration = Duration::from_millis(250);
/// Longer than it takes to strike a dead proxy.
const FIRST_REPORT: Duration = Duration::from_secs(10);

impl Cluster {
    /// Waits for live proxies as long as it takes, and fails if a shard stays out of reach.
    pub async fn pass(&self, barriers: &[Barrier]) -> Result<()> {
        let passing = try_join_all(barriers.iter().map(|barrier| self.pass_one(barrier, None)));
        Lane::Barrier.carry(passing).await.map(drop)
    }

    /// Notes that a proxy has fallen silent, for [`Cluster::revoke_suspects`].
    pub fn suspect(&self, incarnation: &str) {
        self.suspect.send_replace(Some((incarnation.to_owned(), self.table().version)));
    }

    /// Strikes a silent proxy from all gates at once, so that jobs don't wait out its lease on one
    /// shard after another. Only speed depends on it.
    pub async fn revoke_suspects(&self) {
        let mut suspects = self.suspect.subscribe();
        loop {
            let suspect = suspects.borrow_and_update().clone();
            if let Some((incarnation, version)) = &suspect {
                let revoke = async |shard| {
                    let barrier = Barrier {
                        shard,
                        version: *version,
                        namespaces: Vec::new(),
                        awaited: Awaited::Writes,
                    };
                    Lane::Barrier.carry(self.pass_one(&barrier, Some(incarnation))).await
                };
                join_all(self.table().shards().iter().map(|shard| revoke(shard.number))).await;
            }
            let _ = suspects.changed().await;
        }
    }

    async fn pass_one(&self, barrier: &Barrier, suspect: Option<&str>) -> Result<()> {
        let backend = self.backend(barrier.shard)?;
        let store = GateStore { backend: &backend, cluster_id: self.catalog.cluster_id };
        let mut progress = BarrierProgress::new(barrier).suspecting(suspect);
        let (began, mut reached, mut next_report) = (Instant::now(), None, FIRST_REPORT);
        let mut must_raise = true;
        loop {
            let gate = if must_raise {
                store.raise(barrier.version).await
            } else {
                store.read("local").await.map(|(gate, _)| gate)
            };
            let step = match gate {
                Ok(gate) => progress.next(&gate, Moment::now()),
                Err(error)
                    if error.is_transient() && reached.unwrap_or(began).elapsed() < self.failover_wait() =>
                {
                    progress.forgive_silence();
                    sleep(POLL_PAUSE_MAX).await;
                    continue;
                }
                Err(error) => return Err(error),
            };
            (reached, must_raise) = (Some(Instant::now()), step == BarrierStep::Confirm);
            match step {
                BarrierStep::Passed => return Ok(()),
                BarrierStep::Confirm => {}
                BarrierStep::Wait => {
                    if began.elapsed() >= next_report {
                        next_report *= 4;
                        let (shard, namespaces) = (&backend.name, &barrier.namespaces);
                        tracing::info!(shard, ?namespaces, "a job waits for {}", barrier.awaited.describe());
                    }
                    sleep((began.elapsed() / 8).min(POLL_PAUSE_MAX)).await;
                }
                BarrierStep::Revoke(name) => {
                    tracing::warn!(shard = backend.name, proxy = name, "striking a silent proxy");
                    store.revoke(&name).await?;
                    if suspect.is_none() {
                        self.suspect(incarnation_of(&name));
                    }
                }
                BarrierStep::KillOperations(name) => outlast_and_kill(&store, &name).await?,
            }
        }
    }

    /// How long a request waits for a primary or a lease.
    pub fn failover_wait(&self) -> Duration {
        Duration::from_millis(self.settings.failover_wait_ms)
    }
}

/// Ends what a struck proxy is running on a shard, once the shard would refuse its harmful late writes.
async fn outlast_and_kill(store: &GateStore<'_>, name: &str) -> Result<()> {
    let backend = store.backend;
    let limit = limit_after(backend.latest_time().await?);
    tracing::info!(
        shard = backend.name,
        proxy = name,
        ?limit,
        "a struck proxy's late writes expire at this cluster time"
    );
    loop {
        // A linearizable read is a write too, and so moves the clock of an idle shard.
        let (gate, now) = store.read("linearizable").await?;
        if gate.revoked.get(name).is_none_or(|revocation| revocation.killed.is_some()) {
            return Ok(());
        }
        kill_operations(backend, name).await?;
        // A dead proxy has no connection left, and so needs no quarantine.
        if !is_connected(backend, name).await? {
            return store.forget(name).await;
        }
        match now.filter(|now| *now >= limit) {
            Some(now) => return store.stamp_revocation(name, "expelled", now).await,
            None => sleep(EXPIRY_POLL).await,
        }
    }
}

/// Returns once the primary runs nothing, and has no transaction open, for that registration.
async fn kill_operations(backend: &Backend, name: &str) -> Result<()> {
    let primary = backend.primary().await?;
    let busy = list![raw! { "active" => true }, raw! { "transaction" => raw! { "$exists" => true } }];
    for _ in 0..100 {
        let operations = primary.operations(raw! { "appName" => name, "$or" => &busy }).await?;
        if operations.is_empty() {
            return Ok(());
        }
        for id in operations.iter().filter_map(|operation| operation.doc().get("opid")) {
            primary.run("admin", raw! { "killOp" => 1, "op" => id }).await?;
        }
        primary.kill_transactions(&operations).await?;
        sleep(POLL_PAUSE_MAX).await;
    }
    Err(Error::new(Code::EXCEEDED_TIME_LIMIT, format!("operations of the struck proxy {name} won't end")))
}
