//! Splits a grouping stage into partial groups on the shards, and the stages that combine them.

use std::collections::HashSet;

use super::stage::{is_flag, is_plain_path, name, operand, spec};
use crate::core::wire::{Builder, Doc, DocBuf, Encode, Value, ValueBuf, kind};

/// The order in which documents reach the group.
#[derive(Clone, Copy)]
pub enum Order<'a> {
    Any,
    By(Doc<'a>),
    /// An order that the partial groups can't reproduce, such as that of `$geoNear` or a hinted index.
    Other,
}

/// The shards' stage, and the stages that go on from its output. `None` if that wouldn't be exact.
pub fn split_group(stage: &DocBuf, order: Order) -> Option<(DocBuf, Vec<DocBuf>)> {
    let count = raw! { "count" => raw! { "$sum" => 1 } };
    match name(stage) {
        "$group" => group(operand(stage).as_doc()?, order),
        "$count" => {
            let field = operand(stage).as_str().filter(|field| is_plain_path(field) && *field != "_id")?;
            let sum = raw! { "_id" => Value::NULL, field => raw! { "$sum" => format!("${field}") } };
            Some((stage.clone(), vec![raw! { "$group" => sum }, raw! { "$unset" => "_id" }]))
        }
        "$sortByCount" => {
            let by = operand(stage);
            by.as_text()
                .or(spec(stage).first().map(|first| first.name))
                .filter(|text| text.starts_with(b"$"))?;
            let (partial, mut merge) = group(count.doc().with("_id", by).doc(), order)?;
            merge.push(raw! { "$sort" => raw! { "count" => -1 } });
            Some((partial, merge))
        }
        "$bucket" => {
            let bucket = operand(stage).as_doc()?;
            let output = bucket.get("output").map_or(Some(count.doc()), Value::as_doc)?;
            let mut totals = Totals::of(output, order).filter(|totals| totals.members.is_empty())?;
            let partial = raw! { "$bucket" => bucket.with("output", totals.partial.finish()) };
            let mut merge = totals.combined("$_id");
            merge.push(raw! { "$sort" => raw! { "_id" => 1 } });
            Some((partial, merge))
        }
        _ => None,
    }
}

fn group(group: Doc, order: Order) -> Option<(DocBuf, Vec<DocBuf>)> {
    let id = group.get("_id").filter(|_| group.iter().filter(|field| field.name == b"_id").count() == 1)?;
    let mut totals = Totals::of(group.without(&["_id"]).finish().doc(), order)?;
    let (partial_id, merge_id) = if totals.members.is_empty() {
        (id.to_buf(), ValueBuf::new("$_id"))
    } else {
        let mut members = Builder::new();
        for (name, member) in &totals.members {
            members.put(name, member);
        }
        (ValueBuf::new(raw! { "key" => id, "members" => members.finish() }), regrouping(id)?)
    };
    let partial = Builder::new().put("_id", partial_id).extend(totals.partial.finish().doc()).finish();
    Some((raw! { "$group" => partial }, totals.combined(merge_id)))
}

/// An `_id` of the same form as the client's, since the form decides if missing and null group together.
fn regrouping(id: Value) -> Option<ValueBuf> {
    let is_composite = |doc: &Doc| doc.first().is_some_and(|first| !first.name.starts_with(b"$"));
    let Some(parts) = id.as_doc().filter(is_composite) else { return Some(ValueBuf::new("$_id.key")) };
    let mut regrouped = Builder::new();
    for part in parts {
        let name = str::from_utf8(part.name).ok().filter(|_| !is_flag(part.value))?;
        regrouped.put(name, format!("$_id.key.{name}"));
    }
    Some(ValueBuf::new(regrouped.finish()))
}

/// The accumulators of one group, in their three steps.
#[derive(Default)]
struct Totals {
    partial: Builder,
    merge: Builder,
    finish: Builder,
    /// The operands of `$addToSet`. They become part of the partial groups' key, so that no partial
    /// result outgrows a document.
    members: Vec<(String, ValueBuf)>,
}

impl Totals {
    fn of(accumulators: Doc, order: Order) -> Option<Self> {
        let mut totals = Totals::default();
        let mut names = HashSet::from([&b"_id"[..]]);
        for (index, field) in accumulators.iter().enumerate() {
            let is_plain =
                !field.name.is_empty() && !field.name.starts_with(b"$") && !field.name.contains(&b'.');
            let accumulator = field.value.as_doc().filter(|doc| doc.iter().count() == 1)?.first()?;
            if !is_plain || !names.insert(field.name) || accumulator.value.kind == kind::ARRAY {
                return None;
            }
            let operator = str::from_utf8(accumulator.name).ok()?;
            let result = totals.add(&format!("p{index}"), operator, accumulator.value, order)?;
            totals.finish.put(field.name, result);
        }
        Some(totals)
    }

    /// Adds one accumulator, and gives the expression for its final value. `None` if it can't be split.
    fn add(&mut self, field: &str, operator: &str, operand: Value, order: Order) -> Option<ValueBuf> {
        match (operator, order) {
            ("$count", _) if operand.as_doc().is_some_and(Doc::is_empty) => self.both(field, "$sum", 1),
            ("$sum", _) if operand.kind == kind::INT32 => self.both(field, operator, operand),
            ("$sum", _) => return Some(ValueBuf::new(self.sum(field, operand))),
            ("$avg", _) => {
                let (total, count) = (self.sum(field, operand), format!("{field}Count"));
                self.both(
                    &count,
                    "$sum",
                    raw! { "$cond" => list![raw! { "$isNumber" => list![operand] }, 1, 0] },
                );
                let mean = raw! { "$divide" => list![total, path(&count)] };
                return Some(ValueBuf::new(raw! { "$cond" => list![path(&count), mean, Value::NULL] }));
            }
            ("$min" | "$max", _) | ("$first" | "$last", Order::Any) => self.both(field, operator, operand),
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
            ("$addToSet", _) => {
                self.members.push((field.to_owned(), operand.to_buf()));
                self.merge.put(field, raw! { operator => format!("$_id.members.{field}") });
            }
            _ => return None,
        }
        Some(ValueBuf::new(path(field)))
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
    /// overflow where the total doesn't, so longs are summed apart, as decimals.
    fn sum(&mut self, field: &str, operand: Value) -> DocBuf {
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

    fn combined(mut self, id: impl Encode) -> Vec<DocBuf> {
        let group = Builder::new().put("_id", id).extend(self.merge.finish().doc()).finish();
        let result = Builder::new().put("_id", "$_id").extend(self.finish.finish().doc()).finish();
        vec![raw! { "$group" => group }, raw! { "$replaceWith" => result }]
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

fn has_type(expression: impl Encode, name: &str) -> DocBuf {
    raw! { "$eq" => list![raw! { "$type" => list![expression] }, name] }
}

fn path(field: &str) -> String {
    format!("${field}")
}
