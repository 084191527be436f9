//! The partial form of each accumulator, and how partial results are combined.

use std::collections::HashSet;

use super::group::Combining;
use super::stage::{failure, is_plain_path, sort_value};
use crate::core::wire::{Builder, Doc, DocBuf, Encode, Value, ValueBuf, kind};

/// From here on, a double doesn't hold every whole number.
const EXACT_MAX: f64 = 9e15;

/// The order in which documents reach the group.
#[derive(Clone, Copy)]
pub enum Order<'a> {
    /// Partial groups are combined in the order of their sources.
    Any,
    By(Doc<'a>),
    /// An order that the partial groups can't reproduce, such as that of `$geoNear` or a hinted index.
    Other,
}

/// The accumulators of one group, in their three steps.
#[derive(Default)]
pub struct Totals {
    pub partial: Builder,
    merge: Builder,
    finish: Builder,
    /// The operands of `$addToSet`. They become part of the partial groups' key, so that no partial
    /// result outgrows a document.
    pub members: Vec<(String, ValueBuf)>,
    /// Forms may be used that fail on rare values, or whose partial result may outgrow a document.
    may_fail: bool,
    /// Whether the accumulator being added has a partial result that is final if it is the only one.
    is_final: bool,
    lone: Option<Vec<(String, String)>>,
}

impl Totals {
    pub fn of(accumulators: Doc, order: Order, may_fail: bool) -> Option<Self> {
        let mut totals = Totals { may_fail, lone: Some(Vec::new()), ..Totals::default() };
        let mut names = HashSet::from([&b"_id"[..]]);
        for (index, field) in accumulators.iter().enumerate() {
            let is_plain =
                !field.name.is_empty() && !field.name.starts_with(b"$") && !field.name.contains(&b'.');
            let accumulator = field.value.as_doc().filter(|doc| doc.iter().count() == 1)?.first()?;
            if !is_plain || !names.insert(field.name) || accumulator.value.kind == kind::ARRAY {
                return None;
            }
            let operator = str::from_utf8(accumulator.name).ok()?;
            let (partial, name) = (format!("p{index}"), str::from_utf8(field.name).ok()?);
            totals.is_final = false;
            let result = totals.add(&partial, operator, accumulator.value, order)?;
            totals.finish.put(name, result);
            totals.lone = totals.lone.take().filter(|_| totals.is_final);
            totals.lone.iter_mut().for_each(|lone| lone.push((name.to_owned(), partial.clone())));
        }
        Some(totals)
    }

