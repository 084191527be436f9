//! Mirrors `jobs/reshard/mod.rs`, and the switch in `jobs/ddl/rename.rs`.

use std::rc::Rc;
use std::time::Duration;

use bson::Uuid;
use futures_util::future::try_join_all;

use super::copy::{Copy, Plan};
use super::jobs::Leader;
use crate::cluster::catalog::JobRecord;
use crate::cluster::fence::{Awaited, Barrier};
use crate::cluster::jobs::copy::work::Outcome;
use crate::cluster::jobs::reshard::machine::{Action, Resharder};
use crate::cluster::jobs::reshard::steps::{Reshard, ReshardStep};
use crate::core::error::Result;
use crate::core::routing::{Change, Collection, Marks as ChunkMarks, ShardId};
use crate::core::task::ReshardSpec;
use crate::sim::model::{Concern, Event, KEYS, Member, collection_of, ids_of};
use crate::sim::world::{SHARDS, Safeguard};

struct Driver<'a> {
    leader: &'a Leader,
    order: &'a Reshard,
    spec: &'a ReshardSpec,
    copy: Option<Copy>,
}

pub async fn run(leader: &Leader, job: &JobRecord, spec: &ReshardSpec) {
    let (proxy, order) = (&leader.proxy, Reshard { job: job.id, namespace: job.scope.clone() });
    let mut machine = Resharder::new(
        order.clone(),
        Duration::from_millis(proxy.world.hold_limit_ms),
        proxy.world.chance(50),
    );
    let mut driver = Driver { leader, order: &order, spec, copy: None };
    let mut outcome = Ok(Outcome::Done);
    while let Some(action) = machine.next(outcome, &proxy.table(), proxy.process.now()) {
        note!(proxy.world, "{proxy} resharding of {}: {}", job.scope, action.name());
        proxy.reach(action.name(), ShardId(proxy.world.roll(0..SHARDS as u64) as u16)).await;
        outcome =
            leader.within_critical_section(job.id, machine.release_at(&action), driver.act(action)).await;
        if let Err(error) = &outcome {
            note!(proxy.world, "{proxy} resharding of {}: {error}", job.scope);
        }
        if !proxy.world.is_calm.get() && proxy.world.roll(0..300) == 0 {
            machine.cancel();
        }
    }
}

pub async fn discard(leader: &Leader, temporary: &Collection) {
    let (number, owners) = (number(temporary), temporary.chunks.owners());
    let drop = move |member: &Rc<Member>| {
        Ok(member
            .write(Event::Nothing, |data| _ = Rc::make_mut(&mut data.temporary_collections).remove(&number)))
    };
    if try_join_all(owners.iter().map(|shard| leader.proxy.link(shard).run(Concern::Majority, drop)))
        .await
        .is_ok()
    {
        let forget = |change: &mut Change| {
            change.forget_collection(temporary.record.uuid);
            Ok(())
        };
        leader.commit(forget).await.unwrap();
        leader.proxy.world.count("discarded drafts");
    }
}

pub fn number(temporary: &Collection) -> i64 {
    temporary
        .namespace()
        .as_str()
        .rsplit('.')
        .next()
        .and_then(|version| version.parse().ok())
        .expect("a draft is named for a version")
}

