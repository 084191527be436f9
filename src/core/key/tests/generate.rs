//! Seeded values, documents and filters. They draw on small pools, so that they often tie or match.

use bson::oid::ObjectId;
use bson::{DateTime, Decimal128};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::core::wire::{Builder, DocBuf, List, Timestamp, Value, ValueBuf, kind};

const INTS: [i64; 10] = [0, 1, -1, 2, 5, 1 << 53, (1 << 53) + 1, i64::MAX, i64::MAX - 1, i64::MIN];

#[rustfmt::skip]
const DOUBLES: [f64; 18] = [
    0.0, -0.0, 0.1, 1.0, 1.5, -1.5, 1.75, 2.5, 5.0, 5e-324, 1e19, 1e300, 9007199254740992.0,
    9223372036854775808.0, -9223372036854775808.0, f64::NAN, f64::INFINITY, f64::NEG_INFINITY,
];

#[rustfmt::skip]
const DECIMALS: [&str; 22] = [
    "0", "-0E+30", "0.1", "0.5", "1.00", "1.5", "-1.5", "1.750", "2.5", "5", "1E+19", "1E+300", "1E-6000",
    "-1E+6000", "9007199254740993", "9223372036854775807.5", "9223372036854775808", "-9223372036854775808.7",
    "0.1000000000000000055511151231257828", "NaN", "Infinity", "-Infinity",
];

const TEXTS: [&str; 16] =
    ["", "a", "A", "b", "B", "á", "ab", "a\0", "a\0b", "a\x01", "a\x02", "\x01", "$k", "a.b", "10", "9"];

/// The paths that generated documents have, and that filters name.
const PATHS: [&str; 7] = ["k", "k", "j", "a.b", "a.b", "a.c.0", "a"];

pub struct Generator(pub StdRng);

pub fn decimal(text: &str) -> ValueBuf {
    typed(kind::DECIMAL, &text.parse::<Decimal128>().unwrap().bytes())
}

pub fn typed(kind: u8, bytes: &[u8]) -> ValueBuf {
    Value { kind, bytes }.to_buf()
}

pub fn regex(pattern: &str) -> ValueBuf {
    typed(kind::REGEX, format!("{pattern}\0\0").as_bytes())
}

impl Generator {
    pub fn new(seed: u64) -> Self {
        Generator(StdRng::seed_from_u64(seed))
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0.random_range(0..limit)
    }

    pub fn pick<T: Clone>(&mut self, pool: &[T]) -> T {
        pool.choose(&mut self.0).unwrap().clone()
    }

    pub fn number(&mut self) -> ValueBuf {
        match self.below(12) {
            0..2 => ValueBuf::new(self.below(6) as i32),
            2..4 => ValueBuf::new(self.pick(&INTS)),
            4..7 => ValueBuf::new(self.pick(&DOUBLES)),
            7..10 => decimal(self.pick(&DECIMALS)),
            10 => ValueBuf::new(f64::from_bits(self.0.random())),
            _ => typed(kind::DECIMAL, &self.0.random::<u128>().to_le_bytes()),
        }
    }

    /// A value of any type.
    pub fn value(&mut self, depth: usize) -> ValueBuf {
        let text = ValueBuf::new(self.pick(&TEXTS));
        match self.below(if depth == 0 { 20 } else { 25 }) {
            0..8 => self.number(),
            8..13 => text,
            13 => typed(kind::SYMBOL, text.value().bytes),
            14 => Value::NULL.to_buf(),
            15 => self.pick(&[Value::MIN_KEY, Value::MAX_KEY]).to_buf(),
            16..20 => self.rare_value(text.value().bytes),
            20 => ValueBuf::new(self.values(depth - 1)),
            _ => ValueBuf::new(self.object(depth - 1)),
        }
    }

    pub fn document(&mut self, id: i32) -> DocBuf {
        let (k, j, a) = (self.maybe_value(), self.maybe_value(), self.parent());
        let decoy = (self.below(10) == 0).then(|| self.value(0));
        raw! { "_id" => id, "a.b" => decoy, "k" => k, "j" => j, "a" => a }
    }

