//! Finds out which of a cluster's replica sets are copies, and which are from the past. It writes nothing.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bson::oid::ObjectId;

use super::{Recovery, lost, point};
use crate::cluster::backend::{Backend, Membership};
use crate::cluster::catalog::{Catalog, IdentityRecord, Mirrored};
use crate::cluster::fence::gate::Gate;
use crate::cluster::fence::{Counter, GateStore, Objection};
use crate::cluster::jobs::{check_backend, is_in_place};
use crate::core::routing::records::{Incomplete, ShardRecord};
use crate::core::routing::{Collection, Namespace, ShardId, ShardSet, Table};
use crate::support::settings::Settings;

pub struct Inspection {
    pub identity: IdentityRecord,
    /// The catalog's replica set as it is now. `recorded` is the set that the catalog has on record.
    pub members: Membership,
    recorded: Option<Membership>,
    /// The shards that have seen a later catalog.
    pub ahead: Vec<String>,
    pub shards: Vec<Found>,
    /// The addresses of the shards that are out of reach.
    pub absent: Vec<String>,
    /// The collections that were replaced on a shard, each with that shard.
    pub replaced: Vec<(Namespace, ShardId)>,
    /// The shards that the operator has given up.
    pub lost: Vec<ShardRecord>,
    /// What a recovery gives up, in sentences.
    pub losses: Vec<String>,
    /// The catalog that is to be stored, if it is being rebuilt.
    pub mirrored: Option<Mirrored>,
    rebuilds: bool,
    /// What a job was changing when that catalog was mirrored. The change may have ended since.
    pub in_flux: Option<Namespace>,
    /// Whether the routing is known to be right for every shard: at a restore point, or from a current mirror.
    pub is_exact: bool,
}

pub struct Found {
    pub record: ShardRecord,
    pub backend: Arc<Backend>,
    pub members: Membership,
    pub gate: Gate,
    /// Whether the shard was added after the time of this catalog.
    pub is_unlisted: bool,
    objection: Option<Objection>,
    /// Whether it answered at the address that the catalog has, whatever its members call themselves.
    is_where_listed: bool,
}

