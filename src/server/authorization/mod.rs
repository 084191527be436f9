//! Which users are logged in, and what they may have the proxy do under its own account.

mod directory;
mod rules;
mod source;

pub use directory::{Directory, fresh_privileges, read_user, unregistered_user};
pub use rules::Rules;
pub use source::{REPORT_APP_NAME, UserSource};
