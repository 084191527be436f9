//! Makes cases whose outcome on one replica set is fixed, or open only in ways that the case declares.

mod batches;
mod filters;
mod joins;
mod pipelines;
mod reads;
mod summaries;
mod transactions;
mod writes;

use std::env;
use std::sync::LazyLock;

use bson::{Bson, Document, doc};

use super::case::{Case, Order, Step};
use super::dice::Dice;
use super::layout::{Layout, Table, collation};

/// More than the new documents that one case makes.
const IDS_PER_CASE: i32 = 100;

type Make = fn(&mut Generator);

const KINDS: &[(usize, &str, Make)] = &[
    (20, "find", |g| g.find()),
    (3, "search", |g| g.search()),
    (4, "count", |g| g.count()),
    (4, "distinct", |g| g.distinct()),
    (12, "aggregate", |g| g.aggregate(false, false)),
    (14, "group", |g| g.aggregate(false, true)),
    (10, "join", |g| g.aggregate(true, false)),
    (2, "store", |g| g.store()),
    (2, "invalid", |g| g.invalid()),
    (3, "insert", |g| g.batch("insert")),
    (6, "update", |g| g.update(false)),
    (3, "upsert", |g| g.update(true)),
    (2, "delete", |g| g.delete()),
    (4, "findAndModify", |g| g.find_and_modify()),
    (3, "keyChange", |g| g.key_change()),
    (1, "uniqueValues", |g| g.unique_values()),
    (2, "updateBatch", |g| g.batch("update")),
    (1, "deleteBatch", |g| g.batch("delete")),
    (2, "bulkWrite", |g| g.bulk_write()),
    (8, "transaction", |g| g.transaction()),
];

/// The kinds that `SHARDGATE_KINDS` names, or else all, each as often as its weight.
static CHOSEN: LazyLock<Vec<(&str, Make)>> = LazyLock::new(|| {
    let all: Vec<_> = KINDS.iter().map(|&(_, name, _)| name).collect();
    let names = env::var("SHARDGATE_KINDS").unwrap_or_else(|_| all.join(","));
    let weighted = |name: &str| {
        let kind = KINDS.iter().find(|kind| kind.1 == name.trim());
        let &(weight, name, make) = kind.unwrap_or_else(|| panic!("{name:?} is none of the kinds {all:?}"));
        std::iter::repeat_n((name, make), weight)
    };
    names.split(',').flat_map(weighted).collect()
});

/// The case's `index` keeps its new `_id`s apart from those that earlier cases left behind.
pub fn generate(dice: &mut Dice, layout: &Layout, index: usize) -> Case {
    let (kind, make) = dice.pick(&CHOSEN);
    let case = Case { kind, ..Case::default() };
    let next_id = 1000 + index as i32 * IDS_PER_CASE;
    let mut generator =
        Generator { dice, layout, case, next_id, names: 0, variables: false, may_join_views: false };
    make(&mut generator);
    generator.case
}

struct Generator<'a> {
    dice: &'a mut Dice,
    layout: &'a Layout,
    case: Case,
    next_id: i32,
    names: usize,
    /// Whether the command being made defines `$$low` and `$$key`.
    variables: bool,
    /// Whether its collation is the views'. If not, mongod fails only once a document reaches the join.
    may_join_views: bool,
}

impl<'a> Generator<'a> {
    fn push(&mut self, command: Document, order: Order) {
        self.case.steps.push(Step { command, order });
    }

    /// A collection or view to read.
    fn source(&mut self) -> &'static str {
        match self.dice.below(40) {
            0..26 => "c",
            26..30 => "d",
            30..34 => "v",
            // It may be barred from transactions, and which of two errors comes first is open.
            34..37 if self.case.is_transaction() => "v",
            34..37 => "w",
            37..39 => "u",
            _ => "absent",
        }
    }

    /// A collection to write.
    fn target(&mut self) -> &'a Table {
        let table = self.layout.table(self.dice.pick(&["c", "c", "c", "c", "c", "d", "d", "u"]));
        self.will_write(table.name);
        table
    }

    fn will_write(&mut self, name: &'static str) {
        if !self.case.writes.contains(&name) {
            self.case.writes.push(name);
        }
    }

    fn value(&mut self, field: &str) -> Bson {
        self.layout.palette.value(self.dice, field)
    }

    fn existing(&mut self, table: &'a Table) -> &'a Document {
        &table.documents[self.dice.below(table.documents.len())]
    }

    /// A document whose `_id` no collection has, since `_id` is unique only within a shard.
    fn fresh(&mut self) -> Document {
        self.next_id += 1;
        self.layout.palette.document(self.dice, self.next_id)
    }

    /// A field name that the pipeline hasn't used yet.
    fn name(&mut self, prefix: &str) -> String {
        self.names += 1;
        format!("{prefix}{}", self.names)
    }

    /// Adds an option to one command in so many.
    fn maybe<T: Into<Bson>>(
        &mut self,
        one_in: usize,
        command: &mut Document,
        option: &str,
        value: impl FnOnce(&mut Self) -> T,
    ) {
        if self.dice.one_in(one_in) {
            command.insert(option, value(self));
        }
    }

    fn maybe_collation(&mut self, command: &mut Document) {
        // A view refuses any collation but its own, which is worth seeing only now and then.
        let on_view = command.values().next().is_some_and(|name| matches!(name.as_str(), Some("v" | "w")));
        self.maybe(if on_view { 30 } else { 5 }, command, "collation", |g| {
            if g.dice.one_in(5) {
                doc! { "locale": "simple" }
            } else {
                collation(g.dice)
            }
        });
    }

    /// Call it before making the command's filters, which then may use the variables.
    fn maybe_let(&mut self, command: &mut Document) {
        self.maybe(8, command, "let", |g| doc! { "low": g.value("n"), "key": { "$literal": g.value("k") } });
        self.variables = command.contains_key("let");
    }
}
