//! How far filters narrow. That they never narrow too far is tested against a server.

use super::generate::{decimal, regex};
use super::pattern;
use crate::core::key::{Interval, KeyPattern, KeyRange, KeySet, equality};
use crate::core::wire::{DocBuf, List, Value, ValueBuf};

fn shown(pattern: &KeyPattern, filter: &DocBuf, simple_collation: bool) -> String {
    let show = |interval: &Interval| match interval {
        Interval { low, high, .. } if low.is_min() && high.is_max() => "all".to_owned(),
        Interval { low, high, high_inclusive: true } if low == high => format!("{low:?}"),
        Interval { low, high, high_inclusive: true } => format!("{low:?}..={high:?}"),
        Interval { low, high, .. } => format!("{low:?}..{high:?}"),
    };
    let set = KeySet::of_filter(filter.doc(), pattern, simple_collation);
    set.intervals().iter().map(show).collect::<Vec<_>>().join(" ")
}

fn one_of(count: i32) -> DocBuf {
    raw! { "$in" => (0..count).collect::<List>() }
}

#[test]
fn conditions_on_one_field() {
    let pattern = pattern(raw! { "k" => 1 });
    for (condition, expected) in [
        (raw! { "$eq" => 5 }, "[5]"),
        (raw! { "$in" => list![1, Value::NULL] }, "[1] [null]"),
        (raw! { "$in" => list![] }, ""),
        (raw! { "$in" => list![1, 7], "$gt" => 1, "$ne" => 3 }, "[7]"),
        (raw! { "$in" => list![1, regex("a")] }, "all"),
        (raw! { "$gte" => 1, "$lt" => 5 }, "[1]..[5]"),
        (raw! { "$gt" => 1 }, r#"[1]..[""]"#),
        (raw! { "$lte" => "m" }, r#"[""]..=["m"]"#),
        (raw! { "$gt" => 1, "$lt" => "m" }, ""),
        (raw! { "$gt" => Value::MIN_KEY }, "all"),
        (raw! { "$exists" => false }, "[null]"),
        (raw! { "$ne" => 1 }, "all"),
        (raw! { "$eq" => list![1] }, "all"),
        (raw! { "$eq" => 1, "$ref" => "c", "$id" => 1 }, "all"),
        (raw! { "x" => 1, "$eq" => 2 }, "[{x: 1, $eq: 2}]"),
    ] {
        assert_eq!(shown(&pattern, &raw! { "k" => &condition }, true), expected, "{condition:?}");
    }
}

#[test]
fn logic_prefixes_and_parents() {
    let pattern = pattern(raw! { "k" => 1, "a.b" => 1 });
    let either = list![raw! { "k" => 1 }, raw! { "k" => 2 }];
    for (filter, expected) in [
        (raw! { "a.b" => 2, "k" => 1 }, "[1, 2]"),
        (raw! { "k" => 1 }, "[1, MinKey]..=[1, MaxKey]"),
        (raw! { "a.b" => 1 }, "all"),
        (raw! { "k" => raw! { "$gt" => 1, "$lt" => 3 } }, "[1, MaxKey]..[3, MinKey]"),
        (raw! { "k" => 1, "a.b" => raw! { "$gte" => 2, "$lte" => 3 } }, "[1, 2]..=[1, 3]"),
        (raw! { "k" => 1, "a" => raw! { "b" => 2 } }, "[1, 2]"),
        (raw! { "k" => 1, "a" => raw! { "c" => 2 } }, "[1, null]"),
        (raw! { "$and" => list![raw! { "k" => 1 }, raw! { "a.b" => 2 }] }, "[1, 2]"),
        (raw! { "$and" => &either }, ""),
        (raw! { "$or" => &either, "a.b" => 3 }, "[1, 3] [2, 3]"),
        (raw! { "a.b" => 3, "$or" => &either }, "[1, 3] [2, 3]"),
        (raw! { "$or" => list![raw! { "k" => 1 }, raw! { "_id" => 2 }] }, "all"),
        (raw! { "$or" => list![] }, "all"),
        (raw! { "$nor" => &either }, "all"),
    ] {
        assert_eq!(shown(&pattern, &filter, true), expected, "{filter:?}");
    }
}

#[test]
fn a_collation_widens_only_strings() {
    let pattern = pattern(raw! { "k" => 1 });
    assert_eq!(shown(&pattern, &raw! { "k" => 5 }, false), "[5]");
    assert_eq!(shown(&pattern, &raw! { "k" => "a" }, false), r#"[""]..[{}]"#);
    assert_eq!(shown(&pattern, &raw! { "k" => raw! { "x" => list!["a"] } }, false), "[{}]..[[]]");
}

#[test]
fn equal_numbers_that_hash_apart_are_all_targeted() {
    let pattern = pattern(raw! { "k" => "hashed" });
    let set = |filter: DocBuf| KeySet::of_filter(filter.doc(), &pattern, true);
    let key = |value: ValueBuf| pattern.key_from_values(&[value.value()]).unwrap();
    assert_eq!(set(raw! { "k" => decimal("101") }).single(), Some(&key(ValueBuf::new(101))));
    assert_eq!(set(raw! { "k" => raw! { "$in" => list![5, 5.0] } }).single(), Some(&key(ValueBuf::new(5))));
    let both = set(raw! { "k" => 1.5 });
    assert!(
        both.single().is_none()
            && both.contains(&key(ValueBuf::new(1.5)))
            && both.contains(&key(decimal("1.5")))
    );
    assert_eq!(shown(&pattern, &raw! { "k" => raw! { "x" => 1.5 } }, true), "all");
    assert_eq!(shown(&pattern, &raw! { "k" => raw! { "$gt" => 1 } }, true), "all");
}

#[test]
fn an_open_end_misses_the_range_that_starts_there() {
    let pattern = pattern(raw! { "k" => 1 });
    let upper =
        KeyRange { min: pattern.parse_bound(raw! { "k" => 100 }.doc()).unwrap(), ..pattern.full_range() };
    let overlaps = |filter: DocBuf| KeySet::of_filter(filter.doc(), &pattern, true).overlaps(&upper);
    assert!(!overlaps(raw! { "k" => raw! { "$lt" => 100 } }));
    assert!(overlaps(raw! { "k" => raw! { "$lte" => 100 } }));
    assert!(overlaps(raw! { "k" => Value::MAX_KEY }));
}

#[test]
fn products_are_capped_and_long_lists_are_not() {
    let pattern = pattern(raw! { "k" => 1, "j" => 1 });
    let count = |filter: DocBuf| KeySet::of_filter(filter.doc(), &pattern, true).intervals().len();
    assert_eq!(count(raw! { "k" => one_of(10), "j" => one_of(10) }), 100);
    assert_eq!(count(raw! { "k" => one_of(1000), "j" => one_of(1000) }), 1000);
    assert_eq!(count(raw! { "k" => 1, "j" => one_of(10_000) }), 10_000);
    let either = raw! { "$or" => list![raw! { "k" => one_of(2) }, raw! { "k" => one_of(3) }] };
    assert!(count(raw! { "$and" => std::iter::repeat_n(either, 200).collect::<List>() }) < 20_000);
    let long = raw! { "k" => "x".repeat(1 << 20), "j" => one_of(1000) };
    assert_eq!(shown(&pattern, &long, true), "all");
}

#[test]
fn an_upsert_takes_equalities() {
    for (filter, expected) in [
        (raw! { "a.b" => 5 }, Some(5)),
        (raw! { "a.b" => raw! { "$gt" => 1, "$eq" => 5 } }, Some(5)),
        (raw! { "$and" => list![raw! { "x" => 1 }, raw! { "a.b" => 5 }] }, Some(5)),
        (raw! { "a" => raw! { "b" => 5 } }, Some(5)),
        (raw! { "a" => raw! { "$eq" => raw! { "b" => 5 } } }, Some(5)),
        (raw! { "a" => raw! { "c" => 5 } }, None),
        (raw! { "a.b" => 5, "a" => raw! { "b" => 6 } }, None),
        (raw! { "a.b" => regex("a") }, None),
        (raw! { "a.b" => 5, "x" => raw! { "$in" => list![] } }, None),
        (raw! { "a.b" => raw! { "$gte" => 5, "$lte" => 5 } }, None),
        (raw! { "a.bc" => 5, "a.b.c" => 5 }, None),
    ] {
        assert_eq!(
            equality(filter.doc(), "a.b").map(Value::to_buf),
            expected.map(ValueBuf::new),
            "{filter:?}"
        );
    }
}
