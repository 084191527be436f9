//! The replica sets, the catalog, the fence that keeps stale proxies off a shard, and the jobs that move data.

pub mod auth;
pub mod backend;
pub mod balancer;
pub mod catalog;
pub mod commit;
pub mod context;
pub mod fence;
pub mod hooks;
pub mod jobs;
pub mod metrics;
pub mod recovery;
pub mod session;
pub mod traffic;
