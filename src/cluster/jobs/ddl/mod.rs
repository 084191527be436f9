//! Jobs that change what exists. Each is a script that can run again from its start, after a crash
//! at any point: it reads how far it got from the catalog and the shards.

mod alter;
pub mod builds;
mod catalog;
mod chunks;
mod colocate;
mod configure;
mod databases;
mod drop;
mod gather;
mod joining;
mod keys;
mod primary;
mod removal;
mod rename;
mod shard;
mod shard_copies;
mod staging;
mod swap;
mod unique;
mod views;

pub use catalog::catalog_target;
pub use databases::{check_backend, user_databases};
#[cfg(test)]
pub use gather::next_part;
pub use gather::{can_untrack, check_movable};
pub use joining::check_arbiters;
pub use keys::{NO_KEY_INDEX, check_keyable};
pub use primary::movable_collections;
pub use removal::Remains;
pub use rename::is_placeholder;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bson::oid::ObjectId;
use futures_util::future::try_join_all;

use super::barriers::barrier;
use super::changes::mark_time;
use super::collections::with_ids;
use super::leader::Leader;
use super::mover::steps::abandon_copies;
use super::reshard::machine::aborted;
use super::reshard::steps::Reshard;
use super::signals::Signals;
use super::term::REFUSED;
use super::{range_deletion, users};
use crate::cluster::catalog::JobRecord;
use crate::cluster::context::Cluster;
use crate::cluster::fence::Awaited;
use crate::cluster::session::{Caller, Purpose};
use crate::core::command::Command;
use crate::core::error::{Code, Error, Result, fully_succeeded};
use crate::core::plan::Access;
use crate::core::routing::records::OrphanRangeRecord;
use crate::core::routing::{Change, Collection, Namespace, OrderingEvent, ShardId, ShardSet, Table};
use crate::core::task::{ReshardSpec, Task};
use crate::core::wire::{DocBuf, Message, Timestamp, Value};

struct Script<'a> {
    leader: &'a Leader,
    cluster: &'a Cluster,
    id: ObjectId,
    namespace: &'a Namespace,
    signals: &'a Signals,
    /// Whether the job has changed something. From then on, an outage is waited out rather than reported.
    is_started: AtomicBool,
}

