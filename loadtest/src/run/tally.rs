//! Latencies and errors, by operation and by second.

use std::collections::BTreeMap;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;

pub struct Tally {
    operations: Vec<Bucket>,
    /// By when an operation ended.
    seconds: Vec<Bucket>,
    all: Bucket,
}

struct Bucket {
    /// In microseconds, of those that succeeded.
    latencies: Histogram<u32>,
    errors: BTreeMap<String, u64>,
}

#[derive(Serialize)]
pub struct Figures {
    pub succeeded: u64,
    pub per_second: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub p999_ms: f64,
    pub max_ms: f64,
    pub errors: BTreeMap<String, u64>,
}

impl Tally {
    pub fn new(operations: usize) -> Tally {
        Tally {
            operations: (0..operations).map(|_| Bucket::new(3)).collect(),
            seconds: Vec::new(),
            all: Bucket::new(3),
        }
    }

    pub fn record(&mut self, operation: usize, ended: Duration, outcome: Result<Duration, String>) {
        let second = ended.as_secs() as usize;
        // Coarser, since a long run has many.
        self.seconds.resize_with(self.seconds.len().max(second + 1), || Bucket::new(2));
        for bucket in [&mut self.operations[operation], &mut self.seconds[second], &mut self.all] {
            match &outcome {
                Ok(latency) => bucket.latencies.saturating_record(latency.as_micros() as u64),
                Err(kind) => *bucket.errors.entry(kind.clone()).or_default() += 1,
            }
        }
    }

    pub fn second(&self, second: usize) -> Figures {
        self.seconds.get(second).unwrap_or(&Bucket::new(1)).figures(Duration::from_secs(1))
    }

    pub fn total(&self, length: Duration) -> Figures {
        self.all.figures(length)
    }

    pub fn by_operation(&self, length: Duration) -> impl Iterator<Item = Figures> {
        self.operations.iter().map(move |bucket| bucket.figures(length))
    }
}

impl Bucket {
    fn new(digits: u8) -> Bucket {
        let latencies =
            Histogram::new_with_max(3_600_000_000, digits).expect("an hour in microseconds is a valid bound");
        Bucket { latencies, errors: BTreeMap::new() }
    }

    fn figures(&self, length: Duration) -> Figures {
        let [p50_ms, p99_ms, p999_ms, max_ms] =
            [0.5, 0.99, 0.999, 1.0].map(|share| self.latencies.value_at_quantile(share) as f64 / 1000.0);
        let succeeded = self.latencies.len();
        Figures {
            succeeded,
            per_second: succeeded as f64 / length.as_secs_f64(),
            p50_ms,
            p99_ms,
            p999_ms,
            max_ms,
            errors: self.errors.clone(),
        }
    }
}

impl Figures {
    pub fn failed(&self) -> u64 {
        self.errors.values().sum()
    }
}
