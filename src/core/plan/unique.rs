//! The commands by which another shard's unique indexes judge a document.
//!
//! A *probe* inserts a document's copy on a shard that doesn't own it, in a transaction that never commits. So
//! mongod itself applies collations, arrays and partial filters, and words the error.

use bson::oid::ObjectId;

use super::key_change::{is_replacement, root, spares};
use super::planner::and;
use super::watch::relocation::{marked, marking};
use crate::core::error::{Code, Error, Result, succeeded};
use crate::core::key::collates;
use crate::core::routing::index::paths_of;
use crate::core::routing::{Collection, ShardId};
use crate::core::wire::{Builder, Doc, DocBuf, List, Sequence, Value, batches, kind};

const PROBE_BYTES_MAX: usize = 2 << 20;
const PROBE_DOCUMENTS_MAX: usize = 1000;
const TEXTS_MAX: usize = 1000;

/// Some documents, as one shard is to judge them.
pub struct Probe<'a> {
    collection: &'a Collection,
    originals: &'a [Doc<'a>],
    copies: Vec<DocBuf>,
    /// The copies have the documents' own `_id`s, and so can collide by those too.
    has_ids: bool,
}

/// The first of some documents that collides, by its position, and the shard's error.
pub type Collision = Option<(usize, Error)>;

pub fn paths(collection: &Collection) -> impl Iterator<Item = &str> {
    collection.record.global_indexes.iter().flat_map(|index| paths_of(index.doc()))
}

/// Whether an update can change what a document has at these paths.
pub fn may_write(update: Value, paths: &[&str]) -> bool {
    if let Some(stages) = update.as_array() {
        return !spares(stages, &Vec::from_iter(paths.iter().map(|path| root(path.as_bytes()))));
    }
    let update = update.as_doc().unwrap_or(Doc::EMPTY);
    let mut named = update.iter().flat_map(|operator| {
        operator.value.as_doc().unwrap_or(Doc::EMPTY).iter().flat_map(move |change| {
            [change.name].into_iter().chain(change.value.as_text().filter(|_| operator.name == b"$rename"))
        })
    });
    is_replacement(update) || named.any(|name| paths.iter().any(|path| may_overlap(name, path.as_bytes())))
}

/// Writing past an array's end adds elements that lack every field, so a position overlaps whatever follows.
fn may_overlap(a: &[u8], b: &[u8]) -> bool {
    let is_position = |name: &[u8]| name.starts_with(b"$") || name.iter().all(u8::is_ascii_digit);
    let mut pairs = a.split(|&byte| byte == b'.').zip(b.split(|&byte| byte == b'.'));
    pairs.find(|(a, b)| a != b || is_position(a)).is_none_or(|(a, b)| is_position(a) || is_position(b))
}

/// Whether the global indexes are sure to have two versions of a document in the same places.
pub fn are_indexed_alike(collection: &Collection, a: Doc, b: Doc) -> bool {
    paths(collection).map(|path| root(path.as_bytes())).all(|root| a.get(root) == b.get(root))
}

