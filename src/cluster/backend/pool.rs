//! Bounded connections to one member, shared by all clients.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::{Either, select};
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio::time::timeout;

use super::connection::{Connection, ConnectionId, Identity};
use super::gossip::is_unknown_key;
use super::lane::{Lane, Loan, Quota};
use super::{CONNECT_TIMEOUT, Server};
use crate::cluster::auth::User;
use crate::core::error::{Code, Error, Result, is_state_change};
use crate::core::wire::{Doc, DocBuf, MESSAGE_BYTES_MAX, Sequence, Timestamp};
use crate::support::clock::Moment;
use crate::support::future::boxed;
use crate::support::memory::Room;
use crate::support::worker;

/// Even a tiny pool keeps a connection for each of a few users, since a login is slow.
const IDLE_KEPT_MIN: usize = 16;

/// A connection is boxed because each request moves it a dozen times.
type Handle = Box<Connection>;

#[derive(Clone, Copy)]
pub struct Limits {
    pub size: usize,
    pub wait: Duration,
    pub workers: usize,
}

pub struct Pool {
    quotas: [Quota; Lane::ALL.len()],
    /// Clients' connections, by the worker that used them last.
    clients: Vec<Shelf>,
    own: Shelf,
    beat: Shelf,
    size: usize,
    wait: Duration,
}

/// Idle connections with one kind of `appName`: a gate registration's, the proxy's own, or the leader's.
#[derive(Default)]
#[repr(align(128))]
struct Shelf {
    idle: Mutex<Vec<Handle>>,
    /// Wakes the requests in flight when the member has stopped answering the monitor.
    lost: Notify,
}

/// A connection in use. It goes back to its pool on drop, unless an exchange was left unfinished.
pub struct Pooled {
    pub server: Arc<Server>,
    lane: Lane,
    /// If this is `None`, the connection counts as one of its lane's regular connections.
    loan: Option<Loan>,
    connection: Option<Handle>,
}

impl Pool {
    pub fn new(Limits { size, wait, workers }: Limits) -> Self {
        let size = size.min(Semaphore::MAX_PERMITS / 8);
        Pool {
            quotas: Lane::ALL.map(|lane| Quota::new(lane, size)),
            clients: (0..=workers).map(|_| Shelf::default()).collect(),
            own: Shelf::default(),
            beat: Shelf::default(),
            size,
            wait,
        }
    }

    pub fn trim(&self, is_stale: &impl Fn(&str, Duration) -> bool) {
        let now = Moment::now();
        for shelf in self.shelves() {
            shelf
                .idle
                .lock()
                .retain(|connection| !is_stale(&connection.app_name, now.since(connection.used)));
        }
    }

    /// The number of connections that are busy with ordinary requests, and the number of idle client
    /// connections.
    pub fn usage(&self) -> (usize, usize) {
        let idle = self.clients.iter().map(|shelf| shelf.idle.lock().len()).sum();
        (self.size - self.regular(Lane::Client).available_permits(), idle)
    }

    fn regular(&self, lane: Lane) -> &Arc<Semaphore> {
        &self.quotas[lane as usize].regular
    }

    /// Fails the requests in flight.
    pub fn interrupt(&self) {
        self.shelves().for_each(|shelf| shelf.lost.notify_waiters());
    }

    fn shelves(&self) -> impl Iterator<Item = &Shelf> {
        self.clients.iter().chain([&self.own, &self.beat])
    }

    /// The lane's shelves, and which of them is this thread's.
    fn shelves_of(&self, lane: Lane) -> (&[Shelf], usize) {
        match lane {
            Lane::Client | Lane::Transaction | Lane::Release | Lane::Tail | Lane::Unread => {
                (&self.clients, worker::current())
            }
            Lane::Errand | Lane::Job | Lane::Barrier | Lane::Lease | Lane::Login => {
                (std::slice::from_ref(&self.own), 0)
            }
            Lane::Beat => (std::slice::from_ref(&self.beat), 0),
        }
    }

    fn shelf(&self, lane: Lane) -> &Shelf {
        let (shelves, own) = self.shelves_of(lane);
        &shelves[own]
    }

