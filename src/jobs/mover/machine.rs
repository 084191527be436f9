//! The mover's decisions, without I/O or a clock.

use std::time::Duration;

use bson::oid::ObjectId;

use super::super::hooks;
use super::super::leader::barrier;
use super::rounds::{Next, Outcome, Rounds, Work, is_passing};
use super::steps::{Move, Step};
use crate::clock::Moment;
use crate::error::{Code, Error, Result};
use crate::fence::{Awaited, Barrier};
use crate::routing::{ShardId, Table};

/// Copies that a failover or a lost connection may spoil before the move gives up.
pub const ATTEMPTS_MAX: u32 = 4;

/// Call [`Mover::next`] with `Done` first, and then with the outcome of each action that it gives.
pub struct Mover {
    order: Move,
    hold_limit: Duration,
    verifies: bool,
    is_cancelled: bool,
    began: Moment,
    attempts: u32,
    state: State,
    from: Option<ShardId>,
    rounds: Rounds,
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

/// Named for the action that is under way.
#[derive(Debug)]
enum State {
    Starting,
    Preparing,
    Announcing,
    Fencing,
    Beginning,
    InRounds,
    BeforeFlip(Step),
    RollingBack,
    Ending,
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
            from: None,
            rounds: Rounds::new(hold_limit, verifies),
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
            .unwrap_or_else(|error| self.fail(&error));
        self.state = state;
        Some(action)
    }

    /// The next action ends the move, unless the last one did.
    pub fn cancel(&mut self) {
        self.is_cancelled = true;
    }

    /// When the driver must release the hold if this action is still under way.
    pub fn release_at(&self, action: &Action) -> Option<Moment> {
        let is_timed =
            matches!(self.state, State::InRounds) && !matches!(action, Action::Commit(_) | Action::Reach(_));
        self.rounds.release_at().filter(|_| is_timed)
    }

    fn advance(
        &mut self,
        state: State,
        outcome: Outcome,
        table: &Table,
        now: Moment,
    ) -> Result<(State, Action)> {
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
            (State::Beginning, _) => (State::InRounds, Action::Transfer(Work::Copy)),
            (State::InRounds, outcome) => self.go_round(outcome, table, now)?,
            (State::BeforeFlip(flip), _) => (State::Ending, Action::Commit(flip)),
            (state, outcome) => {
                return Err(Error::internal(format!("the mover got {outcome:?} while {state:?}")));
            }
        })
    }

    fn go_round(&mut self, outcome: Outcome, table: &Table, now: Moment) -> Result<(State, Action)> {
        let from = self.donor()?;
        let next = self.rounds.next(outcome, self.order.is_holding(table), now).map_err(|failure| {
            let stays = format!("the chunk stays on {}", table.shard_name(from));
            failure.into_error(&stays, table.shard_name(self.order.spec.to), self.hold_limit)
        })?;
        let action = match next {
            Next::Work(work) => Action::Transfer(work),
            Next::Pause(duration) => Action::Pause(duration),
            Next::Reach(step) => Action::Reach(step),
            Next::Hold { insists } => Action::Commit(Step::Hold { insists }),
            Next::Drain => Action::Pass(vec![self.drain(table)?]),
            Next::Ready(Outcome::Concluded { documents, floor, marked, sessions }) => {
                let reply = raw! { "millis" => now.since(self.began).as_millis() as i64, "ok" => 1.0 };
                let flip = Step::Flip { from, documents, floor, marked, sessions, reply };
                return Ok((State::BeforeFlip(flip), Action::Reach(hooks::Step::BeforeFlip)));
            }
            Next::Ready(outcome) => return Err(Error::internal(format!("the mover concluded {outcome:?}"))),
        };
        Ok((State::InRounds, action))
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
        self.order.check_allowed(table)?;
        (self.from, self.rounds) = (Some(chunk.shard), Rounds::new(self.hold_limit, self.verifies));
        Ok((State::Preparing, Action::Prepare { from: chunk.shard }))
    }

    fn fail(&mut self, error: &Error) -> (State, Action) {
        self.attempts += 1;
        if is_passing(error) && self.attempts < ATTEMPTS_MAX {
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
        self.from.ok_or_else(|| Error::internal("the move hasn't started"))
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
            Action::Commit(Step::Flip { .. }) => "flip",
            Action::Commit(Step::RollBack { reply: None }) => "roll back",
            Action::Commit(Step::RollBack { .. }) => "end",
            Action::Pass(_) | Action::PassOrMakeWay(_) => "barrier",
            Action::AwaitRouting(_) => "await delete",
            Action::Pause(_) => "pause",
            Action::Reach(_) => "hook",
            Action::Prepare { .. } => "prepare",
            Action::Begin { .. } => "begin",
            Action::Transfer(work) => work.name(),
        }
    }
}

#[cfg(test)]
mod tests;
