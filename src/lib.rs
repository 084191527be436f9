//! A sharding proxy for plain MongoDB replica sets.

#[macro_use]
mod wire;
