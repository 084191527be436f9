//! Explains a cluster to its operator: the shard key advisor, the doctor and the consistency check.

pub mod advisor;
pub mod check;
pub mod commits;
pub mod doctor;
pub mod outage;
pub mod sampling;
pub mod saved;
