//! Stretches of the BSON order that one field's value can lie in.

use std::cmp::Ordering;

use super::order::{collates, compare, rank};
use crate::core::wire::{Value, kind};

#[derive(Clone, Copy)]
pub(super) struct Span<'a> {
    pub low: End<'a>,
    pub high: End<'a>,
}

#[derive(Clone, Copy)]
pub(super) struct End<'a> {
    pub value: Value<'a>,
    pub inclusive: bool,
}

/// The least value of each rank from null to regular expressions, in order.
const LEAST: [Value<'static>; 11] = [
    Value::NULL,
    Value { kind: kind::DOUBLE, bytes: &f64::NAN.to_le_bytes() },
    Value { kind: kind::STRING, bytes: &[1, 0, 0, 0, 0] },
    Value { kind: kind::DOCUMENT, bytes: &[5, 0, 0, 0, 0] },
    Value { kind: kind::ARRAY, bytes: &[5, 0, 0, 0, 0] },
    Value { kind: kind::BINARY, bytes: &[0; 5] },
    Value { kind: kind::OBJECT_ID, bytes: &[0; 12] },
    Value { kind: kind::BOOL, bytes: &[0] },
    Value { kind: kind::DATE, bytes: &i64::MIN.to_le_bytes() },
    Value { kind: kind::TIMESTAMP, bytes: &[0; 8] },
    Value { kind: kind::REGEX, bytes: &[0; 2] },
];

impl<'a> Span<'a> {
    pub fn point(value: Value<'a>) -> Self {
        let end = End { value, inclusive: true };
        Span { low: end, high: end }
    }

    /// The values that can equal `operand`; `None` if we don't narrow on its type.
    pub fn equal_to(operand: Value<'a>, simple_collation: bool) -> Option<Self> {
        match operand.kind {
            kind::ARRAY | kind::UNDEFINED => None,
            _ if !simple_collation && collates(operand) => Span::of_type(operand),
            _ => Some(Span::point(operand)),
        }
    }

    /// The values that can lie on that side of `end`. A query compares only within one type.
    pub fn beyond(end: End<'a>, side: Ordering, simple_collation: bool) -> Option<Self> {
        let whole = Span::of_type(end.value)?;
        Some(match side {
            _ if !simple_collation && collates(end.value) => whole,
            Ordering::Less => Span { high: end, ..whole },
            _ => Span { low: end, ..whole },
        })
    }

    pub fn intersect(self, other: Span<'a>) -> Option<Span<'a>> {
        let low = self.low.tighter(other.low, Ordering::Greater);
        let high = self.high.tighter(other.high, Ordering::Less);
        let order = compare(low.value, high.value);
        (order.is_lt() || order.is_eq() && low.inclusive && high.inclusive).then_some(Span { low, high })
    }

    /// The one value in the span, up to equality.
    pub fn as_point(self) -> Option<Value<'a>> {
        let (low, high) = (self.low.value, self.high.value);
        let is_closed = self.low.inclusive && self.high.inclusive;
        (is_closed && (low == high || compare(low, high).is_eq())).then_some(low)
    }

    /// All values of this one's type. `None` for arrays and for MinKey and MaxKey, which match across types,
    /// and for the rare types.
    fn of_type(value: Value) -> Option<Span<'static>> {
        let index = LEAST.iter().position(|least| rank(least.kind) == rank(value.kind))?;
        let low = End { value: LEAST[index], inclusive: true };
        let high = End { value: *LEAST.get(index + 1)?, inclusive: false };
        (value.kind != kind::ARRAY).then_some(Span { low, high })
    }
}

impl<'a> End<'a> {
    fn tighter(self, other: End<'a>, inward: Ordering) -> End<'a> {
        match compare(self.value, other.value) {
            Ordering::Equal => End { inclusive: self.inclusive && other.inclusive, ..self },
            order if order == inward => self,
            _ => other,
        }
    }
}
