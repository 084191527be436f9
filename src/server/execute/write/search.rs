//! A write of one document whose shard the filter doesn't tell: ask all, then write on one.

use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{join, join_all};
use tokio::sync::MutexGuard;
use tokio::time::timeout;

use super::choice::Choice;
use super::relocation::{has_passed_by, may_travel, needs_transaction, take_leavers};
use super::sender::{Sender, identity};
use super::{stale, upsert};
use crate::cluster::hooks::Step;
use crate::cluster::session::{Answer, Purpose, Receipt, lenient, was_replayed};
use crate::core::error::{Code, Error, Result, succeeded};
use crate::core::plan::{LEAVES, Part, Search, place};
use crate::core::routing::ShardId;
use crate::core::wire::{Doc, DocBuf, Value};
use crate::server::cursor::{compare_sort_keys, index_directions, index_key, sort_key};
use crate::support::future::boxed;

/// The most attempts at one statement. Each failed one means that another write changed the document first.
pub const ROUNDS_MAX: usize = 1000;
const TURN_MAX: Duration = Duration::from_millis(250);

/// The outer error is the statement's; the inner result is that of the command that carried it.
pub async fn run(sender: &Sender<'_>, index: usize, search: &Search) -> Result<Result<DocBuf>> {
    let statement = sender.plan.statements[index].doc;
    // Another attempt may write to the document just before it changes shards, so the history is then read last.
    let is_travelling = may_travel(sender, index, &search.parts);
    let first = async { if is_travelling { Ok(None) } else { history(sender, index, search, None).await } };
    let (earlier, mut found) = join(first, look(sender, search)).await;
    if let Some(reply) = earlier? {
        return Ok(Ok(reply));
    }
    if cfg!(feature = "hooks") {
        sender
            .caller
            .cluster
            .hooks
            .reach(sender.plan.collection.namespace(), Step::Before("write match"))
            .await;
    }
    let choice = Choice::new(sender, index)
        .filter(|_| !search.is_by_id && (search.parts.len() > 1 || search.is_upsert));
    let write = async |shard: ShardId, statement: DocBuf| -> Result<Result<DocBuf>> {
        if let Some(choice) = &choice {
            choice.claim(shard).await?;
        }
        Ok(stale::send_one(sender, shard, index, statement.doc()).await)
    };
    let (mut duplicate, mut turn) = (None, None);
    // A transaction may hold the lock for which the first in line waits.
    let takes_turns =
        !search.descending.is_empty() && !search.is_by_id && sender.caller.transaction.is_none();
    for _ in 0..ROUNDS_MAX {
        turn = turn.filter(|_| matches!(found, Ok(Some(_))));
        // A plain write shows its own shard's history by being replayed.
        let target = found.as_ref().ok().and_then(Option::as_ref).map(|(part, _)| part.shard);
        let target = target.filter(|_| !sender.plan.guards.keys && !sender.plan.guards.need_probes());
        // An original that was still in transit may be why nothing matches any more.
        if (is_travelling || matches!(found, Ok(None)))
            && let Some(reply) = history(sender, index, search, target).await?
        {
            return Ok(Ok(reply));
        }
        if matches!(found, Ok(None)) {
            check_no_receipt(sender, index).await?;
            if boxed(|| has_passed_by(sender, index, &search.parts)).await? {
                found = look(sender, search).await;
                continue;
            }
        }
        match (found?, duplicate.take()) {
            (Some((part, document)), _) => {
                let id = identity(sender, document.doc(), search.names_key);
                let mut reserved = None;
                if takes_turns {
                    let namespace = sender.plan.collection.namespace();
                    let picking = sender.caller.cluster.lines.pick(
                        (namespace, &search.look),
                        (namespace, &id),
                        &mut turn,
                    );
                    reserved = sender.caller.in_time(picking.map(Ok)).await?;
                    if reserved.is_none() {
                        found = look(sender, search).await;
                        continue;
                    }
                }
                let only = (document.doc().get("_id").unwrap_or(Value::NULL), id.doc());
                let taking = boxed(|| take_leavers(sender, part, Some(only)));
                let mut places = [&mut reserved, &mut turn];
                match yielding(&mut places, join(check_no_receipt(sender, index), taking)).await {
                    (Err(error), _) | (_, Err(error)) => {
                        // An original that was still in transit may be why the document would now leave.
                        let earlier = if error.is(Code::WOULD_CHANGE_SHARD) {
                            history(sender, index, search, None).await?
                        } else {
                            None
                        };
                        return earlier.map(Ok).ok_or(error);
                    }
                    (_, Ok(departures)) => {
                        if let Some(departure) = departures.into_iter().next() {
                            return boxed(|| departure.arrive(index)).await;
                        }
                    }
                }
                // Narrow the filter to this document only if needed. Otherwise any match on that shard will
                // do.
                let is_particular =
                    part.leavers.is_some() || !search.descending.is_empty() || search.names_key;
                let statement = if is_particular {
                    sender.narrowed(part.statement.doc(), id.doc())
                } else {
                    part.statement.clone()
                };
                let result = yielding(&mut places, write(part.shard, statement)).await?;
                let is_overtaken = sender.caller.transaction.is_none() && has_become_leaver(&result);
                if !is_overtaken && !result.as_ref().is_ok_and(|reply| has_missed(reply.doc())) {
                    return Ok(result);
                }
            }
            (None, Some(duplicate)) => return Ok(duplicate),
            (None, None) if search.is_upsert => {
                let document = upsert::build(sender, statement, search.parts[0].shard).await?;
                let (_, shard) = place(&sender.plan.collection, document.doc())?;
                let result = write(shard, upsert::insertion(sender, statement, &document)).await?;
                // Another upsert may have made the document first, and then this one updates it.
                if !is_duplicate(&result) || sender.caller.transaction.is_some() {
                    return Ok(result);
                }
                duplicate = Some(result);
            }
            // A shard still checks the update, and waits for the write concern.
            (None, None) => {
                return Ok(sender
                    .send(search.parts[0].shard, &[(index, sender.never_matching(statement).doc())])
                    .await);
            }
        }
        found = look(sender, search).await;
    }
    Err(kept_changing())
}

