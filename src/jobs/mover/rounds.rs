//! Brings a copy up to date with writers that go on: scan, catch up, verify, hold. It serves moves and
//! resharding, and has no I/O or clock.

use std::collections::BTreeSet;
use std::time::Duration;

use bson::Uuid;

use super::super::collections::naming;
use super::super::hooks;
use super::verification::Verification;
use crate::clock::Moment;
use crate::error::{Code, Error};
use crate::wire::{Timestamp, ValueBuf};

const HOLDS_MAX: u32 = 30;
/// After this many holds have run out waiting for clients, their transactions are aborted.
const PATIENT_DRAINS: u32 = 3;
/// A round with no more changes than this is as close as a round gets.
const CLOSE_ENOUGH: usize = 200;
const COLLISIONS_MAX: u32 = 5;
const DIRTY_MAX: usize = 5_000_000;
const BATCH_IDS_MAX: usize = 1000;
const BATCH_ID_BYTES_MAX: usize = 1024 * 1024;

/// Do [`Work::Copy`] first. Then call [`Rounds::next`] with the outcome of each step.
pub struct Rounds {
    hold_limit: Duration,
    state: State,
    /// The `_id`s whose copy may differ from the original.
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
    /// Whether the last hold went mostly to waiting for clients.
    was_kept_waiting: bool,
    held_since: Option<Moment>,
    /// Whether this round began with a barrier under the present hold, and so leaves nothing to copy.
    is_final_round: bool,
}

#[derive(Debug)]
pub enum Next {
    Work(Work),
    Pause(Duration),
    Reach(hooks::Step),
    Hold {
        insists: bool,
    },
    /// Pass a barrier for the writes from before the hold.
    Drain,
    /// The hold stands, and the copy is exact. This is what [`Work::Conclude`] gave.
    Ready(Outcome),
}

/// Why the copy is given up.
pub enum Failure {
    Differs(Vec<ValueBuf>),
    Busy,
    Flooded,
    Clash(Error),
    Unexpected(String),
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

/// Named for the step that is under way.
#[derive(Debug)]
enum State {
    Copying,
    /// Any step after which a round of catching up starts.
    BeforeRound,
    Marking,
    Reading,
    Syncing(Vec<ValueBuf>),
    Evicting,
    Verifying,
    /// The pause before a hold in mid-round, with what comes after that hold.
    Easing(Box<(State, Next)>),
    Braking(Box<(State, Next)>),
    Holding,
    Draining,
    Concluding,
}

type Turn = Result<(State, Next), Failure>;

impl Rounds {
    pub fn new(hold_limit: Duration, verifies: bool) -> Self {
        Rounds {
            hold_limit,
            state: State::Copying,
            dirty: BTreeSet::new(),
            to_evict: BTreeSet::new(),
            has_collided: false,
            collisions: 0,
            round_began: Moment::default(),
            round_size: 0,
            last_round: None,
            verification: if verifies { Verification::Due } else { Verification::Passed },
            holds: 0,
            overrun_drains: 0,
            was_kept_waiting: false,
            held_since: None,
            is_final_round: false,
        }
    }

    /// `is_holding` is whether the catalog has the job's hold.
    pub fn next(&mut self, outcome: Outcome, is_holding: bool, now: Moment) -> Result<Next, Failure> {
        self.held_since = self.held_since.filter(|_| is_holding);
        let state = std::mem::replace(&mut self.state, State::Copying);
        let turn = self.advance(state, outcome, now)?;
        let (state, next) = self.brake(turn);
        self.state = state;
        Ok(next)
    }

    /// When the present hold must be released.
    pub fn release_at(&self) -> Option<Moment> {
        self.held_since.map(|since| since + self.hold_limit)
    }

    /// Whether clients have made so many holds run out that the next won't wait for them.
    pub fn insists(&self) -> bool {
        self.overrun_drains >= PATIENT_DRAINS
    }

