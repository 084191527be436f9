//! The mover's decisions, without I/O or a clock.

use std::collections::BTreeSet;
use std::time::Duration;

use bson::Uuid;
use bson::oid::ObjectId;

use super::super::collections::naming;
use super::super::hooks;
use super::super::leader::barrier;
use super::steps::{Move, Step};
use super::verification::Verification;
use crate::clock::Moment;
use crate::error::{Code, Error, Result};
use crate::fence::{Awaited, Barrier};
use crate::routing::{ShardId, Table};
use crate::wire::{Timestamp, ValueBuf};

/// Copies that a failover or a lost connection may spoil before the move gives up.
const ATTEMPTS_MAX: u32 = 4;
const HOLDS_MAX: u32 = 30;
/// After this many holds have run out waiting for clients, their transactions are aborted.
const PATIENT_DRAINS: u32 = 3;
/// A round with no more changes than this is as close as a round gets.
const CLOSE_ENOUGH: usize = 200;
const COLLISIONS_MAX: u32 = 5;
const DIRTY_MAX: usize = 5_000_000;
const BATCH_IDS_MAX: usize = 1000;
const BATCH_ID_BYTES_MAX: usize = 1024 * 1024;

/// Call [`Mover::next`] with `Done` first, and then with the outcome of each action that it gives.
pub struct Mover {
    order: Move,
    hold_limit: Duration,
    verifies: bool,
    is_cancelled: bool,
    began: Moment,
    attempts: u32,
    state: State,
    attempt: Attempt,
}

#[derive(Debug)]
pub enum Action {
    Commit(Step),
    Pass(Vec<Barrier>),
    /// A wait that may be long, and before which nothing was copied.
    PassOrMakeWay(Vec<Barrier>),
    /// Wait for a table newer than this version.
    AwaitRouting(i64),
    Pause(Duration),
    Reach(hooks::Step),
    /// Give the recipient the collection, and check that it has nothing in the range.
    Prepare {
        from: ShardId,
    },
    /// Take the token, note the donor's time, and open the scan.
    Begin {
        from: ShardId,
        range: ObjectId,
        token: i64,
    },
    Transfer(Work),
}

#[derive(Debug, PartialEq)]
pub enum Work {
    /// The next batch of the scan.
    Copy,
    /// Write a marker on the donor.
    Mark,
    /// The next batch of the donor's changes.
    ReadChanges,
    /// Replace the recipient's copies of these `_id`s by the donor's present documents.
    Sync(Vec<ValueBuf>),
    /// Only delete those copies.
    Evict(Vec<ValueBuf>),
    /// Compare the next batch of the range on both shards. The last one gives `Differing`.
    Verify,
    /// Compare these `_id`s again.
    Recheck(Vec<ValueBuf>),
    /// Read what the flip must record.
    Conclude,
}

#[derive(Debug)]
pub enum Outcome {
    Done,
    /// Other work on the collection is waiting.
    Interrupted,
    Prepared {
        uuid: Uuid,
        time: Timestamp,
    },
    /// `dirty` are the `_id`s that collided in a unique index, and so weren't copied.
    Copied {
        dirty: Vec<ValueBuf>,
        is_last: bool,
    },
    Changed {
        dirty: Vec<ValueBuf>,
        has_marker: bool,
    },
    Collided(Error),
    Differing(Vec<ValueBuf>),
    Concluded {
        documents: i64,
        floor: Timestamp,
        marked: Timestamp,
        sessions: Vec<(Uuid, i64)>,
    },
}

/// Named for the action that is under way.
#[derive(Debug)]
enum State {
    Starting,
    Preparing,
    Announcing,
    Fencing,
    Beginning,
    Copying,
    /// Any action after which a round of catching up starts.
    BeforeRound,
    Marking,
    Reading,
    Syncing(Vec<ValueBuf>),
    Evicting,
    Verifying,
    /// The pause before a hold in mid-round, with what comes after that hold.
    Easing(Box<(State, Action)>),
    Braking(Box<(State, Action)>),
    Holding,
    Draining,
    Concluding,
    BeforeFlip(Step),
    RollingBack,
    Ending,
}

