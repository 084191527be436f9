//! The routing table: an immutable picture of the catalog at one version.

mod change;
mod chunks;
mod collection;
pub mod colocation;
#[cfg(test)]
pub mod fixture;
pub mod index;
pub mod layout;
mod names;
mod ordering_points;
mod paged;
pub mod records;
mod retired;
mod sessions;
mod snapshot;
mod table;
pub mod zones;

pub use change::{Change, Edit};
pub use chunks::{Chunk, Marks};
pub use collection::{Collection, OrphanRange};
pub use names::{
    Namespace, OWN_DATABASE, ShardId, ShardSet, TEMPORARY_PREFIX, is_internal, is_scratch, not_temporary,
    starting_with,
};
pub use ordering_points::{OrderingEvent, OrderingPoint};
pub use sessions::Sessions;
pub use snapshot::Snapshot;
pub use table::{Location, Table};
