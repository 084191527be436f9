//! Gives the real copy driver its modelled donors and recipients.

use std::sync::Arc;

use bson::oid::ObjectId;

use super::leader::Leader;
use super::scan::ModelSource;
use super::stream::Stream;
use super::token::FencedSession;
use crate::cluster::jobs::Size;
use crate::cluster::jobs::copy::Plan;
use crate::cluster::jobs::copy::access::{CopyAccess, DirectWriteWatch};
use crate::cluster::jobs::signals::Signals;
use crate::core::error::Result;
use crate::core::key::{KeyRange, RangeMap};
use crate::core::routing::{Collection, Namespace, ShardId};
use crate::core::wire::{DocBuf, Timestamp};
use crate::sim::model::{Role, collection_of};
use crate::sim::world::Safeguard;

/// No client of the model goes around the proxies.
pub struct NoDirectWrites;

impl DirectWriteWatch for NoDirectWrites {
    fn note_inserts(&self) {}

    async fn save_written(&self, _: &[DocBuf]) -> Result<()> {
        Ok(())
    }
}

impl CopyAccess for Leader {
    type Source = ModelSource;
    type Changes = Stream;
    type Batches = FencedSession;
    type Watch = NoDirectWrites;

    async fn claim(&self, target: &Collection, shard: ShardId, token: i64) -> Result<FencedSession> {
        FencedSession::claim(&self.proxy, shard, target, Role::Copy, token).await
    }

    async fn stored_with_token(&self, session: &FencedSession, _: ShardId) -> Result<DocBuf> {
        let checkpoint = session.checkpoint().await?;
        Ok(raw! { "checkpoint" => checkpoint.inspect(|_| self.proxy.world.count("resumed copies")) })
    }

    async fn mark_start(&self, shard: ShardId, _: &Namespace) -> Result<Timestamp> {
        self.proxy.write_marker(shard, self.proxy.world.serial()).await
    }

    async fn prefers_key(&self, _: &Plan, _: ShardId, _: Timestamp) -> Result<bool> {
        Ok(self.proxy.world.chance(50))
    }

    async fn source(
        &self,
        collection: &Arc<Collection>,
        shard: ShardId,
        ranges: Vec<KeyRange>,
        _: bool,
    ) -> Result<ModelSource> {
        Ok(ModelSource::new(&self.proxy, shard, collection, &ranges))
    }

    fn changes_since(&self, source: &ModelSource, mut time: Timestamp) -> Stream {
        if !self.proxy.world.has(Safeguard::ChangesSinceCheckpoint) {
            let missed = self.proxy.link(source.shard).set.primary().events_after(time);
            time = missed.last().map_or(time, |entry| entry.time);
        }
        Stream::since(&self.proxy, source.shard, collection_of(source.collection.namespace()), time)
    }

    fn watch(&self, _: &Namespace, _: ShardId, _: &RangeMap<ObjectId>) -> NoDirectWrites {
        NoDirectWrites
    }

    async fn record_watch(&self, _: &NoDirectWrites) -> Result<()> {
        Ok(())
    }

    async fn count_copied(&self, _: &Signals, _: Size) {}
}
