//! The wire format, shard keys, the routing table and the planner. Nothing here does I/O or reads a clock.

#[macro_use]
pub mod wire;

pub mod command;
pub mod error;
pub mod key;
pub mod own_session;
pub mod plan;
pub mod routing;
pub mod shell;
pub mod spelling;
pub mod task;
