//! Deletes orphans on a real shard, without destroying what direct clients have written there.

use std::sync::Arc;

use super::super::fencing_token::{self, Role};
use super::super::leader::Leader;
use super::super::range_deletion::bypass::Watch;
use super::super::range_deletion::machine::{Outcome, Problem};
use super::super::range_deletion::pass::Pass;
use super::super::range_deletion::{Notes, RangeDeletionAccess, deletes};
use crate::core::error::Result;
use crate::core::routing::{Collection, OrphanRange, ShardId};

impl RangeDeletionAccess for Leader {
    type Pass = Pass;

    async fn seal(&self, collection: &Collection, shard: ShardId, token: i64) -> Result<()> {
        fencing_token::raise(&*self.cluster.backend(shard)?, collection, Role::Copy, token, None)
            .await
            .map(drop)
    }

    async fn begin_pass(
        &self,
        collection: &Arc<Collection>,
        ranges: &[&OrphanRange],
    ) -> Result<Result<Pass, Vec<Problem>>> {
        // The writes to check may take longer than a batch's transaction can wait.
        let mut watch = Watch::new(&self.cluster, collection, ranges)?;
        let problems = watch.problems(&self.cluster).await?;
        if !problems.is_empty() {
            return Ok(Err(problems));
        }
        Pass::claim(self, collection, ranges, watch).await.map(Ok)
    }

    async fn delete_batch(&self, pass: &mut Pass) -> Result<Outcome> {
        pass.delete(&self.cluster).await
    }

    async fn save_direct_deletes(&self, collection: &Arc<Collection>, ranges: &[&OrphanRange]) -> Result<()> {
        deletes::save_direct(&self.cluster, collection, ranges).await
    }

    async fn forget_direct_writes(
        &self,
        collection: &Arc<Collection>,
        ranges: &[&OrphanRange],
    ) -> Result<()> {
        // A note that stays behind names a range that is gone, and so does no harm.
        let _ = Notes::new(self.cluster.backend(ranges[0].record.shard)?, collection, ranges).forget().await;
        Ok(())
    }
}
