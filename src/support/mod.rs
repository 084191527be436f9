//! Settings, sockets, TLS, threads, the clock and memory limits. Nothing here knows about sharding.

pub mod clock;
pub mod fresh;
pub mod future;
pub mod memory;
pub mod network;
pub mod set_access;
pub mod settings;
pub mod socket;
pub mod tls;
pub mod uri;
pub mod worker;
