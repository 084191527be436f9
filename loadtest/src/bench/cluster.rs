//! One-member replica sets, and what stands before them.

use std::fs;
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bson::{Bson, Document, doc};
use mongodb::Client;
use shardgate::dev::{Process, ReplicaSet, Server, free_address};
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio::time::sleep;

use super::data::{self, DOCUMENT_BYTES};
use crate::usage;

/// By default a donor keeps its copy for 15 minutes before it starts to delete it.
const MONGOS_SHARD: [&str; 3] = ["--shardsvr", "--setParameter", "orphanCleanupDelaySecs=0"];

/// Dropping it stops every process in it.
pub struct Cluster {
    router: Router,
    pub address: String,
    pub client: Client,
    pub shards: Vec<ReplicaSet>,
}

enum Router {
    None,
    Relay { process: Process, _folder: TempDir },
    Mongos { server: Server, _config: Box<ReplicaSet> },
    Shardgate(Process),
}

impl Cluster {
    pub async fn plain() -> Result<Self> {
        let shards = start_shards(1, &[]).await?;
        Self::new(Router::None, shards[0].members()[0].address().to_string(), shards).await
    }

    /// A plain set behind haproxy, which only copies bytes.
    pub async fn relay() -> Result<Self> {
        let (shards, address, folder) = (start_shards(1, &[]).await?, free_address()?, TempDir::new()?);
        let (config, server) = (folder.path().join("haproxy.cfg"), shards[0].members()[0].address());
        let limits = "maxconn 400\n timeout connect 10s\n timeout client 1h\n timeout server 1h";
        fs::write(
            &config,
            format!("listen relay\n mode tcp\n {limits}\n bind {address}\n server set {server}\n"),
        )?;
        let args = [Path::new("-db"), Path::new("-f"), &config];
        let mut process = Process::spawn(Path::new("haproxy"), args, Stdio::null(), Stdio::inherit())?;
        while TcpStream::connect(address).await.is_err() {
            ensure!(
                process.exit_status()?.is_none(),
                "haproxy didn't start; install it, and put it on the PATH"
            );
            sleep(Duration::from_millis(20)).await;
        }
        Self::new(Router::Relay { process, _folder: folder }, address.to_string(), shards).await
    }

    pub async fn shardgate(program: &Path, shards: usize) -> Result<Self> {
        let cluster = Self::shardgate_on(program, start_shards(shards, &[]).await?).await?;
        cluster.add_shards(&cluster.shards[1..]).await?;
        Ok(cluster)
    }

    /// Ends the proxy, and starts another on the same shards, which has forgotten its peak of memory.
    pub async fn with_new_proxy(self, program: &Path) -> Result<Self> {
        let Cluster { router: Router::Shardgate(mut process), shards, client, .. } = self else {
            return Ok(self);
        };
        client.shutdown().immediate(true).await;
        let pid =
            rustix::process::Pid::from_raw(process.pid().cast_signed()).context("the proxy has no id")?;
        rustix::process::kill_process(pid, rustix::process::Signal::TERM)?;
        while process.exit_status()?.is_none() {
            sleep(Duration::from_millis(20)).await;
        }
        Self::shardgate_on(program, shards).await
    }

    /// Starts a second proxy, which takes the clients from now on. Gives the first, which leads the jobs.
    pub async fn use_another_proxy(&mut self, program: &Path) -> Result<Process> {
        let second = Self::shardgate_on(program, std::mem::take(&mut self.shards)).await?;
        match std::mem::replace(self, second).router {
            Router::Shardgate(first) => Ok(first),
            _ => bail!("the cluster has no proxy"),
        }
    }

    /// Gives the seed of a set that is not yet a shard.
    pub async fn start_another_shard(&mut self) -> Result<String> {
        let args: &[&str] = if matches!(self.router, Router::Mongos { .. }) { &MONGOS_SHARD } else { &[] };
        let set = start_shard(self.shards.len(), args).await?;
        let seed = set.seed();
        self.shards.push(set);
        Ok(seed)
    }

    async fn shardgate_on(program: &Path, shards: Vec<ReplicaSet>) -> Result<Self> {
        let (output, stdout) = io::pipe()?;
        let args = [
            "serve",
            "--listen",
            "127.0.0.1:0",
            "--http",
            "127.0.0.1:0",
            "--drain-ms",
            "0",
            "--backend",
            &shards[0].uri(),
        ];
        let process = Process::spawn(program, args, stdout, Stdio::inherit())?;
        let line = tokio::task::spawn_blocking(|| BufReader::new(output).lines().next()).await?;
        let uri = line.with_context(|| format!("{} ended before it was ready", program.display()))??;
        let address = uri.strip_prefix("mongodb://").and_then(|rest| rest.strip_suffix('/'));
        let address =
            address.with_context(|| format!("{} printed {uri:?} instead of a URI", program.display()))?;

        Self::new(Router::Shardgate(process), address.to_owned(), shards).await
    }

    pub async fn mongos(shards: usize) -> Result<Self> {
        let config = ReplicaSet::start_with("config", 1, &["--configsvr"]);
        let (config, shards) = tokio::try_join!(config, start_shards(shards, &MONGOS_SHARD))?;
        let server = Server::mongos(&config.seed()).await?;
        let address = server.address().to_string();
        let cluster =
            Self::new(Router::Mongos { server, _config: Box::new(config) }, address, shards).await?;
        cluster.add_shards(&cluster.shards).await?;
        Ok(cluster)
    }

