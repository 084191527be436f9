//! What a copy takes from where to where, in which order, and from which point.

use std::collections::BTreeMap;
use std::sync::Arc;

use bson::oid::ObjectId;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::super::fencing_token::Counts;
use super::Copy;
use super::access::CopyAccess;
use super::donor::{Donor, Frontier};
use super::recipient::Recipient;
use crate::core::error::{Code, Error, Result};
use crate::core::key::{KeyRange, RangeMap};
use crate::core::routing::{Collection, ShardId, ShardSet};
use crate::core::wire::{Doc, Timestamp, read_record};

pub struct Plan {
    pub original: Arc<Collection>,
    pub donors: ShardSet,
    /// What to read on each donor, by the original's key.
    pub ranges: Vec<KeyRange>,
    /// A move's target is the original itself. Resharding's is the temporary resharding collection.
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
    /// Whether a document fails the copy if its donor doesn't own it.
    pub refuses_misplaced: bool,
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
    pub async fn begin<L: CopyAccess>(self, leader: &L, resumes: bool) -> Result<Copy<L>> {
        let claim = |&shard| leader.claim(&self.target, shard, self.token);
        let mut claimed = Vec::new();
        for (shard, batches) in self.incoming.keys().zip(try_join_all(self.incoming.keys().map(claim)).await?)
        {
            let stored = if resumes {
                leader.stored_with_token(&batches, *shard).await?
            } else {
                raw! {}
            };
            claimed.push((batches, stored));
        }
        let checkpoint = match claimed.first().filter(|_| resumes) {
            Some((_, stored)) => self.checkpoint_in(stored.doc())?,
            None => self.first_checkpoint(leader).await?,
        };
        let (mut donors, mut recipients) = (BTreeMap::new(), BTreeMap::new());
        for (shard, frontier, time) in checkpoint.donors {
            let source =
                leader.source(&self.original, shard, self.ranges.clone(), checkpoint.is_by_key).await?;
            let changes = leader.changes_since(&source, time);
            donors.insert(shard, Donor::new(source, changes, frontier));
        }
        for ((shard, ranges), (batches, stored)) in self.incoming.into_iter().zip(claimed) {
            let source = leader.source(&self.target, shard, ranges.joined(), checkpoint.is_by_key).await?;
            let count = |id: &ObjectId| stored.doc().doc("counts")?.int(&id.to_hex());
            let documents: Counts = ranges.iter().map(|(_, id)| (*id, count(id).unwrap_or(0))).collect();
            let watch = || leader.watch(self.target.namespace(), shard, &ranges);
            let incoming = self.target.record.temporary.is_none().then(watch);
            recipients.insert(shard, Recipient { source, batches, ranges, documents, incoming });
        }
        Ok(Copy {
            copied: Default::default(),
            id: self.id,
            is_by_key: checkpoint.is_by_key,
            target: self.target,
            destinations: self.destinations,
            must_own: self.refuses_misplaced.then_some(self.original),
            donors,
            recipients,
            verifying: None,
        })
    }

    fn checkpoint_in(&self, token: Doc) -> Result<Checkpoint> {
        let stored = token.doc("checkpoint").map(|stored| read_record(stored.bytes()));
        let own = stored.transpose()?.filter(|checkpoint: &Checkpoint| checkpoint.id == self.id);
        own.or_else(|| self.checkpoint_at_swap())
            .ok_or_else(|| Error::new(Code::HISTORY_LOST, "the copy stopped before its first checkpoint"))
    }

    /// An old layout was a complete copy when it was set aside.
    fn checkpoint_at_swap(&self) -> Option<Checkpoint> {
        let record = &self.target.record;
        let donors = record.copied.iter().map(|&(shard, time)| (shard, Frontier::End, time)).collect();
        record.old_layout_of.is_some().then_some(Checkpoint { id: self.id, is_by_key: false, donors })
    }

    async fn first_checkpoint<L: CopyAccess>(&self, leader: &L) -> Result<Checkpoint> {
        let starting = self.donors.iter().map(|shard| leader.mark_start(shard, self.original.namespace()));
        let times = try_join_all(starting).await?;
        let donors =
            Vec::from_iter(self.donors.iter().zip(times).map(|(shard, time)| (shard, Frontier::Start, time)));
        let is_by_key = match donors[..] {
            [(donor, _, time)] if self.target.record.temporary.is_none() => {
                leader.prefers_key(self, donor, time).await?
            }
            // Only `_id` gives the original and the temporary resharding collection one order, which the
            // verification needs.
            _ => false,
        };
        Ok(Checkpoint { id: self.id, is_by_key, donors })
    }
}
