//! Mirrors `jobs/election.rs`, `jobs/leader.rs`, `jobs/runner.rs` and the catalog's writes.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use bson::oid::ObjectId;
use tokio::sync::Mutex;

use super::{Proxy, mover, range_deletion, reshard};
use crate::cluster::catalog::{JobRecord, LeaderRecord};
use crate::cluster::fence::access::FenceOwner;
use crate::cluster::jobs::election::{BEAT_PERIOD, Candidate};
use crate::cluster::jobs::mover::steps::Move;
use crate::core::error::Result;
use crate::core::routing::records::{CollectionRecord, CriticalSectionRecord, ReshardingState};
use crate::core::routing::{Change, Edit, ShardId, Table};
use crate::core::task::Task;
use crate::sim::checks;
use crate::sim::executor::TaskId;
use crate::sim::model::{Concern, Event, Id, Member, collection_of, namespace_of};
use crate::sim::world::World;
use crate::support::clock::Moment;

const TICK: Duration = Duration::from_millis(250);
const FILTER_END_DELAY: Duration = Duration::from_secs(1);

pub struct Leader {
    pub proxy: Rc<Proxy>,
    epoch: i64,
    committing: Mutex<()>,
    tokens: Cell<i64>,
}

/// By collection, since its jobs run one after another.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Work {
    Job(Id),
    RangeDeletion(Id, ShardId),
    EndFiltering(Id),
    Discard(i64),
}

/// Dropping it stops all the work at once.
struct Runner {
    leader: Rc<Leader>,
    running: BTreeMap<Work, TaskId>,
    quiet: BTreeMap<Id, Moment>,
}

impl Proxy {
    pub(super) async fn campaign(self: &Rc<Self>) {
        let mut candidate = Candidate::new(&self.incarnation);
        loop {
            match self.challenge(&mut candidate).await {
                Ok(Some(epoch)) => self.lead(epoch).await,
                Ok(None) => {}
                Err(_) => candidate.forgive_silence(),
            }
            self.process.sleep(BEAT_PERIOD).await;
        }
    }

    async fn challenge(&self, candidate: &mut Candidate) -> Result<Option<i64>> {
        let seen = self.read_catalog(|catalog| catalog.leader.clone()).await?;
        if !candidate.may_replace(&seen, self.process.now()) {
            return Ok(None);
        }
        let (world, proxy) = (self.world.clone(), Some(self.incarnation.clone()));
        let take_lead = move |member: &Rc<Member>| {
            if member.latest().data.catalog().leader != seen {
                return Ok(None);
            }
            member.write(Event::Nothing, |data| {
                let catalog = data.catalog_mut();
                catalog.leader = LeaderRecord { proxy, beat: Some(seen.beat.unwrap_or(0) + 1) };
                Rc::make_mut(&mut catalog.routing).raise_epoch();
            });
            world.announce_change(member);
            Ok(Some(member.latest().data.catalog().routing.table.epoch))
        };
        self.catalog().run(Concern::Majority, take_lead).await
    }

    async fn lead(self: &Rc<Self>, epoch: i64) {
        note!(self.world, "{self} leads in epoch {epoch}");
        self.world.count("leaders");
        let beat = async {
            let beat = |leader: &mut LeaderRecord| leader.beat = leader.beat.map(|beat| beat + 1);
            while self.update_own_lead(beat).await.unwrap_or(true) {
                self.process.sleep(BEAT_PERIOD).await;
            }
        };
        let work = self.spawn(async move |proxy| {
            proxy.routing_changed.notify_one();
            proxy.fence.routes.wait_for(|table| table.epoch >= epoch).await;
            let leader =
                Leader { proxy, epoch, committing: Mutex::default(), tokens: Cell::new(epoch << 32) };
            Runner { leader: leader.into(), running: BTreeMap::new(), quiet: BTreeMap::new() }.run().await;
        });
        let _work = AbortOnDrop(&self.world, work);
        tokio::select! {
            biased;
            () = beat => {}
            _ = self.fence.routes.wait_for(|table| table.epoch > epoch) => {}
        }
        note!(self.world, "{self} has lost the lead");
    }

