//! Change streams: one on each shard, merged by cluster time.
//!
//! An event goes out once every other shard that may have something watched has passed its time. The catalog's
//! ordering points say which shards those were in the past, and which shard's DDL events counted.

mod merge;
mod orphans;
mod reader;
mod shard_events;
mod start;
mod tail;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};

use merge::Merge;
use reader::{Fetched, Request};
use shard_events::POLL_WAIT_MAX;
pub use tail::Tails;

use crate::cluster::commit::stand_in::unmasked;
use crate::cluster::context::Cluster;
use crate::cluster::jobs::{is_placeholder, is_setting_aside};
use crate::cluster::session::{Caller, Purpose};
use crate::core::error::{Code, Error, Result};
use crate::core::plan::watch::SPECIAL;
use crate::core::routing::{Namespace, ShardId, ShardSet, TEMPORARY_PREFIX};
use crate::core::wire::{DOCUMENT_BYTES_MAX, Doc, DocBuf, List, Timestamp, Value, cursor_reply};

/// How long a `getMore` without `maxTimeMS` waits for events, as on mongod.
const WAIT_DEFAULT: Duration = Duration::from_secs(1);
/// A stream that waits looks this often for a shard that has joined.
const SLEEP_MAX: Duration = Duration::from_millis(500);
const FETCH_EVENTS_MAX: usize = 1000;

/// Reads a document by its `_id`, wherever it is now.
pub trait Finder: Sync {
    fn find<'a>(
        &'a self,
        caller: &'a Caller<'a>,
        namespace: &'a Namespace,
        id: Value<'a>,
    ) -> BoxFuture<'a, Result<Option<DocBuf>>>;
}

pub struct Watch {
    request: Arc<Request>,
    merge: Merge,
    tails: Arc<Tails>,
    /// The fetches in flight. They outlive a `getMore`, since giving one up would lose its connection and
    /// events.
    fetches: FuturesUnordered<JoinHandle<(ShardId, Result<Fetched>)>>,
    news: News,
}

/// What has arrived since the routing was last looked at.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum News {
    Nothing,
    /// Some shard has got further.
    Writes,
    /// Events that only the latest routing can place.
    Surprise,
}

impl Watch {
    /// The reply to the `aggregate`. As on mongos, it has no events.
    pub fn first_reply(&mut self, namespace: &str, id: i64) -> DocBuf {
        self.reply(namespace, id, true, List::new())
    }

    pub async fn more(
        &mut self,
        caller: &Caller<'_>,
        finder: &dyn Finder,
        namespace: &str,
        id: i64,
    ) -> Result<DocBuf> {
        let positive = |name| caller.command.body.int(name).filter(|&number| number > 0);
        let size = positive("batchSize").map_or(usize::MAX, |size| size as usize);
        let wait = caller.command.max_time_ms.map_or(WAIT_DEFAULT, |wait| Duration::from_millis(wait as u64));
        let (deadline, mut batch, mut has_asked) = (Instant::now() + wait, List::new(), false);
        loop {
            while let Some(fetched) = self.fetches.next().now_or_never().flatten() {
                self.receive(fetched.map_err(Error::internal)?)?;
            }
            self.follow_tails(caller.cluster)?;
            self.learn(caller).await?;
            self.fill(caller, finder, &mut batch, size).await?;
            if !batch.is_empty() || self.merge.is_invalidated {
                break;
            }
            // What is on its way already is worth a short wait beyond the client's limit.
            let (left, awaited) = (deadline.saturating_duration_since(Instant::now()), self.merge.awaited());
            self.follow_tails(caller.cluster)?;
            if !left.is_zero() || !has_asked || awaited.is_some() {
                self.ask(caller, size.min(FETCH_EVENTS_MAX), left.min(WAIT_DEFAULT));
                has_asked = true;
            }
            let is_busy = awaited.is_some() || !self.fetches.is_empty();
            let until = if is_busy { deadline + POLL_WAIT_MAX } else { deadline };
            if Instant::now() >= until {
                break;
            }
            if self.news == News::Nothing {
                self.sleep(awaited, until.min(Instant::now() + SLEEP_MAX)).await?;
            }
        }
        Ok(self.reply(namespace, if self.merge.is_invalidated { 0 } else { id }, false, batch))
    }

