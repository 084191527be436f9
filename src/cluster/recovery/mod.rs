//! `shardgate recover`: puts a cluster back into service after a restore or a loss, or on other hosts.
//!
//! It talks to the replica sets itself, since no proxy starts on a catalog that is a copy or from the
//! past. Such a catalog gets a new cluster id, so that from then on no proxy of the original can use its
//! shards, nor its proxies the original's. After a crash at any step it can run again.

mod findings;
mod guards;
mod inspection;
mod lost;
mod point;
mod rebuild;
mod resharding;
mod routing;
mod shard_copies;
mod start;
mod unlisted;

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use bson::oid::ObjectId;
use futures_util::future::{LocalBoxFuture, join_all, try_join_all};
use serde::Serialize;
use tokio::time::sleep;

use inspection::{Found, Inspection};
pub use point::{RestorePoint, whole_time};
pub use start::open_catalog;

use crate::cluster::backend::Backend;
use crate::cluster::catalog::Catalog;
use crate::cluster::fence::gate::Gate;
use crate::cluster::fence::lease::{LEASE, RENEWAL_PERIOD};
use crate::cluster::fence::{Counter, GateStore};
use crate::cluster::jobs::check_backend;
use crate::core::routing::Namespace;
use crate::core::routing::records::ShardRecord;
use crate::support::settings::Settings;

/// What an operator has decided.
#[derive(Clone, Debug, Default)]
pub struct Recovery {
    /// `set/host:port,...` for each shard that is no longer where the catalog says. If the replica set has a new
    /// name, the shard's name and `=` come first.
    pub shards: Vec<String>,
    /// The restore point to which every replica set has been restored.
    pub restore_point: Option<ObjectId>,
    /// Make the catalog anew from the shards' mirrors of it, on the backend unless the settings name another set.
    pub rebuild_catalog: bool,
    /// The shards that are gone for good, and are to be removed with all that was on them.
    pub lost_shards: Vec<String>,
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
        let named = Arc::new(Backend::new(&settings.backend, settings).await.context("backend")?);
        let mut opened = vec![named.clone()];
        let outcome = async {
            check_backend(&named).await.context("backend")?;
            let gate = Gate::on(&named).await?;
            let (catalog, mirrored) = match self.rebuild_catalog {
                true => rebuild::prepare(self, &named, &gate, settings).await?,
                false => match start::find_catalog(&named, &gate, settings).await? {
                    Ok(catalog) => (catalog, None),
                    Err(set) => return Err(start::missing(&named, &gate, &set)),
                },
            };
            opened.push(catalog.backend());
            let mut inspection =
                Inspection::take(&catalog, mirrored, (named, &gate), self, settings, &mut opened).await?;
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
        let refusal = |error| anyhow!("{} Nothing was changed: {error:#}", findings.join("\n"));
        checked.map_err(refusal)?;
        let lacks_consent = inspection.has_loss() && !self.accept_loss;
        if self.dry_run {
            let flag = if lacks_consent { " with --accept-loss" } else { "" };
            return Ok(Recovered {
                findings,
                outcome: format!("It can be recovered{flag}. Nothing was changed."),
            });
        }
        if lacks_consent {
            let cure = "Restore later data if you can, or add --accept-loss";
            return Err(refusal(anyhow!("going on loses the writes that the data at hand lacks. {cure}")));
        }
        if let Some(mirrored) = &inspection.mirrored {
            catalog.rebuild(mirrored, inspection.is_exact).await?;
        }
        let cluster_id =
            if inspection.needs_new_id() { catalog.begin_recovery().await? } else { catalog.cluster_id };
        let version = routing::adjust(catalog, inspection).await?;
        if inspection.is_rebuilt() {
            // What an older catalog has saved may have been put back long ago, and deleted since.
            catalog.doubt_saved(&Namespace::everything()).await?;
        }
        let counter_of = |shard: &Found, members| {
            let (id, at) = (shard.record.number, bson::DateTime::now());
            let (value, catalog) = (inspection.identity.counter(id) + 1, inspection.members.host.clone());
            let record = |own: &Found| ShardRecord { host: own.members.host.clone(), ..own.record.clone() };
            Counter {
                shard: id,
                value,
                version,
                at,
                members,
                catalog,
                shards: inspection.shards.iter().map(record).collect(),
                reached: Vec::new(),
            }
        };
        for shard in inspection.shards.iter().filter(|shard| inspection.resets(shard)) {
            // A copy must stay known as one until the end, in case this has to run again.
            let members = if inspection.needs_new_id() { shard.original() } else { shard.members.clone() };
            GateStore { backend: &shard.backend, cluster_id }.reset(&counter_of(shard, members)).await?;
        }
        let mut outcome = "Recovered.".to_owned();
        if inspection.needs_new_id() {
            if inspection.shards.iter().any(|shard| !shard.is_copy() && !shard.gate.proxies.is_empty()) {
                // A proxy that was left running finds its registration gone, or its lease runs out.
                sleep(LEASE + RENEWAL_PERIOD).await;
            }
            catalog.end_recovery(cluster_id, &inspection.members).await?;
            // From now on a proxy may start from any of the copies.
            for shard in inspection.shards.iter().filter(|shard| shard.is_copy()) {
                let counter = counter_of(shard, shard.members.clone());
                GateStore { backend: &shard.backend, cluster_id }.advance(&counter).await?;
            }
            outcome += " Start the proxies.";
        }
        // Otherwise every later backup of these sets would seem to be from that point.
        if let Some(name) = self.restore_point {
            try_join_all(inspection.sets(catalog).iter().map(|set| point::forget(set, name))).await?;
        }
        if inspection.has_loss() || (inspection.needs_new_id() && !inspection.is_exact) {
            outcome += " Then run `shardgate check --repair`: what has moved since a backup may be misplaced. Such \
                        documents are kept, and their collection waits for the repair.";
        }
        Ok(Recovered { findings, outcome })
    }
}
