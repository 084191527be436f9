//! A sharding proxy for plain MongoDB replica sets.
//!
//! [`Proxy::start`] runs one on the current tokio runtime and threads of its own. `docs/architecture.md` follows a request
//! and a move through the modules.

#[macro_use]
mod wire;

mod admin;
mod advisor;
mod audit;
mod auth;
mod authorization;
mod backend;
mod balancer;
mod catalog;
mod clock;
mod command;
mod cursor;
pub mod dev;
mod doctor;
mod error;
mod execute;
mod fence;
mod frontend;
mod future;
mod jobs;
mod key;
mod memory;
mod metrics;
mod own_session;
mod plan;
mod proxy;
mod recovery;
mod routing;
mod sampling;
mod session;
mod settings;
mod shell;
#[cfg(test)]
mod sim;
mod socket;
mod spelling;
mod task;
mod tls;
mod traffic;
mod uri;
mod watch;
mod web;
mod worker;

#[cfg(feature = "hooks")]
pub use jobs::{Step, Stop};
pub use proxy::Proxy;
pub use recovery::{Recovered, Recovery};
pub use settings::Settings;
#[doc(hidden)]
pub use {shell::shell_literal, spelling::closest, tls::cure as tls_cure, uri::parse as parse_uri};
