//! Prints what a run did, and whether it kept the promises.

use std::collections::BTreeMap;

use comfy_table::Table;

use super::check::check;
use super::history::{Answer, FaultKind, History, Outcome, ReadKind, Time, seconds};
use super::stalls::{self, Stall};
use super::{SHARDS, claims};
use crate::verdict;

const EXAMPLES: usize = 5;

/// Returns whether all were kept.
pub fn print(history: &History) -> bool {
    let is_exercised = print_operations(history);
    let faults = tally(history.faults.iter().map(|fault| format!("{:?}", fault.kind)));
    println!(
        "Faults: {faults}\nChunks moved: {}; documents at the end: {}",
        history.migrations.len(),
        history.stored.len()
    );
    let used = history.ledgers.iter().filter(|ledger| ledger.is_used()).count();
    println!("Shards that took part in commits on several shards: {used} of {SHARDS}");
    let is_prompt = print_stalls(&stalls::measure(history));

    let mut findings = check(history);
    findings.violations.sort_by_key(|(violation, _)| *violation);
    for group in findings.violations.chunk_by(|a, b| a.0 == b.0) {
        println!("{:?}, {} in all:", group[0].0, group.len());
        group.iter().take(EXAMPLES).for_each(|(_, details)| println!("  {details}"));
    }
    history.troubles.iter().for_each(|trouble| println!("Trouble: {trouble}"));
    println!(
        "Unacknowledged updateMany under a revoked lease that reached a document twice: {}",
        findings.late_updates.len()
    );
    println!("Local reads of a write that a failover rolled back: {}", findings.rolled_back_reads);
    println!(
        "Longest time without a result for a kind of audit, apart from faults: {:.1} s",
        seconds(findings.audit_gap)
    );
    let is_safe = findings.violations.is_empty();
    let is_whole = is_exercised && used == SHARDS && history.troubles.is_empty();
    println!(
        "Nothing lost, partial, doubled, torn, wrongly read, starved or left behind: {}",
        verdict(is_safe)
    );
    println!(
        "Writes and moves go on within {} s of a proxy's death: {}",
        seconds(stalls::LIMIT),
        verdict(is_prompt)
    );
    println!("Every kind of operation got through, and nothing hung or crashed: {}", verdict(is_whole));
    claims::print(&history.claims) && is_safe && is_prompt && is_whole
}

/// Returns whether each kind has succeeded, since a run of nothing but errors would pass the checks.
fn print_operations(history: &History) -> bool {
    let writes = history.writes.iter().map(|write| {
        let (column, error) = match &write.outcome {
            Outcome::Acknowledged(_) => (0, None),
            Outcome::Failed(error) => (1, Some(error)),
            Outcome::Unknown(error) => (2, Some(error)),
        };
        (format!("{:?}", write.kind), column, error)
    });
    let reads = history.reads.iter().map(|read| {
        let name = match read.kind {
            ReadKind::Audit(auditor) => format!("Audit, {auditor:?}"),
            kind => format!("{kind:?}, {:?}", read.level),
        };
        match &read.answer {
            Answer::Error(error) => (name, 1, Some(error)),
            _ => (name, 0, None),
        }
    });
    let moves = history
        .moves
        .iter()
        .map(|moved| ("moveChunk".into(), moved.error.iter().len() * 2, moved.error.as_ref()));
    let mut kinds: BTreeMap<String, ([usize; 3], Vec<&str>)> = BTreeMap::new();
    for (kind, column, error) in writes.chain(reads).chain(moves) {
        let (counts, errors) = kinds.entry(kind).or_default();
        counts[column] += 1;
        errors.extend(error.and_then(|error| error.split(':').next()));
    }
    let mut table = Table::new();
    table.set_header(["Operation", "Acknowledged", "Failed", "Unknown", "Errors"]);
    for (kind, (counts, errors)) in &kinds {
        let errors = tally(errors.iter().map(|error| error.to_string()));
        table
            .add_row([kind.clone()].into_iter().chain(counts.map(|count| count.to_string())).chain([errors]));
    }
    println!("{table}");
    !kinds.is_empty() && kinds.values().all(|(counts, _)| counts[0] > 0)
}

/// The limit is for a death alone. A paused proxy keeps its connections, and so a quarantine, which
/// keeps a range from moving back; only the writes must go on.
fn print_stalls(stalls: &[Stall]) -> bool {
    let mut table = Table::new();
    table.set_header(["Worst stall after", "Times", "Writes", "Moves"]);
    let mut is_met = true;
    for (name, kind) in [("A death", FaultKind::KillProxy), ("A pause", FaultKind::PauseProxy)] {
        for (company, is_alone) in [("alone", true), ("with another fault", false)] {
            let alike: Vec<_> = stalls
                .iter()
                .filter(|stall| stall.fault.kind == kind && stall.is_alone == is_alone)
                .collect();
            let worst = |part: fn(&Stall) -> Time| {
                alike.iter().map(|stall| (part(stall), stall.fault.span.start)).max()
            };
            let (Some(writes), Some(moves)) = (worst(|stall| stall.writes), worst(|stall| stall.moves))
            else {
                continue;
            };
            is_met &= !is_alone
                || (writes.0 <= stalls::LIMIT && (kind == FaultKind::PauseProxy || moves.0 <= stalls::LIMIT));
            let cell = |(stall, start)| match stall {
                Time::MAX => format!("for good, from {:.1} s", seconds(start)),
                _ => format!("{:.1} s, from {:.1} s", seconds(stall), seconds(start)),
            };
            table.add_row([format!("{name}, {company}"), alike.len().to_string(), cell(writes), cell(moves)]);
        }
    }
    println!("{table}");
    is_met
}

fn tally(names: impl Iterator<Item = String>) -> String {
    let mut counts: BTreeMap<String, usize> = BTreeMap::new();
    names.for_each(|name| *counts.entry(name).or_default() += 1);
    counts.iter().map(|(name, count)| format!("{name} ({count})")).collect::<Vec<_>>().join(", ")
}
