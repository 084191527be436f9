//! The checks that only the accounts need: balances, audits, and the records of commits.

use std::collections::{BTreeMap, HashMap};

use super::super::history::{Answer, Read, ReadKind, SECOND, Span, Time, Version, Write, seconds};
use super::{Checker, Violation, describe};

/// The longest that all auditors of one kind may go without a result while nothing is broken.
const AUDIT_GAP_MAX: Time = 30 * SECOND;

/// A write to accounts, with each account that has it in the end, and its index in that account's list.
struct Entry<'h> {
    write: &'h Write,
    places: Vec<(i64, usize)>,
}

impl<'h> Checker<'h> {
    pub(super) fn check_accounts(&mut self) {
        let (history, entries) = (self.history, self.check_balances());
        for read in &history.reads {
            if let Answer::Accounts(seen, total) = &read.answer {
                self.check_audit(read, seen, *total, &entries);
            }
        }
        self.check_audits_finish();
        for ledger in history.ledgers.iter().filter(|ledger| !ledger.pending().is_empty()) {
            self.report(Violation::UndrainedLedger, format!("{} keeps {:?}", ledger.shard, ledger.pending()));
        }
    }

    /// Gives the writes that make up the balances.
    fn check_balances(&mut self) -> Vec<Entry<'h>> {
        let mut entries = BTreeMap::new();
        for stored in self.history.stored.iter().filter(|stored| stored.shard == stored.owner) {
            let (account, mut balance) = (stored.version.0, 0);
            for (index, id) in stored.writes.iter().enumerate() {
                let Some(&write) = self.writes.get(id) else { continue };
                if let Some((_, credit)) =
                    write.documents.iter().zip(&write.credits).find(|(own, _)| **own == account)
                {
                    balance += credit;
                    entries
                        .entry(id)
                        .or_insert(Entry { write, places: Vec::new() })
                        .places
                        .push((account, index));
                }
            }
            if balance != stored.balance {
                self.report(
                    Violation::WrongBalance,
                    format!("the balance should be {balance} in {stored:?}"),
                );
            }
        }
        entries.into_values().collect()
    }

    /// An audit sees one moment: each transfer wholly or not at all, and no write without those that the same
    /// driver had finished before it. Only a driver carries the cluster's time from one proxy to another.
    fn check_audit(&mut self, read: &Read, seen: &[Version], total: i64, entries: &[Entry]) {
        let counts: HashMap<_, _> = seen.iter().map(|&Version(id, count, _)| (id, count)).collect();
        let is_seen =
            |(account, index): &&(i64, usize)| counts.get(account).is_some_and(|count| count > index);
        let (mut deposited, mut last_seen, mut missed) = (0, HashMap::new(), Vec::new());
        for Entry { write, places } in entries {
            match places.iter().filter(is_seen).count() {
                0 => missed.push(*write),
                parts if parts == places.len() => {
                    deposited += write.credits.iter().sum::<i64>();
                    let last = last_seen.entry(write.via).or_insert(0);
                    *last = write.span.start.max(*last);
                }
                _ => self.report(Violation::TornRead, format!("{} saw a part of {write:?}", describe(read))),
            }
        }
        let is_skipped = |write: &&Write| {
            write.acknowledged_at().zip(last_seen.get(&write.via)).is_some_and(|(end, start)| end < *start)
        };
        if let Some(write) = missed.into_iter().find(is_skipped) {
            self.report(
                Violation::TornRead,
                format!("{} saw a later write, but not {write:?}", describe(read)),
            );
        }
        if total != deposited {
            self.report(Violation::WrongTotal, format!("{} gave {total}, not {deposited}", describe(read)));
        }
    }

    fn check_audits_finish(&mut self) {
        let mut auditors: BTreeMap<_, Vec<&Read>> = BTreeMap::new();
        for read in self.history.reads.iter().filter(|read| matches!(read.kind, ReadKind::Audit(_))) {
            auditors.entry(read.kind).or_default().push(read);
        }
        for (kind, audits) in auditors {
            let results = audits.iter().filter(|audit| audit.answer.versions().is_some());
            let mut times = Vec::from_iter(results.map(|audit| audit.span.end));
            times.extend(audits.iter().map(|audit| audit.span.start).min());
            times.extend(audits.iter().map(|audit| audit.span.end).max());
            times.sort_unstable();
            for pair in times.windows(2) {
                let gap = self.time_without_faults(Span { start: pair[0], end: pair[1] });
                self.findings.audit_gap = self.findings.audit_gap.max(gap);
                if gap > AUDIT_GAP_MAX {
                    let (from, until) = (seconds(pair[0]), seconds(pair[1]));
                    self.report(
                        Violation::StarvedReader,
                        format!("no {kind:?} finished from {from} s to {until} s"),
                    );
                }
            }
        }
    }

    fn time_without_faults(&self, span: Span) -> Time {
        let mut faults = Vec::from_iter(self.history.faults.iter().map(|fault| fault.span));
        faults.sort_unstable_by_key(|fault| fault.start);
        let (mut calm, mut since) = (0, span.start);
        for fault in faults.into_iter().filter(|fault| fault.overlaps(span)) {
            calm += fault.start.saturating_sub(since);
            since = since.max(fault.end);
        }
        calm + span.end.saturating_sub(since)
    }
}
