//! Ends the implicit transactions and the probes of proxies that have died, so that no unique value stays locked.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use crate::cluster::commit::stand_in;
use crate::cluster::context::Cluster;
use crate::core::error::Result;
use crate::core::own_session::implicit;
use crate::core::routing::{ShardId, ShardSet};
use crate::core::wire::DocBuf;

const IDLE_MAX: Duration = Duration::from_secs(2);
const PERIOD: Duration = Duration::from_secs(2);

/// Runs for as long as the leader leads.
pub async fn run(cluster: &Cluster) {
    loop {
        sleep(PERIOD).await;
        let table = cluster.table();
        let guarded = table.collections().filter(|own| own.record.has_receipts);
        let shards: ShardSet = guarded.flat_map(|own| own.chunks.owners().iter()).collect();
        // A shard that fails now is asked again in the next round.
        join_all(shards.iter().map(|shard| timeout(PERIOD, end_on(cluster, shard)))).await;
    }
}

async fn end_on(cluster: &Cluster, shard: ShardId) -> Result<()> {
    let filter = raw! {
        "lsid.id" => raw! { "$gte" => implicit([0; 16]), "$lte" => implicit([0xff; 16]) },
        "transaction.timeInactiveMicros" => raw! { "$gt" => IDLE_MAX.as_micros() as i64 },
    };
    let primary = cluster.backend(shard)?.primary().await?;
    let mut stalled = primary.operations(filter).await?;
    // A stand-in's commit may have been decided.
    stalled.retain(|operation: &DocBuf| {
        let parameters = operation.doc().doc("transaction").and_then(|own| own.doc("parameters"));
        parameters.and_then(|own| own.int("txnNumber")).is_some_and(|number| !stand_in::is_number(number))
    });
    let name_of = |operation: &DocBuf| operation.doc().str("appName").map(str::to_owned);
    for name in BTreeSet::from_iter(stalled.iter().filter_map(name_of)) {
        // A proxy that is still connected may be waiting for another shard.
        if !primary.operations(raw! { "appName" => &name, "type" => "op" }).await?.is_empty() {
            stalled.retain(|operation| operation.doc().str("appName") != Some(&name));
        }
    }
    primary.kill_transactions(&stalled).await
}
