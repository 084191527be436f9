//! Makes the routing safe for replica sets whose data is from different times.
//!
//! A range that was waiting for its delete may have the only copy of its documents, if its shard or its
//! owner was restored. Its delete is then forgotten, and what is left there counts as misplaced.

use std::collections::BTreeSet;

use anyhow::{Result, bail};

use super::survey::Survey;
use super::{homes, resharding, unlisted};
use crate::cluster::catalog::{Catalog, JobRecord};
use crate::cluster::jobs::views;
use crate::core::error::{Code, Error};
use crate::core::routing::records::{CollectionRecord, DraftState, ForeignRecord, Incomplete};
use crate::core::routing::{Change, Collection, Foreign, Namespace, ShardSet, Table};
use crate::core::task::Task;

/// The shards' tokens and gates may have versions and epochs from shortly after their last counter.
const VERSION_MARGIN: i64 = 1000;
const TRIES_MAX: usize = 5;

/// Gives the new routing version.
pub async fn adjust(catalog: &Catalog, survey: &Survey) -> Result<i64> {
    // The records of collections name their shards, which must therefore be listed first.
    if survey.shards.iter().any(|shard| shard.is_unlisted) {
        let list_shards = async |change: &mut Change<'_>| {
            let unlisted = survey.shards.iter().filter(|shard| shard.is_unlisted);
            unlisted.for_each(|shard| change.put_shard(shard.record.clone()));
            Ok(())
        };
        commit(catalog, survey, list_shards).await?;
    }
    commit(catalog, survey, async |change| build(change, survey, catalog.unfinished_jobs().await?).await)
        .await?;
    commit(catalog, survey, async |change| list_views(change, survey).await).await
}

/// Views are listed only beside listed collections, and as their database's primary shard has them now.
async fn list_views(change: &mut Change<'_>, survey: &Survey) -> Result<()> {
    let table = change.table;
    let with_collections = BTreeSet::from_iter(table.collections().map(|own| own.namespace().database()));
    for name in table.databases().map(|database| database.name.as_str()) {
        match survey.shards.iter().find(|shard| shard.record.number == table.primary(name)) {
            _ if !with_collections.contains(name) => change.put_views(name, Vec::new()),
            Some(primary) if survey.resets(primary) => {
                change.put_views(name, views(&primary.backend, name).await?)
            }
            _ => {}
        }
    }
    Ok(())
}

