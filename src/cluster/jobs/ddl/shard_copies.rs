//! Lets DDL go on without a shard that is down and has nothing of the collection any more.

use futures_util::future::join_all;

use super::super::collections::Listed;
use super::Script;
use crate::cluster::backend::Backend;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Namespace, ShardId, Table};
use crate::core::task::Task;

impl Script<'_> {
    /// Removes such shards from the collection's `shard_copies`. Their empty collections stay. A later move
    /// there updates the indexes, and [`unlisted_collections_on`] keeps the shard from serving the collection
    /// as the database's primary shard.
    pub(super) async fn leave_absent_shards(&self, task: &Task) -> Result<()> {
        let is_safe = match task {
            Task::Alter { .. } | Task::Drop { .. } => true,
            // Once started, these jobs rely on the list of copies that they began with.
            Task::Rename { .. } | Task::Refine { .. } | Task::Untrack {} => !self.is_started(),
            _ => false,
        };
        let table = self.cluster.table();
        let Some(collection) = table.collection(self.namespace).filter(|_| is_safe) else { return Ok(()) };
        let (shard_copies, needed) = (collection.shards_with_copy(), collection.needed_copies());
        let idle = Vec::from_iter(shard_copies.iter().filter(|&shard| !needed.contains(shard)));
        let absent = join_all(idle.into_iter().map(|shard| self.if_absent(shard))).await;
        let absent = Vec::from_iter(absent.into_iter().flatten());
        if absent.is_empty() {
            return Ok(());
        }
        let names = Vec::from_iter(absent.iter().map(|&shard| table.shard_name(shard)));
        tracing::warn!(namespace = %self.namespace, shards = ?names, "going on without shards that are down and have no chunk");
        let leaving = self.leader.commit(|change| {
            let collection = change.table.sharded(self.namespace)?;
            let (mut record, needed) = (collection.record.clone(), collection.needed_copies());
            record.shard_copies.retain(|shard_copy| {
                needed.contains(shard_copy.shard) || !absent.contains(&shard_copy.shard)
            });
            change.put_collection(record);
            Ok(())
        });
        leaving.await.map(drop)
    }

    async fn if_absent(&self, id: ShardId) -> Option<ShardId> {
        let shard = self.cluster.shard(id).ok()?;
        let answer = async {
            shard.admit(None, self.cluster.failover_wait()).await?;
            shard.backend.latest_time().await
        };
        tokio::select! {
            answer = answer => answer.is_err().then_some(id),
            () = shard.absence() => Some(id),
        }
    }
}

/// The collections that a shard has in a database, and that the catalog doesn't list. If the shard became
/// the database's primary shard, clients would get them, with indexes and rules that they may have dropped long ago.
pub(super) async fn unlisted_collections_on(
    backend: &Backend,
    table: &Table,
    database: &str,
) -> Result<Vec<Namespace>> {
    let all = Listed::all(backend, database).await?;
    let names =
        all.iter().filter(|listed| listed.is_data()).map(|listed| Namespace::new(database, listed.name()));
    Ok(names.filter(|name| table.collection(name).is_none()).collect())
}

/// Fails if the shard has [`unlisted_collections_on`] it.
pub(super) async fn check_no_unlisted_collection(
    backend: &Backend,
    table: &Table,
    database: &str,
) -> Result<()> {
    let Some(name) = unlisted_collections_on(backend, table, database).await?.pop() else { return Ok(()) };
    let cause = format!(
        "{} would become the primary shard of {database}, but has a collection {name} that the cluster doesn't know, \
         perhaps from a drop that it missed; if it is empty there, drop it there, and otherwise dump it, and check the dump, first",
        backend.name
    );
    Err(Error::new(Code::NAMESPACE_EXISTS, cause))
}
