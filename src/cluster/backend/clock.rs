//! The one cluster time that a proxy carries from shard to shard.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI64, AtomicU64};

use crate::core::wire::{Timestamp, pack, unpack};

/// No replica set counts this far within a second, and mongod refuses a time whose increment it can't raise.
const INCREMENT_MAX: u32 = 1 << 30;
/// A client's time may be this far ahead of the fastest wall clock, whose reading is a moment old.
const CLIENT_LEAD_SECONDS: i64 = 5;

/// The highest cluster time that a shard or a client has shown this proxy. Each command to a shard carries it,
/// so whatever that command writes is later than all that the proxy has seen.
pub struct ClusterClock {
    time: AtomicU64,
    skew_max: i64,
    /// By how many seconds the middle and the fastest of the cluster's wall clocks are ahead of the proxy's.
    middle_lead: AtomicI64,
    fastest_lead: AtomicI64,
}

impl ClusterClock {
    pub fn new(skew_max_ms: u64) -> Self {
        let (time, middle_lead, fastest_lead) = Default::default();
        ClusterClock { time, skew_max: skew_max_ms.div_ceil(1000) as i64, middle_lead, fastest_lead }
    }

    pub fn now(&self) -> Timestamp {
        unpack(self.time.load(SeqCst))
    }

    /// Moves on to `time`, and gives true, unless it is too far ahead to follow.
    pub fn advance(&self, time: Timestamp) -> bool {
        let now = self.now();
        if time <= now {
            return true;
        }
        let is_plausible = time.time == now.time || self.excess(time) == 0;
        if is_plausible {
            self.time.fetch_max(pack(time), SeqCst);
        }
        is_plausible
    }

    /// Follows a client's time only as far as some shard can have got.
    pub fn advance_for_client(&self, time: Timestamp) {
        let fastest = wall_seconds() + self.fastest_lead.load(Relaxed) + CLIENT_LEAD_SECONDS;
        if time.increment < INCREMENT_MAX && (time.time <= self.now().time || i64::from(time.time) <= fastest)
        {
            self.advance(time);
        }
    }

    /// By how many seconds `time` is beyond what this clock follows.
    pub fn excess(&self, time: Timestamp) -> i64 {
        (i64::from(time.time) - wall_seconds() - self.middle_lead.load(Relaxed) - self.skew_max).max(0)
    }

    /// Takes the seconds by which each shard's wall clock is ahead of the proxy's. The limit is measured from
    /// the middle one of all these clocks, so that no single wrong clock moves it, not even the proxy's own.
    pub fn compare_wall_clocks(&self, leads: impl Iterator<Item = i64>) {
        let mut leads = Vec::from_iter(leads.chain([0]));
        leads.sort_unstable();
        let middle = leads[leads.len() / 2];
        let followed = leads.into_iter().filter(|lead| *lead <= middle + self.skew_max);
        self.middle_lead.store(middle, Relaxed);
        self.fastest_lead.store(followed.max().unwrap_or(middle), Relaxed);
    }
}

pub(super) fn wall_seconds() -> i64 {
    bson::DateTime::now().timestamp_millis() / 1000
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: i64 = 86_400;

    fn ahead(seconds: i64) -> Timestamp {
        Timestamp { time: (wall_seconds() + seconds) as u32, increment: 1 }
    }

    #[test]
    fn one_wrong_wall_clock_moves_no_limit() {
        let follows = |leads: &[i64], seconds| {
            let clock = ClusterClock::new(120_000);
            clock.compare_wall_clocks(leads.iter().copied());
            clock.advance(ahead(seconds))
        };
        assert!(follows(&[0, 60], 60));
        assert!(!follows(&[0, DAY], DAY));
        assert!(follows(&[0, -DAY], 0));
        assert!(follows(&[DAY, DAY], DAY), "it is the proxy's clock that is wrong");
        assert!(follows(&[DAY], DAY), "one shard has no other to drag along");
    }

    #[test]
    fn a_client_gets_no_further_than_the_shards() {
        let clock = ClusterClock::new(120_000);
        clock.compare_wall_clocks([0, 0, 20, DAY].into_iter());
        let start = ahead(20);
        clock.advance_for_client(start);
        clock.advance_for_client(ahead(100));
        clock.advance_for_client(Timestamp { increment: u32::MAX, ..start });
        assert_eq!(clock.now(), start);
    }
}
