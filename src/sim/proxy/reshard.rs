//! Mirrors `jobs/reshard/mod.rs` and `copy.rs`, and the switch in `jobs/ddl/rename.rs`.
//!
//! Only one leader ever writes to a draft, so the model has no token for it.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bson::Uuid;
use futures_util::future::{join_all, try_join_all};

use super::Proxy;
use super::jobs::Leader;
use super::stream::{Stream, numbers};
use crate::catalog::{Change, JobRecord, ReshardSpec};
use crate::error::{Code, Error, Result};
use crate::fence::{Awaited, Barrier};
use crate::jobs::mover::rounds::{Outcome, Work};
use crate::jobs::reshard::machine::{Action, Resharder};
use crate::jobs::reshard::steps::{Reshard, Step};
use crate::routing::{Collection, Marks as ChunkMarks, ShardId};
use crate::sim::model::{Concern, Event, Id, KEYS, Marks, Member, collection_of, key_of, refusal};
use crate::sim::world::{SHARDS, Safeguard};
use crate::wire::{Timestamp, ValueBuf};

const BATCH_DOCUMENTS_MAX: usize = 3;

struct Driver<'a> {
    leader: &'a Leader,
    order: &'a Reshard,
    spec: &'a ReshardSpec,
    copy: Option<Copy>,
}

struct Copy {
    proxy: Rc<Proxy>,
    collection: Id,
    draft: Arc<Collection>,
    /// Each with the first `_id` that its scan has yet to give, and whether its stream has the marker.
    donors: Vec<(Stream, Option<Id>, bool)>,
    /// The time of our last write on each recipient.
    floors: BTreeMap<ShardId, Timestamp>,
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
        outcome = leader.within_hold(job.id, machine.release_at(&action), driver.act(action)).await;
        if let Err(error) = &outcome {
            note!(proxy.world, "{proxy} resharding of {}: {error}", job.scope);
        }
        if !proxy.world.is_calm.get() && proxy.world.roll(0..300) == 0 {
            machine.cancel();
        }
    }
}

pub async fn discard(leader: &Leader, draft: &Collection) {
    let (number, owners) = (number(draft), draft.chunks.owners());
    let drop = move |member: &Rc<Member>| {
        Ok(member.write(Event::Nothing, |data| _ = Rc::make_mut(&mut data.drafts).remove(&number)))
    };
    if try_join_all(owners.iter().map(|shard| leader.proxy.link(shard).run(Concern::Majority, drop)))
        .await
        .is_ok()
    {
        let forget = |change: &mut Change| {
            change.forget_collection(draft.record.uuid);
            Ok(())
        };
        leader.commit(forget).await.unwrap();
        leader.proxy.world.count("discarded drafts");
    }
}