    /// Adds one accumulator, and gives the expression for its final value. `None` if it can't be split.
    fn add(&mut self, field: &str, operator: &str, operand: Value, order: Order) -> Option<ValueBuf> {
        let is_unsorted = matches!(order, Order::Any);
        match (operator, order) {
            ("$count", _) if operand.as_doc().is_some_and(Doc::is_empty) => self.twice(field, "$sum", 1),
            ("$sum", _) if operand.kind == kind::INT32 => self.twice(field, operator, operand),
            ("$sum", _) => {
                self.is_final = self.may_fail;
                return Some(ValueBuf::new(self.sum(field, operand)));
            }
            ("$avg", _) => {
                let (total, count) = (self.sum(field, operand), format!("{field}Count"));
                self.both(&count, "$sum", if_number(operand, 1, 0));
                let mean = raw! { "$divide" => list![total, path(&count)] };
                return Some(ValueBuf::new(raw! { "$cond" => list![path(&count), mean, Value::NULL] }));
            }
            ("$min" | "$max", _) => self.twice(field, operator, operand),
            ("$first" | "$last", _) if is_unsorted => self.twice(field, operator, operand),
            ("$first" | "$last", Order::By(sort)) => {
                let (keys, sort) = sort_keys(sort, field)?;
                self.partial.put(field, raw! { operator => raw! { "value" => operand, "keys" => keys } });
                self.pick(field, if operator == "$first" { "$top" } else { "$bottom" }, sort);
            }
            ("$top" | "$bottom", _) => {
                let spec = operand.as_doc()?;
                let (keys, sort) = sort_keys(spec.doc("sortBy")?, field)?;
                let output = raw! { "value" => spec.get("output")?, "keys" => keys };
                self.partial.put(field, raw! { operator => spec.with("output", output) });
                self.pick(field, operator, sort);
            }
            ("$addToSet", _) if self.may_fail => {
                return Some(ValueBuf::new(
                    raw! { "$setUnion" => list![self.joined(field, operator, operand)] },
                ));
            }
            ("$addToSet", _) => {
                self.members.push((field.to_owned(), operand.to_buf()));
                self.merge.put(field, raw! { operator => format!("$_id.members.{field}") });
            }
            _ if !self.may_fail => return None,
            ("$mergeObjects", _) if is_unsorted => self.twice(field, operator, operand),
            ("$stdDevPop" | "$stdDevSamp", _) => {
                return Some(ValueBuf::new(self.deviation(field, operand, operator == "$stdDevSamp")));
            }
            ("$push", Order::By(sort)) => {
                let item = raw! { "value" => operand, "keys" => sort_keys(sort, field)?.0 };
                self.partial.put(field, raw! { operator => item });
                // Like `$push`, a path leaves out missing values.
                let values =
                    raw! { "vars" => raw! { "all" => self.sorted(field, sort) }, "in" => "$$all.value" };
                return Some(ValueBuf::new(raw! { "$let" => values }));
            }
            ("$push", _) if is_unsorted => return Some(ValueBuf::new(self.joined(field, operator, operand))),
            _ => return self.several(field, operator, operand.as_doc()?, order).map(ValueBuf::new),
        }
        Some(ValueBuf::new(path(field)))
    }

    /// Adds an accumulator that keeps `n` values.
    fn several(&mut self, field: &str, operator: &str, spec: Doc, order: Order) -> Option<DocBuf> {
        let count = spec.int("n").filter(|count| (1..=i32::MAX.into()).contains(count))?;
        let slice = |all: DocBuf| {
            raw! { "$slice" => list![all, if matches!(operator, "$lastN" | "$bottomN") { -count } else { count }] }
        };
        let (name, sort) = match (operator, order) {
            ("$minN" | "$maxN", _) => {
                return Some(
                    raw! { operator => raw! { "n" => count, "input" => self.joined(field, operator, spec) } },
                );
            }
            ("$firstN" | "$lastN", Order::Any) => {
                return Some(slice(self.joined(field, operator, spec)));
            }
            ("$firstN" | "$lastN", Order::By(sort)) => ("input", sort),
            ("$topN" | "$bottomN", _) => ("output", spec.doc("sortBy")?),
            _ => return None,
        };
        let item = raw! { "value" => spec.get(name)?, "keys" => sort_keys(sort, field)?.0 };
        self.partial.put(field, raw! { operator => spec.with(name, item) });
        Some(raw! { "$map" => raw! { "input" => slice(self.sorted(field, sort)), "in" => "$$this.value" } })
    }

    /// Adds an accumulator that gives an array, and gives all its partial arrays as one.
    fn joined(&mut self, field: &str, operator: &str, operand: impl Encode) -> DocBuf {
        self.is_final = true;
        self.partial.put(field, raw! { operator => operand });
        self.merge.put(field, raw! { "$push" => path(field) });
        concatenated(field)
    }

    /// Gives the items of all partial arrays in the order of their keys.
    fn sorted(&mut self, field: &str, sort: Doc) -> DocBuf {
        let (mut item, mut by) = (raw! { "value" => "$$this.value" }.into_builder(), Builder::new());
        for (index, part) in sort.iter().enumerate() {
            let (name, key) =
                (format!("k{index}"), format!("$$this.keys.{}", String::from_utf8_lossy(part.name)));
            item.put(&name, sort_value(&key));
            by.put(name, part.value);
        }
        let items = raw! { "$map" => raw! { "input" => path(field), "in" => item.finish() } };
        self.merge.put(field, raw! { "$push" => items });
        raw! { "$sortArray" => raw! { "input" => concatenated(field), "sortBy" => by.finish() } }
    }