impl Inspection {
    /// Inspects the catalog and every shard. The caller must close the replica sets that this adds to
    /// `opened`.
    pub async fn take(
        catalog: &Catalog,
        mirrored: Option<Mirrored>,
        (named, gate): (Arc<Backend>, &Gate),
        recovery: &Recovery,
        settings: &Settings,
        opened: &mut Vec<Arc<Backend>>,
    ) -> Result<Inspection> {
        let loaded;
        let (table, identity, former) = match &mirrored {
            Some(own) => (&own.table, own.identity.clone(), own.last_former_shard),
            None => {
                loaded = Table::default().advanced(catalog.load(0).await?)?;
                (&loaded, catalog.identity().await?, catalog.last_former_shard().await?)
            }
        };
        let as_first = table.shard(ShardId::FIRST).ok().filter(|_| Arc::ptr_eq(&named, &catalog.backend()));
        let recorded = identity.members.clone().or(as_first.map(|shard| Membership::at(&shard.host)));
        let members = catalog.backend().membership().await?;
        let (ahead, shards, absent, replaced, lost, losses, in_flux, is_exact) = Default::default();
        let mut inspection = Inspection {
            identity,
            members,
            recorded,
            ahead,
            shards,
            absent,
            replaced,
            lost,
            losses,
            mirrored: None,
            rebuilds: mirrored.is_some(),
            in_flux,
            is_exact,
        };
        // A copy may have any name, but its gate knows which shard it is.
        let own = gate
            .counter
            .as_ref()
            .map(|own| own.shard)
            .filter(|own| Some(*own) > former || table.shard(*own).is_ok());
        let by_name = table.shards().iter().find(|shard| shard.set() == named.name).map(|shard| shard.number);
        let own = own.or(by_name).or(gate.counter.is_none().then_some(ShardId::FIRST));
        // The addresses in a copy's catalog are those of the original's shards, which answer or not.
        let found = named.membership().await?;
        let is_copy = inspection.moved_from().is_some()
            && gate.counter.as_ref().is_some_and(|own| !own.members.is_same_set(&found));
        let (mut records, mut visited) = (table.shards().to_vec(), 0);
        while let Some(record) = records.get(visited).cloned() {
            let given = recovery.shards.iter().find_map(|seed| address_for(&record, seed));
            let (seed, is_named) = (given.unwrap_or(&record.host), Some(record.number) == own);
            ensure!(
                !is_named || given.is_none(),
                "--backend and --shard both give the address of {}; leave out that --shard",
                record.name
            );
            let backend =
                if is_named { named.clone() } else { Arc::new(Backend::from_seed(seed, settings).await?) };
            opened.extend((!is_named).then(|| backend.clone()));
            let answers = matches!(backend.check_seeds().await, Ok(None));
            if recovery.lost_shards.contains(&record.name) {
                ensure!(
                    !answers || is_copy,
                    "the shard {0} answers at {seed}, so nothing was changed. To keep its data, run `shardgate \
                     remove-shard {0}`. To give it up, stop all its members first",
                    record.name
                );
                inspection.lost.push(record.clone());
            } else if given.is_none() && !answers {
                inspection.absent.push(seed.to_owned());
            } else {
                // This fails for an address that the operator has given, and that doesn't answer.
                let found = inspection.examine(catalog, &record, backend).await?;
                let (is_where_listed, is_unlisted) =
                    (given.is_none() && !is_named, table.shard(record.number).is_err());
                inspection.shards.push(Found { is_where_listed, is_unlisted, ..found });
            }
            visited += 1;
            if visited == records.len() {
                records.extend(inspection.added_since(&records, former));
            }
        }
        inspection.check_names(recovery, &records)?;
        for collection in table.collections() {
            let is_noticed = matches!(collection.record.incomplete, Some(Incomplete::ReplacedOn(_)));
            // Without a catalog, no leader has looked since.
            if is_noticed || inspection.is_rebuilt() {
                inspection.find_replaced(collection, is_noticed).await?;
            }
        }
        inspection.losses = lost::report(table, &inspection.lost);
        match &mirrored {
            Some(mirrored) => inspection.compare_mirror(mirrored),
            None => {
                inspection.compare_catalog(catalog, table.version).await?;
                inspection.is_exact = inspection.identity.rebuilt == Some(true) && inspection.is_in_step();
            }
        }
        let old_layouts = inspection.old_layouts(table);
        inspection.losses.extend(old_layouts);
        Ok(Inspection { mirrored, ..inspection })
    }

    /// Fails if the operator has named a shard that isn't among these.
    fn check_names(&self, recovery: &Recovery, records: &[ShardRecord]) -> Result<()> {
        let names = Vec::from_iter(records.iter().map(|shard| shard.name.as_str())).join(", ");
        for seed in &recovery.shards {
            let (shard, address) = seed.split_once('=').unzip();
            let set = Backend::split_seed(address.unwrap_or(seed)).context("--shard")?.0;
            ensure!(
                records.iter().any(|shard| address_for(shard, seed).is_some()),
                "--shard names {}, and the shards are {names}; give a replica set with a new name as SHARD=SET/HOST:PORT",
                shard.unwrap_or(set)
            );
        }
        // A recovery that was interrupted may have removed it already.
        for name in recovery.lost_shards.iter().filter(|_| !self.identity.recovering) {
            ensure!(
                records.iter().any(|own| own.name == *name),
                "--lost-shard names {name}, and the shards are {names}"
            );
        }
        Ok(())
    }

    /// Finds the shards that have seen a later catalog. `loaded` is its version from before their gates were read.
    async fn compare_catalog(&mut self, catalog: &Catalog, loaded: i64) -> Result<()> {
        let (latest, version) = catalog.latest_identity().await?;
        for Found { record, gate, objection, is_unlisted, .. } in &self.shards {
            let has_seen_more =
                gate.count_for(record.number) > latest.counter(record.number) + 1 || gate.required > version;
            // A running leader may have just added the unlisted shard, but then the version has changed too.
            if (objection.is_none() && has_seen_more) || (*is_unlisted && version == loaded) {
                self.ahead.push(record.name.clone());
            }
        }
        Ok(())
    }

