//! When a leftover range may be deleted, and when it is gone for good, without I/O.

use std::time::Duration;

use bson::oid::ObjectId;

use super::super::hooks;
use super::super::leader::barrier;
use crate::catalog::Change;
use crate::error::Result;
use crate::fence::{Awaited, Barrier};
use crate::routing::records::ForeignRecord;
use crate::routing::{Namespace, Table};
use crate::wire::Timestamp;

const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Call [`Sweeper::next`] with `Done` first, and then with the outcome of each action that it gives.
pub struct Sweeper {
    pub namespace: Namespace,
    pub id: ObjectId,
    pause: Duration,
    state: State,
    /// A struck proxy could still land a write in the range, so it must be swept again.
    is_quarantined: bool,
    batches: u64,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Pass(Barrier),
    /// Raise the copy token to this, so that the aborted mover can add nothing.
    Seal(i64),
    CheckQuarantine,
    /// Take a new sweep token, and start from the range's first key.
    Claim,
    Delete,
    Pause(Duration),
    Reach(hooks::Step),
    /// Commit [`Sweeper::finish`].
    Finish(Timestamp),
    /// Commit [`Sweeper::block`].
    Block(String),
}

#[derive(Debug)]
pub enum Outcome {
    Done,
    Quarantined(bool),
    /// The range was empty at this time, which a majority has.
    Empty(Timestamp),
    /// The range may hold more than a move left there, and nothing was deleted.
    Blocked(String),
}

/// Named for the action that is under way.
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

impl Sweeper {
    pub fn new(namespace: Namespace, id: ObjectId, pause: Duration) -> Self {
        Sweeper { namespace, id, pause, state: State::Starting, is_quarantined: false, batches: 0 }
    }

    /// `None` once the catalog no longer has the leftover, or after an error or a quarantined pass:
    /// the range stays filtered, and gets another sweep after the shard's other leftovers.
    pub fn next(&mut self, outcome: Result<Outcome>, table: &Table) -> Option<Action> {
        let leftover = self.leftover(table)?;
        let (state, action) = match (self.state, outcome) {
            (State::Resting, _) => return None,
            (_, Err(_)) => (State::Resting, Action::Pause(RETRY_PAUSE)),
            (_, Ok(Outcome::Blocked(problem))) => (State::Resting, Action::Block(problem)),
            (State::Starting, _) => match leftover.token {
                // The shard never owned these copies, so no request reads them.
                Some(token) => (State::BeforeClaim, Action::Seal(token + 1)),
                None => (
                    State::Fencing,
                    Action::Pass(barrier(
                        table,
                        leftover.since,
                        &self.namespace,
                        leftover.shard,
                        Awaited::Any,
                    )),
                ),
            },
            (State::Fencing, _) => (State::Checking, Action::CheckQuarantine),
            (State::Checking, Ok(outcome)) => {
                self.is_quarantined = !matches!(outcome, Outcome::Quarantined(false));
                (State::BeforeClaim, Action::Reach(hooks::Step::Flipped))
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

    pub fn leftover<'t>(&self, table: &'t Table) -> Option<&'t ForeignRecord> {
        table
            .collection(&self.namespace)?
            .record
            .foreign
            .iter()
            .find(|foreign| foreign.id == self.id && foreign.job.is_none() && foreign.problem.is_none())
    }

    pub fn block(&self, problem: String, change: &mut Change) -> Result<()> {
        block(change, &self.namespace, self.id, problem)
    }

    pub fn finish(&self, time: Timestamp, change: &mut Change) -> Result<()> {
        if let Some(leftover) = self.leftover(change.table) {
            let mut record = change.table.sharded(&self.namespace)?.record.clone();
            record.foreign.retain(|foreign| foreign.id != self.id);
            record.raise_floor(leftover.shard, time);
            change.put_collection(record);
        }
        Ok(())
    }
}

pub fn block(change: &mut Change, namespace: &Namespace, id: ObjectId, problem: String) -> Result<()> {
    edit(change, namespace, id, |leftover| leftover.problem = Some(problem))
}

/// Lets a blocked sweep go on. It will delete what was written until `accepted`.
pub fn resume(change: &mut Change, namespace: &Namespace, id: ObjectId, accepted: Timestamp) -> Result<()> {
    edit(change, namespace, id, |leftover| (leftover.problem, leftover.untouched) = (None, accepted))
}

fn edit(
    change: &mut Change,
    namespace: &Namespace,
    id: ObjectId,
    edit: impl FnOnce(&mut ForeignRecord),
) -> Result<()> {
    let mut record = change.table.sharded(namespace)?.record.clone();
    if let Some(leftover) = record.foreign.iter_mut().find(|foreign| foreign.id == id) {
        edit(leftover);
        change.put_collection(record);
    }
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
    use crate::routing::ShardId;
    use crate::routing::fixture::{MemoryCatalog, json};
    use crate::routing::records::Bounds;

    /// The actions of a sweep of one batch.
    fn sweep(token: Option<i64>, is_quarantined: bool) -> String {
        let (mut catalog, id) = (MemoryCatalog::new(), ObjectId::new());
        catalog.shard("db.c", r#"{"k": 1}"#, &[r#"{"k": 100}"#], |record| {
            let bounds = Bounds { min: json(r#"{"k": 0}"#), max: json(r#"{"k": 100}"#) };
            record.foreign.push(ForeignRecord {
                id,
                shard: ShardId(1),
                bounds,
                job: None,
                since: 2,
                token,
                documents: 1,
                untouched: Timestamp { time: 0, increment: 0 },
                problem: None,
            });
        });
        let mut sweeper = Sweeper::new(Namespace::new("db", "c"), id, Duration::ZERO);
        let (mut trace, mut outcome) = (Vec::new(), Outcome::Done);
        while let Some(action) = sweeper.next(Ok(outcome), &catalog.table) {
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
                    catalog.commit(|change| sweeper.finish(time, change).unwrap());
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
        assert_eq!(sweep(None, false), "await Any before 2, Claim, Delete, empty, finish");
    }

    #[test]
    fn a_quarantined_range_stays_on_record() {
        assert_eq!(sweep(None, true), "await Any before 2, Claim, Delete, empty");
    }

    #[test]
    fn an_aborted_copy_is_sealed_first() {
        assert_eq!(sweep(Some(7), false), "Seal(8), Claim, Delete, empty, finish");
    }
}
