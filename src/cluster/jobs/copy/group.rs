//! Runs the copies of co-located collections as one, so that one critical section ends them all.
//!
//! They are scanned and verified one after another, and catch up together. With several, an `_id` goes to the rounds
//! in a document that also names its collection.

use futures_util::future::try_join_all;

use super::Copy;
use super::access::CopyAccess;
use super::work::{Conclusion, Outcome, Work};
use crate::cluster::jobs::Size;
use crate::core::error::{Error, Result};
use crate::core::wire::ValueBuf;

pub struct Copies<L: CopyAccess> {
    pub all: Vec<Copy<L>>,
    /// How many have been scanned, and how many verified.
    scanned: usize,
    verified: usize,
    differing: Vec<ValueBuf>,
}

impl<L: CopyAccess> Copies<L> {
    pub fn new(all: Vec<Copy<L>>) -> Self {
        Copies { all, scanned: 0, verified: 0, differing: Vec::new() }
    }

    /// What the scans have copied since this was last called.
    pub fn take_copied(&mut self) -> Size {
        self.all.iter_mut().map(|own| std::mem::take(&mut own.copied)).sum()
    }

    pub async fn perform(&mut self, work: Work) -> Result<Outcome> {
        match (&mut self.all[..], work) {
            ([only], work) => only.perform(work).await,
            (_, Work::Copy) => self.scan().await,
            (_, Work::Verify) => self.verify().await,
            (all, work) => {
                let own_part = async |copy: &mut Copy<L>| {
                    let work = match &work {
                        Work::Sync(ids) => copy.among(ids).map(Work::Sync),
                        Work::Evict(ids) => copy.among(ids).map(Work::Evict),
                        Work::Recheck(ids) => copy.among(ids).map(Work::Recheck),
                        other => Some(other.clone()),
                    };
                    let Some(work) = work else { return Ok(Outcome::Done) };
                    copy.perform(work).await.map(|outcome| copy.named(outcome))
                };
                let mut outcomes = Vec::new();
                // Writes go one after another, so that a failure cuts no other's batch short.
                if matches!(work, Work::Mark | Work::ReadChanges | Work::Conclude) {
                    outcomes = try_join_all(all.iter_mut().map(own_part)).await?;
                } else {
                    for copy in all {
                        outcomes.push(own_part(copy).await?);
                    }
                }
                outcomes.into_iter().try_fold(Outcome::Done, together)
            }
        }
    }

    async fn scan(&mut self) -> Result<Outcome> {
        let count = self.all.len();
        let copy = &mut self.all[self.scanned.min(count - 1)];
        let outcome = copy.perform(Work::Copy).await?;
        let Outcome::Copied { dirty, is_last, may_pause, logged } = copy.named(outcome) else {
            return Err(Error::internal("a scan has copied nothing"));
        };
        self.scanned += usize::from(is_last);
        Ok(Outcome::Copied { dirty, is_last: self.scanned >= count, may_pause: may_pause || is_last, logged })
    }

    async fn verify(&mut self) -> Result<Outcome> {
        let copy = &mut self.all[self.verified];
        let outcome = copy.perform(Work::Verify).await?;
        if let Outcome::Differing(ids) = copy.named(outcome) {
            self.differing.extend(ids);
            self.verified = (self.verified + 1) % self.all.len();
            if self.verified == 0 {
                return Ok(Outcome::Differing(std::mem::take(&mut self.differing)));
            }
        }
        Ok(Outcome::Done)
    }
}

impl<L: CopyAccess> Copy<L> {
    /// Adds the collection's name to each `_id` in an outcome.
    fn named(&self, mut outcome: Outcome) -> Outcome {
        if let Outcome::Copied { dirty: ids, .. }
        | Outcome::Changed { dirty: ids, .. }
        | Outcome::Differing(ids) = &mut outcome
        {
            let name = self.target.namespace().collection();
            ids.iter_mut().for_each(|id| *id = ValueBuf::new(raw! { "collection" => name, "_id" => &*id }));
        }
        outcome
    }

    /// Its own `_id`s among the named ones, if it has any.
    fn among(&self, named: &[ValueBuf]) -> Option<Vec<ValueBuf>> {
        let name = self.target.namespace().collection();
        let own = named
            .iter()
            .filter_map(|own| own.value().as_doc())
            .filter(|own| own.str("collection") == Some(name));
        Some(Vec::from_iter(own.filter_map(|own| Some(own.get("_id")?.to_buf()))))
            .filter(|ids| !ids.is_empty())
    }
}

fn together(a: Outcome, b: Outcome) -> Result<Outcome> {
    Ok(match (a, b) {
        (Outcome::Done, other) | (other, Outcome::Done) | (other @ Outcome::Collided(_), _) => other,
        (Outcome::Differing(a), Outcome::Differing(b)) => Outcome::Differing([a, b].concat()),
        (Outcome::Changed { dirty: a, has_marker }, Outcome::Changed { dirty: b, has_marker: also }) => {
            Outcome::Changed { dirty: [a, b].concat(), has_marker: has_marker && also }
        }
        (Outcome::Concluded(mut a), Outcome::Concluded(b)) => {
            a.documents.extend(b.documents);
            for ((_, time), (_, other)) in a.min_cluster_times.iter_mut().zip(b.min_cluster_times) {
                *time = other.max(*time);
            }
            // Both markers follow the last write through a proxy. Direct writes are looked for from the earlier one on.
            Outcome::Concluded(Conclusion { marked: a.marked.min(b.marked), ..a })
        }
        (a, b) => return Err(Error::internal(format!("one step of two copies gave {a:?} and {b:?}"))),
    })
}
