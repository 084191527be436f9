//! A proxy's right to use one shard, as a state machine.

use std::sync::Arc;
use std::time::Duration;

use super::gate::Gate;
use crate::core::wire::Timestamp;
use crate::support::clock::Moment;

/// How long one sight of the gate lets a proxy use the shard. Every proxy of a cluster must agree
/// on it, so it is not a setting.
pub const LEASE: Duration = Duration::from_secs(5);
pub const RENEWAL_PERIOD: Duration = Duration::from_secs(1);
pub const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// A proxy with old pins beats well within the silence after which a barrier revokes its lease.
pub const BEAT_PERIOD: Duration = Duration::from_millis(500);

/// Call [`Lease::next`], do what it says, and report a success with [`Lease::saw`].
#[derive(Clone, Debug)]
pub struct Lease {
    incarnation: Arc<str>,
    attempts: u32,
    /// The shard's time at the last renewal. No member that we can still take for the primary is behind it.
    reached: Option<Timestamp>,
    registration: Option<Registration>,
}

#[derive(Clone, Debug)]
pub struct Registration {
    /// Our key in the gate. Each attempt has a new one, so a delayed write can't undo a revocation.
    pub name: Arc<str>,
    /// What the gate required when we joined. Barriers up to it may have passed without us.
    pub min_routing_version: i64,
    pub valid_until: Moment,
    /// The gate has listed it since before this moment.
    pub first_renewal: Option<Moment>,
}

#[derive(Debug, PartialEq)]
pub enum LeaseStep {
    /// Add this name to the gate, with a majority write.
    Register(Arc<str>),
    /// Load the routing up to this version.
    Load(i64),
    /// Read the gate linearizably.
    Renew,
}

impl Lease {
    pub fn new(incarnation: &str) -> Self {
        Lease { incarnation: incarnation.into(), attempts: 0, reached: None, registration: None }
    }

    pub fn next(&mut self, loaded: i64) -> LeaseStep {
        match &self.registration {
            None => {
                self.attempts += 1;
                LeaseStep::Register(self.name())
            }
            Some(registration) if loaded < registration.min_routing_version => {
                LeaseStep::Load(registration.min_routing_version)
            }
            Some(_) => LeaseStep::Renew,
        }
    }

    /// `asked` is from before the request went out, so a revocation that it missed came later than that.
    pub fn saw(&mut self, gate: &Gate, asked: Moment) {
        let name = self.name();
        self.registration = match self.registration.take() {
            _ if !gate.proxies.contains_key(&*name) => None,
            None => Some(Registration {
                name,
                min_routing_version: gate.required,
                valid_until: Moment::default(),
                first_renewal: None,
            }),
            Some(registration) => Some(Registration {
                valid_until: asked + LEASE,
                first_renewal: registration.first_renewal.or(Some(asked)),
                ..registration
            }),
        };
    }

    /// Drops the registration when the shard turns out to be the wrong one. No answer under the old name is
    /// believed.
    pub fn forfeit(&mut self) {
        self.registration = None;
    }

    pub fn renewed_at(&mut self, time: Option<Timestamp>) {
        self.reached = time;
    }

    pub fn renewed(&self) -> Option<Timestamp> {
        self.reached
    }

    /// A lease outlasts the primary that gave it. Until a renewal has passed the minimum cluster time, a
    /// request could go to a deposed primary, which lacks a range that has moved in, or still has deleted
    /// orphans.
    pub fn has_reached(&self, min_cluster_time: Option<Timestamp>) -> bool {
        self.reached >= min_cluster_time
    }

    pub fn registration(&self) -> Option<&Registration> {
        self.registration.as_ref()
    }

    /// The registration under which the shard may be used now.
    pub fn permit(&self, now: Moment) -> Option<&Registration> {
        self.registration.as_ref().filter(|registration| now < registration.valid_until)
    }

    /// Whether an answer that came over a connection of `name` may reach the client. Gives `None` until a
    /// renewal tells, since a lease that lapsed and was renewed was never revoked.
    pub fn confirms(&self, name: &str, now: Moment) -> Option<bool> {
        match &self.registration {
            Some(registration) if *registration.name == *name => {
                (now < registration.valid_until).then_some(true)
            }
            _ => Some(false),
        }
    }

    /// Gives what the names of all of this proxy's registrations begin with.
    pub fn name_prefix(&self) -> String {
        format!("shardgate-{}-", self.incarnation)
    }

    fn name(&self) -> Arc<str> {
        format!("{}{}", self.name_prefix(), self.attempts).into()
    }
}

/// The run of a proxy that made this registration.
pub fn incarnation_of(name: &str) -> &str {
    name.split('-').nth(1).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Moment {
        Moment::default() + Duration::from_secs(seconds)
    }

    fn gate(required: i64, name: &str) -> Gate {
        Gate { required, proxies: [(name.to_owned(), Default::default())].into(), ..Gate::default() }
    }

    fn renewed_at(seconds: u64) -> Lease {
        let mut lease = Lease::new("p");
        lease.next(1);
        lease.saw(&gate(1, "shardgate-p-1"), at(0));
        lease.saw(&gate(1, "shardgate-p-1"), at(seconds));
        lease
    }

    #[test]
    fn it_starts_only_after_loading_what_the_gate_required() {
        let mut lease = Lease::new("p");
        assert_eq!(lease.next(3), LeaseStep::Register("shardgate-p-1".into()));
        lease.saw(&gate(7, "shardgate-p-1"), at(1));
        assert!(lease.permit(at(1)).is_none());
        assert_eq!(lease.next(3), LeaseStep::Load(7));
        assert_eq!(lease.next(7), LeaseStep::Renew);
        lease.saw(&gate(7, "shardgate-p-1"), at(2));
        assert_eq!(lease.permit(at(6)).map(|registration| registration.min_routing_version), Some(7));
        assert!(lease.permit(at(7)).is_none());
    }

    #[test]
    fn an_answer_during_a_lapse_waits_for_the_next_renewal() {
        let mut lease = renewed_at(10);
        assert_eq!(lease.confirms("shardgate-p-1", at(14)), Some(true));
        assert_eq!(lease.confirms("shardgate-p-1", at(20)), None);
        lease.saw(&gate(1, "shardgate-p-1"), at(20));
        assert_eq!(lease.confirms("shardgate-p-1", at(21)), Some(true));
    }

    #[test]
    fn an_answer_from_before_a_revocation_is_never_confirmed() {
        let mut lease = renewed_at(10);
        lease.saw(&gate(2, "another"), at(20));
        assert_eq!(lease.next(2), LeaseStep::Register("shardgate-p-2".into()));
        lease.saw(&gate(2, "shardgate-p-2"), at(21));
        lease.saw(&gate(2, "shardgate-p-2"), at(21));
        assert!(lease.permit(at(22)).is_some());
        assert_eq!(lease.confirms("shardgate-p-1", at(22)), Some(false));
    }
}
