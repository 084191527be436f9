//! What a query filter says about the fields of a key.
//!
//! A key field is never an array, so all conditions on it apply to one value and can be intersected.
//! Leaving a condition out only widens the result: that is the answer to anything unknown or costly.

use std::cmp::Ordering;

use smallvec::{SmallVec, smallvec};

use super::order::nested;
use super::path::{self, Found};
use super::pattern::KeyField;
use super::span::{End, Span};
use crate::core::wire::{Doc, Element, Value, kind};

/// The most combinations that the product of two lists of alternatives may have.
pub(super) const PRODUCT_MAX: usize = 4096;

/// The most spans that combining one filter's conditions may copy or compare.
const STEPS_MAX: usize = 1 << 19;

/// Operators whose siblings keep their meaning. Beside `$ref` or `$near`, an `$eq` is something else.
const INDEPENDENT_OPERATORS: [&str; 20] = [
    "$eq",
    "$in",
    "$gt",
    "$gte",
    "$lt",
    "$lte",
    "$ne",
    "$nin",
    "$not",
    "$exists",
    "$type",
    "$regex",
    "$options",
    "$mod",
    "$all",
    "$size",
    "$bitsAllSet",
    "$bitsAllClear",
    "$bitsAnySet",
    "$bitsAnyClear",
];

type Spans<'a> = SmallVec<[Span<'a>; 1]>;

/// One way to match: each listed field lies in one of its spans, and the others are free.
#[derive(Clone, Default)]
pub(super) struct Case<'a>(SmallVec<[(usize, Spans<'a>); 2]>);

/// Every matching document fits at least one of these.
pub(super) type Cases<'a> = SmallVec<[Case<'a>; 1]>;

/// The value that an upsert takes for `path` from its filter. `None` means unknown, not null: the
/// server also takes values from forms such as an `$in` of one.
pub fn equality<'a>(filter: Doc<'a>, path: &str) -> Option<Value<'a>> {
    let mut values = SmallVec::new();
    collect_equalities(filter, path, &mut values)?;
    let (&first, others) = values.split_first().filter(|_| !may_fold_to_false(filter))?;
    // Bytes are compared, since equal numbers of two types can hash apart, and the server may keep either.
    others.iter().all(|&other| other == first).then_some(first)
}

pub(super) fn cases<'a>(filter: Doc<'a>, fields: &[KeyField], simple_collation: bool) -> Cases<'a> {
    let mut cases = unconstrained();
    Reader { fields, simple_collation, steps_left: STEPS_MAX }.narrow(&mut cases, filter);
    cases
}

impl<'a> Case<'a> {
    /// `None` if the field is free.
    pub fn spans(&self, field: usize) -> Option<&[Span<'a>]> {
        self.0.iter().find(|(index, _)| *index == field).map(|(_, spans)| &spans[..])
    }

    fn size(&self) -> usize {
        1 + self.0.iter().map(|(_, spans)| spans.len()).sum::<usize>()
    }
}

/// What a filter requires of one field.
enum Condition<'a> {
    Equals(Value<'a>),
    Operators(Doc<'a>),
    Unknown,
}

impl<'a> Condition<'a> {
    fn of(value: Value<'a>) -> Self {
        let is_known =
            |field: Element| INDEPENDENT_OPERATORS.iter().any(|name| name.as_bytes() == field.name);
        match value.as_doc() {
            Some(doc) if doc.first().is_some_and(|first| first.name.starts_with(b"$")) => {
                if doc.iter().all(is_known) { Condition::Operators(doc) } else { Condition::Unknown }
            }
            _ if value.kind == kind::REGEX => Condition::Unknown,
            _ => Condition::Equals(value),
        }
    }
}

struct Reader<'p> {
    fields: &'p [KeyField],
    simple_collation: bool,
    steps_left: usize,
}

