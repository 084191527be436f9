//! Prepares the real shards of a move.

use bson::Uuid;

use super::super::KeyIndex;
use super::super::collections::replicate;
use super::super::leader::Leader;
use super::super::mover::MoveAccess;
use super::super::mover::steps::Move;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Collection, ShardId};
use crate::core::wire::Timestamp;

impl MoveAccess for Leader {
    async fn check_donor(&self, collection: &Collection, from: ShardId) -> Result<()> {
        KeyIndex::on(&self.cluster, collection, from).await.map(drop)
    }

    /// Checks a recipient before the catalog records its ranges as orphaned there, since whatever is
    /// in an orphan range may be deleted.
    async fn prepare_recipient(
        &self,
        order: &Move,
        collection: &Collection,
        from: ShardId,
        to: ShardId,
    ) -> Result<(ShardId, Uuid, Timestamp)> {
        let (cluster, Move { namespace, spec, .. }) = (&self.cluster, order);
        let (donor, recipient) = (cluster.backend(from)?, cluster.backend(to)?);
        let uuid = replicate(&donor, &recipient, namespace, collection.copy_on(to).is_some()).await?;
        let (index, time) = (KeyIndex::on(cluster, collection, to).await?, recipient.latest_time().await?);
        for (bounds, _) in spec.ranges().filter(|(_, own)| *own == to) {
            if let Some(misplaced) =
                index.first_in(&recipient, &bounds.range(&collection.pattern)?, uuid).await?
            {
                let message = format!(
                    "the shard {} already has {misplaced:?} in this range, and no move put it there; \
                     `shardgate check --repair` puts it where it belongs",
                    recipient.name
                );
                return Err(Error::new(Code::OPERATION_FAILED, message));
            }
        }
        Ok((to, uuid, time))
    }

    fn count_move(&self, has_succeeded: bool) {
        self.cluster.metrics.move_ended(has_succeeded);
    }
}
