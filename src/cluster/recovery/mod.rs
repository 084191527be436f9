//! `shardgate recover`: puts a cluster back into service after a restore, or on other hosts.
//!
//! It talks to the replica sets itself, since no proxy starts on a catalog that is a copy or from the
//! past. Such a catalog gets a new cluster id, so that from then on no proxy of the original can use its
//! shards, nor its proxies the original's. After a crash at any step it can run again.

mod inspection;
mod point;
mod resharding;
mod routing;
mod shard_copies;
mod start;
mod unlisted;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bson::oid::ObjectId;
use futures_util::future::{LocalBoxFuture, join_all, try_join_all};
use serde::Serialize;
use tokio::time::sleep;

use inspection::Inspection;
pub use point::{RestorePoint, whole_time};
pub use start::check_original;

use crate::cluster::backend::Backend;
use crate::cluster::catalog::Catalog;
use crate::cluster::fence::lease::{LEASE, RENEWAL_PERIOD};
use crate::cluster::fence::{Counter, GateStore};
use crate::support::settings::Settings;

/// What an operator has decided.
#[derive(Clone, Debug, Default)]
pub struct Recovery {
    /// `set/host:port,...` for each shard that is no longer where the catalog says. If the replica set has a new
    /// name, the shard's name and `=` come first.
    pub shards: Vec<String>,
    /// The restore point to which every replica set has been restored.
    pub restore_point: Option<ObjectId>,
    /// Go on with a shard, a collection or a catalog from the past, without the writes that it has lost.
    pub accept_loss: bool,
    /// Let a catalog on other hosts have shards that have stayed where they were.
    pub take_over: bool,
    /// Only say what would be done.
    pub dry_run: bool,
}

/// What a recovery found and did, in sentences for the operator.
#[derive(Debug, Default, Serialize)]
pub struct Recovered {
    pub findings: Vec<String>,
    pub outcome: String,
}

impl Recovery {
    /// Takes the `backend`, the `catalog` and the account from a proxy's settings. Nothing is written
    /// unless every check has passed.
    // As an `async fn`, it would be compiled again in each crate that awaits it.
    #[inline(never)]
    pub fn run<'a>(&'a self, settings: &'a Settings) -> LocalBoxFuture<'a, Result<Recovered>> {
        Box::pin(self.connect_and_run(settings))
    }

    async fn connect_and_run(&self, settings: &Settings) -> Result<Recovered> {
        let settings = &settings.without_failover_wait();
        let first = Arc::new(Backend::new(&settings.backend, settings).await.context("backend")?);
        let catalog_set = match &settings.catalog {
            Some(uri) => Arc::new(Backend::new(uri, settings).await.context("catalog")?),
            None => first.clone(),
        };
        let mut opened = vec![first.clone(), catalog_set.clone()];
        let outcome = async {
            let catalog = Catalog::find(catalog_set).await?;
            let mut inspection =
                Inspection::take(&catalog, first, &self.shards, settings, &mut opened).await?;
            if let Some(name) = self.restore_point {
                inspection.confirm_point(&catalog, name).await?;
            }
            self.carry_out(&catalog, &inspection, settings).await
        };
        let outcome = outcome.await;
        opened.dedup_by_key(|backend| Arc::as_ptr(backend));
        join_all(opened.iter().map(|backend| backend.close())).await;
        outcome
    }

