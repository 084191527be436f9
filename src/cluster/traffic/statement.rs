//! The reads and writes in a command, in one form whichever command carries them.

use crate::core::command::{Command, CommandId};
use crate::core::plan::Lookup;
use crate::core::routing::Namespace;
use crate::core::wire::{Builder, Doc, DocBuf, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Read,
    Insert,
    /// An update or a delete.
    Change,
}

#[derive(Clone, Copy)]
pub struct Statement<'a> {
    pub operation: &'static str,
    /// The filter, or the new document of an insert.
    pub filter: Doc<'a>,
    pub update: Option<Value<'a>>,
    /// The document that has the statement's `sort`, `collation`, `upsert` and `multi`.
    pub options: Doc<'a>,
    /// For a read by a join: the collection that joins, and its path that the filter's field equals.
    pub join: Option<Doc<'a>>,
    /// It is one of several that must run in order.
    pub is_ordered: bool,
}

/// The field by which [`joins`] marks its reads. A pipeline's own entry starts with `aggregate` instead.
const JOIN: &str = "join";
const JOINS_MAX: usize = 16;

impl Kind {
    pub const ALL: [Kind; 3] = [Kind::Read, Kind::Insert, Kind::Change];

    pub fn of(command: CommandId) -> Option<Kind> {
        match command {
            CommandId::Find | CommandId::Count | CommandId::Distinct | CommandId::Aggregate => {
                Some(Kind::Read)
            }
            CommandId::Insert => Some(Kind::Insert),
            CommandId::Update | CommandId::Delete | CommandId::FindAndModify => Some(Kind::Change),
            _ => None,
        }
    }

    /// The privilege actions, one of which a user needs for this kind of statement.
    pub fn actions(self) -> &'static [&'static str] {
        match self {
            Kind::Read => &["find"],
            Kind::Insert => &["insert"],
            Kind::Change => &["update", "remove"],
        }
    }
}

impl<'a> Statement<'a> {
    /// `entry` is one of the command's [`entries`].
    pub fn new(command: CommandId, entry: Doc<'a>) -> Option<Self> {
        let stage = |name| entry.array("pipeline").docs().next()?.doc(name);
        let (operation, filter, update) = match command {
            CommandId::Find => ("find", entry.doc("filter"), None),
            CommandId::Count => ("count", entry.doc("query"), None),
            CommandId::Distinct => ("distinct", entry.doc("query"), None),
            CommandId::Aggregate => ("aggregate", stage("$match"), None),
            CommandId::Insert => ("insert", Some(entry), None),
            CommandId::Update => ("update", entry.doc("q"), entry.get("u")),
            CommandId::Delete => ("delete", entry.doc("q"), None),
            CommandId::FindAndModify => ("findAndModify", entry.doc("query"), entry.get("update")),
            _ => match entry.first()?.name {
                b"insert" => ("insert", entry.doc("document"), None),
                b"update" => ("update", entry.doc("filter"), entry.get("updateMods")),
                _ => ("delete", entry.doc("filter"), None),
            },
        };
        let options = if operation == "insert" { Doc::EMPTY } else { entry };
        let join = entry.first().filter(|first| operation == "aggregate" && first.name == JOIN.as_bytes());
        let join = join.and_then(|first| first.value.as_doc());
        Some(Statement {
            operation,
            filter: filter.unwrap_or(Doc::EMPTY),
            update,
            options,
            join,
            is_ordered: false,
        })
    }

    pub fn is_multi(&self) -> bool {
        self.options.flag("multi") || (self.operation == "delete" && self.options.int("limit") == Some(0))
    }
}

/// The documents of a write's batch, or else the command itself.
pub fn entries<'a>(command: &Command<'a>) -> impl Iterator<Item = Doc<'a>> + use<'a> {
    let (body, sequences) = (command.body, command.sequences);
    let name = command.spec().batch_field.unwrap_or_default();
    let apart =
        sequences.iter().filter(move |sequence| sequence.name == name).flat_map(|sequence| sequence.docs());
    let inside = if name.is_empty() || !sequences.is_empty() { Doc::EMPTY } else { body.array(name) };
    apart.chain(inside.docs()).chain(name.is_empty().then_some(body))
}

/// The namespace of one operation of a `bulkWrite`, whose `nsInfo` is `infos`.
pub fn namespace_in_bulk(infos: &[Doc], operation: Doc) -> Option<Namespace> {
    let info = infos.get(usize::try_from(operation.first()?.value.as_int()?).ok()?)?;
    Namespace::parse(info.str("ns")?).ok()
}

/// Whether the command has several statements, which must run in order.
pub fn is_ordered_batch(command: &Command) -> bool {
    command.body.get("ordered").is_none_or(Value::is_truthy) && entries(command).nth(1).is_some()
}

/// Adds the reads that a pipeline on `collection` makes by its joins: each with its collection, as an entry.
pub fn joins(collection: &str, pipeline: Doc, found: &mut Vec<(String, DocBuf)>) {
    for stage in pipeline.docs().filter(|stage| stage.has("$lookup") || stage.has("$graphLookup")) {
        let (stage, graph) = (stage.to_buf(), stage.doc("$graphLookup").unwrap_or(Doc::EMPTY));
        let lookup = Lookup::of(&stage);
        let Some(from) =
            lookup.as_ref().map(|own| own.from).or(graph.str("from")).filter(|_| found.len() < JOINS_MAX)
        else {
            continue;
        };
        let equalities = lookup.as_ref().map_or(&[][..], |own| &own.equalities);
        let mut filter = Builder::new();
        for path in equalities
            .iter()
            .map(|own| own.foreign.as_str())
            .chain(graph.str("connectToField").filter(|path| !path.contains('\0')))
        {
            filter.put(path, 0);
        }
        let join =
            raw! { "collection" => collection, "path" => equalities.first().map(|first| &first.local) };
        found.push((
            from.to_owned(),
            raw! { JOIN => join, "pipeline" => list![raw! { "$match" => filter.finish() }] },
        ));
        joins(from, stage.doc().doc("$lookup").unwrap_or(Doc::EMPTY).array("pipeline"), found);
    }
}