    async fn new(router: Router, address: String, shards: Vec<ReplicaSet>) -> Result<Self> {
        let client = Client::with_uri_str(format!("mongodb://{address}/?directConnection=true")).await?;
        Ok(Self { router, address, client, shards })
    }

    pub fn name(&self) -> &'static str {
        match self.router {
            Router::None => "plain set",
            Router::Relay { .. } => "relay",
            Router::Mongos { .. } => "mongos",
            Router::Shardgate(_) => "shardgate",
        }
    }

    pub fn router_pid(&self) -> Result<u32> {
        let pid = match &self.router {
            Router::None => None,
            Router::Relay { process, .. } | Router::Shardgate(process) => Some(process.pid()),
            Router::Mongos { server, .. } => server.pid(),
        };
        pid.context("there is no router")
    }

    /// What the shards' processes have used together. mongos's config server isn't among them.
    pub fn shards_cpu_time(&self) -> Result<Duration> {
        let members = self.shards.iter().flat_map(ReplicaSet::members);
        members.map(|member| usage::cpu_time(member.pid().context("a shard has ended")?)).sum()
    }

    pub async fn admin(&self, command: Document) -> Result<Document> {
        let reply = self.client.database("admin").run_command(command.clone()).await;
        reply.with_context(|| format!("{command} failed on {}", self.name()))
    }

    pub async fn on_shard(&self, shard: usize) -> Result<Client> {
        Ok(Client::with_uri_str(self.shards[shard].tool_uri()).await?)
    }

    /// Makes a collection with the `_id`s up to `count`, spread by their hashes. A plain set gets the same index.
    pub async fn spread(&self, name: &str, count: i64) -> Result<()> {
        match self.shards.len() {
            1 => self.index_hashes(name).await?,
            _ => self.shard(name).await?,
        }
        data::load(&self.address, name, count, DOCUMENT_BYTES).await?;
        // With everything on one shard there would be nothing to route or merge.
        for shard in 0..self.shards.len() {
            let held =
                data::collection(&self.on_shard(shard).await?, name).estimated_document_count().await?;
            ensure!(
                held as usize * self.shards.len() * 2 >= count as usize,
                "rs{shard} has only {held} of {count} documents"
            );
        }
        Ok(())
    }

    /// Pairs a collection's `_id`s, one from the first shard with one from the last. A plain set is both.
    pub async fn pairs(&self, name: &str) -> Result<Vec<[i64; 2]>> {
        let ids_on = async |shard| {
            let ids = data::collection(&self.on_shard(shard).await?, name).distinct("_id", doc! {}).await?;
            anyhow::Ok(Vec::from_iter(ids.iter().filter_map(Bson::as_i64)))
        };
        let (first, last) = (ids_on(0).await?, ids_on(self.shards.len() - 1).await?);
        // Taking half of each from opposite ends keeps the pairs apart on a plain set too.
        let count = first.len().min(last.len()) / 2;
        Ok(first.into_iter().zip(last.into_iter().rev()).take(count).map(Into::into).collect())
    }

    /// Makes a collection that is one chunk, and gives that chunk's shard.
    pub async fn heap(&self, name: &str, count: i64, bytes: usize) -> Result<usize> {
        self.index_hashes(name).await?;
        data::load(&self.address, name, count, bytes).await?;
        self.shard(name).await?;
        let first = data::collection(&self.on_shard(0).await?, name).estimated_document_count().await?;
        Ok(usize::from(first == 0))
    }

    async fn shard(&self, name: &str) -> Result<()> {
        self.admin(doc! { "shardCollection": data::namespace(name), "key": { "_id": "hashed" } })
            .await
            .map(drop)
    }

    async fn index_hashes(&self, name: &str) -> Result<()> {
        let index =
            doc! { "createIndexes": name, "indexes": [{ "key": { "_id": "hashed" }, "name": "_id_hashed" }] };
        Ok(self.client.database(data::DATABASE).run_command(index).await.map(drop)?)
    }

    /// Also stops the balancer, so that no move runs into a measurement.
    async fn add_shards(&self, shards: &[ReplicaSet]) -> Result<()> {
        for shard in shards {
            self.admin(doc! { "addShard": shard.seed() }).await?;
        }
        self.admin(doc! { "balancerStop": 1 }).await.map(drop)
    }
}

async fn start_shards(count: usize, mongod_args: &[&str]) -> Result<Vec<ReplicaSet>> {
    futures_util::future::try_join_all((0..count).map(|index| start_shard(index, mongod_args))).await
}

async fn start_shard(index: usize, mongod_args: &[&str]) -> Result<ReplicaSet> {
    let set = ReplicaSet::start_with(&format!("rs{index}"), 1, mongod_args).await?;
    // With the small cache of a throwaway server, moves and inserts would measure its eviction.
    let cache = doc! { "setParameter": 1, "wiredTigerEngineRuntimeConfig": "cache_size=1G" };
    Client::with_uri_str(set.tool_uri()).await?.database("admin").run_command(cache).await?;
    Ok(set)
}