    /// A filter whose operands mostly come from `documents`.
    pub fn filter(&mut self, documents: &[DocBuf], depth: usize) -> DocBuf {
        let mut filter = Builder::new();
        let model = self.pick(documents);
        for _ in 0..self.pick(&[1, 1, 2, 2, 3]) {
            if depth > 0 && self.below(4) == 0 {
                let clauses: List = (0..=self.below(3)).map(|_| self.filter(documents, depth - 1)).collect();
                filter.put(self.pick(&["$or", "$or", "$or", "$and", "$nor"]), clauses);
            } else {
                let path = self.pick(&PATHS);
                filter.put(path, self.condition(&model, path));
            }
        }
        filter.finish()
    }

    fn condition(&mut self, model: &DocBuf, path: &str) -> ValueBuf {
        if self.below(3) == 0 {
            return self.operand(model, path);
        }
        let mut operators = Builder::new();
        for _ in 0..self.pick(&[1, 1, 2]) {
            match self.below(14) {
                0..3 => operators
                    .put("$in", (0..self.below(5)).map(|_| self.operand(model, path)).collect::<List>()),
                3..5 => operators.put("$eq", self.operand(model, path)),
                5..10 => operators.put(self.pick(&["$gt", "$gte", "$lt", "$lte"]), self.operand(model, path)),
                10 => operators.put("$exists", self.0.random::<bool>()),
                11 => operators.put("$ne", self.operand(model, path)),
                12 => {
                    let operands: List = (0..self.below(2)).map(|_| self.operand(model, path)).collect();
                    operators.put(self.pick(&["$nin", "$all"]), operands)
                }
                _ => operators.put("$not", raw! { "$eq" => self.operand(model, path) }),
            };
        }
        ValueBuf::new(operators.finish())
    }

    fn operand(&mut self, model: &DocBuf, path: &str) -> ValueBuf {
        let root = ValueBuf::new(model);
        let held = path.split('.').try_fold(root.value(), |value, name| value.as_doc()?.get(name));
        if self.below(4) == 0 { self.value(1) } else { held.unwrap_or(Value::NULL).to_buf() }
    }

    fn maybe_value(&mut self) -> Option<ValueBuf> {
        (self.below(12) > 0).then(|| self.value(2))
    }

    fn parent(&mut self) -> Option<ValueBuf> {
        if self.below(6) == 0 {
            return self.maybe_value();
        }
        let inner = (self.below(2) == 0).then(|| raw! { "0" => self.maybe_value() });
        Some(ValueBuf::new(raw! { "b" => self.maybe_value(), "c" => inner }))
    }

    fn values(&mut self, depth: usize) -> List {
        (0..self.below(3)).map(|_| self.value(depth)).collect()
    }

    fn object(&mut self, depth: usize) -> DocBuf {
        match self.below(12) {
            0 => raw! {},
            1 => raw! { "$ref" => "c", "$id" => self.number() },
            2..5 => raw! { "b" => self.value(depth), "c" => self.value(depth) },
            5..8 => raw! { "b" => self.number() },
            _ => raw! { self.pick(&["b", "c"]) => self.value(depth) },
        }
    }

    fn rare_value(&mut self, string: &[u8]) -> ValueBuf {
        let byte = self.pick(&[0, 1, 0x80]);
        match self.below(10) {
            0 => ValueBuf::new(byte == 0),
            1 => ValueBuf::new(ObjectId::from_bytes([byte; 12])),
            2 => ValueBuf::new(DateTime::from_millis(self.pick(&INTS))),
            3 => ValueBuf::new(Timestamp { time: self.pick(&[1, 256, u32::MAX]), increment: byte.into() }),
            4 => typed(
                kind::BINARY,
                self.pick(&[&[0; 5][..], &[1, 0, 0, 0, 0x80, byte], &[2, 0, 0, 0, 0, byte, 1]]),
            ),
            5 => regex(self.pick(&["", "a", "^a", "b"])),
            6 => typed(kind::UNDEFINED, &[]),
            7 => typed(kind::CODE, string),
            8 => typed(
                kind::DB_POINTER,
                &[ValueBuf::new(self.pick(&["b", "ab", "c"])).value().bytes, &[byte; 12]].concat(),
            ),
            _ => {
                let (code, scope) = (ValueBuf::new(self.pick(&["f", "g"])), self.object(0));
                let size = (4 + code.value().bytes.len() + scope.bytes().len()) as i32;
                typed(
                    kind::CODE_WITH_SCOPE,
                    &[&size.to_le_bytes(), code.value().bytes, scope.bytes()].concat(),
                )
            }
        }
    }
}