impl<'a> Probe<'a> {
    /// Each comes with the position of its first document.
    pub fn all(
        collection: &'a Collection,
        documents: &'a [Doc<'a>],
        has_ids: bool,
    ) -> Vec<(usize, Probe<'a>)> {
        let copy = |original: &Doc| match has_ids && original.has("_id") {
            true => original.to_buf(),
            false => {
                let fields = original.iter().filter(|field| field.name != b"_id");
                Builder::new()
                    .put("_id", raw! { "shardgateProbe" => ObjectId::new() })
                    .extend(fields)
                    .finish()
            }
        };
        let parts = documents.chunks(PROBE_DOCUMENTS_MAX);
        let (parts, mut next) =
            (parts.flat_map(|part| batches(part, PROBE_BYTES_MAX, |own| own.bytes().len())), 0);
        let probe = |originals: &'a [Doc<'a>]| {
            let (first, copies) = (next, originals.iter().map(copy).collect());
            next += originals.len();
            (first, Probe { collection, originals, copies, has_ids })
        };
        parts.map(probe).collect()
    }

    pub fn original(&self, at: usize) -> Doc<'a> {
        self.originals[at]
    }

    /// The `delete` that takes a shard's orphans out of the way, since an orphan is no duplicate. `obstacles`
    /// are filters for more of them.
    pub fn clearing(&self, shard: ShardId, obstacles: &[DocBuf]) -> Result<Option<DocBuf>> {
        let collection = self.collection;
        if !collection.is_orphaned_on(shard) {
            return Ok(None);
        }
        let delete = |filter: DocBuf, collation: Option<Doc>| {
            let is_owned = collection.ownership(shard, collection.is_simple(collation))?;
            let is_orphan = raw! { "$expr" => raw! { "$not" => list![is_owned] } };
            Ok(raw! { "q" => and(filter.doc(), is_orphan.doc()), "limit" => 0, "collation" => collation })
        };
        let of_index = |index: &DocBuf| {
            let values = |path: &str| self.originals.iter().flat_map(|own| values_at(*own, path)).collect();
            delete(holders(index.doc(), values), Some(collation_of(index.doc()).doc()))
        };
        let simple = collation_of(Doc::EMPTY);
        let others = obstacles.iter().map(|filter| delete(filter.clone(), Some(simple.doc())));
        let of_ids = self.has_ids.then(|| delete(self.by_ids(), None));
        let deletes = collection.record.global_indexes.iter().map(of_index).chain(of_ids).chain(others);
        let deletes = deletes.collect::<Result<List>>()?;
        Ok(Some(raw! { "delete" => collection.namespace().collection(), "deletes" => deletes }))
    }

    /// A probe has the key of another shard, so in an index that isn't global only an orphan can collide with it.
    /// Gives true if `error` is about such an orphan, which is then among the `obstacles` for another try.
    pub fn note_obstacle(&self, shard: ShardId, error: &Error, obstacles: &mut Vec<DocBuf>) -> bool {
        let error = error.to_reply();
        let index = raw! { "key" => error.doc().get("keyPattern") };
        let found = suspects(index.doc(), error.doc(), &[]);
        let filter = found.doc().doc("filter").unwrap_or(Doc::EMPTY).to_buf();
        let is_new = !is_of_id(error.doc())
            && self.collection.is_orphaned_on(shard)
            && indexes_of(self.collection, error.doc()).next().is_none()
            && !obstacles.contains(&filter);
        obstacles.extend(is_new.then_some(filter));
        is_new
    }

    /// The `insert`. If it `aborts`, it ends with a sure duplicate, which saves a command to abort the transaction.
    pub fn insertion(&self, aborts: bool) -> (DocBuf, Sequence) {
        let last =
            self.copies.first().filter(|_| aborts).map(|first| raw! { "_id" => first.doc().get("_id") });
        (self.write("insert"), Sequence::new("documents", self.copies.iter().chain(&last).map(DocBuf::doc)))
    }

    /// The `insert` for a transaction that is to commit, which change streams pass over.
    pub fn hidden_insertion(&self) -> (DocBuf, Sequence) {
        let copies = Vec::from_iter(self.copies.iter().map(|copy| marked(copy.doc())));
        (self.write("insert"), Sequence::new("documents", copies.iter().map(DocBuf::doc)))
    }

    /// The commands that undo that insertion, which change streams pass over too.
    pub fn removal(&self) -> [DocBuf; 2] {
        let first = self.copies[0].doc().get("_id").unwrap_or(Value::NULL);
        let delete = raw! { "q" => self.by_ids(), "limit" => 0 };
        [
            self.write("update").doc().with("updates", list![marking(first, self.copies.len())]),
            raw! { "delete" => self.collection.namespace().collection(), "deletes" => list![delete] },
        ]
    }

    fn write(&self, name: &str) -> DocBuf {
        raw! { name => self.collection.namespace().collection(), "bypassDocumentValidation" => true }
    }

    fn by_ids(&self) -> DocBuf {
        let ids: List = self.copies.iter().map(|copy| copy.doc().get("_id")).collect();
        raw! { "_id" => raw! { "$in" => ids } }
    }

    /// Reads the reply to the insertion.
    pub fn collision(&self, reply: DocBuf) -> Result<Collision> {
        let reply = succeeded(reply)?;
        let Some(error) = reply.doc().array("writeErrors").docs().next() else { return Ok(None) };
        let failure = Error::from_shard(error.to_buf());
        let at = failure.statement().filter(|_| failure.is(Code::DUPLICATE_KEY)).ok_or(failure)?;
        Ok((at < self.copies.len())
            .then(|| (at, Error::from_shard(error.with("codeName", Code::DUPLICATE_KEY.1)))))
    }
}

/// Whether it is a duplicate key error of the `_id` index.
pub fn is_of_id(error: Doc) -> bool {
    error.doc("keyValue").is_some_and(|key| key.iter().map(|field| field.name).eq([b"_id"]))
}

