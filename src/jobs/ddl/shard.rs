//! `shardCollection`. Existing data stays where it is, as one chunk; an empty collection with a
//! hashed key starts spread over all shards.

use bson::Uuid;
use bson::oid::ObjectId;
use futures_util::future::try_join_all;

use super::super::collections::{KeyIndex, Listed, create_indexes, indexes, is_empty, replicate, views};
use super::Script;
use crate::backend::{Backend, majority};
use crate::catalog::{Change, ShardSpec};
use crate::error::{Code, Error, Result};
use crate::fence::Awaited;
use crate::key::KeyPattern;
use crate::routing::index::{is_key_index, unenforceable};
use crate::routing::records::{Bounds, CollectionRecord, HomeRecord, ViewRecord};
use crate::routing::{Collection, ShardId};
use crate::wire::{Doc, DocBuf, Value};

impl Script<'_> {
    pub(super) async fn shard(&self, spec: &ShardSpec) -> Result<()> {
        let (table, namespace) = (self.fence.table(), self.namespace);
        let pattern = KeyPattern::parse(spec.key.doc()).map_err(Error::internal)?;
        let primary = table.primary(namespace.database());
        let backend = self.fence.backend(primary)?;
        match table.collection(namespace) {
            Some(collection) if collection.record.made_by == self.id => {}
            Some(collection) if collection.pattern == pattern && collection.record.unique == spec.unique => {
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
                let listed = self.prepare(&backend, &pattern, spec.unique).await?;
                self.commit(|change| self.declare(change, spec, &pattern, primary, &listed)).await?;
            }
        }
        match self.complete(&backend).await {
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
        self.check_kind(&listed)?;
        let existing = indexes(backend, namespace).await?;
        check_unique_indexes(&existing, pattern)?;
        if !has_key_index(&existing, pattern, is_unique) && is_empty(backend, namespace).await? {
            create_indexes(
                backend,
                namespace,
                listed.uuid()?,
                list![KeyIndex::spec(pattern, is_unique, &existing)],
            )
            .await?;
        }
        self.check_indexes(backend, pattern, is_unique).await.and(Ok(listed))
    }

    fn declare(
        &self,
        change: &mut Change,
        spec: &ShardSpec,
        pattern: &KeyPattern,
        primary: ShardId,
        listed: &Listed,
    ) -> Result<()> {
        let record = CollectionRecord {
            namespace: self.namespace.clone(),
            uuid: Uuid::new(),
            timestamp: change.stamp(),
            key: spec.key.clone(),
            unique: spec.unique,
            no_balance: false,
            default_collation: listed.options().doc("collation").map(Doc::to_buf),
            version: change.version,
            made_by: self.id,
            homes: vec![HomeRecord { shard: primary, uuid: listed.uuid()?, floor: None }],
            unsettled: false,
            foreign: Vec::new(),
        };
        // `addShard` may be about to give the database's name to another set.
        let is_contested =
            change.holds.iter().any(|hold| hold.scope.is_database() && hold.scope.overlaps(self.namespace));
        if is_contested || change.table.primary(self.namespace.database()) != primary {
            return Err(Error::new(
                Code::CONFLICTING_OPERATION,
                "a shard with this database is being added; try again",
            ));
        }
        let whole = pattern.full_range();
        let bounds = Bounds { min: pattern.bound_doc(&whole.min), max: pattern.bound_doc(&whole.max) };
        change.put_chunk(&record, ObjectId::new(), bounds, primary);
        change.put_collection(record);
        change.hold(self.id, &self.namespace.views(), None);
        Ok(())
    }

    /// Checks again once every proxy treats the collection as sharded, since until then anything
    /// could be done to it.
    async fn complete(&self, backend: &Backend) -> Result<()> {
        let namespace = self.namespace;
        self.drain(&[namespace.clone(), namespace.views()], &self.primary(), Awaited::Writes).await?;
        let collection = self.fence.table().sharded(namespace)?.clone();
        if Listed::existing(backend, namespace).await?.uuid()? != collection.record.homes[0].uuid {
            return Err(Error::new(
                Code::CONFLICTING_OPERATION,
                format!("{namespace} was replaced while being sharded; try again"),
            ));
        }
        self.check_indexes(backend, &collection.pattern, collection.record.unique).await?;
        let views = views(backend, namespace.database()).await?;
        let others = self.homes_to_spread_over(backend, &collection, &views).await?;
        self.finish(self.sharded(), |change| {
            change.put_views(namespace.database(), views);
            if !others.is_empty() {
                spread(change, &collection, others);
            }
            change.log("shardCollection.end", namespace.as_str(), raw! { "key" => &collection.record.key });
            Ok(())
        })
        .await
    }

    /// The other shards, each with the collection made, if it is empty and stays so until the job ends.
    async fn homes_to_spread_over(
        &self,
        backend: &Backend,
        collection: &Collection,
        views: &[ViewRecord],
    ) -> Result<Vec<HomeRecord>> {
        let (namespace, primary) = (self.namespace, collection.record.homes[0].shard);
        let others: Vec<ShardId> =
            self.fence.table().shard_ids().iter().filter(|&shard| shard != primary).collect();
        if !collection.pattern.fields()[0].hashed
            || others.is_empty()
            || !is_empty(backend, namespace).await?
        {
            return Ok(Vec::new());
        }
        // Before the hold, so that a shard that is down keeps no request waiting.
        let make = async |shard| {
            let uuid = replicate(backend, &*self.fence.backend(shard)?, namespace, false).await?;
            Ok::<_, Error>(HomeRecord { shard, uuid, floor: None })
        };
        let homes = try_join_all(others.into_iter().map(make)).await.map_err(|error| {
            if error.is_transient() {
                Error::new(Code::OPERATION_FAILED, format!("can't spread {namespace}: {error}"))
            } else {
                error
            }
        })?;
        self.commit(|change| {
            change.put_views(namespace.database(), views.to_vec());
            change.hold(self.id, namespace, None);
            Ok(())
        })
        .await?;
        self.drain(std::slice::from_ref(namespace), &self.primary(), Awaited::Writes).await?;
        // A struck proxy could yet insert on the primary shard, under any key.
        let is_still_empty =
            !self.fence.is_quarantined(primary).await? && is_empty(backend, namespace).await?;
        Ok(if is_still_empty { homes } else { Vec::new() })
    }

    fn check_kind(&self, listed: &Listed) -> Result<()> {
        let (code, what) = match listed.kind() {
            "view" => (Code::NOT_SUPPORTED_ON_VIEW, "a view; shard the collection under it"),
            "timeseries" => {
                (Code::INVALID_OPTIONS, "a time-series collection, which can't be written in a transaction")
            }
            _ if listed.options().flag("capped") => {
                (Code::INVALID_OPTIONS, "capped, and a cap can't be kept across shards")
            }
            _ if listed.options().has("clusteredIndex") => {
                (Code::INVALID_OPTIONS, "clustered, and has no index to scan chunks by")
            }
            _ if listed.options().has("encryptedFields") => {
                (Code::INVALID_OPTIONS, "encrypted, with state in other collections")
            }
            _ => return Ok(()),
        };
        Err(Error::new(code, format!("{} can't be sharded: it is {what}", self.namespace)))
    }

    async fn check_indexes(&self, backend: &Backend, pattern: &KeyPattern, is_unique: bool) -> Result<()> {
        let namespace = self.namespace;
        let existing = indexes(backend, namespace).await?;
        check_unique_indexes(&existing, pattern)?;
        let index = KeyIndex::among(&existing, namespace, pattern)
            .filter(|_| has_key_index(&existing, pattern, is_unique));
        let Some(index) = index else {
            let kind = if is_unique { "a unique index on" } else { "an index that starts with" };
            let cure = format!(
                "create {kind} {:?}, with simple collation, and not sparse or partial",
                pattern.doc()
            );
            return Err(Error::new(
                Code::INVALID_OPTIONS,
                format!("{namespace} has no index for the shard key; {cure}"),
            ));
        };
        let explain = raw! { "explain" => raw! { "find" => namespace.collection(), "hint" => index.name() }, "verbosity" => "queryPlanner" };
        let explained = backend.run(namespace.database(), explain).await?;
        let arrays = nested(explained.doc(), "multiKeyPaths").unwrap_or(Doc::EMPTY);
        match pattern.fields().iter().find(|field| !arrays.array(&field.path).is_empty()) {
            None => Ok(()),
            Some(field) => Err(Error::new(
                Code::INVALID_OPTIONS,
                format!(
                    "{} holds or held an array in {namespace}, and a shard key is one value; \
                     mend those documents, then build the index {} again",
                    field.path,
                    index.name()
                ),
            )),
        }
    }

    fn sharded(&self) -> DocBuf {
        raw! { "collectionsharded" => self.namespace.as_str(), "ok" => 1.0 }
    }
}