    /// Pools the parts' counts, means and sums of squared deviations, one part after another.
    fn deviation(&mut self, field: &str, operand: Value, is_of_sample: bool) -> DocBuf {
        let [count, mean, any] = ["Count", "Mean", "Any"].map(|suffix| format!("{field}{suffix}"));
        self.partial.put(field, raw! { "$stdDevPop" => operand });
        self.partial.put(&count, raw! { "$sum" => if_number(operand, 1, 0) });
        self.partial.put(&mean, raw! { "$avg" => operand });
        self.partial.put(&any, raw! { "$max" => if_number(operand, operand, Value::NULL) });
        // The mean of equal values may be off by a last digit, and their deviation must still be zero.
        let mean = raw! { "$toDouble" => raw! { "$cond" => list![path(field), path(&mean), path(&any)] } };
        let squares = raw! { "$multiply" => list![path(field), path(field), path(&count)] };
        let part = raw! { "n" => path(&count), "mean" => mean, "squares" => squares };
        self.merge.put(field, raw! { "$push" => raw! { "$cond" => list![path(&count), part, "$$REMOVE"] } });

        let (n, gap) = (
            raw! { "$add" => list!["$$value.n", "$$this.n"] },
            raw! { "$subtract" => list!["$$this.mean", "$$value.mean"] },
        );
        let shift = raw! { "$multiply" => list![&gap, raw! { "$divide" => list!["$$this.n", &n] }] };
        let between = raw! { "$multiply" => list![&shift, &gap, "$$value.n"] };
        let pooled = raw! {
            "n" => &n, "mean" => raw! { "$add" => list!["$$value.mean", &shift] },
            "squares" => raw! { "$add" => list!["$$value.squares", "$$this.squares", between] },
        };
        let step = raw! { "$cond" => list!["$$value.n", pooled, "$$this"] };
        let all = raw! { "$reduce" => raw! { "input" => path(field), "initialValue" => raw! { "n" => 0 }, "in" => step } };
        let freedom = raw! { "$subtract" => list!["$$all.n", i32::from(is_of_sample)] };
        let root = raw! { "$sqrt" => raw! { "$divide" => list!["$$all.squares", &freedom] } };
        let result = raw! { "$cond" => list![raw! { "$gt" => list![freedom, 0] }, root, Value::NULL] };
        raw! { "$let" => raw! { "vars" => raw! { "all" => all }, "in" => result } }
    }

    /// Adds an accumulator that also combines its own results.
    fn twice(&mut self, field: &str, operator: &str, operand: impl Encode) {
        self.is_final = true;
        self.both(field, operator, operand);
    }

    fn both(&mut self, field: &str, operator: &str, operand: impl Encode) {
        self.partial.put(field, raw! { operator => operand });
        self.merge.put(field, raw! { operator => path(field) });
    }

    fn pick(&mut self, field: &str, operator: &str, sort: DocBuf) {
        let pick = raw! { "sortBy" => sort, "output" => format!("${field}.value") };
        self.merge.put(field, raw! { operator => pick });
    }

    /// A sum has the widest type among its inputs, unless the total overflows it. A partial sum may
    /// overflow where the total doesn't.
    fn sum(&mut self, field: &str, operand: Value) -> DocBuf {
        if self.may_fail { self.plain_sum(field, operand) } else { self.exact_sum(field, operand) }
    }

