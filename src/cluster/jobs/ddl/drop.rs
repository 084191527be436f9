//! `drop` of a sharded collection, and of an abandoned draft.

use bson::Uuid;
use futures_util::future::{join_all, try_join_all};

use super::super::collections::indexes;
use super::super::retries::{SESSIONS_MAX, recent_sessions};
use super::super::token::{self, Role};
use super::{Script, ok};
use crate::cluster::fence::Awaited;
use crate::core::command::majority;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::records::{HomeRecord, Retirement, RetriesRecord};
use crate::core::routing::{Change, Collection, Namespace, ShardId, Table};
use crate::core::wire::{DocBuf, List, Timestamp, ValueBuf};

impl Script<'_> {
    pub(super) async fn drop_collection(&self, expected: Option<Uuid>) -> Result<()> {
        let (table, namespace) = (self.fence.table(), self.namespace);
        let collection = table.collection(namespace).ok_or_else(|| self.no_longer_sharded())?;
        if let Some(expected) = expected.filter(|&uuid| uuid != collection.record.homes[0].uuid) {
            self.check_uuid(namespace, Some(ValueBuf::new(expected).value())).await?;
        }
        self.freeze(std::slice::from_ref(namespace), &collection.homes(), Awaited::Writes).await?;
        self.order_events(namespace, &collection.homes()).await?;
        let primary = self.fence.backend(table.primary(namespace.database()))?;
        let index_count = indexes(&primary, namespace).await.ok().map(|indexes| indexes.len() as i32);
        let drops = collection.record.homes.iter().map(|home| self.drop_home(namespace, home));
        join_all(drops).await.into_iter().collect::<Result<()>>()?;
        self.fence.catalog.doubt_saved(namespace).await?;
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

    /// Only the job that abandoned it ever uses a draft's name, so that needs no UUID.
    pub(super) async fn discard(&self) -> Result<()> {
        let (table, name) = (self.fence.table(), self.namespace);
        let Some(draft) = table.collection(name) else { return self.finish(ok(), |_| Ok(())).await };
        let mut shards = draft.homes();
        shards.extend(draft.chunks.owners().iter().chain([table.primary(name.database())]));
        for shard in shards.iter() {
            let backend = self.fence.backend(shard)?;
            // A paused mover's open batch would block the drop.
            token::raise(&backend, draft, Role::Copy, draft.record.version, None).await?;
            match backend
                .run(name.database(), raw! { "drop" => name.collection(), "writeConcern" => majority() })
                .await
            {
                Err(error) if !error.is(Code::NAMESPACE_NOT_FOUND) => return Err(error),
                _ => {}
            }
        }
        self.finish(ok(), |change| {
            change.forget_collection(draft.record.uuid);
            Ok(())
        })
        .await
    }

    /// Views are listed only beside listed collections.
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
            let backend = self.fence.backend(shard)?;
            let (sessions, floor) = tokio::try_join!(recent_sessions(&backend), backend.latest_time())?;
            Ok::<_, Error>((shard, sessions, floor))
        };
        let mut shards = try_join_all(collection.homes().iter().map(on)).await?;
        let elsewhere = self.fence.table().sessions_elsewhere(collection);
        shards.extend(
            elsewhere
                .into_iter()
                .map(|(shard, sessions)| (shard, sessions, Timestamp { time: 0, increment: 0 })),
        );
        let mut records = Vec::new();
        for (shard, sessions, floor) in shards {
            let parts = sessions.chunks(SESSIONS_MAX).chain(sessions.is_empty().then_some(&[][..]));
            records.extend(parts.map(|part| retired(collection.namespace(), shard, part, floor)));
        }
        Ok(records)
    }

    /// For lagging reads through a view that isn't listed, which name no collection that has a floor.
    pub(super) async fn database_floor(&self, shard: ShardId) -> Result<RetriesRecord> {
        let floor = self.fence.backend(shard)?.latest_time().await?;
        Ok(retired(&Namespace::of_database(self.namespace.database()), shard, &[], floor))
    }

    /// The UUID keeps a paused leader from dropping a later collection of this name.
    pub(super) async fn drop_home(&self, namespace: &Namespace, home: &HomeRecord) -> Result<()> {
        let command = raw! { "drop" => namespace.collection(), "collectionUUID" => home.uuid, "writeConcern" => majority() };
        match self.fence.backend(home.shard)?.run(namespace.database(), command).await {
            // It is gone, but perhaps not yet on a majority.
            Err(error) if error.is(Code::UUID_MISMATCH) || error.is(Code::NAMESPACE_NOT_FOUND) => {
                let shard = [home.shard].into_iter().collect();
                self.drain(std::slice::from_ref(namespace), &shard, Awaited::Writes).await
            }
            result => result.map(drop),
        }
    }
}

/// A dump doesn't hold this, so the doctor needs it once the collection has been restored.
fn how_sharded(table: &Table, collection: &Collection) -> DocBuf {
    let (record, zones) = (&collection.record, table.zones_of(collection.namespace()));
    let zones: List =
        zones.map(|zone| raw! { "min" => &zone.min, "max" => &zone.max, "zone" => &zone.tag }).collect();
    match record.unsplittable {
        true => raw! {},
        false => raw! { "key" => &record.key, "unique" => record.unique, "zones" => zones },
    }
}

fn retired(name: &Namespace, shard: ShardId, sessions: &[(Uuid, i64)], floor: Timestamp) -> RetriesRecord {
    let retired = Some(Retirement { name: name.clone(), at: bson::DateTime::now(), floor });
    RetriesRecord { retired, ..RetriesRecord::new(Uuid::new(), shard, 0, sessions) }
}
