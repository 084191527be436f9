//! `movePrimary`. Each unsharded collection moves by itself while clients go on. The database is in a
//! critical section only while its views follow.

use std::time::Duration;

use tokio::time::timeout;

use super::super::collections::{Listed, is_empty, replicate, views};
use super::super::reshard::machine::aborted;
use super::shard_copies::unlisted_collections_on;
use super::{Script, ok};
use crate::cluster::context::Cluster;
use crate::cluster::fence::Awaited;
use crate::cluster::hooks::Step;
use crate::core::command::majority;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::records::{ShardCopyRecord, ViewRecord};
use crate::core::routing::{Change, Namespace, ShardId, ShardSet, Table};

/// The passes are limited, since clients may create collections as fast as the old ones move.
const PASSES_MAX: u32 = 10;
const TIDY_WAIT: Duration = Duration::from_secs(5);

impl Script<'_> {
    pub(super) async fn move_primary(&self, from: ShardId, to: ShardId) -> Result<()> {
        let database = self.namespace.database();
        match self.cluster.table().primary(database) {
            primary if primary == from => self.hand_over(from, to).await?,
            primary if primary == to && self.is_started() => {}
            _ => {
                return Err(Error::new(
                    Code::CONFLICTING_OPERATION,
                    format!("{database} has moved meanwhile; try again"),
                ));
            }
        }
        self.leader.hooks.reach(self.namespace, Step::Before("drop views")).await;
        // No client sees the old views now, so the critical section doesn't wait for a shard that is down.
        if !matches!(timeout(TIDY_WAIT, self.put_views_on(from, &[])).await, Ok(Ok(()))) {
            tracing::warn!(database, "can't drop the views on the old primary shard");
        }
        self.finish(ok(), |_| Ok(())).await
    }

    /// Returns with the database in a critical section, and `to` as its primary shard.
    async fn hand_over(&self, from: ShardId, to: ShardId) -> Result<()> {
        let database = self.namespace.database();
        self.resume_parts().await?;
        for _ in 0..PASSES_MAX {
            self.move_collections(from, to).await?;
            self.leader.hooks.reach(self.namespace, Step::Before("hold")).await;
            let shards = ShardSet::from_iter([from, to]);
            self.drain(std::slice::from_ref(self.namespace), &shards, Awaited::Commands).await?;
            self.freeze(std::slice::from_ref(self.namespace), &shards, Awaited::Commands).await?;
            if movable_collections(self.cluster, &self.cluster.table(), database, to).await?.is_empty() {
                let views = views(&*self.cluster.backend(from)?, database).await?;
                self.put_views_on(to, &views).await?;
                self.leader.hooks.reach(self.namespace, Step::Before("commit")).await;
                let (min_cluster_time, times) =
                    (self.database_min_cluster_time(to).await?, self.mark([from, to]).await?);
                let record = |change: &mut Change| {
                    change.put_handover(database, times);
                    hand_over(change, database, to, views).map(|()| change.retire(vec![min_cluster_time]))
                };
                return self.commit(record).await.map(drop);
            }
            self.resume_parts().await?;
        }
        let cause = format!("clients keep making collections in {database}; move it again when they pause");
        Err(Error::new(Code::CONFLICTING_OPERATION, cause))
    }

    async fn move_collections(&self, from: ShardId, to: ShardId) -> Result<()> {
        let database = self.namespace.database();
        let namespaces = movable_collections(self.cluster, &self.cluster.table(), database, to).await?;
        self.expect_to_copy(&namespaces, to).await?;
        for (at, namespace) in namespaces.iter().enumerate() {
            // Watch all the remaining collections for direct clients now, so that they share one wait.
            self.leader.direct_clients.want(&namespaces[at..]);
            match self.bring(namespace, to).await {
                // The collection was dropped before its turn.
                Err(error) if error.is(Code::NAMESPACE_NOT_FOUND) => {}
                result => result?,
            }
        }
        // The primary shard has every collection of its database, if only empty.
        let (table, source, target) =
            (self.cluster.table(), self.cluster.backend(from)?, self.cluster.backend(to)?);
        for collection in table.collections_in(database).filter(|own| own.copy_on(to).is_none()) {
            let uuid = replicate(&source, &target, collection.namespace(), false).await?;
            self.commit(|change| {
                change.table.check_open(to)?;
                let mut record = change.table.sharded(collection.namespace())?.record.clone();
                record.shard_copies.push(ShardCopyRecord { shard: to, uuid, min_cluster_time: None });
                change.put_collection(record);
                Ok(())
            })
            .await?;
        }
        if self.signals.cancelled.is_cancelled() { Err(aborted(database)) } else { Ok(()) }
    }

    /// Leaves a shard with just these views.
    async fn put_views_on(&self, shard: ShardId, wanted: &[ViewRecord]) -> Result<()> {
        let present = views(&*self.cluster.backend(shard)?, self.namespace.database()).await?;
        let drops =
            present.iter().filter(|view| !wanted.contains(view)).map(|view| raw! { "drop" => &view.name });
        let create = |view: &ViewRecord| {
            raw! { "create" => &view.name }.doc().without(&[]).extend(view.options.doc()).finish()
        };
        let commands: Vec<_> =
            drops.chain(wanted.iter().filter(|view| !present.contains(view)).map(create)).collect();
        for command in commands {
            self.run_leased(shard, command.doc().with("writeConcern", majority())).await?;
        }
        Ok(())
    }
}

