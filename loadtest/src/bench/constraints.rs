//! What a unique index across shards adds to an insert.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bson::{doc, rawdoc};

use super::cluster::Cluster;
use super::data::{self, DATABASE};
use super::figures::{markdown, median, rounded};
use super::wire::Connection;

const SHARDS: [usize; 2] = [3, 20];
const BATCHES: [i64; 2] = [1, 100];
/// The two collections have the same index, but only the second one's is unique.
const NAMES: [&str; 2] = ["indexed", "unique"];
const LENGTH: Duration = Duration::from_secs(8);

pub async fn run(program: &Path) -> Result<()> {
    let mut rows = Vec::new();
    for shards in SHARDS {
        let cluster = Cluster::shardgate(program, shards).await?;
        for name in NAMES {
            cluster.spread(name, 0).await?;
            let index = doc! { "key": { "mail": 1 }, "name": "mail", "unique": name == NAMES[1] };
            cluster
                .client
                .database(DATABASE)
                .run_command(doc! { "createIndexes": name, "indexes": [index] })
                .await?;
        }
        let (mut connection, mut stored) = (Connection::open(&cluster.address).await?, 0);
        for batch in BATCHES {
            let [plain, unique] = latencies(&mut connection, &mut stored, batch).await?;
            rows.push([
                shards.to_string(),
                batch.to_string(),
                rounded(plain),
                rounded(unique),
                rounded(unique / plain),
            ]);
        }
        for name in NAMES {
            let count = data::collection(&cluster.client, name).count_documents(doc! {}).await?;
            ensure!(count.cast_signed() == stored, "{name} has {count} of {stored} documents");
        }
    }
    println!("{}", markdown(["Shards", "Documents", "Plain index, ms", "Unique index, ms", "Ratio"], rows));
    Ok(())
}

/// The median for each collection, in milliseconds. They take turns, so that the machine's speed cancels out.
async fn latencies(connection: &mut Connection, stored: &mut i64, batch: i64) -> Result<[f64; 2]> {
    let (mut times, end) = (NAMES.map(|_| Vec::new()), Instant::now() + LENGTH);
    let make =
        |id: i64| rawdoc! { "_id": id, "mail": format!("user{id}@example.com"), "text": "x".repeat(200) };
    while Instant::now() < end {
        for (name, times) in NAMES.iter().zip(&mut times) {
            let began = Instant::now();
            data::insert_with(connection, name, *stored..*stored + batch, make, false).await?;
            times.push(began.elapsed().as_secs_f64() * 1e3);
        }
        *stored += batch;
    }
    let [plain, unique] = times.map(|own| median(&own).context("no insert was timed"));
    Ok([plain?, unique?])
}
