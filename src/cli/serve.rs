//! `shardgate serve`.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use shardgate::{Proxy, Settings};

use super::stop::Stop;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The first shard, adopted with its data: 'mongodb://HOST:PORT/?replicaSet=NAME'
    #[arg(long, value_name = "URI")]
    backend: Option<String>,
    /// A TOML file with any of these settings; flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The IP address and port for clients; port 0 picks a free one [default: 127.0.0.1:27017]
    #[arg(long, value_name = "ADDR", value_parser = super::address)]
    listen: Option<SocketAddr>,
    /// The replica set that holds the catalog [default: the backend]
    #[arg(long, value_name = "URI")]
    catalog: Option<String>,
    /// Serve Prometheus's /metrics at this IP address and port
    #[arg(long, value_name = "ADDR", value_parser = super::address)]
    http: Option<SocketAddr>,
    /// The most connections to each backend server for ordinary requests [default: 128]
    #[arg(long, value_name = "N", help_heading = "Tuning")]
    pool_size: Option<usize>,
    /// How long a request waits for a free connection [default: 10000]
    #[arg(long, value_name = "MS", help_heading = "Tuning")]
    pool_wait_ms: Option<u64>,
    /// How long a request waits for a primary or a lease [default: 30000]
    #[arg(long, value_name = "MS", help_heading = "Tuning")]
    failover_wait_ms: Option<u64>,
    /// How long an idle cursor lives [default: 1800000]
    #[arg(long, value_name = "MS", help_heading = "Tuning")]
    cursor_timeout_ms: Option<u64>,
    /// The longest pause of a range during a move [default: 500]
    #[arg(long, value_name = "MS", help_heading = "Tuning")]
    hold_limit_ms: Option<u64>,
    /// The pause between batches when deleting a moved range [default: 0]
    #[arg(long, value_name = "MS", help_heading = "Tuning")]
    delete_pause_ms: Option<u64>,
    /// Whether a move compares its copy with the original before the flip [default: true]
    #[arg(long, value_name = "BOOL", help_heading = "Tuning")]
    verify_moves: Option<bool>,
    #[cfg(feature = "hooks")]
    #[arg(long, hide = true)]
    freeze_at: Vec<String>,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    #[cfg(feature = "hooks")]
    let freeze_at = args.freeze_at.clone();
    let settings = args.settings()?;
    let mut stop = Stop::listen()?;
    let proxy = match stop.or(Proxy::start(settings)).await {
        Ok(started) => started?,
        Err(code) => return Ok(code),
    };
    #[cfg(feature = "hooks")]
    super::freeze::arm(&proxy, &freeze_at);
    let announced = writeln!(io::stdout(), "{}", proxy.uri()).context("can't print the proxy's URI");
    if announced.is_ok() {
        stop.requested().await;
        tracing::info!("stopping; a second signal stops at once");
    }
    let code = stop.or(proxy.shutdown()).await.err().unwrap_or(ExitCode::SUCCESS);
    announced.map(|()| code)
}

impl Args {
    fn settings(self) -> Result<Settings> {
        let mut settings = match &self.config {
            Some(path) => Settings::load(path)?,
            None => Settings::new(""),
        };
        settings.backend = self.backend.unwrap_or(settings.backend);
        settings.listen = self.listen.unwrap_or(settings.listen);
        settings.catalog = self.catalog.or(settings.catalog);
        settings.http = self.http.or(settings.http);
        settings.pool_size = self.pool_size.unwrap_or(settings.pool_size);
        settings.pool_wait_ms = self.pool_wait_ms.unwrap_or(settings.pool_wait_ms);
        settings.failover_wait_ms = self.failover_wait_ms.unwrap_or(settings.failover_wait_ms);
        settings.cursor_timeout_ms = self.cursor_timeout_ms.unwrap_or(settings.cursor_timeout_ms);
        settings.hold_limit_ms = self.hold_limit_ms.unwrap_or(settings.hold_limit_ms);
        settings.delete_pause_ms = self.delete_pause_ms.unwrap_or(settings.delete_pause_ms);
        settings.verify_moves = self.verify_moves.unwrap_or(settings.verify_moves);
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
                     --hold-limit-ms 7 --delete-pause-ms 8 --verify-moves false";
        let mut expected = Settings::new("mongodb://a");
        expected.catalog = Some("mongodb://b".into());
        expected.listen = "127.0.0.1:1".parse().unwrap();
        expected.http = "[::1]:2".parse().ok();
        (expected.pool_size, expected.pool_wait_ms, expected.failover_wait_ms) = (3, 4, 5);
        (expected.cursor_timeout_ms, expected.hold_limit_ms, expected.delete_pause_ms) = (6, 7, 8);
        expected.verify_moves = false;
        assert_eq!(settings(flags.split(' ').chain(["--config", SIDECAR])).unwrap(), expected);
    }

    #[test]
    fn flags_are_checked_like_a_file() {
        assert!(settings([]).unwrap_err().to_string().starts_with("no backend; pass --backend"));
        let error = settings(["--backend", "mongodb://a", "--pool-size", "0"]).unwrap_err();
        assert!(error.to_string().starts_with("pool_size is 0"));
    }
}
