//! `currentOp` and `killOp`. An operation's id is its shard's name and its id there: `rs0:123`.

use super::{Plan, Planner, ROWS, Rows, Statistics, Summary};
use crate::core::command::{generic, mistyped};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{OWN_DATABASE, ShardId, ShardSet, Table};
use crate::core::wire::{DocBuf, List};

/// Starts the `opid` of a job, which no shard's name does.
pub const JOB_OPERATION: &str = "config:";

/// The fields of `currentOp`, besides the generic ones, that aren't its filter.
const OPTIONS: [&str; 5] = [ROWS, "currentOp", "$all", "$ownOps", "$truncateOps"];

impl<'a> Planner<'a, '_> {
    pub(super) fn current_op(&mut self) -> Result<Plan<'a>> {
        self.require_admin()?;
        let Some(jobs) = self.gathered_rows() else { return Ok(Plan::GatherRows(Rows::Jobs)) };
        let (body, shards) = (self.command.body, self.every_shard());
        let options = raw! {
            "allUsers" => !body.flag("$ownOps"), "idleConnections" => body.flag("$all"),
            "idleSessions" => true, "truncateOps" => !body.has("$truncateOps") || body.flag("$truncateOps"),
        };
        let own = |shard| {
            (
                shard,
                [raw! { "$currentOp" => &options }]
                    .into_iter()
                    .chain(operation_stages(self.table, shard))
                    .collect(),
            )
        };
        let sources = shards.iter().map(own).chain([(self.table.default_shard(), list![jobs])]);
        let filter = body.without(&[&OPTIONS[..], &generic::NOT_IN_FILTER].concat()).finish();
        let part = |(shard, mut pipeline): (ShardId, List)| {
            pipeline.push(raw! { "$match" => &filter });
            let cursor = raw! { "batchSize" => i32::MAX };
            (
                shard,
                self.command
                    .derive(raw! { "aggregate" => 1, "pipeline" => pipeline, "cursor" => cursor })
                    .finish(),
            )
        };
        Ok(Plan::Statistics(Statistics { summary: Summary::Operations, parts: sources.map(part).collect() }))
    }

    pub(super) fn kill_op(&mut self) -> Result<Plan<'a>> {
        self.require_admin()?;
        let body = self.command.body;
        let op = body
            .get("op")
            .ok_or_else(|| Error::new(Code(50759, "Location50759"), "killOp needs the field 'op'"))?;
        if !op.is_number() && op.as_str().is_none() {
            return Err(mistyped("op"));
        }
        if op.as_str().is_some_and(|op| op.starts_with(JOB_OPERATION)) {
            return Ok(Plan::Admin);
        }
        let parsed = op
            .as_str()
            .and_then(|op| op.rsplit_once(':'))
            .and_then(|(name, id)| Some((name, id.parse().ok()?)));
        let (name, id): (&str, i64) = parsed.ok_or_else(|| {
            let message =
                format!("{op:?} names no shard; give the opid as currentOp shows it, such as \"rs0:123\"");
            Error::new(Code(28625, "Location28625"), message)
        })?;
        let shard = ShardSet::from_iter([self.table.shard_named(name)?]);
        Ok(self.statistics(Summary::Kill(id), &shard, body.with("op", id).doc()))
    }

    pub(super) fn require_admin(&self) -> Result<()> {
        if self.command.database != "admin" {
            let message = format!("{} may only be run against the admin database", self.command.name);
            return Err(Error::new(Code::UNAUTHORIZED, message));
        }
        Ok(())
    }
}

/// The stages that follow `$currentOp` on a shard. They hide the proxy's own operations, except those on
/// users' collections, such as index builds and moves.
pub fn operation_stages(table: &Table, shard: ShardId) -> [DocBuf; 3] {
    let name = raw! { "$literal" => table.shard_name(shard) };
    let internal = raw! { "$regex" => format!(r"^(({OWN_DATABASE}|admin|config|local)(\.|$)|$)") };
    let places = list![raw! { "ns" => internal }, raw! { "ns" => raw! { "$exists" => false } }];
    let own = raw! { "appName" => "shardgate", "$or" => places };
    let id = list![&name, ":", raw! { "$toString" => "$opid" }];
    let id = raw! { "$ifNull" => list![raw! { "$concat" => id }, "$$REMOVE"] };
    [
        raw! { "$match" => raw! { "$nor" => list![own] } },
        raw! { "$set" => raw! { "shard" => name, "opid" => id, "client_s" => "$client" } },
        raw! { "$unset" => "client" },
    ]
}
