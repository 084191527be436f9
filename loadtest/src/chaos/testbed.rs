//! Three-member shards and proxy processes, with a relay in front of each server.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use bson::{Document, doc};
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use mongodb::{Client, Database};
use shardgate::dev::{Process, Relay, ReplicaSet, free_address};
use tokio::sync::Mutex;

use super::history::{Ledger, Migration, Recorder};
use super::{PROXIES, SHARDS};

/// A move waits for the cursors and transactions of a client that was cut off, until they time out.
const CURSOR_TIMEOUT_MS: &str = "5000";
/// A transaction on several shards must commit 8 s before this limit.
const TRANSACTION_LIMIT: &str = "transactionLifetimeLimitSeconds=12";

pub struct Testbed {
    pub proxies: Vec<Proxy>,
    pub shards: Vec<ReplicaSet>,
    pub direct: HashMap<String, Client>,
    pub catalog: Database,
}

pub struct Proxy {
    pub address: SocketAddr,
    pub relay: Relay,
    /// `None` while it is dead.
    pub process: Mutex<Option<Process>>,
    program: PathBuf,
    backend: String,
    log: PathBuf,
}

impl Testbed {
    pub async fn start(program: &Path, output: &Path) -> Result<Self> {
        let start_set = async |index| {
            ReplicaSet::start_relayed(&format!("rs{index}"), 3, &["--setParameter", TRANSACTION_LIMIT]).await
        };
        let shards = try_join_all((0..SHARDS).map(start_set)).await?;
        let mut direct = HashMap::new();
        for set in &shards {
            direct.insert(set.name().to_owned(), Client::with_uri_str(set.tool_uri()).await?);
        }
        let mut proxies = Vec::new();
        for index in 0..PROXIES {
            let (address, log) = (free_address()?, output.join(format!("proxy{index}.log")));
            File::create(&log)?;
            let (relay, process) = (Relay::start(address).await?, Mutex::default());
            let proxy =
                Proxy { address, relay, process, program: program.into(), backend: shards[0].uri(), log };
            *proxy.process.lock().await = Some(proxy.spawn().await?);
            proxies.push(proxy);
        }
        let admin = proxies[0].client().await?.database("admin");
        for set in &shards[1..] {
            admin.run_command(doc! { "addShard": set.seed() }).await?;
        }
        admin.run_command(doc! { "balancerStop": 1 }).await?;
        let catalog = direct[shards[0].name()].database("_shardgate");
        Ok(Self { proxies, shards, direct, catalog })
    }

    /// The moves that have changed an owner since that time.
    pub async fn migrations(&self, since: bson::DateTime, recorder: &Recorder) -> Result<Vec<Migration>> {
        let filter = doc! { "what": "moveChunk.from", "details.note": "success", "time": { "$gt": since } };
        let entries: Vec<Document> =
            self.catalog.collection("changelog").find(filter).await?.try_collect().await?;
        let migration = |entry: &Document| {
            Ok(Migration {
                namespace: entry.get_str("ns")?.into(),
                time: recorder.time_of(*entry.get_datetime("time")?),
            })
        };
        entries.iter().map(migration).collect()
    }

    pub async fn ledgers(&self) -> Result<Vec<Ledger>> {
        let read = async |(shard, client): (&String, &Client)| {
            let commits = client.database("_shardgate").collection::<Document>("commits");
            let ids = commits.distinct("_id", doc! {}).await?;
            let records = ids.iter().map(|id| id.as_str().map_or_else(|| id.to_string(), str::to_owned));
            Ok(Ledger { shard: shard.clone(), records: records.collect() })
        };
        try_join_all(self.direct.iter().map(read)).await
    }

    /// Whether no job is left, and no collection has foreign documents on record.
    pub async fn is_settled(&self) -> Result<bool> {
        let count =
            async |name, filter| self.catalog.collection::<Document>(name).count_documents(filter).await;
        Ok(count("jobs", doc! { "finished": null }).await? == 0
            && count("collections", doc! { "unsettled": true }).await? == 0)
    }
}

impl Proxy {
    /// Returns once it serves.
    pub async fn spawn(&self) -> Result<Process> {
        let (output, stdout) = io::pipe()?;
        let listen = self.address.to_string();
        let args = [
            "serve",
            "--listen",
            &listen,
            "--backend",
            &self.backend,
            "--cursor-timeout-ms",
            CURSOR_TIMEOUT_MS,
        ];
        let process =
            Process::spawn(&self.program, args, stdout, File::options().append(true).open(&self.log)?)?;
        let line = tokio::task::spawn_blocking(|| BufReader::new(output).lines().next()).await?;
        line.with_context(|| format!("a proxy ended before it was ready; see {}", self.log.display()))??;
        Ok(process)
    }

    /// One whose connections are never cut.
    pub async fn client(&self) -> Result<Client> {
        Ok(Client::with_uri_str(format!("mongodb://{}/?heartbeatFrequencyMS=500", self.address)).await?)
    }

    /// A panic in a task leaves the process running, and so shows only in the log.
    pub fn check_log(&self) -> Result<()> {
        match fs::read_to_string(&self.log)?.lines().find(|line| line.contains("panicked at")) {
            Some(line) => bail!("{}: {line}", self.log.display()),
            None => Ok(()),
        }
    }
}
