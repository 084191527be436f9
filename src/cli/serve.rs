//! `shardgate serve`.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use shardgate::{Network, Proxy, Settings};
use tokio::signal::unix::{SignalKind, signal};

use super::stop::Stop;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The replica set to adopt with its data, or later any shard: 'mongodb://[USER:PASSWORD@]HOST:PORT/?replicaSet=NAME'
    #[arg(long, value_name = "URI", env = "SHARDGATE_BACKEND", hide_env_values = true)]
    backend: Option<String>,
    /// A TOML file with any of these settings; flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The IP address and port for clients; port 0 picks a free one [default: 127.0.0.1:27017]
    #[arg(long, value_name = "ADDR", value_parser = super::address)]
    listen: Option<SocketAddr>,
    /// The replica set that holds the catalog [default: the one that the backend knows, at first itself]
    #[arg(long, value_name = "URI", env = "SHARDGATE_CATALOG", hide_env_values = true)]
    catalog: Option<String>,
    /// Serve the status page, /metrics, /healthz and /readyz at this IP address and port
    #[arg(long, value_name = "ADDR", value_parser = super::address)]
    http: Option<SocketAddr>,
    /// How logs are written to stderr
    #[arg(long, value_name = "FORMAT", default_value = "text", env = "SHARDGATE_LOG_FORMAT")]
    pub log_format: super::logs::Format,
    /// The IP address and port for load balancers that send a PROXY protocol header
    #[arg(long, value_name = "ADDR", value_parser = super::address, help_heading = "Further ports")]
    proxy_protocol_listen: Option<SocketAddr>,
    /// The IP addresses or ranges of those load balancers, with commas between them
    #[arg(long, value_name = "CIDR", value_delimiter = ',', help_heading = "Further ports")]
    proxy_protocol_from: Option<Vec<Network>>,
    /// The IP address and port for clients whose URI must have replicaSet
    #[arg(long, value_name = "ADDR", value_parser = super::address, help_heading = "Further ports")]
    replica_set_listen: Option<SocketAddr>,
    /// Where those clients reach this very proxy [default: that address, or this machine's name for 0.0.0.0]
    #[arg(long, value_name = "HOST:PORT", help_heading = "Further ports")]
    replica_set_host: Option<String>,
    /// The replicaSet in their URI [default: shardgate]
    #[arg(long, value_name = "NAME", help_heading = "Further ports")]
    replica_set_name: Option<String>,
    /// Holds the password for a URI that names only a user
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    password_file: Option<PathBuf>,
    /// Listen beyond loopback even without authentication
    #[arg(long, help_heading = "Security")]
    allow_unauthenticated: bool,
    /// The proxy's certificate and key, as PEM; clients must then use TLS
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    tls_certificate_key_file: Option<PathBuf>,
    /// Require client certificates that one of these authorities has signed
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    tls_ca_file: Option<PathBuf>,
    /// The most client connections [default: 50000]
    #[arg(long, value_name = "N", help_heading = "Limits")]
    max_connections: Option<usize>,
    /// The most requests running at once [default: 20000]
    #[arg(long, value_name = "N", help_heading = "Limits")]
    max_requests: Option<usize>,
    /// The most open cursors [default: 100000]
    #[arg(long, value_name = "N", help_heading = "Limits")]
    max_cursors: Option<usize>,
    /// The most memory for large messages, as much for unread documents, and half for merges [default: 1024]
    #[arg(long, value_name = "MIB", help_heading = "Limits")]
    max_buffered_mb: Option<usize>,
    /// The most temporary disk space for reading cursors ahead of a move [default: 2048]
    #[arg(long, value_name = "MIB", help_heading = "Limits")]
    max_read_ahead_mb: Option<usize>,
    /// Log each request that takes this long [default: 1000]
    #[arg(long, value_name = "MS", help_heading = "Tuning")]
    slow_ms: Option<u64>,
    /// How long to wait at SIGTERM for clients to move on [default: 15000]
    #[arg(long, value_name = "MS", help_heading = "Tuning")]
    drain_ms: Option<u64>,
    /// Whether to sample the traffic, for advise, doctor, the page and balancing by load [default: true]
    #[arg(long, value_name = "BOOL", help_heading = "Tuning")]
    sample_traffic: Option<bool>,
    /// The threads that serve clients [default: one for each core]
    #[arg(long, value_name = "N", help_heading = "Tuning")]
    threads: Option<usize>,
    /// The most connections to each backend server for ordinary requests [default: 128]
    #[arg(long, value_name = "N", help_heading = "Tuning")]
    pool_size: Option<usize>,
    /// How long a request waits for a free connection [default: 10000]
    #[arg(long, value_name = "MS", help_heading = "Tuning")]
    pool_wait_ms: Option<u64>,
    /// How long a request waits for a primary or a lease [default: 30000]
    #[arg(long, value_name = "MS", help_heading = "Tuning")]
    failover_wait_ms: Option<u64>,
    /// How far a shard's clock may be ahead, for the other shards to follow it [default: 120000]
    #[arg(long, value_name = "MS", help_heading = "Tuning")]
    max_clock_skew_ms: Option<u64>,
    /// How long an idle cursor lives [default: 1800000]
    #[arg(long, value_name = "MS", help_heading = "Tuning")]
    cursor_timeout_ms: Option<u64>,
    /// The longest pause of a range during a move [default: 500]
    #[arg(long, value_name = "MS", help_heading = "Tuning")]
    hold_limit_ms: Option<u64>,
    /// The pause between batches when deleting a moved range [default: 0]
    #[arg(long, value_name = "MS", help_heading = "Tuning")]
    delete_pause_ms: Option<u64>,
    /// Whether a move compares its copy with the original before it commits [default: true]
    #[arg(long, value_name = "BOOL", help_heading = "Tuning")]
    verify_moves: Option<bool>,
    /// Whether newly sharded collections keep _id unique across shards [default: true]
    #[arg(long, value_name = "BOOL", help_heading = "Tuning")]
    unique_ids: Option<bool>,
    #[cfg(feature = "hooks")]
    #[arg(long, hide = true)]
    freeze_at: Vec<String>,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    #[cfg(feature = "hooks")]
    let freeze_at = args.freeze_at.clone();
    let settings = args.settings()?;
    let (mut stop, mut hangup) = (Stop::listen()?, signal(SignalKind::hangup())?);
    // The soft limit is often 1024. If this fails, the proxy says what that leaves.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    let proxy = match stop.or(Proxy::start(settings)).await {
        Ok(started) => started?,
        Err(code) => return Ok(code),
    };
    #[cfg(feature = "hooks")]
    super::freeze::arm(&proxy, &freeze_at);
    proxy.page_url().inspect(|url| tracing::info!("the status page is at {url}"));
    let announced = writeln!(io::stdout(), "{}", proxy.uri()).context("can't print the proxy's URI");
    if announced.is_ok() {
        tell_systemd(NotifyState::Ready);
        let reloading = async {
            while hangup.recv().await.is_some() {
                match proxy.reload_tls().await {
                    Ok(()) => tracing::info!("reloaded the TLS files"),
                    Err(error) => {
                        tracing::error!("can't reload the TLS files, so the old ones stay: {error:#}")
                    }
                }
            }
        };
        let _ = stop.or(reloading).await;
        tell_systemd(NotifyState::Stopping);
        tracing::info!("stopping; a second signal stops at once");
    }
    let code = stop.or(proxy.shutdown()).await.err().unwrap_or(ExitCode::SUCCESS);
    announced.map(|()| code)
}

