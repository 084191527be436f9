//! Gives restored collections their shard keys, zones and settings, on the shards that the cluster has now.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};

use super::manifest::{Entry, Layout};
use super::remote::Remote;
use crate::core::key::{Key, KeyPattern};
use crate::core::routing::Namespace;
use crate::core::wire::{Doc, DocBuf, Value};

/// A smaller collection that was on one shard stays on one.
const SPREAD_BYTES_MIN: i64 = 128 << 20;

pub struct Placement<'a> {
    remote: Remote<'a>,
    layout: &'a Layout,
    records: BTreeMap<&'a str, Doc<'a>>,
    /// The cluster's shards that take data.
    shards: Vec<DocBuf>,
}

impl<'a> Placement<'a> {
    pub async fn new(remote: Remote<'a>, layout: &'a Layout) -> Result<Self> {
        let mut shards = remote.config("shards").await?;
        shards.retain(|shard| !shard.doc().flag("draining"));
        ensure!(!shards.is_empty(), "all of the cluster's shards are draining; add one");
        let records = layout.collections.iter().map(|record| (id(record), record.doc())).collect();
        Ok(Placement { remote, layout, records, shards })
    }

    /// What `config.collections` had for the collection, if it was sharded.
    pub fn sharded(&self, entry: &Entry) -> Option<Doc<'a>> {
        self.records.get(entry.namespace.as_str()).copied().filter(|record| !record.flag("unsplittable"))
    }

    pub fn key(&self, entry: &Entry) -> Result<Option<KeyPattern>> {
        Ok(self
            .sharded(entry)
            .map(|record| KeyPattern::parse(record.doc("key").unwrap_or(Doc::EMPTY)))
            .transpose()?)
    }

    /// Another member of the collection's group that the cluster has, under the same key as in the backup.
    pub async fn fellow(&self, entry: &Entry) -> Result<Option<Namespace>> {
        let Some(group) = self.sharded(entry).and_then(|record| record.get("colocation")) else {
            return Ok(None);
        };
        let is_fellow = |now: &&DocBuf| {
            let old = self.records.get(id(now)).filter(|old| old.get("colocation") == Some(group));
            old.is_some_and(|old| old.get("key") == now.doc().get("key"))
                && id(now) != entry.namespace.as_str()
                && !now.doc().flag("unsplittable")
        };
        Ok(self
            .remote
            .config("collections")
            .await?
            .iter()
            .find(is_fellow)
            .map(|now| Namespace::of_database(id(now))))
    }

    /// Into how many parts the documents must be cut. `shardCollection` itself follows zones, and spreads hashes.
    pub fn parts(&self, entry: &Entry, key: &KeyPattern) -> usize {
        let was_spread = self.sharded(entry).is_some_and(|record| record.array("owners").iter().count() > 1);
        let is_placed = key.fields()[0].hashed || self.zones_of(&entry.namespace).next().is_some();
        if !is_placed && (was_spread || entry.bytes() >= SPREAD_BYTES_MIN) { self.shards.len() } else { 1 }
    }

    /// Plans the commands that put shards into the zones which the cluster lacks.
    pub fn zone_members(&self, scope: &Namespace) -> Result<Vec<DocBuf>> {
        let mut commands = Vec::new();
        let mut present = BTreeSet::from_iter(self.shards.iter().flat_map(tags));
        let needed =
            self.layout.tags.iter().map(DocBuf::doc).filter(|zone| scope.overlaps(&namespace_of(*zone)));
        let needed = BTreeSet::from_iter(needed.filter_map(|zone| zone.str("tag")));
        let is_wanted = |tag: &&str| {
            !present.contains(tag) && (needed.contains(tag) || *scope == Namespace::everything())
        };
        let namesakes =
            self.layout.shards.iter().filter(|old| self.shards.iter().any(|new| id(new) == id(old)));
        let members = Vec::from_iter(
            namesakes.flat_map(|old| tags(old).filter(is_wanted).map(move |tag| (id(old), tag))),
        );
        for (shard, tag) in members {
            commands.push(raw! { "addShardToZone" => shard, "zone" => tag });
            present.insert(tag);
        }
        match needed.difference(&present).next() {
            None => Ok(commands),
            Some(tag) => anyhow::bail!(
                "the backup has data in the zone {tag:?}, and no shard is in it, so nothing was restored; first run \
                 sh.addShardToZone(SHARD, {tag:?})"
            ),
        }
    }

    /// Gives each of these databases a primary shard, unless the cluster already lists it.
    pub async fn place_databases(&self, names: &BTreeSet<&str>) -> Result<()> {
        let listed = self.remote.config("databases").await?;
        let listed = BTreeSet::from_iter(listed.iter().map(id));
        for database in
            self.layout.databases.iter().filter(|own| names.contains(id(own)) && !listed.contains(id(own)))
        {
            let primary = self.successor(database.doc().str("primary"));
            self.remote.admin(raw! { "enableSharding" => id(database), "primaryShard" => primary }).await?;
        }
        Ok(())
    }

    /// Places an empty collection. It is cut at `cuts`, or lies beside `model`.
    pub async fn place(
        &self,
        entry: &Entry,
        name: &Namespace,
        cuts: &[Key],
        model: Option<&Namespace>,
    ) -> Result<()> {
        let Some(record) = self.records.get(entry.namespace.as_str()) else { return Ok(()) };
        let (remote, ns) = (self.remote, name.as_str());
        let Some(key) = self.key(entry)? else {
            let owner = self.successor(record.array("owners").values().find_map(Value::as_str));
            return Ok(remote.admin(raw! { "moveCollection" => ns, "toShard" => owner }).await.map(drop)?);
        };
        if model.is_none() {
            self.put_zones(&entry.namespace, name).await?;
        }
        // The `_id`s were checked when they were first written, and checking them again would be slow.
        let shard = raw! {
            "shardCollection" => ns, "key" => key.doc(), "unique" => record.flag("unique"), "uniqueIds" => false,
            "collation" => raw! { "locale" => "simple" }, "colocateWith" => model.map(Namespace::as_str),
        };
        remote.admin(shard).await?;
        remote.admin(raw! { "configureCollectionBalancing" => ns, "enableBalancing" => false }).await?;
        if cuts.is_empty() {
            return Ok(());
        }
        let whole = key.full_range();
        let bounds = Vec::from_iter(
            [&whole.min].into_iter().chain(cuts).chain([&whole.max]).map(|own| key.bound_doc(own)),
        );
        for (range, shard) in bounds.windows(2).zip(&self.shards) {
            remote.admin(raw! { "moveRange" => ns, "min" => &range[0], "max" => &range[1], "toShard" => id(shard) }).await?;
        }
        Ok(())
    }

    /// Gives a loaded collection its settings.
    pub async fn settle(&self, entry: &Entry, name: &Namespace) -> Result<()> {
        let (Some(record), ns) = (self.sharded(entry), name.as_str()) else { return Ok(()) };
        let megabytes = record.int("maxChunkSizeBytes").map(|bytes| bytes as f64 / f64::from(1 << 20));
        let balancing = raw! {
            "configureCollectionBalancing" => ns, "enableBalancing" => !record.flag("noBalance"), "chunkSize" => megabytes,
            "enableAutoMerger" => record.get("enableAutoMerge"), "balanceByLoad" => record.get("balanceByLoad"),
        };
        let commands = [
            record.flag("uniqueIds").then(|| raw! { "setUniqueIds" => ns, "uniqueIds" => true }),
            record
                .get("permitMigrations")
                .map(|may| raw! { "setAllowMigrations" => ns, "allowMigrations" => may }),
            Some(balancing),
        ];
        for command in commands.into_iter().flatten() {
            self.remote.admin(command).await?;
        }
        Ok(())
    }

    /// Restores the zones that were waiting for their collections to be sharded, unless the cluster has a use for
    /// those names.
    pub async fn put_other_zones(&self, scope: &Namespace) -> Result<()> {
        let names = BTreeSet::from_iter(self.layout.tags.iter().map(|zone| namespace_of(zone.doc())));
        let is_sharded =
            |name: &Namespace| self.records.get(name.as_str()).is_some_and(|own| !own.flag("unsplittable"));
        let (zones, collections) =
            (self.remote.config("tags").await?, self.remote.config("collections").await?);
        let mut in_use = BTreeSet::from_iter(zones.iter().filter_map(|zone| zone.doc().str("ns")));
        in_use.extend(collections.iter().filter(|own| !own.doc().flag("unsplittable")).map(id));
        for name in names
            .iter()
            .filter(|name| scope.overlaps(name) && !is_sharded(name) && !in_use.contains(name.as_str()))
        {
            self.put_zones(name, name).await.with_context(|| format!("can't restore the zones of {name}"))?;
        }
        Ok(())
    }

    /// Restores `config.settings`, and gives the names of those that the cluster keeps as they are.
    pub async fn put_settings(&self, overwrites: bool) -> Result<Vec<&'a str>> {
        let (present, mut kept) = (self.remote.config("settings").await?, Vec::new());
        for setting in self.layout.settings.iter().filter(|setting| !present.contains(setting)) {
            if !overwrites && present.iter().any(|own| id(own) == id(setting)) {
                kept.push(id(setting));
                continue;
            }
            let update = raw! { "q" => raw! { "_id" => id(setting) }, "u" => setting, "upsert" => true };
            self.remote.write("config", raw! { "update" => "settings", "updates" => list![update] }).await?;
        }
        Ok(kept)
    }

    async fn put_zones(&self, of: &Namespace, name: &Namespace) -> Result<()> {
        for zone in self.zones_of(of) {
            let (min, max, tag) = (zone.get("min"), zone.get("max"), zone.get("tag"));
            self.remote
                .admin(
                    raw! { "updateZoneKeyRange" => name.as_str(), "min" => min, "max" => max, "zone" => tag },
                )
                .await?;
        }
        Ok(())
    }

    fn zones_of(&self, namespace: &Namespace) -> impl Iterator<Item = Doc<'a>> {
        self.layout.tags.iter().map(DocBuf::doc).filter(|zone| zone.str("ns") == Some(namespace.as_str()))
    }

    /// The shard that takes the place of one in the backup: its namesake, or else each in turn.
    fn successor(&self, old: Option<&str>) -> &str {
        let place = self.layout.shards.iter().position(|shard| Some(id(shard)) == old).unwrap_or(0);
        let namesake = self.shards.iter().find(|shard| Some(id(shard)) == old);
        id(namesake.unwrap_or(&self.shards[place % self.shards.len()]))
    }
}

fn id(record: &DocBuf) -> &str {
    record.doc().str("_id").unwrap_or_default()
}

fn tags(shard: &DocBuf) -> impl Iterator<Item = &str> {
    shard.doc().array("tags").values().filter_map(Value::as_str)
}

fn namespace_of(zone: Doc) -> Namespace {
    Namespace::of_database(zone.str("ns").unwrap_or_default())
}
