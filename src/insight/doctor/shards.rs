//! Shards that are down or unfit, and what a restore has left.

use std::time::Duration;

use tokio::time::timeout;

use super::{Finding, capitalized};
use crate::cluster::backend::Backend;
use crate::cluster::context::Cluster;
use crate::cluster::jobs::check_arbiters;
use crate::core::error::{Code, Error};
use crate::core::routing::Table;
use crate::core::routing::records::ShardRecord;

const ANSWER_WAIT: Duration = Duration::from_secs(2);

/// The faults that the proxy knows of without asking any server.
pub fn known_faults(cluster: &Cluster, table: &Table) -> Vec<Finding> {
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
    clocks.chain(incomplete).chain(restored).collect()
}

pub fn down(shard: &ShardRecord) -> Finding {
    Finding {
        kind: "shard-down",
        ns: None,
        problem: format!("The shard {} serves nothing.", shard.name),
        evidence: format!("This proxy finds no primary in {}.", shard.host),
        cure: "Bring back a majority of its members.".to_owned(),
    }
}

pub fn locked_out(shard: &ShardRecord, refusal: &Error) -> Option<Finding> {
    of_error(
        "shard-locked-out",
        format!("The shard {} is up, but this proxy doesn't use it.", shard.name),
        refusal,
    )
}

pub async fn arbiter(backend: &Backend, shard: &ShardRecord) -> Option<Finding> {
    let error = timeout(ANSWER_WAIT, check_arbiters(backend)).await.ok()?.err();
    let error = error.filter(|error| error.is(Code::OPERATION_FAILED))?;
    of_error("arbiter", format!("The shard {} can't spare a member.", shard.name), &error)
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