    /// Waits for a fetch or a tail. `awaited` is the time that an event needs some shards to pass.
    async fn sleep(&mut self, awaited: Option<(Timestamp, ShardSet)>, until: Instant) -> Result<()> {
        let mut changes = FuturesUnordered::new();
        for source in &mut self.merge.sources {
            let time =
                awaited.as_ref().filter(|(_, shards)| shards.contains(source.shard)).map(|(time, _)| *time);
            if let Some(follower) = &mut source.follower {
                time.inspect(|time| follower.want(*time));
                changes.push(follower.changed(time.is_some()));
            }
        }
        let fetched = tokio::select! {
            Some(fetched) = self.fetches.next() => fetched,
            Some(()) = changes.next() => return Ok(()),
            () = sleep_until(until) => return Ok(()),
        };
        drop(changes);
        self.receive(fetched.map_err(Error::internal)?)
    }

    /// With one shard there is nothing to order, and the stream waits on that shard itself.
    fn follow_tails(&mut self, cluster: &Cluster) -> Result<()> {
        let needed = ShardSet::from_iter(
            self.merge.sources.iter().map(|own| own.shard).filter(|own| self.merge.needs(*own)),
        );
        let is_merged = self.merge.sources.len() > 1;
        for source in &mut self.merge.sources {
            let Some(shard) = cluster.shard(source.shard).ok().filter(|_| is_merged && source.left.is_none())
            else {
                source.follower = None;
                source.poll();
                continue;
            };
            if needed.len() > 1 && needed.contains(source.shard) {
                shard.backend.check_clock()?;
            }
            if source.follower.is_none() {
                source.follower = self.tails.follow(cluster, source.shard, &self.request.order.scope).ok();
            }
            // Without the lease, the routing may lack a move to a shard that the stream doesn't wait for.
            if shard.lease_left().is_zero() {
                source.poll();
            } else if source.follow_tail() && self.news == News::Nothing {
                self.news = News::Writes;
            }
        }
        Ok(())
    }

    pub fn buffered_bytes(&self) -> usize {
        self.request.size()
            + self.merge.sources.iter().map(|shard_events| shard_events.buffered_bytes()).sum::<usize>()
    }

    fn ask(&mut self, caller: &Caller, size: usize, wait: Duration) {
        for shard_events in self.merge.sources.iter_mut().filter(|shard_events| shard_events.is_hungry()) {
            self.fetches.push(tokio::spawn(shard_events.fetch(caller.cluster, &self.request, size, wait)));
        }
    }

