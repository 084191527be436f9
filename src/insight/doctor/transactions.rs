//! What keeps transactions on several shards from committing, or from finishing.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::Finding;
use crate::cluster::commit::protocol::LIFETIME_LEFT_MIN;
use crate::cluster::context::Cluster;
use crate::cluster::fence::doubts::BLOCKS_AFTER;
use crate::core::error::Result;
use crate::core::routing::Table;
use crate::core::routing::records::{CATALOG_FORMAT, ShardRecord};
use crate::insight::commits::{InDoubt, in_doubt};

const PRESSURE_PERIOD: &str = "cachePressureQueryPeriodMilliseconds";
const ANSWER_WAIT: Duration = Duration::from_secs(2);

pub fn lasting_doubts(cluster: &Cluster) -> Vec<Finding> {
    // A younger doubt delays nobody yet, and the proxies are about to end it.
    let lasting = in_doubt(cluster).into_iter().filter(|own| own.age >= BLOCKS_AFTER);
    lasting.map(|own| lasting_doubt(&own)).collect()
}

pub async fn check(cluster: &Cluster, table: &Table) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    if table.shards().len() > 1 {
        findings.extend(table.shards().iter().filter_map(|shard| short_lifetime(cluster, shard)));
        let aborting =
            join_all(table.shards().iter().map(|shard| aborts_under_pressure(cluster, shard))).await;
        findings.extend(aborting.into_iter().flatten());
    }
    let older = older_proxies(cluster, table).await?;
    findings.extend((!older.is_empty()).then(|| {
        Finding {
            kind: "older-proxies",
            ns: None,
            problem:
                "Proxies of an earlier release are running, so no transaction can write on several shards."
                    .to_owned(),
            evidence: format!("These keep the catalog at format {}: {}.", table.format, older.join(", ")),
            cure: "Upgrade or stop them. One that was killed is listed for a minute.".to_owned(),
        }
    }));
    Ok(findings)
}

/// The proxies for whose sake the catalog keeps an old format. Once it has changed, any that are left serve nothing.
pub async fn older_proxies(cluster: &Cluster, table: &Table) -> Result<Vec<String>> {
    if table.format < CATALOG_FORMAT { cluster.catalog.older_proxies().await } else { Ok(Vec::new()) }
}

fn lasting_doubt(doubt: &InDoubt) -> Finding {
    let InDoubt { shard, decider, .. } = doubt;
    Finding {
        kind: "commit-in-doubt",
        ns: None,
        problem: format!(
            "Transactions have yet to finish on {shard}, so writes to their collections there wait."
        ),
        evidence: format!(
            "{} in doubt, for up to {} s; the deciding shard is {decider}. Collections: {}.",
            doubt.commits(),
            doubt.age.as_secs(),
            doubt.collections()
        ),
        cure: match &doubt.waits_for {
            Some(down) => {
                format!("Bring back a majority of the members of {down}; the proxies then finish them.")
            }
            None => "The proxies keep trying, and log the cause as \"can't finish a commit yet\".".to_owned(),
        },
    }
}

/// The limit is too low if the margin takes over half of it.
fn short_lifetime(cluster: &Cluster, shard: &ShardRecord) -> Option<Finding> {
    let limit = cluster.backend(shard.number).ok()?.transaction_lifetime();
    let (name, margin) = (&shard.name, LIFETIME_LEFT_MIN.as_secs());
    (limit < LIFETIME_LEFT_MIN * 2).then(|| Finding {
        kind: "short-transaction-limit",
        ns: None,
        problem: match limit.saturating_sub(LIFETIME_LEFT_MIN).as_secs() {
            0 => format!("No transaction that begins on another shard can write on both that and {name}."),
            left => format!("A transaction that begins on another shard has only {left} s to write on both that and {name}."),
        },
        evidence: format!(
            "Its transactionLifetimeLimitSeconds is {}, and a commit on several shards needs {margin} s to spare.",
            limit.as_secs()
        ),
        cure: format!("Raise that parameter on each member of {name}; mongod's default is 60."),
    })
}

/// Newer versions of mongod do this by default, so it is reported only for a shard that has had an intent.
async fn aborts_under_pressure(cluster: &Cluster, record: &ShardRecord) -> Option<Finding> {
    let shard = cluster.shard(record.number).ok().filter(|own| own.sweeps.doubts().is_used)?;
    let asking = shard.backend.run("admin", raw! { "getParameter" => 1, PRESSURE_PERIOD => 1 });
    let period = timeout(ANSWER_WAIT, asking).await.ok()?.ok()?.doc().int(PRESSURE_PERIOD)?;
    (period > 0).then(|| Finding {
        kind: "cache-pressure-aborts",
        ns: None,
        problem: format!(
            "The shard {} aborts transactions when its cache is full, which can leave a committed one without some \
             of its writes.",
            record.name
        ),
        evidence: format!("It has taken part in commits on several shards, and its {PRESSURE_PERIOD} is {period}."),
        cure: format!(
            "Run `db.adminCommand({{setParameter: 1, {PRESSURE_PERIOD}: 0}})` on each of its members, and add that \
             parameter to their configuration."
        ),
    })
}
