//! Notices the orphans that something else has deleted, in a range that has left the shard. A direct client
//! that did so was told that the documents are gone, though they live on at their owner. A TTL index that did
//! so may have misled a cursor or a change stream.
//!
//! Reading every delete would cost the shard nearly as much as the range deletion does. So the oplog is read
//! only if that has met fewer documents than the move left, or other direct writes may hide the difference.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::super::changes::{Changes, Operation, Written};
use super::super::collections::{expired_on, id_of, indexes, keys_of, naming, with_ids};
use super::super::fencing_token::orphan_count_changes;
use super::super::last_writes::{entry, unless_lost};
use super::Notes;
use crate::cluster::backend::Backend;
use crate::cluster::context::Cluster;
use crate::core::error::Result;
use crate::core::key::RangeMap;
use crate::core::routing::{Collection, OrphanRange, ShardSet};
use crate::core::wire::{List, Timestamp, ValueBuf};

/// The most `_id`s that are kept for the report of expired orphans.
const NAMED_MAX: usize = 10;

struct Search<'a> {
    cluster: &'a Cluster,
    collection: &'a Collection,
    ranges: &'a [&'a OrphanRange],
    backend: Arc<Backend>,
    /// For each TTL index, a filter for the documents that are due to expire.
    expired: List,
    /// How many of the deleted orphans have a document that lives on and isn't due, and the first few of them.
    survivors: (usize, Vec<ValueBuf>),
}

/// Saves each direct delete for a repair to list, and reports the orphans that have expired. The ranges are all
/// on one shard, and have been emptied.
pub async fn save_direct(
    cluster: &Cluster,
    collection: &Arc<Collection>,
    ranges: &[&OrphanRange],
) -> Result<()> {
    let Some(left) = ranges[0].record.left else { return Ok(()) };
    let (backend, namespace) = (cluster.backend(ranges[0].record.shard)?, collection.namespace());
    let changes = orphan_count_changes(&backend, namespace).await?;
    let shortfall = |own: &&OrphanRange| own.record.documents + changes.get(&own.record.id).unwrap_or(&0);
    let missing: i64 = ranges.iter().map(|own| shortfall(own).max(0)).sum();
    if missing == 0 && !Notes::new(backend.clone(), collection, ranges).raise_doubt().await? {
        return Ok(());
    }
    let expired = expired_on(&backend, &indexes(&backend, namespace).await?).await?;
    let mut search = Search {
        cluster,
        collection,
        ranges,
        backend: backend.clone(),
        expired,
        survivors: Default::default(),
    };
    unless_lost(cluster, namespace, &backend, search.follow(left).await).await?;
    if search.expired.is_empty() || missing == 0 && search.survivors.0 == 0 {
        return Ok(());
    }
    search.report_expiry(missing).await
}

impl Search<'_> {
    async fn follow(&mut self, left: Timestamp) -> Result<()> {
        let (collection, namespace) = (self.collection, self.collection.namespace());
        let chunks = self.ranges.iter().flat_map(|own| collection.chunks.within(&own.range));
        let owners = ShardSet::from_iter(chunks.map(|chunk| chunk.shard));
        let inside: RangeMap<()> = self.ranges.iter().map(|own| (own.range.clone(), ())).collect();
        let mut changes = Changes::since(self.backend.clone(), namespace.clone(), left).only_deletes();
        changes.mark().await?;
        loop {
            let mut events = changes.read().await?;
            events.documents.retain(|written| written.operation == Operation::Delete && written.time > left);
            let ids = Vec::from_iter(events.documents.iter().map(|written| written.id.clone()));
            for owner in owners.iter() {
                let backend = self.cluster.backend(owner)?;
                let keys = keys_of(&backend, (namespace, None), &collection.pattern, &ids).await?;
                let is_owned = |key| inside.get(key).is_some() && collection.chunks.owner(key) == owner;
                let undone =
                    events.documents.iter().filter(|written| keys.get(&written.id).is_some_and(is_owned));
                self.note(undone.collect(), &backend).await?;
            }
            if events.has_marker {
                return Ok(());
            }
        }
    }

    /// Takes the deletes of orphans whose documents are still on `owner`.
    async fn note(&mut self, mut undone: Vec<&Written>, owner: &Backend) -> Result<()> {
        let namespace = self.collection.namespace();
        if !self.expired.is_empty() && !undone.is_empty() {
            let ids = Vec::from_iter(undone.iter().map(|written| written.id.clone()));
            let find = raw! {
                "find" => namespace.collection(), "projection" => raw! { "_id" => 1 },
                "filter" => with_ids(&ids).doc().with("$or", self.expired.clone()),
            };
            let due = owner.read(namespace.database(), find).await?;
            let due = BTreeSet::from_iter(due.iter().filter_map(id_of));
            undone.retain(|written| !due.contains(&written.id));
        }
        let (count, named) = &mut self.survivors;
        *count += undone.len();
        named.extend(undone.iter().map(|written| written.id.clone()).take(NAMED_MAX - named.len()));
        if !self.may_be_direct() {
            return Ok(());
        }
        let entries = Vec::from_iter(undone.iter().map(|written| entry(written, true)));
        self.cluster.catalog.save(namespace, &self.backend.name, &entries).await
    }

    /// No event tells a client's delete from an expiry. Saving both where no such client is known would give the
    /// operator a false conflict for each document whose expiry was put off.
    fn may_be_direct(&self) -> bool {
        let (record, shard) = (&self.collection.record, self.ranges[0].record.shard);
        let has_writer = record.direct_clients.iter().any(|client| client.shard == shard && client.writes);
        self.expired.is_empty() || has_writer || record.allow_direct_clients
    }

    async fn report_expiry(&self, missing: i64) -> Result<()> {
        let (namespace, (count, named)) = (self.collection.namespace(), &self.survivors);
        let mut reason = format!(
            "a TTL index or a direct client deleted {} of the orphans on {}, so a change stream may have shown a \
             second delete for those documents",
            missing.max(*count as i64),
            self.backend.name
        );
        if *count > 0 {
            reason += &format!(
                "; {count} of them live on at their owner, and a cursor from before the move may have missed them, \
                 such as {}",
                naming(named)
            );
        }
        tracing::warn!(%namespace, "{reason}");
        self.cluster.catalog.log_decision("rangeDeletion.expired", namespace, &reason).await
    }
}
