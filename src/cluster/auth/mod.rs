//! Who a client is, and what it may have the proxy do.
//!
//! A client's SCRAM proof yields the key with which we log in to the shards as that user, so each
//! shard enforces the user's roles itself. Only what runs under the proxy's own account is checked here.

mod account;
mod privileges;
mod restrictions;
pub mod scram;
mod user;

pub use account::Account;
pub use privileges::{Privileges, Resource};
pub use restrictions::admits;
pub use user::User;

use crate::core::error::{Code, Error};

/// The error for a client that hasn't logged in. It uses mongod's wording, which tools look for.
pub fn needs_login(command: &str) -> Error {
    Error::new(Code::UNAUTHORIZED, format!("Command {command} requires authentication"))
}
