//! Stands in for `execute`: has the real planner route each of the model's commands, and runs the plan.

use std::ops::Range;
use std::rc::Rc;

use bson::Uuid;
use futures_util::future::join_all;

use super::Proxy;
use super::exchange::Kind;
use crate::cluster::fence::Pin;
use crate::core::command::Command;
use crate::core::error::{Code, Error, Result};
use crate::core::plan::{Access, Plan, Route, plan};
use crate::core::routing::{ShardId, ShardSet, Table};
use crate::core::wire::{Doc, DocBuf, Message, Timestamp};
use crate::sim::executor::{MILLISECOND, SECOND, Time};
use crate::sim::history::Write;
use crate::sim::model::{
    Concern, Id, KEYS, Mark, Marks, Member, Reply, Statement, Written, ids_of, namespace_of, refusal,
};
use crate::sim::world::{Safeguard, Violation};

const BATCH_DOCUMENTS_MAX: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Level {
    Local,
    /// A majority read that lags, as on a secondary.
    Lagging,
    Linearizable,
    Snapshot(Timestamp),
}

/// A session and its transaction number.
#[derive(Clone, Copy)]
pub struct Retry {
    pub client: u8,
    pub number: i64,
}

pub(super) struct Routed {
    pub access: Access,
    pub parts: Vec<Part>,
    /// Past donors that may have run an earlier attempt.
    history: ShardSet,
}

/// What one shard is asked.
pub(super) struct Part {
    pub shard: ShardId,
    /// The ranges that the ownership filter passes, if there is one.
    owned: Option<Vec<Range<Id>>>,
    pub min_cluster_time: Option<Timestamp>,
}

/// A cursor on a shard.
struct Remote {
    part: Part,
    member: Option<Rc<Member>>,
    rest: Range<Id>,
    /// The generation of the collection that the cursor was opened on.
    generation: Option<i64>,
}

impl Proxy {
    /// Gives when the shards' view was last whole, and whether a document was written.
    pub async fn write(self: &Rc<Self>, write: &Write, mark: Mark, retry: Option<Retry>) -> Result<Written> {
        let (ids, mut body) = (write.ids(), write_command(write).doc().without(&[]));
        if let Some(Retry { client, number }) = retry {
            body.put("lsid", raw! { "id" => Uuid::from_bytes([client; 16]) }).put("txnNumber", number);
        }
        let (pin, Routed { parts, history, .. }) = self.route(ids.start / KEYS, body.finish()).await?;
        let statement = |write, owned| Statement { write, mark, retry, owned };
        let mut replayed = None;
        for shard in history.iter() {
            let written = self.send_write(shard, &pin, statement(None, None)).await?;
            replayed = replayed.or(Some(written).filter(|written| written.is_replayed));
        }
        if let Some(written) = replayed {
            self.world.count("retries answered by a donor");
            return Ok(written);
        }
        let send = |part: Part| self.send_write(part.shard, &pin, statement(Some(write.clone()), part.owned));
        let results = join_all(parts.into_iter().map(send)).await;
        results.into_iter().reduce(|all, one| Ok(all?.and(one?))).expect("a write goes to some shard")
    }

    /// Gives the documents, and the time of the first write that some shard's answer may lack.
    pub async fn find(self: &Rc<Self>, ids: Range<Id>, level: Level) -> Result<(Vec<(Id, Marks)>, Time)> {
        let concern = match level {
            Level::Local => None,
            Level::Lagging => Some("majority"),
            Level::Linearizable => Some("linearizable"),
            Level::Snapshot(_) => Some("snapshot"),
        };
        let (pin, routed) = self.route(ids.start / KEYS, find_command(&ids, concern)).await?;
        self.drain(pin, routed.parts, ids, level).await
    }