    pub(super) async fn resign(&self) {
        let _ = self.update_own_lead(|leader| leader.proxy = None).await;
    }

    fn update_own_lead(&self, update: fn(&mut LeaderRecord)) -> impl Future<Output = Result<bool>> {
        let proxy = Some(self.incarnation.clone());
        self.catalog().run(Concern::Majority, move |member| {
            let is_ours = member.latest().data.catalog().leader.proxy == proxy;
            if is_ours {
                member.write(Event::Nothing, |data| update(&mut data.catalog_mut().leader));
            }
            Ok(is_ours)
        })
    }
}

struct AbortOnDrop<'a>(&'a World, TaskId);

impl Drop for AbortOnDrop<'_> {
    fn drop(&mut self) {
        self.0.abort(self.1);
    }
}

impl Leader {
    pub async fn commit(&self, build: impl FnOnce(&mut Change) -> Result<()>) -> Result<()> {
        let _alone = self.committing.lock().await;
        let (proxy, table) = (&self.proxy, self.proxy.table());
        self.own(&table).await;
        let mut change = Change::new(&table);
        build(&mut change)?;
        loop {
            let (world, from) = (proxy.world.clone(), table.clone());
            let (critical_sections, edits) = (change.critical_sections.clone(), change.edits.clone());
            let commit = move |member: &Rc<Member>| {
                world.commit(member, &from, critical_sections, edits);
                Ok(())
            };
            let _ = proxy.catalog().run(Concern::Majority, commit).await;
            if let Ok(loaded) = proxy.load_routing().await {
                self.own(&loaded).await;
                if loaded.version >= change.version {
                    return Ok(());
                }
            }
            proxy.process.sleep(Duration::from_millis(100)).await;
        }
    }

    async fn own(&self, table: &Table) {
        if table.epoch != self.epoch {
            std::future::pending().await
        }
    }

    /// `mover::within_hold`.
    pub async fn within_critical_section<T>(
        &self,
        job: ObjectId,
        release: Option<Moment>,
        acting: impl Future<Output = T>,
    ) -> T {
        let (proxy, Some(release)) = (&self.proxy, release) else { return acting.await };
        let mut acting = std::pin::pin!(acting);
        if let Some(outcome) = proxy.process.timeout(release.since(proxy.process.now()), &mut acting).await {
            return outcome;
        }
        note!(proxy.world, "{proxy} releases a hold");
        proxy.world.count("released holds");
        let releasing = self.commit(|change| {
            change.release(job);
            Ok(())
        });
        tokio::join!(acting, releasing).0
    }

    pub fn draw_token(&self) -> i64 {
        self.tokens.replace(self.tokens.get() + 1) + 1
    }
}

impl World {
    fn commit(
        &self,
        member: &Member,
        from: &Table,
        critical_sections: Vec<CriticalSectionRecord>,
        edits: Vec<Edit>,
    ) {
        let stored = member.latest().data.catalog().routing.table.clone();
        if (stored.version, stored.epoch) != (from.version, from.epoch) {
            return;
        }
        note!(self, "{member} stores v{}", from.version + 1);
        // What a deposed primary stores never reaches a majority, so no proxy can load it.
        for edit in edits.iter().filter(|_| !member.is_deposed()) {
            if let Edit::Chunk(chunk) = edit
                && from.collection(&chunk.ns).is_some()
            {
                self.count("flips");
                checks::one_owner(self, from, chunk);
            }
        }
        member.write(Event::Nothing, |data| data.catalog_mut().apply(critical_sections, edits));
        self.announce_change(member);
    }

    /// Of the catalog, whose latest write is on `member`.
    pub fn announce_change(&self, member: &Member) {
        self.proxies.borrow().iter().for_each(|proxy| proxy.hear_of_change(member.commit_time()));
    }
}

