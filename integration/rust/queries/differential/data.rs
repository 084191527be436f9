//! The documents that every collection holds. Any field but `_id` and `t` may be missing.
//!
//! | Field | Holds |
//! |---|---|
//! | `k`, `o.p`, `j` | shard keys: anything but an array; `j` is a small integer |
//! | `n`, `m`, `o.q` | integers; no filter reads `m` |
//! | `g` | strings that collations take as equal |
//! | `x` | numbers of every type, or a string |
//! | `v` | anything |
//! | `a`, `items` | arrays of integers, and of `{s, q}` |
//! | `r` | the `_id` of another document, or several |
//! | `t`, `loc` | words, and a point that no other document has |

use bson::oid::ObjectId;
use bson::spec::BinarySubtype;
use bson::{Binary, Bson, DateTime, Document, Timestamp, bson, doc};

use super::dice::Dice;

pub const GROUPS: &[&str] = &["a", "A", "b", "B", "e", "é", "2", "10"];
pub const WORDS: &[&str] = &["red", "green", "blue", "fox", "dog", "running", "runs"];

/// The first `_id` of each collection's own documents.
pub const ID_BASES: [i32; 3] = [0, 100, 200];

/// The kinds of value that one layout uses.
#[derive(Clone)]
pub struct Palette {
    keys: Vec<Bson>,
    mixed_ids: bool,
    /// Whether keys may be MinKey or MaxKey. Some of mongod's plans for `$group` and `$lookup` turn
    /// those into objects, so such a layout gets neither.
    pub extremes: bool,
}

pub fn decimal(text: &str) -> Bson {
    Bson::Decimal128(text.parse().unwrap())
}

/// The value at a dotted path, with null for a missing one, as a shard key takes it.
pub fn value_at(document: &Document, path: &str) -> Bson {
    match (path.split_once('.'), document.get(path.split('.').next().unwrap())) {
        (Some((_, rest)), Some(Bson::Document(inner))) => value_at(inner, rest),
        (Some(_), Some(array @ Bson::Array(_))) => array.clone(),
        (None, Some(value)) => value.clone(),
        _ => Bson::Null,
    }
}

fn oddities() -> Vec<Bson> {
    vec![
        Bson::Null,
        true.into(),
        false.into(),
        2.5.into(),
        (-0.0).into(),
        f64::NAN.into(),
        f64::INFINITY.into(),
        Bson::Int64(3),
        Bson::Int64(1 << 40),
        4.0.into(),
        decimal("5.0"),
        DateTime::from_millis(-1000).into(),
        DateTime::from_millis(1000).into(),
        Timestamp { time: 1, increment: 1 }.into(),
        ObjectId::from_bytes([0; 12]).into(),
        Binary { subtype: BinarySubtype::Generic, bytes: vec![1, 2] }.into(),
        bson!({}),
        bson!({ "z": 1 }),
        bson!({ "z": 2, "y": 1 }),
    ]
}

impl Palette {
    pub fn new(dice: &mut Dice) -> Self {
        let integers = (-3..12).map(Bson::from);
        let strings = GROUPS.iter().chain(&["", "ab", "Ab", "a\0b", "$k", "z"]).map(|&text| Bson::from(text));
        let mut keys: Vec<_> = match dice.below(4) {
            0 => integers.collect(),
            1 => strings.collect(),
            _ => integers.take(9).chain(strings).chain(oddities()).collect(),
        };
        let extremes = dice.one_in(6);
        if extremes {
            keys.extend([Bson::MinKey, Bson::MaxKey, Bson::MinKey, Bson::MaxKey]);
        }
        Self { keys, mixed_ids: dice.one_in(2), extremes }
    }

    pub fn id(&self, number: i32) -> Bson {
        match number % 7 {
            4 if self.mixed_ids => (f64::from(number) + 0.5).into(),
            5 if self.mixed_ids => format!("id{number}").into(),
            6 if self.mixed_ids => {
                ObjectId::from_parts(0, [0; 5], number.to_be_bytes()[1..].try_into().unwrap()).into()
            }
            _ => number.into(),
        }
    }

    /// A value that this field may hold.
    pub fn value(&self, dice: &mut Dice, field: &str) -> Bson {
        match field {
            "k" | "o.p" => dice.pick(&self.keys),
            "j" | "o.q" | "items.q" => dice.between(0, 4).into(),
            "n" if dice.one_in(6) => Bson::Int64(dice.between(0, 19).into()),
            "n" | "m" => dice.between(0, 19).into(),
            "g" | "items.s" => dice.pick(GROUPS).into(),
            "x" => match dice.below(12) {
                0..5 => dice.between(-5, 5).into(),
                5..8 => (f64::from(dice.between(-20, 20)) / 4.0).into(),
                8 => decimal(dice.pick(&["1.0", "2.50", "-0.1"])),
                9 => dice.pick(&[i32::MAX.into(), (-i32::MAX).into(), Bson::Int64(2)]),
                _ => dice.pick(&["text".into(), Bson::Null]),
            },
            "v" => anything(dice, 2),
            "a" => (0..dice.below(4)).map(|_| dice.between(0, 5)).collect(),
            "items" => (0..dice.below(3)).map(|_| self.object(dice, "items", &["s", "q"])).collect(),
            "o" => self.object(dice, "o", &["p", "q"]).into(),
            "r" if dice.one_in(5) => (0..dice.below(3)).map(|_| self.value(dice, "_id")).collect(),
            "r" | "_id" => self.id(dice.pick(&ID_BASES) + dice.between(0, 19)),
            "t" => Vec::from_iter((0..=dice.below(4)).map(|_| dice.pick(WORDS))).join(" ").into(),
            _ => unreachable!("no field {field}"),
        }
    }

    /// A document with the `_id` of this number, which also gives it a place of its own.
    pub fn document(&self, dice: &mut Dice, number: i32) -> Document {
        let mut document = doc! { "_id": self.id(number) };
        for field in ["k", "j", "o", "n", "g", "x", "v", "a", "items", "r"] {
            if dice.below(10) > 0 {
                document.insert(field, self.value(dice, field));
            }
        }
        document.insert("t", self.value(dice, "t"));
        let spread = |step: f64| (f64::from(number + 1) * step).fract() * 10.0;
        document.insert("loc", vec![spread(0.754_877_666_2), spread(0.569_840_290_9)]);
        document
    }

    fn object(&self, dice: &mut Dice, parent: &str, fields: &[&str]) -> Document {
        let mut object = Document::new();
        for &field in fields {
            if dice.below(10) > 0 {
                object.insert(field, self.value(dice, &format!("{parent}.{field}")));
            }
        }
        object
    }
}

fn anything(dice: &mut Dice, depth: usize) -> Bson {
    match dice.below(if depth == 0 { 6 } else { 9 }) {
        0..3 => dice.between(0, 5).into(),
        3 => dice.pick(GROUPS).into(),
        4 | 5 => dice.pick(&oddities()),
        6 => bson!({ "z": anything(dice, depth - 1) }),
        _ => (0..dice.below(4)).map(|_| anything(dice, depth - 1)).collect(),
    }
}