    fn advance(&mut self, state: State, outcome: Outcome, now: Moment) -> Turn {
        Ok(match (state, outcome) {
            (State::Copying, Outcome::Copied { dirty, is_last }) => {
                self.soil(dirty)?;
                if is_last {
                    (State::BeforeRound, Next::Reach(hooks::Step::Copied))
                } else {
                    (State::Copying, Next::Work(Work::Copy))
                }
            }
            (State::BeforeRound, _) => self.begin_round(now),
            (State::Draining, _) => {
                self.overrun_drains += u32::from(self.held_since.is_none());
                self.was_kept_waiting =
                    self.held_since.is_none_or(|since| now.since(since) > self.hold_limit / 2);
                self.begin_round(now)
            }
            (State::Verifying, Outcome::Differing(ids)) => match self.verification.found(ids) {
                Some(work) => (State::Verifying, Next::Work(work)),
                None => self.begin_round(now),
            },
            (State::Verifying, _) => (State::Verifying, Next::Work(Work::Verify)),
            (State::Marking, _) => (State::Reading, Next::Work(Work::ReadChanges)),
            (State::Reading, Outcome::Changed { dirty, has_marker }) => {
                self.soil(dirty)?;
                if !has_marker {
                    return Ok((State::Reading, Next::Work(Work::ReadChanges)));
                }
                if std::mem::take(&mut self.has_collided) {
                    self.to_evict = self.dirty.clone();
                }
                self.catch_up(now)?
            }
            // The copy that was in the way is stale, so by the next marker it is known to be dirty.
            (State::Syncing(ids), Outcome::Collided(error)) => {
                self.collide(ids, error)?;
                (State::Marking, Next::Work(Work::Mark))
            }
            (State::Syncing(_) | State::Evicting, _) => self.catch_up(now)?,
            (State::Easing(next), _) => (State::Braking(next), self.hold()?),
            (State::Braking(next), _) => {
                (self.held_since, self.is_final_round) = (Some(now), false);
                *next
            }
            (State::Holding, _) => {
                self.held_since = Some(now);
                self.final_round()
            }
            (State::Concluding, _) if self.held_since.is_none() => self.after_round(now)?,
            (State::Concluding, outcome) => (State::Concluding, Next::Ready(outcome)),
            (state, outcome) => return Err(Failure::Unexpected(format!("{outcome:?} while {state:?}"))),
        })
    }

    /// After a hold has run out, a large backlog is worked off under further holds, with short gaps for
    /// the writers. At full speed they could add to it as fast as it shrinks.
    fn brake(&self, next: (State, Next)) -> (State, Next) {
        let is_catching_up = matches!(next.1, Next::Work(Work::ReadChanges | Work::Sync(_) | Work::Evict(_)));
        let is_behind = self.round_size + self.dirty.len() > CLOSE_ENOUGH;
        if is_catching_up && is_behind && self.holds > 0 && self.held_since.is_none() {
            return (State::Easing(Box::new(next)), Next::Pause(self.hold_limit / 10));
        }
        next
    }

    fn begin_round(&mut self, now: Moment) -> (State, Next) {
        (self.round_began, self.round_size) = (now, 0);
        (State::Marking, Next::Work(Work::Mark))
    }

    /// Works off the dirty `_id`s, a batch at a time.
    fn catch_up(&mut self, now: Moment) -> Turn {
        if !self.to_evict.is_empty() {
            return Ok((State::Evicting, Next::Work(Work::Evict(take_batch(&mut self.to_evict)))));
        }
        if self.dirty.is_empty() {
            self.collisions = 0;
            return self.after_round(now);
        }
        let ids = take_batch(&mut self.dirty);
        self.round_size += ids.len();
        Ok((State::Syncing(ids.clone()), Next::Work(Work::Sync(ids))))
    }

