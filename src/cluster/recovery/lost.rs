//! Removes the shards that are gone for good. The oldest shard that stays, the *heir*, takes over their ranges and
//! their databases, without the data.

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use super::inspection::{Found, Inspection};
use super::routing::safe_to_delete;
use crate::cluster::jobs::{Listed, check_may_inherit, replicate};
use crate::core::command::majority;
use crate::core::routing::records::{
    CollectionRecord, Incomplete, ReshardingState, ShardCopyRecord, ShardRecord,
};
use crate::core::routing::{Change, Collection, Namespace, OrderingEvent, ShardSet, Table};
use crate::core::wire::Timestamp;

/// The most ranges that the report names for one collection.
const RANGES_MAX: usize = 10;

/// Says what goes with these shards.
pub fn report(table: &Table, lost: &[ShardRecord]) -> Vec<String> {
    let mut lines = Vec::new();
    let mut collections = Vec::from_iter(table.collections());
    collections.sort_by_key(|collection| collection.namespace());
    for shard in lost {
        lines.push(format!("The shard {} is removed, with all that was on it:", shard.name));
        for collection in collections.iter().filter(|own| own.chunks.owners().contains(shard.number)) {
            lines.push(format!("- {}", loss_of(table, collection, shard)));
        }
        let has_chunks_in =
            |database| table.collections_in(database).any(|own| own.chunks.owners().contains(shard.number));
        for temporary in table.temporary_collections() {
            let CollectionRecord { temporary: state, old_layout_of, namespace, .. } = &temporary.record;
            let is_affected =
                has_chunks_in(namespace.database()) || temporary.copy_on(shard.number).is_some();
            if *state == Some(ReshardingState::Abandoned) || old_layout_of.is_some() || !is_affected {
                continue;
            }
            lines.push(format!(
                "- A resharding ends, and {} is dropped. The other shards may have the last copies of lost documents in it, \
                 so dump it there first.",
                temporary.namespace()
            ));
            let may_have_swapped = temporary.record.temporary == Some(ReshardingState::Chosen);
            let loss = may_have_swapped.then(|| loss_of(table, temporary, shard));
            lines.extend(loss.map(|loss| {
                format!("- If it has already replaced its original, the loss is by the new key: {loss}")
            }));
        }
        let databases = table.databases().map(|own| own.name.as_str());
        for name in BTreeSet::from_iter(databases.filter(|name| table.primary(name) == shard.number)) {
            lines
                .push(format!("- The database {name} loses the unsharded collections on its primary shard."));
        }
        if shard.number == table.default_shard() {
            lines.push(
                "- Every database that config.databases doesn't list is lost, as is your own data in admin."
                    .into(),
            );
        }
        let stays =
            |zone: &String| table.shards().iter().any(|own| !lost.contains(own) && own.tags.contains(zone));
        let zones = shard.tags.iter().filter(|zone| !stays(zone));
        lines.extend(
            zones.map(|zone| {
                format!("- The zone {zone} has no shard left, so its data goes to one outside it.")
            }),
        );
    }
    lines
}

fn loss_of(table: &Table, collection: &Collection, shard: &ShardRecord) -> String {
    let (name, ranges) = (collection.namespace(), collection.chunks.ranges_of(shard.number));
    let loss = if collection.chunks.owners().only().is_some() {
        format!("{name} loses all its documents.")
    } else {
        let bounds = ranges.iter().take(RANGES_MAX).map(|range| collection.bounds(range));
        let mut named = Vec::from_iter(bounds.map(|own| format!("from {:?} to {:?}", own.min, own.max)));
        named.extend(
            (ranges.len() > RANGES_MAX).then(|| format!("and {} more ranges", ranges.len() - RANGES_MAX)),
        );
        let key = collection.pattern.doc();
        let own = collection.chunks.all().filter(|chunk| chunk.shard == shard.number).count();
        format!(
            "{name} loses {own} of its {} chunks: {}. Its key is {key:?}.",
            collection.chunks.count(),
            named.join(", ")
        )
    };
    let mut copies = collection.orphaned.iter().filter(|old| old.record.shard != shard.number);
    match copies.find(|old| ranges.iter().any(|range| range.overlaps(&old.range))) {
        Some(old) => format!(
            "{loss} A move has left copies of some on {}. Those are kept, and may be out of date.",
            table.shard_name(old.record.shard)
        ),
        None => loss,
    }
}

fn heir(inspection: &Inspection) -> Result<&Found> {
    let oldest = inspection.shards.iter().min_by_key(|shard| shard.record.number);
    oldest.context("no shard would be left; restore a backup into a new cluster instead")
}

/// Fails if the shards can't be removed safely.
pub async fn check(inspection: &Inspection) -> Result<()> {
    if let Some(oldest) = inspection.lost.iter().map(|shard| shard.number).min() {
        let heir = heir(inspection)?;
        if oldest < heir.record.number {
            check_may_inherit(&heir.backend).await?;
        }
    }
    Ok(())
}

