//! Who is connected to a shard without a proxy.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use crate::cluster::backend::{Backend, Server};
use crate::core::error::Result;
use crate::core::routing::starting_with;
use crate::core::wire::DocBuf;

/// How long to wait for a secondary. One that hangs must not hide the clients of the other members.
pub const SECONDARY_WAIT: Duration = Duration::from_millis(500);
/// Matches the driver names that the members of a replica set use toward each other.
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

/// The direct clients' connections to all members. A secondary that is slow to answer is left out.
pub async fn connections(backend: &Backend) -> Result<Vec<Connection>> {
    let primary = backend.primary().await?;
    let others = backend.servers().into_iter().filter(|member| member.address != primary.address);
    let others = join_all(others.map(async |member| timeout(SECONDARY_WAIT, connections_to(&member)).await));
    let (all, others) = tokio::join!(connections_to(&primary), others);
    Ok(all?.into_iter().chain(others.into_iter().flatten().flatten().flatten()).collect())
}

async fn connections_to(member: &Arc<Server>) -> Result<Vec<Connection>> {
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
    let connection = |row: &DocBuf| {
        let text = |name| row.doc().str(name).map(str::to_owned);
        let host = row.doc().str("client").and_then(|client| client.rsplit_once(':'));
        let host = host.map(|(host, _)| host.trim_matches(['[', ']']).to_owned());
        Connection { host, app_name: text("appName"), driver: text("driver") }
    };
    Ok(member.aggregate(pipeline).await?.iter().map(connection).collect())
}
