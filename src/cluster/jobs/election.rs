//! Becomes the leader when there is none, and leads until another proxy takes over.

use std::time::Duration;

use super::access::LeaderStore;
use super::term::Term;
use crate::cluster::catalog::LeaderRecord;
use crate::core::error::Result;
use crate::support::clock::{Clock, Moment};
use crate::support::future::outlined;

const BEAT_PERIOD: Duration = Duration::from_millis(500);
/// A leader whose heartbeat stands still for this long is replaced.
const SILENCE_MAX: Duration = Duration::from_secs(4);
/// A leader that has also hung up, as a process that dies does, is replaced after this long.
const ABSENCE_MAX: Duration = Duration::from_secs(1);

/// Decides when a proxy may take the lead, without I/O or a clock.
struct Candidate {
    incarnation: String,
    /// Since when the leader's record has looked like this.
    seen: Option<(LeaderRecord, Moment)>,
}

impl Candidate {
    fn new(incarnation: &str) -> Self {
        Candidate { incarnation: incarnation.to_owned(), seen: None }
    }

    /// `now` is from after `leader` was read. A record that names us is from a lead that we have
    /// lost track of.
    fn may_replace(&mut self, leader: &LeaderRecord, now: Moment) -> bool {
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

    /// Call this after the catalog couldn't be reached, since the leader couldn't beat either.
    fn forgive_silence(&mut self) {
        self.seen = None;
    }
}

/// Gives a task that campaigns for as long as it is polled, and runs `work` during each term that it wins.
/// A vacant lead is taken before this returns.
pub async fn campaign<C: LeaderStore, F: Future<Output = ()>>(
    cluster: C,
    work: impl Fn(Term<C>) -> F,
) -> impl Future<Output = ()> {
    let mut candidate = Candidate::new(cluster.incarnation());
    let mut result = challenge(&cluster, &mut candidate).await;
    async move {
        loop {
            match result {
                Ok(Some((epoch, deposed))) => {
                    lead(&cluster, epoch, deposed, work(Term::new(cluster.clone(), epoch))).await
                }
                Ok(None) => {}
                Err(_) => candidate.forgive_silence(),
            }
            cluster.fence().clock.sleep(BEAT_PERIOD).await;
            result = challenge(&cluster, &mut candidate).await;
        }
    }
}

/// Gives the new epoch, and the proxy that led before.
async fn challenge<C: LeaderStore>(
    cluster: &C,
    candidate: &mut Candidate,
) -> Result<Option<(i64, Option<String>)>> {
    let (leader, clock) = (cluster.leader_record().await?, &cluster.fence().clock);
    if !candidate.may_replace(&leader, clock.now()) {
        match candidate.missed(clock.now()) {
            Some(proxy) if cluster.has_hung_up(proxy).await => {}
            _ => return Ok(None),
        }
    }
    cluster.abort_stalled().await?;
    let epoch = cluster.take_lead(&leader).await?;
    Ok(epoch.map(|epoch| (epoch, leader.proxy.filter(|proxy| proxy != cluster.incarnation()))))
}

async fn lead<C: LeaderStore>(
    cluster: &C,
    epoch: i64,
    deposed: Option<String>,
    work: impl Future<Output = ()>,
) {
    tracing::info!(epoch, "leading the jobs");
    let fence = cluster.fence();
    let beat = async {
        while cluster.beat().await.unwrap_or(true) {
            fence.clock.sleep(BEAT_PERIOD).await;
        }
    };
    let work = || async {
        cluster.want_routing();
        fence.routes.wait_for(|table| table.epoch >= epoch).await;
        // A proxy that has only lost the catalog goes on serving, unless a job needs it out of the way.
        if let Some(deposed) = deposed
            && cluster.has_unfinished_jobs().await.unwrap_or(false)
        {
            fence.suspect(&deposed);
        }
        tokio::join!(work, fence.revoke_suspects());
    };
    tokio::select! {
        biased;
        _ = fence.routes.wait_for(|table| table.epoch > epoch) => {}
        () = beat => {}
        // Each future that wraps this one would otherwise double its size, and the stack that it needs.
        () = outlined(work) => {}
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
