//! Tells refusals at a stated limit from the others, which count against the proxy.

use bson::Document;

use super::case::Case;
use super::data::value_at;
use super::layout::Layout;
use super::side::{Changes, Outcome};
use crate::harness::is_refusal;

/// mongos's code for an update that makes the key an array.
const NOT_SINGLE_VALUE_FIELD: i64 = 54;

pub struct Refusal {
    step: usize,
    pub reason: String,
}

impl Refusal {
    /// The first step that the proxy refused, and the plain set didn't refuse in the same way.
    pub fn find(got: &Outcome, want: &Outcome) -> Option<Self> {
        got.answers.iter().zip(&want.answers).enumerate().find_map(|(step, (got, want))| {
            let (code, message) = got.error.as_ref()?;
            let refused = is_refusal(*code) || *code == NOT_SINGLE_VALUE_FIELD;
            let alone = want.error.as_ref().is_none_or(|(other, _)| other != code);
            (refused && alone).then(|| Self { step, reason: format!("{code} {message}") })
        })
    }

    /// Whether it was a write that gives some document an array as its key, or that fails on the plain set too.
    pub fn is_at_a_limit(&self, layout: &Layout, case: &Case, want: &Outcome) -> bool {
        case.near_limit && (want.answers[self.step].error.is_some() || has_array_key(layout, case, want))
    }
}

/// Whether a transaction's last step, which puts a deleted `_id` under another key, met a move's copy of it.
pub fn has_met_a_copy(case: &Case, got: &Outcome) -> bool {
    let error = got.answers.get(case.steps.len() - 1).and_then(|answer| answer.error.as_ref());
    case.near_limit
        && got.changes.iter().all(Changes::is_empty)
        && error.is_some_and(|(code, message)| *code == 251 && message.contains("a move has left a copy"))
}

/// Whether a document was written with an array in its shard key.
pub fn has_array_key(layout: &Layout, case: &Case, outcome: &Outcome) -> bool {
    case.writes.iter().zip(&outcome.changes).any(|(name, changes)| {
        let mut fields = layout.table(name).key.iter().flat_map(Document::keys);
        fields.any(|field| changes.new.iter().any(|new| value_at(new, field).as_array().is_some()))
    })
}
