//! Shard keys: BSON order, the hash, key patterns, ranges, and the keys that a filter can match.

mod decimal;
mod error;
mod filter;
mod hash;
mod order;
mod ownership;
mod path;
mod pattern;
mod range;
mod span;
mod target;
#[cfg(test)]
mod tests;

pub use filter::equality;
pub use hash::{hash, hash_of_equals};
pub use order::{collates, compare};
pub use ownership::{ownership_expr, ownership_expr_over};
pub use path::{Found, find};
pub use pattern::{KeyField, KeyPattern};
pub use range::{Key, KeyRange, RangeMap};
pub use target::KeySet;
#[cfg(test)]
use {error::KeyError, target::Interval};