pub async fn run(leader: &Leader, job: &JobRecord, signals: &Signals) {
    let script = Script::new(leader, job, signals);
    while let Err(error) = script.run(&job.task).await {
        let must_go_on = error.is(REFUSED) && cannot_go_back(&job.task);
        if !(script.is_started() && (error.is_transient() || error.is(Code::INTERRUPTED) || must_go_on)) {
            let _ = script.finish(error.to_reply(), |change| script.wind_up(change)).await;
            return;
        }
        tracing::warn!(namespace = %job.scope, %error, "a job is held up; trying again");
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

/// Whether a started job may have made changes on the shards that the routing must follow. Ending it there
/// would release its critical section, and clients would be routed wrongly. A rename handles this itself.
fn cannot_go_back(task: &Task) -> bool {
    matches!(task, Task::Drop { .. } | Task::View { .. } | Task::Untrack {})
}

/// The last step of resharding. It finishes the job, unless it gives an error.
pub async fn switch(
    leader: &Leader,
    job: &JobRecord,
    signals: &Signals,
    order: &Reshard,
    spec: &ReshardSpec,
) -> Result<()> {
    Script::new(leader, job, signals).switch(order, spec).await
}

/// Fails if the shards would refuse that step.
pub async fn check_switch(
    leader: &Leader,
    job: &JobRecord,
    signals: &Signals,
    order: &Reshard,
) -> Result<()> {
    Script::new(leader, job, signals).check_switch(order).await
}

impl<'a> Script<'a> {
    fn new(leader: &'a Leader, job: &'a JobRecord, signals: &'a Signals) -> Self {
        Script {
            leader,
            cluster: &leader.cluster,
            id: job.id,
            namespace: &job.scope,
            signals,
            is_started: job.started.into(),
        }
    }

    /// Finishes the job, unless it gives an error.
    async fn run(&self, task: &Task) -> Result<()> {
        if self.signals.cancelled.is_cancelled() && !self.is_started() {
            return Err(aborted(self.namespace.as_str()));
        }
        self.leave_absent_shards(task).await?;
        match task {
            Task::AddShard { seed, name } => self.add_shard(seed, name.as_deref()).await,
            Task::CopyUsers {} => {
                users::copy_to_all(self.cluster).await?;
                self.finish(ok(), |_| Ok(())).await
            }
            Task::PlaceDatabase { primary } => self.place_database(*primary).await,
            Task::ForgetDatabase {} => self.forget_database().await,
            Task::Shard(spec) => self.shard(spec).await,
            Task::Split { uuid, at } => self.finish(ok(), |change| self.split(change, *uuid, at)).await,
            Task::Rechunk { uuid, edit } => {
                self.finish(ok(), |change| self.rechunk(change, *uuid, edit)).await
            }
            Task::Configure(setting) => self.finish(ok(), |change| configure::apply(change, setting)).await,
            Task::Refine { key } => self.refine(key.doc()).await,
            Task::UniqueIds { are_unique } => self.set_unique_ids(*are_unique).await,
            Task::Colocate { with } => self.colocate(with.as_ref()).await,
            Task::UndoReshard { keeper } => self.report_undo(*keeper).await,
            Task::Discard {} => self.discard().await,
            Task::Gather { to, is_sharded } => self.gather(*to, *is_sharded).await,
            Task::Untrack {} => self.untrack().await,
            Task::MovePrimary { from, to } => self.move_primary(*from, *to).await,
            Task::RemoveShard { shard } => self.remove_shard(*shard).await,
            Task::MoveCatalog { to } => self.move_catalog(to).await,
            Task::ResumeDelete { range, accepted } => {
                range_deletion::accept(self.leader, self.namespace, *range, *accepted).await?;
                self.finish(ok(), |change| range_deletion::resume(change, self.namespace, *range)).await
            }
            Task::Drop { uuid } => self.drop_collection(*uuid).await,
            Task::Rename { to, command } => self.rename(to, command.doc()).await,
            Task::Alter { command } => self.alter(command.doc()).await,
            Task::View { command } => self.change_view(command.doc()).await,
            Task::Move(_) | Task::Reshard(_) => {
                Err(Error::internal("a move or a resharding can't run as a DDL job"))
            }
        }
    }

    /// Abandons the copies of a job that fails, since an earlier leader may have left a move half done.
    fn wind_up(&self, change: &mut Change) -> Result<()> {
        abandon_copies(change, self.id);
        Ok(())
    }

    fn is_started(&self) -> bool {
        self.is_started.load(Ordering::Relaxed)
    }

    async fn commit(&self, build: impl FnOnce(&mut Change) -> Result<()>) -> Result<Arc<Table>> {
        let table = self.leader.commit(|change| build(change).map(|()| change.start(self.id))).await?;
        self.is_started.store(true, Ordering::Relaxed);
        Ok(table)
    }

    async fn finish(&self, reply: DocBuf, build: impl FnOnce(&mut Change) -> Result<()>) -> Result<()> {
        // The times and the topology of a shard's reply are stale by the time that a client reads it.
        let reply = reply
            .doc()
            .without(&["$clusterTime", "operationTime", "topologyVersion", "errorLabels"])
            .finish();
        self.leader
            .commit(|change| build(change).map(|()| change.finish(self.id, reply)))
            .await
            .map(std::mem::drop)
    }

    async fn release(&self) -> Result<()> {
        let release = |change: &mut Change| {
            change.release(self.id);
            Ok(())
        };
        self.commit(release).await.map(std::mem::drop)
    }

    /// Passes a barrier at the present version.
    async fn drain(&self, scopes: &[Namespace], shards: &ShardSet, awaited: Awaited) -> Result<()> {
        let table = self.cluster.table();
        let on = |shard| {
            let mut barriers =
                scopes.iter().map(|scope| barrier(&table, table.version, scope, shard, awaited));
            let mut first = barriers.next()?;
            first.namespaces.extend(barriers.flat_map(|other| other.namespaces));
            Some(first)
        };
        self.cluster.fence.pass(&shards.iter().filter_map(on).collect::<Vec<_>>()).await
    }

    /// Puts the scopes in a critical section until the job ends, and waits until nothing older can act on
    /// them.
    async fn freeze(&self, scopes: &[Namespace], shards: &ShardSet, awaited: Awaited) -> Result<()> {
        // Find a shard that is down, or a dead proxy, before the critical section makes any request wait.
        if !self.is_started() {
            self.drain(scopes, shards, awaited).await?;
        }
        self.commit(|change| {
            scopes.iter().for_each(|scope| change.block(self.id, scope, None));
            Ok(())
        })
        .await?;
        self.drain(scopes, shards, awaited).await
    }

    /// Marks the present time on each shard, for an ordering point.
    async fn mark(&self, shards: impl IntoIterator<Item = ShardId>) -> Result<Vec<(ShardId, Timestamp)>> {
        let on = async |shard| Ok::<_, Error>((shard, mark_time(&*self.cluster.backend(shard)?).await?));
        try_join_all(Vec::from_iter(shards.into_iter().map(on))).await
    }

    /// Records an ordering point, so that change streams give all that these shards have done so far before
    /// anything that they do next.
    async fn order_events(&self, scope: &Namespace, shards: &ShardSet) -> Result<()> {
        let times = self.mark(Vec::from_iter(shards.iter())).await?;
        let record = |change: &mut Change| {
            change.put_ordering_point(scope, times, OrderingEvent::Data {});
            Ok(())
        };
        self.commit(record).await.map(std::mem::drop)
    }

    fn primary(&self) -> ShardSet {
        [self.cluster.table().primary(self.namespace.database())].into_iter().collect()
    }

    /// This error makes the proxy that queued the job plan its command again.
    fn no_longer_sharded(&self) -> Error {
        Error::new(Code::STALE_ROUTING, format!("{} is no longer sharded", self.namespace))
    }

    /// Waits for the collection's range deletions, and returns it. Fails if one of them is blocked.
    async fn without_orphans(&self, namespace: &Namespace) -> Result<Arc<Collection>> {
        self.signals.report("await delete");
        let has_ended = |table: &Table| {
            let mut orphaned = table.collection(namespace).into_iter().flat_map(|own| &own.record.orphaned);
            orphaned.all(|orphaned| orphaned.problem.is_some())
        };
        let table = self.signals.cancelled.run_until_cancelled(self.cluster.routes.wait_for(has_ended)).await;
        let collection = table.ok_or_else(|| aborted(namespace.as_str()))?.sharded(namespace)?.clone();
        match collection.record.orphaned.iter().find_map(OrphanRangeRecord::blockage) {
            Some(blockage) => Err(Error::new(
                Code::OPERATION_FAILED,
                format!("{namespace} keeps its key, since {blockage}"),
            )),
            None => Ok(collection),
        }
    }

    /// Checks a client's `collectionUUID`. Clients know the primary shard's, from `listCollections`.
    async fn check_uuid(&self, namespace: &Namespace, expected: Option<Value<'_>>) -> Result<()> {
        if let Some(uuid) = expected {
            let find = raw! { "find" => namespace.collection(), "filter" => with_ids(&[]), "collectionUUID" => uuid };
            let primary = self.cluster.backend(self.cluster.table().primary(namespace.database()))?;
            primary.run(namespace.database(), find).await?;
        }
        Ok(())
    }

    /// Runs a command that no UUID can tie to its object. Like a client's, it runs only under the lease, and
    /// only while the job's critical section stands, so a leader that was paused and replaced doesn't send
    /// it.
    async fn run_leased(&self, shard: ShardId, command: DocBuf) -> Result<DocBuf> {
        let (cluster, table) = (&self.leader.cluster, self.cluster.table());
        let is_blocked = table.critical_sections.iter().any(|section| section.record.job == self.id);
        let access = Access {
            namespaces: [self.namespace.clone()].into(),
            shards: ShardSet::from_iter([shard]),
            writes: true,
            ..Access::default()
        };
        let pin = cluster.routes.pin(table, access).filter(|_| is_blocked);
        let pin =
            pin.ok_or_else(|| Error::new(Code::HOST_UNREACHABLE, "the routing changed under the job"))?;
        let message =
            Message { body: command.doc().with("$db", self.namespace.database()), sequences: Vec::new() };
        let command = &Command::parse(&message)?;
        let caller = Caller { pin: Some(&pin), ..Caller::new(cluster, command, None) };
        fully_succeeded(caller.ask(shard, command.body, Purpose::Write).await?)
    }
}

fn ok() -> DocBuf {
    raw! { "ok" => 1.0 }
}
