//! Work that outlives a request: moves, the deletes after them, and DDL on sharded collections.
//!
//! One proxy at a time leads. Each job records a step in the catalog before it takes it, so whoever
//! leads next can resume it or roll it back. The drivers are generic over the traits in [`access`] and
//! beside each driver. [`live`] implements these for real replica sets, and the simulator for its model.

pub mod access;
mod barriers;
mod batches;
mod changes;
mod collections;
pub mod copy;
mod ddl;
pub mod direct;
pub mod election;
pub mod errands;
pub mod fencing_token;
mod identity;
mod keeper;
mod key_index;
pub mod last_writes;
mod leader;
mod live;
mod meter;
mod mirrors;
pub mod mover;
mod pace;
pub mod range_deletion;
pub mod reshard;
mod restores;
mod retries;
pub mod runner;
mod scan;
mod scopes;
pub mod signals;
mod size;
mod stalled;
pub mod stripes;
pub mod term;
mod upkeep;
mod users;

pub use changes::{is_setting_aside, named};
pub use collections::{
    Listed, as_spec, create_indexes, expired_on, indexes, is_empty, replicate, simple_collation, views,
    with_ids,
};
#[cfg(test)]
pub use ddl::next_part;
pub use ddl::{
    NO_KEY_INDEX, Remains, catalog_target, check_arbiters, check_backend, check_keyable, check_movable,
    is_placeholder, movable_collections, user_databases,
};
pub use fencing_token::orphan_count_changes;
pub use identity::COUNTER_PERIOD;
pub use key_index::KeyIndex;
pub use live::campaign;
pub use restores::{has_misplaced, is_in_place};
pub use scopes::shards_of_move;
pub use size::{Size, orphan_count, owned_and_orphans, size_of};
pub use users::{check_may_inherit, is_copied_user, keep_users_alike};
