//! Keys and ranges of them.

use std::cmp::Ordering;
use std::fmt;

use smallvec::SmallVec;

use super::order::compare;
use crate::core::wire::{Value, ValueBuf, kind};

/// One value for each field of a pattern. A hashed field holds the hash.
#[derive(Clone)]
pub struct Key(pub(super) SmallVec<[ValueBuf; 2]>);

/// The keys from `min` up to, but without, `max`. The last range also holds its `max`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyRange {
    pub min: Key,
    pub max: Key,
}

/// Ranges that don't overlap, each with a value.
#[derive(Clone, Debug)]
pub struct RangeMap<T>(Vec<(KeyRange, T)>);

impl Key {
    /// Makes a key of a single value, so that the value can be compared in MongoDB's order.
    pub fn of(value: Value) -> Key {
        Key([value.to_buf()].into_iter().collect())
    }

    pub fn values(&self) -> impl Iterator<Item = Value<'_>> + Clone {
        self.0.iter().map(ValueBuf::value)
    }

    /// Whether every field is MinKey.
    pub fn is_min(&self) -> bool {
        self.values().all(|value| value.kind == kind::MIN_KEY)
    }

    /// Whether every field is MaxKey.
    pub fn is_max(&self) -> bool {
        self.values().all(|value| value.kind == kind::MAX_KEY)
    }

    /// This key, with `filler` in the fields that it lacks of `len`.
    pub(super) fn padded(mut self, len: usize, filler: Value) -> Key {
        self.0.resize_with(len, || filler.to_buf());
        self
    }

    pub(super) fn empty() -> Key {
        Key(SmallVec::new())
    }
}

/// The values of hashed fields must be hashes already.
impl<'a> FromIterator<Value<'a>> for Key {
    fn from_iter<I: IntoIterator<Item = Value<'a>>>(values: I) -> Key {
        Key(values.into_iter().map(Value::to_buf).collect())
    }
}

impl Ord for Key {
    fn cmp(&self, other: &Key) -> Ordering {
        let mut orders = self.values().zip(other.values()).map(|(a, b)| compare(a, b));
        orders.find(|order| order.is_ne()).unwrap_or_else(|| self.0.len().cmp(&other.0.len()))
    }
}

impl PartialOrd for Key {
    fn partial_cmp(&self, other: &Key) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Key) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Key {}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl KeyRange {
    pub fn contains(&self, key: &Key) -> bool {
        self.min <= *key && self.ends_above(key)
    }

    pub fn overlaps(&self, other: &KeyRange) -> bool {
        self.ends_above(&other.min) && other.ends_above(&self.min)
    }

    /// The parts between `cuts`, which must be inside and in order.
    pub fn cut_at(&self, cuts: &[Key]) -> Vec<KeyRange> {
        let (lows, highs) = ([&self.min].into_iter().chain(cuts), cuts.iter().chain([&self.max]));
        lows.zip(highs).map(|(min, max)| KeyRange { min: min.clone(), max: max.clone() }).collect()
    }

    pub fn is_last(&self) -> bool {
        self.max.is_max()
    }

    pub(super) fn ends_above(&self, key: &Key) -> bool {
        *key < self.max || self.is_last()
    }
}

impl<T> RangeMap<T> {
    pub fn get(&self, key: &Key) -> Option<&T> {
        let (range, value) = self.0[..self.0.partition_point(|(range, _)| range.min <= *key)].last()?;
        range.ends_above(key).then_some(value)
    }

    /// The entries, in key order.
    pub fn iter(&self) -> impl Iterator<Item = &(KeyRange, T)> {
        self.0.iter()
    }

    /// The ranges in key order, with neighbours joined.
    pub fn joined(&self) -> Vec<KeyRange> {
        let runs = self.0.chunk_by(|(a, _), (b, _)| a.max == b.min);
        runs.map(|run| KeyRange { min: run[0].0.min.clone(), max: run[run.len() - 1].0.max.clone() })
            .collect()
    }
}

impl<T> FromIterator<(KeyRange, T)> for RangeMap<T> {
    fn from_iter<I: IntoIterator<Item = (KeyRange, T)>>(ranges: I) -> Self {
        let mut ranges = Vec::from_iter(ranges);
        ranges.sort_by(|(a, _), (b, _)| a.min.cmp(&b.min));
        RangeMap(ranges)
    }
}
