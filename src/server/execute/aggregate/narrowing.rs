//! Collects the values that a `$lookup` will search for, so that only their matches are fetched.

use std::collections::BTreeSet;

use super::values::{BYTES_MAX, ELEMENT_BYTES, Values};
use crate::core::plan::Narrowing;
use crate::core::wire::{Doc, DocBuf, List, ValueBuf};

pub struct Wanted<'a> {
    narrowing: &'a Narrowing,
    /// The values so far, or `None` once they are too many or one can't be put in a filter.
    found: Option<BTreeSet<ValueBuf>>,
    bytes: usize,
}

impl<'a> Wanted<'a> {
    pub fn new(narrowing: &'a Narrowing) -> Self {
        Wanted { narrowing, found: Some(BTreeSet::new()), bytes: 0 }
    }

    pub fn add(&mut self, document: Doc) {
        let Some(found) = &mut self.found else { return };
        let own = Values::at(document, &self.narrowing.local);
        for value in own.searched() {
            if found.insert(value.to_buf()) {
                self.bytes += value.bytes.len() + ELEMENT_BYTES;
            }
        }
        if own.is_odd || (own.is_in_array && self.narrowing.is_expression) || self.bytes > BYTES_MAX {
            self.found = None;
        }
    }

    /// A filter that passes every document that can be joined, and perhaps others.
    pub fn filter(&self) -> Option<DocBuf> {
        let values: List = self.found.as_ref()?.iter().collect();
        Some(raw! { &self.narrowing.foreign => raw! { "$in" => values } })
    }
}
