//! Mirrors `jobs/mover/mod.rs`.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bson::Uuid;
use futures_util::future::try_join_all;

use super::copy::{Copy, Plan};
use super::jobs::Leader;
use crate::cluster::catalog::JobRecord;
use crate::cluster::jobs::copy::work::Outcome;
use crate::cluster::jobs::mover::machine::{Action, Mover};
use crate::cluster::jobs::mover::steps::{Move, MoveStep, abandon_copies};
use crate::cluster::jobs::next_part;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Change, ShardId};
use crate::core::wire::Timestamp;
use crate::sim::model::{Concern, Id, Member, collection_of, ids_of};

struct Driver<'a> {
    leader: &'a Leader,
    order: &'a Move,
    destinations: Vec<(Range<Id>, ShardId)>,
    copy: Option<Copy>,
}

/// Gives whether the chunks have flipped.
pub async fn run(leader: &Leader, order: Move) -> bool {
    let (proxy, clock, to) = (&leader.proxy, &leader.proxy.process, order.spec.to);
    // Resharding may have replaced the chunks, and the mover then ends at once.
    let (table, collection) = (proxy.table(), collection_of(&order.namespace));
    let chunks = order.chunks(&table).map(|(_, chunks)| chunks).unwrap_or_default();
    let destinations =
        Vec::from_iter(chunks.iter().map(|(chunk, to)| (ids_of(collection, &chunk.range), *to)));
    let shards = Vec::from_iter(order.donor(&table).into_iter().chain(order.spec.recipients().iter()));
    let (hold_limit, verifies) = (Duration::from_millis(proxy.world.hold_limit_ms), proxy.world.chance(50));
    let mut mover = Mover::new(order.clone(), hold_limit, verifies, clock.now());
    let mut driver = Driver { leader, order: &order, destinations: destinations.clone(), copy: None };
    let (mut outcome, mut has_committed) = (Ok(Outcome::Done), false);
    while let Some(action) = mover.next(outcome, &proxy.table(), clock.now()) {
        note!(proxy.world, "{proxy} move of {destinations:?}: {}", action.name());
        proxy.reach(action.name(), *proxy.world.pick(&[shards[0], *proxy.world.pick(&shards), to])).await;
        has_committed = matches!(action, Action::Commit(MoveStep::CommitMigration { .. }));
        outcome =
            leader.within_critical_section(order.job, mover.release_at(&action), driver.act(action)).await;
        if let Err(error) = &outcome {
            note!(proxy.world, "{proxy} move of {destinations:?}: {error}");
        }
        if !proxy.world.is_calm.get() && proxy.world.roll(0..300) == 0 {
            proxy.world.count("cancelled moves");
            mover.cancel();
        }
    }
    if has_committed && shards.len() > 2 {
        proxy.world.count("moves to several shards");
    }
    has_committed
}

/// The moves of `jobs/ddl/gather.rs`, which unshards and moves collections and databases.
pub async fn gather(leader: &Leader, job: &JobRecord, to: ShardId) {
    let resume = |change: &mut Change| {
        change.release(job.id);
        change.start(job.id);
        Ok(())
    };
    leader.commit(resume).await.unwrap();
    loop {
        let collection = leader.proxy.table().sharded(&job.scope).unwrap().clone();
        let Some((_, spec)) = next_part(&collection, to) else {
            leader.proxy.world.count("gathered collections");
            break;
        };
        if !run(leader, Move { job: job.id, namespace: job.scope.clone(), spec, is_part: true }).await {
            break;
        }
    }
    let finish = |change: &mut Change| {
        abandon_copies(change, job.id);
        change.finish(job.id, raw! {});
        Ok(())
    };
    leader.commit(finish).await.unwrap();
}

impl Driver<'_> {
    async fn act(&mut self, action: Action) -> Result<Outcome> {
        let proxy = &self.leader.proxy;
        match action {
            Action::Commit(step) => {
                if matches!(step, MoveStep::RollBack { .. })
                    && !self.order.incoming(&proxy.table()).is_empty()
                {
                    proxy.world.count("roll-backs");
                }
                if let MoveStep::RollBack { reply: Some(reply) } = &step
                    && reply.doc().str("errmsg").is_some_and(|message| message.contains("differs"))
                {
                    proxy.world.count("copies found faulty");
                }
                self.leader.commit(|change| self.order.apply(step, change)).await?;
            }
            Action::Pass(barriers) | Action::PassOrMakeWay(barriers) => proxy.fence.pass(&barriers).await?,
            Action::AwaitRouting(version) => {
                drop(proxy.fence.routes.wait_for(|table| table.version > version).await)
            }
            Action::Pause(duration) => proxy.process.sleep(duration).await,
            Action::Reach(_) => {}
            Action::Prepare { .. } => {
                let recipients = self.order.spec.recipients();
                return try_join_all(recipients.iter().map(|to| self.prepare(to)))
                    .await
                    .map(Outcome::Prepared);
            }
            Action::Begin { from, token, resumes } => {
                self.copy = None;
                let plan = Plan {
                    collection: collection_of(&self.order.namespace),
                    donors: [from].into_iter().collect(),
                    destinations: self.destinations.clone(),
                    temporary: None,
                    id: self.order.incoming(&proxy.table())[0].record.since,
                    token,
                };
                self.copy = Some(plan.begin(proxy, resumes).await?);
            }
            Action::Transfer(work) => {
                return self.copy.as_mut().expect("the copy should have begun").perform(work).await;
            }
        }
        Ok(Outcome::Done)
    }

    async fn prepare(&self, to: ShardId) -> Result<(ShardId, Uuid, Timestamp)> {
        let (time, destinations) = (self.leader.proxy.latest_time(to).await?, self.destinations.clone());
        let find = move |member: &Rc<Member>| {
            let mut own = destinations.into_iter().filter(|(_, shard)| *shard == to);
            Ok(own.find_map(|(ids, _)| member.latest().data.documents_in(ids).next()))
        };
        match self.leader.proxy.link(to).run(Concern::Local, find).await? {
            None => Ok((to, Uuid::from_bytes([to.0 as u8; 16]), time)),
            Some((id, _)) => {
                Err(Error::new(Code::OPERATION_FAILED, format!("the recipient already has {id}")))
            }
        }
    }
}
