//! A collection as one shard has it: its options and its indexes.

use std::collections::BTreeMap;

use bson::Uuid;

use crate::cluster::backend::Backend;
use crate::core::command::majority;
use crate::core::error::{Code, Error, Result};
use crate::core::key::{Key, KeyPattern};
use crate::core::routing::index::without_simple_collation;
use crate::core::routing::records::ViewRecord;
use crate::core::routing::{Namespace, is_scratch};
use crate::core::wire::{Builder, Doc, DocBuf, List, Value, ValueBuf, batches};

const BATCH_ID_BYTES_MAX: usize = 1024 * 1024;
const SIZE_FIELD: &str = "_shardgateBytes";

/// What `listCollections` says of one name.
pub struct Listed(DocBuf);

impl Listed {
    pub async fn read(backend: &Backend, namespace: &Namespace) -> Result<Option<Listed>> {
        let command = raw! { "listCollections" => 1, "filter" => raw! { "name" => namespace.collection() } };
        Ok(backend.read(namespace.database(), command).await?.pop().map(Listed))
    }

    pub async fn existing(backend: &Backend, namespace: &Namespace) -> Result<Listed> {
        let gone = || {
            Error::new(
                Code::NAMESPACE_NOT_FOUND,
                format!("{namespace} has been dropped on the shard {}", backend.name),
            )
        };
        Listed::read(backend, namespace).await?.ok_or_else(gone)
    }

    /// Everything in a database, views included.
    pub async fn all(backend: &Backend, database: &str) -> Result<Vec<Listed>> {
        Ok(backend.read(database, raw! { "listCollections" => 1 }).await?.into_iter().map(Listed).collect())
    }

    pub fn entry(&self) -> Doc<'_> {
        self.0.doc()
    }

    pub fn name(&self) -> &str {
        self.0.doc().str("name").unwrap_or_default()
    }

    /// Whether it holds documents that a client put there.
    pub fn is_data(&self) -> bool {
        let name = self.name();
        let is_own = name.starts_with("system.buckets.") || is_scratch(name);
        self.kind() != "view" && !is_own && !["system.views", "system.profile"].contains(&name)
    }

    /// Why its documents can't go to another shard, as what it is.
    pub fn immovability(&self) -> Option<&'static str> {
        Some(match self.kind() {
            "view" => "a view, which has no documents of its own",
            "timeseries" => "a time-series collection, which can't be written in a transaction",
            _ if self.options().flag("capped") => "capped, which can't be written in a transaction",
            _ if self.options().has("clusteredIndex") => "clustered, and has no index to scan chunks by",
            _ if self.options().has("encryptedFields") || self.name().starts_with("enxcol_.") => {
                "encrypted, with state in other collections"
            }
            _ if self.name().starts_with("system.") => "a collection of mongod's own",
            _ => return None,
        })
    }

    pub fn kind(&self) -> &str {
        self.0.doc().str("type").unwrap_or_default()
    }

    pub fn options(&self) -> Doc<'_> {
        self.0.doc().doc("options").unwrap_or(Doc::EMPTY)
    }

    pub fn uuid(&self) -> Result<Uuid> {
        let uuid = self.0.doc().doc("info").and_then(|info| info.get("uuid")?.as_uuid());
        uuid.ok_or_else(|| {
            Error::new(
                Code::NOT_SUPPORTED_ON_VIEW,
                format!("{:?} is not a collection", self.0.doc().get("name")),
            )
        })
    }
}

pub async fn indexes(backend: &Backend, namespace: &Namespace) -> Result<Vec<DocBuf>> {
    let listed = backend.read(namespace.database(), raw! { "listIndexes" => namespace.collection() }).await?;
    Ok(listed.into_iter().map(without_simple_collation).collect())
}

pub async fn views(backend: &Backend, database: &str) -> Result<Vec<ViewRecord>> {
    let listed = backend
        .read(database, raw! { "listCollections" => 1, "filter" => raw! { "type" => "view" } })
        .await?;
    let record = |view: &DocBuf| {
        Some(ViewRecord {
            name: view.doc().str("name")?.to_owned(),
            options: view.doc().doc("options")?.to_buf(),
        })
    };
    Ok(listed.iter().filter_map(record).collect())
}

pub async fn is_empty(backend: &Backend, namespace: &Namespace) -> Result<bool> {
    let find = raw! { "find" => namespace.collection(), "limit" => 1, "projection" => raw! { "_id" => 1 } };
    Ok(backend.read(namespace.database(), find).await?.is_empty())
}

