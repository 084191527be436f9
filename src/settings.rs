//! What an operator can set, from flags or from a TOML file.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mongodb::options::ConnectionString;
use serde::{Deserialize, Deserializer, de};
use toml::de::DeTable;

/// A year: beyond any real need, and far from overflowing a clock.
const DURATION_MS_MAX: u64 = 365 * 24 * 60 * 60 * 1000;
const POOL_SIZE_MAX: usize = 65_535;

/// The settings of one proxy. Start from [`Settings::new`] and change the fields that you need.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default = "Settings::without_backend", deny_unknown_fields)]
#[non_exhaustive]
pub struct Settings {
    /// Where clients connect. Port 0 picks a free one.
    #[serde(deserialize_with = "address")]
    pub listen: SocketAddr,
    /// The URI of the first shard's replica set.
    pub backend: String,
    /// The URI of the replica set that holds the catalog, if that isn't the backend.
    pub catalog: Option<String>,
    /// Where to serve Prometheus's `/metrics`. Without it, no HTTP port opens.
    #[serde(deserialize_with = "address")]
    pub http: Option<SocketAddr>,
    /// The most connections to each backend server for clients' ordinary requests.
    pub pool_size: usize,
    /// How long a request waits for a free connection.
    pub pool_wait_ms: u64,
    /// How long a request waits for a primary or a lease.
    pub failover_wait_ms: u64,
    /// How long an idle cursor lives.
    pub cursor_timeout_ms: u64,
    /// The longest pause of a range during a move.
    pub hold_limit_ms: u64,
    /// The pause between batches when deleting a moved range.
    pub delete_pause_ms: u64,
    /// Whether a move compares its copy with the original before the chunk changes owner.
    pub verify_moves: bool,
}

impl Settings {
    /// The defaults, in front of the replica set at this URI.
    pub fn new(backend: impl Into<String>) -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 27017).into(),
            backend: backend.into(),
            catalog: None,
            http: None,
            pool_size: 128,
            pool_wait_ms: 10_000,
            failover_wait_ms: 30_000,
            cursor_timeout_ms: 1_800_000,
            hold_limit_ms: 500,
            delete_pause_ms: 0,
            verify_moves: true,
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
        ensure!(
            self.listen.port() == 0 || self.http != Some(self.listen),
            "http and listen are both {}; give them different ports",
            self.listen
        );
        Ok(())
    }

    fn parse(text: &str) -> Result<Self> {
        let settings: Self = toml::from_str(text)?;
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
        [
            ("backend", check_uri("backend", &self.backend)),
            ("catalog", self.catalog.as_ref().map_or(Ok(()), |uri| check_uri("catalog", uri))),
            ("pool_size", within("pool_size", self.pool_size as u64, 1, POOL_SIZE_MAX as u64)),
            duration("pool_wait_ms", self.pool_wait_ms, 1),
            duration("failover_wait_ms", self.failover_wait_ms, 1),
            duration("cursor_timeout_ms", self.cursor_timeout_ms, 1),
            duration("hold_limit_ms", self.hold_limit_ms, 1),
            duration("delete_pause_ms", self.delete_pause_ms, 0),
        ]
        .into_iter()
    }

    /// A file may leave the backend to a flag.
    fn without_backend() -> Self {
        Self::new("")
    }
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

/// The URI itself stays out of the message, since it may hold a password.
fn check_uri(key: &str, uri: &str) -> Result<()> {
    let cure = || format!("{key} must be a replica set's URI, like mongodb://HOST:PORT/?replicaSet=NAME");
    ensure!(!uri.is_empty(), cure());
    ensure!(uri.trim() == uri, "{key} starts or ends with a space; remove it");
    ConnectionString::parse(uri).map(drop).map_err(|error| *error.kind).with_context(cure)
}

#[cfg(test)]
mod tests {
    use super::*;

    const BACKEND: &str = "mongodb://localhost:27018/?replicaSet=rs0";

    fn complaint(change: impl FnOnce(&mut Settings)) -> String {
        let mut settings = Settings::new(BACKEND);
        change(&mut settings);
        format!("{:#}", settings.validate().unwrap_err())
    }

    #[test]
    fn a_file_with_only_a_backend_gives_the_defaults() {
        let settings: Settings = toml::from_str(&format!("backend = '{BACKEND}'")).unwrap();
        assert_eq!(settings, Settings::new(BACKEND));
        settings.validate().unwrap();
    }

    #[test]
    fn a_wrong_value_is_named() {
        assert!(complaint(|s| s.backend = "localhost:27018".into()).starts_with("backend must be"));
        assert!(complaint(|s| s.catalog = Some(String::new())).starts_with("catalog must be"));
        assert!(complaint(|s| s.http = Some(s.listen)).starts_with("http and listen are both"));
        assert_eq!(complaint(|s| s.pool_size = 0), "pool_size is 0, but must be from 1 to 65535");
        assert!(complaint(|s| s.hold_limit_ms = u64::MAX).starts_with("hold_limit_ms is 1844"));
    }

    #[test]
    fn a_mistake_in_a_file_names_its_line_and_key() {
        for (line, key) in [
            ("pool_sise = 4", "pool_sise"),
            ("pool_size = 'many'", "pool_size"),
            ("pool_size = 0", "pool_size"),
            ("hold_limit_ms = -1", "hold_limit_ms"),
            ("listen = 127.0.0.1:27017", "listen"),
            ("listen = 27017", "listen"),
            ("http = 'localhost:9090'", "an IP address and a port"),
            ("catalog = 'mongodb://h/?replicaSet=rs0 '", "catalog starts or ends with a space"),
            ("backend = 'localhost'", "backend"),
        ] {
            let error = format!("{:#}", Settings::parse(&format!("# A comment.\n\n{line}\n")).unwrap_err());
            assert!(error.contains("line 3") && error.contains(key), "{error}");
        }
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let text = format!("\u{feff}# A comment.\r\nbackend = '{BACKEND}'\r\n");
        assert_eq!(Settings::parse(&text).unwrap(), Settings::new(BACKEND));
    }

    #[test]
    fn the_examples_load() {
        let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("config");
        for entry in fs::read_dir(&examples).unwrap() {
            Settings::load(&entry.unwrap().path()).unwrap().validate().unwrap();
        }
        let defaults = Settings::load(&examples.join("shardgate.toml")).unwrap();
        assert_eq!(defaults, Settings::new(&defaults.backend), "this example claims to show the defaults");
    }
}
