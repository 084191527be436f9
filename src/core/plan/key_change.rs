//! What an update does to the shard key.
//!
//! An update runs only if it is proven to leave the key on its shard, or is guarded there by an
//! expression that computes the new key from the document. The documents that fail that guard are *leavers*.

use crate::core::error::{Code, Error, Result};
use crate::core::key::{KeyField, KeyPattern, collates, equality, ownership_expr_over};
use crate::core::routing::{Collection, ShardId};
use crate::core::wire::{Doc, DocBuf, Element, List, Value, ValueBuf, kind};

pub enum KeyChange {
    None,
    /// The new value of each field of the key.
    Fields(Vec<NewValue>),
    /// The update is a pipeline, whose new key is known only by running it.
    Pipeline,
}

pub enum NewValue {
    Kept,
    Constant(ValueBuf),
    /// An expression over the document before the update.
    Computed(DocBuf),
}

impl KeyChange {
    /// Analyzes an update: for an existing document, or with `is_insert` for the one that an upsert makes.
    pub fn of(update: Value, pattern: &KeyPattern, is_insert: bool) -> Result<KeyChange> {
        if let Some(stages) = update.as_array() {
            return Ok(of_pipeline(stages, pattern, is_insert));
        }
        let update = update.as_doc().unwrap_or(Doc::EMPTY);
        let new_value = |path: &str| match is_replacement(update) {
            // mongod lets nothing change an `_id`.
            _ if root(path.as_bytes()) == b"_id" && !is_insert => Ok(NewValue::Kept),
            true if root(path.as_bytes()) == b"_id" && !update.has("_id") => Ok(NewValue::Kept),
            true => constant_at(Value { kind: kind::DOCUMENT, bytes: update.bytes() }, path),
            false => modified(update, path, is_insert),
        };
        let values = || pattern.fields().iter().map(|field| new_value(&field.path));
        if values().all(|value| matches!(value, Ok(NewValue::Kept))) {
            return Ok(KeyChange::None);
        }
        let values = values().collect::<Result<Vec<_>>>()?;
        let constants: Vec<Value> =
            values.iter().map(|value| value.constant().unwrap_or(Value::NULL)).collect();
        pattern
            .key_from_values(&constants)
            .map_err(|error| Error::new(Code::NOT_SINGLE_VALUE, error.to_string()))?;
        Ok(KeyChange::Fields(values))
    }

    /// The owner of the new key, if the update and `old`, the key's known fields, determine it.
    pub fn new_owner<'a>(
        &'a self,
        collection: &Collection,
        old: impl Fn(&str) -> Option<Value<'a>>,
    ) -> Option<ShardId> {
        let value = |(index, field): (usize, &KeyField)| match self {
            KeyChange::None => old(&field.path),
            KeyChange::Fields(values) if matches!(values[index], NewValue::Kept) => old(&field.path),
            KeyChange::Fields(values) => values[index].constant(),
            KeyChange::Pipeline => None,
        };
        let values: Vec<Value> =
            collection.pattern.fields().iter().enumerate().map(value).collect::<Option<_>>()?;
        Some(collection.chunks.owner(&collection.pattern.key_from_values(&values).ok()?))
    }

    /// Whether every match of the filter is sure to get the key that it has, whatever the routing.
    pub fn is_repeating(&self, pattern: &KeyPattern, filter: Doc, is_simple: bool) -> bool {
        let is_repeated = |(value, field): (&NewValue, &KeyField)| {
            let new = value.constant().filter(|new| is_simple || !collates(*new));
            matches!(value, NewValue::Kept) || (new.is_some() && new == equality(filter, &field.path))
        };
        match self {
            KeyChange::None => true,
            KeyChange::Fields(values) => values.iter().zip(pattern.fields()).all(is_repeated),
            KeyChange::Pipeline => false,
        }
    }

    /// Whether an operator makes the new key from the old one.
    pub fn is_computed(&self) -> bool {
        matches!(self, KeyChange::Fields(values) if values.iter().any(|own| matches!(own, NewValue::Computed(_))))
    }

    /// An expression for each field of the new key, over the same document as [`KeyChange::stays_on`].
    pub fn expressions(&self, pattern: &KeyPattern) -> Vec<ValueBuf> {
        let value = |(index, field): (usize, &KeyField)| match self {
            KeyChange::Fields(values) => values[index].expression(&field.path),
            _ => NewValue::Kept.expression(&field.path),
        };
        pattern.fields().iter().enumerate().map(value).collect()
    }

    /// An expression that is true if the new key is a valid one of `shard`. It is over the
    /// document before the update, or after it for a pipeline.
    pub fn stays_on(&self, collection: &Collection, shard: ShardId, is_simple: bool) -> Result<DocBuf> {
        let values = self.expressions(&collection.pattern);
        let is_owned =
            ownership_expr_over(&collection.pattern, &values, &collection.chunks.ranges_of(shard), is_simple);
        let is_invalid = values.iter().map(|value| {
            raw! { "$in" => list![raw! { "$type" => value }, list!["array", "undefined", "dbPointer"]] }
        });
        // mongod puts back an `_id` that a pipeline drops, but too late for us to see the key.
        let mut roots = collection.pattern.fields().iter().map(|field| root(field.path.as_bytes()));
        let needs_id = matches!(self, KeyChange::Pipeline) && roots.any(|root| root == b"_id");
        let lacks_id = needs_id.then(|| raw! { "$eq" => list![raw! { "$type" => "$_id" }, "missing"] });
        let is_invalid = is_invalid.chain(lacks_id);
        let is_owned = is_owned.map_err(|error| Error::unsupported(error.to_string()))?;
        Ok(raw! { "$cond" => list![raw! { "$or" => is_invalid.collect::<List>() }, false, is_owned] })
    }
}