impl Reader<'_> {
    fn narrow<'a>(&mut self, cases: &mut Cases<'a>, filter: Doc<'a>) {
        for Element { name, value } in filter {
            match (name, value.as_array()) {
                (b"$and", Some(clauses)) => clauses.docs().for_each(|clause| self.narrow(cases, clause)),
                (b"$or", Some(branches)) => {
                    if let Some(alternatives) = self.union(branches) {
                        self.intersect(cases, alternatives);
                    }
                }
                _ => {
                    for (index, field) in self.fields.iter().enumerate() {
                        if let Some(rest) = path::below(&field.path, name) {
                            self.narrow_field(cases, index, rest, value);
                        }
                    }
                }
            }
        }
    }

    /// `rest` leads from the field that the filter names to the key's field.
    fn narrow_field<'a>(&mut self, cases: &mut Cases<'a>, field: usize, rest: &str, condition: Value<'a>) {
        match Condition::of(condition) {
            Condition::Equals(operand) => {
                if let Some(span) = self.equal_to(operand, rest) {
                    self.restrict_all(cases, field, &[span]);
                }
            }
            Condition::Operators(operators) => {
                for operator in operators {
                    if let Some(spans) = self.operator_spans(operator, rest) {
                        self.restrict_all(cases, field, &spans);
                    }
                }
            }
            Condition::Unknown => {}
        }
    }

    fn operator_spans<'a>(&self, Element { name, value }: Element<'a>, rest: &str) -> Option<Spans<'a>> {
        let beyond = |side, inclusive| Span::beyond(End { value, inclusive }, side, self.simple_collation);
        let span = match name {
            b"$in" => {
                let member_span = |member| match Condition::of(member) {
                    Condition::Equals(operand) => self.equal_to(operand, rest),
                    _ => None,
                };
                return value.as_array()?.values().map(member_span).collect();
            }
            b"$eq" => self.equal_to(value, rest),
            b"$exists" if value.as_bool() == Some(false) => Some(Span::point(Value::NULL)),
            _ if !rest.is_empty() => None,
            b"$gt" => beyond(Ordering::Greater, false),
            b"$gte" => beyond(Ordering::Greater, true),
            b"$lt" => beyond(Ordering::Less, false),
            b"$lte" => beyond(Ordering::Less, true),
            _ => None,
        };
        Some(smallvec![span?])
    }

    fn equal_to<'a>(&self, operand: Value<'a>, rest: &str) -> Option<Span<'a>> {
        match path::descend(operand, rest) {
            Found::Value(value) => Span::equal_to(value, self.simple_collation),
            Found::Missing => Some(Span::point(Value::NULL)),
            Found::InsideArray | Found::Repeated => None,
        }
    }

    /// The cases of all branches of an `$or`. `None` if some branch leaves the key free.
    fn union<'a>(&mut self, branches: Doc<'a>) -> Option<Cases<'a>> {
        let mut union = Cases::new();
        for branch in branches.values() {
            let mut cases = unconstrained();
            self.narrow(&mut cases, branch.as_doc()?);
            if is_unconstrained(&cases) {
                return None;
            }
            union.append(&mut cases);
        }
        (!branches.is_empty()).then_some(union)
    }

    fn intersect<'a>(&mut self, cases: &mut Cases<'a>, others: Cases<'a>) {
        if is_unconstrained(cases) {
            *cases = others;
            return;
        }
        // Measuring the cases takes time too, so it counts against the budget of steps.
        if !can_multiply(cases.len(), others.len(), PRODUCT_MAX) || !self.spend(cases.len()) {
            return;
        }
        let copies = |cases: &Cases, times: usize| cases.iter().map(Case::size).sum::<usize>() * times;
        if !self.spend(copies(cases, others.len()) + copies(&others, cases.len())) {
            return;
        }
        for case in std::mem::take(cases) {
            for other in &others {
                let mut both = case.clone();
                if other.0.iter().all(|(field, spans)| self.restrict(&mut both, *field, spans)) {
                    cases.push(both);
                }
            }
        }
    }

    fn restrict_all<'a>(&mut self, cases: &mut Cases<'a>, field: usize, spans: &[Span<'a>]) {
        if cases.len() == 1 || self.spend(cases.len() * spans.len()) {
            cases.retain(|case| self.restrict(case, field, spans));
        }
    }

    /// Narrows one field of the case to `spans`. Gives false if nothing can fit the case any more.
    fn restrict<'a>(&mut self, case: &mut Case<'a>, field: usize, spans: &[Span<'a>]) -> bool {
        let Some((_, known)) = case.0.iter_mut().find(|(index, _)| *index == field) else {
            case.0.push((field, Spans::from_slice(spans)));
            return !spans.is_empty();
        };
        if self.spend(known.len() * spans.len()) {
            *known = known.iter().flat_map(|a| spans.iter().filter_map(|b| a.intersect(*b))).collect();
        }
        !known.is_empty()
    }

    fn spend(&mut self, steps: usize) -> bool {
        self.steps_left.checked_sub(steps).map(|left| self.steps_left = left).is_some()
    }
}

/// Whether two lists may be combined pairwise. A list of one adds no combinations, so no cap applies to it.
pub(super) fn can_multiply(a: usize, b: usize, product_max: usize) -> bool {
    a.min(b) <= 1 || a.saturating_mul(b) <= product_max
}

fn unconstrained<'a>() -> Cases<'a> {
    smallvec![Case::default()]
}

fn is_unconstrained(cases: &Cases) -> bool {
    matches!(&cases[..], [only] if only.0.is_empty())
}

/// Gives `None` on an equality that reaches `path` but has no one value for it.
fn collect_equalities<'a>(filter: Doc<'a>, path: &str, values: &mut SmallVec<[Value<'a>; 2]>) -> Option<()> {
    for Element { name, value } in filter {
        if name == b"$and" {
            value.as_array()?.docs().try_for_each(|clause| collect_equalities(clause, path, values))?;
        }
        let Some(rest) = path::below(path, name) else { continue };
        let mut take = |operand| match path::descend(operand, rest) {
            Found::Value(value) => {
                values.push(value);
                Some(())
            }
            _ => None,
        };
        match Condition::of(value) {
            Condition::Equals(operand) => take(operand)?,
            Condition::Operators(operators) => {
                operators
                    .iter()
                    .filter(|field| field.name == b"$eq")
                    .try_for_each(|field| take(field.value))?;
            }
            Condition::Unknown => return None,
        }
    }
    Some(())
}

/// mongod reduces a filter such as `{k: 5, j: {$in: []}}` to a constant, and an upsert then takes
/// nothing from it: not even `k`.
fn may_fold_to_false(filter: Doc) -> bool {
    filter.iter().any(|Element { name, value }| match name {
        b"$alwaysFalse" | b"$nor" | b"$expr" | b"$jsonSchema" | b"$sampleRate" => true,
        b"$in" | b"$nin" | b"$all" if value.as_array().is_some_and(Doc::is_empty) => true,
        _ => nested(value).is_some_and(may_fold_to_false),
    })
}
