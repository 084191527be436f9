//! Replica sets behind the proxy: who their members are, and pooled connections to each.

mod control;
mod pool;
mod preference;
mod seeds;
mod server;
mod topology;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use mongodb::options::{ClientOptions, ConnectionString, ServerAddress, Tls};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

pub use control::{ControlCursor, ControlSession, majority};
pub use pool::{Lane, Pooled};
pub use preference::ReadPreference;
pub use server::Server;
use topology::Topology;

use crate::error::{Code, Error, Result};
use crate::settings::Settings;
use crate::wire::DocBuf;

/// The `appName` of the driver's connections, whose only transactions are the catalog's.
pub const DRIVER_NAME: &str = "shardgate-catalog";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

pub struct Backend {
    pub name: String,
    /// The official driver discovers and watches the members. No client's request goes through it.
    pub driver: mongodb::Client,
    seeds: Vec<ServerAddress>,
    topology: Arc<Topology>,
    failover_wait: Duration,
    /// The set's latest signed `$clusterTime` that we have seen.
    cluster_time: Mutex<Option<DocBuf>>,
    /// Whether a read that names no level is a majority read.
    defaults_to_majority: AtomicBool,
}

impl Backend {
    /// Starts to watch the set; it need not be up.
    pub async fn new(uri: &str, settings: &Settings) -> Result<Backend> {
        let invalid = |cause: String| Error::new(Code::FAILED_TO_PARSE, cause);
        let parsed = ConnectionString::parse(uri).map_err(|error| invalid(error.kind.to_string()))?;
        let mut options =
            ClientOptions::parse(parsed).await.map_err(|error| invalid(error.kind.to_string()))?;
        if options.credential.is_some() || matches!(options.tls, Some(Tls::Enabled(_))) {
            return Err(Error::unsupported(
                "credentials and TLS toward replica sets are not supported; use a set that needs neither",
            ));
        }
        let name = options.repl_set_name.clone();
        let name =
            name.ok_or_else(|| invalid("the URI names no replica set; add ?replicaSet=NAME".to_owned()))?;
        let failover_wait = Duration::from_millis(settings.failover_wait_ms);
        let topology = Arc::new(Topology::new(settings));
        let seeds = options.hosts.clone();
        options.app_name = Some(DRIVER_NAME.to_owned());
        options.direct_connection = Some(false);
        options.connect_timeout = Some(CONNECT_TIMEOUT);
        options.heartbeat_freq = Some(Duration::from_secs(2));
        options.server_selection_timeout = Some(failover_wait);
        options.selection_criteria = None;
        options.sdam_event_handler = Some(topology.handler());
        let driver =
            mongodb::Client::with_options(options).map_err(|error| invalid(error.kind.to_string()))?;
        Ok(Backend {
            name,
            driver,
            seeds,
            topology,
            failover_wait,
            cluster_time: Mutex::default(),
            defaults_to_majority: false.into(),
        })
    }

    /// From `set/host:port,host:port`.
    pub async fn from_seed(seed: &str, settings: &Settings) -> Result<Backend> {
        let is_plain = |text: &str| !text.is_empty() && !text.contains(['/', '?', '&', '@', '%', '=', ' ']);
        match seed.split_once('/') {
            Some((set, hosts)) if is_plain(set) && is_plain(hosts) => {
                Backend::new(&format!("mongodb://{hosts}/?replicaSet={set}"), settings).await
            }
            _ => Err(Error::new(
                Code::FAILED_TO_PARSE,
                "a shard is a replica set, written as name/host:port, with more members after commas",
            )),
        }
    }

    /// A connection to a member that suits `preference`, waiting out a failover. Nothing has been
    /// sent when this fails.
    pub async fn connect(
        &self,
        preference: &ReadPreference,
        lane: Lane,
        app_name: &Arc<str>,
    ) -> Result<Pooled> {
        let mut deadline = None;
        loop {
            let cause = match preference.choose(&self.topology.members()) {
                Some(server) => match server.connect(lane, app_name, preference.is_primary()).await {
                    Err(error) if error.is(Code::HOST_UNREACHABLE) => error.to_string(),
                    result => return result,
                },
                None => format!("no member suits the read preference {preference}"),
            };
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + self.failover_wait);
            if Instant::now() >= deadline {
                let message = format!(
                    "gave up on the replica set {} after {:?}: {cause}",
                    self.name, self.failover_wait
                );
                return Err(Error::new(Code::NO_SUCH_MEMBER, message));
            }
            let _ = timeout_at(deadline.min(Instant::now() + RETRY_PAUSE), self.topology.changed()).await;
        }
    }

    /// The members that are up.
    pub fn servers(&self) -> Vec<Arc<Server>> {
        self.topology.members().iter().map(|member| member.server.clone()).collect()
    }

    /// The oldest wire version among the members that are up.
    pub fn wire_version(&self) -> Option<i32> {
        self.topology.members().iter().map(|member| member.wire_version).min()
    }

    pub fn has_primary(&self) -> bool {
        self.topology.members().iter().any(|member| member.is_primary)
    }

    /// How far the slowest secondary that clients can see trails the primary.
    pub fn lag(&self) -> Duration {
        let members = self.topology.members();
        let times = members.iter().map(|member| member.server.last_write_ms()).filter(|&time| time > 0);
        Duration::from_millis((times.clone().max().unwrap_or(0) - times.min().unwrap_or(0)) as u64)
    }

    /// Closes the idle connections that `is_stale` picks by their name and idle time.
    pub fn trim(&self, is_stale: impl Fn(&str, Duration) -> bool) {
        self.topology.servers().iter().for_each(|server| server.trim(&is_stale));
    }

    pub async fn close(&self) {
        self.trim(|_, _| true);
        self.driver.clone().shutdown().immediate(true).await;
    }
}
