//! Tells refusals at a stated limit from the others, which count against the proxy.

use std::collections::BTreeSet;

use bson::{Document, doc};

use super::case::Case;
use super::data::value_at;
use super::layout::{Layout, Table};
use super::side::{Changes, Outcome, Side};
use crate::harness::{is_refusal, rows};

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

    /// Whether it was a write that gives some document a key that is an array or another shard's.
    /// The plain set's outcome shows the new keys.
    pub async fn is_at_a_limit(
        &self,
        proxy: &mut Side,
        layout: &Layout,
        case: &Case,
        want: &Outcome,
    ) -> bool {
        if !case.near_limit {
            return false;
        }
        if want.answers[self.step].error.is_some() || has_array_key(layout, case, want) {
            return true;
        }
        let (table, changes) = (layout.table(case.writes[0]), &want.changes[0]);
        for new in &changes.new {
            let old = changes.gone.iter().find(|old| old["_id"] == new["_id"]).unwrap_or(new);
            if owners(proxy, table, &[old, new]).await.len() > 1 {
                return true;
            }
        }
        false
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

async fn owners(proxy: &mut Side, table: &Table, documents: &[&Document]) -> BTreeSet<String> {
    let mut owners = BTreeSet::new();
    for document in documents {
        let find = doc! { "find": table.name, "filter": table.key_of(document), "collation": { "locale": "simple" } };
        let explained = proxy.ok(doc! { "explain": find, "verbosity": "queryPlanner" }).await;
        let plan =
            explained.get_document("queryPlanner").and_then(|planner| planner.get_document("winningPlan"));
        owners.extend(rows(plan.unwrap(), "shards").iter().map(|shard| shard["shardName"].to_string()));
    }
    owners
}
