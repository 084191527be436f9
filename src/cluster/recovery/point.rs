//! Restore points: cluster times at which all replica sets agree with each other and with the routing.
//!
//! Each set holds a record of the point from just before its time until just after. So a recovery can tell
//! whether a set was restored to it.

use std::sync::Arc;
use std::time::Duration;

use bson::oid::ObjectId;
use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep};

use crate::cluster::backend::Backend;
use crate::cluster::catalog::JobRecord;
use crate::cluster::context::{Cluster, LiveLedgers};
use crate::core::command::majority;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::records::CATALOG_FORMAT;
use crate::core::routing::{Namespace, OWN_DATABASE, ShardSet, Table};
use crate::core::task::Task;
use crate::core::wire::Timestamp;

const POINTS: &str = "restorePoints";
const CALM_WAIT: Duration = Duration::from_secs(30);
const CALM_POLL: Duration = Duration::from_millis(20);

pub struct RestorePoint {
    pub name: ObjectId,
    pub time: Timestamp,
    pub table: Arc<Table>,
}

/// Picks a time that follows the last write of every shard, and at which no commit is torn. Gives those shards too.
pub async fn whole_time(cluster: &Arc<Cluster>) -> Result<(Timestamp, ShardSet)> {
    let (table, ledgers) = (cluster.table(), LiveLedgers(cluster));
    if table.format < CATALOG_FORMAT {
        let cure = "upgrade or stop those that `shardgate status` lists";
        return Err(Error::unsupported(format!("the shards share no time while older proxies run; {cure}")));
    }
    let shards = table.shard_ids();
    // The choice leaves out a shard that is slow to answer, which may have later writes.
    try_join_all(shards.iter().map(async |shard| cluster.backend(shard)?.latest_time().await)).await?;
    let deadline = Instant::now() + CALM_WAIT;
    let snapshot = loop {
        let snapshot = cluster.snapshots.latest(&ledgers).await;
        match snapshot.check(&ledgers, &shards, &[Namespace::everything()]).await {
            // A commit stays torn until the proxies have finished it after a failover.
            Err(error) if error.is(Code::SNAPSHOT_UNAVAILABLE) && Instant::now() < deadline => {
                sleep(CALM_POLL).await
            }
            checked => break checked.and(Ok(snapshot))?,
        }
    };
    Ok((snapshot.time, shards))
}

impl RestorePoint {
    pub async fn create(cluster: &Arc<Cluster>) -> Result<RestorePoint> {
        // The catalog needs the cluster time for nothing else.
        cluster.catalog.backend().share_clock(&cluster.clock);
        let deadline = Instant::now() + CALM_WAIT;
        loop {
            match RestorePoint::attempt(cluster).await {
                Err(error) if error.is(Code::CONFLICTING_OPERATION) && Instant::now() < deadline => {
                    sleep(CALM_POLL).await
                }
                outcome => return outcome,
            }
        }
    }

    async fn attempt(cluster: &Arc<Cluster>) -> Result<RestorePoint> {
        let (before, name) = (calm_state(cluster).await?, ObjectId::new());
        let (table, sets) = (cluster.table(), cluster.backends());
        let pick = async {
            // The catalog's replica set may be among these twice.
            let put = raw! { "q" => raw! { "_id" => name }, "u" => raw! {}, "upsert" => true };
            let insert = raw! { "update" => POINTS, "updates" => list![put], "writeConcern" => majority() };
            try_join_all(sets.iter().map(|set| set.run(OWN_DATABASE, insert.clone()))).await?;
            let (time, _) = whole_time(cluster).await?;
            cluster.catalog.backend().reach(time).await.and(Ok(time))
        };
        let time: Result<Timestamp> = pick.await;
        try_join_all(sets.iter().map(|set| forget(set, name))).await?;
        if calm_state(cluster).await? != before {
            return Err(busy("the routing keeps changing"));
        }
        Ok(RestorePoint { name, time: time?, table })
    }
}

/// Whether a replica set's data is from the time of this restore point.
pub(super) async fn is_at(set: &Backend, name: ObjectId) -> Result<bool> {
    Ok(!set
        .read(OWN_DATABASE, raw! { "find" => POINTS, "filter" => raw! { "_id" => name } })
        .await?
        .is_empty())
}

pub(super) async fn forget(set: &Backend, name: ObjectId) -> Result<()> {
    let own = raw! { "q" => raw! { "_id" => name }, "limit" => 1 };
    set.run(OWN_DATABASE, raw! { "delete" => POINTS, "deletes" => list![own], "writeConcern" => majority() })
        .await
        .map(drop)
}

/// Gives the routing version and the shards' counters. Fails while a job may have changed only some shards.
async fn calm_state(cluster: &Arc<Cluster>) -> Result<(i64, Vec<i64>)> {
    let catalog = &cluster.catalog;
    let (identity, version) = catalog.backend().hurry(catalog.latest_identity()).await?;
    let (jobs, table) = (catalog.unfinished_jobs().await?, cluster.reload().await?);
    match in_flux(&table, &jobs) {
        Some(scope) => Err(busy(&format!("a job is changing {scope}"))),
        None if table.version != version => Err(busy("the routing keeps changing")),
        None => Ok((version, table.shard_ids().iter().map(|shard| identity.counter(shard)).collect())),
    }
}

/// A namespace that a job may have changed on only some shards.
pub(super) fn in_flux<'a>(table: &'a Table, jobs: &'a [JobRecord]) -> Option<&'a Namespace> {
    // Outside its critical sections, a job that copies has made only orphans, which the routing lists.
    let copies = |task: &Task| {
        matches!(
            task,
            Task::Move(_)
                | Task::Reshard(_)
                | Task::Gather { .. }
                | Task::Colocate { .. }
                | Task::MovePrimary { .. }
        )
    };
    let altered = jobs.iter().filter(|job| job.started && !copies(&job.task)).map(|job| &job.scope);
    altered.chain(table.critical_sections.iter().map(|section| &section.record.scope)).next()
}

fn busy(cause: &str) -> Error {
    let cure = "try again when `shardgate status` shows fewer jobs";
    Error::new(Code::CONFLICTING_OPERATION, format!("no restore point was made, since {cause}; {cure}"))
}
