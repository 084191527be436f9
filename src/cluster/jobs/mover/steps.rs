//! What each step of a move changes in the catalog.

use bson::Uuid;
use bson::oid::ObjectId;

use super::super::copy::work::Conclusion;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::records::{
    Bounds, CollectionRecord, CriticalSectionRecord, Incomplete, OrphanRangeRecord, ShardCopyRecord,
};
use crate::core::routing::{
    Change, Chunk, Collection, Namespace, OrderingEvent, OrphanRange, ShardId, Table,
};
use crate::core::task::MoveSpec;
use crate::core::wire::{DocBuf, Timestamp};

#[derive(Clone, Debug)]
pub struct Move {
    pub job: ObjectId,
    pub namespace: Namespace,
    pub spec: MoveSpec,
    /// It is one step of a larger job, which its end doesn't end.
    pub is_part: bool,
}

#[derive(Debug)]
pub enum MoveStep {
    /// Notes that the collection may have orphans, and records each range as orphaned on its recipient. For
    /// each member and recipient it has the collection's UUID there, and when that shard had nothing in its ranges.
    Announce(Vec<(ShardId, Uuid, Timestamp)>),
    /// Ends the critical section, and draws a new fencing token under which the copy goes on.
    Resume,
    EnterCriticalSection {
        insists: bool,
    },
    /// Changes the owners, makes the donor's ranges due for deletion, and finishes the job.
    CommitMigration {
        from: ShardId,
        conclusion: Conclusion,
        reply: DocBuf,
    },
    /// Makes the recipients' ranges due for deletion. With a reply the job ends; without, it starts again.
    RollBack {
        reply: Option<DocBuf>,
    },
}