fn hand_over(change: &mut Change, database: &str, to: ShardId, views: Vec<ViewRecord>) -> Result<()> {
    let table = change.table;
    table.check_open(to)?;
    for collection in table.collections_in(database) {
        let mut record = collection.record.clone();
        record.shard_copies.sort_by_key(|shard_copy| shard_copy.shard != to);
        change.put_collection(record);
    }
    let views = if table.collections_in(database).next().is_some() { views } else { Vec::new() };
    let (from, to) = (table.shard_name(table.primary(database)), table.shard_name(to));
    change.put_database(database, to.to_owned(), views);
    change.log("movePrimary.end", database, raw! { "from" => from, "to" => to });
    Ok(())
}

/// The unsharded collections on a database's primary shard. It fails, and names them all, if some
/// couldn't move to `to`.
pub async fn movable_collections(
    cluster: &Cluster,
    table: &Table,
    database: &str,
    to: ShardId,
) -> Result<Vec<Namespace>> {
    let (from, target) = (table.primary(database), cluster.backend(to)?);
    let (mut movable, mut obstacles) = (Vec::new(), Vec::new());
    for listed in
        Listed::all(&*cluster.backend(from)?, database).await?.iter().filter(|listed| listed.is_data())
    {
        let namespace = Namespace::new(database, listed.name());
        match (table.collection(&namespace), listed.immovability()) {
            (Some(collection), _) if collection.placed_on() != Some(from) => {}
            (_, Some(what)) => obstacles.push(format!("{namespace} is {what}")),
            _ => movable.push(namespace),
        }
    }
    for namespace in unlisted_collections_on(&target, table, database).await? {
        if !is_empty(&target, &namespace).await? {
            let cure = "run `shardgate check --repair` first";
            obstacles
                .push(format!("{} has a {namespace} that didn't come through a proxy ({cure})", target.name));
        } else if !movable.contains(&namespace) {
            obstacles
                .push(format!("{} has an empty {namespace} that the database no longer has", target.name));
        }
    }
    if !obstacles.is_empty() {
        let (primary, obstacles) = (table.shard_name(from), obstacles.join("; "));
        let cure = "stop the writers of what is named, and dump it from the shard that has it. Once you have checked the dump, \
                    drop it on that shard, move the database, and restore what is wanted";
        return Err(Error::new(
            Code::ILLEGAL_OPERATION,
            format!("{database} stays on {primary}, whole: {obstacles}; {cure}"),
        ));
    }
    movable.sort();
    Ok(movable)
}