/// What one try at the copy has come to.
#[derive(Default)]
struct Attempt {
    from: Option<ShardId>,
    /// The `_id`s whose copy on the recipient may differ from the donor's document.
    dirty: BTreeSet<ValueBuf>,
    /// Dirty ones whose stale copy is yet to be deleted, after a collision.
    to_evict: BTreeSet<ValueBuf>,
    has_collided: bool,
    collisions: u32,
    round_began: Moment,
    round_size: usize,
    last_round: Option<Duration>,
    verification: Verification,
    holds: u32,
    overrun_drains: u32,
    held_since: Option<Moment>,
    /// Whether this round began with a barrier under the present hold, and so leaves nothing to copy.
    is_final_round: bool,
}

impl Mover {
    pub fn new(order: Move, hold_limit: Duration, verifies: bool, now: Moment) -> Self {
        Mover {
            order,
            hold_limit,
            verifies,
            is_cancelled: false,
            began: now,
            attempts: 0,
            state: State::Starting,
            attempt: Attempt::default(),
        }
    }

    /// `None` once the job has ended, or has gone back into the queue.
    pub fn next(&mut self, outcome: Result<Outcome>, table: &Table, now: Moment) -> Option<Action> {
        let state = std::mem::replace(&mut self.state, State::Ending);
        if matches!((&state, &outcome), (State::Ending, Ok(_))) {
            return None;
        }
        if self.is_cancelled {
            let reply =
                Error::new(Code::INTERRUPTED, "the move was cancelled, and the chunk stays where it was");
            return Some(Action::Commit(Step::RollBack { reply: Some(reply.to_reply()) }));
        }
        let (state, action) = outcome
            .and_then(|outcome| self.advance(state, outcome, table, now))
            .map(|next| self.brake(next))
            .unwrap_or_else(|error| self.fail(&error));
        self.state = state;
        Some(action)
    }

    /// The next action ends the move, unless the last one did.
    pub fn cancel(&mut self) {
        self.is_cancelled = true;
    }

    /// When the driver must commit [`Step::Release`] if this action is still under way.
    pub fn release_at(&self, action: &Action) -> Option<Moment> {
        let since =
            self.attempt.held_since.filter(|_| !matches!(action, Action::Commit(_) | Action::Reach(_)))?;
        Some(since + self.hold_limit)
    }

