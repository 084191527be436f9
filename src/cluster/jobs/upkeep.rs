//! Raises the catalog and its collections to the present format, and takes out of it what is older than the retry window.

use std::collections::BTreeSet;
use std::time::Duration;

use rand::seq::IteratorRandom;
use tokio::time::{Instant, sleep};

use super::leader::Leader;
use crate::core::error::Result;
use crate::core::routing::records::CATALOG_FORMAT;
use crate::core::routing::{Namespace, OrderingEvent};
use crate::core::task::Task;

const PERIOD: Duration = Duration::from_secs(5);
/// The most collections whose upgrade is queued in one round.
const UPGRADES_MAX: usize = 20;
/// Each note leads to a change of the routing when it expires.
const NOTE_PERIOD: Duration = Duration::from_secs(60);

struct Upkeep<'a> {
    leader: &'a Leader,
    /// No version up to this one needs a note.
    noted: i64,
    next_note: Instant,
}

/// Runs for as long as the leader leads.
pub async fn run(leader: &Leader) {
    let mut upkeep = Upkeep { leader, noted: 0, next_note: Instant::now() };
    loop {
        if let Err(error) = upkeep.round().await {
            tracing::warn!(%error, "can't tidy the catalog yet");
        }
        sleep(PERIOD).await;
    }
}

impl Upkeep<'_> {
    async fn round(&mut self) -> Result<()> {
        let cluster = &self.leader.cluster;
        if cluster.table().format < CATALOG_FORMAT {
            // Waiting only keeps such a proxy in service. One that is missed loses its leases.
            if !cluster.catalog.older_proxies().await?.is_empty() {
                return Ok(());
            }
            self.upgrade().await?;
            cluster.exclude_older_proxies(&cluster.table().shard_ids()).await?;
        }
        self.upgrade_collections().await?;
        let version = cluster.table().version;
        if version > self.noted && Instant::now() >= self.next_note {
            cluster.catalog.note_age(version).await?;
            (self.noted, self.next_note) = (version, Instant::now() + NOTE_PERIOD);
        }
        match cluster.catalog.newest_expired().await? {
            Some(expired) => self.expire(expired).await,
            None => Ok(()),
        }
    }

    /// The records of format 1 stay as they are, until they expire.
    async fn upgrade(&self) -> Result<()> {
        let raise = self.leader.commit(|change| {
            change.format = CATALOG_FORMAT;
            // Change streams learn from this since when the shards have shared a clock.
            if change.table.shards().len() > 1 {
                let times = vec![(change.table.default_shard(), self.leader.cluster.clock.now())];
                change.put_ordering_point(&Namespace::everything(), times, OrderingEvent::Data {});
            }
            Ok(())
        });
        raise.await.map(|_| tracing::info!(format = CATALOG_FORMAT, "raised the catalog's format"))
    }

    /// Each collection of format 1 needs a short pause, to begin with the constraints across shards.
    async fn upgrade_collections(&self) -> Result<()> {
        let (table, catalog) = (self.leader.cluster.table(), &self.leader.cluster.catalog);
        let records = table.collections().map(|own| &own.record);
        let old =
            records.filter(|own| own.unique_ids.is_none() && own.temporary.is_none() && !own.unsplittable);
        let mut old = BTreeSet::from_iter(old.map(|own| &own.namespace));
        if old.is_empty() {
            return Ok(());
        }
        for job in catalog.unfinished_jobs().await? {
            if matches!(job.task, Task::Shard(_) | Task::UniqueIds { .. }) {
                old.remove(&job.scope);
            }
        }
        // Those that fail, because a shard is down say, mustn't keep the others waiting.
        let chosen = old.into_iter().choose_multiple(&mut rand::rng(), UPGRADES_MAX);
        for namespace in chosen {
            catalog.queue_job(namespace.clone(), Task::UniqueIds { are_unique: None }).await?;
        }
        Ok(())
    }

    async fn expire(&mut self, expired: i64) -> Result<()> {
        let expire = self.leader.commit(|change| {
            change.expired = change.expired.max(expired);
            Ok(())
        });
        let table = expire.await?;
        // This change leaves nothing to expire, so an idle cluster comes to rest.
        if table.version == self.noted + 1 {
            self.noted = table.version;
        }
        self.leader.cluster.catalog.delete_expired(expired).await
    }
}
