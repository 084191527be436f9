//! The demo: shards a collection in place and spreads it out while writers run.
//!
//! It is an ordinary client, and sends the proxy only what it would send to mongos.

mod audit;
mod writers;

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use bson::{Document, doc};
use futures_util::TryStreamExt;
use indicatif::HumanCount;
use mongodb::{Client, Collection, IndexModel};
use shardgate::dev::ReplicaSet;
use tokio::time::{Instant, sleep};

use self::audit::Audit;
use self::writers::{LOADED, WRITERS, Writers, reading};
use super::progress;

const DATABASE: &str = "iot";
const COLLECTION: &str = "readings";
const NAMESPACE: &str = "iot.readings";
const LOAD_BATCH: usize = 2000;
const CHUNKS: i64 = 12;

/// Lets the writers meet each placement of the chunks, the first and the last too.
const BETWEEN_MOVES: Duration = Duration::from_millis(500);

/// Expects the sets to be shards already. Fails unless they hold exactly the acknowledged writes.
pub async fn run(client: &Client, sets: &[ReplicaSet]) -> Result<()> {
    let readings = client.database(DATABASE).collection(COLLECTION);
    admin(client, doc! { "enableSharding": DATABASE, "primaryShard": sets[0].name() }).await?;
    load(&readings).await.context("can't load the readings")?;
    say(format!(
        "Loaded {} device readings into {NAMESPACE} on {}",
        HumanCount(LOADED as u64),
        sets[0].name()
    ))?;

    shard(client, &readings).await?;
    say(format!("Sharded them in place by a hash of device, into {CHUNKS} chunks"))?;

    let started = Instant::now();
    let writers = Writers::new(readings.clone());
    let done = AtomicBool::new(false);
    let moves = async {
        let moved = spread(client, sets).await;
        done.store(true, Ordering::Relaxed);
        moved
    };
    let (moved, ledger) = tokio::try_join!(moves, writers.run_until(&done))?;
    say(format!(
        "Moved {moved} chunks in {:.1} s under {WRITERS} writers, with no error; the slowest write took {} ms",
        started.elapsed().as_secs_f64(),
        ledger.slowest.as_millis()
    ))?;

    let audit = Audit::take(sets, &chunks(client).await?, &readings, ledger).await?;
    say(format!("\n{audit}"))?;
    audit.verdict()?;
    say("Each acknowledged write is on the shards exactly once.\n".into())
}

async fn load(readings: &Collection<Document>) -> Result<()> {
    let bar = progress("Loading", LOADED as u64)?;
    for first in (0..LOADED).step_by(LOAD_BATCH) {
        let stored = readings.insert_many((first..LOADED).take(LOAD_BATCH).map(reading)).await?;
        bar.inc(stored.inserted_ids.len() as u64);
    }
    Ok(())
}

async fn shard(client: &Client, readings: &Collection<Document>) -> Result<()> {
    let bar = progress("Sharding", CHUNKS as u64)?;
    let key = doc! { "device": "hashed" };
    let index = IndexModel::builder().keys(key.clone()).build();
    readings.create_index(index).await.context("can't index the shard key")?;
    admin(client, doc! { "shardCollection": NAMESPACE, "key": key }).await?;
    // Hashes fill all of i64, so equal steps around zero give chunks of about equal size.
    let step = i64::MAX / (CHUNKS / 2);
    for n in 1 - CHUNKS / 2..CHUNKS / 2 {
        bar.inc(1);
        admin(client, doc! { "split": NAMESPACE, "middle": { "device": n * step } }).await?;
    }
    Ok(())
}

/// Deals the chunks out to the sets in turn, and returns how many had to move.
async fn spread(client: &Client, sets: &[ReplicaSet]) -> Result<usize> {
    let chunks = chunks(client).await?;
    let targets = sets.iter().map(ReplicaSet::name).cycle();
    let moves: Vec<_> = chunks.iter().zip(targets).filter(|(chunk, to)| chunk.shard != *to).collect();
    let bar = progress("Moving", moves.len() as u64)?;
    sleep(BETWEEN_MOVES).await;
    for &(chunk, to) in &moves {
        bar.set_message(format!("{} → {to}", chunk.shard));
        let bounds = vec![&chunk.min, &chunk.max];
        admin(client, doc! { "moveChunk": NAMESPACE, "bounds": bounds, "to": to, "_waitForDelete": true })
            .await?;
        bar.inc(1);
        sleep(BETWEEN_MOVES).await;
    }
    Ok(moves.len())
}

#[derive(serde::Deserialize)]
struct Chunk {
    min: Document,
    max: Document,
    shard: String,
}

async fn chunks(client: &Client) -> Result<Vec<Chunk>> {
    let config = client.database("config");
    let entry = config.collection::<Document>("collections").find_one(doc! { "_id": NAMESPACE }).await?;
    let uuid = entry.and_then(|mut entry| entry.remove("uuid"));
    let uuid = uuid.with_context(|| format!("config.collections doesn't list {NAMESPACE}"))?;
    let chunks = config.collection("chunks").find(doc! { "uuid": uuid }).sort(doc! { "min": 1 }).await?;
    Ok(chunks.try_collect().await?)
}

async fn admin(client: &Client, command: Document) -> Result<Document> {
    client.database("admin").run_command(command.clone()).await.with_context(|| format!("{command} failed"))
}

fn say(line: String) -> Result<()> {
    Ok(writeln!(io::stdout(), "{line}")?)
}