impl Move {
    /// Each chunk with its recipient, if they still make up the ranges, and are on one shard.
    pub fn chunks<'t>(&self, table: &'t Table) -> Result<(&'t Collection, Vec<(&'t Chunk, ShardId)>)> {
        let (collection, mut chunks) = (table.sharded(&self.namespace)?, Vec::new());
        let changed = || {
            let cause = "the chunk was merged, divided among shards or dropped before its move began";
            Error::new(Code::CONFLICTING_OPERATION, format!("{cause}; ask for the move again"))
        };
        for (bounds, to) in self.spec.ranges() {
            let range = bounds.range(&collection.pattern).map_err(|_| changed())?;
            let run = Vec::from_iter(collection.chunks.within(&range));
            match (run.first(), run.last()) {
                (Some(first), Some(last)) if first.range.min == range.min && last.range.max == range.max => {}
                _ => return Err(changed()),
            }
            chunks.extend(run.into_iter().map(|chunk| (chunk, to)));
        }
        let is_whole = collection.record.uuid == self.spec.uuid
            && chunks.iter().all(|(chunk, _)| chunk.shard == chunks[0].0.shard);
        if is_whole { Ok((collection, chunks)) } else { Err(changed()) }
    }

    /// This move, and the same for each co-located collection. Once it is announced, they are those that it has
    /// announced, since only their documents are copied.
    pub fn members(&self, table: &Table) -> Vec<Move> {
        let mut others = match table.collection(&self.namespace) {
            Some(own) if self.is_part || own.record.colocation.is_none() => Vec::new(),
            Some(own) if self.incoming(table).is_empty() => table.group(own),
            _ => {
                let is_announced =
                    |own: &&Collection| own.orphaned.iter().any(|range| range.record.job == Some(self.job));
                table.eventful().map(|own| &**own).filter(is_announced).collect()
            }
        };
        others.retain(|own| *own.namespace() != self.namespace);
        others.sort_by_key(|own| own.namespace());
        let of = |member: &Collection| Move {
            namespace: member.namespace().clone(),
            spec: self.spec.of_member(member),
            ..*self
        };
        [self.clone()].into_iter().chain(others.into_iter().map(of)).collect()
    }

    pub fn donor(&self, table: &Table) -> Result<ShardId> {
        Ok(self.chunks(table)?.1[0].0.shard)
    }

    /// An operator may forbid the move at any time before the migration commit.
    pub fn check_allowed(&self, table: &Table) -> Result<()> {
        self.members(table).iter().try_for_each(|own| check_may_move(table.sharded(&own.namespace)?))?;
        self.spec.ranges().try_for_each(|(_, to)| table.check_open(to))
    }

    /// What this job is copying into the collection, in the order of its ranges.
    pub fn incoming<'t>(&self, table: &'t Table) -> Vec<&'t OrphanRange> {
        let orphaned = table.collection(&self.namespace).into_iter().flat_map(|own| &own.orphaned);
        orphaned.filter(|orphaned| orphaned.record.job == Some(self.job)).collect()
    }

    /// Whether an earlier attempt has announced just these ranges.
    pub fn is_announced(&self, table: &Table) -> bool {
        let incoming = self.incoming(table);
        incoming.iter().map(|own| (&own.record.bounds, own.record.shard)).eq(self.spec.ranges())
    }

    pub fn is_in_critical_section(&self, table: &Table) -> bool {
        table.critical_sections.iter().any(|section| section.record.job == self.job)
    }

    pub fn apply(&self, step: MoveStep, change: &mut Change) -> Result<()> {
        let members = self.members(change.table);
        match step {
            MoveStep::Announce(prepared) => {
                self.check_allowed(change.table)?;
                let count = self.spec.recipients().len();
                if prepared.len() != members.len() * count {
                    let cause = "a collection has joined or left the group since this move was prepared";
                    return Err(Error::new(
                        Code::CONFLICTING_OPERATION,
                        format!("{cause}; ask for the move again"),
                    ));
                }
                members
                    .iter()
                    .zip(prepared.chunks(count))
                    .try_for_each(|(own, prepared)| own.announce(change, prepared))?;
                change.start(self.job);
            }
            MoveStep::Resume => {
                for member in &members {
                    let mut record = change.table.sharded(&member.namespace)?.record.clone();
                    for orphaned in
                        record.orphaned.iter_mut().filter(|orphaned| orphaned.job == Some(self.job))
                    {
                        orphaned.token = Some(change.version);
                    }
                    change.adjust_collection(record);
                }
                change.release(self.job);
            }
            MoveStep::EnterCriticalSection { insists } => {
                for member in &members {
                    for (bounds, _) in member.spec.ranges() {
                        let (scope, range) = (member.namespace.clone(), Some(bounds.clone()));
                        change.put_critical_section(CriticalSectionRecord {
                            job: self.job,
                            scope,
                            range,
                            insists,
                        });
                    }
                }
            }
            MoveStep::CommitMigration { from, conclusion, reply } => {
                if !self.is_in_critical_section(change.table) {
                    return Err(Error::internal("a range outside a critical section can't change its owner"));
                }
                self.check_allowed(change.table)?;
                members.iter().try_for_each(|own| own.commit_migration(change, from, &conclusion))?;
                self.end(change, Some(reply));
            }
            MoveStep::RollBack { reply } => self.roll_back(change, reply),
        }
        Ok(())
    }

    fn announce(&self, change: &mut Change, recipients: &[(ShardId, Uuid, Timestamp)]) -> Result<()> {
        let mut record =
            CollectionRecord { may_have_orphans: true, ..self.chunks(change.table)?.0.record.clone() };
        for (bounds, to) in self.spec.ranges() {
            let prepared = recipients.iter().find(|(shard, ..)| *shard == to);
            let &(_, uuid, time) = prepared.ok_or_else(|| Error::internal("a recipient isn't prepared"))?;
            if !record.shard_copies.iter().any(|shard_copy| shard_copy.shard == to) {
                record.shard_copies.push(ShardCopyRecord { shard: to, uuid, min_cluster_time: None });
            }
            // Versions rise across leaders, and by at least two between copies onto one shard.
            record.orphaned.push(OrphanRangeRecord {
                job: Some(self.job),
                token: Some(change.version),
                ..orphan_range(bounds, to, change.version, time)
            });
        }
        change.put_collection(record);
        Ok(())
    }

    fn commit_migration(&self, change: &mut Change, from: ShardId, conclusion: &Conclusion) -> Result<()> {
        let (Conclusion { documents, min_cluster_times, sessions, .. }, marked, table) =
            (conclusion, conclusion.marked, change.table);
        let (collection, chunks) = self.chunks(table)?;
        let mut record = collection.record.clone();
        for (chunk, to) in chunks {
            change.put_chunk(&record, chunk.id, collection.bounds(&chunk.range), to, chunk.marks);
        }
        record.orphaned.retain(|orphaned| orphaned.job != Some(self.job));
        for OrphanRange { record: copy, range } in self.incoming(table) {
            let documents = documents.get(&copy.id).copied().unwrap_or(0);
            record.orphaned.push(OrphanRangeRecord {
                documents,
                left: Some(marked),
                ..orphan_range(&copy.bounds, from, change.version, marked)
            });
            let chunks = collection.chunks.within(range).count() as i64;
            let outcome = raw! { "note" => "success", "documents" => documents, "chunks" => chunks };
            self.log(change, (&copy.bounds, from, copy.shard), outcome);
        }
        min_cluster_times.iter().for_each(|&(to, time)| record.raise_min_cluster_time(to, time));
        change.put_ordering_point(
            &self.namespace,
            [(from, marked)].into_iter().chain(min_cluster_times.iter().copied()).collect(),
            OrderingEvent::Data {},
        );
        change.put_retries(record.uuid, from, sessions);
        change.put_collection(record);
        Ok(())
    }

    fn roll_back(&self, change: &mut Change, reply: Option<DocBuf>) {
        abandon_copies(change, self.job);
        let cause = reply.as_ref().and_then(|reply| reply.doc().get("errmsg"));
        if let (Ok(from), Some(cause)) = (self.donor(change.table), cause) {
            let outcome = raw! { "note" => "aborted", "errmsg" => cause };
            self.log(change, (&self.spec.bounds, from, self.spec.to), outcome);
        }
        self.end(change, reply);
    }

    fn end(&self, change: &mut Change, reply: Option<DocBuf>) {
        match reply {
            _ if self.is_part => change.release(self.job),
            Some(reply) => change.finish(self.job, reply),
            None => change.requeue(self.job),
        }
    }

    fn log(&self, change: &mut Change, (bounds, from, to): (&Bounds, ShardId, ShardId), outcome: DocBuf) {
        let (from, to) = (change.table.shard_name(from), change.table.shard_name(to));
        let details = raw! { "min" => &bounds.min, "max" => &bounds.max, "from" => from, "to" => to, "reason" => &self.spec.reason };
        change.log(
            "moveChunk.from",
            self.namespace.as_str(),
            details.doc().without(&[]).extend(outcome.doc()).finish(),
        );
    }
}

