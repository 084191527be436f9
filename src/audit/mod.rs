//! `checkCluster`: compares the catalog with what the shards hold, and changes nothing.
//!
//! A check is a series of commands. Each does a bounded step, and its reply has the position of the
//! next, so the proxy keeps no state. No step pins a table, so no move ever waits for one. What a
//! step reads may therefore be out of date, and a suspect is reported only once [`calm`] confirms it.

mod calm;
mod chunks;
mod documents;
pub mod finding;
mod position;
mod scan;
pub mod schema;
mod unsharded;

use std::sync::Arc;

use futures_util::future::try_join_all;

use crate::backend::Backend;
use crate::command::{Command, mistyped};
use crate::error::{Code, Error, Result};
use crate::fence::Fence;
use crate::routing::{Collection, Namespace, Table, is_internal};
use crate::wire::{DocBuf, List};
use finding::Report;
use position::Position;

const TRIES_MAX: u32 = 3;

struct Audit<'a> {
    fence: &'a Arc<Fence>,
    /// A database or a collection; `None` for everything.
    scope: Option<Namespace>,
}

pub async fn run(fence: &Arc<Fence>, command: &Command<'_>) -> Result<DocBuf> {
    let audit = Audit { fence, scope: scope(command)? };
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
        let (fence, mut report) = (self.fence, Report::default());
        // A catalog that doesn't load must still be reported on.
        let table = match position {
            Position::Chunks => fence.reload().await.unwrap_or_else(|_| fence.table()),
            _ => fence.reload().await?,
        };
        let (mut documents, mut estimate) = (0, None);
        let next = match position {
            Position::Chunks => {
                chunks::check(self, &mut report).await?;
                self.check_scope(&table).await?;
                Some(Position::Survey)
            }
            Position::Survey => {
                let first = unsharded::next_database(self, &table, None).await?;
                first.map(Position::Database).or_else(|| self.next_collection(&table, None))
            }
            Position::Database(database) => {
                unsharded::check(self, &table, database, &mut report).await?;
                let next = unsharded::next_database(self, &table, Some(database)).await?;
                next.map(Position::Database).or_else(|| self.next_collection(&table, None))
            }
            Position::Schema(namespace) => {
                schema::check(fence, namespace, &mut report).await?;
                estimate = Some(estimated_count(fence, &table, namespace).await?);
                Some(Position::Documents(namespace.clone(), None))
            }
            Position::Documents(namespace, after) => {
                let stretch = match table.collection(namespace) {
                    Some(collection) => scan::stretch(fence, &table, collection, after.as_ref()).await?,
                    None => scan::Stretch::default(),
                };
                documents::confirm(fence, namespace, &stretch.suspects, &mut report).await?;
                documents = stretch.documents;
                let rest = stretch.last.map(|id| Position::Documents(namespace.clone(), Some(id)));
                rest.or_else(|| self.next_collection(&table, Some(namespace)))
            }
        };
        Ok(raw! {
            "stage" => position.stage(),
            "ns" => position.namespace().map(Namespace::as_str),
            "documents" => documents,
            "estimate" => estimate,
            "findings" => report.findings.iter().map(finding::Finding::to_doc).collect::<List>(),
            "unchecked" => report.unchecked.iter().collect::<List>(),
            "resume" => next.as_ref().map(Position::token),
            "ok" => 1.0,
        })
    }

    fn covers(&self, namespace: &Namespace) -> bool {
        self.scope.as_ref().is_none_or(|scope| scope.overlaps(namespace))
    }

    fn collections<'t>(&self, table: &'t Table) -> impl Iterator<Item = &'t Arc<Collection>> {
        table.collections().filter(|collection| self.covers(collection.namespace()))
    }

    fn next_collection(&self, table: &Table, after: Option<&Namespace>) -> Option<Position> {
        let names = self.collections(table).map(|collection| collection.namespace());
        names.filter(|&name| Some(name) > after).min().cloned().map(Position::Schema)
    }

    /// A misspelt name mustn't pass as sound.
    async fn check_scope(&self, table: &Table) -> Result<()> {
        let Some(scope) = &self.scope else { return Ok(()) };
        let mut exists = self.collections(table).next().is_some();
        for shard in table.shards() {
            exists =
                exists || !unsharded::names(&*self.fence.backend(shard.number)?, scope).await?.is_empty();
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

/// A failover, or DDL in mid-read. A set without a primary has been waited for already.
fn may_pass(error: &Error) -> bool {
    (error.is_transient() && !error.is(Code::NO_SUCH_MEMBER))
        || [Code::PLAN_KILLED, Code::NAMESPACE_NOT_FOUND, Code::CURSOR_NOT_FOUND]
            .iter()
            .any(|&code| error.is(code))
}

async fn estimated_count(fence: &Fence, table: &Table, namespace: &Namespace) -> Result<i64> {
    let count = async |backend: Arc<Backend>| {
        let reply = backend.run(namespace.database(), raw! { "count" => namespace.collection() }).await?;
        Ok::<_, Error>(reply.doc().int("n").unwrap_or(0))
    };
    let homes = table.collection(namespace).map(|collection| collection.homes()).unwrap_or_default();
    let backends = homes.iter().map(|shard| fence.backend(shard)).collect::<Result<Vec<_>>>()?;
    Ok(try_join_all(backends.into_iter().map(count)).await?.into_iter().sum())
}
