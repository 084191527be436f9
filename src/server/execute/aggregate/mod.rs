//! Runs a pipeline that is split over shards.

mod hold;
mod merge_into;
mod narrowing;
mod prepare;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};

use super::Router;
use crate::cluster::session::{Caller, Purpose, lenient};
use crate::core::command::{Command, generic};
use crate::core::error::{Error, Result};
use crate::core::plan::{Aggregation, Ending, Flow, Held, MergePart, MergeSpec};
use crate::core::wire::{Doc, DocBuf, List};
use crate::server::cursor::{Stream, Workspace, relabel};
use hold::Holder;
use narrowing::Values;

/// How much one command carries as `$documents`. More goes through a temporary collection.
const INLINE_BYTES_MAX: usize = 4 * 1024 * 1024;
/// A `$lookup` reads its `$documents` again for each input document. Beyond this many bytes in all,
/// an indexed collection is faster.
const REREAD_BYTES_MAX: usize = 1024 * 1024;
/// The first batch of a cursor that only the proxy reads.
const INNER_BATCH: usize = 1000;

struct Run<'a> {
    /// The client's caller, for the collections that the client reads.
    caller: &'a Caller<'a>,
    /// Like `caller`, but outside any transaction or snapshot.
    detached: &'a Caller<'a>,
    /// Like `detached`, but always on the primary.
    on_primary: &'a Caller<'a>,
    options: DocBuf,
    workspaces: Vec<Workspace>,
}

pub async fn run(router: &Router, caller: &Caller<'_>, plan: &Aggregation) -> Result<DocBuf> {
    let outside = Command {
        txn_number: None,
        in_transaction: false,
        starts_transaction: false,
        read_concern: caller.command.read_concern.filter(|_| caller.snapshot.is_none()),
        read_preference: caller.command.read_preference.filter(|_| !caller.command.in_transaction),
        ..*caller.command
    };
    let primary = Command { read_preference: None, ..outside };
    let detached = &Caller { command: &outside, transaction: None, snapshot: None, ..*caller };
    let on_primary = &Caller { command: &primary, ..*detached };
    let options = match &plan.preparation {
        Some(preparation) => prepare::options(detached, preparation, plan.options.clone()).await?,
        None => plan.options.clone(),
    };
    let mut run = Run { caller, detached, on_primary, options, workspaces: Vec::new() };
    let reply = run.finish(router, plan).await;
    join_all(run.workspaces.into_iter().map(Workspace::close)).await;
    reply
}

