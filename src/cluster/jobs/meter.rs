//! Keeps all copying together under `maxBytesPerSecond`.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::signals::Signals;
use super::size::Size;
use crate::cluster::catalog::Catalog;
use crate::cluster::context::Cluster;

/// How soon a change of the limit takes effect.
const LOOK_PERIOD: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Meter(Mutex<Account>);

#[derive(Default)]
struct Account {
    rate: Option<f64>,
    looked: Option<Instant>,
    /// When the last batch was paid for.
    paid: Option<Instant>,
}

impl Meter {
    /// Counts a batch, and waits until the limit allows for it. Never wait like this in a critical section.
    pub async fn count(&self, cluster: &Cluster, signals: &Signals, batch: Size) {
        {
            let mut progress = signals.progress.lock();
            progress.documents += batch.documents;
            progress.bytes += batch.bytes;
        }
        if batch.bytes > 0 {
            cluster.metrics.copied(batch.bytes);
            signals.cancelled.run_until_cancelled(self.pay(&cluster.catalog, batch.bytes as f64)).await;
        }
    }

    async fn pay(&self, catalog: &Catalog, mut owed: f64) {
        let mut account = self.0.lock().await;
        // The time that the batch itself took counts, but no long rest before it.
        let mut credit = account.paid.map_or(Duration::ZERO, |paid| paid.elapsed().min(LOOK_PERIOD));
        loop {
            if account.looked.is_none_or(|looked| looked.elapsed() >= LOOK_PERIOD) {
                if let Ok(Ok(settings)) = timeout(LOOK_PERIOD, catalog.balancing()).await {
                    account.rate = settings.bytes_per_second;
                }
                account.looked = Some(Instant::now());
            }
            owed -= account.rate.map_or(owed, |rate| rate * credit.as_secs_f64());
            let Some(rate) = account.rate.filter(|_| owed >= 1.0) else { break };
            credit = Duration::from_secs_f64((owed / rate).min(LOOK_PERIOD.as_secs_f64()));
            sleep(credit).await;
        }
        account.paid = Some(Instant::now());
    }
}
