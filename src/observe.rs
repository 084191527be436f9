//! A proxy's metrics, and the HTTP endpoint that serves them.

use axum::routing::get;
use metrics::{Counter, Gauge, counter, gauge, with_local_recorder};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::net::TcpListener;

/// Each proxy has a recorder of its own, so that several can share a process.
#[derive(Clone)]
pub struct Metrics {
    handle: PrometheusHandle,
    succeeded: Counter,
    failed: Counter,
    connections: Gauge,
}

/// Counts a connection as open until dropped.
pub struct OpenConnection<'a>(&'a Gauge);

impl Metrics {
    pub fn new() -> Self {
        let recorder = PrometheusBuilder::new().build_recorder();
        with_local_recorder(&recorder, || Metrics {
            handle: recorder.handle(),
            succeeded: counter!("shardgate_requests_total", "outcome" => "ok"),
            failed: counter!("shardgate_requests_total", "outcome" => "error"),
            connections: gauge!("shardgate_client_connections"),
        })
    }

    pub fn request(&self, has_succeeded: bool) {
        if has_succeeded { &self.succeeded } else { &self.failed }.increment(1);
    }

    pub fn connection(&self) -> OpenConnection<'_> {
        self.connections.increment(1);
        OpenConnection(&self.connections)
    }

    pub async fn serve(self, listener: TcpListener) {
        let routes = axum::Router::new().route("/metrics", get(async move || self.handle.render()));
        if let Err(error) = axum::serve(listener, routes).await {
            tracing::error!(%error, "the HTTP server stopped");
        }
    }
}

impl Drop for OpenConnection<'_> {
    fn drop(&mut self) {
        self.0.decrement(1);
    }
}
