//! Holds a history against the promises.
//!
//! Each document ends with the list of the writes that it had, in order. So each of its versions is
//! known, and the times between which a read may meet it.

mod accounts;

use std::collections::{BTreeMap, HashMap, HashSet};

use super::SHARDS;
use super::history::{
    Answer, FaultKind, History, Level, Outcome, Read, Span, Stored, Time, Version, Write, WriteKind,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Violation {
    Lost,
    Doubled,
    FailedButApplied,
    HalfATransaction,
    WrongReply,
    OutOfOrder,
    Damaged,
    LeftBehind,
    StaleRead,
    ImpossibleRead,
    MetTwice,
    WrongCount,
    WrongBalance,
    WrongTotal,
    TornRead,
    StarvedReader,
    UndrainedLedger,
}

#[derive(Debug, Default)]
pub struct Findings {
    pub violations: Vec<(Violation, String)>,
    /// Never acknowledged `updateMany`s of a silenced proxy that reached a document on two shards.
    pub late_updates: HashSet<i64>,
    /// Local reads of a version that a failover took back, as on any replica set.
    pub rolled_back_reads: usize,
    /// The longest that an auditor went without a result, apart from the time of faults.
    pub audit_gap: Time,
}

/// A document's versions. The index is the number of writes, and version 0 is its absence.
struct Timeline {
    sums: Vec<i64>,
    /// When the last of the version's writes was sent.
    possible_from: Vec<Time>,
    /// When a client first knew of a later version.
    outdated_from: Vec<Time>,
}

struct Checker<'h> {
    history: &'h History,
    writes: HashMap<i64, &'h Write>,
    /// The writes that a failover may have rolled back, and when they may have been visible.
    shaky: Vec<(&'h Write, Span)>,
    timelines: BTreeMap<i64, Timeline>,
    /// Each document with each of its writes.
    applied: HashSet<(i64, i64)>,
    findings: Findings,
}

pub fn check(history: &History) -> Findings {
    let mut checker = Checker {
        history,
        writes: history.writes.iter().map(|write| (write.id, write)).collect(),
        shaky: shaky_writes(history),
        timelines: BTreeMap::new(),
        applied: HashSet::new(),
        findings: Findings::default(),
    };
    history.stored.iter().for_each(|stored| checker.add_document(stored));
    history.writes.iter().for_each(|write| checker.check_write(write));
    checker.learn_from_lasting_reads();
    let loads = history.writes.iter().filter(|write| write.kind == WriteKind::Load);
    let loaded = loads.map(|load| load.span.end + 1).max().unwrap_or(0);
    for read in &history.reads {
        let as_of = if read.level == Level::Lagging { loaded } else { read.span.start };
        match &read.answer {
            Answer::Documents(seen) | Answer::Accounts(seen, _) => checker.check_documents(read, seen, as_of),
            Answer::Count(count) => checker.check_count(read, *count, as_of),
            Answer::Error(_) => {}
        }
    }
    checker.check_accounts();
    checker.findings
}

fn shaky_writes(history: &History) -> Vec<(&Write, Span)> {
    let failovers = history.faults.iter();
    let mut shaky = Vec::new();
    for fault in failovers.filter(|fault| matches!(fault.kind, FaultKind::StepDown | FaultKind::KillPrimary))
    {
        for write in history.writes.iter().filter(|write| write.span.overlaps(fault.span)) {
            let end = write.acknowledged_at().unwrap_or(Time::MAX).min(fault.span.end);
            shaky.push((write, Span { start: write.span.start, end }));
        }
    }
    shaky
}

impl Checker<'_> {
    fn report(&mut self, violation: Violation, details: String) {
        self.findings.violations.push((violation, details));
    }

    fn add_document(&mut self, stored: &Stored) {
        let Stored { version: Version(id, count, sum), writes, shard, owner, .. } = stored;
        if shard != owner {
            return self.report(Violation::LeftBehind, format!("{shard} has document {id} of {owner}"));
        }
        if (*count, *sum) != (writes.len(), writes.iter().sum()) {
            self.report(Violation::Damaged, format!("the counters disagree with the list in {stored:?}"));
        }
        let (mut sums, mut possible_from, mut outdated_from) = (vec![0], vec![0], Vec::new());
        for (index, write_id) in writes.iter().enumerate() {
            let known = self.writes.get(write_id).copied().filter(|write| write.documents.contains(id));
            let (sent, acknowledged) =
                known.map_or((0, None), |write| (write.span.start, write.acknowledged_at()));
            match known {
                None => {
                    self.report(Violation::Damaged, format!("document {id} has the foreign write {write_id}"))
                }
                Some(write) if !self.applied.insert((*id, write.id)) => self.repeated(stored, write),
                Some(write) if acknowledged.is_some_and(|time| time < possible_from[index]) => {
                    self.report(
                        Violation::OutOfOrder,
                        format!("document {id} has a later write before {write:?}"),
                    );
                }
                Some(_) => {}
            }
            sums.push(sums[index] + write_id);
            possible_from.push(possible_from[index].max(sent));
            outdated_from.push(acknowledged.unwrap_or(Time::MAX));
        }
        outdated_from.push(Time::MAX);
        if self.timelines.insert(*id, Timeline { sums, possible_from, outdated_from }).is_some() {
            self.report(Violation::Doubled, format!("document {id} stands twice"));
        }
    }

    /// The one documented exception: the parts of an `updateMany` under a revoked lease may land at different
    /// times, each on its shard, while the document moves.
    fn repeated(&mut self, stored: &Stored, write: &Write) {
        let times = stored.writes.iter().filter(|id| **id == write.id).count();
        let was_silenced = self.history.faults.iter().any(|fault| {
            fault.kind.silences_a_proxy()
                && write.via.is_none_or(|proxy| proxy == fault.target)
                && fault.span.overlaps(write.span)
        });
        let is_late = write.kind == WriteKind::UpdateMany && matches!(write.outcome, Outcome::Unknown(_));
        if is_late && was_silenced && times <= SHARDS {
            self.findings.late_updates.insert(write.id);
        } else {
            self.report(
                Violation::Doubled,
                format!("document {} has {times} times {write:?}", stored.version.0),
            );
        }
    }

    fn check_write(&mut self, write: &Write) {
        let (with, without): (Vec<i64>, Vec<i64>) =
            write.documents.iter().partition(|id| self.applied.contains(&(**id, write.id)));
        match write.outcome {
            Outcome::Acknowledged(_) if !without.is_empty() => {
                self.report(Violation::Lost, format!("documents {without:?} lack {write:?}"));
            }
            Outcome::Acknowledged(changed) if changed != with.len() as u64 => {
                self.report(Violation::WrongReply, format!("{} documents have {write:?}", with.len()));
            }
            Outcome::Failed(_) if !with.is_empty() => {
                self.report(Violation::FailedButApplied, format!("documents {with:?} have {write:?}"));
            }
            _ if write.kind.is_transaction() && !with.is_empty() && !without.is_empty() => {
                self.report(Violation::HalfATransaction, format!("only documents {with:?} have {write:?}"));
            }
            _ => {}
        }
    }

    /// What a majority read has seen binds later reads, as an acknowledgement does.
    fn learn_from_lasting_reads(&mut self) {
        for read in self.history.reads.iter().filter(|read| read.level != Level::Local) {
            let Some(seen) = read.answer.versions() else { continue };
            for &Version(id, count, sum) in seen.iter().filter(|version| version.1 > 0) {
                if let Some(timeline) = self.timelines.get_mut(&id)
                    && timeline.sums.get(count) == Some(&sum)
                {
                    timeline.outdated_from[count - 1] = timeline.outdated_from[count - 1].min(read.span.end);
                }
            }
        }
        for Timeline { outdated_from, .. } in self.timelines.values_mut() {
            for version in (1..outdated_from.len()).rev() {
                outdated_from[version - 1] = outdated_from[version - 1].min(outdated_from[version]);
            }
        }
    }

    fn check_documents(&mut self, read: &Read, seen: &[Version], as_of: Time) {
        let mut counts = HashMap::new();
        for &Version(id, count, sum) in seen {
            if counts.insert(id, count).is_some() {
                self.report(Violation::MetTwice, format!("{} met document {id} twice", describe(read)));
            }
            let timeline = self.timelines.get(&id).filter(|_| read.documents.contains(&id));
            let from = timeline
                .filter(|line| line.sums.get(count) == Some(&sum))
                .map(|line| line.possible_from[count]);
            match from {
                Some(from) if from <= read.span.end => {}
                _ if self.shaky_during(read).any(|write| write.documents.contains(&id)) => {
                    self.findings.rolled_back_reads += 1;
                }
                _ => {
                    let details =
                        format!("{} saw document {id} with {count} writes of sum {sum}", describe(read));
                    self.report(Violation::ImpossibleRead, details);
                }
            }
        }
        for (id, timeline) in self.timelines.range(read.documents.clone()) {
            let count = counts.get(id).copied().unwrap_or(0);
            if let Some(outdated) = timeline.outdated_from.get(count).filter(|time| **time < as_of) {
                let details = format!(
                    "{} saw document {id} with {count} writes, outdated at {outdated}",
                    describe(read)
                );
                self.findings.violations.push((Violation::StaleRead, details));
            }
        }
    }

    fn check_count(&mut self, read: &Read, count: u64, as_of: Time) {
        let (mut least, mut most) = (0, 0);
        for (_, timeline) in self.timelines.range(read.documents.clone()) {
            least += u64::from(timeline.outdated_from[0] < as_of);
            most += u64::from(timeline.possible_from.get(1).is_some_and(|from| *from <= read.span.end));
        }
        let is_taken_back = |write: &&Write| {
            let id = write.documents[0];
            write.kind == WriteKind::Insert
                && read.documents.contains(&id)
                && !self.timelines.contains_key(&id)
        };
        most += self.shaky_during(read).filter(is_taken_back).count() as u64;
        if !(least..=most).contains(&count) {
            self.report(
                Violation::WrongCount,
                format!("{} gave {count}, not {least} to {most}", describe(read)),
            );
        }
    }

    /// The writes that this read may have seen before a failover took them back.
    fn shaky_during(&self, read: &Read) -> impl Iterator<Item = &Write> {
        let could_see = |visible: &Span| read.level == Level::Local && visible.overlaps(read.span);
        self.shaky.iter().filter(move |(_, visible)| could_see(visible)).map(|(write, _)| *write)
    }
}

fn describe(read: &Read) -> String {
    let Read { kind, level, via, span, documents, .. } = read;
    format!("the {level:?} {kind:?} of {documents:?} via {via:?} from {} to {}", span.start, span.end)
}

#[cfg(test)]
mod tests;
