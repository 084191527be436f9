mod accounts;

use std::ops::Range;

use super::super::history::{Fault, ReadKind};
use super::Violation::*;
use super::*;

const LOAD: i64 = 100;

fn unknown() -> Outcome {
    Outcome::Unknown("the connection broke".into())
}

fn span(start: Time) -> Span {
    Span { start, end: start + 5 }
}

impl History {
    /// Documents 0 and 1, loaded from time 0 to 5. Each later operation takes 5 too.
    fn loaded() -> Self {
        Self::default().write(LOAD, WriteKind::Load, 0, 0..2, Outcome::Acknowledged(2))
    }

    /// As [`History::loaded`], and document 0 has had the write 1, from time 10 to 15.
    fn incremented(outcome: Outcome) -> Self {
        Self::loaded().write(1, WriteKind::IncrementByKey, 10, 0..1, outcome).ending([&[1], &[]])
    }

    fn write(
        mut self,
        id: i64,
        kind: WriteKind,
        start: Time,
        documents: Range<i64>,
        outcome: Outcome,
    ) -> Self {
        let (span, documents) = (span(start), documents.collect());
        self.writes.push(Write { id, kind, via: Some(0), span, documents, credits: vec![], outcome });
        self
    }

    /// The writes that each document has at the end, after the load.
    fn ending(mut self, lists: [&[i64]; 2]) -> Self {
        self.stored.clear();
        (0..)
            .zip(lists)
            .fold(self, |history, (id, list)| history.stored(id, &[&[LOAD], list].concat(), "rs0"))
    }

    fn stored(mut self, id: i64, writes: &[i64], shard: &str) -> Self {
        let version = Version(id, writes.len(), writes.iter().sum());
        self.stored.push(Stored {
            version,
            writes: writes.to_vec(),
            balance: 0,
            shard: shard.into(),
            owner: "rs0".into(),
        });
        self
    }

    fn read(mut self, level: Level, start: Time, answer: Answer) -> Self {
        let kind = ReadKind::Scan;
        self.reads.push(Read { kind, level, via: None, span: span(start), documents: 0..10, answer });
        self
    }

    /// A scan that sees these writes in document 0, and document 1 as it was loaded.
    fn scan(self, level: Level, start: Time, writes: &[i64]) -> Self {
        let first = Version(0, writes.len() + 1, LOAD + writes.iter().sum::<i64>());
        self.read(level, start, Answer::Documents(vec![first, Version(1, 1, LOAD)]))
    }

    fn fault(mut self, kind: FaultKind, target: usize, start: Time) -> Self {
        self.faults.push(Fault { kind, target, span: span(start) });
        self
    }

    #[track_caller]
    fn shows(self, expected: &[Violation]) -> Findings {
        let findings = check(&self);
        let found: Vec<_> = findings.violations.iter().map(|(violation, _)| *violation).collect();
        assert_eq!(found, expected, "{findings:?}");
        findings
    }
}

#[test]
fn an_acknowledged_write_counts_exactly_once() {
    let history = || History::incremented(Outcome::Acknowledged(1));
    history().shows(&[]);
    history().ending([&[], &[]]).shows(&[Lost]);
    history().ending([&[1, 1], &[]]).shows(&[Doubled]);
    history().ending([&[1], &[1]]).shows(&[Damaged]);
    history().write(2, WriteKind::Insert, 20, 5..6, Outcome::Acknowledged(1)).shows(&[Lost]);
    History::incremented(Outcome::Acknowledged(0)).shows(&[WrongReply]);
}

#[test]
fn an_unknown_write_counts_at_most_once_and_a_failed_one_never() {
    History::incremented(unknown()).shows(&[]);
    History::incremented(unknown()).ending([&[], &[]]).shows(&[]);
    History::incremented(unknown())
        .ending([&[1, 1], &[]])
        .fault(FaultKind::PauseProxy, 0, 12)
        .shows(&[Doubled]);
    History::incremented(Outcome::Failed("refused".into())).shows(&[FailedButApplied]);
}

#[test]
fn a_transaction_is_whole_and_an_unknown_update_many_need_not_be() {
    let half = |kind| History::loaded().write(1, kind, 10, 0..2, unknown()).ending([&[1], &[]]);
    half(WriteKind::Transaction).shows(&[HalfATransaction]);
    half(WriteKind::UpdateMany).shows(&[]);
}

