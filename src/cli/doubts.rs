//! The commits in doubt, as `shardgate status` shows them.

use serde::{Deserialize, Serialize};

use super::remote::table;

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
