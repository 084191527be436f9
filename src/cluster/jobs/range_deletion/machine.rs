//! When the ranges that a move left on a shard may be deleted, and when they are gone for good, without I/O.

use std::time::Duration;

use bson::oid::ObjectId;

use super::super::barriers::barrier;
use crate::cluster::fence::{Awaited, Barrier};
use crate::cluster::hooks;
use crate::core::error::Result;
use crate::core::routing::records::OrphanRangeRecord;
use crate::core::routing::{Change, Namespace, OrphanRange, Table};
use crate::core::wire::Timestamp;

const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// What a watch has seen of some ranges. Each of their writes until `time` is noted, or its range doubted.
pub struct Look {
    /// Each with what its record said when the watch began.
    pub ranges: Vec<(ObjectId, Timestamp)>,
    pub problems: Vec<Problem>,
    pub time: Timestamp,
}

/// Call [`RangeDeleter::next`] with `Done` first, and then with the outcome of each action that it gives.
pub struct RangeDeleter {
    pub namespace: Namespace,
    ids: Vec<ObjectId>,
    pause: Duration,
    state: State,
    /// A proxy whose lease was revoked could still land a write in the range, so it must be deleted again.
    is_quarantined: bool,
    batches: u64,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Pass(Barrier),
    /// Raise the copy token to this, so that the aborted mover can add nothing.
    Seal(i64),
    CheckQuarantine,
    /// Take a new fencing token, and start from the range's first key.
    Claim,
    Delete,
    Pause(Duration),
    Reach(hooks::Step),
    /// Commit [`RangeDeleter::finish`].
    Finish(Timestamp),
    /// Commit [`block`].
    Block(Vec<Problem>),
}

/// Why a range may hold more than a move left there.
#[derive(Debug, PartialEq)]
pub struct Problem {
    pub range: ObjectId,
    /// What the range's record said when the watch began.
    pub untouched: Timestamp,
    pub cause: String,
    /// The shard couldn't show all the writes to the range.
    pub is_blind: bool,
}

#[derive(Debug)]
pub enum Outcome {
    Done,
    /// Another range deletion on the shard should go first, and the barrier has not been passed.
    Yielded,
    Quarantined(bool),
    /// The range was empty at this time, which a majority has.
    Empty(Timestamp),
    /// Nothing was deleted.
    Blocked(Vec<Problem>),
}

/// Each state is named for the action that is under way.
#[derive(Clone, Copy)]
enum State {
    Starting,
    Fencing,
    Checking,
    BeforeClaim,
    BeforeDelete,
    Deleting,
    Resting,
}

impl RangeDeleter {
    /// Takes on this orphan range, and the others that the same migration commit or roll-back left on its
    /// shard.
    pub fn new(namespace: Namespace, id: ObjectId, pause: Duration, table: &Table) -> Self {
        let all = || {
            table
                .collection(&namespace)
                .into_iter()
                .flat_map(|own| &own.record.orphaned)
                .filter(|own| own.is_due())
        };
        let origin = |own: &OrphanRangeRecord| (own.shard, own.since, own.token);
        let first = all().find(|own| own.id == id).map(origin);
        let ids = all().filter(|own| Some(origin(own)) == first).map(|own| own.id).collect();
        RangeDeleter { namespace, ids, pause, state: State::Starting, is_quarantined: false, batches: 0 }
    }

