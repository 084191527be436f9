//! Makes the routing safe for replica sets whose data is from different times.
//!
//! A range that was waiting for its delete may have the only copy of its documents, if its shard or its
//! owner was restored. Its delete is then forgotten, and what is left there counts as misplaced.

use anyhow::{Result, bail};

use super::survey::{Found, Survey};
use crate::catalog::{Catalog, Change, JobRecord, Task};
use crate::error::{Code, Error};
use crate::jobs::{Listed, is_empty, replicate};
use crate::routing::records::{CollectionRecord, DraftState, ForeignRecord, HomeRecord};
use crate::routing::{Collection, Foreign, Table};

/// The shards' tokens and gates may have versions and epochs from shortly after their last counter.
const VERSION_MARGIN: i64 = 1000;
const TRIES_MAX: usize = 5;

/// Gives the new routing version. The change has a new epoch, so a running leader starts its jobs again.
pub async fn adjust(catalog: &Catalog, survey: &Survey) -> Result<i64> {
    let mut table = load(catalog).await?;
    for _ in 0..TRIES_MAX {
        let gates = survey.shards.iter().map(|shard| &shard.gate);
        let seen = gates.map(|gate| gate.required.max(gate.counter.as_ref().map_or(0, |own| own.version)));
        let version = seen.fold(table.version, i64::max) + VERSION_MARGIN;
        let mut change = Change { version, epoch: version, ..Change::new(&table) };
        build(&mut change, survey, catalog.unfinished_jobs().await?).await?;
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
    let reset = Vec::from_iter(survey.shards.iter().filter(|shard| survey.resets(shard)));
    if reset.is_empty() {
        return Ok(());
    }
    let (resumed, ended): (Vec<_>, Vec<_>) = jobs.iter().partition(|job| must_go_on(job, table));
    for job in &ended {
        let cause = "the job was ended by `shardgate recover`; ask for it again";
        change.finish(job.id, Error::new(Code::OPERATION_FAILED, cause).to_reply());
    }
    for draft in table.drafts().filter(|draft| draft.record.draft == Some(DraftState::Filling)) {
        change
            .put_collection(CollectionRecord { draft: Some(DraftState::Abandoned), ..draft.record.clone() });
    }
    let is_reset = |id| reset.iter().any(|shard| shard.record.number == id);
    for collection in table.collections() {
        let is_affected = collection.homes().iter().any(is_reset);
        if !is_affected && collection.recipients().next().is_none() {
            continue;
        }
        let is_sound = |old: &&Foreign| {
            !is_reset(old.record.shard)
                && !collection.chunks.within(&old.range).any(|chunk| is_reset(chunk.shard))
        };
        // The moves have ended, so what they have copied is to be deleted.
        let leftover = |old: &Foreign| match old.record.job {
            Some(_) => ForeignRecord { job: None, since: change.version, ..old.record.clone() },
            None => old.record.clone(),
        };
        let foreign = collection.foreign.iter().filter(is_sound).map(leftover).collect();
        let mut record = CollectionRecord { foreign, unsettled: true, ..collection.record.clone() };
        record.restored |= is_affected;
        // Such a job acts on the UUIDs that it began with, and so spares a later collection of the name.
        if is_affected && !resumed.iter().any(|job| concerns(job, collection)) {
            record.homes = find_homes(collection, survey, &reset).await?;
        }
        change.put_collection(record);
    }
    Ok(())
}

/// A job that is still queued may long since have run, and a copy's checkpoint no longer holds.
fn must_go_on(job: &JobRecord, table: &Table) -> bool {
    match job.task {
        Task::Move(_) | Task::Gather { .. } | Task::MovePrimary { .. } | Task::RemoveShard { .. } => false,
        Task::Reshard(_) => table.is_being_replaced(&job.scope),
        _ => job.started,
    }
}

fn concerns(job: &JobRecord, collection: &Collection) -> bool {
    let name = collection.namespace();
    job.scope == *name || matches!(&job.task, Task::Rename { to, .. } if to == name)
}

/// mongorestore gives a collection a new UUID. A shard from the past may lack the collection,
/// and a catalog from the past may not know every shard that has documents of it.
async fn find_homes(collection: &Collection, survey: &Survey, reset: &[&Found]) -> Result<Vec<HomeRecord>> {
    let (name, mut homes) = (collection.namespace(), collection.record.homes.clone());
    let mut holders = Vec::new();
    for shard in &survey.shards {
        let listed = Listed::read(&shard.backend, name).await?.filter(|listed| listed.kind() == "collection");
        if let Some(listed) = listed
            && (collection.home(shard.record.number).is_some() || !is_empty(&shard.backend, name).await?)
        {
            holders.push((shard, listed.uuid()?));
        }
    }
    // The shard with the latest data has the latest indexes.
    let model = holders.iter().max_by_key(|(shard, _)| shard.gate.counter.as_ref().map(|counter| counter.at));
    for shard in reset {
        let id = shard.record.number;
        let uuid = match (holders.iter().find(|(holder, _)| holder.record.number == id), model) {
            (Some(&(_, uuid)), _) => uuid,
            (None, Some((model, _))) if collection.home(id).is_some() => {
                replicate(&model.backend, &shard.backend, name, true).await?
            }
            (None, _) => continue,
        };
        match homes.iter_mut().find(|home| home.shard == id) {
            // A floor may be later than the clock of a set that was restored.
            Some(home) => (home.uuid, home.floor) = (uuid, None),
            None => homes.push(HomeRecord { shard: id, uuid, floor: None }),
        }
    }
    Ok(homes)
}
