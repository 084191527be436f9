//! Prometheus's metrics. Their labels are bounded: known commands, shards, a few fixed words, and the
//! direct clients that the catalog names.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use metrics::{Counter, Histogram, counter, gauge, histogram, with_local_recorder};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};

use crate::execute::Router;
use crate::routing::ShardId;

/// Any other command counts as the last.
const COMMANDS: [&str; 13] = [
    "find",
    "insert",
    "update",
    "getMore",
    "aggregate",
    "delete",
    "findAndModify",
    "count",
    "distinct",
    "bulkWrite",
    "commitTransaction",
    "abortTransaction",
    "other",
];
const FAN_OUTS: [&str; 3] = ["none", "one", "many"];
const BUCKETS: [f64; 12] = [0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0, 30.0];
/// Observations pile up until they are sorted into their buckets.
const UPKEEP_PERIOD: Duration = Duration::from_secs(1);

/// Each proxy has a recorder of its own, so that several can share a process.
pub struct Metrics {
    /// `None` if nobody can read them, and then all handles do nothing.
    recorder: Option<PrometheusRecorder>,
    requests: [[OnceLock<Histogram>; FAN_OUTS.len()]; COMMANDS.len()],
    failures: [OnceLock<Counter>; COMMANDS.len()],
    held_requests: AtomicUsize,
}

/// A request's wait for a hold. It is recorded on drop, so also if its time runs out or its client leaves.
pub struct HoldWait<'a> {
    metrics: &'a Metrics,
    began: Instant,
}

impl Drop for HoldWait<'_> {
    fn drop(&mut self) {
        self.metrics.held_requests.fetch_sub(1, Relaxed);
        self.metrics.make(|| histogram!("shardgate_hold_wait_seconds").record(self.began.elapsed()));
    }
}

/// The shards that one request has gone to, as bits.
#[derive(Default)]
pub struct Reach(AtomicU64);

impl Reach {
    pub fn add(&self, shard: ShardId) {
        self.0.fetch_or(1 << (shard.0 % 64), Relaxed);
    }

    /// Whether nothing has been sent to any shard.
    pub fn is_empty(&self) -> bool {
        self.0.load(Relaxed) == 0
    }
}

impl Metrics {
    pub fn new(is_read: bool) -> Self {
        let builder = PrometheusBuilder::new().set_buckets(&BUCKETS).ok().filter(|_| is_read);
        let recorder = builder.map(PrometheusBuilder::build_recorder);
        let metrics = Metrics {
            recorder,
            requests: Default::default(),
            failures: Default::default(),
            held_requests: 0.into(),
        };
        // A rate needs a 0 before the first event.
        for outcome in ["moved", "failed"] {
            metrics.make(|| counter!("shardgate_moves_total", "outcome" => outcome));
        }
        metrics.make(|| histogram!("shardgate_hold_wait_seconds"));
        metrics
    }

    pub fn request(&self, command: &str, reach: &Reach, time: Duration, has_succeeded: bool) {
        if self.recorder.is_none() {
            return;
        }
        let at = COMMANDS.iter().position(|known| *known == command).unwrap_or(COMMANDS.len() - 1);
        let (command, fan_out) = (COMMANDS[at], reach.0.load(Relaxed).count_ones().min(2) as usize);
        let seconds =
            || histogram!("shardgate_request_seconds", "command" => command, "shards" => FAN_OUTS[fan_out]);
        self.requests[at][fan_out]
            .get_or_init(|| self.make(seconds).unwrap_or(Histogram::noop()))
            .record(time);
        if !has_succeeded {
            let failures = || counter!("shardgate_request_failures_total", "command" => command);
            self.failures[at].get_or_init(|| self.make(failures).unwrap_or(Counter::noop())).increment(1);
        }
    }

    /// For the time that the shard takes to answer clients' requests.
    pub fn shard_latency(&self, shard: &str) -> Option<Histogram> {
        self.make(|| histogram!("shardgate_shard_request_seconds", "shard" => shard.to_owned()))
    }

    pub fn held(&self) -> HoldWait<'_> {
        self.held_requests.fetch_add(1, Relaxed);
        HoldWait { metrics: self, began: Instant::now() }
    }

    pub fn move_ended(&self, has_moved: bool) {
        self.make(|| {
            counter!("shardgate_moves_total", "outcome" => if has_moved { "moved" } else { "failed" })
                .increment(1)
        });
    }

    pub fn copied(&self, bytes: i64) {
        self.make(|| counter!("shardgate_copied_bytes_total").increment(bytes.unsigned_abs()));
    }

    /// Runs for as long as it is polled.
    pub async fn upkeep(&self) {
        while let Some(recorder) = &self.recorder {
            tokio::time::sleep(UPKEEP_PERIOD).await;
            recorder.handle().run_upkeep();
        }
    }

    /// It asks no server, and so answers during an outage.
    pub fn render(&self, router: &Router, connections: usize) -> String {
        // The gauges get a new recorder each time, so that a shard that has left leaves no series behind.
        let present = PrometheusBuilder::new().build_recorder();
        with_local_recorder(&present, || gauges(router, connections));
        self.recorder.iter().chain([&present]).map(|recorder| recorder.handle().render()).collect()
    }

    fn make<T>(&self, metric: impl FnOnce() -> T) -> Option<T> {
        Some(with_local_recorder(self.recorder.as_ref()?, metric))
    }
}

fn gauges(router: &Router, connections: usize) {
    let (fence, table) = (&router.fence, router.fence.table());
    let (cursors, buffered) = router.cursors.usage();
    let foreign = || table.collections().flat_map(|collection| &collection.record.foreign);
    for (name, value) in [
        ("shardgate_client_connections", connections),
        ("shardgate_client_connections_max", fence.settings.max_connections),
        ("shardgate_pool_connections_max", fence.settings.pool_size),
        ("shardgate_cursors", cursors),
        ("shardgate_cursor_bytes", buffered),
        ("shardgate_routing_version", table.version as usize),
        ("shardgate_holds", table.holds.len()),
        ("shardgate_held_requests", fence.metrics.held_requests.load(Relaxed)),
        ("shardgate_moves_running", foreign().filter(|range| range.job.is_some()).count()),
        ("shardgate_deletes_waiting", foreign().filter(|range| range.job.is_none()).count()),
        ("shardgate_deletes_blocked", foreign().filter(|range| range.problem.is_some()).count()),
    ] {
        gauge!(name).set(value as f64);
    }
    let direct = |shard, host: &str, app_name: &str| {
        let (shard, host, app_name) =
            (table.shard_name(shard).to_owned(), host.to_owned(), app_name.to_owned());
        gauge!("shardgate_direct_clients", "shard" => shard, "host" => host, "app_name" => app_name)
    };
    for client in table.collections().flat_map(|collection| &collection.record.direct_clients) {
        direct(client.shard, &client.host, client.app_name.as_deref().unwrap_or_default()).increment(1);
    }
    for record in table.shards() {
        // The series must exist while there is no such client.
        direct(record.number, "", "").set(0);
        let Ok(shard) = fence.shard(record.number) else { continue };
        let (busy, idle) = shard.backend.pool_usage();
        for (name, value) in [
            ("shardgate_shard_has_primary", f64::from(shard.backend.has_primary())),
            ("shardgate_shard_lag_seconds", shard.backend.lag().as_secs_f64()),
            ("shardgate_lease_seconds", shard.lease_left().as_secs_f64()),
            ("shardgate_pool_connections_busy", busy as f64),
            ("shardgate_pool_connections_idle", idle as f64),
        ] {
            gauge!(name, "shard" => record.name.clone()).set(value);
        }
    }
}
