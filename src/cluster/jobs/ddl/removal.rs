//! The end of `removeShard`, and what a draining shard still has.

use std::time::Duration;

use super::super::collections::{Listed, is_empty};
use super::super::last_writes::announced_drops;
use super::super::{direct, users};
use super::configure::check_may_leave;
use super::databases::user_databases;
use super::shard_copies::check_no_unlisted_collection;
use super::{Script, ok};
use crate::cluster::context::Cluster;
use crate::cluster::fence::Awaited;
use crate::cluster::fence::access::{LedgerView, ShardAccess};
use crate::cluster::hooks::Step;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::records::ShardCopyRecord;
use crate::core::routing::{Change, Namespace, OrderingEvent, ShardId, ShardSet, Table};

/// What must leave a shard before it can.
#[derive(Default)]
pub struct Remains {
    pub chunks: i64,
    pub jumbo_chunks: i64,
    /// Ranges that are yet to be deleted, or are still being copied in.
    pub copies: i64,
    /// The databases whose primary shard this is.
    pub databases: Vec<String>,
    /// The unsharded collections of other databases that are on this shard.
    pub collections: Vec<Namespace>,
}

impl Remains {
    pub async fn on(cluster: &Cluster, table: &Table, shard: ShardId) -> Result<Remains> {
        let mut remains = Remains::listed(table, shard);
        if shard == table.default_shard() {
            let backend = cluster.backend(shard)?;
            for database in
                user_databases(&backend).await?.into_iter().filter(|name| table.database(name).is_none())
            {
                remains.databases.push(database);
            }
            let in_admin = Listed::all(&backend, "admin").await?;
            let own =
                in_admin.iter().filter(|listed| listed.is_data() && !listed.name().starts_with("system."));
            remains.collections.extend(own.map(|listed| Namespace::new("admin", listed.name())));
        }
        remains.databases.sort();
        remains.collections.sort();
        Ok(remains)
    }

    fn listed(table: &Table, shard: ShardId) -> Remains {
        let mut remains = Remains::default();
        let primary_of =
            table.databases().map(|database| &database.name).filter(|name| table.primary(name) == shard);
        remains.databases.extend(primary_of.cloned());
        for collection in table.collections() {
            remains.copies +=
                collection.record.orphaned.iter().filter(|orphaned| orphaned.shard == shard).count() as i64;
            match collection.placed_on() {
                None => {
                    for chunk in collection.chunks.all().filter(|chunk| chunk.shard == shard) {
                        remains.chunks += 1;
                        remains.jumbo_chunks += i64::from(chunk.marks.is_jumbo);
                    }
                }
                Some(shard_copy)
                    if shard_copy == shard && table.primary(collection.namespace().database()) != shard =>
                {
                    remains.collections.push(collection.namespace().clone());
                }
                Some(_) => {}
            }
        }
        let temporary_collections = table.temporary_collections().filter(|temporary| {
            temporary.copy_on(shard).is_some() || temporary.chunks.owners().contains(shard)
        });
        remains.copies += temporary_collections.count() as i64;
        remains
    }

    pub fn is_empty(&self) -> bool {
        self.chunks + self.copies == 0 && self.databases.is_empty() && self.collections.is_empty()
    }

    /// Refuses to drain a shard that the cluster can't do without.
    pub fn check_drainable(table: &Table, shard: ShardId) -> Result<()> {
        check_may_leave(table, table.shard(shard)?)
    }
}

