//! Finds the shards of all the documents that a batch names by `_id` at once, so that its statements go in batches too.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::try_join_all;

use super::sender::Sender;
use super::tally::Tally;
use super::{relocation, search};
use crate::cluster::backend::Backend;
use crate::cluster::session::{Caller, was_replayed};
use crate::core::command::Command;
use crate::core::error::{Code, Error, Result};
use crate::core::key::Key;
use crate::core::plan::{Access, MergeSpec, Part, Route, WritePlan, place};
use crate::core::routing::{ShardId, ShardSet};
use crate::core::wire::{Doc, List, Timestamp, Value, batches};
use crate::server::cursor::Stream;

const IDS_BYTES_MAX: usize = 1024 * 1024;

/// An `_id` is held as a [`Key`], so that equal numbers of different types are one.
type Owners = BTreeMap<Key, ShardSet>;

pub struct Located<'a> {
    sender: &'a Sender<'a>,
    /// The statements that need no search of their own.
    parts: BTreeMap<usize, &'a Part>,
    /// For each shard, the documents that transactions have deleted there since the search, and a time up to which
    /// those are known.
    departures: BTreeMap<ShardId, (BTreeSet<Key>, Timestamp)>,
    /// The `_id`s of the statements that wait to be sent, and may then have to follow their documents.
    pub waiting: BTreeSet<Key>,
}

/// Whether to locate this write's documents, if it is retryable.
pub fn would_pay(plan: &WritePlan) -> bool {
    // An upsert could make the document that a later statement names.
    plan.statements.iter().filter(|own| matches!(own.route, Route::Search(_))).count() > 1
        && plan.is_plain_batch()
        && !plan.statements.iter().any(|own| own.doc.flag("upsert"))
}

impl<'a> Located<'a> {
    /// Gives `None` if each statement must search for itself.
    pub async fn of(sender: &'a Sender<'a>) -> Result<Option<Self>> {
        let (caller, plan, shards) = (sender.caller, sender.plan, sender.plan.collection.chunks.owners());
        let backends =
            shards.iter().map(|shard| caller.cluster.backend(shard)).collect::<Result<Vec<_>>>()?;
        let departures = shards
            .iter()
            .zip(&backends)
            .map(|(shard, own)| (shard, (BTreeSet::new(), own.gossip().reached())));
        let mut located = Located {
            sender,
            parts: BTreeMap::new(),
            departures: departures.collect(),
            waiting: BTreeSet::new(),
        };
        let searches = || {
            plan.statements.iter().enumerate().filter_map(|(index, own)| match &own.route {
                Route::Search(search) => Some((index, Key::of(plan.id_of(own.doc)?), &search.parts)),
                _ => None,
            })
        };
        let ids = BTreeSet::from_iter(searches().map(|(_, id, _)| id));
        // Each statement gives the shard's error for its own `_id`.
        let owners = match located.owners(&ids, None).await {
            Err(error) if error.is_from_shard() && !error.is_transient() => return Ok(None),
            owners => owners?,
        };
        // A document that is changing shards may have been on neither.
        let absent =
            searches().filter(|(index, id, _)| !owners.contains_key(id) && located.may_travel(*index));
        let (absent, mut passing) = (BTreeSet::from_iter(absent.map(|(_, id, _)| id)), Owners::new());
        if !absent.is_empty() {
            let access = Access {
                namespaces: [plan.collection.namespace().clone()].into(),
                shards: shards.clone(),
                ..Access::default()
            };
            passing = located.owners(&absent, Some(caller.pick_time(&access).await?)).await?;
        }
        // This comes last, since another attempt may have written a document just before it changed shards.
        let asking = backends.iter().map(|backend| has_history(backend, caller.command));
        if caller.in_time(try_join_all(Vec::from_iter(asking))).await?.contains(&true) {
            return Ok(None);
        }
        for (index, id, parts) in searches().filter(|(_, id, _)| !passing.contains_key(id)) {
            let part = match owners.get(&id).map(ShardSet::only) {
                Some(None) => None,
                // A shard still checks a statement that matches nothing.
                owner => parts.iter().find(|part| Some(part.shard) == owner.flatten()).or(parts.first()),
            };
            located.parts.extend(part.map(|part| (index, part)));
        }
        Ok(Some(located))
    }

