//! The commits in doubt, as `shardgate status` shows them.

use std::time::Duration;

use bson::doc;
use serde::{Deserialize, Serialize};

use super::remote::{Remote, table};

/// A status that takes this long probably waits for the catalog.
const SLOW: Duration = Duration::from_secs(3);

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct InDoubt {
    shard: String,
    commits: u64,
    namespaces: Vec<String>,
    seconds: u64,
    deciding_shard: String,
    waits_for: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reply {
    commits_in_doubt: Vec<InDoubt>,
}

/// Gives `None` if there are none.
pub fn text(doubts: &[InDoubt]) -> Option<String> {
    let row = |own: &InDoubt| {
        [
            own.shard.clone(),
            own.commits.to_string(),
            if own.namespaces.is_empty() { "not known".to_owned() } else { own.namespaces.join(", ") },
            format!("{} s", own.seconds),
            own.deciding_shard.clone(),
            own.waits_for.clone().unwrap_or_default(),
        ]
    };
    let heads = ["Shard", "Commits in doubt", "Collections", "For", "Deciding shard", "Waits for"];
    let effect =
        "Writes to these collections on these shards wait until the proxies have finished the commits.";
    (!doubts.is_empty()).then(|| format!("{}\n{effect}", table(heads, doubts.iter().map(row))))
}

/// Shows them on stderr if `status` is slow. The catalog's replica set is often the deciding shard, and its
/// outage then stops both the commits and the status.
pub async fn show_during<T>(remote: &Remote, status: impl Future<Output = T>) -> T {
    let showing = async {
        tokio::time::sleep(SLOW).await;
        let reply = remote.admin::<Reply>(doc! { "clusterStatus": 1, "commitsOnly": true }).await;
        if let Some(text) = reply.ok().and_then(|reply| text(&reply.commits_in_doubt)) {
            eprintln!("{text}\nThe rest of the status waits for the catalog or a shard.");
        }
        std::future::pending().await
    };
    tokio::select! {
        status = status => status,
        never = showing => never,
    }
}
