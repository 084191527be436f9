//! A whole move of one chunk, under a writer.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bson::{Bson, doc};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::cluster::Cluster;
use super::data;
use super::wire::Connection;

/// A collection that is one chunk, and goes back and forth between two shards.
pub struct Chunk<'a> {
    cluster: &'a Cluster,
    name: &'a str,
    documents: i64,
    shard: usize,
    updates: u64,
}

pub struct Moved {
    pub time: Duration,
    /// The slowest of the writer's updates.
    pub stall: Duration,
    /// How far into the move that update began, which tells what held it up.
    pub stalled_at: Duration,
}

impl<'a> Chunk<'a> {
    pub async fn new(
        cluster: &'a Cluster,
        name: &'a str,
        megabytes: usize,
        document_bytes: usize,
    ) -> Result<Self> {
        let documents = (megabytes * 1_000_000 / document_bytes) as i64;
        let shard = cluster.heap(name, documents, document_bytes).await?;
        // A chunk of over twice the chunk size wouldn't move.
        let size = doc! { "configureCollectionBalancing": data::namespace(name), "chunkSize": 1024 };
        cluster.admin(size).await?;
        Ok(Chunk { cluster, name, documents, shard, updates: 0 })
    }

    /// Until the donor's copy is deleted, while one client updates random documents as fast as it can.
    pub async fn move_over(&mut self) -> Result<Moved> {
        let (cluster, from, has_moved) = (self.cluster, self.shard, Cell::new(false));
        let mut writer = Connection::open(&cluster.address).await?;
        let command = doc! {
            "moveChunk": data::namespace(self.name), "bounds": [{ "_id": Bson::MinKey }, { "_id": Bson::MaxKey }],
            "to": format!("rs{}", 1 - from), "_waitForDelete": true,
        };
        let start = Instant::now();
        let moving = async {
            cluster.admin(command).await?;
            has_moved.set(true);
            Ok(start.elapsed())
        };
        let writing = async {
            let (mut keys, mut worst) =
                (SmallRng::seed_from_u64(self.updates), (Duration::ZERO, Duration::ZERO));
            while !has_moved.get() {
                let began = Instant::now();
                data::update(&mut writer, self.name, keys.random_range(0..self.documents)).await?;
                (worst, self.updates) = (worst.max((began.elapsed(), began - start)), self.updates + 1);
            }
            anyhow::Ok(worst)
        };
        let (time, (stall, stalled_at)) = tokio::try_join!(moving, writing)?;
        self.shard = 1 - from;
        let left =
            data::collection(&cluster.on_shard(from).await?, self.name).count_documents(doc! {}).await?;
        ensure!(left == 0, "{} left {left} documents on the donor", cluster.name());
        data::audit(&cluster.client, self.name, self.documents, self.updates).await?;
        Ok(Moved { time, stall, stalled_at })
    }
}
