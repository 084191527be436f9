//! Runs the real election and the real runner in a simulated process.

use std::rc::Rc;
use std::time::Duration;

use tokio::sync::mpsc;

use super::Proxy;
use crate::cluster::catalog::JobRecord;
use crate::cluster::hooks::Step;
use crate::cluster::jobs::access::{JobSettings, Lead};
use crate::cluster::jobs::election;
use crate::cluster::jobs::errands::{self, Chore, Errand, ErrandAccess};
use crate::cluster::jobs::runner::{self, Tasks};
use crate::cluster::jobs::signals::Signals;
use crate::cluster::jobs::term::Term;
use crate::core::routing::{Namespace, ShardSet, Table};
use crate::core::task::Task;
use crate::sim::clients::cancel_job;
use crate::sim::executor::TaskId;
use crate::sim::world::Safeguard;

pub struct Leader {
    pub proxy: Rc<Proxy>,
    pub term: Term<Rc<Proxy>>,
}

pub async fn campaign(proxy: Rc<Proxy>) {
    let lead = |term: Term<Rc<Proxy>>| async {
        let leader = Rc::new(Leader { proxy: term.cluster.clone(), term });
        note!(leader.proxy.world, "{} leads", leader.proxy);
        leader.proxy.world.count("leaders");
        let tasks =
            ModelTasks { leader: leader.clone(), running: Vec::new(), ended: mpsc::unbounded_channel() };
        runner::run(&*leader, tasks).await;
    };
    election::campaign(proxy, lead).await.await;
}

struct ModelTasks {
    leader: Rc<Leader>,
    running: Vec<TaskId>,
    ended: (mpsc::UnboundedSender<TaskId>, mpsc::UnboundedReceiver<TaskId>),
}

impl Tasks for ModelTasks {
    type Id = TaskId;

    fn spawn(&mut self, errand: Errand) -> TaskId {
        let (leader, ended) = (self.leader.clone(), self.ended.0.clone());
        let task = self.leader.proxy.spawn(async move |proxy| {
            errands::run(&*leader, errand).await;
            let _ = ended.send(proxy.world.current());
        });
        self.running.push(task);
        task
    }

    async fn next_ended(&mut self) -> Option<TaskId> {
        self.ended.1.recv().await
    }

    fn shuffle<T>(&self, items: &mut [T]) {
        (1..items.len())
            .for_each(|last| items.swap(last, self.leader.proxy.world.roll(0..last as u64 + 1) as usize));
    }
}

impl Drop for ModelTasks {
    fn drop(&mut self) {
        self.running.iter().for_each(|task| self.leader.proxy.world.abort(*task));
    }
}

impl Lead for Leader {
    type Cluster = Rc<Proxy>;

    fn term(&self) -> &Term<Rc<Proxy>> {
        &self.term
    }

    fn settings(&self) -> JobSettings {
        let world = &self.proxy.world;
        let hold_limit = Duration::from_millis(world.hold_limit_ms);
        JobSettings { hold_limit, verifies: world.chance(50), delete_pause: Duration::ZERO }
    }

    async fn reach(&self, namespace: &Namespace, step: Step) {
        let (proxy, world, table) = (&self.proxy, &self.proxy.world, self.proxy.table());
        let (Step::Before(action), Some(collection)) = (step, table.collection(namespace)) else { return };
        note!(world, "{proxy} works on {namespace}: {action}");
        let ranges = &collection.orphaned;
        if matches!(action, "roll back" | "end") && ranges.iter().any(|own| own.record.job.is_some()) {
            world.count("roll-backs");
        }
        if !world.has(Safeguard::DrainBeforeSwitch) {
            let is_resharding = table.critical_sections_on(namespace).any(|section| section.range.is_none());
            proxy.sees_empty_gates.set(is_resharding && action == "barrier");
        }
        if !world.is_calm.get() && world.roll(0..400) == 0 {
            cancel_job(world, namespace);
        }
        // A fault is aimed at a shard that has or owns a range in motion, or else at any.
        let involved =
            ranges.iter().flat_map(|own| [own.record.shard, collection.chunks.owner(&own.range.min)]);
        let shards =
            if ranges.is_empty() { table.shard_ids().iter().collect() } else { Vec::from_iter(involved) };
        proxy.reach(action, *world.pick(&shards)).await;
    }

    fn awaits_direct_clients(&self, _: &Table, _: &Namespace) -> bool {
        false
    }

    async fn look_for_direct_clients(&self, _: &Namespace, _: &ShardSet) {}
}

impl ErrandAccess for Leader {
    async fn run_script(&self, job: &JobRecord, signals: &Signals) {
        match job.task {
            Task::Gather { to, .. } => Box::pin(self.gather(job, to, signals)).await,
            Task::Discard {} => self.discard(job).await,
            ref other => panic!("{other:?} isn't modelled"),
        }
    }

    async fn do_chore(&self, _: Chore) {
        std::future::pending().await
    }
}
