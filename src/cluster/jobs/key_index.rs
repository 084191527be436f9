//! Scans, sizes and split points of ranges of the shard key.

use bson::Uuid;
use futures_util::future::try_join_all;

use super::collections::{create_indexes, indexes, simple_collation};
use super::size::{Size, size_of};
use crate::cluster::backend::Backend;
use crate::cluster::context::Cluster;
use crate::core::error::{Code, Error, Result};
use crate::core::key::{Key, KeyPattern, KeyRange};
use crate::core::routing::index::{is_key_index, unenforceable};
use crate::core::routing::records::CATALOG_FORMAT;
use crate::core::routing::{Collection, Namespace, ShardId, Table};
use crate::core::wire::{Builder, Doc, DocBuf, Value};

/// An index by which ranges of the shard key can be scanned.
pub struct KeyIndex {
    namespace: Namespace,
    pattern: KeyPattern,
    /// Empty for an unsharded collection whose `_id` has a collation. Its one range needs no bounds.
    index: DocBuf,
}

pub fn check_unique_indexes(indexes: &[DocBuf], pattern: &KeyPattern) -> Result<()> {
    let cause =
        indexes.iter().find_map(|index| unenforceable(index.doc(), pattern, !index.doc().has("collation")));
    cause.map_or(Ok(()), |cause| Err(Error::new(Code::INVALID_OPTIONS, cause)))
}

/// An older proxy would write without probing.
pub fn check_format(table: &Table, global: &[DocBuf]) -> Result<()> {
    let Some(index) = global.first().filter(|_| table.format < CATALOG_FORMAT) else { return Ok(()) };
    Err(Error::new(
        Code::INVALID_OPTIONS,
        format!(
            "the unique index {} can be enforced across shards only once every proxy has been upgraded; upgrade or \
             stop the older proxies, which `shardgate status` lists",
            index.doc().str("name").unwrap_or_default()
        ),
    ))
}

impl KeyIndex {
    pub fn among(indexes: &[DocBuf], namespace: &Namespace, pattern: &KeyPattern) -> Option<KeyIndex> {
        let fitting = indexes.iter().filter(|index| is_key_index(index.doc(), pattern));
        let index = fitting.min_by_key(|index| index.doc().doc("key").map(|key| key.iter().count()))?;
        Some(KeyIndex { namespace: namespace.clone(), pattern: pattern.clone(), index: index.clone() })
    }

    /// The spec of a new one, named as mongod would unless that name is taken.
    pub fn spec(pattern: &KeyPattern, is_unique: bool, existing: &[DocBuf]) -> DocBuf {
        let parts = pattern
            .fields()
            .iter()
            .map(|field| format!("{}_{}", field.path, if field.hashed { "hashed" } else { "1" }));
        let name = parts.collect::<Vec<_>>().join("_");
        let is_taken = existing.iter().any(|index| index.doc().str("name") == Some(&name));
        let name = if is_taken { format!("{name}_shard_key") } else { name };
        raw! { "key" => pattern.doc(), "name" => name, "unique" => is_unique.then_some(true), "collation" => simple_collation() }
    }

    /// Builds it again, on every shard, if a client has dropped it.
    pub async fn on(cluster: &Cluster, collection: &Collection, shard: ShardId) -> Result<KeyIndex> {
        let (namespace, pattern) = (collection.namespace(), &collection.pattern);
        let backend = cluster.backend(shard)?;
        let existing = indexes(&backend, namespace).await?;
        if let Some(index) = KeyIndex::among(&existing, namespace, pattern) {
            return Ok(index);
        }
        if collection.record.unsplittable {
            return Ok(KeyIndex { namespace: namespace.clone(), pattern: pattern.clone(), index: raw! {} });
        }
        tracing::info!(%namespace, "building the shard key's index again");
        let spec = KeyIndex::spec(pattern, false, &existing);
        let builds = collection.record.shard_copies.iter().map(async |shard_copy| {
            create_indexes(&*cluster.backend(shard_copy.shard)?, namespace, shard_copy.uuid, list![&spec])
                .await
        });
        try_join_all(builds).await?;
        Ok(KeyIndex { namespace: namespace.clone(), pattern: pattern.clone(), index: spec })
    }

    pub fn name(&self) -> &str {
        self.index.doc().str("name").unwrap_or("_id_")
    }

    /// `None` unless scans keep to their bounds, and are in key order.
    pub fn ordered(self) -> Option<Self> {
        self.is_ordered().then_some(self)
    }

    fn is_ordered(&self) -> bool {
        !self.index.doc().is_empty()
    }

    /// Starts the `find`s that together read a range, in key order. mongod's scan always leaves out
    /// its upper bound, so the last range needs a second one for the key that is all MaxKey.
    pub fn scans(&self, range: &KeyRange, uuid: Uuid) -> Vec<Builder> {
        if !self.is_ordered() {
            return vec![self.find(uuid)];
        }
        // mongod refuses a scan that starts at its end.
        let mut scans = Vec::from_iter((!range.min.is_max()).then(|| self.scan(range, uuid)));
        if range.is_last() && !self.pattern.fields().iter().any(|field| field.hashed) {
            scans.push(self.find(uuid).put("filter", self.pattern.bound_doc(&range.max)).clone());
        }
        scans
    }

