//! What a run has found so far.

use std::collections::BTreeMap;
use std::fmt;

use super::arena::Verdict;
use super::case::Case;

#[derive(Default)]
pub struct Tally {
    kinds: BTreeMap<&'static str, Counts>,
    /// For each reason outside the stated limits: how often, and one command that met it.
    reasons: BTreeMap<String, (usize, String)>,
    pub reports: Vec<String>,
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub cases: usize,
    pub errors: usize,
    pub at_limit: usize,
    pub refused: usize,
    pub different: usize,
}

impl Tally {
    /// Counts a verdict, and gives the counts for its kind of case.
    pub fn add(&mut self, case: &Case, verdict: &Verdict) -> Counts {
        let counts = self.kinds.entry(case.kind).or_default();
        counts.cases += 1;
        match verdict {
            Verdict::Same { failed } => counts.errors += usize::from(*failed),
            Verdict::AtLimit => counts.at_limit += 1,
            Verdict::Refused(reason) => {
                counts.refused += 1;
                // Names and values would make each reason look new.
                let is_plain = |word: &&str| !word.contains(['_', '{', '}']);
                let reason = reason.split_inclusive(' ').filter(is_plain).take(16).collect();
                self.reasons.entry(reason).or_insert_with(|| (0, case.to_string())).0 += 1;
            }
            Verdict::Different(_) => counts.different += 1,
        }
        *counts
    }

    pub fn of(&self, kind: &str) -> Counts {
        self.kinds.get(kind).copied().unwrap_or_default()
    }

    pub fn total(&self) -> Counts {
        let sum = |field: fn(&Counts) -> usize| self.kinds.values().map(field).sum();
        Counts {
            cases: sum(|counts| counts.cases),
            errors: sum(|counts| counts.errors),
            at_limit: sum(|counts| counts.at_limit),
            refused: sum(|counts| counts.refused),
            different: sum(|counts| counts.different),
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let total = self.total();
        writeln!(out, "{:16}   cases  same error  stated limit  refused  different", "")?;
        for (kind, counts) in self.kinds.iter().chain([(&"total", &total)]) {
            let Counts { cases, errors, at_limit, refused, different } = counts;
            writeln!(out, "{kind:16}{cases:8}{errors:12}{at_limit:14}{refused:9}{different:11}")?;
        }
        let share = 100.0 * total.refused as f64 / total.cases as f64;
        writeln!(out, "refused outside the stated limits: {share:.2}%")?;
        self.reasons
            .iter()
            .try_for_each(|(reason, (times, case))| write!(out, "{times} times: {reason}\n{case}"))
    }
}
