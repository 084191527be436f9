//! What a copy takes from where to where, in which order, and from which point.

use std::collections::BTreeMap;
use std::sync::Arc;

use bson::oid::ObjectId;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::super::batches::Batches;
use super::super::changes::Changes;
use super::super::fencing_token::{Counts, Role};
use super::super::range_deletion::Incoming;
use super::super::scan::{PAGE_RECORDS, Source, WHOLE_SCAN_SHARE};
use super::super::size_of;
use super::Copy;
use super::donor::{Donor, Frontier};
use super::recipient::Recipient;
use crate::cluster::context::Cluster;
use crate::core::error::{Code, Error, Result};
use crate::core::key::{KeyRange, RangeMap};
use crate::core::routing::{Collection, ShardId, ShardSet};
use crate::core::wire::{Doc, Timestamp};

/// Below this, no order of a scan is much better than another.
const SMALL_BYTES: i64 = 4 * 1024 * 1024;
/// The key's order must jump about so many times further than that of `_id` to be the worse one.
const STRIDE_MARGIN: u64 = 8;

pub struct Plan {
    pub original: Arc<Collection>,
    pub donors: ShardSet,
    /// What to read on each donor, by the original's key.
    pub ranges: Vec<KeyRange>,
    /// The same collection for a move, and the draft for resharding.
    pub target: Arc<Collection>,
    /// The recipient of each of the target's keys.
    pub destinations: RangeMap<ShardId>,
    /// On each recipient, the keys whose documents are copies, with the id under which it counts them.
    pub incoming: BTreeMap<ShardId, RangeMap<ObjectId>>,
    /// Names the copy in its checkpoints.
    pub id: ObjectId,
    pub token: i64,
    /// The bytes of the ranges, if they are known.
    pub bytes: Option<i64>,
}

/// The copy has every document before each donor's frontier, with the changes before that donor's time.
/// It may have more, and newer ones.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Checkpoint {
    pub id: ObjectId,
    pub is_by_key: bool,
    pub donors: Vec<(ShardId, Frontier, Timestamp)>,
}

impl Plan {
    /// Takes the tokens, and notes the donors' times. If it `resumes`, those of its checkpoint stand.
    pub async fn begin(self, cluster: &Arc<Cluster>, resumes: bool) -> Result<Copy> {
        let claim = |&shard| Batches::claim(cluster, &self.target, shard, Role::Copy, self.token);
        let mut claimed = Vec::new();
        for (shard, batches) in self.incoming.keys().zip(try_join_all(self.incoming.keys().map(claim)).await?)
        {
            let stored = if resumes {
                batches.token.stored(&*cluster.backend(*shard)?).await?
            } else {
                raw! {}
            };
            claimed.push((batches, stored));
        }
        let checkpoint = match claimed.first().filter(|_| resumes) {
            Some((_, stored)) => self.checkpoint_in(stored.doc())?,
            None => self.first_checkpoint(cluster).await?,
        };
        let (mut donors, mut recipients) = (BTreeMap::new(), BTreeMap::new());
        for (shard, frontier, time) in checkpoint.donors {
            let source =
                Source::new(cluster, &self.original, shard, self.ranges.clone(), checkpoint.is_by_key)
                    .await?;
            let changes = Changes::since(source.backend.clone(), self.original.namespace().clone(), time);
            donors.insert(shard, Donor::new(source, changes, frontier));
        }
        for ((shard, ranges), (batches, stored)) in self.incoming.into_iter().zip(claimed) {
            let source =
                Source::new(cluster, &self.target, shard, ranges.joined(), checkpoint.is_by_key).await?;
            let count = |id: &ObjectId| stored.doc().doc("counts")?.int(&id.to_hex());
            let documents: Counts = ranges.iter().map(|(_, id)| (*id, count(id).unwrap_or(0))).collect();
            let watch = || Incoming::new(cluster, self.target.namespace(), shard, &ranges);
            let incoming = self.target.record.temporary.is_none().then(watch);
            recipients.insert(shard, Recipient { source, batches, ranges, documents, incoming });
        }
        Ok(Copy {
            copied: Default::default(),
            id: self.id,
            is_by_key: checkpoint.is_by_key,
            target: self.target,
            destinations: self.destinations,
            donors,
            recipients,
            verifying: None,
        })
    }

    fn checkpoint_in(&self, token: Doc) -> Result<Checkpoint> {
        let stored = token.doc("checkpoint").map(|stored| bson::deserialize_from_slice(stored.bytes()));
        let own = stored.transpose()?.filter(|checkpoint: &Checkpoint| checkpoint.id == self.id);
        own.ok_or_else(|| Error::new(Code::HISTORY_LOST, "the copy stopped before its first checkpoint"))
    }

    async fn first_checkpoint(&self, cluster: &Cluster) -> Result<Checkpoint> {
        let start = async |shard| {
            let changes = Changes::start(cluster.backend(shard)?, self.original.namespace().clone()).await?;
            Ok::<_, Error>((shard, Frontier::Start, changes.time))
        };
        let donors = try_join_all(self.donors.iter().map(start)).await?;
        let is_by_key = match donors[..] {
            [(donor, _, time)] if self.target.record.temporary.is_none() => {
                self.prefers_key(cluster, donor, time).await?
            }
            // Only `_id` gives the original and its draft one order, which the verification needs.
            _ => false,
        };
        Ok(Checkpoint { id: self.id, is_by_key, donors })
    }

    /// The key's index gives only the wanted documents. But by a hashed key each is on a page of its own,
    /// so a large share of a collection is read faster by `_id`, which mostly follows the stored order.
    async fn prefers_key(&self, cluster: &Cluster, donor: ShardId, time: Timestamp) -> Result<bool> {
        let Some(bytes) = self.bytes.filter(|&bytes| bytes >= SMALL_BYTES) else { return Ok(true) };
        let size = async |shard| size_of(&*cluster.backend(shard)?, self.original.namespace()).await;
        let sizes = try_join_all(self.incoming.keys().copied().chain([donor]).map(size)).await?;
        if bytes * WHOLE_SCAN_SHARE < sizes.iter().map(|size| size.bytes).sum() {
            return Ok(true);
        }
        let chunks = self.ranges.iter().flat_map(|range| self.original.chunks.within(range));
        // A scan by the key can't pause among the documents of one key.
        if chunks.into_iter().any(|chunk| chunk.marks.is_jumbo) {
            return Ok(false);
        }
        let stride = async |ranges, is_by_key| {
            Source::new(cluster, &self.original, donor, ranges, is_by_key).await?.stride(time).await
        };
        let whole = vec![self.original.pattern.full_range()];
        let (by_key, by_id) = tokio::try_join!(stride(self.ranges.clone(), true), stride(whole, false))?;
        Ok(by_key <= PAGE_RECORDS.max(by_id * STRIDE_MARGIN))
    }
}
