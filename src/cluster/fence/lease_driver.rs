//! A shard as requests see it, and the I/O that keeps its lease and acknowledgement current.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use bson::oid::ObjectId;
use metrics::Histogram;
use parking_lot::Mutex;
use tokio::sync::{Notify, OnceCell, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::gate::{Entry, GateStore};
use super::lease::{BEAT_PERIOD, Lease, LeaseStep, RENEWAL_PERIOD, RETRY_PAUSE};
use super::{Cluster, Pin};
use crate::cluster::backend::{Backend, Lane, Shares};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::ShardId;
use crate::core::wire::Timestamp;
use crate::support::clock::Moment;
use crate::support::future::boxed;

const IDLE_CONNECTION_KEPT: Duration = Duration::from_secs(300);
const ABSENCE: Duration = Duration::from_secs(2);
const ABSENCE_POLL: Duration = Duration::from_millis(100);

pub struct Shard {
    pub id: ShardId,
    pub backend: Arc<Backend>,
    pub latency: Option<Histogram>,
    /// Turns for trying out upserts.
    pub trials: Shares,
    lease: ArcSwap<Lease>,
    lease_changed: watch::Sender<()>,
    is_given_up: AtomicBool,
    pub(super) removed: CancellationToken,
    pub(super) has_workspace: OnceCell<()>,
    /// Told when the gate turns out not to hold our latest acknowledgement.
    unacknowledged: Notify,
    /// Told when a request can't wait for the next regular renewal.
    renewal_wanted: Notify,
    /// The highest floor that a request has waited for, and the highest that a majority read has shown reached.
    time_wanted: watch::Sender<Option<Timestamp>>,
    time_reached: Mutex<Option<Timestamp>>,
    /// The catalog holds no chunks, so reads of it go under this name instead of a lease.
    unfenced_name: Option<Arc<str>>,
}

impl Shard {
    pub(super) fn new(
        id: ShardId,
        backend: Arc<Backend>,
        incarnation: &str,
        latency: Option<Histogram>,
    ) -> Self {
        let lease = ArcSwap::from_pointee(Lease::new(incarnation));
        Shard {
            id,
            backend,
            latency,
            trials: Shares::default(),
            lease,
            lease_changed: watch::Sender::new(()),
            is_given_up: false.into(),
            removed: CancellationToken::new(),
            has_workspace: OnceCell::new(),
            unacknowledged: Notify::new(),
            renewal_wanted: Notify::new(),
            time_wanted: watch::Sender::default(),
            time_reached: Mutex::default(),
            unfenced_name: None,
        }
    }

    pub(super) fn unfenced(backend: Arc<Backend>, incarnation: &str) -> Self {
        Shard {
            unfenced_name: Some("shardgate-config".into()),
            ..Shard::new(ShardId::CATALOG, backend, incarnation, None)
        }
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
        let permit = |lease: &Lease| match lease.permit(Moment::now()).filter(|_| has_reached(lease)) {
            Some(permit) => Some(Ok((permit.name.clone(), permit.min_routing_version))),
            None => self.backend.trust().refusal().map(Err),
        };
        let (name, min_routing_version) =
            self.wait(permit, failover_wait).await.ok_or_else(|| self.unleased(failover_wait))??;
        if pin.is_some_and(|pin| !pin.is_as_new_as(min_routing_version)) {
            let cause = format!(
                "this proxy lost touch with the shard {} while the routing changed",
                self.backend.name
            );
            return Err(Error::new(Code::HOST_UNREACHABLE, format!("{cause}; run the operation again")));
        }
        Ok(name)
    }

    #[cold]
    fn unleased(&self, failover_wait: Duration) -> Error {
        let name = &self.backend.name;
        let cause = match self.backend.trust().failure().filter(|_| self.backend.has_primary()) {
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
            || self.wait(|lease| lease.confirms(name, Moment::now()), failover_wait).await.unwrap_or(false)
    }

    /// The shard's time at the last renewal of the lease.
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
        let (began, mut held_until) = (Moment::now(), None);
        loop {
            // If it was this proxy that stood still, a renewal is under way.
            sleep(ABSENCE_POLL).await;
            let until = self.lease.load().registration().map(|own| own.valid_until);
            held_until = held_until.max(until.filter(|until| *until != Moment::default()));
            if Moment::now().since(held_until.unwrap_or(began)) >= ABSENCE {
                return;
            }
        }
    }

    pub fn lease_left(&self) -> Duration {
        self.lease.load().registration().map_or(Duration::ZERO, |own| own.valid_until.since(Moment::now()))
    }

    async fn wait<T>(
        &self,
        check: impl Fn(&Lease) -> Option<T> + Sync,
        failover_wait: Duration,
    ) -> Option<T> {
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
        boxed(|| timeout(failover_wait, waiting())).await.ok()
    }

    pub(super) async fn keep_lease(&self, cluster: &Arc<Cluster>) {
        let gate = GateStore { backend: &self.backend, cluster_id: cluster.catalog.cluster_id };
        let keeping = async {
            tokio::join!(
                self.renew(cluster, &gate),
                self.acknowledge(cluster, &gate),
                self.read_at_wanted_times(&gate)
            )
        };
        Lane::Lease.carry(keeping).await;
    }

    /// A member whose majority snapshot has a floor is as good as one that renewed after it. This read
    /// writes nothing, and so is quicker than the renewal, which a request otherwise waits for.
    async fn read_at_wanted_times(&self, gate: &GateStore<'_>) {
        let mut wanted = self.time_wanted.subscribe();
        while wanted.changed().await.is_ok() {
            let min_cluster_time = wanted
                .borrow_and_update()
                .filter(|min_cluster_time| Some(*min_cluster_time) > *self.time_reached.lock());
            if let Some(min_cluster_time) = min_cluster_time
                && gate.read_after(min_cluster_time).await.is_ok()
            {
                *self.time_reached.lock() = Some(min_cluster_time);
                self.lease_changed.send_replace(());
            }
        }
    }

    async fn renew(&self, cluster: &Arc<Cluster>, gate: &GateStore<'_>) {
        let mut lease = Lease::clone(&self.lease.load());
        let trust = self.backend.trust();
        loop {
            let was_refused = trust.refusal().is_some();
            let result = self.step(&mut lease, cluster, gate).await;
            let is_refused = trust.refusal().is_some();
            match &result {
                Err(error) if is_refused && (!was_refused || lease.registration().is_some()) => {
                    tracing::error!(shard = self.backend.name, "{error}");
                    lease.forfeit();
                }
                Err(error) if trust.failure().is_none() => {
                    tracing::warn!(shard = self.backend.name, %error, "can't renew the lease");
                }
                _ => {}
            }
            trust.set_failure(result.as_ref().err().cloned());
            self.lease.store(Arc::new(lease.clone()));
            self.lease_changed.send_replace(());
            match result {
                Ok(pause) => tokio::select! {
                    _ = timeout(pause, self.renewal_wanted.notified()) => {}
                    () = trust.doubted() => {}
                },
                Err(_) => sleep(if is_refused { RENEWAL_PERIOD } else { RETRY_PAUSE }).await,
            }
        }
    }

    /// Gives the pause before the next step.
    async fn step(
        &self,
        lease: &mut Lease,
        cluster: &Arc<Cluster>,
        gate: &GateStore<'_>,
    ) -> Result<Duration> {
        let asked = Moment::now();
        match lease.next(cluster.table().version) {
            LeaseStep::Register(name) => {
                // Not even a registration is written to a shard that is another catalog's.
                cluster.examine(self).await?;
                let entry = Entry { acknowledged: cluster.routes.acknowledge(self.id), beat: 0 };
                lease.saw(&gate.register(&name, &entry).await?, asked);
            }
            LeaseStep::Load(version) => {
                cluster.check_catalog()?;
                if cluster.reload().await?.version < version {
                    return Err(Error::internal(
                        "the catalog has yet to give the routing that the shard requires",
                    ));
                }
            }
            LeaseStep::Renew => {
                let learning = timeout(RENEWAL_PERIOD, self.backend.learn_default_read_concern());
                let (seen, time) = tokio::join!(cluster.examine(self), learning).0?;
                lease.saw(&seen, asked);
                lease.renewed_at(time);
                let own = format!("shardgate-{}-", cluster.incarnation);
                let name = lease.registration().map_or("", |registration| &registration.name);
                // Connections of a struck registration keep its quarantine open.
                self.backend
                    .trim(|app, idle| idle > IDLE_CONNECTION_KEPT || (app.starts_with(&own) && app != name));
                let Some(entry) = seen.proxies.get(name) else {
                    tracing::warn!(
                        shard = self.backend.name,
                        "struck from the gate for being silent; registering again"
                    );
                    return Ok(Duration::ZERO);
                };
                if seen.required > cluster.table().version {
                    cluster.catalog.routing_changed.notify_one();
                }
                if entry.acknowledged != cluster.routes.acknowledge(self.id) {
                    self.unacknowledged.notify_one();
                }
                return Ok(RENEWAL_PERIOD);
            }
        }
        Ok(Duration::ZERO)
    }

    async fn acknowledge(&self, cluster: &Cluster, gate: &GateStore<'_>) {
        let mut changes = cluster.routes.changes();
        let mut entry = Entry::default();
        let mut beats = tokio::time::interval(BEAT_PERIOD);
        beats.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let is_due = tokio::select! {
                _ = changes.changed() => false,
                () = self.unacknowledged.notified() => true,
                _ = beats.tick(), if !entry.acknowledged.pins.is_empty() => true,
            };
            let acknowledged = cluster.routes.acknowledge(self.id);
            let name = self.lease.load().registration().map(|registration| registration.name.clone());
            if let Some(name) = name.filter(|_| is_due || acknowledged != entry.acknowledged) {
                entry = Entry { acknowledged, beat: entry.beat + 1 };
                // The next renewal notices a failure.
                let _ = gate.acknowledge(&name, &entry).await;
            }
        }
    }

    /// For good. Gives the name of the registration.
    pub(super) fn give_up_lease(&self) -> Option<Arc<str>> {
        self.is_given_up.store(true, Ordering::SeqCst);
        self.lease.load().registration().map(|registration| registration.name.clone())
    }

    pub(super) async fn leave(&self, cluster_id: ObjectId, name: Option<&str>) {
        if let Some(name) = name {
            let _ = Lane::Lease.carry(GateStore { backend: &self.backend, cluster_id }.leave(name)).await;
        }
    }
}
