//! Accepts clients, and speaks to them as a mongos does.

mod connection;
mod fail_point;
mod hello;
mod status;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bson::oid::ObjectId;
use tokio::net::TcpListener;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::execute::Router;
use crate::observe::Metrics;
use connection::Connection;
use fail_point::FailPoint;

pub struct Frontend {
    pub router: Router,
    metrics: Metrics,
    fail_point: FailPoint,
    address: SocketAddr,
    /// The version of MongoDB that we stand for.
    version: OnceCell<String>,
    /// Our `topologyVersion.processId`.
    process: ObjectId,
    /// Once set, each connection closes after the request that it is running.
    pub draining: CancellationToken,
    pub connections: TaskTracker,
}

impl Frontend {
    pub fn new(router: Router, metrics: Metrics, address: SocketAddr) -> Self {
        Frontend {
            router,
            metrics,
            fail_point: FailPoint::default(),
            address,
            version: OnceCell::new(),
            process: ObjectId::new(),
            draining: CancellationToken::new(),
            connections: TaskTracker::new(),
        }
    }

    pub async fn accept(self: Arc<Self>, listener: TcpListener) {
        let mut id = 0i32;
        while let Some(accepted) = self.draining.run_until_cancelled(listener.accept()).await {
            id = id.checked_add(1).unwrap_or(1);
            match accepted {
                // A connection that fails this early is the client's loss alone.
                Ok((stream, peer)) => {
                    if let Ok(connection) = Connection::new(self.clone(), stream, peer, id) {
                        self.router.fence.spawn(self.connections.track_future(connection.serve()));
                    }
                }
                Err(error) => {
                    tracing::warn!(%error, "can't accept a client");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }
}
