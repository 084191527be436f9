//! One `mongod` or `mongos` on a free loopback port.

use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::process::{Process, Scratch};

/// Below the ports that kernels give to outgoing connections, so that a killed server finds its own
/// still free, and below MongoDB's usual ones.
const PORTS: Range<u16> = 10_000..27_000;
const PORT_TRIES: usize = 20;
/// Many share one machine, and the diagnostic data of each would take 1% of a core.
const LEAN: [&str; 4] =
    ["--wiredTigerCacheSizeGB", "0.25", "--setParameter", "diagnosticDataCollectionEnabled=false"];

pub(super) const START_LIMIT: Duration = Duration::from_secs(120);
pub(super) const POLL: Duration = Duration::from_millis(25);

/// The folder that holds `mongod`: the one in `MONGO_BIN`, or else the one that `make` fills.
pub fn mongo_bin() -> Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(given) = variable("MONGO_BIN") {
        let folder = if given.is_file() { given.with_file_name("") } else { given.clone() };
        ensure!(
            folder.join("mongod").is_file(),
            "MONGO_BIN is {}, but there is no mongod there; set it to the folder that holds mongod",
            given.display()
        );
        return Ok(std::path::absolute(folder.join("."))?);
    }
    let cache = variable("XDG_CACHE_HOME")
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("no home folder to look for mongod in; set MONGO_BIN to the folder that holds mongod")?;
    let folder = cache.join("shardgate/mongodb-8.0/bin");
    ensure!(
        folder.join("mongod").is_file(),
        "no mongod in {}; run `make demo`, which installs it, or set MONGO_BIN to the folder that holds mongod",
        folder.display()
    );
    Ok(folder)
}

/// A running server. Dropping it kills it and removes its data.
///
/// It holds nothing of the runtime that started it, so tests can share one in a static.
#[derive(Debug)]
pub struct Server {
    program: PathBuf,
    args: Vec<OsString>,
    address: SocketAddr,
    // Declared before `scratch`, so that the server is dead when its files go.
    process: Mutex<Option<Process>>,
    scratch: Scratch,
}

#[derive(Debug, thiserror::Error)]
#[error("another program has taken {0}")]
struct PortTaken(SocketAddr);

impl Server {
    /// Starts a `mongod` with a small cache and these further arguments, and waits until it listens.
    pub async fn mongod(args: &[&str]) -> Result<Self> {
        Self::mongod_from(&mongo_bin()?, args).await
    }

    pub(super) async fn mongod_from(folder: &Path, args: &[&str]) -> Result<Self> {
        let scratch = Scratch::new().context("can't make a temporary folder for mongod")?;
        let mut all = vec!["--dbpath".into(), scratch.path().into()];
        all.extend(LEAN.iter().chain(args).map(OsString::from));
        Self::start(folder, "mongod", all, scratch).await
    }

    /// Starts MongoDB's own router in front of a config server's replica set, given by its seed.
    pub async fn mongos(config_seed: &str) -> Result<Self> {
        Self::mongos_with(config_seed, &[]).await
    }

    /// As [`mongos`](Self::mongos), with further arguments.
    pub async fn mongos_with(config_seed: &str, args: &[&str]) -> Result<Self> {
        let args = ["--configdb", config_seed].iter().chain(args).map(OsString::from).collect();
        let scratch = Scratch::new().context("can't make a temporary folder for mongos")?;
        Self::start(&mongo_bin()?, "mongos", args, scratch).await
    }

    /// Where it listens; a restart keeps the address.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// A URI that reaches this server alone, whatever its role.
    pub fn uri(&self) -> String {
        format!("mongodb://{}/?directConnection=true", self.address)
    }

    /// Its process id, or `None` between [`kill`](Self::kill) and [`restart`](Self::restart).
    pub fn pid(&self) -> Option<u32> {
        self.process.lock().as_ref().map(Process::pid)
    }

    /// The folder that holds its data.
    pub fn data_path(&self) -> &Path {
        self.scratch.path()
    }

    /// The file that holds its log since the last start.
    pub fn log_path(&self) -> PathBuf {
        self.scratch.path().join("server.log")
    }

    /// Ends it as a crash would, with SIGKILL. Its data stays.
    pub fn kill(&self) {
        *self.process.lock() = None;
    }

    /// Kills it if it runs, starts it on the same port and data, and waits until it listens.
    pub async fn restart(&self) -> Result<()> {
        self.kill();
        let log = File::create(self.log_path())?;
        let port = self.address.port().to_string();
        let network = ["--bind_ip", "127.0.0.1", "--nounixsocket", "--port", &port].map(OsString::from);
        let mut process =
            Process::spawn(&self.program, network.iter().chain(&self.args), log.try_clone()?, log)
                .with_context(|| format!("can't run {}", self.program.display()))?;
        self.wait_until_listening(&mut process).await?;
        *self.process.lock() = Some(process);
        Ok(())
    }

    async fn start(folder: &Path, name: &str, args: Vec<OsString>, scratch: Scratch) -> Result<Self> {
        let program = folder.join(name);
        let mut server = Self { program, args, address: free_address()?, process: Mutex::new(None), scratch };
        for _ in 0..PORT_TRIES {
            match server.restart().await {
                Err(error) if error.is::<PortTaken>() => server.address = free_address()?,
                outcome => return outcome.map(|()| server),
            }
        }
        bail!("{name} found its port taken {PORT_TRIES} times in a row")
    }

    /// Reads the log, because a connection that succeeds may have reached the winner of a port race.
    async fn wait_until_listening(&self, process: &mut Process) -> Result<()> {
        let deadline = Instant::now() + START_LIMIT;
        let program = self.program.display();
        loop {
            let ended = process.exit_status()?;
            let log = read_log(&self.log_path())?;
            match ended {
                Some(_) if log.contains("Address already in use") => bail!(PortTaken(self.address)),
                Some(status) => bail!("{program} ended while starting ({status}):\n{}", complaints(&log)),
                None if log.contains("Waiting for connections") => return Ok(()),
                None => ensure!(
                    Instant::now() < deadline,
                    "{program} isn't listening after {START_LIMIT:?}:\n{}",
                    complaints(&log)
                ),
            }
            sleep(POLL).await;
        }
    }
}

/// A loopback address for a server that must find it still free when it restarts.
pub fn free_address() -> Result<SocketAddr> {
    (0..1000)
        .map(|_| SocketAddr::from((Ipv4Addr::LOCALHOST, rand::random_range(PORTS))))
        .find(|address| TcpListener::bind(address).is_ok())
        .with_context(|| format!("no loopback port is free in {PORTS:?}"))
}

fn read_log(path: &Path) -> Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(path)?).into_owned())
}

/// The first lines of a log that aren't merely informational.
fn complaints(log: &str) -> String {
    log.lines().filter(|line| !line.contains(r#""s":"I""#)).take(10).collect::<Vec<_>>().join("\n")
}
