//! `explain`: the same plan as the command would get, with each shard explaining its part.

use super::{Part, Plan, Planner, Route, WriteKind, WritePlan};
use crate::core::command::{Command, CommandId, mistyped};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::ShardId;
use crate::core::wire::{Doc, DocBuf, Message, Value};

#[derive(Debug)]
pub struct Explain {
    /// The complete `explain` command for each shard.
    pub parts: Vec<(ShardId, DocBuf)>,
    /// How the parts come together, in mongos's words.
    pub stage: &'static str,
    pub skip: u64,
    pub limit: Option<u64>,
    /// For a pipeline that is split: its `shardsPart` and `mergerPart`, and who merges.
    pub split: Option<(DocBuf, &'static str)>,
    pub command: DocBuf,
}

impl<'a> Planner<'a, '_> {
    pub(super) fn explain(&mut self) -> Result<Plan<'a>> {
        let inner = self.command.subject.as_doc().ok_or_else(|| mistyped("explain"))?;
        if inner.str("$db").is_some_and(|database| database != self.command.database) {
            return Err(Error::new(
                Code::INVALID_NAMESPACE,
                "explain and its command name different databases",
            ));
        }
        self.explain_as(inner, self.command.body)
    }

    /// `aggregate` with the option `explain`.
    pub(super) fn explain_pipeline(&mut self) -> Result<Plan<'a>> {
        let body = self.command.body;
        let outer = raw! { "explain" => 1, "verbosity" => "queryPlanner", "$readPreference" => self.command.read_preference };
        let inner = body.without(&["explain", "lsid", "$readPreference", "$clusterTime"]).finish();
        self.explain_as(
            inner.doc().with("cursor", body.doc("cursor").unwrap_or(Doc::EMPTY)).doc(),
            self.command.derive(outer).finish().doc(),
        )
    }

    fn explain_as(&mut self, inner: Doc, outer: Doc) -> Result<Plan<'a>> {
        let message = Message { body: inner.with("$db", self.command.database), sequences: Vec::new() };
        let command = Command::parse(&message)?;
        if command.id == CommandId::Explain || (command.id == CommandId::Aggregate && inner.flag("explain")) {
            return Err(Error::new(Code::ILLEGAL_OPERATION, "an explain can't be explained"));
        }
        let mut explain = Explain {
            parts: Vec::new(),
            stage: "SHARD_MERGE",
            skip: 0,
            limit: None,
            split: None,
            command: message.body.clone(),
        };
        let parts = match self.nested(&command)? {
            Plan::Forward(forward) => {
                let is_batch =
                    matches!(command.id, CommandId::Update | CommandId::Delete | CommandId::BulkWrite);
                explain.stage = if is_batch { "SHARD_WRITE" } else { "SINGLE_SHARD" };
                vec![(forward.shard, forward.body.unwrap_or_else(|| message.body.clone()))]
            }
            Plan::Scatter(scatter) => {
                (explain.skip, explain.limit) = (scatter.merge.skip, scatter.merge.limit);
                explain.stage =
                    if scatter.merge.descending.is_empty() { "SHARD_MERGE" } else { "SHARD_MERGE_SORT" };
                scatter.parts
            }
            Plan::Watch(_) => vec![(self.table.primary(command.database), message.body.clone())],
            Plan::Count(count) => count.parts,
            Plan::Distinct(distinct) => distinct.parts,
            Plan::Aggregate(aggregation) => {
                let (parts, (merger, stages)) = (aggregation.shard_commands(), aggregation.merge_part());
                explain.split = Some(split(&parts[0].1, &stages, merger.is_some()));
                parts
            }
            Plan::Write(write) => {
                explain.stage = "SHARD_WRITE";
                write_parts(command.body, &write)?
            }
            _ => {
                return Err(Error::unsupported(format!(
                    "this {} can't be explained; explain its reads or writes one by one",
                    command.name
                )));
            }
        };
        if let (Some((_, part)), true) = (parts.get(1), command.id == CommandId::Aggregate) {
            explain.split.get_or_insert_with(|| split(part, &[], false));
        }
        let wrap = |part: DocBuf| {
            // A read of `config` goes to another database.
            let database: Option<Value> = part.doc().get("$db");
            // The keys by which a hinted index is merged aren't in the Stable API.
            let is_ours = part.doc().mentions("indexKey") && !inner.mentions("indexKey");
            let explain = outer.with("explain", part.doc().without(&["$db"]).finish());
            explain
                .doc()
                .with("apiStrict", outer.get("apiStrict").filter(|_| !is_ours))
                .doc()
                .with("$db", database)
        };
        explain.parts = parts.into_iter().map(|(shard, part)| (shard, wrap(part))).collect();
        Ok(Plan::Explain(explain))
    }
}

fn split(part: &DocBuf, later: &[DocBuf], is_on_shard: bool) -> (DocBuf, &'static str) {
    let mut merger = list![raw! { "$mergeCursors" => raw! {} }];
    merger.extend(later);
    let split = raw! { "shardsPart" => part.doc().get("pipeline"), "mergerPart" => merger };
    (split, if is_on_shard { "specificShard" } else { "mongos" })
}

fn write_parts(command: Doc, write: &WritePlan) -> Result<Vec<(ShardId, DocBuf)>> {
    let ([statement], false) = (&write.statements[..], write.kind == WriteKind::Insert) else {
        return Err(Error::new(Code::INVALID_LENGTH, "explain takes one update or one delete"));
    };
    let whole = |part: &Part| match write.kind {
        WriteKind::FindAndModify => (part.shard, part.statement.clone()),
        kind => (part.shard, command.with(kind.batch_field(), list![&part.statement])),
    };
    match &statement.route {
        Route::Owner(shard) => Ok(vec![(*shard, command.to_buf())]),
        Route::Each(parts) => Ok(parts.iter().map(whole).collect()),
        Route::Search(search) => Ok(search.parts.iter().map(whole).collect()),
        Route::Refused(error) => Err(error.clone()),
        Route::NeedsId => Err(Error::internal("only an insert needs an _id")),
    }
}
