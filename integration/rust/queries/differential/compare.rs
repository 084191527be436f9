//! Equality of answers: exact, down to types and field order, except where a field's name says otherwise.
//!
//! The generators name a field by what a server may choose about it:
//! - `set…` is an array in any order;
//! - `any…`, `setAny…` and `_id` hold any one of several equal values, such as 1 and 1.0;
//! - `near…` depends on the order in which floats were added.

use bson::oid::ObjectId;
use bson::{Bson, Document, RawDocumentBuf};

use crate::harness::decode;

#[derive(Clone, Copy, Default)]
pub struct Likeness {
    /// The strength of the collation in force, unless that is the simple one.
    strength: Option<i32>,
    any_of_equals: bool,
    near: bool,
    any_field_order: bool,
}

impl Likeness {
    pub fn under(collation: Option<&Document>) -> Self {
        let linguistic = collation.filter(|collation| collation["locale"] != "simple".into());
        Self {
            strength: linguistic.map(|collation| collation.get_i32("strength").unwrap_or(3)),
            ..Self::default()
        }
    }

    /// Also takes values that the server holds equal as the same.
    pub fn by_value(self) -> Self {
        Self { any_of_equals: true, ..self }
    }

    pub fn any_field_order(self, any_field_order: bool) -> Self {
        Self { any_field_order, ..self }
    }

    pub fn values(self, left: &Bson, right: &Bson) -> bool {
        if let (Some(a), Some(b)) = (float(left), float(right)) {
            let same_type = left.element_type() == right.element_type();
            let equal = a == b || a.is_nan() && b.is_nan();
            return match (self.any_of_equals, self.near) {
                (true, _) => equal,
                (_, true) => same_type && (equal || (a - b).abs() <= 1e-9 * a.abs().max(1.0)),
                _ => same_type && (left == right || a.is_nan() && equal),
            };
        }
        match (left, right) {
            (Bson::Document(a), Bson::Document(b)) => self.documents(a, b),
            (Bson::Array(a), Bson::Array(b)) => in_order(a, b, |a, b| self.values(a, b)),
            (Bson::String(a), Bson::String(b)) if self.any_of_equals => self.fold(a) == self.fold(b),
            (Bson::ObjectId(a), Bson::ObjectId(b)) => a == b || made_by_a_server(a) && made_by_a_server(b),
            _ => left == right,
        }
    }

    pub fn documents(self, left: &Document, right: &Document) -> bool {
        left.len() == right.len()
            && (self.any_field_order || left.keys().eq(right.keys()))
            && left.iter().all(|(name, a)| right.get(name).is_some_and(|b| self.field(name, a, b)))
    }

    pub fn sets(self, left: &[Document], right: &[Document]) -> bool {
        left.len() == right.len() && within(left, right, |a, b| self.documents(a, b))
    }

    pub fn lists(self, left: &[RawDocumentBuf], right: &[RawDocumentBuf]) -> bool {
        in_order(left, right, |a, b| a == b || self.documents(&decode(a), &decode(b)))
    }

    pub fn subset(self, part: &[RawDocumentBuf], whole: &[RawDocumentBuf]) -> bool {
        let (part, whole) = unpaired(part, whole);
        let decoded = |rest: Vec<_>| rest.into_iter().map(decode).collect::<Vec<_>>();
        part.is_empty() || within(&decoded(part), &decoded(whole), |a, b| self.documents(a, b))
    }

    fn field(mut self, name: &str, left: &Bson, right: &Bson) -> bool {
        self.any_of_equals |= name == "_id" || name.starts_with("any") || name.starts_with("setAny");
        self.near |= name.starts_with("near");
        match (left, right) {
            (Bson::Array(a), Bson::Array(b)) if name.starts_with("set") => {
                a.len() == b.len() && within(a, b, |a, b| self.values(a, b))
            }
            _ => self.values(left, right),
        }
    }

    /// Enough of a collation for the strings that the generators use.
    fn fold(self, text: &str) -> String {
        let Some(strength) = self.strength else { return text.to_owned() };
        let text = text.replace('\0', "");
        match strength {
            1 => text.to_lowercase().replace('é', "e"),
            2 => text.to_lowercase(),
            _ => text,
        }
    }
}

/// The documents on each side that the other lacks, byte for byte.
pub fn unlike(left: &[RawDocumentBuf], right: &[RawDocumentBuf]) -> (Vec<Document>, Vec<Document>) {
    let (left, right) = unpaired(left, right);
    (left.into_iter().map(decode).collect(), right.into_iter().map(decode).collect())
}

fn unpaired<'a, T: PartialEq>(left: &'a [T], right: &'a [T]) -> (Vec<&'a T>, Vec<&'a T>) {
    let mut free: Vec<_> = right.iter().collect();
    let mut pair = |item: &T| free.iter().position(|&other| other == item).map(|at| free.swap_remove(at));
    (left.iter().filter(|item| pair(item).is_none()).collect(), free)
}

fn in_order<T>(left: &[T], right: &[T], same: impl Fn(&T, &T) -> bool) -> bool {
    left.len() == right.len() && left.iter().zip(right).all(|(a, b)| same(a, b))
}

/// Whether each item of `part` has a partner of its own in `whole`.
fn within<T>(part: &[T], whole: &[T], same: impl Fn(&T, &T) -> bool) -> bool {
    let mut free: Vec<_> = whole.iter().collect();
    part.iter()
        .all(|item| free.iter().position(|other| same(item, other)).map(|at| free.remove(at)).is_some())
}

fn float(value: &Bson) -> Option<f64> {
    match value {
        Bson::Int32(number) => Some((*number).into()),
        Bson::Int64(number) => Some(*number as f64),
        Bson::Double(number) => Some(*number),
        Bson::Decimal128(number) => number.to_string().parse().ok(),
        _ => None,
    }
}

/// The generators' ids all date from 1970.
fn made_by_a_server(id: &ObjectId) -> bool {
    id.timestamp().timestamp_millis() > 0
}

#[test]
fn only_what_a_name_leaves_open_may_differ() {
    use bson::doc;
    let likeness = Likeness::under(Some(&doc! { "locale": "en", "strength": 2 }));
    let pairs = [
        (true, doc! { "v": f64::NAN }, doc! { "v": f64::NAN }),
        (false, doc! { "v": 1 }, doc! { "v": 1.0 }),
        (false, doc! { "v": "a" }, doc! { "v": "A" }),
        (false, doc! { "v": null }, doc! {}),
        (false, doc! { "a": 1, "b": 1 }, doc! { "b": 1, "a": 1 }),
        (false, doc! { "list": [1, 2] }, doc! { "list": [2, 1] }),
        (true, doc! { "set": [1, 2] }, doc! { "set": [2, 1] }),
        (false, doc! { "set": [1, 1, 2] }, doc! { "set": [1, 2, 2] }),
        (true, doc! { "any": [1, "a"] }, doc! { "any": [1.0, "A"] }),
        (false, doc! { "any": "e" }, doc! { "any": "é" }),
        (true, doc! { "near": 0.1 + 0.2 }, doc! { "near": 0.3 }),
        (false, doc! { "near": 0.3001 }, doc! { "near": 0.3 }),
        (false, doc! { "near": 3 }, doc! { "near": 3.0 }),
    ];
    for (same, left, right) in pairs {
        assert_eq!(likeness.documents(&left, &right), same, "{left} and {right}");
    }
}
