//! A proxy's metrics, and the HTTP endpoint that serves them.

use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::routing::get;
use metrics::{Counter, Gauge, counter, gauge, with_local_recorder};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::net::TcpListener;

use crate::clock::Moment;
use crate::command::Command;
use crate::wire::{Doc, DocBuf};

/// Connections count in different stripes, so that threads seldom share a cache line.
const STRIPES: usize = 32;

/// Each proxy has a recorder of its own, so that several can share a process.
#[derive(Clone)]
pub struct Metrics {
    handle: PrometheusHandle,
    succeeded: Counter,
    failed: Counter,
    connections: Gauge,
    totals: Arc<Totals>,
}

/// What `serverStatus` reports.
#[derive(Default)]
struct Totals {
    started: Moment,
    opened: AtomicI64,
    closed: AtomicI64,
    stripes: [Traffic; STRIPES],
}

#[derive(Default)]
#[repr(align(128))]
pub struct Traffic {
    insert: AtomicI64,
    query: AtomicI64,
    update: AtomicI64,
    delete: AtomicI64,
    get_more: AtomicI64,
    command: AtomicI64,
    requests: AtomicI64,
    bytes_in: AtomicI64,
    bytes_out: AtomicI64,
}

/// Counts a connection as open until dropped.
pub struct OpenConnection<'a>(&'a Metrics);

impl Metrics {
    pub fn new() -> Self {
        let recorder = PrometheusBuilder::new().build_recorder();
        with_local_recorder(&recorder, || Metrics {
            handle: recorder.handle(),
            succeeded: counter!("shardgate_requests_total", "outcome" => "ok"),
            failed: counter!("shardgate_requests_total", "outcome" => "error"),
            connections: gauge!("shardgate_client_connections"),
            totals: Arc::new(Totals { started: Moment::now(), ..Totals::default() }),
        })
    }

    pub fn request(&self, has_succeeded: bool) {
        if has_succeeded { &self.succeeded } else { &self.failed }.increment(1);
    }

    pub fn connection(&self) -> OpenConnection<'_> {
        self.connections.increment(1);
        self.totals.opened.fetch_add(1, Relaxed);
        OpenConnection(self)
    }

    pub fn traffic(&self, connection: i32) -> &Traffic {
        &self.totals.stripes[connection as usize % STRIPES]
    }

    pub fn uptime(&self) -> Duration {
        Moment::now().since(self.totals.started)
    }

    /// The counting sections of `serverStatus`.
    pub fn sections(&self) -> [(&'static str, DocBuf); 3] {
        let Totals { opened, closed, stripes, .. } = &*self.totals;
        let sum = |of: fn(&Traffic) -> &AtomicI64| {
            stripes.iter().map(|stripe| of(stripe).load(Relaxed)).sum::<i64>()
        };
        let (closed, opened) = (closed.load(Relaxed), opened.load(Relaxed));
        let operations = raw! {
            "insert" => sum(|of| &of.insert), "query" => sum(|of| &of.query), "update" => sum(|of| &of.update),
            "delete" => sum(|of| &of.delete), "getmore" => sum(|of| &of.get_more), "command" => sum(|of| &of.command),
        };
        let network = raw! {
            "bytesIn" => sum(|of| &of.bytes_in), "bytesOut" => sum(|of| &of.bytes_out), "numRequests" => sum(|of| &of.requests),
        };
        let connections = raw! { "current" => (opened - closed) as i32, "totalCreated" => opened };
        [("connections", connections), ("network", network), ("opcounters", operations)]
    }

    pub async fn serve(self, listener: TcpListener) {
        let routes = axum::Router::new().route("/metrics", get(async move || self.handle.render()));
        if let Err(error) = axum::serve(listener, routes).await {
            tracing::error!(%error, "the HTTP server stopped");
        }
    }
}

impl Traffic {
    pub fn received(&self, bytes: usize) {
        self.requests.fetch_add(1, Relaxed);
        self.bytes_in.fetch_add(bytes as i64, Relaxed);
    }

    pub fn sent(&self, bytes: usize) {
        self.bytes_out.fetch_add(bytes as i64, Relaxed);
    }

    /// As on mongod, a write counts once for each of its documents or statements.
    pub fn count(&self, command: &Command) {
        let batch = |name| {
            let sequences = command.sequences.iter().filter(move |sequence| sequence.name == name);
            sequences.flat_map(|sequence| sequence.docs()).chain(command.body.array(name).docs())
        };
        let (counter, count) = match command.name {
            "find" => (&self.query, 1),
            "getMore" => (&self.get_more, 1),
            "insert" => (&self.insert, batch("documents").count()),
            "update" => (&self.update, batch("updates").count()),
            "delete" => (&self.delete, batch("deletes").count()),
            "bulkWrite" => return batch("ops").for_each(|operation| self.count_in_bulk(operation)),
            _ => (&self.command, 1),
        };
        counter.fetch_add(count as i64, Relaxed);
    }

    fn count_in_bulk(&self, operation: Doc) {
        let counter = match operation.first().map(|kind| kind.name) {
            Some(b"insert") => &self.insert,
            Some(b"update") => &self.update,
            _ => &self.delete,
        };
        counter.fetch_add(1, Relaxed);
    }
}

impl Drop for OpenConnection<'_> {
    fn drop(&mut self) {
        self.0.connections.decrement(1);
        self.0.totals.closed.fetch_add(1, Relaxed);
    }
}
