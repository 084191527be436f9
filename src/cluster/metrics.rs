//! The metrics for Prometheus. Their labels are bounded: known commands, shards, a few fixed words, and the
//! direct clients that the catalog names.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use metrics::{Counter, Histogram, counter, histogram, with_local_recorder};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};

use crate::core::command::{Command, CommandId};
use crate::core::routing::ShardId;

const FAN_OUTS: [&str; 3] = ["none", "one", "many"];
const BUCKETS: [f64; 12] = [0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0, 30.0];
/// The recorder keeps each observation in memory until its upkeep sorts them into buckets.
const UPKEEP_PERIOD: Duration = Duration::from_secs(1);

/// Each proxy has a recorder of its own, so that several can share a process.
pub struct Metrics {
    /// This is `None` if nobody can read the metrics, and then all handles do nothing.
    recorder: Option<PrometheusRecorder>,
    /// The index is the `CommandId`. Commands with the same label get handles to the same series.
    commands: Box<[CommandSeries]>,
    held_requests: AtomicUsize,
}

/// Each handle is registered on first use, so that a command that never ran has no series.
#[derive(Default)]
struct CommandSeries {
    seconds: [OnceLock<Histogram>; FAN_OUTS.len()],
    failures: OnceLock<Counter>,
}

/// A request's wait for a critical section. The wait is recorded on drop, so that it also counts if the
/// request times out or its client leaves.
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

/// The shards that one request has gone to.
#[derive(Default)]
pub struct Reach {
    /// Each shard has a bit.
    shards: AtomicU64,
    /// The longest wait for a shard in microseconds, above 16 bits for the shard's number. It is 0 before any wait.
    slowest: AtomicU64,
}

/// One wait for a shard. It is recorded on drop, so that it also counts if the shard never answers.
pub struct ShardWait<'a> {
    reach: &'a Reach,
    shard: ShardId,
    began: Instant,
}

impl Reach {
    pub fn add(&self, shard: ShardId) {
        self.shards.fetch_or(1 << (shard.0 % 64), Relaxed);
    }

    /// Whether nothing has been sent to any shard.
    pub fn is_empty(&self) -> bool {
        self.shards.load(Relaxed) == 0
    }

    pub fn wait_for(&self, shard: ShardId) -> ShardWait<'_> {
        ShardWait { reach: self, shard, began: Instant::now() }
    }

    /// The longest single wait, and the shard that it was for.
    pub fn slowest(&self) -> Option<(ShardId, Duration)> {
        let packed = self.slowest.load(Relaxed);
        (packed != 0).then(|| (ShardId(packed as u16), Duration::from_micros(packed >> u16::BITS)))
    }
}

impl Drop for ShardWait<'_> {
    fn drop(&mut self) {
        let micros = (self.began.elapsed().as_micros() as u64).max(1);
        self.reach.slowest.fetch_max((micros << u16::BITS) | u64::from(self.shard.0), Relaxed);
    }
}

impl Metrics {
    pub fn new(is_read: bool) -> Self {
        let builder = PrometheusBuilder::new().set_buckets(&BUCKETS).ok().filter(|_| is_read);
        let recorder = builder.map(PrometheusBuilder::build_recorder);
        let metrics = Metrics {
            recorder,
            commands: CommandId::ALL.iter().map(|_| CommandSeries::default()).collect(),
            held_requests: 0.into(),
        };
        // Prometheus's `rate` misses the first event unless the series already exists with a 0.
        for outcome in ["moved", "failed"] {
            metrics.make(|| counter!("shardgate_moves_total", "outcome" => outcome));
        }
        for outcome in ["committed", "aborted", "redone", "conflicted"] {
            metrics.make(|| counter!("shardgate_commit_recoveries_total", "outcome" => outcome));
        }
        metrics.make(|| histogram!("shardgate_hold_wait_seconds"));
        metrics
    }

    pub fn request(&self, command: &Command, reach: &Reach, time: Duration, has_succeeded: bool) {
        if self.recorder.is_none() {
            return;
        }
        let (series, command) = (&self.commands[command.id as usize], command.spec().label);
        let fan_out = reach.shards.load(Relaxed).count_ones().min(2) as usize;
        let seconds =
            || histogram!("shardgate_request_seconds", "command" => command, "shards" => FAN_OUTS[fan_out]);
        series.seconds[fan_out].get_or_init(|| self.make(seconds).unwrap_or(Histogram::noop())).record(time);
        if !has_succeeded {
            let failures = || counter!("shardgate_request_failures_total", "command" => command);
            series.failures.get_or_init(|| self.make(failures).unwrap_or(Counter::noop())).increment(1);
        }
    }

    /// Registers the histogram of the time that a shard takes to answer clients' requests.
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

    pub fn commit_recovered(&self, outcome: &'static str) {
        self.make(|| counter!("shardgate_commit_recoveries_total", "outcome" => outcome).increment(1));
    }

    pub fn copied(&self, bytes: i64) {
        self.make(|| counter!("shardgate_copied_bytes_total").increment(bytes.unsigned_abs()));
    }

    /// Sorts observations into their buckets periodically, so that they don't pile up in memory.
    pub async fn upkeep(&self) {
        while let Some(recorder) = &self.recorder {
            tokio::time::sleep(UPKEEP_PERIOD).await;
            recorder.handle().run_upkeep();
        }
    }

    /// Rendering asks no server, so the metrics can be read during an outage.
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
