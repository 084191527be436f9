//! `drop` of a sharded collection.

use futures_util::future::join_all;

use super::super::collections::indexes;
use super::{Script, ok};
use crate::backend::majority;
use crate::error::{Code, Result};
use crate::fence::Awaited;
use crate::routing::records::HomeRecord;

impl Script<'_> {
    pub(super) async fn drop_collection(&self) -> Result<()> {
        let (table, namespace) = (self.fence.table(), self.namespace);
        let Some(collection) = table.collection(namespace) else {
            return self.finish(ok(), |_| Ok(())).await;
        };
        self.freeze(std::slice::from_ref(namespace), &collection.homes(), Awaited::Writes).await?;
        let primary = self.fence.backend(table.primary(namespace.database()))?;
        let index_count = indexes(&primary, namespace).await.ok().map(|indexes| indexes.len() as i32);
        // The UUID keeps a paused leader from dropping a later collection of this name.
        let drop_on = async |home: &HomeRecord| {
            let command = raw! { "drop" => namespace.collection(), "collectionUUID" => home.uuid, "writeConcern" => majority() };
            let backend = self.fence.backend(home.shard)?;
            match backend.run(namespace.database(), command).await {
                // It is gone, but perhaps not yet on a majority.
                Err(error) if error.is(Code::UUID_MISMATCH) || error.is(Code::NAMESPACE_NOT_FOUND) => {
                    self.drain(
                        std::slice::from_ref(namespace),
                        &[home.shard].into_iter().collect(),
                        Awaited::Writes,
                    )
                    .await
                }
                result => result.map(drop),
            }
        };
        join_all(collection.record.homes.iter().map(drop_on)).await.into_iter().collect::<Result<()>>()?;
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
}
