//! Collects the values that a `$lookup` will search for, so that only their matches are fetched.

use std::collections::BTreeSet;

use crate::core::plan::Narrowing;
use crate::core::wire::{Doc, DocBuf, List, Value, ValueBuf, kind};

/// If the values take more bytes than this, the whole collection is fetched.
const BYTES_MAX: usize = 2 * 1024 * 1024;
/// What an array spends on each value, at most.
const ELEMENT_BYTES: usize = 9;

pub struct Values<'a> {
    narrowing: &'a Narrowing,
    /// The values so far, or `None` once they are too many or one can't be put in a filter.
    found: Option<BTreeSet<ValueBuf>>,
    bytes: usize,
}

impl<'a> Values<'a> {
    pub fn new(narrowing: &'a Narrowing) -> Self {
        Values { narrowing, found: Some(BTreeSet::new()), bytes: 0 }
    }

    pub fn add(&mut self, document: Doc) {
        if self.found.is_some() && self.descend(Some(document), &self.narrowing.local).is_none() {
            self.found = None;
        }
    }

    /// A filter that passes every document that can be joined, and perhaps others.
    pub fn filter(&self) -> Option<DocBuf> {
        let values: List = self.found.as_ref()?.iter().collect();
        Some(raw! { &self.narrowing.foreign => raw! { "$in" => values } })
    }

    fn descend(&mut self, document: Option<Doc>, path: &str) -> Option<()> {
        let (name, rest) = path.split_once('.').map_or((path, None), |(name, rest)| (name, Some(rest)));
        let Some(value) = document.and_then(|document| document.get(name)) else {
            return self.keep(Value::NULL);
        };
        let Some(array) = value.as_array() else {
            return match rest {
                Some(rest) => self.descend(value.as_doc(), rest),
                None => self.keep(value),
            };
        };
        // mongod's two query engines differ in what empty and nested arrays match.
        let is_flat = !array.is_empty() && array.values().all(|item| item.kind != kind::ARRAY);
        match rest {
            _ if self.narrowing.is_expression => None,
            None if array.is_empty() => self.keep(Value::NULL).and(self.keep(value)),
            _ if !is_flat => None,
            Some(rest) => array.values().try_for_each(|item| self.descend(item.as_doc(), rest)),
            None => array.values().try_for_each(|item| self.keep(item)),
        }
    }

    fn keep(&mut self, value: Value) -> Option<()> {
        // In `$in`, these would mean something other than themselves.
        let is_operator =
            value.as_doc().and_then(Doc::first).is_some_and(|first| first.name.starts_with(b"$"));
        if is_operator || matches!(value.kind, kind::REGEX | kind::UNDEFINED) {
            return None;
        }
        if self.found.as_mut()?.insert(value.to_buf()) {
            self.bytes += value.bytes.len() + ELEMENT_BYTES;
        }
        (self.bytes <= BYTES_MAX).then_some(())
    }
}
