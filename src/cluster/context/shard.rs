//! A shard's replica set, as requests and the fence reach it.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use bson::oid::ObjectId;
use futures_util::future::try_join_all;
use metrics::Histogram;
use tokio::sync::OnceCell;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::announcement::Announcement;
use crate::cluster::backend::{Backend, Shares, Trust};
use crate::cluster::fence::access::{GateAccess, LedgerView, ReadLevel, ShardAccess, Sight};
use crate::cluster::fence::gate::{Entry, Gate, RevocationEvent};
use crate::cluster::fence::ledger::{LEDGER, Ledger};
use crate::cluster::fence::{GateStore, LeasedShard};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::OWN_DATABASE;
use crate::core::wire::{DocBuf, Timestamp};
use crate::support::clock::SystemClock;
use crate::support::fresh::Fresh;

const LEDGER_WAIT: Duration = Duration::from_secs(10);
/// A shorter reply had room for any further record.
const FULL_PAGE_BYTES: usize = 4 << 20;
const KILL_PAUSE: Duration = Duration::from_millis(100);

pub type Shard = LeasedShard<LiveShard>;

pub struct LiveShard {
    pub backend: Arc<Backend>,
    pub latency: Option<Histogram>,
    /// Upserts take turns at being tried out on the shard.
    pub trials: Shares,
    pub(super) removed: CancellationToken,
    pub(super) has_workspace: OnceCell<()>,
    pub(super) has_ledger: OnceCell<()>,
    pub(super) has_no_older_proxy: OnceCell<()>,
    pub(super) announcement: ArcSwap<Announcement>,
    confirmed_term: Fresh<Result<i64>>,
    cluster_id: ObjectId,
}

impl LiveShard {
    pub(super) fn new(backend: Arc<Backend>, cluster_id: ObjectId, latency: Option<Histogram>) -> Self {
        let (trials, removed, has_workspace, has_ledger, has_no_older_proxy) = Default::default();
        LiveShard {
            backend,
            latency,
            trials,
            removed,
            has_workspace,
            has_ledger,
            has_no_older_proxy,
            announcement: ArcSwap::default(),
            confirmed_term: Fresh::default(),
            cluster_id,
        }
    }

    /// Gives the term of a primary that a majority follows, once that majority has all that the primary had when
    /// this was called.
    pub async fn confirm_term(&self) -> Result<i64> {
        let confirming = async {
            // A linearizable read proves the same, but waits up to 100 ms for the journal's next flush.
            let reply = timeout(LEDGER_WAIT, self.backend.write_note())
                .await
                .map_err(|_| self.without_primary())??;
            reply.doc().term().ok_or_else(|| self.without_primary())
        };
        self.confirmed_term.get(confirming).await
    }

    /// Each page is a `find` of its own, since a cursor's later batches aren't linearizable.
    async fn ledger_page(&self, view: LedgerView, after: &str) -> Result<DocBuf> {
        let concern = match view {
            LedgerView::Local => raw! { "level" => "local" },
            LedgerView::Linearizable => raw! { "level" => "linearizable" },
            LedgerView::Snapshot(time) => raw! { "level" => "snapshot", "atClusterTime" => time },
        };
        let find = raw! {
            "find" => LEDGER, "filter" => raw! { "_id" => raw! { "$gt" => after } }, "projection" => raw! { "changes" => 0 },
            "hint" => "_id_", "batchSize" => i32::MAX, "singleBatch" => true, "readConcern" => concern,
            "maxTimeMS" => LEDGER_WAIT.as_millis() as i64, "$replData" => 1,
        };
        let reading = async {
            let read = self.with_ledger().await?.run(OWN_DATABASE, find);
            if matches!(view, LedgerView::Linearizable) { self.backend.hurry(read).await } else { read.await }
        };
        match timeout(LEDGER_WAIT, reading).await {
            Ok(result) if !result.as_ref().is_err_and(|error| error.is(Code::MAX_TIME_EXPIRED)) => result,
            _ => Err(self.without_primary()),
        }
    }

    fn without_primary(&self) -> Error {
        Error::new(Code::EXCEEDED_TIME_LIMIT, format!("{} has no primary with a majority", self.name()))
    }

