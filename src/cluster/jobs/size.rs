//! How much of a collection a shard has.

use super::fencing_token::orphan_count_changes;
use crate::cluster::backend::Backend;
use crate::cluster::context::Cluster;
use crate::core::error::Result;
use crate::core::routing::{Collection, Namespace, ShardId};
use crate::core::wire::{Doc, DocBuf};

/// How many documents a shard has under a name, its own or not, and their bytes. It needs no scan.
pub async fn size_of(backend: &Backend, namespace: &Namespace) -> Result<Size> {
    let command = raw! { "dataSize" => namespace.as_str(), "estimate" => true };
    Ok(Size::of(backend.run(namespace.database(), command).await?.doc()))
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Size {
    pub documents: i64,
    pub bytes: i64,
}

impl Size {
    /// Reads the reply to `dataSize`.
    pub fn of(reply: Doc) -> Size {
        Size { documents: reply.int("numObjects").unwrap_or(0), bytes: reply.int("size").unwrap_or(0) }
    }

    pub fn counting<'d>(documents: impl Iterator<Item = &'d DocBuf>) -> Size {
        documents.map(|document| Size { documents: 1, bytes: document.bytes().len() as i64 }).sum()
    }

    /// What so many of these documents take on average.
    pub fn share(self, documents: i64) -> Size {
        let documents = documents.min(self.documents).max(0);
        let bytes = (i128::from(self.bytes) * i128::from(documents)).checked_div(self.documents.into());
        Size { documents, bytes: bytes.unwrap_or(0) as i64 }
    }
}

impl std::iter::Sum for Size {
    fn sum<I: Iterator<Item = Size>>(sizes: I) -> Size {
        sizes.fold(Size::default(), |a, b| Size {
            documents: a.documents + b.documents,
            bytes: a.bytes + b.bytes,
        })
    }
}

/// What a shard owns of a collection, and what else it has. It may be off by a batch of the mover.
pub async fn owned_and_orphans(
    cluster: &Cluster,
    collection: &Collection,
    shard: ShardId,
) -> Result<(Size, Size)> {
    let backend = cluster.backend(shard)?;
    let (all, orphaned) = tokio::try_join!(
        size_of(&backend, collection.namespace()),
        orphan_count(cluster, collection, shard)
    )?;
    let owned = if collection.chunks.owners().contains(shard) { all.documents - orphaned } else { 0 };
    Ok((all.share(owned), all.share(orphaned)))
}

pub async fn orphan_count(cluster: &Cluster, collection: &Collection, shard: ShardId) -> Result<i64> {
    let ranges: Vec<_> =
        collection.record.orphaned.iter().filter(|orphaned| orphaned.shard == shard).collect();
    if ranges.is_empty() {
        return Ok(0);
    }
    let changes = orphan_count_changes(&*cluster.backend(shard)?, collection.namespace()).await?;
    Ok(ranges.iter().map(|range| range.documents + changes.get(&range.id).unwrap_or(&0)).sum())
}
