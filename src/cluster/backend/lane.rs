//! Limits the connections to one member. Each kind of work has its own limit, and spares for requests that
//! would otherwise wait behind unrelated ones.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Identity;
use crate::cluster::auth::User;
use crate::core::wire::Doc;
use crate::support::worker;

const SPARES_MIN: usize = 16;
/// One database may use the number of spares divided by this.
const DATABASE_SHARE: usize = 4;
/// Similar requests may use the number of spares divided by this, since all may be blocked on one thing.
const ALIKE_SHARE: usize = 16;

tokio::task_local!(static CHOSEN: Lane);

/// Each lane has its own share of connections, so that none can starve another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lane {
    Client,
    /// The later statements of transactions, whose locks the other requests may be waiting for.
    Transaction,
    /// Commits, aborts and kills, which free what the other requests may be waiting for.
    Release,
    /// Reads that wait for new data by design: tailable cursors and change streams.
    Tail,
    /// Replies that stay unread until their merge has memory.
    Unread,
    /// The proxy's own commands for a client's request, such as notes and trials of upserts.
    Errand,
    /// Jobs, and the proxy's upkeep.
    Job,
    Barrier,
    /// Lease renewals, and acknowledgements of routing versions.
    Lease,
    /// The leader's heartbeat, whose connection shows that its process lives.
    Beat,
    /// Reads of users, which anybody can cause by trying to log in.
    Login,
}

impl Lane {
    /// Every lane, in the order of the discriminants, which serve as indexes.
    pub(super) const ALL: [Lane; 11] = [
        Lane::Client,
        Lane::Transaction,
        Lane::Release,
        Lane::Tail,
        Lane::Unread,
        Lane::Errand,
        Lane::Job,
        Lane::Barrier,
        Lane::Lease,
        Lane::Beat,
        Lane::Login,
    ];

    /// The proxy's own commands take this lane while `work` runs.
    pub fn carry<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        CHOSEN.scope(self, work)
    }

    /// The lane for one of the proxy's own commands. A thread that serves clients runs only work for them, so
    /// its commands default to [`Lane::Errand`].
    pub(super) fn current() -> Lane {
        CHOSEN.try_with(|lane| *lane).unwrap_or(if worker::current() == 0 { Lane::Job } else { Lane::Errand })
    }

    /// The lane's number of regular connections, and its number of spares.
    fn limits(self, pool_size: usize) -> (usize, usize) {
        let spares = (pool_size / 2).max(SPARES_MIN);
        match self {
            Lane::Client | Lane::Transaction => (pool_size, spares),
            Lane::Release => (pool_size.div_ceil(4), spares),
            Lane::Errand | Lane::Job => (64, spares),
            Lane::Tail | Lane::Unread => (pool_size * 8, 0),
            Lane::Barrier => (32, 0),
            Lane::Lease | Lane::Login => (8, 0),
            Lane::Beat => (1, 0),
        }
    }
}

/// The right to a connection other than one of its own lane's regular ones.
pub type Loan = Box<[OwnedSemaphorePermit]>;

/// One lane's limits on one member.
pub struct Quota {
    pub regular: Arc<Semaphore>,
    spares: Arc<Semaphore>,
    spare_count: usize,
    /// Divides the spares among the requests that find the lane full.
    shares: Shares,
}

impl Quota {
    pub fn new(lane: Lane, pool_size: usize) -> Quota {
        let (regular, spare_count) = lane.limits(pool_size);
        let [regular, spares] = [regular, spare_count].map(|count| Arc::new(Semaphore::new(count)));
        Quota { regular, spares, spare_count, shares: Shares::default() }
    }

    /// Waits for a regular connection, which gives `None`, or for a spare.
    pub async fn wait(&self, identity: Identity<'_>) -> Option<Loan> {
        tokio::select! {
            biased;
            Ok(permit) = self.regular.acquire() => {
                permit.forget();
                None
            }
            Some(loan) = self.borrow_spare(identity) => Some(loan),
            else => std::future::pending().await,
        }
    }

    async fn borrow_spare(&self, Identity { command, user, .. }: Identity<'_>) -> Option<Loan> {
        if self.spare_count == 0 {
            return None;
        }
        let (database, first) = (command.str("$db"), command.first());
        let collection = first.and_then(|first| first.value.as_str()).or(command.str("collection"));
        // The write concern is part of the key, since commits that wait for one have nothing else in common.
        let concern = command.doc("writeConcern").map(Doc::bytes);
        let alike = (database, collection, first.map(|first| first.name), concern, User::serial_of(user));
        let mut loan = Vec::new();
        let alike = self.shares.of(alike, self.spare_count / ALIKE_SHARE);
        for limit in [alike, self.shares.of(database, self.spare_count / DATABASE_SHARE), self.spares.clone()]
        {
            loan.push(limit.acquire_owned().await.ok()?);
        }
        Some(loan.into())
    }
}

/// A limit for each key, which exists only while somebody holds or awaits a part of it.
#[derive(Default)]
pub struct Shares(Mutex<HashMap<u64, Weak<Semaphore>>>);

impl Shares {
    pub fn of(&self, key: impl Hash, size: usize) -> Arc<Semaphore> {
        let mut shares = self.0.lock();
        if shares.len() == shares.capacity() {
            shares.retain(|_, share| share.strong_count() > 0);
        }
        let key = shares.hasher().hash_one((size, key));
        shares.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let share = Arc::new(Semaphore::new(size));
            shares.insert(key, Arc::downgrade(&share));
            share
        })
    }
}
