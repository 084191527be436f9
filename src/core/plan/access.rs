//! What a plan may touch, which the fence pins for as long as the plan runs.

use smallvec::SmallVec;

use crate::core::routing::{Namespace, ShardSet};

/// What a request, a cursor or a transaction may touch.
#[derive(Clone, Debug, Default)]
pub struct Access {
    pub namespaces: SmallVec<[Namespace; 1]>,
    pub shards: ShardSet,
    pub writes: bool,
    /// The request has no ownership filter, so it would see documents that a later move brings to its shards.
    pub is_unfiltered: bool,
    /// The write needs a deadline, since after a move it could harm documents that its shard still owns.
    pub must_expire: bool,
    /// The command has ended, and only its cursor is still open.
    pub is_cursor: bool,
}
