//! The demo's data, and the writers that change it while chunks move.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bson::{DateTime, Document, doc};
use futures_util::future::try_join_all;
use mongodb::Collection;
use parking_lot::Mutex;
use tokio::time::Instant;

/// The readings with `_id`s below this are there before the writers start.
pub const LOADED: i64 = 60_000;
pub const WRITERS: usize = 4;
const DEVICES: i64 = 3000;

pub fn reading(id: i64) -> Document {
    doc! {
        "_id": id,
        "device": device(id),
        "at": DateTime::now(),
        "celsius": f64::from(rand::random_range(150..300)) / 10.0,
        "revision": 0,
    }
}

fn device(id: i64) -> String {
    format!("sensor-{:04}", id % DEVICES)
}

/// The writes that the proxy has acknowledged.
#[derive(Debug, Default)]
pub struct Ledger {
    /// Each reading's `_id`, and how often its `revision` was raised.
    pub revisions: HashMap<i64, i64>,
    pub slowest: Duration,
}

pub struct Writers {
    readings: Collection<Document>,
    next_id: AtomicI64,
    ledger: Mutex<Ledger>,
}

impl Writers {
    pub fn new(readings: Collection<Document>) -> Self {
        let ledger = Ledger { revisions: (0..LOADED).map(|id| (id, 0)).collect(), slowest: Duration::ZERO };
        Self { readings, next_id: AtomicI64::new(LOADED), ledger: Mutex::new(ledger) }
    }

    /// Writes under way when `done` is set run to their end, so that none has an unknown outcome.
    pub async fn run_until(self, done: &AtomicBool) -> Result<Ledger> {
        try_join_all((0..WRITERS).map(|_| async {
            while !done.load(Ordering::Relaxed) {
                self.insert().await.context("an insert failed during the moves")?;
                self.revise().await.context("an update failed during the moves")?;
            }
            anyhow::Ok(())
        }))
        .await?;
        Ok(self.ledger.into_inner())
    }

    async fn insert(&self) -> Result<()> {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let started = Instant::now();
        self.readings.insert_one(reading(id)).await?;
        self.record(id, 0, started);
        Ok(())
    }

    /// An increment shows both a lost write and one applied twice.
    async fn revise(&self) -> Result<()> {
        let id = rand::random_range(0..LOADED);
        let started = Instant::now();
        let filter = doc! { "device": device(id), "_id": id };
        let changed =
            self.readings.update_one(filter, doc! { "$inc": { "revision": 1 } }).await?.modified_count;
        ensure!(changed == 1, "it changed {changed} copies of reading {id}");
        self.record(id, 1, started);
        Ok(())
    }

    fn record(&self, id: i64, revisions: i64, started: Instant) {
        let mut ledger = self.ledger.lock();
        *ledger.revisions.entry(id).or_default() += revisions;
        ledger.slowest = ledger.slowest.max(started.elapsed());
    }
}
