//! Notices a direct client's deletes in a range that has left the shard. They removed only orphans, so
//! the documents live on at their owner, though the client was told otherwise.
//!
//! Reading every delete would cost the shard nearly as much as the range deletion does. So the oplog is read
//! only if that has met fewer documents than the move left, or other direct writes may hide the difference.

use std::sync::Arc;

use super::super::changes::{Changes, Operation};
use super::super::collections::{indexes, keys_of};
use super::super::fencing_token::orphan_count_changes;
use super::super::last_writes::{entry, unless_lost};
use super::Notes;
use crate::cluster::context::Cluster;
use crate::core::error::Result;
use crate::core::key::RangeMap;
use crate::core::routing::{Collection, OrphanRange, ShardSet};
use crate::core::wire::Timestamp;

/// Saves each such delete for a repair to list. The ranges are all on one shard, and have been emptied.
pub async fn save_direct(
    cluster: &Cluster,
    collection: &Arc<Collection>,
    ranges: &[&OrphanRange],
) -> Result<()> {
    let Some(left) = ranges[0].record.left else { return Ok(()) };
    let (backend, namespace) = (cluster.backend(ranges[0].record.shard)?, collection.namespace());
    let changes = orphan_count_changes(&backend, namespace).await?;
    let is_short = |own: &&OrphanRange| own.record.documents + changes.get(&own.record.id).unwrap_or(&0) > 0;
    if !ranges.iter().any(is_short) && !Notes::new(backend.clone(), collection, ranges).raise_doubt().await? {
        return Ok(());
    }
    // No event tells a client's delete from the expiry of an orphan.
    if indexes(&backend, namespace).await?.iter().any(|index| index.doc().has("expireAfterSeconds")) {
        return Ok(());
    }
    unless_lost(cluster, namespace, &backend, save_since(cluster, collection, ranges, left).await).await
}

async fn save_since(
    cluster: &Cluster,
    collection: &Collection,
    ranges: &[&OrphanRange],
    left: Timestamp,
) -> Result<()> {
    let (backend, namespace) = (cluster.backend(ranges[0].record.shard)?, collection.namespace());
    let chunks = ranges.iter().flat_map(|own| collection.chunks.within(&own.range));
    let owners = ShardSet::from_iter(chunks.map(|chunk| chunk.shard));
    let inside: RangeMap<()> = ranges.iter().map(|own| (own.range.clone(), ())).collect();
    let mut changes = Changes::since(backend.clone(), namespace.clone(), left).only_deletes();
    changes.mark().await?;
    loop {
        let mut events = changes.read().await?;
        events.documents.retain(|written| written.operation == Operation::Delete && written.time > left);
        let ids = Vec::from_iter(events.documents.iter().map(|written| written.id.clone()));
        for owner in owners.iter() {
            let keys =
                keys_of(&*cluster.backend(owner)?, (namespace, None), &collection.pattern, &ids).await?;
            let is_owned = |key| inside.get(key).is_some() && collection.chunks.owner(key) == owner;
            let undone =
                events.documents.iter().filter(|written| keys.get(&written.id).is_some_and(is_owned));
            let entries = Vec::from_iter(undone.map(|written| entry(written, true)));
            cluster.catalog.save(namespace, &backend.name, &entries).await?;
        }
        if events.has_marker {
            return Ok(());
        }
    }
}
