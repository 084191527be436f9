//! Stops serving a collection that was replaced on a shard, and ends the care that a collection gets
//! after a recovery.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use bson::Uuid;
use tokio::time::{Instant, sleep};

use super::changes::mark_time;
use super::leader::Leader;
use super::{KeyIndex, Listed};
use crate::cluster::backend::Backend;
use crate::core::error::Result;
use crate::core::routing::records::{CollectionRecord, Incomplete, ShardCopyRecord};
use crate::core::routing::{Change, Collection, Namespace, ShardId, Table};

const PERIOD: Duration = Duration::from_secs(2);
/// Among many databases, the search for replaced collections rests so many times as long as it works.
const REST_FACTOR: u32 = 50;

/// Runs for as long as the leader leads.
pub async fn run(leader: &Leader) {
    let reviewing = async {
        loop {
            let table = leader.cluster.table();
            for collection in table.eventful().filter(|collection| collection.record.restored) {
                if let Err(error) = review(leader, collection).await {
                    tracing::debug!(namespace = %collection.namespace(), %error, "can't look for misplaced documents");
                }
            }
            sleep(PERIOD).await;
        }
    };
    let comparing = async {
        loop {
            sleep(PERIOD).await;
            let table = leader.cluster.table();
            for ((database, shard), collections) in by_place(&table) {
                let began = Instant::now();
                match compare(leader, (database, shard), &collections).await {
                    Ok(()) => sleep((began.elapsed() * REST_FACTOR).min(PERIOD)).await,
                    Err(error) => tracing::debug!(database, %error, "can't look for replaced collections"),
                }
            }
        }
    };
    tokio::join!(reviewing, comparing);
}

/// Whether a shard has a document in another shard's range.
pub async fn has_misplaced(
    backend: &Backend,
    index: &KeyIndex,
    collection: &Collection,
    shard_copy: &ShardCopyRecord,
) -> Result<bool> {
    let others = Vec::from_iter(collection.chunks.owners().iter().filter(|&owner| owner != shard_copy.shard));
    for range in others.into_iter().flat_map(|owner| collection.chunks.ranges_of(owner)) {
        if index.first_in(backend, &range, shard_copy.uuid).await?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The collection may be served, lose its ownership filter and move again once no shard has a misplaced
/// document.
async fn review(leader: &Leader, collection: &Collection) -> Result<()> {
    let cluster = &leader.cluster;
    for shard_copy in &collection.record.shard_copies {
        let index = KeyIndex::on(cluster, collection, shard_copy.shard).await?;
        if has_misplaced(&*cluster.backend(shard_copy.shard)?, &index, collection, shard_copy).await? {
            return Ok(());
        }
    }
    // A repair takes documents off their shards before it inserts any.
    let is_withheld = collection.record.incomplete == Some(Incomplete::Misplaced);
    if is_withheld && cluster.catalog.has_misplaced_saved(collection.namespace()).await? {
        return Ok(());
    }
    let incomplete = collection.record.incomplete.filter(|_| !is_withheld);
    let record = CollectionRecord { restored: false, incomplete, ..collection.record.clone() };
    leader.commit(|change| put_if_unchanged(change, record)).await.map(drop)
}

/// Whether a shard still has the collection that the catalog lists for it.
pub async fn is_in_place(
    backend: &Backend,
    namespace: &Namespace,
    shard_copy: &ShardCopyRecord,
) -> Result<bool> {
    Ok(Listed::read(backend, namespace)
        .await?
        .is_some_and(|listed| listed.uuid().ok() == Some(shard_copy.uuid)))
}

/// Gives the shards' copies whose loss would make answers partial, or keep a review from ending.
fn needed_copies(collection: &Collection) -> impl Iterator<Item = &ShardCopyRecord> {
    let shard_copies = collection.record.shard_copies.iter();
    shard_copies.filter(|shard_copy| {
        collection.record.restored || collection.chunks.owners().contains(shard_copy.shard)
    })
}

/// The collections that each shard must have, by database.
fn by_place(table: &Table) -> BTreeMap<(&str, ShardId), Vec<&Collection>> {
    let mut places: BTreeMap<_, Vec<&Collection>> = BTreeMap::new();
    for collection in table.collections() {
        for shard_copy in needed_copies(collection) {
            places.entry((collection.namespace().database(), shard_copy.shard)).or_default().push(collection);
        }
    }
    places
}

/// A direct drop, rename or `mongorestore --drop` leaves a shard with another UUID under the name, or none.
async fn compare(
    leader: &Leader,
    (database, shard): (&str, ShardId),
    collections: &[&Collection],
) -> Result<()> {
    let backend = leader.cluster.backend(shard)?;
    if !backend.has_primary() || backend.trust().is_withheld() {
        return Ok(());
    }
    let listed = Listed::all(&backend, database).await?;
    let uuids: HashMap<&str, Uuid> =
        listed.iter().filter_map(|own| Some((own.name(), own.uuid().ok()?))).collect();
    for collection in collections {
        let is_there = uuids.get(collection.namespace().collection()) == Some(&collection.uuid_on(shard)?);
        let has_changed = match collection.record.incomplete {
            Some(Incomplete::ReplacedOn(named)) => is_there && named == shard,
            _ => !is_there,
        };
        if has_changed {
            confirm(leader, collection.namespace()).await?;
        }
    }
    Ok(())
}

/// Looks again, by the latest routing and on every shard, and records what it finds.
async fn confirm(leader: &Leader, namespace: &Namespace) -> Result<()> {
    // A job that drops or replaces a collection keeps it in a critical section until its record has changed.
    let is_blocked =
        |table: &Table| table.critical_sections_on(namespace).any(|section| section.range.is_none());
    let table = leader.cluster.table();
    let Some(collection) = table.collection(namespace).filter(|_| !is_blocked(&table)) else { return Ok(()) };
    let mut incomplete = match collection.record.incomplete {
        Some(_) if collection.record.restored => Some(Incomplete::Misplaced),
        _ => None,
    };
    for shard_copy in Vec::from_iter(needed_copies(collection)) {
        let backend = leader.cluster.backend(shard_copy.shard)?;
        // A deposed primary may lack a collection that has just moved in, but it stores no marker.
        mark_time(&backend).await?;
        if !is_in_place(&backend, namespace, shard_copy).await? {
            incomplete = Some(Incomplete::ReplacedOn(shard_copy.shard));
            break;
        }
    }
    if incomplete == collection.record.incomplete {
        return Ok(());
    }
    let record = CollectionRecord { incomplete, ..collection.record.clone() };
    let put = |change: &mut Change| {
        if is_blocked(change.table) { Ok(()) } else { put_if_unchanged(change, record) }
    };
    let changed = leader.commit(put).await?;
    if let Some(Err(error)) = changed.collection(namespace).map(|own| own.check_complete(&changed)) {
        tracing::error!("{error}");
    }
    Ok(())
}

fn put_if_unchanged(change: &mut Change, record: CollectionRecord) -> Result<()> {
    let present = change.table.collection(&record.namespace);
    if present.is_some_and(|own| own.record.revision == record.revision) {
        change.put_collection(record);
    }
    Ok(())
}
