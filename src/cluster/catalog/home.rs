//! The replica set that holds the catalog, and how a proxy follows the catalog to another.
//!
//! A set that doesn't hold the catalog, though it has one's collections, names another set in its routing record.
//! Every load reads that record, and every change of the routing is conditional on it.
//!
//! No condition covers the other writes. So a [transfer](super::transfer) first *seals* the catalog, by noting the
//! routing version in `identity`, and a write that finds a seal afterwards is repeated. Any change of the routing lifts
//! the seal, since the transfer can then no longer take effect.

use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bson::{Document, RawDocument, RawDocumentBuf, doc};
use mongodb::options::ReadConcern;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::sleep;

use super::identity::IDENTITY;
use super::open::cluster_on;
use super::{Catalog, UNLIMITED, by_id, database_on, deleted, record};
use crate::cluster::backend::{Backend, Membership};
use crate::core::error::{Code, Error, Result};
use crate::support::settings::Settings;

pub(super) const ELSEWHERE: &str = "elsewhere";
/// The field of `identity` with the routing version at which the catalog was last sealed.
pub(super) const SEALED: &str = "sealed";
const HOPS_MAX: usize = 32;
const SEAL_POLL: Duration = Duration::from_millis(20);

/// Where to ask for the catalog instead.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Elsewhere {
    pub address: String,
    /// The fencing token of the transfer.
    pub token: i64,
    /// Whether the catalog is on its way here from `address`. Otherwise it has gone there.
    pub is_arriving: bool,
    /// The set that this was written on. A copy of that set must lead no proxy to the original's catalog.
    pub written_on: Membership,
}

pub(super) struct Home {
    backend: watch::Sender<Arc<Backend>>,
    /// The last seal that is known to be lifted.
    lifted: AtomicI64,
    settings: Settings,
    runtime: Handle,
}

impl Home {
    pub fn new(backend: Arc<Backend>, settings: &Settings) -> Home {
        let (backend, settings) = (watch::Sender::new(backend), settings.clone());
        Home { backend, lifted: 0.into(), settings, runtime: Handle::current() }
    }

    pub fn backend(&self) -> Arc<Backend> {
        self.backend.borrow().clone()
    }

    /// Returns once the catalog is known to be on another set than `old`.
    pub async fn left(&self, old: &Arc<Backend>) {
        let _ = self.backend.subscribe().wait_for(|new| !Arc::ptr_eq(new, old)).await;
    }

    async fn open(&self, address: &str) -> Result<Arc<Backend>> {
        // A backend's monitors stay on the runtime that starts them, and this may be a client's thread.
        let (address, settings) = (address.to_owned(), self.settings.clone());
        let start = async move { Backend::from_seed(&address, &settings).await };
        Ok(Arc::new(self.runtime.spawn(start).await.map_err(Error::internal)??))
    }

    /// Follows the routing records from `set`, to the first that names no other set.
    pub async fn locate(&self, mut set: Arc<Backend>) -> Result<Arc<Backend>> {
        for _ in 0..HOPS_MAX {
            let routing = routing_on(&set, ReadConcern::majority()).await?;
            let Some(stored) = routing.as_ref().and_then(|own| own.get_document(ELSEWHERE).ok()) else {
                return Ok(set);
            };
            let Elsewhere { address, token, is_arriving, written_on } = record(stored, "routing")?;
            if !written_on.is_same_set(&set.membership().await?) {
                let cause = format!("{} is a copy of {written_on}, whose catalog was on {address}", set.name);
                return Err(Error::new(
                    Code::ILLEGAL_OPERATION,
                    format!("{cause}; give the address of that catalog, or of its copy, with --catalog"),
                ));
            }
            set = self.open(&address).await?;
            // The transfer took effect when the old set named the new one. Its leader may have died since.
            if !is_arriving {
                let routing = database_on(&set).collection::<Document>("routing");
                let arriving = doc! { "elsewhere.token": token, "elsewhere.isArriving": true };
                routing.update_one(arriving, doc! { "$unset": { ELSEWHERE: 1 } }).hint(by_id()).await?;
            }
        }
        let cure = "run `shardgate recover --rebuild-catalog`";
        Err(Error::internal(format!("each replica set that has held the catalog names another; {cure}")))
    }
}

pub(super) fn points_elsewhere(routing: &RawDocument) -> bool {
    routing.get_document(ELSEWHERE).is_ok()
}

pub(super) async fn routing_on(set: &Backend, concern: ReadConcern) -> Result<Option<RawDocumentBuf>> {
    let routing = database_on(set).collection("routing");
    Ok(routing.find_one(doc! {}).hint(by_id()).read_concern(concern).max_time(UNLIMITED).await?)
}

