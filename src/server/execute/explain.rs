//! Puts the shards' explanations into the shape that mongos gives them.

use super::fan_out::ask_parts;
use crate::cluster::session::Caller;
use crate::core::command::CommandId;
use crate::core::error::Result;
use crate::core::plan::Explain;
use crate::core::routing::{ShardId, Table};
use crate::core::wire::{Builder, Doc, DocBuf, List, Value, ValueBuf};

struct Explained<'a> {
    name: &'a str,
    host: &'a str,
    reply: Doc<'a>,
}

pub async fn run(caller: &Caller<'_>, explain: Explain) -> Result<DocBuf> {
    let table = caller.cluster.table();
    let began = tokio::time::Instant::now();
    let replies = ask_parts(caller, &explain.parts).await?;
    let shards: Vec<Explained> = explain
        .parts
        .iter()
        .zip(&replies)
        .map(|((shard, _), reply)| explained(&table, *shard, reply))
        .collect();
    let mut reply = Builder::new();
    if CommandId::of_body(explain.command.doc()) == CommandId::Aggregate {
        add_pipeline(&mut reply, &explain, &shards);
    } else {
        reply.put("queryPlanner", query_planner(&explain, &shards));
        reply.put("executionStats", execution_stats(&explain, &shards, began.elapsed().as_millis() as i64));
    }
    let first = shards.first().map_or(Doc::EMPTY, |shard| shard.reply);
    reply.put("serverInfo", first.get("serverInfo")).put("serverParameters", first.get("serverParameters"));
    Ok(reply.put("command", &explain.command).put("ok", 1.0).finish())
}

fn explained<'a>(table: &'a Table, id: ShardId, reply: &'a DocBuf) -> Explained<'a> {
    let host = table.shards().iter().find(|shard| shard.number == id).map_or("", |shard| &shard.host);
    Explained { name: table.shard_name(id), host, reply: reply.doc() }
}

fn add_pipeline(reply: &mut Builder, explain: &Explain, shards: &[Explained]) {
    match &explain.split {
        Some((split, merger)) => reply.put("mergeType", merger).put("splitPipeline", split),
        None => reply.put("splitPipeline", Value::NULL),
    };
    let mut by_name = Builder::new();
    for shard in shards {
        let kept: [&[u8]; 4] = [b"explainVersion", b"stages", b"queryPlanner", b"executionStats"];
        let fields = shard.reply.iter().filter(|field| kept.contains(&field.name));
        by_name.put(shard.name, Builder::new().put("host", shard.host).extend(fields).finish());
    }
    reply.put("shards", by_name.finish());
}

/// A read of a view is explained as a pipeline, with the section in its first stage.
fn section<'a>(reply: Doc<'a>, name: &str) -> Option<Doc<'a>> {
    reply.doc(name).or_else(|| reply.array("stages").docs().next()?.doc("$cursor")?.doc(name))
}

fn query_planner(explain: &Explain, shards: &[Explained]) -> DocBuf {
    let plans = shards.iter().map(|shard| {
        let mut plan = Builder::new();
        plan.put("shardName", shard.name)
            .put("connectionString", shard.host)
            .put("serverInfo", shard.reply.get("serverInfo"));
        plan.extend(section(shard.reply, "queryPlanner").unwrap_or(Doc::EMPTY)).finish()
    });
    let winning = raw! { "stage" => explain.stage, "shards" => plans.collect::<List>() };
    raw! { "mongosPlannerVersion" => 1, "winningPlan" => winning }
}

fn execution_stats(explain: &Explain, shards: &[Explained], milliseconds: i64) -> Option<DocBuf> {
    let stats: Vec<Doc> =
        shards.iter().map(|shard| section(shard.reply, "executionStats")).collect::<Option<_>>()?;
    let sum = |name: &str| stats.iter().filter_map(|stats| stats.int(name)).sum::<i64>();
    let returned =
        (sum("nReturned") as u64).saturating_sub(explain.skip).min(explain.limit.unwrap_or(u64::MAX));
    let totals = raw! {
        "nReturned" => ValueBuf::narrow(returned as i64),
        "executionTimeMillis" => ValueBuf::narrow(milliseconds),
        "totalKeysExamined" => ValueBuf::narrow(sum("totalKeysExamined")),
        "totalDocsExamined" => ValueBuf::narrow(sum("totalDocsExamined")),
    };
    let each = shards
        .iter()
        .zip(&stats)
        .map(|(shard, stats)| Builder::new().put("shardName", shard.name).extend(*stats).finish());
    let mut stages = Builder::new();
    stages
        .put("stage", explain.stage)
        .extend(totals.doc())
        .put("totalChildMillis", sum("executionTimeMillis"));
    Some(totals.doc().with("executionStages", stages.put("shards", each.collect::<List>()).finish()))
}
