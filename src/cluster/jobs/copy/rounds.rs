//! Brings a copy up to date while clients write: it scans, catches up, verifies, and enters the critical
//! section. It has no I/O or clock.
//!
//! The scan and the verification pause for a round of catching up every few seconds, and each such round
//! ends with a checkpoint. So neither memory nor the oplog has to hold the changes of a whole copy.

use std::collections::BTreeSet;
use std::time::Duration;

use super::verification::Verification;
use super::work::{Failure, Outcome, Work};
use crate::cluster::hooks;
use crate::core::error::Error;
use crate::core::wire::ValueBuf;
use crate::support::clock::Moment;

pub(super) const CRITICAL_SECTIONS_MAX: u32 = 30;
/// After this many critical sections have run out waiting for clients, their transactions are aborted.
const PATIENT_DRAINS: u32 = 3;
/// A round with no more changes than this is as close as a round gets.
const CLOSE_ENOUGH: usize = 200;
/// The time between the rounds of a paused copy.
const PAUSED_REST: Duration = Duration::from_millis(500);
const COLLISIONS_MAX: u32 = 5;
/// For how long the scan or the verification goes on between two rounds.
const STRETCH: Duration = Duration::from_secs(2);
/// Resharding writes to its donors, and so pushes their clients' changes out of the oplog.
const STRETCH_LOGGED_MAX: i64 = 8 * 1024 * 1024;
/// So many long interludes in a row, each longer than the last, show that the writers outrun the copy.
const LOSSES_MAX: u32 = 4;
const LONG_INTERLUDE: Duration = Duration::from_secs(30);
/// Once this many `_id`s are dirty, they are copied before more changes are read.
const DIRTY_ENOUGH: usize = 50_000;
/// After a collision, all that are dirty at one marker must be known together.
const DIRTY_MAX: usize = 5_000_000;
const BATCH_IDS_MAX: usize = 1000;
const BATCH_ID_BYTES_MAX: usize = 1024 * 1024;

/// Do [`Work::Copy`] first. Then call [`Rounds::next`] with the outcome of each step.
pub struct Rounds {
    hold_limit: Duration,
    state: State,
    is_scanned: bool,
    /// When the scan or the verification last went on, and what it has added to a donor's oplog since.
    stretch: (Moment, i64),
    /// Whether this round interrupts the scan or the verification.
    is_interlude: bool,
    /// How long the last such round took, and how many in a row have lost ground.
    last_interlude: (Duration, u32),
    /// Whether the changes have been read up to the last marker.
    has_marker: bool,
    /// Whether the scan has reached a checkpoint.
    has_gained: bool,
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
    critical_sections: u32,
    overrun_drains: u32,
    /// Whether the last critical section went mostly to waiting for clients.
    was_kept_waiting: bool,
    blocking_since: Option<Moment>,
    /// Whether this round began with a barrier in the present critical section, and so leaves nothing to copy.
    is_final_round: bool,
    /// While this is set, rounds go on, and no critical section begins.
    pub is_paused: bool,
}

#[derive(Debug)]
pub enum Next {
    Work(Work),
    Pause(Duration),
    Reach(hooks::Step),
    EnterCriticalSection {
        insists: bool,
    },
    /// Pass a barrier for the writes from before the critical section.
    Drain,
    /// The critical section stands, and the copy is exact. This is what [`Work::Conclude`] gave.
    Ready(Outcome),
}

/// Each state is named for the step that is under way.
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
    Saving,
    /// The pause before a critical section that begins in mid-round. It holds the step that comes once that has
    /// begun.
    Easing(Box<(State, Next)>),
    Braking(Box<(State, Next)>),
    Blocking,
    Draining,
    Concluding,
}

type Turn = Result<(State, Next), Failure>;