    /// The copy now has all that the original had at the last marker.
    fn after_round(&mut self, now: Moment) -> Turn {
        if let Some(work) = self.verification.next().map_err(Failure::Differs)? {
            return Ok((State::Verifying, Next::Work(work)));
        }
        match (self.held_since, self.is_final_round) {
            (Some(_), true) => return Ok((State::Concluding, Next::Work(Work::Conclude))),
            (Some(_), false) => return Ok(self.final_round()),
            (None, _) => {}
        }
        // All that the hold kept back has just started at once, and the next would wait for that too.
        if std::mem::take(&mut self.was_kept_waiting) && self.round_size <= CLOSE_ENOUGH {
            return Ok((State::BeforeRound, Next::Pause(self.hold_limit / 2)));
        }
        let round = now.since(self.round_began);
        let is_close = self.round_size <= CLOSE_ENOUGH || round <= self.hold_limit / 4;
        let is_gaining = self.last_round.replace(round).is_none_or(|last| round < last * 3 / 4);
        if self.holds == 0 && !is_close && is_gaining {
            return Ok((State::BeforeRound, Next::Pause(Duration::ZERO)));
        }
        Ok((State::Holding, self.hold()?))
    }

    fn hold(&mut self) -> Result<Next, Failure> {
        self.holds += 1;
        if self.holds <= HOLDS_MAX { Ok(Next::Hold { insists: self.insists() }) } else { Err(Failure::Busy) }
    }

    fn final_round(&mut self) -> (State, Next) {
        self.is_final_round = true;
        (State::Draining, Next::Drain)
    }

    fn soil(&mut self, ids: Vec<ValueBuf>) -> Result<(), Failure> {
        self.verification.excuse(&ids);
        self.dirty.extend(ids);
        if self.dirty.len() > DIRTY_MAX { Err(Failure::Flooded) } else { Ok(()) }
    }

    /// A collision that outlasts the eviction of every stale copy is with a document that belongs there.
    fn collide(&mut self, ids: Vec<ValueBuf>, error: Error) -> Result<(), Failure> {
        self.collisions += 1;
        if self.collisions > COLLISIONS_MAX {
            return Err(Failure::Clash(error));
        }
        self.has_collided = true;
        self.soil(ids)
    }
}

impl Failure {
    /// `stays` says what is left as it was, and `to` where the copy is.
    pub fn into_error(self, stays: &str, to: &str, hold_limit: Duration) -> Error {
        let (code, cause) = match self {
            Failure::Differs(ids) => (
                Code::OPERATION_FAILED,
                format!(
                    "its copy on {to} differs in {}; make sure that no client writes to {to} directly, and move it again",
                    naming(&ids)
                ),
            ),
            Failure::Busy => (
                Code::OPERATION_FAILED,
                format!(
                    "its writes couldn't be drained and copied within {hold_limit:?} in any of {HOLDS_MAX} holds; \
                     raise hold_limit_ms, or move it when writes are fewer and transactions shorter"
                ),
            ),
            Failure::Flooded => (
                Code::OPERATION_FAILED,
                format!("over {DIRTY_MAX} documents changed during the copy; move it when the load is lower"),
            ),
            Failure::Clash(error) => (
                Code::DUPLICATE_KEY,
                format!(
                    "a document clashes with one that {to} already has; change or delete one of the two: {error}"
                ),
            ),
            Failure::Unexpected(event) => (Code::INTERNAL, format!("the mover got {event}")),
        };
        Error::new(code, format!("{stays}, whole: {cause}"))
    }
}

impl Work {
    pub fn name(&self) -> &'static str {
        match self {
            Work::Copy => "copy",
            Work::Mark => "mark",
            Work::ReadChanges => "read changes",
            Work::Sync(_) => "sync",
            Work::Evict(_) => "evict",
            Work::Verify => "verify",
            Work::Recheck(_) => "recheck",
            Work::Conclude => "conclude",
        }
    }
}

/// Whether a new copy may succeed. A lost cursor, or a lost position in the oplog, spoils only this one.
pub fn is_passing(error: &Error) -> bool {
    let lost = [Code::CURSOR_NOT_FOUND, Code::CURSOR_KILLED, Code::HISTORY_LOST, Code::INTERRUPTED];
    error.is_transient() || lost.iter().any(|&code| error.is(code))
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
