//! How much a job writes in one transaction, and when, by what the shard shows.
//!
//! Until it commits, a transaction pins each page that it has changed in the shard's cache. Once a
//! fifth of the cache is dirty, every writer waits for room. So a batch is cut by the pages that it
//! can pin, waits while the shard is under pressure, and is ended if it takes too long.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::collections::indexes;
use crate::cluster::backend::Backend;
use crate::cluster::catalog::Catalog;
use crate::cluster::context::Cluster;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Namespace, ShardId};
use crate::core::wire::{Builder, Doc, DocBuf, batches};

const FIRST: usize = 1000;
/// Each commit costs several waits, but a larger one would hold up the shard's replication.
pub const MOST: usize = 4000;
/// A shard that is slow at any size must still get on.
const LEAST: usize = 50;
const QUICK: Duration = Duration::from_millis(100);
const SLOW: Duration = Duration::from_millis(300);
const TIME_LIMIT: Duration = Duration::from_secs(1);
/// A batch of one document can't be halved, and so gets more time. mongod ends a transaction after a minute.
const TIME_LIMIT_MAX: Duration = Duration::from_secs(32);
/// What one entry of an index can pin, if no other of its batch is on the same page.
pub const PAGE_BYTES: usize = 16 * 1024;
/// A batch pins at most this share of the cache, which is what mongod aims to keep dirty.
const PINNED_SHARE: f64 = 0.05;
/// A shard that doesn't show its cache is taken to have this one, since mongod allows none smaller.
const CACHE_BYTES_MIN: f64 = 256.0 * 1024.0 * 1024.0;
/// mongod makes writers evict at 0.20, 0.10 and 0.95 of the cache.
const CACHE_LIMITS: [(&str, f64); 3] = [
    ("tracked dirty bytes in the cache", 0.155),
    ("bytes allocated for updates", 0.095),
    ("bytes currently in the cache", 0.945),
];
const LOOK_PERIOD: Duration = Duration::from_millis(25);
/// Clients alone can keep a shard under pressure for ever.
const WAIT_MAX: Duration = Duration::from_secs(1);

pub struct Pace {
    backend: Arc<Backend>,
    catalog: Arc<Catalog>,
    size: BatchSize,
    indexes: usize,
    gauge: Gauge,
    looked: Instant,
    /// A `serverStatus` without the sections that the gauge doesn't need, which are most of its cost.
    lean_status: Option<DocBuf>,
}

/// What a shard shows of its load.
#[derive(Clone, Copy, Default)]
struct Gauge {
    cache_bytes: f64,
    is_under_pressure: bool,
}

/// Grows while the shard is quick, and shrinks long before a batch would be ended.
struct BatchSize {
    size: usize,
    most: usize,
    time_limit: Duration,
}

impl Pace {
    pub async fn new(cluster: &Cluster, shard: ShardId, namespace: &Namespace) -> Result<Pace> {
        let backend = cluster.backend(shard)?;
        let mut pace = Pace {
            indexes: indexes(&backend, namespace).await?.len(),
            backend,
            catalog: cluster.catalog.clone(),
            size: BatchSize { size: FIRST, most: MOST, time_limit: TIME_LIMIT },
            gauge: Gauge::default(),
            looked: Instant::now(),
            lean_status: None,
        };
        pace.look().await;
        Ok(pace)
    }

    /// Keeps the batches from growing, since that would undo a pause after each of them.
    pub fn keep_steady(&mut self) {
        self.size.most = FIRST;
    }

    /// Leaves this many indexes out of what a batch pins, for work that counts them itself.
    pub fn leave_out(&mut self, indexes: usize) {
        self.indexes = self.indexes.saturating_sub(indexes);
    }

    /// The first of `items` that make a batch. `bytes` gives what each pins apart from its indexes.
    pub fn first<'i, T>(&self, items: &'i [T], bytes: impl Fn(&T) -> usize) -> &'i [T] {
        let pinned = |item: &T| bytes(item) + self.indexes * PAGE_BYTES;
        let most = &items[..items.len().min(self.size.size)];
        batches(most, self.gauge.pinned_bytes_max(), pinned).next().unwrap_or_default()
    }

    /// Waits, for a limited time, until the shard has room for a batch. Never call it in a critical section.
    pub async fn wait(&mut self) {
        let began = Instant::now();
        loop {
            if self.looked.elapsed() >= LOOK_PERIOD {
                self.look().await;
            }
            if !self.gauge.is_under_pressure || began.elapsed() >= WAIT_MAX {
                return;
            }
            sleep(LOOK_PERIOD).await;
        }
    }

    /// The statements of a batch took this long. Its commit waits for other members, whatever its size.
    pub fn took(&mut self, documents: usize, time: Duration) {
        self.size.took(documents, time);
    }

    /// A batch failed with nothing written. If it was too much for the shard, the next is smaller.
    pub fn failed(&mut self, documents: usize, error: &Error) {
        if is_overload(error) {
            tracing::debug!(shard = self.backend.name, documents, %error, "a batch was too much");
            self.size.halve(documents);
        }
    }

    /// Gives the time limit for each statement of a batch.
    pub fn time_limit_ms(&self) -> i64 {
        self.size.time_limit.as_millis() as i64
    }

    /// Without an answer the last gauge stands for the cache's size, and the time limit still holds.
    async fn look(&mut self) {
        let command = self.lean_status.clone().unwrap_or_else(|| raw! { "serverStatus" => 1 });
        self.gauge.is_under_pressure = false;
        if let Ok(status) = self.backend.run("admin", command).await {
            self.gauge = Gauge::of(status.doc());
            self.lean_status.get_or_insert_with(|| lean_status(status.doc()));
        }
        self.gauge.is_under_pressure |= self.is_lagging().await;
        self.looked = Instant::now();
    }

    async fn is_lagging(&self) -> bool {
        let lag = self.backend.lag();
        // The limit is in the catalog, which is worth asking only about a lag that can be over it.
        lag > Duration::from_secs(1)
            && timeout(WAIT_MAX, self.catalog.balancing())
                .await
                .is_ok_and(|settings| settings.is_ok_and(|settings| lag > settings.lag_max))
    }
}

