//! `collStats`, `validate` and `dataSize`. The totals count documents where they are owned, and
//! storage wherever it is used.

use super::Replies;
use crate::core::error::Result;
use crate::core::routing::{Collection, Namespace};
use crate::core::wire::{Builder, Doc, DocBuf, List, ValueBuf};

const STORAGE: [&str; 4] = ["storageSize", "freeStorageSize", "totalIndexSize", "totalSize"];

impl Replies<'_> {
    pub(super) async fn collection(mut self, namespace: &Namespace, scale: i64) -> Result<DocBuf> {
        let table = self.table;
        let Some(collection) = table.collection(namespace) else {
            let primary = table.shard_name(table.primary(namespace.database()));
            let mut reply = self.first().without(&[]);
            reply.put("sharded", false).put("primary", primary).put("nchunks", 1);
            return Ok(reply.put("shards", self.by_shard()).finish());
        };
        for index in 0..self.parts.len() {
            let (shard, reply) = &self.parts[index];
            let owned = without_orphans(reply.doc(), self.orphan_count(collection, *shard).await?);
            self.parts[index].1 = owned;
        }
        let (count, size) = (self.sum("count"), self.sum("size"));
        let mut totals = Builder::new();
        for field in self.first() {
            match str::from_utf8(field.name).unwrap_or_default() {
                "avgObjSize" => continue,
                "count" => totals
                    .put("count", ValueBuf::narrow(count))
                    .put("avgObjSize", size.checked_div(count).map(ValueBuf::narrow)),
                "indexSizes" => totals.put(field.name, self.sum_by_name("indexSizes")),
                name if STORAGE.contains(&name) || matches!(name, "size" | "numOrphanDocs") => {
                    totals.put(name, ValueBuf::narrow(self.sum(name)))
                }
                _ => totals.put(field.name, field.value),
            };
        }
        for (_, reply) in &mut self.parts {
            *reply = scaled(reply.doc(), scale);
        }
        totals
            .put("sharded", !collection.record.unsplittable)
            .put("nchunks", ValueBuf::narrow(collection.chunks.count() as i64));
        Ok(scaled(totals.put("shards", self.by_shard()).finish().doc(), scale))
    }

    pub(super) async fn validation(&self, collection: &Collection) -> Result<DocBuf> {
        let mut orphaned = 0;
        for (shard, _) in &self.parts {
            orphaned += self.orphan_count(collection, *shard).await?;
        }
        let mut totals = Builder::new();
        for field in self.first() {
            match str::from_utf8(field.name).unwrap_or_default() {
                "uuid" => totals.put("uuid", collection.record.shard_copies[0].uuid),
                "valid" => totals.put("valid", self.docs().all(|reply| reply.flag("valid"))),
                "nrecords" => {
                    totals.put("nrecords", ValueBuf::narrow((self.sum("nrecords") - orphaned).max(0)))
                }
                name @ ("nInvalidDocuments" | "nNonCompliantDocuments") => {
                    totals.put(name, ValueBuf::narrow(self.sum(name)))
                }
                // Nobody knows how many index keys belong to orphans, so this is left out if there are any.
                "keysPerIndex" if orphaned == 0 => totals.put(field.name, self.sum_by_name("keysPerIndex")),
                name @ ("warnings" | "errors") => totals
                    .put(name, self.docs().flat_map(|reply| reply.array(name).values()).collect::<List>()),
                "ns" | "nIndexes" | "repaired" | "ok" => totals.put(field.name, field.value),
                _ => continue,
            };
        }
        Ok(totals.put("raw", self.by_shard()).finish())
    }

    pub(super) fn data_size(&self) -> DocBuf {
        let body = self.caller.command.body;
        let rows = self.docs().map(|reply| reply.cursor_batch().docs().next().unwrap_or(reply));
        let values = |name| rows.clone().filter_map(move |row| row.int(name));
        let (size, documents) = (values("size").sum::<i64>(), values("numObjects").sum::<i64>());
        let exceeds = |name, total| body.int(name).is_some_and(|max| max > 0 && total > max);
        raw! {
            "size" => size, "numObjects" => documents, "millis" => values("millis").max().unwrap_or(0),
            "estimate" => body.flag("estimate"),
            "maxReached" => (exceeds("maxSize", size) || exceeds("maxObjects", documents)).then_some(true),
            "ok" => 1.0,
        }
    }

    /// Adds up a document of numbers, such as one for each index.
    fn sum_by_name(&self, name: &str) -> DocBuf {
        let mut sums = Builder::new();
        for field in self.first().doc(name).unwrap_or(Doc::EMPTY) {
            let values = self.docs().filter_map(|reply| reply.doc(name)?.get(field.name)?.as_int());
            sums.put(field.name, ValueBuf::narrow(values.sum()));
        }
        sums.finish()
    }
}

/// The bytes that this many documents of a collection take on average.
pub fn bytes_of(documents: i64, stats: Doc) -> i64 {
    let (size, count) = (stats.int("size").unwrap_or(0), stats.int("count").unwrap_or(0));
    (i128::from(size) * i128::from(documents.min(count))).checked_div(count.into()).unwrap_or(0) as i64
}

fn without_orphans(stats: Doc, orphaned: i64) -> DocBuf {
    let (size, count) = (stats.int("size").unwrap_or(0), stats.int("count").unwrap_or(0));
    let orphaned = orphaned.min(count).max(0);
    let stats = stats.with("size", ValueBuf::narrow(size - bytes_of(orphaned, stats)));
    stats
        .doc()
        .with("count", ValueBuf::narrow(count - orphaned))
        .doc()
        .with("numOrphanDocs", ValueBuf::narrow(orphaned))
}

fn scaled(stats: Doc, scale: i64) -> DocBuf {
    let divide = |bytes: Option<i64>| bytes.map(|bytes| ValueBuf::narrow(bytes / scale));
    let mut scaled = Builder::new();
    for field in stats {
        match str::from_utf8(field.name).unwrap_or_default() {
            "scaleFactor" => scaled.put(field.name, ValueBuf::narrow(scale)),
            "indexSizes" => {
                let mut sizes = Builder::new();
                for index in field.value.as_doc().unwrap_or(Doc::EMPTY) {
                    sizes.put(index.name, divide(index.value.as_int()));
                }
                scaled.put(field.name, sizes.finish())
            }
            name if name == "size" || STORAGE.contains(&name) => {
                scaled.put(name, divide(field.value.as_int()))
            }
            _ => scaled.put(field.name, field.value),
        };
    }
    scaled.finish()
}
