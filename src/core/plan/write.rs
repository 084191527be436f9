//! `insert`, `update`, `delete` and `findAndModify`: a route for each statement.

use std::fmt;
use std::sync::Arc;

use super::find::{is_positional, merge_order};
use super::hint::ordering_index;
use super::key_change::{KeyChange, is_replacement, spares};
use super::planner::{Targets, and, optional_doc};
use super::{Guards, Plan, Planner};
use crate::core::command::mistyped;
use crate::core::error::{Code, Error, Result};
use crate::core::key::{Key, KeySet, equality};
use crate::core::routing::{Collection, Location, Namespace, ShardId, ShardSet};
use crate::core::wire::{Doc, DocBuf, List, Value, ValueBuf, WRITE_BATCH_MAX, kind};

/// The text in a shard's error when a pipeline's guard has stopped a key from leaving it.
pub const LEAVES: &str = "the shard key would leave its shard: ";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WriteKind {
    Insert,
    Update,
    Delete,
    /// Its one statement is the command itself.
    FindAndModify,
}

pub struct WritePlan<'a> {
    pub kind: WriteKind,
    pub collection: Arc<Collection>,
    pub is_ordered: bool,
    /// Shards that may have run some of a retried command, and might not be sent it now.
    pub history: ShardSet,
    pub guards: Guards,
    /// Whether some statement writes to a field of the shard key.
    pub may_change_keys: bool,
    pub statements: Vec<Statement<'a>>,
}

pub struct Statement<'a> {
    pub doc: Doc<'a>,
    pub route: Route,
}

#[derive(Debug)]
pub enum Route {
    /// The statement goes unchanged to this shard.
    Owner(ShardId),
    /// An insert whose key depends on the `_id` that it is yet to be given.
    NeedsId,
    /// The statement writes to every match, on each of these shards.
    Each(Vec<Part>),
    /// The statement writes to one document, whose shard must be found first.
    Search(Box<Search>),
    Refused(Error),
}

/// A statement, as one shard is to run it.
#[derive(Debug)]
pub struct Part {
    pub shard: ShardId,
    /// The client's filter, narrowed to what the shard owns.
    pub filter: DocBuf,
    /// The statement with that filter, with any guard on the key, and without `upsert`.
    pub statement: DocBuf,
    /// Stages that find the matches whose new key would belong to another shard. They give each one's `_id`, and
    /// the values of that `key`.
    pub leavers: Option<Vec<DocBuf>>,
    /// The statement's `collation`, `hint` and `let`, for the reads that precede it.
    pub options: DocBuf,
}

#[derive(Debug)]
pub struct Search {
    pub parts: Vec<Part>,
    /// The `sort` and `projection` of the search.
    pub look: DocBuf,
    pub descending: Vec<bool>,
    /// The hinted index in whose order matches are merged, as in a
    /// [`MergeSpec`](crate::core::plan::MergeSpec).
    pub index: Option<ValueBuf>,
    pub is_upsert: bool,
    /// The statement is an upsert that first writes to every match. The search follows only if there is none.
    pub is_multi: bool,
    /// An `_id` in the filter fixes the document, so a retry can't pick another.
    pub is_by_id: bool,
    /// The statements lack the ownership filter, and must be narrowed to the key that was found.
    pub names_key: bool,
}

impl WriteKind {
    pub fn batch_field(self) -> &'static str {
        match self {
            WriteKind::Insert => "documents",
            WriteKind::Update => "updates",
            WriteKind::Delete | WriteKind::FindAndModify => "deletes",
        }
    }

    pub fn filter_field(self) -> &'static str {
        if self == WriteKind::FindAndModify { "query" } else { "q" }
    }

    pub fn update_field(self) -> &'static str {
        if self == WriteKind::FindAndModify { "update" } else { "u" }
    }
}