/// Does nothing unless systemd has asked for notices.
fn tell_systemd(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!(%error, "can't reach systemd at NOTIFY_SOCKET");
    }
}

impl Args {
    fn settings(self) -> Result<Settings> {
        let mut settings = match &self.config {
            Some(path) => Settings::load(path)?,
            None => Settings::new(""),
        };
        settings.backend = self.backend.unwrap_or(settings.backend);
        settings.listen = self.listen.unwrap_or(settings.listen);
        settings.proxy_protocol_listen = self.proxy_protocol_listen.or(settings.proxy_protocol_listen);
        settings.proxy_protocol_from = self.proxy_protocol_from.unwrap_or(settings.proxy_protocol_from);
        settings.replica_set_listen = self.replica_set_listen.or(settings.replica_set_listen);
        settings.replica_set_host = self.replica_set_host.or(settings.replica_set_host);
        settings.replica_set_name = self.replica_set_name.unwrap_or(settings.replica_set_name);
        settings.catalog = self.catalog.or(settings.catalog);
        settings.http = self.http.or(settings.http);
        settings.sample_traffic = self.sample_traffic.unwrap_or(settings.sample_traffic);
        settings.threads = self.threads.unwrap_or(settings.threads);
        settings.pool_size = self.pool_size.unwrap_or(settings.pool_size);
        settings.pool_wait_ms = self.pool_wait_ms.unwrap_or(settings.pool_wait_ms);
        settings.failover_wait_ms = self.failover_wait_ms.unwrap_or(settings.failover_wait_ms);
        settings.max_clock_skew_ms = self.max_clock_skew_ms.unwrap_or(settings.max_clock_skew_ms);
        settings.cursor_timeout_ms = self.cursor_timeout_ms.unwrap_or(settings.cursor_timeout_ms);
        settings.hold_limit_ms = self.hold_limit_ms.unwrap_or(settings.hold_limit_ms);
        settings.delete_pause_ms = self.delete_pause_ms.unwrap_or(settings.delete_pause_ms);
        settings.verify_moves = self.verify_moves.unwrap_or(settings.verify_moves);
        settings.unique_ids = self.unique_ids.unwrap_or(settings.unique_ids);
        settings.allow_unauthenticated |= self.allow_unauthenticated;
        settings.password_file = self.password_file.or(settings.password_file);
        settings.tls_certificate_key_file =
            self.tls_certificate_key_file.or(settings.tls_certificate_key_file);
        settings.tls_ca_file = self.tls_ca_file.or(settings.tls_ca_file);
        settings.max_connections = self.max_connections.unwrap_or(settings.max_connections);
        settings.max_requests = self.max_requests.unwrap_or(settings.max_requests);
        settings.max_cursors = self.max_cursors.unwrap_or(settings.max_cursors);
        settings.max_buffered_mb = self.max_buffered_mb.unwrap_or(settings.max_buffered_mb);
        settings.max_read_ahead_mb = self.max_read_ahead_mb.unwrap_or(settings.max_read_ahead_mb);
        settings.slow_ms = self.slow_ms.unwrap_or(settings.slow_ms);
        settings.drain_ms = self.drain_ms.unwrap_or(settings.drain_ms);
        ensure!(
            !settings.backend.is_empty(),
            "no backend; pass --backend 'mongodb://HOST:PORT/?replicaSet=NAME', or set backend in a \
             --config file. To try shardgate without a replica set, run `shardgate dev`"
        );
        settings.validate()?;
        Ok(settings)
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::super::{Cli, Command};
    use super::*;

    const SIDECAR: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/config/sidecar.toml");

    fn settings<'a>(flags: impl IntoIterator<Item = &'a str>) -> Result<Settings> {
        match Cli::try_parse_from(["shardgate", "serve"].into_iter().chain(flags))?.command {
            Command::Serve(args) => args.settings(),
            other => panic!("parsed as {other:?}"),
        }
    }

