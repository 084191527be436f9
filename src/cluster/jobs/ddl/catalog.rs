//! `moveCatalog`, which `removeShard` also runs for the shard that holds the catalog.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::databases::check_backend;
use super::joining::check_arbiters;
use super::{Script, ok};
use crate::cluster::backend::{Backend, Membership};
use crate::cluster::catalog::Transfer;
use crate::cluster::fence::gate::Gate;
use crate::cluster::hooks::Step;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::records::{CATALOG_FORMAT, ShardRecord};
use crate::core::routing::{ShardId, Table};
use crate::core::wire::DocBuf;

/// How long the job waits for a shard's gate to name the new address. The leader goes on trying afterwards.
const GATE_WAIT: Duration = Duration::from_secs(10);
const GATE_POLL: Duration = Duration::from_millis(50);

/// Checks that the catalog may move to `to`, which is a shard's name or a replica set's address, and gives the address.
pub fn catalog_target(table: &Table, to: &str) -> Result<String> {
    if table.format < CATALOG_FORMAT {
        let cause = "a proxy of an earlier release may be running, and couldn't follow the catalog";
        return Err(Error::unsupported(format!(
            "{cause}; upgrade every proxy, and try again after a minute"
        )));
    }
    let shard = match to.contains('/') {
        true => shard_on(table, Backend::split_seed(to)?.0),
        false => Some(table.shard(table.shard_named(to)?)?),
    };
    let Some(shard) = shard else { return Ok(to.to_owned()) };
    if to.contains('/') && !Membership::at(to).is_same_set(&Membership::at(&shard.host)) {
        return Err(same_name(&shard.host));
    }
    table.check_open(shard.number).and(Ok(shard.host.clone()))
}

fn shard_on<'t>(table: &'t Table, set: &str) -> Option<&'t ShardRecord> {
    table.shards().iter().find(|shard| shard.set() == set)
}

fn same_name(other: &str) -> Error {
    let cure = "each replica set of a cluster needs a name of its own";
    Error::new(Code::ILLEGAL_OPERATION, format!("another replica set, {other}, has that name; {cure}"))
}

impl Script<'_> {
    pub(super) async fn move_catalog(&self, to: &str) -> Result<()> {
        self.bring_catalog_to(to).await?;
        let reply = ok().doc().with("catalog", self.cluster.catalog.backend().name.as_str());
        self.finish(reply, |_| Ok(())).await
    }

    /// Moves the catalog to the oldest shard that stays, if it is on this one.
    pub(super) async fn bring_catalog_off(&self, shard: ShardId) -> Result<()> {
        let table = self.cluster.table();
        let heir = table.shards().iter().find(|other| other.number != shard && !other.draining);
        match heir {
            Some(heir) if table.shard(shard)?.set() == self.cluster.catalog.backend().name => {
                self.bring_catalog_to(&heir.host).await
            }
            _ => Ok(()),
        }
    }

    async fn bring_catalog_to(&self, to: &str) -> Result<()> {
        let (catalog, address) = (&self.cluster.catalog, catalog_target(&self.cluster.table(), to)?);
        let (set, from) = (Backend::split_seed(&address)?.0, catalog.backend().membership().await?);
        if set == from.set() {
            if !from.is_same_set(&Membership::at(&address)) {
                return Err(same_name(&from.host));
            }
        } else {
            let target = Arc::new(Backend::from_seed(&address, &self.cluster.settings).await?);
            let outcome = self.transfer(&target).await;
            // This lifts the seal, and no write of the transfer can take effect after it.
            while let Err(error) = self.commit(|_| Ok(())).await {
                tracing::warn!(%error, "can't end the move of the catalog yet");
            }
            target.close().await;
            if catalog.backend().name != set {
                // The code keeps the job from waiting for a replica set that is down.
                let cause =
                    outcome.err().map_or("its last step was lost".to_owned(), |error| error.to_string());
                return Err(Error::new(
                    Code::OPERATION_FAILED,
                    format!("the catalog stays on {}: {cause}", from.set()),
                ));
            }
            self.commit(|change| {
                change.log("moveCatalog", "", raw! { "from" => &from.host, "to" => &address });
                Ok(())
            })
            .await?;
        }
        self.signals.report("tell the shards");
        let backends =
            Vec::from_iter(self.cluster.table().shard_ids().iter().flat_map(|id| self.cluster.backend(id)));
        let told = backends
            .iter()
            .filter(|own| own.has_primary())
            .map(|own| timeout(GATE_WAIT, await_gate(own, set)));
        join_all(told).await;
        Ok(())
    }

    async fn transfer(&self, target: &Arc<Backend>) -> Result<()> {
        let is_shard = shard_on(&self.cluster.table(), &target.name).is_some();
        if !is_shard {
            check_backend(target).await?;
            check_arbiters(target).await?;
        }
        self.check_own(target, is_shard).await?;
        self.cluster.catalog.prepare(target, is_shard).await?;
        self.signals.report("await other jobs");
        let (_alone, table) = self.leader.term.stand_still().await;
        let reach = |step| self.leader.hooks.reach(self.namespace, Step::Before(step));
        let transfer =
            Transfer::begin(&self.cluster.catalog, target.clone(), &table, self.leader.draw_token()).await?;
        let sealed = transfer.seal().await?;
        reach("copy catalog").await;
        self.signals.report("copy");
        let count = |records: &[DocBuf]| {
            let mut progress = self.signals.progress.lock();
            progress.documents += records.len() as i64;
            progress.bytes += records.iter().map(|record| record.bytes().len() as i64).sum::<i64>();
        };
        transfer.copy(sealed, count).await?;
        reach("leave catalog").await;
        transfer.decide().await?;
        reach("use catalog").await;
        self.leader.cluster.reload().await.map(drop)
    }

    /// Refuses another cluster's shard, and a shard of this one that the proxies have locked out.
    async fn check_own(&self, target: &Backend, is_shard: bool) -> Result<()> {
        if let Some(shard) = shard_on(&self.cluster.table(), &target.name) {
            self.leader.term.confirm_lead(shard.number).await?;
        }
        let gate = Gate::on(target).await?;
        if gate.cluster.map_or(is_shard, |id| id != self.cluster.catalog.cluster_id) {
            let cause = format!("{} belongs to {}", target.name, gate.master());
            return Err(Error::new(Code::ILLEGAL_OPERATION, format!("{cause}; choose another replica set")));
        }
        Ok(())
    }
}

/// A proxy that starts after the old replica set has gone learns the new address from a gate.
async fn await_gate(shard: &Backend, set: &str) {
    let names_set = |gate: Gate| gate.counter.is_some_and(|counter| counter.catalog_set() == set);
    while !Gate::on(shard).await.is_ok_and(names_set) {
        sleep(GATE_POLL).await;
    }
}