    async fn carry_out(
        &self,
        catalog: &Catalog,
        inspection: &Inspection,
        settings: &Settings,
    ) -> Result<Recovered> {
        let findings = inspection.findings();
        let is_due = inspection.needs_new_id()
            || inspection.has_loss()
            || inspection.shards.iter().any(|shard| shard.needs_work());
        if !is_due {
            let outcome = "Nothing to recover: the catalog and the shards in reach belong together.";
            return Ok(Recovered { findings, outcome: outcome.to_owned() });
        }
        let checked = self.check(catalog, inspection, settings).await;
        checked.map_err(|error| anyhow::anyhow!("{} Nothing was changed: {error:#}", findings.join(" ")))?;
        if self.dry_run {
            return Ok(Recovered {
                findings,
                outcome: "It can be recovered. Nothing was changed.".to_owned(),
            });
        }
        let cluster_id =
            if inspection.needs_new_id() { catalog.begin_recovery().await? } else { catalog.cluster_id };
        let version = routing::adjust(catalog, inspection).await?;
        for shard in inspection.shards.iter().filter(|shard| inspection.resets(shard)) {
            let (id, members, at) = (shard.record.number, shard.members.clone(), bson::DateTime::now());
            // A copy must stay known as one until the end, in case this has to run again.
            let members = if inspection.needs_new_id() { shard.original() } else { members };
            let (value, catalog) = (inspection.identity.counter(id) + 1, inspection.members.host.clone());
            let shards = Vec::from_iter(inspection.shards.iter().map(|shard| shard.record.clone()));
            let counter = Counter { shard: id, value, version, at, members, catalog, shards };
            GateStore { backend: &shard.backend, cluster_id }.reset(&counter).await?;
        }
        let mut outcome = "Recovered.".to_owned();
        if inspection.needs_new_id() {
            if inspection.shards.iter().any(|shard| !shard.is_copy() && !shard.gate.proxies.is_empty()) {
                // A proxy that was left running finds its registration gone, or its lease runs out.
                sleep(LEASE + RENEWAL_PERIOD).await;
            }
            catalog.end_recovery(cluster_id, &inspection.members).await?;
            outcome += " Start the proxies.";
        }
        // Otherwise every later backup of these sets would seem to be from that point.
        if let Some(name) = self.restore_point {
            try_join_all(inspection.sets(catalog).map(|set| point::forget(set, name))).await?;
        }
        if inspection.has_loss() || (inspection.needs_new_id() && !inspection.is_at_point) {
            outcome += " Then run `shardgate check --repair`: what has moved since a backup may be misplaced. Such \
                        documents are kept, and their collection waits for the repair.";
        }
        Ok(Recovered { findings, outcome })
    }

    async fn check(&self, catalog: &Catalog, inspection: &Inspection, settings: &Settings) -> Result<()> {
        let kept = Vec::from_iter(inspection.shards.iter().filter(|shard| !shard.is_copy()));
        // The original answers under its old name, so the checks below wouldn't find it running.
        if let Some(shard) = inspection.shards.iter().find(|shard| shard.backend.name != shard.record.set()) {
            ensure!(
                inspection.moved_from().is_some() && kept.is_empty(),
                "the shard {} is the replica set {}, not {}. Replica sets can have new names only in a copy of the whole \
                 cluster. --backend must be the first shard",
                shard.record.name,
                shard.record.set(),
                shard.backend.name
            );
        }
        if inspection.needs_new_id() {
            if let Some(absent) = inspection.absent.first() {
                anyhow::bail!(
                    "every shard must be in reach; start {absent}, or give its new address with --shard"
                );
            }
            if let Some(original) = inspection.moved_from().filter(|_| !kept.is_empty()) {
                let names = Vec::from_iter(kept.iter().map(|shard| shard.record.name.as_str())).join(", ");
                let cure = format!("restore a copy of {names} too, and name each copy with --shard");
                ensure!(
                    !inspection::is_in_service(&catalog.backend, original, &inspection.members).await,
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
            inspection::check_unled(&kept).await?;
        }
        if inspection.moved_from().is_none() {
            for shard in inspection.shards.iter().filter(|shard| shard.has_moved()) {
                inspection::check_abandoned(shard, catalog, settings).await?;
            }
        }
        ensure!(
            self.accept_loss || !inspection.has_loss(),
            "going on loses the writes since the older backup. Restore later data if you can, or add --accept-loss"
        );
        Ok(())
    }
}