    fn receive(&mut self, (shard, result): (ShardId, Result<Fetched>)) -> Result<()> {
        let is_needed = self.merge.needs(shard);
        let Some(shard_events) =
            self.merge.sources.iter_mut().find(|shard_events| shard_events.shard == shard)
        else {
            return Ok(());
        };
        match result {
            Ok(fetched) => {
                let is_definition = |event: &DocBuf| {
                    event.doc().doc(SPECIAL).is_some_and(|event| event.str("operationType") != Some("update"))
                };
                self.news = match &fetched.events[..] {
                    events if (!is_needed && !events.is_empty()) || events.iter().any(is_definition) => {
                        News::Surprise
                    }
                    _ if self.news == News::Nothing => News::Writes,
                    _ => self.news,
                };
                shard_events.receive(fetched);
            }
            // The shard has nothing that is watched. Should that change, its events will still be there.
            Err(error) if !is_needed && error.is_transient() => shard_events.rest(),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Brings the routing and the ordering points up to date. The lease on a shard proves that we know of
    /// each move that has begun there, but not that it has ended, so events during a move need a reload.
    async fn learn(&mut self, caller: &Caller<'_>) -> Result<()> {
        let (cluster, scope) = (caller.cluster, &self.request.order.scope);
        let mut table = cluster.table();
        let is_moving = || {
            let mut watched = table.eventful().filter(|own| own.namespace().overlaps(scope));
            table.critical_sections_on(scope).next().is_some()
                || watched.any(|own| own.record.orphaned.iter().any(|orphaned| orphaned.job.is_some()))
        };
        if self.news == News::Surprise || (self.news == News::Writes && is_moving()) {
            table = cluster.reload().await?;
        }
        self.news = News::Nothing;
        if table.version > self.merge.table.version {
            let ordering_points =
                cluster.catalog.ordering_points(self.merge.table.version, table.version).await?;
            self.merge.learn(table, ordering_points);
        }
        Ok(())
    }

    async fn fill(
        &mut self,
        caller: &Caller<'_>,
        finder: &dyn Finder,
        batch: &mut List,
        size: usize,
    ) -> Result<()> {
        while batch.len() < size
            && let Some((shard, event)) = self.merge.peek()
        {
            if !batch.is_empty() && batch.size() + event.bytes().len() > DOCUMENT_BYTES_MAX / 2 {
                break;
            }
            let shown = match event.doc().doc(SPECIAL) {
                Some(special) => Box::pin(self.judge(caller, finder, shard, special)).await?,
                None => Some(event.clone()),
            };
            let token = self.merge.advance(shard, shown.is_some());
            batch.extend(shown.map(|shown| unmasked(shown.doc()).unwrap_or(shown).doc().with("_id", token)));
        }
        Ok(())
    }

    /// Decides what the client sees of an event that bypassed the client's pipeline on the shard.
    async fn judge(
        &mut self,
        caller: &Caller<'_>,
        finder: &dyn Finder,
        shard: ShardId,
        event: Doc<'_>,
    ) -> Result<Option<DocBuf>> {
        let name = |field| event.doc("ns").and_then(|name| name.str(field)).unwrap_or_default();
        let namespace = Namespace::new(name("db"), name("coll"));
        let event = match event.str("operationType").unwrap_or_default() {
            "update" if self.merge.may_have_moved(shard, &namespace) => {
                let id = event.doc("documentKey").and_then(|key| key.get("_id")).unwrap_or(Value::NULL);
                let found = finder.find(caller, &namespace, id).await?;
                found.map_or_else(|| event.to_buf(), |found| event.with("fullDocument", found))
            }
            "update" => event.to_buf(),
            "invalidate" if self.merge.invalidate(shard) => event.to_buf(),
            "invalidate" => return Ok(None),
            // A rename or a resharding ends with a `collMod` that changes nothing.
            "modify"
                if event.doc("operationDescription").is_none_or(Doc::is_empty)
                    && self.merge.is_within_job(shard, &namespace) =>
            {
                return Ok(None);
            }
            kind if is_housekeeping(event, &namespace)
                || !self.merge.was_primary(shard, namespace.database()) =>
            {
                self.merge.hide(shard, kind);
                return Ok(None);
            }
            _ => event.to_buf(),
        };
        if event.bytes().len() > DOCUMENT_BYTES_MAX {
            let cause =
                format!("an event of {namespace} is over 16 MiB with its document, which has moved since");
            let cure = "resume with fullDocument: \"whenAvailable\" in place of updateLookup";
            return Err(Error::new(Code::TOO_LARGE, format!("{cause}; {cure}")));
        }
        let Some(command) = self.request.command_for(event.doc()) else { return Ok(Some(event)) };
        let table = &self.merge.table;
        let runner = table.shard(shard).map_or(table.default_shard(), |_| shard);
        let reply = caller.ask(runner, command.doc(), Purpose::Look).await?;
        match reply.doc().cursor_batch().docs().next() {
            Some(shown) if shown.get("_id") != event.doc().get("_id") => Err(Error::new(
                Code::CHANGE_STREAM_FATAL,
                "the pipeline changes an event's _id, by which a stream resumes; leave that field as it is",
            )),
            shown => Ok(shown.map(|shown| reply.share(shown))),
        }
    }

    fn reply(&mut self, namespace: &str, id: i64, is_first: bool, batch: List) -> DocBuf {
        let reply = cursor_reply(namespace, id, is_first, batch, None);
        let cursor = reply.doc().doc("cursor").unwrap_or(Doc::EMPTY);
        reply.doc().with("cursor", cursor.with("postBatchResumeToken", self.merge.token()))
    }
}

/// Whether the event is an internal step by which a rename or a resharding puts a collection in place.
fn is_housekeeping(event: Doc, namespace: &Namespace) -> bool {
    let description = event.doc("operationDescription").unwrap_or(Doc::EMPTY);
    namespace.collection().starts_with(TEMPORARY_PREFIX)
        || is_setting_aside(event)
        || is_placeholder(description)
}
