//! What each step of a move changes in the catalog.

use bson::Uuid;
use bson::oid::ObjectId;

use crate::catalog::{Change, MoveSpec, Passage};
use crate::error::{Code, Error, Result};
use crate::routing::records::{ForeignRecord, HoldRecord, HomeRecord};
use crate::routing::{Chunk, Collection, Namespace, ShardId, Table};
use crate::wire::{DocBuf, Timestamp};

#[derive(Clone, Debug)]
pub struct Move {
    pub job: ObjectId,
    pub namespace: Namespace,
    pub spec: MoveSpec,
    /// It is one step of a larger job, which its end doesn't end.
    pub is_part: bool,
}

#[derive(Debug)]
pub enum Step {
    /// Unsettles the collection, and records the range as foreign on the recipient.
    Announce {
        uuid: Uuid,
        /// When the recipient had nothing in the range.
        time: Timestamp,
    },
    Hold {
        insists: bool,
    },
    /// Changes the owner, makes the donor's copy a leftover, and finishes the job.
    Flip {
        from: ShardId,
        documents: i64,
        floor: Timestamp,
        /// The time of the donor's last marker.
        marked: Timestamp,
        sessions: Vec<(Uuid, i64)>,
        reply: DocBuf,
    },
    /// Makes the recipient's copy a leftover. With a reply the job ends; without, it starts again.
    RollBack {
        reply: Option<DocBuf>,
    },
}

impl Move {
    /// The chunk, if it is still as the client saw it.
    pub fn chunk<'t>(&self, table: &'t Table) -> Result<(&'t Collection, &'t Chunk)> {
        let collection = table.sharded(&self.namespace)?;
        let range = self
            .spec
            .bounds
            .range(&collection.pattern)
            .ok()
            .filter(|_| collection.record.uuid == self.spec.uuid);
        let chunk = range.and_then(|range| collection.chunks.with_range(&range)).ok_or_else(|| {
            Error::new(
                Code::CONFLICTING_OPERATION,
                "the chunk was split or dropped before its move began; ask for the move again",
            )
        })?;
        Ok((collection, chunk))
    }

    /// An operator may forbid it at any time before the flip.
    pub fn check_allowed(&self, table: &Table) -> Result<()> {
        check_may_move(table.sharded(&self.namespace)?)?;
        table.check_open(self.spec.to)
    }

    /// The record of what this move is copying in.
    pub fn incoming<'t>(&self, table: &'t Table) -> Option<&'t ForeignRecord> {
        table.collection(&self.namespace)?.record.foreign.iter().find(|foreign| foreign.job == Some(self.job))
    }

    pub fn is_holding(&self, table: &Table) -> bool {
        table.holds.iter().any(|hold| hold.record.job == self.job)
    }

    pub fn apply(&self, step: Step, change: &mut Change) -> Result<()> {
        let MoveSpec { bounds, to, .. } = self.spec.clone();
        let foreign = |shard, since, untouched| ForeignRecord {
            id: ObjectId::new(),
            shard,
            bounds: bounds.clone(),
            job: None,
            since,
            token: None,
            documents: 0,
            untouched,
            problem: None,
        };
        match step {
            Step::Announce { uuid, time } => {
                self.check_allowed(change.table)?;
                let mut record = self.chunk(change.table)?.0.record.clone();
                if !record.homes.iter().any(|home| home.shard == to) {
                    record.homes.push(HomeRecord { shard: to, uuid, floor: None });
                }
                record.unsettled = true;
                // Versions rise across leaders, and by at least two between copies onto one shard.
                record.foreign.push(ForeignRecord {
                    job: Some(self.job),
                    token: Some(change.version),
                    ..foreign(to, change.version, time)
                });
                change.put_collection(record);
                change.start(self.job);
            }
            Step::Hold { insists } => {
                change.put_hold(HoldRecord {
                    job: self.job,
                    scope: self.namespace.clone(),
                    range: Some(bounds),
                    insists,
                });
            }
            Step::Flip { from, documents, floor, marked, sessions, reply } => {
                if !self.is_holding(change.table) {
                    return Err(Error::internal("a range that isn't on hold can't flip"));
                }
                self.check_allowed(change.table)?;
                let (collection, chunk) = self.chunk(change.table)?;
                let mut record = collection.record.clone();
                record.foreign.retain(|foreign| foreign.job != Some(self.job));
                record.foreign.push(ForeignRecord { documents, ..foreign(from, change.version, marked) });
                record.raise_floor(to, floor);
                change.put_chunk(&record, chunk.id, bounds, to, chunk.marks);
                change.put_juncture(&self.namespace, vec![(from, marked), (to, floor)], Passage::Data {});
                change.put_retries(record.uuid, from, &sessions);
                change.put_collection(record);
                self.log(change, from, raw! { "note" => "success", "documents" => documents });
                self.end(change, Some(reply));
            }
            Step::RollBack { reply } => self.roll_back(change, reply),
        }
        Ok(())
    }

    fn roll_back(&self, change: &mut Change, reply: Option<DocBuf>) {
        abandon_copies(change, self.job);
        let cause = reply.as_ref().and_then(|reply| reply.doc().get("errmsg"));
        if let (Ok((_, chunk)), Some(cause)) = (self.chunk(change.table), cause) {
            self.log(change, chunk.shard, raw! { "note" => "aborted", "errmsg" => cause });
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

    fn log(&self, change: &mut Change, from: ShardId, outcome: DocBuf) {
        let (from, to) = (change.table.shard_name(from), change.table.shard_name(self.spec.to));
        let details = raw! { "min" => &self.spec.bounds.min, "max" => &self.spec.bounds.max, "from" => from, "to" => to, "reason" => &self.spec.reason };
        change.log(
            "moveChunk.from",
            self.namespace.as_str(),
            details.doc().without(&[]).extend(outcome.doc()).finish(),
        );
    }
}

/// Makes a leftover of what a job was copying in.
pub fn abandon_copies(change: &mut Change, job: ObjectId) {
    let is_own = |foreign: &ForeignRecord| foreign.job == Some(job);
    for collection in change.table.collections().filter(|own| own.record.foreign.iter().any(is_own)) {
        let mut record = collection.record.clone();
        for foreign in record.foreign.iter_mut().filter(|foreign| is_own(foreign)) {
            (foreign.job, foreign.since) = (None, change.version);
        }
        change.put_collection(record);
    }
}

pub fn check_may_move(collection: &Collection) -> Result<()> {
    if collection.record.may_move() {
        return Ok(());
    }
    let cause =
        format!("moves of {} are disabled; allow them with sh.enableMigrations", collection.namespace());
    Err(Error::new(Code::CONFLICTING_OPERATION, cause))
}
