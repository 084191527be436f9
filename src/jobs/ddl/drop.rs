//! `drop` of a sharded collection.

use bson::Uuid;
use futures_util::future::join_all;

use super::super::collections::indexes;
use super::super::retries::{SESSIONS_MAX, recent_sessions};
use super::Script;
use crate::backend::majority;
use crate::error::{Code, Result};
use crate::fence::Awaited;
use crate::routing::records::{HomeRecord, Retirement, RetriesRecord};
use crate::routing::{Collection, Namespace};
use crate::wire::ValueBuf;

impl Script<'_> {
    pub(super) async fn drop_collection(&self, expected: Option<Uuid>) -> Result<()> {
        let (table, namespace) = (self.fence.table(), self.namespace);
        let collection = table.collection(namespace).ok_or_else(|| self.no_longer_sharded())?;
        if let Some(expected) = expected.filter(|&uuid| uuid != collection.record.homes[0].uuid) {
            self.check_uuid(namespace, Some(ValueBuf::new(expected).value())).await?;
        }
        self.freeze(std::slice::from_ref(namespace), &collection.homes(), Awaited::Writes).await?;
        let primary = self.fence.backend(table.primary(namespace.database()))?;
        let index_count = indexes(&primary, namespace).await.ok().map(|indexes| indexes.len() as i32);
        let drops = collection.record.homes.iter().map(|home| self.drop_home(namespace, home));
        join_all(drops).await.into_iter().collect::<Result<()>>()?;
        let retired = self.retirement(collection).await?;
        self.finish(
            raw! { "nIndexesWas" => index_count, "ns" => namespace.as_str(), "ok" => 1.0 },
            |change| {
                change.forget_collection(collection.record.uuid);
                change.retire(retired);
                if change.table.collections_in(namespace.database()).count() == 1 {
                    change.put_views(namespace.database(), Vec::new());
                }
                change.log("dropCollection", namespace.as_str(), raw! {});
                Ok(())
            },
        )
        .await
    }

    /// The records that outlast a collection's name, once every shard has let go of it.
    pub(super) async fn retirement(&self, collection: &Collection) -> Result<Vec<RetriesRecord>> {
        let mut records = Vec::new();
        for shard in collection.homes().iter() {
            let backend = self.fence.backend(shard)?;
            let (sessions, floor) = tokio::try_join!(recent_sessions(&backend), backend.latest_time())?;
            let name = collection.namespace().clone();
            let retired = Some(Retirement { name, at: bson::DateTime::now(), floor });
            for part in sessions.chunks(SESSIONS_MAX).chain(sessions.is_empty().then_some(&[][..])) {
                records.push(RetriesRecord {
                    retired: retired.clone(),
                    ..RetriesRecord::new(Uuid::new(), shard, 0, part)
                });
            }
        }
        Ok(records)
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
