//! Runs a write that is split over shards, or whose shard must be found first.

mod choice;
mod deferral;
mod ids;
mod implicit;
mod lending;
mod located;
mod relocation;
mod search;
mod sender;
mod stale;
mod tally;
mod unique;
mod upsert;

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};

use futures_util::future::join_all;

use crate::cluster::session::{Caller, was_replayed};
use crate::core::error::{Error, Result};
use crate::core::plan::{Part, Route, WriteKind, WritePlan};
use crate::core::routing::{ShardId, ShardSet};
use crate::core::wire::{Doc, DocBuf};
use crate::support::future::boxed;
pub use lending::would_pay as needs_session;
use located::Located;
use sender::Sender;
use tally::Tally;

/// Statements for one shard, each with its position in the client's command.
type Batch<'a> = Vec<(usize, Doc<'a>)>;

/// The most statements that a shard's batch reserves room for. This saves regrowth, and wastes little with
/// many shards.
const WAVE_ROOM_MAX: usize = 64;

pub async fn run(caller: &Caller<'_>, mut plan: WritePlan<'_>) -> Result<DocBuf> {
    let identified = ids::give(caller, &mut plan).await?;
    // Only one probe at a time can tell which statement is the first to collide. An implicit transaction needn't
    // know, since it can run again with fewer inserts.
    if let Some(transaction) = caller.transaction.filter(|_| plan.guards.need_probes()) {
        plan.is_ordered = plan.kind != WriteKind::Insert || !transaction.is_implicit();
    }
    run_statements(&Sender::new(caller, &plan)?, &identified).await
}

/// `identified` has the documents that have been given an `_id`, by their positions.
async fn run_statements(sender: &Sender<'_>, identified: &BTreeMap<usize, DocBuf>) -> Result<DocBuf> {
    let (caller, plan) = (sender.caller, sender.plan);
    let goes_alone = plan.guards.need_probes() && plan.kind != WriteKind::Insert;
    if plan.kind == WriteKind::FindAndModify {
        return find_and_modify(sender).await;
    }
    let mut tally = Tally::new(caller.command, plan);
    let replayed = replay(sender, &plan.history, &mut tally).await?;
    let mut located =
        match caller.command.is_retryable_write() && plan.history.is_empty() && located::would_pay(plan) {
            true => boxed(|| Located::of(sender)).await?,
            false => None,
        };
    // Statements gather in a wave while it doesn't matter which shard runs its part first.
    let mut wave: BTreeMap<ShardId, Batch> = BTreeMap::new();
    let mut window = 0;
    let room = if plan.is_ordered { 0 } else { plan.statements.len().min(WAVE_ROOM_MAX) };
    for (index, statement) in plan.statements.iter().enumerate().filter(|(index, _)| !replayed[*index]) {
        if let Some(deferral) = sender
            .deferral
            .as_ref()
            .filter(|own| index / deferral::WINDOW > window || own.must_wait_at(index))
        {
            window = index / deferral::WINDOW;
            flush_and_follow(sender, &mut located, &mut wave, &mut tally).await?;
            deferral.confirm(caller, &mut tally).await?;
        }
        let part = located.as_ref().and_then(|own| own.part(index));
        let joins_wave = match &statement.route {
            Route::Owner(shard) => !plan.is_ordered || (wave.keys().eq([shard]) && !goes_alone),
            Route::Each(parts) => {
                !plan.is_ordered
                    && parts.iter().all(|part| part.leavers.is_none())
                    && !relocation::may_travel(sender, index, parts)
            }
            Route::Search(_) => part.is_some_and(|part| !plan.is_ordered || wave.keys().eq([&part.shard])),
            Route::NeedsId | Route::Refused(_) => !plan.is_ordered,
        };
        if !joins_wave || located.as_ref().is_some_and(|own| own.meets_waiting(index)) {
            flush_and_follow(sender, &mut located, &mut wave, &mut tally).await?;
        }
        if tally.has_stopped() {
            break;
        }
        located.iter_mut().for_each(|own| own.enlist(index));
        match &statement.route {
            Route::Owner(shard) => {
                let doc = identified.get(&index).map_or(statement.doc, DocBuf::doc);
                wave.entry(*shard).or_insert_with(|| Vec::with_capacity(room)).push((index, doc));
            }
            Route::Each(parts) if joins_wave => {
                parts
                    .iter()
                    .for_each(|part| wave.entry(part.shard).or_default().push((index, part.statement.doc())));
            }
            Route::Each(parts) => _ = write_to_each(sender, index, parts, &mut tally).await?,
            Route::Search(_) if let Some(part) = part => {
                wave.entry(part.shard).or_default().push((index, part.statement.doc()));
            }
            Route::Search(search)
                if search.is_multi && write_to_each(sender, index, &search.parts, &mut tally).await? => {}
            Route::Search(search) => match search::run(sender, index, search).await {
                Ok(result) => tally.add(vec![(vec![index], result)])?,
                Err(error) => tally.reject(index, &error)?,
            },
            Route::Refused(error) => tally.reject(index, error)?,
            Route::NeedsId => return Err(Error::internal("an insert was left without an _id")),
        }
    }
    flush_and_follow(sender, &mut located, &mut wave, &mut tally).await?;
    if let Some(deferral) = &sender.deferral {
        deferral.confirm(caller, &mut tally).await?;
    }
    // Check for statements that ran after the failed one. Before a move, an earlier attempt may have had more
    // runs than this one, and so been deferred. After a time-out there is no time to check, and the error
    // says nothing of which documents are stored.
    if let Some(failed) = tally.first_error().filter(|_| !tally.has_timed_out())
        && (sender.deferral.is_some() || (!plan.history.is_empty() && deferral::can_have_gap(caller, plan)))
    {
        deferral::check_nothing_follows(sender, failed, &replayed).await?;
    }
    if let Some(transaction) = caller.transaction.filter(|_| tally.first_error().is_some()) {
        // As on one replica set, a write error ends the transaction.
        transaction.abandon(caller.cluster).await;
    }
    Ok(tally.into_reply())
}