/// The change has a new epoch, so a running leader starts its jobs again.
async fn commit(
    catalog: &Catalog,
    survey: &Survey,
    build: impl AsyncFn(&mut Change<'_>) -> Result<()>,
) -> Result<i64> {
    let mut table = load(catalog).await?;
    for _ in 0..TRIES_MAX {
        let gates = survey.shards.iter().map(|shard| &shard.gate);
        let seen = gates.map(|gate| gate.required.max(gate.counter.as_ref().map_or(0, |own| own.version)));
        let version = seen.fold(table.version, i64::max) + VERSION_MARGIN;
        let mut change = Change { version, epoch: version, ..Change::new(&table) };
        build(&mut change).await?;
        let failure = catalog.commit(&change).await.err();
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

async fn build(change: &mut Change<'_>, survey: &Survey, jobs: Vec<JobRecord>) -> Result<()> {
    let table = change.table;
    for shard in &survey.shards {
        change.put_address(shard.record.number, &shard.home.host)?;
    }
    change.log("recover", "", raw! { "findings" => survey.findings().join(" ") });
    let reset = survey.shards.iter().filter(|shard| survey.resets(shard));
    let reset = ShardSet::from_iter(reset.map(|shard| shard.record.number));
    if reset.is_empty() && survey.replaced.is_empty() {
        return Ok(());
    }
    let (resumed, ended): (Vec<_>, Vec<_>) = jobs.iter().partition(|job| must_go_on(job, table, &reset));
    let folded = end_jobs(change, survey, &ended).await?;
    for collection in table.collections() {
        let (name, is_folded) = (collection.namespace(), folded.contains(collection.namespace()));
        let mut restored = if is_folded { table.shard_ids() } else { reset.clone() };
        restored.extend(survey.replaced.iter().filter(|(own, _)| own == name).map(|(_, shard)| *shard));
        let is_affected = collection.homes().iter().any(|shard| restored.contains(shard));
        if !is_affected && collection.recipients().next().is_none() {
            continue;
        }
        let foreign = sound_leftovers(collection, &restored, change.version);
        let mut record = CollectionRecord { foreign, unsettled: true, ..collection.record.clone() };
        record.restored |= is_affected;
        // Such a job acts on the UUIDs that it began with, and so spares a later collection of the name.
        if is_affected && !resumed.iter().any(|job| concerns(job, name)) {
            if homes::is_nowhere(name, survey).await? {
                change.forget_collection(record.uuid);
                continue;
            }
            record.homes = homes::find(name, record.homes, survey, &restored).await?;
            // With the true routing, what an owner lacks is lost. With any other, it may only be elsewhere.
            let is_rerouted = survey.needs_new_id()
                || is_folded
                || (collection.record.restored && record.incomplete.is_some());
            let is_partial =
                is_rerouted && homes::may_have_misplaced(collection, &record.homes, survey).await?;
            record.incomplete = is_partial.then_some(Incomplete::Misplaced);
        }
        change.put_collection(record);
    }
    if survey.may_be_outdated() {
        unlisted::list(change, survey).await?;
    }
    Ok(())
}

/// Gives the collections into which a resharding's drafts had to be merged.
async fn end_jobs(
    change: &mut Change<'_>,
    survey: &Survey,
    jobs: &[&JobRecord],
) -> Result<BTreeSet<Namespace>> {
    let (table, mut folded) = (change.table, BTreeSet::new());
    for job in jobs {
        let cause = "the job was ended by `shardgate recover`; ask for it again";
        change.finish(job.id, Error::new(Code::OPERATION_FAILED, cause).to_reply());
        let Some(draft) = draft_of(job, table) else { continue };
        if let Some(original) = table.collection(&job.scope)
            && resharding::fold(draft, original, survey).await?
        {
            folded.insert(job.scope.clone());
        }
        change
            .put_collection(CollectionRecord { draft: Some(DraftState::Abandoned), ..draft.record.clone() });
    }
    Ok(folded)
}

/// The foreign ranges whose shard and owners are all as the routing knows them.
fn sound_leftovers(collection: &Collection, restored: &ShardSet, version: i64) -> Vec<ForeignRecord> {
    let is_sound = |old: &&Foreign| {
        !restored.contains(old.record.shard)
            && !collection.chunks.within(&old.range).any(|chunk| restored.contains(chunk.shard))
    };
    // The moves have ended, so what they have copied is to be deleted.
    let leftover = |old: &Foreign| match old.record.job {
        Some(_) => ForeignRecord { job: None, since: version, ..old.record.clone() },
        None => old.record.clone(),
    };
    collection.foreign.iter().filter(is_sound).map(leftover).collect()
}

/// A job that is still queued may long since have run, and a copy's checkpoint no longer holds.
fn must_go_on(job: &JobRecord, table: &Table, reset: &ShardSet) -> bool {
    match job.task {
        Task::Move(_) | Task::Gather { .. } | Task::MovePrimary { .. } | Task::RemoveShard { .. } => false,
        Task::Reshard(_) => {
            let both = draft_of(job, table).into_iter().chain(table.collection(&job.scope).map(|own| &**own));
            let mut homes = both.flat_map(|own| &own.record.homes);
            table.is_being_replaced(&job.scope) && !homes.any(|home| reset.contains(home.shard))
        }
        _ => job.started,
    }
}

fn draft_of<'t>(job: &JobRecord, table: &'t Table) -> Option<&'t Collection> {
    let mut drafts = table.drafts().filter(|draft| draft.record.draft != Some(DraftState::Abandoned));
    drafts.find(|draft| draft.record.made_by == job.id).map(|draft| &**draft)
}

fn concerns(job: &JobRecord, name: &Namespace) -> bool {
    job.scope == *name || matches!(&job.task, Task::Rename { to, .. } if to == name)
}
