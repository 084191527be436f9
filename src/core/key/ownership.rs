//! The aggregation expression by which a shard tests whether a key lies in given ranges.
//!
//! The ranges' bounds cut the key space into stretches that are in turn inside and outside, so the
//! test is a binary search among those edges.

use super::error::KeyError;
use super::order::collates;
use super::pattern::{KeyField, KeyPattern};
use super::range::{Key, KeyRange};
use crate::core::wire::{DocBuf, Encode, List, Value, ValueBuf, kind};

/// Above this, parsing a tree of `$cond` for each query costs a shard more than a `$reduce` does.
const TREE_EDGES_MAX: usize = 60;

/// An expression that is true exactly for documents whose key lies in one of the sorted, disjoint
/// ranges. `simple_collation` describes the collation of the command that will carry it.
pub fn ownership_expr(
    pattern: &KeyPattern,
    ranges: &[KeyRange],
    simple_collation: bool,
) -> Result<DocBuf, KeyError> {
    let paths: Vec<_> =
        pattern.fields().iter().map(|field| ValueBuf::new(format!("${}", field.path))).collect();
    ownership_expr_over(pattern, &paths, ranges, simple_collation)
}

/// Like [`ownership_expr`], for a key whose fields are computed by `values`, one expression each, before
/// hashing. The result means nothing where an expression gives an array.
pub fn ownership_expr_over(
    pattern: &KeyPattern,
    values: &[ValueBuf],
    ranges: &[KeyRange],
    simple_collation: bool,
) -> Result<DocBuf, KeyError> {
    pattern.check_count(values.len())?;
    let edges = edges(ranges)?;
    let starts_inside = ranges.first().is_some_and(|first| first.min.is_min());
    if edges.is_empty() {
        return Ok(literal(starts_inside));
    }
    let mut parts = Vec::new();
    let mut proofed = Vec::new();
    for (index, (field, value)) in pattern.fields().iter().zip(values).enumerate() {
        let bounds = edges.iter().filter_map(|edge| edge.values().nth(index));
        let is_proofed = !simple_collation && needs_proofing(field, bounds)?;
        parts.push(ValueBuf::new(part_expr(field, value, is_proofed)));
        proofed.push(is_proofed);
    }
    let edges: Vec<_> = edges.iter().map(|edge| edge_value(edge, &proofed)).collect();
    let search = if edges.len() <= TREE_EDGES_MAX { tree } else { reduce };
    Ok(
        raw! { "$let" => raw! { "vars" => raw! { "key" => tuple(&parts) }, "in" => search(&edges, starts_inside) } },
    )
}

/// The bounds in order, less the outermost two, which must stay open to admit MinKey and MaxKey.
fn edges(ranges: &[KeyRange]) -> Result<Vec<&Key>, KeyError> {
    let bounds = || ranges.iter().flat_map(|range| [&range.min, &range.max]);
    let is_sorted = bounds().is_sorted() && ranges.iter().all(|range| range.min != range.max);
    if !is_sorted {
        return Err(KeyError::UnsortedRanges);
    }
    Ok(bounds().filter(|bound| !bound.is_min() && !bound.is_max()).collect())
}

/// Whether a collation could change how this field compares with its bounds.
fn needs_proofing<'a>(field: &KeyField, bounds: impl Iterator<Item = Value<'a>>) -> Result<bool, KeyError> {
    bounds.filter(|&bound| collates(bound)).try_fold(false, |_, bound| match bound.as_text() {
        Some(_) => Ok(true),
        None => Err(KeyError::CollatedBound { path: field.path.clone() }),
    })
}

