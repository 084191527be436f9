//! A copy's writes on one shard. None goes by `_id` alone, since that shard may own another
//! document with that `_id`.

use std::time::Instant;

use bson::oid::ObjectId;

use super::super::collections::{id_of, size_in};
use super::super::fencing_token::Counts;
use super::access::{BatchWriter, CopyAccess, DirectWriteWatch, Documents};
use crate::core::error::{Code, Result};
use crate::core::key::RangeMap;
use crate::core::wire::{DocBuf, ValueBuf, batches};

/// Larger transactions are no faster.
const BATCH_BYTES_MAX: usize = 2 * 1024 * 1024;

pub struct Recipient<L: CopyAccess> {
    pub source: L::Source,
    pub batches: L::Batches,
    /// What is being copied in, with the ids under which the shard counts it.
    pub ranges: RangeMap<ObjectId>,
    pub documents: Counts,
    /// A temporary resharding collection needs no watch, since no client knows its name.
    pub incoming: Option<L::Watch>,
}

/// A document on its way, with the range that counts it.
pub type Parcel = (DocBuf, ObjectId);

impl<L: CopyAccess> Recipient<L> {
    /// Inserts what a scan gave, and gives the `_id`s that must be copied again. A scan isn't a
    /// snapshot: it may meet a document, or a unique value, twice.
    pub async fn add(&mut self, mut parcels: &[Parcel]) -> Result<Vec<ValueBuf>> {
        let mut dirty = Vec::new();
        while !parcels.is_empty() {
            self.batches.wait_for_room().await;
            match self.write_next(&mut &[][..], &mut parcels).await {
                Err(error) if error.is(Code::DUPLICATE_KEY) => {
                    let (batch, rest) = parcels.split_at(self.batch_of(parcels).len());
                    dirty.extend(batch.iter().filter_map(|(document, _)| id_of(document)));
                    parcels = rest;
                }
                result => result?,
            }
        }
        self.incoming.iter().for_each(DirectWriteWatch::note_inserts);
        Ok(dirty)
    }

    /// Deletes the copies of `stale` that are in the ranges, and inserts `parcels`.
    pub async fn replace(&mut self, mut stale: &[ValueBuf], mut parcels: &[Parcel]) -> Result<()> {
        while !stale.is_empty() || !parcels.is_empty() {
            self.write_next(&mut stale, &mut parcels).await?;
        }
        Ok(())
    }

    /// Commits one batch, and takes it off both lists. The last stale copies go with the first new ones.
    async fn write_next(&mut self, stale: &mut &[ValueBuf], parcels: &mut &[Parcel]) -> Result<()> {
        let mut tries = 1;
        loop {
            let deletes = self.batches.fitting(stale, |_| 0);
            let inserts = if deletes.len() == stale.len() { self.batch_of(parcels) } else { &[] };
            match self.transact(deletes, inserts).await {
                Ok(()) => {
                    (*stale, *parcels) = (&stale[deletes.len()..], &parcels[inserts.len()..]);
                    return Ok(());
                }
                Err(error) => self.batches.recover(deletes.len().max(inserts.len()), tries, error).await?,
            }
            tries += 1;
        }
    }

    fn batch_of<'p>(&self, parcels: &'p [Parcel]) -> &'p [Parcel] {
        let bytes = |(document, _): &Parcel| document.bytes().len();
        batches(self.batches.fitting(parcels, bytes), BATCH_BYTES_MAX, bytes).next().unwrap_or_default()
    }

    async fn transact(&mut self, stale: &[ValueBuf], parcels: &[Parcel]) -> Result<()> {
        let mut counts = Counts::new();
        let copies = self.find_copies(stale, &mut counts).await?;
        // The wait for the watch is the same for a batch of any size, and so mustn't shrink the next.
        let began = Instant::now();
        if !copies.is_empty() {
            self.batches.delete(&self.source, &copies).await?;
        }
        if counts.is_empty() && parcels.is_empty() {
            self.batches.abort().await;
            return Ok(());
        }
        let documents = parcels.iter().map(|(document, _)| document.doc()).collect();
        self.batches.insert(&self.source, documents).await?;
        parcels.iter().for_each(|(_, range)| *counts.entry(*range).or_default() += 1);
        let time = began.elapsed();
        self.batches.commit(&counts).await?;
        self.batches.took(stale.len().max(parcels.len()), time);
        counts.into_iter().for_each(|(range, change)| *self.documents.entry(range).or_default() += change);
        Ok(())
    }

    /// Those of `ids` that are copies. They are saved if a direct client has written them, and counted as deleted.
    async fn find_copies(&mut self, ids: &[ValueBuf], counts: &mut Counts) -> Result<Vec<ValueBuf>> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let mut copies = Vec::new();
        for found in self.batches.find_keys(&self.source, ids).await? {
            if let Some(range) = self.range_of(&found)? {
                *counts.entry(range).or_default() -= 1;
                copies.push(found);
            }
        }
        if self.batches.fitting(&copies, size_in).len() < copies.len() {
            return Err(self.batches.give_up().await);
        }
        if let Some(incoming) = self.incoming.as_ref().filter(|_| !copies.is_empty())
            && let Err(error) = incoming.save_written(&copies).await
        {
            self.batches.abort().await;
            return Err(error);
        }
        Ok(copies.iter().filter_map(id_of).collect())
    }

    /// `None` unless a document of this shard is a copy.
    fn range_of(&self, document: &DocBuf) -> Result<Option<ObjectId>> {
        let key = self.source.key_of(self.source.pattern(), document)?;
        Ok(self.ranges.get(&key).copied())
    }
}