    pub fn part(&self, index: usize) -> Option<&'a Part> {
        self.parts.get(&index).copied()
    }

    /// Whether the statement may write the document of one that is waiting. If that one changes nothing, it leaves no
    /// history, and could run again after this one.
    pub fn meets_waiting(&self, index: usize) -> bool {
        !self.waiting.is_empty() && self.id_at(index).is_none_or(|id| self.waiting.contains(&id))
    }

    /// Notes that a statement waits to be sent.
    pub fn enlist(&mut self, index: usize) {
        self.waiting
            .extend(self.id_at(index).filter(|_| self.parts.contains_key(&index) && self.may_travel(index)));
    }

    /// Some of these statements have matched nothing. Runs those again whose documents had left for another shard.
    pub async fn follow(&mut self, sent: &[usize], tally: &mut Tally) -> Result<()> {
        let (sender, plan) = (self.sender, self.sender.plan);
        let last = sent.last().copied();
        let travelling = sent.iter().filter(|index| self.may_travel(**index));
        let sent = Vec::from_iter(travelling.filter_map(|index| Some((*index, self.part(*index)?.shard))));
        let shards: ShardSet = sent.iter().map(|(_, shard)| *shard).collect();
        for (shard, (ids, known)) in self.departures.iter_mut().filter(|(shard, _)| shards.contains(**shard))
        {
            let backend = sender.caller.cluster.backend(*shard)?;
            let after = std::mem::replace(known, backend.gossip().reached());
            let deleted = sender
                .caller
                .in_time(backend.deleted_in_transactions(after, plan.collection.namespace()))
                .await?;
            ids.extend(deleted.iter().map(|id| Key::of(id.value())));
        }
        for (index, shard) in sent {
            let statement = &plan.statements[index];
            let has_left =
                |id: Value| self.departures.get(&shard).is_some_and(|(ids, _)| ids.contains(&Key::of(id)));
            let is_cut_off = plan.is_ordered && tally.first_error().is_some_and(|first| first < index);
            let Route::Search(search) = &statement.route else { continue };
            if is_cut_off || tally.has_failed_at(index) || !plan.id_of(statement.doc).is_some_and(has_left) {
                continue;
            }
            if !was_replayed(
                sender.probe(shard, &[(index, sender.never_matching(statement.doc).doc())]).await?.doc(),
            ) {
                match search::run(sender, index, search).await {
                    Ok(result) => tally.add(vec![(vec![index], result)])?,
                    Err(error) => tally.reject(index, &error)?,
                }
                // A write error would say that the later statements haven't run.
                if plan.is_ordered && tally.has_failed_at(index) && Some(index) != last {
                    let cause = format!(
                        "the document of statement {index} changed shards, and the statement failed there"
                    );
                    let message =
                        format!("{cause}, though later ones have run; read the documents to see which");
                    return Err(Error::new(Code::INCOMPLETE_HISTORY, message));
                }
            }
        }
        Ok(())
    }

    fn may_travel(&self, index: usize) -> bool {
        let route = &self.sender.plan.statements[index].route;
        matches!(route, Route::Search(search) if relocation::may_travel(self.sender, index, &search.parts))
    }

    fn id_at(&self, index: usize) -> Option<Key> {
        self.sender.plan.id_of(self.sender.plan.statements[index].doc).map(Key::of)
    }

    /// The owners of the keys under which the shards have these `_id`s, now or at a time. An orphan names its owner too.
    async fn owners(&self, ids: &BTreeSet<Key>, time: Option<Timestamp>) -> Result<Owners> {
        let (collection, mut owners) = (&self.sender.plan.collection, Owners::new());
        // A write acts on the primary's latest data, whatever the read concern.
        let concern =
            raw! { "level" => if time.is_some() { "snapshot" } else { "local" }, "atClusterTime" => time };
        let command = Command {
            read_concern: Some(concern.doc()),
            read_preference: None,
            txn_number: None,
            ..*self.sender.caller.command
        };
        let caller = &Caller { command: &command, snapshot: time, ..*self.sender.caller };
        for ids in
            Vec::from_iter(batches(&Vec::from_iter(ids.iter().flat_map(Key::values)), IDS_BYTES_MAX, |id| {
                id.bytes.len() + 16
            }))
        {
            let find = raw! {
                "find" => command.subject, "filter" => raw! { "_id" => raw! { "$in" => ids.iter().collect::<List>() } },
                "projection" => collection.pattern.projection(), "batchSize" => ids.len() as i64 + 1, "readConcern" => &concern,
            };
            let find = command.derive(find).finish();
            let finds = Vec::from_iter(collection.chunks.owners().iter().map(|shard| (shard, find.clone())));
            let (mut stream, mut is_last) =
                (Stream::open(caller, &finds, MergeSpec::default(), false).await?, false);
            while !is_last {
                let batch;
                (batch, is_last) = stream.next(caller, None).await?;
                let batch = batch.into_doc();
                batch.doc().docs().for_each(|found| note(&mut owners, self.sender.plan, found));
            }
        }
        Ok(owners)
    }
}

/// A document without a valid key gets every owner, and so a search of its own.
fn note(owners: &mut Owners, plan: &WritePlan, found: Doc) {
    let own = owners.entry(Key::of(found.get("_id").unwrap_or(Value::NULL))).or_default();
    match place(&plan.collection, found) {
        Ok((_, shard)) => own.insert(shard),
        Err(_) => own.extend(plan.collection.chunks.owners().iter()),
    }
}

/// Whether the shard has run some of an earlier attempt at the command.
async fn has_history(backend: &Backend, command: &Command<'_>) -> Result<bool> {
    let session = |user: Option<Value>| raw! { "id" => command.session(), "uid" => user };
    let of_any_user = raw! { "$gt" => session(None), "$lt" => session(Some(Value::MAX_KEY)) };
    let filter = raw! { "_id" => of_any_user, "txnNum" => raw! { "$gte" => command.txn_number } };
    Ok(!backend
        .read("config", raw! { "find" => "transactions", "filter" => filter, "limit" => 1 })
        .await?
        .is_empty())
}
