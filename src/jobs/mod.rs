//! Work that outlives a request: moves, the deletes after them, and DDL on sharded collections.
//!
//! One proxy at a time leads. Each job records a step in the catalog before it takes it, so whoever
//! leads next can resume it or roll it back.

mod changes;
mod collections;
mod ddl;
pub mod election;
mod hooks;
mod leader;
pub mod mover;
mod retries;
mod runner;
pub mod sweep;
pub mod token;

pub use collections::{KeyIndex, Listed, as_spec, indexes, simple_collation, with_ids};
pub use ddl::check_backend;
pub use election::campaign;
pub use hooks::Hooks;
#[cfg(feature = "hooks")]
pub use hooks::{Step, Stop};
pub use token::foreign_changes;
