//! `$merge` into a sharded collection: which shard gets each document, and in what form.
//!
//! Each shard runs the `$merge` itself, on the documents whose match it owns or whose key it owns.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use bson::oid::ObjectId;

use super::flow::documents;
use super::stage::{self, pipeline, root};
use crate::core::error::{Code, Error, Result};
use crate::core::key::{Key, collates};
use crate::core::plan::key_change::KeyChange;
use crate::core::plan::place;
use crate::core::routing::{Collection, ShardId};
use crate::core::wire::{Builder, Doc, DocBuf, Element, List, Value, kind};

/// The text by which we recognize a shard's error when the guard stops a key from leaving it.
const LEAVES: &str = "the shard key would leave its shard";

pub struct MergeInto {
    pub collection: Arc<Collection>,
    pub spec: DocBuf,
    /// `writeConcern` and `bypassDocumentValidation`.
    pub options: DocBuf,
}

/// Documents that one shard merges in one command.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Delivery {
    /// Documents with the same `_id` keep their order by going in later rounds.
    pub round: usize,
    pub shard: ShardId,
    /// The documents' own keys belong to this shard, so they may be inserted.
    may_insert: bool,
    /// The resulting key may be known only on the shard, so the command carries a guard on it.
    is_guarded: bool,
}

/// What the shards hold of one `_id`.
#[derive(Default)]
struct Known {
    /// The shard that owns the document, and the document's key fields.
    owned: Option<(ShardId, DocBuf)>,
    /// The shards that have an orphan with this `_id`.
    orphaned: Vec<ShardId>,
    last: Option<Delivery>,
}

impl MergeInto {
    /// Whether a document's match can be on any shard, and must be searched for by `_id`. Under a
    /// collation it can even if the key is the `_id`.
    pub fn needs_search(&self) -> bool {
        let on = self.on();
        let is_on =
            |path: &str| on.iter().any(|field| *field == path || path.starts_with(&format!("{field}.")));
        (on == ["_id"] && !self.is_simple())
            || !self.collection.pattern.fields().iter().all(|field| is_on(&field.path))
    }