impl NewValue {
    fn constant(&self) -> Option<Value<'_>> {
        if let NewValue::Constant(value) = self { Some(value.value()) } else { None }
    }

    fn expression(&self, path: &str) -> ValueBuf {
        match self {
            NewValue::Kept => ValueBuf::new(format!("${path}")),
            NewValue::Constant(value) => ValueBuf::new(raw! { "$literal" => value }),
            NewValue::Computed(expression) => ValueBuf::new(expression),
        }
    }
}

pub fn is_replacement(update: Doc) -> bool {
    update.first().is_none_or(|first| !first.name.starts_with(b"$"))
}

/// What an update's operators do to `path`. mongod refuses two operators on one path, so the first decides.
fn modified(update: Doc, path: &str, is_insert: bool) -> Result<NewValue> {
    for operator in update.iter().filter(|operator| is_insert || operator.name != b"$setOnInsert") {
        for change in operator.value.as_doc().unwrap_or(Doc::EMPTY) {
            let renamed_to = change.value.as_text().filter(|_| operator.name == b"$rename");
            if let Some(target) = renamed_to.filter(|target| is_related(target, path.as_bytes())) {
                return renamed_onto(change.name, target, path);
            }
            if is_related(change.name, path.as_bytes()) {
                return changed(operator.name, change, path);
            }
        }
    }
    Ok(NewValue::Kept)
}

fn changed(operator: &[u8], change: Element, path: &str) -> Result<NewValue> {
    let (old, given) = (format!("${path}"), raw! { "$literal" => change.value });
    let computed =
        |test: DocBuf, then: DocBuf| Ok(NewValue::Computed(raw! { "$cond" => list![test, then, &old] }));
    let is_missing = raw! { "$eq" => list![raw! { "$type" => &old }, "missing"] };
    let or_missing = |test: DocBuf| raw! { "$or" => list![&is_missing, test] };
    // Where the old value isn't a number, the update itself fails.
    let arithmetic = |name: &str| {
        let result = raw! { name => list![raw! { "$ifNull" => list![&old, 0] }, &given] };
        computed(or_missing(raw! { "$isNumber" => &old }), result)
    };
    // What is left of the key's path below the changed field; `None` if that is inside the key.
    let below = path.get(change.name.len()..).map(|rest| rest.trim_start_matches('.'));
    match (operator, below) {
        (b"$set" | b"$setOnInsert", Some(below)) => constant_at(change.value, below),
        (b"$unset" | b"$rename", Some(_)) => Ok(NewValue::Constant(Value::NULL.to_buf())),
        (b"$push" | b"$addToSet", Some(_)) => Err(becomes_array(path)),
        // These change only arrays, and a key has none on its path.
        (b"$pop" | b"$pull" | b"$pullAll", Some(_)) => Ok(NewValue::Kept),
        (b"$inc" | b"$mul", _) if !change.value.is_number() => Ok(NewValue::Kept),
        (b"$inc", Some("")) => arithmetic("$add"),
        (b"$mul", Some("")) => arithmetic("$multiply"),
        (b"$min", Some("")) => computed(or_missing(raw! { "$lt" => list![&given, &old] }), given.clone()),
        (b"$max", Some("")) => computed(or_missing(raw! { "$gt" => list![&given, &old] }), given.clone()),
        _ => Err(unpredictable(&String::from_utf8_lossy(operator), path)),
    }
}

