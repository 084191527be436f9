//! Reading stages. Whatever is malformed counts as unknown, and so reaches a shard as it is.

use crate::core::wire::{Doc, DocBuf, Encode, List, Value, kind};

/// The stage's name, such as `$match`. It is empty unless the stage has exactly one field.
pub fn name(stage: &DocBuf) -> &str {
    let mut fields = stage.doc().iter();
    match (fields.next(), fields.next()) {
        (Some(only), None) => str::from_utf8(only.name).unwrap_or_default(),
        _ => "",
    }
}

pub fn operand(stage: &DocBuf) -> Value<'_> {
    stage.doc().first().map_or(Value::NULL, |field| field.value)
}

/// The stage's operand if that is a document, or else an empty one.
pub fn spec(stage: &DocBuf) -> Doc<'_> {
    operand(stage).as_doc().unwrap_or(Doc::EMPTY)
}

/// The filter of a `$match`.
pub fn filter(stage: &DocBuf) -> Option<Doc<'_>> {
    operand(stage).as_doc().filter(|_| name(stage) == "$match")
}

/// The operand of a valid `$skip` or `$limit`.
pub fn page(stage: &DocBuf) -> Option<u64> {
    let least = match name(stage) {
        "$skip" => 0,
        "$limit" => 1,
        _ => return None,
    };
    operand(stage).as_int().filter(|&count| count >= least).map(|count| count as u64)
}

pub fn limit(count: u64) -> DocBuf {
    raw! { "$limit" => count.clamp(1, i64::MAX as u64) as i64 }
}

/// Whether the stage gives exactly one document for each input document, from that document alone.
pub fn is_reshaping(stage: &DocBuf) -> bool {
    matches!(name(stage), "$project" | "$set" | "$addFields" | "$unset" | "$replaceRoot" | "$replaceWith")
}

pub fn is_lookup(stage: &DocBuf) -> bool {
    matches!(name(stage), "$lookup" | "$graphLookup")
}

/// Whether each shard can run the stage on its own documents.
pub fn is_per_document(stage: &DocBuf) -> bool {
    is_reshaping(stage) || filter(stage).is_some() || matches!(name(stage), "$unwind" | "$redact")
}

/// Whether the stage groups its input, so that its output has only the fields that it computes.
pub fn is_grouping(stage: &DocBuf) -> bool {
    matches!(name(stage), "$group" | "$count" | "$sortByCount" | "$bucket" | "$bucketAuto")
}

pub fn is_output(stage: &DocBuf) -> bool {
    matches!(name(stage), "$out" | "$merge")
}

/// Whether a `$project` names what it drops, and not what it keeps.
pub fn is_exclusion(projection: Doc) -> bool {
    fn drops(value: Value) -> bool {
        match value.as_doc() {
            Some(inner) => inner.iter().any(|field| !field.name.starts_with(b"$") && drops(field.value)),
            None => is_flag(value) && !is_set(value),
        }
    }
    let is_alone = projection.iter().count() == 1;
    projection
        .iter()
        .any(|field| (is_alone || field.name != b"_id" || !is_flag(field.value)) && drops(field.value))
}

/// Whether the value is a number or a boolean, which in a projection keeps or drops a field.
pub fn is_flag(value: Value) -> bool {
    value.is_number() || value.kind == kind::BOOL
}

pub fn is_set(flag: Value) -> bool {
    let zero = Value { kind: kind::INT32, bytes: &[0; 4] };
    flag.as_bool().unwrap_or_else(|| crate::core::key::compare(flag, zero).is_ne())
}

/// Whether any field name or string, at any depth, passes the test.
pub fn mentions(doc: Doc, test: &impl Fn(&[u8]) -> bool) -> bool {
    doc.iter().any(|field| {
        test(field.name)
            || field.value.as_text().is_some_and(test)
            || field.value.as_doc().or(field.value.as_array()).is_some_and(|inner| mentions(inner, test))
    })
}

/// Whether the stage may give another result each time it runs.
pub fn is_random(stage: Doc) -> bool {
    mentions(stage, &|text| matches!(text, b"$rand" | b"$sample" | b"$sampleRate" | b"$function"))
}

/// An expression that fails with this text. It reads `operand`, or mongod would evaluate it while it plans.
pub fn failure(text: &str, operand: impl Encode) -> DocBuf {
    raw! { "$toInt" => raw! { "$concat" => list![text, raw! { "$type" => list![operand] }] } }
}

/// The value by which `$sort` orders a field. It fails on an array and on undefined, which have rules of their own.
pub fn sort_value(field: &str) -> DocBuf {
    let is_odd = raw! { "$in" => list![raw! { "$type" => field }, list!["array", "undefined"]] };
    let plain = raw! { "$ifNull" => list![field, Value::NULL] };
    raw! { "$cond" => list![is_odd, failure("a sort key is of the type ", field), plain] }
}

/// Whether a stage would notice a field that the proxy adds to its documents.
pub fn sees_every_field(stage: &DocBuf) -> bool {
    name(stage) == "$redact" || mentions(stage.doc(), &|text| text == b"$jsonSchema")
}

/// Whether the path means the same in a filter, an index and an expression.
pub fn is_plain_path(path: &str) -> bool {
    let is_plain = |part: &str| !part.starts_with('$') && !part.bytes().all(|byte| byte.is_ascii_digit());
    path.split('.').all(is_plain) && !path.contains('\0')
}

/// The path in an expression such as `"$a.b"`.
pub fn field_path(expression: Value<'_>) -> Option<&str> {
    expression.as_str()?.strip_prefix('$').filter(|path| is_plain_path(path))
}

pub fn root(path: &[u8]) -> &[u8] {
    path.split(|&byte| byte == b'.').next().unwrap_or_default()
}

/// The stages of a pipeline. `None` unless the value is an array of documents.
pub fn stages(pipeline: Value) -> Option<Vec<DocBuf>> {
    pipeline.as_array()?.values().map(|stage| stage.as_doc().map(Doc::to_buf)).collect()
}

pub fn pipeline(stages: &[DocBuf]) -> List {
    stages.iter().collect()
}
