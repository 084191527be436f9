//! How much of the shard key's index a job works on at a time.
//!
//! A job goes through documents in their stored order, so under a hashed key each one changes another page
//! of that index. Once those pages outgrow what mongod keeps dirty, it writes one out for nearly every
//! document, which costs several times the change itself. So a large job takes the keys in *stripes*
//! that fit, and goes through the collection once for each.

use super::KeyIndex;
use super::pace::pinned_bytes_max;
use crate::cluster::backend::Backend;
use crate::cluster::context::Cluster;
use crate::core::error::Result;
use crate::core::key::KeyRange;
use crate::core::routing::{Collection, ShardId};
use crate::core::wire::Doc;

/// What the smallest entry takes in the cache, once its page has been changed.
const ENTRY_BYTES_MIN: i64 = 32;
/// How much larger such a page is in the cache than on disk.
const EXPANSION: i64 = 3;

/// How many entries fit a stripe on `writer`, going by the index that `holder` has.
pub async fn stripe_entries(
    cluster: &Cluster,
    collection: &Collection,
    holder: ShardId,
    writer: ShardId,
) -> Result<i64> {
    let (index, backend) = (KeyIndex::on(cluster, collection, holder).await?, cluster.backend(holder)?);
    let stats = raw! { "$collStats" => raw! { "storageStats" => raw! {} } };
    let namespace = collection.namespace();
    let read =
        raw! { "aggregate" => namespace.collection(), "pipeline" => list![stats], "cursor" => raw! {} };
    let rows = backend.read(namespace.database(), read).await?;
    let stats = rows.first().and_then(|row| row.doc().doc("storageStats")).unwrap_or(Doc::EMPTY);
    let file = stats.doc("indexDetails").and_then(|all| all.doc(index.name())?.doc("block-manager"));
    let bytes = |field| file.and_then(|file| file.int(field)).unwrap_or(0);
    let used = bytes("file size in bytes") - bytes("file bytes available for reuse");
    let entry = (used * EXPANSION / stats.int("count").unwrap_or(0).max(1)).max(ENTRY_BYTES_MIN);
    Ok((pinned_bytes_max(&*cluster.backend(writer)?).await as i64 / entry).max(1))
}

/// Cuts ranges, each with its number of documents, into pieces of at most about `entries`.
pub async fn cut(
    backend: &Backend,
    (index, uuid): (&KeyIndex, bson::Uuid),
    ranges: Vec<(KeyRange, i64)>,
    entries: i64,
) -> Result<Vec<(KeyRange, i64)>> {
    let mut pieces = Vec::new();
    for (range, documents) in ranges {
        let count = parts(documents, entries);
        let cuts = match count {
            1 => Vec::new(),
            _ => index.cuts(backend, &range, uuid, documents / count, count as usize - 1).await?,
        };
        let each = documents / (cuts.len() as i64 + 1);
        pieces.extend(range.cut_at(&cuts).into_iter().map(|piece| (piece, each)));
    }
    Ok(pieces)
}

/// Joins the pieces that follow each other into stripes.
pub fn pack<T>(pieces: Vec<(T, i64)>, entries: i64) -> Vec<Vec<T>> {
    let (mut stripes, mut filled) = (Vec::<Vec<T>>::new(), 0);
    for (piece, documents) in pieces {
        filled += documents;
        match stripes.last_mut().filter(|_| parts(filled, entries) == 1) {
            Some(stripe) => stripe.push(piece),
            None => {
                stripes.push(vec![piece]);
                filled = documents;
            }
        }
    }
    stripes
}

/// How many stripes so many documents make. A quarter too much costs less than another reading.
pub fn parts(documents: i64, entries: i64) -> i64 {
    (documents + entries * 3 / 4).div_euclid(entries).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_pieces_share_a_stripe_and_none_is_lost() {
        let pieces = vec![('a', 50), ('b', 70), ('c', 10), ('d', 400), ('e', 0)];
        assert_eq!(pack(pieces, 100), [vec!['a', 'b'], vec!['c'], vec!['d'], vec!['e']]);
        assert_eq!([0, 124, 125, 300].map(|documents| parts(documents, 100)), [1, 1, 2, 3]);
    }
}
