//! Throwaway MongoDB servers on loopback, for `shardgate dev`, tests and benchmarks.

mod process;
mod replica_set;
mod server;

pub use process::Process;
pub use replica_set::ReplicaSet;
pub use server::{Server, mongo_bin};
