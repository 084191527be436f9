//! A lease that this proxy has lost, or that the leader has taken from a proxy which is still connected.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::Finding;
use crate::cluster::backend::Backend;
use crate::cluster::context::Shard;
use crate::cluster::fence::gate::{Gate, OPERATION_TIMEOUT};
use crate::core::error::Result;

const ANSWER_WAIT: Duration = Duration::from_secs(2);

/// A lease can lapse on a busy machine, so this waits for as long as one renewal may take.
pub async fn lost(shard: &Shard, name: &str) -> Option<Finding> {
    shard.admit(None, OPERATION_TIMEOUT).await.err()?;
    Some(Finding {
        kind: "lease-lost",
        ns: None,
        problem: format!(
            "The shard {name} has a primary, but this proxy has no lease on it, and so sends it nothing."
        ),
        evidence: match shard.backend.trust().failure() {
            Some(failure) => format!("The last renewal failed: {failure}."),
            None => format!("No renewal has ended in {} s.", OPERATION_TIMEOUT.as_secs()),
        },
        cure: format!(
            "A renewal needs a majority of the members of {name} to answer within {} s, and the proxy's account to \
             work there. Mend that, and the lease returns by itself.",
            OPERATION_TIMEOUT.as_secs()
        ),
    })
}

pub async fn quarantines(backend: &Backend, name: &str) -> Option<Finding> {
    let hosts = timeout(ANSWER_WAIT, revoked_hosts(backend)).await.ok()?.ok()?;
    (!hosts.is_empty()).then(|| Finding {
        kind: "lease-revoked",
        ns: None,
        problem: format!(
            "A silent proxy has lost its lease on the shard {name} but is still connected, so no range deletion \
             finishes there."
        ),
        evidence: format!("Its connections come from {}.", Vec::from_iter(hosts).join(", ")),
        cure: "Find the proxy there that doesn't answer, and send it SIGKILL. The quarantine also ends if it wakes."
            .to_owned(),
    })
}

/// The gate alone doesn't tell, since only a job records that a quarantine has ended.
async fn revoked_hosts(backend: &Backend) -> Result<BTreeSet<String>> {
    let (servers, mut hosts) = (backend.servers(), BTreeSet::new());
    for (name, revocation) in Gate::on(backend).await?.revoked {
        if revocation.killed.is_none() || revocation.ended.is_some() {
            continue;
        }
        let found =
            join_all(servers.iter().map(|server| server.operations(raw! { "appName" => &name }))).await;
        for connection in found.into_iter().flatten().flatten() {
            let address = connection.doc().str("client").and_then(|client| client.rsplit_once(':'));
            hosts.extend(address.map(|(host, _)| host.to_owned()));
        }
    }
    Ok(hosts)
}
