//! Lets an ordered insert wait for its write concern once on each shard, not once for each run of documents.
//!
//! The runs go in order with `w: 1`, so an error still stops all that follows it. Then a write that
//! changes nothing waits on each shard for the client's concern, which covers every earlier write of
//! the same term. If the term has changed, a run may have been rolled back: the command then fails as
//! retryable, and the retry stores what is missing.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::Batch;
use super::sender::Sender;
use super::tally::Tally;
use crate::cluster::session::{Caller, Purpose, was_replayed};
use crate::core::error::{Code, Error, Result, succeeded};
use crate::core::plan::{Route, WriteKind, WritePlan};
use crate::core::routing::{OWN_DATABASE, ShardId};
use crate::core::wire::{Doc, DocBuf, kind};

/// The concern is awaited after so many documents, which bounds how far a retry must look for a gap.
pub const WINDOW: usize = 1000;
/// With fewer runs than this, deferring gains nothing.
const RUNS_MIN: usize = 4;

/// The shards with writes that are yet to be confirmed, each with the election term of those writes.
#[derive(Default)]
pub struct Deferral(Mutex<BTreeMap<ShardId, Option<i64>>>);

impl Deferral {
    pub fn of(caller: &Caller, plan: &WritePlan) -> Option<Deferral> {
        let owners = plan.statements.iter().map(|statement| match statement.route {
            Route::Owner(shard) => Some(shard),
            _ => None,
        });
        let has_runs =
            || owners.clone().zip(owners.clone().skip(1)).filter(|(a, b)| a != b).count() + 1 >= RUNS_MIN;
        let applies = can_have_gap(caller, plan)
            && caller.command.write_concern.is_none_or(is_slow_and_sound)
            && has_runs();
        applies.then(Deferral::default)
    }

    /// Notes the term in the reply to a run, and fails if the shard's term has changed.
    pub fn note(&self, shard: ShardId, reply: Doc) -> Result<()> {
        let term = reply.doc("opTime").and_then(|time| time.int("t"));
        if *self.0.lock().entry(shard).or_insert(term) == term && term.is_some() {
            return Ok(());
        }
        let cause =
            "a shard changed its primary during this insert, and may have lost some of it; send it again";
        Err(Error::new(Code::HOST_UNREACHABLE, cause))
    }

    /// Waits for the client's concern on every shard that has had a run since the last call.
    pub async fn confirm(&self, caller: &Caller<'_>, tally: &mut Tally) -> Result<()> {
        let deletes = list![raw! { "q" => raw! { "_id" => false }, "limit" => 1 }];
        let concern = caller.command.write_concern;
        let wait = raw! { "delete" => "gate", "deletes" => deletes, "writeConcern" => concern, "$db" => OWN_DATABASE };
        let (caller, shards) = (caller.elevated(), Vec::from_iter(self.0.lock().keys().copied()));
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
        self.0.lock().clear();
        Ok(())
    }
}

/// Whether an attempt at this write may be deferred under some routing, and so leave a gap. The user needs
/// `remove`, since a gap is looked for with a delete that matches nothing.
pub fn can_have_gap(caller: &Caller, plan: &WritePlan) -> bool {
    plan.kind == WriteKind::Insert
        && plan.is_ordered
        && caller.command.is_retryable_write()
        && caller
            .user
            .is_none_or(|user| user.privileges.load().allow_on("remove", plan.collection.namespace()))
}

/// Fails if an earlier attempt stored a document after the one that has now failed. That takes a
/// roll-back of the failed one, and another client's write in its place before the retry.
pub async fn check_nothing_follows(sender: &Sender<'_>, failed: usize, replayed: &[bool]) -> Result<()> {
    let statements = sender.plan.statements.iter().enumerate();
    let probe: DocBuf = sender.never_matching(Doc::EMPTY);
    let mut probes: BTreeMap<ShardId, Batch> = BTreeMap::new();
    for (index, statement) in statements.skip(failed + 1) {
        // Later windows follow a gap only if its concern was missed. Within a window, a roll-back spares a
        // shard's first document if it spares any, so that one tells for them all.
        let is_in_window = |(last, _): &(usize, _)| last / WINDOW == index / WINDOW;
        if let Route::Owner(shard) = statement.route
            && (index / WINDOW == failed / WINDOW
                || !probes.get(&shard).and_then(|own| own.last()).is_some_and(is_in_window))
        {
            probes.entry(shard).or_default().push((index, probe.doc()));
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
        format!("a failover undid part of the first attempt at this insert, and document {failed} now fails");
    Err(Error::new(
        Code::INCOMPLETE_HISTORY,
        format!("{cause}, though later ones are stored; read the documents to see which are there"),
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