impl Rounds {
    pub fn new(hold_limit: Duration, verifies: bool, now: Moment) -> Self {
        Rounds {
            hold_limit,
            state: State::Copying,
            is_scanned: false,
            stretch: (now, 0),
            is_interlude: false,
            last_interlude: (Duration::ZERO, 0),
            has_marker: false,
            has_gained: false,
            dirty: BTreeSet::new(),
            to_evict: BTreeSet::new(),
            has_collided: false,
            collisions: 0,
            round_began: Moment::default(),
            round_size: 0,
            last_round: None,
            verification: if verifies { Verification::Due } else { Verification::Passed },
            critical_sections: 0,
            overrun_drains: 0,
            was_kept_waiting: false,
            blocking_since: None,
            is_final_round: false,
            is_paused: false,
        }
    }

    /// `is_in_critical_section` is whether the catalog has the job's critical section.
    pub fn next(
        &mut self,
        outcome: Outcome,
        is_in_critical_section: bool,
        now: Moment,
    ) -> Result<Next, Failure> {
        self.blocking_since = self.blocking_since.filter(|_| is_in_critical_section);
        let state = std::mem::replace(&mut self.state, State::Copying);
        let turn = self.advance(state, outcome, now)?;
        let (state, next) = self.brake(turn);
        self.state = state;
        Ok(next)
    }

    /// Gives the time at which the present critical section must end.
    pub fn release_at(&self) -> Option<Moment> {
        self.blocking_since.map(|since| since + self.hold_limit)
    }

    /// Whether clients have made so many critical sections run out that the next won't wait for them.
    pub fn insists(&self) -> bool {
        self.overrun_drains >= PATIENT_DRAINS
    }

    /// Whether the scan has stored a checkpoint since this was last asked.
    pub fn take_gain(&mut self) -> bool {
        std::mem::take(&mut self.has_gained)
    }

