//! What an operator can set, from flags or from a TOML file.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Context, Result, anyhow, ensure};
use mongodb::options::{ClientOptions, ServerAddress};
use serde::{Deserialize, Deserializer, de};
use toml::de::DeTable;

use crate::support::network::Network;
use crate::support::set_access::{SetAccess, read_password};

/// A year: beyond any real need, and far from overflowing a clock.
const DURATION_MS_MAX: u64 = 365 * 24 * 60 * 60 * 1000;
const THREADS_MAX: usize = 1024;
const POOL_SIZE_MAX: usize = 65_535;
const COUNT_MAX: u64 = 10_000_000;
/// The least `max_buffered_mb`, which holds the largest message both compressed and plain.
const BUFFERED_MB_MIN: u64 = 96;

/// The settings of one proxy. Start from [`Settings::new`] and change the fields that you need.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(default = "Settings::without_backend", deny_unknown_fields)]
#[non_exhaustive]
pub struct Settings {
    /// Where clients connect. Port 0 picks a free one.
    #[serde(deserialize_with = "address")]
    pub listen: SocketAddr,
    /// Where load balancers connect that start each connection with a header of the PROXY protocol.
    #[serde(deserialize_with = "address")]
    pub proxy_protocol_listen: Option<SocketAddr>,
    /// The load balancers that may connect to `proxy_protocol_listen`.
    pub proxy_protocol_from: Vec<Network>,
    /// Where clients connect whose URI has `replicaSet`. They see the proxies as the members of a replica set.
    #[serde(deserialize_with = "address")]
    pub replica_set_listen: Option<SocketAddr>,
    /// The `HOST:PORT` at which those clients reach this very proxy.
    pub replica_set_host: Option<String>,
    /// The `replicaSet` in those clients' URI.
    pub replica_set_name: String,
    /// The URI of any shard, or of the replica set that is to be the first. Its account and TLS options are every shard's defaults.
    pub backend: String,
    /// The URI of the replica set that holds the catalog, if the backend isn't to be asked.
    pub catalog: Option<String>,
    /// Holds the password for a URI that names a user and no password.
    pub password_file: Option<PathBuf>,
    /// The replica sets, by name, that have an account or TLS files of their own.
    pub replica_sets: BTreeMap<String, SetAccess>,
    /// Whether a proxy without an account may listen beyond loopback.
    pub allow_unauthenticated: bool,
    /// The proxy's certificate chain and private key, as PEM. With it, clients must use TLS.
    pub tls_certificate_key_file: Option<PathBuf>,
    /// If set, each client must show a certificate signed by one of the authorities in this file.
    pub tls_ca_file: Option<PathBuf>,
    /// Where to serve the status page, metrics and health checks. Without it, no HTTP port opens.
    #[serde(deserialize_with = "address")]
    pub http: Option<SocketAddr>,
    /// Whether the proxy samples its traffic, for the advisor, the doctor, the page and balancing by load.
    pub sample_traffic: bool,
    /// The threads that serve clients.
    pub threads: usize,
    /// The most connections to each backend server for clients' ordinary requests.
    pub pool_size: usize,
    /// How long a request waits for a free connection.
    pub pool_wait_ms: u64,
    /// How long a request waits for a primary or a lease.
    pub failover_wait_ms: u64,
    /// How far a shard's cluster time may be ahead of the middle wall clock, for the other shards to follow it.
    pub max_clock_skew_ms: u64,
    /// How long an idle cursor lives.
    pub cursor_timeout_ms: u64,
    /// The longest that a move's critical section may pause a range.
    pub hold_limit_ms: u64,
    /// The pause between batches when deleting a moved range.
    pub delete_pause_ms: u64,
    /// Whether a move compares its copy with the original before the chunk changes owner.
    pub verify_moves: bool,
    /// Whether a collection keeps `_id` unique across shards, unless its `shardCollection` says otherwise.
    pub unique_ids: bool,
    /// The most client connections.
    pub max_connections: usize,
    /// The most requests running at once.
    pub max_requests: usize,
    /// The most open cursors.
    pub max_cursors: usize,
    /// The most MiB in large messages, as many again in cursors' unread documents, and half as many in running merges.
    pub max_buffered_mb: usize,
    /// The most MiB in the temporary file into which cursors are read ahead, so that moves needn't wait for them.
    pub max_read_ahead_mb: usize,
    /// A request that takes this long is logged.
    pub slow_ms: u64,
    /// How long a proxy that stops waits for its clients to move on.
    pub drain_ms: u64,
}