/// Gives `target` the collection with the options and indexes that it has on `source`, and gives its UUID
/// there. A shard that has no copy of the collection yet must not have documents under its name.
pub async fn replicate(
    source: &Backend,
    target: &Backend,
    namespace: &Namespace,
    has_listed_copy: bool,
) -> Result<Uuid> {
    let model = Listed::existing(source, namespace).await?;
    let in_the_way = |cause: &str| {
        let message = format!("the shard {} already has a collection {namespace} {cause}", target.name);
        Err(Error::new(Code::NAMESPACE_EXISTS, message))
    };
    let sorted = |options: Doc| {
        let mut fields: Vec<_> =
            options.iter().map(|field| (field.name.to_vec(), field.value.to_buf())).collect();
        fields.sort();
        fields
    };
    match Listed::read(target, namespace).await? {
        Some(_) if has_listed_copy => {}
        Some(_) if !is_empty(target, namespace).await? => {
            return in_the_way(
                "with documents that didn't come through a proxy; `shardgate check --repair` puts them where they belong",
            );
        }
        Some(found) if sorted(found.options()) != sorted(model.options()) => {
            return in_the_way("with other options; it is empty, so drop it there");
        }
        Some(_) => {}
        None => create(target, namespace, model.options()).await?,
    }
    let uuid = Listed::existing(target, namespace).await?.uuid()?;
    let mut present = indexes(target, namespace).await?;
    let wanted = indexes(source, namespace).await?;
    // A collection that a failed job left there has missed the changes since: an old TTL index would
    // delete what is moved in.
    let is_stale = |index: &mut DocBuf| {
        !has_listed_copy
            && index.doc().str("name") != Some("_id_")
            && !wanted.iter().any(|other| sorted(other.doc()) == sorted(index.doc()))
    };
    for stale in present.extract_if(.., is_stale).collect::<Vec<_>>() {
        let command = raw! { "dropIndexes" => namespace.collection(), "index" => stale.doc().get("name"), "collectionUUID" => uuid };
        target.run(namespace.database(), command.doc().with("writeConcern", majority())).await?;
    }
    let missing = wanted
        .iter()
        .filter(|index| !present.iter().any(|other| other.doc().get("name") == index.doc().get("name")));
    create_indexes(target, namespace, uuid, missing.map(|index| as_spec(index.doc())).collect()).await?;
    Ok(uuid)
}

pub async fn create(backend: &Backend, namespace: &Namespace, options: Doc<'_>) -> Result<()> {
    let mut create = Builder::new();
    create.put("create", namespace.collection()).extend(options).put("writeConcern", majority());
    backend.run(namespace.database(), create.finish()).await.map(drop)
}

/// A listed index without a collation is a simple one, whatever the collection's default.
pub fn as_spec(index: Doc) -> DocBuf {
    index.without(&["ns"]).put("collation", (!index.has("collation")).then(simple_collation)).finish()
}

pub async fn create_indexes(
    backend: &Backend,
    namespace: &Namespace,
    uuid: Uuid,
    indexes: List,
) -> Result<()> {
    if !indexes.is_empty() {
        let command = raw! {
            "createIndexes" => namespace.collection(), "indexes" => indexes, "collectionUUID" => uuid, "writeConcern" => majority(),
        };
        backend.run(namespace.database(), command).await?;
    }
    Ok(())
}

pub fn simple_collation() -> DocBuf {
    raw! { "locale" => "simple" }
}

/// A stored document's key. One without a valid key was written around the proxy, and stops the work.
pub fn key_of(pattern: &KeyPattern, document: Doc, backend: &Backend) -> Result<Key> {
    pattern.key_of(document).map_err(|error| {
        let id = document.get("_id").unwrap_or(Value::NULL);
        let message = format!(
            "the document with _id {id:?} on the shard {} has no valid shard key: {error}",
            backend.name
        );
        Error::new(Code::SHARD_KEY_NOT_FOUND, message)
    })
}

/// The keys of those documents with these `_id`s that a shard has, owned or not.
pub async fn keys_of(
    backend: &Backend,
    (namespace, uuid): (&Namespace, Option<Uuid>),
    pattern: &KeyPattern,
    ids: &[ValueBuf],
) -> Result<BTreeMap<ValueBuf, Key>> {
    let mut keys = BTreeMap::new();
    for ids in batches(ids, BATCH_ID_BYTES_MAX, |id| id.value().bytes.len() + 8) {
        let find = raw! {
            "find" => namespace.collection(), "filter" => with_ids(ids), "projection" => pattern.projection(),
            "collectionUUID" => uuid,
        };
        let found = backend.read(namespace.database(), find).await?;
        keys.extend(
            found.iter().filter_map(|found| Some((id_of(found)?, pattern.key_of(found.doc()).ok()?))),
        );
    }
    Ok(keys)
}

/// A projection of `_id`, the key, and the size that [`size_in`] gives.
pub fn key_with_size(pattern: &KeyPattern) -> DocBuf {
    pattern.projection().doc().with(SIZE_FIELD, raw! { "$bsonSize" => "$$ROOT" })
}

pub fn size_in(projected: &DocBuf) -> usize {
    projected.doc().int(SIZE_FIELD).unwrap_or(0) as usize
}

pub fn with_ids(ids: &[ValueBuf]) -> DocBuf {
    raw! { "_id" => raw! { "$in" => ids.iter().collect::<List>() } }
}

/// Names the first few `_id`s, since a message can't hold them all.
pub fn naming(ids: &[ValueBuf]) -> String {
    let named: Vec<String> = ids.iter().take(10).map(|id| format!("{:.200}", format!("{id:?}"))).collect();
    match ids.len() - named.len() {
        0 => format!("_id {}", named.join(", ")),
        more => format!("_id {} and {more} more", named.join(", ")),
    }
}

pub fn id_of(document: &DocBuf) -> Option<ValueBuf> {
    document.doc().get("_id").map(|id| id.to_buf())
}

/// For each TTL index among `indexes`, a filter for what it would delete on this shard now.
pub async fn expired_on(shard: &Backend, indexes: &[DocBuf]) -> Result<List> {
    let hello = shard.run("admin", raw! { "hello" => 1 }).await?;
    let now = hello.doc().get("localTime").and_then(|now| now.as_millis()).unwrap_or_default();
    let filter = |index: Doc| {
        let life = (index.get("expireAfterSeconds")?.as_f64()? * 1000.0) as i64;
        let limit = raw! { "$lte" => bson::DateTime::from_millis(now.saturating_sub(life)) };
        let is_old = raw! { index.doc("key")?.first()?.name => limit };
        Some(raw! { "$and" => list![is_old, index.doc("partialFilterExpression")] })
    };
    Ok(indexes.iter().filter_map(|index| filter(index.doc())).collect())
}