/// How much of the shard's cache a job may keep dirty.
pub async fn pinned_bytes_max(backend: &Backend) -> usize {
    let status = backend.run("admin", raw! { "serverStatus" => 1 }).await;
    status.map(|status| Gauge::of(status.doc())).unwrap_or_default().pinned_bytes_max()
}

fn lean_status(whole: Doc) -> DocBuf {
    let is_needed =
        |name: &[u8]| matches!(name, b"wiredTiger" | b"globalLock" | b"flowControl" | b"$clusterTime");
    let mut command = Builder::new();
    command.put("serverStatus", 1);
    for section in whole.iter().filter(|field| field.value.as_doc().is_some() && !is_needed(field.name)) {
        command.put(section.name, 0);
    }
    command.finish()
}

impl Gauge {
    fn of(status: Doc) -> Gauge {
        let section =
            |name, part| status.doc(name).and_then(|section| section.doc(part)).unwrap_or(Doc::EMPTY);
        let cache =
            |field| section("wiredTiger", "cache").get(field).and_then(|bytes| bytes.as_f64()).unwrap_or(0.0);
        let cache_bytes = cache("maximum bytes configured");
        let is_under_pressure = CACHE_LIMITS.iter().any(|(field, share)| cache(field) > share * cache_bytes)
            || section("globalLock", "currentQueue").int("writers") > Some(0)
            || status.doc("flowControl").is_some_and(|control| control.flag("isLagged"));
        Gauge { cache_bytes, is_under_pressure }
    }

    fn pinned_bytes_max(self) -> usize {
        (self.cache_bytes.max(CACHE_BYTES_MIN) * PINNED_SHARE) as usize
    }
}

impl BatchSize {
    fn took(&mut self, documents: usize, time: Duration) {
        // A small batch says nothing of how a large one would do.
        if time < QUICK {
            self.size = self.size.max(documents * 2).min(self.most);
        } else if time > SLOW {
            self.size = (documents / 2).max(LEAST).min(self.size);
        }
        self.time_limit = TIME_LIMIT;
    }

    fn halve(&mut self, documents: usize) {
        if documents <= 1 {
            self.time_limit = (self.time_limit * 2).min(TIME_LIMIT_MAX);
        }
        self.size = (documents / 2).max(1);
    }
}

/// Whether a batch was too large for the shard's cache, or was ended at its time limit.
pub fn is_overload(error: &Error) -> bool {
    let codes = [Code::TRANSACTION_TOO_LARGE, Code::MAX_TIME_EXPIRED, Code(365, "TemporarilyUnavailable")];
    codes.iter().any(|&code| error.is(code))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fresh() -> BatchSize {
        BatchSize { size: FIRST, most: MOST, time_limit: TIME_LIMIT }
    }

    #[test]
    fn the_size_follows_the_shards_speed_within_bounds() {
        let mut size = fresh();
        size.took(3, Duration::ZERO);
        assert_eq!(size.size, FIRST);
        let sizes = [50, 200, 50, 50, 900, 900, 900, 900, 900, 900, 900, 900].map(|millis| {
            size.took(size.size, Duration::from_millis(millis));
            size.size
        });
        assert_eq!(sizes, [2000, 2000, 4000, 4000, 2000, 1000, 500, 250, 125, 62, 50, 50]);
    }

    #[test]
    fn only_a_batch_of_one_gets_more_time() {
        let mut size = fresh();
        let steps = [8, 4, 2, 1, 1].map(|documents| {
            size.halve(documents);
            (size.size, size.time_limit.as_secs())
        });
        assert_eq!(steps, [(4, 1), (2, 1), (1, 1), (1, 2), (1, 4)]);
        size.took(1, Duration::from_secs(3));
        assert_eq!((size.size, size.time_limit), (1, TIME_LIMIT));
    }

    #[test]
    fn a_dirty_cache_waiting_writers_and_flow_control_are_pressure() {
        let is_under_pressure = |dirty: i64, writers: i32, is_lagged: bool| {
            let cache =
                raw! { "maximum bytes configured" => 1000, "tracked dirty bytes in the cache" => dirty };
            let status = raw! {
                "wiredTiger" => raw! { "cache" => cache }, "flowControl" => raw! { "isLagged" => is_lagged },
                "globalLock" => raw! { "currentQueue" => raw! { "writers" => writers } },
            };
            Gauge::of(status.doc()).is_under_pressure
        };
        assert!(!is_under_pressure(100, 0, false));
        assert!(
            is_under_pressure(160, 0, false)
                && is_under_pressure(0, 1, false)
                && is_under_pressure(0, 0, true)
        );
    }
}
