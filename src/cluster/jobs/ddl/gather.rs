//! `moveCollection` and `unshardCollection`, which are runs of ordinary moves.
//!
//! An unsharded collection away from its database's primary shard is listed as `unsplittable`, with
//! one chunk. Back on that shard, it is unlisted again.

use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::timeout;

use super::super::collections::{Listed, is_empty, views};
use super::super::last_writes::{announce_drop, forget_drop, save_last_writes};
use super::super::mover::announce;
use super::super::mover::steps::{Move, check_may_move};
use super::super::reshard::machine::aborted;
use super::super::signals::Signals;
use super::super::{mover, size_of};
use super::views::check_views_fit;
use super::{Script, ok};
use crate::cluster::backend::Backend;
use crate::cluster::fence::Awaited;
use crate::cluster::hooks::Step;
use crate::core::error::{Code, Error, Result, succeeded};
use crate::core::key::KeyPattern;
use crate::core::routing::records::{CollectionRecord, ShardCopyRecord};
use crate::core::routing::{Chunk, Collection, Marks, Namespace, ShardId, Table};
use crate::core::task::MoveSpec;

const CURSOR_WAIT: Duration = Duration::from_secs(1);

impl Script<'_> {
    pub(super) async fn gather(&self, to: ShardId, is_sharded: bool) -> Result<()> {
        let (table, namespace) = (self.cluster.table(), self.namespace);
        if table.collection(namespace).is_some_and(|own| !own.record.unsplittable) != is_sharded {
            let cause = format!("{namespace} was sharded, unsharded or dropped meanwhile; try again");
            return Err(Error::new(Code::CONFLICTING_OPERATION, cause));
        }
        self.resume_parts().await?;
        self.leave_group().await?;
        self.expect_to_copy(std::slice::from_ref(namespace), to).await?;
        self.bring(namespace, to).await?;
        let mut enforcement = None;
        if is_sharded {
            // The orphaned ranges are recorded by the old key, so they must be deleted before it changes.
            let collection = self.without_orphans(namespace).await?;
            announce(self.leader, namespace, self.signals, "rekey").await;
            enforcement = Some(self.enforcement_under(&collection, &[], &by_id()?, None).await?);
        }
        self.finish(ok(), |change| {
            if let Some(enforcement) = enforcement {
                let (record, pattern) =
                    (enforcement.apply(change, change.table.sharded(namespace)?.record.clone()), by_id()?);
                let record = CollectionRecord {
                    unsplittable: true,
                    unique: false,
                    defragment_collection: false,
                    ..record
                };
                change.lay_out(record, &pattern, &vec![(pattern.full_range(), to)], Marks::default());
                change.put_zones(namespace, Vec::new());
            }
            let what = if is_sharded { "unshardCollection.end" } else { "moveCollection.end" };
            change.log(what, namespace.as_str(), raw! { "to" => change.table.shard_name(to) });
            Ok(())
        })
        .await
    }

    /// Completes the listing at which an earlier leader stopped, and releases the job's critical sections.
    pub(super) async fn resume_parts(&self) -> Result<()> {
        let table = self.cluster.table();
        if table
            .critical_sections
            .iter()
            .any(|section| section.record.job == self.id && section.record.scope == self.namespace.views())
        {
            let own = table.collections().filter(|own| own.record.made_by == self.id);
            if let Some(last) = own.max_by_key(|own| own.record.timestamp) {
                self.confirm_listing(last).await?;
            }
        }
        self.commit(|change| {
            change.release(self.id);
            Ok(())
        })
        .await?;
        if self.signals.cancelled.is_cancelled() { Err(aborted(self.namespace.as_str())) } else { Ok(()) }
    }

    pub(super) async fn expect_to_copy(&self, namespaces: &[Namespace], to: ShardId) -> Result<()> {
        let (table, mut total) = (self.cluster.table(), 0);
        for namespace in namespaces {
            let owners =
                table.collection(namespace).map_or_else(|| self.primary(), |own| own.chunks.owners().clone());
            for shard in owners.iter().filter(|&shard| shard != to) {
                total += size_of(&*self.cluster.backend(shard)?, namespace).await?.bytes;
            }
        }
        let mut progress = self.signals.progress.lock();
        progress.total = Some(progress.bytes + total);
        Ok(())
    }

    /// Moves every chunk that isn't on `to` yet.
    pub(super) async fn bring(&self, namespace: &Namespace, to: ShardId) -> Result<()> {
        while self.cluster.table().collection(namespace).is_none() {
            if self.signals.cancelled.is_cancelled() {
                return Err(aborted(namespace.as_str()));
            }
            if self.cluster.table().primary(namespace.database()) == to {
                return Ok(());
            }
            self.list(namespace).await?;
        }
        self.place(namespace, |_| to).await
    }

    /// Moves every chunk that isn't on its `home` yet.
    pub(super) async fn place(&self, namespace: &Namespace, home: impl Fn(&Chunk) -> ShardId) -> Result<()> {
        // These moves are parts of one job, so they can't make way by going back into the queue.
        let signals = Signals { make_way: Default::default(), ..self.signals.clone() };
        while !signals.cancelled.is_cancelled() {
            let table = self.cluster.table();
            let collection = table.sharded(namespace)?;
            let Some((from, mut spec)) = next_part(collection, &home) else { return Ok(()) };
            check_may_move(collection)?;
            let held = collection.chunks.all().filter(|chunk| chunk.shard == from).count();
            let bytes = size_of(&*self.cluster.backend(from)?, namespace).await?.bytes;
            let moving: usize =
                spec.key_ranges(collection).map(|(range, _)| collection.chunks.within(&range).count()).sum();
            spec.bytes = Some(bytes * moving as i64 / held as i64);
            let order = Move { job: self.id, namespace: namespace.clone(), spec, is_part: true };
            let reply = Box::pin(mover::run(self.leader, order, &signals)).await;
            if let Some(Err(error)) = reply.map(succeeded).filter(|_| !signals.cancelled.is_cancelled()) {
                // The move has used up its own retries, so the error must not look transient.
                let code =
                    if error.is(Code::DUPLICATE_KEY) { Code::DUPLICATE_KEY } else { Code::OPERATION_FAILED };
                return Err(Error::new(code, format!("{namespace} couldn't be moved: {error}")));
            }
        }
        Err(aborted(self.namespace.as_str()))
    }

    async fn list(&self, namespace: &Namespace) -> Result<()> {
        let primary = self.cluster.table().primary(namespace.database());
        let listed = check_movable(&*self.cluster.backend(primary)?, namespace).await?;
        let table = self
            .commit(|change| {
                let record = CollectionRecord::new(
                    namespace.clone(),
                    by_id()?.doc().to_buf(),
                    change.stamp(),
                    self.id,
                );
                self.declare(change, CollectionRecord { unsplittable: true, ..record }, primary, &listed)
            })
            .await?;
        self.confirm_listing(table.sharded(namespace)?).await
    }

    /// Checks a newly listed collection once every proxy knows of it. Until then it could be dropped or
    /// replaced, in which case it is unlisted again.
    async fn confirm_listing(&self, collection: &Collection) -> Result<()> {
        let (namespace, shard_copy) = (collection.namespace(), &collection.record.shard_copies[0]);
        announce(self.leader, namespace, self.signals, "confirm").await;
        self.drain(&[namespace.clone(), namespace.views()], &self.primary(), Awaited::Writes).await?;
        let backend = self.cluster.backend(shard_copy.shard)?;
        let listed = Listed::read(&backend, namespace).await?;
        let is_same = listed.is_some_and(|listed| {
            listed.uuid().is_ok_and(|uuid| uuid == shard_copy.uuid) && listed.immovability().is_none()
        });
        let views = views(&backend, namespace.database()).await?;
        // Unlist it if the views don't fit in the catalog, or it could later move and leave them behind.
        let room = check_views_fit(&self.cluster.table(), namespace.database(), &views);
        self.commit(|change| {
            match is_same && room.is_ok() {
                true => change.put_views(namespace.database(), views),
                false => change.forget_collection(collection.record.uuid),
            }
            change.release(self.id);
            Ok(())
        })
        .await
        .and(room)
    }

    pub(super) async fn untrack(&self) -> Result<()> {
        let (table, namespace) = (self.cluster.table(), self.namespace);
        let Some(collection) = table.collection(namespace).filter(|own| can_untrack(&table, own)) else {
            return self.finish(ok(), |_| Ok(())).await;
        };
        // A cursor opened before the collection came to this shard would take it for dropped.
        if !self.is_started() {
            let busy = |_| Error::new(Code::CONFLICTING_OPERATION, format!("{namespace} has older cursors"));
            let primary = self.primary();
            timeout(CURSOR_WAIT, self.drain(std::slice::from_ref(namespace), &primary, Awaited::Any))
                .await
                .map_err(busy)??;
        }
        let mut retired = self.retirement(collection).await?;
        self.commit(|_| Ok(())).await?;
        try_join_all(
            collection.record.shard_copies[1..]
                .iter()
                .map(|shard_copy| self.drop_if_empty(namespace, shard_copy)),
        )
        .await?;
        // The primary shard goes on answering retries from its own history, but not from receipts.
        let primary = collection.record.shard_copies[0].shard;
        retired
            .iter_mut()
            .filter(|record| record.shard == primary && !collection.record.has_receipts)
            .for_each(|record| record.sessions.bytes.clear());
        retired.push(self.database_min_cluster_time(primary).await?);
        self.finish(ok(), |change| {
            self.forget(change, collection);
            change.retire(retired);
            Ok(())
        })
        .await
    }

    /// Drops a shard's copy of a collection if it is empty. Any documents on a shard without a chunk were
    /// written around the proxy, and are kept.
    pub(super) async fn drop_if_empty(
        &self,
        namespace: &Namespace,
        shard_copy: &ShardCopyRecord,
    ) -> Result<()> {
        let backend = self.cluster.backend(shard_copy.shard)?;
        let since = announce_drop(&backend, self.id, namespace, shard_copy.uuid).await?;
        let listed = Listed::read(&backend, namespace).await?;
        let is_gone = listed.is_none_or(|listed| listed.uuid().ok() != Some(shard_copy.uuid));
        if is_gone || is_empty(&backend, namespace).await? {
            self.leader.hooks.reach(namespace, Step::Before("drop empty")).await;
            self.drop_shard_copy(namespace, shard_copy).await?;
            self.leader.hooks.reach(namespace, Step::Before("save last writes")).await;
            save_last_writes(self.cluster, namespace, shard_copy.shard, since).await?;
        }
        forget_drop(&backend, self.id, shard_copy.uuid).await
    }
}

