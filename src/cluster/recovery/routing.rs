//! Makes the routing safe for replica sets whose data is from different times.
//!
//! A range that was waiting for its range deletion may have the only copy of its documents, if its shard or
//! its owner was restored. That deletion is then cancelled, and what is left there counts as misplaced.

use std::collections::BTreeSet;

use anyhow::{Result, bail};

use super::inspection::{Found, Inspection};
use super::{lost, resharding, shard_copies, unlisted};
use crate::cluster::catalog::{Catalog, JobRecord};
use crate::cluster::jobs::views;
use crate::core::error::{Code, Error};
use crate::core::routing::records::{CollectionRecord, Incomplete, OrphanRangeRecord, ReshardingState};
use crate::core::routing::{Change, Collection, Namespace, OrphanRange, ShardSet, Table};
use crate::core::task::Task;

/// How far the version jumps. A shard's fencing tokens and gate may be a little ahead of its last counter.
const VERSION_MARGIN: i64 = 1000;
const TRIES_MAX: usize = 5;

/// Commits the changes that make the routing safe, and returns the new routing version.
pub async fn adjust(catalog: &Catalog, inspection: &Inspection) -> Result<i64> {
    // The records of collections name their shards, which must therefore be listed first.
    if inspection.shards.iter().any(|shard| shard.is_unlisted) {
        let list_shards = async |change: &mut Change<'_>| {
            let unlisted = inspection.shards.iter().filter(|shard| shard.is_unlisted);
            unlisted.for_each(|shard| change.put_shard(shard.record.clone()));
            Ok(())
        };
        commit(catalog, inspection, list_shards).await?;
    }
    commit(catalog, inspection, async |change| {
        build(change, inspection, catalog.unfinished_jobs().await?).await
    })
    .await?;
    if !inspection.lost.is_empty() {
        commit(catalog, inspection, async |change| lost::remove(change, inspection).await).await?;
    }
    // By now each database has a primary shard that is there.
    if inspection.may_be_outdated() {
        commit(catalog, inspection, async |change| unlisted::list(change, inspection).await).await?;
    }
    commit(catalog, inspection, async |change| list_views(change, inspection).await).await
}

/// Views are listed only beside listed collections, and as their database's primary shard has them now.
async fn list_views(change: &mut Change<'_>, inspection: &Inspection) -> Result<()> {
    let table = change.table;
    let with_collections = BTreeSet::from_iter(table.collections().map(|own| own.namespace().database()));
    for name in table.databases().map(|database| database.name.as_str()) {
        match inspection.shards.iter().find(|shard| shard.record.number == table.primary(name)) {
            _ if !with_collections.contains(name) => change.put_views(name, Vec::new()),
            Some(primary) if inspection.resets(primary) => {
                change.put_views(name, views(&primary.backend, name).await?)
            }
            _ => {}
        }
    }
    Ok(())
}

