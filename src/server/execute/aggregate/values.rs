//! The values by which a document takes part in a join.

use smallvec::SmallVec;

use crate::core::wire::{Doc, Value, kind};

/// The most bytes of values to search for at once.
pub const BYTES_MAX: usize = 2 * 1024 * 1024;
/// What an array spends on each value, at most.
pub const ELEMENT_BYTES: usize = 9;

#[derive(Default)]
pub struct Values<'a> {
    /// A missing field gives null.
    pub all: SmallVec<[Value<'a>; 1]>,
    /// It may also count as null or as an empty array. mongod's two query engines disagree on such cases.
    pub is_vague: bool,
    /// It is an array, or within one.
    pub is_in_array: bool,
    /// Its path leads through several arrays.
    pub is_in_arrays: bool,
    /// It has a nested array, or a value that would mean something else in an `$in`.
    pub is_odd: bool,
}

impl<'a> Values<'a> {
    pub fn at(document: Doc<'a>, path: &str) -> Self {
        let mut values = Values::default();
        values.descend(Some(document), path);
        values
    }

    /// The values of an `$in` that finds all its matches, and perhaps others.
    pub fn searched(&self) -> impl Iterator<Item = Value<'a>> {
        let vague = [Value::NULL, Value { kind: kind::ARRAY, bytes: Doc::EMPTY.bytes() }];
        self.all.iter().copied().chain(vague.into_iter().filter(|_| self.is_vague))
    }

    pub fn may_be_null(&self) -> bool {
        self.is_vague || self.all.iter().any(|value| value.kind == kind::NULL)
    }

    fn descend(&mut self, document: Option<Doc<'a>>, path: &str) {
        let (name, rest) = path.split_once('.').map_or((path, None), |(name, rest)| (name, Some(rest)));
        let Some(value) = document.and_then(|document| document.get(name)) else {
            return self.add(Value::NULL);
        };
        let Some(array) = value.as_array() else { return self.go_on(value, rest) };
        self.is_in_arrays |= self.is_in_array;
        (self.is_in_array, self.is_vague) = (true, self.is_vague || array.is_empty());
        for item in array.values() {
            match item.kind {
                kind::ARRAY => (self.is_odd, self.is_vague) = (true, true),
                _ => self.go_on(item, rest),
            }
        }
    }

    fn go_on(&mut self, value: Value<'a>, rest: Option<&str>) {
        match rest {
            Some(rest) => self.descend(value.as_doc(), rest),
            None => self.add(value),
        }
    }

    fn add(&mut self, value: Value<'a>) {
        let is_operator =
            value.as_doc().and_then(Doc::first).is_some_and(|first| first.name.starts_with(b"$"));
        self.is_odd |= is_operator || matches!(value.kind, kind::REGEX | kind::UNDEFINED);
        match value.kind == kind::UNDEFINED || (value.kind == kind::NULL && self.is_in_array) {
            true => self.is_vague = true,
            false => self.all.push(value),
        }
    }
}
