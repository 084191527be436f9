//! The cluster time, as clients bring it and as replies carry it.

use std::time::Duration;

use super::Cluster;
use crate::core::wire::{Doc, DocBuf};

const COMPARISON_PERIOD: Duration = Duration::from_secs(1);

impl Cluster {
    /// Follows a client's `$clusterTime`, which another proxy may have given it. With authentication the time
    /// must bear some shard's signature. Any other time is left aside, since the client may have it from a
    /// replica set that isn't in the cluster.
    pub fn hear_client(&self, gossiped: Doc) {
        let time = gossiped.get("clusterTime").and_then(|time| time.as_timestamp());
        let Some(time) = time.filter(|time| *time > self.clock.now()) else { return };
        let signature = gossiped.doc("signature").unwrap_or(Doc::EMPTY);
        if self.fence.shards().values().any(|shard| shard.backend.gossip().has_signed(time, signature)) {
            self.clock.advance_for_client(time);
        }
    }

    /// Adds `$clusterTime` and `operationTime` to a reply that the proxy has built.
    pub fn stamp(&self, reply: DocBuf) -> DocBuf {
        if reply.doc().has("$clusterTime") {
            return reply;
        }
        let Ok(signer) = self.default_backend() else { return reply };
        let now = Some(self.clock.now()).filter(|now| now.time > 0);
        let missing = now.filter(|_| !reply.doc().has("operationTime"));
        let mut stamped = reply.into_builder();
        if now.is_some() {
            signer.gossip().stamp(stamped.put("operationTime", missing));
        }
        stamped.finish()
    }

    pub(super) async fn compare_wall_clocks(&self) {
        loop {
            self.clock
                .compare_wall_clocks(self.backends().iter().map(|backend| backend.gossip().wall_lead()));
            tokio::time::sleep(COMPARISON_PERIOD).await;
        }
    }
}
