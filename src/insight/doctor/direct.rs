//! What clients do, or have done, around the proxy.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::{Diagnosis, Finding, Unfit};
use crate::cluster::context::Cluster;
use crate::cluster::jobs::direct::{blindness, connections};
use crate::core::error::Result;
use crate::core::routing::{ShardId, Table};
use crate::core::shell;

const SHARD_WAIT: Duration = Duration::from_secs(5);

pub async fn clients(cluster: &Cluster, table: &Table, unfit: &Unfit, diagnosis: &mut Diagnosis) {
    let mut used = Vec::from_iter(table.collections().filter(|own| !own.record.direct_clients.is_empty()));
    used.sort_by_key(|own| own.namespace());
    for collection in used {
        let clients = collection.record.direct_clients.iter().map(|client| client.describe(table));
        let name = shell::argument(collection.namespace().as_str());
        diagnosis.findings.push(Finding {
            kind: "direct-client",
            ns: Some(collection.namespace().clone()),
            problem: "Clients use it on a shard itself, so its moves and its resharding wait.".to_owned(),
            evidence: format!("{}.", Vec::from_iter(clients).join("; ")),
            cure: format!(
                "Point them at a proxy; the moves then go on by themselves. `shardgate check {name}` finds what they \
                 have written in the wrong place."
            ),
        });
    }
    // A shard that doesn't answer has a finding of its own.
    let up = table.shard_ids();
    let up = up.iter().filter(|&shard| unfit.state_of(shard).is_none());
    let notes = join_all(
        Vec::from_iter(up).into_iter().map(|shard| timeout(SHARD_WAIT, unseen(cluster, table, shard))),
    );
    diagnosis.unchecked.extend(notes.await.into_iter().flatten().flatten().flatten());
}

/// A note for each database of which the leader can't tell who uses it on this shard.
async fn unseen(cluster: &Cluster, table: &Table, shard: ShardId) -> Result<Vec<String>> {
    let here =
        table.collections().filter(|own| own.copy_on(shard).is_some() && !own.record.allow_direct_clients);
    let (databases, mut notes) =
        (BTreeSet::from_iter(here.map(|own| own.namespace().database())), Vec::new());
    if databases.is_empty() || connections(&*cluster.backend(shard)?).await?.is_empty() {
        return Ok(notes);
    }
    for database in databases {
        if let Some(cause) = blindness(cluster, shard, database).await? {
            let shard = table.shard_name(shard);
            notes.push(format!(
                "{database}: {cause} on {shard}, so the clients connected there may use it unseen"
            ));
        }
    }
    Ok(notes)
}
