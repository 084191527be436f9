//! `SHARDGATE_SCHEDULES` sets how many schedules run. `SHARDGATE_SEED` sets the first, and alone it
//! replays that one and prints its trace.

use std::collections::BTreeMap;
use std::env;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use parking_lot::Mutex;

use super::simulate;
use super::world::{Family, RACING, REWRITING, Safeguard, TRANSACTING, Violation};

const QUICK_SCHEDULES: u64 = 150;
/// Rivals run their writes many times over, so their schedules take longer.
const QUICK_RACES: u64 = 50;
/// Of a failure's trace, before its first violation.
const LINES_SHOWN: usize = 150;

fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} should be a number")))
}

#[test]
fn schedules_keep_every_promise() {
    run_schedules(
        0,
        &[
            "migration commits",
            "moves to several shards",
            "resumed copies",
            "roll-backs",
            "revocations",
            "crashes",
            "failovers",
            "late writes",
            "checked reads",
            "floors read",
        ],
    );
}

#[test]
fn schedules_that_reshard_and_gather_keep_every_promise() {
    run_schedules(
        REWRITING,
        &[
            "reshardings",
            "resumed copies",
            "discarded drafts",
            "gathered collections",
            "revocations",
            "crashes",
            "failovers",
        ],
    );
}

#[test]
fn schedules_with_transactions_keep_every_promise() {
    run_schedules(
        TRANSACTING,
        &[
            "joint commits",
            "joint aborts",
            "commits retried on another proxy",
            "stalled commits finished",
            "stalled commits aborted",
            "redone",
            "overwritten writes",
            "documents that a redo was refused",
            "reshardings",
            "conflicted",
            "writes that waited for a lock",
            "checked snapshots",
            "pauses of commits",
            "migration commits",
            "revocations",
        ],
    );
}

#[test]
fn schedules_with_unique_values_keep_every_promise() {
    run_schedules(
        RACING,
        &[
            "values taken",
            "duplicates refused",
            "probes that met a duplicate",
            "probes that met a rival",
            "orphans that a probe cleared",
            "unconfirmed probes",
            "refreshed copies",
            "migration commits",
            "revocations",
            "crashes",
            "failovers",
        ],
    );
}

