//! `pickSnapshotTime` and `createRestorePoint`.

use futures_util::future::try_join_all;

use super::Request;
use crate::cluster::recovery::{RestorePoint, whole_time};
use crate::core::error::Result;
use crate::core::wire::{DocBuf, List};

impl Request<'_> {
    pub(super) async fn pick_snapshot_time(&self) -> Result<DocBuf> {
        let (time, shards) = whole_time(self.cluster).await?;
        // A change stream shows that it has passed a time only once every shard has written after it.
        let note = async |shard| self.cluster.backend(shard)?.write_note().await;
        try_join_all(shards.iter().map(note)).await?;
        let shards = List::from_iter(shards.iter().map(|shard| i32::from(shard.0)));
        Ok(raw! { "atClusterTime" => time, "shardNumbers" => shards, "ok" => 1.0 })
    }

    pub(super) async fn create_restore_point(&self) -> Result<DocBuf> {
        let RestorePoint { name, time, table } = RestorePoint::create(self.cluster).await?;
        let shards = table.shards().iter().map(|shard| raw! { "_id" => &shard.name, "host" => &shard.host });
        Ok(raw! {
            "name" => name.to_hex(), "clusterTime" => time, "shards" => List::from_iter(shards),
            "catalog" => &self.cluster.catalog.backend().name, "ok" => 1.0,
        })
    }
}
