//! One proxy's time as the leader. Its changes of the catalog take effect only while its epoch lasts.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use tokio::sync::{Mutex, MutexGuard};

use crate::cluster::fence::Fence;
use crate::cluster::fence::access::{FenceOwner, ShardAccess};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Change, ShardId, Table};
use crate::support::clock::Clock;

/// The catalog works, but won't store a change.
pub const REFUSED: Code = Code(125, "CommandFailed");
const REFUSALS_WITH_LOG: u32 = 3;
const REFUSALS_MAX: u32 = 5;
const REFUSAL_PAUSE: Duration = Duration::from_millis(500);
const PROBE_WAIT: Duration = Duration::from_secs(1);

/// The catalog's routing, as the leader changes it.
pub trait ChangeStore: FenceOwner {
    /// Has no effect unless the catalog still has the version and epoch that the change was made from.
    /// Only the next load shows whether it took effect.
    async fn store_change(&self, change: &Change<'_>) -> Result<()>;

    /// Loads the routing, unless a load under way brings at least this version.
    async fn load_unless_at(&self, version: i64) -> Result<Arc<Table>>;

    /// Tells the proxies of a change that has been committed.
    fn announce_change(&self, change: &Change);

    /// Gives true if the catalog takes writes, and yet no attempt at the change has taken effect or ever will.
    async fn rule_out(&self, change: &Change<'_>, wait: Duration) -> Result<bool>;

    /// Aborts the catalog transactions that dead or frozen proxies have left open.
    async fn abort_stalled(&self) -> Result<()>;
}

pub struct Term<C> {
    pub cluster: C,
    epoch: i64,
    committing: Mutex<()>,
    tokens: AtomicI64,
}

impl<C: ChangeStore> Term<C> {
    pub fn new(cluster: C, epoch: i64) -> Self {
        Term { cluster, epoch, committing: Mutex::default(), tokens: AtomicI64::new(epoch << 32) }
    }

    pub fn fence(&self) -> &Fence<C::Shard> {
        self.cluster.fence()
    }

    pub fn clock(&self) -> &<C::Shard as ShardAccess>::Clock {
        &self.fence().clock
    }

    pub fn table(&self) -> Arc<Table> {
        self.fence().routes.table()
    }

    /// Returns once the change is committed and loaded, waiting out a catalog that is down. It
    /// fails only if the change can't be built or stored, and then the change has had no effect. It
    /// never returns to a deposed leader.
    ///
    /// Only the end of the leadership may cancel it: the next change would take the same version.
    pub async fn commit(&self, build: impl FnOnce(&mut Change) -> Result<()>) -> Result<Arc<Table>> {
        let alone = self.committing.lock().await;
        let table = self.own(self.table()).await;
        let mut change = Change::new(&table);
        build(&mut change)?;
        let stored = self.store(change).await;
        drop(alone);
        // The job may have to ask again, and must leave the catalog to the others meanwhile.
        if stored.is_err() {
            self.clock().sleep(REFUSAL_PAUSE).await;
        }
        stored
    }

    /// Keeps the routing as it is until the guard is dropped. That begins only while no request waits for a critical
    /// section to end.
    pub async fn stand_still(&self) -> (MutexGuard<'_, ()>, Arc<Table>) {
        loop {
            self.fence().routes.wait_for(|table| table.critical_sections.is_empty()).await;
            let alone = self.committing.lock().await;
            let table = self.own(self.table()).await;
            if table.critical_sections.is_empty() {
                return (alone, table);
            }
        }
    }

    /// No list of error codes tells an outage from a refusal. An attempt counts as refused if the
    /// catalog takes another write straight after it.
    async fn store(&self, mut change: Change<'_>) -> Result<Arc<Table>> {
        change.check_size()?;
        let (catalog, mut has_failed, mut refusals) = (&self.cluster, false, 0);
        loop {
            let failure = catalog.store_change(&change).await.err();
            if let Some(error) = &failure {
                has_failed = true;
                tracing::warn!(%error, "a change of the catalog failed");
                let _ = catalog.abort_stalled().await;
            }
            // Nobody else commits in our epoch, so the next version is this change.
            if let Ok(loaded) = catalog.load_unless_at(change.version).await
                && self.own(loaded.clone()).await.version >= change.version
            {
                if has_failed {
                    catalog.announce_change(&change);
                }
                return Ok(loaded);
            }
            if let Some(error) = failure
                && let Some(Ok(true)) =
                    self.clock().timeout(PROBE_WAIT, catalog.rule_out(&change, PROBE_WAIT)).await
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
            self.clock().sleep(Duration::from_millis(100)).await;
        }
    }

    /// Call this before a command that nothing on the shard can fence. It never returns once a later leader has
    /// passed a barrier there, since that needs our lease to end or our table to show the new epoch.
    pub async fn confirm_lead(&self, shard: ShardId) -> Result<()> {
        self.fence().shard(shard)?.admit(None, self.fence().failover_wait).await?;
        self.own(self.table()).await;
        Ok(())
    }

    async fn own(&self, table: Arc<Table>) -> Arc<Table> {
        if table.epoch != self.epoch {
            std::future::pending().await
        }
        table
    }

    /// Gives a fencing token greater than any that this or an earlier leader has drawn.
    pub fn draw_token(&self) -> i64 {
        self.tokens.fetch_add(1, Ordering::Relaxed) + 1
    }
}
