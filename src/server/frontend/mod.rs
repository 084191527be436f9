//! Accepts clients, and speaks to them as a mongos does.

mod client;
mod connection;
mod fail_point;
mod hello;
mod listener;
mod load_balanced;
mod login;
mod member;
mod proxy_protocol;
mod report;
mod status;
mod totals;
mod transfer;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use anyhow::Result;
use arc_swap::ArcSwapOption;
use bson::oid::ObjectId;
use rustls::ServerConfig;
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::server::execute::Router;
use crate::support::settings::Settings;
use crate::support::tls;
use fail_point::FailPoints;
pub use member::Member;
use totals::Totals;
use transfer::Budget;

/// Drivers have moved on once no request has come for this long.
const QUIET: Duration = Duration::from_millis(500);
/// How long running requests get once the time for draining is up.
const LAST_WAIT: Duration = Duration::from_secs(5);

/// The kinds of port on which clients connect.
#[derive(Clone, Copy, PartialEq)]
pub enum Port {
    Usual,
    /// A load balancer starts each connection with a header that names the client.
    ProxyProtocol,
    /// The proxy answers `hello` as a member of a replica set.
    ReplicaSet,
}

pub struct Frontend {
    pub router: Router,
    totals: Totals,
    fail_points: FailPoints,
    address: SocketAddr,
    member: Option<Member>,
    pub tls: ArcSwapOption<ServerConfig>,
    /// The MongoDB version that the proxy reports to clients.
    version: OnceCell<String>,
    /// The proxy's `topologyVersion.processId`, and its `serviceId` behind a load balancer.
    process: ObjectId,
    /// The number of requests that are running.
    requests: AtomicUsize,
    budget: Budget,
    was_asked: AtomicBool,
    is_stopping: AtomicBool,
    /// Once set, `hello` tells drivers to go elsewhere. Requests still run.
    leaving: CancellationToken,
    /// Once set, each connection closes after the request that it is running. Set `is_stopping` first,
    /// since connections poll this token only after that.
    closing: CancellationToken,
    connections: TaskTracker,
}

impl Frontend {
    pub fn new(
        router: Router,
        address: SocketAddr,
        member: Option<Member>,
        tls: Option<Arc<ServerConfig>>,
    ) -> Self {
        Frontend {
            requests: AtomicUsize::new(0),
            budget: Budget::new(router.cluster.settings.max_buffered_mb),
            router,
            totals: Totals::new(),
            fail_points: FailPoints::default(),
            address,
            member,
            tls: ArcSwapOption::new(tls),
            version: OnceCell::new(),
            process: ObjectId::new(),
            was_asked: false.into(),
            is_stopping: false.into(),
            leaving: CancellationToken::new(),
            closing: CancellationToken::new(),
            connections: TaskTracker::new(),
        }
    }

    /// Sends the clients to other proxies, and returns when they have gone or `drain_ms` is up.
    pub async fn drain(&self) {
        let (start, time) = (Instant::now(), Duration::from_millis(self.settings().drain_ms));
        self.is_stopping.store(true, Relaxed);
        // A driver that has been sent away won't come back for a cursor's next batch, or to commit.
        let pause = async {
            while self.router.is_engaged() {
                sleep(Duration::from_millis(1)).await;
            }
        };
        let _ = timeout(time / 3, pause).await;
        self.leaving.cancel();
        self.router.cursors.send_streams_away();
        let silence = async {
            while !self.connections.is_empty() {
                self.was_asked.store(false, Relaxed);
                sleep(QUIET).await;
                if !self.was_asked.load(Relaxed) && self.requests.load(Relaxed) == 0 {
                    break;
                }
            }
        };
        let _ = timeout_at(start + time, silence).await;
        self.closing.cancel();
        self.connections.close();
        let _ = timeout(LAST_WAIT, self.connections.wait()).await;
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(Relaxed)
    }

    /// Asking the token takes a lock, so the flag comes first.
    fn is_leaving(&self) -> bool {
        self.is_stopping() && self.leaving.is_cancelled()
    }

    pub fn open_connections(&self) -> usize {
        self.connections.len()
    }

    fn settings(&self) -> &Settings {
        &self.router.cluster.settings
    }
}

/// Returns `None` if clients connect without TLS.
pub fn read_tls_files(settings: &Settings) -> Result<Option<Arc<ServerConfig>>> {
    let own = settings.tls_certificate_key_file.as_deref();
    own.map(|own| tls::for_clients(own, settings.tls_ca_file.as_deref()).map(Arc::new)).transpose()
}

/// Adds one to a count, until it is dropped.
struct Counted<'a>(&'a AtomicUsize);

impl<'a> Counted<'a> {
    /// Also returns the count as it was before this addition.
    fn new(count: &'a AtomicUsize) -> (Self, usize) {
        (Counted(count), count.fetch_add(1, Relaxed))
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
