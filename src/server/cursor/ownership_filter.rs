//! The ownership filter, applied in the proxy, for a `find` that was sent without one.

use std::sync::Arc;

use crate::cluster::fence::Routes;
use crate::core::routing::{Collection, ShardId, Table};
use crate::core::wire::{Doc, DocBuf, List};

/// Drops what a move has brought to a shard since the cursor was opened. The old owner still gives those
/// documents, since its copy stays for as long as the cursor does.
pub struct OwnershipFilter {
    pub routes: Arc<Routes>,
    /// The table that the cursor pins, and its collection there.
    pub table: Arc<Table>,
    pub collection: Arc<Collection>,
}

impl OwnershipFilter {
    /// Returns the batch without its orphans, or `None` if the routing hasn't changed. Call it after the
    /// batch has arrived: a move copies nothing before this proxy has loaded its announcement.
    pub(super) fn sift(&self, shard: ShardId, batch: Doc) -> Option<DocBuf> {
        if self.table.routes_alike(&self.routes.table(), self.collection.namespace()) {
            return None;
        }
        let Collection { pattern, chunks, .. } = &*self.collection;
        // No move carries a document without a valid key.
        let is_orphan = |document| pattern.key_of(document).is_ok_and(|key| chunks.owner(&key) != shard);
        Some(batch.docs().filter(|&document| !is_orphan(document)).collect::<List>().into_doc())
    }
}
