//! Reads, writes, sessions and change streams give what one replica set would.

pub mod aggregate;
pub mod batches;
mod differential;
pub mod hard_cases;
pub mod introspection;
pub mod lagging_reads;
pub mod many_errors;
pub mod ordered_inserts;
pub mod reads;
pub mod reports;
pub mod sessions;
pub mod streams;
pub mod targeting;
