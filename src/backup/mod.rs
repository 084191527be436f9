//! `shardgate backup` and `shardgate restore`. Both are clients of a proxy, and have their user's privileges.

mod changes;
mod data_file;
mod documents;
mod dump;
mod folder;
mod inventory;
mod load;
mod manifest;
mod placement;
mod remote;
mod restore;
mod verification;

pub use dump::Backup;
pub use manifest::Summary;
pub use restore::Restore;