pub fn number(draft: &Collection) -> i64 {
    draft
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
                drop(proxy.routes.wait_for(|table| table.version > version).await)
            }
            Action::Pause(duration) => proxy.process.sleep(duration).await,
            Action::Reach(_) => {}
            Action::Draft => {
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
                self.commit(Step::Draft { pattern, layout, marks: ChunkMarks::default() }).await?;
            }
            Action::Place => {
                let draft = self.order.draft(&table)?;
                let (number, mut homes) = (number(draft), draft.chunks.owners().clone());
                let create = move |member: &Rc<Member>| {
                    Ok(member.write(Event::Nothing, |data| {
                        _ = Rc::make_mut(&mut data.drafts).entry(number).or_default()
                    }))
                };
                try_join_all(homes.iter().map(|shard| proxy.link(shard).run(Concern::Majority, create)))
                    .await?;
                homes.insert(ShardId::FIRST);
                self.commit(Step::Place(
                    homes.iter().map(|shard| (shard, Uuid::from_bytes([shard.0 as u8; 16]))).collect(),
                ))
                .await?;
            }
            Action::Drain { .. } if !proxy.world.has(Safeguard::DrainBeforeSwitch) => {}
            Action::Drain { barriers, grace } => self.drain(barriers, grace).await?,
            Action::Begin => {
                self.copy = None;
                self.copy =
                    Some(Copy::begin(proxy, self.order.original(&table)?, self.order.draft(&table)?).await?);
            }
            Action::Transfer(work) => {
                return self.copy.as_mut().expect("the copy should have begun").perform(work).await;
            }
            Action::Switch => self.switch().await?,
        }
        Ok(Outcome::Done)
    }

    async fn commit(&self, step: Step) -> Result<()> {
        self.leader.commit(|change| self.order.apply(step, change)).await
    }

    async fn drain(&self, mut barriers: Vec<Barrier>, grace: Duration) -> Result<()> {
        let proxy = &self.leader.proxy;
        proxy.pass(&barriers).await?;
        while try_join_all(barriers.iter().map(|barrier| proxy.strikes(barrier.shard)))
            .await?
            .concat()
            .iter()
            .any(|strike| strike.ended.is_none())
        {
            proxy.process.sleep(Duration::from_millis(250)).await;
            proxy.pass(&barriers).await?;
        }
        if !grace.is_zero() {
            barriers.iter_mut().for_each(|barrier| barrier.awaited = Awaited::Any);
            proxy.process.timeout(grace, proxy.pass(&barriers)).await;
        }
        Ok(())
    }

    /// A shard without the draft drops the original.
    async fn switch(&self) -> Result<()> {
        let (proxy, table) = (&self.leader.proxy, self.leader.proxy.table());
        let (draft, original) = (self.order.draft(&table)?, table.sharded(&self.order.namespace)?);
        let (number, collection, mut record) =
            (number(draft), collection_of(&self.order.namespace), draft.record.clone());
        let rename = move |member: &Rc<Member>| {
            Ok(member.write(Event::Nothing, |data| {
                if data.generations.get(&collection) < Some(&number) {
                    let (documents, copies) =
                        (Rc::make_mut(&mut data.documents), Rc::make_mut(&mut data.drafts).remove(&number));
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
        proxy.pass(&original.homes().iter().map(on).collect::<Vec<_>>()).await?;
        let (mut shards, mut sessions) = (original.homes(), table.sessions_elsewhere(original));
        shards.extend(draft.homes().iter());
        for shard in shards.iter() {
            proxy.reach("batch", shard).await;
            record.raise_floor(shard, proxy.link(shard).run(Concern::Majority, rename).await?);
        }
        for shard in original.homes().iter() {
            sessions.push((shard, proxy.sessions_on(shard).await?));
        }
        let finish = |change: &mut Change| {
            change.finish(self.order.job, raw! {});
            self.order.replace(change, record, &sessions)
        };
        self.leader.commit(finish).await.map(|()| proxy.world.count("reshardings"))
    }
}

impl Copy {
    async fn begin(proxy: &Rc<Proxy>, original: &Collection, draft: &Arc<Collection>) -> Result<Copy> {
        let collection = collection_of(original.namespace());
        let streams =
            try_join_all(original.homes().iter().map(|shard| Stream::start(proxy, shard, collection)))
                .await?;
        let donors = streams.into_iter().map(|stream| (stream, Some(collection * KEYS), false)).collect();
        let times = try_join_all(draft.chunks.owners().iter().map(|shard| proxy.latest_time(shard))).await?;
        let floors = draft.chunks.owners().iter().zip(times).collect();
        Ok(Copy { proxy: proxy.clone(), collection, draft: draft.clone(), donors, floors })
    }

    async fn perform(&mut self, work: Work) -> Result<Outcome> {
        match work {
            Work::Copy => return self.copy().await,
            Work::Mark => {
                self.donors.iter_mut().for_each(|(_, _, has_marker)| *has_marker = false);
                try_join_all(self.donors.iter_mut().map(|(stream, ..)| stream.mark())).await?;
            }
            Work::ReadChanges => {
                let mut dirty = Vec::new();
                for (stream, _, has_marker) in self.donors.iter_mut().filter(|(_, _, has_marker)| !has_marker)
                {
                    let ids;
                    (ids, *has_marker) = stream.read().await?;
                    dirty.extend(ids);
                }
                return Ok(Outcome::Changed {
                    dirty,
                    has_marker: self.donors.iter().all(|(_, _, has_marker)| *has_marker),
                });
            }
            Work::Sync(ids) => {
                let (ids, mut originals) = (numbers(&ids), self.originals().await?.concat());
                originals.retain(|(id, _)| ids.contains(id));
                self.write(&ids, originals).await?;
            }
            Work::Evict(ids) => self.write(&numbers(&ids), Vec::new()).await?,
            Work::Verify => return self.compare(None).await,
            Work::Recheck(ids) => return self.compare(Some(numbers(&ids))).await,
            Work::Conclude => {}
        }
        Ok(Outcome::Done)
    }

    async fn copy(&mut self) -> Result<Outcome> {
        let (originals, mut batch) = (self.originals().await?, Vec::new());
        for ((_, next, _), all) in self.donors.iter_mut().zip(originals) {
            let own: Vec<_> = all
                .into_iter()
                .filter(|(id, _)| next.is_some_and(|next| *id >= next))
                .take(BATCH_DOCUMENTS_MAX)
                .collect();
            *next = own.get(BATCH_DOCUMENTS_MAX - 1).map(|(last, _)| last + 1);
            batch.extend(own);
        }
        self.write(&[], batch).await?;
        Ok(Outcome::Copied {
            dirty: Vec::new(),
            is_last: self.donors.iter().all(|(_, next, _)| next.is_none()),
        })
    }

    /// Each donor's documents.
    async fn originals(&self) -> Result<Vec<Vec<(Id, Marks)>>> {
        let read = |(stream, ..): &(Stream, Option<Id>, bool)| {
            let (time, ids) = (stream.time, self.collection * KEYS..(self.collection + 1) * KEYS);
            let read = move |member: &Rc<Member>| {
                Ok(member.majority(Some(time), 0)?.0.data.documents_in(ids).collect())
            };
            self.proxy.link(stream.donor).run(Concern::Local, read)
        };
        try_join_all(self.donors.iter().map(read)).await
    }

    async fn compare(&self, only: Option<Vec<Id>>) -> Result<Outcome> {
        let (number, mut copies) = (number(&self.draft), BTreeMap::new());
        for (&shard, &time) in &self.floors {
            let read = move |member: &Rc<Member>| {
                Ok(member.majority(Some(time), 0)?.0.data.drafts.get(&number).cloned())
            };
            copies.extend(self.proxy.link(shard).run(Concern::Local, read).await?.unwrap_or_default());
        }
        let originals: BTreeMap<Id, Marks> = self.originals().await?.concat().into_iter().collect();
        let ids = originals
            .keys()
            .chain(copies.keys())
            .filter(|id| only.as_ref().is_none_or(|only| only.contains(id)));
        Ok(Outcome::Differing(
            ids.filter(|id| originals.get(id) != copies.get(id)).map(|id| ValueBuf::new(*id)).collect(),
        ))
    }

    async fn write(&mut self, stale: &[Id], documents: Vec<(Id, Marks)>) -> Result<()> {
        let (proxy, draft, number) = (&self.proxy, &self.draft, number(&self.draft));
        let write = async |(&shard, floor): (&ShardId, &mut Timestamp)| {
            let own: Vec<_> = documents
                .iter()
                .filter(|(id, _)| draft.chunks.owner(&key_of(*id)) == shard)
                .cloned()
                .collect();
            let stale = stale.to_vec();
            let batch = move |member: &Rc<Member>| {
                let mut copies = member
                    .latest()
                    .data
                    .drafts
                    .get(&number)
                    .cloned()
                    .ok_or_else(|| refusal(Code::UUID_MISMATCH))?;
                copies.retain(|id, _| !stale.contains(id));
                copies.extend(own);
                Ok(member
                    .write(Event::Nothing, |data| _ = Rc::make_mut(&mut data.drafts).insert(number, copies)))
            };
            proxy.reach("batch", shard).await;
            *floor = proxy.link(shard).run(Concern::Majority, batch).await?;
            Ok::<_, Error>(())
        };
        join_all(self.floors.iter_mut().map(write)).await.into_iter().collect()
    }
}
