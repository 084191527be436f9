//! Copies documents from donors to recipients while clients write them, for moves and for resharding.
//!
//! [`rounds`] decides what to do next, and [`Copy`] does it.

pub mod access;
pub mod attempts;
mod compare;
mod donor;
mod group;
mod plan;
mod recipient;
pub mod rounds;
mod verification;
pub mod work;

use std::collections::BTreeMap;
use std::sync::Arc;

use bson::oid::ObjectId;
use futures_util::future::{join_all, try_join_all};

use super::Size;
use super::collections::{id_of, naming};
use crate::core::error::{Code, Error, Result};
use crate::core::key::RangeMap;
use crate::core::routing::{Collection, ShardId};
use crate::core::wire::{DocBuf, Timestamp, ValueBuf};
use access::{BatchWriter, Batched, ChangeFeed, CopyAccess, Documents};
use compare::Reading;
use donor::Donor;
pub use group::Copies;
use plan::Checkpoint;
pub use plan::Plan;
use recipient::{Parcel, Recipient};
use work::{Conclusion, Outcome, Work};

pub struct Copy<L: CopyAccess> {
    /// What the scans have copied since this was last taken.
    pub copied: Size,
    id: ObjectId,
    is_by_key: bool,
    target: Arc<Collection>,
    destinations: RangeMap<ShardId>,
    /// The original, if each donor must own all that it has of it.
    must_own: Option<Arc<Collection>>,
    donors: BTreeMap<ShardId, Donor<L>>,
    recipients: BTreeMap<ShardId, Recipient<L>>,
    verifying: Option<Reading<L>>,
}

type Parts = BTreeMap<ShardId, Vec<Parcel>>;

impl<L: CopyAccess> Copy<L> {
    pub async fn perform(&mut self, work: Work) -> Result<Outcome> {
        match work {
            Work::Copy => return self.copy().await,
            Work::Mark => {
                self.donors.values_mut().for_each(|donor| donor.has_marker = false);
                try_join_all(self.donors.values_mut().map(|donor| donor.changes.mark())).await?;
            }
            Work::ReadChanges => return self.read_changes().await,
            Work::Verify => return self.verify().await,
            Work::Recheck(ids) => return self.recheck(&ids).await.map(Outcome::Differing),
            Work::Sync(ids) => match self.sync(&ids).await {
                Err(error) if error.is(Code::DUPLICATE_KEY) => return Ok(Outcome::Collided(error)),
                result => result?,
            },
            Work::Evict(ids) => self.replace(&ids, Parts::new()).await?,
            Work::Save => self.save().await?,
            Work::Conclude => return self.conclude().await,
        }
        Ok(Outcome::Done)
    }

    async fn copy(&mut self) -> Result<Outcome> {
        let batches = try_join_all(self.donors.values_mut().map(Donor::next)).await?;
        let (read, mut parts) = (batches.iter().map(Vec::len).sum::<usize>(), Parts::new());
        for (from, batch) in self.donors.keys().zip(batches) {
            self.sort_into(&mut parts, *from, batch)?;
        }
        if self.is_by_key && parts.values().map(Vec::len).sum::<usize>() != read {
            return Err(Error::internal(
                "the donor's index and the proxy disagree on which keys are in the range",
            ));
        }
        let size = |parcels: &Vec<Parcel>| Size::counting(parcels.iter().map(|(document, _)| document));
        self.copied = parts.values().map(size).sum();
        let logged = self.donors.keys().filter_map(|shard| Some(size(parts.get(shard)?).bytes)).max();
        let adding = self
            .recipients
            .iter_mut()
            .filter_map(|(shard, recipient)| Some(recipient.add(parts.get(shard)?)));
        let dirty = join_all(adding).await.into_iter().collect::<Result<Vec<_>>>()?.concat();
        Ok(Outcome::Copied {
            dirty,
            is_last: self.donors.values().all(Donor::has_ended),
            may_pause: self.donors.values().all(Donor::may_pause),
            logged: logged.unwrap_or(0),
        })
    }

    /// Leaves out the documents that stay where they are.
    fn sort_into(&self, parts: &mut Parts, from: ShardId, documents: Vec<DocBuf>) -> Result<()> {
        let donor = &self.donors[&from];
        for document in documents {
            if let Some(original) = &self.must_own
                && original.chunks.owner(&donor.source.key_of(&original.pattern, &document)?) != from
            {
                return Err(misplaced(original, &document));
            }
            let key = donor.source.key_of(&self.target.pattern, &document)?;
            if let Some(to) = self.destinations.get(&key)
                && let Some(range) = self.recipients[to].ranges.get(&key)
            {
                parts.entry(*to).or_default().push((document, *range));
            }
        }
        Ok(())
    }

