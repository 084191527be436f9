//! The keys that a query filter can match.

use smallvec::{SmallVec, smallvec};

use super::filter::{self, Case, PRODUCT_MAX, can_multiply};
use super::hash::{hash, hashes_of_equals};
use super::pattern::{KeyField, KeyPattern, hash_part};
use super::range::{Key, KeyRange};
use super::span::Span;
use crate::core::wire::{Doc, Value, ValueBuf, kind};

/// Bounds the memory of one set: a long value is copied once for each combination that it is in.
const SET_BYTES_MAX: usize = 32 << 20;

/// A set that holds the key of every document that a filter matches, and maybe more.
#[derive(Clone, Debug)]
pub struct KeySet(SmallVec<[Interval; 1]>);

/// The keys from `low`, which is included, to `high`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interval {
    pub low: Key,
    pub high: Key,
    pub high_inclusive: bool,
}

impl KeySet {
    /// `simple_collation` describes the collation that the query will run under, which may be the
    /// collection's default. `filter` must have passed [`Doc::validate`].
    pub fn of_filter(filter: Doc, pattern: &KeyPattern, simple_collation: bool) -> KeySet {
        if let Some(key) = plain_equality(filter, pattern, simple_collation) {
            return KeySet::point(key);
        }
        let cases = filter::cases(filter, pattern.fields(), simple_collation);
        let mut writer = Writer {
            fields: pattern.fields(),
            product_max: PRODUCT_MAX / cases.len().max(1),
            bytes_left: SET_BYTES_MAX,
            intervals: SmallVec::new(),
        };
        match cases.iter().try_for_each(|case| writer.extend(case, Key::empty(), 1)) {
            Some(()) => KeySet(writer.intervals),
            None => KeySet::all(pattern),
        }
    }

    pub fn all(pattern: &KeyPattern) -> KeySet {
        let KeyRange { min, max } = pattern.full_range();
        KeySet(smallvec![Interval { low: min, high: max, high_inclusive: true }])
    }

    pub fn point(key: Key) -> KeySet {
        KeySet(smallvec![Interval { low: key.clone(), high: key, high_inclusive: true }])
    }

    /// The intervals are in no order, and may overlap. There are none if the filter matches nothing.
    pub fn intervals(&self) -> &[Interval] {
        &self.0
    }

    pub fn overlaps(&self, range: &KeyRange) -> bool {
        self.0.iter().any(|interval| interval.overlaps(range))
    }

    #[cfg(test)]
    pub fn contains(&self, key: &Key) -> bool {
        self.0.iter().any(|interval| interval.low <= *key && interval.reaches(key))
    }

    /// The key that every matching document has, if there is such a key.
    pub fn single(&self) -> Option<&Key> {
        let (first, others) = self.0.split_first()?;
        let is_point = first.high_inclusive && first.low == first.high;
        (is_point && others.iter().all(|other| other == first)).then_some(&first.low)
    }
}

impl Interval {
    pub fn overlaps(&self, range: &KeyRange) -> bool {
        range.ends_above(&self.low) && self.reaches(&range.min)
    }

    /// Whether the key lies below the interval's upper end, or on it if that end is inclusive.
    pub fn reaches(&self, key: &Key) -> bool {
        if self.high_inclusive { *key <= self.high } else { *key < self.high }
    }
}

/// Turns cases into intervals. Its methods give `None` when the set is everything, or too large.
struct Writer<'p> {
    fields: &'p [KeyField],
    product_max: usize,
    bytes_left: usize,
    intervals: SmallVec<[Interval; 1]>,
}

impl Writer<'_> {
    /// Adds the keys of a case that start with `prefix`, which is one of `siblings` such prefixes.
    fn extend(&mut self, case: &Case, prefix: Key, siblings: usize) -> Option<()> {
        let index = prefix.0.len();
        let spans = case.spans(index).filter(|spans| can_multiply(siblings, spans.len(), self.product_max));
        let (Some(field), Some(spans)) = (self.fields.get(index), spans) else {
            return self.add_all_after(prefix);
        };
        let siblings = siblings * spans.len();
        if field.hashed {
            let mut hashes = SmallVec::<[i64; 2]>::new();
            for span in spans {
                match span.as_point().and_then(hashes_of_equals) {
                    Some(some) => hashes.extend(some),
                    None => return self.add_all_after(prefix),
                }
            }
            return hashes
                .iter()
                .try_for_each(|&hash| self.extend(case, with(&prefix, hash_part(hash)), siblings));
        }
        spans.iter().try_for_each(|span| match span.as_point() {
            Some(value) => self.extend(case, with(&prefix, value.to_buf()), siblings),
            None => self.add_span(&prefix, span),
        })
    }

    fn add_all_after(&mut self, prefix: Key) -> Option<()> {
        if prefix.0.is_empty() {
            return None;
        }
        let low = prefix.clone().padded(self.fields.len(), Value::MIN_KEY);
        self.add(Interval {
            low,
            high: prefix.padded(self.fields.len(), Value::MAX_KEY),
            high_inclusive: true,
        })
    }

    fn add_span(&mut self, prefix: &Key, &Span { low, high }: &Span) -> Option<()> {
        let bound = |value: Value, is_after: bool| {
            let filler = if is_after { Value::MAX_KEY } else { Value::MIN_KEY };
            with(prefix, value.to_buf()).padded(self.fields.len(), filler)
        };
        let (low, high_key) = (bound(low.value, !low.inclusive), bound(high.value, high.inclusive));
        self.add(Interval { low, high: high_key, high_inclusive: high.inclusive })
    }

    fn add(&mut self, interval: Interval) -> Option<()> {
        let values = interval.low.values().chain(interval.high.values());
        let bytes = values.map(|value| size_of::<ValueBuf>() + value.bytes.len()).sum();
        self.bytes_left = self.bytes_left.checked_sub(bytes)?;
        self.intervals.push(interval);
        Some(())
    }
}

/// The commonest filter, which gives each field of the key a scalar, needs no cases.
fn plain_equality(filter: Doc, pattern: &KeyPattern, simple_collation: bool) -> Option<Key> {
    let mut key = Key::empty();
    for field in pattern.fields() {
        let value = filter.get(&field.path)?;
        match value.kind {
            kind::INT32 | kind::INT64 | kind::OBJECT_ID | kind::BINARY | kind::DATE => {}
            kind::STRING if simple_collation => {}
            _ => return None,
        }
        key.0.push(if field.hashed { hash_part(hash(value)) } else { value.to_buf() });
    }
    Some(key)
}

fn with(prefix: &Key, part: ValueBuf) -> Key {
    let mut key = prefix.clone();
    key.0.push(part);
    key
}
