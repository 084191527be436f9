//! Delivers a stream to the shards of a collection, a batch at a time, for each to `$merge`.

use futures_util::future::join_all;

use super::{INNER_BATCH, Router, Run};
use crate::cluster::session::{Caller, Purpose};
use crate::core::command::Command;
use crate::core::error::{Error, Result, succeeded};
use crate::core::plan::{Aggregation, MergeInto, MergeSpec, plan};
use crate::core::routing::ShardId;
use crate::core::wire::{Doc, DocBuf, Message, cursor_reply};
use crate::server::cursor::Stream;

pub async fn run(
    router: &Router,
    run: &mut Run<'_>,
    merge: &MergeInto,
    plan: &Aggregation,
) -> Result<DocBuf> {
    let first = merge.collection.chunks.first().shard;
    let mut replies = vec![write(run, merge, first, merge.trial()).await?];
    let mut stream = run.open_last(&plan.flow, INNER_BATCH).await?;
    loop {
        let (batch, is_last) = stream.next(run.caller, None).await?;
        let batch = batch.into_doc();
        let mut rows: Vec<Doc> = batch.doc().docs().collect();
        if !merge.collection.record.global_indexes.is_empty() {
            replies.extend(write_plainly(router, run, merge, &std::mem::take(&mut rows)).await?);
            keep_one(&mut replies);
        }
        let (found, classes) = match merge.needs_search() && !rows.is_empty() {
            true => search(run, merge, &rows, first).await?,
            false => Default::default(),
        };
        let classes = classes.doc().cursor_batch().docs().next().unwrap_or(Doc::EMPTY).array("classes");
        let deliveries: Vec<_> = merge.assign(&rows, &found, classes)?.into_iter().collect();
        for round in deliveries.chunk_by(|a, b| a.0.round == b.0.round) {
            let mut writes = Vec::new();
            for (delivery, rows) in round {
                writes.push(write(run, merge, delivery.shard, merge.command(*delivery, rows)?));
            }
            replies.extend(join_all(writes).await.into_iter().collect::<Result<Vec<_>>>()?);
            keep_one(&mut replies);
        }
        if is_last {
            break;
        }
    }
    stream.kill().await;
    let last = replies.last().map_or(Doc::EMPTY, DocBuf::doc);
    let reply = cursor_reply(plan.namespace.as_str(), 0, true, list![], last.operation_time());
    Ok(reply.doc().with("writeConcernError", last.get("writeConcernError")))
}

/// Keeps a reply with a write concern error, or else the latest.
fn keep_one(replies: &mut Vec<DocBuf>) {
    replies.sort_by_key(|reply| (reply.doc().has("writeConcernError"), reply.doc().operation_time()));
    replies.drain(..replies.len() - 1);
}

/// Merges by writes that the router runs as it does a client's, under the pipeline's pin.
async fn write_plainly(
    router: &Router,
    run: &Run<'_>,
    merge: &MergeInto,
    rows: &[Doc<'_>],
) -> Result<Vec<DocBuf>> {
    let (caller, mut replies) = (run.on_primary, Vec::new());
    let pin = caller.pin.ok_or_else(|| Error::internal("a pipeline has no pin"))?;
    let write = async |Message { body, sequences }| {
        let body =
            caller.command.derive(body).finish().doc().with("$db", merge.collection.namespace().database());
        let message = Message { body, sequences };
        let command = Command::parse(&message)?;
        let planned = plan(&command, &pin.table, &|| caller.cluster.wire_version())?;
        let within = Caller { command: &command, room: None, ..*caller };
        let reply = succeeded(router.execute_boxed(&within, planned.plan, pin.clone()).await?)?;
        let error = reply.doc().array("writeErrors").docs().next().map(Doc::to_buf);
        error.map_or(Ok(reply), |error| Err(Error::from_shard(error)))
    };
    let rows = Vec::from_iter(rows.iter().map(|row| merge.prepared(*row)));
    let rows = Vec::from_iter(rows.iter().map(DocBuf::doc));
    for rows in rows.chunks(if merge.has_pipeline() { 1 } else { INNER_BATCH }) {
        let mut variables = None;
        if merge.has_pipeline() {
            let command = run.outside(merge.variables(rows[0]).doc(), caller.command.database, 1, true);
            let reply =
                caller.ask(merge.collection.chunks.first().shard, command.doc(), Purpose::Read).await?;
            variables = reply.doc().cursor_batch().docs().next().map(|found| reply.share(found));
        }
        let reply = write(merge.update(rows, variables.as_ref().map(DocBuf::doc))?).await?;
        let rest = merge.after(rows, reply.doc())?;
        replies.push(reply);
        if let Some(insert) = rest {
            replies.push(write(insert).await?);
        }
    }
    Ok(replies)
}

async fn write(run: &Run<'_>, merge: &MergeInto, shard: ShardId, command: DocBuf) -> Result<DocBuf> {
    let command = run.outside(command.doc(), run.caller.command.database, INNER_BATCH, true);
    run.on_primary.ask(shard, command.doc(), Purpose::Write).await.map_err(|error| merge.explained(error))
}

/// Finds the documents, owned or not, that have the `_id` of a row, and returns each one's shard, `_id` and
/// key. Also returns the reply in which the shard `comparer` says which of all those `_id`s are equal.
async fn search(
    run: &Run<'_>,
    merge: &MergeInto,
    rows: &[Doc<'_>],
    comparer: ShardId,
) -> Result<(Vec<(ShardId, DocBuf)>, DocBuf)> {
    // A write acts on the latest data, whatever the read concern.
    let local = raw! { "level" => "local" };
    let command = Command { read_concern: Some(local.doc()), ..*run.on_primary.command };
    let caller = &Caller { command: &command, ..*run.on_primary };
    let mut find = command.derive(merge.search(rows));
    find.put("readConcern", &local).put("batchSize", rows.len() as i64 + 1);
    let find = find.finish().doc().with("$db", merge.collection.namespace().database());
    let on_shard = async |shard: ShardId| -> Result<Vec<_>> {
        let mut stream = Stream::open(caller, &[(shard, find.clone())], MergeSpec::default(), false).await?;
        let mut found = Vec::new();
        loop {
            let (batch, is_last) = stream.next(caller, None).await?;
            let batch = batch.into_doc();
            found.extend(batch.doc().docs().map(|document| (shard, batch.share(document))));
            if is_last {
                return Ok(found);
            }
        }
    };
    let found = join_all(merge.collection.chunks.owners().iter().map(on_shard)).await;
    let found = found.into_iter().collect::<Result<Vec<_>>>()?.concat();
    let compared = rows.iter().copied().chain(found.iter().map(|(_, document)| document.doc()));
    let classes = match merge.comparison(compared) {
        Some(comparison) => {
            caller.ask(comparer, command.derive(comparison).finish().doc(), Purpose::Read).await?
        }
        None => DocBuf::default(),
    };
    Ok((found, classes))
}
