//! What a shard key needs of a collection, and the change of a key in place.

use futures_util::future::try_join_all;
use tokio::time::sleep;

use super::super::collections::{Listed, create_indexes, indexes, is_empty};
use super::super::key_index::{KeyIndex, check_unique_indexes};
use super::super::mover::announce;
use super::super::reshard::QUARANTINE_POLL;
use super::unique::Enforcement;
use super::{Script, ok};
use crate::cluster::backend::Backend;
use crate::cluster::fence::Awaited;
use crate::core::error::{Code, Error, Result};
use crate::core::key::{Key, KeyPattern};
use crate::core::routing::index::is_key_index;
use crate::core::routing::records::{Bounds, CollectionRecord};
use crate::core::routing::{Change, Collection, Marks, Namespace, ShardSet, zones};
use crate::core::wire::{Doc, DocBuf, Value};

pub const NO_KEY_INDEX: &str = "has no index for the shard key";

impl Script<'_> {
    /// `refineCollectionShardKey`. Every document keeps its owner.
    pub(super) async fn refine(&self, key: Doc<'_>) -> Result<()> {
        let (table, namespace) = (self.cluster.table(), self.namespace);
        let (collection, pattern) =
            (table.sharded(namespace)?, KeyPattern::parse(key).map_err(Error::internal)?);
        if collection.record.unsplittable {
            return Err(Error::new(Code::NOT_SHARDED, format!("{namespace} has been unsharded meanwhile")));
        }
        if collection.pattern == pattern {
            return self.finish(ok(), |_| Ok(())).await;
        }
        if !pattern.fields().starts_with(collection.pattern.fields()) {
            let cause = format!("{key:?} doesn't start with the present key {:?}", collection.pattern.doc());
            return Err(Error::new(
                Code::INVALID_OPTIONS,
                format!("{cause}; add fields at its end, or run reshardCollection"),
            ));
        }
        if table.group(collection).len() > 1 {
            let cure = "take it out of its group with setColocation, refine each member's key, and have them join again";
            return Err(Error::new(Code::ILLEGAL_OPERATION, format!("{namespace} is co-located; {cure}")));
        }
        let enforcement = self.block_for_key(collection, &pattern, collection.record.unique, None).await?;
        self.finish(ok(), |change| {
            extend_bounds(change, change.table.sharded(namespace)?, &pattern, &enforcement)
        })
        .await
    }

    /// Checks that every shard is fit for the key, and keeps the collection in a critical section until the
    /// job ends.
    pub(super) async fn block_for_key(
        &self,
        collection: &Collection,
        pattern: &KeyPattern,
        is_unique: bool,
        unique_ids: Option<bool>,
    ) -> Result<Enforcement> {
        // Release the last try's critical section, since that try may have failed on a shard that is down.
        if self.is_started() {
            self.release().await?;
        }
        let (namespace, shard_copies) = (self.namespace, collection.shards_with_copy());
        let backends =
            shard_copies.iter().map(|shard| self.cluster.backend(shard)).collect::<Result<Vec<_>>>()?;
        let existing = indexes(&backends[0], namespace).await?;
        check_unique_indexes(&existing, pattern)?;
        let are_empty = try_join_all(backends.iter().map(|backend| is_empty(backend, namespace))).await?;
        if !are_empty.contains(&false) {
            for (shard, backend) in shard_copies.iter().zip(&backends) {
                add_key_index(backend, namespace, collection.uuid_on(shard)?, pattern, is_unique).await?;
            }
        }
        let check = || {
            try_join_all(backends.iter().map(|backend| check_indexes(backend, namespace, pattern, is_unique)))
        };
        check().await?;
        self.global_under(collection, pattern).await?;
        // A late write could change a field that is about to be part of the key.
        self.freeze_without_quarantine(&shard_copies).await?;
        announce(self.leader, namespace, self.signals, "rekey").await;
        check().await?;
        let global = self.global_under(collection, pattern).await?;
        self.enforcement_under(collection, &global, pattern, self.unique_ids(collection, unique_ids)).await
    }

    /// Puts the collection in a critical section, at a time when no late write can reach these shards.
    pub(super) async fn freeze_without_quarantine(&self, shards: &ShardSet) -> Result<()> {
        let scope = std::slice::from_ref(self.namespace);
        let is_quarantined =
            async || try_join_all(shards.iter().map(|shard| self.cluster.fence.is_quarantined(shard))).await;
        self.freeze(scope, shards, Awaited::Writes).await?;
        while is_quarantined().await?.contains(&true) {
            self.release().await?;
            while is_quarantined().await?.contains(&true) {
                sleep(QUARANTINE_POLL).await;
                // Only a barrier checks again on a proxy whose lease was revoked.
                self.drain(scope, shards, Awaited::Writes).await?;
            }
            self.freeze(scope, shards, Awaited::Writes).await?;
        }
        Ok(())
    }
}

