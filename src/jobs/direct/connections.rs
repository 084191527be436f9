//! Who is connected to a shard without a proxy.

use crate::backend::Backend;
use crate::error::Result;
use crate::routing::starting_with;
use crate::wire::DocBuf;

/// Members name themselves so to each other.
const MEMBERS: &str = "^(NetworkInterfaceTL|MongoDB Internal Client)";

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Connection {
    pub host: Option<String>,
    pub app_name: Option<String>,
    pub driver: Option<String>,
}

/// A query operator that passes any `appName` but those of the proxies and their tools.
pub fn not_ours() -> DocBuf {
    raw! { "$not" => starting_with("shardgate") }
}

/// Only a primary takes writes, and a driver watches it wherever it reads.
pub async fn connections(backend: &Backend) -> Result<Vec<Connection>> {
    let filter = raw! {
        "client" => raw! { "$exists" => true },
        "clientMetadata.driver.name" => raw! { "$exists" => true, "$not" => raw! { "$regex" => MEMBERS } },
        "appName" => not_ours(),
    };
    let fields = raw! { "client" => 1, "appName" => 1, "driver" => "$clientMetadata.driver.name" };
    let pipeline = list![
        raw! { "$currentOp" => raw! { "allUsers" => true, "idleConnections" => true } },
        raw! { "$match" => filter },
        raw! { "$project" => fields }
    ];
    let command = raw! { "aggregate" => 1, "pipeline" => pipeline, "cursor" => raw! {} };
    let connection = |row: &DocBuf| {
        let text = |name| row.doc().str(name).map(str::to_owned);
        let host = row.doc().str("client").and_then(|client| client.rsplit_once(':'));
        let host = host.map(|(host, _)| host.trim_matches(['[', ']']).to_owned());
        Connection { host, app_name: text("appName"), driver: text("driver") }
    };
    Ok(backend.read("admin", command).await?.iter().map(connection).collect())
}
