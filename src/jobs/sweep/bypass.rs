//! Notices writes that reached a leftover range without going through a proxy, so that the sweep
//! deletes only what a move left there.

use std::sync::Arc;

use super::super::changes::Changes;
use super::super::collections::{id_of, naming, with_ids};
use crate::backend::Backend;
use crate::error::{Code, Result};
use crate::fence::Fence;
use crate::key::KeyRange;
use crate::routing::records::ForeignRecord;
use crate::routing::{Collection, ShardId};
use crate::wire::{DocBuf, Timestamp, ValueBuf, batches};

const BATCH_ID_BYTES_MAX: usize = 1024 * 1024;

pub struct Watch {
    shard: ShardId,
    backend: Arc<Backend>,
    collection: Arc<Collection>,
    range: KeyRange,
    since: Timestamp,
    changes: Changes,
}

impl Watch {
    pub fn new(backend: Arc<Backend>, collection: Arc<Collection>, leftover: &ForeignRecord) -> Result<Self> {
        let (shard, since, range) =
            (leftover.shard, leftover.untouched, leftover.bounds.range(&collection.pattern)?);
        let changes =
            Changes::since(backend.clone(), collection.namespace().clone(), since).without_deletes();
        Ok(Watch { shard, backend, collection, range, since, changes })
    }

    /// Why the range must not be deleted, going by every write until now.
    pub async fn problem(&mut self, fence: &Fence) -> Result<Option<String>> {
        let result = self.strays(fence).await;
        let shard = &self.backend.name;
        match result {
            Ok(ids) if ids.is_empty() => Ok(None),
            Ok(ids) => Ok(Some(format!(
                "{} was written on {shard} around the proxy, in a range which that shard doesn't own; \
                 send that client to a proxy, and repeat the writes that are wanted there",
                naming(&ids)
            ))),
            Err(error) if error.is(Code::HISTORY_LOST) => Ok(Some(format!(
                "the oplog of {shard} no longer shows whether the range was written around the proxy; \
                 make sure that no client connects to that shard directly"
            ))),
            Err(error) => Err(error),
        }
    }

    async fn strays(&mut self, fence: &Fence) -> Result<Vec<ValueBuf>> {
        self.changes.mark().await?;
        loop {
            let events = self.changes.read().await?;
            let mut written: Vec<_> =
                events.documents.into_iter().filter(|(_, time)| *time > self.since).collect();
            let suspects = self.in_range(&written).await?;
            if !suspects.is_empty() {
                // A struck proxy's late write was never acknowledged, and is to be swept away.
                let spans = fence.quarantines(self.shard).await?;
                let is_late = |time| {
                    spans.iter().any(|&(from, until)| from < time && until.is_none_or(|until| time <= until))
                };
                written.retain(|(_, time)| !is_late(*time));
                let strays = self.in_range(&written).await?;
                if !strays.is_empty() {
                    return Ok(strays);
                }
                let (namespace, shard) = (self.collection.namespace(), &self.backend.name);
                tracing::warn!(%namespace, shard, "deleting {} as a struck proxy's late write", naming(&suspects));
            }
            if events.has_marker {
                return Ok(Vec::new());
            }
        }
    }

    /// Events don't carry the key, so the documents are looked up.
    async fn in_range(&self, written: &[(ValueBuf, Timestamp)]) -> Result<Vec<ValueBuf>> {
        let (namespace, pattern) = (self.collection.namespace(), &self.collection.pattern);
        let ids: Vec<ValueBuf> = written.iter().map(|(id, _)| id.clone()).collect();
        let is_in_range =
            |found: &&DocBuf| pattern.key_of(found.doc()).is_ok_and(|key| self.range.contains(&key));
        let mut inside = Vec::new();
        for ids in batches(&ids, BATCH_ID_BYTES_MAX, |id| id.value().bytes.len() + 8) {
            let find = raw! { "find" => namespace.collection(), "filter" => with_ids(ids), "projection" => pattern.projection() };
            inside.extend(
                self.backend
                    .read(namespace.database(), find)
                    .await?
                    .iter()
                    .filter(is_in_range)
                    .filter_map(id_of),
            );
        }
        Ok(inside)
    }
}
