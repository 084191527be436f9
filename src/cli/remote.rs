//! What the subcommands that talk to a running proxy share.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bson::{Document, doc};
use comfy_table::Table;
use comfy_table::presets::UTF8_FULL_CONDENSED;
use mongodb::Client;
use mongodb::error::ErrorKind;
use mongodb::options::ClientOptions;
use serde::Serialize;
use serde::de::DeserializeOwned;

const REACH_WAIT: Duration = Duration::from_secs(5);
const COMMAND_NOT_FOUND: i32 = 59;

#[derive(Debug, clap::Args)]
#[group(id = "remote")]
pub struct Args {
    /// A running proxy, as mongodb://HOST:PORT/
    #[arg(long, env = "SHARDGATE_URI", hide_env_values = true)]
    uri: String,
    /// Print one JSON object instead of text
    #[arg(long)]
    pub json: bool,
}

pub struct Remote {
    pub client: Client,
    hosts: String,
}

impl Remote {
    pub async fn new(args: &Args) -> Result<Self> {
        Remote::named(args, None).await
    }

    /// A client for one status or diagnosis, which can log in while the oldest shard is down.
    pub async fn for_report(args: &Args) -> Result<Self> {
        Remote::named(args, Some(shardgate::REPORT_APP_NAME.to_owned())).await
    }

    async fn named(args: &Args, app_name: Option<String>) -> Result<Self> {
        let uri = shardgate::parse_uri(&args.uri).context("--uri must be like mongodb://127.0.0.1:27017/")?;
        let mut options =
            ClientOptions::parse(uri).await.map_err(|error| anyhow!("--uri: {}", error.kind))?;
        // A `replicaSet` option left over from the replica set's URI would make the driver reject a proxy.
        options.repl_set_name = None;
        options.app_name = app_name.or(options.app_name);
        options.server_selection_timeout.get_or_insert(REACH_WAIT);
        let hosts = options.hosts.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
        Ok(Remote { client: Client::with_options(options)?, hosts })
    }

    /// The names of the databases that the user may see.
    pub async fn databases(&self) -> Result<Vec<String>> {
        let list = doc! { "listDatabases": 1, "nameOnly": true, "authorizedDatabases": true };
        let reply: Document = self.admin(list).await?;
        let names =
            reply.get_array("databases")?.iter().filter_map(|own| own.as_document()?.get_str("name").ok());
        Ok(names.map(str::to_owned).collect())
    }

    /// The names of the collections that the user may see.
    pub async fn collections(&self, database: &str) -> Result<Vec<String>> {
        Ok(self.client.database(database).list_collection_names().authorized_collections(true).await?)
    }

    pub async fn admin<T: DeserializeOwned>(&self, command: Document) -> Result<T> {
        self.run("admin", command).await
    }

    pub async fn run<T: DeserializeOwned>(&self, database: &str, command: Document) -> Result<T> {
        let hosts = &self.hosts;
        let reply = self.client.database(database).run_command(command).await.map_err(|error| match *error
            .kind
        {
            ErrorKind::Command(error) if error.code == COMMAND_NOT_FOUND => {
                anyhow!(
                    "{hosts} is not a shardgate proxy; give --uri the address that `shardgate serve` printed"
                )
            }
            ErrorKind::Command(error) => anyhow!(printable(&error.message)),
            ErrorKind::Authentication { message, .. } if message.contains("no primary") => {
                anyhow!("the proxy at {hosts} is up, but the login failed: {}", printable(&message))
            }
            ErrorKind::Authentication { .. } => anyhow!("{hosts} refuses the login; check the user and password in --uri"),
            // The driver's own message is a dump of the whole topology, so it isn't shown.
            ErrorKind::ServerSelection { message, .. } if message.contains("certificate") => {
                anyhow!("TLS with {hosts} in --uri failed: {}", shardgate::tls_cure(&message))
            }
            ErrorKind::ServerSelection { .. } => anyhow!("no proxy answers at {hosts}"),
            other => anyhow!("lost the proxy at {hosts}: {other}"),
        })?;
        parse(reply)
    }
}

pub fn parse<T: DeserializeOwned>(reply: Document) -> Result<T> {
    bson::deserialize_from_document(reply).context("can't read the proxy's reply; is it another version?")
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?)?)
}

pub fn say(text: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{text}")?)
}

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Table {
    let mut table = Table::new();
    table.load_style(UTF8_FULL_CONDENSED.with_rounded_corners()).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
    table
}

/// Escapes control characters, since users' names may hold line breaks or codes that a terminal would act on.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}
