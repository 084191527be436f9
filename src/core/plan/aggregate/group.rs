//! Splits a grouping stage into partial groups on the shards, and the stages that combine them.

use super::accumulators::{Order, Totals};
use super::stage::{is_flag, is_plain_path, name, operand, spec};
use crate::core::wire::{Builder, Doc, DocBuf, Value, ValueBuf};

pub struct Halves {
    pub partial: DocBuf,
    pub combining: Combining,
    /// The stages that follow once all groups are complete.
    pub later: Vec<DocBuf>,
}

/// How partial groups become whole ones.
pub struct Combining {
    pub stages: Vec<DocBuf>,
    /// The partial groups of one group all have the same `_id`.
    pub is_by_id: bool,
    /// If a partial group that is alone needs no more work: each field of the result, with its partial field.
    pub lone: Option<Vec<(String, String)>>,
}

/// `None` if the result wouldn't be exact. With `may_fail`, the stages may also fail where the whole wouldn't.
pub fn split_group(stage: &DocBuf, order: Order, may_fail: bool) -> Option<Halves> {
    let count = raw! { "count" => raw! { "$sum" => 1 } };
    match name(stage) {
        "$group" => group(operand(stage).as_doc()?, order, may_fail),
        "$count" => {
            let field = operand(stage).as_str().filter(|field| is_plain_path(field) && *field != "_id")?;
            let sum = raw! { "_id" => Value::NULL, field => raw! { "$sum" => format!("${field}") } };
            let stages = vec![raw! { "$group" => sum }, raw! { "$unset" => "_id" }];
            let combining = Combining { stages, is_by_id: false, lone: None };
            Some(Halves { partial: stage.clone(), combining, later: Vec::new() })
        }
        "$sortByCount" => {
            let by = operand(stage);
            by.as_text()
                .or(spec(stage).first().map(|first| first.name))
                .filter(|text| text.starts_with(b"$"))?;
            let later = vec![raw! { "$sort" => raw! { "count" => -1 } }];
            Some(Halves { later, ..group(count.doc().with("_id", by).doc(), order, may_fail)? })
        }
        "$bucket" => {
            let bucket = operand(stage).as_doc()?;
            let output = bucket.get("output").map_or(Some(count.doc()), Value::as_doc)?;
            let mut totals =
                Totals::of(output, order, may_fail).filter(|totals| totals.members.is_empty())?;
            let partial = raw! { "$bucket" => bucket.with("output", totals.partial.finish()) };
            let later = vec![raw! { "$sort" => raw! { "_id" => 1 } }];
            Some(Halves { partial, combining: totals.combined("$_id"), later })
        }
        _ => None,
    }
}

fn group(group: Doc, order: Order, may_fail: bool) -> Option<Halves> {
    let id = group.get("_id").filter(|_| group.iter().filter(|field| field.name == b"_id").count() == 1)?;
    let mut totals = Totals::of(group.without(&["_id"]).finish().doc(), order, may_fail)?;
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
    Some(Halves {
        partial: raw! { "$group" => partial },
        combining: totals.combined(merge_id),
        later: Vec::new(),
    })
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
