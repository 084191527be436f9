//! Counts the orphans on the shards. A count may be off by one batch of a move.

use futures_util::future::BoxFuture;

use super::super::Router;
use super::Replies;
use crate::cluster::jobs::{orphan_count, orphan_count_changes};
use crate::cluster::session::Caller;
use crate::core::command::Command;
use crate::core::error::Result;
use crate::core::plan::ORPHAN_COUNT_CHANGES;
use crate::core::routing::{Collection, ShardId, ShardSet};
use crate::core::wire::{Builder, Doc, DocBuf};

impl Router {
    /// Runs a pipeline again, with the counts that its plan needs as a variable.
    pub(in crate::server::execute) fn with_orphan_counts<'a>(
        &'a self,
        caller: &'a Caller<'a>,
        collection: &'a Collection,
    ) -> BoxFuture<'a, Result<DocBuf>> {
        Box::pin(async move {
            let mut changes = Builder::new();
            let holders: ShardSet =
                collection.record.orphaned.iter().map(|orphaned| orphaned.shard).collect();
            for shard in holders.iter() {
                let backend = caller.cluster.backend(shard)?;
                for (range, change) in
                    caller.in_time(orphan_count_changes(&backend, collection.namespace())).await?
                {
                    changes.put(range.to_hex(), change);
                }
            }
            let body = caller.command.body;
            let body = body.with(
                "let",
                body.doc("let").unwrap_or(Doc::EMPTY).with(ORPHAN_COUNT_CHANGES, changes.finish()),
            );
            let command = Command { body: body.doc(), ..*caller.command };
            self.outside_transaction(&Caller { command: &command, ..*caller }).await
        })
    }
}

impl Replies<'_> {
    pub(super) async fn orphan_count(&self, collection: &Collection, shard: ShardId) -> Result<i64> {
        orphan_count(self.caller.cluster, collection, shard).await
    }
}
