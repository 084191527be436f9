//! Replica sets behind the proxy: who their members are, and pooled connections to each.

mod account;
mod clock;
mod connection;
mod control;
mod dialer;
mod gossip;
mod guardrails;
mod lane;
mod members;
pub mod oplog;
mod overload;
mod pool;
mod preference;
mod seeds;
mod server;
mod tcp;
mod topology;
mod trust;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use arc_swap::ArcSwap;
use mongodb::error::ErrorKind;
use mongodb::options::{ClientOptions, ServerAddress};
use tokio::time::{Instant, sleep, timeout, timeout_at};

pub use account::check_account;
pub use clock::ClusterClock;
pub use connection::{ConnectionId, Identity};
pub use control::{ControlCursor, ControlSession};
use dialer::Dialer;
pub use guardrails::{around_notablescan, lifted_time_limit};
pub use lane::{Lane, Shares};
pub use members::{Membership, hosts_in};
pub use overload::Backoff;
pub use pool::Pooled;
pub use preference::ReadPreference;
pub use server::Server;
use topology::Topology;
pub use trust::Trust;

use crate::cluster::auth::Account;
use crate::core::error::{Code, Error, Result};
use crate::support::future::boxed;
use crate::support::settings::Settings;

/// The `appName` of the driver's connections, whose only transactions are the catalog's.
pub const DRIVER_NAME: &str = "shardgate-catalog";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const CLOSE_WAIT: Duration = Duration::from_secs(1);
const ABSENCE: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

pub struct Backend {
    pub name: String,
    /// The official driver discovers and watches the members. No client's request goes through it.
    driver: ArcSwap<mongodb::Client>,
    options: ClientOptions,
    dialer: Arc<Dialer>,
    topology: Arc<Topology>,
    failover_wait: Duration,
    /// The set's `transactionLifetimeLimitSeconds`.
    transaction_lifetime: AtomicU64,
    /// Whether a read that names no level is a majority read.
    defaults_to_majority: AtomicBool,
    writes_to_majority: AtomicBool,
}

impl Backend {
    /// Starts to monitor the replica set, which need not be up.
    pub async fn new(uri: &str, settings: &Settings) -> Result<Backend> {
        Backend::watch(resolve(uri).await?, settings)
    }

    /// Monitors the set at `set/host:port,host:port`, by default with the account and TLS options of the backend.
    pub async fn from_seed(seed: &str, settings: &Settings) -> Result<Backend> {
        let (set, hosts) = Backend::split_seed(seed)?;
        let hosts: Result<_, _> = hosts.split(',').map(ServerAddress::parse).collect();
        let (hosts, mut options) = (hosts.map_err(invalid)?, resolve(&settings.backend).await?);
        (options.hosts, options.repl_set_name) = (hosts, Some(set.to_owned()));
        Backend::watch(options, settings)
    }

    pub fn split_seed(seed: &str) -> Result<(&str, &str)> {
        let is_plain = |text: &str| !text.is_empty() && !text.contains(['/', '?', '&', '@', '%', '=', ' ']);
        seed.split_once('/').filter(|(set, hosts)| is_plain(set) && is_plain(hosts)).ok_or_else(|| {
            let cure = "a shard is a replica set, written as name/host:port, with more members after commas";
            Error::new(Code::FAILED_TO_PARSE, cure)
        })
    }

    fn watch(mut options: ClientOptions, settings: &Settings) -> Result<Backend> {
        let name = options.repl_set_name.clone().ok_or_else(|| {
            Error::new(Code::FAILED_TO_PARSE, "the URI names no replica set; add ?replicaSet=NAME")
        })?;
        settings
            .complete(&name, &mut options)
            .map_err(|error| Error::new(Code::BAD_VALUE, format!("{error:#}")))?;
        let failover_wait = Duration::from_millis(settings.failover_wait_ms);
        let dialer = Arc::new(Dialer::new(&options)?);
        let topology = Arc::new(Topology::new(settings, dialer.clone()));
        options.app_name = Some(DRIVER_NAME.to_owned());
        options.direct_connection = Some(false);
        options.connect_timeout = Some(CONNECT_TIMEOUT);
        options.heartbeat_freq = Some(Duration::from_secs(2));
        options.server_selection_timeout = Some(failover_wait);
        options.selection_criteria = None;
        Ok(Backend {
            name,
            driver: ArcSwap::from_pointee(start_driver(&options, &topology)?),
            options,
            dialer,
            topology,
            failover_wait,
            transaction_lifetime: 60.into(),
            defaults_to_majority: false.into(),
            writes_to_majority: false.into(),
        })
    }

    pub fn driver(&self) -> Arc<mongodb::Client> {
        self.driver.load_full()
    }

    pub fn account(&self) -> Option<&Account> {
        self.dialer.account.as_ref()
    }

    /// Whether the proxy has another account here than on `other`.
    pub fn has_other_account_than(&self, other: &Backend) -> bool {
        self.account().zip(other.account()).is_some_and(|(own, other)| !own.is_same(other))
    }