    /// Gives `None` once one of the ranges is gone or blocked. It does so too after an error or a pass in
    /// quarantine: the ranges then stay filtered, and get another pass after the shard's other orphan ranges.
    pub fn next(&mut self, outcome: Result<Outcome>, table: &Table) -> Option<Action> {
        let first = &self.due_ranges(table)?[0].record;
        let (state, action) = match (self.state, outcome) {
            (State::Resting, _) | (_, Ok(Outcome::Yielded)) => return None,
            (_, Err(_)) => (State::Resting, Action::Pause(RETRY_PAUSE)),
            (_, Ok(Outcome::Blocked(problems))) => (State::Resting, Action::Block(problems)),
            (State::Starting, _) => match first.token {
                // The shard never owned these copies, so no request reads them.
                Some(token) => (State::BeforeClaim, Action::Seal(token + 1)),
                None => (
                    State::Fencing,
                    Action::Pass(barrier(table, first.since, &self.namespace, first.shard, Awaited::Any)),
                ),
            },
            (State::Fencing, _) => (State::Checking, Action::CheckQuarantine),
            (State::Checking, Ok(outcome)) => {
                self.is_quarantined = !matches!(outcome, Outcome::Quarantined(false));
                (State::BeforeClaim, Action::Reach(hooks::Step::Committed))
            }
            (State::BeforeClaim, _) => (State::BeforeDelete, Action::Claim),
            (State::BeforeDelete, _) => (State::Deleting, Action::Delete),
            (State::Deleting, Ok(Outcome::Empty(_))) if self.is_quarantined => {
                (State::Resting, Action::Pause(RETRY_PAUSE))
            }
            (State::Deleting, Ok(Outcome::Empty(time))) => (State::Starting, Action::Finish(time)),
            (State::Deleting, _) => {
                self.batches += 1;
                (
                    State::BeforeDelete,
                    if self.batches == 1 {
                        Action::Reach(hooks::Step::Deleting)
                    } else {
                        Action::Pause(self.pause)
                    },
                )
            }
        };
        self.state = state;
        Some(action)
    }

    /// `None` unless all of them are still to be deleted.
    pub fn due_ranges<'t>(&self, table: &'t Table) -> Option<Vec<&'t OrphanRange>> {
        let orphaned = table.collection(&self.namespace)?.orphaned.iter();
        let own =
            Vec::from_iter(orphaned.filter(|own| own.record.is_due() && self.ids.contains(&own.record.id)));
        (own.len() == self.ids.len() && !own.is_empty()).then_some(own)
    }

    pub fn is_before_aborted_copy(&self, table: &Table) -> bool {
        let all = || table.collection(&self.namespace).into_iter().flat_map(|own| &own.record.orphaned);
        let shard = all().find(|own| self.ids.contains(&own.id)).map(|own| own.shard);
        all().any(|other| Some(other.shard) == shard && other.token.is_some() && other.is_due())
    }

    pub fn finish(&self, time: Timestamp, change: &mut Change) -> Result<()> {
        if let Some(due_ranges) = self.due_ranges(change.table) {
            let mut record = change.table.sharded(&self.namespace)?.record.clone();
            record.orphaned.retain(|orphaned| !self.ids.contains(&orphaned.id));
            record.raise_min_cluster_time(due_ranges[0].record.shard, time);
            change.put_collection(record);
        }
        Ok(())
    }
}

impl Look {
    /// Makes a look that has seen nothing yet.
    pub fn of(watched: &[&OrphanRange]) -> Look {
        let ranges = watched.iter().map(|own| (own.record.id, own.record.untouched)).collect();
        Look { ranges, problems: Vec::new(), time: Timestamp { time: 0, increment: 0 } }
    }
}

impl Problem {
    /// The first cause stands, unless the shard has since lost sight of the range.
    pub fn block(&self, namespace: &Namespace, range: &mut OrphanRangeRecord) {
        if range.problem.is_none() || (self.is_blind && !range.doubted) {
            tracing::error!(%namespace, "stopped deleting a moved range: {}", self.cause);
            let causes = Vec::from_iter(range.problem.take().into_iter().chain([self.cause.clone()]));
            range.problem = Some(causes.join("; also, "));
        }
        range.doubted |= self.is_blind;
    }
}

pub fn block(change: &mut Change, namespace: &Namespace, problems: &[Problem]) -> Result<()> {
    edit(change, namespace, |orphaned| block_range(namespace, problems, orphaned))
}

/// Blocks the ranges with problems, and lets the oplog forget all that the look has seen.
pub fn record(change: &mut Change, namespace: &Namespace, look: &Look) -> Result<()> {
    edit(change, namespace, |orphaned| {
        block_range(namespace, &look.problems, orphaned);
        if look.ranges.contains(&(orphaned.id, orphaned.untouched)) {
            orphaned.untouched = orphaned.untouched.max(look.time);
        }
    })
}

