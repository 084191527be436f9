//! The modelled catalog, as the election and the jobs use it.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bson::oid::ObjectId;
use tokio::sync::watch;

use super::Proxy;
use super::leader::Leader;
use crate::cluster::catalog::{JobRecord, LeaderRecord, ProgressRecord, Queue, UnreadableJob};
use crate::cluster::jobs::access::{JobStore, LeaderStore};
use crate::cluster::jobs::term::ChangeStore;
use crate::core::error::Result;
use crate::core::routing::records::CriticalSectionRecord;
use crate::core::routing::{Change, Edit, Namespace, ShardId, Table};
use crate::core::task::Task;
use crate::core::wire::DocBuf;
use crate::sim::checks;
use crate::sim::model::{Concern, Event, Member};
use crate::sim::rivals::check_values;
use crate::sim::world::World;

impl ChangeStore for Rc<Proxy> {
    async fn store_change(&self, change: &Change<'_>) -> Result<()> {
        let ends_filtering = |edit: &Edit| {
            matches!(edit, Edit::Collection(new) if !new.may_have_orphans
                && change.table.collection(&new.namespace).is_some_and(|old| old.record.may_have_orphans))
        };
        if change.edits.iter().any(ends_filtering) {
            self.reach("settle", ShardId::FIRST).await;
        }
        let (world, origin) = (self.world.clone(), (change.table.version, change.table.epoch));
        let (critical_sections, edits) = (change.critical_sections.clone(), change.edits.clone());
        let commit = move |member: &Rc<Member>| {
            world.commit(member, origin, critical_sections, edits);
            Ok(())
        };
        self.catalog().run(Concern::Majority, commit).await
    }

    async fn load_unless_at(&self, version: i64) -> Result<Arc<Table>> {
        self.loads.share(&self.fence.routes, version, self.load()).await
    }

    /// The model's catalog tells the proxies itself.
    fn announce_change(&self, _: &Change) {}

    /// The model's catalog refuses no change.
    async fn rule_out(&self, _: &Change<'_>, _: Duration) -> Result<bool> {
        Ok(false)
    }

    /// Each of the model's changes is one atomic write, so none can stall.
    async fn abort_stalled(&self) -> Result<()> {
        Ok(())
    }
}

impl LeaderStore for Rc<Proxy> {
    fn incarnation(&self) -> &str {
        &self.incarnation
    }

    async fn leader_record(&self) -> Result<LeaderRecord> {
        self.read_catalog(|catalog| catalog.leader.clone()).await
    }

    async fn has_hung_up(&self, proxy: &str) -> bool {
        let proxies = self.world.proxies.borrow();
        !proxies.iter().any(|other| other.incarnation == proxy && other.process.is_alive())
    }

    async fn take_lead(&self, seen: &LeaderRecord) -> Result<Option<i64>> {
        let seen = seen.clone();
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

    async fn beat(&self) -> Result<bool> {
        self.update_own_lead(|leader| leader.beat = leader.beat.map(|beat| beat + 1)).await
    }

    async fn has_unfinished_jobs(&self) -> Result<bool> {
        self.read_catalog(|catalog| !catalog.jobs.is_empty()).await
    }
}

impl Proxy {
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

impl JobStore for Leader {
    async fn queue(&self) -> Result<Queue> {
        self.proxy.read_catalog(|catalog| Queue { jobs: catalog.jobs.to_vec(), unreadable: Vec::new() }).await
    }

    fn job_changes(&self) -> watch::Receiver<()> {
        self.proxy.jobs_changed.subscribe()
    }

    async fn find_unfinished(&self, id: ObjectId) -> Result<Option<Result<JobRecord, UnreadableJob>>> {
        let find = move |member: &Rc<Member>| {
            Ok(member.latest().data.catalog().jobs.iter().find(|job| job.id == id).cloned().map(Ok))
        };
        self.proxy.catalog().run_within(Duration::from_secs(5), Concern::Linearizable, find).await
    }

    async fn run_job(&self, scope: Namespace, task: Task) -> Result<DocBuf> {
        let world = self.proxy.world.clone();
        let queue = move |member: &Rc<Member>| Ok(world.queue(member, scope, task));
        let id = self.proxy.catalog().run(Concern::Majority, queue).await?;
        while self.find_unfinished(id).await?.is_some() {
            self.proxy.process.sleep(Duration::from_secs(1)).await;
        }
        Ok(raw! { "ok" => 1.0 })
    }

    async fn progress_of(&self, _: ObjectId) -> Result<Vec<ProgressRecord>> {
        Ok(Vec::new())
    }

    async fn put_progress(&self, _: &ProgressRecord) -> Result<()> {
        Ok(())
    }
}

impl World {
    /// `origin` is the version and the epoch that the change was made from.
    fn commit(
        &self,
        member: &Member,
        origin: (i64, i64),
        critical_sections: Vec<CriticalSectionRecord>,
        edits: Vec<Edit>,
    ) {
        let stored = member.latest().data.catalog().routing.table.clone();
        if (stored.version, stored.epoch) != origin {
            return;
        }
        note!(self, "{member} stores v{}", stored.version + 1);
        let mut recipients = BTreeSet::new();
        // What a deposed primary stores never reaches a majority, so no proxy can load it.
        for edit in edits.iter().filter(|_| !member.is_deposed()) {
            if let Edit::Chunk(chunk) = edit
                && stored.collection(&chunk.ns).is_some()
            {
                self.count("migration commits");
                recipients.insert(&chunk.shard);
                checks::one_owner(self, &stored, chunk);
            }
        }
        if recipients.len() > 1 {
            self.count("moves to several shards");
        }
        member.write(Event::Nothing, |data| data.catalog_mut().apply(critical_sections, edits));
        check_values(self);
        self.announce_change(member);
    }

    pub fn queue(&self, member: &Member, scope: Namespace, task: Task) -> ObjectId {
        let id = self.object_id();
        let job = JobRecord { id, scope, task, started: false, cancelled: false, reply: None };
        member.write(Event::Nothing, |data| Rc::make_mut(&mut data.catalog_mut().jobs).push(job));
        self.announce_change(member);
        id
    }

    /// Tells the proxies of the catalog's latest write, which is on `member`.
    pub fn announce_change(&self, member: &Member) {
        self.proxies.borrow().iter().for_each(|proxy| proxy.hear_of_change(member.commit_time()));
    }
}
