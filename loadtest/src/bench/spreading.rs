//! How long each balancer takes to spread a collection by a hashed key under a writer, until the data
//! is even and no copy is left.

use std::cell::Cell;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bson::{Document, RawDocumentBuf, doc, rawdoc};
use clap::ValueEnum;
use futures_util::future::try_join_all;
use mongodb::Client;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use shardgate::dev::Process;
use tokio::time::sleep;

use super::cluster::Cluster;
use super::data::{self, DATABASE};
use super::figures::{markdown, rounded};
use super::wire::Connection;
use crate::{usage, verdict};

const NAME: &str = "readings";
const DOCUMENTS: i64 = 1_200_000;
const DOCUMENT_BYTES: usize = 500;
const DEVICES: i64 = 50_000;
const CHUNK_MEGABYTES: i32 = 32;
const SHARDS: usize = 3;
const POLL: Duration = Duration::from_millis(250);
const PATIENCE: Duration = Duration::from_secs(3600);
/// The most that shardgate's slowest write may take, in mongos's.
const STALL_LIMIT: f64 = 2.0;

#[derive(clap::Parser)]
pub struct Args {
    /// Run only these cases
    #[arg(long, value_name = "CASE", value_delimiter = ',', default_value = "first,fourth,small-cache")]
    only: Vec<Case>,
    /// Measure only shardgate
    #[arg(long)]
    without_mongos: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Case {
    /// 600 MB, from one shard to three
    First,
    /// The same, and then a fourth shard
    Fourth,
    /// 600 MB, with 256 MB of cache on each shard
    SmallCache,
    /// 600 MB, stored in no order of `_id`
    RandomIds,
    /// 6 GB, through a kill of the leader; shardgate only
    Large,
}

/// A collection that is being spread.
struct Readings {
    cluster: Cluster,
    documents: i64,
    /// Multiplies a document's number into its `_id`.
    scramble: i64,
    updates: u64,
}

struct Measured {
    time: Duration,
    stall: Duration,
    updates: u64,
    /// Of the router, or of the larger of two.
    peak_memory: u64,
    /// The first shard's files of the collection, at their largest and as a share of their size before.
    disk_growth: f64,
    counts: Vec<u64>,
}

/// Returns whether every target was met.
pub async fn run(program: &Path, args: &Args) -> Result<bool> {
    let ours = measure(Some(program), args).await?;
    let theirs = if args.without_mongos { Vec::new() } else { measure(None, args).await? };
    let (mut rows, mut verdicts) = (Vec::new(), Vec::new());
    for (case, own) in &ours {
        rows.push(own.row(case.name(), "shardgate"));
        let Some((_, other)) = theirs.iter().find(|(other, _)| other == case) else { continue };
        rows.push(other.row(case.name(), "mongos"));
        let share = |of: fn(&Measured) -> Duration| of(own).div_duration_f64(of(other));
        verdicts.push((case.name(), "time", share(|one| one.time), case.time_limit()));
        verdicts.push((
            case.name(),
            "slowest write",
            share(|one| one.stall),
            (*case == Case::First).then_some(STALL_LIMIT),
        ));
    }
    let header = [
        "Case",
        "Router",
        "Time, s",
        "Slowest write, ms",
        "Writes a second",
        "Peak memory, MB",
        "Donor's disk",
        "Documents by shard",
    ];
    println!("\n{}\n", markdown(header, rows));
    for (case, what, share, limit) in &verdicts {
        let judged = limit.map(|limit| format!(", limit {limit:.2} {}", verdict(*share <= limit)));
        println!("{case}, {what}: {share:.2} of mongos's{}", judged.unwrap_or_default());
    }
    Ok(verdicts.iter().all(|(_, _, share, limit)| limit.is_none_or(|limit| *share <= limit)))
}

/// Of mongos, if there is no program.
async fn measure(program: Option<&Path>, args: &Args) -> Result<Vec<(Case, Measured)>> {
    let mut all = Vec::new();
    let mut cases =
        Vec::from_iter(args.only.iter().map(|&case| if case == Case::Fourth { Case::First } else { case }));
    cases.dedup();
    for case in cases.into_iter().filter(|&case| program.is_some() || case != Case::Large) {
        let mut cluster = match program {
            Some(program) => Cluster::shardgate(program, SHARDS).await?,
            None => Cluster::mongos(SHARDS).await?,
        };
        eprintln!("{}: {}", case.name(), cluster.name());
        let leader = match program.filter(|_| case == Case::Large) {
            Some(program) => Some(cluster.use_another_proxy(program).await?),
            None => None,
        };
        let mut readings = Readings::load(cluster, case).await?;
        let shard = doc! { "shardCollection": data::namespace(NAME), "key": { "device": "hashed" } };
        all.push((case, readings.spread(vec![shard, doc! { "balancerStart": 1 }], leader).await?));
        if case == Case::First && args.only.contains(&Case::Fourth) {
            let add = doc! { "addShard": readings.cluster.start_another_shard().await? };
            all.push((Case::Fourth, readings.spread(vec![add], None).await?));
        }
    }
    Ok(all)
}

impl Readings {
    async fn load(cluster: Cluster, case: Case) -> Result<Self> {
        let documents = if case == Case::Large { DOCUMENTS * 10 } else { DOCUMENTS };
        let scramble = if case == Case::RandomIds { 0x5851_f42d_4c95_7f2d } else { 1 };
        let readings = Readings { cluster, documents, scramble, updates: 0 };
        let (cluster, client) = (&readings.cluster, &readings.cluster.client);
        if case == Case::SmallCache {
            let cache = doc! { "setParameter": 1, "wiredTigerEngineRuntimeConfig": "cache_size=256M" };
            for shard in 0..SHARDS {
                cluster.on_shard(shard).await?.database("admin").run_command(cache.clone()).await?;
            }
        }
        cluster.admin(doc! { "enableSharding": DATABASE, "primaryShard": "rs0" }).await?;
        let (settings, size) = (
            client.database("config").collection::<Document>("settings"),
            doc! { "$set": { "value": CHUNK_MEGABYTES } },
        );
        settings.update_one(doc! { "_id": "chunksize" }, size).upsert(true).await?;
        let index = doc! { "key": { "device": "hashed" }, "name": "device_hashed" };
        let (database, create) =
            (client.database(DATABASE), doc! { "createIndexes": NAME, "indexes": [index] });
        // Loading so much into a hashed index would take longer than the measurement.
        if case != Case::Large {
            database.run_command(create.clone()).await?;
        }
        data::load_with(&cluster.address, NAME, documents, DOCUMENT_BYTES, |number| {
            readings.document(number)
        })
        .await?;
        database.run_command(create).await?;
        // Otherwise the clock would start with the load still in the cache.
        cluster.on_shard(0).await?.database("admin").run_command(doc! { "fsync": 1 }).await?;
        Ok(readings)
    }

