//! The values that a key has in a sample of documents. No I/O.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::core::key::{Found, Key, KeyPattern, find};
use crate::core::shell;
use crate::core::wire::{Doc, DocBuf, Value, kind};

/// A smaller sample, unless it is everything, gives no verdict.
pub const DOCUMENTS_MIN: usize = 200;
/// If this share of the documents or more lacks the key, that is reported as a fault.
pub const MISSING_MAX: f64 = 0.1;
const FREQUENT_SHOWN: usize = 3;
/// A shard needs a few values of its own for the balancer to even things out.
const VALUES_PER_SHARD_MIN: i64 = 5;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct KeyHistogram {
    pub values_in_sample: i64,
    /// An estimate of the distinct values in the whole collection, which errs on the low side.
    pub values: i64,
    /// The most frequent values, in falling order. Values that occur once, and null, are left out.
    pub frequent: Vec<Frequent>,
    /// The share of documents in which the first field is null or absent.
    pub missing: f64,
    /// The share that can't have this key, since it would be an array or the like.
    pub arrays: f64,
}

#[derive(Serialize)]
pub struct Frequent {
    /// The value, in mongosh's syntax.
    pub value: String,
    /// The same value as a key, not hashed.
    #[serde(skip)]
    pub key: Key,
    pub share: f64,
}

impl KeyHistogram {
    /// `total` is how many documents the sample stands for.
    pub fn of(pattern: &KeyPattern, sample: &[DocBuf], total: i64) -> KeyHistogram {
        let mut counts: BTreeMap<Key, i64> = BTreeMap::new();
        for document in sample.iter().map(DocBuf::doc).filter(|document| pattern.key_of(*document).is_ok()) {
            *counts.entry(values_of(pattern, document).collect()).or_default() += 1;
        }
        let share = |count: i64| count as f64 / sample.len().max(1) as f64;
        let occurring = |times| counts.values().filter(|&&count| count == times).count() as i64;
        let (seen, once) = (counts.len() as i64, occurring(1));
        // Chao's estimate: the values that were seen once or twice tell how many were not seen.
        let unseen = if once == seen { i64::MAX } else { once * (once - 1) / (2 * (occurring(2) + 1)) };
        let missing =
            counts.iter().filter(|(key, _)| key.values().next() == Some(Value::NULL)).map(|(_, count)| count);
        let mut frequent: Vec<_> = counts
            .iter()
            .filter(|(key, count)| **count > 1 && key.values().any(|value| value != Value::NULL))
            .collect();
        frequent.sort_by_key(|(_, count)| -**count);
        let shown = |(key, count): (&Key, &i64)| Frequent {
            value: shell::key(pattern, key),
            key: key.clone(),
            share: share(*count),
        };
        KeyHistogram {
            values_in_sample: seen,
            values: seen + unseen.min(total - sample.len() as i64).max(0) * i64::from(seen > 0),
            frequent: frequent.into_iter().take(FREQUENT_SHOWN).map(shown).collect(),
            missing: share(missing.sum()),
            arrays: share(sample.len() as i64 - counts.values().sum::<i64>()),
        }
    }

    pub fn has_too_few_values(&self, shards: usize) -> bool {
        self.values < VALUES_PER_SHARD_MIN * shards as i64
    }

    /// A value that takes most of a shard's fair part by itself.
    pub fn huge_value(&self, shards: usize) -> Option<&Frequent> {
        self.frequent.first().filter(|first| first.share >= (0.75 / shards as f64).max(0.05))
    }
}

/// The values of the key's fields in a document, not hashed.
pub fn values_of<'a>(pattern: &KeyPattern, document: Doc<'a>) -> impl Iterator<Item = Value<'a>> {
    pattern.fields().iter().map(move |field| value_at(document, &field.path))
}

/// The value at a path. It is null if the path is missing or repeated, or meets an array.
pub fn value_at<'a>(document: Doc<'a>, path: &str) -> Value<'a> {
    match find(document, path) {
        Found::Value(value) if value.kind != kind::ARRAY => value,
        _ => Value::NULL,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_counts_frequent_missing_and_array_values() {
        let document = |at: i32| match at % 10 {
            0 => raw! {},
            1 => raw! { "k" => list![at] },
            2..=6 => raw! { "k" => "big" },
            _ => raw! { "k" => at },
        };
        let pattern = KeyPattern::parse(raw! { "k" => "hashed" }.doc()).unwrap();
        let histogram = KeyHistogram::of(&pattern, &Vec::from_iter((0..100).map(document)), 100);
        assert_eq!((histogram.values, histogram.missing, histogram.arrays), (32, 0.1, 0.1));
        assert_eq!(
            histogram.huge_value(3).map(|huge| (&*huge.value, huge.share)),
            Some((r#"{k: "big"}"#, 0.5))
        );
        assert_eq!(
            KeyHistogram::of(&pattern, &Vec::from_iter((0..100).map(|at| raw! { "k" => at })), 5000).values,
            5000
        );
        assert_eq!(
            KeyHistogram::of(&pattern, &Vec::from_iter((0..100).map(|at| raw! { "k" => at % 4 })), 5000)
                .values,
            4
        );
    }
}
