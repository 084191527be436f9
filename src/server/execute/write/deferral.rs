//! Lets an ordered batch wait for its write concern once on each shard, not once for each run of statements.
//!
//! The runs go in order with `w: 1`, so an error still stops all that follows it. Then a write that
//! changes nothing waits on each shard for the client's concern, which covers every earlier write of
//! the same term. If the term has changed, a run may have been rolled back: the command then fails as
//! retryable, and the retry runs what is missing. That may then come after later statements, so no two statements
//! between one wait and the next may write the same document.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::Batch;
use super::sender::{Sender, nothing};
use super::tally::Tally;
use crate::cluster::session::{Caller, Purpose, was_replayed};
use crate::core::error::{Code, Error, Result, succeeded};
use crate::core::key::{Key, KeySet};
use crate::core::plan::{Route, Statement, WriteKind, WritePlan};
use crate::core::routing::{OWN_DATABASE, ShardId};
use crate::core::wire::{Doc, kind};

/// The concern is awaited after so many documents, which bounds how far a retry must look for a gap.
pub const WINDOW: usize = 1000;
/// With fewer runs than this, deferring gains nothing.
const RUNS_MIN: usize = 4;

pub struct Deferral {
    /// The shards with writes that are yet to be confirmed, each with the election term of those writes.
    terms: Mutex<BTreeMap<ShardId, Option<i64>>>,
    /// The statements that may write a document again.
    repeats: BTreeSet<usize>,
}

impl Deferral {
    pub fn of(caller: &Caller, plan: &WritePlan) -> Option<Deferral> {
        if !(caller.command.is_retryable_write() && would_pay(caller, plan)) {
            return None;
        }
        let repeats = if caller.is_lent { BTreeSet::new() } else { repeats(plan)? };
        Some(Deferral { terms: Mutex::default(), repeats })
    }

    /// Whether the earlier statements must be confirmed before this one runs, if it is in their window.
    pub fn must_wait_at(&self, index: usize) -> bool {
        self.repeats.contains(&index)
    }

    /// Notes the term in the reply to a run, and fails if the shard's term has changed.
    pub fn note(&self, shard: ShardId, reply: Doc) -> Result<()> {
        let term = reply.doc("opTime").and_then(|time| time.int("t"));
        if *self.terms.lock().entry(shard).or_insert(term) == term && term.is_some() {
            return Ok(());
        }
        let cause =
            "a shard changed its primary during this write, and may have lost some of it; send it again";
        Err(Error::new(Code::HOST_UNREACHABLE, cause))
    }

    /// Waits for the client's concern on every shard that has had a run since the last call.
    pub async fn confirm(&self, caller: &Caller<'_>, tally: &mut Tally) -> Result<()> {
        let deletes = list![raw! { "q" => raw! { "_id" => false }, "limit" => 1 }];
        let concern = caller.command.write_concern;
        let wait = raw! { "delete" => "gate", "deletes" => deletes, "writeConcern" => concern, "$db" => OWN_DATABASE };
        let (caller, shards) = (caller.elevated(), Vec::from_iter(self.terms.lock().keys().copied()));
        let answers =
            join_all(shards.iter().map(|shard| caller.send(*shard, wait.doc(), &[], Purpose::Write))).await;
        for (shard, answer) in shards.into_iter().zip(answers) {
            let failure = match answer.and_then(|answer| succeeded(answer.reply)) {
                Ok(reply) => {
                    self.note(shard, reply.doc())?;
                    let error = reply.doc().doc("writeConcernError").or(reply
                        .doc()
                        .array("writeErrors")
                        .docs()
                        .next());
                    error.map(|error| Error::from_shard(error.to_buf()))
                }
                Err(error) => Some(error),
            };
            match failure {
                Some(error) if error.is_transient() => return Err(error),
                Some(error) => tally.miss_concern(&error),
                None => {}
            }
        }
        self.terms.lock().clear();
        Ok(())
    }
}

/// Whether to defer this write, if it is retryable.
pub fn would_pay(caller: &Caller, plan: &WritePlan) -> bool {
    let changes_shard = |pair: &[Statement]| !matches!((&pair[0].route, &pair[1].route), (Route::Owner(a), Route::Owner(b)) if a == b);
    is_deferrable(caller, plan)
        && caller.command.write_concern.is_none_or(is_slow_and_sound)
        && plan.statements.windows(2).filter(|pair| changes_shard(pair)).count() + 1 >= RUNS_MIN
        && (plan.kind == WriteKind::Insert || plan.is_plain_batch())
}

