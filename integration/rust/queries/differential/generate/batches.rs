//! Several statements at once: write batches and `bulkWrite`. Neither leaves the server a choice.

use bson::{Document, doc};

use super::Generator;
use super::writes::renamed;
use crate::harness::only;
use crate::queries::differential::layout::Table;

/// What one batch has to keep in mind.
struct Batch {
    ordered: bool,
    retryable: bool,
    retried: bool,
    may_fail: bool,
    /// Where it takes the next existing document from. An unordered batch meets none twice,
    /// since its statements may run in any order.
    next: usize,
}

impl<'a> Generator<'a> {
    pub fn batch(&mut self, command: &str) {
        let (table, mut batch) = (self.target(), self.start_batch());
        let mut statements: Vec<_> =
            (0..=self.dice.below(6)).map(|_| self.statement(command, table, &mut batch)).collect();
        if command == "insert" && !self.case.is_transaction() && self.dice.one_in(15) {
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

    pub fn without_id(&mut self) -> Document {
        only(&self.fresh(), &["k", "j", "o", "t"])
    }

    fn start_batch(&mut self) -> Batch {
        let (ordered, is_alone) = (self.dice.one_in(2), !self.case.is_transaction());
        let retryable = is_alone && self.dice.one_in(2);
        // A failure ends a transaction, and how much of an unordered batch has run by then is open.
        let may_fail = is_alone || ordered && self.dice.one_in(4);
        let retried = retryable && self.dice.one_in(3);
        Batch { ordered, retryable, retried, may_fail, next: self.dice.below(50) }
    }

    fn statement(&mut self, kind: &str, table: &'a Table, batch: &mut Batch) -> Document {
        let repeats = batch.ordered && !batch.retried && self.dice.one_in(4);
        batch.next += usize::from(!repeats);
        let old = &table.documents[batch.next % table.documents.len()];
        let one = self.exactly(table, old);
        let many = if batch.ordered && !batch.retryable { self.filter(table) } else { one.clone() };
        match (kind, self.dice.below(10)) {
            ("insert", 7) if !self.case.is_transaction() => self.without_id(),
            ("insert", 8..) if batch.may_fail => {
                let mut new = self.fresh();
                new.insert("_id", &old["_id"]);
                new
            }
            ("insert", _) => self.fresh(),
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
            (_, 8) if batch.may_fail => doc! { "q": one, "u": { "$inc": { "t": 1 } } },
            _ => doc! { "q": one, "u": self.safe_change() },
        }
    }
}
