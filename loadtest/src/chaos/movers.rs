//! Keeps the chunks of a collection moving.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use bson::oid::ObjectId;
use bson::{Document, bson, doc};
use futures_util::TryStreamExt;
use mongodb::error::Result as DriverResult;
use mongodb::{Client, Database};
use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use tokio::time::sleep;

use super::SHARDS;
use super::clients::Workload;
use super::history::{Event, Move, SECOND, Span, Time};
use super::outcomes::describe;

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
    catalog: Database,
    namespace: String,
    chunks: Arc<[Chunk]>,
    mut rng: SmallRng,
) -> Result<()> {
    let recorder = &workload.recorder;
    while !workload.stop.is_cancelled() {
        sleep(Duration::from_micros(REST.saturating_sub(recorder.now() % PERIOD))).await;
        let start = recorder.now();
        let moving = async {
            if rng.random_ratio(1, 3) {
                return move_several(&catalog, &namespace, &mut rng).await;
            }
            let chunk = &chunks[rng.random_range(0..chunks.len())];
            let bounds = vec![chunk.record.get("min"), chunk.record.get("max")];
            let command =
                doc! { "moveChunk": &namespace, "bounds": bounds, "to": chunk.next_shard(&mut rng) };
            proxy.database("admin").run_command(command).await.and(Ok(None))
        };
        let Some(reply) = workload.stop.run_until_cancelled(moving).await else { break };
        let error = reply.unwrap_or_else(|error| Some(describe(&error)));
        let pause = Duration::from_millis(if error.is_some() { 500 } else { 0 });
        recorder.record(Event::Move(Move { span: recorder.since(start), error }))?;
        sleep(pause).await;
    }
    Ok(())
}

/// Moves up to two chunks of one shard in one pass, and gives the cause if that fails. Only the balancer
/// asks for such moves, and it would find no shard idle here, so this queues the job as it does.
async fn move_several(
    catalog: &Database,
    namespace: &str,
    rng: &mut SmallRng,
) -> DriverResult<Option<String>> {
    let chunks = catalog.collection::<Document>("chunks");
    let mut chunks: Vec<Document> = chunks.find(doc! { "ns": namespace }).await?.try_collect().await?;
    chunks.shuffle(rng);
    let Some(from) =
        (0..SHARDS).find(|from| chunks[0].get_str("shard").is_ok_and(|name| name == format!("rs{from}")))
    else {
        return Ok(Some("a chunk is on an unknown shard".to_owned()));
    };
    let own = chunks.iter().filter(|chunk| chunk.get("shard") == chunks[0].get("shard")).zip(1..SHARDS);
    let mut ranges = own.map(|(chunk, hop)| {
        (doc! { "min": chunk.get("min"), "max": chunk.get("max") }, ((from + hop) % SHARDS) as i32)
    });
    let (bounds, to) = ranges.next().unwrap_or_default();
    let others = Vec::from_iter(ranges.map(|(bounds, to)| bson!([bounds, to])));
    let task =
        doc! { "move": { "uuid": chunks[0].get("uuid"), "bounds": bounds, "to": to, "others": others } };
    let (jobs, id) = (catalog.collection::<Document>("jobs"), ObjectId::new());
    jobs.insert_one(
        doc! { "_id": id, "scope": namespace, "task": task, "started": false, "cancelled": false },
    )
    .await?;
    loop {
        sleep(Duration::from_millis(50)).await;
        let Some(job) = jobs.find_one(doc! { "_id": id }).await? else {
            return Ok(Some("a failover rolled the job back".to_owned()));
        };
        if let Ok(reply) = job.get_binary_generic("reply") {
            return Ok(Document::from_reader(&reply[..])?.get_str("errmsg").ok().map(str::to_owned));
        }
    }
}
