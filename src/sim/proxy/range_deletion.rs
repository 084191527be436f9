//! Mirrors `jobs/sweep/mod.rs`.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bson::oid::ObjectId;

use super::jobs::Leader;
use super::token::FencedSession;
use crate::cluster::jobs::range_deletion::machine::{Action, Outcome, RangeDeleter};
use crate::core::error::Result;
use crate::core::routing::Namespace;
use crate::sim::model::{Concern, Id, Member, Role, collection_of, ids_of};

const BATCH_DOCUMENTS_MAX: usize = 3;

struct Pass {
    session: FencedSession,
    ranges: Vec<Range<Id>>,
    /// What a majority had in the ranges after the claim, less what has been deleted.
    listed: Vec<Id>,
}

pub async fn run(leader: &Leader, namespace: Namespace, id: ObjectId) {
    let (proxy, mut deleter) =
        (&leader.proxy, RangeDeleter::new(namespace, id, Duration::ZERO, &leader.proxy.table()));
    let (mut pass, mut outcome) = (None, Ok(Outcome::Done));
    while let Some(action) = deleter.next(outcome, &proxy.table()) {
        outcome = act(leader, &deleter, &mut pass, action).await;
        if let Err(error) = &outcome {
            note!(proxy.world, "{proxy} sweep of {}: {error}", deleter.namespace);
        }
    }
}

async fn act(
    leader: &Leader,
    deleter: &RangeDeleter,
    pass: &mut Option<Pass>,
    action: Action,
) -> Result<Outcome> {
    let (proxy, table) = (&leader.proxy, leader.proxy.table());
    let Some(due_ranges) = deleter.due_ranges(&table) else { return Ok(Outcome::Done) };
    let (shard, collection) = (due_ranges[0].record.shard, collection_of(&deleter.namespace));
    let ids = Vec::from_iter(due_ranges.iter().map(|due_range| ids_of(collection, &due_range.range)));
    note!(proxy.world, "{proxy} sweep of {ids:?} on {shard:?}: {}", action.name());
    proxy.reach(action.name(), shard).await;
    match action {
        Action::Pass(barrier) => tokio::select! {
            biased;
            result = proxy.fence.pass(std::slice::from_ref(&barrier)) => result?,
            _ = proxy.fence.routes.wait_for(|table| deleter.due_ranges(table).is_none()) => {}
        },
        Action::Seal(token) => {
            drop(FencedSession::claim(proxy, shard, (collection, Role::Copy), token).await?)
        }
        Action::CheckQuarantine => {
            return proxy.fence.is_quarantined(shard).await.map(Outcome::Quarantined);
        }
        Action::Claim => {
            let session =
                FencedSession::claim(proxy, shard, (collection, Role::RangeDeletion), leader.draw_token())
                    .await?;
            let (time, ranges) = (session.claimed, ids.clone());
            let list = move |member: &Rc<Member>| {
                let (entry, _) = member.majority(Some(time), 0)?;
                Ok(ids.into_iter().flat_map(|ids| entry.data.documents_in(ids)).map(|(id, _)| id).collect())
            };
            *pass =
                Some(Pass { session, ranges, listed: proxy.link(shard).run(Concern::Local, list).await? });
        }
        Action::Delete => return pass.as_mut().expect("the sweep should have a token").delete().await,
        Action::Pause(duration) => proxy.process.sleep(duration).await,
        Action::Reach(_) => {}
        Action::Block(_) => unreachable!("no client goes around the proxies"),
        Action::Finish(time) => leader.commit(|change| deleter.finish(time, change)).await?,
    }
    Ok(Outcome::Done)
}

impl Pass {
    async fn delete(&mut self) -> Result<Outcome> {
        let batch = self.session.begin(None).await?;
        let listed = Vec::from_iter(self.listed.drain(..self.listed.len().min(BATCH_DOCUMENTS_MAX)));
        let found = self.ranges.iter().flat_map(|ids| batch.snapshot.documents_in(ids.clone()));
        let deletes = Vec::from_iter(found.filter(|(id, _)| listed.contains(id)).map(|(id, _)| (id, None)));
        let time = self.session.commit(batch, deletes).await?;
        Ok(if listed.is_empty() { Outcome::Empty(time) } else { Outcome::Done })
    }
}
