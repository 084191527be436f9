//! Keeps a proxy from starting on a copy of the catalog or of the first shard.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tokio::time::sleep;

use crate::backend::{Backend, Membership};
use crate::catalog::Catalog;
use crate::routing::ShardId;

/// Several beats of a leader.
const BEAT_WAIT: Duration = Duration::from_secs(2);

/// Asks no other shard, and so leaves the original's alone.
pub async fn check_original(catalog: &Catalog, first: &Arc<Backend>) -> Result<()> {
    let (record, home) = (catalog.identity().await?, catalog.backend.membership().await?);
    let set = &catalog.backend.name;
    ensure!(
        !record.recovering,
        "a recovery of the catalog on {set} is unfinished; run `shardgate recover` again"
    );
    let (shards, is_on_first) = (catalog.shards().await?, Arc::ptr_eq(first, &catalog.backend));
    let listed =
        shards.iter().find(|shard| shard.number == ShardId::FIRST).map(|shard| Membership::at(&shard.host));
    // A copy of this set is then a copy of the whole cluster.
    if is_on_first && listed.is_some() && shards.len() == 1 {
        return Ok(catalog.put_home(&home).await?);
    }
    // A catalog of an earlier release knows its set only as the first shard.
    let recorded = record.home.as_ref().or(listed.as_ref().filter(|_| is_on_first));
    if let Some(recorded) = recorded.filter(|recorded| !recorded.is_same_set(&home))
        && !is_led(catalog).await?
    {
        let now =
            if recorded.has_same_hosts(&home) { "a replica set that was initiated anew" } else { &home.host };
        bail!(
            "the catalog was written on {recorded}, and is now on {now}. If it is a copy, a proxy on it would use the \
             original's shards, so this one doesn't start. For a copy of the whole cluster, a restore, or members that \
             were all replaced while no proxy ran, run `shardgate recover` with the same --backend and --catalog"
        );
    }
    if let Some(listed) = listed.filter(|_| !is_on_first) {
        let found = first.membership().await?;
        ensure!(
            listed.is_same_set(&found),
            "the catalog on {set} has its first shard at {listed}, and the backend {found} may be a copy of it; \
             correct --backend or --catalog, or, if the shard has moved, run `shardgate recover`"
        );
    }
    if record.home.is_none() {
        catalog.put_home(&home).await?;
    }
    Ok(())
}

/// No proxy starts on a copy, so a catalog with a leader is the original. That leader may be of a
/// release that didn't follow the members, or be about to record them.
async fn is_led(catalog: &Catalog) -> Result<bool> {
    let before = catalog.leader().await?;
    sleep(BEAT_WAIT).await;
    Ok(catalog.leader().await?.beat != before.beat)
}
