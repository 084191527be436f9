//! Tells a faulty copy from one that only trails the donor's writers, without I/O.

use std::collections::BTreeSet;

use super::rounds::take_batch;
use super::work::Work;
use crate::core::wire::ValueBuf;

/// Call [`Verification::next`] after each round of catching up.
pub enum Verification {
    Due,
    /// These differed in the scan, perhaps only because they had just changed.
    Suspecting(BTreeSet<ValueBuf>),
    /// `differing` did so again. Any that the next round doesn't report as changed is a fault.
    Judging {
        unchecked: BTreeSet<ValueBuf>,
        differing: BTreeSet<ValueBuf>,
    },
    Passed,
}

impl Verification {
    /// `None` once the copy has passed. The error holds the `_id`s that are wrong in it.
    pub fn next(&mut self) -> Result<Option<Work>, Vec<ValueBuf>> {
        match std::mem::replace(self, Verification::Passed) {
            Verification::Due => {
                *self = Verification::Due;
                Ok(Some(Work::Verify))
            }
            Verification::Suspecting(unchecked) => {
                *self = Verification::Judging { unchecked, differing: BTreeSet::new() };
                Ok(self.found(Vec::new()))
            }
            Verification::Judging { differing, .. } if !differing.is_empty() => {
                Err(Vec::from_iter(differing))
            }
            _ => Ok(None),
        }
    }

    /// Takes what differed in the scan or in a recheck. `None` if a round comes next.
    pub fn found(&mut self, ids: Vec<ValueBuf>) -> Option<Work> {
        let Verification::Judging { unchecked, differing } = self else {
            *self = Verification::Suspecting(ids.into_iter().collect());
            return None;
        };
        differing.extend(ids);
        (!unchecked.is_empty()).then(|| Work::Recheck(take_batch(unchecked)))
    }

    /// The donor has changed these, and they will be copied again.
    pub fn excuse(&mut self, ids: &[ValueBuf]) {
        if let Verification::Judging { differing, .. } = self {
            ids.iter().for_each(|id| _ = differing.remove(id));
        }
    }
}
