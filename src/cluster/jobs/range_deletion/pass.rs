//! One pass over the orphan ranges of one move, under one fencing token.

use std::sync::Arc;
use std::time::Instant;

use bson::oid::ObjectId;

use super::super::batches::Batches;
use super::super::collections::id_of;
use super::super::fencing_token::{Counts, Role, orphan_count_changes};
use super::super::leader::Leader;
use super::super::pace::MOST;
use super::super::scan::Source;
use super::backlog::Backlog;
use super::bypass::Watch;
use super::machine::Outcome;
use crate::cluster::context::Cluster;
use crate::core::error::Result;
use crate::core::key::RangeMap;
use crate::core::routing::{Collection, OrphanRange};
use crate::core::wire::{DocBuf, ValueBuf, batches};

const BATCH_ID_BYTES_MAX: usize = 1024 * 1024;

pub struct Pass {
    source: Source,
    ranges: RangeMap<ObjectId>,
    batches: Batches,
    watch: Watch,
    backlog: Backlog,
}

impl Pass {
    /// The ranges are all on one shard.
    pub async fn claim(
        leader: &Leader,
        collection: &Arc<Collection>,
        orphaned: &[&OrphanRange],
        watch: Watch,
    ) -> Result<Self> {
        let (cluster, shard) = (&leader.cluster, orphaned[0].record.shard);
        let ranges: RangeMap<_> = orphaned.iter().map(|left| (left.range.clone(), left.record.id)).collect();
        let source = Source::new(cluster, collection, shard, ranges.joined(), true).await?;
        let mut batches =
            Batches::claim(cluster, collection, shard, Role::RangeDeletion, leader.draw_token()).await?;
        if cluster.settings.delete_pause_ms > 0 {
            batches.pace.keep_steady();
        }
        let changes = orphan_count_changes(&source.backend, collection.namespace()).await?;
        let documents =
            |left: &&OrphanRange| left.record.documents + changes.get(&left.record.id).unwrap_or(&0);
        let mut sizes = Vec::from_iter(orphaned.iter().map(|left| (left.range.clone(), documents(left))));
        sizes.sort_by(|(a, _), (b, _)| a.min.cmp(&b.min));
        let backlog = Backlog::new(cluster, (&source, shard), sizes, batches.token.time).await?;
        batches.pace.leave_out(backlog.counted_indexes(&source));
        Ok(Pass { source, ranges, batches, watch, backlog })
    }

    /// Deletes one batch, or finds that none is left.
    pub async fn delete(&mut self, cluster: &Cluster) -> Result<Outcome> {
        loop {
            let mut listed = Ok(());
            if self.backlog.rest().len() < MOST && !self.backlog.is_complete() {
                listed = self.backlog.refill(&self.source, &self.ranges, self.batches.token.time).await;
            }
            if listed.is_ok() && !self.backlog.rest().is_empty() {
                return self.delete_batch(cluster).await;
            }
            // A write around the proxy is the likely cause of a failure too, and its message has the cure.
            if let Some(blocked) = self.check(cluster).await? {
                return Ok(blocked);
            }
            listed?;
            if self.backlog.is_complete() {
                // This proves that we still had the token when the ranges were empty.
                self.batches.token.commit().await?;
                return Ok(Outcome::Empty(self.batches.token.time));
            }
        }
    }

    async fn delete_batch(&mut self, cluster: &Cluster) -> Result<Outcome> {
        let mut tries = 1;
        loop {
            self.batches.pace.wait().await;
            let fitting = self.batches.pace.first(self.backlog.rest(), |listed| listed.dirtied);
            let batch = batches(fitting, BATCH_ID_BYTES_MAX, |listed| listed.id.value().bytes.len()).next();
            let ids = Vec::from_iter(batch.unwrap_or_default().iter().map(|listed| listed.id.clone()));
            match self.transact(&ids, cluster).await {
                Ok(outcome) => {
                    self.backlog.take(ids.len());
                    return Ok(outcome);
                }
                Err(error) => self.batches.recover(ids.len(), tries, error).await?,
            }
            tries += 1;
        }
    }

    /// Finds and deletes in one transaction, so that an `_id` can't come to mean another document in between.
    async fn transact(&mut self, ids: &[ValueBuf], cluster: &Cluster) -> Result<Outcome> {
        let (mut counts, mut doomed) = (Counts::new(), Vec::new());
        let projection = self.source.collection.pattern.projection();
        let all = self.batches.find(&self.source, ids, projection).await?;
        for found in &all {
            let key = self.source.collection.pattern.key_of(found.doc());
            if let Some(range) = key.ok().and_then(|key| self.ranges.get(&key)) {
                *counts.entry(*range).or_default() -= 1;
                doomed.extend(id_of(found));
            }
        }
        // The check covers all that the transaction's snapshot has, and a later write conflicts with the
        // delete. It comes first because it writes a marker, which could wait for the cache that the delete pins.
        if let Some(stop) = self.check_and_save(cluster, &all).await.transpose() {
            self.batches.token.abort().await;
            return stop;
        }
        let began = Instant::now();
        self.batches.delete(&self.source, &doomed).await?;
        let time = began.elapsed();
        self.batches.commit(&counts).await?;
        self.batches.pace.took(ids.len(), time);
        Ok(Outcome::Done)
    }

    async fn check_and_save(&mut self, cluster: &Cluster, found: &[DocBuf]) -> Result<Option<Outcome>> {
        match self.check(cluster).await? {
            None => self.watch.notes.save(cluster, found).await.and(Ok(None)),
            blocked => Ok(blocked),
        }
    }

    async fn check(&mut self, cluster: &Cluster) -> Result<Option<Outcome>> {
        let problems = self.watch.problems(cluster).await?;
        Ok((!problems.is_empty()).then_some(Outcome::Blocked(problems)))
    }
}
