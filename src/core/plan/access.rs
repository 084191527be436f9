//! What a plan may touch, which the fence pins for as long as the plan runs.

use smallvec::SmallVec;

use crate::core::routing::{Namespace, ShardSet};

/// What a request, a cursor or a transaction may touch.
#[derive(Clone, Debug, Default)]
pub struct Access {
    pub namespaces: SmallVec<[Namespace; 1]>,
    pub shards: ShardSet,
    pub writes: bool,
    /// It would meet documents that a later move brings to one of its shards.
    pub is_unfiltered: bool,
    /// If it reached its shard after a move, it could harm documents that the shard still owns.
    pub must_expire: bool,
    /// Its command has ended, and only a cursor is left.
    pub is_cursor: bool,
}
