//! One member of a replica set.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::time::Duration;

use tokio::time::timeout;

use super::CONNECT_TIMEOUT;
use super::connection::Identity;
use super::dialer::Dialer;
use super::gossip::Gossip;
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
    pub(super) gossip: Arc<Gossip>,
    /// The last election term in which the member is known to have been the primary.
    term: AtomicI64,
    last_write_ms: AtomicI64,
}

impl Server {
    pub(super) fn new(address: String, dialer: Arc<Dialer>, gossip: Arc<Gossip>, limits: Limits) -> Self {
        Server {
            address,
            dialer,
            gossip,
            term: AtomicI64::new(0),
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
            let hello = hello.ok().and_then(Result::ok).filter(|reply| reply.doc().flag("isWritablePrimary"));
            let hello = hello.ok_or_else(|| connection.server.unreachable("it is not the primary"))?;
            connection.server.hear_term(hello.doc().term().unwrap_or(0));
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

    pub fn is_suspect(&self) -> bool {
        self.is_suspect.load(Relaxed)
    }

    pub fn term(&self) -> i64 {
        self.term.load(Relaxed)
    }

    pub(super) fn hear_term(&self, term: i64) {
        self.term.fetch_max(term, Relaxed);
    }

    pub(super) fn heard(&self, last_write: bson::DateTime) {
        self.last_write_ms.store(last_write.timestamp_millis(), Relaxed);
    }

    pub(super) fn last_write_ms(&self) -> i64 {
        self.last_write_ms.load(Relaxed)
    }
}
