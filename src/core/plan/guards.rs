//! Which writes need a transaction, because no shard can keep their constraints alone.

use super::key_change::{KeyChange, is_replacement, root};
use super::write::{Route, Statement};
use super::{Planner, WriteKind, unique};
use crate::core::routing::Collection;
use crate::core::wire::{Doc, Value};

/// What some statement of a write may do. Outside a client's transaction, all then run in implicit ones.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Guards {
    /// Take a value of a global index.
    pub values: bool,
    /// Make a document with an `_id` that another shard may have.
    pub ids: bool,
    /// Take a document to another shard. A client's transaction needs no such warning.
    pub keys: bool,
    /// Only `keys` is set, and the one statement may first be tried without a transaction.
    pub tries_plainly: bool,
}

impl Guards {
    pub fn any(self) -> bool {
        self.need_probes() || self.keys
    }

    pub fn need_probes(self) -> bool {
        self.values || self.ids
    }
}

impl Planner<'_, '_> {
    #[inline(never)]
    pub(super) fn guards(
        &self,
        kind: WriteKind,
        collection: &Collection,
        statements: &[Statement],
    ) -> Guards {
        let (mut docs, mut guards) = (statements.iter().map(|own| own.doc), Guards::default());
        guards.values = !collection.record.global_indexes.is_empty()
            && docs.clone().any(|own| may_take_value(kind, collection, own));
        guards.ids = collection.guards_ids()
            && match kind {
                WriteKind::Insert => guards.values || !(self.are_new)(collection.namespace(), &mut docs),
                _ => docs.any(|own| may_choose_id(kind, own)),
            };
        if self.may_change_keys && !self.command.in_transaction {
            let is_retryable = self.command.is_retryable_write();
            let change = |own: &Statement| {
                KeyChange::of(own.doc.get(kind.update_field())?, &collection.pattern, false).ok()
            };
            // A retry must look for a receipt, even if the routing has changed so that its document would stay.
            let may_leave = |own: &Statement| {
                let filter = own.doc.doc(kind.filter_field()).unwrap_or(Doc::EMPTY);
                let is_simple = collection.is_simple(own.doc.doc("collation"));
                (is_retryable || !matches!(own.route, Route::Owner(_)))
                    && change(own)
                        .is_some_and(|new| !new.is_repeating(&collection.pattern, filter, is_simple))
            };
            guards.keys = statements.iter().any(may_leave);
            guards.tries_plainly = guards.keys
                && !guards.need_probes()
                && match statements {
                    // A document that became a leaver during the statement would be passed over.
                    [own] if own.doc.flag("multi") => change(own).is_some_and(|new| !new.is_computed()),
                    // Two attempts could pick different documents, one with a transaction and one without.
                    [Statement { route: Route::Search(search), .. }] => search.is_by_id || !is_retryable,
                    all => all.len() == 1,
                };
        }
        guards
    }
}

fn may_take_value(kind: WriteKind, collection: &Collection, statement: Doc) -> bool {
    let changes = |update: Value| unique::may_write(update, &Vec::from_iter(unique::paths(collection)));
    // A new document that lacks a field has null there.
    kind == WriteKind::Insert
        || statement.flag("upsert")
        || statement.get(kind.update_field()).is_some_and(changes)
}

/// Whether it is an upsert that may not leave the `_id` to the shard.
fn may_choose_id(kind: WriteKind, statement: Doc) -> bool {
    fn names_id(filter: Doc) -> bool {
        filter.iter().any(|field| match field.value.as_array().filter(|_| field.name.starts_with(b"$")) {
            Some(filters) => filters.docs().any(names_id),
            None => root(field.name) == b"_id" || field.name == b"$expr",
        })
    }
    let gives_id = |update: Value| match update.as_doc().filter(|update| is_replacement(*update)) {
        Some(replacement) => replacement.has("_id"),
        None => unique::may_write(update, &["_id"]),
    };
    statement.flag("upsert")
        && (statement.doc(kind.filter_field()).is_some_and(names_id)
            || statement.get(kind.update_field()).is_some_and(gives_id))
}
