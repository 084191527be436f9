//! Keeps the chunks of a collection moving.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use bson::{Document, doc};
use mongodb::Client;
use rand::Rng;
use rand::rngs::SmallRng;
use tokio::time::sleep;

use super::SHARDS;
use super::clients::{Workload, describe};
use super::history::{Event, Move, SECOND, Span, Time};

/// All movers rest at the same times, for long enough that a collection can settle and lose its filters.
const PERIOD: Time = 20 * SECOND;
const REST: Time = 3 * SECOND;

/// For how much of the span no move was to begin.
pub fn rest_within(span: Span) -> Time {
    let rested_by = |time: Time| time / PERIOD * REST + (time % PERIOD).min(REST);
    rested_by(span.end).saturating_sub(rested_by(span.start))
}

/// Shared by a collection's movers.
pub struct Chunk {
    record: Document,
    /// Modulo the shards, where it was last sent. A move to the same shard would do nothing.
    hops: AtomicUsize,
}

impl Chunk {
    pub fn new(record: Document) -> Self {
        Chunk { record, hops: AtomicUsize::new(0) }
    }

    fn next_shard(&self, rng: &mut SmallRng) -> String {
        let hop = rng.random_range(1..SHARDS);
        format!("rs{}", (self.hops.fetch_add(hop, Relaxed) + hop) % SHARDS)
    }
}

pub async fn run(
    workload: Arc<Workload>,
    proxy: Client,
    namespace: String,
    chunks: Arc<[Chunk]>,
    mut rng: SmallRng,
) -> Result<()> {
    let recorder = &workload.recorder;
    while !workload.stop.is_cancelled() {
        sleep(Duration::from_micros(REST.saturating_sub(recorder.now() % PERIOD))).await;
        let chunk = &chunks[rng.random_range(0..chunks.len())];
        let bounds = vec![chunk.record.get("min"), chunk.record.get("max")];
        let command = doc! { "moveChunk": &namespace, "bounds": bounds, "to": chunk.next_shard(&mut rng) };
        let (admin, start) = (proxy.database("admin"), recorder.now());
        let moving = admin.run_command(command).into_future();
        let Some(reply) = workload.stop.run_until_cancelled(moving).await else { break };
        let error = reply.err().map(|error| describe(&error));
        let pause = Duration::from_millis(if error.is_some() { 500 } else { 0 });
        recorder.record(Event::Move(Move { span: recorder.since(start), error }))?;
        sleep(pause).await;
    }
    Ok(())
}
