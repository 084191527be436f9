//! The statements of a write, as far as a transaction must understand them.

use crate::core::command::CommandId;
use crate::core::wire::{Doc, DocBuf, Sequence, Value, kind};

/// One statement of an `update` or a `delete`, or a whole `findAndModify`.
#[derive(Clone, Copy)]
pub struct Statement<'a> {
    pub doc: Doc<'a>,
    command: CommandId,
}

/// The name of a write's batch, if it has one.
pub fn batch_field(command: CommandId) -> Option<&'static str> {
    match command {
        CommandId::Insert => Some("documents"),
        CommandId::Update => Some("updates"),
        CommandId::Delete => Some("deletes"),
        _ => None,
    }
}

/// The documents of an array field, whether it is in the body or a sequence.
pub fn entries<'a>(field: &str, body: Doc<'a>, sequences: &'a [Sequence]) -> Vec<Doc<'a>> {
    match sequences.iter().find(|sequence| sequence.name == field) {
        Some(sequence) => sequence.docs().collect(),
        None => body.array(field).docs().collect(),
    }
}

impl<'a> Statement<'a> {
    pub fn all(command: CommandId, body: Doc<'a>, sequences: &'a [Sequence]) -> Vec<Statement<'a>> {
        let docs = batch_field(command).map_or_else(|| vec![body], |field| entries(field, body, sequences));
        docs.into_iter().map(|doc| Statement { doc, command }).collect()
    }

    pub fn filter_field(self) -> &'static str {
        if self.command == CommandId::FindAndModify { "query" } else { "q" }
    }

    pub fn filter(self) -> Doc<'a> {
        self.doc.doc(self.filter_field()).unwrap_or(Doc::EMPTY)
    }

    pub fn is_single(self) -> bool {
        if self.command == CommandId::Delete { self.doc.flag("limit") } else { !self.doc.flag("multi") }
    }

    pub fn is_upsert(self) -> bool {
        self.doc.flag("upsert")
    }

    pub fn is_sorted(self) -> bool {
        self.doc.doc("sort").is_some_and(|sort| !sort.is_empty())
    }

    /// The only `_id` that it can match.
    pub fn id(self) -> Option<Value<'a>> {
        id_in(self.filter()).filter(|_| !self.doc.has("collation"))
    }

    /// The fields of a `find` for the documents that it matches. `body` is its command.
    pub fn query(self, body: Doc) -> DocBuf {
        raw! { "filter" => self.filter(), "collation" => self.doc.get("collation"), "let" => body.get("let") }
    }
}

/// The one `_id` that a filter can match, if it plainly names one.
pub fn id_in(filter: Doc<'_>) -> Option<Value<'_>> {
    let Some(id) = filter.get("_id") else { return filter.array("$and").docs().find_map(id_in) };
    match id.as_doc() {
        Some(test) if test.first().is_some_and(|first| first.name.starts_with(b"$")) => test.get("$eq"),
        _ => Some(id),
    }
    .filter(|id| !matches!(id.kind, kind::REGEX | kind::ARRAY | kind::UNDEFINED))
}
