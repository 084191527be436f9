//! Moves and the balancer, under clients and under faults.

pub mod balancer;
pub mod balancer_limits;
pub mod idle_cursors;
pub mod late_writes;
pub mod long_copies;
pub mod move_crashes;
pub mod move_deletes;
pub mod move_failures;
pub mod move_guards;
pub mod moves;
pub mod moves_under_load;
pub mod spreading;
pub mod strays;
