//! Carries sort keys and `$meta` scores through stages, in fields that the stages must not notice.

use super::stage::{self, is_exclusion, is_grouping, mentions, name, operand, pipeline, spec};
use crate::core::wire::{Builder, Doc, DocBuf, List, Value, ValueBuf};

/// The kinds of `$meta` that only the shard which read a document can give.
const METADATA: [&str; 5] = ["textScore", "geoNearDistance", "geoNearPoint", "indexKey", "recordId"];

/// Metadata doesn't leave a shard. Gives the stages that put what `later` needs of it into fields,
/// and `later` as it must then be.
pub fn keep_metadata(later: &[DocBuf]) -> (Vec<DocBuf>, Vec<DocBuf>) {
    let (mut saving, mut later) = (Vec::new(), later.to_vec());
    for kind in METADATA {
        if later.iter().any(|stage| reads_metadata(stage, kind)) {
            // A pipeline may be split twice, and the second split must not reuse the field of the first.
            let mut field = format!("_shardgate_{kind}");
            while later.iter().any(|stage| mentions(stage.doc(), &|text| text == field.as_bytes())) {
                field.push('_');
            }
            saving.push(raw! { "$set" => raw! { &field => raw! { "$meta" => kind } } });
            later = from_field(&later, kind, &field);
        }
    }
    (saving, later)
}

/// `stage`, changed so that `field` comes through it and isn't part of `$$ROOT`.
pub fn carrying(stage: &DocBuf, field: &str) -> DocBuf {
    let stage = map_expressions(stage, &|value| {
        let is_whole = matches!(value.as_str(), Some("$$ROOT" | "$$CURRENT"));
        is_whole.then(|| ValueBuf::new(raw! { "$unsetField" => raw! { "field" => field, "input" => value } }))
    });
    let with_field = |root: Value| {
        let set = raw! { "field" => field, "input" => "$$new", "value" => format!("${field}") };
        let is_object = raw! { "$eq" => list![raw! { "$type" => "$$new" }, "object"] };
        let choice = raw! { "$cond" => list![is_object, raw! { "$setField" => set }, "$$new"] };
        raw! { "$let" => raw! { "vars" => raw! { "new" => root }, "in" => choice } }
    };
    let spec = spec(&stage);
    match name(&stage) {
        "$project" if !spec.is_empty() && !is_exclusion(spec) => {
            raw! { "$project" => spec.with(field, true) }
        }
        "$replaceWith" => raw! { "$replaceWith" => with_field(operand(&stage)) },
        "$replaceRoot" if !spec.is_empty() => {
            raw! { "$replaceRoot" => spec.with("newRoot", spec.get("newRoot").map(with_field)) }
        }
        _ => stage,
    }
}

/// Replaces values in the expressions over the stage's own input; its sub-pipelines are left alone.
pub fn map_expressions(stage: &DocBuf, replace: &impl Fn(Value) -> Option<ValueBuf>) -> DocBuf {
    let within = |names: &[&str]| {
        map_fields(spec(stage), |name, value| match names.iter().any(|own| own.as_bytes() == name) {
            true => map_expression(value, replace),
            false => value.to_buf(),
        })
    };
    match (name(stage), operand(stage).as_doc()) {
        ("$match", Some(filter)) => raw! { "$match" => map_filter(filter, replace) },
        (name @ ("$lookup" | "$graphLookup" | "$merge"), Some(_)) => {
            raw! { name => within(&["let", "startWith"]) }
        }
        (
            "" | "$match" | "$sort" | "$unwind" | "$unset" | "$count" | "$facet" | "$unionWith" | "$geoNear",
            _,
        ) => stage.clone(),
        (name, _) => raw! { name => map_expression(operand(stage), replace) },
    }
}

pub fn map_fields(doc: Doc, mut map: impl FnMut(&[u8], Value) -> ValueBuf) -> DocBuf {
    let mut mapped = Builder::new();
    for field in doc {
        mapped.put(field.name, map(field.name, field.value));
    }
    mapped.finish()
}

fn map_filter(filter: Doc, replace: &impl Fn(Value) -> Option<ValueBuf>) -> DocBuf {
    map_fields(filter, |name, value| match (name, stage::stages(value)) {
        (b"$expr", _) => map_expression(value, replace),
        (b"$and" | b"$or" | b"$nor", Some(clauses)) => {
            ValueBuf::new(clauses.iter().map(|clause| map_filter(clause.doc(), replace)).collect::<List>())
        }
        _ => value.to_buf(),
    })
}