    #[test]
    fn a_file_fills_in_what_flags_leave_out() {
        let mut expected = Settings::load(SIDECAR.as_ref()).unwrap();
        expected.pool_size = 7;
        assert_eq!(settings(["--pool-size", "7", "--config", SIDECAR]).unwrap(), expected);
    }

    #[test]
    fn every_flag_overrides_the_file() {
        let flags = "--backend mongodb://a --catalog mongodb://b --listen 127.0.0.1:1 --http [::1]:2 \
                     --pool-size 3 --pool-wait-ms 4 --failover-wait-ms 5 --cursor-timeout-ms 6 \
                     --hold-limit-ms 7 --delete-pause-ms 8 --verify-moves false --password-file p \
                     --allow-unauthenticated --tls-certificate-key-file k --tls-ca-file c --max-connections 9 \
                     --max-requests 10 --max-cursors 11 --max-buffered-mb 120 --slow-ms 13 --drain-ms 14 --threads 15 \
                     --sample-traffic false --max-read-ahead-mb 16 \
                     --proxy-protocol-listen 127.0.0.1:17 --proxy-protocol-from ::1,10.0.0.0/8 \
                     --replica-set-listen 127.0.0.1:18 --replica-set-host h:19 --replica-set-name n";
        let mut expected = Settings::new("mongodb://a");
        expected.catalog = Some("mongodb://b".into());
        expected.listen = "127.0.0.1:1".parse().unwrap();
        expected.http = "[::1]:2".parse().ok();
        expected.replica_set_listen = "127.0.0.1:18".parse().ok();
        (expected.replica_set_host, expected.replica_set_name) = (Some("h:19".into()), "n".into());
        expected.proxy_protocol_listen = "127.0.0.1:17".parse().ok();
        expected.proxy_protocol_from = ["::1/128", "10.0.0.0/8"].map(|range| range.parse().unwrap()).into();
        (expected.pool_size, expected.pool_wait_ms, expected.failover_wait_ms) = (3, 4, 5);
        (expected.cursor_timeout_ms, expected.hold_limit_ms, expected.delete_pause_ms) = (6, 7, 8);
        (expected.verify_moves, expected.allow_unauthenticated) = (false, true);
        [expected.password_file, expected.tls_certificate_key_file, expected.tls_ca_file] =
            ["p", "k", "c"].map(|name| Some(name.into()));
        (expected.max_connections, expected.max_requests, expected.max_cursors) = (9, 10, 11);
        (expected.max_buffered_mb, expected.slow_ms, expected.drain_ms) = (120, 13, 14);
        (expected.threads, expected.sample_traffic, expected.max_read_ahead_mb) = (15, false, 16);
        assert_eq!(settings(flags.split(' ').chain(["--config", SIDECAR])).unwrap(), expected);
    }

    #[test]
    fn flags_are_checked_like_a_file() {
        assert!(settings([]).unwrap_err().to_string().starts_with("no backend; pass --backend"));
        let error = settings(["--backend", "mongodb://a", "--pool-size", "0"]).unwrap_err();
        assert!(error.to_string().starts_with("pool_size is 0"));
    }
}