    /// Opens a cursor for each part, and reads them all to their ends.
    pub(super) async fn drain(
        self: &Rc<Self>,
        pin: Pin,
        parts: Vec<Part>,
        ids: Range<Id>,
        level: Level,
    ) -> Result<(Vec<(Id, Marks)>, Time)> {
        let open = |part| Remote { part, member: None, rest: ids.clone(), generation: None };
        let mut remotes: Vec<Remote> = parts.into_iter().map(open).collect();
        let (mut found, mut as_of) = (Vec::new(), Time::MAX);
        loop {
            for batch in join_all(remotes.iter_mut().map(|remote| self.more(remote, &pin, level))).await {
                let (documents, time) = batch?;
                found.extend(documents);
                as_of = as_of.min(time);
            }
            remotes.retain(|remote| !remote.rest.is_empty());
            if remotes.is_empty() {
                return Ok((found, as_of));
            }
            pin.narrow(remotes.iter().map(|remote| remote.part.shard).collect());
            // The client takes its time over a batch.
            self.world.sleep(MILLISECOND << self.world.roll(0..11)).await;
        }
    }

    /// Waits out any critical section, and pins the table that the plan was made from.
    pub(super) async fn route(&self, collection: Id, body: DocBuf) -> Result<(Pin, Routed)> {
        let mut table = self.table();
        loop {
            if let Some(routed) = self.route_by(&table, collection, body.doc())? {
                let pin = self.fence.routes.pin(table, routed.access.clone());
                return Ok((pin.expect("nothing has run since the table was read"), routed));
            }
            self.world.count("held requests");
            table = self.fence.routes.wait_for(|next| next.version > table.version).await;
        }
    }

    /// Gives `None` if a critical section is in the way.
    pub(super) fn route_by(&self, table: &Table, collection: Id, body: Doc) -> Result<Option<Routed>> {
        let message = Message { body: body.with("$db", "db"), sequences: Vec::new() };
        let command = Command::parse(&message)?;
        let planned = plan(&command, table, &|| None)?;
        if planned.is_blocked {
            return Ok(None);
        }
        let chunks = &table.sharded(&namespace_of(collection))?.chunks;
        let part = |shard, filter: Option<Doc>| {
            // Our own filters have no `$and`.
            let is_filtered = filter.is_some_and(|filter| filter.has("$and"));
            let owned = (is_filtered && self.world.has(Safeguard::OwnershipFilter))
                .then(|| chunks.ranges_of(shard).iter().map(|range| ids_of(collection, range)).collect());
            let min_cluster_time = planned
                .min_cluster_times
                .iter()
                .find(|(id, _)| *id == shard)
                .map(|(_, min_cluster_time)| *min_cluster_time);
            Part { shard, owned, min_cluster_time }
        };
        let mut history = ShardSet::default();
        let parts = match &planned.plan {
            Plan::Forward(forward) => vec![part(forward.shard, None)],
            Plan::Scatter(scatter) => {
                scatter.parts.iter().map(|(shard, body)| part(*shard, body.doc().doc("filter"))).collect()
            }
            Plan::Write(write) => {
                history = write.history.clone();
                match &write.statements[0].route {
                    Route::Owner(shard) => vec![part(*shard, None)],
                    Route::Each(parts) => {
                        parts.iter().map(|each| part(each.shard, Some(each.filter.doc()))).collect()
                    }
                    other => panic!("{other:?} isn't modelled"),
                }
            }
            other => panic!("{other:?} isn't modelled"),
        };
        Ok(Some(Routed { access: planned.access.clone(), parts, history }))
    }

