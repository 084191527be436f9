//! Walks the mover through scripted outcomes, on a catalog in memory.

use bson::Uuid;
use bson::oid::ObjectId;

use super::super::super::copy::work::Conclusion;
use super::*;
use crate::core::routing::Namespace;
use crate::core::routing::fixture::{MemoryCatalog, json};
use crate::core::routing::records::{Bounds, CollectionRecord};
use crate::core::task::MoveSpec;
use crate::core::wire::{Timestamp, ValueBuf};

const TIME: Timestamp = Timestamp { time: 9, increment: 9 };

/// Moves the keys under 100 from rs0 to rs1.
struct Rig {
    catalog: MemoryCatalog,
    order: Move,
    verifies: bool,
    has_checkpoint: bool,
    /// The names of the actions so far, less pauses and hooks.
    trace: Vec<&'static str>,
}

/// What the script wants instead of plain success.
enum Twist {
    Outcome(Result<Outcome>),
    /// The critical section's limit passes during this action.
    Overrun,
    Crash,
    /// The move is cancelled during this action.
    Cancel,
}

impl Rig {
    fn new() -> Self {
        let mut catalog = MemoryCatalog::new();
        catalog.shard("db.c", r#"{"k": 1}"#, &[r#"{"k": 100}"#], |_| {});
        let namespace = Namespace::new("db", "c");
        let bounds = Bounds { min: json(r#"{"k": {"$minKey": 1}}"#), max: json(r#"{"k": 100}"#) };
        let spec = MoveSpec::new(catalog.table.sharded(&namespace).unwrap().record.uuid, bounds, ShardId(1));
        Rig {
            catalog,
            order: Move { job: ObjectId::new(), namespace, spec, is_part: false },
            verifies: false,
            has_checkpoint: false,
            trace: Vec::new(),
        }
    }

    /// Runs a new mover. `script` sees each action, with how many of its name came before.
    fn run(&mut self, mut script: impl FnMut(&Action, usize) -> Option<Twist>) {
        let mut now = Moment::default();
        let mut mover = Mover::new(self.order.clone(), Duration::from_millis(500), self.verifies, now);
        let mut outcome = Ok(Outcome::Done);
        while let Some(action) = mover.next(outcome, &self.catalog.table, now) {
            assert!(self.trace.len() < 10_000, "the mover never ends");
            now = now + Duration::from_millis(100);
            let twist = script(&action, self.trace.iter().filter(|&&name| name == action.name()).count());
            self.trace.extend(Some(action.name()).filter(|&name| name != "pause" && name != "hook"));
            outcome = match twist {
                Some(Twist::Crash) => return,
                Some(Twist::Outcome(outcome)) => outcome,
                Some(Twist::Overrun) => {
                    assert!(mover.release_at(&action).is_some());
                    self.catalog.commit(|change| change.release(self.order.job));
                    self.succeed(action)
                }
                Some(Twist::Cancel) => {
                    mover.cancel();
                    self.succeed(action)
                }
                None => self.succeed(action),
            };
        }
    }

    fn succeed(&mut self, action: Action) -> Result<Outcome> {
        match action {
            Action::Commit(step) => self.catalog.commit(|change| self.order.apply(step, change).unwrap()),
            // The range deletion has removed the orphans.
            Action::AwaitRouting(_) => {
                let record = CollectionRecord { orphaned: Vec::new(), ..self.record().clone() };
                self.catalog.commit(|change| change.put_collection(record));
            }
            Action::Prepare { .. } => {
                let recipients = self.order.spec.recipients();
                return Ok(Outcome::Prepared(recipients.iter().map(|to| (to, Uuid::new(), TIME)).collect()));
            }
            Action::Begin { resumes: true, .. } if !self.has_checkpoint => {
                return Err(Error::new(Code::HISTORY_LOST, "no checkpoint"));
            }
            Action::Transfer(Work::Save) => self.has_checkpoint = true,
            Action::Transfer(Work::Verify | Work::Recheck(_)) => return Ok(Outcome::Differing(Vec::new())),
            Action::Transfer(Work::Copy) => return Ok(copied(true, true)),
            Action::Transfer(Work::ReadChanges) => return Ok(changed(0..0)),
            Action::Transfer(Work::Conclude) => {
                return Ok(Outcome::Concluded(Conclusion {
                    documents: self
                        .order
                        .incoming(&self.catalog.table)
                        .iter()
                        .map(|own| (own.record.id, 3))
                        .collect(),
                    min_cluster_times: self.order.spec.recipients().iter().map(|to| (to, TIME)).collect(),
                    marked: TIME,
                    sessions: Vec::new(),
                }));
            }
            _ => {}
        }
        Ok(Outcome::Done)
    }

    fn record(&self) -> &CollectionRecord {
        &self.catalog.table.sharded(&self.order.namespace).unwrap().record
    }

    fn after(&self, name: &str) -> String {
        self.trace.iter().skip_while(|&&done| done != name).copied().collect::<Vec<_>>().join(", ")
    }

    /// Asserts that the job has ended with this code, and left one orphan range on the shard that doesn't own
    /// it.
    fn assert_ended(&self, code: Option<i64>) {
        let (owner, other) = if code.is_none() { (1, 0) } else { (0, 1) };
        assert_eq!(
            self.catalog.replies.iter().map(|reply| reply.doc().int("code")).collect::<Vec<_>>(),
            [code]
        );
        assert_eq!(self.order.donor(&self.catalog.table).unwrap(), ShardId(owner));
        assert!(self.catalog.table.critical_sections.is_empty() && self.record().may_have_orphans);
        let orphaned: Vec<_> =
            self.record().orphaned.iter().map(|orphaned| (orphaned.shard, orphaned.job)).collect();
        assert_eq!(orphaned, [(ShardId(other), None)]);
    }
}

fn changed(ids: std::ops::Range<i32>) -> Outcome {
    Outcome::Changed { dirty: ids.map(ValueBuf::new).collect(), has_marker: true }
}

fn copied(is_last: bool, may_pause: bool) -> Outcome {
    Outcome::Copied { dirty: Vec::new(), is_last, may_pause, logged: 0 }
}

fn lost_connection() -> Option<Twist> {
    Some(Twist::Outcome(Err(Error::new(Code::HOST_UNREACHABLE, "gone"))))
}

#[test]
fn a_quiet_move_takes_each_step_once() {
    let mut rig = Rig::new();
    rig.run(|_, _| None);
    assert_eq!(
        rig.after("prepare"),
        "prepare, announce, barrier, begin, copy, mark, read changes, hold, barrier, mark, read changes, conclude, commit"
    );
    rig.assert_ended(None);
    assert_eq!(
        (rig.record().shard_copies[1].min_cluster_time, rig.record().orphaned[0].documents),
        (Some(TIME), 3)
    );
}

#[test]
fn changes_up_to_the_marker_are_copied_before_the_commit() {
    let mut rig = Rig::new();
    let mut synced = Vec::new();
    rig.run(|action, before| match (action, before) {
        (Action::Transfer(Work::ReadChanges), 1) => {
            Some(Twist::Outcome(Ok(Outcome::Changed { dirty: vec![ValueBuf::new(1)], has_marker: false })))
        }
        (Action::Transfer(Work::ReadChanges), 2) => Some(Twist::Outcome(Ok(changed(1..3)))),
        (Action::Transfer(Work::Sync(ids)), _) => {
            synced.extend(ids.clone());
            None
        }
        _ => None,
    });
    assert_eq!(rig.after("hold"), "hold, barrier, mark, read changes, read changes, sync, conclude, commit");
    assert_eq!(synced, [ValueBuf::new(1), ValueBuf::new(2)]);
}

#[test]
fn a_commit_follows_a_barrier_and_a_marker_under_one_unbroken_hold() {
    for late in [("barrier", 1), ("mark", 1), ("read changes", 1), ("conclude", 0)] {
        let mut rig = Rig::new();
        rig.run(|action, before| ((action.name(), before) == late).then_some(Twist::Overrun));
        let critical_sections: Vec<_> = rig.trace.split(|&name| name == "hold").collect();
        assert_eq!(critical_sections.len(), 3, "{late:?}");
        assert!(
            critical_sections[2].ends_with(&["barrier", "mark", "read changes", "conclude", "commit"]),
            "{late:?}"
        );
        rig.assert_ended(None);
    }
}

#[test]
fn holds_that_always_overrun_end_the_move() {
    let mut rig = Rig::new();
    rig.run(|action, before| (action.name() == "barrier" && before > 0).then_some(Twist::Overrun));
    rig.assert_ended(Some(96));
}

#[test]
fn after_a_hold_that_clients_used_up_they_get_time_before_the_next() {
    let mut rig = Rig::new();
    rig.run(|action, before| match (action.name(), before) {
        ("barrier", 1) => Some(Twist::Overrun),
        ("read changes", 1) => Some(Twist::Outcome(Ok(changed(0..10)))),
        _ => None,
    });
    assert_eq!(
        rig.after("hold"),
        "hold, barrier, mark, read changes, sync, mark, read changes, hold, barrier, mark, read changes, conclude, commit"
    );
}

#[test]
fn a_backlog_that_stops_shrinking_is_worked_off_under_holds() {
    let mut rig = Rig::new();
    rig.run(|action, before| match action.name() {
        "read changes" if before < 3 => Some(Twist::Outcome(Ok(changed(0..1500)))),
        "sync" if before == 4 => Some(Twist::Overrun),
        _ => None,
    });
    assert_eq!(
        rig.after("mark"),
        "mark, read changes, sync, sync, mark, read changes, sync, sync, \
         hold, barrier, mark, read changes, sync, hold, sync, barrier, mark, read changes, conclude, commit"
    );
    rig.assert_ended(None);
}

#[test]
fn a_collision_evicts_the_stale_copies_and_a_lasting_one_ends_the_move() {
    for (collisions, code) in [(1, None), (usize::MAX, Some(11000))] {
        let mut rig = Rig::new();
        rig.run(|action, before| match action.name() {
            "read changes" if before == 0 => Some(Twist::Outcome(Ok(changed(0..2)))),
            "sync" if before < collisions => {
                Some(Twist::Outcome(Ok(Outcome::Collided(Error::internal("dup key")))))
            }
            _ => None,
        });
        assert!(rig.after("sync").starts_with("sync, mark, read changes, evict, sync"));
        rig.assert_ended(code);
    }
}

#[test]
fn a_lost_connection_starts_the_copy_again_but_not_for_ever() {
    let mut rig = Rig::new();
    rig.run(|action, before| lost_connection().filter(|_| (action.name(), before) == ("conclude", 0)));
    assert!(
        rig.after("conclude")
            .starts_with("conclude, resume, begin, roll back, await delete, prepare, announce")
    );
    rig.assert_ended(None);

    let mut rig = Rig::new();
    rig.run(|action, _| lost_connection().filter(|_| action.name() == "copy"));
    rig.assert_ended(Some(6));
}

#[test]
fn after_a_crash_at_any_step_the_next_leader_finishes_under_a_higher_token() {
    for crash_at in 0..15 {
        let (mut rig, mut steps, mut tokens) = (Rig::new(), 0.., Vec::new());
        let mut script = |action: &Action, _| {
            if let Action::Begin { token, resumes, .. } = action {
                tokens.push((*token, *resumes));
            }
            (steps.next() == Some(crash_at)).then_some(Twist::Crash)
        };
        rig.run(&mut script);
        assert!(rig.catalog.replies.is_empty(), "step {crash_at} is past the end");
        rig.run(&mut script);
        rig.assert_ended(None);
        // A roll-back seals the old token by adding one.
        assert!(tokens.windows(2).all(|pair| pair[0].0 + i64::from(!pair[1].1) < pair[1].0));
    }
}

#[test]
fn a_waiting_move_makes_way_and_stays_in_the_queue() {
    let mut rig = Rig::new();
    rig.run(|action, _| {
        matches!(action, Action::PassOrMakeWay(_)).then(|| Twist::Outcome(Ok(Outcome::Interrupted)))
    });
    assert_eq!(rig.after("barrier"), "barrier, roll back");
    assert!(rig.catalog.replies.is_empty() && rig.order.incoming(&rig.catalog.table).is_empty());
}

#[test]
fn a_difference_ends_the_move_unless_the_document_has_changed() {
    let differing = |ids: std::ops::Range<i32>| {
        Some(Twist::Outcome(Ok(Outcome::Differing(ids.map(ValueBuf::new).collect()))))
    };
    for (changes, code) in [(0..2, None), (0..1, Some(96))] {
        let mut rig = Rig { verifies: true, ..Rig::new() };
        rig.run(|action, before| match (action.name(), before) {
            ("verify", _) => differing(0..3),
            ("recheck", _) => differing(0..2),
            ("read changes", 2) => Some(Twist::Outcome(Ok(changed(changes.clone())))),
            _ => None,
        });
        assert!(
            rig.after("verify").starts_with("verify, mark, read changes, recheck, mark, read changes, sync")
        );
        rig.assert_ended(code);
        assert_eq!(
            rig.catalog.replies[0].doc().str("errmsg").map(|text| text.contains("in _id 1;")),
            code.map(|_| true)
        );
    }
}

#[test]
fn a_move_can_be_cancelled_until_its_commit() {
    for (step, code) in
        [("announce", Some(11601)), ("copy", Some(11601)), ("conclude", Some(11601)), ("commit", None)]
    {
        let mut rig = Rig::new();
        rig.run(|action, _| (action.name() == step).then_some(Twist::Cancel));
        rig.assert_ended(code);
    }
}

#[test]
fn a_hold_insists_only_after_several_have_waited_for_clients_in_vain() {
    let (mut rig, mut critical_sections) = (Rig::new(), Vec::new());
    rig.run(|action, before| {
        if let Action::Commit(MoveStep::EnterCriticalSection { insists }) = action {
            critical_sections.push(*insists);
        }
        (action.name() == "barrier" && (1..=3).contains(&before)).then_some(Twist::Overrun)
    });
    assert_eq!(critical_sections, [false, false, false, true]);
}

/// Each action takes 100 ms, so a round falls due after 20 batches.
#[test]
fn a_long_scan_and_a_long_verification_follow_the_changes_and_store_checkpoints() {
    let mut rig = Rig { verifies: true, ..Rig::new() };
    rig.run(|action, before| match action.name() {
        "copy" if before < 30 => Some(Twist::Outcome(Ok(copied(false, before >= 24)))),
        "verify" if before < 30 => Some(Twist::Outcome(Ok(Outcome::Done))),
        _ => None,
    });
    let saves = Vec::from_iter(rig.trace.split(|&name| name == "save"));
    let count = |part: &[&str], name| part.iter().filter(|&&own| own == name).count();
    assert_eq!((saves.len(), count(saves[0], "copy"), count(saves[1], "verify")), (3, 25, 20));
    assert!(saves[..2].iter().all(|part| part.ends_with(&["mark", "read changes"])));
    rig.assert_ended(None);
}

#[test]
fn a_flood_of_changes_is_copied_before_the_marker_is_reached() {
    let mut rig = Rig::new();
    rig.run(|action, before| {
        let dirty = (0..30_000).map(|id| ValueBuf::new(before as i32 * 30_000 + id)).collect::<Vec<_>>();
        (action.name() == "read changes" && before < 4)
            .then_some(Twist::Outcome(Ok(Outcome::Changed { dirty, has_marker: false })))
    });
    let between = rig.trace.split(|&name| name == "read changes").map(<[_]>::len);
    assert_eq!(Vec::from_iter(between.skip(1).take(4)), [0, 60, 0, 60]);
    rig.assert_ended(None);
}

#[test]
fn a_copy_that_gains_between_its_failures_goes_on_from_each_checkpoint() {
    let mut rig = Rig::new();
    rig.run(|action, before| match action.name() {
        "copy" if before < 250 && before % 25 == 24 => lost_connection(),
        "copy" if before < 250 => Some(Twist::Outcome(Ok(copied(false, true)))),
        _ => None,
    });
    let count = |name| rig.trace.iter().filter(|&&own| own == name).count();
    assert_eq!((count("resume"), count("announce"), count("roll back")), (10, 1, 0));
    rig.assert_ended(None);
}

#[test]
fn several_ranges_are_held_and_committed_together() {
    let mut rig = Rig::new();
    let cuts = [100, 200, 300, 400, 500, 600].map(|key| format!(r#"{{"k": {key}}}"#));
    rig.catalog.shard("db.d", r#"{"k": 1}"#, &cuts.each_ref().map(String::as_str), |_| {});
    rig.order.namespace = Namespace::new("db", "d");
    let owners = |rig: &Rig| {
        let collection = rig.catalog.table.sharded(&rig.order.namespace).unwrap();
        Vec::from_iter(collection.chunks.all().map(|chunk| chunk.shard.0))
    };
    assert_eq!(owners(&rig), [0, 1, 2, 0, 1, 2, 0]);
    let collection = rig.catalog.table.sharded(&rig.order.namespace).unwrap();
    let chunks = collection
        .chunks
        .all()
        .step_by(3)
        .zip([1, 2, 1])
        .map(|(chunk, to)| (chunk.range.clone(), ShardId(to)));
    rig.order.spec = MoveSpec::of_chunks(collection, chunks.collect()).unwrap();
    rig.run(|action, _| (action.name() == "commit").then_some(Twist::Crash));
    assert_eq!((rig.catalog.table.critical_sections.len(), owners(&rig)), (3, vec![0, 1, 2, 0, 1, 2, 0]));
    rig.run(|_, _| None);
    assert_eq!((rig.catalog.table.critical_sections.len(), owners(&rig)), (0, vec![1, 1, 2, 2, 1, 2, 1]));
    assert!(rig.record().orphaned.iter().map(|own| (own.shard.0, own.documents)).eq([(0, 3); 3]));
}

#[test]
fn a_copy_that_is_lost_after_each_checkpoint_does_not_begin_again_for_ever() {
    let mut rig = Rig::new();
    rig.run(|action, before| match action.name() {
        "copy" if before % 25 == 24 => {
            Some(Twist::Outcome(Err(Error::new(Code::HISTORY_LOST, "turned over"))))
        }
        "copy" => Some(Twist::Outcome(Ok(copied(false, true)))),
        _ => None,
    });
    assert_eq!(rig.trace.iter().filter(|&&name| name == "announce").count(), 4);
    rig.assert_ended(Some(286));
}

#[test]
fn writers_that_outrun_the_copy_end_the_move() {
    let (mut rig, mut left, mut backlog) = (Rig::new(), 0, 400);
    rig.run(|action, _| match action.name() {
        "copy" => Some(Twist::Outcome(Ok(copied(false, true)))),
        "mark" => {
            (left, backlog) = (backlog, backlog + 50);
            None
        }
        "read changes" => {
            left -= 1;
            Some(Twist::Outcome(Ok(Outcome::Changed { dirty: Vec::new(), has_marker: left == 0 })))
        }
        _ => None,
    });
    rig.assert_ended(Some(96));
}
