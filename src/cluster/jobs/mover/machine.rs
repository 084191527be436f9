//! The mover's decisions, without I/O or a clock.

use std::time::Duration;

use super::super::barriers::barrier;
use super::super::copy::attempts::{Attempts, Recovery};
use super::super::copy::rounds::{Next, Rounds};
use super::super::copy::work::{Outcome, Work};
use super::steps::{Move, MoveStep};
use crate::cluster::fence::{Awaited, Barrier};
use crate::cluster::hooks;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{ShardId, Table};
use crate::support::clock::Moment;

/// Call [`Mover::next`] with `Done` first, and then with the outcome of each action that it gives.
pub struct Mover {
    order: Move,
    hold_limit: Duration,
    verifies: bool,
    is_cancelled: bool,
    began: Moment,
    attempts: Attempts,
    state: State,
    from: Option<ShardId>,
    rounds: Rounds,
}

#[derive(Debug)]
pub enum Action {
    Commit(MoveStep),
    Pass(Vec<Barrier>),
    /// A wait that may be long, and before which nothing was copied.
    PassOrMakeWay(Vec<Barrier>),
    /// Wait for a table newer than this version.
    AwaitRouting(i64),
    Pause(Duration),
    Reach(hooks::Step),
    /// Give each recipient the collection, and check that it has nothing in its ranges.
    Prepare {
        from: ShardId,
    },
    /// Take the tokens, and note the donor's time. One that `resumes` reads the checkpoint instead.
    Begin {
        from: ShardId,
        token: i64,
        resumes: bool,
    },
    Transfer(Work),
}

