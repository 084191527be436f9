//! Filters and sorts, with most of the weight on the shard key.

use bson::{Bson, Document, Regex, bson, doc};

use super::Generator;
use crate::queries::differential::data::{decimal, value_at};
use crate::queries::differential::layout::Table;

/// Fields that never hold an array.
pub const SCALARS: &[&str] = &["n", "g", "k", "j", "x", "o.p", "o"];

fn regex(pattern: &str, options: &str) -> Bson {
    Regex { pattern: pattern.try_into().unwrap(), options: options.try_into().unwrap() }.into()
}

impl<'a> Generator<'a> {
    pub fn filter(&mut self, table: &'a Table) -> Document {
        if self.dice.below(6) == 0 {
            doc! {}
        } else {
            self.condition(table, 2)
        }
    }

    fn condition(&mut self, table: &'a Table, depth: usize) -> Document {
        match self.dice.below(if depth == 0 { 11 } else { 16 }) {
            0..4 => {
                let field = self.dice.pick(&table.key_fields());
                doc! { field: self.test(table, field) }
            }
            4 => table.key_of(self.existing(table)),
            5 => doc! { "_id": self.test(table, "_id") },
            6..9 => {
                let field = self.dice.pick(&["n", "n", "g", "k", "j", "x", "v", "o", "o.p", "a"]);
                doc! { field: self.test(table, field) }
            }
            9 | 10 => self.special(table),
            11 | 12 => {
                let mut both = self.condition(table, depth - 1);
                both.extend(self.condition(table, depth - 1));
                both
            }
            _ => {
                let operator = self.dice.pick(&["$or", "$or", "$or", "$and", "$and", "$nor"]);
                let parts: Vec<_> =
                    (0..=self.dice.below(3)).map(|_| self.condition(table, depth - 1)).collect();
                doc! { operator: parts }
            }
        }
    }

    /// What stands to the right of a field's name.
    fn test(&mut self, table: &'a Table, field: &str) -> Bson {
        let (form, value) = (self.dice.below(20), self.operand(table, field));
        match form {
            0..3 => value,
            3 => bson!({ "$eq": value }),
            4..8 => {
                let mut values: Vec<_> =
                    (0..self.dice.below(5)).map(|_| self.operand(table, field)).collect();
                values.extend(self.dice.one_in(12).then(|| regex("^a", "")));
                bson!({ self.dice.pick(&["$in", "$in", "$in", "$nin"]): values })
            }
            8..13 => bson!({ self.dice.pick(&["$gte", "$gt", "$lte", "$lt"]): value }),
            13 | 14 => {
                let (above, below) = (self.dice.pick(&["$gte", "$gt"]), self.dice.pick(&["$lt", "$lte"]));
                bson!({ above: value, below: self.operand(table, field) })
            }
            15 => bson!({ "$ne": value }),
            16 => bson!({ "$not": { self.dice.pick(&["$gt", "$lte", "$eq"]): value } }),
            17 => bson!({ "$exists": self.dice.one_in(2) }),
            18 => bson!({ "$type": self.dice.pick(&["number", "string", "null", "object"]) }),
            _ => self.dice.pick(&[regex("^a", ""), regex("^b", "i"), bson!({ "$all": [value] }), Bson::Null]),
        }
    }

    /// Mostly a value that a document or a chunk's bound has, at times in another type or case.
    fn operand(&mut self, table: &'a Table, field: &str) -> Bson {
        let value = match self.dice.below(6) {
            4 if table.splits.first().is_some_and(|split| split.contains_key(field)) => {
                self.dice.pick(&table.splits)[field].clone()
            }
            5 if self.dice.one_in(8) => self.dice.pick(&[Bson::MinKey, Bson::MaxKey]),
            5 => self.value(field),
            _ => value_at(self.existing(table), field),
        };
        match (self.dice.below(10), value) {
            (7, Bson::Int32(number)) => Bson::Int64(number.into()),
            (8, Bson::Int32(number)) => Bson::Double(number.into()),
            (9, Bson::Int32(number)) => decimal(&format!("{number}.0")),
            (8 | 9, Bson::String(text)) => text.to_uppercase().into(),
            (_, value) => value,
        }
    }

    fn special(&mut self, table: &'a Table) -> Document {
        if self.variables {
            let uses = [doc! { "$gte": ["$n", "$$low"] }, doc! { "$eq": ["$k", "$$key"] }];
            return doc! { "$expr": self.dice.pick(&uses) };
        }
        match self.dice.below(7) {
            0 => doc! { "n": { "$mod": [2, self.dice.between(0, 1)] } },
            1 => doc! { "a": { "$size": self.dice.between(0, 2) } },
            2 => doc! { "items": { "$elemMatch": { "q": { "$gte": self.value("items.q") } } } },
            3 => doc! { "items.s": self.value("g") },
            4 => doc! { "$expr": { "$gt": ["$n", "$j"] } },
            5 => doc! { "$jsonSchema": { "required": [self.dice.pick(&["k", "x"])] } },
            _ => {
                let (operator, field) = (self.dice.pick(&["$eq", "$lt", "$gte"]), table.key_fields()[0]);
                // mongod's plans disagree on whether a missing field is below MinKey.
                let value = Some(self.operand(table, field)).filter(|value| *value != Bson::MinKey);
                doc! { "$expr": { operator: [format!("${field}"), { "$literal": value }] } }
            }
        }
    }

    /// A sort that leaves ties. It has at most one field with arrays, as mongod refuses two.
    pub fn sort(&mut self) -> Document {
        let mut fields: Vec<_> = (0..=self.dice.below(2)).map(|_| self.dice.pick(SCALARS)).collect();
        if self.dice.one_in(3) {
            let at = self.dice.below(fields.len());
            fields[at] = self.dice.pick(&["v", "v", "a", "items.q", "v.z"]);
        }
        fields.into_iter().map(|field| (field.to_owned(), self.direction())).collect()
    }

    pub fn direction(&mut self) -> Bson {
        self.dice.pick(&[1, -1]).into()
    }
}