    /// Reloads the TLS files for new connections, unless the set rejects the new files.
    pub async fn reload_tls(&self) -> Result<()> {
        let Some(config) = self.dialer.read_files()? else { return Ok(()) };
        // A set that is down can't test the new files. Accept them anyway, since the old files may be what
        // makes it unreachable.
        let up = self.servers().first().map(|member| member.address.clone());
        let host = up.clone().or(self.options.hosts.first().map(ToString::to_string)).unwrap_or_default();
        if let Err(cause) = seeds::greet(&host, Some(config.clone())).await
            && (up.is_some() || cause.kind() == std::io::ErrorKind::InvalidData)
        {
            return Err(Error::new(
                Code::OPERATION_FAILED,
                format!("the new files don't work with {host}: {cause}"),
            ));
        }
        self.dialer.tls.store(Some(config));
        // A driver reads the files only when it starts. The first hosts may have left since.
        let mut options = self.options.clone();
        options
            .hosts
            .extend(self.servers().iter().filter_map(|member| ServerAddress::parse(&member.address).ok()));
        self.driver.store(Arc::new(start_driver(&options, &self.topology)?));
        Ok(())
    }

    /// A connection to a member that suits `preference`, waiting out a failover. Nothing has been
    /// sent when this fails.
    pub async fn connect(
        &self,
        preference: &ReadPreference,
        lane: Lane,
        identity: Identity<'_>,
    ) -> Result<Pooled> {
        let mut deadline = None;
        loop {
            let cause = match preference.choose(&self.topology.members()) {
                // `Lane::Release` passes too, since an abort may free what the read of the gate waits for.
                Some(_) if self.trust().is_withheld() && !matches!(lane, Lane::Lease | Lane::Release) => {
                    self.doubt()?
                }
                Some(server) => match server.connect(lane, identity, preference.is_primary()).await {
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
            let until = deadline.min(Instant::now() + RETRY_PAUSE);
            let _ = boxed(|| timeout_at(until, self.topology.changed())).await;
        }
    }

    pub fn trust(&self) -> &Trust {
        &self.topology.trust
    }

    /// Lets requests and jobs reach the set, unless [`Trust::outages`] has risen above `outages`.
    pub fn clear(&self, outages: u64) {
        let was_withheld = self.trust().is_withheld();
        self.trust().clear(outages);
        if was_withheld {
            self.topology.announce();
        }
    }

    /// Says why a request has to wait for a set that is up, or returns an error if waiting is of no use.
    #[cold]
    fn doubt(&self) -> Result<String> {
        let failure = self.trust().failure().map(|failure| format!(": {failure}")).unwrap_or_default();
        self.trust().refusal().map_or_else(
            || Ok(format!("its gate has yet to be read, to check that it is the right replica set{failure}")),
            Err,
        )
    }

    /// Returns once no member has suited `preference` for a second.
    pub async fn absence(&self, preference: &ReadPreference) {
        let mut seen = Instant::now();
        loop {
            if preference.choose(&self.topology.members()).is_some() {
                seen = Instant::now();
            } else if seen.elapsed() >= ABSENCE {
                return;
            }
            sleep(RETRY_PAUSE).await;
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

    /// The highest count of connections busy with ordinary requests on one member, and the total of idle
    /// ones.
    pub fn pool_usage(&self) -> (usize, usize) {
        let each = self.topology.servers().into_iter().map(|server| server.pool.usage());
        each.fold((0, 0), |(busy, idle), own| (busy.max(own.0), idle + own.1))
    }

    /// Closes the idle connections that `is_stale` picks by their name and idle time.
    pub fn trim(&self, is_stale: impl Fn(&str, Duration) -> bool) {
        self.topology.servers().iter().for_each(|server| server.trim(&is_stale));
    }

    pub async fn close(&self) {
        self.trim(|_, _| true);
        // The driver waits, with no limit of its own, for the set to end its sessions and for its tasks to end.
        let closing = mongodb::Client::clone(&self.driver()).shutdown().immediate(true);
        if timeout(CLOSE_WAIT, closing).await.is_err() {
            tracing::warn!(set = self.name, "gave up waiting for the connections to close");
        }
    }
}

fn start_driver(options: &ClientOptions, topology: &Arc<Topology>) -> Result<mongodb::Client> {
    let mut options = options.clone();
    options.sdam_event_handler = Some(topology.handler());
    mongodb::Client::with_options(options).map_err(invalid)
}

/// For `mongodb+srv`, this looks up the hosts in DNS, and perhaps the set's name and the account's database.
async fn resolve(uri: &str) -> Result<ClientOptions> {
    let uri = crate::support::uri::parse(uri)
        .map_err(|error| Error::new(Code::FAILED_TO_PARSE, error.to_string()))?;
    ClientOptions::parse(uri).await.map_err(|error| match &*error.kind {
        ErrorKind::DnsResolve { message, .. } => {
            let cure = "check the name's SRV and TXT records, or list the members in a mongodb:// URI";
            Error::new(
                Code::HOST_UNREACHABLE,
                format!("can't look up the mongodb+srv name: {message}; {cure}"),
            )
        }
        _ => invalid(error),
    })
}

fn invalid(error: mongodb::error::Error) -> Error {
    Error::new(Code::FAILED_TO_PARSE, error.kind.to_string())
}