    fn reuse(&self, lane: Lane, identity: Identity) -> Option<Handle> {
        let own = take_fitting(&mut self.shelf(lane).idle.lock(), identity);
        let mut connection = own.or_else(|| self.take_or_make_room(lane, identity))?;
        if std::mem::replace(&mut connection.home, worker::current()) != connection.home {
            connection.socket.adopt().ok()?;
        }
        Some(connection)
    }

    /// While there is room, each worker gets connections of its own. All users share the bound, so a
    /// new connection takes the place of the longest idle.
    fn take_or_make_room(&self, lane: Lane, identity: Identity) -> Option<Handle> {
        let mut shelves: Vec<_> = self.shelves_of(lane).0.iter().map(|shelf| shelf.idle.lock()).collect();
        let idle: usize = shelves.iter().map(|idle| idle.len()).sum();
        if matches!(lane, Lane::Client | Lane::Transaction) && idle < self.regular(lane).available_permits() {
            return None;
        }
        let found = shelves.iter_mut().find_map(|idle| take_fitting(idle, identity));
        if found.is_none() && idle >= self.size.max(IDLE_KEPT_MIN) {
            let stocked = shelves.iter_mut().filter(|idle| !idle.is_empty());
            stocked.min_by_key(|idle| idle[0].used).map(|idle| idle.remove(0));
        }
        found
    }

    /// Moves a connection whose reply waits for merge memory into [`Lane::Unread`], since the merges that
    /// have the memory may need its place in order to finish. Returns false if that lane is full.
    fn set_aside(&self, lane: Lane, loan: &mut Option<Loan>) -> bool {
        let Ok(permit) = self.regular(Lane::Unread).clone().try_acquire_owned() else { return false };
        if loan.replace([permit].into()).is_none() {
            self.regular(lane).add_permits(1);
        }
        true
    }

    async fn admit(&self, lane: Lane, identity: Identity<'_>, address: &str) -> Result<Option<Loan>> {
        if let Ok(permit) = self.regular(lane).try_acquire() {
            permit.forget();
            return Ok(None);
        }
        boxed(|| timeout(self.wait, self.quotas[lane as usize].wait(identity))).await.map_err(|_| {
            let message = format!(
                "every connection to {address} stayed busy for {:?}, so nothing was sent; try again, or raise pool_size",
                self.wait
            );
            Error::new(Code::EXCEEDED_TIME_LIMIT, message)
        })
    }
}

fn take_fitting(idle: &mut Vec<Handle>, identity: Identity) -> Option<Handle> {
    let user = User::serial_of(identity.user);
    let fits = |connection: &Handle| connection.user == user && connection.app_name == *identity.app_name;
    while let Some(at) = idle.iter().rposition(fits) {
        let connection = idle.remove(at);
        if connection.socket.is_quiet() {
            return Some(connection);
        }
    }
    None
}

impl Pooled {
    pub(super) async fn take(server: Arc<Server>, lane: Lane, identity: Identity<'_>) -> Result<Pooled> {
        let loan = server.pool.admit(lane, identity, &server.address).await?;
        let mut pooled = Pooled { connection: server.pool.reuse(lane, identity), server, lane, loan };
        if pooled.connection.is_none() {
            let opened = boxed(|| timeout(CONNECT_TIMEOUT, Connection::open(&pooled.server, identity))).await;
            pooled.connection =
                Some(Box::new(opened.map_err(|elapsed| pooled.server.unreachable(elapsed))??));
        }
        Ok(pooled)
    }

    pub fn id(&self) -> ConnectionId {
        self.connection.as_ref().map(|connection| connection.id).unwrap_or_default()
    }

    /// Returns the reply, even one with `ok: 0`. After a `HostUnreachable` error the outcome is unknown.
    pub fn exchange(&mut self, body: DocBuf, sequences: &[Sequence]) -> impl Future<Output = Result<DocBuf>> {
        self.exchange_within(body, sequences, None)
    }

