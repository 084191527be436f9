//! Lets reads skip the ledger of a shard that has never had an intent.
//!
//! A proxy believes that for [`UNUSED_FOR`] from the start of a sweep that found no switch. So a shard's first
//! commit makes the switch, and waits until that belief has run out in every other proxy.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::sync::OnceCell;
use tokio::time::sleep;

use super::{Cluster, Shard};
use crate::cluster::fence::access::{GateAccess, ReadLevel};
use crate::cluster::fence::doubts::UNUSED_FOR;
use crate::cluster::fence::ledger::{LEDGER, SWITCH};
use crate::core::command::majority;
use crate::core::error::{Error, Result};
use crate::core::routing::{OWN_DATABASE, ShardId};
use crate::core::wire::DocBuf;
use crate::support::clock::Moment;

/// This allows for the proxies' clocks running at different rates.
const MARGIN: Duration = Duration::from_millis(100);
/// This field of the switch says that the wait is over, so that a proxy which starts later needn't repeat it.
const ANNOUNCED: &str = "announced";

/// It holds for one registration, since a shard that has been restored may have lost its switch.
#[derive(Default)]
pub(super) struct Announcement {
    registration: Option<Arc<str>>,
    /// From this moment on, every proxy looks for intents on the shard.
    at: OnceCell<Moment>,
}

impl Shard {
    /// Whether a read has to look for commits that have been decided, and have yet to land here.
    pub fn may_have_intents(&self) -> bool {
        self.announcement.load().at.initialized() || !self.is_known_unused()
    }

    /// Gives the switch, once a majority has it.
    async fn update_switch(&self, update: DocBuf) -> Result<DocBuf> {
        let command = raw! {
            "findAndModify" => LEDGER, "query" => raw! { "_id" => SWITCH }, "update" => update, "upsert" => true,
            "new" => true, "writeConcern" => majority(),
        };
        let reply = self.backend.run(OWN_DATABASE, command).await?;
        Ok(reply.doc().doc("value").map(|switch| reply.share(switch)).unwrap_or_default())
    }

    /// Whether no other proxy can have a lease. One that registers later believes only its later sweeps.
    async fn has_no_other_proxy(&self) -> Result<bool> {
        let ((gate, _), own) = (self.read_gate(ReadLevel::Linearizable).await?, self.name_prefix());
        let expiring = gate.revoked.iter().filter(|(_, revocation)| revocation.killed.is_none());
        Ok(gate.proxies.keys().chain(expiring.map(|(name, _)| name)).all(|name| name.starts_with(&own)))
    }
}

impl Cluster {
    /// Returns once every proxy looks for intents on these shards. If it is cut short, the next call waits only
    /// for the rest of the time.
    pub async fn announce_intents(&self, shards: impl Iterator<Item = ShardId>) -> Result<()> {
        let announce = async |id| {
            let shard = self.shard(id)?;
            let (registration, mut own) = (shard.registered_name(), shard.announcement.load_full());
            if own.registration != registration {
                own = Arc::new(Announcement { registration, at: OnceCell::new() });
                shard.announcement.store(own.clone());
            }
            let at = *own.at.get_or_try_init(|| Box::pin(self.begin_announcing(&shard))).await?;
            // Even a sleep of no length would wait for the timer's next tick.
            if Moment::now() < at {
                sleep(at.since(Moment::now())).await;
            }
            Ok::<_, Error>(())
        };
        try_join_all(shards.map(announce)).await.map(drop)
    }

    /// Gives the moment from which every proxy looks.
    async fn begin_announcing(&self, shard: &Arc<Shard>) -> Result<Moment> {
        let switch = shard.update_switch(raw! { "$setOnInsert" => raw! { "paused" => 0 } }).await?;
        if switch.doc().flag(ANNOUNCED) {
            return Ok(Moment::now());
        }
        let wait = if shard.has_no_other_proxy().await? { Duration::ZERO } else { UNUSED_FOR + MARGIN };
        let shard = shard.clone();
        self.spawn(async move {
            sleep(wait).await;
            // If this fails, another proxy's first commit waits once more.
            let _ = shard.update_switch(raw! { "$set" => raw! { ANNOUNCED => true } }).await;
        });
        Ok(Moment::now() + wait)
    }
}
