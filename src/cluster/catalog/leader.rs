//! Which proxy leads the jobs. The heartbeat decides when another takes over; safety rests only on
//! the epoch.

use std::sync::Arc;

use bson::doc;
use mongodb::options::{ReturnDocument, WriteConcern};
use serde::Deserialize;

use super::home::ELSEWHERE;
use super::{Catalog, by_id};
use crate::cluster::backend::{Backend, DRIVER_NAME, Identity, Lane, ReadPreference};
use crate::core::command::majority;
use crate::core::error::{Result, fully_succeeded};
use crate::core::routing::OWN_DATABASE;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct LeaderRecord {
    /// The proxy that leads, or `None` while none does.
    pub proxy: Option<String>,
    pub beat: Option<i64>,
}

impl Catalog {
    pub async fn leader(&self) -> Result<LeaderRecord> {
        Ok(self.records_in("leader", doc! { "_id": "leader" }).await?.pop().unwrap_or_default())
    }

    /// Aborts the catalog transactions that have been open for over a second. A proxy that died or froze in
    /// one would block all others for a minute. Each is conditional and retried, so aborting a live one is
    /// safe.
    pub async fn abort_stalled(&self) -> Result<()> {
        abort_stalled_on(&self.backend()).await
    }

    /// Replaces the leader if it is still as `seen`, and gives the new epoch.
    pub async fn take_lead(&self, proxy: &str, seen: &LeaderRecord) -> Result<Option<i64>> {
        let mut session = self.backend().driver().start_session().await?;
        session.start_transaction().write_concern(WriteConcern::majority()).await?;
        let unchanged = doc! { "_id": "leader", "proxy": &seen.proxy, "beat": seen.beat };
        let claim = doc! { "$set": { "proxy": proxy }, "$inc": { "beat": 1i64 } };
        if self.collection("leader").update_one(unchanged, claim).session(&mut session).await?.matched_count
            == 0
        {
            session.abort_transaction().await?;
            return Ok(None);
        }
        let routing = self.collection("routing");
        let raise = doc! { "$inc": { "epoch": 1i64, "version": 1i64 } };
        let raise = routing.find_one_and_update(doc! { ELSEWHERE: null }, raise).hint(by_id());
        let raised = raise.return_document(ReturnDocument::After).session(&mut session).await?;
        session.commit_transaction().await?;
        self.notifier.notify_of_routing();
        Ok(raised.and_then(|routing| routing.get_i64("epoch").ok()))
    }

    /// False if another proxy has taken over.
    pub async fn beat(&self, proxy: &str) -> Result<bool> {
        let own = raw! { "_id" => "leader", "proxy" => proxy };
        let beat = raw! { "q" => own, "u" => raw! { "$inc" => raw! { "beat" => 1i64 } } };
        let command = raw! { "update" => "leader", "updates" => list![beat], "writeConcern" => majority(), "$db" => OWN_DATABASE };
        let mut connection = self
            .backend()
            .connect(ReadPreference::PRIMARY, Lane::Beat, Identity::own(&beater(proxy)))
            .await?;
        Ok(fully_succeeded(connection.exchange(command, &[]).await?)?.doc().flag("n"))
    }

    /// Whether the connection that carries this leader's heartbeat is known to be closed.
    pub async fn has_hung_up(&self, proxy: &str) -> bool {
        let connections =
            async { self.backend().primary().await?.operations(raw! { "appName" => &*beater(proxy) }).await };
        connections.await.is_ok_and(|connections| connections.is_empty())
    }

    pub async fn resign(&self, proxy: &str) -> Result<()> {
        let leader = self.collection("leader");
        leader
            .update_one(doc! { "_id": "leader", "proxy": proxy }, doc! { "$set": { "proxy": null } })
            .await?;
        Ok(())
    }
}

pub(super) async fn abort_stalled_on(set: &Backend) -> Result<()> {
    let stalled =
        raw! { "appName" => DRIVER_NAME, "transaction.timeOpenMicros" => raw! { "$gt" => 1_000_000 } };
    let primary = set.primary().await?;
    primary.kill_transactions(&primary.operations(stalled).await?).await
}

fn beater(proxy: &str) -> Arc<str> {
    format!("shardgate-leader-{proxy}").into()
}
