//! One run of a workload on one target.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use indicatif::ProgressBar;
use parking_lot::Mutex;
use rand::distr::weighted::WeightedIndex;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde::Serialize;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::Args;
use super::events::Happened;
use super::operations::{Failure, Operations};
use super::tally::{Figures, Tally};
use super::target::{Target, kind_of};
use crate::usage;

const SECOND: Duration = Duration::from_secs(1);

#[derive(Serialize)]
pub struct Trial {
    pub label: String,
    pub total: Figures,
    pub operations: Vec<(String, Figures)>,
    pub seconds: Vec<Figures>,
    /// Requests that each shard served in each second. `None` where it couldn't be asked.
    pub shards: BTreeMap<String, Vec<Option<i64>>>,
    pub events: Vec<Happened>,
    /// At a fixed rate: operations whose time came, but which no connection was free for before the end.
    pub unsent: u64,
    /// The cores that this program kept busy.
    pub own_cores: Option<f64>,
    pub verified_writes: Option<u64>,
}

struct Load {
    operations: Arc<Operations>,
    weights: WeightedIndex<u64>,
    rate: Option<u32>,
    turns: AtomicU64,
    sent: AtomicU64,
    tally: Mutex<Tally>,
    /// Of the warm-up, of the measurement, and its end.
    times: [Instant; 3],
}

pub async fn run(
    target: &Target,
    operations: &Arc<Operations>,
    args: &Args,
    bar: &ProgressBar,
) -> Result<Trial> {
    let (kinds, length) = (&operations.workload.operations, Duration::from_secs(args.seconds.into()));
    let (now, warm_up) = (Instant::now(), Duration::from_secs(args.warm_up.into()));
    let load = Arc::new(Load {
        operations: operations.clone(),
        weights: WeightedIndex::new(kinds.iter().map(|operation| u64::from(operation.weight)))?,
        rate: args.rate,
        turns: AtomicU64::new(0),
        sent: AtomicU64::new(0),
        tally: Mutex::new(Tally::new(kinds.len(), args.seconds)),
        times: [now, now + warm_up, now + warm_up + length],
    });
    let mut workers: JoinSet<_> = (0..args.connections).map(|_| load.clone().work()).collect();
    let work = async {
        while let Some(ended) = workers.join_next().await {
            ended?.context("a reply was wrong")?;
        }
        Ok::<_, anyhow::Error>(())
    };
    let events =
        args.events.iter().filter(|_| target.is_router).map(|event| event.happen(target, load.times[1]));
    let (events, (), (shards, own_cores)) =
        tokio::try_join!(async { Ok(join_all(events).await) }, work, async {
            Ok(load.observe(target, args.seconds, bar).await)
        })?;
    let tally = load.tally.lock();
    Ok(Trial {
        label: target.label.clone(),
        total: tally.total(length),
        operations: kinds.iter().map(|operation| operation.name()).zip(tally.by_operation(length)).collect(),
        seconds: (0..args.seconds as usize).map(|second| tally.second(second)).collect(),
        shards,
        events,
        unsent: args.rate.map_or(0, |rate| {
            (u64::from(rate) * (warm_up + length).as_secs()).saturating_sub(load.sent.load(Relaxed))
        }),
        own_cores,
        verified_writes: None,
    })
}

impl Load {
    async fn work(self: Arc<Self>) -> Result<()> {
        let [began, start, end] = self.times;
        loop {
            let (turn, now) = (self.turns.fetch_add(1, Relaxed), Instant::now());
            // From the time at which it was due, so that a stall counts for all that it held up.
            let due = self.rate.map_or(now, |rate| began + SECOND.mul_f64(turn as f64 / f64::from(rate)));
            if due >= end || now >= end + SECOND {
                return Ok(());
            }
            if due > now {
                sleep_until(due).await;
            }
            self.sent.fetch_add(1, Relaxed);
            // By the turn, so that each target gets the same operations, whichever connection is free.
            let mut random = SmallRng::seed_from_u64(self.operations.workload.seed.rotate_left(40) ^ turn);
            let index = random.sample(&self.weights);
            let outcome = match self.operations.run(index, turn, &mut random).await {
                Ok(()) => Ok(due.elapsed()),
                Err(Failure::Refused(error)) => Err(kind_of(&error)),
                Err(Failure::Wrong(error)) => return Err(error),
            };
            if due >= start {
                self.tally.lock().record(index, start.elapsed(), outcome);
            }
        }
    }

    /// Each second, shows the progress and asks the shards what they have served.
    async fn observe(
        &self,
        target: &Target,
        seconds: u32,
        bar: &ProgressBar,
    ) -> (BTreeMap<String, Vec<Option<i64>>>, Option<f64>) {
        let own_cpu = || usage::cpu_time(std::process::id()).ok();
        let served = async || timeout(SECOND / 2, target.served()).await.ok().and_then(Result::ok);
        bar.set_message("warming up");
        sleep_until(self.times[1]).await;
        let (cpu_before, mut last, mut shards) = (own_cpu(), served().await, BTreeMap::new());
        for second in 0..seconds {
            sleep_until(self.times[1] + SECOND * (second + 1)).await;
            let figures = self.tally.lock().second(second as usize);
            bar.set_position((second + 1).into());
            bar.set_message(format!(
                "{:.0}/s, p99 {:.1} ms, {} errors",
                figures.per_second,
                figures.p99_ms,
                figures.failed()
            ));
            let counts = served().await;
            for (shard, count) in counts.iter().flatten() {
                let before = last.as_ref().map(|last| last.get(shard).copied().unwrap_or(0));
                let row: &mut Vec<_> =
                    shards.entry(shard.clone()).or_insert_with(|| vec![None; seconds as usize]);
                // A failover starts the count again.
                row[second as usize] = before.map(|before| count - before).filter(|served| *served >= 0);
            }
            last = counts;
        }
        let used = own_cpu().zip(cpu_before).map(|(after, before)| after - before);
        (shards, used.map(|used| used.as_secs_f64() / self.times[1].elapsed().as_secs_f64()))
    }
}
