//! The decisions of resharding, without I/O or a clock.

use std::time::Duration;

use bson::oid::ObjectId;

use super::super::barriers::barrier;
use super::super::copy::attempts::{Attempts, Recovery};
use super::super::copy::rounds::{Next, Rounds};
use super::super::copy::work::{Outcome, Work};
use super::old_layout::{check_no_direct_client, with_cure};
use super::steps::{Reshard, ReshardStep};
use crate::cluster::fence::{Awaited, Barrier};
use crate::cluster::hooks;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::Table;
use crate::core::routing::records::OrphanRangeRecord;
use crate::support::clock::Moment;

/// Call [`Resharder::next`] with `Done` first, and then with the outcome of each action that it gives.
pub struct Resharder {
    order: Reshard,
    hold_limit: Duration,
    verifies: bool,
    is_cancelled: bool,
    /// The job that has asked for an undo. A failure ends that job instead of this one.
    request: Option<ObjectId>,
    attempts: Attempts,
    state: State,
    rounds: Rounds,
}

#[derive(Debug)]
pub enum Action {
    Commit(ReshardStep),
    /// Wait for a table newer than this version.
    AwaitRouting(i64),
    Pause(Duration),
    Reach(hooks::Step),
    /// Choose the chunks, and commit [`ReshardStep::ListTemporary`].
    ListTemporary,
    /// Make the temporary resharding collection on its shards, and commit [`ReshardStep::Place`].
    Place,
    /// Pass these, and wait until none of their shards is in quarantine: a late write would land in
    /// the new collection by the old key. Then give older cursors up to `grace` to end.
    Drain {
        barriers: Vec<Barrier>,
        grace: Duration,
    },
    /// Take the tokens, and note the donors' times. One that `resumes` reads the checkpoint instead.
    Begin {
        resumes: bool,
    },
    Transfer(Work),
    /// Put the temporary resharding collection in the original's place on each shard, and finish the job.
    Switch,
}

/// Each state is named for the action that is under way.
#[derive(Clone, Copy)]
enum State {
    Starting,
    ListingTemporary,
    Placing,
    Fencing,
    Beginning,
    Resuming,
    BeforeReopening,
    Reopening,
    InRounds,
    BeforeChoice,
    RollingBack,
    Ending,
}

impl Resharder {
    pub fn new(order: Reshard, hold_limit: Duration, verifies: bool) -> Self {
        let rounds = Rounds::new(hold_limit, verifies, Moment::default());
        Resharder {
            order,
            hold_limit,
            verifies,
            is_cancelled: false,
            request: None,
            attempts: Attempts::default(),
            state: State::Starting,
            rounds,
        }
    }

    /// Goes back to an old layout. That was verified when the collection was copied from it.
    pub fn undoing(order: Reshard, hold_limit: Duration, request: ObjectId) -> Self {
        Resharder { request: Some(request), ..Resharder::new(order, hold_limit, false) }
    }

    /// `None` once the job has ended, or an undo has failed.
    pub fn next(&mut self, outcome: Result<Outcome>, table: &Table, now: Moment) -> Option<Action> {
        let is_chosen = self.order.is_chosen(table);
        let (state, action) = match outcome {
            Ok(_) if matches!(self.state, State::Ending) => return None,
            Err(_) if is_chosen => (State::Starting, Action::Pause(Duration::from_millis(500))),
            Ok(_) if is_chosen => (State::Ending, Action::Switch),
            _ if self.is_cancelled => self.end(&aborted(self.order.namespace.as_str())),
            outcome => outcome
                .and_then(|outcome| self.advance(outcome, table, now))
                .unwrap_or_else(|error| self.fail(&error, table)),
        };
        self.state = state;
        Some(action)
    }

    /// The next action ends the job, unless the temporary resharding collection has been chosen.
    pub fn cancel(&mut self) {
        self.is_cancelled = true;
    }

    /// A paused copy keeps up with the writers, and begins no critical section.
    pub fn set_paused(&mut self, is_paused: bool) {
        self.rounds.is_paused = is_paused;
    }

    /// Gives the time at which the driver must end the critical section if this action is still under way.
    pub fn release_at(&self, action: &Action) -> Option<Moment> {
        let is_timed =
            matches!(self.state, State::InRounds) && !matches!(action, Action::Commit(_) | Action::Reach(_));
        self.rounds.release_at().filter(|_| is_timed)
    }

    fn advance(&mut self, outcome: Outcome, table: &Table, now: Moment) -> Result<(State, Action)> {
        Ok(match self.state {
            State::Starting | State::Ending => self.start(table)?,
            State::RollingBack => (State::Starting, Action::Pause(self.attempts.pause())),
            State::ListingTemporary => (State::Placing, Action::Place),
            // This revokes dead proxies' leases now, rather than during the critical section.
            State::Placing => (State::Fencing, self.drain(table, Duration::ZERO)?),
            State::Fencing => (State::Beginning, Action::Begin { resumes: false }),
            State::Resuming => (State::BeforeReopening, Action::Pause(self.attempts.pause())),
            State::BeforeReopening => (State::Reopening, Action::Begin { resumes: true }),
            State::Reopening => (State::Beginning, self.drain(table, Duration::ZERO)?),
            State::Beginning => {
                self.rounds = Rounds::new(self.hold_limit, self.verifies, now);
                (State::InRounds, Action::Transfer(Work::Copy))
            }
            State::InRounds => self.go_round(outcome, table, now)?,
            State::BeforeChoice => (State::Starting, Action::Commit(ReshardStep::Choose)),
        })
    }