/// Whether an attempt at this write may be deferred under some routing, and so leave a gap.
pub fn can_have_gap(caller: &Caller, plan: &WritePlan) -> bool {
    caller.command.is_retryable_write() && is_deferrable(caller, plan)
}

/// The user needs `remove`, since a gap is looked for with a delete that matches nothing.
fn is_deferrable(caller: &Caller, plan: &WritePlan) -> bool {
    plan.is_ordered
        && plan.statements.len() >= RUNS_MIN
        && caller
            .user
            .is_none_or(|user| user.privileges.load().allow_on("remove", plan.collection.namespace()))
}

/// The statements that may write the same document as one since the last of them. `None` if that can't be told.
pub fn repeats(plan: &WritePlan) -> Option<BTreeSet<usize>> {
    if plan.kind == WriteKind::Insert {
        return Some(BTreeSet::new());
    }
    let (docs, collection) = (|| plan.statements.iter().map(|own| own.doc), &plan.collection);
    let key_of = |statement: Doc| {
        let is_simple = collection.is_simple(statement.doc("collation"));
        KeySet::of_filter(statement.doc("q")?, &collection.pattern, is_simple).single().cloned()
    };
    let ids: Option<Vec<Key>> = docs().map(|own| plan.id_of(own).map(Key::of)).collect();
    let (names, mut seen) = (ids.or_else(|| docs().map(key_of).collect())?, BTreeSet::new());
    let is_repeat = |(_, name): &(usize, &Key)| {
        let is_repeat = seen.contains(*name);
        if is_repeat {
            seen.clear();
        }
        seen.insert((*name).clone());
        is_repeat
    };
    Some(names.iter().enumerate().filter(is_repeat).map(|(index, _)| index).collect())
}

/// Fails if an earlier attempt ran a statement after the one that has now failed. That takes a
/// roll-back of the failed one, and another client's write in its place before the retry.
pub async fn check_nothing_follows(sender: &Sender<'_>, failed: usize, replayed: &[bool]) -> Result<()> {
    let statements = sender.plan.statements.iter().enumerate();
    let probe = raw! { "q" => nothing(), "limit" => 1 };
    let mut probes: BTreeMap<ShardId, Batch> = BTreeMap::new();
    for (index, statement) in statements.skip(failed + 1) {
        // Later windows follow a gap only if its concern was missed. Within a window, a roll-back spares a
        // shard's first insert if it spares any, so that one tells for them all. Other statements may leave no history.
        let is_in_window = |(last, _): &(usize, _)| last / WINDOW == index / WINDOW;
        let shards = match &statement.route {
            Route::Owner(shard) => vec![*shard],
            Route::Search(search) => search.parts.iter().map(|part| part.shard).collect(),
            _ => Vec::new(),
        };
        for shard in shards {
            let own = probes.entry(shard).or_default();
            if sender.plan.kind != WriteKind::Insert
                || index / WINDOW == failed / WINDOW
                || !own.last().is_some_and(is_in_window)
            {
                own.push((index, probe.doc()));
            }
        }
    }
    let mut follows = replayed[failed..].contains(&true);
    for reply in join_all(probes.iter().map(|(shard, batch)| sender.probe_at_once(*shard, batch))).await {
        follows |= was_replayed(reply?.doc());
    }
    if !follows {
        return Ok(());
    }
    let cause =
        format!("a failover undid part of the first attempt at this write, and statement {failed} now fails");
    Err(Error::new(
        Code::INCOMPLETE_HISTORY,
        format!("{cause}, though later ones have run; read the documents to see which"),
    ))
}

/// Whether a write concern is valid and makes a write wait. mongod refuses a malformed one before it writes,
/// so that must be sent with the first run.
fn is_slow_and_sound(concern: Doc) -> bool {
    let is_sound = concern.iter().enumerate().all(|(at, field)| {
        let is_first = concern.iter().take(at).all(|earlier| earlier.name != field.name);
        is_first
            && match field.name {
                b"w" => {
                    field.value.as_str() == Some("majority") || matches!(field.value.as_int(), Some(1..=50))
                }
                b"j" => field.value.kind == kind::BOOL,
                b"wtimeout" => field.value.as_int().is_some_and(|ms| (0..=i32::MAX.into()).contains(&ms)),
                _ => false,
            }
    });
    is_sound && (concern.int("w") != Some(1) || concern.flag("j"))
}