fn map_expression(value: Value, replace: &impl Fn(Value) -> Option<ValueBuf>) -> ValueBuf {
    if let Some(replacement) = replace(value) {
        return replacement;
    }
    match (value.as_doc(), value.as_array()) {
        (Some(doc), _) => ValueBuf::new(map_fields(doc, |name, inner| match (name, inner.as_doc()) {
            (b"$literal" | b"$const", _) | (b"sortBy", Some(_)) => inner.to_buf(),
            _ => map_expression(inner, replace),
        })),
        (_, Some(array)) => {
            ValueBuf::new(array.values().map(|item| map_expression(item, replace)).collect::<List>())
        }
        _ => value.to_buf(),
    }
}

fn is_metadata(value: Value, kind: &str) -> bool {
    value.as_doc().is_some_and(|doc| doc.str("$meta") == Some(kind) && doc.iter().count() == 1)
}

fn reads_metadata(stage: &DocBuf, kind: &str) -> bool {
    if !mentions(stage.doc(), &|text| text == kind.as_bytes()) || stage::is_output(stage) {
        return false;
    }
    match name(stage) {
        "$facet" => {
            spec(stage).values().filter_map(stage::stages).flatten().any(|inner| reads_metadata(&inner, kind))
        }
        _ => reading_field(stage, kind, "field") != *stage,
    }
}

fn from_field(stages: &[DocBuf], kind: &str, field: &str) -> Vec<DocBuf> {
    let readers = stages.iter().rposition(|stage| reads_metadata(stage, kind)).map_or(0, |last| last + 1);
    let mut changed = Vec::new();
    for (index, stage) in stages[..readers].iter().enumerate() {
        if name(stage) == "$facet" {
            let facet = |_: &[u8], facet: Value| match stage::stages(facet).filter(|inner| !inner.is_empty())
            {
                Some(inner) => ValueBuf::new(pipeline(&from_field(&inner, kind, field))),
                None if facet.as_array().is_some_and(Doc::is_empty) => {
                    ValueBuf::new(list![raw! { "$unset" => field }])
                }
                None => facet.to_buf(),
            };
            changed.push(raw! { "$facet" => map_fields(spec(stage), facet) });
        } else {
            let parts = without_mixed_projection(stage, kind);
            changed.extend(parts.iter().map(|part| reading_field(&carrying(part, field), kind, field)));
        }
        if is_grouping(stage) || name(stage) == "$facet" {
            return [&changed, &stages[index + 1..]].concat();
        }
    }
    changed.push(raw! { "$unset" => field });
    [&changed, &stages[readers..]].concat()
}

/// Splits an exclusion `$project` that also adds `$meta` in two. The `$meta` is about to become a field path,
/// and an exclusion allows no such expression.
fn without_mixed_projection(stage: &DocBuf, kind: &str) -> Vec<DocBuf> {
    let (added, dropped): (Vec<_>, Vec<_>) =
        spec(stage).iter().partition(|field| is_metadata(field.value, kind));
    if name(stage) != "$project" || !is_exclusion(spec(stage)) || added.is_empty() {
        return vec![stage.clone()];
    }
    vec![
        raw! { "$project" => Builder::new().extend(dropped).finish() },
        raw! { "$set" => Builder::new().extend(added).finish() },
    ]
}

fn reading_field(stage: &DocBuf, kind: &str, field: &str) -> DocBuf {
    let path = ValueBuf::new(format!("${field}"));
    let stage = map_expressions(stage, &|value| is_metadata(value, kind).then(|| path.clone()));
    match name(&stage) {
        "$sort" if !spec(&stage).is_empty() => {
            raw! { "$sort" => sorting_by_field(spec(&stage), kind, field) }
        }
        name @ ("$group" | "$bucket" | "$bucketAuto" | "$setWindowFields") => {
            raw! { name => map_sorts(operand(&stage), kind, field) }
        }
        _ => stage,
    }
}

/// Rewrites the `sortBy` of accumulators and windows to use `field` in place of `$meta`.
fn map_sorts(value: Value, kind: &str, field: &str) -> ValueBuf {
    let Some(doc) = value.as_doc() else { return value.to_buf() };
    ValueBuf::new(map_fields(doc, |name, inner| match (name, inner.as_doc()) {
        (b"sortBy", Some(sort)) => ValueBuf::new(sorting_by_field(sort, kind, field)),
        (b"$literal", _) => inner.to_buf(),
        _ => map_sorts(inner, kind, field),
    }))
}

/// Replaces a `$meta` sort key with `field`. A sort by `$meta` descends, so this one does too.
fn sorting_by_field(sort: Doc, kind: &str, field: &str) -> DocBuf {
    let mut changed = Builder::new();
    for part in sort {
        match is_metadata(part.value, kind) {
            true => changed.put(field, -1),
            false => changed.put(part.name, part.value),
        };
    }
    changed.finish()
}