    fn start(&mut self, table: &Table) -> Result<(State, Action)> {
        if self.order.is_placed(table) {
            return Ok((State::Resuming, Action::Commit(ReshardStep::Resume)));
        }
        if self.order.temporary(table).is_ok() {
            return Ok((State::Starting, Action::Commit(ReshardStep::Abandon { reply: None })));
        }
        // Once no orphans are left, each shard owns all that it has.
        let orphaned = &self.order.original(table)?.record.orphaned;
        if let Some(blockage) = orphaned.iter().find_map(OrphanRangeRecord::blockage) {
            return Err(Error::new(Code::OPERATION_FAILED, format!("{}, since {blockage}", self.stays())));
        }
        if !orphaned.is_empty() {
            return Ok((State::Starting, Action::AwaitRouting(table.version)));
        }
        Ok((State::ListingTemporary, Action::ListTemporary))
    }

    fn go_round(&mut self, outcome: Outcome, table: &Table, now: Moment) -> Result<(State, Action)> {
        // An undo can't be aborted, so it mustn't wait for as long as such a client stays.
        if self.request.is_some() {
            check_no_direct_client(self.order.original(table)?)?;
        }
        let next = self.rounds.next(outcome, self.order.is_in_critical_section(table), now);
        if self.rounds.take_gain() {
            self.attempts.note_gain();
        }
        let action =
            match next.map_err(|failure| failure.into_error(&self.stays(), "a shard", self.hold_limit))? {
                Next::Work(work) => Action::Transfer(work),
                Next::Pause(duration) => Action::Pause(duration),
                Next::Reach(step) => Action::Reach(step),
                Next::EnterCriticalSection { insists } => {
                    Action::Commit(ReshardStep::EnterCriticalSection { insists })
                }
                // The switch ends open cursors, so at first they may make the critical section run out.
                Next::Drain if self.rounds.insists() => self.drain(table, self.hold_limit / 4)?,
                Next::Drain => self.drain(table, self.hold_limit * 2)?,
                Next::Ready(_) => return Ok((State::BeforeChoice, Action::Reach(hooks::Step::BeforeCommit))),
            };
        Ok((State::InRounds, action))
    }

    fn drain(&self, table: &Table, grace: Duration) -> Result<Action> {
        let shards = self.order.original(table)?.shards_with_copy();
        let on = |shard| barrier(table, table.version, &self.order.namespace, shard, Awaited::Commands);
        Ok(Action::Drain { barriers: shards.iter().map(on).collect(), grace })
    }

    fn fail(&mut self, error: &Error, table: &Table) -> (State, Action) {
        match self.attempts.after(error, self.order.is_placed(table), matches!(self.state, State::Reopening))
        {
            Recovery::Resume => return (State::Resuming, Action::Commit(ReshardStep::Resume)),
            Recovery::Restart if self.request.is_none() => {
                return (State::RollingBack, Action::Commit(ReshardStep::Abandon { reply: None }));
            }
            Recovery::Restart | Recovery::GiveUp => {}
        }
        let error =
            &if self.request.is_some() { with_cure(error, &self.order.namespace) } else { error.clone() };
        // The shard's own code would tell a driver something about the proxy.
        if error.is_from_shard() || error.is_transient() {
            return self.end(&Error::new(Code::OPERATION_FAILED, format!("{}: {error}", self.stays())));
        }
        self.end(error)
    }

    fn end(&self, error: &Error) -> (State, Action) {
        let step = match self.request {
            Some(request) => ReshardStep::Decline { request, reply: error.to_reply() },
            None => ReshardStep::Abandon { reply: Some(error.to_reply()) },
        };
        (State::Ending, Action::Commit(step))
    }

    fn stays(&self) -> String {
        format!("{} keeps its key", self.order.namespace)
    }
}

impl Action {
    pub fn name(&self) -> &'static str {
        match self {
            Action::ListTemporary | Action::Commit(ReshardStep::ListTemporary { .. }) => "prepare",
            Action::Place | Action::Commit(ReshardStep::Place(_)) => "announce",
            Action::Commit(ReshardStep::Resume) => "resume",
            Action::Commit(ReshardStep::EnterCriticalSection { .. }) => "hold",
            Action::Commit(ReshardStep::Choose) => "commit",
            Action::Commit(ReshardStep::Abandon { reply: None }) => "roll back",
            Action::Commit(ReshardStep::Abandon { .. } | ReshardStep::Decline { .. }) => "end",
            Action::AwaitRouting(_) => "await delete",
            Action::Pause(_) => "pause",
            Action::Reach(_) => "hook",
            Action::Drain { .. } => "barrier",
            Action::Begin { .. } => "begin",
            Action::Transfer(work) => work.name(),
            Action::Switch => "switch",
        }
    }
}

pub fn aborted(what: &str) -> Error {
    Error::new(Code::ABORTED, format!("the work on {what} was aborted, and all its data is in place"))
}
