//! One-member shards behind a router: shardgate, or mongos with its config server.

use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use bson::{Document, doc};
use mongodb::Client;
use shardgate::dev::{Process, ReplicaSet, Server};

/// Dropping it stops every process in it.
pub struct Cluster {
    router: Router,
    pub uri: String,
    pub shards: Vec<ReplicaSet>,
}

enum Router {
    Shardgate(Process),
    Mongos { server: Server, _config: Box<ReplicaSet> },
}

impl Cluster {
    pub async fn shardgate(program: &Path, shards: usize) -> Result<Self> {
        let shards = start_shards(shards, &[]).await?;
        let (output, stdout) = io::pipe()?;
        let args = ["serve", "--listen", "127.0.0.1:0", "--backend", &shards[0].uri()];
        let process = Process::spawn(program, args, stdout, Stdio::inherit())?;
        let line = tokio::task::spawn_blocking(|| BufReader::new(output).lines().next()).await?;
        let uri = line.with_context(|| format!("{} ended before it was ready", program.display()))??;
        ensure!(uri.starts_with("mongodb://"), "{} printed {uri:?} instead of a URI", program.display());

        let cluster = Self { router: Router::Shardgate(process), uri, shards };
        cluster.add_shards(&cluster.shards[1..]).await?;
        Ok(cluster)
    }

    pub async fn mongos(shards: usize) -> Result<Self> {
        let config = ReplicaSet::start_with("config", 1, &["--configsvr"]);
        let (config, shards) = tokio::try_join!(config, start_shards(shards, &["--shardsvr"]))?;
        let server = Server::mongos(&config.seed()).await?;
        let uri = format!("mongodb://{}/", server.address());

        let cluster = Self { router: Router::Mongos { server, _config: Box::new(config) }, uri, shards };
        cluster.add_shards(&cluster.shards).await?;
        Ok(cluster)
    }

    pub fn router_name(&self) -> &'static str {
        match self.router {
            Router::Shardgate(_) => "shardgate",
            Router::Mongos { .. } => "mongos",
        }
    }

    pub fn router_pid(&self) -> Result<u32> {
        match &self.router {
            Router::Shardgate(process) => Ok(process.pid()),
            Router::Mongos { server, .. } => server.pid().context("mongos has been stopped"),
        }
    }

    pub async fn admin(&self, command: Document) -> Result<Document> {
        let admin = Client::with_uri_str(&self.uri).await?.database("admin");
        let reply = admin.run_command(command.clone()).await;
        reply.with_context(|| format!("{command} failed on {}", self.router_name()))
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
    let start = async |index| ReplicaSet::start_with(&format!("rs{index}"), 1, mongod_args).await;
    futures_util::future::try_join_all((0..count).map(start)).await
}
