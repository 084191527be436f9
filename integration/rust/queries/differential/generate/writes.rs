//! Writes of one statement, with and without the shard key.

use bson::{Bson, Document, bson, doc};

use super::Generator;
use crate::harness::only;
use crate::queries::differential::case::{Freedom, Order, Session};
use crate::queries::differential::layout::Table;

impl<'a> Generator<'a> {
    pub fn update(&mut self, upsert: bool) {
        let table = self.target();
        let mut command = doc! { "update": table.name };
        let multi = self.dice.one_in(3);
        let retried = !multi && self.dice.one_in(5);
        self.maybe_let(&mut command);
        let mut statement = if upsert { self.upsert(table, multi) } else { self.edit(table, multi, retried) };
        statement.insert("multi", multi);
        self.case.freedom = if multi { Freedom::WhereItFails } else { Freedom::WhichDocument };
        command.insert("updates", vec![statement]);
        self.push_write(command, !multi, retried);
    }

    pub fn delete(&mut self) {
        let table = self.target();
        let mut command = doc! { "delete": table.name };
        self.maybe_let(&mut command);
        let single = self.dice.below(3) > 0;
        let mut statement = doc! { "q": self.aim(table), "limit": i32::from(single) };
        self.maybe_collation(&mut statement);
        if single {
            self.case.freedom = Freedom::WhichDocument;
        }
        command.insert("deletes", vec![statement]);
        let retried = single && self.dice.one_in(4);
        self.push_write(command, single, retried);
    }

    pub fn find_and_modify(&mut self) {
        let table = self.target();
        let mut command = doc! { "findAndModify": table.name };
        let retried = self.dice.one_in(5);
        self.maybe_let(&mut command);
        let statement = match self.dice.below(5) {
            0..3 => self.edit(table, false, retried),
            3 => self.upsert(table, false),
            _ => doc! { "q": self.aim(table), "remove": true },
        };
        command.extend(for_find_and_modify(statement));
        if command.contains_key("update") {
            self.maybe(2, &mut command, "new", |_| true);
        }
        self.maybe(2, &mut command, "sort", |g| g.sort());
        // mongod ignores the projection when it answers a retry.
        if !retried {
            self.maybe(4, &mut command, "fields", |g| g.projection());
        }
        self.case.freedom = Freedom::WhichDocument;
        self.push_write(command, true, retried);
    }

    /// Writes that touch the key. Only one that makes it an array may be refused.
    pub fn key_change(&mut self) {
        let table = self.target();
        let document = self.existing(table);
        let field = self.dice.pick(&table.key_fields());
        let (value, top) = (self.value(field), field.split('.').next().unwrap());
        let form = self.dice.below(10);
        let change = match form {
            0 => bson!({ "$set": only(document, &[top, "t"]) }),
            1 | 2 => bson!({ "$set": { field: value } }),
            3 => bson!({ "$unset": { top: 1 } }),
            4 => bson!({ "$inc": { field: 1 } }),
            5 => bson!({ "$rename": { "n": field } }),
            6 => bson!([{ "$set": { field: "$n" } }]),
            7 => bson!([{ "$project": { "t": 1 } }]),
            8 => self.without_id().into(),
            _ => bson!({ "$set": { top: [value, { "p": 1 }] } }),
        };
        self.case.near_limit = form > 0;
        let multi = !matches!(form, 0 | 8) && self.dice.one_in(4);
        let filter = match multi {
            true if form < 4 => self.filter(table),
            true => table.key_of(document),
            false => self.exactly(table, document),
        };
        let command = if !multi && self.dice.one_in(3) {
            doc! { "findAndModify": table.name, "query": filter, "update": change }
        } else {
            doc! { "update": table.name, "updates": [{ "q": filter, "u": change, "multi": multi }] }
        };
        self.case.freedom = if multi { Freedom::WhereItFails } else { Freedom::None };
        let retried = !multi && self.dice.one_in(4);
        self.push_write(command, !multi, retried);
    }

    /// Writes that give a few documents the same value, which some layouts keep unique.
    pub fn unique_values(&mut self) {
        let table = self.target();
        // The values would make later cases depend on the order of their writes.
        self.case.any_field_order = true;
        for _ in 0..self.dice.between(2, 3) {
            let (mail, old) =
                (self.dice.pick(&[bson!("a"), bson!("A"), bson!(["a", "b"])]), self.existing(table));
            let mut new = self.fresh();
            let filter =
                if self.dice.one_in(3) { self.exactly(table, &new) } else { self.exactly(table, old) };
            new.insert("mail", &mail);
            let update = doc! { "q": filter, "u": { "$set": { "mail": mail } }, "upsert": true };
            let command = match self.dice.one_in(3) {
                true => doc! { "insert": table.name, "documents": [new] },
                false => doc! { "update": table.name, "updates": [update] },
            };
            self.push_write(command, false, false);
        }
    }

    pub fn push_write(&mut self, mut command: Document, retryable: bool, retried: bool) {
        if self.case.is_transaction() {
            return self.push(command, Order::Any);
        }
        // Waiting for the journal on every write would take most of the run's time.
        if !self.dice.one_in(30) {
            command.insert("writeConcern", doc! { "w": 1 });
        }
        if retried || retryable && self.dice.one_in(2) {
            self.case.session = Session::Retryable;
        }
        if retried {
            self.push(command.clone(), Order::Any);
        }
        self.push(command, Order::Any);
    }

