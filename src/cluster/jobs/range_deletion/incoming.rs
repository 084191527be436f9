//! Saves what a direct client has written to a move's copy, before the move replaces that copy.

use std::sync::Arc;
use std::time::Duration;

use bson::oid::ObjectId;
use tokio::sync::{Mutex, Notify};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::super::leader::Leader;
use super::bypass::Watch;
use super::machine::{self, Look};
use crate::cluster::context::Cluster;
use crate::core::error::{Error, Result};
use crate::core::key::RangeMap;
use crate::core::routing::{Namespace, ShardId};
use crate::core::wire::DocBuf;

/// The watch keeps this close to the present, so that a round in a critical section has little to read.
const PERIOD: Duration = Duration::from_millis(500);

/// A watch over the ranges that one move is copying to one shard.
pub struct Incoming {
    shared: Arc<Shared>,
    _following: AbortOnDropHandle<()>,
}

struct Shared {
    cluster: Arc<Cluster>,
    namespace: Namespace,
    shard: ShardId,
    ids: Vec<ObjectId>,
    has_grown: Notify,
    /// Without a watch, the next look begins at the time that the catalog has for the ranges.
    seen: Mutex<Option<(Watch, Look)>>,
}

impl Incoming {
    pub fn new(
        cluster: &Arc<Cluster>,
        namespace: &Namespace,
        shard: ShardId,
        ranges: &RangeMap<ObjectId>,
    ) -> Self {
        let (cluster, namespace) = (cluster.clone(), namespace.clone());
        let ids = ranges.iter().map(|(_, id)| *id).collect();
        let shared = Arc::new(Shared {
            cluster,
            namespace,
            shard,
            ids,
            has_grown: Notify::new(),
            seen: Mutex::default(),
        });
        let follower = shared.clone();
        let following = tokio::spawn(async move {
            loop {
                follower.has_grown.notified().await;
                sleep(PERIOD).await;
                // The next look, or the next save, tries again.
                let _ = follower.look(&mut *follower.seen.lock().await).await;
            }
        });
        Incoming { shared, _following: AbortOnDropHandle::new(following) }
    }

    /// The stream has to pass over the move's own inserts, and does so in the background.
    pub fn catch_up_soon(&self) {
        self.shared.has_grown.notify_one();
    }

    /// Call it after a transaction has read the copies, and before it deletes them. It then covers all
    /// that the transaction has seen, and a later write conflicts with the delete.
    pub async fn save(&self, copies: &[DocBuf]) -> Result<()> {
        let mut seen = self.shared.seen.lock().await;
        self.shared.look(&mut seen).await?.notes.save(&self.shared.cluster, copies).await
    }

    /// Stores how far the watch has come, so that the oplog needn't reach further back.
    pub async fn record(&self, leader: &Leader) -> Result<()> {
        let mut seen = self.shared.seen.lock().await;
        let Some((_, look)) = seen.take() else { return Ok(()) };
        leader.commit(|change| machine::record(change, &self.shared.namespace, &look)).await.map(drop)
    }
}

impl Shared {
    async fn look<'s>(&self, seen: &'s mut Option<(Watch, Look)>) -> Result<&'s mut Watch> {
        let (mut watch, mut look) = seen.take().map_or_else(|| self.begin(), Ok)?;
        // Once the shard has failed to show its writes, every copy that differs is saved.
        if !look.problems.iter().any(|problem| problem.is_blind) {
            let problems = watch.problems(&self.cluster).await?;
            if problems.iter().any(|problem| problem.is_blind) {
                watch.notes.doubt();
            }
            look.problems.extend(problems);
            look.time = watch.marked();
        }
        Ok(&mut seen.insert((watch, look)).0)
    }

    fn begin(&self) -> Result<(Watch, Look)> {
        let table = self.cluster.table();
        let collection = table.sharded(&self.namespace)?;
        let mut ranges = super::ranges_on(collection, self.shard);
        ranges.retain(|own| self.ids.contains(&own.record.id));
        if ranges.is_empty() {
            return Err(Error::internal("the move isn't announced"));
        }
        Ok((Watch::new(&self.cluster, collection, &ranges)?, Look::of(&ranges)))
    }
}
