//! Delivers a stream to the shards of a collection, a batch at a time, for each to `$merge`.

use futures_util::future::join_all;

use super::{INNER_BATCH, Run};
use crate::cluster::session::{Caller, Purpose};
use crate::core::command::Command;
use crate::core::error::Result;
use crate::core::plan::{Aggregation, MergeInto, MergeSpec};
use crate::core::routing::ShardId;
use crate::core::wire::{Doc, DocBuf, cursor_reply};
use crate::server::cursor::Stream;

pub async fn run(run: &mut Run<'_>, merge: &MergeInto, plan: &Aggregation) -> Result<DocBuf> {
    let first = merge.collection.chunks.first().shard;
    let mut replies = vec![write(run, merge, first, merge.trial()).await?];
    let mut stream = run.open_last(&plan.flow, INNER_BATCH).await?;
    loop {
        let (batch, is_last) = stream.next(run.caller, None).await?;
        let batch = batch.into_doc();
        let rows: Vec<Doc> = batch.doc().docs().collect();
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
            // Keep only one reply: one with a write concern error, or else the latest.
            replies.sort_by_key(|reply| (reply.doc().has("writeConcernError"), reply.doc().operation_time()));
            replies.drain(..replies.len() - 1);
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