impl Settings {
    /// The defaults, in front of the replica set at this URI.
    pub fn new(backend: impl Into<String>) -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 27017).into(),
            proxy_protocol_listen: None,
            proxy_protocol_from: Vec::new(),
            replica_set_listen: None,
            replica_set_host: None,
            replica_set_name: "shardgate".to_owned(),
            backend: backend.into(),
            catalog: None,
            password_file: None,
            replica_sets: BTreeMap::new(),
            allow_unauthenticated: false,
            tls_certificate_key_file: None,
            tls_ca_file: None,
            http: None,
            sample_traffic: true,
            threads: std::thread::available_parallelism().map_or(1, usize::from).min(THREADS_MAX),
            pool_size: 128,
            pool_wait_ms: 10_000,
            failover_wait_ms: 30_000,
            max_clock_skew_ms: 120_000,
            cursor_timeout_ms: 1_800_000,
            hold_limit_ms: 500,
            delete_pause_ms: 0,
            verify_moves: true,
            unique_ids: true,
            max_connections: 50_000,
            max_requests: 20_000,
            max_cursors: 100_000,
            max_buffered_mb: 1024,
            max_read_ahead_mb: 2048,
            slow_ms: 1000,
            drain_ms: 15_000,
        }
    }

    /// Reads a TOML file. A mistake in it is reported with its line. Settings that it leaves out keep
    /// their defaults, and `backend`, which has none, stays empty.
    pub fn load(path: &Path) -> Result<Self> {
        let text = fs::read_to_string(path).with_context(|| format!("can't read {}", path.display()))?;
        Self::parse(&text).with_context(|| path.display().to_string())
    }

    /// Checks that a proxy can run with these settings. The error names the first one that is wrong.
    pub fn validate(&self) -> Result<()> {
        self.checks().try_for_each(|(_, outcome)| outcome)?;
        let ports =
            Vec::from_iter(self.http.map(|http| ("http", http)).into_iter().chain(self.client_ports()));
        for (index, (key, address)) in ports.iter().enumerate() {
            if let Some((other, _)) = ports[index + 1..].iter().find(|(_, own)| own == address) {
                ensure!(
                    address.port() == 0,
                    "{key} and {other} are both {address}; give them different ports"
                );
            }
        }
        ensure!(
            self.proxy_protocol_listen.is_some() != self.proxy_protocol_from.is_empty(),
            "set proxy_protocol_listen and proxy_protocol_from together; the second lists the load balancers, \
             since whoever may send a PROXY header can claim any client's address"
        );
        ensure!(
            self.replica_set_host.is_none() || self.replica_set_listen.is_some(),
            "replica_set_host says how clients reach replica_set_listen; set that too"
        );
        let has_account = crate::support::uri::parse(&self.backend)?.credential.is_some();
        for (set, access) in &self.replica_sets {
            access.check(has_account).with_context(|| format!("replica_sets.{set}"))?;
        }
        ensure!(
            self.tls_ca_file.is_none() || self.tls_certificate_key_file.is_some(),
            "tls_ca_file checks clients' certificates, and needs tls_certificate_key_file; for the replica sets' \
             authority, put tlsCAFile in the backend's URI"
        );
        Ok(())
    }

    /// Each address at which clients connect, with its key.
    pub(crate) fn client_ports(&self) -> impl Iterator<Item = (&'static str, SocketAddr)> {
        let ports = [
            ("listen", Some(self.listen)),
            ("proxy_protocol_listen", self.proxy_protocol_listen),
            ("replica_set_listen", self.replica_set_listen),
        ];
        ports.into_iter().filter_map(|(key, address)| Some((key, address?)))
    }

    /// Caps the failover wait at 10 s, for a replica set that an operator has just named: a wrong address
    /// should fail soon.
    pub(crate) fn without_failover_wait(&self) -> Settings {
        Settings { failover_wait_ms: self.failover_wait_ms.min(10_000), ..self.clone() }
    }

    /// What `password_file` holds.
    pub(crate) fn password(&self) -> Result<Option<String>> {
        self.password_file.as_deref().map(read_password).transpose()
    }

    /// Gives the options from a URI their password, and whatever `replica_sets` has for their set.
    pub(crate) fn complete(&self, set: &str, options: &mut ClientOptions) -> Result<()> {
        if let Some(access) = self.replica_sets.get(set) {
            access.apply(options).with_context(|| format!("replica_sets.{set}"))?;
        }
        if let Some(account) = options.credential.as_mut().filter(|given| given.password.is_none()) {
            account.password = self.password()?;
        }
        Ok(())
    }

    fn parse(text: &str) -> Result<Self> {
        let settings: Self = toml::from_str(text).map_err(|error| placed(&error, text))?;
        let written = DeTable::parse(text)?.into_inner();
        for (key, outcome) in settings.checks() {
            if let Some(value) = written.get(key) {
                outcome.with_context(|| format!("line {}", text[..value.span().start].lines().count()))?;
            }
        }
        Ok(settings)
    }

    /// Each checked setting's key and verdict.
    fn checks(&self) -> impl Iterator<Item = (&'static str, Result<()>)> {
        let duration = |key, value, least| (key, within(key, value, least, DURATION_MS_MAX));
        let count = |key, value: usize, least| (key, within(key, value as u64, least, COUNT_MAX));
        [
            ("backend", check_uri("backend", &self.backend)),
            ("catalog", self.catalog.as_ref().map_or(Ok(()), |uri| check_uri("catalog", uri))),
            ("replica_set_host", self.replica_set_host.as_deref().map_or(Ok(()), check_member_host)),
            ("replica_set_name", check_set_name(&self.replica_set_name)),
            ("threads", within("threads", self.threads as u64, 1, THREADS_MAX as u64)),
            ("pool_size", within("pool_size", self.pool_size as u64, 1, POOL_SIZE_MAX as u64)),
            duration("pool_wait_ms", self.pool_wait_ms, 1),
            duration("failover_wait_ms", self.failover_wait_ms, 1),
            duration("max_clock_skew_ms", self.max_clock_skew_ms, 1000),
            duration("cursor_timeout_ms", self.cursor_timeout_ms, 1),
            duration("hold_limit_ms", self.hold_limit_ms, 1),
            duration("delete_pause_ms", self.delete_pause_ms, 0),
            count("max_connections", self.max_connections, 1),
            count("max_requests", self.max_requests, 1),
            count("max_cursors", self.max_cursors, 1),
            count("max_buffered_mb", self.max_buffered_mb, BUFFERED_MB_MIN),
            count("max_read_ahead_mb", self.max_read_ahead_mb, 0),
            duration("slow_ms", self.slow_ms, 0),
            duration("drain_ms", self.drain_ms, 0),
        ]
        .into_iter()
    }

    /// A file may leave the backend to a flag.
    fn without_backend() -> Self {
        Self::new("")
    }
}

