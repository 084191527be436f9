//! A collection as one shard has it: its options, its indexes, and scans by the shard key.

use bson::Uuid;
use futures_util::future::try_join_all;

use crate::backend::{Backend, majority};
use crate::error::{Code, Error, Result};
use crate::fence::Fence;
use crate::key::{Key, KeyPattern, KeyRange};
use crate::routing::index::is_key_index;
use crate::routing::records::ViewRecord;
use crate::routing::{Collection, Namespace, ShardId};
use crate::wire::{Builder, Doc, DocBuf, List, Value, ValueBuf};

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
    backend.read(namespace.database(), raw! { "listIndexes" => namespace.collection() }).await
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

/// Gives `target` the collection with the options and indexes that it has on `source`, and gives
/// its UUID there. A shard that isn't a home of it yet must not have documents under its name.
pub async fn replicate(
    source: &Backend,
    target: &Backend,
    namespace: &Namespace,
    is_home: bool,
) -> Result<Uuid> {
    let model = Listed::existing(source, namespace).await?;
    let in_the_way = |cause: &str| {
        let message = format!(
            "the shard {} already has a collection {namespace} {cause}; drop or rename it there",
            target.name
        );
        Err(Error::new(Code::NAMESPACE_EXISTS, message))
    };
    let sorted = |options: Doc| {
        let mut fields: Vec<_> =
            options.iter().map(|field| (field.name.to_vec(), field.value.to_buf())).collect();
        fields.sort();
        fields
    };
    match Listed::read(target, namespace).await? {
        Some(_) if is_home => {}
        Some(_) if !is_empty(target, namespace).await? => {
            return in_the_way("with documents that didn't come through a proxy");
        }
        Some(found) if sorted(found.options()) != sorted(model.options()) => {
            return in_the_way("with other options");
        }
        Some(_) => {}
        None => {
            let mut create = Builder::new();
            create
                .put("create", namespace.collection())
                .extend(model.options())
                .put("writeConcern", majority());
            target.run(namespace.database(), create.finish()).await?;
        }
    }
    let uuid = Listed::existing(target, namespace).await?.uuid()?;
    let mut present = indexes(target, namespace).await?;
    let wanted = indexes(source, namespace).await?;
    // A collection that a failed job left there has missed the changes since: an old TTL index would
    // delete what is moved in.
    let is_stale = |index: &mut DocBuf| {
        !is_home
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

/// An index by which ranges of the shard key can be scanned.
pub struct KeyIndex {
    namespace: Namespace,
    pattern: KeyPattern,
    index: DocBuf,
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
    pub async fn on(fence: &Fence, collection: &Collection, shard: ShardId) -> Result<KeyIndex> {
        let (namespace, pattern) = (collection.namespace(), &collection.pattern);
        let backend = fence.backend(shard)?;
        let existing = indexes(&backend, namespace).await?;
        if let Some(index) = KeyIndex::among(&existing, namespace, pattern) {
            return Ok(index);
        }
        tracing::info!(%namespace, "building the shard key's index again");
        let spec = KeyIndex::spec(pattern, false, &existing);
        let builds = collection.record.homes.iter().map(async |home| {
            create_indexes(&*fence.backend(home.shard)?, namespace, home.uuid, list![&spec]).await
        });
        try_join_all(builds).await?;
        Ok(KeyIndex { namespace: namespace.clone(), pattern: pattern.clone(), index: spec })
    }

    pub fn name(&self) -> &str {
        self.index.doc().str("name").unwrap_or_default()
    }

    /// Starts the `find`s that together read a range, in key order. mongod's scan always leaves out
    /// its upper bound, so the last range needs a second one for the key that is all MaxKey.
    pub fn scans(&self, range: &KeyRange, uuid: Uuid) -> Vec<Builder> {
        let mut scans = vec![self.scan(range, uuid)];
        if range.is_last() && !self.pattern.fields().iter().any(|field| field.hashed) {
            scans.push(self.find(uuid).put("filter", self.pattern.bound_doc(&range.max)).clone());
        }
        scans
    }

    fn scan(&self, range: &KeyRange, uuid: Uuid) -> Builder {
        let max = (!range.is_last()).then(|| self.bound(&range.max));
        self.find(uuid).put("min", self.bound(&range.min)).put("max", max).clone()
    }

    /// The UUID keeps it off a successor of the same name.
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

    /// The key that has about half of a range's documents before it.
    pub async fn median(&self, backend: &Backend, range: &KeyRange, uuid: Uuid) -> Result<Key> {
        let scan = || self.scan(range, uuid).put("returnKey", true).clone();
        let mut cursor = backend.open(self.namespace.database(), scan().finish()).await?;
        let mut count = 0;
        while let Some(batch) = cursor.next(Doc::EMPTY).await? {
            count += batch.len() as i64;
        }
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
                let bound =
                    Builder::new().extend(entry.doc().iter().take(self.pattern.fields().len())).finish();
                keys.push(self.pattern.parse_bound(bound.doc()).map_err(Error::internal)?);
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

pub fn with_ids(ids: &[ValueBuf]) -> DocBuf {
    raw! { "_id" => raw! { "$in" => ids.iter().collect::<List>() } }
}

/// For a message, which can't name them all.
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
