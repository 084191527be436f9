//! Bounded connections to one member, shared by all clients.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::connection::{Connection, Identity};
use super::{CONNECT_TIMEOUT, Server};
use crate::auth::User;
use crate::clock::Moment;
use crate::error::{Code, Error, Result, is_state_change};
use crate::wire::{DocBuf, MESSAGE_BYTES_MAX, Sequence};

/// Even a tiny pool keeps a connection for each of a few users, since a login is slow.
const IDLE_KEPT_MIN: usize = 16;

/// Each lane has its own share of connections, so that none can starve another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lane {
    Client,
    /// Commits, aborts and kills, which free what the other requests may be waiting for.
    Release,
    /// Reads that wait for new data by design: tailable cursors and change streams.
    Tail,
    /// The proxy's own work: leases, barriers and jobs.
    Control,
    /// The leader's heartbeat, whose connection shows that its process lives.
    Beat,
    /// Reads of users, which anybody can cause by trying to log in.
    Login,
}

pub struct Pool {
    permits: [Semaphore; 6],
    /// By the kind of name that they carry: a registration's, the proxy's own, or the leader's.
    idle: [Mutex<Vec<Connection>>; 3],
    size: usize,
    wait: Duration,
}

/// A connection in use. It goes back to its pool on drop, unless an exchange was left unfinished.
pub struct Pooled {
    pub server: Arc<Server>,
    lane: Lane,
    connection: Option<Connection>,
}

impl Pool {
    pub fn new(size: usize, wait: Duration) -> Self {
        let size = size.min(Semaphore::MAX_PERMITS / 8);
        Pool {
            permits: [size, size.div_ceil(4), size * 8, 64, 1, 8].map(Semaphore::new),
            idle: Default::default(),
            size,
            wait,
        }
    }

    pub fn trim(&self, is_stale: &impl Fn(&str, Duration) -> bool) {
        let now = Moment::now();
        for idle in &self.idle {
            idle.lock().retain(|connection| !is_stale(&connection.app_name, now.since(connection.used)));
        }
    }

    fn idle(&self, lane: Lane) -> &Mutex<Vec<Connection>> {
        match lane {
            Lane::Client | Lane::Release | Lane::Tail => &self.idle[0],
            Lane::Control | Lane::Login => &self.idle[1],
            Lane::Beat => &self.idle[2],
        }
    }

    /// All users share the bound, so a new connection takes the place of the longest idle.
    fn reuse(&self, lane: Lane, identity: Identity) -> Option<Connection> {
        let (mut idle, user) = (self.idle(lane).lock(), User::serial_of(identity.user));
        let fits =
            |connection: &Connection| connection.user == user && connection.app_name == *identity.app_name;
        while let Some(at) = idle.iter().rposition(fits) {
            let connection = idle.remove(at);
            if connection.socket.is_quiet() {
                return Some(connection);
            }
        }
        if idle.len() >= self.size.max(IDLE_KEPT_MIN) {
            idle.remove(0);
        }
        None
    }

    async fn admit(&self, lane: Lane, address: &str) -> Result<()> {
        let permits = &self.permits[lane as usize];
        let permit = match permits.try_acquire() {
            Ok(permit) => Some(permit),
            Err(_) => timeout(self.wait, permits.acquire()).await.ok().and_then(Result::ok),
        };
        permit.map(|permit| permit.forget()).ok_or_else(|| {
            let message = format!(
                "every connection to {address} stayed busy for {:?}, so nothing was sent; try again, or raise pool_size",
                self.wait
            );
            Error::new(Code::EXCEEDED_TIME_LIMIT, message)
        })
    }
}

impl Pooled {
    pub(super) async fn take(server: Arc<Server>, lane: Lane, identity: Identity<'_>) -> Result<Pooled> {
        server.pool.admit(lane, &server.address).await?;
        let mut pooled = Pooled { connection: server.pool.reuse(lane, identity), server, lane };
        if pooled.connection.is_none() {
            let opened = timeout(CONNECT_TIMEOUT, Box::pin(Connection::open(&pooled.server, identity))).await;
            pooled.connection = Some(opened.map_err(|elapsed| pooled.server.unreachable(elapsed))??);
        }
        Ok(pooled)
    }

    /// The server's id for this connection.
    pub fn id(&self) -> i64 {
        self.connection.as_ref().map_or(0, |connection| connection.id)
    }

    /// The reply, failed or not. After a `HostUnreachable` error the outcome is unknown.
    pub async fn exchange(&mut self, body: DocBuf, sequences: &[Sequence]) -> Result<DocBuf> {
        let size =
            body.bytes().len() + sequences.iter().map(|sequence| sequence.bytes.len() + 64).sum::<usize>();
        if size > MESSAGE_BYTES_MAX - 64 {
            return Err(Error::new(
                Code::INVALID_LENGTH,
                "the request is too large for a shard; send less at once",
            ));
        }
        let server = &self.server;
        let mut connection =
            self.connection.take().ok_or_else(|| server.unreachable("the connection broke"))?;
        let reply = tokio::select! {
            biased;
            reply = connection.exchange(body, sequences) => reply.map_err(|cause| server.unreachable(cause))?,
            () = server.lost.notified() => return Err(server.unreachable("it stopped answering heartbeats")),
        };
        match reply.doc().int("code") {
            Some(code) if is_state_change(code) => server.is_suspect.store(true, Relaxed),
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

impl Drop for Pooled {
    fn drop(&mut self) {
        let pool = &self.server.pool;
        pool.idle(self.lane).lock().extend(self.connection.take());
        pool.permits[self.lane as usize].add_permits(1);
    }
}
