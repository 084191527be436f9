//! Samples of a collection's documents, straight from the shards.

use futures_util::future::try_join_all;

use crate::cluster::context::Cluster;
use crate::cluster::jobs::{Size, owned_and_orphans, size_of, with_ids};
use crate::core::error::Result;
use crate::core::routing::{Namespace, ShardId, Table};
use crate::core::wire::{Doc, DocBuf, List, ValueBuf, kind};

/// Up to here a shard's documents are scanned, which gives a more even sample than `$sample` does.
const SCAN_MAX: Size = Size { documents: 100_000, bytes: 64 << 20 };
/// The most bytes of whole documents in one sample.
const BYTES_MAX: i64 = 16 << 20;
const IDS_AT_ONCE: usize = 500;

/// A collection, sharded or not, and what each of its shards owns.
pub struct Source<'a> {
    cluster: &'a Cluster,
    table: &'a Table,
    namespace: &'a Namespace,
    pub parts: Vec<(ShardId, Size)>,
}

impl<'a> Source<'a> {
    pub async fn new(cluster: &'a Cluster, table: &'a Table, namespace: &'a Namespace) -> Result<Self> {
        let parts = match table.collection(namespace) {
            Some(collection) => {
                let part = async |shard| {
                    owned_and_orphans(cluster, collection, shard).await.map(|(owned, _)| (shard, owned))
                };
                try_join_all(collection.chunks.owners().iter().map(part)).await?
            }
            None => {
                let primary = table.primary(namespace.database());
                vec![(primary, size_of(&*cluster.backend(primary)?, namespace).await?)]
            }
        };
        Ok(Source { cluster, table, namespace, parts })
    }

    pub fn size(&self) -> Size {
        self.parts.iter().map(|(_, size)| *size).sum()
    }

    /// Lowers `wanted` to the number of average documents that fit in `BYTES_MAX`.
    pub fn affordable(&self, wanted: usize) -> usize {
        wanted.min((BYTES_MAX / self.size().share(1).bytes.max(1)).max(1) as usize)
    }

    /// Samples about `count` documents, each as likely as any other. A projection must keep the shard key.
    pub async fn sample(&self, count: usize, projection: Option<Doc<'_>>) -> Result<Vec<DocBuf>> {
        let rate = (count as f64 / self.size().documents.max(1) as f64).min(1.0);
        self.read(|size| {
            let expected = (size.documents as f64 * rate).ceil() as i64;
            let mut pipeline = match size.documents <= SCAN_MAX.documents && size.bytes <= SCAN_MAX.bytes {
                true => list![
                    raw! { "$match" => raw! { "$sampleRate" => rate } },
                    raw! { "$limit" => 2 * expected + 100 }
                ],
                false => list![raw! { "$sample" => raw! { "size" => expected } }],
            };
            pipeline.push(projection.map(|fields| raw! { "$project" => fields }));
            self.aggregate(pipeline)
        })
        .await
    }

    /// Reads the documents with these `_id`s, as far as they still exist.
    pub async fn with_ids(&self, ids: &[ValueBuf]) -> Result<Vec<DocBuf>> {
        // The ids are as clients sent them. In `$in`, some kinds would be an error or match many documents.
        let is_possible = |id: &&ValueBuf| {
            let first = id.value().as_doc().and_then(Doc::first);
            ![kind::REGEX, kind::UNDEFINED, kind::ARRAY].contains(&id.value().kind)
                && first.is_none_or(|field| !field.name.starts_with(b"$"))
        };
        let mut found = Vec::new();
        for ids in Vec::from_iter(ids.iter().filter(is_possible).cloned()).chunks(IDS_AT_ONCE) {
            found.extend(self.read(|_| self.aggregate(list![raw! { "$match" => with_ids(ids) }])).await?);
        }
        Ok(found)
    }

    /// The oldest and the newest documents, in the order of their inserts. A collection that the catalog
    /// lists gives none, since moves may have changed that order.
    pub async fn ends(&self, count: usize) -> Result<[Vec<DocBuf>; 2]> {
        if self.table.collection(self.namespace).is_some() {
            return Ok(Default::default());
        }
        let count = (count as i64).min(self.size().documents / 2).max(1);
        let end = |order| raw! { "find" => self.namespace.collection(), "sort" => raw! { "$natural" => order }, "limit" => count };
        let (oldest, mut newest) = tokio::try_join!(self.read(|_| end(1)), self.read(|_| end(-1)))?;
        newest.reverse();
        Ok([oldest, newest])
    }

    fn aggregate(&self, pipeline: List) -> DocBuf {
        raw! { "aggregate" => self.namespace.collection(), "pipeline" => pipeline, "cursor" => raw! { "batchSize" => 10_000 } }
    }

    /// Runs a read on each shard, and leaves out the orphans.
    async fn read(&self, command: impl Fn(Size) -> DocBuf) -> Result<Vec<DocBuf>> {
        let collection = self.table.collection(self.namespace);
        let part = async |&(shard, size): &(ShardId, Size)| {
            let mut found =
                self.cluster.backend(shard)?.read(self.namespace.database(), command(size)).await?;
            found.retain(|document| {
                collection.is_none_or(|own| {
                    own.pattern.key_of(document.doc()).is_ok_and(|key| own.chunks.owner(&key) == shard)
                })
            });
            Ok::<_, crate::core::error::Error>(found)
        };
        Ok(try_join_all(self.parts.iter().map(part)).await?.concat())
    }
}
