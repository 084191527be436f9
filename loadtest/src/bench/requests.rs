//! Rounds of one kind of request, each reply checked.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bson::rawdoc;
use futures_util::future::try_join_all;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::cluster::Cluster;
use super::data::{self, DOCUMENT_BYTES};
use super::figures::median;
use super::wire::Connection;
use crate::usage;

/// The collections that are read, updated, and inserted into.
pub const READ: &str = "read";
pub const UPDATED: &str = "updated";
pub const INSERTED: &str = "inserted";
const ACCOUNTS: &str = "accounts";
/// So many that no two transfers under way meet.
const ACCOUNT_COUNT: i64 = 20_000;
const BATCH: i64 = 100;
const TOP: i64 = 50;

#[derive(Clone, Copy)]
pub enum Request {
    Read,
    Update,
    Insert {
        is_ordered: bool,
    },
    /// The first 50 in order from a random `_id` on, which a hashed key scatters.
    Top,
    /// A transaction that updates one document on each of two shards.
    Transfer,
}

/// Sends requests to one cluster, and remembers what it has written.
pub struct Load<'a> {
    cluster: &'a Cluster,
    documents: i64,
    updates: Cell<u64>,
    inserted: Cell<i64>,
    accounts: RefCell<Vec<[i64; 2]>>,
    transfers: Cell<usize>,
}

/// In microseconds for each request.
#[derive(Clone, Copy)]
pub struct Round {
    /// `None` without a router.
    pub router_cpu: Option<f64>,
    pub shards_cpu: f64,
    /// The round's length over its requests.
    pub time: f64,
    /// The median.
    pub latency: f64,
}

impl<'a> Load<'a> {
    /// Its collections must have so many documents.
    pub fn new(cluster: &'a Cluster, documents: i64) -> Self {
        Load {
            cluster,
            documents,
            updates: Cell::new(0),
            inserted: Cell::new(0),
            accounts: RefCell::default(),
            transfers: Cell::new(0),
        }
    }

    /// Makes the collection that transfers need.
    pub async fn open_accounts(&self) -> Result<()> {
        self.cluster.spread(ACCOUNTS, ACCOUNT_COUNT).await?;
        self.accounts.replace(self.cluster.pairs(ACCOUNTS).await?);
        Ok(())
    }

    /// The same `seed` gives the same keys.
    pub async fn round(
        &self,
        request: Request,
        connections: usize,
        length: Duration,
        seed: u64,
    ) -> Result<Round> {
        let mut open =
            try_join_all((0..connections).map(|_| Connection::open(&self.cluster.address))).await?;
        // Lets the pools grow, and the caches fill.
        self.run(request, &mut open, length / 8, !seed).await?;
        let cpu = || self.cluster.router_pid().ok().map(usage::cpu_time).transpose();
        let (before, shards_before, began) = (cpu()?, self.cluster.shards_cpu_time()?, Instant::now());
        let latencies = self.run(request, &mut open, length, seed).await?;
        let each = |total: Duration| total.as_secs_f64() * 1e6 / latencies.len() as f64;
        Ok(Round {
            time: each(began.elapsed()),
            router_cpu: cpu()?.zip(before).map(|(after, before)| each(after - before)),
            shards_cpu: each(self.cluster.shards_cpu_time()? - shards_before),
            latency: median(&latencies).unwrap_or_default(),
        })
    }

    /// Each connection sends at least one. Gives each request's latency, in microseconds.
    pub async fn run(
        &self,
        request: Request,
        connections: &mut [Connection],
        length: Duration,
        seed: u64,
    ) -> Result<Vec<f64>> {
        let end = Instant::now() + length;
        let send = async |(number, connection): (u64, &mut Connection)| {
            let (mut keys, mut sent) = (SmallRng::seed_from_u64(seed.rotate_left(32) ^ number), Vec::new());
            while sent.is_empty() || Instant::now() < end {
                let began = Instant::now();
                self.send(request, connection, keys.random_range(0..=self.documents - TOP)).await?;
                sent.push(began.elapsed().as_secs_f64() * 1e6);
            }
            anyhow::Ok(sent)
        };
        let sent = try_join_all((0..).zip(connections).map(send)).await;
        Ok(sent.with_context(|| format!("a request to the {} failed", self.cluster.name()))?.concat())
    }

    async fn send(&self, request: Request, connection: &mut Connection, id: i64) -> Result<()> {
        match request {
            Request::Read => {
                let find = rawdoc! { "find": READ, "filter": { "_id": id }, "limit": 1, "singleBatch": true };
                data::check_batch(id..id + 1, connection.read(find).await?)
            }
            Request::Top => {
                let find = rawdoc! { "find": READ, "filter": { "_id": { "$gte": id } }, "sort": { "_id": 1 }, "limit": TOP };
                data::check_batch(id..id + TOP, connection.read(find).await?)
            }
            Request::Update => {
                self.updates.update(|updates| updates + 1);
                data::update(connection, UPDATED, id).await
            }
            Request::Insert { is_ordered } => {
                let first = self.inserted.replace(self.inserted.get() + BATCH);
                data::insert(connection, INSERTED, first..first + BATCH, DOCUMENT_BYTES, is_ordered).await
            }
            Request::Transfer => {
                let number = self.transfers.replace(self.transfers.get() + 1);
                let at = number % self.accounts.borrow().len();
                let mut pair = self.accounts.borrow()[at];
                // The shard that comes first has more to do, so they take turns.
                pair.rotate_left(number % 2);
                data::transfer(connection, ACCOUNTS, pair).await
            }
        }
    }

    /// Fails unless each write is there, once.
    pub async fn audit(&self) -> Result<()> {
        data::audit(&self.cluster.client, UPDATED, self.documents, self.updates.get()).await?;
        data::audit(&self.cluster.client, INSERTED, self.inserted.get(), 0).await
    }

    /// Fails unless both writes of each transfer are there, once.
    pub async fn audit_accounts(&self) -> Result<()> {
        data::audit(&self.cluster.client, ACCOUNTS, ACCOUNT_COUNT, 2 * self.transfers.get() as u64).await
    }

    /// So many clients, each of which has read a document, all at the same moment.
    pub async fn crowd(&self, clients: usize) -> Result<Vec<Connection>> {
        let mut connections = Vec::new();
        for _ in 0..clients {
            connections.push(Connection::open(&self.cluster.address).await?);
        }
        self.run(Request::Read, &mut connections, Duration::ZERO, 0).await?;
        Ok(connections)
    }
}
