//! Keeps mirrors of the catalog on other shards than the one that holds it.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::leader::Leader;
use crate::cluster::catalog::Mirror;
use crate::core::error::Result;
use crate::core::routing::ShardId;
use crate::core::routing::records::CATALOG_FORMAT;

const MIRRORS: usize = 2;
/// A change of the settings, which has no routing version, is mirrored within this time.
const PERIOD: Duration = Duration::from_secs(2);
/// Lets the changes of one job's steps share an entry.
const PAUSE: Duration = Duration::from_millis(50);

/// Runs for as long as the leader leads. Each mirror has its own loop, so that none waits for a shard that is down.
pub async fn run(leader: &Leader) {
    join_all((0..MIRRORS).map(|place| keep(leader, place))).await;
}

async fn keep(leader: &Leader, place: usize) {
    let (cluster, mut kept) = (&leader.cluster, None);
    loop {
        let (table, home) = (cluster.table(), cluster.catalog.backend());
        let mut others = table.shards().iter().filter(|shard| shard.set() != home.name);
        let mut version = table.version;
        if let Some(shard) = others.nth(place).filter(|_| table.format == CATALOG_FORMAT) {
            kept.take_if(|(own, _)| *own != shard.number);
            let (_, mirror) = kept.get_or_insert_with(|| (shard.number, Mirror::default()));
            match update(leader, shard.number, mirror).await {
                Ok(stored) => version = stored,
                Err(error) => {
                    tracing::debug!(shard = shard.name, %error, "can't mirror the catalog");
                    sleep(PERIOD).await;
                }
            }
        }
        sleep(PAUSE).await;
        let _ = timeout(PERIOD, cluster.routes.wait_for(|table| table.version > version)).await;
    }
}

async fn update(leader: &Leader, shard: ShardId, mirror: &mut Mirror) -> Result<i64> {
    let backend = leader.cluster.backend(shard)?;
    mirror.update(&leader.cluster.catalog, &backend, leader.draw_token()).await
}
