//! A shard as requests see it: they may use it only while this proxy has its lease.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::Pin;
use super::access::ShardAccess;
use super::doubts_driver::Sweeps;
use super::lease::Lease;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::ShardId;
use crate::core::wire::Timestamp;
use crate::support::clock::{Clock, Moment};
use crate::support::future::outlined;

const ABSENCE: Duration = Duration::from_secs(2);
const ABSENCE_POLL: Duration = Duration::from_millis(100);

/// The way to a shard, with this proxy's lease on it.
pub struct LeasedShard<S> {
    pub id: ShardId,
    access: S,
    pub sweeps: Sweeps,
    pub(super) lease: ArcSwap<Lease>,
    pub(super) lease_changed: watch::Sender<()>,
    is_given_up: AtomicBool,
    /// Notified when the gate turns out not to have our latest acknowledgement.
    pub(super) unacknowledged: Notify,
    /// Notified when a request can't wait for the next regular renewal.
    pub(super) renewal_wanted: Notify,
    /// The highest minimum cluster time that a request has waited for.
    pub(super) time_wanted: watch::Sender<Option<Timestamp>>,
    /// The highest of those times that a majority read has shown to be reached.
    pub(super) time_reached: Mutex<Option<Timestamp>>,
    /// The catalog holds no chunks, so reads of it go under this name instead of a lease.
    unfenced_name: Option<Arc<str>>,
}

impl<S> Deref for LeasedShard<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.access
    }
}

impl<S: ShardAccess> LeasedShard<S> {
    pub fn new(id: ShardId, access: S, incarnation: &str) -> Arc<Self> {
        Arc::new(LeasedShard {
            id,
            access,
            sweeps: Sweeps::default(),
            lease: ArcSwap::from_pointee(Lease::new(incarnation)),
            lease_changed: watch::Sender::new(()),
            is_given_up: false.into(),
            unacknowledged: Notify::new(),
            renewal_wanted: Notify::new(),
            time_wanted: watch::Sender::default(),
            time_reached: Mutex::default(),
            unfenced_name: (id == ShardId::CATALOG).then(|| "shardgate-config".into()),
        })
    }

    /// Waits for the lease, and gives the name that connections must carry.
    pub async fn admit(&self, pin: Option<&Pin>, failover_wait: Duration) -> Result<Arc<str>> {
        if let Some(name) = &self.unfenced_name {
            return Ok(name.clone());
        }
        let time = pin.and_then(|pin| pin.min_cluster_time(self.id));
        let has_reached = |lease: &Lease| lease.has_reached(time) || *self.time_reached.lock() >= time;
        if time.is_some() && !has_reached(&self.lease.load()) {
            self.renewal_wanted.notify_one();
            self.time_wanted.send_modify(|wanted| *wanted = time.max(*wanted));
        }
        let permit = |lease: &Lease| match lease.permit(self.clock().now()).filter(|_| has_reached(lease)) {
            Some(permit) => Some(Ok((permit.name.clone(), permit.min_routing_version))),
            None => self.trust().refusal().map(Err),
        };
        let (name, min_routing_version) =
            self.wait(permit, failover_wait).await.ok_or_else(|| self.unleased(failover_wait))??;
        if pin.is_some_and(|pin| !pin.is_as_new_as(min_routing_version)) {
            let cause =
                format!("this proxy lost touch with the shard {} while the routing changed", self.name());
            return Err(Error::new(Code::HOST_UNREACHABLE, format!("{cause}; run the operation again")));
        }
        Ok(name)
    }

    #[cold]
    fn unleased(&self, failover_wait: Duration) -> Error {
        let name = self.name();
        let cause = match self.trust().failure().filter(|_| self.has_primary()) {
            Some(failure) => {
                format!("this proxy has had no lease on the shard {name} for {failover_wait:?} ({failure})")
            }
            None => format!("the shard {name} has had no primary with a majority for {failover_wait:?}"),
        };
        Error::new(Code::NO_SUCH_MEMBER, format!("{cause}, so nothing was sent to it"))
    }

    /// Whether the lease under `name` has held until now. It must, both before a request goes out
    /// and before its answer is believed: a paused proxy can land a late write, but never
    /// acknowledge one.
    pub async fn still_holds(&self, name: &str, failover_wait: Duration) -> bool {
        self.unfenced_name.is_some()
            || self
                .wait(|lease| lease.confirms(name, self.clock().now()), failover_wait)
                .await
                .unwrap_or(false)
    }

    /// Gives the shard's time at the last renewal of the lease.
    pub fn renewed(&self) -> Option<Timestamp> {
        self.lease.load().renewed()
    }

    /// Asks for a renewal after the one at `time`, and waits for it.
    pub async fn renew_after(&self, time: Timestamp, failover_wait: Duration) -> Result<()> {
        self.renewal_wanted.notify_one();
        let renewal = self.wait(|lease| (lease.renewed() > Some(time)).then_some(()), failover_wait).await;
        renewal.ok_or_else(|| self.unleased(failover_wait))
    }

    /// Returns once the lease has been gone for longer than a slow renewal explains.
    pub async fn absence(&self) {
        let (began, mut held_until) = (self.clock().now(), None);
        loop {
            // If it was this proxy that stood still, a renewal is under way.
            self.clock().sleep(ABSENCE_POLL).await;
            let until = self.lease.load().registration().map(|own| own.valid_until);
            held_until = held_until.max(until.filter(|until| *until != Moment::default()));
            if self.clock().now().since(held_until.unwrap_or(began)) >= ABSENCE {
                return;
            }
        }
    }

    /// Gives the name under which the gate lists this proxy, as far as the proxy knows.
    pub fn registered_name(&self) -> Option<Arc<str>> {
        self.lease.load().registration().map(|registration| registration.name.clone())
    }

    /// Admits no request from now on, and gives the name of the registration.
    pub fn give_up_lease(&self) -> Option<Arc<str>> {
        self.is_given_up.store(true, Ordering::SeqCst);
        self.registered_name()
    }

    pub fn lease_left(&self) -> Duration {
        self.lease
            .load()
            .registration()
            .map_or(Duration::ZERO, |own| own.valid_until.since(self.clock().now()))
    }

    async fn wait<T>(&self, check: impl Fn(&Lease) -> Option<T>, failover_wait: Duration) -> Option<T> {
        let check = |lease: &Lease| check(lease).filter(|_| !self.is_given_up.load(Ordering::SeqCst));
        if let Some(found) = check(&self.lease.load()) {
            return Some(found);
        }
        let waiting = || async {
            let mut changes = self.lease_changed.subscribe();
            loop {
                if let Some(found) = check(&self.lease.load()) {
                    return found;
                }
                let _ = changes.changed().await;
            }
        };
        outlined(|| self.clock().timeout(failover_wait, waiting())).await
    }
}
