//! Runs a pipeline that is split over shards.

mod hold;
mod merge_into;
mod narrowing;
mod pages;
mod pairing;
mod prepare;
mod values;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};

use super::Router;
use crate::cluster::session::{Caller, Purpose, lenient};
use crate::core::command::{Command, generic};
use crate::core::error::{Code, Error, Result};
use crate::core::plan::{
    Aggregation, Cut, Ending, FIRST_BATCH, Flow, Held, MergePart, MergeSpec, on_documents,
};
use crate::core::routing::ShardId;
use crate::core::wire::{Doc, DocBuf, List};
use crate::server::cursor::{Shelf, Stream, Workspace, relabel};
use hold::Holder;
use narrowing::Wanted;
use pairing::Search;

/// How much one command carries as `$documents`. More goes through a temporary collection.
const INLINE_BYTES_MAX: usize = 4 * 1024 * 1024;
/// A `$lookup` reads its `$documents` again for each input document. Beyond this many bytes in all,
/// an indexed collection is faster.
const REREAD_BYTES_MAX: usize = 1024 * 1024;
/// The first batch of a cursor that only the proxy reads.
const INNER_BATCH: usize = 1000;
/// The first batch of a cursor that the proxy reads to its end at once.
const WHOLE_BATCH: usize = 20_000;
/// Up to this many bytes go to a shard in one command, together with all the stages that are due.
const FEW_BYTES: usize = 256 * 1024;
/// How much of a shortcut's result stays in memory.
const SHELVED_BYTES_MAX: usize = 4 * 1024 * 1024;

/// What narrows a flow.
#[derive(Clone, Copy, Default)]
struct Filters<'a> {
    /// The shards that read its collection apply this first.
    first: Option<&'a Search<'a>>,
    last: Option<Doc<'a>>,
}

/// The input of stages that run on a shard.
enum Input {
    /// All the documents, and the stages that they have yet to pass.
    Few(List, Vec<DocBuf>),
    Many(Box<Stream>),
}

struct Run<'a> {
    router: &'a Router,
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
    let mut run = Run { router, caller, detached, on_primary, options, workspaces: Vec::new() };
    let mut reply = run.finish(plan, &plan.flow, &plan.ending).await;
    if let (Err(error), Some(fallback)) = (&reply, &plan.fallback)
        && (error.is(Code::DECLINED) || (fallback.is_for_errors && may_be_due_to_plan(error)))
    {
        tracing::debug!(namespace = %plan.namespace, %error, "running a pipeline again without shortcuts");
        run.workspaces.clear();
        reply = run.finish(plan, &fallback.flow, &fallback.ending).await;
    }
    join_all(run.workspaces.into_iter().map(Workspace::close)).await;
    reply
}

/// Whether an error is about the documents or the stages, and not about the state of a shard or the request.
fn may_be_due_to_plan(error: &Error) -> bool {
    let others = [
        Code::MAX_TIME_EXPIRED,
        Code::INTERRUPTED,
        Code::CURSOR_KILLED,
        Code::PLAN_KILLED,
        Code::UNAUTHORIZED,
    ];
    error.is_from_shard() && !error.is_transient() && !others.iter().any(|code| error.is(*code))
}