/// Each state is named for the action that is under way.
#[derive(Debug)]
enum State {
    Starting,
    Preparing,
    Announcing,
    Fencing,
    Beginning,
    Resuming,
    BeforeReopening,
    Reopening,
    InRounds,
    BeforeCommit(MoveStep),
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
            attempts: Attempts::default(),
            state: State::Starting,
            from: None,
            rounds: Rounds::new(hold_limit, verifies, now),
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
            return Some(Action::Commit(MoveStep::RollBack { reply: Some(reply.to_reply()) }));
        }
        let is_reopening = matches!(state, State::Reopening);
        let (state, action) = outcome
            .and_then(|outcome| self.advance(state, outcome, table, now))
            .unwrap_or_else(|error| self.fail(&error, is_reopening, table));
        self.state = state;
        Some(action)
    }

    /// The next action ends the move, unless the last one did.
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

    fn advance(
        &mut self,
        state: State,
        outcome: Outcome,
        table: &Table,
        now: Moment,
    ) -> Result<(State, Action)> {
        Ok(match (state, outcome) {
            (State::InRounds, Outcome::Interrupted) if !self.rounds.is_paused => {
                let reply =
                    Error::new(Code::INTERRUPTED, "the move made way for another job on its collection");
                (State::Ending, Action::Commit(MoveStep::RollBack { reply: Some(reply.to_reply()) }))
            }
            (_, Outcome::Interrupted) => (State::Ending, Action::Commit(MoveStep::RollBack { reply: None })),
            (State::Starting, _) => self.start(table)?,
            (State::RollingBack, _) => (State::Starting, Action::Pause(self.attempts.pause())),
            (State::Preparing, Outcome::Prepared(recipients)) => {
                (State::Announcing, Action::Commit(MoveStep::Announce(recipients)))
            }
            (State::Announcing, _) => {
                let recipients = self.order.spec.recipients();
                let barriers = recipients.iter().map(|to| self.barrier(table, to, Awaited::Unfiltered));
                // The donor's barrier revokes dead proxies' leases now, rather than during the critical
                // section.
                (State::Fencing, Action::PassOrMakeWay(barriers.chain([self.drain(table)?]).collect()))
            }
            (State::Fencing, _) => (State::Beginning, self.begin(table, false)?),
            (State::Resuming, _) => (State::BeforeReopening, Action::Pause(self.attempts.pause())),
            (State::BeforeReopening, _) => (State::Reopening, self.begin(table, true)?),
            // A checkpoint proves that the recipients' barriers were passed.
            (State::Reopening, _) => (State::Beginning, Action::Pass(vec![self.drain(table)?])),
            (State::Beginning, _) => {
                self.rounds = Rounds::new(self.hold_limit, self.verifies, now);
                (State::InRounds, Action::Transfer(Work::Copy))
            }
            (State::InRounds, outcome) => self.go_round(outcome, table, now)?,
            (State::BeforeCommit(commit), _) => (State::Ending, Action::Commit(commit)),
            (state, outcome) => {
                return Err(Error::internal(format!("the mover got {outcome:?} while {state:?}")));
            }
        })
    }

    fn go_round(&mut self, outcome: Outcome, table: &Table, now: Moment) -> Result<(State, Action)> {
        let from = self.donor()?;
        let next =
            self.rounds.next(outcome, self.order.is_in_critical_section(table), now).map_err(|failure| {
                let stays = format!("the chunk stays on {}", table.shard_name(from));
                let to = Vec::from_iter(self.order.spec.recipients().iter().map(|to| table.shard_name(to)));
                failure.into_error(&stays, &to.join(" or "), self.hold_limit)
            })?;
        if self.rounds.take_gain() {
            self.attempts.note_gain();
        }
        let action = match next {
            Next::Work(work) => Action::Transfer(work),
            Next::Pause(duration) => Action::Pause(duration),
            Next::Reach(step) => Action::Reach(step),
            Next::EnterCriticalSection { insists } => {
                Action::Commit(MoveStep::EnterCriticalSection { insists })
            }
            Next::Drain => Action::Pass(vec![self.drain(table)?]),
            Next::Ready(Outcome::Concluded(conclusion)) => {
                let reply = raw! { "millis" => now.since(self.began).as_millis() as i64, "ok" => 1.0 };
                let commit = MoveStep::CommitMigration { from, conclusion, reply };
                return Ok((State::BeforeCommit(commit), Action::Reach(hooks::Step::BeforeCommit)));
            }
            Next::Ready(outcome) => return Err(Error::internal(format!("the mover concluded {outcome:?}"))),
        };
        Ok((State::InRounds, action))
    }

    fn start(&mut self, table: &Table) -> Result<(State, Action)> {
        let (_, chunks) = self.order.chunks(table)?;
        let from = *self.from.insert(chunks[0].0.shard);
        if self.order.is_announced(table) {
            return Ok((State::Resuming, Action::Commit(MoveStep::Resume)));
        }
        if !self.order.incoming(table).is_empty() {
            return Ok((State::Starting, Action::Commit(MoveStep::RollBack { reply: None })));
        }
        if chunks.iter().all(|(_, to)| *to == from) {
            return Ok((
                State::Ending,
                Action::Commit(MoveStep::RollBack { reply: Some(raw! { "millis" => 0, "ok" => 1.0 }) }),
            ));
        }
        if chunks.iter().any(|(_, to)| *to == from) {
            return Err(Error::new(
                Code::CONFLICTING_OPERATION,
                "the chunks have moved since this move was planned",
            ));
        }
        let mut in_the_way = Vec::new();
        for member in self.order.members(table) {
            in_the_way.extend(member.spec.copies_in_the_way(table.sharded(&member.namespace)?));
        }
        if let Some(blockage) = in_the_way.iter().find_map(|old| old.record.blockage()) {
            return Err(Error::new(Code::OPERATION_FAILED, format!("the chunk stays, since {blockage}")));
        }
        if !in_the_way.is_empty() {
            return Ok((State::Starting, Action::AwaitRouting(table.version)));
        }
        self.order.check_allowed(table)?;
        Ok((State::Preparing, Action::Prepare { from }))
    }

    fn begin(&self, table: &Table, resumes: bool) -> Result<Action> {
        let token = self.order.incoming(table).first().and_then(|incoming| incoming.record.token);
        let token = token.ok_or_else(|| Error::internal("the move isn't announced"))?;
        Ok(Action::Begin { from: self.donor()?, token, resumes })
    }

    fn fail(&mut self, error: &Error, is_reopening: bool, table: &Table) -> (State, Action) {
        match self.attempts.after(error, self.order.is_announced(table), is_reopening) {
            Recovery::Resume => return (State::Resuming, Action::Commit(MoveStep::Resume)),
            Recovery::Restart => {
                return (State::RollingBack, Action::Commit(MoveStep::RollBack { reply: None }));
            }
            Recovery::GiveUp => {}
        }
        // The shard's own code would tell a driver something about the proxy.
        let error = if error.is_from_shard() {
            &Error::new(Code::OPERATION_FAILED, format!("the move failed: {error}"))
        } else {
            error
        };
        (State::Ending, Action::Commit(MoveStep::RollBack { reply: Some(error.to_reply()) }))
    }

    fn donor(&self) -> Result<ShardId> {
        self.from.ok_or_else(|| Error::internal("the move hasn't started"))
    }

    /// Passes once the donor has no write from before this table.
    fn drain(&self, table: &Table) -> Result<Barrier> {
        Ok(self.barrier(table, self.donor()?, Awaited::Writes))
    }

    fn barrier(&self, table: &Table, shard: ShardId, awaited: Awaited) -> Barrier {
        let of = |own: &Move| barrier(table, table.version, &own.namespace, shard, awaited);
        let namespaces = self.order.members(table).iter().flat_map(|own| of(own).namespaces).collect();
        Barrier { namespaces, ..of(&self.order) }
    }
}

impl Action {
    pub fn name(&self) -> &'static str {
        match self {
            Action::Commit(MoveStep::Announce(_)) => "announce",
            Action::Commit(MoveStep::Resume) => "resume",
            Action::Commit(MoveStep::EnterCriticalSection { .. }) => "hold",
            Action::Commit(MoveStep::CommitMigration { .. }) => "commit",
            Action::Commit(MoveStep::RollBack { reply: None }) => "roll back",
            Action::Commit(MoveStep::RollBack { .. }) => "end",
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