    /// A filter that only this document matches: its `_id`, with or without its key.
    pub fn exactly(&mut self, table: &Table, document: &Document) -> Document {
        let mut filter = only(document, &["_id"]);
        if self.dice.one_in(2) {
            filter.extend(table.key_of(document));
        }
        filter
    }

    /// An update that leaves the key alone and works on any document.
    pub fn safe_change(&mut self) -> Bson {
        let field = self.dice.pick(&["g", "v", "x", "n", "o.q"]);
        match self.dice.below(10) {
            0 | 1 => bson!({ "$inc": { "m": 1 } }),
            2 | 3 => bson!({ "$set": { field: self.value(field) } }),
            4 => bson!({ "$unset": { field: 1 } }),
            5 => {
                bson!({ self.dice.pick(&["$push", "$addToSet", "$pull"]): { "a": self.dice.between(0, 5) } })
            }
            6 => bson!({ self.dice.pick(&["$min", "$max"]): { "n": self.value("n") } }),
            7 => bson!({ "$rename": { "x": "y" } }),
            8 => bson!([{ "$set": { "m": { "$add": [{ "$ifNull": ["$n", 0] }, 1] } } }, { "$unset": "v" }]),
            _ => bson!([{ "$replaceWith": { "$mergeObjects": ["$$ROOT", { "m": 0 }] } }]),
        }
    }

    /// A new body for a document, with its key and its place as they were.
    pub fn replacement(&mut self, document: &Document) -> Document {
        let mut body = only(document, if self.dice.one_in(2) { &["_id"] } else { &[] });
        body.extend(only(&self.fresh(), &["n", "g", "v", "t"]));
        body.extend(only(document, &["k", "j", "o", "loc"]));
        body
    }

    /// An upsert of this document or a part of it, with the key in its filter, its update or neither.
    pub fn upsert_of(&mut self, table: &Table, new: &Document, multi: bool) -> Document {
        self.case.any_field_order = true;
        let filter = self.exactly(table, new);
        let keyed = filter.len() > 1;
        let fields = only(new, if keyed { &["n", "t"] } else { &["k", "j", "o", "n", "t"] });
        let change = match self.dice.below(if multi { 4 } else { 5 }) {
            0 => bson!({ "$set": fields }),
            1 => bson!({ "$setOnInsert": fields, "$inc": { "m": 1 } }),
            2 => bson!([{ "$replaceWith": { "$mergeObjects": ["$$ROOT", { "$literal": fields }] } }]),
            3 => bson!({ "$inc": { "m": 1 } }),
            _ => new.into(),
        };
        doc! { "q": filter, "u": change, "upsert": true }
    }

    pub fn aim(&mut self, table: &'a Table) -> Document {
        let document = self.existing(table);
        if self.dice.one_in(4) { self.exactly(table, document) } else { self.filter(table) }
    }

    fn edit(&mut self, table: &'a Table, multi: bool, retried: bool) -> Document {
        let mut statement = doc! { "q": self.aim(table) };
        // A statement that changed nothing runs afresh when retried, and may then choose another document.
        statement.extend(match if retried { 0 } else { self.dice.below(12) } {
            0 => doc! { "u": { "$inc": { "m": 1 } } },
            1 => doc! { "u": { "$mul": { "x": 1 } } },
            2 => doc! { "u": { "$inc": { "items.$[e].q": 1 } }, "arrayFilters": [{ "e.q": { "$gte": 2 } }] },
            3 => doc! { "q": { "items.q": self.value("items.q") }, "u": { "$set": { "items.$.s": "b" } } },
            4 | 5 if !multi => {
                let document = self.existing(table);
                doc! { "q": self.exactly(table, document), "u": self.replacement(document) }
            }
            6 if self.variables => doc! { "u": [{ "$set": { "m": "$$low" } }] },
            _ => doc! { "u": self.safe_change() },
        });
        self.maybe_collation(&mut statement);
        statement
    }

    fn upsert(&mut self, table: &'a Table, multi: bool) -> Document {
        self.case.any_field_order = true;
        let (new, old) = (self.fresh(), self.existing(table));
        let count = doc! { "$inc": { "m": 1 } };
        let (filter, change) = match self.dice.below(9) {
            0..4 => return self.upsert_of(table, &new, multi),
            4 => (self.exactly(table, old), count),
            5 if !multi => (self.exactly(table, old), self.replacement(old)),
            6 => (table.key_of(&new), count),
            7 => {
                // It matches nothing, and then collides with the document's `_id` on any shard.
                let mut filter = table.key_of(if self.dice.one_in(2) { old } else { &new });
                filter.extend(doc! { "_id": old.get("_id"), "n": -1 });
                (filter, count)
            }
            _ => {
                let fields =
                    only(&new, if self.dice.one_in(2) { &["_id", "k", "o", "t"] } else { &["j", "t"] });
                (
                    doc! { "g": self.value("g"), "n": self.value("n") },
                    doc! { "$setOnInsert": fields, "$inc": { "m": 1 } },
                )
            }
        };
        doc! { "q": filter, "u": change, "upsert": true }
    }
}

/// An update statement's fields under the names that `findAndModify` gives them.
pub fn for_find_and_modify(statement: Document) -> Document {
    renamed(statement, &[("q", "query"), ("u", "update")])
}

pub fn renamed(statement: Document, names: &[(&str, &str)]) -> Document {
    let rename =
        |old: String| names.iter().find(|(from, _)| *from == old).map_or(old, |(_, to)| (*to).to_owned());
    statement.into_iter().map(|(name, value)| (rename(name), value)).collect()
}