    fn key(&self, number: i64) -> RawDocumentBuf {
        rawdoc! { "_id": number.wrapping_mul(self.scramble), "device": number % DEVICES }
    }

    fn document(&self, number: i64) -> RawDocumentBuf {
        data::padded(self.key(number), number, DOCUMENT_BYTES)
    }

    /// Runs the commands, and waits for the balancer. `leader` is killed when half of the copy is done.
    async fn spread(&mut self, commands: Vec<Document>, leader: Option<Process>) -> Result<Measured> {
        let (began, has_ended) = (Instant::now(), Cell::new(false));
        let balancing = async {
            for command in commands {
                self.cluster.admin(command).await?;
            }
            let measured = self.await_balance(began, leader).await;
            has_ended.set(true);
            measured
        };
        let (measured, (stall, updates)) = tokio::try_join!(balancing, self.write(began, &has_ended))?;
        self.updates += updates;
        data::audit(&self.cluster.client, NAME, self.documents, self.updates).await?;
        Ok(Measured { stall, updates, ..measured })
    }

    /// Updates random documents as fast as one connection can. Gives the slowest update, and how many there were.
    async fn write(&self, start: Instant, has_ended: &Cell<bool>) -> Result<(Duration, u64)> {
        let mut connection = Connection::open(&self.cluster.address).await?;
        let (mut numbers, mut worst, mut updates) =
            (SmallRng::seed_from_u64(self.updates), Default::default(), 0);
        while !has_ended.get() {
            let began = Instant::now();
            data::update_where(&mut connection, NAME, self.key(numbers.random_range(0..self.documents)))
                .await?;
            (worst, updates) = ((began.elapsed(), began - start).max(worst), updates + 1);
        }
        eprintln!("  the slowest update took {:.0?}, from {:.1?}", worst.0, worst.1);
        Ok((worst.0, updates))
    }