impl Script<'_> {
    pub(super) async fn remove_shard(&self, shard: ShardId) -> Result<()> {
        if self.cluster.table().shard(shard).is_err() {
            return self.finish(ok(), |_| Ok(())).await;
        }
        if self.is_started() {
            // Release an earlier try's critical section: the shard may be down, and no request need wait.
            self.release().await?;
            // Drop them before anything can end the job, since an earlier leader may still be about to.
            self.drop_empty_copies(shard).await?;
        }
        self.leave_collections(shard).await?;
        self.bring_catalog_off(shard).await?;
        // With no collection left to watch there, this restores the shard's profiler settings.
        direct::look(&self.leader.term, &self.leader.direct_clients, shard, Duration::MAX).await;
        self.leader.hooks.reach(self.namespace, Step::Before("drop copies")).await;
        self.drop_empty_copies(shard).await?;
        let heir = self
            .cluster
            .table()
            .shard_ids()
            .iter()
            .nth(1)
            .filter(|_| shard == self.cluster.table().default_shard());
        if let Some(heir) = heir {
            // The next oldest shard is about to become the source of users and roles.
            users::copy_to_all(self.cluster).await?;
            users::check_may_inherit(&*self.cluster.backend(heir)?).await?;
            let (table, backend) = (self.cluster.table(), self.cluster.backend(heir)?);
            for database in
                user_databases(&backend).await?.iter().filter(|name| table.database(name).is_none())
            {
                check_no_unlisted_collection(&backend, &table, database).await?;
            }
            // Until now, a write to any new database would make it on this shard.
            let (everything, only) = ([Namespace::everything()], ShardSet::from_iter([shard]));
            self.drain(&everything, &only, Awaited::Writes).await?;
            self.freeze(&everything, &only, Awaited::Writes).await?;
            if !Remains::on(self.cluster, &self.cluster.table(), shard).await?.is_empty() {
                return Err(not_drained());
            }
            users::copy_to_all(self.cluster).await?;
        }
        self.await_empty_ledger(shard).await?;
        self.leader.hooks.reach(self.namespace, Step::Before("unlist")).await;
        let times = self.mark(Vec::from_iter([shard].into_iter().chain(heir))).await?;
        self.finish(ok(), |change| {
            let record = check_drained(change, shard)?.shard(shard)?;
            if change.table.collections().any(|own| own.copy_on(shard).is_some()) {
                return Err(not_drained());
            }
            let (everything, host) = (Namespace::everything(), record.host.clone());
            change.put_ordering_point(&everything, times[..1].to_vec(), OrderingEvent::Leave { shard, host });
            if heir.is_some() {
                let except = change.table.databases().map(|database| database.name.clone()).collect();
                change.put_ordering_point(&everything, times, OrderingEvent::Primary { from: shard, except });
            }
            change.log("removeShard", "", raw! { "shard" => &record.name });
            change.remove_shard(record.clone());
            Ok(())
        })
        .await
    }

    /// Another shard may still need a decision that is stored here. Its proxy removes it within moments.
    async fn await_empty_ledger(&self, shard: ShardId) -> Result<()> {
        let shard = self.cluster.shard(shard)?;
        let emptying = async {
            loop {
                let ledger = shard.read_ledger(LedgerView::Linearizable).await?;
                if ledger.open.is_empty() && ledger.decisions.is_empty() {
                    return Ok(());
                }
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        tokio::time::timeout(self.cluster.failover_wait(), emptying).await.unwrap_or_else(|_| {
            let cause = format!("{} takes part in a commit that has yet to finish", shard.backend.name);
            Err(Error::new(
                Code::OPERATION_FAILED,
                format!("{cause}; `shardgate status` names the shard that it waits for"),
            ))
        })
    }

    async fn leave_collections(&self, shard: ShardId) -> Result<()> {
        let (table, backend) = (self.cluster.table(), self.cluster.backend(shard)?);
        for collection in table.collections().filter(|own| own.copy_on(shard).is_some()) {
            if collection.chunks.owners().contains(shard)
                || !collection.orphaned.iter().all(|own| own.record.shard != shard)
            {
                return Err(not_drained());
            }
            if !is_empty(&backend, collection.namespace()).await? {
                let cause = format!(
                    "{} has documents of {} that it doesn't own",
                    backend.name,
                    collection.namespace()
                );
                return Err(Error::new(
                    Code::OPERATION_FAILED,
                    format!("{cause}; run `shardgate check --repair`"),
                ));
            }
        }
        self.commit(|change| {
            for collection in
                check_drained(change, shard)?.collections().filter(|own| own.copy_on(shard).is_some())
            {
                let mut record = collection.record.clone();
                record.shard_copies.retain(|shard_copy| shard_copy.shard != shard);
                change.put_collection(record);
            }
            Ok(())
        })
        .await
        .map(drop)
    }

    /// Drops the shard's empty collections, so that the replica set can be added again. The commit proves
    /// that their UUIDs were read while this leader had the job, which doesn't end before they are gone.
    async fn drop_empty_copies(&self, shard: ShardId) -> Result<()> {
        let (backend, mut copies) = (self.cluster.backend(shard)?, Vec::new());
        let table = self.cluster.table();
        for database in user_databases(&backend).await?.iter().filter(|name| table.primary(name) != shard) {
            for listed in
                Listed::all(&backend, database).await?.iter().filter(|listed| listed.kind() == "collection")
            {
                let namespace = Namespace::new(database, listed.name());
                if table.collection(&namespace).is_none_or(|own| own.copy_on(shard).is_none()) {
                    copies.push((
                        namespace,
                        ShardCopyRecord { shard, uuid: listed.uuid()?, min_cluster_time: None },
                    ));
                }
            }
        }
        // An earlier leader may have dropped these without saving their last writes.
        for (namespace, uuid) in announced_drops(&backend, self.id).await? {
            if copies.iter().all(|(_, shard_copy)| shard_copy.uuid != uuid) {
                copies.push((namespace, ShardCopyRecord { shard, uuid, min_cluster_time: None }));
            }
        }
        self.commit(|_| Ok(())).await?;
        for (namespace, shard_copy) in copies {
            match self.drop_if_empty(&namespace, &shard_copy).await {
                // mongod refuses to drop some of its own collections, such as a `system.profile` in use.
                Err(error) if !error.is_transient() => {
                    tracing::warn!(%namespace, %error, "can't drop an empty collection on a drained shard")
                }
                result => result?,
            }
        }
        Ok(())
    }
}

fn check_drained<'t>(change: &Change<'t>, shard: ShardId) -> Result<&'t Table> {
    let table = change.table;
    (table.shard(shard)?.draining && Remains::listed(table, shard).is_empty())
        .then_some(table)
        .ok_or_else(not_drained)
}

fn not_drained() -> Error {
    Error::new(Code::CONFLICTING_OPERATION, "the shard has been given data again; run removeShard again")
}
