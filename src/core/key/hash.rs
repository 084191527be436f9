//! The hash of a hashed index.

use smallvec::{SmallVec, smallvec};

use super::order::{Number, TWO_TO_63, nested, rank};
use crate::core::wire::{Value, kind};

const SEED: i32 = 0;

/// What `$toHashedIndexKey` gives for the value.
pub fn hash(value: Value) -> i64 {
    let mut digest = md5::Context::new();
    digest.consume(SEED.to_le_bytes());
    digest.consume(rank(value.kind).to_le_bytes());
    feed(&mut digest, value);
    u128::from_le_bytes(digest.finalize().0) as i64
}

/// A hash that all equal values share.
pub fn hash_of_equals(value: Value) -> i64 {
    hashes_of_equals(value).map_or(0, |hashes| hashes[0])
}

/// The hashes of all values that equal this one, or `None` if they are too many to list.
pub(super) fn hashes_of_equals(value: Value) -> Option<SmallVec<[i64; 2]>> {
    let Some(number) = Number::of(value) else {
        return (!hashes_apart(value)).then(|| smallvec![hash(value)]);
    };
    let hash_of = |n: i64| hash(Value { kind: kind::INT64, bytes: &n.to_le_bytes() });
    Some(match readings(number) {
        (double, decimal) if double == decimal => smallvec![hash_of(double)],
        (double, decimal) => smallvec![hash_of(double), hash_of(decimal)],
    })
}

fn feed(digest: &mut md5::Context, value: Value) {
    if let Some(number) = Number::of(value) {
        let (double, decimal) = readings(number);
        return digest.consume(if value.kind == kind::DOUBLE { double } else { decimal }.to_le_bytes());
    }
    let Some(fields) = nested(value) else { return digest.consume(value.bytes) };
    if let Some((code, _)) = value.as_code_with_scope() {
        digest.consume(code);
        digest.consume([0]);
    }
    for field in fields {
        digest.consume(rank(field.value.kind).to_le_bytes());
        digest.consume(field.name);
        digest.consume([0]);
        feed(digest, field.value);
    }
    // The document's terminator counts as a field of rank 0.
    digest.consume(0i32.to_le_bytes());
}

/// The int64 that is hashed for a double of this value, and for a decimal of it. Doubles truncate
/// and decimals round. Both saturate, but for the double 2^63, which wraps.
fn readings(number: Number) -> (i64, i64) {
    let (truncated, rounded) = match number {
        Number::Int(n) => return (n, n),
        Number::Double(n) => (n as i64, n.round_ties_even() as i64),
        Number::Decimal(n) => (n.truncated(), n.rounded()),
    };
    let wraps = truncated == i64::MAX && number.compare(Number::Double(TWO_TO_63)).is_eq();
    (if wraps { i64::MIN } else { truncated }, rounded)
}

/// Whether a value equal to this one can have another hash.
fn hashes_apart(value: Value) -> bool {
    match Number::of(value).map(readings) {
        Some((double, decimal)) => double != decimal,
        None => nested(value).is_some_and(|fields| fields.values().any(hashes_apart)),
    }
}