/// Gives every bound the new fields, with the least values that they can have.
fn extend_bounds(
    change: &mut Change,
    collection: &Collection,
    pattern: &KeyPattern,
    enforcement: &Enforcement,
) -> Result<()> {
    let extend = |key: &Key| {
        let key = pattern.parse_prefix(collection.pattern.bound_doc(key).doc()).map_err(Error::internal)?;
        Ok::<_, Error>(pattern.bound_doc(&key))
    };
    let mut record = enforcement
        .apply(change, CollectionRecord { key: pattern.doc().to_buf(), ..collection.record.clone() });
    for (orphaned, known) in record.orphaned.iter_mut().zip(&collection.orphaned) {
        orphaned.bounds = Bounds { min: extend(&known.range.min)?, max: extend(&known.range.max)? };
    }
    for chunk in collection.chunks.all() {
        let bounds = Bounds { min: extend(&chunk.range.min)?, max: extend(&chunk.range.max)? };
        change.put_chunk(&record, chunk.id, bounds, chunk.shard, Marks { is_jumbo: false, ..chunk.marks });
    }
    let zones = change.table.zones_of(&record.namespace).map(|zone| zones::completed(zone, pattern));
    change.put_zones(&record.namespace, zones.collect::<Result<_>>()?);
    let details = raw! { "oldKey" => collection.pattern.doc(), "newKey" => pattern.doc() };
    change.log("refineCollectionShardKey.end", record.namespace.as_str(), details);
    change.put_collection(record);
    Ok(())
}

/// Refuses what `shardCollection` would, and changes nothing.
pub async fn check_keyable(
    backend: &Backend,
    namespace: &Namespace,
    pattern: &KeyPattern,
    is_unique: bool,
) -> Result<()> {
    let Some(listed) = Listed::read(backend, namespace).await? else { return Ok(()) };
    if let Some(what) = listed.immovability() {
        let code = if listed.kind() == "view" { Code::NOT_SUPPORTED_ON_VIEW } else { Code::INVALID_OPTIONS };
        return Err(Error::new(code, format!("{namespace} can't be sharded: it is {what}")));
    }
    match is_empty(backend, namespace).await? {
        true => check_unique_indexes(&indexes(backend, namespace).await?, pattern),
        false => check_indexes(backend, namespace, pattern, is_unique).await,
    }
}

/// Creates the shard key's index unless it exists. Use this only on an empty collection, where it is quick.
pub async fn add_key_index(
    backend: &Backend,
    namespace: &Namespace,
    uuid: bson::Uuid,
    pattern: &KeyPattern,
    is_unique: bool,
) -> Result<()> {
    let existing = indexes(backend, namespace).await?;
    if has_key_index(&existing, pattern, is_unique) {
        return Ok(());
    }
    create_indexes(backend, namespace, uuid, list![KeyIndex::spec(pattern, is_unique, &existing)]).await
}

pub async fn check_indexes(
    backend: &Backend,
    namespace: &Namespace,
    pattern: &KeyPattern,
    is_unique: bool,
) -> Result<()> {
    let existing = indexes(backend, namespace).await?;
    check_unique_indexes(&existing, pattern)?;
    let index = KeyIndex::among(&existing, namespace, pattern)
        .filter(|_| has_key_index(&existing, pattern, is_unique));
    let Some(index) = index else {
        let kind = if is_unique { "a unique index on" } else { "an index that starts with" };
        let cure =
            format!("create {kind} {:?}, with simple collation, and not sparse or partial", pattern.doc());
        return Err(Error::new(Code::INVALID_OPTIONS, format!("{namespace} {NO_KEY_INDEX}; {cure}")));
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
