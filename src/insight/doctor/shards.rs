//! Shards that are up but unfit, and what a restore has left.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::{Finding, capitalized};
use crate::cluster::context::Cluster;
use crate::cluster::jobs::check_arbiters;
use crate::core::error::{Code, Error};
use crate::core::routing::Table;
use crate::core::routing::records::ShardRecord;

const ANSWER_WAIT: Duration = Duration::from_secs(2);

pub async fn check(cluster: &Cluster, table: &Table) -> Vec<Finding> {
    let shards = join_all(table.shards().iter().map(|shard| check_shard(cluster, shard))).await;
    let clocks = table.shards().iter().filter_map(|shard| {
        let error = cluster.backend(shard.number).ok()?.check_clock().err()?;
        of_error("clock-skew", format!("The clock of the shard {} is too far ahead.", shard.name), &error)
    });
    let restored = table.eventful().filter(|own| own.record.restored && own.record.incomplete.is_none()).map(|collection| Finding {
        kind: "restored",
        ns: Some(collection.namespace().clone()),
        problem: "Since a restore, some documents may be on a shard that doesn't own them, where queries miss them.".to_owned(),
        evidence: "The leader has yet to find every shard free of such documents. Until then no chunk moves.".to_owned(),
        cure: "Run `shardgate check --repair`, and settle the conflicts that it lists.".to_owned(),
    });
    let incomplete = table.collections().filter_map(|collection| {
        let problem = "Clients can't read or write it.".to_owned();
        let finding = of_error("incomplete", problem, &collection.check_complete(table).err()?)?;
        Some(Finding { ns: Some(collection.namespace().clone()), ..finding })
    });
    shards.into_iter().flatten().chain(clocks).chain(incomplete).chain(restored).collect()
}

async fn check_shard(cluster: &Cluster, shard: &ShardRecord) -> Option<Finding> {
    let backend = cluster.backend(shard.number).ok().filter(|backend| backend.has_primary())?;
    let (kind, problem, error) = match backend.trust().refusal() {
        Some(refusal) => ("shard-locked-out", "is up, but this proxy doesn't use it", refusal),
        None => {
            let error = timeout(ANSWER_WAIT, check_arbiters(&backend)).await.ok()?.err()?;
            ("arbiter", "can't spare a member", Some(error).filter(|error| error.is(Code::OPERATION_FAILED))?)
        }
    };
    of_error(kind, format!("The shard {} {problem}.", shard.name), &error)
}

/// Makes a finding of an error whose message has its cause, a semicolon and its cure.
fn of_error(kind: &'static str, problem: String, error: &Error) -> Option<Finding> {
    let text = error.to_string();
    let (cause, cure) = text.split_once("; ")?;
    Some(Finding {
        kind,
        ns: None,
        problem,
        evidence: format!("Its cause: {cause}."),
        cure: capitalized(cure),
    })
}