/// One chunk for each shard, with equal shares of the hashes.
fn spread(change: &mut Change, collection: &Collection, others: Vec<HomeRecord>) {
    let mut record = collection.record.clone();
    record.homes.extend(others);
    let Bounds { min, max } = collection.bounds(&collection.pattern.full_range());
    let count = record.homes.len() as i128;
    let cut = |index: i128| {
        min.doc()
            .with(&collection.pattern.fields()[0].path, (i128::from(i64::MIN) + (index << 64) / count) as i64)
    };
    let bounds: Vec<DocBuf> = [min.clone()].into_iter().chain((1..count).map(cut)).chain([max]).collect();
    let ids = [collection.chunks.all()[0].id].into_iter().chain(std::iter::repeat_with(ObjectId::new));
    let mut shards: Vec<ShardId> = record.homes.iter().map(|home| home.shard).collect();
    shards.sort();
    for ((pair, id), shard) in bounds.windows(2).zip(ids).zip(shards) {
        change.put_chunk(&record, id, Bounds { min: pair[0].clone(), max: pair[1].clone() }, shard);
    }
    change.put_collection(record);
}

fn check_unique_indexes(indexes: &[DocBuf], pattern: &KeyPattern) -> Result<()> {
    let cause =
        indexes.iter().find_map(|index| unenforceable(index.doc(), pattern, !index.doc().has("collation")));
    cause.map_or(Ok(()), |cause| Err(Error::new(Code::INVALID_OPTIONS, cause)))
}

fn has_key_index(indexes: &[DocBuf], pattern: &KeyPattern, is_unique: bool) -> bool {
    let makes_unique = |index: Doc| {
        let is_exact = index.doc("key").is_some_and(|key| key.iter().count() == pattern.fields().len());
        is_exact && (index.flag("unique") || index.str("name") == Some("_id_"))
    };
    indexes
        .iter()
        .map(DocBuf::doc)
        .any(|index| is_key_index(index, pattern) && (!is_unique || makes_unique(index)))
}

/// The first document of that name, at any depth: the shape of a plan differs between versions.
fn nested<'a>(doc: Doc<'a>, name: &str) -> Option<Doc<'a>> {
    doc.doc(name).or_else(|| doc.values().filter_map(Value::as_doc).find_map(|inner| nested(inner, name)))
}
