//! `$merge` into a sharded collection: which shard gets each document, and in what form.
//!
//! Each shard runs the `$merge` itself, on the documents whose match it owns or whose key it owns. A document that
//! may need a transaction goes as a plain write instead.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use bson::oid::ObjectId;

use super::flow::documents;
use super::merge_writes::NO_MATCH;
use super::stage::root;
use crate::core::error::{Code, Error, Result};
use crate::core::key::{Key, collates};
use crate::core::plan::key_change::spares;
use crate::core::plan::place;
use crate::core::routing::{Collection, ShardId};
use crate::core::wire::{Builder, Doc, DocBuf, Element, List, Value, kind};

#[derive(Clone)]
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
}

/// How a batch of documents is to be merged, in this order.
#[derive(Default)]
pub struct Assignment {
    pub deliveries: BTreeMap<Delivery, List>,
    /// Documents that have no match, and whose `_id`s need probes.
    pub inserts: Vec<DocBuf>,
    /// Documents that need an update each.
    pub updates: Vec<DocBuf>,
}

/// What the shards hold of one `_id`.
#[derive(Default)]
struct Known {
    /// The shard that owns the document, and the document's key fields.
    owned: Option<(ShardId, DocBuf)>,
    /// The shards that have an orphan with this `_id`.
    orphaned: Vec<ShardId>,
    last: Option<Delivery>,
    /// A document with this `_id` goes as a plain write, and so must those that follow it.
    is_diverted: bool,
}

