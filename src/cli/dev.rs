//! `shardgate dev`.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::process::ExitCode;

use anyhow::{Context, Result};
use bson::doc;
use futures_util::future::try_join_all;
use mongodb::Client;
use shardgate::dev::ReplicaSet;
use shardgate::{Proxy, Settings};

use super::demo;
use super::stop::Stop;

const SETS: [&str; 3] = ["rs0", "rs1", "rs2"];

#[derive(Debug, clap::Args)]
#[command(after_help = "The last line on stdout is the proxy's URI. All data is removed at the end.\n\
                        mongod comes from the folder in MONGO_BIN, or from where `make demo` installs it.")]
pub struct Args {
    /// First shard some device readings while writers run, and account for every write
    #[arg(long)]
    demo: bool,
    /// Leave when done, instead of serving until Ctrl-C
    #[arg(long)]
    exit: bool,
    /// The IP address and port for clients; port 0 picks a free one
    #[arg(long, value_name = "ADDR", value_parser = super::address, default_value = "127.0.0.1:0")]
    listen: SocketAddr,
    /// The same for the status page
    #[arg(long, value_name = "ADDR", value_parser = super::address, default_value = "127.0.0.1:0")]
    http: SocketAddr,
    /// Let --listen be an address beyond loopback, though nothing here has authentication
    #[arg(long)]
    allow_unauthenticated: bool,
    /// Start each mongod with enableTestCommands=1, for tests that set fail points
    #[arg(long)]
    test_commands: bool,
}

struct Cluster {
    proxy: Proxy,
    sets: Vec<ReplicaSet>,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let mut stop = Stop::listen()?;
    let cluster = match stop.or(Cluster::start(&args)).await {
        Ok(started) => started?,
        Err(code) => return Ok(code),
    };
    let outcome = stop.or(cluster.prepare(&args)).await;
    if matches!(outcome, Ok(Ok(()))) && !args.exit {
        stop.requested().await;
    }
    // A second signal only skips the wait: the sets are dropped, and so stopped, either way.
    let _ = stop.or(cluster.proxy.shutdown()).await;
    match outcome {
        Ok(prepared) => prepared.map(|()| ExitCode::SUCCESS),
        Err(code) => Ok(code),
    }
}

impl Cluster {
    async fn start(args: &Args) -> Result<Self> {
        eprintln!("Starting three plain replica sets ({}) and a proxy", SETS.join(", "));
        let mongod_args: &[&str] =
            if args.test_commands { &["--setParameter", "enableTestCommands=1"] } else { &[] };
        let sets = try_join_all(SETS.map(|name| ReplicaSet::start_with(name, 1, mongod_args))).await?;
        let mut settings = Settings::new(sets[0].uri());
        (settings.listen, settings.allow_unauthenticated) = (args.listen, args.allow_unauthenticated);
        settings.http = Some(args.http);
        // There is no other proxy for clients to move to.
        settings.drain_ms = 0;
        Ok(Self { proxy: Proxy::start(settings).await?, sets })
    }

    async fn prepare(&self, args: &Args) -> Result<()> {
        let client = Client::with_uri_str(self.proxy.uri()).await?;
        for set in &self.sets[1..] {
            let added = client.database("admin").run_command(doc! { "addShard": set.seed() }).await;
            added.with_context(|| format!("can't add {} as a shard", set.name()))?;
        }
        if args.demo {
            demo::run(&client, &self.sets).await?;
        }
        client.shutdown().await;

        for set in &self.sets {
            writeln!(io::stdout(), "{}: {}", set.name(), set.uri())?;
        }
        writeln!(io::stdout(), "Status page: {}", self.proxy.page_url().unwrap_or_default())?;
        if !args.exit {
            eprintln!("\nServing until Ctrl-C. Connect mongosh or any driver to the proxy:");
        }
        Ok(writeln!(io::stdout(), "{}", self.proxy.uri())?)
    }
}
