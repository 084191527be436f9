//! Finds the catalog from any shard, and keeps a proxy from starting on a copy of either.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::time::{Instant, sleep};

use crate::cluster::backend::{Backend, Membership};
use crate::cluster::catalog::{Catalog, LOST_CURE};
use crate::cluster::fence::gate::Gate;
use crate::cluster::fence::lease::RENEWAL_PERIOD;
use crate::cluster::jobs::{COUNTER_PERIOD, check_arbiters, check_backend};
use crate::core::error::Error;
use crate::core::routing::records::ShardRecord;
use crate::core::routing::{OWN_DATABASE, ShardId};
use crate::support::settings::Settings;

const GATE_POLL: Duration = Duration::from_millis(250);
/// Long enough for several heartbeats of a leader.
const BEAT_WAIT: Duration = Duration::from_secs(2);
/// How many lease renewals to wait for. They take longer than the replacement of a leader that has stopped.
const RENEWALS_SEEN: usize = 3;

/// Opens the catalog of the cluster that `named`, the backend, belongs to, or makes it the first shard of a new one.
/// Also gives its number, unless it has been removed.
pub async fn open_catalog(named: &Arc<Backend>, settings: &Settings) -> Result<(Catalog, Option<ShardId>)> {
    let found = check_backend(named).await.context("backend")?;
    // Read before the catalog, so that a gate proves that there is one.
    let mut gate = Gate::on(named).await?;
    match check_arbiters(named).await {
        // A cluster that exists must be able to restart.
        Err(error) if gate.cluster.is_some() => tracing::warn!("{error}"),
        result => result.context("backend")?,
    }
    let (mut catalog, deadline) =
        (find_catalog(named, &gate, settings).await?, Instant::now() + COUNTER_PERIOD * 2);
    // The leader has yet to give the catalog's address to a shard that has just been added.
    while catalog.is_err() && gate.cluster.is_some() && gate.counter.is_none() && Instant::now() < deadline {
        sleep(GATE_POLL).await;
        gate = Gate::on(named).await?;
        catalog = find_catalog(named, &gate, settings).await?;
    }
    let catalog = match catalog {
        Ok(catalog) => catalog,
        Err(set) if gate.cluster.is_some() => return Err(missing(named, &gate, &set)),
        Err(set) => {
            Catalog::create(set, &ShardRecord::new(&named.name, found.host.clone(), ShardId::FIRST), settings)
                .await?
        }
    };
    let (shards, own) =
        (catalog.shards().await?, gate.counter.as_ref().map_or(ShardId::FIRST, |own| own.shard));
    let listed = shards.iter().find(|shard| shard.set() == named.name);
    let belongs = match listed {
        Some(shard) => gate.cluster.map_or(shard.number == ShardId::FIRST, |id| id == catalog.cluster_id),
        // A shard that was removed keeps its old gate through a recovery.
        None => gate.cluster.is_some_and(|id| catalog.is_related(id)) && catalog.has_removed(own).await?,
    };
    ensure!(
        belongs,
        "the replica set {} is no shard of the catalog on {}; give every proxy of a cluster one of its shards as \
         --backend, or, after a restore, run `shardgate recover`",
        named.name,
        catalog.backend().name
    );
    // The replica set of a removed shard may have left its name to another.
    let is_listed =
        |shard: &&ShardRecord| shard.number == own || Membership::at(&shard.host).is_same_set(&found);
    let listed = listed.filter(is_listed);
    catalog.complete().await?;
    check_original(&catalog, named, listed, shards.len()).await?;
    Ok((catalog, listed.map(|shard| shard.number)))
}

/// Gives the catalog, or else the replica set that should have it. Unless the settings name that set, the gate does.
pub(super) async fn find_catalog(
    named: &Arc<Backend>,
    gate: &Gate,
    settings: &Settings,
) -> Result<Result<Catalog, Arc<Backend>>> {
    // A copy under a new name has the old name in both places.
    let apart =
        gate.counter.as_ref().filter(|own| ![&named.name, own.members.set()].contains(&own.catalog_set()));
    let set = match (&settings.catalog, apart) {
        (Some(uri), _) => Arc::new(Backend::new(uri, settings).await.context("catalog")?),
        (None, None) => named.clone(),
        (None, Some(counter)) => {
            let (found, original) = (named.membership().await?, &counter.members);
            ensure!(
                original.is_same_set(&found),
                "the backend {found} was last seen at {original}. If it is a copy, it would lead to the original's \
                 catalog on {}, so that isn't used. Give the catalog's address, or its copy's, with --catalog",
                counter.catalog
            );
            Arc::new(Backend::from_seed(&counter.catalog, settings).await?)
        }
    };
    set.check_seeds().await.context("catalog")?;
    let found = Catalog::find(set.clone(), settings).await.with_context(|| {
        format!(
            "can't read the catalog, starting from {}. If it has moved, give one of the present shards as --backend, \
             and no --catalog. {LOST_CURE}. The cause",
            set.name
        )
    })?;
    Ok(found.ok_or(set))
}

pub(super) fn missing(named: &Backend, gate: &Gate, set: &Backend) -> anyhow::Error {
    let last = gate.counter.as_ref().map(|own| format!(", last seen on {}", own.catalog)).unwrap_or_default();
    anyhow::anyhow!(
        "{} doesn't have the catalog of the shard {}{last}. Check --backend and --catalog. {LOST_CURE}; without it, a \
         shard may have only a part of each collection",
        set.name,
        named.name
    )
}

/// Fails if the catalog or the backend is a copy. It contacts no other shard, so that a proxy on a copy
/// leaves the original's shards alone.
async fn check_original(
    catalog: &Catalog,
    named: &Arc<Backend>,
    listed: Option<&ShardRecord>,
    shards: usize,
) -> Result<()> {
    let (record, members) = (catalog.identity().await?, catalog.backend().membership().await?);
    let set = members.set();
    ensure!(
        !record.recovering,
        "a recovery of the catalog on {set} is unfinished; run `shardgate recover` again"
    );
    let (listed, is_on_named) =
        (listed.map(|shard| Membership::at(&shard.host)), Arc::ptr_eq(named, &catalog.backend()));
    // With the catalog on the only shard, a copy of this set is a copy of the whole cluster, and may start.
    if is_on_named && listed.is_some() && shards == 1 {
        return Ok(catalog.put_members(&members).await?);
    }
    // A catalog of an earlier release knows its set only as the first shard.
    let recorded = record.members.as_ref().or(listed.as_ref().filter(|_| is_on_named));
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
    if let Some(listed) = listed.filter(|_| !is_on_named) {
        let found = named.membership().await?;
        ensure!(
            listed.is_same_set(&found),
            "the catalog on {set} has that shard at {listed}, and the backend {found} may be a copy of it; \
             correct --backend or --catalog, or, if the shard has moved, run `shardgate recover`"
        );
    }
    if record.members.is_none() {
        // An earlier release didn't record the members of a catalog on its own set. But if this catalog has
        // no leader while proxies use the shards, those proxies have another catalog.
        if !is_on_named && is_in_use(named).await? && !is_led(catalog).await? {
            bail!(
                "the shard {} is in use by running proxies, and none of them leads the catalog on {set}, which may \
                 therefore be a copy; correct --backend or --catalog",
                named.name
            );
        }
        catalog.put_members(&members).await?;
    }
    Ok(())
}

/// Whether a leader is sending heartbeats. No proxy starts on a copy, so a catalog with a leader is the
/// original. That leader may be of a release that didn't record the members, or be about to record them.
pub(super) async fn is_led(catalog: &Catalog) -> Result<bool> {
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
