//! One shard's events, and how far the client has got in them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::reader::{Fetch, Fetched, Request, StreamReader};
use super::tail::Follower;
use crate::cluster::context::Cluster;
use crate::core::error::Result;
use crate::core::plan::watch::relocation::Departures;
use crate::core::plan::watch::token::{Position, time_of};
use crate::core::routing::ShardId;
use crate::core::wire::{Doc, DocBuf, Timestamp, pack, unpack};

/// The longest wait on a shard that has no tail to say when it has events.
pub const POLL_WAIT_MAX: Duration = Duration::from_millis(500);
/// The wait on a member that has yet to get what the tail has seen on the primary.
const LAG_WAIT: Duration = Duration::from_millis(10);
/// A cursor that the tail has outrun by this much is closed, since it would have to scan all that it has skipped.
const IDLE_SECONDS_MAX: u32 = 5;

pub struct ShardEvents {
    pub shard: ShardId,
    /// The last position that the shard itself has given. `None` stands for now, until it has said when that is.
    pub position: Option<Position>,
    /// The time of a position that the client's token gave apart from its cut.
    pub exception: Option<Timestamp>,
    pub follower: Option<Follower>,
    /// Whether the position is one that the client gave as `resumeAfter`, which only the shard can check.
    pub resumes: bool,
    /// If the shard has left the cluster, its address and its time when it left.
    pub left: Option<(String, Timestamp)>,
    /// The time of a hidden event that an `invalidate` follows. No resume token may stand between the two, or
    /// a stream resumed from it would take the `invalidate` for real.
    pub muted: Option<Timestamp>,
    /// The client has had every event before this time.
    next: Timestamp,
    /// The tail has seen a write that the stream hasn't, or there is no tail.
    has_news: bool,
    /// Whether the last fetch brought no event.
    was_empty: bool,
    events: VecDeque<DocBuf>,
    departures: Departures,
    /// The shard's resume token after the last of `events`, and whether it has no more events of that time.
    ahead: Option<(DocBuf, bool)>,
    state: State,
}

enum State {
    Idle(Option<StreamReader>),
    Fetching,
    Failed,
}

impl ShardEvents {
    pub fn new(shard: ShardId, position: Option<Position>) -> ShardEvents {
        ShardEvents {
            shard,
            next: position.as_ref().map_or(unpack(0), Position::time),
            position,
            exception: None,
            follower: None,
            resumes: false,
            left: None,
            muted: None,
            has_news: true,
            was_empty: false,
            events: VecDeque::new(),
            departures: Departures::default(),
            ahead: None,
            state: State::Idle(None),
        }
    }

    pub fn start_at(&mut self, position: Position) {
        (self.next, self.position) = (position.time(), Some(position));
    }

    /// Where a stream goes on, if it is opened again now.
    pub fn resume_position(&self) -> Option<Position> {
        let own = self.position.as_ref()?;
        Some(if own.time() >= self.next { own.clone() } else { Position::From(self.next) })
    }

    /// The next event, with its time. What a replica set does after it has left is not the cluster's.
    pub fn head(&self) -> Option<(Timestamp, &DocBuf)> {
        self.front().filter(|(time, _)| self.left.as_ref().is_none_or(|(_, left)| time <= left))
    }

    fn front(&self) -> Option<(Timestamp, &DocBuf)> {
        let event = self.events.front()?;
        Some((time_of(event.doc().doc("_id")?)?, event))
    }

    /// The earliest time that the shard's next event can have.
    pub fn frontier(&self) -> Timestamp {
        self.front().map_or(self.next, |(time, _)| time)
    }

    /// Whether the client has had every event up to this time.
    pub fn has_passed(&self, time: Timestamp) -> bool {
        self.frontier() > time
    }

    pub fn has_ended(&self) -> bool {
        self.left.as_ref().is_some_and(|(_, left)| self.has_passed(*left))
    }

    pub fn is_hungry(&self) -> bool {
        self.events.is_empty() && self.has_news && !matches!(self.state, State::Fetching) && !self.has_ended()
    }

    /// Moves on as far as the tail shows nothing to be watched, and tells whether that was any further.
    pub fn follow_tail(&mut self) -> bool {
        let span = self.follower.as_mut().and_then(Follower::quiet_span);
        let reached = span.filter(|(written, _)| *written < self.next).map(|(_, reached)| reached);
        self.has_news = reached.is_none();
        let State::Idle(reader) = &mut self.state else { return false };
        let Some(reached) = reached.filter(|reached| self.events.is_empty() && *reached >= self.next) else {
            return false;
        };
        (self.next, self.was_empty) = (unpack(pack(reached) + 1), false);
        if self.position.as_ref().is_some_and(|own| own.time().time + IDLE_SECONDS_MAX < reached.time) {
            *reader = None;
        }
        true
    }

    /// Stops relying on the tail until [`ShardEvents::follow_tail`] is called again.
    pub fn poll(&mut self) {
        self.has_news = true;
    }

    pub fn fetch(
        &mut self,
        cluster: &Arc<Cluster>,
        request: &Arc<Request>,
        size: usize,
        wait: Duration,
    ) -> impl Future<Output = (ShardId, Result<Fetched>)> + use<> {
        let (reader, has_failed) = match std::mem::replace(&mut self.state, State::Fetching) {
            State::Idle(reader) => (reader, false),
            _ => (None, true),
        };
        let wait = match self.follower.as_mut().map(Follower::quiet_span) {
            Some(Some(_)) if self.was_empty => LAG_WAIT,
            Some(Some(_)) => Duration::ZERO,
            // With only one shard, no other's events wait for this one's position.
            None if self.left.is_none() => wait,
            _ => wait.min(POLL_WAIT_MAX),
        };
        let fetch = Fetch {
            cluster: cluster.clone(),
            request: request.clone(),
            shard: self.shard,
            former: self.left.as_ref().map(|(seed, _)| seed.clone()),
            position: self.resume_position(),
            resumes: std::mem::take(&mut self.resumes),
            size,
            wait,
        };
        async move {
            if has_failed {
                sleep(POLL_WAIT_MAX).await;
            }
            (fetch.shard, fetch.run(reader).await)
        }
    }

    pub fn receive(&mut self, Fetched { reader, mut events, token, is_at_end }: Fetched) {
        events.retain(|event| !self.departures.hides(event.doc()));
        (self.state, self.events, self.ahead) =
            (State::Idle(reader), events.into(), Some((token, is_at_end)));
        self.was_empty = is_at_end;
        self.settle();
    }

    pub fn rest(&mut self) {
        self.state = State::Failed;
    }

    /// Moves past the next event, whether the client got it or it was hidden.
    pub fn advance(&mut self) {
        if let Some(event) = self.events.pop_front() {
            self.move_to(event.doc().doc("_id").unwrap_or(Doc::EMPTY).to_buf(), false);
        }
    }

    /// Catches up with the shard's own position, which also moves when nothing watched happens.
    pub fn settle(&mut self) {
        if self.events.is_empty()
            && let Some((token, is_at_end)) = self.ahead.take()
        {
            self.move_to(token, is_at_end);
        }
    }

    fn move_to(&mut self, token: DocBuf, is_at_end: bool) {
        if self.muted.is_none() || time_of(token.doc()) > self.muted {
            let position = Position::After(token);
            self.next = self.next.max(unpack(pack(position.time()) + u64::from(is_at_end)));
            (self.position, self.muted) = (Some(position), None);
        }
    }

    pub fn buffered_bytes(&self) -> usize {
        self.events.iter().map(|event| event.bytes().len()).sum()
    }
}
