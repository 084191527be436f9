//! A replica set of real `mongod` processes.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bson::{Document, doc};
use futures_util::future::{join_all, try_join_all};
use mongodb::Client;
use tokio::time::{Instant, sleep};

use super::relay::Relay;
use super::server::{POLL, START_LIMIT, Server, mongo_bin};

const TOOL_NAME: &str = "shardgate-tool";
/// Short enough for quick failovers, long enough that a busy machine doesn't cause one.
const ELECTION_TIMEOUT_MS: i32 = 3000;
const HEARTBEAT_MS: i32 = 250;

/// An initiated replica set on loopback. Dropping it stops its members and removes their data.
///
/// Unless it has relays, it holds nothing of the runtime that started it, so tests can share one in a static.
#[derive(Debug)]
pub struct ReplicaSet {
    name: String,
    members: Vec<Server>,
    relays: Vec<Relay>,
}

impl ReplicaSet {
    /// Starts a plain set, and waits until one member is a writable primary and the rest follow it.
    pub async fn start(name: &str, members: usize) -> Result<Self> {
        Self::start_with(name, members, &[]).await
    }

    /// As [`start`](Self::start), with further arguments for each `mongod`, such as `--shardsvr`,
    /// `--configsvr`, or `--setParameter` and `enableTestCommands=1`.
    pub async fn start_with(name: &str, members: usize, mongod_args: &[&str]) -> Result<Self> {
        Self::launch(&mongo_bin()?, name, members, mongod_args).await?.form(mongod_args).await
    }

    /// As [`start`](Self::start), with the `mongod` in this folder.
    pub async fn start_from(folder: &Path, name: &str, members: usize) -> Result<Self> {
        Self::launch(folder, name, members, &[]).await?.form(&[]).await
    }

    /// As [`start_with`](Self::start_with), but each member goes by the address of a relay, so that
    /// whoever discovers the set connects through [`relays`](Self::relays).
    pub async fn start_relayed(name: &str, members: usize, mongod_args: &[&str]) -> Result<Self> {
        let mut set = Self::launch(&mongo_bin()?, name, members, mongod_args).await?;
        set.relays = try_join_all(set.members.iter().map(|member| Relay::start(member.address()))).await?;
        set.form(mongod_args).await
    }

    async fn launch(folder: &Path, name: &str, members: usize, mongod_args: &[&str]) -> Result<Self> {
        ensure!((1..=7).contains(&members), "a replica set takes 1 to 7 voting members, not {members}");
        let args = [&["--replSet", name], mongod_args].concat();
        let members = try_join_all((0..members).map(|_| Server::mongod_from(folder, &args))).await?;
        Ok(Self { name: name.to_owned(), members, relays: Vec::new() })
    }

    async fn form(self, mongod_args: &[&str]) -> Result<Self> {
        self.initiate(mongod_args.contains(&"--configsvr"))
            .await
            .with_context(|| format!("can't initiate the replica set {}", self.name))?;
        Ok(self)
    }

    /// The set's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// `mongodb://host:port,.../?replicaSet=name`, for drivers.
    pub fn uri(&self) -> String {
        format!("mongodb://{}/?replicaSet={}", self.hosts(), self.name)
    }

    /// The same for a tool of ours. Its `appName` keeps a proxy from taking it for a direct client.
    pub fn tool_uri(&self) -> String {
        format!("{}&appName={TOOL_NAME}", self.uri())
    }

    /// `name/host:port,...`, for `addShard`.
    pub fn seed(&self) -> String {
        format!("{}/{}", self.name, self.hosts())
    }

    /// Every member, killed ones included.
    pub fn members(&self) -> &[Server] {
        &self.members
    }

    /// One for each member, if the set was started with them.
    pub fn relays(&self) -> &[Relay] {
        &self.relays
    }

    /// Waits until a running member is a writable primary, and returns it.
    pub async fn primary(&self) -> Result<&Server> {
        let deadline = Instant::now() + START_LIMIT;
        loop {
            let running: Vec<_> = self.members.iter().filter(|member| member.pid().is_some()).collect();
            let primary = join_all(running.iter().map(|member| says(member, "isWritablePrimary"))).await;
            if let Some(index) = primary.iter().position(|&yes| yes) {
                return Ok(running[index]);
            }
            ensure!(Instant::now() < deadline, "{} has no primary after {START_LIMIT:?}", self.name);
            sleep(POLL).await;
        }
    }