fn renamed_onto(source: &[u8], target: &[u8], path: &str) -> Result<NewValue> {
    let (Ok(source), Some(below)) = (str::from_utf8(source), path.get(target.len()..)) else {
        return Err(unpredictable("$rename", path));
    };
    let is_missing = raw! { "$eq" => list![raw! { "$type" => format!("${source}") }, "missing"] };
    Ok(NewValue::Computed(
        raw! { "$cond" => list![is_missing, format!("${path}"), format!("${source}{below}")] },
    ))
}

fn constant_at(mut value: Value, path: &str) -> Result<NewValue> {
    for name in path.split('.').filter(|name| !name.is_empty()) {
        if value.kind == kind::ARRAY {
            return Err(becomes_array(path));
        }
        let mut found =
            value.as_doc().unwrap_or(Doc::EMPTY).iter().filter(|field| field.name == name.as_bytes());
        value = found.next().map_or(Value::NULL, |field| field.value);
        if found.next().is_some() {
            return Err(Error::new(
                Code::NOT_SINGLE_VALUE,
                format!("the update gives the shard key's field {name} twice"),
            ));
        }
    }
    Ok(NewValue::Constant(value.to_buf()))
}

fn of_pipeline(stages: Doc, pattern: &KeyPattern, is_insert: bool) -> KeyChange {
    let roots = Vec::from_iter(pattern.fields().iter().map(|field| root(field.path.as_bytes())));
    let is_immutable = !is_insert && pattern.is_within_id();
    if is_immutable || spares(stages, &roots) { KeyChange::None } else { KeyChange::Pipeline }
}

/// Whether an update's pipeline is sure to leave these top-level fields as they are.
pub fn spares(stages: Doc, roots: &[&[u8]]) -> bool {
    let is_free = |path: &[u8]| !roots.contains(&root(path));
    stages.docs().flat_map(Doc::iter).all(|stage| {
        match (stage.name, stage.value.as_doc(), stage.value.as_array()) {
            (b"$set" | b"$addFields", Some(fields), _) => fields.iter().all(|field| is_free(field.name)),
            (b"$unset", _, Some(paths)) => paths.values().all(|path| path.as_text().is_some_and(is_free)),
            (b"$unset", _, None) => stage.value.as_text().is_some_and(is_free),
            _ => false,
        }
    })
}

pub fn root(path: &[u8]) -> &[u8] {
    path.split(|&byte| byte == b'.').next().unwrap_or(path)
}

/// Whether one path is the other, or lies within it.
fn is_related(a: &[u8], b: &[u8]) -> bool {
    a.split(|&byte| byte == b'.').zip(b.split(|&byte| byte == b'.')).all(|(a, b)| a == b)
}

fn becomes_array(path: &str) -> Error {
    Error::new(
        Code::NOT_SINGLE_VALUE,
        format!("the update would put an array in the shard key, at {path}; a key is one value"),
    )
}

fn unpredictable(operator: &str, path: &str) -> Error {
    let cause = format!(
        "the shard key {path} can't be changed by this {operator}, since its new shard can't be told"
    );
    Error::new(Code::INVALID_OPTIONS, format!("{cause}; $set the whole key instead"))
}