impl<'a, 't> Planner<'a, 't> {
    // Kept out of line, this hot path spans fewer pages of code than it would among the other commands.
    #[inline(never)]
    pub(super) fn write(&mut self, kind: WriteKind) -> Result<Plan<'a>> {
        let (command, namespace) = (self.command, self.namespace()?);
        let retryable = command.session().zip(command.txn_number).filter(|_| !command.in_transaction);
        self.check_retry(&namespace)?;
        let collection = match self.locate(&namespace)? {
            Location::Whole(shard) => return Ok(Plan::Forward(self.forward(shard, true))),
            Location::Sharded(collection) => collection,
        };
        let docs = if kind == WriteKind::FindAndModify {
            vec![command.body]
        } else {
            command.documents(kind.batch_field())?
        };
        if !(1..=WRITE_BATCH_MAX).contains(&docs.len()) {
            let message =
                format!("a write takes 1 to {WRITE_BATCH_MAX} operations, and this has {}", docs.len());
            return Err(Error::new(Code::INVALID_LENGTH, message));
        }
        let needs_id = kind == WriteKind::Insert && collection.pattern.reads_id();
        let mut statements = Vec::with_capacity(docs.len());
        for doc in docs {
            check_form(kind, doc)?;
            let route = if let Some(shard) = collection.placed_on() {
                self.wait_if_blocked(collection, |_| true);
                Ok(Route::Owner(shard))
            } else if kind == WriteKind::Insert {
                self.insertion(collection, doc, needs_id)
            } else {
                self.change(kind, collection, doc)
            };
            statements.push(Statement { doc, route: route.unwrap_or_else(Route::Refused) });
        }
        let mut history = ShardSet::default();
        if let Some((session, number)) = retryable {
            history.extend(self.table.past_donors(collection, session, number));
            if statements.iter().any(|statement| matches!(statement.route, Route::NeedsId)) {
                history.extend(collection.chunks.owners().iter());
            }
        }
        let owner = |statement: &Statement| {
            if let Route::Owner(shard) = statement.route { Some(shard) } else { None }
        };
        let mut owners: Option<ShardSet> = statements.iter().map(owner).collect();
        // A new document may clash with a stale orphan of the same `_id`, and then we must ask that orphan's
        // owner.
        let inserts =
            kind == WriteKind::Insert || statements.iter().any(|statement| statement.doc.flag("upsert"));
        if inserts
            && owners
                .as_ref()
                .is_some_and(|owners| owners.iter().any(|shard| collection.has_orphans_on(shard)))
        {
            owners = None;
        }
        let has_receipts = collection.record.has_receipts;
        let guards =
            if has_receipts { self.guards(kind, collection, &statements) } else { Guards::default() };
        if guards.any() || (has_receipts && !history.is_empty()) {
            owners = None;
            self.wait_if_blocked(collection, |_| true);
        }
        if owners.is_none() && !collection.orphaned.is_empty() {
            self.wait_if_blocked(collection, |_| true);
        }
        if let Some(shard) =
            owners.as_ref().and_then(ShardSet::only).filter(|&shard| history.iter().all(|past| past == shard))
        {
            return Ok(Plan::Forward(self.forward(shard, true)));
        }
        self.writes();
        self.uses(owners.as_ref().unwrap_or(collection.chunks.owners()));
        let is_ordered = command.body.get("ordered").is_none_or(Value::is_truthy);
        Ok(Plan::Write(WritePlan {
            kind,
            collection: collection.clone(),
            is_ordered,
            history,
            guards,
            may_change_keys: self.may_change_keys,
            statements,
        }))
    }

    /// Refuses a retry whose first attempt may have run where its history can't be asked for.
    pub(super) fn check_retry(&self, namespace: &Namespace) -> Result<()> {
        let (command, table) = (self.command, self.table);
        let Some((session, number)) =
            command.session().zip(command.txn_number).filter(|_| !command.in_transaction)
        else {
            return Ok(());
        };
        let is_removed = |own: &Arc<Collection>| {
            table.past_donors(own, session, number).any(|shard| table.shard(shard).is_err())
        };
        if !table.may_have_run_before(namespace, session, number)
            && !table.collection(namespace).is_some_and(is_removed)
        {
            return Ok(());
        }
        let cause = format!(
            "{namespace} was dropped, renamed or taken off a shard after the first attempt at this write"
        );
        Err(Error::new(
            Code::INCOMPLETE_HISTORY,
            format!("{cause}, so its outcome is unknown; read the documents to see whether it took effect"),
        ))
    }

    fn insertion(&mut self, collection: &Collection, doc: Doc, needs_id: bool) -> Result<Route> {
        if needs_id && !doc.has("_id") {
            self.wait_if_blocked(collection, |_| true);
            return Ok(Route::NeedsId);
        }
        let (key, shard) = place(collection, doc)?;
        self.wait_if_blocked(collection, |range| range.contains(&key));
        Ok(Route::Owner(shard))
    }

    fn change(&mut self, kind: WriteKind, collection: &'t Collection, doc: Doc) -> Result<Route> {
        let filter = optional_doc(doc, kind.filter_field())?.unwrap_or(Doc::EMPTY);
        let targets = self.target(collection, filter, optional_doc(doc, "collation")?);
        // The shards reject a replacement of many documents, so it changes no key.
        let is_rejected = |update: &Value| doc.flag("multi") && update.as_doc().is_some_and(is_replacement);
        let update = doc.get(kind.update_field()).filter(|update| !is_rejected(update));
        let change = |is_insert| {
            update.map_or(Ok(KeyChange::None), |update| KeyChange::of(update, &collection.pattern, is_insert))
        };
        let (on_match, is_upsert) = (change(false)?, doc.flag("upsert"));
        // A write that arrives after a move is harmless if it names the whole key or an `_id`, and keeps the
        // key: it can then only hit orphans. Any other write needs a deadline.
        if (targets.key.is_none() && equality(filter, "_id").is_none())
            || !matches!(on_match, KeyChange::None)
        {
            self.must_expire();
        }
        self.may_change_keys |= !matches!(on_match, KeyChange::None);
        let pinned = |path: &str| equality(filter, path).filter(|_| targets.key.is_some());
        let stays = |shard| {
            matches!(on_match, KeyChange::None) || on_match.new_owner(collection, pinned) == Some(shard)
        };
        let on_insert = is_upsert.then(|| change(true)).transpose()?;
        if is_upsert || !matches!(on_match, KeyChange::None) {
            self.wait_if_blocked(collection, |_| true);
        }
        let inserts_on = |shard| {
            on_insert
                .as_ref()
                .is_none_or(|new| new.new_owner(collection, |path| equality(filter, path)) == Some(shard))
        };
        if let Some(shard) = targets.shards.only().filter(|&shard| stays(shard) && inserts_on(shard)) {
            return Ok(Route::Owner(shard));
        }
        let part = |shard| self.part(kind, doc, &targets, shard, Some(&on_match).filter(|_| !stays(shard)));
        let mut parts: Vec<Part> = targets.shards.iter().map(part).collect::<Result<_>>()?;
        let is_multi =
            if kind == WriteKind::Delete { doc.int("limit") == Some(0) } else { doc.flag("multi") };
        if is_multi && !is_upsert {
            return Ok(Route::Each(parts));
        }
        let sort = optional_doc(doc, "sort")?;
        let has_choice = parts.len() > 1 && !is_multi && equality(filter, "_id").is_none();
        let index = if has_choice { ordering_index(self.command, doc, filter, true)? } else { None };
        let (descending, projection) =
            merge_order(sort, index.is_some(), filter, Some(collection.pattern.projection().doc()));
        let look = raw! { "sort" => sort, "projection" => projection };
        // mongod refuses `$expr` beside a positional projection, so the document's key stands in.
        let names_key = is_positional(doc.doc("fields")) && targets.is_simple;
        for part in parts.iter_mut().filter(|part| names_key && part.leavers.is_none()) {
            part.statement = part.statement.doc().with(kind.filter_field(), filter);
        }
        // A pipeline may give a new document another key each time, from `$$NOW` say.
        let invents_key =
            matches!(on_insert, Some(KeyChange::Pipeline)) && !collection.pattern.is_within_id();
        let is_by_id = equality(filter, "_id").is_some() && !invents_key;
        Ok(Route::Search(Box::new(Search {
            parts,
            look,
            descending,
            index,
            is_upsert,
            is_multi,
            is_by_id,
            names_key,
        })))
    }

    /// `change` is what the update does to the key, unless that is known to stay on `shard`.
    #[inline(never)]
    fn part(
        &self,
        kind: WriteKind,
        doc: Doc,
        targets: &Targets,
        shard: ShardId,
        change: Option<&KeyChange>,
    ) -> Result<Part> {
        let filter = targets.filter_for(shard, doc.doc(kind.filter_field()).unwrap_or(Doc::EMPTY))?;
        let options = raw! { "collation" => doc.doc("collation"), "hint" => doc.get("hint"), "let" => self.option("let")? };
        let statement = doc.without(&["upsert"]).finish().doc().with(kind.filter_field(), &filter);
        let Some(change) = change else {
            return Ok(Part { shard, filter, statement, leavers: None, options });
        };
        let stays = change.stays_on(targets.collection, shard, targets.is_simple)?;
        let leaves = raw! { "$match" => raw! { "$expr" => raw! { "$not" => list![&stays] } } };
        let key: List = change.expressions(&targets.collection.pattern).iter().collect();
        let finding = [leaves, raw! { "$project" => raw! { "key" => key } }];
        // The guard repeats the check, since the document may change in between.
        let (statement, leavers) = if let KeyChange::Pipeline = change {
            let stages = doc.array(kind.update_field());
            let fail = raw! { "$toInt" => raw! { "$concat" => list![LEAVES, raw! { "$type" => "$_id" }] } };
            let guard = raw! { "$set" => raw! { "_id" => raw! { "$cond" => list![&stays, "$_id", fail] } } };
            let mut guarded: List = stages.values().collect();
            guarded.push(guard);
            let finding = stages.docs().map(Doc::to_buf).chain(finding).collect();
            let may_lose_id = doc.flag("multi") && !spares(stages, &[b"_id"]);
            (
                statement.doc().with(kind.update_field(), guarded),
                if may_lose_id { keeping_id(finding) } else { finding },
            )
        } else {
            (
                statement
                    .doc()
                    .with(kind.filter_field(), and(filter.doc(), raw! { "$expr" => &stays }.doc())),
                finding.into(),
            )
        };
        Ok(Part { shard, filter, statement, leavers: Some(leavers), options })
    }
}