/// Computes one field's part of the key.
fn part_expr(field: &KeyField, value: &ValueBuf, is_proofed: bool) -> DocBuf {
    let value = raw! { "$ifNull" => list![value, Value::NULL] };
    if field.hashed {
        return raw! { "$toHashedIndexKey" => value };
    }
    if !is_proofed {
        return value;
    }
    let replace = |input: DocBuf, find: &str, replacement: &str| {
        raw! { "$replaceAll" => raw! { "input" => input, "find" => find, "replacement" => replacement } }
    };
    // `$substrBytes` is there to turn a symbol into a string.
    let text = raw! { "$substrBytes" => list!["$$part", 0, -1] };
    let name = replace(replace(text, "\x01", "\x01\x02"), "\0", "\x01\x01");
    let as_name = raw! { "$arrayToObject" => list![list![raw! { "k" => name, "v" => 1 }]] };
    let is_text = raw! { "$in" => list![raw! { "$type" => "$$part" }, list!["string", "symbol"]] };
    let proofed = raw! { "$cond" => list![is_text, list!["", as_name], list!["$$part"]] };
    raw! { "$let" => raw! { "vars" => raw! { "part" => value }, "in" => proofed } }
}

/// An edge, in the shape that [`part_expr`] gives to keys.
fn edge_value(edge: &Key, proofed: &[bool]) -> ValueBuf {
    let part = |(value, &is_proofed)| if is_proofed { proofed_value(value) } else { value.to_buf() };
    tuple(&edge.values().zip(proofed).map(part).collect::<Vec<_>>())
}

/// Encodes a bound so that no collation affects how it compares.
///
/// No collation applies to field names, so a string becomes one. The leading empty string keeps its place
/// among the other types, and the escapes, needed because names can't hold NUL, keep the order.
fn proofed_value(value: Value) -> ValueBuf {
    let Some(text) = value.as_text().filter(|_| value.kind != kind::CODE) else {
        return ValueBuf::new(list![value]);
    };
    let mut name = Vec::with_capacity(text.len());
    for &byte in text {
        match byte {
            0 | 1 => name.extend([1, byte + 1]),
            _ => name.push(byte),
        }
    }
    ValueBuf::new(list!["", raw! { name => 1 }])
}

/// Arrays compare element by element, as compound keys do.
fn tuple(parts: &[ValueBuf]) -> ValueBuf {
    match parts {
        [only] => only.clone(),
        _ => ValueBuf::new(parts.iter().collect::<List>()),
    }
}

/// The binary search as a tree of `$cond`. `starts_inside` is the answer for keys below the first edge.
fn tree(edges: &[ValueBuf], starts_inside: bool) -> DocBuf {
    let (lower, upper) = edges.split_at(edges.len() / 2);
    let Some((middle, upper)) = upper.split_first() else { return literal(starts_inside) };
    let test = |operator: &str| raw! { operator => list!["$$key", literal(middle)] };
    if lower.is_empty() {
        return test(if starts_inside { "$lt" } else { "$gte" });
    }
    let upper_starts_inside = starts_inside == (lower.len() % 2 == 1);
    raw! { "$cond" => list![test("$lt"), tree(lower, starts_inside), tree(upper, upper_starts_inside)] }
}

/// The binary search as a `$reduce`, which counts the edges at or below the key.
fn reduce(edges: &[ValueBuf], starts_inside: bool) -> DocBuf {
    let mut strides = List::new();
    let mut candidates = edges.len() + 1;
    while candidates > 1 {
        strides.push((candidates / 2) as i64);
        candidates -= candidates / 2;
    }
    // The unread first element makes an edge's index the count of edges up to it.
    let mut table = list![Value::NULL];
    table.extend(edges);
    let next = raw! { "$add" => list!["$$value", "$$this"] };
    let edge = raw! { "$arrayElemAt" => list![literal(table), &next] };
    let step = raw! { "$cond" => list![raw! { "$lt" => list!["$$key", edge] }, "$$value", &next] };
    let count = raw! { "$reduce" => raw! { "input" => literal(strides), "initialValue" => 0, "in" => step } };
    raw! { "$eq" => list![raw! { "$mod" => list![count, 2] }, i32::from(!starts_inside)] }
}

fn literal(value: impl Encode) -> DocBuf {
    raw! { "$literal" => value }
}
