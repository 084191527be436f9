//! What every job can do: change the catalog, and pass barriers.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use tokio::sync::Mutex;

use super::Hooks;
use super::meter::Meter;
use crate::catalog::Change;
use crate::error::Result;
use crate::fence::{Awaited, Barrier, Fence};
use crate::plan::reached_from;
use crate::routing::{Namespace, ShardId, Table};

pub struct Leader {
    pub fence: Arc<Fence>,
    pub hooks: Arc<Hooks>,
    pub meter: Meter,
    epoch: i64,
    committing: Mutex<()>,
    tokens: AtomicI64,
}

impl Leader {
    pub fn new(fence: Arc<Fence>, hooks: Arc<Hooks>, epoch: i64) -> Self {
        Leader {
            fence,
            hooks,
            meter: Meter::default(),
            epoch,
            committing: Mutex::default(),
            tokens: AtomicI64::new(epoch << 32),
        }
    }

    /// Returns once the change is committed and loaded, waiting out a catalog that is down. It
    /// fails only if the change can't be built or stored, and never returns to a deposed leader.
    ///
    /// Only the end of the leadership may cancel it: the next change would take the same version.
    pub async fn commit(&self, build: impl FnOnce(&mut Change) -> Result<()>) -> Result<Arc<Table>> {
        let _alone = self.committing.lock().await;
        let table = self.own(self.fence.table()).await;
        let mut change = Change::new(&table);
        build(&mut change)?;
        change.check_size()?;
        let mut has_failed = false;
        loop {
            if let Err(error) = self.fence.catalog.commit(&change).await {
                has_failed = true;
                tracing::warn!(%error, "a change of the catalog failed; trying again");
                let _ = self.fence.catalog.abort_stalled().await;
            }
            // Nobody else commits in our epoch, so the next version is this change.
            if let Ok(loaded) = self.fence.reload_unless_at(change.version).await
                && self.own(loaded.clone()).await.version >= change.version
            {
                if has_failed {
                    self.fence.catalog.announce(&change);
                }
                return Ok(loaded);
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// For a command that nothing on the shard can fence. It never returns once a later leader has
    /// passed a barrier there, since that needs our lease to end or our table to show the new epoch.
    pub async fn confirm_lead(&self, shard: ShardId) -> Result<()> {
        self.fence.shard(shard)?.admit(None, self.fence.patience()).await?;
        self.own(self.fence.table()).await;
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
    let views = table.database(namespace.database()).map_or(&[][..], |database| &database.views);
    let views = views.iter().map(|view| Namespace::new(namespace.database(), &view.name));
    let over =
        views.filter(|view| reached_from(table, view).map_or(true, |reached| reached.contains(namespace)));
    Barrier { shard, version, namespaces: over.chain([namespace.clone()]).collect(), awaited }
}