impl Catalog {
    /// The replica set that holds the catalog, as far as this proxy knows.
    pub fn backend(&self) -> Arc<Backend> {
        self.home.backend()
    }

    /// Looks for the catalog at `address`, since the set that it was on doesn't answer. A shard's gate has named
    /// that address at this routing version.
    pub async fn look_at(&self, address: &str, version: i64) -> Result<()> {
        let (old, new) = (self.backend(), self.home.locate(self.home.open(address).await?).await?);
        let found = routing_on(&new, ReadConcern::majority()).await?;
        if found.and_then(|own| own.get_i64("version").ok()) >= Some(version) {
            self.settle(&old, new).await?;
        }
        Ok(())
    }

    async fn settle(&self, old: &Arc<Backend>, new: Arc<Backend>) -> Result<()> {
        if !cluster_on(&new).await?.is_some_and(|id| self.is_related(id)) {
            return Err(Error::internal(format!("the catalog has moved to {}, which has lost it", new.name)));
        }
        let replace = |home: &mut Arc<Backend>| {
            let is_due = Arc::ptr_eq(home, old) && !Arc::ptr_eq(home, &new);
            if is_due {
                tracing::info!(from = old.name, to = new.name, "the catalog has moved");
                *home = new;
            }
            is_due
        };
        if self.home.backend.send_if_modified(replace) {
            self.routing_changed.notify_one();
            self.jobs_changed.send_replace(());
        }
        Ok(())
    }

    /// Repeats `read` where the catalog is. It gives `None` if the routing record names another set.
    pub(super) async fn read_at_home<T, F>(&self, read: impl Fn(Arc<Backend>) -> F) -> Result<T>
    where
        F: Future<Output = Result<Option<T>>>,
    {
        loop {
            let home = self.backend();
            let attempt = async {
                let found = read(home.clone()).await?;
                if found.is_none() {
                    Box::pin(async { self.settle(&home, self.home.locate(home.clone()).await?).await })
                        .await?;
                }
                Ok::<_, Error>(found)
            };
            // The old set may have been switched off, and would then keep the read for a whole failover.
            tokio::select! {
                biased;
                () = self.home.left(&home) => {}
                found = attempt => if let Some(found) = found? {
                    return Ok(found);
                },
            }
        }
    }

    pub(super) async fn version(&self, concern: ReadConcern) -> Result<Option<i64>> {
        let concern = &concern;
        self.read_at_home(|home| async move {
            Ok(match routing_on(&home, concern.clone()).await? {
                Some(routing) if points_elsewhere(&routing) => None,
                routing => Some(routing.and_then(|own| own.get_i64("version").ok())),
            })
        })
        .await
    }

    /// Repeats a majority write, or a linearizable read, until no transfer can have missed what it wrote or saw.
    pub(super) async fn durably<T, F>(&self, work: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        loop {
            let (lifted, home) = (self.home.lifted.load(SeqCst), self.backend());
            let outcome = work().await?;
            let sealed = seal_on(&home).await?;
            if sealed <= lifted && Arc::ptr_eq(&home, &self.backend()) {
                return Ok(outcome);
            }
            self.outlast(sealed).await?;
        }
    }

    /// Waits for the end of any transfer, and gives the seal by which [`Catalog::confirm`] tells a later one.
    pub async fn await_unsealed(&self) -> Result<i64> {
        let sealed = seal_on(&self.backend()).await?;
        self.outlast(sealed).await.and(Ok(sealed))
    }

    /// Fails if a transfer may have missed a client's write on `set`, which can't be repeated.
    pub async fn confirm(&self, set: &Arc<Backend>, lifted: i64) -> Result<()> {
        if seal_on(set).await? > lifted || !Arc::ptr_eq(set, &self.backend()) {
            let cause = "the catalog moved during the write, which may not have taken effect";
            return Err(Error::new(
                Code::CONFLICTING_OPERATION,
                format!("{cause}; read the settings, and try again"),
            ));
        }
        Ok(())
    }

    async fn outlast(&self, sealed: i64) -> Result<()> {
        while sealed > self.home.lifted.load(SeqCst)
            && self.version(ReadConcern::majority()).await?.ok_or_else(deleted)? <= sealed
        {
            sleep(SEAL_POLL).await;
        }
        self.home.lifted.fetch_max(sealed, SeqCst);
        Ok(())
    }
}

/// The driver never goes back to an earlier primary, so this sees each seal from before an acknowledged write.
async fn seal_on(set: &Backend) -> Result<i64> {
    let identity = database_on(set).collection::<Document>(IDENTITY);
    let found = identity.find_one(doc! { "_id": IDENTITY }).read_concern(ReadConcern::local());
    Ok(found.max_time(UNLIMITED).await?.and_then(|own| own.get_i64(SEALED).ok()).unwrap_or(0))
}
