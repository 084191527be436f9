//! Refuses a recovery that would take something from a cluster that may still be in use.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tokio::time::sleep;

use super::inspection::{Found, Inspection};
use super::start::is_in_use;
use super::{Recovery, lost, rebuild};
use crate::cluster::backend::{Backend, Membership};
use crate::cluster::catalog::Catalog;
use crate::cluster::fence::GateStore;
use crate::cluster::fence::gate::Gate;
use crate::cluster::jobs::COUNTER_PERIOD;
use crate::core::routing::records::ShardRecord;
use crate::support::settings::Settings;

/// A leader raises every counter within this time.
const LEADER_WAIT: Duration = COUNTER_PERIOD.saturating_mul(3);

impl Recovery {
    pub(super) async fn check(
        &self,
        catalog: &Catalog,
        inspection: &Inspection,
        settings: &Settings,
    ) -> Result<()> {
        let kept = Vec::from_iter(inspection.shards.iter().filter(|shard| !shard.is_copy()));
        // The original answers under its old name, so the checks below wouldn't find it running.
        if let Some(shard) = inspection.shards.iter().find(|shard| shard.backend.name != shard.record.set()) {
            ensure!(
                inspection.moved_from().is_some() && kept.is_empty(),
                "the shard {} is the replica set {}, not {}. Replica sets can have new names only in a copy of the whole \
                 cluster",
                shard.record.name,
                shard.record.set(),
                shard.backend.name
            );
        }
        if let Some(absent) =
            inspection.absent.first().filter(|_| inspection.needs_new_id() || !inspection.lost.is_empty())
        {
            bail!(
                "every shard must be in reach; start {absent}, give its new address with --shard, or, if it is gone for \
                 good, name it with --lost-shard"
            );
        }
        lost::check(inspection).await?;
        if inspection.needs_new_id() {
            if let Some(later) = inspection.later_catalog().filter(|_| !self.rebuild_catalog) {
                ensure!(
                    self.take_over,
                    "the catalog has since moved to {later}, and this is an old one. Give that as --catalog. If it is \
                     gone for good, use --rebuild-catalog, or go on with this one by adding --take-over"
                );
            }
            if self.rebuild_catalog {
                rebuild::check_gone(inspection, settings).await?;
                ensure!(
                    self.take_over || kept.is_empty() || kept.len() == inspection.shards.len(),
                    "some of these shards are copies, and the others would leave their cluster. Name a copy of each with \
                     --shard, or, if the original cluster is gone for good, add --take-over"
                );
            } else if let Some(original) = inspection.moved_from().filter(|_| !kept.is_empty()) {
                let names = Vec::from_iter(kept.iter().map(|shard| shard.record.name.as_str())).join(", ");
                let cure = format!("restore a copy of {names} too, and name each copy with --shard");
                ensure!(
                    !is_in_service(&catalog.backend(), original, &inspection.members).await,
                    "the original catalog is running at {original}, and the shards are its own. For a second cluster, {cure}"
                );
                ensure!(
                    self.take_over,
                    "the original catalog would lose its shards. If it is gone for good, or these are its own new \
                     members, add --take-over. For a second cluster, {cure}"
                );
            }
            if let Some(shard) = inspection.estranged().find(|shard| !shard.is_copy()) {
                let (name, master) = (&shard.record.name, shard.gate.master());
                ensure!(
                    self.take_over,
                    "{name} last served {master}. If that catalog is gone for good, add --take-over"
                );
            }
            check_unled(&kept).await?;
        }
        if inspection.moved_from().is_none() {
            for shard in inspection.shards.iter().filter(|shard| shard.has_moved()) {
                check_abandoned(shard, catalog, settings).await?;
            }
        }
        Ok(())
    }
}

/// Whether a host of `original` that isn't one of `present` still answers as a member of the set.
async fn is_in_service(backend: &Backend, original: &Membership, present: &Membership) -> bool {
    let others = original.hosts().filter(|host| present.hosts().all(|own| own != *host));
    !backend.greet_all(others).await.is_empty()
}

/// Fails if some leader is raising these shards' counters. It then has a catalog that is in step with
/// them, whether or not that is in reach from here.
async fn check_unled(shards: &[&Found]) -> Result<()> {
    if shards.is_empty() {
        return Ok(());
    }
    sleep(LEADER_WAIT).await;
    for shard in shards {
        let gate = Gate::on(&shard.backend).await?;
        // A leader of format 1 raises no counter.
        let is_used = gate.counter != shard.gate.counter
            || (gate.counter.is_none() && is_in_use(&shard.backend).await?);
        ensure!(
            !is_used,
            "the shard {} is in use by the running proxies of {}. For a second cluster, restore a copy of each shard, \
             and name them with --shard",
            shard.record.name,
            gate.master()
        );
    }
    Ok(())
}

/// Fails if the shard's latest data is still at the address that the catalog has.
async fn check_abandoned(shard: &Found, catalog: &Catalog, settings: &Settings) -> Result<()> {
    let ShardRecord { name, host, number, .. } = &shard.record;
    if !is_in_service(&shard.backend, &Membership::at(host), &shard.members).await {
        return Ok(());
    }
    let (old, reached) =
        (Backend::from_seed(host, settings).await?, catalog.identity().await?.counter(*number));
    let gate = GateStore { backend: &old, cluster_id: catalog.cluster_id }.inspect("linearizable").await;
    old.close().await;
    ensure!(
        gate.is_ok_and(|(gate, _)| gate.objection(catalog.cluster_id, *number, reached).is_some()),
        "the shard {name} is still running at {host}, and {} may be only a copy of it; correct the address, or stop \
         the old members first",
        shard.members
    );
    Ok(())
}