impl Run<'_> {
    async fn finish(&mut self, plan: &Aggregation, flow: &Flow, ending: &Ending) -> Result<DocBuf> {
        let router = self.router;
        match (ending, flow) {
            (&Ending::Cursor { first_batch }, flow) => {
                // A shortcut must fail before the first reply, if it fails.
                let least = if plan.fallback.is_some() { FIRST_BATCH as usize } else { 0 };
                let mut stream = self.open_last(flow, first_batch.max(least)).await?;
                stream.division = plan.fallback.as_ref().and_then(|own| own.division);
                router.serve(self.caller, stream, plan.namespace.as_str(), first_batch, false).await
            }
            (Ending::Count | Ending::Distinct, flow) => {
                let mut stream = self.open_last(flow, INNER_BATCH).await?;
                let (rows, time) =
                    (stream.next(self.caller, None).await?.0.into_doc(), stream.operation_time);
                stream.kill().await;
                let row = rows.doc().docs().next().unwrap_or(Doc::EMPTY);
                let (name, nothing) = match ending {
                    Ending::Count => ("n", raw! { "n" => 0 }),
                    _ => ("values", raw! { "values" => list![] }),
                };
                Ok(
                    raw! { name => row.get(name).or(nothing.doc().get(name)), "ok" => 1.0, "operationTime" => time },
                )
            }
            (Ending::Write(options), Flow::Merge(part)) => {
                let command = self.bring(part, None).await?.doc().without(&[]).extend(options.doc()).finish();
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
            (Ending::Write(_), _) => Err(Error::internal("a write has no merge part")),
            (Ending::MergeInto(merge), _) => merge_into::run(router, self, merge, flow, plan).await,
        }
    }

    /// Opens the pipeline's final stream, which takes over the temporary collections.
    async fn open_last(&mut self, flow: &Flow, first_batch: usize) -> Result<Stream> {
        let mut stream = self.open(flow, Filters::default(), first_batch).await?;
        stream.workspaces = std::mem::take(&mut self.workspaces);
        Ok(stream)
    }

    fn open<'s>(
        &'s mut self,
        flow: &'s Flow,
        filters: Filters<'s>,
        batch: usize,
    ) -> BoxFuture<'s, Result<Stream>> {
        let filtered = move |command: &DocBuf, first: Option<DocBuf>| {
            if first.is_none() && filters.last.is_none() {
                return command.clone();
            }
            let mut stages = list![first.map(|filter| raw! { "$match" => filter })];
            stages.extend(command.doc().array("pipeline").values());
            stages.push(filters.last.map(|filter| raw! { "$match" => filter }));
            command.doc().with("pipeline", stages)
        };
        let opening = async move {
            match flow {
                Flow::Gather { parts, merge } => {
                    // Any one shard may hold all that is skipped.
                    let batch = if batch == 0 { 0 } else { merge.skip.saturating_add(batch as u64) };
                    let cursor = raw! { "batchSize" => batch.min(i64::MAX as u64) as i64 };
                    let mut commands = Vec::new();
                    for (at, (shard, part)) in parts.iter().enumerate() {
                        // Some shard must check the stages, even if none can have a match.
                        let is_needed = at + 1 == parts.len() && commands.is_empty();
                        let first = filters.first.map(|search| search.on(*shard, is_needed));
                        if !matches!(first, Some(None)) {
                            let mut command = filtered(part, first.flatten()).into_builder();
                            commands.push((
                                *shard,
                                command.put("cursor", &cursor).extend(self.options.doc()).finish(),
                            ));
                        }
                    }
                    Stream::open(self.caller, &commands, merge.clone(), false).await
                }
                Flow::Merge(part) => {
                    let command = filtered(&self.bring(part, filters.first).await?, None);
                    self.open_on(part.shard, command, &part.database, batch).await
                }
                Flow::Paged(..) => match self.input(flow, filters.first).await? {
                    Input::Few(rows, stages) => {
                        let (database, command) =
                            (self.caller.command.database, on_documents(&rows, &stages));
                        self.open_on(self.merger(), command, database, batch).await
                    }
                    Input::Many(stream) => Ok(*stream),
                },
                Flow::Paired(input, pairing) => {
                    let input = self.open(input, Filters { last: None, ..filters }, INNER_BATCH).await?;
                    pairing::run(self, input, pairing).await
                }
            }
        };
        opening.boxed()
    }

    /// Opens a command that carries its input, or reads it from temporary collections.
    async fn open_on(&self, shard: ShardId, command: DocBuf, database: &str, batch: usize) -> Result<Stream> {
        // A secondary may not have the temporary collections yet.
        let is_on_primary = !self.workspaces.is_empty();
        let command = self.outside(command.doc(), database, batch, is_on_primary);
        let caller = if is_on_primary { self.on_primary } else { self.detached };
        Stream::open(caller, &[(shard, command)], MergeSpec::default(), false).await
    }

    /// Opens a flow, and puts off its paged stages if their input is small.
    fn input<'s>(
        &'s mut self,
        flow: &'s Flow,
        first: Option<&'s Search<'s>>,
    ) -> BoxFuture<'s, Result<Input>> {
        let opening = async move {
            let filters = Filters { first, last: None };
            let Flow::Paged(input, paged) = flow else {
                let mut stream = self.open(flow, filters, INNER_BATCH).await?;
                let (rows, is_last) = stream.next(self.caller, None).await?;
                if is_last && rows.size() <= FEW_BYTES {
                    stream.kill().await;
                    return Ok(Input::Few(rows, Vec::new()));
                }
                stream.unread((rows, is_last));
                return Ok(Input::Many(Box::new(stream)));
            };
            let input = match paged.cut {
                Cut::ByKey { .. } => self.open(input, filters, INNER_BATCH).await?,
                _ => match self.input(input, first).await? {
                    Input::Few(rows, due) => return Ok(Input::Few(rows, [&due[..], &paged.stages].concat())),
                    Input::Many(input) => *input,
                },
            };
            Ok(Input::Many(Box::new(pages::run(self, input, paged).await?)))
        };
        opening.boxed()
    }

    /// Brings a merge part's documents to its shard, and gives its command.
    async fn bring(&mut self, part: &MergePart, first: Option<&Search<'_>>) -> Result<DocBuf> {
        let mut values = part.joined.iter().find_map(|joined| joined.narrowing.as_ref()).map(Wanted::new);
        let can_put_off = part.joined.is_empty() && part.shard == self.merger();
        let (stream, due) = match can_put_off {
            true => match self.input(&part.input, first).await? {
                Input::Few(rows, due) => (Stream::of(rows)?, due),
                Input::Many(stream) => (*stream, Vec::new()),
            },
            false => (self.open(&part.input, Filters { first, last: None }, INNER_BATCH).await?, Vec::new()),
        };
        let mut holder = Holder::new(part, Some(INLINE_BYTES_MAX), None);
        holder.take_all(self, stream, |row| values.iter_mut().for_each(|values| values.add(row))).await?;
        let (count, input) = (holder.count(), holder.finish());
        let size = |held: &Held| if let Held::Inline(rows) = held { rows.size() } else { 0 };
        let (mut room, mut all) = (INLINE_BYTES_MAX.saturating_sub(size(&input)), Vec::new());
        for joined in &part.joined {
            let filter = values.as_ref().filter(|_| joined.narrowing.is_some()).and_then(Wanted::filter);
            let stream = self
                .open(
                    &joined.flow,
                    Filters { first: None, last: filter.as_ref().map(DocBuf::doc) },
                    INNER_BATCH,
                )
                .await?;
            let inline_max =
                if joined.is_repeated { room.min(REREAD_BYTES_MAX / count.max(1)) } else { room };
            let inline_max = (!joined.needs_collection).then_some(inline_max);
            let mut holder = Holder::new(part, inline_max, joined.index.as_deref());
            holder.take_all(self, stream, |_| {}).await?;
            let held = holder.finish();
            room = room.saturating_sub(size(&held));
            all.push(held);
        }
        Ok(part.command(&input, &due, &all))
    }

    /// The database's primary shard.
    fn merger(&self) -> ShardId {
        let (Caller { pin, transaction, command, .. }, cluster) = (self.caller, self.caller.cluster);
        let table = pin.map(|pin| pin.table.clone()).or(transaction.map(|own| own.table()));
        table.unwrap_or_else(|| cluster.table()).primary(command.database)
    }

    fn shelf(&self) -> Shelf {
        self.router.cursors.shelf(self.caller.cluster, SHELVED_BYTES_MAX)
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
