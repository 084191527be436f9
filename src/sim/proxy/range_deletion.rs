//! Deletes orphans on a modelled shard.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use super::leader::Leader;
use super::token::FencedSession;
use crate::cluster::jobs::range_deletion::RangeDeletionAccess;
use crate::cluster::jobs::range_deletion::machine::{Outcome, Problem};
use crate::core::error::Result;
use crate::core::routing::{Collection, OrphanRange, ShardId};
use crate::sim::model::{Concern, Id, Member, Role, collection_of, ids_of};

const BATCH_DOCUMENTS_MAX: usize = 3;

pub struct Pass {
    session: FencedSession,
    /// What a majority had in the ranges after the claim, less what has been deleted.
    listed: Vec<Id>,
}

impl RangeDeletionAccess for Leader {
    type Pass = Pass;

    async fn seal(&self, collection: &Collection, shard: ShardId, token: i64) -> Result<()> {
        FencedSession::claim(&self.proxy, shard, collection, Role::Copy, token).await.map(drop)
    }

    async fn begin_pass(
        &self,
        collection: &Arc<Collection>,
        ranges: &[&OrphanRange],
    ) -> Result<Result<Pass, Vec<Problem>>> {
        let (shard, number, token) =
            (ranges[0].record.shard, collection_of(collection.namespace()), self.term.draw_token());
        let session =
            FencedSession::claim(&self.proxy, shard, collection, Role::RangeDeletion, token).await?;
        let ranges: Vec<Range<Id>> = ranges.iter().map(|own| ids_of(number, &own.range)).collect();
        let time = session.time;
        let list = move |member: &Rc<Member>| {
            let (entry, _) = member.majority(Some(time), 0)?;
            Ok(ranges.into_iter().flat_map(|ids| entry.data.documents_in(ids)).map(|(id, _)| id).collect())
        };
        Ok(Ok(Pass { session, listed: self.proxy.link(shard).run(Concern::Local, list).await? }))
    }

    async fn delete_batch(&self, Pass { session, listed }: &mut Pass) -> Result<Outcome> {
        let ids = Vec::from_iter(listed.drain(..listed.len().min(BATCH_DOCUMENTS_MAX)));
        session.remove(&ids).await?;
        session.commit_with(None).await?;
        Ok(if ids.is_empty() { Outcome::Empty(session.time) } else { Outcome::Done })
    }

    async fn save_direct_deletes(&self, _: &Arc<Collection>, _: &[&OrphanRange]) -> Result<()> {
        Ok(())
    }

    async fn forget_direct_writes(&self, _: &Arc<Collection>, _: &[&OrphanRange]) -> Result<()> {
        Ok(())
    }
}
