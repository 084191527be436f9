//! Finds the latest mirror of a catalog that is lost.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::Recovery;
use super::inspection::{Inspection, address_for};
use super::start::is_led;
use crate::cluster::backend::Backend;
use crate::cluster::catalog::{Catalog, Mirrored};
use crate::cluster::fence::gate::Gate;
use crate::cluster::jobs::check_backend;
use crate::core::error::{Code, Error};
use crate::support::settings::Settings;

/// Gives the catalog that is to be, with what to store in it. That is `None` if an interrupted recovery has stored it.
pub async fn prepare(
    recovery: &Recovery,
    named: &Arc<Backend>,
    gate: &Gate,
    settings: &Settings,
) -> Result<(Catalog, Option<Mirrored>)> {
    ensure!(
        recovery.restore_point.is_none(),
        "a restore point includes the catalog; leave out --rebuild-catalog"
    );
    let (Some(cluster_id), Some(counter)) = (gate.cluster, &gate.counter) else {
        bail!("{} has no record of a cluster; give another shard as --backend", named.name);
    };
    let set = match &settings.catalog {
        Some(uri) => Arc::new(Backend::new(uri, settings).await.context("catalog")?),
        None => named.clone(),
    };
    check_backend(&set).await.context("catalog")?;
    let catalog = Catalog::at(set.clone(), cluster_id, settings);
    let (present, cure) = (catalog.present().await?, "name another replica set with --catalog");
    ensure!(
        present.is_none_or(|(id, _)| catalog.is_related(id)),
        "{} has the catalog of another cluster; {cure}",
        set.name
    );
    if catalog.identity().await?.rebuilt.is_some()
        && let Some(stored) = Catalog::find(set.clone(), settings).await?
    {
        return Ok((stored, None));
    }
    let (mut mirrors, mut gates) = (Vec::from_iter(Mirrored::read(named).await?), vec![gate.clone()]);
    for shard in counter.shards.iter().filter(|shard| shard.number != counter.shard) {
        let given = recovery.shards.iter().find_map(|seed| address_for(shard, seed));
        let backend = Backend::from_seed(given.unwrap_or(&shard.host), settings).await?;
        let read = async {
            // The inspection reports a shard that doesn't answer.
            if !recovery.lost_shards.contains(&shard.name) && matches!(backend.check_seeds().await, Ok(None))
            {
                mirrors.extend(Mirrored::read(&backend).await?);
                gates.push(Gate::on(&backend).await?);
            }
            Ok::<_, Error>(())
        };
        let read = read.await;
        backend.close().await;
        read.with_context(|| format!("can't read the shard {}", shard.name))?;
    }
    let own = mirrors.into_iter().filter(|mirror| catalog.is_related(mirror.cluster_id));
    let mut latest = own.max_by_key(|mirror| mirror.table.version).context(
        "no shard in reach has a mirror of the catalog, so nothing was changed. The two oldest shards that don't hold \
         the catalog keep one. Start those, or restore the catalog from a backup",
    )?;
    let counters =
        gates.iter().filter(|gate| gate.cluster == Some(latest.cluster_id)).flat_map(|gate| &gate.counter);
    counters.for_each(|counter| latest.identity.raise(&counter.reached));
    if let Some((id, version)) = present {
        ensure!(
            id == cluster_id || recovery.take_over,
            "the catalog on {} is from a copy of this cluster, or from before a recovery, so nothing was changed; \
             {cure}, or, if no cluster needs that catalog, add --take-over",
            set.name
        );
        ensure!(id != cluster_id || version < Some(latest.table.version), as_recent(&set.name));
        ensure!(
            !is_led(&catalog).await?,
            "running proxies use the catalog on {}; stop them, or {cure}",
            set.name
        );
    }
    Ok((Catalog::at(set, latest.cluster_id, settings), Some(latest)))
}

fn as_recent(set: &str) -> String {
    format!("the catalog on {set} is as recent as its mirrors; leave out --rebuild-catalog")
}

/// Fails if the replica set that last held the catalog answers, and may still have it.
pub async fn check_gone(inspection: &Inspection, settings: &Settings) -> Result<()> {
    let (Some(mirrored), Some(last)) = (&inspection.mirrored, inspection.last_catalog()) else {
        return Ok(());
    };
    // A copy of the whole cluster takes nothing from the original.
    if inspection.shards.iter().all(|shard| shard.is_copy()) {
        return Ok(());
    }
    let set = Arc::new(Backend::from_seed(&last.host, settings).await?);
    let version = async {
        let Ok(None) = set.check_seeds().await else { return Ok(None) };
        match Catalog::find(set.clone(), settings).await? {
            Some(catalog) if catalog.is_related(mirrored.cluster_id) => {
                Ok(Some(catalog.load(0).await?.routing.version))
            }
            _ => Ok::<_, Error>(None),
        }
    };
    let version = version.await;
    set.close().await;
    match version {
        Ok(version) if version >= Some(mirrored.table.version) => {
            bail!(as_recent(last.set()))
        }
        // Anything but a damaged catalog may pass.
        Err(error) if !error.is(Code::INTERNAL) => {
            bail!(
                "a member of {last} answers, and may still have the catalog ({error}); bring it back, or stop them all"
            )
        }
        _ => Ok(()),
    }
}
