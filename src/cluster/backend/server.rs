//! One member of a replica set.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::time::Duration;

use tokio::time::timeout;

use super::CONNECT_TIMEOUT;
use super::connection::Identity;
use super::dialer::Dialer;
use super::lane::Lane;
use super::pool::{Limits, Pool, Pooled};
use crate::core::error::{Code, Error, Result};
use crate::support::future::boxed;

pub struct Server {
    pub address: String,
    pub(super) pool: Pool,
    pub(super) dialer: Arc<Dialer>,
    /// Set when the member failed to answer, or said that it isn't the primary. The driver's monitor can't be
    /// told of that, and may take a while to notice.
    pub(super) is_suspect: AtomicBool,
    last_write_ms: AtomicI64,
}

impl Server {
    pub(super) fn new(address: String, dialer: Arc<Dialer>, limits: Limits) -> Self {
        Server {
            address,
            dialer,
            pool: Pool::new(limits),
            is_suspect: AtomicBool::new(false),
            last_write_ms: AtomicI64::new(0),
        }
    }

    /// Takes a connection from the pool. If this fails, the caller's command has not been sent.
    pub async fn connect(
        self: Arc<Self>,
        lane: Lane,
        identity: Identity<'_>,
        as_primary: bool,
    ) -> Result<Pooled> {
        let mut connection = Pooled::take(self, lane, identity).await?;
        if as_primary && connection.server.is_suspect.load(Relaxed) {
            let hello = raw! { "hello" => 1, "$db" => "admin" };
            let hello = boxed(|| timeout(CONNECT_TIMEOUT, connection.exchange(hello, &[]))).await;
            if !matches!(hello, Ok(Ok(reply)) if reply.doc().flag("isWritablePrimary")) {
                return Err(connection.server.unreachable("it is not the primary"));
            }
            connection.server.is_suspect.store(false, Relaxed);
        }
        Ok(connection)
    }

    #[cold]
    pub(super) fn unreachable(&self, cause: impl std::fmt::Display) -> Error {
        self.is_suspect.store(true, Relaxed);
        Error::new(Code::HOST_UNREACHABLE, format!("no answer from {}: {cause}", self.address))
    }

    pub(super) fn trim(&self, is_stale: &impl Fn(&str, Duration) -> bool) {
        self.pool.trim(is_stale);
    }

    pub(super) fn heard(&self, last_write: bson::DateTime) {
        self.last_write_ms.store(last_write.timestamp_millis(), Relaxed);
    }

    pub(super) fn last_write_ms(&self) -> i64 {
        self.last_write_ms.load(Relaxed)
    }
}
