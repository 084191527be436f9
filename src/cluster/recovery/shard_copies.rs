//! Finds out which shards have a collection after a restore, and whether they own what they have.

use anyhow::Result;

use super::inspection::Inspection;
use crate::cluster::jobs::{self, KeyIndex, Listed, indexes, is_empty, replicate};
use crate::core::routing::records::ShardCopyRecord;
use crate::core::routing::{Collection, Namespace, ShardSet};

/// Brings `shard_copies` up to date for the shards in `restored`. mongorestore gives a collection a new UUID,
/// a shard from the past may lack it, and a catalog from the past may not know every shard that has documents
/// of it.
pub async fn find(
    name: &Namespace,
    mut shard_copies: Vec<ShardCopyRecord>,
    inspection: &Inspection,
    restored: &ShardSet,
) -> Result<Vec<ShardCopyRecord>> {
    let (known, mut holders) =
        (ShardSet::from_iter(shard_copies.iter().map(|shard_copy| shard_copy.shard)), Vec::new());
    for shard in &inspection.shards {
        let listed = Listed::read(&shard.backend, name).await?.filter(|listed| listed.kind() == "collection");
        if let Some(listed) = listed
            && (known.contains(shard.record.number) || !is_empty(&shard.backend, name).await?)
        {
            holders.push((shard, listed.uuid()?));
        }
    }
    // The shard with the latest data has the latest indexes.
    let model = holders.iter().max_by_key(|(shard, _)| shard.gate.counter.as_ref().map(|counter| counter.at));
    for shard in inspection.shards.iter().filter(|shard| restored.contains(shard.record.number)) {
        let id = shard.record.number;
        let uuid = match (holders.iter().find(|(holder, _)| holder.record.number == id), model) {
            (Some(&(_, uuid)), _) => uuid,
            (None, Some((model, _))) if known.contains(id) => {
                replicate(&model.backend, &shard.backend, name, true).await?
            }
            (None, _) => continue,
        };
        match shard_copies.iter_mut().find(|shard_copy| shard_copy.shard == id) {
            Some(shard_copy) if shard_copy.uuid == uuid && !shard.is_copy() && !shard.is_behind() => {}
            // The minimum cluster time may be later than the clock of a set that was restored.
            Some(shard_copy) => (shard_copy.uuid, shard_copy.min_cluster_time) = (uuid, None),
            None => shard_copies.push(ShardCopyRecord { shard: id, uuid, min_cluster_time: None }),
        }
    }
    Ok(shard_copies)
}

/// Whether every shard is in reach, and none has the collection.
pub async fn is_nowhere(name: &Namespace, inspection: &Inspection) -> Result<bool> {
    for shard in &inspection.shards {
        if Listed::read(&shard.backend, name).await?.is_some() {
            return Ok(false);
        }
    }
    Ok(inspection.absent.is_empty())
}

/// Whether some shard may have documents that it doesn't own. A shard without the key's index can't tell
/// quickly, and counts as having some until the leader has looked.
pub async fn may_have_misplaced(
    collection: &Collection,
    shard_copies: &[ShardCopyRecord],
    inspection: &Inspection,
) -> Result<bool> {
    let name = collection.namespace();
    for shard in &inspection.shards {
        let Some(shard_copy) = shard_copies.iter().find(|shard_copy| shard_copy.shard == shard.record.number)
        else {
            continue;
        };
        if collection.chunks.owners().only() == Some(shard_copy.shard)
            || is_empty(&shard.backend, name).await?
        {
            continue;
        }
        let index = KeyIndex::among(&indexes(&shard.backend, name).await?, name, &collection.pattern);
        let Some(index) = index else { return Ok(true) };
        if jobs::has_misplaced(&shard.backend, &index, collection, shard_copy).await? {
            return Ok(true);
        }
    }
    Ok(false)
}
