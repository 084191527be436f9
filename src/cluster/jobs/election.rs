//! Becomes the leader when there is none, and leads until another proxy takes over.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::leader::Leader;
use super::{Hooks, identity, runner};
use crate::cluster::catalog::LeaderRecord;
use crate::cluster::context::Cluster;
use crate::core::error::Result;
use crate::support::clock::Moment;
use crate::support::future::boxed;

pub const BEAT_PERIOD: Duration = Duration::from_millis(500);
/// A leader whose heartbeat stands still for this long is replaced.
const SILENCE_MAX: Duration = Duration::from_secs(4);
/// For one that has also hung up, as a process that dies does.
const ABSENCE_MAX: Duration = Duration::from_secs(1);

/// Decides when a proxy may take the lead, without I/O or a clock.
pub struct Candidate {
    incarnation: String,
    /// Since when the leader's record has looked like this.
    seen: Option<(LeaderRecord, Moment)>,
}

impl Candidate {
    pub fn new(incarnation: &str) -> Self {
        Candidate { incarnation: incarnation.to_owned(), seen: None }
    }

    /// `now` is from after `leader` was read. A record that names us is from a lead that we have
    /// lost track of.
    pub fn may_replace(&mut self, leader: &LeaderRecord, now: Moment) -> bool {
        let since = self.seen.take().filter(|(last, _)| last == leader).map_or(now, |(_, since)| since);
        let is_vacant = leader.proxy.as_ref().is_none_or(|proxy| *proxy == self.incarnation);
        let is_due = is_vacant || now.since(since) >= SILENCE_MAX;
        self.seen = (!is_due).then(|| (leader.clone(), since));
        is_due
    }

    /// The leader, if it has been silent long enough to be replaced should it have hung up.
    fn missed(&self, now: Moment) -> Option<&str> {
        self.seen.as_ref().filter(|(_, since)| now.since(*since) >= ABSENCE_MAX)?.0.proxy.as_deref()
    }

    /// After the catalog couldn't be reached: the leader couldn't beat either.
    pub fn forgive_silence(&mut self) {
        self.seen = None;
    }
}

/// Gives the task that does so for as long as it is polled. A vacant lead is taken before this returns.
/// `beside` starts other work that only the leader does.
pub async fn campaign<F: Future<Output = ()> + Send>(
    cluster: Arc<Cluster>,
    hooks: Arc<Hooks>,
    beside: fn(Arc<Cluster>) -> F,
) -> impl Future<Output = ()> {
    let mut candidate = Candidate::new(&cluster.incarnation);
    let mut result = challenge(&cluster, &mut candidate).await;
    async move {
        loop {
            match result {
                Ok(Some((epoch, deposed))) => {
                    lead(&cluster, &hooks, epoch, deposed, beside(cluster.clone())).await
                }
                Ok(None) => {}
                Err(_) => candidate.forgive_silence(),
            }
            sleep(BEAT_PERIOD).await;
            result = challenge(&cluster, &mut candidate).await;
        }
    }
}

/// Gives the new epoch, and the proxy that led before.
async fn challenge(cluster: &Cluster, candidate: &mut Candidate) -> Result<Option<(i64, Option<String>)>> {
    let leader = cluster.catalog.leader().await?;
    if !candidate.may_replace(&leader, Moment::now()) {
        match candidate.missed(Moment::now()) {
            Some(proxy) if cluster.catalog.has_hung_up(proxy).await => {}
            _ => return Ok(None),
        }
    }
    cluster.catalog.abort_stalled().await?;
    let epoch = cluster.catalog.take_lead(&cluster.incarnation, &leader).await?;
    Ok(epoch.map(|epoch| (epoch, leader.proxy.filter(|proxy| *proxy != cluster.incarnation))))
}

async fn lead(
    cluster: &Arc<Cluster>,
    hooks: &Arc<Hooks>,
    epoch: i64,
    deposed: Option<String>,
    beside: impl Future<Output = ()> + Send,
) {
    tracing::info!(epoch, "leading the jobs");
    let beat = async {
        while cluster.catalog.beat(&cluster.incarnation).await.unwrap_or(true) {
            sleep(BEAT_PERIOD).await;
        }
    };
    let work = || async {
        cluster.catalog.routing_changed.notify_one();
        cluster.routes.wait_for(|table| table.epoch >= epoch).await;
        // A proxy that has only lost the catalog goes on serving, unless a job needs it out of the way.
        if let Some(deposed) = deposed
            && cluster.catalog.unfinished_jobs().await.is_ok_and(|jobs| !jobs.is_empty())
        {
            cluster.fence.suspect(&deposed);
        }
        let leader = Arc::new(Leader::new(cluster.clone(), hooks.clone(), epoch));
        tokio::join!(
            runner::run(leader.clone()),
            identity::run(&leader),
            cluster.fence.revoke_suspects(),
            beside
        );
    };
    tokio::select! {
        () = beat => {}
        _ = cluster.routes.wait_for(|table| table.epoch > epoch) => {}
        // Each future that wraps this one would otherwise double its size, and the stack that it needs.
        () = boxed(work) => {}
    }
    tracing::info!(epoch, "another proxy has taken over the jobs");
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Moment {
        Moment::default() + Duration::from_secs(seconds)
    }

    fn led_by(proxy: &str, beat: i64) -> LeaderRecord {
        LeaderRecord { proxy: Some(proxy.to_owned()), beat: Some(beat) }
    }

    #[test]
    fn a_vacant_lead_or_our_own_is_taken_at_once() {
        assert!(Candidate::new("p").may_replace(&LeaderRecord::default(), at(0)));
        assert!(Candidate::new("p").may_replace(&led_by("p", 1), at(0)));
    }

    #[test]
    fn silence_counts_from_the_last_beat_or_outage() {
        let mut candidate = Candidate::new("p");
        assert!(!candidate.may_replace(&led_by("q", 1), at(0)));
        assert!(!candidate.may_replace(&led_by("q", 2), at(4)));
        assert_eq!(candidate.missed(at(4)), None);
        assert!(!candidate.may_replace(&led_by("q", 2), at(7)));
        assert_eq!(candidate.missed(at(7)), Some("q"));
        candidate.forgive_silence();
        assert!(!candidate.may_replace(&led_by("q", 2), at(8)));
        assert!(candidate.may_replace(&led_by("q", 2), at(12)));
    }
}
