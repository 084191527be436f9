//! One shard's events, and how far the client has got in them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::SHARD_WAIT_MAX;
use super::reader::{Fetch, Fetched, Request, StreamReader};
use crate::cluster::context::Cluster;
use crate::core::error::Result;
use crate::core::plan::watch::token::{Position, time_of};
use crate::core::routing::ShardId;
use crate::core::wire::{Doc, DocBuf, Timestamp};

pub struct ShardEvents {
    pub shard: ShardId,
    /// The client's position. `None` stands for now, until the shard has said when that is.
    pub position: Option<Position>,
    /// Whether the position is one that the client gave as `resumeAfter`, which only the shard can check.
    pub resumes: bool,
    /// If the shard has left the cluster, its address and its time when it left.
    pub left: Option<(String, Timestamp)>,
    /// The time of a hidden event that an `invalidate` follows. No resume token may stand between the two, or
    /// a stream resumed from it would take the `invalidate` for real.
    pub muted: Option<Timestamp>,
    events: VecDeque<DocBuf>,
    /// The shard's resume token after the last of `events`.
    ahead: Option<DocBuf>,
    state: State,
}

enum State {
    Idle(Option<StreamReader>),
    Fetching,
    Failed,
}

impl ShardEvents {
    pub fn new(shard: ShardId, position: Option<Position>) -> ShardEvents {
        let (events, state) = (VecDeque::new(), State::Idle(None));
        ShardEvents { shard, position, resumes: false, left: None, muted: None, events, ahead: None, state }
    }

    /// The next event, with its time. What a replica set does after it has left is not the cluster's.
    pub fn head(&self) -> Option<(Timestamp, &DocBuf)> {
        self.front().filter(|(time, _)| self.left.as_ref().is_none_or(|(_, left)| time <= left))
    }

    fn front(&self) -> Option<(Timestamp, &DocBuf)> {
        let event = self.events.front()?;
        Some((time_of(event.doc().doc("_id")?)?, event))
    }

    /// Whether the client has had every event up to this time.
    pub fn has_passed(&self, time: Timestamp) -> bool {
        match self.front() {
            Some((next, _)) => next > time,
            None => self.position.as_ref().is_some_and(|position| position.has_passed(time)),
        }
    }

    pub fn is_hungry(&self) -> bool {
        let has_ended = self.left.as_ref().is_some_and(|(_, left)| self.has_passed(*left));
        self.events.is_empty() && !matches!(self.state, State::Fetching) && !has_ended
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
        let fetch = Fetch {
            cluster: cluster.clone(),
            request: request.clone(),
            shard: self.shard,
            former: self.left.as_ref().map(|(seed, _)| seed.clone()),
            position: self.position.clone(),
            resumes: std::mem::take(&mut self.resumes),
            size,
            wait,
        };
        async move {
            if has_failed {
                sleep(SHARD_WAIT_MAX).await;
            }
            (fetch.shard, fetch.run(reader).await)
        }
    }

    pub fn receive(&mut self, Fetched { reader, events, token }: Fetched) {
        (self.state, self.events, self.ahead) = (State::Idle(reader), events.into(), Some(token));
        self.settle();
    }

    pub fn rest(&mut self) {
        self.state = State::Failed;
    }

    /// Moves past the next event, whether the client got it or it was hidden.
    pub fn advance(&mut self) {
        if let Some(event) = self.events.pop_front() {
            self.move_to(event.doc().doc("_id").unwrap_or(Doc::EMPTY).to_buf());
        }
    }

    /// Catches up with the shard's own position, which also moves when nothing watched happens.
    pub fn settle(&mut self) {
        if self.events.is_empty()
            && let Some(token) = self.ahead.take()
        {
            self.move_to(token);
        }
    }

    fn move_to(&mut self, token: DocBuf) {
        if self.muted.is_none() || time_of(token.doc()) > self.muted {
            (self.position, self.muted) = (Some(Position::After(token)), None);
        }
    }

    pub fn buffered_bytes(&self) -> usize {
        self.events.iter().map(|event| event.bytes().len()).sum()
    }
}
