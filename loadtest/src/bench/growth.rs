//! What shardgate costs at a usual size, and at a far greater one.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bson::oid::ObjectId;
use bson::{Bson, Document, doc};
use futures_util::TryStreamExt;

use super::cluster::Cluster;
use super::data;
use super::figures::{markdown, median, rounded};
use super::moving::Chunk;
use super::requests::{Load, READ, Request};
use crate::usage;

const DOCUMENTS: i64 = 100_000;
const CONNECTIONS: usize = 32;
const ROUND: Duration = Duration::from_secs(2);
const ROUNDS: u64 = 3;
const ROUTING_CHANGES: i64 = 9;
const MOVED_DOCUMENT_BYTES: usize = 10_000;

type Figures = Vec<(&'static str, f64)>;

pub async fn run(program: &Path) -> Result<()> {
    show(["10 chunks", "100,000 chunks"], [chunks(program, 10).await?, chunks(program, 100_000).await?]);
    show(["2 shards", "20 shards"], [shards(program, 2).await?, shards(program, 20).await?]);
    show(["500 clients", "5,000 clients"], [clients(program, 500).await?, clients(program, 5000).await?]);
    show(
        ["100,000 documents", "1,000,000 documents"],
        [merge(program, 100_000).await?, merge(program, 1_000_000).await?],
    );
    show(["100 MB", "1 GB"], [move_chunk(program, 100).await?, move_chunk(program, 1000).await?]);
    Ok(())
}

fn show([usual, great]: [&str; 2], [first, second]: [Figures; 2]) {
    let rows =
        first.into_iter().zip(second).map(|((name, a), (_, b))| [name.to_owned(), rounded(a), rounded(b)]);
    println!("{}\n", markdown(["", usual, great], rows));
}

async fn chunks(program: &Path, count: i64) -> Result<Figures> {
    let cluster = Cluster::shardgate(program, 2).await?;
    cluster.spread(READ, 0).await?;
    let cluster = lay_out(cluster, count).await?.with_new_proxy(program).await?;
    data::load(&cluster.address, READ, DOCUMENTS, data::DOCUMENT_BYTES).await?;
    let (load, namespace) = (Load::new(&cluster, DOCUMENTS), data::namespace(READ));
    let mut figures = vec![
        ("Router CPU per point read, us", cpu(&load, Request::Read).await?),
        ("Router CPU per scatter top 50, us", cpu(&load, Request::Top).await?),
        ("Memory, MB", megabytes(usage::memory_bytes(cluster.router_pid()?)?)),
    ];
    let mut splits = Vec::new();
    for at in 1..=ROUTING_CHANGES {
        splits.push(timed(cluster.admin(doc! { "split": &namespace, "middle": { "_id": at } })).await?);
    }
    figures.push(("A split, ms", median(&splits).unwrap_or_default()));

    let (before, donor) = (scatter_times(&cluster, &load).await?, owner_of(&cluster, 0).await?);
    // This cursor keeps the donor's copy, and so the filter, in place.
    let _reader = data::collection(&cluster.client, READ).find(doc! { "_id": 0_i64 }).batch_size(0).await?;
    cluster
        .admin(doc! { "moveChunk": &namespace, "find": { "_id": 0_i64 }, "to": format!("rs{}", 1 - donor) })
        .await?;
    let during = scatter_times(&cluster, &load).await?;
    figures.extend([
        ("Scatter top 50, ms", before.0),
        ("The same during a move, ms", during.0),
        ("A scan of 100,000 documents, ms", before.1),
        ("The same during a move, ms", during.1),
    ]);
    Ok(figures)
}

/// Gives the empty collection so many chunks, on the two shards in turn. Splits and moves would take hours, so it
/// writes them into the catalog, where the next proxy finds them.
async fn lay_out(cluster: Cluster, count: i64) -> Result<Cluster> {
    let chunks = cluster.on_shard(0).await?.database("_shardgate").collection::<Document>("chunks");
    let model = chunks.find_one(doc! {}).await?.context("the collection has no chunk")?;
    let bound = |at: i64| match at {
        0 => Bson::MinKey,
        _ if at == count => Bson::MaxKey,
        _ => Bson::Int64((i128::from(i64::MIN) + (i128::from(at) << 64) / i128::from(count)) as i64),
    };
    let chunk = |at| {
        let mut chunk = model.clone();
        let (min, max) = (doc! { "_id": bound(at) }, doc! { "_id": bound(at + 1) });
        chunk.extend(
            doc! { "_id": ObjectId::new(), "min": min, "max": max, "shard": format!("rs{}", at % 2) },
        );
        chunk
    };
    chunks.delete_many(doc! {}).await?;
    chunks.insert_many((0..count).map(chunk)).await?;
    Ok(cluster)
}

async fn owner_of(cluster: &Cluster, id: i64) -> Result<usize> {
    let on_first = data::collection(&cluster.on_shard(0).await?, READ).find_one(doc! { "_id": id }).await?;
    Ok(usize::from(on_first.is_none()))
}

/// Of a short query by an index, and of a scan, in milliseconds.
async fn scatter_times(cluster: &Cluster, load: &Load<'_>) -> Result<(f64, f64)> {
    let mut scans = Vec::new();
    for _ in 0..ROUNDS {
        let scan = async {
            let count = data::collection(&cluster.client, READ).count_documents(doc! { "n": 0 }).await?;
            ensure!(count.cast_signed() == DOCUMENTS, "a scan met {count} documents");
            Ok(())
        };
        scans.push(timed(scan).await?);
    }
    Ok((load.round(Request::Top, 1, ROUND, 0).await?.time / 1e3, median(&scans).unwrap_or_default()))
}

async fn shards(program: &Path, count: usize) -> Result<Figures> {
    let cluster = Cluster::shardgate(program, count).await?;
    cluster.spread(READ, DOCUMENTS).await?;
    let (load, pid) = (Load::new(&cluster, DOCUMENTS), cluster.router_pid()?);
    let (read, top) = (cpu(&load, Request::Read).await?, cpu(&load, Request::Top).await?);
    let (before, rest) = (usage::cpu_time(pid)?, 5 * ROUND);
    tokio::time::sleep(rest).await;
    Ok(vec![
        ("Router CPU per point read, us", read),
        ("Router CPU per scatter top 50, us", top),
        (
            "Router CPU at rest, ms a second",
            (usage::cpu_time(pid)? - before).as_secs_f64() * 1e3 / rest.as_secs_f64(),
        ),
        ("Memory, MB", megabytes(usage::memory_bytes(pid)?)),
    ])
}

async fn clients(program: &Path, count: usize) -> Result<Figures> {
    let cluster = Cluster::shardgate(program, 2).await?;
    cluster.spread(READ, DOCUMENTS).await?;
    let load = Load::new(&cluster, DOCUMENTS);
    let mut crowd = load.crowd(count).await?;
    let (pid, before) = (cluster.router_pid()?, usage::cpu_time(cluster.router_pid()?)?);
    let reads = load.run(Request::Read, &mut crowd, 2 * ROUND, 1).await?.len();
    let cpu = (usage::cpu_time(pid)? - before).as_secs_f64() * 1e6 / reads as f64;
    let ours = doc! { "$match": { "appName": { "$regex": "^shardgate" } } };
    let admin = cluster.on_shard(1).await?.database("admin");
    let listed = admin.aggregate([doc! { "$currentOp": { "idleConnections": true } }, ours]).await?;
    Ok(vec![
        ("Connections to one shard, all clients busy", listed.try_collect::<Vec<_>>().await?.len() as f64),
        ("Router CPU per point read, us", cpu),
        ("Peak memory, MB", megabytes(usage::peak_memory_bytes(pid)?)),
    ])
}

/// Hashing interleaves the shards' `_id`s. With no batch size, the router may fill 16 MiB replies.
async fn merge(program: &Path, count: i64) -> Result<Figures> {
    let cluster = Cluster::shardgate(program, 2).await?;
    cluster.spread(READ, count).await?;
    let cluster = cluster.with_new_proxy(program).await?;
    let read = async {
        let mut cursor =
            data::collection(&cluster.client, READ).find(doc! {}).sort(doc! { "_id": 1 }).await?;
        for id in 0..count {
            data::check(id, cursor.advance().await?.then(|| cursor.current()))?;
        }
        ensure!(!cursor.advance().await?, "more than the {count} stored documents came back");
        Ok(())
    };
    Ok(vec![
        ("A sorted merge, s", timed(read).await? / 1e3),
        ("Peak memory, MB", megabytes(usage::peak_memory_bytes(cluster.router_pid()?)?)),
    ])
}

async fn move_chunk(program: &Path, size: usize) -> Result<Figures> {
    let cluster = Cluster::shardgate(program, 2).await?;
    let moved = Chunk::new(&cluster, "moved", size, MOVED_DOCUMENT_BYTES).await?.move_over().await?;
    Ok(vec![
        ("A move under a writer, s", moved.time.as_secs_f64()),
        ("Worst write stall, ms", moved.stall.as_secs_f64() * 1e3),
        ("Peak memory, MB", megabytes(usage::peak_memory_bytes(cluster.router_pid()?)?)),
    ])
}

async fn cpu(load: &Load<'_>, request: Request) -> Result<f64> {
    let mut costs = Vec::new();
    for seed in 0..ROUNDS {
        costs.extend(load.round(request, CONNECTIONS, ROUND, seed).await?.router_cpu);
    }
    median(&costs).context("there is no router")
}

/// In milliseconds.
async fn timed<T>(work: impl Future<Output = Result<T>>) -> Result<f64> {
    let began = Instant::now();
    work.await.map(|_| began.elapsed().as_secs_f64() * 1e3)
}

fn megabytes(bytes: u64) -> f64 {
    bytes as f64 / 1e6
}