/// Runs the seeds of the family that starts at `base`, which must then have done all that is `expected`.
fn run_schedules(base: u64, expected: &[&str]) {
    let (first, count) = (setting("SHARDGATE_SEED"), setting("SHARDGATE_SCHEDULES"));
    if let (Some(seed), None) = (first, count) {
        if Family::of(seed) != Family::of(base) {
            return;
        }
        let report = simulate(seed, None, true);
        println!("{}", report.trace.unwrap_or_default().join("\n"));
        return assert_eq!(report.violations, []);
    }
    let quick = if base == RACING { QUICK_RACES } else { QUICK_SCHEDULES };
    let (first, count, began) =
        (base + first.unwrap_or(0) % REWRITING, count.unwrap_or(quick), Instant::now());
    let (next, results) = (AtomicU64::new(first), Mutex::new((BTreeMap::new(), BTreeMap::new())));
    let work = || {
        for seed in std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
            .take_while(|seed| seed - first < count)
        {
            let report = simulate(seed, None, false);
            let (totals, failures) = &mut *results.lock();
            report.counts.into_iter().for_each(|(what, count)| *totals.entry(what).or_insert(0) += count);
            failures.extend(report.violations.into_iter().next().map(|violation| (seed, violation)));
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    let (totals, failures) = results.into_inner();
    println!("{count} schedules in {:.0?}: {totals:#?}", began.elapsed());
    if let Some((&seed, _)) = failures.first_key_value() {
        let trace = simulate(seed, None, true).trace.unwrap_or_default();
        let end = trace.iter().position(|line| line.contains("!!!")).map_or(trace.len(), |at| at + 1);
        println!("{}", trace[end.saturating_sub(LINES_SHOWN)..end].join("\n"));
        failures
            .iter()
            .for_each(|(seed, (violation, detail))| println!("seed {seed}: {violation:?}: {detail}"));
        panic!(
            "{} schedules failed; for a whole trace, run this test with SHARDGATE_SEED={seed}",
            failures.len()
        );
    }
    if count >= quick {
        for what in expected {
            assert!(totals.contains_key(what), "the schedules have no {what}");
        }
    }
}

#[test]
fn a_seed_always_gives_the_same_trace() {
    for seed in
        (0..6).chain(REWRITING..REWRITING + 4).chain(TRANSACTING..TRANSACTING + 6).chain(RACING..RACING + 2)
    {
        let (first, second) = (simulate(seed, None, true), simulate(seed, None, true));
        assert!(first.trace == second.trace, "two runs of seed {seed} differ");
        assert_eq!(first.counts, simulate(seed, None, false).counts, "tracing changes seed {seed}");
        assert!(first.trace.is_some_and(|trace| trace.len() > 100));
    }
}

/// Some schedule must break a promise to a client without the safeguard, and keep it with it.
/// Some need a rare coincidence, so the search begins at `first`: the seed that it last printed.
fn is_missed(safeguard: Safeguard, expected: Violation, first: u64) {
    let fails = |&seed: &u64| {
        let violations = simulate(seed, Some(safeguard), false).violations;
        assert!(violations.iter().all(|(_, detail)| detail != "a task panicked"), "seed {seed}");
        violations.iter().any(|(violation, _)| *violation == expected)
    };
    // Every sixteenth schedule has the same focus, and most safeguards of transactions need theirs.
    let mut seeds =
        (first..first + 50_000).step_by(if Family::of(first) == Family::Transactions { 16 } else { 1 });
    let seed = seeds.find(fails).unwrap_or_else(|| panic!("no schedule misses {safeguard:?}"));
    println!("without {safeguard:?}, seed {seed} shows {expected:?}");
    assert_eq!(simulate(seed, None, false).violations, []);
}

#[test]
fn without_the_lease_check_on_reply_a_write_is_lost() {
    is_missed(Safeguard::LeaseCheckOnReply, Violation::MissingWrite, 81);
}

#[test]
fn without_the_wait_after_a_revocation_a_write_is_lost() {
    is_missed(Safeguard::WaitAfterRevocation, Violation::MissingWrite, 239);
}

#[test]
fn without_the_token_a_write_is_lost() {
    is_missed(Safeguard::Token, Violation::MissingWrite, 72);
}

#[test]
fn without_the_ownership_filter_a_document_comes_twice() {
    is_missed(Safeguard::OwnershipFilter, Violation::DoubledDocument, 2);
}

#[test]
fn without_the_retry_record_a_write_is_doubled() {
    is_missed(Safeguard::RetryRecord, Violation::DoubledWrite, 11);
}

#[test]
fn without_the_quarantine_a_write_is_lost() {
    is_missed(Safeguard::Quarantine, Violation::MissingWrite, 843);
}

#[test]
fn without_linearizable_renewals_a_key_has_two_owners() {
    is_missed(Safeguard::LinearizableRenewal, Violation::TwoOwners, 244);
}

#[test]
fn without_a_renewal_after_a_migration_commit_a_deposed_primary_hides_a_document() {
    is_missed(Safeguard::RenewalAfterCommit, Violation::MissingWrite, 68);
}

#[test]
fn without_the_drain_before_the_switch_resharding_loses_a_write() {
    is_missed(Safeguard::DrainBeforeSwitch, Violation::MissingWrite, REWRITING + 71);
}

#[test]
fn without_a_fresh_scan_after_catching_up_a_write_is_lost() {
    is_missed(Safeguard::FreshScanAfterSync, Violation::MissingWrite, 16);
}

#[test]
fn without_the_changes_since_its_checkpoint_a_resumed_copy_loses_a_write() {
    is_missed(Safeguard::ChangesSinceCheckpoint, Violation::MissingWrite, 155);
}

#[test]
fn without_a_started_decider_an_acknowledged_commit_is_lost() {
    is_missed(Safeguard::StartedDecider, Violation::MissingWrite, TRANSACTING + 272);
}

#[test]
fn without_a_majority_for_the_intent_a_commit_is_partial() {
    is_missed(Safeguard::MajorityForIntent, Violation::PartialTransaction, TRANSACTING + 17);
}

#[test]
fn without_the_marker_after_the_intent_a_redo_meets_a_conflict() {
    is_missed(Safeguard::MarkerAfterIntent, Violation::NeedlessConflict, TRANSACTING + 227);
}

#[test]
fn without_the_lifetime_margin_a_redo_meets_a_conflict() {
    is_missed(Safeguard::LifetimeMargin, Violation::NeedlessConflict, TRANSACTING + 52);
}

#[test]
fn without_a_majority_for_the_decision_a_commit_is_partial() {
    is_missed(Safeguard::MajorityForDecision, Violation::PartialTransaction, TRANSACTING + 1);
}

#[test]
fn without_a_majority_for_a_participant_a_commit_is_partial() {
    is_missed(Safeguard::MajorityForParticipant, Violation::PartialTransaction, TRANSACTING + 1);
}

#[test]
fn without_ending_the_decider_before_the_verdict_a_commit_is_partial() {
    is_missed(Safeguard::EndingTheDecider, Violation::PartialTransaction, TRANSACTING + 3216);
}

#[test]
fn without_linearizable_reads_of_the_ledger_an_aborted_write_stays() {
    is_missed(Safeguard::LinearizableLedger, Violation::AbortedWrite, TRANSACTING + 369);
}

#[test]
fn without_the_redo_a_commit_is_partial() {
    is_missed(Safeguard::Redo, Violation::PartialTransaction, TRANSACTING + 1);
}

#[test]
fn without_taking_its_intent_a_redo_runs_twice_and_meets_a_conflict() {
    is_missed(Safeguard::RedoOnce, Violation::NeedlessConflict, TRANSACTING + 33);
}

#[test]
fn without_sparing_transactions_a_redo_loses_their_writes() {
    is_missed(Safeguard::SparingTransactions, Violation::MissingWrite, TRANSACTING + 707);
}

#[test]
fn without_deleting_unacknowledged_inserts_a_redo_meets_a_conflict() {
    is_missed(Safeguard::DeletingIntruders, Violation::NeedlessConflict, TRANSACTING + 465);
}

#[test]
fn without_the_term_check_a_redo_loses_a_write() {
    is_missed(Safeguard::TermCheck, Violation::MissingWrite, TRANSACTING + 17);
}

#[test]
fn without_blocking_on_overdue_intents_a_redo_loses_a_write() {
    is_missed(Safeguard::BlockingOnOverdueIntents, Violation::MissingWrite, TRANSACTING + 50);
}

#[test]
fn without_vouching_on_the_reply_a_redo_loses_a_write() {
    is_missed(Safeguard::VouchingOnReply, Violation::MissingWrite, TRANSACTING + 33);
}

#[test]
fn without_the_record_of_an_overwrite_a_lost_write_is_acknowledged() {
    is_missed(Safeguard::OverwriteRecord, Violation::MissingWrite, TRANSACTING + 33);
}

#[test]
fn without_the_replay_check_after_a_redo_a_lost_write_is_acknowledged() {
    is_missed(Safeguard::ReplayCheckAfterRedo, Violation::MissingWrite, TRANSACTING + 145);
}

#[test]
fn without_barriers_that_wait_for_intents_a_move_loses_a_write() {
    is_missed(Safeguard::BarrierAwaitsIntents, Violation::MissingWrite, TRANSACTING + 11738);
}

#[test]
fn without_one_clock_a_snapshot_is_torn() {
    is_missed(Safeguard::OneClock, Violation::TornSnapshot, TRANSACTING + 1504);
}

#[test]
fn without_the_torn_check_a_snapshot_is_torn() {
    is_missed(Safeguard::TornCheck, Violation::TornSnapshot, TRANSACTING + 128);
}

#[test]
fn without_the_routing_check_after_picking_a_time_a_snapshot_is_torn() {
    is_missed(Safeguard::RoutingCheckAfterTime, Violation::TornSnapshot, TRANSACTING + 2576);
}

#[test]
fn without_probes_a_value_is_doubled() {
    is_missed(Safeguard::Probe, Violation::DoubledValue, RACING);
}

#[test]
fn without_writing_before_probing_a_value_is_doubled() {
    is_missed(Safeguard::ProbeAfterWrite, Violation::DoubledValue, RACING + 11);
}

#[test]
fn without_comparing_the_probed_term_a_value_is_doubled() {
    is_missed(Safeguard::ProbedTerm, Violation::DoubledValue, RACING + 108);
}

#[test]
fn without_a_linearizable_confirmation_a_value_is_doubled() {
    is_missed(Safeguard::LinearizableConfirmation, Violation::DoubledValue, RACING + 52);
}

#[test]
fn without_waiting_out_every_critical_section_a_value_is_doubled() {
    is_missed(Safeguard::GuardedPlan, Violation::DoubledValue, RACING + 112);
}

#[test]
fn without_clearing_orphans_a_free_value_is_refused() {
    is_missed(Safeguard::ClearingOrphans, Violation::FalseDuplicate, RACING + 4);
}

#[test]
fn without_doubting_outdated_copies_a_free_value_is_refused() {
    is_missed(Safeguard::DoubtingCopies, Violation::FalseDuplicate, RACING + 5);
}
