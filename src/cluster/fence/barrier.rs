//! Decides when no proxy can act on an old routing at one shard, as a state machine.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use bson::oid::ObjectId;

use super::gate::{Entry, Gate, OldPins};
use super::lease::{LEASE, incarnation_of};
use crate::core::routing::{Namespace, ShardId};
use crate::support::clock::Moment;

/// A proxy that is in the way, and shows no life for this long, has its lease revoked.
const SILENCE_MAX: Duration = Duration::from_secs(3);
/// A proxy that has been silent elsewhere gets only this long, which still spans two beats.
const SUSPECT_SILENCE_MAX: Duration = Duration::from_secs(1);
/// The wait for a lease to run out is longer by this, since clocks run at different rates.
const LEASE_MARGIN: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, PartialEq)]
pub struct Barrier {
    pub shard: ShardId,
    pub version: i64,
    pub namespaces: Vec<Namespace>,
    pub awaited: Awaited,
}

/// The pins older than the barrier's version that must have ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Awaited {
    /// Writes must end before a critical section's last round.
    Writes,
    /// Commands must end before a name changes its meaning. Open cursors have resolved theirs.
    Commands,
    /// Requests without an ownership filter must end before orphans arrive.
    Unfiltered,
    /// All requests must end before a range deletion.
    Any,
}

/// Raise the gate to the barrier's version with a majority write. Then pass the result, and each
/// later read of the gate, to [`BarrierProgress::next`].
pub struct BarrierProgress<'a> {
    barrier: &'a Barrier,
    suspect: Option<&'a str>,
    /// Since when each proxy in the way has looked the same.
    unchanged: HashMap<String, (Entry, Moment)>,
    /// When each revocation was first seen, which is no earlier than it took effect.
    revocations: HashMap<ObjectId, Moment>,
    /// The registrations that have been in the way, whether listed or revoked.
    obstacles: HashSet<String>,
}

#[derive(Debug, PartialEq)]
pub enum BarrierStep {
    Wait,
    /// Revoke this registration's lease, with a majority write.
    Revoke(String),
    /// Its lease is over: kill its operations and transactions, then record that.
    KillOperations(String),
    /// Raise the gate again. The way is clear by another's write, which a failover could yet roll back.
    Confirm,
    Passed,
}

impl Awaited {
    pub fn describe(self) -> &'static str {
        match self {
            Awaited::Writes => "older writes and transactions to end",
            Awaited::Commands => "older commands to end",
            Awaited::Unfiltered | Awaited::Any => {
                "older cursors and transactions to end; listMoves names them"
            }
        }
    }
}

impl Barrier {
    pub fn is_cleared_by(&self, entry: &Entry) -> bool {
        entry.acknowledged.loaded >= self.version && !self.is_held_up_by(&entry.acknowledged.pins)
    }

    pub fn is_held_up_by(&self, pins: &[OldPins]) -> bool {
        let mut related =
            pins.iter().filter(|pins| self.namespaces.iter().any(|own| own.overlaps(&pins.namespace)));
        related.any(|pins| match self.awaited {
            Awaited::Writes => pins.writes < self.version,
            Awaited::Commands => pins.commands < self.version,
            Awaited::Unfiltered => pins.unfiltered < self.version,
            Awaited::Any => pins.any < self.version,
        })
    }
}

impl<'a> BarrierProgress<'a> {
    pub fn new(barrier: &'a Barrier) -> Self {
        let (unchanged, revocations, obstacles) = Default::default();
        BarrierProgress { barrier, suspect: None, unchanged, revocations, obstacles }
    }

    /// Has the barrier revoke this incarnation's lease after a shorter silence.
    pub fn suspecting(self, incarnation: Option<&'a str>) -> Self {
        BarrierProgress { suspect: incarnation, ..self }
    }

    /// `now` is from after the gate was read.
    pub fn next(&mut self, gate: &Gate, now: Moment) -> BarrierStep {
        // A deposed primary may not have the raise, nor the registrations before it.
        let mut is_clear = gate.required >= self.barrier.version;
        for (name, entry) in gate.proxies.iter().filter(|(_, entry)| !self.barrier.is_cleared_by(entry)) {
            is_clear = false;
            self.obstacles.insert(name.clone());
            let is_suspect = self.suspect == Some(incarnation_of(name));
            let patience = if is_suspect { SUSPECT_SILENCE_MAX } else { SILENCE_MAX };
            match self.unchanged.get(name).filter(|(seen, _)| seen == entry) {
                Some((_, since)) if now.since(*since) >= patience => {
                    return BarrierStep::Revoke(name.clone());
                }
                Some(_) => {}
                None => drop(self.unchanged.insert(name.clone(), (entry.clone(), now))),
            }
        }
        for (name, revocation) in gate.revoked.iter().filter(|(_, revocation)| revocation.killed.is_none()) {
            is_clear = false;
            self.obstacles.insert(name.clone());
            if now.since(*self.revocations.entry(revocation.id).or_insert(now)) >= LEASE + LEASE_MARGIN {
                return BarrierStep::KillOperations(name.clone());
            }
        }
        if !is_clear {
            return BarrierStep::Wait;
        }
        // An acknowledgement is true even if it is rolled back. A revocation isn't.
        let have_all_acknowledged = self.obstacles.drain().all(|name| gate.proxies.contains_key(&name));
        if have_all_acknowledged { BarrierStep::Passed } else { BarrierStep::Confirm }
    }