    fn advance(&mut self, state: State, outcome: Outcome, now: Moment) -> Turn {
        Ok(match (state, outcome) {
            (State::Copying, Outcome::Copied { dirty, is_last, may_pause, logged }) => {
                self.mark_dirty(dirty)?;
                (self.is_scanned, self.stretch.1) = (is_last, self.stretch.1 + logged);
                if is_last {
                    (State::BeforeRound, Next::Reach(hooks::Step::Copied))
                } else if may_pause && self.is_interlude_due(now) {
                    self.begin_interlude(now)
                } else {
                    (State::Copying, Next::Work(Work::Copy))
                }
            }
            (State::BeforeRound, _) => self.begin_round(now),
            (State::Draining, _) => {
                self.overrun_drains += u32::from(self.blocking_since.is_none());
                self.was_kept_waiting =
                    self.blocking_since.is_none_or(|since| now.since(since) > self.hold_limit / 2);
                self.begin_round(now)
            }
            (State::Verifying, Outcome::Differing(ids)) => match self.verification.found(ids) {
                Some(work) => (State::Verifying, Next::Work(work)),
                None => self.begin_round(now),
            },
            (State::Verifying, _) if self.is_interlude_due(now) => self.begin_interlude(now),
            (State::Verifying, _) => (State::Verifying, Next::Work(Work::Verify)),
            (State::Saving, _) => {
                (self.stretch, self.has_gained) = ((now, 0), !self.is_scanned);
                match self.is_scanned {
                    true => (State::Verifying, Next::Work(Work::Verify)),
                    false => (State::Copying, Next::Work(Work::Copy)),
                }
            }
            (State::Marking, _) => (State::Reading, Next::Work(Work::ReadChanges)),
            (State::Reading, Outcome::Changed { dirty, has_marker }) => {
                self.mark_dirty(dirty)?;
                self.has_marker = has_marker;
                if !has_marker && (self.has_collided || self.dirty.len() < DIRTY_ENOUGH) {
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
            (State::Easing(next), _) => (State::Braking(next), self.block()?),
            (State::Braking(next), _) => {
                (self.blocking_since, self.is_final_round) = (Some(now), false);
                *next
            }
            (State::Blocking, _) => {
                self.blocking_since = Some(now);
                self.final_round()
            }
            (State::Concluding, _) if self.blocking_since.is_none() => self.after_round(now)?,
            (State::Concluding, outcome) => (State::Concluding, Next::Ready(outcome)),
            (state, outcome) => return Err(Failure::Unexpected(format!("{outcome:?} while {state:?}"))),
        })
    }

    /// After a critical section has run out, a large backlog is worked off in further ones, with short gaps for
    /// the writers. At full speed they could add to it as fast as it shrinks.
    fn brake(&self, next: (State, Next)) -> (State, Next) {
        let is_catching_up = matches!(next.1, Next::Work(Work::ReadChanges | Work::Sync(_) | Work::Evict(_)));
        let is_behind = self.round_size + self.dirty.len() > CLOSE_ENOUGH;
        if is_catching_up
            && is_behind
            && self.critical_sections > 0
            && self.blocking_since.is_none()
            && !self.is_paused
        {
            return (State::Easing(Box::new(next)), Next::Pause(self.hold_limit / 10));
        }
        next
    }

    fn is_interlude_due(&self, now: Moment) -> bool {
        let (began, logged) = self.stretch;
        now.since(began) >= STRETCH || logged >= STRETCH_LOGGED_MAX || self.dirty.len() >= DIRTY_ENOUGH
    }

    fn begin_interlude(&mut self, now: Moment) -> (State, Next) {
        self.is_interlude = true;
        self.begin_round(now)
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
            return match self.has_marker {
                true => self.after_round(now),
                false => Ok((State::Reading, Next::Work(Work::ReadChanges))),
            };
        }
        let ids = take_batch(&mut self.dirty);
        self.round_size += ids.len();
        Ok((State::Syncing(ids.clone()), Next::Work(Work::Sync(ids))))
    }

    /// The copy now has all that the original had at the last marker.
    fn after_round(&mut self, now: Moment) -> Turn {
        if std::mem::take(&mut self.is_interlude) {
            let (round, (last, losses)) = (now.since(self.round_began), self.last_interlude);
            self.last_interlude = (round, if round > last.max(LONG_INTERLUDE) { losses + 1 } else { 0 });
            if self.last_interlude.1 >= LOSSES_MAX {
                return Err(Failure::Flooded);
            }
            return Ok((State::Saving, Next::Work(Work::Save)));
        }
        if let Some(work) = self.verification.next().map_err(Failure::Differs)? {
            self.stretch = (now, 0);
            return Ok((State::Verifying, Next::Work(work)));
        }
        match (self.blocking_since, self.is_final_round) {
            (Some(_), true) => return Ok((State::Concluding, Next::Work(Work::Conclude))),
            (Some(_), false) => return Ok(self.final_round()),
            (None, _) if self.is_paused => return Ok((State::BeforeRound, Next::Pause(PAUSED_REST))),
            (None, _) => {}
        }
        // All that the critical section kept back has just started at once, and the next would wait for that
        // too.
        if std::mem::take(&mut self.was_kept_waiting) && self.round_size <= CLOSE_ENOUGH {
            return Ok((State::BeforeRound, Next::Pause(self.hold_limit / 2)));
        }
        let round = now.since(self.round_began);
        let is_close = self.round_size <= CLOSE_ENOUGH || round <= self.hold_limit / 4;
        let is_gaining = self.last_round.replace(round).is_none_or(|last| round < last * 3 / 4);
        if self.critical_sections == 0 && !is_close && is_gaining {
            return Ok((State::BeforeRound, Next::Pause(Duration::ZERO)));
        }
        Ok((State::Blocking, self.block()?))
    }

    fn block(&mut self) -> Result<Next, Failure> {
        self.critical_sections += 1;
        if self.critical_sections <= CRITICAL_SECTIONS_MAX {
            Ok(Next::EnterCriticalSection { insists: self.insists() })
        } else {
            Err(Failure::Busy)
        }
    }

    fn final_round(&mut self) -> (State, Next) {
        self.is_final_round = true;
        (State::Draining, Next::Drain)
    }

    fn mark_dirty(&mut self, ids: Vec<ValueBuf>) -> Result<(), Failure> {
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
        self.mark_dirty(ids)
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
