//! `split`, `splitVector`, merges and `clearJumboFlag`.

use super::Request;
use crate::cluster::jobs::{KeyIndex, size_of};
use crate::core::error::{Code, Error, Result};
use crate::core::key::{Key, KeyPattern, KeyRange};
use crate::core::routing::layout::CHUNKS_MAX;
use crate::core::routing::{Collection, ShardId};
use crate::core::task::{Rechunk, Task};
use crate::core::wire::{DocBuf, List, Value};

impl Request<'_> {
    pub(super) async fn split(&self) -> Result<DocBuf> {
        let collection = self.sharded()?;
        if ["middle", "find", "bounds"].iter().filter(|way| self.body.has(way)).count() != 1 {
            return Err(Error::new(Code::INVALID_OPTIONS, "split takes one of middle, find and bounds"));
        }
        let key = match self.optional("middle", Value::as_doc)? {
            Some(middle) => collection
                .pattern
                .parse_bound(middle)
                .map_err(|error| Error::new(Code::CANNOT_SPLIT, error.to_string()))?,
            None => {
                let chunk = self.named_chunk(collection)?;
                self.median(collection, chunk.shard, &chunk.range).await?
            }
        };
        let at = collection.pattern.bound_doc(&key);
        self.job(collection.namespace().clone(), Task::Split { uuid: collection.record.uuid, at }).await
    }

    /// `splitVector`. As on mongod, the keys divide the data into pieces of half the requested size.
    pub(super) async fn split_vector(&self) -> Result<DocBuf> {
        let (collection, invalid) =
            (self.sharded()?, |cause: String| Error::new(Code::INVALID_OPTIONS, cause));
        let pattern = &collection.pattern;
        if KeyPattern::parse(self.required("keyPattern", Value::as_doc)?).ok().as_ref() != Some(pattern) {
            return Err(invalid(format!(
                "on a sharded collection, keyPattern must be the shard key {:?}",
                pattern.doc()
            )));
        }
        let bound = |name| {
            let bound = self.optional(name, Value::as_doc)?.filter(|bound| !bound.is_empty());
            bound
                .map(|bound| pattern.parse_prefix(bound).map_err(|error| invalid(error.to_string())))
                .transpose()
        };
        let whole = pattern.full_range();
        let (min, max) = (bound("min")?.unwrap_or(whole.min), bound("max")?.unwrap_or(whole.max));
        let megabytes =
            self.optional("maxChunkSize", Value::as_f64)?.map(|size| (size * f64::from(1 << 20)) as i64);
        let bytes =
            self.optional("maxChunkSizeBytes", Value::as_int)?.or(megabytes).filter(|&bytes| bytes > 0);
        let mut keys = Vec::new();
        for shard in collection.chunks.owners().iter() {
            for own in collection.chunks.ranges_of(shard) {
                let range = KeyRange { min: own.min.max(min.clone()), max: own.max.min(max.clone()) };
                match bytes {
                    _ if range.min >= range.max => {}
                    _ if self.body.flag("force") => {
                        keys.extend(self.median(collection, shard, &range).await.ok())
                    }
                    Some(bytes) => {
                        keys.extend(self.cuts(collection, shard, &range, bytes / 2, CHUNKS_MAX).await?)
                    }
                    None => {
                        return Err(invalid(
                            "splitVector needs maxChunkSizeBytes, maxChunkSize or force".to_owned(),
                        ));
                    }
                }
                // Where the owner changes there is a bound already.
                keys.extend((min < range.min && range.min < range.max).then_some(range.min));
            }
        }
        keys.sort();
        keys.truncate(
            self.optional("maxSplitPoints", Value::as_int)?
                .filter(|&count| count > 0)
                .map_or(usize::MAX, |count| count as usize),
        );
        Ok(
            raw! { "splitKeys" => keys.iter().map(|key| pattern.bound_doc(key)).collect::<List>(), "ok" => 1.0 },
        )
    }

    pub(super) async fn merge(&self) -> Result<DocBuf> {
        let collection = self.sharded()?;
        let range =
            self.bounds(&collection.pattern).filter(|range| range.min < range.max).ok_or_else(|| {
                let cure = format!(
                    "give bounds: [min, max], each with every field of the key {:?}",
                    collection.pattern.doc()
                );
                Error::new(Code::INVALID_OPTIONS, cure)
            })?;
        self.rechunk(collection, Rechunk::Merge(vec![collection.bounds(&range)])).await
    }

    pub(super) async fn merge_on_shard(&self) -> Result<DocBuf> {
        let collection = self.sharded()?;
        self.rechunk(
            collection,
            Rechunk::MergeOn(self.table.shard_named(self.required("shard", Value::as_str)?)?),
        )
        .await
    }

    pub(super) async fn clear_jumbo(&self) -> Result<DocBuf> {
        let collection = self.sharded()?;
        let bounds = collection.bounds(&self.named_chunk(collection)?.range);
        self.rechunk(collection, Rechunk::Jumbo { bounds, is_jumbo: false }).await
    }

    pub(super) async fn rechunk(&self, collection: &Collection, edit: Rechunk) -> Result<DocBuf> {
        self.job(collection.namespace().clone(), Task::Rechunk { uuid: collection.record.uuid, edit }).await
    }

    /// Up to `count` keys that divide a range into pieces of about `bytes`.
    pub(super) async fn cuts(
        &self,
        collection: &Collection,
        shard: ShardId,
        range: &KeyRange,
        bytes: i64,
        count: usize,
    ) -> Result<Vec<Key>> {
        let (index, backend) =
            (KeyIndex::on(self.cluster, collection, shard).await?, self.cluster.backend(shard)?);
        let each = size_of(&backend, collection.namespace()).await?.share(1).bytes.max(1);
        index.cuts(&backend, range, collection.uuid_on(shard)?, (bytes / each).max(1), count).await
    }

    async fn median(&self, collection: &Collection, shard: ShardId, range: &KeyRange) -> Result<Key> {
        let index = KeyIndex::on(self.cluster, collection, shard).await?;
        index.median(&*self.cluster.backend(shard)?, range, collection.uuid_on(shard)?).await
    }
}