    /// Has the primary hand over, and waits until another member has taken its place.
    pub async fn step_down(&self) -> Result<()> {
        let (first, deadline) = (self.primary().await?, Instant::now() + START_LIMIT);
        loop {
            // It refuses while no secondary is caught up and free to stand.
            let command = doc! { "replSetStepDown": 3, "secondaryCatchUpPeriodSecs": 2 };
            let outcome = run(first, command, 1000).await;
            if self.primary().await?.address() != first.address() {
                return Ok(());
            }
            ensure!(Instant::now() < deadline, "the primary of {} won't step down: {outcome:?}", self.name);
            sleep(POLL).await;
        }
    }

    /// What the members go by in the set's configuration.
    fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        let members = self.members.iter().enumerate();
        members.map(|(index, member)| self.relays.get(index).map_or(member.address(), Relay::address))
    }

    fn hosts(&self) -> String {
        self.addresses().map(|address| address.to_string()).collect::<Vec<_>>().join(",")
    }

    async fn initiate(&self, config_server: bool) -> Result<()> {
        let members: Vec<_> = (0..)
            .zip(self.addresses())
            .map(|(id, address)| doc! { "_id": id, "host": address.to_string() })
            .collect();
        let config = doc! {
            "_id": &self.name,
            "configsvr": config_server,
            "members": members,
            "settings": { "electionTimeoutMillis": ELECTION_TIMEOUT_MS, "heartbeatIntervalMillis": HEARTBEAT_MS },
        };
        run(&self.members[0], doc! { "replSetInitiate": config }, START_LIMIT.as_millis()).await?;

        let deadline = Instant::now() + START_LIMIT;
        for member in &self.members {
            while !says(member, "secondary").await && !says(member, "isWritablePrimary").await {
                ensure!(
                    Instant::now() < deadline,
                    "{} hasn't joined after {START_LIMIT:?}",
                    member.address()
                );
                sleep(POLL).await;
            }
        }
        if self.members.len() > 1 {
            // Saves waiting for the election timeout, which still elects someone if this fails.
            let _ = run(&self.members[0], doc! { "replSetStepUp": 1 }, START_LIMIT.as_millis()).await;
        }
        self.primary().await.map(drop)
    }
}

/// Whether the member's `hello` has this flag set. One that doesn't answer, being paused perhaps, hasn't.
async fn says(member: &Server, flag: &str) -> bool {
    run(member, doc! { "hello": 1 }, 1000).await.is_ok_and(|hello| matches!(hello.get_bool(flag), Ok(true)))
}

async fn run(member: &Server, command: Document, reach_within_ms: u128) -> Result<Document> {
    let uri = format!("{}&appName={TOOL_NAME}&serverSelectionTimeoutMS={reach_within_ms}", member.uri());
    Ok(Client::with_uri_str(uri).await?.database("admin").run_command(command).await?)
}

#[cfg(test)]
mod tests {
    use std::net::TcpStream;

    use super::*;

    #[tokio::test]
    async fn a_set_fails_over_takes_a_member_back_and_leaves_nothing() {
        let set = ReplicaSet::start("trio", 3).await.unwrap();
        let write_to_all = async |id: i32| {
            let client = Client::with_uri_str(format!("{}&w=3&wtimeoutMS=60000", set.uri())).await.unwrap();
            client.database("d").collection("c").insert_one(doc! { "_id": id }).await.unwrap();
        };
        write_to_all(1).await;

        let first = set.primary().await.unwrap();
        first.kill();
        assert_eq!(first.pid(), None);
        assert_ne!(set.primary().await.unwrap().address(), first.address());
        first.restart().await.unwrap();
        write_to_all(2).await;

        let traces: Vec<_> =
            set.members().iter().map(|member| (member.address(), member.log_path())).collect();
        drop(set);
        for (address, log) in traces {
            assert!(TcpStream::connect(address).is_err());
            assert!(!log.parent().unwrap().exists());
        }
    }

    #[tokio::test]
    async fn a_refused_argument_is_reported_in_mongods_words() {
        let error = ReplicaSet::start_with("solo", 1, &["--noSuchFlag"]).await.unwrap_err().to_string();
        assert!(error.contains("ended while starting") && error.contains("--noSuchFlag"), "{error}");
    }
}
