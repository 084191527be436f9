//! Patterns, keys, bounds and ranges.

use super::generate::typed;
use super::pattern;
use crate::core::key::{KeyError, KeyPattern, KeyRange, hash, ownership_expr, ownership_expr_over};
use crate::core::wire::{DocBuf, Timestamp, Value, ValueBuf, kind};

fn range(pattern: &KeyPattern, min: DocBuf, max: DocBuf) -> KeyRange {
    KeyRange { min: pattern.parse_bound(min.doc()).unwrap(), max: pattern.parse_bound(max.doc()).unwrap() }
}

#[test]
fn unusable_patterns_are_refused_with_the_cause() {
    for (doc, cause) in [
        (raw! {}, "1 to 32 fields"),
        (raw! { "a" => -1 }, "must be 1 or"),
        (raw! { "a" => true }, "must be 1 or"),
        (raw! { "a" => "text" }, "must be 1 or"),
        (raw! { "a" => "hashed", "b" => "hashed" }, "at most one"),
        (raw! { "" => 1 }, "is empty"),
        (raw! { "a..b" => 1 }, "is empty"),
        (raw! { "a.$**" => 1 }, "starts with '$'"),
        (raw! { [0xFF] => 1 }, "UTF-8"),
        (raw! { ["a"; 101].join(".") => 1 }, "100 parts"),
        (raw! { "a" => 1, "a" => "hashed" }, "twice"),
        (raw! { "a.b" => 1, "a" => 1 }, "overlap"),
        (raw! { "a" => 1, "a.b" => 1 }, "overlap"),
    ] {
        let message = KeyPattern::parse(doc.doc()).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn patterns_are_equal_across_number_types() {
    assert_eq!(pattern(raw! { "a" => 1, "ab" => 1i64 }), pattern(raw! { "a" => 1.0, "ab" => 1 }));
    assert_ne!(pattern(raw! { "a" => 1 }), pattern(raw! { "a" => "hashed" }));
}

#[test]
fn a_key_reads_paths_and_hashes() {
    let pattern = pattern(raw! { "a.b" => 1, "k" => "hashed", "j.x" => 1 });
    let key =
        pattern.key_of(raw! { "a.b" => 1, "j" => 2, "k" => "x", "a" => raw! { "b" => 3 } }.doc()).unwrap();
    let (three, x) = (ValueBuf::new(3), ValueBuf::new("x"));
    let bound = raw! { "a.b" => 3, "k" => hash(x.value()), "j.x" => Value::NULL };
    assert_eq!(pattern.bound_doc(&key), bound);
    assert_eq!(pattern.parse_bound(bound.doc()).as_ref(), Ok(&key));
    assert_eq!(pattern.key_from_values(&[three.value(), x.value(), Value::NULL]), Ok(key));
    assert_eq!(pattern.key_from_values(&[Value::NULL]), Err(KeyError::Count { expected: 3, given: 1 }));
}

#[test]
fn documents_without_one_stable_key_are_refused() {
    let pattern = pattern(raw! { "k" => 1, "a.0" => "hashed" });
    let refusal = |doc: DocBuf| pattern.key_of(doc.doc()).unwrap_err();
    let zero = Timestamp { time: 0, increment: 0 };
    assert_eq!(refusal(raw! { "k" => list![] }), KeyError::Array { path: "k".into() });
    assert_eq!(refusal(raw! { "a" => list![1] }), KeyError::Array { path: "a.0".into() });
    assert_eq!(
        refusal(raw! { "k" => typed(kind::UNDEFINED, &[]) }),
        KeyError::Undefined { path: "k".into() }
    );
    assert_eq!(refusal(raw! { "a" => 1, "a" => raw! {} }), KeyError::Repeated { path: "a.0".into() });
    let pointer = typed(kind::DB_POINTER, b"\x02\0\0\0c\0twelve bytes");
    assert_eq!(refusal(raw! { "k" => raw! { "x" => pointer } }), KeyError::DbPointer { path: "k".into() });
    assert_eq!(refusal(raw! { "k" => zero }), KeyError::EmptyTimestamp { path: "k".into() });
    assert!(
        pattern.key_of(raw! { "k" => raw! { "x" => list![1] }, "a" => raw! { "0" => zero } }.doc()).is_ok()
    );
}

#[test]
fn bounds_must_fit_the_pattern() {
    let pattern = pattern(raw! { "j" => 1, "k" => "hashed" });
    let refusal = |doc: DocBuf| pattern.parse_bound(doc.doc()).unwrap_err();
    assert!(matches!(refusal(raw! { "j" => 1 }), KeyError::BoundFields { .. }));
    assert!(matches!(refusal(raw! { "k" => 1i64, "j" => 1 }), KeyError::BoundFields { .. }));
    assert!(matches!(refusal(raw! { "j" => 1, "k" => 1 }), KeyError::BoundNotHash { .. }));
    assert!(matches!(refusal(raw! { "j" => list![], "k" => 1i64 }), KeyError::Array { .. }));
}

#[test]
fn a_projection_has_no_colliding_paths() {
    let pattern = pattern(raw! { "_id.x" => 1, "_idx" => "hashed" });
    assert_eq!(pattern.projection(), raw! { "_id" => 1, "_idx" => 1 });
}

#[test]
fn ranges_are_half_open_but_for_the_last() {
    let pattern = pattern(raw! { "k" => 1 });
    let lower = range(&pattern, raw! { "k" => Value::MIN_KEY }, raw! { "k" => 5 });
    let upper = range(&pattern, raw! { "k" => 5.0 }, raw! { "k" => Value::MAX_KEY });
    assert!(lower.contains(&lower.min) && !lower.contains(&upper.min) && !lower.is_last());
    assert!(upper.contains(&lower.max) && upper.contains(&upper.max) && upper.is_last());
    assert!(!lower.overlaps(&upper) && !upper.overlaps(&lower));
    assert!(lower.overlaps(&pattern.full_range()) && upper.overlaps(&pattern.full_range()));
}

#[test]
fn ownership_refuses_what_it_cannot_express() {
    let pattern = pattern(raw! { "k" => 1 });
    let ranges = [range(&pattern, raw! { "k" => 1 }, raw! { "k" => raw! { "x" => "a" } })];
    assert!(ownership_expr(&pattern, &ranges, true).is_ok());
    assert_eq!(ownership_expr(&pattern, &ranges, false), Err(KeyError::CollatedBound { path: "k".into() }));
    assert!(matches!(ownership_expr_over(&pattern, &[], &ranges, true), Err(KeyError::Count { .. })));
    let overlapping = [ranges[0].clone(), pattern.full_range()];
    assert_eq!(ownership_expr(&pattern, &overlapping, true), Err(KeyError::UnsortedRanges));
}
