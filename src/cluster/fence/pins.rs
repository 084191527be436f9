//! The current routing table, and the requests that still act on older ones.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use slab::Slab;
use tokio::sync::watch;

use super::Holder;
use super::gate::{Acknowledgement, OldPins};
use crate::core::plan::Access;
use crate::core::routing::{Namespace, ShardId, ShardSet, Table};
use crate::core::wire::Timestamp;

/// Threads pin in different stripes, so that they share no lock.
const STRIPES: usize = 32;

#[derive(Default)]
pub struct Routes {
    table: ArcSwap<Table>,
    stripes: [Stripe; STRIPES],
    /// This is marked when a table is published, and when a pin of an older one shrinks or ends.
    changed: watch::Sender<()>,
}

#[derive(Default)]
#[repr(align(64))]
struct Stripe(Mutex<Slab<Pinned>>);

#[derive(Clone)]
struct Pinned {
    version: i64,
    access: Access,
    /// The shards on which it can no longer meet what a move brings, though it has no filter.
    shielded: ShardSet,
    holder: Option<Arc<Holder>>,
}

/// Holds back the barriers that would pull `table` from under its user, until dropped.
pub struct Pin {
    pub table: Arc<Table>,
    /// Whether its writes must carry an expiry, as its [`Access`] says.
    pub must_expire: bool,
    routes: Arc<Routes>,
    version: i64,
    stripe: usize,
    slot: usize,
}

impl Routes {
    pub fn table(&self) -> Arc<Table> {
        self.table.load_full()
    }

    pub fn publish(&self, table: Arc<Table>) {
        self.table.store(table);
        self.changed.send_replace(());
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// The first table, from now on, that satisfies `is_wanted`.
    pub async fn wait_for(&self, mut is_wanted: impl FnMut(&Table) -> bool) -> Arc<Table> {
        let mut changes = self.changes();
        loop {
            let table = self.table();
            if is_wanted(&table) {
                return table;
            }
            let _ = changes.changed().await;
        }
    }

    /// `None` if the routing of these namespaces has changed since `table`: plan again.
    pub fn pin(self: &Arc<Self>, table: Arc<Table>, access: Access) -> Option<Pin> {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static STRIPE: usize = NEXT.fetch_add(1, Ordering::Relaxed) % STRIPES);
        let stripe = STRIPE.with(|stripe| *stripe);
        // Read under the lock, so that an acknowledgement sees this pin or this pin sees its table.
        let mut pins = self.stripes[stripe].0.lock();
        let current = self.table.load();
        if !access.namespaces.iter().all(|namespace| table.routes_alike(&current, namespace)) {
            return None;
        }
        let must_expire = access.must_expire;
        let slot = pins.insert(Pinned {
            version: current.version,
            access,
            shielded: ShardSet::default(),
            holder: None,
        });
        Some(Pin { table, must_expire, routes: self.clone(), version: current.version, stripe, slot })
    }

    /// What this proxy can promise a shard's gate. It stays true, since new pins are never old.
    pub fn acknowledge(&self, shard: ShardId) -> Acknowledgement {
        let loaded = self.table.load().version;
        let mut old: BTreeMap<Namespace, OldPins> = BTreeMap::new();
        for stripe in &self.stripes {
            let pins = stripe.0.lock();
            for (_, pin) in pins.iter().filter(|(_, pin)| pin.is_old_on(shard, loaded)) {
                for namespace in &pin.access.namespaces {
                    let entry = old
                        .entry(namespace.clone())
                        .or_insert_with(|| OldPins::none(namespace.clone(), loaded));
                    pin.add_to(entry, shard);
                }
            }
        }
        Acknowledgement { loaded, pins: old.into_values().collect() }
    }

    /// The cursors and transactions among the old pins, each with its part of the acknowledgement.
    pub fn holders(&self, shard: ShardId) -> Vec<(Arc<Holder>, Vec<OldPins>)> {
        let (loaded, mut holders) = (self.table.load().version, Vec::new());
        for stripe in &self.stripes {
            for (_, pin) in stripe.0.lock().iter().filter(|(_, pin)| pin.is_old_on(shard, loaded)) {
                let part = |namespace: &Namespace| {
                    let mut part = OldPins::none(namespace.clone(), i64::MAX);
                    pin.add_to(&mut part, shard);
                    part
                };
                holders.extend(
                    pin.holder.clone().map(|own| (own, pin.access.namespaces.iter().map(part).collect())),
                );
            }
        }
        holders
    }

    pub fn has_writes(&self) -> bool {
        self.stripes.iter().any(|stripe| stripe.0.lock().iter().any(|(_, pin)| pin.access.writes))
    }
}

impl Pinned {
    fn is_old_on(&self, shard: ShardId, loaded: i64) -> bool {
        self.version < loaded && self.access.shards.contains(shard)
    }

