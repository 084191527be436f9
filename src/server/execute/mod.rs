//! Runs clients' commands: plans each, pins its routing, and does the I/O.

mod about;
mod aggregate;
mod analyze_key;
mod authorize;
mod bulk_write;
mod count;
mod ddl;
mod distinct;
mod explain;
mod fan_out;
mod file_digest;
mod read;
mod repair;
mod replace;
mod reply;
mod restore_users;
mod sessions;
mod snapshot;
mod statistics;
mod users;
mod watch;
mod write;

use std::sync::Arc;

use futures_util::future::BoxFuture;

pub use reply::of_error;

use crate::cluster::auth::User;
use crate::cluster::context::{Claim, Cluster};
use crate::cluster::fence::{Peer, Pin};
use crate::cluster::jobs::reshard::old_layout::in_the_way;
use crate::cluster::metrics::Reach;
use crate::cluster::session::{Caller, Effects, Sessions, Transaction, rerouted};
use crate::core::command::{Command, CommandId, CommandRoute, TransactionRole};
use crate::core::error::{Code, Error, Result, is_shed, succeeded};
use crate::core::own_session;
use crate::core::plan::{Access, Plan, Planned, plan_with};
use crate::core::routing::{Namespace, Table};
use crate::core::task::Task;
use crate::core::wire::{Doc, DocBuf};
use crate::server::admin;
use crate::server::authorization::Directory;
use crate::server::cursor::Cursors;
use crate::server::watch::Tails;
use crate::support::future::boxed;

pub struct Router {
    pub cluster: Arc<Cluster>,
    pub cursors: Cursors,
    pub users: Directory,
    sessions: Sessions,
    tails: Arc<Tails>,
}