    /// This fails if a partial sum may have lost digits of a long.
    fn plain_sum(&mut self, field: &str, operand: Value) -> DocBuf {
        let (total, has_long) = (path(field), format!("{field}Long"));
        self.partial.put(field, raw! { "$sum" => operand });
        self.both(&has_long, "$max", has_type(operand, "long"));
        let is_inexact = raw! { "$cond" => list![raw! { "$and" => list![path(&has_long), has_type(&total, "double")] }, raw! { "$gte" => list![raw! { "$abs" => &total }, EXACT_MAX] }, false] };
        let checked =
            raw! { "$cond" => list![is_inexact, failure("a sum of longs has become a ", &total), &total] };
        self.merge.put(field, raw! { "$sum" => checked });
        let is_widened =
            raw! { "$and" => list![has_type(&total, "long"), raw! { "$not" => path(&has_long) }] };
        let narrowed = raw! { "$convert" => raw! { "input" => &total, "to" => "int", "onError" => &total } };
        raw! { "$cond" => list![is_widened, narrowed, &total] }
    }

    /// This sums longs apart, as decimals.
    fn exact_sum(&mut self, field: &str, operand: Value) -> DocBuf {
        let (longs, is_long) = (format!("{field}Longs"), has_type(operand, "long"));
        self.both(field, "$sum", raw! { "$cond" => list![&is_long, 0, operand] });
        self.both(
            &longs,
            "$sum",
            raw! { "$cond" => list![&is_long, raw! { "$toDecimal" => list![operand] }, 0] },
        );
        let (others, longs) = (path(field), path(&longs));
        let total = raw! { "$add" => list![&others, &longs] };
        let convert = |input: &dyn Encode, to: &str, otherwise: &dyn Encode| {
            raw! { "$convert" => raw! { "input" => input, "to" => to, "onError" => otherwise } }
        };
        let branch = |case: DocBuf, then: DocBuf| raw! { "case" => case, "then" => then };
        let branches = list![
            branch(has_type(&others, "decimal"), total.clone()),
            branch(
                has_type(&others, "double"),
                raw! { "$add" => list![&others, raw! { "$toDouble" => &longs }] }
            ),
            branch(has_type(&longs, "decimal"), convert(&total, "long", &raw! { "$toDouble" => &total })),
        ];
        raw! { "$switch" => raw! { "branches" => branches, "default" => convert(&others, "int", &others) } }
    }

    pub fn combined(mut self, id: impl Encode) -> Combining {
        let group = Builder::new().put("_id", id).extend(self.merge.finish().doc()).finish();
        let result = Builder::new().put("_id", "$_id").extend(self.finish.finish().doc()).finish();
        let stages = vec![raw! { "$group" => group }, raw! { "$replaceWith" => result }];
        Combining { stages, is_by_id: self.members.is_empty(), lone: self.lone }
    }
}

/// The fields that a sort reads, as an expression, and the same sort over them under `field.keys`.
/// Not for a dotted path: where that passes through an array, `$top` orders differently from `$sort`.
fn sort_keys(sort: Doc, field: &str) -> Option<(DocBuf, DocBuf)> {
    let (mut keys, mut moved, mut names) = (Builder::new(), Builder::new(), HashSet::new());
    for part in sort {
        let name = str::from_utf8(part.name).ok()?;
        if !is_plain_path(name) || name.contains('.') || !part.value.is_number() || !names.insert(name) {
            return None;
        }
        moved.put(format!("{field}.keys.{name}"), part.value);
        keys.put(name, path(name));
    }
    (!names.is_empty()).then(|| (keys.finish(), moved.finish()))
}

fn concatenated(field: &str) -> DocBuf {
    let step = raw! { "$concatArrays" => list!["$$value", "$$this"] };
    raw! { "$reduce" => raw! { "input" => path(field), "initialValue" => list![], "in" => step } }
}

fn if_number(operand: Value, then: impl Encode, otherwise: impl Encode) -> DocBuf {
    raw! { "$cond" => list![raw! { "$isNumber" => list![operand] }, then, otherwise] }
}

fn has_type(expression: impl Encode, name: &str) -> DocBuf {
    raw! { "$eq" => list![raw! { "$type" => list![expression] }, name] }
}

fn path(field: &str) -> String {
    format!("${field}")
}