pub async fn remove(change: &mut Change<'_>, inspection: &Inspection) -> Result<()> {
    let (table, heir, lost) = (change.table, heir(inspection)?, inspection.lost_ids());
    for collection in table.collections().chain(table.temporary_collections()) {
        hand_over(change, collection, inspection, &lost).await?;
    }
    for database in table.databases().filter(|own| lost.contains(table.primary(&own.name))) {
        for view in &database.views {
            if Listed::read(&heir.backend, &Namespace::new(&database.name, &view.name)).await?.is_none() {
                let create = raw! { "create" => &view.name, "writeConcern" => majority() };
                heir.backend
                    .run(&database.name, create.into_builder().extend(view.options.doc()).finish())
                    .await?;
            }
        }
        change.put_database(&database.name, heir.record.name.clone(), database.views.clone());
    }
    if table.shards().iter().all(|shard| shard.draining || lost.contains(shard.number)) {
        change.put_shard(ShardRecord { draining: false, ..table.shard(heir.record.number)?.clone() });
    }
    // An idle shard's time may be from before the lost shard's last events.
    let now = Timestamp { time: (bson::DateTime::now().timestamp_millis() / 1000) as u32, increment: 0 };
    let time = heir.backend.latest_time().await?.max(now);
    for shard in table.shards().iter().filter(|shard| lost.contains(shard.number)) {
        let event = OrderingEvent::Leave { shard: shard.number, host: String::new() };
        change.put_ordering_point(&Namespace::everything(), vec![(shard.number, time)], event);
        change.log("removeShard", "", raw! { "shard" => &shard.name, "lost" => true });
        change.remove_shard(shard.clone());
    }
    Ok(())
}

async fn hand_over(
    change: &mut Change<'_>,
    collection: &Collection,
    inspection: &Inspection,
    lost: &ShardSet,
) -> Result<()> {
    let (heir, name, mut record) = (heir(inspection)?, collection.namespace(), collection.record.clone());
    let has_lost_chunks = collection.chunks.owners().iter().any(|owner| lost.contains(owner));
    let has_lost_primary = lost.contains(change.table.primary(name.database()));
    let goes_to_heir = has_lost_chunks || has_lost_primary;
    if !goes_to_heir && !collection.shards_with_copy().iter().any(|shard| lost.contains(shard)) {
        return Ok(());
    }
    record.shard_copies.retain(|copy| !lost.contains(copy.shard));
    record.direct_clients.retain(|client| !lost.contains(client.shard));
    record
        .incomplete
        .take_if(|cause| matches!(cause, Incomplete::ReplacedOn(shard) if lost.contains(*shard)));
    record.orphaned = safe_to_delete(collection, lost, change.version);
    if record.shard_copies.is_empty() {
        change.forget_collection(record.uuid);
        return Ok(());
    }
    if goes_to_heir && record.temporary.is_none() {
        if collection.copy_on(heir.record.number).is_none() {
            let Some((model, present)) = model_of(collection, inspection).await? else {
                change.forget_collection(record.uuid);
                return Ok(());
            };
            let uuid = replicate(&model.backend, &heir.backend, &present, present == *name).await?;
            record.shard_copies.push(ShardCopyRecord {
                shard: heir.record.number,
                uuid,
                min_cluster_time: None,
            });
        }
        // The primary shard's copy comes first.
        record.shard_copies.sort_by_key(|copy| has_lost_primary && copy.shard != heir.record.number);
        // Other shards may have the last copies of what was lost.
        (record.restored, record.may_have_orphans) = (true, true);
    }
    for chunk in collection.chunks.all().filter(|chunk| lost.contains(chunk.shard)) {
        change.put_chunk(&record, chunk.id, collection.bounds(&chunk.range), heir.record.number, chunk.marks);
    }
    change.put_collection(record);
    Ok(())
}

/// A shard that still has the collection, and its name there. A drop or a rename may have been waiting for the lost shard.
async fn model_of<'s>(
    collection: &Collection,
    inspection: &'s Inspection,
) -> Result<Option<(&'s Found, Namespace)>> {
    let (database, mut models) = (collection.namespace().database(), Vec::new());
    for shard in &inspection.shards {
        if let Some(copy) = collection.copy_on(shard.record.number) {
            let all = Listed::all(&shard.backend, database).await?;
            // mongorestore changes every UUID.
            let by_name = all
                .iter()
                .find(|listed| shard.is_copy() && listed.name() == collection.namespace().collection());
            let own = all.iter().find(|listed| listed.uuid().ok() == Some(copy.uuid)).or(by_name);
            models.extend(own.map(|own| (shard, Namespace::new(database, own.name()))));
        }
    }
    Ok(models.into_iter().min_by_key(|(_, name)| name != collection.namespace()))
}
