//! MongoDB's order of BSON values, under the simple collation.

use std::cmp::Ordering;

use super::decimal::Decimal;
use crate::core::wire::{Doc, Value, kind};

/// The first double above every int64.
pub(super) const TWO_TO_63: f64 = -(i64::MIN as f64);

/// Orders any two values as mongod does. Numbers compare exactly across their types, and strings by
/// their bytes.
#[inline]
pub fn compare(a: Value, b: Value) -> Ordering {
    // Every hashed key is routed by such comparisons.
    if (a.kind, b.kind) == (kind::INT64, kind::INT64) {
        return a.as_int().cmp(&b.as_int());
    }
    rank(a.kind).cmp(&rank(b.kind)).then_with(|| compare_within_rank(a, b))
}

/// A type's place in the order. These numbers also go into the hash, so they must stay as mongod has them.
#[inline]
pub(super) fn rank(tag: u8) -> i32 {
    match tag {
        kind::MIN_KEY => -1,
        kind::NULL => 5,
        kind::DOUBLE | kind::INT32 | kind::INT64 | kind::DECIMAL => 10,
        kind::STRING | kind::SYMBOL => 15,
        kind::DOCUMENT => 20,
        kind::ARRAY => 25,
        kind::BINARY => 30,
        kind::OBJECT_ID => 35,
        kind::BOOL => 40,
        kind::DATE => 45,
        kind::TIMESTAMP => 47,
        kind::REGEX => 50,
        kind::DB_POINTER => 55,
        kind::CODE => 60,
        kind::CODE_WITH_SCOPE => 65,
        kind::MAX_KEY => 127,
        _undefined => 0,
    }
}

/// Whether a collation can change how this value compares with others.
pub fn collates(value: Value) -> bool {
    matches!(value.kind, kind::STRING | kind::SYMBOL)
        || nested(value).is_some_and(|inner| inner.values().any(collates))
}

/// The fields of a document, an array or the scope of code.
pub(super) fn nested(value: Value<'_>) -> Option<Doc<'_>> {
    match value.kind {
        kind::DOCUMENT | kind::ARRAY => Doc::at(value.bytes),
        _ => value.as_code_with_scope().map(|(_, scope)| scope),
    }
}

#[derive(Clone, Copy)]
pub(super) enum Number {
    Int(i64),
    Double(f64),
    Decimal(Decimal),
}

impl Number {
    #[inline]
    pub fn of(value: Value) -> Option<Number> {
        match value.kind {
            kind::INT32 | kind::INT64 => value.as_int().map(Number::Int),
            kind::DOUBLE => value.as_f64().map(Number::Double),
            kind::DECIMAL => {
                Some(Number::Decimal(Decimal::from_bits(u128::from_le_bytes(value.bytes.try_into().ok()?))))
            }
            _ => None,
        }
    }

    #[inline]
    pub fn compare(self, other: Number) -> Ordering {
        match (self, other) {
            (Number::Int(a), Number::Int(b)) => a.cmp(&b),
            (Number::Double(a), Number::Double(b)) => compare_doubles(a, b),
            (Number::Int(a), Number::Double(b)) => compare_int_with_double(a, b),
            (Number::Double(a), Number::Int(b)) => compare_int_with_double(b, a).reverse(),
            (Number::Decimal(a), Number::Decimal(b)) => a.compare(b),
            (Number::Decimal(a), Number::Int(b)) => a.compare(Decimal::from_int(b)),
            (Number::Int(a), Number::Decimal(b)) => Decimal::from_int(a).compare(b),
            (Number::Decimal(a), Number::Double(b)) => a.compare_double(b),
            (Number::Double(a), Number::Decimal(b)) => b.compare_double(a).reverse(),
        }
    }
}

fn compare_within_rank(a: Value, b: Value) -> Ordering {
    if let (Some(a), Some(b)) = (Number::of(a), Number::of(b)) {
        return a.compare(b);
    }
    match a.kind {
        kind::STRING | kind::SYMBOL | kind::CODE => a.as_text().cmp(&b.as_text()),
        kind::DOCUMENT | kind::ARRAY => compare_fields(a, b),
        kind::DATE => a.as_millis().cmp(&b.as_millis()),
        kind::TIMESTAMP => a.bytes.iter().rev().cmp(b.bytes.iter().rev()),
        kind::BINARY | kind::DB_POINTER => (a.bytes.len(), a.bytes).cmp(&(b.bytes.len(), b.bytes)),
        kind::CODE_WITH_SCOPE => {
            let (a_code, b_code) = (a.as_code_with_scope(), b.as_code_with_scope());
            a_code.map(|parts| parts.0).cmp(&b_code.map(|parts| parts.0)).then_with(|| compare_fields(a, b))
        }
        _ => a.bytes.cmp(b.bytes),
    }
}

/// Compares documents or arrays field by field: the type first, then the name, then the value.
fn compare_fields(a: Value, b: Value) -> Ordering {
    let has_names = a.kind != kind::ARRAY;
    let mut others = nested(b).unwrap_or(Doc::EMPTY).iter();
    for field in nested(a).unwrap_or(Doc::EMPTY) {
        let Some(other) = others.next() else { return Ordering::Greater };
        let order = rank(field.value.kind)
            .cmp(&rank(other.value.kind))
            .then_with(|| if has_names { field.name.cmp(other.name) } else { Ordering::Equal })
            .then_with(|| compare_within_rank(field.value, other.value));
        if order.is_ne() {
            return order;
        }
    }
    if others.next().is_some() { Ordering::Less } else { Ordering::Equal }
}

/// NaN equals itself and is below every other number.
fn compare_doubles(a: f64, b: f64) -> Ordering {
    a.partial_cmp(&b).unwrap_or_else(|| b.is_nan().cmp(&a.is_nan()))
}

/// Rounding the integer can only create a tie, and a tied double is whole.
fn compare_int_with_double(a: i64, b: f64) -> Ordering {
    compare_doubles(a as f64, b).then_with(|| i128::from(a).cmp(&(b as i128)))
}
