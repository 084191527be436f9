//! Sends a request again after an overloaded member has shed it, as drivers do.

use std::time::Duration;

use super::Pooled;
use crate::core::error::{Result, is_shed};
use crate::core::wire::{Doc, DocBuf, Sequence};

/// Retries are few, since each adds to the load and the request keeps its pin meanwhile.
const RETRIES_MAX: u32 = 3;
const FIRST_PAUSE_MAX: Duration = Duration::from_millis(100);

/// Counts the retries of one request.
#[derive(Default)]
pub struct Backoff(u32);

impl Backoff {
    /// The pause before the next attempt, or `None` once the retries are used up.
    pub fn next_pause(&mut self) -> Option<Duration> {
        let longest = (self.0 < RETRIES_MAX).then(|| FIRST_PAUSE_MAX * (1 << self.0))?;
        self.0 += 1;
        // The jitter keeps the requests that were shed together from coming back together.
        Some(longest.mul_f64(rand::random()))
    }

    fn pause_after(&mut self, reply: Doc) -> Option<Duration> {
        is_shed(reply).then(|| self.next_pause()).flatten()
    }
}

impl Pooled {
    /// Like [`Pooled::exchange`], for a request that no client's driver would retry for us.
    pub async fn exchange_with_backoff(&mut self, body: DocBuf, sequences: &[Sequence]) -> Result<DocBuf> {
        let mut backoff = Backoff::default();
        loop {
            let reply = self.exchange(body.clone(), sequences).await?;
            match backoff.pause_after(reply.doc()) {
                Some(pause) => tokio::time::sleep(pause).await,
                None => return Ok(reply),
            }
        }
    }
}
