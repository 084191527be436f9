//! Several statements at once: write batches, `bulkWrite` and transactions. None leaves the server a choice.

use bson::{Document, doc};

use super::Generator;
use super::writes::{for_find_and_modify, renamed};
use crate::harness::only;
use crate::queries::differential::case::{Order, Session};
use crate::queries::differential::layout::Table;

/// What one batch has to keep in mind.
struct Batch {
    ordered: bool,
    retryable: bool,
    retried: bool,
    /// Where it takes the next existing document from. An unordered batch meets none twice,
    /// since its statements may run in any order.
    next: usize,
}

impl<'a> Generator<'a> {
    pub fn batch(&mut self, command: &str) {
        let (table, mut batch) = (self.target(), self.start_batch());
        let mut statements: Vec<_> =
            (0..=self.dice.below(6)).map(|_| self.statement(command, table, &mut batch)).collect();
        if command == "insert" && self.dice.one_in(15) {
            statements = vec![doc! { "_id": self.fresh().get("_id"), "k": [1, 2], "o": [{ "p": 1 }] }];
            self.case.near_limit = true;
        }
        let list = if command == "insert" { "documents".to_owned() } else { format!("{command}s") };
        let command = doc! { command: table.name, list: statements, "ordered": batch.ordered };
        self.push_write(command, batch.retryable, batch.retried);
    }

    pub fn bulk_write(&mut self) {
        let mut batch = self.start_batch();
        let mut operations = Vec::new();
        for _ in 0..=self.dice.below(7) {
            let (table, kind) = (self.target(), self.dice.pick(&["insert", "update", "update", "delete"]));
            let namespace = self.case.writes.iter().position(|name| *name == table.name).unwrap();
            let mut statement = self.statement(kind, table, &mut batch);
            if kind == "insert" {
                statement = doc! { "document": statement };
            } else if let Some(limit) = statement.remove("limit") {
                statement.insert("multi", limit == 0.into());
            }
            let mut operation = doc! { kind: namespace as i32 };
            operation.extend(renamed(statement, &[("q", "filter"), ("u", "updateMods")]));
            operations.push(operation);
        }
        let namespace = |name| doc! { "ns": format!("{}.{name}", self.layout.database) };
        let namespaces: Vec<_> = self.case.writes.iter().map(namespace).collect();
        let mut command =
            doc! { "bulkWrite": 1, "ops": operations, "nsInfo": namespaces, "ordered": batch.ordered };
        self.maybe(3, &mut command, "errorsOnly", |_| true);
        self.push_write(command, batch.retryable, batch.retried);
    }

    /// Reads anywhere, and writes that mostly stay with one document and so on one shard.
    pub fn transaction(&mut self) {
        self.case.session = if self.dice.one_in(4) { Session::Aborted } else { Session::Committed };
        let table = self.target();
        let home = self.existing(table);
        for _ in 0..=self.dice.below(4) {
            let document = if self.dice.one_in(10) { self.existing(table) } else { home };
            self.case.near_limit |= !std::ptr::eq(document, home);
            let filter = self.exactly(table, document);
            let command = match self.dice.below(12) {
                0..3 => doc! { "update": table.name, "updates": [{ "q": filter, "u": self.safe_change() }] },
                3 => doc! { "delete": table.name, "deletes": [{ "q": filter, "limit": 1 }] },
                4 => doc! { "insert": table.name, "documents": [self.neighbour(table, document)] },
                5 => {
                    let mut command = doc! { "findAndModify": table.name, "new": true };
                    command.extend(for_find_and_modify(doc! { "q": filter, "u": self.safe_change() }));
                    command
                }
                read => {
                    match read {
                        6..9 => self.find(),
                        9 => self.distinct(),
                        _ => {
                            let join = self.dice.one_in(3);
                            self.aggregate(join, read == 10);
                        }
                    }
                    continue;
                }
            };
            self.push(command, Order::Total);
        }
    }

    /// A new document with this one's key. If `_id` is part of the key, only a duplicate can have it.
    fn neighbour(&mut self, table: &Table, document: &Document) -> Document {
        if table.key_fields().contains(&"_id") {
            return document.clone();
        }
        let mut new = only(&self.fresh(), &["_id", "n", "g", "t"]);
        new.extend(only(document, &["k", "j", "o"]));
        new
    }

    fn start_batch(&mut self) -> Batch {
        let (ordered, retryable) = (self.dice.one_in(2), self.dice.one_in(2));
        Batch { ordered, retryable, retried: retryable && self.dice.one_in(3), next: self.dice.below(50) }
    }

    fn statement(&mut self, kind: &str, table: &'a Table, batch: &mut Batch) -> Document {
        let repeats = batch.ordered && !batch.retried && self.dice.one_in(4);
        batch.next += usize::from(!repeats);
        let old = &table.documents[batch.next % table.documents.len()];
        let one = self.exactly(table, old);
        let many = if batch.ordered && !batch.retryable { self.filter(table) } else { one.clone() };
        match (kind, self.dice.below(10)) {
            ("insert", 0..7) => self.fresh(),
            ("insert", 7) => only(&self.fresh(), &["k", "j", "o", "t"]),
            ("insert", _) => old.clone(),
            ("delete", 0..3) if !batch.retryable => doc! { "q": many, "limit": 0 },
            ("delete", 9) => doc! { "q": only(&self.fresh(), &["_id"]), "limit": 1 },
            ("delete", _) => doc! { "q": one, "limit": 1 },
            (_, 0..3) if !batch.retryable => doc! { "q": many, "u": self.safe_change(), "multi": true },
            (_, 5) => doc! { "q": one, "u": self.replacement(old) },
            (_, 6 | 7) => {
                let new = self.fresh();
                self.upsert_of(table, &new, false)
            }
            // This fails, since `t` holds a string.
            (_, 8) => doc! { "q": one, "u": { "$inc": { "t": 1 } } },
            _ => doc! { "q": one, "u": self.safe_change() },
        }
    }
}
