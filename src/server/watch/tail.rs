//! Follows each shard's oplog once for all of a proxy's change streams.
//!
//! A stream asks a shard for events only when the tail has seen a write to what it watches, so an idle stream
//! costs the shards nothing. The tail also shows that a shard has passed a time, which a waiting `getMore` can't.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::cluster::backend::oplog::operations;
use crate::cluster::backend::{Backend, Lane};
use crate::cluster::context::Cluster;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Namespace, OWN_DATABASE, ShardId};
use crate::core::wire::{Doc, DocBuf, Timestamp, unpack};

/// These pauses let one read, and one note, serve many writes.
const READ_PAUSE: Duration = Duration::from_millis(2);
const NOTE_PAUSE: Duration = Duration::from_millis(2);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// A shard has a tail only while some stream needs it.
#[derive(Default)]
pub struct Tails(Mutex<HashMap<ShardId, Weak<Tail>>>);

struct Tail {
    shared: Arc<Shared>,
    _stop: DropGuard,
}

struct Shared {
    /// For each watched scope, a time after which the tail has seen no write there.
    written: Mutex<HashMap<Namespace, watch::Sender<Timestamp>>>,
    /// How far the tail has read. It is `None` while the tail can't read.
    reached: watch::Sender<Option<Timestamp>>,
    /// The latest time that a stream has waited for the shard to pass.
    wanted: watch::Sender<Timestamp>,
}

/// One stream's use of one tail.
pub struct Follower {
    tail: Arc<Tail>,
    written: watch::Receiver<Timestamp>,
    reached: watch::Receiver<Option<Timestamp>>,
}

impl Tails {
    pub fn follow(&self, cluster: &Cluster, shard: ShardId, scope: &Namespace) -> Result<Follower> {
        let (backend, mut tails) = (cluster.backend(shard)?, self.0.lock());
        let tail = tails.get(&shard).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (written, reached, wanted) =
                (Mutex::default(), watch::Sender::new(None), watch::Sender::new(unpack(0)));
            let (shared, stop) = (Arc::new(Shared { written, reached, wanted }), CancellationToken::new());
            let tail = Arc::new(Tail { shared: shared.clone(), _stop: stop.clone().drop_guard() });
            let run = Lane::Tail.carry(async move {
                tokio::join!(shared.keep_reading(&backend), shared.keep_noting(&backend))
            });
            cluster.spawn(async move { _ = stop.run_until_cancelled(run).await });
            tails.insert(shard, Arc::downgrade(&tail));
            tail
        });
        let (reached, mut scopes) = (tail.shared.reached.subscribe(), tail.shared.written.lock());
        let since = || watch::Sender::new(reached.borrow().unwrap_or(unpack(0)));
        let written = scopes.entry(scope.clone()).or_insert_with(since).subscribe();
        drop(scopes);
        Ok(Follower { tail, written, reached })
    }
}

impl Follower {
    /// Gives two times between which the shard has written nothing that is watched, the second one included.
    pub fn quiet_span(&mut self) -> Option<(Timestamp, Timestamp)> {
        // The tail reports a write before it reports that it has got past it.
        let reached = *self.reached.borrow_and_update();
        Some(*self.written.borrow_and_update()).zip(reached)
    }

    /// Has an idle shard write a note, so that it passes `time`.
    pub fn want(&self, time: Timestamp) {
        self.tail
            .shared
            .wanted
            .send_if_modified(|wanted| time > std::mem::replace(wanted, time.max(*wanted)));
    }

    /// Returns after a write that is watched, or if the stream `is_waiting` for this shard, after any.
    pub async fn changed(&mut self, is_waiting: bool) {
        tokio::select! {
            _ = self.written.changed() => {}
            _ = self.reached.changed(), if is_waiting => {}
        }
    }
}

impl Shared {
    async fn keep_reading(&self, backend: &Backend) {
        loop {
            if let Err(error) = self.read(backend).await {
                tracing::debug!(shard = backend.name, %error, "can't follow the oplog, so change streams poll");
            }
            self.reached.send_replace(None);
            self.written.lock().values().for_each(|written| written.send_modify(|_| {}));
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn read(&self, backend: &Backend) -> Result<()> {
        let start = backend.latest_time().await?;
        let find = raw! {
            "find" => "oplog.rs", "filter" => raw! { "ts" => raw! { "$gte" => start } }, "tailable" => true,
            "projection" => raw! { "ts" => 1, "op" => 1, "ns" => 1, "o.applyOps.op" => 1, "o.applyOps.ns" => 1, "o.count" => 1 },
            "awaitData" => true, "readConcern" => raw! { "level" => "majority" },
        };
        let (mut cursor, mut is_first) = (backend.open("local", find).await?, true);
        while let Some(entries) =
            cursor.next(raw! { "maxTimeMS" => 1000, "batchSize" => 10_000 }.doc()).await?
        {
            if self.hear(&entries, is_first) {
                is_first = false;
                sleep(READ_PAUSE).await;
            } else if backend.primary().await?.address != cursor.server.address {
                // The member may be cut off from the others.
                return Err(Error::new(Code::HOST_UNREACHABLE, "the shard has a new primary"));
            }
        }
        Ok(())
    }

    /// Gives false if there is no entry. Before the first one, anything may have been written.
    fn hear(&self, entries: &[DocBuf], is_first: bool) -> bool {
        let time_of = |entry: Doc| entry.get("ts")?.as_timestamp();
        let Some(last) = entries.last().and_then(|last| time_of(last.doc())) else { return false };
        let (mut anywhere, mut latest) = (time_of(entries[0].doc()).filter(|_| is_first), HashMap::new());
        for entry in entries.iter().map(DocBuf::doc) {
            // The last entry of a large transaction gives its time to the writes in the earlier ones.
            let command = entry.doc("o").unwrap_or(Doc::EMPTY);
            let is_whole = command.has("applyOps") && !command.has("count");
            for operation in operations(entry).skip(usize::from(is_whole)) {
                match (operation.str("op"), operation.str("ns").unwrap_or_default()) {
                    (Some("c"), _) => anywhere = time_of(entry),
                    (_, "") => {}
                    (_, name) => _ = latest.insert(name, time_of(entry)),
                }
            }
        }
        let mut scopes = self.written.lock();
        let raise = |written: &watch::Sender<Timestamp>, time: Option<Timestamp>| {
            written.send_modify(|own| *own = time.map_or(*own, |time| time.max(*own)));
        };
        for (name, time) in latest {
            let name = Namespace::of_database(name);
            let within = [Namespace::of_database(name.database()), Namespace::everything()];
            if name.database() != OWN_DATABASE {
                within
                    .iter()
                    .chain([&name])
                    .filter_map(|scope| scopes.get(scope))
                    .for_each(|written| raise(written, time));
            }
        }
        if anywhere.is_some() {
            scopes.values().for_each(|written| raise(written, anywhere));
        }
        if self.reached.send_replace(Some(last)).is_none_or(|before| before.time != last.time) {
            scopes.retain(|_, written| !written.is_closed());
        }
        true
    }

    async fn keep_noting(&self, backend: &Backend) {
        let mut wanted = self.wanted.subscribe();
        wanted.mark_changed();
        while wanted.changed().await.is_ok() {
            // A busy shard passes the time by itself.
            sleep(NOTE_PAUSE).await;
            let time = *wanted.borrow_and_update();
            if *self.reached.borrow() < Some(time) {
                // If this fails, the next renewal of the lease is a write too.
                let _ = backend.reach(time).await;
            }
        }
    }
}
