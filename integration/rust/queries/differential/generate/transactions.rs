//! Transactions that read and write anywhere.

use bson::doc;

use super::Generator;
use super::writes::for_find_and_modify;
use crate::harness::only;
use crate::queries::differential::case::{Order, Session};

impl Generator<'_> {
    pub fn transaction(&mut self) {
        self.case.session = if self.dice.one_in(6) { Session::Aborted } else { Session::Committed };
        self.case.loses_parts = self.dice.one_in(2);
        // The oracle can list the documents that a server may choose from only before anything has changed.
        match self.dice.below(10) {
            6 => self.update(false),
            7 => self.update(true),
            8 => self.delete(),
            9 => self.find_and_modify(),
            _ => {}
        }
        for _ in 0..=self.dice.below(5) {
            self.variables = false;
            if self.dice.one_in(3) { self.read_in_transaction() } else { self.write_in_transaction() }
        }
        // The generators couldn't tell where these documents are, nor how their `_id`s sort, so nothing follows.
        match self.dice.below(8) {
            6 => self.reinsert_under_another_key(),
            7 => self.insert_without_ids(),
            _ => {}
        }
        let level = self.dice.pick(&[None, Some("local"), Some("majority"), Some("snapshot")]);
        if let Some(level) = level {
            self.case.steps[0].command.insert("readConcern", doc! { "level": level });
        }
    }

    fn read_in_transaction(&mut self) {
        match self.dice.below(6) {
            0..3 => self.find(),
            3 => self.distinct(),
            kind => {
                let join = self.dice.one_in(3);
                self.aggregate(join, kind == 4);
            }
        }
    }

    fn write_in_transaction(&mut self) {
        match self.dice.below(10) {
            0..3 => self.batch("update"),
            3 => self.batch("insert"),
            4 => self.batch("delete"),
            5 => self.bulk_write(),
            6 | 7 => self.write_without_plain_id(),
            _ => self.modify_first(),
        }
    }

    /// Only one document matches, but the proxy must ask the shard which.
    fn write_without_plain_id(&mut self) {
        let table = self.target();
        let filter = doc! { "$expr": { "$eq": ["$_id", self.existing(table).get("_id")] } };
        let command = if self.dice.one_in(3) {
            doc! { "delete": table.name, "deletes": [{ "q": filter, "limit": 1 }] }
        } else {
            doc! { "update": table.name, "updates": [{ "q": filter, "u": self.safe_change() }] }
        };
        self.push(command, Order::Total);
    }

    /// A `findAndModify` whose sort leaves no choice.
    fn modify_first(&mut self) {
        let table = self.target();
        let mut command = doc! { "findAndModify": table.name };
        let mut sort = self.sort();
        sort.insert("_id", self.direction());
        let mut statement = doc! { "q": self.aim(table), "sort": sort };
        statement.extend(match self.dice.below(4) {
            3 => doc! { "remove": true },
            form => doc! { "u": self.safe_change(), "new": form > 0 },
        });
        command.extend(for_find_and_modify(statement));
        self.maybe_collation(&mut command);
        self.push(command, Order::Total);
    }

    /// This is how an application takes a document to another shard.
    fn reinsert_under_another_key(&mut self) {
        let table = self.target();
        let old = self.existing(table);
        self.case.near_limit = self.layout.pause.is_some() && table.name == "c";
        let mut new = self.fresh();
        new.extend(only(old, &["_id"]));
        let delete = doc! { "q": self.exactly(table, old), "limit": 1 };
        self.push(doc! { "delete": table.name, "deletes": [delete] }, Order::Total);
        self.push(doc! { "insert": table.name, "documents": [new] }, Order::Total);
    }

    fn insert_without_ids(&mut self) {
        let table = self.target();
        let documents = Vec::from_iter((0..=self.dice.below(3)).map(|_| self.without_id()));
        self.push(doc! { "insert": table.name, "documents": documents }, Order::Total);
    }
}