    /// Data changes its owner only after a barrier, which leaves its version in a gate. So a mirror is as good as the
    /// catalog if no gate has a later version, and no job stood between its barrier and its commit.
    fn compare_mirror(&mut self, mirrored: &Mirrored) {
        let ahead = self
            .shards
            .iter()
            .filter(|shard| shard.is_unlisted || shard.version_seen() > mirrored.table.version);
        self.ahead = ahead.map(|shard| shard.record.name.clone()).collect();
        self.in_flux = point::in_flux(&mirrored.table, &mirrored.jobs).cloned();
        self.is_exact = self.is_in_step();
    }

    /// The address of the catalog that the shards last obeyed.
    pub fn last_catalog(&self) -> Option<Membership> {
        self.latest_counter().map(|counter| Membership::at(&counter.catalog))
    }

    /// That address, if the catalog at hand is from before a move there.
    pub fn later_catalog(&self) -> Option<Membership> {
        let own = [Some(&self.members), self.recorded.as_ref()];
        self.last_catalog()
            .filter(|last| !self.ahead.is_empty() && own.iter().flatten().all(|own| own.set() != last.set()))
    }

    fn latest_counter(&self) -> Option<&Counter> {
        self.shards
            .iter()
            .filter_map(|shard| shard.gate.counter.as_ref())
            .max_by_key(|counter| counter.version)
    }

    /// Fails unless every replica set in reach is at this restore point.
    pub async fn confirm_point(&mut self, catalog: &Catalog, name: ObjectId) -> Result<()> {
        for set in self.sets(catalog) {
            ensure!(
                point::is_at(&set, name).await?,
                "the replica set {} is not at the restore point {name}, so nothing was changed; restore it up to and \
                 including that point's time, or give the address of its copy",
                set.name
            );
        }
        ensure!(
            self.is_in_step(),
            "{} So these replica sets are not all at the restore point {name}, and nothing was changed",
            self.findings().join(" ")
        );
        self.is_exact = true;
        Ok(())
    }

    /// The replica sets in reach, including the catalog's.
    pub fn sets(&self, catalog: &Catalog) -> Vec<Arc<Backend>> {
        self.shards.iter().map(|shard| shard.backend.clone()).chain([catalog.backend()]).collect()
    }

    /// Finds every shard on which the collection was replaced. The catalog names only the first that was
    /// seen. A copy that was made by mongorestore has new UUIDs throughout, so it counts only `with_copies`.
    async fn find_replaced(&mut self, collection: &Collection, with_copies: bool) -> Result<()> {
        for shard in self.shards.iter().filter(|shard| with_copies || !shard.is_copy()) {
            if let Some(shard_copy) = collection.copy_on(shard.record.number)
                && !is_in_place(&shard.backend, collection.namespace(), shard_copy).await?
            {
                self.replaced.push((collection.namespace().clone(), shard_copy.shard));
            }
        }
        Ok(())
    }

    /// The shards that the latest gate names, and that joined after all those which the catalog has known.
    fn added_since(&self, known: &[ShardRecord], former: Option<ShardId>) -> Vec<ShardRecord> {
        let latest = self.latest_counter().map_or(&[][..], |own| &own.shards);
        let last = known.iter().map(|shard| shard.number).max().max(former);
        let is_new = |shard: &&ShardRecord| {
            Some(shard.number) > last
                && known.iter().all(|own| own.name != shard.name && own.set() != shard.set())
        };
        latest.iter().filter(is_new).cloned().collect()
    }

    async fn examine(&self, catalog: &Catalog, record: &ShardRecord, backend: Arc<Backend>) -> Result<Found> {
        let members = check_backend(&backend).await?;
        // A linearizable read writes to the oplog, which a copy mustn't do to the original's shards.
        let level = if self.moved_from().is_some() { "local" } else { "linearizable" };
        let gate = GateStore { backend: &backend, cluster_id: catalog.cluster_id }.inspect(level).await?.0;
        let objection =
            gate.objection(catalog.cluster_id, record.number, self.identity.counter(record.number));
        ensure!(
            gate.cluster.is_none_or(|cluster_id| catalog.is_related(cluster_id)),
            "{members} belongs to {}, so nothing was changed; give the address of this cluster's {} with --shard",
            gate.master(),
            record.name
        );
        ensure!(
            backend.name == record.set()
                || gate.counter.as_ref().is_some_and(|own| own.shard == record.number),
            "{members} is no copy of the shard {}, so nothing was changed; each --shard must be the one that it \
             names",
            record.name
        );
        Ok(Found {
            record: record.clone(),
            backend,
            members,
            gate,
            objection,
            is_unlisted: false,
            is_where_listed: false,
        })
    }

