//! `addShard` for a shard that is listed already, which corrects its address.

use super::Request;
use crate::cluster::backend::{Backend, Membership};
use crate::cluster::fence::{GateStore, Objection};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::records::{CATALOG_FORMAT, ShardRecord};
use crate::core::task::Setting;
use crate::core::wire::DocBuf;

impl Request<'_> {
    /// Records a shard's new address. The shard needn't answer at its old one.
    pub(super) async fn correct_address(&self, shard: &ShardRecord, seed: &str) -> Result<DocBuf> {
        let backend = Backend::from_seed(seed, &self.cluster.settings.without_failover_wait()).await?;
        let found = self.identify(shard, &backend).await;
        backend.close().await;
        let (listed, name) = (Membership::at(&shard.host), &shard.name);
        let (host, note) = match found? {
            Some(found) if found.has_same_hosts(&listed) => {
                (shard.host.clone(), format!("{name} is a shard already, at {listed}."))
            }
            Some(found) => (found.host.clone(), format!("The shard {name} is now at {found}.")),
            None => {
                // The old hosts stay until the leader has reached the shard, in case the new are mistyped.
                let given = Membership::at(seed);
                let old = listed.hosts().filter(|old| given.hosts().all(|new| new != *old));
                let host = Vec::from_iter([seed].into_iter().chain(old)).join(",");
                (host, format!("Nothing answers at {seed} yet; the proxies now look for {name} there too."))
            }
        };
        if host != shard.host {
            if self.table.format < CATALOG_FORMAT {
                let cause = "a proxy of an earlier release may lead the jobs, and can't change an address";
                return Err(Error::unsupported(format!(
                    "{cause}; upgrade every proxy, and try again after a minute"
                )));
            }
            self.configure(Setting::Address { shard: shard.number, host }).await?;
        }
        Ok(raw! { "shardAdded" => name, "note" => note, "ok" => 1.0 })
    }

    /// The members of `backend`, if it is the shard. `None` if both it and the shard are down.
    async fn identify(&self, shard: &ShardRecord, backend: &Backend) -> Result<Option<Membership>> {
        let (catalog, present) = (&self.cluster.catalog, self.cluster.shard(shard.number)?);
        let is_serving = !present.lease_left().is_zero() && present.backend.has_primary();
        let refuse = |cause: String| {
            let message = format!("the shard {} stays at {}: {cause}", shard.name, shard.host);
            Err(Error::new(Code::ILLEGAL_OPERATION, message))
        };
        match backend.check_seeds().await? {
            Some(absence) if is_serving => return refuse(format!("it is in service there, and {absence}")),
            Some(_) => return Ok(None),
            None => {}
        }
        let (found, reached) = (backend.membership().await?, catalog.identity().await?.counter(shard.number));
        let gate = GateStore { backend, cluster_id: catalog.cluster_id }.inspect("linearizable").await?.0;
        match gate.objection(catalog.cluster_id, shard.number, reached) {
            Some(Objection::OtherCluster) => refuse(format!("{found} belongs to {}", gate.master())),
            _ if is_serving && !found.is_same_set(&present.backend.membership().await?) => refuse(format!(
                "it is in service there, and {found} is another replica set of the same name; each shard needs a \
                 name of its own"
            )),
            Some(Objection::Behind) => refuse(format!(
                "{found} lacks the shard's latest data ({}); to go on with it all the same, run `shardgate recover \
                 --shard {found}`",
                gate.age()
            )),
            None => Ok(Some(found)),
        }
    }
}
