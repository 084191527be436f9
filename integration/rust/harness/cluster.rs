//! Replica sets, and a proxy in front of them.

use bson::doc;
use futures_util::future::join_all;
use mongodb::Client;
use mongodb::options::ClientOptions;
use rustix::process::{Pid, Signal, kill_process};
use shardgate::dev::ReplicaSet;
use shardgate::{Proxy, Settings};
use tokio::sync::OnceCell;

use super::Db;

/// The three-shard cluster that most tests use, each in a database of its own.
pub async fn shared() -> &'static Cluster {
    static SHARED: OnceCell<Cluster> = OnceCell::const_new();
    SHARED.get_or_init(|| Cluster::start(&[1, 1, 1])).await
}

/// A driver's client. It doesn't retry reads, which would hide errors.
pub async fn connect(uri: &str) -> Client {
    let mut options = ClientOptions::parse(uri).await.unwrap();
    options.retry_reads = Some(false);
    Client::with_options(options).unwrap()
}

/// Plain replica sets named rs0, rs1 and so on, with clients that go around the proxy and pause no move.
pub struct Shards {
    pub sets: Vec<ReplicaSet>,
    pub direct: Vec<Client>,
}

impl Shards {
    /// Starts one set for each entry, with that many members.
    pub async fn start(members: &[usize]) -> Self {
        Self::start_with(members, &[]).await
    }

    pub async fn start_with(members: &[usize], mongod_args: &[&str]) -> Self {
        let start = async |(index, &members)| {
            ReplicaSet::start_with(&format!("rs{index}"), members, mongod_args).await.unwrap()
        };
        Self::of(join_all(members.iter().enumerate().map(start)).await).await
    }

    pub async fn of(sets: Vec<ReplicaSet>) -> Self {
        let direct = join_all(sets.iter().map(async |set| connect(&set.tool_uri()).await)).await;
        Self { sets, direct }
    }

    /// A proxy's settings, with the first set as its backend and a free port.
    pub fn settings(&self) -> Settings {
        let mut settings = Settings::new(self.sets[0].uri());
        settings.listen.set_port(0);
        // Most tests have numbers as `_id`s, and are about the plain inserts that new ObjectIds get.
        settings.unique_ids = false;
        settings
    }

    /// Adds every set but the first as a shard.
    pub async fn add_to(&self, proxy: &Client) {
        for set in &self.sets[1..] {
            proxy.database("admin").run_command(doc! { "addShard": set.seed() }).await.unwrap();
        }
    }

    /// Freezes a set's members, whose connections stay open, or lets them go on.
    pub fn set_paused(&self, set: usize, is_paused: bool) {
        for member in self.sets[set].members() {
            let pid = Pid::from_raw(member.pid().unwrap().cast_signed()).unwrap();
            kill_process(pid, if is_paused { Signal::STOP } else { Signal::CONT }).unwrap();
        }
    }

    /// A database as seen through this proxy.
    pub async fn db(&self, proxy: &Proxy, name: &str) -> Db {
        Db::new(proxy.address(), name, self).await
    }
}

/// Shards with a running proxy, which leads the jobs.
pub struct Cluster {
    pub proxy: Proxy,
    pub shards: Shards,
}

impl Cluster {
    pub async fn start(members: &[usize]) -> Self {
        Self::start_with(members, |_| {}).await
    }

    pub async fn start_with(members: &[usize], adjust: impl FnOnce(&mut Settings)) -> Self {
        Self::on(Shards::start(members).await, adjust).await
    }

    /// Adds all the sets as shards, and stops the balancer.
    pub async fn on(shards: Shards, adjust: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = shards.settings();
        adjust(&mut settings);
        let proxy = Proxy::start(settings).await.unwrap();
        let client = connect(&proxy.uri()).await;
        shards.add_to(&client).await;
        client.database("admin").run_command(doc! { "balancerStop": 1 }).await.unwrap();
        Self { proxy, shards }
    }

    /// A database whose unsharded collections live on rs0.
    pub async fn db(&self, name: &str) -> Db {
        let db = self.shards.db(&self.proxy, name).await;
        db.admin(doc! { "enableSharding": name, "primaryShard": "rs0" }).await;
        db
    }

    /// One more proxy on the same catalog. Shut it down, or barriers wait for its lease to lapse.
    pub async fn another_proxy(&self) -> Proxy {
        Proxy::start(self.shards.settings()).await.unwrap()
    }
}