/// Gives up a write's places if the step is slow, since it may be waiting for a lock that others don't need.
async fn yielding<T>(places: &mut [&mut Option<MutexGuard<'_, ()>>; 2], step: impl Future<Output = T>) -> T {
    let mut step = pin!(step);
    if places.iter().any(|place| place.is_some()) {
        if let Ok(done) = timeout(TURN_MAX, &mut step).await {
            return done;
        }
        places.iter_mut().for_each(|place| **place = None);
    }
    step.await
}

pub fn kept_changing() -> Error {
    Error::new(
        Code::WRITE_CONFLICT,
        "other writes kept changing the document that this one picked; run it again",
    )
}

/// The reply of an earlier attempt at the statement, on whichever shard other than `except` it ran.
async fn history(
    sender: &Sender<'_>,
    index: usize,
    search: &Search,
    except: Option<ShardId>,
) -> Result<Option<DocBuf>> {
    if !sender.caller.command.is_retryable_write() {
        return Ok(None);
    }
    let shards: Vec<ShardId> = match search.is_upsert {
        true => sender.plan.collection.chunks.owners().iter().collect(),
        false => search.parts.iter().map(|part| part.shard).collect(),
    };
    let probe = sender.never_matching(sender.plan.statements[index].doc);
    let batch = [(index, probe.doc())];
    let replies = join_all(
        shards.into_iter().filter(|shard| Some(*shard) != except).map(|shard| sender.probe(shard, &batch)),
    )
    .await;
    Ok(replies.into_iter().collect::<Result<Vec<_>>>()?.into_iter().find(|reply| was_replayed(reply.doc())))
}

/// The first match over all shards, as its `_id`, shard key and sort key.
async fn look<'s>(sender: &Sender<'_>, search: &'s Search) -> Result<Option<(&'s Part, DocBuf)>> {
    let command = sender.caller.command;
    let first_on = async |part: &'s Part| -> Result<_> {
        let find =
            raw! { "find" => command.subject, "filter" => &part.filter, "limit" => 1, "singleBatch" => true };
        let find = command.derive(find).extend(search.look.doc()).extend(part.options.doc()).finish();
        // An index's keys aren't in the Stable API. The write itself stays strict.
        let find = if search.index.is_some() && command.is_strict() { lenient(&find) } else { find };
        let Answer { reply, server, .. } =
            sender.caller.send(part.shard, find.doc(), &[], Purpose::Look).await?;
        let reply = succeeded(reply)?;
        Ok(reply.doc().cursor_batch().docs().next().map(|document| (part, reply.share(document), server)))
    };
    let firsts = join_all(search.parts.iter().map(first_on)).await.into_iter().collect::<Result<Vec<_>>>()?;
    let firsts = Vec::from_iter(firsts.into_iter().flatten());
    let descending = match (&search.index, &firsts[..]) {
        (Some(hint), [(.., server), _, ..]) => {
            let namespace = sender.plan.collection.namespace().as_str();
            &sender.caller.in_time(index_directions(hint.value(), server, namespace)).await?
        }
        _ => &search.descending,
    };
    let key = |document: &DocBuf| match search.index {
        Some(_) => index_key(document.doc()).into_doc(),
        None => sort_key(document.doc()).unwrap_or_default().into_doc(),
    };
    let order = |a: &DocBuf, b: &DocBuf| compare_sort_keys(key(a).doc(), key(b).doc(), descending);
    let first = firsts.into_iter().min_by(|(_, a, _), (_, b, _)| order(a, b));
    Ok(first.map(|(part, document, _)| (part, document)))
}

/// Fails if an earlier attempt has taken the document to another shard, where no history tells of it.
pub async fn check_no_receipt(sender: &Sender<'_>, index: usize) -> Result<()> {
    let receipt = Receipt::new(sender.caller, sender.statement_id(index)).filter(|_| sender.plan.guards.keys);
    match receipt {
        Some(receipt) if receipt.exists(sender.plan.home(index)).await? => Err(needs_transaction(sender)),
        _ => Ok(()),
    }
}

/// Whether a pipeline's guard has stopped the write, since the document has changed after it was checked.
fn has_become_leaver(result: &Result<DocBuf>) -> bool {
    let reply = result.clone().unwrap_or_else(|error| error.to_reply());
    let error = reply.doc().array("writeErrors").docs().next().unwrap_or(reply.doc());
    error.str("errmsg").is_some_and(|message| message.contains(LEAVES))
}

fn has_missed(reply: Doc) -> bool {
    !reply.doc("lastErrorObject").unwrap_or(reply).flag("n") && !reply.has("writeErrors")
}

fn is_duplicate(result: &Result<DocBuf>) -> bool {
    let has_code = |error: Doc| error.int("code") == Some(Code::DUPLICATE_KEY.0.into());
    result.as_ref().map_or_else(
        |error| error.is(Code::DUPLICATE_KEY),
        |reply| reply.doc().array("writeErrors").docs().any(has_code),
    )
}
