//! `shardCollection`. Existing data stays where it is; an empty collection with a hashed key, or with
//! zones, starts spread over the shards.

use futures_util::future::try_join_all;

use super::super::collections::{Listed, is_empty, replicate, views};
use super::Script;
use super::keys::{add_key_index, check_indexes, check_keyable};
use super::staging::layout_like;
use crate::cluster::backend::Backend;
use crate::cluster::fence::Awaited;
use crate::core::command::majority;
use crate::core::error::{Code, Error, Result};
use crate::core::key::{KeyPattern, KeyRange};
use crate::core::routing::layout::{self, Layout};
use crate::core::routing::records::{CollectionRecord, ShardCopyRecord, ViewRecord};
use crate::core::routing::zones::{self, Zones};
use crate::core::routing::{Change, Collection, Marks, OrderingEvent, ShardId, ShardSet, Table};
use crate::core::task::ShardSpec;
use crate::core::wire::{Doc, DocBuf};

impl Script<'_> {
    pub(super) async fn shard(&self, spec: &ShardSpec) -> Result<()> {
        let (table, namespace) = (self.cluster.table(), self.namespace);
        let pattern = KeyPattern::parse(spec.key.doc()).map_err(Error::internal)?;
        let primary = table.primary(namespace.database());
        let backend = self.cluster.backend(primary)?;
        match table.collection(namespace) {
            Some(collection) if collection.record.made_by == self.id => {}
            Some(collection) if collection.record.unsplittable => {
                return self.shard_placed(spec, &pattern).await;
            }
            Some(collection) if collection.pattern == pattern && collection.record.unique == spec.unique => {
                if spec.unique_ids.is_some_and(|asked| collection.record.unique_ids != Some(asked)) {
                    let message =
                        format!("{namespace} is already sharded, with another uniqueIds; run setUniqueIds");
                    return Err(Error::new(Code::ALREADY_INITIALIZED, message));
                }
                return self.finish(self.sharded(), |_| Ok(())).await;
            }
            Some(collection) => {
                let message = format!(
                    "{namespace} is already sharded, on {:?} with unique: {}",
                    collection.record.key, collection.record.unique
                );
                return Err(Error::new(Code::ALREADY_INITIALIZED, message));
            }
            None => {
                Zones::new(table.zones_of(namespace), &pattern)?;
                if let Some(model) = &spec.like {
                    self.create_like(&backend, model).await?;
                }
                let listed = self.prepare(&backend, &pattern, spec.unique).await?;
                self.commit(|change| {
                    let record =
                        CollectionRecord::new(namespace.clone(), spec.key.clone(), change.stamp(), self.id);
                    self.declare(change, CollectionRecord { unique: spec.unique, ..record }, primary, &listed)
                })
                .await?;
            }
        }
        match self.complete(&backend, spec).await {
            // All of the data is still on the primary shard, so nothing else needs undoing.
            Err(error) if !error.is_transient() => {
                self.finish(error.to_reply(), |change| {
                    change.forget_collection(change.table.sharded(namespace)?.record.uuid);
                    Ok(())
                })
                .await
            }
            result => result,
        }
    }

    /// Makes the collection and the key's index if there is no data yet.
    async fn prepare(&self, backend: &Backend, pattern: &KeyPattern, is_unique: bool) -> Result<Listed> {
        let namespace = self.namespace;
        if Listed::read(backend, namespace).await?.is_none() {
            match backend
                .run(
                    namespace.database(),
                    raw! { "create" => namespace.collection(), "writeConcern" => majority() },
                )
                .await
            {
                Err(error) if !error.is(Code::NAMESPACE_EXISTS) => return Err(error),
                _ => {}
            }
        }
        let listed = Listed::existing(backend, namespace).await?;
        check_keyable(backend, namespace, pattern, is_unique).await?;
        if is_empty(backend, namespace).await? {
            add_key_index(backend, namespace, listed.uuid()?, pattern, is_unique).await?;
        }
        check_indexes(backend, namespace, pattern, is_unique).await.and(Ok(listed))
    }

    /// Shards a collection that `moveCollection` has taken from its primary shard. Its data stays where it
    /// is.
    async fn shard_placed(&self, spec: &ShardSpec, pattern: &KeyPattern) -> Result<()> {
        let collection = self.without_orphans(self.namespace).await?;
        let enforcement = self.block_for_key(&collection, pattern, spec.unique, spec.unique_ids).await?;
        self.finish(self.sharded(), |change| {
            let record = enforcement.apply(change, change.table.sharded(self.namespace)?.record.clone());
            let layout = unmoved(pattern, spec, collection.chunks.first().shard);
            self.conclude(change, pattern)?;
            change.lay_out(
                CollectionRecord { unsplittable: false, unique: spec.unique, ..record },
                pattern,
                &layout,
                Marks::chosen(),
            );
            Ok(())
        })
        .await
    }

    /// Lists a collection as one chunk on its primary shard. The database's views stay in a critical section
    /// until they are listed too.
    pub(super) fn declare(
        &self,
        change: &mut Change,
        record: CollectionRecord,
        primary: ShardId,
        listed: &Listed,
    ) -> Result<()> {
        let (namespace, pattern) =
            (record.namespace.clone(), KeyPattern::parse(record.key.doc()).map_err(Error::internal)?);
        let record = CollectionRecord {
            default_collation: listed.options().doc("collation").map(Doc::to_buf),
            shard_copies: vec![ShardCopyRecord {
                shard: primary,
                uuid: listed.uuid()?,
                min_cluster_time: None,
            }],
            ..record
        };
        // `addShard` may be about to give the database's name to another set.
        let is_contested = change
            .critical_sections
            .iter()
            .any(|section| section.scope.is_database() && section.scope.overlaps(&namespace));
        if is_contested || change.table.primary(namespace.database()) != primary {
            return Err(Error::new(
                Code::CONFLICTING_OPERATION,
                "a shard is being added or removed; try again",
            ));
        }
        change.lay_out(record, &pattern, &vec![(pattern.full_range(), primary)], Marks::default());
        change.block(self.id, &namespace.views(), None);
        Ok(())
    }

    /// Checks again once every proxy treats the collection as sharded, since until then anything
    /// could be done to it.
    async fn complete(&self, backend: &Backend, spec: &ShardSpec) -> Result<()> {
        let namespace = self.namespace;
        self.drain(&[namespace.clone(), namespace.views()], &self.primary(), Awaited::Writes).await?;
        let collection = self.cluster.table().sharded(namespace)?.clone();
        if Listed::existing(backend, namespace).await?.uuid()? != collection.record.shard_copies[0].uuid {
            return Err(Error::new(
                Code::CONFLICTING_OPERATION,
                format!("{namespace} was replaced while being sharded; try again"),
            ));
        }
        // A write that was planned for the unsharded collection doesn't expire.
        let primary = collection.record.shard_copies[0].shard;
        let global = self.global_under(&collection, &collection.pattern).await?;
        if self.cluster.fence.is_quarantined(primary).await?
            && !(global.is_empty() && is_empty(backend, namespace).await?)
        {
            let cause = format!(
                "a proxy that has lost its lease is still connected to {}, and could yet change {namespace} as if it \
                 weren't sharded; end that proxy or let it run again, and then shard the collection",
                backend.name
            );
            return Err(Error::new(Code::CONFLICTING_OPERATION, cause));
        }
        let pattern = &collection.pattern;
        check_indexes(backend, namespace, pattern, spec.unique).await?;
        let views = views(backend, namespace.database()).await?;
        let table = self.cluster.table();
        let wanted = match spec.like.as_ref().or(spec.beside.as_ref()) {
            Some(model) => layout_like(&table, table.sharded(model)?, &collection)?,
            None => spread(&table, &collection, spec)?,
        };
        let others = self.copies_to_spread_over(backend, &collection, &wanted, &views).await?;
        let unique_ids = self.unique_ids(&collection, spec.unique_ids);
        let enforcement = self.enforcement_under(&collection, &global, pattern, unique_ids).await?;
        // An earlier collection of this name may have had its last events on the primary shard.
        let is_spread = others.as_ref().is_some_and(|others| !others.is_empty());
        let shards = others
            .iter()
            .flatten()
            .chain(&collection.record.shard_copies[..1])
            .map(|shard_copy| shard_copy.shard);
        let times = self.mark(Vec::from_iter(shards.filter(|_| is_spread))).await?;
        self.finish(self.sharded(), |change| {
            if is_spread {
                change.put_ordering_point(namespace, times, OrderingEvent::Data {});
            }
            let mut record = enforcement.apply(change, change.table.sharded(namespace)?.record.clone());
            let layout =
                if others.is_some() { wanted } else { unmoved(pattern, spec, record.shard_copies[0].shard) };
            record.shard_copies.extend(others.into_iter().flatten());
            record.shard_copies[1..]
                .iter()
                .try_for_each(|shard_copy| change.table.check_open(shard_copy.shard))?;
            change.put_views(namespace.database(), views);
            if let Some(model) = &spec.like {
                record = self.settle_like(change, record, model)?;
            }
            if layout.len() > 1 || record.shard_copies.len() > 1 {
                change.lay_out(record, pattern, &layout, Marks::chosen());
            } else {
                change.put_collection(record);
            }
            if spec.like.is_some() { Ok(()) } else { self.conclude(change, pattern) }
        })
        .await
    }

    /// Extends the zones that were defined beforehand to the whole key, and writes the changelog entry.
    fn conclude(&self, change: &mut Change, pattern: &KeyPattern) -> Result<()> {
        Zones::new(change.table.zones_of(self.namespace), pattern)?;
        let zones = change.table.zones_of(self.namespace).map(|zone| zones::completed(zone, pattern));
        change.put_zones(self.namespace, zones.collect::<Result<_>>()?);
        change.log("shardCollection.end", self.namespace.as_str(), raw! { "key" => pattern.doc() });
        Ok(())
    }

    /// Creates the collection on the layout's other shards, and returns those copies. Returns `None` unless
    /// the collection is empty and will stay so until the job ends.
    async fn copies_to_spread_over(
        &self,
        backend: &Backend,
        collection: &Collection,
        layout: &Layout,
        views: &[ViewRecord],
    ) -> Result<Option<Vec<ShardCopyRecord>>> {
        let (namespace, primary) = (self.namespace, collection.record.shard_copies[0].shard);
        let others: ShardSet =
            layout.iter().map(|(_, shard)| *shard).filter(|&shard| shard != primary).collect();
        if others.is_empty() {
            return Ok(Some(Vec::new()));
        }
        if !is_empty(backend, namespace).await? {
            return Ok(None);
        }
        // This precedes the critical section, so that a shard that is down keeps no request waiting.
        let make = async |shard| {
            let uuid = replicate(backend, &*self.cluster.backend(shard)?, namespace, false).await?;
            Ok::<_, Error>(ShardCopyRecord { shard, uuid, min_cluster_time: None })
        };
        let shard_copies = try_join_all(others.iter().map(make)).await.map_err(|error| {
            if error.is_transient() {
                Error::new(Code::OPERATION_FAILED, format!("can't spread {namespace}: {error}"))
            } else {
                error
            }
        })?;
        self.commit(|change| {
            change.put_views(namespace.database(), views.to_vec());
            change.block(self.id, namespace, None);
            Ok(())
        })
        .await?;
        self.drain(std::slice::from_ref(namespace), &self.primary(), Awaited::Writes).await?;
        // A proxy whose lease was revoked could still insert on the primary shard, under any key.
        let is_still_empty =
            !self.cluster.fence.is_quarantined(primary).await? && is_empty(backend, namespace).await?;
        Ok(is_still_empty.then_some(shard_copies))
    }

    fn sharded(&self) -> DocBuf {
        raw! { "collectionsharded" => self.namespace.as_str(), "ok" => 1.0 }
    }
}

