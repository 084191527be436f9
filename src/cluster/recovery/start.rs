//! Keeps a proxy from starting on a copy of the catalog or of the first shard.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tokio::time::sleep;

use crate::cluster::backend::{Backend, Membership};
use crate::cluster::catalog::Catalog;
use crate::cluster::fence::gate::Gate;
use crate::cluster::fence::lease::RENEWAL_PERIOD;
use crate::core::error::Error;
use crate::core::routing::{OWN_DATABASE, ShardId};

/// Long enough for several heartbeats of a leader.
const BEAT_WAIT: Duration = Duration::from_secs(2);
/// How many lease renewals to wait for. They take longer than the replacement of a leader that has stopped.
const RENEWALS_SEEN: usize = 3;

/// Fails if the catalog or the first shard is a copy. It contacts no other shard, so that a proxy on a copy
/// leaves the original's shards alone.
pub async fn check_original(catalog: &Catalog, first: &Arc<Backend>) -> Result<()> {
    let (record, members) = (catalog.identity().await?, catalog.backend.membership().await?);
    let set = &catalog.backend.name;
    ensure!(
        !record.recovering,
        "a recovery of the catalog on {set} is unfinished; run `shardgate recover` again"
    );
    let (shards, is_on_first) = (catalog.shards().await?, Arc::ptr_eq(first, &catalog.backend));
    let listed =
        shards.iter().find(|shard| shard.number == ShardId::FIRST).map(|shard| Membership::at(&shard.host));
    // With the catalog on the only shard, a copy of this set is a copy of the whole cluster, and may start.
    if is_on_first && listed.is_some() && shards.len() == 1 {
        return Ok(catalog.put_members(&members).await?);
    }
    // A catalog of an earlier release knows its set only as the first shard.
    let recorded = record.members.as_ref().or(listed.as_ref().filter(|_| is_on_first));
    if let Some(recorded) = recorded.filter(|recorded| !recorded.is_same_set(&members))
        && !is_led(catalog).await?
    {
        let now = if recorded.has_same_hosts(&members) {
            "a replica set that was initiated anew"
        } else {
            &members.host
        };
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
    if record.members.is_none() {
        // An earlier release didn't record the members of a catalog on its own set. But if this catalog has
        // no leader while proxies use the shards, those proxies have another catalog.
        if !is_on_first && is_in_use(first).await? && !is_led(catalog).await? {
            bail!(
                "the shard {} is in use by running proxies, and none of them leads the catalog on {set}, which may \
                 therefore be a copy; correct --backend or --catalog",
                first.name
            );
        }
        catalog.put_members(&members).await?;
    }
    Ok(())
}

/// Whether a leader is sending heartbeats. No proxy starts on a copy, so a catalog with a leader is the
/// original. That leader may be of a release that didn't record the members, or be about to record them.
async fn is_led(catalog: &Catalog) -> Result<bool> {
    let before = catalog.leader().await?;
    sleep(BEAT_WAIT).await;
    Ok(catalog.leader().await?.beat != before.beat)
}

/// Whether proxies are renewing leases on the shard. Those of format 1 show only by reading its gate.
pub(super) async fn is_in_use(shard: &Backend) -> Result<bool> {
    if Gate::on(shard).await?.proxies.is_empty() {
        return Ok(false);
    }
    let reads = async || {
        let stats = raw! { "$collStats" => raw! { "latencyStats" => raw! {} } };
        let command = raw! { "aggregate" => "gate", "pipeline" => list![stats], "cursor" => raw! {} };
        let row = shard.read(OWN_DATABASE, command).await?.pop().unwrap_or_default();
        Ok::<_, Error>(
            row.doc().doc("latencyStats").and_then(|all| all.doc("reads")?.int("ops")).unwrap_or(0),
        )
    };
    let (first, mut last) = (reads().await?, reads().await?);
    // Asking may itself count as a read.
    let own = (last - first).min(1);
    // Proxies that are starting read the gate too, but only lease renewals read it again and again.
    for _ in 0..RENEWALS_SEEN {
        sleep(RENEWAL_PERIOD * 3 / 2).await;
        let before = std::mem::replace(&mut last, reads().await?);
        if last - before <= own {
            return Ok(false);
        }
    }
    Ok(true)
}
