//! Exact comparison and rounding of Decimal128 values.

use std::cmp::Ordering;
use std::f64::consts::LOG2_10;

use num_bigint::BigUint;

const DIGITS_MAX: u32 = 34;
const EXPONENT_BIAS: i32 = 6176;

/// A decoded Decimal128, which holds every int64 exactly too.
#[derive(Clone, Copy)]
pub(super) enum Decimal {
    Nan,
    Infinite { negative: bool },
    Finite { negative: bool, coefficient: u128, exponent: i32 },
}

impl Decimal {
    /// Reads IEEE 754's binary integer encoding, in which a coefficient above 34 digits means zero.
    pub fn from_bits(bits: u128) -> Self {
        let negative = bits >> 127 == 1;
        match (bits >> 122) & 0b11111 {
            0b11111 => Decimal::Nan,
            0b11110 => Decimal::Infinite { negative },
            0b11000.. => Decimal::from_int(0),
            _ => {
                let coefficient = bits & ((1 << 113) - 1);
                let coefficient = if coefficient < 10u128.pow(DIGITS_MAX) { coefficient } else { 0 };
                let exponent = ((bits >> 113) & 0x3FFF) as i32 - EXPONENT_BIAS;
                Decimal::Finite { negative, coefficient, exponent }
            }
        }
    }

    pub fn from_int(n: i64) -> Self {
        Decimal::Finite { negative: n < 0, coefficient: n.unsigned_abs().into(), exponent: 0 }
    }

    pub fn compare(self, other: Decimal) -> Ordering {
        self.class().cmp(&other.class()).then_with(|| match (self.magnitude(), other.magnitude()) {
            (Some(a), Some(b)) => self.signed(normalized(a).cmp(&normalized(b))),
            _ => Ordering::Equal,
        })
    }

    pub fn compare_double(self, other: f64) -> Ordering {
        self.class().cmp(&Class::of_double(other)).then_with(|| match self.magnitude() {
            Some(magnitude) => self.signed(compare_with_binary(magnitude, other)),
            None => Ordering::Equal,
        })
    }

    /// The nearest int64, with ties to even. NaN gives zero.
    pub fn rounded(self) -> i64 {
        self.to_int(|whole, fraction| fraction.then((whole % 2).cmp(&0)).is_gt())
    }

    /// The nearest int64 toward zero. NaN gives zero.
    pub fn truncated(self) -> i64 {
        self.to_int(|_, _| false)
    }

    /// `rounds_up` gets the whole part, and how the fraction compares with one half.
    fn to_int(self, rounds_up: impl Fn(u128, Ordering) -> bool) -> i64 {
        let (negative, size) = match self {
            Decimal::Nan | Decimal::Finite { coefficient: 0, .. } => return 0,
            Decimal::Infinite { negative } => (negative, u128::MAX),
            Decimal::Finite { negative, coefficient, exponent } => {
                let scale = 10u128.saturating_pow(exponent.unsigned_abs());
                if exponent >= 0 {
                    (negative, coefficient.saturating_mul(scale))
                } else {
                    let (whole, fraction) = (coefficient / scale, coefficient % scale);
                    (negative, whole + u128::from(rounds_up(whole, (fraction * 2).cmp(&scale))))
                }
            }
        };
        match (i64::try_from(size), negative) {
            (Ok(size), true) => -size,
            (Ok(size), false) => size,
            (Err(_), true) => i64::MIN,
            (Err(_), false) => i64::MAX,
        }
    }

    fn class(self) -> Class {
        match self {
            Decimal::Nan => Class::Nan,
            Decimal::Infinite { negative: true } => Class::NegativeInfinity,
            Decimal::Infinite { negative: false } => Class::PositiveInfinity,
            Decimal::Finite { coefficient: 0, .. } => Class::Zero,
            Decimal::Finite { negative: true, .. } => Class::Negative,
            Decimal::Finite { negative: false, .. } => Class::Positive,
        }
    }

    /// The coefficient and exponent of a finite value other than zero.
    fn magnitude(self) -> Option<(u128, i32)> {
        match self {
            Decimal::Finite { coefficient: coefficient @ 1.., exponent, .. } => Some((coefficient, exponent)),
            _ => None,
        }
    }

    fn signed(self, by_magnitude: Ordering) -> Ordering {
        if self.class() == Class::Negative { by_magnitude.reverse() } else { by_magnitude }
    }
}

/// The stretches of the number line, in order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    Nan,
    NegativeInfinity,
    Negative,
    Zero,
    Positive,
    PositiveInfinity,
}

impl Class {
    fn of_double(n: f64) -> Class {
        match (n.partial_cmp(&0.0), n.is_infinite()) {
            (None, _) => Class::Nan,
            (Some(Ordering::Less), true) => Class::NegativeInfinity,
            (Some(Ordering::Less), false) => Class::Negative,
            (Some(Ordering::Equal), _) => Class::Zero,
            (Some(Ordering::Greater), false) => Class::Positive,
            (Some(Ordering::Greater), true) => Class::PositiveInfinity,
        }
    }
}

/// The exponent, then the coefficient padded to 34 digits: pairs that order as the magnitudes do.
fn normalized((coefficient, exponent): (u128, i32)) -> (i32, u128) {
    let padding = DIGITS_MAX - 1 - coefficient.ilog10();
    (exponent - padding as i32, coefficient * 10u128.pow(padding))
}

/// Compares magnitudes with a finite double other than zero.
fn compare_with_binary((coefficient, exponent): (u128, i32), double: f64) -> Ordering {
    let fraction = double.to_bits() & ((1 << 52) - 1);
    let (mantissa, power) = match ((double.to_bits() >> 52) & 0x7FF) as i32 {
        0 => (fraction, -1074),
        biased => (fraction | 1 << 52, biased - 1075),
    };
    // Each estimate of a logarithm is off by less than one, so only near values need big integers.
    let gap = f64::from(coefficient.ilog2()) + f64::from(exponent) * LOG2_10
        - f64::from(mantissa.ilog2() as i32 + power);
    if gap.abs() > 2.0 {
        return gap.total_cmp(&0.0);
    }
    let scaled = |n: u128, tens: i32, twos: i32| {
        (BigUint::from(n) * BigUint::from(10u32).pow(tens.max(0) as u32)) << twos.max(0) as u32
    };
    scaled(coefficient, exponent, -power).cmp(&scaled(mantissa.into(), -exponent, power))
}
