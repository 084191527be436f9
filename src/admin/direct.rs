//! `listDirectClients`: who is connected to a shard without a proxy.

use std::collections::BTreeMap;

use futures_util::future::try_join_all;

use crate::error::{Error, Result};
use crate::fence::Fence;
use crate::routing::starting_with;
use crate::wire::{Doc, DocBuf, List};

/// Members name themselves so to each other.
const MEMBERS: &str = "^(NetworkInterfaceTL|MongoDB Internal Client)";

pub async fn list(fence: &Fence) -> Result<DocBuf> {
    let filter = raw! {
        "client" => raw! { "$exists" => true },
        "clientMetadata.driver.name" => raw! { "$exists" => true, "$not" => raw! { "$regex" => MEMBERS } },
        "appName" => raw! { "$not" => starting_with("shardgate") },
    };
    let fields = raw! { "client" => 1, "appName" => 1, "clientMetadata.driver.name" => 1 };
    let pipeline = list![
        raw! { "$currentOp" => raw! { "allUsers" => true, "idleConnections" => true } },
        raw! { "$match" => filter },
        raw! { "$project" => fields }
    ];
    let command = raw! { "aggregate" => 1, "pipeline" => pipeline, "cursor" => raw! {} };
    let table = fence.table();
    // Only a primary takes writes, and a driver watches it wherever it reads.
    let on =
        async |shard| Ok::<_, Error>((shard, fence.backend(shard)?.read("admin", command.clone()).await?));
    let found = try_join_all(table.shard_ids().iter().map(on)).await?;
    let mut counts: BTreeMap<_, i32> = BTreeMap::new();
    for (shard, connections) in &found {
        for connection in connections.iter().map(DocBuf::doc) {
            let address =
                connection.str("client").and_then(|client| client.rsplit_once(':')).map(|(host, _)| host);
            let driver =
                connection.doc("clientMetadata").and_then(|own| own.doc("driver")).unwrap_or(Doc::EMPTY);
            *counts.entry((*shard, address, connection.str("appName"), driver.str("name"))).or_default() += 1;
        }
    }
    let row = |((shard, address, application, driver), count)| {
        raw! {
            "shard" => table.shard_name(shard), "address" => address, "appName" => application, "driver" => driver,
            "connections" => count,
        }
    };
    Ok(raw! { "clients" => counts.into_iter().map(row).collect::<List>(), "ok" => 1.0 })
}
