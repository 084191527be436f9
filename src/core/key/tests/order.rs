//! The order and the hash, against mongod's recorded answers and against their own laws.

use proptest::prelude::*;

use super::generate::{Generator, decimal, typed};
use crate::core::key::hash::hashes_of_equals;
use crate::core::key::{compare, hash};
use crate::core::wire::{Doc, Value, ValueBuf, kind};

fn vectors(lines: &str) -> Vec<(ValueBuf, serde_json::Value)> {
    let vector = |line| {
        let line: serde_json::Value = serde_json::from_str(line).unwrap();
        let bytes = hex::decode(line["bson"].as_str().unwrap()).unwrap();
        (Doc::at(&bytes).unwrap().get("v").unwrap().to_buf(), line)
    };
    lines.lines().map(vector).collect()
}

#[test]
fn order_matches_the_vectors() {
    let vectors = vectors(include_str!("../vectors/order.jsonl"));
    for (a, a_line) in &vectors {
        for (b, b_line) in &vectors {
            let expected = a_line["rank"].as_u64().unwrap().cmp(&b_line["rank"].as_u64().unwrap());
            assert_eq!(compare(a.value(), b.value()), expected, "{a:?} against {b:?}");
        }
    }
}

#[test]
fn hash_matches_the_vectors() {
    for (value, line) in vectors(include_str!("../vectors/hash.jsonl")) {
        assert_eq!(line["hash"], hash(value.value()).to_string(), "{value:?}");
    }
}

#[test]
fn undefined_and_collation_keys_have_a_place() {
    let string = |byte| typed(kind::STRING, &[2, 0, 0, 0, byte, 0]);
    let rising = [
        Value::MIN_KEY.to_buf(),
        typed(kind::UNDEFINED, &[]),
        Value::NULL.to_buf(),
        string(0x80),
        string(0xFF),
    ];
    assert!(rising.is_sorted_by(|a, b| compare(a.value(), b.value()).is_lt()));
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_order_is_total(seed: u64) {
        let mut generator = Generator::new(seed);
        let mut values: Vec<_> = (0..30).map(|_| generator.value(2)).collect();
        values.sort_by(|a, b| compare(a.value(), b.value()));
        let mut ranks = vec![0];
        for pair in values.windows(2) {
            ranks.push(ranks[ranks.len() - 1] + usize::from(compare(pair[0].value(), pair[1].value()).is_ne()));
        }
        for (a, a_rank) in values.iter().zip(&ranks) {
            for (b, b_rank) in values.iter().zip(&ranks) {
                prop_assert_eq!(compare(a.value(), b.value()), a_rank.cmp(b_rank), "{:?} against {:?}", a, b);
                if a_rank == b_rank && let Some(hashes) = hashes_of_equals(a.value()) {
                    prop_assert!(hashes.contains(&hash(b.value())), "{:?} and {:?}", a, b);
                }
            }
        }
    }

    #[test]
    fn an_integer_compares_alike_as_a_decimal(n: i64, shift in 0..64, nudge in -2i64..=2) {
        let n = n >> shift;
        let double = ValueBuf::new(f64::from_bits((n as f64).to_bits().wrapping_add_signed(nudge)));
        let (int, decimal) = (ValueBuf::new(n), decimal(&format!("{n}.00")));
        prop_assert!(compare(int.value(), decimal.value()).is_eq());
        prop_assert_eq!(compare(int.value(), double.value()), compare(decimal.value(), double.value()));
    }

    #[test]
    fn the_shortest_decimal_of_a_double_lies_between_its_neighbours(n in prop::num::f64::NORMAL | prop::num::f64::SUBNORMAL) {
        let rising = [ValueBuf::new(n.next_down()), decimal(&format!("{n:e}")), ValueBuf::new(n.next_up())];
        prop_assert!(rising.is_sorted_by(|a, b| compare(a.value(), b.value()).is_lt()));
    }

    #[test]
    fn malformed_values_equal_themselves(kind in 0u8..21, bytes in prop::collection::vec(0u8..20, 0..24)) {
        let value = Value { kind, bytes: &bytes };
        prop_assert!(compare(value, value).is_eq());
        prop_assert!(hashes_of_equals(value).is_none_or(|hashes| hashes.contains(&hash(value))));
    }
}
