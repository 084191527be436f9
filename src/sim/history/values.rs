//! Which documents may have held each value of the global index, as far as clients can tell.

use super::History;
use crate::sim::executor::Time;
use crate::sim::model::{Mark, Value};

/// A write of a value, from when its commit is asked for.
pub(super) struct Claim {
    mark: Mark,
    value: Value,
    /// When it was known to have aborted, or to have been replaced.
    ended: Option<Time>,
}

impl History {
    pub fn claim(&mut self, mark: Mark, value: Value) {
        self.claims.push(Claim { mark, value, ended: None });
    }

    pub fn end_claims(&mut self, marks: &[Mark], now: Time) {
        for claim in self.claims.iter_mut().filter(|claim| marks.contains(&claim.mark)) {
            claim.ended.get_or_insert(now);
        }
    }

    /// Whether some document may have held the value at `since` or later.
    pub fn may_have_held(&self, value: Value, since: Time) -> bool {
        self.claims.iter().filter(|claim| claim.value == value).any(|claim| {
            let deleted = self.documents[&self.writes[claim.mark].write.ids().start].deleted;
            claim.ended.into_iter().chain(deleted).all(|time| time >= since)
        })
    }
}