impl Router {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        Router {
            cluster,
            cursors: Cursors::default(),
            users: Directory::default(),
            sessions: Sessions::default(),
            tails: Arc::default(),
        }
    }

    /// Runs a command. An error becomes a reply too, with the labels that tell a driver whether to retry.
    pub async fn run(
        &self,
        command: &Command<'_>,
        user: Option<&Arc<User>>,
        peer: &Peer<'_>,
        reach: &Reach,
    ) -> DocBuf {
        command.cluster_time.inspect(|gossiped| self.cluster.hear_client(*gossiped));
        let effects = Effects::default();
        let caller = Caller {
            reach: Some(reach),
            effects: Some(&effects),
            peer: Some(peer),
            ..Caller::new(&self.cluster, command, user)
        };
        let spec = command.spec();
        let result = match command.id {
            _ if command.session().is_some_and(own_session::is_reserved) => Err(Error::new(
                Code::UNAUTHORIZED,
                "that session id is one of the proxy's own; use a random one",
            )),
            CommandId::BulkWrite if let Err(error) = self.cursors.check_room(&caller, 0) => Err(error),
            _ if spec.transaction == TransactionRole::Ends => boxed(|| self.end_transaction(&caller)).await,
            _ if command.in_transaction && spec.transaction == TransactionRole::Joins => {
                boxed(|| self.in_transaction(&caller)).await
            }
            CommandId::GetMore => boxed(|| self.cursors.get_more(&caller, self)).await,
            CommandId::KillCursors => boxed(|| self.cursors.kill_cursors(&caller)).await,
            _ if matches!(spec.route, CommandRoute::Sessions) => boxed(|| self.on_sessions(&caller)).await,
            _ if matches!(spec.route, CommandRoute::AnyShard) => boxed(|| self.about_server(&caller)).await,
            _ => self.outside_transaction(&caller).await,
        };
        let reply = result.unwrap_or_else(|error| reply::of_error(&error, command));
        self.cluster.stamp(if effects.are_possible() { reply::after_effects(reply, command) } else { reply })
    }

    fn outside_transaction(&self, caller: &Caller<'_>) -> impl Future<Output = Result<DocBuf>> {
        self.outside_transaction_with(caller, self.cluster.recent_ids.claim())
    }

    async fn outside_transaction_with(&self, caller: &Caller<'_>, claim: Claim<'_>) -> Result<DocBuf> {
        loop {
            let (table, Planned { plan, access, min_cluster_times, .. }) =
                self.plan_unblocked(caller, &claim).await?;
            let mut is_elevated = caller.is_elevated;
            if authorize::is_needed(caller, &plan, &access) {
                boxed(|| authorize::authorize(caller, &table, &plan, &access)).await?;
                is_elevated = boxed(|| authorize::may_elevate(caller, &table, &plan)).await;
            }
            let timed = (caller.command.read_concern.is_some()
                && snapshot::depends_on_time(caller.command, &table, &plan, &access))
            .then(|| access.clone());
            let pin = match plan {
                Plan::Watch(order) => return boxed(|| self.watch(caller, *order)).await,
                Plan::Admin => {
                    caller.note_effect();
                    let operator = &repair::Operator { router: self, caller };
                    return caller
                        .in_time(boxed(|| {
                            admin::run(&self.cluster, caller.command, caller.user, Some(operator))
                        }))
                        .await;
                }
                Plan::Job(scope, task) => match boxed(|| ddl::run_job(caller, &table, scope, task)).await? {
                    Some(reply) => return Ok(reply),
                    None => continue,
                },
                Plan::Write(write) if write::needs_session(caller, &write) => {
                    return self.write_retryably(caller, claim).await;
                }
                Plan::Replace(target) => return self.replace(caller, table.sharded(&target)?).await,
                Plan::AnalyzeKey => return caller.in_time(boxed(|| self.analyze_key(caller))).await,
                Plan::FileDigest(chunks) => return self.file_digest(caller, chunks).await,
                Plan::GatherRows(rows) => return boxed(|| self.with_rows(caller, rows)).await,
                Plan::CountOrphans(namespace) => {
                    let collection = table.sharded(&namespace)?;
                    return boxed(|| self.with_orphan_counts(caller, collection)).await;
                }
                Plan::DropFirst(collections) => {
                    if let Some(kept) = collections.iter().find(|name| table.old_layout_of(name).is_some()) {
                        return Err(in_the_way(kept));
                    }
                    for namespace in collections {
                        match succeeded(self.run_job(caller, namespace, Task::Drop { uuid: None }).await?) {
                            Err(error) if !error.is(Code::STALE_ROUTING) => return Err(error),
                            _ => {}
                        }
                    }
                    continue;
                }
                _ => {
                    self.sample(caller, &plan, &access, &table);
                    self.cluster.routes.pin(table, access)
                }
            };
            if let Some(pin) = pin {
                let caller = &Caller { min_cluster_times: &min_cluster_times, is_elevated, ..*caller };
                let reply = match timed {
                    Some(access) => match boxed(|| self.read_in_time(caller, plan, pin, access)).await? {
                        Some(reply) => reply,
                        None => continue,
                    },
                    None => self.execute(caller, plan, Some(pin)).await?,
                };
                // The duplicate may be the work of an earlier attempt that ran with probes, and left a receipt.
                if !(claim.is_refuted_by(reply.doc()) && caller.command.is_retryable_write()) {
                    self.cluster.recent_ids.see_reply(caller.command, reply.doc());
                    return Ok(reply);
                }
            }
        }
    }

    fn plan<'a>(&self, command: &Command<'a>, table: &Table, claim: &Claim) -> Result<Planned<'a>> {
        let are_new =
            |name: &Namespace, documents: &mut dyn Iterator<Item = Doc>| claim.are_new(name, documents);
        let planned = plan_with(command, table, &|| self.cluster.wire_version(), &are_new)?;
        if matches!(&planned.plan, Plan::Write(write) if write.guards.any() || !write.history.is_empty()) {
            claim.withdraw();
        }
        Ok(planned)
    }

    /// Waits out any critical section before the table is pinned. Otherwise the critical section would wait
    /// for the pins of the very requests that it blocks.
    async fn plan_unblocked<'a>(
        &self,
        caller: &Caller<'a>,
        claim: &Claim<'_>,
    ) -> Result<(Arc<Table>, Planned<'a>)> {
        let (mut table, mut held) = (self.cluster.table(), None);
        loop {
            let planned = self.plan(caller.command, &table, claim)?;
            if !planned.is_blocked {
                return Ok((table, planned));
            }
            held.get_or_insert_with(|| self.cluster.metrics.held());
            let next = async { Ok(self.cluster.routes.wait_for(|next| next.version > table.version).await) };
            table = caller.in_time(boxed(|| next)).await?;
        }
    }

    async fn in_transaction(&self, caller: &Caller<'_>) -> Result<DocBuf> {
        let command = caller.command;
        let claim = self.cluster.recent_ids.claim();
        let transaction = match command.starts_transaction {
            true => self.begin(caller, &claim).await?,
            false => self.sessions.resume(caller).await?,
        };
        let _turn = transaction.take_turn().await;
        let result = self
            .statement(&Caller { transaction: Some(&transaction), ..*caller }, &transaction, &claim)
            .await;
        // A failed statement ends the transaction, since some shard may have done its part. So does a first
        // statement that a shard shed under load, since the driver may send it again to another proxy.
        if result.as_ref().map_or(true, |reply| command.starts_transaction && is_shed(reply.doc())) {
            transaction.abandon(&self.cluster).await;
            if !(command.starts_transaction && transaction.has_reached_no_shard()) {
                caller.note_effect();
            }
        }
        Ok(result?.doc().with("recoveryToken", transaction.recovery_token()))
    }

    async fn begin(&self, caller: &Caller<'_>, claim: &Claim<'_>) -> Result<Arc<Transaction>> {
        self.cursors.end_transaction(caller).await;
        let transaction = self.sessions.begin(caller).await?;
        // Nothing has been read yet, so the transaction may take any table that lets its first statement run.
        loop {
            let result = self.plan_unblocked(caller, claim).await;
            if result.is_err() {
                transaction.abandon(&self.cluster).await;
            }
            let (table, planned) = result?;
            if transaction.adopt(&self.cluster.routes, table, &planned.access) {
                return Ok(transaction);
            }
        }
    }

    async fn statement(
        &self,
        caller: &Caller<'_>,
        transaction: &Transaction,
        claim: &Claim<'_>,
    ) -> Result<DocBuf> {
        if caller.command.id == CommandId::GetMore {
            return self.cursors.get_more(caller, self).await;
        }
        let Planned { plan, access, is_blocked, .. } =
            self.plan(caller.command, &transaction.table(), claim)?;
        if is_blocked {
            return Err(rerouted(&access.namespaces));
        }
        if authorize::is_needed(caller, &plan, &access) {
            let table = transaction.table();
            boxed(|| authorize::authorize(caller, &table, &plan, &access)).await?;
        }
        self.sample(caller, &plan, &access, &transaction.table());
        let pin = transaction.pin(&self.cluster.routes, &access)?;
        self.sessions.before_statement(caller, transaction, &access).await?;
        let reply = self.execute(caller, plan, pin).await?;
        self.cluster.recent_ids.see_reply(caller.command, reply.doc());
        if reply.doc().flag("ok") && !reply.doc().has("writeErrors") {
            self.sessions.after_statement(caller, transaction).await?;
        }
        Ok(reply)
    }

    fn sample(&self, caller: &Caller, plan: &Plan, access: &Access, table: &Table) {
        let command = caller.command;
        // A pipeline's first namespace may be one that it joins, so look for the one that the command names.
        let named = access.namespaces.iter().find(|name| {
            access.namespaces.len() == 1
                || (name.database(), Some(name.collection())) == (command.database, command.subject.as_str())
        });
        // The parts of a split `bulkWrite` are sampled when they run.
        if !matches!(plan, Plan::BulkWrite(_)) {
            self.cluster.sampler.see(command, caller.user.map(Arc::as_ref), named, table);
        }
    }

    async fn execute(&self, caller: &Caller<'_>, plan: Plan<'_>, pin: Option<Pin>) -> Result<DocBuf> {
        let pinned = &Caller { pin: pin.as_ref(), ..*caller };
        match plan {
            Plan::Forward(forward) => self.forward(pinned, forward).await,
            Plan::Scatter(_) | Plan::Distinct(_) | Plan::Aggregate(_) | Plan::Explain(_) => {
                boxed(|| self.merge(pinned, plan)).await
            }
            Plan::Count(count) => boxed(|| count::run(pinned, count)).await,
            Plan::BulkWrite(bulk) => {
                // Each run pins for itself, so that a long batch doesn't delay a move.
                drop(pin);
                self.bulk_write(caller, bulk).await
            }
            Plan::Write(write) if write.collection.record.has_receipts && caller.transaction.is_none() => {
                self.write_implicitly(pinned, write).await
            }
            Plan::Write(write) => boxed(|| write::run(pinned, write)).await,
            Plan::Broadcast(shards) => boxed(|| fan_out::broadcast(pinned, &shards)).await,
            Plan::Statistics(statistics) => boxed(|| statistics::run(pinned, statistics)).await,
            Plan::DropListedDatabase(forward) => {
                let reply = succeeded(boxed(|| self.forward(pinned, forward)).await?)?;
                drop(pin);
                let database = Namespace::of_database(caller.command.database);
                succeeded(self.run_job(caller, database, Task::ForgetDatabase {}).await?).and(Ok(reply))
            }
            Plan::ChangeUsers(forward) => boxed(|| self.change_users(caller, forward, pin)).await,
            Plan::Admin
            | Plan::Watch(_)
            | Plan::AnalyzeKey
            | Plan::FileDigest(_)
            | Plan::Replace(_)
            | Plan::GatherRows(_)
            | Plan::Job(..)
            | Plan::CountOrphans(_)
            | Plan::DropFirst(_) => Err(Error::internal("this plan runs without a pin")),
        }
    }

    /// Like [`Router::execute`], for a plan that is part of the one which that runs.
    fn execute_boxed<'a>(
        &'a self,
        caller: &'a Caller<'a>,
        plan: Plan<'a>,
        pin: Pin,
    ) -> BoxFuture<'a, Result<DocBuf>> {
        Box::pin(self.execute(caller, plan, Some(pin)))
    }

    /// Runs a plan that keeps several shards' replies in memory at once, within the budget for merges.
    async fn merge(&self, caller: &Caller<'_>, plan: Plan<'_>) -> Result<DocBuf> {
        let room = self.cluster.merge_memory.room(caller.deadline);
        let caller = &Caller { room: Some(&room), ..*caller };
        match plan {
            Plan::Scatter(scatter) => self.scatter(caller, scatter).await,
            Plan::Distinct(distinct) => boxed(|| distinct::run(caller, distinct)).await,
            Plan::Explain(explain) => boxed(|| explain::run(caller, explain)).await,
            Plan::Aggregate(plan) => boxed(|| aggregate::run(self, caller, &plan)).await,
            _ => Err(Error::internal("this plan merges nothing")),
        }
    }

    async fn run_job(&self, caller: &Caller<'_>, scope: Namespace, task: Task) -> Result<DocBuf> {
        caller.note_effect();
        caller.in_time(boxed(|| admin::run_job(&self.cluster, scope, task))).await
    }
}
