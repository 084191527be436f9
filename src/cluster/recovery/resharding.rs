//! Ends a resharding in which one shard has renamed the temporary collection over the original, while another
//! shard was restored to an earlier time.
//!
//! The job can't go on, since a restored temporary collection may be half filled. Nor can the temporary
//! collections be dropped, since they have the only copies of what the swapped shards held. So each is merged
//! into its original.

use anyhow::{Result, bail};

use super::inspection::Inspection;
use crate::cluster::backend::Backend;
use crate::cluster::jobs::reshard::steps::Reshard;
use crate::cluster::jobs::{KeyIndex, Listed, create_indexes, indexes, is_placeholder, replicate};
use crate::core::command::majority;
use crate::core::routing::records::ReshardingState;
use crate::core::routing::{Collection, Namespace};

/// Merges the temporary collections if any shard had swapped, and returns whether one had. The collection
/// keeps its old key, by which many documents are then misplaced.
pub async fn fold(temporary: &Collection, original: &Collection, inspection: &Inspection) -> Result<bool> {
    let (name, mut has_swapped) = (original.namespace(), false);
    let is_chosen = temporary.record.temporary == Some(ReshardingState::Chosen);
    if let Some(absent) = inspection.absent.first().filter(|_| is_chosen) {
        bail!(
            "{name} was in the middle of the swap of resharding, so every shard must be in reach; start {absent}"
        );
    }
    // An old layout has the UUIDs that a shard from before the first swap has too, though no undo has begun there.
    let is_following = temporary.record.old_layout_of.is_some() && !is_chosen;
    if is_following && !inspection.may_be_outdated() {
        return Ok(false);
    }
    let aside = Reshard { job: temporary.record.made_by, namespace: name.clone() }.old_layout_name();
    let (mut unswapped, mut holders, mut set_aside) = (Vec::new(), Vec::new(), Vec::new());
    for shard in &inspection.shards {
        let (id, backend) = (shard.record.number, &*shard.backend);
        if temporary.copy_on(id).or(original.copy_on(id)).is_none() {
            continue;
        }
        let has_draft = Listed::read(backend, temporary.namespace()).await?.is_some();
        if exists(backend, &aside).await? {
            let is_vacant = !exists(backend, name).await?;
            // If the swap hasn't ended, its critical section has kept the original current.
            if has_draft || (is_vacant && is_chosen && !inspection.may_be_outdated()) {
                put_back(backend, &aside, name).await?;
            } else if is_vacant {
                set_aside.push(backend);
                continue;
            }
        }
        let uuid = Listed::read(backend, name).await?.and_then(|listed| listed.uuid().ok());
        holders.extend(uuid.map(|uuid| (backend, uuid)));
        if has_draft {
            unswapped.push((backend, uuid));
        } else if !(is_following && shard.is_behind()) {
            let [new, old] =
                [temporary, original].map(|own| own.copy_on(id).map(|shard_copy| shard_copy.uuid));
            // mongorestore changes every UUID, so the catalog must say whether a swap was possible.
            has_swapped |= (uuid.is_some() && uuid == new) || (is_chosen && uuid != old);
        }
    }
    // Once any shard has swapped, the other originals may be out of date, and so stay aside.
    if !has_swapped {
        for backend in set_aside {
            put_back(backend, &aside, name).await?;
        }
        return Ok(false);
    }
    for (backend, uuid) in unswapped {
        // A shard to which only the new key gives a part has no original.
        if let (None, Some(&(model, _))) = (uuid, holders.first()) {
            holders.push((backend, replicate(model, backend, name, true).await?));
        }
        merge(backend, temporary.namespace(), name).await?;
    }
    // The shards that have swapped have the new key's index, and all shards must have the same indexes.
    for (backend, uuid) in holders {
        let present = indexes(backend, name).await?;
        if KeyIndex::among(&present, name, &temporary.pattern).is_none() {
            create_indexes(backend, name, uuid, list![KeyIndex::spec(&temporary.pattern, false, &present)])
                .await?;
        }
    }
    Ok(true)
}

async fn exists(shard: &Backend, name: &Namespace) -> Result<bool> {
    Ok(Listed::read(shard, name).await?.is_some_and(|own| !is_placeholder(own.options())))
}

/// Gives the original its name again.
async fn put_back(shard: &Backend, aside: &Namespace, name: &Namespace) -> Result<()> {
    if exists(shard, name).await? {
        // A direct client's write has made another collection under the name.
        return merge(shard, aside, name).await;
    }
    let rename = raw! {
        "renameCollection" => aside.as_str(), "to" => name.as_str(), "dropTarget" => true, "writeConcern" => majority(),
    };
    shard.run("admin", rename).await?;
    Ok(())
}

async fn merge(shard: &Backend, from: &Namespace, into: &Namespace) -> Result<()> {
    let merge = raw! { "$merge" => raw! { "into" => into.collection(), "whenMatched" => "keepExisting" } };
    let command = raw! {
        "aggregate" => from.collection(), "pipeline" => list![merge], "cursor" => raw! {},
        "bypassDocumentValidation" => true, "writeConcern" => majority(),
    };
    shard.run(into.database(), command).await?;
    Ok(())
}
