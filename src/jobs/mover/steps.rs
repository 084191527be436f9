//! What each step of a move changes in the catalog.

use bson::Uuid;
use bson::oid::ObjectId;

use crate::catalog::{Change, MoveSpec};
use crate::error::{Code, Error, Result};
use crate::routing::records::{ForeignRecord, HoldRecord, HomeRecord};
use crate::routing::{Chunk, Collection, Namespace, ShardId, Table};
use crate::wire::{DocBuf, Timestamp};

#[derive(Clone, Debug)]
pub struct Move {
    pub job: ObjectId,
    pub namespace: Namespace,
    pub spec: MoveSpec,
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
    Release,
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
            Step::Release => change.release(self.job),
            Step::Flip { from, documents, floor, marked, sessions, reply } => {
                if !self.is_holding(change.table) {
                    return Err(Error::internal("a range that isn't on hold can't flip"));
                }
                let (collection, chunk) = self.chunk(change.table)?;
                let mut record = collection.record.clone();
                record.foreign.retain(|foreign| foreign.job != Some(self.job));
                record.foreign.push(ForeignRecord { documents, ..foreign(from, change.version, marked) });
                record.raise_floor(to, floor);
                change.put_chunk(&record, chunk.id, bounds, to);
                change.put_retries(record.uuid, from, &sessions);
                change.put_collection(record);
                self.log(change, from, raw! { "note" => "success", "documents" => documents });
                change.finish(self.job, reply);
            }
            Step::RollBack { reply } => self.roll_back(change, reply),
        }
        Ok(())
    }

    fn roll_back(&self, change: &mut Change, reply: Option<DocBuf>) {
        if let Some(collection) =
            change.table.collection(&self.namespace).filter(|_| self.incoming(change.table).is_some())
        {
            let mut record = collection.record.clone();
            for foreign in record.foreign.iter_mut().filter(|foreign| foreign.job == Some(self.job)) {
                (foreign.job, foreign.since) = (None, change.version);
            }
            change.put_collection(record);
        }
        let Some(reply) = reply else { return change.requeue(self.job) };
        if let (Ok((_, chunk)), Some(cause)) = (self.chunk(change.table), reply.doc().get("errmsg")) {
            self.log(change, chunk.shard, raw! { "note" => "aborted", "errmsg" => cause });
        }
        change.finish(self.job, reply);
    }

    fn log(&self, change: &mut Change, from: ShardId, outcome: DocBuf) {
        let (from, to) = (change.table.shard_name(from), change.table.shard_name(self.spec.to));
        let details = raw! { "min" => &self.spec.bounds.min, "max" => &self.spec.bounds.max, "from" => from, "to" => to };
        change.log(
            "moveChunk.from",
            self.namespace.as_str(),
            details.doc().without(&[]).extend(outcome.doc()).finish(),
        );
    }
}
