//! A sharding proxy for plain MongoDB replica sets.
//!
//! [`Proxy::start`] runs one on the current tokio runtime and threads of its own. `docs/architecture.md`
//! follows a request and a move through the layers.

// Each layer imports only from those before it.
#[macro_use]
mod core;

mod support;

mod cluster;

mod insight;

mod server;

mod backup;

#[doc(hidden)]
pub mod dev;
#[cfg(test)]
mod sim;

#[doc(hidden)]
pub use crate::backup::{Backup, Restore, Summary};
#[doc(hidden)]
pub use crate::cluster::balancer::policy::START_GAP;
#[cfg(feature = "hooks")]
pub use crate::cluster::hooks::{Step, Stop};
pub use crate::cluster::recovery::{Recovered, Recovery};
#[doc(hidden)]
pub use crate::core::{shell::shell_literal, spelling::closest};
#[doc(hidden)]
pub use crate::server::authorization::REPORT_APP_NAME;
pub use crate::server::proxy::Proxy;
pub use crate::support::network::Network;
pub use crate::support::set_access::SetAccess;
pub use crate::support::settings::Settings;
#[doc(hidden)]
pub use crate::support::{tls::cure as tls_cure, uri::parse as parse_uri};
