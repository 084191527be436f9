//! A replica set whose primary is slow at even the cheapest read.
//!
//! The doctor times reads of its own, since clients' requests may be slow or wait by design.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::Finding;
use crate::cluster::backend::Backend;
use crate::cluster::fence::gate::Gate;

/// A healthy primary answers within this time, even from another continent.
const SLOW: Duration = Duration::from_millis(500);
/// One quick read in this span acquits the set, so that a passing stall raises no alarm.
const SPAN: Duration = Duration::from_secs(3);
/// This is less than the span, so that no single read decides.
const READ_WAIT: Duration = Duration::from_millis(2500);
/// A read that outlasts the span may mean that the proxy itself stood still.
const READS_MIN: usize = 2;

/// `set` names the replica set, as in "shard rs1".
pub async fn check(backend: &Backend, set: &str) -> Option<Finding> {
    // The read would wait in the proxy, for a cause that has a finding of its own.
    if backend.trust().is_withheld() {
        return None;
    }
    let times = slow_times(|| Gate::on(backend)).await?;
    let took = match times.iter().min().filter(|fastest| **fastest < READ_WAIT) {
        Some(fastest) => format!("the fastest took {} ms", fastest.as_millis()),
        None => format!("none was answered within {} ms", READ_WAIT.as_millis()),
    };
    Some(Finding {
        kind: "slow-shard",
        ns: None,
        problem: format!("The {set} is slow, and so is every request that needs it."),
        evidence: format!("Of {} reads of one small document on its primary, {took}.", times.len()),
        cure: "Look at its primary's CPU, disk and `db.currentOp()`, and at the network between it and this proxy."
            .to_owned(),
    })
}

/// Gives the times of the reads, unless one was quick.
async fn slow_times<F: Future>(read: impl Fn() -> F) -> Option<Vec<Duration>> {
    let (began, mut times) = (Instant::now(), Vec::new());
    while times.len() < READS_MIN || began.elapsed() < SPAN {
        let sent = Instant::now();
        let _ = timeout(READ_WAIT, read()).await;
        times.push(Some(sent.elapsed()).filter(|time| *time >= SLOW)?);
    }
    Some(times)
}