    fn advance(
        &mut self,
        state: State,
        outcome: Outcome,
        table: &Table,
        now: Moment,
    ) -> Result<(State, Action)> {
        if !self.order.is_holding(table) {
            self.attempt.held_since = None;
        }
        Ok(match (state, outcome) {
            (_, Outcome::Interrupted) => (State::Ending, Action::Commit(Step::RollBack { reply: None })),
            (State::Starting, _) => self.start(table)?,
            (State::RollingBack, _) => {
                (State::Starting, Action::Pause(Duration::from_millis(500) * self.attempts))
            }
            (State::Preparing, Outcome::Prepared { uuid, time }) => {
                (State::Announcing, Action::Commit(Step::Announce { uuid, time }))
            }
            (State::Announcing, _) => {
                // The donor's barrier strikes dead proxies now, rather than while the range is on hold.
                let barriers =
                    vec![self.barrier(table, self.order.spec.to, Awaited::Unfiltered), self.drain(table)?];
                (State::Fencing, Action::PassOrMakeWay(barriers))
            }
            (State::Fencing, _) => {
                let incoming =
                    self.order.incoming(table).ok_or_else(|| Error::internal("the move isn't announced"))?;
                (
                    State::Beginning,
                    Action::Begin { from: self.donor()?, range: incoming.id, token: incoming.since },
                )
            }
            (State::Beginning, _) => (State::Copying, Action::Transfer(Work::Copy)),
            (State::Copying, Outcome::Copied { dirty, is_last }) => {
                self.soil(dirty)?;
                if is_last {
                    (State::BeforeRound, Action::Reach(hooks::Step::Copied))
                } else {
                    (State::Copying, Action::Transfer(Work::Copy))
                }
            }
            (State::BeforeRound, _) => self.begin_round(now),
            (State::Draining, _) => {
                self.attempt.overrun_drains += u32::from(self.attempt.held_since.is_none());
                self.begin_round(now)
            }
            (State::Verifying, Outcome::Differing(ids)) => match self.attempt.verification.found(ids) {
                Some(work) => (State::Verifying, Action::Transfer(work)),
                None => self.begin_round(now),
            },
            (State::Verifying, _) => (State::Verifying, Action::Transfer(Work::Verify)),

            (State::Marking, _) => (State::Reading, Action::Transfer(Work::ReadChanges)),
            (State::Reading, Outcome::Changed { dirty, has_marker }) => {
                self.soil(dirty)?;
                if !has_marker {
                    return Ok((State::Reading, Action::Transfer(Work::ReadChanges)));
                }
                if std::mem::take(&mut self.attempt.has_collided) {
                    self.attempt.to_evict = self.attempt.dirty.clone();
                }
                self.catch_up(table, now)?
            }
            // The copy that was in the way is stale, so by the next marker it is known to be dirty.
            (State::Syncing(ids), Outcome::Collided(error)) => {
                self.collide(ids, &error, table)?;
                (State::Marking, Action::Transfer(Work::Mark))
            }
            (State::Syncing(_) | State::Evicting, _) => self.catch_up(table, now)?,
            (State::Easing(next), _) => (State::Braking(next), self.hold(table)?),
            (State::Braking(next), _) => {
                (self.attempt.held_since, self.attempt.is_final_round) = (Some(now), false);
                *next
            }
            (State::Holding, _) => {
                self.attempt.held_since = Some(now);
                self.final_round(table)?
            }
            (State::Concluding, Outcome::Concluded { .. }) if self.attempt.held_since.is_none() => {
                self.after_round(table, now)?
            }
            (State::Concluding, Outcome::Concluded { documents, floor, marked, sessions }) => {
                let reply = raw! { "millis" => now.since(self.began).as_millis() as i64, "ok" => 1.0 };
                let flip = Step::Flip { from: self.donor()?, documents, floor, marked, sessions, reply };
                (State::BeforeFlip(flip), Action::Reach(hooks::Step::BeforeFlip))
            }
            (State::BeforeFlip(flip), _) => (State::Ending, Action::Commit(flip)),
            (state, outcome) => {
                return Err(Error::internal(format!("the mover got {outcome:?} while {state:?}")));
            }
        })
    }

    /// After a hold has run out, catching up goes on under further holds, with short gaps for the
    /// writers. At full speed they could add to the backlog as fast as it is worked off.
    fn brake(&self, next: (State, Action)) -> (State, Action) {
        let is_catching_up =
            matches!(next.1, Action::Transfer(Work::ReadChanges | Work::Sync(_) | Work::Evict(_)));
        if is_catching_up && self.attempt.holds > 0 && self.attempt.held_since.is_none() {
            return (State::Easing(Box::new(next)), Action::Pause(self.hold_limit / 10));
        }
        next
    }

    fn start(&mut self, table: &Table) -> Result<(State, Action)> {
        // A copy that another leader began can't be trusted: nobody followed the donor's changes.
        if self.order.incoming(table).is_some() {
            return Ok((State::Starting, Action::Commit(Step::RollBack { reply: None })));
        }
        let (collection, chunk) = self.order.chunk(table)?;
        let to = self.order.spec.to;
        if chunk.shard == to {
            return Ok((
                State::Ending,
                Action::Commit(Step::RollBack { reply: Some(raw! { "millis" => 0, "ok" => 1.0 }) }),
            ));
        }
        let mut foreign = collection.foreign.iter();
        if let Some(old) = foreign.find(|old| old.record.shard == to && old.range.overlaps(&chunk.range)) {
            return match old.record.blockage() {
                Some(blockage) => {
                    Err(Error::new(Code::OPERATION_FAILED, format!("the chunk stays, since {blockage}")))
                }
                None => Ok((State::Starting, Action::AwaitRouting(table.version))),
            };
        }
        let verification = if self.verifies { Verification::Due } else { Verification::Passed };
        self.attempt = Attempt { from: Some(chunk.shard), verification, ..Attempt::default() };
        Ok((State::Preparing, Action::Prepare { from: chunk.shard }))
    }