impl Runner {
    async fn run(&mut self) {
        let proxy = self.leader.proxy.clone();
        loop {
            self.running.retain(|_, task| proxy.world.is_running(*task));
            let jobs = proxy.read_catalog(|catalog| catalog.jobs.clone());
            if let Some(Ok(jobs)) = proxy.process.timeout(Duration::from_secs(5), jobs).await {
                let table = proxy.table();
                for collection in 0..proxy.world.collections {
                    let record = &table.sharded(&namespace_of(collection)).unwrap().record;
                    let jobs: Vec<_> = jobs.iter().filter(|job| job.scope == record.namespace).collect();
                    self.start_range_deletions(record);
                    self.start_ending_filters(record, &jobs);
                    self.start_job(&jobs);
                }
                let abandoned = table
                    .temporary_collections()
                    .filter(|temporary| temporary.record.temporary == Some(ReshardingState::Abandoned));
                if let Some(temporary) = abandoned.min_by_key(|temporary| reshard::number(temporary)).cloned()
                {
                    self.spawn(Work::Discard(reshard::number(&temporary)), async move |leader| {
                        reshard::discard(&leader, &temporary).await
                    });
                }
            }
            proxy.process.timeout(TICK, proxy.jobs_changed.notified()).await;
        }
    }

    fn start_job(&mut self, jobs: &[&JobRecord]) {
        if let Some(&job) = jobs.iter().min_by_key(|job| !job.started) {
            let (work, job) = (Work::Job(collection_of(&job.scope)), job.clone());
            self.spawn(work, async move |leader| match &job.task {
                Task::Move(spec) => {
                    mover::run(
                        &leader,
                        Move {
                            job: job.id,
                            namespace: job.scope.clone(),
                            spec: spec.clone(),
                            is_part: false,
                        },
                    )
                    .await;
                }
                Task::Gather { to, .. } => mover::gather(&leader, &job, *to).await,
                Task::Reshard(spec) => reshard::run(&leader, &job, spec).await,
                other => panic!("{other:?} isn't modelled"),
            });
        }
    }

    fn start_range_deletions(&mut self, record: &CollectionRecord) {
        let mut due_ranges: Vec<_> =
            record.orphaned.iter().filter(|orphaned| orphaned.job.is_none()).collect();
        while !due_ranges.is_empty() {
            let any = self.leader.proxy.world.roll(0..due_ranges.len() as u64);
            let (due_range, namespace) = (due_ranges.swap_remove(any as usize), record.namespace.clone());
            let (work, id) = (Work::RangeDeletion(collection_of(&namespace), due_range.shard), due_range.id);
            self.spawn(work, async move |leader| range_deletion::run(&leader, namespace, id).await);
        }
    }

    fn start_ending_filters(&mut self, record: &CollectionRecord, jobs: &[&JobRecord]) {
        let is_free_of_orphans =
            |record: &CollectionRecord| record.may_have_orphans && record.orphaned.is_empty();
        let (collection, now) = (collection_of(&record.namespace), self.leader.proxy.process.now());
        let since = self.quiet.remove(&collection).unwrap_or(now);
        if !is_free_of_orphans(record)
            || !jobs.is_empty()
            || self.running.contains_key(&Work::EndFiltering(collection))
        {
            return;
        }
        self.quiet.insert(collection, since);
        if now.since(since) < FILTER_END_DELAY {
            return;
        }
        self.spawn(Work::EndFiltering(collection), async move |leader| {
            note!(leader.proxy.world, "{} settles db.{collection}", leader.proxy);
            leader.proxy.reach("settle", ShardId::FIRST).await;
            let settle = |change: &mut Change| {
                let record = &change.table.sharded(&namespace_of(collection))?.record;
                if is_free_of_orphans(record) {
                    change.put_collection(CollectionRecord { may_have_orphans: false, ..record.clone() });
                }
                Ok(())
            };
            leader.commit(settle).await.unwrap();
        });
    }

    /// Unless that work is running.
    fn spawn(&mut self, work: Work, task: impl AsyncFnOnce(Rc<Leader>) + 'static) {
        let leader = self.leader.clone();
        self.running.entry(work).or_insert_with(|| {
            self.leader.proxy.spawn(async |proxy| {
                task(leader).await;
                proxy.jobs_changed.notify_one();
            })
        });
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.running.values().for_each(|task| self.leader.proxy.world.abort(*task));
    }
}
