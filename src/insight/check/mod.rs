//! `checkCluster`: compares the catalog with what the shards hold, and changes nothing. `repairCluster` is
//! the same check, and also puts the hidden documents that it finds where they belong.
//!
//! A check is a series of commands. Each does a bounded step, and its reply has the position of the
//! next, so the proxy keeps no state. No step pins a table, so no move ever waits for one. What a
//! step reads may therefore be out of date, and a suspect is reported only once [`calm`] confirms it.

mod calm;
mod chunks;
mod direct;
mod documents;
pub mod finding;
pub mod metadata;
mod orphans;
mod position;
mod repair;
mod scan;
pub mod schema;
mod unsharded;
mod verdict;

use std::sync::Arc;

use futures_util::future::try_join_all;

use crate::cluster::backend::Backend;
use crate::cluster::context::Cluster;
use crate::core::command::{Command, mistyped};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Collection, Namespace, ShardId, Table, is_internal};
use crate::core::wire::{DocBuf, List, ValueBuf};
use finding::Report;
use orphans::Doubts;
use position::Position;
pub use repair::Client;
use repair::{Hidden, Repair};

const TRIES_MAX: u32 = 3;

struct Audit<'a> {
    cluster: &'a Arc<Cluster>,
    /// A database or a collection; `None` for everything.
    scope: Option<Namespace>,
    repair: Option<Repair<'a>>,
}

/// Runs one step of a check. With a `client` to insert documents as, the step also repairs.
pub async fn run(
    cluster: &Arc<Cluster>,
    command: &Command<'_>,
    client: Option<&dyn Client>,
) -> Result<DocBuf> {
    let switch = |name| {
        command.body.get(name).map_or(Ok(false), |value| value.as_bool().ok_or_else(|| mistyped(name)))
    };
    let (is_dry_run, inserts_missing) = (switch("dryRun")?, switch("insertMissing")?);
    let repair = client.map(|client| Repair { cluster, client, is_dry_run, inserts_missing });
    let audit = Audit { cluster, scope: scope(command)?, repair };
    let position = command.body.get("resume").map_or(Ok(Position::Chunks), Position::parse)?;
    // The client's privileges were checked for the scope.
    if position.namespace().zip(audit.scope.as_ref()).is_some_and(|(name, scope)| !name.overlaps(scope)) {
        return Err(Error::new(Code::BAD_VALUE, "resume is from a check of another namespace"));
    }
    let mut tries = 1;
    loop {
        match audit.step(&position).await {
            Err(error) if tries < TRIES_MAX && may_pass(&error) => tries += 1,
            result => return result,
        }
    }
}

