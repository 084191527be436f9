//! The terminal commands, backups, monitoring, the consistency check, and clients that go around the proxy.

pub mod audit;
pub mod backup;
pub mod commands;
pub mod direct_clients;
pub mod observe;
pub mod operator;