    /// Where the catalog was, if it is now on another replica set.
    pub fn moved_from(&self) -> Option<&Membership> {
        self.recorded.as_ref().filter(|recorded| !recorded.is_same_set(&self.members))
    }

    pub fn needs_new_id(&self) -> bool {
        self.moved_from().is_some()
            || self.rebuilds
            || !self.ahead.is_empty()
            || self.identity.recovering
            || self.estranged().next().is_some()
    }

    /// The shards with another id of this same cluster: either they or the catalog are from before a
    /// recovery.
    pub fn estranged(&self) -> impl Iterator<Item = &Found> {
        let is_estranged = |shard: &&Found| shard.objection == Some(Objection::OtherCluster);
        self.shards.iter().filter(is_estranged).filter(|_| !self.identity.recovering)
    }

    /// Whether collections may have been made, sharded or moved without the catalog knowing.
    pub fn may_be_outdated(&self) -> bool {
        !self.is_exact && (!self.ahead.is_empty() || self.in_flux.is_some() || self.identity.recovering)
    }

    pub fn is_rebuilt(&self) -> bool {
        self.rebuilds || self.identity.rebuilt.is_some()
    }

    /// Whether the catalog and the shards in reach are from one time.
    fn is_in_step(&self) -> bool {
        self.ahead.is_empty()
            && self.in_flux.is_none()
            && self.estranged().next().is_none()
            && !self.shards.iter().any(Found::is_behind)
    }

    pub fn has_loss(&self) -> bool {
        !(self.is_in_step() && self.replaced.is_empty() && self.lost.is_empty())
    }

    /// Whether both layouts of a collection are just as the job that keeps the old one has left them.
    pub fn spares(&self, old: &Collection, new: &Collection) -> bool {
        let has_part = |id| old.copy_on(id).or(new.copy_on(id)).is_some();
        (self.is_exact || !self.needs_new_id())
            && !self.lost_ids().iter().any(has_part)
            && !self
                .shards
                .iter()
                .any(|own| has_part(own.record.number) && (own.is_behind() || own.is_copy()))
            && self.replaced.iter().all(|(name, _)| name != new.namespace())
    }

    pub fn lost_ids(&self) -> ShardSet {
        self.lost.iter().map(|shard| shard.number).collect()
    }

    /// Whether the shard gets a new gate, and what it holds may disagree with the routing.
    pub fn resets(&self, shard: &Found) -> bool {
        self.needs_new_id() || shard.is_behind()
    }
}

impl Found {
    /// The replica set on which the gate was written.
    pub fn original(&self) -> Membership {
        self.gate
            .counter
            .as_ref()
            .map_or_else(|| Membership::at(&self.record.host), |own| own.members.clone())
    }

    /// The highest routing version that the gate shows.
    pub fn version_seen(&self) -> i64 {
        self.gate.required.max(self.gate.counter.as_ref().map_or(0, |own| own.version))
    }

    pub fn is_behind(&self) -> bool {
        self.objection == Some(Objection::Behind)
    }

    pub fn is_copy(&self) -> bool {
        // Without a counter, the listed address may have old names for the very same members.
        !(self.original().is_same_set(&self.members) || (self.is_where_listed && self.gate.counter.is_none()))
    }

    pub fn has_moved(&self) -> bool {
        !Membership::at(&self.record.host).is_same_set(&self.members)
    }

    pub fn needs_work(&self) -> bool {
        self.is_behind() || self.has_moved()
    }
}

/// The address in `SET/HOSTS` or `SHARD=SET/HOSTS`, if that is meant for this shard.
pub(super) fn address_for<'s>(shard: &ShardRecord, seed: &'s str) -> Option<&'s str> {
    match seed.split_once('=') {
        Some((name, address)) => (name == shard.name).then_some(address),
        None => (seed.split('/').next() == Some(shard.set())).then_some(seed),
    }
}