/// Commits a change with a new epoch, so that a running leader starts its jobs again.
async fn commit(
    catalog: &Catalog,
    inspection: &Inspection,
    build: impl AsyncFn(&mut Change<'_>) -> Result<()>,
) -> Result<i64> {
    let mut table = load(catalog).await?;
    for _ in 0..TRIES_MAX {
        let version =
            inspection.shards.iter().map(Found::version_seen).fold(table.version, i64::max) + VERSION_MARGIN;
        let mut change = Change { version, epoch: version, ..Change::new(&table) };
        build(&mut change).await?;
        let failure = catalog.commit(&change, None).await.err();
        table = load(catalog).await?;
        if table.epoch >= version {
            return Ok(version);
        }
        failure.inspect(|error| tracing::warn!(%error, "a change of the catalog failed"));
        catalog.abort_stalled().await?;
    }
    bail!("the catalog keeps changing; stop the balancer or the proxies, and run this again")
}

async fn load(catalog: &Catalog) -> Result<Table> {
    Ok(Table::default().advanced(catalog.load(0).await?)?)
}

async fn build(change: &mut Change<'_>, inspection: &Inspection, jobs: Vec<JobRecord>) -> Result<()> {
    let table = change.table;
    for shard in &inspection.shards {
        change.put_address(shard.record.number, &shard.members.host)?;
    }
    change.log("recover", "", raw! { "findings" => inspection.findings().join(" ") });
    let reset = inspection.shards.iter().filter(|shard| inspection.resets(shard));
    let reset =
        ShardSet::from_iter(reset.map(|shard| shard.record.number).chain(inspection.lost_ids().iter()));
    if reset.is_empty() && inspection.replaced.is_empty() {
        return Ok(());
    }
    let (resumed, ended): (Vec<_>, Vec<_>) =
        jobs.iter().partition(|job| must_go_on(job, table, inspection, &reset));
    let folded = end_jobs(change, inspection, &ended).await?;
    for collection in table.collections() {
        let (name, is_folded) = (collection.namespace(), folded.contains(collection.namespace()));
        let mut restored = if is_folded { table.shard_ids() } else { reset.clone() };
        restored.extend(inspection.replaced.iter().filter(|(own, _)| own == name).map(|(_, shard)| *shard));
        let is_affected = collection.shards_with_copy().iter().any(|shard| restored.contains(shard));
        if !is_affected && collection.recipients().next().is_none() {
            continue;
        }
        if inspection.is_exact && inspection.replaced.iter().all(|(own, _)| own != name) {
            change.put_collection(exact(collection, inspection, change.version).await?);
            continue;
        }
        let orphaned = safe_to_delete(collection, &restored, change.version);
        let mut record = CollectionRecord { orphaned, may_have_orphans: true, ..collection.record.clone() };
        record.restored |= is_affected;
        // A resumed job acts on the UUIDs that it began with, and so spares a later collection of the name.
        if is_affected && !resumed.iter().any(|job| concerns(job, name)) {
            if shard_copies::is_nowhere(name, inspection).await? {
                change.forget_collection(record.uuid);
                continue;
            }
            record.shard_copies =
                shard_copies::find(name, record.shard_copies, inspection, &restored).await?;
            // If the routing is still right, what an owner lacks is lost. If not, it may be on another shard.
            let is_rerouted = inspection.needs_new_id()
                || is_folded
                || (collection.record.restored && record.incomplete.is_some());
            let is_partial = is_rerouted
                && shard_copies::may_have_misplaced(collection, &record.shard_copies, inspection).await?;
            record.incomplete = is_partial.then_some(Incomplete::Misplaced);
        }
        change.put_collection(record);
    }
    Ok(())
}

/// If the routing is exact, the owners have all documents, and the orphans are where the catalog lists them.
async fn exact(collection: &Collection, inspection: &Inspection, version: i64) -> Result<CollectionRecord> {
    let mut record = collection.record.clone();
    record.orphaned = safe_to_delete(collection, &inspection.lost_ids(), version);
    record.restored |= record.orphaned.len() < collection.orphaned.len();
    record.shard_copies = shard_copies::find(
        &record.namespace,
        record.shard_copies,
        inspection,
        &collection.shards_with_copy(),
    )
    .await?;
    for shard in
        inspection.shards.iter().filter(|_| !collection.orphaned.is_empty() && !inspection.is_rebuilt())
    {
        // The restored oplog may begin later, and may show the restore itself as direct writes.
        let now = shard.backend.latest_time().await?;
        for orphaned in record.orphaned.iter_mut().filter(|own| own.shard == shard.record.number) {
            (orphaned.untouched, orphaned.left) = (now, orphaned.left.and(Some(now)));
        }
    }
    Ok(record)
}

/// Ends the jobs, and returns the collections into which a temporary resharding collection was merged.
async fn end_jobs(
    change: &mut Change<'_>,
    inspection: &Inspection,
    jobs: &[&JobRecord],
) -> Result<BTreeSet<Namespace>> {
    let (table, mut folded) = (change.table, BTreeSet::new());
    for job in jobs {
        let cause = "the job was ended by `shardgate recover`; ask for it again";
        change.finish(job.id, Error::new(Code::OPERATION_FAILED, cause).to_reply());
        let Some(temporary) = temporary_of(job, table) else { continue };
        if let Some(original) = table.collection(&job.scope)
            && resharding::fold(temporary, original, inspection).await?
        {
            folded.insert(job.scope.clone());
        }
        // Unlisted, an old layout isn't dropped.
        if temporary.record.old_layout_of.is_some() {
            change.forget_collection(temporary.record.uuid);
            continue;
        }
        change.put_collection(CollectionRecord {
            temporary: Some(ReshardingState::Abandoned),
            ..temporary.record.clone()
        });
    }
    Ok(folded)
}

/// The orphaned ranges that are still safe to delete, since neither their shard nor their owners were
/// restored.
pub(super) fn safe_to_delete(
    collection: &Collection,
    restored: &ShardSet,
    version: i64,
) -> Vec<OrphanRangeRecord> {
    let is_sound = |old: &&OrphanRange| {
        !restored.contains(old.record.shard)
            && !collection.chunks.within(&old.range).any(|chunk| restored.contains(chunk.shard))
    };
    // The moves have ended, so what they have copied is to be deleted.
    let due_range = |old: &OrphanRange| match old.record.job {
        Some(_) => OrphanRangeRecord { job: None, since: version, ..old.record.clone() },
        None => old.record.clone(),
    };
    collection.orphaned.iter().filter(is_sound).map(due_range).collect()
}

/// Whether a job continues after the recovery. Queued jobs and copying jobs don't: a queued job may have run
/// long ago, and a copy's checkpoint is no longer valid.
fn must_go_on(job: &JobRecord, table: &Table, inspection: &Inspection, reset: &ShardSet) -> bool {
    match job.task {
        Task::Move(_)
        | Task::Gather { .. }
        | Task::Colocate { .. }
        | Task::MovePrimary { .. }
        | Task::MoveCatalog { .. }
        | Task::RemoveShard { .. } => false,
        Task::Reshard(_) if job.task.is_keeper() && !table.is_being_replaced(&job.scope) => {
            let layouts = temporary_of(job, table).zip(table.collection(&job.scope));
            layouts.is_some_and(|(old, new)| inspection.spares(old, new))
        }
        Task::Reshard(_) => {
            let both =
                temporary_of(job, table).into_iter().chain(table.collection(&job.scope).map(|own| &**own));
            let mut shard_copies = both.flat_map(|own| &own.record.shard_copies);
            table.is_being_replaced(&job.scope)
                && !shard_copies.any(|shard_copy| reset.contains(shard_copy.shard))
        }
        _ => job.started,
    }
}

fn temporary_of<'t>(job: &JobRecord, table: &'t Table) -> Option<&'t Collection> {
    let mut temporary_collections = table
        .temporary_collections()
        .filter(|temporary| temporary.record.temporary != Some(ReshardingState::Abandoned));
    temporary_collections.find(|temporary| temporary.record.made_by == job.id).map(|temporary| &**temporary)
}

fn concerns(job: &JobRecord, name: &Namespace) -> bool {
    job.scope == *name || matches!(&job.task, Task::Rename { to, .. } if to == name)
}