/// Runs the stages on each document by itself, and gives their `key` beside its own `_id`.
fn keeping_id(stages: Vec<DocBuf>) -> Vec<DocBuf> {
    let pipeline: List =
        [raw! { "$documents" => list!["$$shardgateOld"] }].into_iter().chain(stages).collect();
    vec![
        raw! { "$lookup" => raw! { "let" => raw! { "shardgateOld" => "$$ROOT" }, "pipeline" => pipeline, "as" => "new" } },
        raw! { "$project" => raw! { "key" => raw! { "$first" => "$new.key" } } },
        raw! { "$match" => raw! { "key" => raw! { "$exists" => true } } },
    ]
}

impl<'a> WritePlan<'a> {
    /// The `_id` of the only document that a statement can match.
    pub fn id_of(&self, statement: Doc<'a>) -> Option<Value<'a>> {
        let is_simple = self.collection.record.default_collation.is_none() && !statement.has("collation");
        equality(statement.doc(self.kind.filter_field())?, "_id").filter(|_| is_simple)
    }

    /// Whether it is a batch whose statements each write one document, leave it on its shard and need no probe.
    pub fn is_plain_batch(&self) -> bool {
        let is_plain = |own: &Statement<'a>| match &own.route {
            Route::Owner(_) | Route::NeedsId if self.kind == WriteKind::Insert => true,
            Route::Owner(_) => !own.doc.flag("multi") && own.doc.int("limit") != Some(0),
            Route::Search(search) => !search.is_upsert && self.id_of(own.doc).is_some(),
            Route::Refused(_) => true,
            Route::NeedsId | Route::Each(_) => false,
        };
        self.statements.len() > 1
            && !self.guards.any()
            && !self.may_change_keys
            && self.statements.iter().all(is_plain)
    }