    /// The `_id` and the key of some document that the shard has in the range.
    pub async fn first_in(&self, backend: &Backend, range: &KeyRange, uuid: Uuid) -> Result<Option<DocBuf>> {
        for mut scan in self.scans(range, uuid) {
            let first = scan.put("projection", self.pattern.projection()).put("limit", 1).finish();
            if let Some(found) = backend.read(self.namespace.database(), first).await?.pop() {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// The first of [`KeyIndex::scans`], if they are ordered.
    pub fn scan(&self, range: &KeyRange, uuid: Uuid) -> Builder {
        let max = (!range.is_last()).then(|| self.bound(&range.max));
        self.find(uuid).put("min", self.bound(&range.min)).put("max", max).clone()
    }

    /// The UUID keeps the command off a later collection of the same name.
    fn find(&self, uuid: Uuid) -> Builder {
        let mut find = Builder::new();
        find.put("find", self.namespace.collection()).put("collectionUUID", uuid).put("hint", self.name());
        find.put("collation", simple_collation());
        find
    }

    /// The first entry of the index that has this key.
    fn bound(&self, key: &Key) -> DocBuf {
        let mut bound = self.pattern.bound_doc(key).doc().without(&[]);
        for field in
            self.index.doc().doc("key").unwrap_or(Doc::EMPTY).iter().skip(self.pattern.fields().len())
        {
            bound.put(
                field.name,
                if field.value.as_f64() < Some(0.0) { Value::MAX_KEY } else { Value::MIN_KEY },
            );
        }
        bound.finish()
    }

    /// With `estimates`, it reads only the index and takes each document for an average one.
    pub async fn measure(
        &self,
        backend: &Backend,
        range: &KeyRange,
        uuid: Uuid,
        estimates: bool,
    ) -> Result<Size> {
        let (min, max) = (self.pattern.bound_doc(&range.min), self.pattern.bound_doc(&range.max));
        let command = raw! {
            "dataSize" => self.namespace.as_str(), "keyPattern" => self.pattern.doc(), "min" => min, "max" => max,
            "estimate" => estimates,
        };
        let is_longer =
            self.index.doc().doc("key").is_some_and(|key| key.iter().count() > self.pattern.fields().len());
        match backend.run(self.namespace.database(), command).await {
            // mongod 6.0 won't measure by an index that has an array in a later field.
            Err(error) if is_longer && error.is_from_shard() && !error.is_transient() => {
                Ok(size_of(backend, &self.namespace).await?.share(self.count(backend, range, uuid).await?))
            }
            reply => Ok(Size::of(reply?.doc())),
        }
    }

    async fn count(&self, backend: &Backend, range: &KeyRange, uuid: Uuid) -> Result<i64> {
        let scan = self.scan(range, uuid).put("returnKey", true).finish();
        let (mut cursor, mut count) = (backend.open(self.namespace.database(), scan).await?, 0);
        while let Some(batch) = cursor.next(Doc::EMPTY).await? {
            count += batch.len() as i64;
        }
        Ok(count)
    }

    /// Up to `count` keys that divide a range into pieces of about `documents`. A key that has as many
    /// by itself gets a piece of its own.
    pub async fn cuts(
        &self,
        backend: &Backend,
        range: &KeyRange,
        uuid: Uuid,
        documents: i64,
        count: usize,
    ) -> Result<Vec<Key>> {
        let size = raw! { "batchSize" => 20_000 };
        let scan = self.scan(range, uuid).put("returnKey", true).extend(size.doc()).finish();
        let mut cursor = backend.open(self.namespace.database(), scan).await?;
        let (mut cuts, mut last, mut in_piece, mut with_key) = (Vec::new(), None, 0, 0);
        while cuts.len() < count
            && let Some(batch) = cursor.next(size.doc()).await?
        {
            for entry in batch {
                let key = self.key_in(entry.doc())?;
                let is_new = last.as_ref() != Some(&key);
                with_key = if is_new { 1 } else { with_key + 1 };
                in_piece += 1;
                let is_due = if is_new { in_piece > documents } else { with_key >= documents };
                if is_due && in_piece > with_key && !key.is_max() {
                    cuts.push(key.clone());
                    in_piece = with_key;
                }
                last = Some(key);
            }
        }
        cuts.truncate(count);
        Ok(cuts)
    }

    /// The key of what `returnKey` gives.
    fn key_in(&self, entry: Doc) -> Result<Key> {
        let bound = Builder::new().extend(entry.iter().take(self.pattern.fields().len())).finish();
        self.pattern.parse_bound(bound.doc()).map_err(Error::internal)
    }

    /// The key that has about half of a range's documents before it.
    pub async fn median(&self, backend: &Backend, range: &KeyRange, uuid: Uuid) -> Result<Key> {
        let scan = || self.scan(range, uuid).put("returnKey", true).clone();
        let count = self.count(backend, range, uuid).await?;
        if count == 0 {
            return Err(Error::new(
                Code::INVALID_OPTIONS,
                "the chunk is empty, and so has no median; split it with middle",
            ));
        }
        let mut keys = Vec::new();
        // Where the first key fills half of the chunk, the last one still divides it.
        for skip in [0, count / 2, count - 1] {
            let find = scan().put("skip", skip).put("limit", 1).finish();
            for entry in backend.read(self.namespace.database(), find).await? {
                keys.push(self.key_in(entry.doc())?);
            }
        }
        let median = keys.iter().find(|&key| Some(key) > keys.first() && !key.is_max()).cloned();
        median.ok_or_else(|| {
            Error::new(
                Code::CANNOT_SPLIT,
                "all documents of the chunk have one key, so no split can divide them",
            )
        })
    }
}
