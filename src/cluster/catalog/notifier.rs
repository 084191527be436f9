//! Tells every proxy that the routing or the jobs have changed.
//!
//! Whoever has changed them adds a note to a small capped collection, which all proxies tail. A change
//! stream would need no notes, but mongod wakes it for every write to the set, and the catalog's set
//! is often the busiest shard. Notes only save time: all who wait for one also look now and then.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use mongodb::options::ReadConcern;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::{Catalog, schema};
use crate::cluster::backend::Backend;
use crate::core::error::Result;
use crate::core::routing::OWN_DATABASE;
use crate::core::wire::{Doc, DocBuf};

const NOTIFIER: &str = "bell";
/// The size of the capped collection. A reader that falls further behind opens a new cursor.
const NOTIFIER_BYTES: i32 = 16 * 1024;
const WAIT_MS: i32 = 2000;
const RETRY_PAUSE: Duration = Duration::from_millis(250);
const LOOK_PERIOD: Duration = Duration::from_secs(1);

/// The changes that this proxy has yet to announce to the others.
#[derive(Default)]
pub struct Notifier {
    routing: AtomicBool,
    jobs: AtomicBool,
    is_due: Notify,
}

impl Notifier {
    /// Call this only after the write has reached a majority, since the notified proxies use majority reads.
    pub fn notify_of_routing(&self) {
        self.routing.store(true, SeqCst);
        self.is_due.notify_one();
    }

    pub fn notify_of_jobs(&self) {
        self.jobs.store(true, SeqCst);
        self.is_due.notify_one();
    }
}

impl Catalog {
    /// Passes news to and from the other proxies for as long as it is polled. `loaded` gives the
    /// routing version that this proxy has.
    pub async fn watch(&self, loaded: impl Fn() -> i64) {
        let listen = async {
            loop {
                let home = self.backend();
                tokio::select! {
                    () = self.home.left(&home) => continue,
                    ended = self.listen(&home) => if let Err(error) = ended {
                        tracing::warn!(%error, "can't follow the catalog's change notifications; trying again");
                    },
                }
                sleep(RETRY_PAUSE).await;
            }
        };
        tokio::join!(listen, self.tell(), self.look(loaded));
    }

    async fn tell(&self) {
        let Notifier { routing, jobs, is_due } = &self.notifier;
        loop {
            is_due.notified().await;
            let note = raw! { "routing" => routing.swap(false, SeqCst), "jobs" => jobs.swap(false, SeqCst) };
            while add(&self.backend(), note.clone()).await.is_err() {
                sleep(RETRY_PAUSE).await;
            }
        }
    }

    async fn listen(&self, home: &Backend) -> Result<()> {
        install(home).await?;
        let find = raw! { "find" => NOTIFIER, "tailable" => true, "awaitData" => true };
        let mut notes = home.open(OWN_DATABASE, find).await?;
        // Anything may have happened before the cursor opened.
        self.hear(raw! { "routing" => true, "jobs" => true }.doc());
        while let Some(batch) = notes.next(raw! { "maxTimeMS" => WAIT_MS }.doc()).await? {
            batch.iter().for_each(|note| self.hear(note.doc()));
            // The cursor is on a former primary, which may be cut off and never get another note.
            if home.primary().await?.address != notes.server.address {
                return Ok(());
            }
        }
        // mongod closes a tailable cursor on an empty collection, so add a note for the next one.
        add(home, raw! {}).await
    }

    fn hear(&self, note: Doc) {
        if note.flag("routing") {
            self.routing_changed.notify_one();
        }
        if note.flag("jobs") {
            self.jobs_changed.send_replace(());
        }
    }

    /// Polls the routing version, in case a leader died between a change and its note.
    async fn look(&self, loaded: impl Fn() -> i64) {
        loop {
            sleep(LOOK_PERIOD).await;
            if self.version(ReadConcern::majority()).await.is_ok_and(|version| version > Some(loaded())) {
                self.routing_changed.notify_one();
            }
        }
    }
}

/// Creates the capped collection if it is missing. After a drop, the insert of a note may have created an
/// uncapped one, which is replaced.
pub async fn install(backend: &Backend) -> Result<()> {
    let listed =
        backend.read(OWN_DATABASE, raw! { "listCollections" => 1, "filter" => raw! { "name" => NOTIFIER } });
    match listed.await?.first().and_then(|listed| listed.doc().doc("options")) {
        Some(options) if options.flag("capped") => return Ok(()),
        Some(_) => drop(backend.run(OWN_DATABASE, raw! { "drop" => NOTIFIER }).await?),
        None => {}
    }
    schema::create(backend, raw! { "create" => NOTIFIER, "capped" => true, "size" => NOTIFIER_BYTES })
        .await?;
    add(backend, raw! {}).await
}

pub(super) async fn add(backend: &Backend, note: DocBuf) -> Result<()> {
    let insert =
        raw! { "insert" => NOTIFIER, "documents" => list![note], "writeConcern" => raw! { "w" => 1 } };
    backend.run(OWN_DATABASE, insert).await.map(drop)
}
