//! Becomes the leader when there is none, and leads until another proxy takes over.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::leader::Leader;
use super::{Hooks, runner};
use crate::catalog::LeaderRecord;
use crate::error::Result;
use crate::fence::Fence;

const BEAT_PERIOD: Duration = Duration::from_millis(500);
/// A leader whose heartbeat stands still for this long is replaced.
const SILENCE_MAX: Duration = Duration::from_secs(4);

/// Gives the task that does so for as long as it is polled. A vacant lead is taken before this returns.
pub async fn campaign(fence: Arc<Fence>, hooks: Arc<Hooks>) -> impl Future<Output = ()> {
    let mut seen = None;
    let mut result = challenge(&fence, &mut seen).await;
    async move {
        loop {
            match result {
                Ok(Some(epoch)) => lead(&fence, &hooks, epoch).await,
                Ok(None) => {}
                // The leader couldn't beat either.
                Err(_) => seen = None,
            }
            sleep(BEAT_PERIOD).await;
            result = challenge(&fence, &mut seen).await;
        }
    }
}

async fn challenge(fence: &Fence, seen: &mut Option<(LeaderRecord, Instant)>) -> Result<Option<i64>> {
    let leader = fence.catalog.leader().await?;
    let since = seen.take().filter(|(last, _)| *last == leader).map_or_else(Instant::now, |(_, since)| since);
    let is_vacant = leader.proxy.as_ref().is_none_or(|proxy| *proxy == fence.incarnation);
    if is_vacant || since.elapsed() >= SILENCE_MAX {
        return fence.catalog.take_lead(&fence.incarnation, &leader).await;
    }
    *seen = Some((leader, since));
    Ok(None)
}

async fn lead(fence: &Arc<Fence>, hooks: &Arc<Hooks>, epoch: i64) {
    tracing::info!(epoch, "leading the jobs");
    let beat = async {
        while fence.catalog.beat(&fence.incarnation).await.unwrap_or(true) {
            sleep(BEAT_PERIOD).await;
        }
    };
    let work = async {
        fence.catalog.routing_changed.notify_one();
        fence.routes.wait_for(|table| table.epoch >= epoch).await;
        runner::run(Arc::new(Leader::new(fence.clone(), hooks.clone(), epoch))).await;
    };
    tokio::select! {
        () = beat => {}
        _ = fence.routes.wait_for(|table| table.epoch > epoch) => {}
        () = work => {}
    }
    tracing::info!(epoch, "another proxy has taken over the jobs");
}
