//! What every job can do: change the catalog, and pass barriers.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::Hooks;
use super::direct::DirectClientWatch;
use super::meter::Meter;
use crate::cluster::context::Cluster;
use crate::cluster::fence::{Awaited, Barrier};
use crate::core::error::{Code, Error, Result};
use crate::core::plan::reached_from;
use crate::core::routing::{Change, Namespace, ShardId, Table};

/// The catalog works, but won't store a change.
pub const REFUSED: Code = Code(125, "CommandFailed");
const REFUSALS_WITH_LOG: u32 = 3;
const REFUSALS_MAX: u32 = 5;
const REFUSAL_PAUSE: Duration = Duration::from_millis(500);
const PROBE_WAIT: Duration = Duration::from_secs(1);

pub struct Leader {
    pub cluster: Arc<Cluster>,
    pub hooks: Arc<Hooks>,
    pub meter: Meter,
    pub direct_clients: DirectClientWatch,
    epoch: i64,
    committing: Mutex<()>,
    tokens: AtomicI64,
}

impl Leader {
    pub fn new(cluster: Arc<Cluster>, hooks: Arc<Hooks>, epoch: i64) -> Self {
        Leader {
            cluster,
            hooks,
            meter: Meter::default(),
            direct_clients: DirectClientWatch::default(),
            epoch,
            committing: Mutex::default(),
            tokens: AtomicI64::new(epoch << 32),
        }
    }

    /// Returns once the change is committed and loaded, waiting out a catalog that is down. It
    /// fails only if the change can't be built or stored, and then the change has had no effect. It
    /// never returns to a deposed leader.
    ///
    /// Only the end of the leadership may cancel it: the next change would take the same version.
    pub async fn commit(&self, build: impl FnOnce(&mut Change) -> Result<()>) -> Result<Arc<Table>> {
        let alone = self.committing.lock().await;
        let table = self.own(self.cluster.table()).await;
        let mut change = Change::new(&table);
        build(&mut change)?;
        let stored = self.store(change).await;
        drop(alone);
        // Its job may have to ask again, and must leave the catalog to the others meanwhile.
        if stored.is_err() {
            sleep(REFUSAL_PAUSE).await;
        }
        stored
    }

    /// No list of error codes tells an outage from a refusal. An attempt counts as refused if the
    /// catalog takes another write straight after it.
    async fn store(&self, mut change: Change<'_>) -> Result<Arc<Table>> {
        change.check_size()?;
        let (catalog, mut has_failed, mut refusals) = (&self.cluster.catalog, false, 0);
        loop {
            let failure = catalog.commit(&change).await.err();
            if let Some(error) = &failure {
                has_failed = true;
                tracing::warn!(%error, "a change of the catalog failed");
                let _ = catalog.abort_stalled().await;
            }
            // Nobody else commits in our epoch, so the next version is this change.
            if let Ok(loaded) = self.cluster.reload_unless_at(change.version).await
                && self.own(loaded.clone()).await.version >= change.version
            {
                if has_failed {
                    catalog.announce(&change);
                }
                return Ok(loaded);
            }
            if let Some(error) = failure
                && let Ok(Ok(true)) = timeout(PROBE_WAIT, catalog.rule_out(&change, PROBE_WAIT)).await
            {
                refusals += 1;
                match refusals {
                    REFUSALS_WITH_LOG => change.leave_out_log(),
                    REFUSALS_MAX => {
                        let cure = "see the log of the catalog's primary for the cause, and try again";
                        return Err(Error::new(
                            REFUSED,
                            format!("the change can't be stored ({error}); {cure}"),
                        ));
                    }
                    _ => {}
                }
            }
            sleep(Duration::from_millis(100)).await;
        }
    }

    /// For a command that nothing on the shard can fence. It never returns once a later leader has
    /// passed a barrier there, since that needs our lease to end or our table to show the new epoch.
    pub async fn confirm_lead(&self, shard: ShardId) -> Result<()> {
        self.cluster.shard(shard)?.admit(None, self.cluster.failover_wait()).await?;
        self.own(self.cluster.table()).await;
        Ok(())
    }

    async fn own(&self, table: Arc<Table>) -> Arc<Table> {
        if table.epoch != self.epoch {
            std::future::pending().await
        }
        table
    }

    /// Greater than every token that this or an earlier leader has drawn.
    pub fn draw_token(&self) -> i64 {
        self.tokens.fetch_add(1, Ordering::Relaxed) + 1
    }
}

/// A barrier for a namespace. It covers the views over it too, since a proxy that didn't know them
/// yet pinned only their names.
pub fn barrier(
    table: &Table,
    version: i64,
    namespace: &Namespace,
    shard: ShardId,
    awaited: Awaited,
) -> Barrier {
    let namespaces = views_over(table, namespace).chain([namespace.clone()]).collect();
    Barrier { shard, version, namespaces, awaited }
}

/// The listed views that may read a namespace.
pub fn views_over(table: &Table, namespace: &Namespace) -> impl Iterator<Item = Namespace> {
    let views = table.database(namespace.database()).map_or(&[][..], |database| &database.views);
    let views = views.iter().map(|view| Namespace::new(namespace.database(), &view.name));
    views.filter(|view| reached_from(table, view).map_or(true, |reached| reached.contains(namespace)))
}
