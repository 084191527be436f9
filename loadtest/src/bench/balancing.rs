//! How long the balancer takes to spread a collection, and resharding to give a small one a new key.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bson::{Document, doc};
use comfy_table::Table;
use futures_util::TryStreamExt;
use mongodb::{Client, Collection, IndexModel};
use tokio::time::sleep;

use super::cluster::Cluster;
use crate::verdict;

const SHARDS: usize = 3;
const SPREAD_DOCUMENTS: i64 = 40_000;
const RESHARD_DOCUMENTS: i64 = 1000;
const DOCUMENT_BYTES: usize = 500;
const RESHARD_LIMIT: Duration = Duration::from_secs(5);
const SPREAD_PATIENCE: Duration = Duration::from_secs(600);

#[derive(clap::Parser)]
pub struct Args {
    /// Reshard on mongos too, which waits five minutes whatever the size
    #[arg(long)]
    reshard_on_mongos: bool,
}

struct Measured {
    spread: Duration,
    /// The documents that each shard then owns.
    owned: Vec<i64>,
    reshard: Option<Duration>,
}

/// Returns whether both targets were met.
pub async fn run(program: &Path, args: &Args) -> Result<bool> {
    let ours = measure(Cluster::shardgate(program, SHARDS).await?, true).await?;
    let theirs = measure(Cluster::mongos(SHARDS).await?, args.reshard_on_mongos).await?;
    let mut table = Table::new();
    table.set_header(["Router", "Spread 40,000 documents", "Documents by shard", "Reshard 1,000"]);
    let seconds = |time: Duration| format!("{:.1} s", time.as_secs_f64());
    for (name, measured) in [("shardgate", &ours), ("mongos", &theirs)] {
        let reshard = measured.reshard.map_or("not run".to_owned(), seconds);
        table.add_row([name.to_owned(), seconds(measured.spread), format!("{:?}", measured.owned), reshard]);
    }
    let (spreads, reshards) = (ours.spread <= theirs.spread, ours.reshard < Some(RESHARD_LIMIT));
    println!(
        "{table}\nSpreads no slower than mongos: {}\nReshards in under 5 s: {}",
        verdict(spreads),
        verdict(reshards)
    );
    Ok(spreads && reshards)
}

async fn measure(cluster: Cluster, reshards: bool) -> Result<Measured> {
    eprintln!("Balancing on {}", cluster.name());
    let client = cluster.client.clone();
    let admin = client.database("admin");
    let settings = client.database("config").collection::<Document>("settings");
    settings.update_one(doc! { "_id": "chunksize" }, doc! { "$set": { "value": 1 } }).upsert(true).await?;
    let large = load(&client, "large", SPREAD_DOCUMENTS).await?;
    admin.run_command(doc! { "shardCollection": "balancing.large", "key": { "k": 1 } }).await?;
    let began = Instant::now();
    admin.run_command(doc! { "balancerStart": 1 }).await?;
    while !admin
        .run_command(doc! { "balancerCollectionStatus": "balancing.large" })
        .await?
        .get_bool("balancerCompliant")?
    {
        ensure!(began.elapsed() < SPREAD_PATIENCE, "{} never balanced the collection", cluster.name());
        sleep(Duration::from_millis(250)).await;
    }
    let spread = began.elapsed();
    admin.run_command(doc! { "balancerStop": 1 }).await?;
    check(&large, SPREAD_DOCUMENTS).await?;
    let pipeline = [
        doc! { "$shardedDataDistribution": {} },
        doc! { "$match": { "ns": "balancing.large" } },
        doc! { "$unwind": "$shards" },
        doc! { "$sort": { "shards.shardName": 1 } },
        doc! { "$project": { "n": { "$toLong": "$shards.numOwnedDocuments" } } },
    ];
    let rows: Vec<Document> = admin.aggregate(pipeline).await?.try_collect().await?;
    let owned = rows.iter().map(|row| row.get_i64("n")).collect::<Result<_, _>>()?;
    if !reshards {
        return Ok(Measured { spread, owned, reshard: None });
    }
    let small = load(&client, "small", RESHARD_DOCUMENTS).await?;
    admin.run_command(doc! { "shardCollection": "balancing.small", "key": { "k": 1 } }).await?;
    let began = Instant::now();
    admin.run_command(doc! { "reshardCollection": "balancing.small", "key": { "_id": "hashed" }, "numInitialChunks": 3 }).await?;
    let reshard = Some(began.elapsed());
    check(&small, RESHARD_DOCUMENTS).await.and(Ok(Measured { spread, owned, reshard }))
}

async fn load(client: &Client, name: &str, count: i64) -> Result<Collection<Document>> {
    let collection = client.database("balancing").collection(name);
    let bare = bson::serialize_to_vec(&doc! { "_id": 0i64, "k": 0i64, "padding": "" })?.len();
    collection
        .insert_many(
            (0..count).map(|id| doc! { "_id": id, "k": id, "padding": "x".repeat(DOCUMENT_BYTES - bare) }),
        )
        .await?;
    collection.create_index(IndexModel::builder().keys(doc! { "k": 1 }).build()).await?;
    Ok(collection)
}

async fn check(collection: &Collection<Document>, count: i64) -> Result<()> {
    let found: Vec<Document> = collection
        .find(doc! {})
        .sort(doc! { "k": 1 })
        .projection(doc! { "k": 1 })
        .await?
        .try_collect()
        .await?;
    ensure!(
        found.iter().map(|document| document.get_i64("k").ok()).eq((0..count).map(Some)),
        "{} lost or doubled a document",
        collection.name()
    );
    Ok(())
}