    fn gate(&self) -> GateStore<'_> {
        GateStore { backend: &self.backend, cluster_id: self.cluster_id }
    }
}

fn read_concern(level: ReadLevel) -> &'static str {
    match level {
        ReadLevel::Local => "local",
        ReadLevel::Linearizable => "linearizable",
    }
}

impl GateAccess for LiveShard {
    async fn inspect_gate(&self, level: ReadLevel) -> Result<Sight> {
        self.gate().inspect(read_concern(level)).await
    }

    async fn read_gate(&self, level: ReadLevel) -> Result<Sight> {
        self.gate().read(read_concern(level)).await
    }

    async fn read_gate_after(&self, time: Timestamp) -> Result<()> {
        self.gate().read_after(time).await
    }

    async fn raise_gate(&self, version: i64) -> Result<Gate> {
        self.gate().raise(version).await
    }

    async fn register(&self, name: &str, entry: &Entry) -> Result<Gate> {
        self.gate().register(name, entry).await
    }

    async fn acknowledge(&self, name: &str, entry: &Entry) -> Result<()> {
        self.gate().acknowledge(name, entry).await
    }

    async fn unregister(&self, name: &str) -> Result<()> {
        self.gate().leave(name).await
    }

    async fn revoke(&self, name: &str) -> Result<()> {
        self.gate().revoke(name).await
    }

    async fn stamp_revocation(&self, name: &str, event: RevocationEvent, time: Timestamp) -> Result<()> {
        self.gate().stamp_revocation(name, event, time).await
    }

    async fn forget_revocation(&self, name: &str) -> Result<()> {
        self.gate().forget(name).await
    }
}

impl ShardAccess for LiveShard {
    type Clock = SystemClock;

    fn clock(&self) -> &SystemClock {
        &SystemClock
    }

    fn name(&self) -> &str {
        &self.backend.name
    }

    fn trust(&self) -> &Trust {
        self.backend.trust()
    }

    fn has_primary(&self) -> bool {
        self.backend.has_primary()
    }

    async fn latest_time(&self) -> Result<Timestamp> {
        self.backend.latest_time().await
    }

    async fn confirm_term(&self) -> Result<i64> {
        LiveShard::confirm_term(self).await
    }

    async fn is_connected(&self, name: &str) -> Result<bool> {
        let servers = self.backend.servers();
        let found =
            try_join_all(servers.iter().map(|server| server.operations(raw! { "appName" => name }))).await?;
        // If no member is in reach, nothing shows that the connections are gone.
        Ok(found.is_empty() || found.iter().any(|operations| !operations.is_empty()))
    }

    async fn kill_operations(&self, name: &str) -> Result<()> {
        let primary = self.backend.primary().await?;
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
            sleep(KILL_PAUSE).await;
        }
        Err(Error::new(
            Code::EXCEEDED_TIME_LIMIT,
            format!("the operations of {name}, whose lease was revoked, won't end"),
        ))
    }

    async fn read_ledger(&self, mut view: LedgerView) -> Result<Ledger> {
        let mut pages = vec![self.ledger_page(view, "").await?];
        if let LedgerView::Snapshot(time @ None) = &mut view {
            *time =
                pages[0].doc().doc("cursor").and_then(|cursor| cursor.get("atClusterTime")?.as_timestamp());
        }
        while let Some(full) = pages.last().filter(|page| page.bytes().len() >= FULL_PAGE_BYTES).cloned() {
            let last = full.doc().cursor_batch().docs().last().and_then(|record| record.str("_id"));
            pages.push(self.ledger_page(view, last.unwrap_or_default()).await?);
        }
        let first = pages[0].doc();
        let term = first.term().filter(|_| pages.iter().all(|page| page.doc().term() == first.term()));
        let term = term.ok_or_else(|| self.without_primary())?;
        Ledger::new(
            term,
            first.operation_time(),
            pages.iter().flat_map(|page| page.doc().cursor_batch().docs()),
        )
    }

    async fn learn_keys(&self) -> Result<()> {
        self.backend.learn_keys().await
    }

    async fn learn_defaults(&self) {
        self.backend.learn_settings().await;
    }

    fn close_idle(&self, is_unwanted: impl Fn(&str, Duration) -> bool) {
        self.backend.trim(is_unwanted);
    }
}