impl Run<'_> {
    async fn finish(&mut self, router: &Router, plan: &Aggregation) -> Result<DocBuf> {
        match (&plan.ending, &plan.flow) {
            (&Ending::Cursor { first_batch }, flow) => {
                let stream = self.open_last(flow, first_batch).await?;
                router.serve(self.caller, stream, plan.namespace.as_str(), first_batch, false).await
            }
            (Ending::Count | Ending::Distinct, flow) => {
                let mut stream = self.open_last(flow, INNER_BATCH).await?;
                let (rows, time) =
                    (stream.next(self.caller, None).await?.0.into_doc(), stream.operation_time);
                stream.kill().await;
                let row = rows.doc().docs().next().unwrap_or(Doc::EMPTY);
                let (name, nothing) = match plan.ending {
                    Ending::Count => ("n", raw! { "n" => 0 }),
                    _ => ("values", raw! { "values" => list![] }),
                };
                Ok(
                    raw! { name => row.get(name).or(nothing.doc().get(name)), "ok" => 1.0, "operationTime" => time },
                )
            }
            (Ending::Write(options), Flow::Merge(part)) => {
                let command = self.bring(part).await?.doc().without(&[]).extend(options.doc()).finish();
                let mut command = self.outside(command.doc(), &part.database, INNER_BATCH, true);
                if let Some(workspace) =
                    self.workspaces.iter().find(|workspace| workspace.shard == part.shard)
                {
                    command = workspace.guard_writer(command.doc());
                    // The guard's `collectionUUID` isn't in the Stable API.
                    if self.caller.command.is_strict() {
                        self.on_primary.check_strictness(part.shard).await?;
                        command = lenient(&command);
                    }
                }
                self.confirm().await?;
                let reply = self.on_primary.send(part.shard, command.doc(), &[], Purpose::Write).await?.reply;
                self.confirm().await?;
                Ok(relabel(reply, 0, plan.namespace.as_str()))
            }
            (Ending::Write(_), Flow::Gather { .. }) => Err(Error::internal("a write has no merge part")),
            (Ending::MergeInto(merge), _) => merge_into::run(router, self, merge, plan).await,
        }
    }

    /// Opens the pipeline's final stream, which takes over the temporary collections.
    async fn open_last(&mut self, flow: &Flow, first_batch: usize) -> Result<Stream> {
        let mut stream = self.open(flow, None, first_batch).await?;
        stream.workspaces = std::mem::take(&mut self.workspaces);
        Ok(stream)
    }

    /// `filter` is for the shards to apply last.
    fn open<'s>(
        &'s mut self,
        flow: &'s Flow,
        filter: Option<DocBuf>,
        batch: usize,
    ) -> BoxFuture<'s, Result<Stream>> {
        let filtered = move |command: &DocBuf| {
            let Some(filter) = &filter else { return command.clone() };
            let mut stages: List = command.doc().array("pipeline").values().collect();
            stages.push(raw! { "$match" => filter });
            command.doc().with("pipeline", stages)
        };
        let opening = async move {
            let (caller, parts, merge) = match flow {
                Flow::Gather { parts, merge } => {
                    // Any one shard may hold all that is skipped.
                    let batch = if batch == 0 { 0 } else { merge.skip.saturating_add(batch as u64) };
                    let cursor = raw! { "batchSize" => batch.min(i64::MAX as u64) as i64 };
                    let command = |part| {
                        filtered(part)
                            .doc()
                            .without(&[])
                            .put("cursor", &cursor)
                            .extend(self.options.doc())
                            .finish()
                    };
                    (
                        self.caller,
                        parts.iter().map(|(shard, part)| (*shard, command(part))).collect(),
                        merge.clone(),
                    )
                }
                Flow::Merge(part) => {
                    let command = filtered(&self.bring(part).await?);
                    // A secondary may not have the temporary collections yet.
                    let is_on_primary = !self.workspaces.is_empty();
                    let command = self.outside(command.doc(), &part.database, batch, is_on_primary);
                    let caller = if is_on_primary { self.on_primary } else { self.detached };
                    (caller, vec![(part.shard, command)], MergeSpec::default())
                }
            };
            Stream::open(caller, &parts, merge, false).await
        };
        opening.boxed()
    }

    /// Brings a merge part's documents to its shard, and gives its command.
    async fn bring(&mut self, part: &MergePart) -> Result<DocBuf> {
        let mut values = part.joined.iter().find_map(|joined| joined.narrowing.as_ref()).map(Values::new);
        let stream = self.open(&part.input, None, INNER_BATCH).await?;
        let mut holder = Holder::new(part, Some(INLINE_BYTES_MAX), None);
        holder.take_all(self, stream, |row| values.iter_mut().for_each(|values| values.add(row))).await?;
        let (count, input) = (holder.count(), holder.finish());
        let size = |held: &Held| if let Held::Inline(rows) = held { rows.size() } else { 0 };
        let (mut room, mut all) = (INLINE_BYTES_MAX.saturating_sub(size(&input)), Vec::new());
        for joined in &part.joined {
            let filter = values.as_ref().filter(|_| joined.narrowing.is_some()).and_then(Values::filter);
            let stream = self.open(&joined.flow, filter, INNER_BATCH).await?;
            let inline_max =
                if joined.is_repeated { room.min(REREAD_BYTES_MAX / count.max(1)) } else { room };
            let inline_max = (!joined.needs_collection).then_some(inline_max);
            let mut holder = Holder::new(part, inline_max, joined.index.as_deref());
            holder.take_all(self, stream, |_| {}).await?;
            let held = holder.finish();
            room = room.saturating_sub(size(&held));
            all.push(held);
        }
        Ok(part.command(&input, &all))
    }

    /// Completes an `aggregate` that runs outside the client's transaction.
    fn outside(&self, command: Doc, database: &str, batch: usize, is_on_primary: bool) -> DocBuf {
        let in_transaction = self.caller.command.in_transaction;
        let mut left_out = vec!["$db"];
        left_out.extend(generic::TRANSACTION.iter().filter(|_| in_transaction));
        left_out.extend((is_on_primary || in_transaction).then_some("$readPreference"));
        let cursor = raw! { "batchSize" => batch as i64 };
        let options = self.options.doc().without(&left_out).finish();
        command.without(&[]).put("cursor", cursor).put("$db", database).extend(options.doc()).finish()
    }

    async fn confirm(&self) -> Result<()> {
        join_all(self.workspaces.iter().map(Workspace::confirm)).await.into_iter().collect()
    }
}
