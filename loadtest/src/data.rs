//! The benchmarks' collection. Each document follows from its `_id`, so any reply can be checked.

use anyhow::{Result, ensure};
use bson::{RawDocument, RawDocumentBuf, doc, rawdoc};
use futures_util::{TryStreamExt, stream};
use mongodb::{Client, Collection};
use rand::SeedableRng;
use rand::distr::{Alphanumeric, SampleString};
use rand::rngs::SmallRng;

use crate::cluster::Cluster;

pub const DOCUMENT_BYTES: usize = 250;
/// What BSON needs around the text: lengths, types, names and the `_id`.
const FRAME_BYTES: usize = 29;
const DATABASE: &str = "shardgate_load";
const COLLECTION: &str = "documents";
const LOAD_BATCH: usize = 1000;
const LOADERS: usize = 4;

pub fn collection(client: &Client) -> Collection<RawDocumentBuf> {
    client.database(DATABASE).collection(COLLECTION)
}

/// Shards the collection by a hash of `_id`, and stores the `_id`s from 0 up to `count`.
pub async fn load(cluster: &Cluster, count: i64) -> Result<()> {
    eprintln!("Loading {count} documents through {}", cluster.router_name());
    let namespace = format!("{DATABASE}.{COLLECTION}");
    cluster.admin(doc! { "shardCollection": namespace, "key": { "_id": "hashed" } }).await?;
    let documents = collection(&Client::with_uri_str(&cluster.uri).await?);
    stream::iter((0..count).step_by(LOAD_BATCH).map(Ok))
        .try_for_each_concurrent(LOADERS, async |first| {
            documents
                .insert_many((first..count).take(LOAD_BATCH).map(document))
                .ordered(false)
                .await
                .map(drop)
        })
        .await?;

    // With everything on one shard there would be nothing to route or merge.
    for shard in &cluster.shards {
        let held = collection(&Client::with_uri_str(shard.uri()).await?).estimated_document_count().await?;
        let share = held as f64 / count as f64;
        ensure!(
            (0.4..0.6).contains(&share),
            "{} holds {held} of {count} documents, not about half",
            shard.name()
        );
    }
    Ok(())
}

/// Fails unless `reply` is, byte for byte, the document with this `_id`.
pub fn check(id: i64, reply: Option<&RawDocument>) -> Result<()> {
    let expected = document(id);
    ensure!(
        reply.map(RawDocument::as_bytes) == Some(expected.as_bytes()),
        "expected document {id}, but got {:?}",
        reply.map(bson::Document::try_from)
    );
    Ok(())
}

fn document(id: i64) -> RawDocumentBuf {
    let mut rng = SmallRng::seed_from_u64(id.cast_unsigned());
    rawdoc! { "_id": id, "text": Alphanumeric.sample_string(&mut rng, DOCUMENT_BYTES - FRAME_BYTES) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn documents_have_the_stated_size() {
        assert_eq!(document(7).as_bytes().len(), DOCUMENT_BYTES);
    }

    #[test]
    fn only_the_right_document_passes() {
        assert!(check(7, Some(&document(7))).is_ok());
        assert!(check(7, Some(&document(8))).is_err());
        assert!(check(7, Some(&rawdoc! { "_id": 7_i64, "text": "other" })).is_err());
        assert!(check(7, None).is_err());
    }
}