    fn begin_round(&mut self, now: Moment) -> (State, Action) {
        (self.attempt.round_began, self.attempt.round_size) = (now, 0);
        (State::Marking, Action::Transfer(Work::Mark))
    }

    /// Works off the dirty `_id`s, a batch at a time.
    fn catch_up(&mut self, table: &Table, now: Moment) -> Result<(State, Action)> {
        if !self.attempt.to_evict.is_empty() {
            return Ok((
                State::Evicting,
                Action::Transfer(Work::Evict(take_batch(&mut self.attempt.to_evict))),
            ));
        }
        if self.attempt.dirty.is_empty() {
            self.attempt.collisions = 0;
            return self.after_round(table, now);
        }
        let ids = take_batch(&mut self.attempt.dirty);
        self.attempt.round_size += ids.len();
        Ok((State::Syncing(ids.clone()), Action::Transfer(Work::Sync(ids))))
    }

    /// The recipient now has all that the donor had at the last marker.
    fn after_round(&mut self, table: &Table, now: Moment) -> Result<(State, Action)> {
        match self.attempt.verification.next() {
            Ok(None) => {}
            Ok(Some(work)) => return Ok((State::Verifying, Action::Transfer(work))),
            Err(ids) => return self.faulty(&ids, table),
        }
        let attempt = &mut self.attempt;
        match (attempt.held_since, attempt.is_final_round) {
            (Some(_), true) => return Ok((State::Concluding, Action::Transfer(Work::Conclude))),
            (Some(_), false) => return self.final_round(table),
            (None, _) => {}
        }
        let round = now.since(attempt.round_began);
        let is_close = attempt.round_size <= CLOSE_ENOUGH || round <= self.hold_limit / 4;
        let is_gaining = attempt.last_round.replace(round).is_none_or(|last| round < last * 3 / 4);
        if attempt.holds == 0 && !is_close && is_gaining {
            return Ok((State::BeforeRound, Action::Pause(Duration::ZERO)));
        }
        Ok((State::Holding, self.hold(table)?))
    }

    fn faulty(&self, ids: &[ValueBuf], table: &Table) -> Result<(State, Action)> {
        let (from, to) = (table.shard_name(self.donor()?), table.shard_name(self.order.spec.to));
        let message = format!(
            "the chunk stays on {from}, whole: its copy on {to} differs in {}; \
             make sure that no client writes to {to} directly, and move it again",
            naming(ids)
        );
        Err(Error::new(Code::OPERATION_FAILED, message))
    }

    fn hold(&mut self, table: &Table) -> Result<Action> {
        self.attempt.holds += 1;
        if self.attempt.holds <= HOLDS_MAX {
            return Ok(Action::Commit(Step::Hold { insists: self.attempt.overrun_drains >= PATIENT_DRAINS }));
        }
        let message = format!(
            "the chunk stays on {}, whole: its writes couldn't be drained and copied within {:?} in any of {HOLDS_MAX} \
             holds; raise hold_limit_ms, or move it when writes are fewer and transactions shorter",
            table.shard_name(self.donor()?),
            self.hold_limit
        );
        Err(Error::new(Code::OPERATION_FAILED, message))
    }

    fn final_round(&mut self, table: &Table) -> Result<(State, Action)> {
        self.attempt.is_final_round = true;
        Ok((State::Draining, Action::Pass(vec![self.drain(table)?])))
    }

    fn soil(&mut self, ids: Vec<ValueBuf>) -> Result<()> {
        self.attempt.verification.excuse(&ids);
        self.attempt.dirty.extend(ids);
        if self.attempt.dirty.len() > DIRTY_MAX {
            let cause = format!(
                "over {DIRTY_MAX} documents changed during the copy; move the chunk when the load is lower"
            );
            return Err(Error::new(Code::OPERATION_FAILED, cause));
        }
        Ok(())
    }

