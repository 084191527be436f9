//! What a transaction's results depend on, apart from the documents that it has locked by changing them.

use std::collections::BTreeSet;

use super::statement::{Statement, entries, id_in};
use crate::core::command::CommandId;
use crate::core::routing::{Namespace, ShardId};
use crate::core::wire::{Doc, DocBuf, Sequence, Value, ValueBuf, upserted};

/// Past these limits a read counts as one of its whole collection, and a lock is not noted.
const QUERIES_MAX: usize = 64;
const QUERY_BYTES_MAX: usize = 16 * 1024;
const LOCKS_MAX: usize = 1000;
const JOINS: [&str; 3] = ["$lookup", "$graphLookup", "$unionWith"];

#[derive(Default)]
pub(super) struct Footprint {
    reads: Vec<Read>,
    locked: BTreeSet<(Namespace, ValueBuf)>,
}

#[derive(Clone, PartialEq)]
pub(super) struct Read {
    pub shard: ShardId,
    /// A collection, or a whole database.
    pub scope: Namespace,
    /// The fields of a `find` for the documents that matter. Without them, all do.
    pub query: Option<DocBuf>,
    id: Option<ValueBuf>,
    /// Whether it is known to hold at the time of the transaction's snapshot.
    pub is_checked: bool,
}

impl Footprint {
    /// Takes note of a command that a shard has run in the transaction.
    pub fn note(&mut self, shard: ShardId, body: Doc, sequences: &[Sequence], reply: Doc) {
        let (command, database) = (CommandId::of_body(body), body.str("$db").unwrap_or_default());
        let named = body.first().and_then(|first| first.value.as_str());
        let scope =
            named.map_or_else(|| Namespace::of_database(database), |name| Namespace::new(database, name));
        let query = |filter: Option<Doc>| {
            filter.map(|filter| raw! { "filter" => filter, "collation" => body.get("collation"), "let" => body.get("let") })
        };
        match command {
            CommandId::Insert => {
                let documents = entries("documents", body, sequences);
                documents
                    .into_iter()
                    .filter_map(|document| document.get("_id"))
                    .for_each(|id| self.lock(&scope, id));
            }
            CommandId::Update | CommandId::Delete | CommandId::FindAndModify => {
                let statements = Statement::all(command, body, sequences);
                let has_locked = changed(command, body, reply) == statements.len()
                    && statements.iter().all(|own| own.is_single());
                let has_upserted = upserted(reply).next().is_some();
                for statement in statements {
                    match statement.id() {
                        Some(id) if has_locked => self.lock(&scope, id),
                        // Any match would have done, and this one stays as it is.
                        None if has_locked && !has_upserted && !statement.is_sorted() => {}
                        id => self.read(shard, scope.clone(), Some(statement.query(body)), id),
                    }
                }
            }
            CommandId::Find => {
                let filter = body.doc("filter");
                self.read(
                    shard,
                    scope,
                    query(filter),
                    filter.and_then(id_in).filter(|_| !body.has("collation")),
                );
            }
            CommandId::Count | CommandId::Distinct => self.read(shard, scope, query(body.doc("query")), None),
            CommandId::Aggregate if JOINS.iter().any(|stage| body.mentions(stage)) => {
                self.read(shard, Namespace::of_database(database), None, None);
            }
            CommandId::Aggregate => {
                let filter = body.array("pipeline").docs().next().and_then(|first| first.doc("$match"));
                self.read(shard, scope, query(filter), None);
            }
            CommandId::BulkWrite => {
                let names = entries("nsInfo", body, sequences)
                    .into_iter()
                    .filter_map(|info| Namespace::parse(info.str("ns")?).ok());
                names.for_each(|name| self.read(shard, name, None, None));
            }
            _ => self.read(shard, scope, None, None),
        }
    }

    fn read(&mut self, shard: ShardId, scope: Namespace, query: Option<DocBuf>, id: Option<Value>) {
        let query =
            query.filter(|query| query.bytes().len() <= QUERY_BYTES_MAX && self.reads.len() < QUERIES_MAX);
        let read = Read {
            shard,
            scope,
            id: id.filter(|_| query.is_some()).map(Value::to_buf),
            query,
            is_checked: false,
        };
        self.add(read);
    }

    fn add(&mut self, read: Read) {
        if !self.reads.contains(&read) {
            self.reads.push(read);
        }
    }

    fn lock(&mut self, namespace: &Namespace, id: Value) {
        if self.locked.len() < LOCKS_MAX {
            self.locked.insert((namespace.clone(), id.to_buf()));
        }
    }

    pub fn is_locked(&self, namespace: &Namespace, id: &ValueBuf) -> bool {
        self.locked.contains(&(namespace.clone(), id.clone()))
    }

    /// The reads whose results another write could have changed since.
    pub fn loose_reads(&self) -> impl Iterator<Item = &Read> {
        self.reads.iter().filter(|read| read.id.as_ref().is_none_or(|id| !self.is_locked(&read.scope, id)))
    }

    pub fn mark_checked(&mut self) {
        for read in std::mem::take(&mut self.reads) {
            self.add(Read { is_checked: true, ..read });
        }
    }
}

/// How many documents a write has surely changed. One that it left as it was has no lock.
fn changed(command: CommandId, body: Doc, reply: Doc) -> usize {
    let count = |source: Doc, name| source.int(name).unwrap_or(0) as usize;
    match command {
        CommandId::Update => count(reply, "nModified") + upserted(reply).count(),
        CommandId::Delete => count(reply, "n"),
        _ => {
            // `findAndModify` doesn't say whether it changed its document, but adding a whole number does.
            let sums = body.doc("update").and_then(|update| update.doc("$inc")).unwrap_or(Doc::EMPTY);
            let is_change =
                body.flag("remove") || sums.values().any(|sum| sum.as_int().is_some_and(|sum| sum != 0));
            let matched = reply.doc("lastErrorObject").map_or(0, |outcome| count(outcome, "n"));
            if is_change { matched } else { upserted(reply).count() }
        }
    }
}
