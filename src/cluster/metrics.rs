//! Prometheus's metrics. Their labels are bounded: known commands, shards, a few fixed words, and the
//! direct clients that the catalog names.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use metrics::{Counter, Histogram, counter, histogram, with_local_recorder};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};

use crate::core::routing::ShardId;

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
pub struct BlockedRequest<'a> {
    metrics: &'a Metrics,
    began: Instant,
}

impl Drop for BlockedRequest<'_> {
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

    pub fn held(&self) -> BlockedRequest<'_> {
        self.held_requests.fetch_add(1, Relaxed);
        BlockedRequest { metrics: self, began: Instant::now() }
    }

    pub fn held_requests(&self) -> usize {
        self.held_requests.load(Relaxed)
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
    pub fn render(&self, set_gauges: impl FnOnce()) -> String {
        // The gauges get a new recorder each time, so that a shard that has left leaves no series behind.
        let present = PrometheusBuilder::new().build_recorder();
        with_local_recorder(&present, set_gauges);
        self.recorder.iter().chain([&present]).map(|recorder| recorder.handle().render()).collect()
    }

    fn make<T>(&self, metric: impl FnOnce() -> T) -> Option<T> {
        Some(with_local_recorder(self.recorder.as_ref()?, metric))
    }
}