    /// Call this after the gate couldn't be read, since the proxies couldn't write to it either.
    pub fn forgive_silence(&mut self) {
        self.unchanged.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::super::gate::{Acknowledgement, Revocation};
    use super::*;

    fn at(milliseconds: u64) -> Moment {
        Moment::default() + Duration::from_millis(milliseconds)
    }

    fn barrier(awaited: Awaited) -> Barrier {
        Barrier { shard: ShardId(0), version: 10, namespaces: vec![Namespace::new("d", "c")], awaited }
    }

    fn gate(loaded: i64, pins: Vec<OldPins>, beat: i64) -> Gate {
        let entry = Entry { acknowledged: Acknowledgement { loaded, pins }, beat };
        Gate { required: 10, proxies: [("p".to_owned(), entry)].into(), ..Gate::default() }
    }

    fn filtered_cursor(namespace: Namespace) -> Vec<OldPins> {
        vec![OldPins { namespace, writes: 10, commands: 10, unfiltered: 10, any: 9 }]
    }

    #[test]
    fn it_waits_only_for_its_kind_of_pin_on_its_namespaces() {
        let step = |awaited, namespace| {
            BarrierProgress::new(&barrier(awaited)).next(&gate(10, filtered_cursor(namespace), 0), at(0))
        };
        assert_eq!(step(Awaited::Any, Namespace::new("d", "c")), BarrierStep::Wait);
        assert_eq!(step(Awaited::Any, Namespace::of_database("d")), BarrierStep::Wait);
        assert_eq!(step(Awaited::Any, Namespace::new("d", "other")), BarrierStep::Passed);
        assert_eq!(step(Awaited::Writes, Namespace::new("d", "c")), BarrierStep::Passed);
        assert_eq!(step(Awaited::Unfiltered, Namespace::new("d", "c")), BarrierStep::Passed);
    }

    #[test]
    fn a_live_proxy_never_loses_its_lease_for_its_cursor() {
        let barrier = barrier(Awaited::Any);
        let mut progress = BarrierProgress::new(&barrier);
        for beat in 0..100 {
            let gate = gate(10, filtered_cursor(Namespace::new("d", "c")), beat);
            assert_eq!(progress.next(&gate, at(beat as u64 * 1000)), BarrierStep::Wait);
        }
    }

    #[test]
    fn a_silent_proxys_lease_is_revoked_and_then_waited_out() {
        let barrier = barrier(Awaited::Writes);
        let mut progress = BarrierProgress::new(&barrier);
        let mut gate = gate(9, Vec::new(), 0);
        assert_eq!(progress.next(&gate, at(0)), BarrierStep::Wait);
        assert_eq!(progress.next(&gate, at(3000)), BarrierStep::Revoke("p".into()));
        let id = ObjectId::new();
        gate.proxies.clear();
        gate.revoked.insert("p".into(), Revocation { id, killed: None, ended: None });
        assert_eq!(progress.next(&gate, at(3100)), BarrierStep::Wait);
        assert_eq!(progress.next(&gate, at(8100)), BarrierStep::Wait);
        assert_eq!(
            BarrierProgress::new(&barrier).next(&gate, at(60_000)),
            BarrierStep::Wait,
            "a new leader waits anew"
        );
        assert_eq!(progress.next(&gate, at(8600)), BarrierStep::KillOperations("p".into()));
        gate.revoked.insert(
            "p".into(),
            Revocation { id, killed: Some(bson::Timestamp { time: 1, increment: 1 }), ended: None },
        );
        assert_eq!(progress.next(&gate, at(8700)), BarrierStep::Confirm);
        assert_eq!(progress.next(&gate, at(8700)), BarrierStep::Passed);
    }

    #[test]
    fn a_revocation_that_is_rolled_back_opens_no_way() {
        let (barrier, listed) = (barrier(Awaited::Writes), gate(9, Vec::new(), 0));
        let mut progress = BarrierProgress::new(&barrier);
        assert_eq!(progress.next(&listed, at(0)), BarrierStep::Wait);
        progress.forgive_silence();
        assert_eq!(progress.next(&Gate { required: 10, ..Gate::default() }, at(9000)), BarrierStep::Confirm);
        assert_eq!(progress.next(&listed, at(12_000)), BarrierStep::Wait);
        assert_eq!(progress.next(&gate(10, Vec::new(), 0), at(12_100)), BarrierStep::Passed);
    }

    #[test]
    fn only_the_suspects_lease_is_revoked_early() {
        let barrier = barrier(Awaited::Writes);
        let mut gate = gate(9, Vec::new(), 0);
        gate.proxies = [("shardgate-a-1".to_owned(), gate.proxies["p"].clone())].into();
        for (suspect, step) in [("a", BarrierStep::Revoke("shardgate-a-1".into())), ("b", BarrierStep::Wait)]
        {
            let mut progress = BarrierProgress::new(&barrier).suspecting(Some(suspect));
            assert_eq!(progress.next(&gate, at(0)), BarrierStep::Wait);
            assert_eq!(progress.next(&gate, at(1000)), step);
        }
    }

    #[test]
    fn a_gate_from_before_the_raise_proves_nothing() {
        assert_eq!(
            BarrierProgress::new(&barrier(Awaited::Writes)).next(&Gate::default(), at(0)),
            BarrierStep::Wait
        );
    }
}
