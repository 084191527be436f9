//! Sends the parts of a command to shards that may shed them.
//!
//! A driver sends any command again if its error has the label `RetryableError`. That is safe only if
//! no other part of the command has run, so the proxy retries a shed part itself, and counts the rest.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::{Instant, sleep};

use super::{Answer, Caller, Purpose};
use crate::cluster::backend::Backoff;
use crate::core::error::{Result, is_shed};
use crate::core::routing::ShardId;
use crate::core::wire::{Doc, Sequence};
use crate::support::future::boxed;

/// How many of a request's steps may have changed something.
#[derive(Default)]
pub struct Effects(AtomicU32);

impl Effects {
    pub fn are_possible(&self) -> bool {
        self.0.load(Relaxed) > 0
    }
}

impl Caller<'_> {
    /// Sends a command that is one part of the client's. A shard's own error comes back as a reply.
    pub async fn send(
        &self,
        id: ShardId,
        body: Doc<'_>,
        sequences: &[Sequence],
        purpose: Purpose<'_>,
    ) -> Result<Answer> {
        let (is_change, mut backoff) =
            (matches!(purpose, Purpose::Write | Purpose::Release), Backoff::default());
        loop {
            // It counts from before it is sent, since its answer may never come.
            if is_change {
                self.note_effect();
            }
            let answer = self.relay(id, body, sequences, purpose).await?;
            if !is_shed(answer.reply.doc()) {
                return Ok(answer);
            }
            if let Some(effects) = self.effects.filter(|_| is_change) {
                effects.0.fetch_sub(1, Relaxed);
            }
            let is_in_time =
                |pause: &_| self.deadline.is_none_or(|deadline| Instant::now() + *pause < deadline);
            match backoff.next_pause().filter(is_in_time) {
                Some(pause) => boxed(|| sleep(pause)).await,
                None => return Ok(answer),
            }
        }
    }

    /// From now on, no error may tell the client that its command didn't run.
    pub fn note_effect(&self) {
        self.effects.inspect(|effects| _ = effects.0.fetch_add(1, Relaxed));
    }
}
