//! Makes a failing case, and the data that it needs, as small as will still fail.

use super::arena::{Arena, Verdict};
use super::case::Case;
use super::dice::Dice;
use super::generate::generate;

const TRIES_MAX: usize = 600;

/// Gives a report of the smallest failure found, and leaves the arena as it was.
pub async fn shrink(arena: &mut Arena<'_>, index: usize, tape: Vec<usize>, difference: String) -> String {
    let case = generate(&mut Dice::replaying(tape.clone()), &arena.layout, index);
    let mut smallest = Failure { case, difference };
    simplify(arena, &mut smallest, index, tape).await;

    let originals: Vec<_> = arena.layout.tables.iter().map(|table| table.documents.clone()).collect();
    for name in arena.names().into_iter().rev() {
        thin_out(arena, &mut smallest, name).await;
    }
    let report = format!("{}{}  on:\n{}", smallest.case, smallest.difference, arena.layout);
    for (name, documents) in arena.names().into_iter().zip(originals) {
        arena.layout.fill(name, documents);
        arena.reload(name).await;
    }
    report
}

struct Failure {
    case: Case,
    difference: String,
}

impl Failure {
    /// Takes this case as the smallest so far, if it fails.
    async fn try_case(&mut self, arena: &mut Arena<'_>, case: Case) -> bool {
        let Verdict::Different(difference) = arena.judge(&case, false).await else { return false };
        *self = Self { case, difference };
        true
    }
}

/// Edits the choices that made the case, not the case itself, so that it stays one with a defined answer.
async fn simplify(arena: &mut Arena<'_>, smallest: &mut Failure, index: usize, mut tape: Vec<usize>) {
    let size = |case: &Case| case.to_string().len();
    let mut tries = 0;
    loop {
        let before = size(&smallest.case);
        for (span, remove) in [(16, false), (8, true), (4, true), (3, true), (2, true), (1, true), (1, false)]
        {
            let mut at = 1;
            while at + span <= tape.len() && tries < TRIES_MAX {
                let mut edited = tape.clone();
                edited.splice(at..at + span, vec![0; if remove { 0 } else { span }]);
                let mut dice = Dice::replaying(edited);
                let case = generate(&mut dice, &arena.layout, index);
                let simpler = size(&case) < size(&smallest.case);
                tries += usize::from(simpler);
                if simpler && smallest.try_case(arena, case).await {
                    tape = dice.into_tape();
                } else {
                    at += 1;
                }
            }
        }
        if size(&smallest.case) == before {
            return;
        }
    }
}

async fn thin_out(arena: &mut Arena<'_>, smallest: &mut Failure, name: &str) {
    let mut span = arena.layout.table(name).documents.len();
    while span > 0 {
        let mut at = 0;
        while at < arena.layout.table(name).documents.len() {
            let mut fewer = arena.layout.table(name).documents.clone();
            fewer.drain(at..fewer.len().min(at + span));
            let kept = arena.layout.fill(name, fewer);
            arena.reload(name).await;
            if !smallest.try_case(arena, smallest.case.clone()).await {
                arena.layout.fill(name, kept);
                at += span;
            }
        }
        span /= 2;
    }
    arena.reload(name).await;
}