/// Runs a statement of many documents by itself. Gives false if it has neither matched nor failed.
async fn write_to_each(sender: &Sender<'_>, index: usize, parts: &[Part], tally: &mut Tally) -> Result<bool> {
    for _ in 0..search::ROUNDS_MAX {
        if write_once_to_each(sender, index, parts, tally).await? {
            return Ok(true);
        }
        match boxed(|| relocation::has_passed_by(sender, index, parts)).await {
            Ok(true) => {}
            Ok(false) => return Ok(false),
            Err(error) => return tally.reject(index, &error).and(Ok(true)),
        }
    }
    tally.reject(index, &search::kept_changing()).and(Ok(true))
}

async fn write_once_to_each(
    sender: &Sender<'_>,
    index: usize,
    parts: &[Part],
    tally: &mut Tally,
) -> Result<bool> {
    // The leavers are away while the statement runs on each shard, so that it meets none of them twice.
    let taking = parts.iter().map(|part| boxed(|| relocation::take_leavers(sender, part, None)));
    let departures = match join_all(taking).await.into_iter().collect::<Result<Vec<_>>>() {
        Ok(departures) => departures,
        Err(error) => return tally.reject(index, &error).and(Ok(true)),
    };
    // Side by side, the parts' probes would keep meeting each other's writes.
    let (before, at_once) = (tally.matched(), if sender.plan.guards.need_probes() { 1 } else { parts.len() });
    for parts in parts.chunks(at_once) {
        let mut wave = parts.iter().map(|part| (part.shard, vec![(index, part.statement.doc())])).collect();
        flush(sender, &mut wave, tally).await?;
        if tally.has_failed_at(index) {
            return Ok(true);
        }
    }
    for departure in Vec::from_iter(departures.into_iter().flatten()) {
        match boxed(|| departure.arrive(index)).await {
            Ok(result) => tally.add(vec![(vec![index], result)])?,
            Err(error) => tally.reject(index, &error)?,
        }
        if tally.has_failed_at(index) {
            return Ok(true);
        }
    }
    Ok(tally.matched() > before)
}

/// Like [`flush`], for a wave that may have statements whose documents were located beforehand.
async fn flush_and_follow(
    sender: &Sender<'_>,
    located: &mut Option<Located<'_>>,
    wave: &mut BTreeMap<ShardId, Batch<'_>>,
    tally: &mut Tally,
) -> Result<()> {
    let Some(located) = located else { return flush(sender, wave, tally).await };
    let (mut sent, before) =
        (Vec::from_iter(wave.values().flatten().map(|(index, _)| *index)), tally.matched());
    located.waiting.clear();
    flush(sender, wave, tally).await?;
    if tally.matched() - before < sent.len() as i64 {
        sent.sort_unstable();
        boxed(|| located.follow(&sent, tally)).await?;
    }
    Ok(())
}