fn orphan_range(bounds: &Bounds, shard: ShardId, since: i64, untouched: Timestamp) -> OrphanRangeRecord {
    let (id, bounds) = (ObjectId::new(), bounds.clone());
    OrphanRangeRecord {
        id,
        shard,
        bounds,
        job: None,
        since,
        token: None,
        documents: 0,
        untouched,
        problem: None,
        doubted: false,
        former: None,
        left: None,
    }
}

/// Makes the ranges that a job was copying in due for deletion.
pub fn abandon_copies(change: &mut Change, job: ObjectId) {
    let is_own = |orphaned: &OrphanRangeRecord| orphaned.job == Some(job);
    for collection in change.table.collections().filter(|own| own.record.orphaned.iter().any(is_own)) {
        let mut record = collection.record.clone();
        for orphaned in record.orphaned.iter_mut().filter(|orphaned| is_own(orphaned)) {
            (orphaned.job, orphaned.since) = (None, change.version);
        }
        change.put_collection(record);
    }
}

pub fn check_may_move(collection: &Collection) -> Result<()> {
    if let Some(Incomplete::ReplacedOn(_)) = collection.record.incomplete {
        let cause =
            format!("{} was dropped or replaced on a shard, around the proxy", collection.namespace());
        return Err(Error::new(
            Code::CONFLICTING_OPERATION,
            format!("{cause}; `shardgate doctor` gives the cure"),
        ));
    }
    if collection.record.restored {
        let cause = format!("{} may have misplaced documents since a restore", collection.namespace());
        let cure = "run `shardgate check --repair`, and settle the conflicts that it lists";
        return Err(Error::new(
            Code::CONFLICTING_OPERATION,
            format!("{cause}, so it stays as it is; {cure}"),
        ));
    }
    if collection.record.may_move() {
        return Ok(());
    }
    let cause =
        format!("moves of {} are disabled; allow them with sh.enableMigrations", collection.namespace());
    Err(Error::new(Code::CONFLICTING_OPERATION, cause))
}
