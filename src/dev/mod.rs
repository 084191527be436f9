//! Throwaway MongoDB servers on loopback, for `shardgate dev`, tests and benchmarks.

mod process;
mod relay;
mod replica_set;
mod server;

pub use process::Process;
pub use relay::{Interception, Relay};
pub use replica_set::ReplicaSet;
pub use server::{Server, free_address, mongo_bin};