/// The next donor, and the move of its chunks. A new leader computes the same move, and so resumes it.
pub fn next_part(collection: &Collection, home: impl Fn(&Chunk) -> ShardId) -> Option<(ShardId, MoveSpec)> {
    let away = collection.chunks.all().filter(|chunk| chunk.shard != home(chunk));
    let from = away.clone().next()?.shard;
    let chunks = away.filter(|chunk| chunk.shard == from).take(MoveSpec::CHUNKS_MAX);
    Some((
        from,
        MoveSpec::of_chunks(collection, chunks.map(|chunk| (chunk.range.clone(), home(chunk))).collect())?,
    ))
}

pub fn can_untrack(table: &Table, collection: &Collection) -> bool {
    collection.placed_on() == Some(table.primary(collection.namespace().database()))
        && collection.orphaned.is_empty()
        && !collection.record.restored
}

pub async fn check_movable(backend: &Backend, namespace: &Namespace) -> Result<Listed> {
    let listed = Listed::read(backend, namespace).await?;
    let listed =
        listed.ok_or_else(|| Error::new(Code::NAMESPACE_NOT_FOUND, format!("{namespace} does not exist")))?;
    match listed.immovability() {
        None => Ok(listed),
        Some(what) => Err(Error::new(
            Code::ILLEGAL_OPERATION,
            format!("{namespace} can't be moved, and stays whole on {}: it is {what}", backend.name),
        )),
    }
}

fn by_id() -> Result<KeyPattern> {
    KeyPattern::parse(raw! { "_id" => 1 }.doc()).map_err(Error::internal)
}
