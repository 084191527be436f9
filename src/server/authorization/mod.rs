//! Which users are logged in, and what they may have the proxy do under its own account.

mod directory;
mod rules;

pub use directory::{Directory, fresh_privileges};
pub use rules::Rules;
