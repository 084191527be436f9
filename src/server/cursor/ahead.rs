//! Reads a shard's cursor to its end before its client asks, so that a move may bring documents there.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Remote;
use super::merge::Batch;
use super::spool::{Page, Spool};
use super::stream::{FETCH_BYTES, FETCH_DOCUMENTS_MIN};
use crate::cluster::auth::User;
use crate::cluster::backend::Lane;
use crate::cluster::context::Cluster;
use crate::cluster::fence::Pin;
use crate::cluster::metrics::Reach;
use crate::cluster::session::Caller;
use crate::core::command::Command;
use crate::core::error::{Code, Error, Result, succeeded};
use crate::core::wire::{Doc, DocBuf, Message, Timestamp, cursor_reply};

/// How many batches are on their way to the file at once, for all cursors.
const TURNS: usize = 4;
const RETRY_PAUSE: Duration = Duration::from_millis(500);
const CLIENT_PAUSE: Duration = Duration::from_millis(10);

/// What the cursors of one proxy share.
pub struct ReadAhead {
    spool: Mutex<Weak<Spool>>,
    turns: Semaphore,
    has_warned: AtomicBool,
}

/// Reads a cursor ahead on behalf of its client.
#[derive(Clone)]
pub struct Reader {
    pub common: Arc<ReadAhead>,
    pub cluster: Arc<Cluster>,
    pub user: Option<Arc<User>>,
    /// A `getMore` with the session and the API version in which the cursor was opened.
    pub envelope: DocBuf,
}

/// The client's end of a cursor that is read ahead. Dropping it stops the reading.
pub struct Ahead {
    shared: Arc<Shared>,
    /// How many bytes of the first page the client has had.
    taken: usize,
    stop: DropGuard,
}

struct Shared {
    queue: Mutex<Queue>,
    /// Locked from a `getMore` until its documents are queued, which keeps them in order.
    rest: tokio::sync::Mutex<Rest>,
}

#[derive(Default)]
struct Queue {
    pages: VecDeque<Arc<Page>>,
    bytes: usize,
    operation_time: Option<Timestamp>,
}

struct Pace {
    /// How many documents to ask for next.
    size: usize,
    answered: Instant,
}

/// The state of the shard's cursor, whose documents come after those in the queue.
enum Rest {
    /// The pin keeps moves away from the shard for as long as its cursor is open.
    Open(Remote, Pin),
    Ended,
    Failed(Error),
}

impl Default for ReadAhead {
    fn default() -> Self {
        ReadAhead { spool: Mutex::default(), turns: Semaphore::new(TURNS), has_warned: false.into() }
    }
}

impl ReadAhead {
    /// Returns the shared temporary file. This blocks if it has to create the file.
    pub(super) fn spool(&self) -> Option<Arc<Spool>> {
        let mut known = self.spool.lock();
        if let Some(spool) = known.upgrade() {
            return Some(spool);
        }
        let file = tempfile::tempfile();
        if let (false, Err(error)) = (self.has_warned.swap(file.is_err(), Relaxed), &file) {
            tracing::warn!(%error, "can't make a temporary file, so moves wait for cursors; check TMPDIR");
        }
        let spool = Spool::new(file.ok()?);
        *known = Arc::downgrade(&spool);
        Some(spool)
    }
}

impl Ahead {
    pub fn start(reader: Reader, remote: Remote, pin: Pin) -> Ahead {
        let shared = Arc::new(Shared { queue: Mutex::default(), rest: Rest::Open(remote, pin).into() });
        let (stop, cluster, theirs) = (CancellationToken::new(), reader.cluster.clone(), shared.clone());
        let reading = stop.clone().run_until_cancelled_owned(async move { reader.run(&theirs).await });
        cluster.spawn(async move { reading.await.unwrap_or_default() });
        Ahead { shared, taken: 0, stop: stop.drop_guard() }
    }

    /// Answers as the shard would for the cursor with this id.
    pub async fn more(
        &mut self,
        caller: &Caller<'_>,
        options: Doc<'_>,
        namespace: &str,
        id: i64,
    ) -> Result<DocBuf> {
        let size = options.int("batchSize").filter(|&size| size > 0).map(|size| size as usize);
        let (mut batch, shared) = (Batch::new(size), self.shared.clone());
        let is_drained = || shared.queue.lock().pages.is_empty();
        let is_last = loop {
            self.fill(&mut batch).await?;
            if !batch.documents.is_empty() {
                break shared.rest.try_lock().is_ok_and(|rest| matches!(*rest, Rest::Ended) && is_drained());
            }
            let mut rest = shared.rest.lock().await;
            match &mut *rest {
                _ if !is_drained() => {}
                // The file may be full of other cursors' documents, and the client mustn't wait for those.
                Rest::Open(remote, _) => {
                    let reply = remote.ask(caller, options, Lane::Client).await;
                    if !remote.is_open() {
                        *rest = Rest::Ended;
                    }
                    return reply;
                }
                Rest::Ended => break true,
                Rest::Failed(error) => return Err(error.clone()),
            }
        };
        let time = shared.queue.lock().operation_time;
        Ok(cursor_reply(namespace, if is_last { 0 } else { id }, false, batch.documents, time))
    }

