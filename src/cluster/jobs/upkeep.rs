//! Raises the catalog and its collections to the present format, and takes out of it what is older than the retry window.

use std::collections::BTreeMap;
use std::time::Duration;

use rand::seq::IteratorRandom;
use tokio::time::{Instant, sleep};

use super::leader::Leader;
use crate::core::error::Result;
use crate::core::routing::records::{CATALOG_FORMAT, CollectionRecord};
use crate::core::routing::{Namespace, OrderingEvent};
use crate::core::task::Task;

const PERIOD: Duration = Duration::from_secs(5);
/// The most jobs that one round queues.
const JOBS_MAX: usize = 20;
/// An `$out` whose staging collection is this old is taken to have died with its proxy.
const STAGING_AGE_MAX: Duration = Duration::from_secs(24 * 60 * 60);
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
        self.tend_collections().await?;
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

    /// Queues the jobs that collections need, unless they have such a job already.
    async fn tend_collections(&self) -> Result<()> {
        let (table, catalog) = (self.leader.cluster.table(), &self.leader.cluster.catalog);
        let needed = table.collections().filter_map(|own| Some((own.namespace(), task_for(&own.record)?)));
        let mut needed = BTreeMap::from_iter(needed);
        if needed.is_empty() {
            return Ok(());
        }
        for job in catalog.unfinished_jobs().await? {
            if matches!(job.task, Task::Shard(_) | Task::UniqueIds { .. } | Task::Drop { .. }) {
                needed.remove(&job.scope);
            }
        }
        // Those that fail, because a shard is down say, mustn't keep the others waiting.
        let chosen = needed.into_iter().choose_multiple(&mut rand::rng(), JOBS_MAX);
        for (namespace, task) in chosen {
            catalog.queue_job(namespace.clone(), task).await?;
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

fn task_for(record: &CollectionRecord) -> Option<Task> {
    let age = record.namespace.staged_at().map(|made| bson::DateTime::now().saturating_duration_since(made));
    if age > Some(STAGING_AGE_MAX) {
        return Some(Task::Drop { uuid: None });
    }
    // A collection of format 1 needs a short pause, to begin with the constraints across shards.
    let is_old = record.unique_ids.is_none() && record.temporary.is_none() && !record.unsplittable;
    is_old.then_some(Task::UniqueIds { are_unique: None })
}
