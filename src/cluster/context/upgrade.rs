//! Keeps the proxies of an earlier release from a cluster whose catalog has left their format.

use futures_util::future::try_join_all;

use super::Cluster;
use crate::cluster::fence::barrier::{Awaited, Barrier};
use crate::core::error::Result;
use crate::core::routing::ShardSet;

impl Cluster {
    /// Returns once these shards serve no proxy that has missed the change of format. Such a proxy goes on by
    /// its last routing, and would acknowledge writes that a redo overwrites.
    pub async fn exclude_older_proxies(&self, shards: &ShardSet) -> Result<()> {
        let version = self.table().upgraded;
        let exclude = async |shard| {
            let barrier = [Barrier { shard, version, namespaces: Vec::new(), awaited: Awaited::Writes }];
            let own = self.shard(shard)?;
            own.has_no_older_proxy.get_or_try_init(|| Box::pin(self.fence.pass(&barrier))).await.map(drop)
        };
        // The first version is that of a catalog which has had no other format.
        try_join_all(shards.iter().filter(|_| version > 1).map(exclude)).await.map(drop)
    }
}
