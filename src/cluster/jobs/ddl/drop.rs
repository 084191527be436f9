//! `drop` of a sharded collection, and of an abandoned temporary resharding collection.

use bson::Uuid;
use futures_util::future::{join_all, try_join_all};

use super::super::collections::indexes;
use super::super::fencing_token::{self, Role};
use super::super::retries::{SESSIONS_MAX, recent_sessions};
use super::{Script, ok};
use crate::cluster::fence::Awaited;
use crate::core::command::majority;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::records::{Retirement, RetriesRecord, ShardCopyRecord};
use crate::core::routing::{Change, Collection, Namespace, ShardId, Table};
use crate::core::wire::{DocBuf, List, Timestamp, ValueBuf};

impl Script<'_> {
    pub(super) async fn drop_collection(&self, expected: Option<Uuid>) -> Result<()> {
        let (table, namespace) = (self.cluster.table(), self.namespace);
        let collection = table.collection(namespace).ok_or_else(|| self.no_longer_sharded())?;
        if let Some(expected) = expected.filter(|&uuid| uuid != collection.record.shard_copies[0].uuid) {
            self.check_uuid(namespace, Some(ValueBuf::new(expected).value())).await?;
        }
        self.freeze(std::slice::from_ref(namespace), &collection.shards_with_copy(), Awaited::Writes).await?;
        self.order_events(namespace, &collection.shards_with_copy()).await?;
        let primary = self.cluster.backend(table.primary(namespace.database()))?;
        let index_count = indexes(&primary, namespace).await.ok().map(|indexes| indexes.len() as i32);
        let drops = collection
            .record
            .shard_copies
            .iter()
            .map(|shard_copy| self.drop_shard_copy(namespace, shard_copy));
        join_all(drops).await.into_iter().collect::<Result<()>>()?;
        self.cluster.catalog.doubt_saved(namespace).await?;
        let retired = self.retirement(collection).await?;
        self.finish(
            raw! { "nIndexesWas" => index_count, "ns" => namespace.as_str(), "ok" => 1.0 },
            |change| {
                self.forget(change, collection);
                change.retire(retired);
                change.put_zones(namespace, Vec::new());
                change.log("dropCollection", namespace.as_str(), how_sharded(&table, collection));
                Ok(())
            },
        )
        .await
    }

    /// Drops an abandoned temporary resharding collection. Its name is never reused, so the drop needs no
    /// UUID.
    pub(super) async fn discard(&self) -> Result<()> {
        let (table, name) = (self.cluster.table(), self.namespace);
        let Some(temporary) = table.collection(name) else { return self.finish(ok(), |_| Ok(())).await };
        let mut shards = temporary.shards_with_copy();
        shards.extend(temporary.chunks.owners().iter().chain([table.primary(name.database())]));
        for shard in shards.iter() {
            let backend = self.cluster.backend(shard)?;
            // Raise the fencing token first, since a paused mover's open batch would block the drop.
            fencing_token::raise(&backend, temporary, Role::Copy, temporary.record.version, None).await?;
            match backend
                .run(name.database(), raw! { "drop" => name.collection(), "writeConcern" => majority() })
                .await
            {
                Err(error) if !error.is(Code::NAMESPACE_NOT_FOUND) => return Err(error),
                _ => {}
            }
        }
        self.finish(ok(), |change| {
            change.forget_collection(temporary.record.uuid);
            Ok(())
        })
        .await
    }

    /// Unlists a collection. The database's views go with its last one, since they are listed only beside it.
    pub(super) fn forget(&self, change: &mut Change, collection: &Collection) {
        let database = collection.namespace().database();
        change.forget_collection(collection.record.uuid);
        if change.table.collections_in(database).count() == 1 {
            change.put_views(database, Vec::new());
        }
    }

    /// The records that outlast a collection's name, once every shard has let go of it.
    pub(super) async fn retirement(&self, collection: &Collection) -> Result<Vec<RetriesRecord>> {
        let on = async |shard| {
            let backend = self.cluster.backend(shard)?;
            let (sessions, min_cluster_time) =
                tokio::try_join!(recent_sessions(&backend), backend.latest_time())?;
            Ok::<_, Error>((shard, sessions, min_cluster_time))
        };
        let mut shards = try_join_all(collection.shards_with_copy().iter().map(on)).await?;
        let elsewhere = self.cluster.table().sessions_elsewhere(collection);
        shards.extend(
            elsewhere
                .into_iter()
                .map(|(shard, sessions)| (shard, sessions, Timestamp { time: 0, increment: 0 })),
        );
        let mut records = Vec::new();
        for (shard, sessions, min_cluster_time) in shards {
            let parts = sessions.chunks(SESSIONS_MAX).chain(sessions.is_empty().then_some(&[][..]));
            records.extend(parts.map(|part| retired(collection.namespace(), shard, part, min_cluster_time)));
        }
        Ok(records)
    }

    /// Records a minimum cluster time for the whole database. A lagging read through an unlisted view needs
    /// it, since that read names no collection that has one.
    pub(super) async fn database_min_cluster_time(&self, shard: ShardId) -> Result<RetriesRecord> {
        let min_cluster_time = self.cluster.backend(shard)?.latest_time().await?;
        Ok(retired(&Namespace::of_database(self.namespace.database()), shard, &[], min_cluster_time))
    }

    /// Drops one shard's copy. The UUID keeps a paused leader from dropping a later collection of this name.
    pub(super) async fn drop_shard_copy(
        &self,
        namespace: &Namespace,
        shard_copy: &ShardCopyRecord,
    ) -> Result<()> {
        let command = raw! { "drop" => namespace.collection(), "collectionUUID" => shard_copy.uuid, "writeConcern" => majority() };
        match self.cluster.backend(shard_copy.shard)?.run(namespace.database(), command).await {
            // The collection is gone, but perhaps not yet on a majority.
            Err(error) if error.is(Code::UUID_MISMATCH) || error.is(Code::NAMESPACE_NOT_FOUND) => {
                let shard = [shard_copy.shard].into_iter().collect();
                self.drain(std::slice::from_ref(namespace), &shard, Awaited::Writes).await
            }
            result => result.map(drop),
        }
    }
}

/// The key and the zones, for the changelog. A dump doesn't have them, so the doctor needs them after a
/// restore.
fn how_sharded(table: &Table, collection: &Collection) -> DocBuf {
    let (record, zones) = (&collection.record, table.zones_of(collection.namespace()));
    let zones: List =
        zones.map(|zone| raw! { "min" => &zone.min, "max" => &zone.max, "zone" => &zone.tag }).collect();
    match record.unsplittable {
        true => raw! {},
        false => raw! { "key" => &record.key, "unique" => record.unique, "zones" => zones },
    }
}

fn retired(
    name: &Namespace,
    shard: ShardId,
    sessions: &[(Uuid, i64)],
    min_cluster_time: Timestamp,
) -> RetriesRecord {
    let retired = Some(Retirement { name: name.clone(), at: bson::DateTime::now(), min_cluster_time });
    RetriesRecord { retired, ..RetriesRecord::new(Uuid::new(), shard, 0, sessions) }
}