    async fn more(
        self: &Rc<Self>,
        remote: &mut Remote,
        pin: &Pin,
        level: Level,
    ) -> Result<(Vec<(Id, Marks)>, Time)> {
        let (rest, owned, min_cluster_time) =
            (remote.rest.clone(), remote.part.owned.clone(), remote.part.min_cluster_time);
        let (lag, opened_on) = (self.world.roll(0..2 * SECOND), remote.generation);
        if opened_on.is_some() && pin.lost_collection().is_some() {
            return Err(Error::new(Code::PLAN_KILLED, "the collection was resharded under the cursor"));
        }
        let read = move |member: &Rc<Member>| {
            let (entry, as_of) = match level {
                Level::Lagging => member.majority(min_cluster_time, lag)?,
                Level::Local => (member.latest(), member.deposed.get()),
                Level::Linearizable => (member.latest(), Time::MAX),
                Level::Snapshot(time) => (member.at(time)?, 0),
            };
            let generation = entry.data.generations.get(&(rest.start / KEYS)).copied().unwrap_or(0);
            if opened_on.is_some_and(|opened_on| opened_on != generation) {
                return Err(refusal(Code::PLAN_KILLED));
            }
            let is_owned =
                |id: &Id| owned.as_ref().is_none_or(|owned| owned.iter().any(|ids| ids.contains(id)));
            let found = entry.data.documents_in(rest).filter(|(id, _)| is_owned(id));
            Ok((found.take(BATCH_DOCUMENTS_MAX).collect::<Vec<_>>(), as_of, generation, member.clone()))
        };
        let concern = if level == Level::Linearizable { Concern::Linearizable } else { Concern::Local };
        let serve = move |reply: Reply<_>, _| reply.run_as_primary(concern, read);
        let (found, as_of, generation, member) =
            self.exchange((remote.part.shard, Some(pin)), Kind::Read(remote.member.take()), serve).await?;
        note!(self.world, "{self} reads {:?} on {member}: {found:?}", remote.rest);
        (remote.generation, remote.member) = (Some(generation), Some(member));
        remote.rest.start = found.get(BATCH_DOCUMENTS_MAX - 1).map_or(remote.rest.end, |(last, _)| last + 1);
        Ok((found, as_of))
    }

    async fn send_write(self: &Rc<Self>, shard: ShardId, pin: &Pin, statement: Statement) -> Result<Written> {
        let (world, mark) = (self.world.clone(), statement.mark);
        note!(world, "{self} sends w{mark} to {shard:?} by v{}", pin.table.version);
        let kind = Kind::Write(statement.retry, |written: &Written| written.is_replayed);
        let written = self
            .exchange((shard, Some(pin)), kind, move |reply, socket| statement.serve(world, reply, socket))
            .await?;
        if written.is_misplaced {
            let detail = format!("{self} believes w{mark} on {shard:?}, which didn't own the document");
            self.world.violate(Violation::TwoOwners, detail);
        }
        Ok(written)
    }
}

pub(super) fn filter(ids: &Range<Id>) -> DocBuf {
    match (ids.start % KEYS, ids.len() as Id) {
        (key, 1) => raw! { "k" => key },
        (key, count) => raw! { "k" => raw! { "$gte" => key, "$lt" => key + count } },
    }
}

pub(super) fn find_command(ids: &Range<Id>, level: Option<&str>) -> DocBuf {
    let concern = level.map(|level| raw! { "level" => level });
    raw! { "find" => (ids.start / KEYS).to_string(), "filter" => filter(ids), "readConcern" => concern }
}

pub(super) fn write_command(write: &Write) -> DocBuf {
    let (ids, increment) = (write.ids(), raw! { "$inc" => raw! { "n" => 1 } });
    let (collection, filter) = ((ids.start / KEYS).to_string(), filter(&ids));
    match write {
        Write::Insert(id) => {
            raw! { "insert" => collection, "documents" => list![filter.doc().with("_id", *id)] }
        }
        Write::Delete(_) => {
            raw! { "delete" => collection, "deletes" => list![raw! { "q" => filter, "limit" => 1 }] }
        }
        Write::Increment(_) | Write::IncrementAll(_) => {
            let update = raw! { "q" => filter, "u" => increment, "multi" => ids.len() > 1 };
            raw! { "update" => collection, "updates" => list![update] }
        }
    }
}
