//! Which shards a write of unique values must probe, and what must still hold of them when it commits.
//!
//! The simulator runs this too.

use std::collections::BTreeMap;

use futures_util::future::try_join_all;

use crate::cluster::fence::Fence;
use crate::cluster::fence::access::ShardAccess;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Collection, ShardId};

/// The shards that a transaction has probed, each with the term in which it first did.
#[derive(Clone, Default)]
pub struct Probed(BTreeMap<ShardId, i64>);

/// The shards that were `written` have judged the documents already, and one without chunks has only orphans.
pub fn shards_to_probe(collection: &Collection, written: &[ShardId]) -> impl Iterator<Item = ShardId> {
    collection.chunks.owners().iter().filter(move |shard| !written.contains(shard))
}

impl Probed {
    /// A later term doesn't replace the first, since the earlier probe must hold too.
    pub fn note(&mut self, shard: ShardId, term: i64) {
        self.0.entry(shard).or_insert(term);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A probe may have gone to a deposed primary, or have relied on a delete that is yet to be rolled back. So
    /// the transaction may commit only after this has succeeded.
    pub async fn confirm<S: ShardAccess>(self, fence: &Fence<S>) -> Result<()> {
        let confirm = async |(shard, term): (ShardId, i64)| {
            let shard = fence.shard(shard)?;
            match shard.confirm_term().await? == term {
                true => Ok(()),
                false => Err(Error::new(
                    Code::NO_SUCH_TRANSACTION,
                    format!(
                        "the shard {} has a new primary, which may have a unique value in use",
                        shard.name()
                    ),
                )),
            }
        };
        try_join_all(self.0.into_iter().map(confirm)).await.map(drop)
    }
}
