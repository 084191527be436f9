//! Latencies and errors, by operation and by second.

use std::collections::BTreeMap;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;

pub struct Tally {
    operations: Vec<Bucket>,
    /// By when an operation ended. The last second also has those that ended after the run.
    seconds: Vec<Bucket>,
    last_second: usize,
    /// How many succeeded after the run. They are no part of the last second's rate.
    late: u64,
    all: Bucket,
}

struct Bucket {
    /// In microseconds, of those that succeeded.
    latencies: Histogram<u32>,
    /// The histogram rounds, and to fewer digits for one second than for the whole run.
    worst: u64,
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
    pub fn new(operations: usize, seconds: u32) -> Tally {
        Tally {
            operations: (0..operations).map(|_| Bucket::new(3)).collect(),
            seconds: Vec::new(),
            last_second: seconds.saturating_sub(1) as usize,
            late: 0,
            all: Bucket::new(3),
        }
    }

    pub fn record(&mut self, operation: usize, ended: Duration, outcome: Result<Duration, String>) {
        let second = self.last_second.min(ended.as_secs() as usize);
        self.late += u64::from(outcome.is_ok() && ended.as_secs() > second as u64);
        // Coarser, since a long run has many.
        self.seconds.resize_with(self.seconds.len().max(second + 1), || Bucket::new(2));
        for bucket in [&mut self.operations[operation], &mut self.seconds[second], &mut self.all] {
            match &outcome {
                Ok(latency) => bucket.record(latency.as_micros() as u64),
                Err(kind) => *bucket.errors.entry(kind.clone()).or_default() += 1,
            }
        }
    }

    pub fn second(&self, second: usize) -> Figures {
        let figures = self.seconds.get(second).unwrap_or(&Bucket::new(1)).figures(Duration::from_secs(1));
        let late = if second == self.last_second { self.late } else { 0 };
        Figures { per_second: (figures.succeeded - late) as f64, ..figures }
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
        Bucket { latencies, worst: 0, errors: BTreeMap::new() }
    }

    fn record(&mut self, micros: u64) {
        self.latencies.saturating_record(micros);
        self.worst = self.worst.max(micros);
    }

    fn figures(&self, length: Duration) -> Figures {
        let [p50_ms, p99_ms, p999_ms, max_ms] = [0.5, 0.99, 0.999, 1.0]
            .map(|share| self.latencies.value_at_quantile(share).min(self.worst) as f64 / 1000.0);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_seconds_have_the_worst_latency_even_if_it_ends_after_the_run() {
        let (mut tally, ms) = (Tally::new(1, 2), Duration::from_millis);
        for (ended, latency) in [(500, 3), (1500, 70), (2200, 281)] {
            tally.record(0, ms(ended), Ok(ms(latency)));
        }
        tally.record(0, ms(9000), Err("timeout".to_owned()));
        let (total, last) = (tally.total(ms(2000)), tally.second(1));
        assert_eq!([total.max_ms, tally.second(0).max_ms, last.max_ms], [281.0, 3.0, 281.0]);
        assert_eq!((last.succeeded, last.per_second, last.failed()), (2, 1.0, 1));
    }
}
