//! Dotted paths.

use crate::core::wire::{Doc, Value, kind};

/// What a path leads to.
pub enum Found<'a> {
    Value(Value<'a>),
    Missing,
    /// An array on the way, which makes the path stand for many values.
    InsideArray,
    /// A name on the way that appears twice, so that removing one value would uncover another.
    Repeated,
}

pub fn find<'a>(mut doc: Doc<'a>, mut path: &str) -> Found<'a> {
    loop {
        // On names this short, `split_once` takes longer to set up than to search.
        let dot = path.bytes().position(|byte| byte == b'.');
        let (name, rest) = dot.map_or((path, ""), |dot| (&path[..dot], &path[dot + 1..]));
        let mut named = doc.iter().filter(|field| field.name == name.as_bytes());
        let Some(field) = named.next() else { return Found::Missing };
        if named.next().is_some() {
            return Found::Repeated;
        }
        if rest.is_empty() {
            return Found::Value(field.value);
        }
        let Some(inner) = field.value.as_doc() else { return dead_end(field.value) };
        (doc, path) = (inner, rest);
    }
}

/// Follows `rest`, the remainder of a path as [`below`] gives it, into the value of the parent field.
pub(super) fn descend<'a>(parent: Value<'a>, rest: &str) -> Found<'a> {
    if rest.is_empty() {
        return Found::Value(parent);
    }
    parent.as_doc().map_or_else(|| dead_end(parent), |doc| find(doc, rest))
}

/// What is left of `path` below `parent`: empty if they are the same, `None` if it lies elsewhere.
pub(super) fn below<'p>(path: &'p str, parent: &[u8]) -> Option<&'p str> {
    match path.as_bytes().strip_prefix(parent)? {
        [] => Some(""),
        [b'.', ..] => path.get(parent.len() + 1..),
        _ => None,
    }
}

fn dead_end(value: Value<'_>) -> Found<'static> {
    if value.kind == kind::ARRAY { Found::InsideArray } else { Found::Missing }
}
