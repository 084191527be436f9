//! Connects the election and the jobs' drivers to a real catalog and real shards.

mod catalog;
mod copy;
mod mover;
mod range_deletion;

use std::sync::Arc;
use std::time::Duration;

use bson::Uuid;
use rand::seq::SliceRandom;
use tokio::task::{Id, JoinSet};

use super::access::{JobSettings, Lead};
use super::errands::{self, Chore, Errand, ErrandAccess};
use super::leader::Leader;
use super::range_deletion::watch_for_direct_writes;
use super::reshard::steps::Reshard;
use super::reshard::{ReshardAccess, temporary};
use super::runner::{self, Tasks};
use super::signals::Signals;
use super::term::Term;
use super::{ddl, direct, election, identity, upkeep};
use crate::cluster::catalog::JobRecord;
use crate::cluster::context::Cluster;
use crate::cluster::hooks::{Hooks, Step};
use crate::core::error::Result;
use crate::core::routing::{Collection, Namespace, ShardId, ShardSet, Table};
use crate::core::task::ReshardSpec;
use crate::support::future::boxed;

/// Gives a task that campaigns for the lead for as long as it is polled. A vacant lead is taken before
/// this returns. `beside` starts other work that only the leader does.
pub async fn campaign<F: Future<Output = ()> + Send + 'static>(
    cluster: Arc<Cluster>,
    hooks: Arc<Hooks>,
    beside: fn(Arc<Cluster>) -> F,
) -> impl Future<Output = ()> {
    election::campaign(cluster, move |term| {
        let leader = Arc::new(Leader::new(term, hooks.clone()));
        boxed(move || async move {
            let tasks = LiveTasks { leader: leader.clone(), set: JoinSet::new() };
            tokio::join!(
                runner::run(&*leader, tasks),
                identity::run(&leader),
                beside(leader.cluster.clone())
            );
        })
    })
    .await
}

struct LiveTasks {
    leader: Arc<Leader>,
    set: JoinSet<()>,
}

impl Tasks for LiveTasks {
    type Id = Id;

    fn spawn(&mut self, errand: Errand) -> Id {
        let leader = self.leader.clone();
        self.set.spawn(async move { errands::run(&*leader, errand).await }).id()
    }

    async fn next_ended(&mut self) -> Option<Id> {
        Some(self.set.join_next_with_id().await?.map_or_else(|panic| panic.id(), |(id, ())| id))
    }

    fn shuffle<T>(&self, items: &mut [T]) {
        items.shuffle(&mut rand::rng());
    }
}

impl Lead for Leader {
    type Cluster = Arc<Cluster>;

    fn term(&self) -> &Term<Arc<Cluster>> {
        &self.term
    }

    fn settings(&self) -> JobSettings {
        let settings = &self.cluster.settings;
        JobSettings {
            hold_limit: Duration::from_millis(settings.hold_limit_ms),
            verifies: settings.verify_moves,
            delete_pause: Duration::from_millis(settings.delete_pause_ms),
        }
    }

    async fn reach(&self, namespace: &Namespace, step: Step) {
        self.hooks.reach(namespace, step).await;
    }

    fn awaits_direct_clients(&self, table: &Table, namespace: &Namespace) -> bool {
        self.direct_clients.objects(table, namespace)
    }

    async fn look_for_direct_clients(&self, namespace: &Namespace, shards: &ShardSet) {
        direct::first_look(&self.term, &self.direct_clients, namespace, shards).await;
    }
}

impl ErrandAccess for Leader {
    async fn run_script(&self, job: &JobRecord, signals: &Signals) {
        Box::pin(ddl::run(self, job, signals)).await;
    }

    async fn do_chore(&self, chore: Chore) {
        match chore {
            Chore::Upkeep => drop(tokio::join!(upkeep::run(self), super::stalled::run(&self.cluster))),
            Chore::WatchDirectClients(shard) => {
                direct::keep_watch(&self.term, &self.direct_clients, shard).await
            }
            Chore::WatchDirectWrites(namespace, shard) => {
                watch_for_direct_writes(self, &namespace, shard).await
            }
        }
    }
}

impl ReshardAccess for Leader {
    async fn plan_chunks(
        &self,
        table: &Table,
        original: &Collection,
        spec: &ReshardSpec,
    ) -> Result<temporary::Plan> {
        temporary::plan(&self.cluster, table, original, spec).await
    }

    async fn create_temporary(
        &self,
        original: &Collection,
        temporary: &Collection,
    ) -> Result<Vec<(ShardId, Uuid)>> {
        temporary::create(&self.cluster, original, temporary).await
    }

    async fn check_switch(&self, job: &JobRecord, signals: &Signals, order: &Reshard) -> Result<()> {
        Box::pin(ddl::check_switch(self, job, signals, order)).await
    }

    async fn switch(
        &self,
        job: &JobRecord,
        signals: &Signals,
        order: &Reshard,
        spec: &ReshardSpec,
    ) -> Result<()> {
        ddl::switch(self, job, signals, order, spec).await
    }
}