/// `Debug` shows only `listen`, since the URIs may hold passwords.
impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings").field("listen", &self.listen).finish_non_exhaustive()
    }
}

/// Reports a TOML error by line, column and key. The parser's own text quotes the line, which may hold a
/// password.
fn placed(error: &toml::de::Error, text: &str) -> anyhow::Error {
    let before = &text[..error.span().map_or(0, |span| span.start)];
    let (number, line) =
        (before.matches('\n').count() + 1, &text[before.rfind('\n').map_or(0, |end| end + 1)..]);
    let line = line.trim_start_matches(['\u{feff}', ' ', '\t']);
    let key = line.split(|c: char| !c.is_alphanumeric() && c != '_' && c != '-').next().unwrap_or_default();
    let cause =
        if error.message().contains('@') { "this setting takes no such text" } else { error.message() };
    let column = before.rsplit('\n').next().unwrap_or_default().chars().count() + 1;
    anyhow!("line {number}, column {column}{}{key}: {cause}", if key.is_empty() { "" } else { ", " })
}

fn address<'de, D: Deserializer<'de>, T: From<SocketAddr>>(deserializer: D) -> Result<T, D::Error> {
    let address = String::deserialize(deserializer).ok().and_then(|text| text.parse::<SocketAddr>().ok());
    address
        .map(T::from)
        .ok_or_else(|| de::Error::custom(r#"expected an IP address and a port, like "127.0.0.1:27017""#))
}

fn within(key: &str, value: u64, least: u64, most: u64) -> Result<()> {
    ensure!((least..=most).contains(&value), "{key} is {value}, but must be from {least} to {most}");
    Ok(())
}

fn check_member_host(host: &str) -> Result<()> {
    let is_plain = !host.contains([',', '/', '@', ' ']);
    ensure!(
        is_plain && matches!(ServerAddress::parse(host), Ok(ServerAddress::Tcp { port: Some(_), .. })),
        "replica_set_host must be this proxy's own host and port, like proxy1:27022"
    );
    Ok(())
}

fn check_set_name(name: &str) -> Result<()> {
    ensure!(
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)),
        "replica_set_name must consist of letters, digits, dashes, underscores and dots"
    );
    Ok(())
}

/// The URI itself stays out of the message, since it may hold a password.
fn check_uri(key: &str, uri: &str) -> Result<()> {
    let cure = || format!("{key} must be a replica set's URI, like mongodb://HOST:PORT/?replicaSet=NAME");
    ensure!(!uri.is_empty(), cure());
    ensure!(uri.trim() == uri, "{key} starts or ends with a space; remove it");
    crate::support::uri::parse(uri).map(drop).with_context(cure)
}

#[cfg(test)]
mod tests;