/// A range whose record has moved on was judged by a later watch, and perhaps accepted by an operator.
fn block_range(namespace: &Namespace, problems: &[Problem], orphaned: &mut OrphanRangeRecord) {
    let seen = (orphaned.id, orphaned.untouched);
    problems
        .iter()
        .filter(|own| (own.range, own.untouched) == seen)
        .for_each(|own| own.block(namespace, orphaned));
}

/// Lets a blocked range deletion go on. It will save and delete the documents that have been noted.
pub fn resume(change: &mut Change, namespace: &Namespace, id: ObjectId) -> Result<()> {
    edit(change, namespace, |orphaned| {
        if orphaned.id == id {
            orphaned.problem = None;
        }
    })
}

/// Has the deletion of this range save each document that differs from its owner's.
pub fn doubt(change: &mut Change, namespace: &Namespace, id: ObjectId) -> Result<()> {
    edit(change, namespace, |orphaned| orphaned.doubted |= orphaned.id == id)
}

/// No request depends on what these edits change.
fn edit(change: &mut Change, namespace: &Namespace, edit: impl FnMut(&mut OrphanRangeRecord)) -> Result<()> {
    let mut record = change.table.sharded(namespace)?.record.clone();
    record.orphaned.iter_mut().for_each(edit);
    change.adjust_collection(record);
    Ok(())
}

impl Action {
    pub fn name(&self) -> &'static str {
        match self {
            Action::Pass(_) => "await readers",
            Action::Seal(_) => "seal",
            Action::CheckQuarantine => "check quarantine",
            Action::Claim => "claim",
            Action::Delete => "delete",
            Action::Pause(_) => "rest",
            Action::Reach(_) => "hook",
            Action::Finish(_) => "finish",
            Action::Block(_) => "block",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::routing::ShardId;
    use crate::core::routing::fixture::{MemoryCatalog, json};
    use crate::core::routing::records::Bounds;

    /// Gives the actions of a range deletion that takes one batch.
    fn range_deletion(token: Option<i64>, is_quarantined: bool) -> String {
        let (mut catalog, id) = (MemoryCatalog::new(), ObjectId::new());
        catalog.shard("db.c", r#"{"k": 1}"#, &[r#"{"k": 100}"#], |record| {
            let bounds = Bounds { min: json(r#"{"k": 0}"#), max: json(r#"{"k": 100}"#) };
            record.orphaned.push(OrphanRangeRecord {
                id,
                shard: ShardId(1),
                bounds,
                job: None,
                since: 2,
                token,
                documents: 1,
                untouched: Timestamp { time: 0, increment: 0 },
                problem: None,
                doubted: false,
                former: None,
                left: None,
            });
        });
        let mut deleter = RangeDeleter::new(Namespace::new("db", "c"), id, Duration::ZERO, &catalog.table);
        let (mut trace, mut outcome) = (Vec::new(), Outcome::Done);
        while let Some(action) = deleter.next(Ok(outcome), &catalog.table) {
            outcome = Outcome::Done;
            trace.push(match action {
                Action::Pass(barrier) => format!("await {:?} before {}", barrier.awaited, barrier.version),
                Action::CheckQuarantine => {
                    outcome = Outcome::Quarantined(is_quarantined);
                    continue;
                }
                Action::Delete if trace.iter().any(|done| done == "Delete") => {
                    outcome = Outcome::Empty(Timestamp { time: 1, increment: 1 });
                    "empty".to_owned()
                }
                Action::Finish(time) => {
                    catalog.commit(|change| deleter.finish(time, change).unwrap());
                    "finish".to_owned()
                }
                Action::Pause(_) | Action::Reach(_) => continue,
                other => format!("{other:?}"),
            });
        }
        trace.join(", ")
    }

    #[test]
    fn a_donor_waits_for_its_readers() {
        assert_eq!(range_deletion(None, false), "await Any before 2, Claim, Delete, empty, finish");
    }

    #[test]
    fn a_quarantined_range_stays_on_record() {
        assert_eq!(range_deletion(None, true), "await Any before 2, Claim, Delete, empty");
    }

    #[test]
    fn an_aborted_copy_is_sealed_first() {
        assert_eq!(range_deletion(Some(7), false), "Seal(8), Claim, Delete, empty, finish");
    }
}
