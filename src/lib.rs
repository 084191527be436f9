//! A sharding proxy for plain MongoDB replica sets.

#[macro_use]
mod wire;

pub mod dev;
mod key;
mod settings;

pub use settings::Settings;