/// The chunks of an empty collection.
fn spread(table: &Table, collection: &Collection, spec: &ShardSpec) -> Result<Layout> {
    let (pattern, whole) = (&collection.pattern, collection.pattern.full_range());
    let zones = Zones::new(table.zones_of(collection.namespace()), pattern)?;
    let count = |zone: Option<&str>| {
        let takers = table.shards().iter().filter(|shard| shard.takes(zone)).count();
        spec.chunks.map_or(takers, |count| count as usize)
    };
    let cuts = if spec.presplits_zones && !pattern.fields()[0].hashed {
        let within = |(range, zone): &(KeyRange, String)| {
            let cuts = layout::hash_cuts(
                pattern,
                &range.min,
                count(Some(zone)).div_ceil(spec.chunks.map_or(1, |_| zones.all().len())),
            );
            cuts.into_iter().filter(|cut| range.contains(cut)).collect::<Vec<_>>()
        };
        zones.all().iter().flat_map(within).collect()
    } else if pattern.fields()[0].hashed {
        layout::hash_cuts(pattern, &whole.min, count(None))
    } else if zones.all().is_empty() {
        return Ok(vec![(whole, collection.record.shard_copies[0].shard)]);
    } else {
        Vec::new()
    };
    layout::deal(pattern, cuts, &zones, table.shards())
}

/// The chunks of a collection that stays on its shard for now.
fn unmoved(pattern: &KeyPattern, spec: &ShardSpec, shard: ShardId) -> Layout {
    let (whole, count) = (pattern.full_range(), spec.chunks.filter(|_| pattern.fields()[0].hashed));
    let cuts = layout::hash_cuts(pattern, &whole.min, count.unwrap_or(1) as usize);
    whole.cut_at(&cuts).into_iter().map(|range| (range, shard)).collect()
}