    /// The shard that keeps a statement's receipt. It owns a key that only the statement decides, so every attempt
    /// picks the same shard, or else finds the earlier one among the past donors.
    pub fn home(&self, index: usize) -> ShardId {
        let (Statement { doc, route }, collection) = (&self.statements[index], &self.collection);
        match route {
            Route::Owner(shard) => *shard,
            _ if self.kind == WriteKind::Insert => collection.chunks.first().shard,
            _ => {
                let filter = doc.doc(self.kind.filter_field()).unwrap_or(Doc::EMPTY);
                let is_simple = collection.is_simple(doc.doc("collation"));
                collection.chunks.first_owner_of(&KeySet::of_filter(filter, &collection.pattern, is_simple))
            }
        }
    }
}

/// A new document's key and owner.
pub fn place(collection: &Collection, doc: Doc) -> Result<(Key, ShardId)> {
    let key = collection
        .pattern
        .key_of(doc)
        .map_err(|error| Error::new(Code::SHARD_KEY_NOT_FOUND, error.to_string()))?;
    let shard = collection.chunks.owner(&key);
    Ok((key, shard))
}

/// mongod rejects a whole command for one malformed statement, so we must before any part is sent.
fn check_form(write: WriteKind, doc: Doc) -> Result<()> {
    let required: &[&str] = match write {
        WriteKind::Update => &["q", "u"],
        WriteKind::Delete => &["q", "limit"],
        WriteKind::Insert | WriteKind::FindAndModify => return Ok(()),
    };
    for (index, field) in doc.iter().enumerate() {
        let name = || String::from_utf8_lossy(field.name);
        let kinds: &[u8] = match (write, field.name) {
            (_, b"q" | b"collation") | (WriteKind::Update, b"c" | b"sort") => &[kind::DOCUMENT],
            (_, b"hint") => &[kind::DOCUMENT, kind::STRING],
            (WriteKind::Update, b"u") => &[kind::DOCUMENT, kind::ARRAY],
            (WriteKind::Update, b"arrayFilters") => &[kind::ARRAY],
            (WriteKind::Update, b"multi" | b"upsert") => &[kind::BOOL],
            (WriteKind::Delete, b"limit") if matches!(field.value.as_int(), Some(0 | 1)) => {
                &[field.value.kind]
            }
            (WriteKind::Delete, b"limit") => {
                return Err(Error::new(Code::FAILED_TO_PARSE, "a delete's limit must be 0 or 1"));
            }
            _ => {
                return Err(Error::new(
                    Code(40415, "IDLUnknownField"),
                    format!("the field '{}' is unknown", name()),
                ));
            }
        };
        if doc.iter().take(index).any(|earlier| earlier.name == field.name) {
            return Err(Error::new(
                Code(40413, "IDLDuplicateField"),
                format!("the field '{}' is repeated", name()),
            ));
        }
        if !kinds.contains(&field.value.kind)
            && (field.value.kind != kind::NULL || required.contains(&&*name()))
        {
            return Err(mistyped(&name()));
        }
    }
    match required.iter().find(|name| !doc.has(name)) {
        Some(name) => {
            Err(Error::new(Code(40414, "IDLFailedToParse"), format!("a statement needs the field '{name}'")))
        }
        None => Ok(()),
    }
}

impl fmt::Debug for WritePlan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let routes: Vec<&Route> = self.statements.iter().map(|statement| &statement.route).collect();
        let mut plan = f.debug_struct(&format!("{:?}", self.kind));
        if self.guards.any() {
            plan.field("guards", &self.guards);
        }
        plan.field("is_ordered", &self.is_ordered)
            .field("history", &self.history)
            .field("routes", &routes)
            .finish()
    }
}