    /// A collision that outlasts the eviction of every stale copy is with a document of the recipient's own.
    fn collide(&mut self, ids: Vec<ValueBuf>, error: &Error, table: &Table) -> Result<()> {
        self.attempt.collisions += 1;
        if self.attempt.collisions > COLLISIONS_MAX {
            let recipient = table.shard_name(self.order.spec.to);
            let cause = format!(
                "a document in the chunk clashes with one that {recipient} already has, so the chunk stays"
            );
            return Err(Error::new(
                Code::DUPLICATE_KEY,
                format!("{cause}; change or delete one of the two: {error}"),
            ));
        }
        self.attempt.has_collided = true;
        self.soil(ids)
    }

    fn fail(&mut self, error: &Error) -> (State, Action) {
        self.attempts += 1;
        // A lost cursor, or a lost position in the oplog, spoils only this copy.
        let is_passing = error.is_transient()
            || [Code::CURSOR_NOT_FOUND, Code::CURSOR_KILLED, Code::HISTORY_LOST, Code::INTERRUPTED]
                .iter()
                .any(|&code| error.is(code));
        if is_passing && self.attempts < ATTEMPTS_MAX {
            return (State::RollingBack, Action::Commit(Step::RollBack { reply: None }));
        }
        // The shard's own code would tell a driver something about the proxy.
        let error = if error.is_from_shard() {
            &Error::new(Code::OPERATION_FAILED, format!("the move failed: {error}"))
        } else {
            error
        };
        (State::Ending, Action::Commit(Step::RollBack { reply: Some(error.to_reply()) }))
    }

    fn donor(&self) -> Result<ShardId> {
        self.attempt.from.ok_or_else(|| Error::internal("the move hasn't started"))
    }

    /// Passes once the donor has no write from before this table.
    fn drain(&self, table: &Table) -> Result<Barrier> {
        Ok(self.barrier(table, self.donor()?, Awaited::Writes))
    }

    fn barrier(&self, table: &Table, shard: ShardId, awaited: Awaited) -> Barrier {
        barrier(table, table.version, &self.order.namespace, shard, awaited)
    }
}

impl Action {
    pub fn name(&self) -> &'static str {
        match self {
            Action::Commit(Step::Announce { .. }) => "announce",
            Action::Commit(Step::Hold { .. }) => "hold",
            Action::Commit(Step::Release) => "release",
            Action::Commit(Step::Flip { .. }) => "flip",
            Action::Commit(Step::RollBack { reply: None }) => "roll back",
            Action::Commit(Step::RollBack { .. }) => "end",
            Action::Pass(_) | Action::PassOrMakeWay(_) => "barrier",
            Action::AwaitRouting(_) => "await delete",
            Action::Pause(_) => "pause",
            Action::Reach(_) => "hook",
            Action::Prepare { .. } => "prepare",
            Action::Begin { .. } => "begin",
            Action::Transfer(Work::Copy) => "copy",
            Action::Transfer(Work::Mark) => "mark",
            Action::Transfer(Work::ReadChanges) => "read changes",
            Action::Transfer(Work::Sync(_)) => "sync",
            Action::Transfer(Work::Evict(_)) => "evict",
            Action::Transfer(Work::Verify) => "verify",
            Action::Transfer(Work::Recheck(_)) => "recheck",
            Action::Transfer(Work::Conclude) => "conclude",
        }
    }
}

pub(super) fn take_batch(ids: &mut BTreeSet<ValueBuf>) -> Vec<ValueBuf> {
    let (mut batch, mut bytes) = (Vec::new(), 0);
    while batch.len() < BATCH_IDS_MAX
        && bytes < BATCH_ID_BYTES_MAX
        && let Some(id) = ids.pop_first()
    {
        bytes += id.value().bytes.len();
        batch.push(id);
    }
    batch
}

#[cfg(test)]
mod tests;
