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
/// The smallest chunk size, so that the readings are enough for the balancer to spread them.
const CHUNK_MEGABYTES: i32 = 1;
/// A pause before and after the moves, so that the writers also run on the first and the last placement.
const AROUND_MOVE: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(200);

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
    say("Sharded them in place by a hash of device".into())?;

    let started = Instant::now();
    let writers = Writers::new(readings.clone());
    let done = AtomicBool::new(false);
    let moves = async {
        let moved = spread(client, &sets[0]).await;
        done.store(true, Ordering::Relaxed);
        moved
    };
    let (moved, ledger) = tokio::try_join!(moves, writers.run_until(&done))?;
    say(format!(
        "The balancer moved {moved} chunks in {:.1} s under {WRITERS} writers, with no error; the slowest write took {} ms",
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
    let key = doc! { "device": "hashed" };
    let index = IndexModel::builder().keys(key.clone()).build();
    readings.create_index(index).await.context("can't index the shard key")?;
    admin(client, doc! { "shardCollection": NAMESPACE, "key": key }).await.map(drop)
}

/// Waits until the balancer has evened the shards out and no copy is left. Returns how many chunks moved.
async fn spread(client: &Client, first: &ReplicaSet) -> Result<usize> {
    let bar = progress("Spreading", 2)?;
    sleep(AROUND_MOVE).await;
    admin(client, doc! { "configureCollectionBalancing": NAMESPACE, "chunkSize": CHUNK_MEGABYTES }).await?;
    while !admin(client, doc! { "balancerCollectionStatus": NAMESPACE })
        .await?
        .get_bool("balancerCompliant")?
    {
        sleep(POLL).await;
    }
    bar.inc(1);
    admin(client, doc! { "cleanupOrphaned": NAMESPACE }).await?;
    bar.inc(1);
    sleep(AROUND_MOVE).await;
    Ok(chunks(client).await?.iter().filter(|chunk| chunk.shard != first.name()).count())
}

#[derive(serde::Deserialize)]
struct Chunk {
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
