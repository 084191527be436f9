//! `listDatabases` and `dbStats`.

use std::collections::BTreeMap;

use super::Replies;
use crate::cluster::session::Purpose;
use crate::core::error::Result;
use crate::core::routing::{OWN_DATABASE, ShardId, ShardSet, TEMPORARY_PREFIX};
use crate::core::wire::{Builder, Doc, DocBuf, List};

/// What the shards hold of a database that is no client's data: orphans, and temporary collections.
#[derive(Default)]
struct Surplus {
    collections: i64,
    indexes: i64,
    documents: i64,
    bytes: i64,
}

impl Replies<'_> {
    pub(super) async fn databases(&self) -> Result<DocBuf> {
        let (table, body) = (self.table, self.caller.command.body);
        let mut databases: BTreeMap<&str, Vec<(ShardId, Doc)>> = BTreeMap::new();
        for (shard, reply) in &self.parts {
            for database in reply.doc().array("databases").docs() {
                let name = database.str("name").unwrap_or_default();
                let is_served = table.primary(name) == *shard
                    || table.collections_in(name).any(|own| own.copy_on(*shard).is_some());
                if is_served && name != OWN_DATABASE && name != "local" {
                    databases.entry(name).or_default().push((*shard, database));
                }
            }
        }
        let is_name_only = body.flag("nameOnly");
        let row = |(name, parts): (&&str, &Vec<(ShardId, Doc)>)| {
            if is_name_only {
                return raw! { "name" => name };
            }
            let mut sizes = Builder::new();
            for (shard, part) in parts {
                sizes.put(table.shard_name(*shard), part.get("sizeOnDisk"));
            }
            let size: i64 = parts.iter().filter_map(|(_, part)| part.int("sizeOnDisk")).sum();
            let is_empty = parts.iter().all(|(_, part)| part.flag("empty"));
            raw! { "name" => name, "sizeOnDisk" => size, "empty" => is_empty, "shards" => sizes.finish() }
        };
        let mut rows: Vec<DocBuf> = databases.iter().map(row).collect();
        if let Some(filter) = body.doc("filter").filter(|filter| !filter.is_empty()) {
            rows = self.matching(&rows, filter).await?;
        }
        let total =
            (!is_name_only).then(|| rows.iter().filter_map(|row| row.doc().int("sizeOnDisk")).sum::<i64>());
        let rows: List = rows.iter().collect();
        Ok(
            raw! { "databases" => rows, "totalSize" => total, "totalSizeMb" => total.map(|total| total >> 20), "ok" => 1.0 },
        )
    }

    async fn matching(&self, rows: &[DocBuf], filter: Doc<'_>) -> Result<Vec<DocBuf>> {
        let rows = raw! { "$literal" => rows.iter().collect::<List>() };
        let pipeline = list![raw! { "$documents" => rows }, raw! { "$match" => filter }];
        let command = raw! {
            "aggregate" => 1, "pipeline" => pipeline, "cursor" => raw! { "batchSize" => i32::MAX }, "$db" => "admin",
        };
        let reply = self.ask(self.table.default_shard(), command).await?;
        Ok(reply.doc().cursor_batch().docs().map(|row| reply.share(row)).collect())
    }

    /// The primary shard has every collection, view and index once, and so gives those counts.
    pub(super) async fn database(&self) -> Result<DocBuf> {
        let primary = self.table.primary(self.caller.command.database);
        let own = self
            .parts
            .iter()
            .find(|(shard, _)| *shard == primary)
            .map_or(Doc::EMPTY, |(_, reply)| reply.doc());
        let surplus = self.surplus(primary).await?;
        let scale = own.int("scaleFactor").unwrap_or(1) as f64;
        let sum = |name: &[u8]| self.docs().filter_map(|reply| reply.get(name)?.as_f64()).sum::<f64>();
        let documents = (self.sum("objects") - surplus.documents).max(0);
        let size =
            if documents == 0 { 0.0 } else { (sum(b"dataSize") - surplus.bytes as f64 / scale).max(0.0) };
        let mut raw = Builder::new();
        for (shard, reply) in &self.parts {
            let record = self.table.shards().iter().find(|record| record.number == *shard);
            raw.put(record.map_or("", |record| &record.host), reply);
        }
        let mut totals = Builder::new();
        for field in own {
            match field.name {
                b"collections" => {
                    totals.put(field.name, field.value.as_int().map(|n| n - surplus.collections))
                }
                b"indexes" => totals.put(field.name, field.value.as_int().map(|n| n - surplus.indexes)),
                b"objects" => totals.put(field.name, documents),
                b"dataSize" => totals.put(field.name, size),
                b"avgObjSize" => totals.put(field.name, size * scale / documents.max(1) as f64),
                name if name.ends_with(b"Size") => totals.put(name, sum(name)),
                name => totals.put(name, field.value),
            };
        }
        Ok(totals.put("raw", raw.finish()).finish())
    }

    async fn surplus(&self, primary: ShardId) -> Result<Surplus> {
        let database = self.caller.command.database;
        let stats =
            async |shard, name: &str| self.ask(shard, raw! { "collStats" => name, "$db" => database }).await;
        let mut surplus = Surplus::default();
        for collection in self.table.collections_in(database) {
            for shard in collection.shards_with_copy().iter() {
                let documents = self.orphan_count(collection, shard).await?;
                if documents > 0 {
                    let stats = stats(shard, collection.namespace().collection()).await?;
                    surplus.documents += documents;
                    surplus.bytes += super::sizes::bytes_of(documents, stats.doc());
                }
            }
        }
        let names = raw! { "$gte" => TEMPORARY_PREFIX, "$lt" => format!("{TEMPORARY_PREFIX}{}", char::MAX) };
        let list = raw! { "listCollections" => 1, "nameOnly" => true, "filter" => raw! { "name" => names }, "$db" => database };
        let resharded =
            self.table.temporary_collections().filter(|own| own.namespace().database() == database);
        let resharded =
            ShardSet::from_iter(resharded.flat_map(|own| &own.record.shard_copies).map(|own| own.shard));
        for &(shard, _) in
            self.parts.iter().filter(|(shard, _)| *shard == primary || resharded.contains(*shard))
        {
            for temporary in self.ask(shard, list.clone()).await?.doc().cursor_batch().docs() {
                let stats = stats(shard, temporary.str("name").unwrap_or_default()).await?;
                let number = |name| stats.doc().int(name).unwrap_or(0);
                surplus.documents += number("count");
                surplus.bytes += number("size");
                if shard == primary {
                    surplus.collections += 1;
                    surplus.indexes += number("nindexes");
                }
            }
        }
        Ok(surplus)
    }

    async fn ask(&self, shard: ShardId, command: DocBuf) -> Result<DocBuf> {
        let command = command.doc().with("$readPreference", self.caller.command.read_preference);
        self.caller.elevated().ask(shard, command.doc(), Purpose::Read).await
    }
}
