//! Bounded connections to one member, shared by all clients.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::{CONNECT_TIMEOUT, Server};
use crate::clock::Moment;
use crate::error::{Code, Error, Result, is_state_change, succeeded};
use crate::socket::Socket;
use crate::wire::{DocBuf, Frame, Header, MESSAGE_BYTES_MAX, Outgoing, Sequence};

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
}

pub struct Pool {
    permits: [Semaphore; 5],
    /// By the kind of name that they carry: a registration's, the proxy's own, or the leader's.
    idle: [Mutex<Vec<Connection>>; 3],
    wait: Duration,
}

struct Connection {
    socket: Socket,
    app_name: Arc<str>,
    /// The server's `connectionId`.
    id: i64,
    requests: i32,
    used: Moment,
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
            permits: [size, size.div_ceil(4), size * 8, 64, 1].map(Semaphore::new),
            idle: Default::default(),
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
            Lane::Control => &self.idle[1],
            Lane::Beat => &self.idle[2],
        }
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
    pub(super) async fn take(server: Arc<Server>, lane: Lane, app_name: &Arc<str>) -> Result<Pooled> {
        server.pool.admit(lane, &server.address).await?;
        let mut pooled = Pooled { server, lane, connection: None };
        let idle = pooled.server.pool.idle(lane);
        pooled.connection = std::iter::from_fn(|| idle.lock().pop())
            .find(|connection| connection.app_name == *app_name && connection.socket.is_quiet());
        if pooled.connection.is_none() {
            let opened =
                timeout(CONNECT_TIMEOUT, Box::pin(Connection::open(&pooled.server.address, app_name))).await;
            let opened = opened.unwrap_or_else(|elapsed| Err(elapsed.into()));
            pooled.connection = Some(opened.map_err(|cause| pooled.server.unreachable(cause))?);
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
        if reply.doc().int("code").is_some_and(is_state_change) {
            server.is_suspect.store(true, Relaxed);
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

impl Connection {
    async fn open(address: &str, app_name: &Arc<str>) -> io::Result<Connection> {
        let socket = Socket::new(TcpStream::connect(address).await?)?;
        let mut connection =
            Connection { socket, app_name: app_name.clone(), id: 0, requests: 0, used: Moment::now() };
        let client = raw! {
            "application" => raw! { "name" => &**app_name },
            "driver" => raw! { "name" => "shardgate", "version" => env!("CARGO_PKG_VERSION") },
            "os" => raw! { "type" => std::env::consts::OS },
        };
        let hello =
            connection.exchange(raw! { "hello" => 1, "client" => client, "$db" => "admin" }, &[]).await?;
        connection.id =
            succeeded(hello).map_err(io::Error::other)?.doc().int("connectionId").unwrap_or_default();
        Ok(connection)
    }

    async fn exchange(&mut self, body: DocBuf, sequences: &[Sequence]) -> io::Result<DocBuf> {
        self.requests = self.requests.wrapping_add(1);
        let header = Header { id: self.requests, ..Header::default() };
        self.socket.write(&Outgoing::new(header, body, sequences)?).await?;
        let Frame { header, message } = Frame::decode(self.socket.read().await?).map_err(io::Error::other)?;
        if header.response_to != self.requests {
            return Err(io::Error::other("the reply answers another request"));
        }
        Ok(message.body)
    }
}