impl MergeInto {
    /// Whether a document's match can be on any shard, and must be searched for by `_id`. Under a
    /// collation it can even if the key is the `_id`.
    fn needs_search(&self) -> bool {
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
    pub fn assign(&self, rows: &[Doc], found: &[(ShardId, DocBuf)], classes: Doc) -> Result<Assignment> {
        let (needs_search, mut assignment) = (self.needs_search(), Assignment::default());
        if self.only_inserts() {
            assignment.inserts = rows.iter().map(|row| row.to_buf()).collect();
            return Ok(assignment);
        }
        let may_collide = |row: &Doc| self.guards_ids() && row.has("_id");
        if !self.collection.record.global_indexes.is_empty()
            || (!needs_search && rows.iter().any(|row| may_collide(row) || self.may_change_key(*row)))
        {
            assignment.updates = rows.iter().map(|row| self.prepared(*row)).collect();
            return Ok(assignment);
        }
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
        for &row in rows {
            let (row, mut unknown) = (self.prepared(row), Known::default());
            self.check_key_decides(row.doc())?;
            match id_of(row.doc()).filter(|_| needs_search) {
                Some(id) => match known.entry(identity(id)).or_default() {
                    Known { owned: None, .. } if self.spec.doc().str("whenNotMatched") == Some("discard") => {
                    }
                    known => self.assign_one(row, known, &mut assignment)?,
                },
                None => self.assign_one(row, &mut unknown, &mut assignment)?,
            }
        }
        Ok(assignment)
    }

    /// A command that merges no documents, and fails if the stage is invalid.
    pub fn trial(&self) -> DocBuf {
        self.aggregate(&List::new(), self.spec.clone())
    }

    pub fn command(&self, delivery: Delivery, rows: &List) -> DocBuf {
        let unmatched = match self.inserts() {
            // The match has gone since the search, and may be on another shard by now.
            true if self.guards_ids() && self.needs_search() => "fail",
            true if !delivery.may_insert => "discard",
            _ => return self.aggregate(rows, self.spec.clone()),
        };
        self.aggregate(rows, self.spec.doc().with("whenNotMatched", unmatched))
    }

    /// Whether a delivery that has failed so is to run again as updates. Only a pipeline can't run twice.
    pub fn can_mend(&self, error: &Error) -> bool {
        error.is(NO_MATCH) && self.inserts() && !self.has_pipeline()
    }

    /// Gives the error of a delivery as the client is to see it.
    pub fn explained(&self, error: Error) -> Error {
        let cause =
            "another write has deleted or moved a document that $merge had matched, so the merge has stopped";
        if error.is(NO_MATCH) && self.inserts() { Error::new(Code::WRITE_CONFLICT, cause) } else { error }
    }

    fn aggregate(&self, rows: &List, spec: DocBuf) -> DocBuf {
        let stages = list![documents(rows), raw! { "$merge" => spec }];
        raw! { "aggregate" => 1, "pipeline" => stages }.doc().without(&[]).extend(self.options.doc()).finish()
    }

    fn assign_one(&self, row: DocBuf, known: &mut Known, assignment: &mut Assignment) -> Result<()> {
        let own = place(&self.collection, row.doc()).map(|(_, shard)| shard);
        let shard = match &known.owned {
            Some((shard, _)) => *shard,
            None => own.clone()?,
        };
        let result = match (&known.owned, self.when_matched()) {
            (None, _) | (_, "replace") => row.clone(),
            (Some((_, old)), "merge") => {
                row.doc().without(&[]).extend(missing_from(old.doc(), row.doc())).finish()
            }
            (Some((_, old)), _) => old.clone(),
        };
        let may_leave = (known.owned.is_some() && self.may_change_key(row.doc()))
            || place(&self.collection, result.doc())?.1 != shard;
        if known.is_diverted || may_leave || self.has_paths(row.doc()) || known.orphaned.contains(&shard) {
            known.is_diverted = true;
            assignment.updates.push(row);
            return Ok(());
        }
        let is_searched = self.guards_ids() && self.needs_search();
        if is_searched && known.owned.is_none() {
            known.is_diverted = true;
            assignment.inserts.push(self.as_inserted(row));
            return Ok(());
        }
        let may_insert = !is_searched && own.is_ok_and(|own| own == shard);
        // mongod takes these two modes only with `insert`, so we answer for a match that can't go so.
        match self.when_matched() {
            "keepExisting" if !may_insert => return Ok(()),
            "fail" if !may_insert => {
                let id = row.doc().get("_id").unwrap_or(Value::NULL);
                let message = format!("$merge found a document with the _id {id:?}, and whenMatched is fail");
                return Err(Error::new(Code::DUPLICATE_KEY, message));
            }
            _ => {}
        }
        let mut delivery = Delivery { round: 0, shard, may_insert };
        if let Some(last) = known.last {
            delivery.round = last.round + usize::from(Delivery { round: last.round, ..delivery } != last);
        }
        if known.owned.is_some() || self.inserts() {
            (known.owned, known.last) = (Some((shard, result)), Some(delivery));
        }
        assignment.deliveries.entry(delivery).or_default().push(row);
        Ok(())
    }

    /// Whether the documents' matches must be looked for before they are assigned.
    pub fn searches(&self) -> bool {
        self.needs_search() && self.collection.record.global_indexes.is_empty() && !self.only_inserts()
    }

    /// Whether a plain insert refuses each document that has a match, as the stage must.
    fn only_inserts(&self) -> bool {
        let has_unique_ids = self.collection.guards_ids() || !self.needs_search();
        self.when_matched() == "fail" && self.inserts() && self.on() == ["_id"] && has_unique_ids
    }

    /// Whether its inserts need probes.
    fn guards_ids(&self) -> bool {
        self.collection.guards_ids() && self.inserts()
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

    /// Whether the key that a match gets from this document is known only once it has been merged.
    fn may_change_key(&self, row: Doc) -> bool {
        let roots = Vec::from_iter(self.key_roots().filter(|&root| root != b"_id"));
        match self.spec.doc().get("whenMatched").and_then(Value::as_array) {
            _ if roots.is_empty() => false,
            Some(stages) => !spares(stages, &roots),
            // Another write may change the key's other fields after the search.
            None if self.when_matched() == "merge" && roots.iter().any(|root| row.has(root)) => {
                !roots.iter().all(|root| row.has(root)) || self.has_paths(row)
            }
            None => self.has_paths(row),
        }
    }

    /// Whether mongod merges by an update operator, which sorts the fields, and reads a dotted name as a path.
    fn uses_operator(&self) -> bool {
        matches!(self.when_matched(), "merge" | "keepExisting")
    }

    fn has_paths(&self, row: Doc) -> bool {
        self.uses_operator() && row.iter().any(|field| field.name.contains(&b'.'))
    }

    /// The document that merging this one makes, if it has no match.
    fn as_inserted(&self, row: DocBuf) -> DocBuf {
        if !self.uses_operator() {
            return row;
        }
        let mut fields: Vec<Element> = row.doc().iter().collect();
        fields.sort_by_key(|field| field.name);
        Builder::new().extend(fields).finish()
    }

    fn prepared(&self, row: Doc) -> DocBuf {
        // The key may hold the `_id`, so it can't be left to the shard.
        let id = (!row.has("_id") && self.on().contains(&"_id")).then(ObjectId::new);
        Builder::new().put("_id", id).extend(row).finish()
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