async fn flush(
    sender: &Sender<'_>,
    wave: &mut BTreeMap<ShardId, Batch<'_>>,
    tally: &mut Tally,
) -> Result<()> {
    let batches = std::mem::take(wave).into_iter();
    let sending = batches.map(|(shard, batch)| boxed(|| send_batch(sender, shard, batch)));
    tally.add(join_all(sending).await.into_iter().flatten().collect())
}

/// Sends a shard's batch in pieces, and returns each reply with the positions of its statements.
async fn send_batch(
    sender: &Sender<'_>,
    shard: ShardId,
    batch: Batch<'_>,
) -> Vec<(Vec<usize>, Result<DocBuf>)> {
    let mut results = Vec::new();
    for piece in sender::pieces(&batch) {
        let mut pending = Cow::Borrowed(piece);
        // Bounds the retries: each must get past the statement that the last one began with.
        let mut last_retried = None;
        while let Some(&(first, _)) = pending.first() {
            let mut result = unique::send(sender, shard, &pending).await;
            let is_stuck = !results.is_empty() && last_retried.replace(first) == Some(first);
            let again =
                if is_stuck { Vec::new() } else { stale::clear_for_batch(sender, shard, &mut result).await };
            let has_failed = result.as_ref().map_or(true, |reply| reply.doc().has("writeErrors"));
            results.push((pending.iter().map(|(index, _)| *index).collect(), result));
            pending = match again.first() {
                _ if has_failed && sender.plan.is_ordered => return results,
                Some(&first) if sender.plan.is_ordered => pending.to_mut().split_off(first).into(),
                _ => again.iter().filter_map(|&at| pending.get(at).copied()).collect(),
            };
        }
    }
    results
}

/// Counts the statements that an earlier attempt ran on shards which won't be sent them plainly now.
async fn replay(sender: &Sender<'_>, shards: &ShardSet, tally: &mut Tally) -> Result<Vec<bool>> {
    let statements = &sender.plan.statements;
    let mut replayed = vec![false; statements.len()];
    if shards.is_empty() {
        return Ok(replayed);
    }
    let probes: Vec<DocBuf> =
        statements.iter().map(|statement| sender.never_matching(statement.doc)).collect();
    let probes: Batch = probes.iter().map(DocBuf::doc).enumerate().collect();
    for shard in shards.iter() {
        for part in sender::pieces(&probes) {
            let reply = sender.probe(shard, part).await?;
            let ids: HashSet<i64> =
                reply.doc().array("retriedStmtIds").values().filter_map(|id| id.as_int()).collect();
            for (index, _) in
                part.iter().filter(|(index, _)| ids.contains(&sender.statement_id(*index).into()))
            {
                replayed[*index] = true;
            }
            tally.add(vec![(
                part.iter().map(|(index, _)| *index).collect(),
                Ok(reply.doc().without(&["writeErrors"]).finish()),
            )])?;
        }
    }
    Ok(replayed)
}

/// Like [`replay`], for a `findAndModify`.
async fn replay_one(sender: &Sender<'_>) -> Result<Option<DocBuf>> {
    for shard in sender.plan.history.iter() {
        let reply =
            sender.probe(shard, &[(0, sender.never_matching(sender.plan.statements[0].doc).doc())]).await?;
        if was_replayed(reply.doc()) {
            return Ok(Some(reply));
        }
    }
    Ok(None)
}

async fn find_and_modify(sender: &Sender<'_>) -> Result<DocBuf> {
    let statement = &sender.plan.statements[0];
    if let Some(reply) = replay_one(sender).await? {
        return Ok(reply);
    }
    match &statement.route {
        Route::Owner(shard) => stale::send_one(sender, *shard, 0, statement.doc).await,
        Route::Search(search) => search::run(sender, 0, search).await?,
        Route::Refused(error) => Err(error.clone()),
        Route::NeedsId | Route::Each(_) => {
            Err(Error::unsupported("findAndModify changes one document; leave out multi"))
        }
    }
}
