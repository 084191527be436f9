//! shardgate's benchmarks. Each starts its own servers, and checks every reply.

pub mod balancing;
mod cluster;
pub mod compare;
pub mod constraints;
mod data;
mod figures;
pub mod growth;
mod moving;
mod requests;
pub mod spreading;
mod streams;
mod wire;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// For thousands of clients. The servers inherit it.
pub fn allow_many_files() {
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
}