    fn is_unfiltered_on(&self, shard: ShardId) -> bool {
        self.access.is_unfiltered && self.access.shards.contains(shard) && !self.shielded.contains(shard)
    }

    fn add_to(&self, old: &mut OldPins, shard: ShardId) {
        let lower = |oldest: &mut i64, counts: bool| {
            if counts {
                *oldest = self.version.min(*oldest);
            }
        };
        lower(&mut old.any, true);
        lower(&mut old.writes, self.access.writes);
        lower(&mut old.commands, !self.access.is_cursor);
        lower(&mut old.unfiltered, self.is_unfiltered_on(shard));
    }
}

impl Pin {
    /// Makes this a cursor's pin, which only reads from now on, and only from these shards.
    pub fn narrow(&self, shards: ShardSet) {
        if let Some(Pinned { access, .. }) = self.pins().lock().get_mut(self.slot) {
            (access.shards, access.writes, access.is_cursor) = (shards, false, true);
        }
        self.announce();
    }

    /// Lets moves bring documents to these shards. Deletes there still wait for it.
    pub fn shield(&self, shards: &ShardSet) {
        if !shards.is_empty() {
            self.pins().lock()[self.slot].shielded.extend(shards.iter());
            self.announce();
        }
    }

    /// The shards on which a move waits for this pin, since it has no filter.
    pub fn recipients_held_up(&self) -> ShardSet {
        let current = self.routes.table.load();
        if self.version >= current.version {
            return ShardSet::default();
        }
        let (pins, mut recipients) = (self.pins().lock(), ShardSet::default());
        let pin = &pins[self.slot];
        for name in &pin.access.namespaces {
            let within =
                name.is_database().then(|| current.eventful().filter(|own| name.overlaps(own.namespace())));
            let collections = within.into_iter().flatten().chain(current.collection(name));
            recipients.extend(
                collections.flat_map(|own| own.recipients()).filter(|&shard| pin.is_unfiltered_on(shard)),
            );
        }
        recipients
    }

    pub fn namespaces(&self) -> Vec<Namespace> {
        self.pins().lock()[self.slot].access.namespaces.to_vec()
    }

    /// Says whose it is, for operators. Its later clones have the same holder.
    pub fn name(&self, holder: &Arc<Holder>) {
        self.pins().lock()[self.slot].holder = Some(holder.clone());
    }

    /// Whether it may use a shard whose gate required `version` when this proxy registered.
    pub fn is_as_new_as(&self, version: i64) -> bool {
        self.version >= version || {
            let (pins, current) = (self.pins().lock(), self.routes.table.load());
            let is_alike = |namespace| self.table.routes_alike(&current, namespace);
            current.version >= version && pins[self.slot].access.namespaces.iter().all(is_alike)
        }
    }

    /// The time before which the shard's data doesn't agree with this pin's table.
    pub fn min_cluster_time(&self, shard: ShardId) -> Option<Timestamp> {
        let time_of = |namespace| match self.table.collection(namespace) {
            Some(collection) => collection.copy_on(shard)?.min_cluster_time,
            None => self.table.retired().min_cluster_time(namespace, shard),
        };
        self.pins().lock()[self.slot].access.namespaces.iter().filter_map(time_of).max()
    }

    /// A sharded collection of this pin that has since been dropped, resharded or renamed, even if only to get
    /// its name back. Barriers under another name have not waited for this pin.
    pub fn lost_collection(&self) -> Option<Namespace> {
        let current = self.routes.table.load();
        let stamp = |table: &Table, name: &Namespace| {
            table.collection(name).map(|collection| collection.record.timestamp)
        };
        // A collection that is about to be unlisted stays the same collection on its shard.
        let is_being_unlisted = |name: &Namespace| {
            self.table.collection(name).and_then(|own| own.placed_on())
                == Some(self.table.primary(name.database()))
        };
        let is_lost = |name: &Namespace| {
            let is_other = stamp(&self.table, name).is_some_and(|old| Some(old) != stamp(&current, name));
            (is_other && !is_being_unlisted(name)) || current.is_being_replaced(name)
        };
        let names = (current.version != self.table.version)
            .then(|| self.pins().lock()[self.slot].access.namespaces.clone());
        names?.into_iter().find(is_lost)
    }

    fn pins(&self) -> &Mutex<Slab<Pinned>> {
        &self.routes.stripes[self.stripe].0
    }

    fn announce(&self) {
        if self.version < self.routes.table.load().version {
            self.routes.changed.send_replace(());
        }
    }
}

impl Clone for Pin {
    fn clone(&self) -> Pin {
        let mut pins = self.pins().lock();
        let copy = pins[self.slot].clone();
        Pin { table: self.table.clone(), routes: self.routes.clone(), slot: pins.insert(copy), ..*self }
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.pins().lock().remove(self.slot);
        self.announce();
    }
}