    async fn fill(&mut self, batch: &mut Batch) -> Result<()> {
        while batch.has_room(0) {
            let Some(page) = self.shared.queue.lock().pages.front().cloned() else { break };
            let bytes = spawn_blocking(move || page.read()).await.map_err(unreadable)?.map_err(unreadable)?;
            while let Some(rest) = bytes.get(self.taken..).filter(|rest| !rest.is_empty()) {
                let document = Doc::at(rest).ok_or_else(|| unreadable("it is damaged"))?;
                if !batch.has_room(document.bytes().len()) {
                    return Ok(());
                }
                batch.documents.push(document);
                self.taken += document.bytes().len();
            }
            let mut queue = self.shared.queue.lock();
            queue.pages.pop_front();
            queue.bytes -= std::mem::take(&mut self.taken);
        }
        Ok(())
    }

    /// Gives the shard's cursor back, if it is still open.
    pub async fn stop(self) -> Option<Remote> {
        drop(self.stop);
        match std::mem::replace(&mut *self.shared.rest.lock().await, Rest::Ended) {
            Rest::Open(remote, _) => Some(remote),
            Rest::Ended | Rest::Failed(_) => None,
        }
    }
}

impl Reader {
    async fn run(&self, shared: &Shared) {
        let mut pace = Pace { size: FETCH_DOCUMENTS_MIN, answered: Instant::now() };
        while let Some(pause) = self.step(shared, &mut pace).await {
            if !pause.is_zero() {
                sleep(pause).await;
            }
        }
    }

    /// Queues one batch if it can. Gives the pause before the next, or `None` at the cursor's end.
    async fn step(&self, shared: &Shared, pace: &mut Pace) -> Option<Duration> {
        let _turn = self.common.turns.acquire().await;
        let spool = self.spool_for(shared).await;
        // While the client asks the shard itself, another cursor may have the turn.
        let Ok(mut rest) = shared.rest.try_lock() else { return Some(CLIENT_PAUSE) };
        let Rest::Open(..) = *rest else { return None };
        let Some(spool) = spool else { return Some(RETRY_PAUSE) };
        // If this task is dropped with a batch, the client gets an error and not a gap.
        let lost = Error::new(Code::CURSOR_KILLED, "the cursor was stopped; run the query again");
        let Rest::Open(mut remote, pin) = std::mem::replace(&mut *rest, Rest::Failed(lost)) else {
            return None;
        };
        let reach = Reach::default();
        let result = match self.fetch(&mut remote, &pin, pace.size, &reach).await {
            Ok(reply) => shared.store(spool, reply).await,
            Err(error) => Err(error),
        };
        // A full pool is no reason to end a cursor. A member that stays away has lost it anyway.
        let is_patient = pace.answered.elapsed() < self.cluster.failover_wait();
        let pause = match result {
            Ok(document_bytes) => {
                *pace = Pace { size: (FETCH_BYTES / document_bytes).max(1), answered: Instant::now() };
                Duration::ZERO
            }
            Err(error) if error.is_shed() => RETRY_PAUSE,
            Err(error) if reach.is_empty() && (is_patient || error.is(Code::EXCEEDED_TIME_LIMIT)) => {
                RETRY_PAUSE
            }
            Err(error) => {
                *rest = Rest::Failed(error);
                return None;
            }
        };
        *rest = if remote.is_open() { Rest::Open(remote, pin) } else { Rest::Ended };
        Some(pause)
    }

    /// Returns the file if it has room for this cursor. A cursor gets half of what the others leave, so that
    /// a huge one doesn't shut out the small ones.
    async fn spool_for(&self, shared: &Shared) -> Option<Arc<Spool>> {
        let common = self.common.clone();
        let spool = spawn_blocking(move || common.spool()).await.ok()??;
        let room = spool.room(self.cluster.settings.max_read_ahead_mb << 20);
        (shared.queue.lock().bytes < room).then_some(spool)
    }

    async fn fetch(&self, remote: &mut Remote, pin: &Pin, size: usize, reach: &Reach) -> Result<DocBuf> {
        let message = Message { body: self.envelope.clone(), sequences: Vec::new() };
        let command = Command::parse(&message)?;
        let caller = Caller::new(&self.cluster, &command, self.user.as_ref());
        let caller = Caller { pin: Some(pin), reach: Some(reach), ..caller };
        succeeded(remote.ask(&caller, raw! { "batchSize" => size as i64 }.doc(), Lane::Client).await?)
    }
}

impl Shared {
    /// Queues the reply's documents, and returns their average size.
    async fn store(&self, spool: Arc<Spool>, reply: DocBuf) -> Result<usize> {
        let (batch, time) = (reply.share(reply.doc().cursor_batch()), reply.doc().operation_time());
        let average = batch.bytes().len() / batch.doc().iter().count().max(1);
        let pages = spawn_blocking(move || spool.store(batch.doc())).await.map_err(Error::internal)?;
        let mut queue = self.queue.lock();
        queue.bytes += pages.iter().map(|page| page.size).sum::<usize>();
        queue.pages.extend(pages.into_iter().map(Arc::new));
        queue.operation_time = queue.operation_time.max(time);
        Ok(average)
    }
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    let message = format!("can't read this cursor's temporary file: {cause}; run the query again");
    Error::new(Code::OPERATION_FAILED, message)
}