    async fn await_balance(&self, began: Instant, mut leader: Option<Process>) -> Result<Measured> {
        let shards =
            try_join_all((0..self.cluster.shards.len()).map(|shard| self.cluster.on_shard(shard))).await?;
        let (disk_before, mut disk, mut peak_memory) = (disk_bytes(&shards[0]).await?, 0.0, 0);
        loop {
            sleep(POLL).await;
            ensure!(began.elapsed() < PATIENCE, "{} never balanced the collection", self.cluster.name());
            let count = async |shard| data::collection(shard, NAME).estimated_document_count().await;
            let (counts, time) = (try_join_all(shards.iter().map(count)).await?, began.elapsed());
            disk = disk_bytes(&shards[0]).await?.max(disk);
            if let Some(leader) =
                leader.take_if(|_| counts[1..].iter().sum::<u64>() * 3 >= self.documents as u64)
            {
                peak_memory = usage::peak_memory_bytes(leader.pid())?;
                eprintln!("  killing the leader after {time:.1?}, at {counts:?}");
            }
            // Asking measures the chunks, so it waits until every shard has a part and no copy is left.
            let status = doc! { "balancerCollectionStatus": data::namespace(NAME) };
            if counts.iter().sum::<u64>() == self.documents as u64
                && !counts.contains(&0)
                && self.cluster.admin(status).await?.get_bool("balancerCompliant")?
            {
                let peak_memory = usage::peak_memory_bytes(self.cluster.router_pid()?)?.max(peak_memory);
                eprintln!("  even after {time:.1?}");
                return Ok(Measured {
                    time,
                    stall: Duration::ZERO,
                    updates: 0,
                    peak_memory,
                    disk_growth: disk / disk_before,
                    counts,
                });
            }
        }
    }
}

async fn disk_bytes(shard: &Client) -> Result<f64> {
    let stats = shard.database(DATABASE).run_command(doc! { "dbStats": 1 }).await?;
    Ok(bson::deserialize_from_bson(stats.get("totalSize").cloned().unwrap_or_default())?)
}

impl Measured {
    fn row(&self, case: &str, router: &str) -> [String; 8] {
        [
            case.to_owned(),
            router.to_owned(),
            rounded(self.time.as_secs_f64()),
            rounded(self.stall.as_secs_f64() * 1e3),
            rounded(self.updates as f64 / self.time.as_secs_f64()),
            rounded(self.peak_memory as f64 / 1e6),
            format!("{:.2}", self.disk_growth),
            format!("{:?}", self.counts),
        ]
    }
}

impl Case {
    fn name(self) -> &'static str {
        match self {
            Case::First => "600 MB to three shards",
            Case::Fourth => "A fourth shard",
            Case::SmallCache => "600 MB, 256 MB of cache",
            Case::RandomIds => "600 MB, random ids",
            Case::Large => "6 GB, the leader killed",
        }
    }

    /// The most that shardgate may take of mongos's time.
    fn time_limit(self) -> Option<f64> {
        match self {
            Case::First => Some(1.0 / 3.0),
            Case::Fourth => Some(0.5),
            _ => None,
        }
    }
}
