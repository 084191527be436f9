//! `drop` of a sharded collection.

use bson::Uuid;
use futures_util::future::join_all;

use super::super::collections::indexes;
use super::Script;
use crate::backend::majority;
use crate::error::{Code, Result};
use crate::fence::Awaited;
use crate::routing::Namespace;
use crate::routing::records::HomeRecord;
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
        self.finish(
            raw! { "nIndexesWas" => index_count, "ns" => namespace.as_str(), "ok" => 1.0 },
            |change| {
                change.forget_collection(collection.record.uuid);
                if change.table.collections_in(namespace.database()).count() == 1 {
                    change.put_views(namespace.database(), Vec::new());
                }
                change.log("dropCollection", namespace.as_str(), raw! {});
                Ok(())
            },
        )
        .await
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
