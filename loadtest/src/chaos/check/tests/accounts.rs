use super::*;
use crate::chaos::history::{Auditor, Ledger, SECOND};

const TRANSFER: i64 = 1;
const DEPOSIT: i64 = 2;
const OUTBOX: i64 = 2;

impl History {
    /// From time 10 to 15, account 0 pays 7 to account 1. Nothing is stored yet.
    fn transferred(outcome: Outcome) -> Self {
        Self::loaded().write(TRANSFER, WriteKind::Transfer, 10, 0..3, outcome).crediting(&[-7, 7])
    }

    /// The transfer is whole, and a deposit of 5 into account 1 follows from time 20 to 25.
    fn banked() -> Self {
        Self::transferred(Outcome::Acknowledged(3))
            .write(DEPOSIT, WriteKind::Deposit, 20, 1..2, Outcome::Acknowledged(1))
            .crediting(&[5])
            .closing([&[TRANSFER], &[TRANSFER, DEPOSIT]], [-7, 12])
            .logged()
    }

    fn crediting(mut self, credits: &[i64]) -> Self {
        self.writes.last_mut().unwrap().credits = credits.to_vec();
        self
    }

    fn closing(self, lists: [&[i64]; 2], balances: [i64; 2]) -> Self {
        let mut history = self.ending(lists);
        history.stored.iter_mut().zip(balances).for_each(|(stored, balance)| stored.balance = balance);
        history
    }

    fn logged(self) -> Self {
        self.stored(OUTBOX, &[TRANSFER], "rs0")
    }

    fn audited(mut self, span: Span, answer: Answer) -> Self {
        let kind = ReadKind::Audit(Auditor::SnapshotSession);
        self.reads.push(Read { kind, level: Level::Causal, via: None, span, documents: 0..2, answer });
        self
    }

    /// An audit that sees these writes after the load. It lasts until all writes have ended.
    fn audit(self, start: Time, lists: [&[i64]; 2], total: i64) -> Self {
        let version =
            |(id, list): (i64, &[i64])| Version(id, list.len() + 1, LOAD + list.iter().sum::<i64>());
        let seen = (0..).zip(lists).map(version).collect();
        self.audited(Span { start, end: start + 50 }, Answer::Accounts(seen, total))
    }
}

#[test]
fn a_transfer_reaches_all_its_accounts_and_the_outbox_once_or_none_of_them() {
    let whole = |outcome| History::transferred(outcome).closing([&[TRANSFER], &[TRANSFER]], [-7, 7]);
    let absent = |outcome| History::transferred(outcome).closing([&[], &[]], [0, 0]);
    whole(unknown()).logged().shows(&[]);
    absent(unknown()).shows(&[]);
    absent(Outcome::Acknowledged(3)).shows(&[Lost]);
    whole(Outcome::Failed("aborted".into())).logged().shows(&[FailedButApplied]);
    whole(unknown()).shows(&[HalfATransaction]);
    absent(unknown()).logged().shows(&[HalfATransaction]);
    absent(unknown()).closing([&[TRANSFER], &[]], [-7, 0]).logged().shows(&[HalfATransaction]);
    absent(unknown()).closing([&[TRANSFER], &[TRANSFER, TRANSFER]], [-7, 14]).logged().shows(&[Doubled]);
}

#[test]
fn a_plain_write_outlives_a_transfer_and_each_balance_is_the_sum_of_its_writes() {
    History::banked().shows(&[]);
    History::banked().closing([&[TRANSFER], &[TRANSFER]], [-7, 7]).logged().shows(&[Lost]);
    History::banked().closing([&[TRANSFER], &[TRANSFER, DEPOSIT]], [-7, 7]).logged().shows(&[WrongBalance]);
}

#[test]
fn an_audit_sees_whole_transfers_and_sums_to_the_deposits_that_it_sees() {
    History::banked().audit(8, [&[], &[]], 0).shows(&[]);
    History::banked().audit(8, [&[TRANSFER], &[TRANSFER]], 0).shows(&[]);
    History::banked().audit(8, [&[TRANSFER], &[TRANSFER, DEPOSIT]], 5).shows(&[]);
    History::banked().audit(8, [&[TRANSFER], &[]], -7).shows(&[TornRead, WrongTotal]);
    History::banked().audit(8, [&[TRANSFER], &[TRANSFER]], 5).shows(&[WrongTotal]);
    History::banked().audit(30, [&[TRANSFER], &[TRANSFER]], 0).shows(&[StaleRead]);
}

#[test]
fn an_audit_sees_no_write_without_the_earlier_ones_of_its_driver() {
    let skipping = |start, via| {
        let mut history = History::loaded()
            .write(1, WriteKind::Deposit, 10, 0..1, Outcome::Acknowledged(1))
            .crediting(&[3])
            .write(2, WriteKind::Deposit, start, 1..2, Outcome::Acknowledged(1))
            .crediting(&[5]);
        history.writes[2].via = Some(via);
        history.closing([&[1], &[2]], [3, 5]).audit(8, [&[], &[2]], 5)
    };
    skipping(20, 0).shows(&[TornRead]);
    skipping(12, 0).shows(&[]);
    skipping(20, 1).shows(&[]);
}

#[test]
fn audits_finish_unless_something_is_broken() {
    let failing_at = |second| {
        let history = History::banked().audit(8, [&[], &[]], 0);
        history.audited(span(second * SECOND), Answer::Error("aborted".into()))
    };
    failing_at(20).shows(&[]);
    failing_at(60).shows(&[StarvedReader]);
    failing_at(20).audit(60 * SECOND, [&[TRANSFER], &[TRANSFER, DEPOSIT]], 5).shows(&[StarvedReader]);
    for (until, expected) in [(50, &[][..]), (30, &[StarvedReader])] {
        let (mut history, span) = (failing_at(60), Span { start: 10 * SECOND, end: until * SECOND });
        history.faults.extend([0, 1].map(|target| Fault { kind: FaultKind::KillPrimary, target, span }));
        history.shows(expected);
    }
}

#[test]
fn a_ledger_keeps_only_its_switch_and_its_overwrites() {
    let keeping = |record: &str| {
        let ledger = Ledger { shard: "rs0".into(), records: vec!["switch".into(), record.into()] };
        History { ledgers: vec![ledger], ..History::banked() }
    };
    keeping("a.overwrite").shows(&[]);
    for record in ["a", "a.marker", "a.decision"] {
        keeping(record).shows(&[UndrainedLedger]);
    }
}