    async fn read_changes(&mut self) -> Result<Outcome> {
        let behind = self.donors.values_mut().filter(|donor| !donor.has_marker);
        let dirty = try_join_all(behind.map(Donor::read_dirty)).await?.concat();
        Ok(Outcome::Changed { dirty, has_marker: self.donors.values().all(|donor| donor.has_marker) })
    }

    async fn sync(&mut self, ids: &[ValueBuf]) -> Result<()> {
        self.donors.values_mut().for_each(Donor::pause);
        let mut lookups: Vec<_> = self.donors.values().map(|donor| donor.source.lookup(ids)).collect();
        let mut stale = ids;
        loop {
            let reads = lookups.iter_mut().zip(self.donors.values());
            let batches =
                try_join_all(reads.map(|(lookup, donor)| lookup.next_batch(donor.changes.time()))).await?;
            let (is_last, mut parts) = (batches.iter().all(Option::is_none), Parts::new());
            for ((from, donor), batch) in self.donors.iter().zip(batches) {
                let mut behind = Vec::new();
                for document in batch.into_iter().flatten() {
                    behind.extend((!donor.will_give(&document)?).then_some(document));
                }
                self.sort_into(&mut parts, *from, behind)?;
            }
            self.replace(std::mem::take(&mut stale), parts).await?;
            if is_last {
                return Ok(());
            }
        }
    }

    /// Any recipient may have a stale copy, since a key can change. A failure on one cuts no
    /// other's batch short, and a collision is the least of the failures.
    async fn replace(&mut self, stale: &[ValueBuf], parts: Parts) -> Result<()> {
        let writes = self
            .recipients
            .iter_mut()
            .map(|(shard, recipient)| recipient.replace(stale, parts.get(shard).map_or(&[], Vec::as_slice)));
        let errors = join_all(writes).await.into_iter().filter_map(Result::err);
        errors.min_by_key(|error| error.is(Code::DUPLICATE_KEY)).map_or(Ok(()), Err)
    }

    /// The first recipient keeps the checkpoint, beside its token.
    async fn save(&mut self) -> Result<()> {
        let donors =
            self.donors.iter().map(|(shard, donor)| (*shard, donor.frontier.clone(), donor.changes.time()));
        let checkpoint = Checkpoint { id: self.id, is_by_key: self.is_by_key, donors: donors.collect() };
        let first =
            self.recipients.values_mut().next().ok_or_else(|| Error::internal("a copy has no recipient"))?;
        first.batches.save_checkpoint(bson::serialize_to_raw_document_buf(&checkpoint)?.into()).await
    }

    async fn verify(&mut self) -> Result<Outcome> {
        let mut reading = self.verifying.take().unwrap_or_else(|| Reading::new(self, None));
        if !reading.advance(self).await? {
            return Ok(Outcome::Differing(reading.differing()));
        }
        self.verifying = Some(reading);
        Ok(Outcome::Done)
    }

    async fn recheck(&self, ids: &[ValueBuf]) -> Result<Vec<ValueBuf>> {
        let mut reading = Reading::new(self, Some(ids));
        while reading.advance(self).await? {}
        let mut differing = reading.differing();
        for donor in self.donors.values() {
            for recipient in self.recipients.values() {
                differing =
                    donor.source.without_expired(differing, donor.changes.time(), &recipient.source).await?;
            }
        }
        Ok(differing)
    }

    /// This commits to the catalog, and so must not be cancelled.
    pub async fn record_watches(&self, leader: &L) -> Result<()> {
        for incoming in self.recipients.values().filter_map(|to| to.incoming.as_ref()) {
            leader.record_watch(incoming).await?;
        }
        Ok(())
    }

    /// The time of the last marker on each donor.
    pub fn marked(&self) -> impl Iterator<Item = (ShardId, Timestamp)> {
        self.donors.iter().map(|(shard, donor)| (*shard, donor.changes.marked()))
    }

    async fn conclude(&self) -> Result<Outcome> {
        // Resharding needs no conclusion, since its switch reads what it must record.
        let Some(donor) = self.donors.values().next().filter(|_| self.target.record.temporary.is_none())
        else {
            return Ok(Outcome::Done);
        };
        Ok(Outcome::Concluded(Conclusion {
            documents: self.recipients.values().flat_map(|to| to.documents.clone()).collect(),
            min_cluster_times: self
                .recipients
                .iter()
                .map(|(shard, to)| (*shard, to.batches.time()))
                .collect(),
            marked: donor.changes.marked(),
            sessions: donor.source.sessions_to_record().await?,
        }))
    }
}

/// Clients would see such a document under the new key, and no longer after an undo.
fn misplaced(original: &Collection, document: &DocBuf) -> Error {
    let cause = format!(
        "the old layout of {} can't be kept, since the document with {} is on a shard that doesn't own it",
        original.namespace(),
        naming(id_of(document).as_slice())
    );
    Error::new(Code::OPERATION_FAILED, format!("{cause}; run `shardgate check --repair`, and reshard again"))
}