    /// An `aggregate` whose one document has `classes`: the `_id`s that its collation takes for equal.
    /// `None` if no collation can matter.
    pub fn comparison<'d>(&self, compared: impl Iterator<Item = Doc<'d>>) -> Option<DocBuf> {
        let collation = self.collection.record.default_collation.as_ref().filter(|_| !self.is_simple())?;
        let ids: List =
            compared.filter_map(id_of).filter(|&id| collates(id)).map(|id| raw! { "_id" => id }).collect();
        let stages = list![
            documents(&ids),
            raw! { "$group" => raw! { "_id" => "$_id", "class" => raw! { "$push" => "$_id" } } },
            raw! { "$group" => raw! { "_id" => Value::NULL, "classes" => raw! { "$push" => "$class" } } },
        ];
        (!ids.is_empty()).then(
            || raw! { "aggregate" => 1, "pipeline" => stages, "collation" => collation, "cursor" => raw! {} },
        )
    }

    /// A `find` for the keys of the documents that `rows` match.
    pub fn search(&self, rows: &[Doc]) -> DocBuf {
        let ids: List = rows.iter().filter_map(|row| id_of(*row)).collect();
        raw! {
            "find" => self.collection.namespace().collection(),
            "filter" => raw! { "_id" => raw! { "$in" => ids } },
            "projection" => self.collection.pattern.projection(),
        }
    }

    /// `found` is what the search gave, and `classes` what the comparison gave.
    /// Nothing is delivered if a key would change its shard.
    pub fn assign(
        &self,
        rows: &[Doc],
        found: &[(ShardId, DocBuf)],
        classes: Doc,
    ) -> Result<BTreeMap<Delivery, List>> {
        let mut spellings = BTreeMap::new();
        for class in classes.values().filter_map(Value::as_array) {
            spellings
                .extend(class.values().map(|id| (Key::of(id), Key::of(class.values().next().unwrap_or(id)))));
        }
        let identity = |id: Value| spellings.get(&Key::of(id)).cloned().unwrap_or_else(|| Key::of(id));
        let mut known: BTreeMap<Key, Known> = BTreeMap::new();
        for (shard, document) in found {
            let entry = known.entry(identity(document.doc().get("_id").unwrap_or(Value::NULL))).or_default();
            if place(&self.collection, document.doc())?.1 != *shard {
                entry.orphaned.push(*shard);
            } else if entry.owned.replace((*shard, document.clone())).is_some() {
                let message =
                    format!("several shards have a document like {document:?}; merge on the shard key");
                return Err(Error::new(Code::DUPLICATE_KEY, message));
            }
        }
        let needs_search = self.needs_search();
        let is_discarded = self.spec.doc().str("whenNotMatched") == Some("discard");
        let mut deliveries: BTreeMap<Delivery, List> = BTreeMap::new();
        for &row in rows {
            let row = self.prepared(row);
            self.check_key_decides(row.doc())?;
            let delivery = match id_of(row.doc()).filter(|_| needs_search) {
                Some(id) => match known.entry(identity(id)).or_default() {
                    Known { owned: None, .. } if is_discarded => None,
                    known => self.deliver(&row, known)?,
                },
                None => self.deliver(&row, &mut Known::default())?,
            };
            if let Some(delivery) = delivery {
                deliveries.entry(delivery).or_default().push(row);
            }
        }
        Ok(deliveries)
    }

    /// A command that merges no documents, and fails if the stage is invalid.
    pub fn trial(&self) -> DocBuf {
        self.aggregate(&List::new(), self.spec.clone())
    }

    pub fn command(&self, delivery: Delivery, rows: &List) -> Result<DocBuf> {
        let mut spec = self.spec.clone();
        if !delivery.may_insert && self.inserts() {
            spec = spec.doc().with("whenNotMatched", "discard");
        }
        if delivery.is_guarded {
            let overlay = raw! { "$replaceWith" => raw! { "$mergeObjects" => list!["$$ROOT", "$$new"] } };
            let mut stages = spec.doc().get("whenMatched").and_then(stage::stages).unwrap_or(vec![overlay]);
            stages.push(self.guard(delivery.shard)?);
            spec = spec.doc().with("whenMatched", pipeline(&stages));
        }
        Ok(self.aggregate(rows, spec))
    }

    /// Replaces the error of a failed key guard with one that names the cause and the cure.
    pub fn explained(&self, error: Error) -> Error {
        if error.to_string().contains(LEAVES) { self.leaving() } else { error }
    }

    fn aggregate(&self, rows: &List, spec: DocBuf) -> DocBuf {
        let stages = list![documents(rows), raw! { "$merge" => spec }];
        raw! { "aggregate" => 1, "pipeline" => stages }.doc().without(&[]).extend(self.options.doc()).finish()
    }

    /// Picks the delivery for one document. `None` if the document changes nothing.
    fn deliver(&self, row: &DocBuf, known: &mut Known) -> Result<Option<Delivery>> {
        let id = row.doc().get("_id").unwrap_or(Value::NULL);
        let own = place(&self.collection, row.doc()).map(|(_, shard)| shard);
        let shard = match &known.owned {
            Some((shard, _)) => *shard,
            None => own.clone()?,
        };
        if known.orphaned.contains(&shard) {
            let message = format!("a chunk that is moving has a document with the _id {id:?}");
            return Err(Error::new(Code::DUPLICATE_KEY, format!("{message}; merge again after the move")));
        }
        let result = match (&known.owned, self.when_matched()) {
            (None, _) | (_, "replace") => row.clone(),
            (Some((_, old)), "merge") => {
                row.doc().without(&[]).extend(missing_from(old.doc(), row.doc())).finish()
            }
            (Some((_, old)), _) => old.clone(),
        };
        if place(&self.collection, result.doc())?.1 != shard {
            return Err(self.leaving());
        }
        let (may_insert, is_guarded) = (own.is_ok_and(|own| own == shard), self.needs_guard(row.doc()));
        // mongod takes these two modes only with `insert`, so we answer for a match that lies elsewhere.
        match self.when_matched() {
            "keepExisting" if !may_insert => return Ok(None),
            "fail" if !may_insert => {
                let message = format!("$merge found a document with the _id {id:?}, and whenMatched is fail");
                return Err(Error::new(Code::DUPLICATE_KEY, message));
            }
            _ => {}
        }
        let mut delivery = Delivery { round: 0, shard, may_insert, is_guarded };
        if let Some(last) = known.last {
            delivery.round = last.round + usize::from(Delivery { round: last.round, ..delivery } != last);
        }
        if known.owned.is_some() || self.inserts() {
            (known.owned, known.last) = (Some((shard, result)), Some(delivery));
        }
        Ok(Some(delivery))
    }

    /// mongod matches and updates under the target's default collation, not under the pipeline's.
    fn is_simple(&self) -> bool {
        self.collection.is_simple(None)
    }

    /// Under a collation, text in a key can match a document on any shard.
    fn check_key_decides(&self, row: Doc) -> Result<()> {
        if self.is_simple()
            || self.needs_search()
            || !self.key_roots().filter_map(|root| row.get(root)).any(collates)
        {
            return Ok(());
        }
        let cause = format!(
            "$merge can't match a key that holds text under the default collation of {}",
            self.collection.namespace()
        );
        Err(Error::unsupported(format!("{cause}; leave out on, to merge by _id")))
    }

    fn needs_guard(&self, row: Doc) -> bool {
        let roots = || self.key_roots().filter(|&root| root != b"_id");
        match self.when_matched() {
            _ if roots().next().is_none() => false,
            "pipeline" => true,
            // mongod reads a dotted name as a path here.
            "merge" => {
                (roots().any(|root| row.has(root)) && !roots().all(|root| row.has(root)))
                    || row.iter().any(|field| field.name.contains(&b'.'))
            }
            _ => false,
        }
    }

    fn guard(&self, shard: ShardId) -> Result<DocBuf> {
        let stays = KeyChange::Pipeline.stays_on(&self.collection, shard, self.is_simple())?;
        let fail = raw! { "$toInt" => raw! { "$concat" => list![LEAVES, ": ", raw! { "$type" => "$_id" }] } };
        Ok(raw! { "$set" => raw! { "_id" => raw! { "$cond" => list![stays, "$_id", fail] } } })
    }

    fn leaving(&self) -> Error {
        let namespace = self.collection.namespace();
        let cause = format!("$merge would change a shard key in {namespace} so that it leaves its shard");
        Error::new(Code::INVALID_OPTIONS, format!("{cause}; keep the key, or $merge into another collection"))
    }

    pub fn prepared(&self, row: Doc) -> DocBuf {
        let mut fields: Vec<Element> = row.iter().collect();
        if self.when_matched() == "merge" && self.needs_guard(row) {
            // `$mergeObjects` then adds fields in the order in which mongod's own mode does.
            fields.sort_by_key(|field| field.name);
        }
        // The key may hold the `_id`, so it can't be left to the shard.
        let id = (!row.has("_id") && self.on().contains(&"_id")).then(ObjectId::new);
        Builder::new().put("_id", id).extend(fields).finish()
    }

    /// The fields to match on. mongod wants a unique index on them, so without a global index they are `_id` or
    /// include the whole key.
    pub(super) fn on(&self) -> Vec<&str> {
        let Some(on) = self.spec.doc().get("on") else { return vec!["_id"] };
        on.as_str()
            .into_iter()
            .chain(self.spec.doc().array("on").values().filter_map(Value::as_str))
            .collect()
    }

    pub(super) fn when_matched(&self) -> &str {
        self.spec.doc().get("whenMatched").map_or("merge", |mode| mode.as_str().unwrap_or("pipeline"))
    }

    pub(super) fn inserts(&self) -> bool {
        self.spec.doc().str("whenNotMatched").is_none_or(|mode| mode == "insert")
    }

    fn key_roots(&self) -> impl Iterator<Item = &[u8]> {
        self.collection.pattern.fields().iter().map(|field| root(field.path.as_bytes()))
    }
}

/// The document's `_id`, unless it is of a type that no stored `_id` can have.
fn id_of(row: Doc<'_>) -> Option<Value<'_>> {
    row.get("_id").filter(|id| !matches!(id.kind, kind::ARRAY | kind::REGEX | kind::UNDEFINED))
}

fn missing_from<'a>(old: Doc<'a>, new: Doc<'a>) -> impl Iterator<Item = Element<'a>> {
    old.iter().filter(move |field| !new.has(field.name))
}

impl fmt::Debug for MergeInto {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MergeInto")
            .field("collection", self.collection.namespace())
            .field("spec", &self.spec)
            .field("options", &self.options)
            .finish()
    }
}