    /// Like [`Pooled::exchange`], but a merge reads the reply of this source only once it has memory for it.
    pub async fn exchange_within(
        &mut self,
        body: DocBuf,
        sequences: &[Sequence],
        merge: Option<(&Room<'_>, u16)>,
    ) -> Result<DocBuf> {
        let size =
            body.bytes().len() + sequences.iter().map(|sequence| sequence.bytes.len() + 64).sum::<usize>();
        if size > MESSAGE_BYTES_MAX - 256 {
            return Err(Error::new(
                Code::INVALID_LENGTH,
                "the request is too large for a shard; send less at once",
            ));
        }
        let server = &self.server;
        let mut connection =
            self.connection.take().ok_or_else(|| server.unreachable("the connection broke"))?;
        let mut body = body.into_builder();
        server.gossip.stamp(&mut body);
        let body = body.finish();
        let lost = &server.pool.shelf(self.lane).lost;
        let (lane, loan, busy) = (self.lane, &mut self.loan, &mut connection);
        let exchange = async move {
            busy.send(body, sequences).await?;
            let _turn = match merge {
                Some((room, source)) if !room.fits(source, busy.socket.next_size().await?) => {
                    let may_wait = server.pool.set_aside(lane, loan);
                    boxed(|| room.wait(may_wait)).await
                }
                _ => None,
            };
            busy.receive().await
        };
        let reply = match select(pin!(exchange), pin!(lost.notified())).await {
            Either::Left((reply, _)) => reply.map_err(|cause| server.unreachable(cause))?,
            Either::Right(_) => return Err(server.unreachable("it stopped answering heartbeats")),
        };
        let (code, time) = code_and_time(reply.doc());
        time.inspect(|time| server.gossip.hear(*time));
        match code {
            Some(code) if is_state_change(code) => server.is_suspect.store(true, Relaxed),
            Some(code) if is_unknown_key(code) => server.gossip.forget_keys(),
            // mongod logs a connection out for good when its user is dropped or replaced.
            Some(13)
                if reply
                    .doc()
                    .str("errmsg")
                    .is_some_and(|text| text.ends_with("requires authentication")) =>
            {
                return Ok(reply);
            }
            _ => {}
        }
        connection.used = Moment::now();
        self.connection = Some(connection);
        Ok(reply)
    }
}

/// A reply's error code and cluster time. The code may be in `writeConcernError`: a primary that steps down
/// reports that there, with `ok: 1`, to the writes that wait for replication.
fn code_and_time(reply: Doc) -> (Option<i64>, Option<Timestamp>) {
    let (mut code, mut time) = (None, None);
    for field in reply {
        match field.name {
            b"code" => code = code.or(field.value.as_int()),
            b"writeConcernError" => code = code.or(field.value.as_doc().and_then(|error| error.int("code"))),
            b"$clusterTime" => {
                time = field.value.as_doc().and_then(|own| own.get("clusterTime")?.as_timestamp())
            }
            _ => {}
        }
    }
    (code, time)
}

impl Drop for Pooled {
    fn drop(&mut self) {
        let pool = &self.server.pool;
        pool.shelf(self.lane).idle.lock().extend(self.connection.take());
        if self.loan.is_none() {
            pool.regular(self.lane).add_permits(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::backend::Backend;
    use crate::dev::ReplicaSet;
    use crate::support::settings::Settings;

    /// If the primary weren't doubted, a driver's only retry could go to the same member.
    #[tokio::test]
    async fn a_primary_is_doubted_after_a_step_down_in_a_write_concern_error() {
        let set = ReplicaSet::start_with("rs", 1, &["--setParameter", "enableTestCommands=1"]).await.unwrap();
        let backend = Backend::new(&set.uri(), &Settings::new(set.uri())).await.unwrap();
        for (code, is_doubted) in [(64, false), (189, true), (11602, true)] {
            let server = backend.primary().await.unwrap();
            assert!(!server.is_suspect.load(Relaxed));
            let error = raw! { "code" => code, "errmsg" => "not replicated" };
            let data = raw! { "failCommands" => list!["insert"], "writeConcernError" => error };
            let fail = raw! { "configureFailPoint" => "failCommand", "mode" => raw! { "times" => 1 }, "data" => data };
            backend.run("admin", fail).await.unwrap();

            let insert = raw! { "insert" => "c", "documents" => list![raw! { "_id" => code }] };
            assert_eq!(backend.run("d", insert).await.unwrap_err().to_string(), "not replicated");
            assert_eq!(server.is_suspect.load(Relaxed), is_doubted, "{code}");
        }
    }
}