/// The global indexes that a duplicate key error may be about.
pub fn indexes_of<'a>(collection: &'a Collection, error: Doc<'a>) -> impl Iterator<Item = Doc<'a>> {
    let indexes = collection.record.global_indexes.iter().map(DocBuf::doc);
    let is_duplicate = error.int("code") == Some(Code::DUPLICATE_KEY.0.into());
    indexes.filter(move |index| is_duplicate && index.doc("key") == error.doc("keyPattern"))
}

/// The fields of a `find` for the documents that may have caused a duplicate key error. Under a collation the
/// error doesn't give the text, so it is looked for in `sources`.
pub fn suspects(index: Doc, error: Doc, sources: &[Doc]) -> DocBuf {
    fn add_texts<'a>(within: Doc<'a>, texts: &mut Vec<Value<'a>>) {
        for value in within.values().filter(|value| collates(*value)) {
            texts.extend((texts.len() < TEXTS_MAX).then_some(value));
            value.as_doc().or(value.as_array()).into_iter().for_each(|inner| add_texts(inner, texts));
        }
    }
    let values = |path: &str| {
        let mut values = Vec::new();
        match error.doc("keyValue").and_then(|key| key.get(path)).unwrap_or(Value::NULL) {
            value if index.has("collation") && collates(value) => {
                sources.iter().for_each(|source| add_texts(*source, &mut values));
            }
            // That is how an index has an empty array.
            value if value.kind == kind::UNDEFINED => {
                values.push(Value { kind: kind::ARRAY, bytes: Doc::EMPTY.bytes() });
            }
            value => values.push(value),
        }
        values
    };
    raw! { "filter" => holders(index, values), "collation" => collation_of(index) }
}

fn collation_of(index: Doc) -> DocBuf {
    index.doc("collation").map_or_else(|| raw! { "locale" => "simple" }, Doc::to_buf)
}

/// A filter for at least those documents that the index has under these values.
fn holders<'a>(index: Doc, values: impl Fn(&str) -> Vec<Value<'a>>) -> DocBuf {
    let fields =
        index.doc("key").unwrap_or(Doc::EMPTY).iter().filter_map(|field| str::from_utf8(field.name).ok());
    let mut conditions: List = fields.map(|path| any_of(path, values(path))).collect();
    conditions.extend(index.doc("partialFilterExpression").filter(|filter| !filter.is_empty()));
    raw! { "$and" => conditions }
}

/// `$in` would take a regular expression for a pattern, and refuse some documents.
fn any_of(path: &str, values: Vec<Value>) -> DocBuf {
    let comparable = values.into_iter().filter(|value| value.kind != kind::UNDEFINED);
    let tests: List = comparable.map(|value| raw! { path => raw! { "$eq" => value } }).collect();
    if tests.is_empty() {
        raw! { path => raw! { "$in" => tests } }
    } else {
        raw! { "$or" => tests }
    }
}

/// At least the values under which an index on `path` has the document.
fn values_at<'a>(document: Doc<'a>, path: &str) -> Vec<Value<'a>> {
    let mut reached = vec![Value { kind: kind::DOCUMENT, bytes: document.bytes() }];
    for name in path.split('.') {
        let field =
            |parent: Option<Doc<'a>>| parent.and_then(|parent| parent.get(name)).unwrap_or(Value::NULL);
        let step = |value: Value<'a>| {
            let within = value.as_array().into_iter().flat_map(Doc::values).map(|item| field(item.as_doc()));
            within.chain([field(value.as_doc().or(value.as_array()))])
        };
        reached = reached.into_iter().flat_map(step).collect();
    }
    let items = |value: Value<'a>| value.as_array().into_iter().flat_map(Doc::values).chain([value]);
    reached.into_iter().flat_map(items).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_overlap_unless_they_part_at_plain_names() {
        for (written, overlaps) in
            [("a", true), ("a.b.c", true), ("a.c", false), ("ab", false), ("a.$.c", true), ("a.7", true)]
        {
            assert_eq!(may_overlap(written.as_bytes(), b"a.b"), overlaps, "{written}");
        }
    }

    #[test]
    fn the_values_at_a_path_include_those_within_arrays() {
        let document =
            raw! { "a" => list![raw! { "b" => list![1, 2] }, raw! { "b" => 3 }, raw! { "c" => 4 }] };
        let values = values_at(document.doc(), "a.b");
        assert_eq!(Vec::from_iter(values.iter().filter_map(|value| value.as_int())), [1, 2, 3]);
        assert!(values.contains(&Value::NULL));
    }
}