impl Audit<'_> {
    async fn step(&self, position: &Position) -> Result<DocBuf> {
        let (cluster, mut report) = (self.cluster, Report::default());
        // A catalog that doesn't load must still be reported on.
        let table = match position {
            Position::Chunks => cluster.reload().await.unwrap_or_else(|_| cluster.table()),
            _ => cluster.reload().await?,
        };
        let (mut documents, mut estimate) = (0, None);
        let next = match position {
            Position::Chunks => {
                chunks::check(self, &mut report).await?;
                self.check_scope(&table).await?;
                Some(Position::FirstDatabase)
            }
            Position::FirstDatabase => Some(self.next_database(&table, None).await?),
            Position::Database(name) => {
                Some(self.misplaced_ones(&table, name.database(), None, &mut report).await?)
            }
            Position::MisplacedCollection(namespace, shard, after) => {
                let misplaced_one = (namespace, *shard);
                let hidden = unsharded::page(cluster, misplaced_one, after.as_ref(), &mut report).await?;
                let last = hidden.last().map(|last| last.id.clone());
                self.see_to(namespace, hidden, &mut report).await?;
                Some(match last {
                    Some(_) => Position::MisplacedCollection(namespace.clone(), *shard, last),
                    None => {
                        self.misplaced_ones(&table, namespace.database(), Some(misplaced_one), &mut report)
                            .await?
                    }
                })
            }
            Position::Schema(namespace) => {
                schema::check(cluster, namespace, &mut report).await?;
                let collection = table.collection(namespace).into_iter();
                report.findings.extend(collection.flat_map(|own| orphans::blocked_deletes(&table, own)));
                estimate = Some(estimated_count(cluster, &table, namespace).await?);
                Some(Position::Documents(namespace.clone(), None))
            }
            Position::Documents(namespace, after) => {
                let stretch = self.documents(&table, namespace, after.as_ref(), &mut report).await?;
                documents = stretch.documents;
                let rest = stretch.last.map(|id| Position::Documents(namespace.clone(), Some(id)));
                Some(rest.unwrap_or_else(|| self.next_collection(&table, Some(namespace))))
            }
            Position::Saved(after) => self.saved(after, &mut report).await?,
        };
        Ok(raw! {
            "stage" => position.stage(),
            "ns" => position.namespace().map(Namespace::as_str),
            "documents" => documents,
            "estimate" => estimate,
            "findings" => report.findings.iter().map(finding::Finding::to_doc).collect::<List>(),
            "unchecked" => report.unchecked.iter().collect::<List>(),
            "repairs" => report.repairs.iter().collect::<List>(),
            "resume" => next.as_ref().map(Position::token),
            "ok" => 1.0,
        })
    }

    /// Reports a database's misplaced collections. A repair instead gets the position of the next one after
    /// `after`.
    async fn misplaced_ones(
        &self,
        table: &Table,
        database: &str,
        after: Option<(&Namespace, ShardId)>,
        report: &mut Report,
    ) -> Result<Position> {
        for (namespace, shard) in unsharded::misplaced_ones(self, table, database).await? {
            if self.repair.is_none() {
                unsharded::confirm(self.cluster, &namespace, shard, report).await?;
            } else if Some((&namespace, shard)) > after {
                return Ok(Position::MisplacedCollection(namespace, shard, None));
            }
        }
        self.next_database(table, Some(&Namespace::of_database(database))).await
    }

    async fn documents(
        &self,
        table: &Table,
        namespace: &Namespace,
        after: Option<&ValueBuf>,
        report: &mut Report,
    ) -> Result<scan::Stretch> {
        let Some(collection) = table.collection(namespace) else { return Ok(scan::Stretch::default()) };
        let mut doubts = Doubts::read(self.cluster, collection, after.is_none()).await?;
        let stretch = scan::stretch(self.cluster, table, collection, after, &doubts.shards()).await?;
        let hidden =
            documents::confirm(self.cluster, namespace, &stretch.suspects, &mut doubts, report).await?;
        self.see_to(namespace, hidden, report).await.and(Ok(stretch))
    }

    async fn see_to(&self, namespace: &Namespace, hidden: Vec<Hidden>, report: &mut Report) -> Result<()> {
        match &self.repair {
            Some(repair) => repair.set_aside(namespace, hidden, report).await?,
            None => report.findings.extend(hidden.into_iter().filter_map(|own| own.finding)),
        }
        Ok(())
    }

    async fn saved(&self, after: &str, report: &mut Report) -> Result<Option<Position>> {
        let scope = self.scope.clone().unwrap_or_else(Namespace::everything);
        let mut page = self.cluster.catalog.saved(&scope, after).await?;
        for saved in &page {
            match &self.repair {
                Some(repair) => repair.settle(saved, report).await?,
                None => report.findings.push(repair::saved_finding(saved)),
            }
        }
        Ok(page.pop().map(|last| Position::Saved(last.id)))
    }

    async fn next_database(&self, table: &Table, after: Option<&Namespace>) -> Result<Position> {
        let next = unsharded::next_database(self, table, after).await?;
        Ok(next.map_or_else(|| self.next_collection(table, None), Position::Database))
    }

    fn covers(&self, namespace: &Namespace) -> bool {
        self.scope.as_ref().is_none_or(|scope| scope.overlaps(namespace))
    }

    fn collections<'t>(&self, table: &'t Table) -> impl Iterator<Item = &'t Arc<Collection>> {
        table.collections().filter(|collection| self.covers(collection.namespace()))
    }

    fn next_collection(&self, table: &Table, after: Option<&Namespace>) -> Position {
        let names = self.collections(table).map(|collection| collection.namespace());
        let next = names.filter(|&name| Some(name) > after).min().cloned();
        next.map_or(Position::Saved(String::new()), Position::Schema)
    }

    /// Fails if nothing exists in the scope, so that a misspelt name doesn't pass as sound.
    async fn check_scope(&self, table: &Table) -> Result<()> {
        let Some(scope) = &self.scope else { return Ok(()) };
        let mut exists = self.collections(table).next().is_some()
            || !self.cluster.catalog.saved(scope, "").await?.is_empty();
        for shard in table.shards() {
            exists =
                exists || !unsharded::names(&*self.cluster.backend(shard.number)?, scope).await?.is_empty();
        }
        let missing =
            || Error::new(Code::NAMESPACE_NOT_FOUND, format!("no shard has {scope}; check its name"));
        exists.then_some(()).ok_or_else(missing)
    }
}

/// The database or collection that a command names, or `None` for all.
pub fn scope(command: &Command<'_>) -> Result<Option<Namespace>> {
    let scope = match command.subject.as_str() {
        None if command.subject.is_number() => return Ok(None),
        None => return Err(mistyped(command.name)),
        Some(name) if name.contains('.') => Namespace::parse(name)?,
        Some(name) => Namespace::check_database(name).and(Ok(Namespace::of_database(name)))?,
    };
    if is_internal(scope.database()) {
        let cause = format!("{scope} is never sharded, so there is nothing to check; name one of your own");
        return Err(Error::new(Code::ILLEGAL_OPERATION, cause));
    }
    Ok(Some(scope))
}

/// Whether a step is worth retrying: it met a failover, or concurrent DDL or writes. A set without a primary
/// isn't retried, since it has been waited for already.
fn may_pass(error: &Error) -> bool {
    (error.is_transient() && !error.is(Code::NO_SUCH_MEMBER))
        || [
            Code::PLAN_KILLED,
            Code::NAMESPACE_NOT_FOUND,
            Code::CURSOR_NOT_FOUND,
            Code::UUID_MISMATCH,
            Code::WRITE_CONFLICT,
        ]
        .iter()
        .any(|&code| error.is(code))
}

async fn estimated_count(cluster: &Cluster, table: &Table, namespace: &Namespace) -> Result<i64> {
    let count = async |backend: Arc<Backend>| {
        let reply = backend.run(namespace.database(), raw! { "count" => namespace.collection() }).await?;
        Ok::<_, Error>(reply.doc().int("n").unwrap_or(0))
    };
    let shard_copies =
        table.collection(namespace).map(|collection| collection.shards_with_copy()).unwrap_or_default();
    let backends = shard_copies.iter().map(|shard| cluster.backend(shard)).collect::<Result<Vec<_>>>()?;
    Ok(try_join_all(backends.into_iter().map(count)).await?.into_iter().sum())
}