impl Driver<'_> {
    async fn act(&mut self, action: Action) -> Result<Outcome> {
        let (proxy, table) = (&self.leader.proxy, self.leader.proxy.table());
        match action {
            Action::Commit(step) => self.commit(step).await?,
            Action::AwaitRouting(version) => {
                drop(proxy.fence.routes.wait_for(|table| table.version > version).await)
            }
            Action::Pause(duration) => proxy.process.sleep(duration).await,
            Action::Reach(_) => {}
            Action::ListTemporary => {
                let pattern = self.order.original(&table)?.pattern.clone();
                let cuts: Vec<_> = self.spec.ranges[1..]
                    .iter()
                    .map(|(min, _)| pattern.parse_bound(min.doc()).unwrap())
                    .collect();
                let layout = pattern
                    .full_range()
                    .cut_at(&cuts)
                    .into_iter()
                    .zip(self.spec.ranges.iter().map(|(_, shard)| *shard))
                    .collect();
                self.commit(ReshardStep::ListTemporary { pattern, layout, marks: ChunkMarks::default() })
                    .await?;
            }
            Action::Place => {
                let temporary = self.order.temporary(&table)?;
                let (number, mut shard_copies) = (number(temporary), temporary.chunks.owners().clone());
                let create = move |member: &Rc<Member>| {
                    Ok(member.write(Event::Nothing, |data| {
                        _ = Rc::make_mut(&mut data.temporary_collections).entry(number).or_default()
                    }))
                };
                try_join_all(
                    shard_copies.iter().map(|shard| proxy.link(shard).run(Concern::Majority, create)),
                )
                .await?;
                shard_copies.insert(ShardId::FIRST);
                self.commit(ReshardStep::Place(
                    shard_copies.iter().map(|shard| (shard, Uuid::from_bytes([shard.0 as u8; 16]))).collect(),
                ))
                .await?;
            }
            Action::Drain { .. } if !proxy.world.has(Safeguard::DrainBeforeSwitch) => {}
            Action::Drain { barriers, grace } => self.drain(barriers, grace).await?,
            Action::Begin { resumes } => {
                self.copy = None;
                let (temporary, collection) =
                    (self.order.temporary(&table)?, collection_of(&self.order.namespace));
                let plan = Plan {
                    collection,
                    donors: self.order.original(&table)?.shards_with_copy(),
                    destinations: temporary
                        .chunks
                        .all()
                        .map(|chunk| (ids_of(collection, &chunk.range), chunk.shard))
                        .collect(),
                    temporary: Some(number(temporary)),
                    id: number(temporary),
                    token: temporary.record.version,
                };
                self.copy = Some(plan.begin(proxy, resumes).await?);
            }
            Action::Transfer(work) => {
                return self.copy.as_mut().expect("the copy should have begun").perform(work).await;
            }
            Action::Switch => self.switch().await?,
        }
        Ok(Outcome::Done)
    }

    async fn commit(&self, step: ReshardStep) -> Result<()> {
        self.leader.commit(|change| self.order.apply(step, change)).await
    }

    async fn drain(&self, mut barriers: Vec<Barrier>, grace: Duration) -> Result<()> {
        let proxy = &self.leader.proxy;
        proxy.fence.pass(&barriers).await?;
        while try_join_all(barriers.iter().map(|barrier| proxy.fence.is_quarantined(barrier.shard)))
            .await?
            .contains(&true)
        {
            proxy.process.sleep(Duration::from_millis(250)).await;
            proxy.fence.pass(&barriers).await?;
        }
        if !grace.is_zero() {
            barriers.iter_mut().for_each(|barrier| barrier.awaited = Awaited::Any);
            proxy.process.timeout(grace, proxy.fence.pass(&barriers)).await;
        }
        Ok(())
    }

    /// A shard without the draft drops the original.
    async fn switch(&self) -> Result<()> {
        let (proxy, table) = (&self.leader.proxy, self.leader.proxy.table());
        let (temporary, original) = (self.order.temporary(&table)?, table.sharded(&self.order.namespace)?);
        let (number, collection, mut record) =
            (number(temporary), collection_of(&self.order.namespace), temporary.record.clone());
        let rename = move |member: &Rc<Member>| {
            Ok(member.write(Event::Nothing, |data| {
                if data.generations.get(&collection) < Some(&number) {
                    let (documents, copies) = (
                        Rc::make_mut(&mut data.documents),
                        Rc::make_mut(&mut data.temporary_collections).remove(&number),
                    );
                    documents.retain(|id, _| id / KEYS != collection);
                    documents.extend(copies.unwrap_or_default());
                    Rc::make_mut(&mut data.generations).insert(collection, number);
                }
            }))
        };
        let on = |shard| Barrier {
            shard,
            version: table.version,
            namespaces: vec![self.order.namespace.clone()],
            awaited: Awaited::Commands,
        };
        proxy.fence.pass(&original.shards_with_copy().iter().map(on).collect::<Vec<_>>()).await?;
        let (mut shards, mut sessions) = (original.shards_with_copy(), table.sessions_elsewhere(original));
        shards.extend(temporary.shards_with_copy().iter());
        for shard in shards.iter() {
            proxy.reach("batch", shard).await;
            record.raise_min_cluster_time(shard, proxy.link(shard).run(Concern::Majority, rename).await?);
        }
        for shard in original.shards_with_copy().iter() {
            sessions.push((shard, proxy.sessions_on(shard).await?));
        }
        let finish = |change: &mut Change| {
            change.finish(self.order.job, raw! {});
            self.order.replace(change, record, &sessions)
        };
        self.leader.commit(finish).await.map(|()| proxy.world.count("reshardings"))
    }
}