#[test]
fn only_a_silenced_proxys_unacknowledged_update_many_may_come_twice() {
    let twice = |outcome| {
        History::loaded().write(1, WriteKind::UpdateMany, 10, 0..2, outcome).ending([&[1, 1], &[1]])
    };
    let excused = twice(unknown()).fault(FaultKind::PauseProxy, 0, 12).shows(&[]);
    assert_eq!(excused.late_updates.len(), 1);
    twice(Outcome::Acknowledged(2)).fault(FaultKind::PauseProxy, 0, 12).shows(&[Doubled]);
    twice(unknown()).fault(FaultKind::PauseProxy, 1, 12).shows(&[Doubled]);
    twice(unknown()).fault(FaultKind::PauseProxy, 0, 50).shows(&[Doubled]);
    twice(unknown()).fault(FaultKind::StepDown, 0, 12).shows(&[Doubled]);
}

#[test]
fn writes_keep_their_order_unless_they_overlap() {
    let swapped = |start| {
        let first = History::incremented(Outcome::Acknowledged(1));
        first.write(2, WriteKind::IncrementById, start, 0..1, Outcome::Acknowledged(1)).ending([&[2, 1], &[]])
    };
    swapped(12).shows(&[]);
    swapped(20).shows(&[OutOfOrder]);
}

#[test]
fn each_document_ends_whole_and_only_on_its_owner() {
    History::incremented(unknown()).stored(1, &[LOAD], "rs1").shows(&[LeftBehind]);
    History::incremented(unknown()).stored(1, &[LOAD], "rs0").shows(&[Doubled, Doubled]);
    let mut history = History::incremented(unknown());
    history.stored[0].version.1 += 1;
    history.shows(&[Damaged]);
}

#[test]
fn a_read_sees_what_was_acknowledged_before_it() {
    let history = || History::incremented(Outcome::Acknowledged(1));
    history().scan(Level::Local, 12, &[]).scan(Level::Local, 12, &[1]).shows(&[]);
    history().scan(Level::Local, 20, &[]).shows(&[StaleRead]);
    history().scan(Level::Causal, 20, &[]).shows(&[StaleRead]);
    history().scan(Level::Lagging, 20, &[]).shows(&[]);
}

#[test]
fn a_read_sees_what_a_majority_read_saw_before_it() {
    let history = || History::incremented(unknown());
    history().scan(Level::Causal, 30, &[]).shows(&[]);
    history().scan(Level::Lagging, 20, &[1]).scan(Level::Causal, 30, &[]).shows(&[StaleRead]);
}

#[test]
fn a_read_sees_no_version_that_never_was_or_is_yet_to_come() {
    History::incremented(unknown()).scan(Level::Local, 20, &[2]).shows(&[ImpossibleRead]);
    History::incremented(unknown()).scan(Level::Local, 20, &[1, 1]).shows(&[ImpossibleRead]);
    History::incremented(unknown()).scan(Level::Local, 2, &[1]).shows(&[ImpossibleRead]);
}

#[test]
fn only_a_local_read_at_a_failover_may_see_a_write_that_is_rolled_back() {
    let undone = || History::incremented(unknown()).ending([&[], &[]]);
    let failover = || undone().fault(FaultKind::KillPrimary, 0, 14);
    assert_eq!(failover().scan(Level::Local, 12, &[1]).shows(&[]).rolled_back_reads, 1);
    failover().scan(Level::Causal, 12, &[1]).shows(&[ImpossibleRead]);
    failover().scan(Level::Local, 30, &[1]).shows(&[ImpossibleRead]);
    undone().fault(FaultKind::KillProxy, 0, 14).scan(Level::Local, 12, &[1]).shows(&[ImpossibleRead]);
}

#[test]
fn a_scan_meets_each_document_once_even_on_a_secondary() {
    let meeting = |ids: &[i64]| {
        let seen = ids.iter().map(|id| Version(*id, 1, LOAD)).collect();
        History::loaded().ending([&[], &[]]).read(Level::Lagging, 20, Answer::Documents(seen))
    };
    meeting(&[1, 0]).shows(&[]);
    meeting(&[0, 1, 1]).shows(&[MetTwice]);
    meeting(&[0]).shows(&[StaleRead]);
    meeting(&[0, 1, 7]).shows(&[ImpossibleRead]);
}

#[test]
fn a_count_may_only_differ_by_the_inserts_under_way() {
    for (start, right) in [(12, 2..=2), (22, 2..=3), (30, 3..=3)] {
        for count in 1..=4 {
            History::incremented(unknown())
                .write(2, WriteKind::Insert, 20, 5..6, Outcome::Acknowledged(1))
                .stored(5, &[2], "rs0")
                .read(Level::Local, start, Answer::Count(count))
                .shows(if right.contains(&count) { &[] } else { &[WrongCount] });
        }
    }
}
