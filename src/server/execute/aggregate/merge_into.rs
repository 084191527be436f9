//! Delivers a stream to the shards of a collection, a batch at a time, for each to `$merge`.

use futures_util::future::join_all;

use super::{INNER_BATCH, Router, Run};
use crate::cluster::session::{Caller, Purpose};
use crate::core::command::Command;
use crate::core::error::{Code, Error, Result, succeeded};
use crate::core::plan::{Aggregation, Assignment, Flow, MergeInto, MergeSpec};
use crate::core::routing::ShardId;
use crate::core::wire::{Doc, DocBuf, Message, cursor_reply};
use crate::server::cursor::Stream;

pub async fn run(
    router: &Router,
    run: &mut Run<'_>,
    merge: &MergeInto,
    flow: &Flow,
    plan: &Aggregation,
) -> Result<DocBuf> {
    let first = merge.collection.chunks.first().shard;
    let mut replies = vec![write(run, first, merge.trial()).await?];
    let mut stream = run.open_last(flow, INNER_BATCH).await?;
    loop {
        let (batch, is_last) = stream.next(run.caller, None).await?;
        let batch = batch.into_doc();
        let rows: Vec<Doc> = batch.doc().docs().collect();
        let (found, classes) = match merge.searches() && !rows.is_empty() {
            true => search(run, merge, &rows, first).await?,
            false => Default::default(),
        };
        let classes = classes.doc().cursor_batch().docs().next().unwrap_or(Doc::EMPTY).array("classes");
        let Assignment { deliveries, inserts, updates } = merge.assign(&rows, &found, classes)?;
        let (deliveries, plain) = (Vec::from_iter(deliveries), Plain { router, run, merge });
        for round in deliveries.chunk_by(|a, b| a.0.round == b.0.round) {
            let mut writes = Vec::new();
            for (delivery, rows) in round {
                writes.push(write(run, delivery.shard, merge.command(*delivery, rows)));
            }
            for ((_, rows), result) in round.iter().zip(join_all(writes).await) {
                match result {
                    Err(error) if merge.can_mend(&error) => {
                        let rows = rows.clone().into_doc();
                        replies.extend(plain.update(&Vec::from_iter(rows.doc().docs())).await?);
                    }
                    result => replies.push(result.map_err(|error| merge.explained(error))?),
                }
            }
        }
        replies.extend(plain.insert(&Vec::from_iter(inserts.iter().map(DocBuf::doc))).await?);
        replies.extend(plain.update(&Vec::from_iter(updates.iter().map(DocBuf::doc))).await?);
        keep_one(&mut replies);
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
struct Plain<'a, 'r> {
    router: &'a Router,
    run: &'a Run<'r>,
    merge: &'a MergeInto,
}

impl Plain<'_, '_> {
    async fn send(&self, Message { body, sequences }: Message) -> Result<DocBuf> {
        let (caller, database) = (self.run.on_primary, self.merge.collection.namespace().database());
        let pin = caller.pin.ok_or_else(|| Error::internal("a pipeline has no pin"))?;
        let message =
            Message { body: caller.command.derive(body).finish().doc().with("$db", database), sequences };
        let (command, claim) = (Command::parse(&message)?, caller.cluster.recent_ids.claim());
        let planned = self.router.plan(&command, &pin.table, &claim)?;
        let within = Caller { command: &command, room: None, ..*caller };
        succeeded(self.router.execute_boxed(&within, planned.plan, pin.clone()).await?)
    }

    async fn write(&self, message: Message) -> Result<DocBuf> {
        let reply = self.send(message).await?;
        let error = reply.doc().array("writeErrors").docs().next().map(Doc::to_buf);
        error.map_or(Ok(reply), |error| Err(Error::from_shard(error)))
    }

    /// Inserts documents that had no match. One that is refused may have one by now.
    async fn insert(&self, rows: &[Doc<'_>]) -> Result<Vec<DocBuf>> {
        let mut replies = Vec::new();
        for rows in rows.chunks(INNER_BATCH) {
            let reply = self.send(self.merge.insert(rows, false)).await?;
            let mut refused = Vec::new();
            for error in reply.doc().array("writeErrors").docs().map(|own| Error::from_shard(own.to_buf())) {
                let row =
                    error.statement().filter(|_| error.is(Code::DUPLICATE_KEY)).and_then(|at| rows.get(at));
                refused.push(*row.ok_or(error)?);
            }
            replies.extend(self.update(&refused).await?);
            replies.push(reply);
        }
        Ok(replies)
    }

    async fn update(&self, rows: &[Doc<'_>]) -> Result<Vec<DocBuf>> {
        let (merge, caller, mut replies) = (self.merge, self.run.on_primary, Vec::new());
        for rows in rows.chunks(if merge.has_pipeline() { 1 } else { INNER_BATCH }) {
            let mut variables = None;
            if merge.has_pipeline() {
                let command =
                    self.run.outside(merge.variables(rows[0]).doc(), caller.command.database, 1, true);
                let reply =
                    caller.ask(merge.collection.chunks.first().shard, command.doc(), Purpose::Read).await?;
                variables = reply.doc().cursor_batch().docs().next().map(|found| reply.share(found));
            }
            let reply = self.write(merge.update(rows, variables.as_ref().map(DocBuf::doc))?).await?;
            let rest = merge.after(rows, reply.doc())?;
            replies.push(reply);
            if let Some(insert) = rest {
                replies.push(self.write(insert).await?);
            }
        }
        Ok(replies)
    }
}

async fn write(run: &Run<'_>, shard: ShardId, command: DocBuf) -> Result<DocBuf> {
    let command = run.outside(command.doc(), run.caller.command.database, INNER_BATCH, true);
    run.on_primary.ask(shard, command.doc(), Purpose::Write).await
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
