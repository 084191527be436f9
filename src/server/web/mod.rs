//! The HTTP port: the status page, Prometheus's metrics, and health checks.

mod charts;
mod gauges;
mod listener;
mod login;
mod overview;
mod page;

use std::sync::Arc;

use axum::extract::{Extension, Query, State};
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use serde::Deserialize;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use crate::server::frontend::Frontend;
use listener::Ends;
use overview::{Memory, Overview};

/// The page has no script, and loads nothing.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; frame-ancestors 'none'";
/// Viewers wait their turn, so that no number of them can take much from the clients.
const VIEWERS_AT_ONCE: usize = 2;

struct Site {
    frontend: Arc<Frontend>,
    logins: Semaphore,
    viewers: Semaphore,
    memory: Memory,
}

#[derive(Deserialize)]
struct Choice {
    ns: Option<String>,
    /// If present, the page doesn't reload itself.
    paused: Option<String>,
}

pub async fn serve(frontend: Arc<Frontend>, listener: TcpListener) {
    let (logins, viewers) = (Semaphore::new(VIEWERS_AT_ONCE), Semaphore::new(VIEWERS_AT_ONCE));
    let site = Arc::new(Site { frontend: frontend.clone(), logins, viewers, memory: Memory::default() });
    let routes = axum::Router::new()
        .route("/", get(page))
        .route("/metrics", get(metrics))
        .route("/healthz", get(async || "alive\n"))
        .route("/readyz", get(readiness));
    listener::serve(listener, &frontend, routes.with_state(site)).await;
}

async fn page(
    State(site): State<Arc<Site>>,
    Extension(ends): Extension<Ends>,
    headers: HeaderMap,
    Query(choice): Query<Choice>,
) -> Response {
    let (turn, cluster) = (site.logins.acquire().await, &site.frontend.router.cluster);
    let viewer = match login::admit(cluster, &headers, ends).await {
        Ok(viewer) => viewer,
        Err(refusal) => return refusal.into_response(),
    };
    drop(turn);
    let _turn = site.viewers.acquire().await;
    let overview = Overview::read(cluster, &site.memory, choice.ns.as_deref(), viewer.as_ref()).await;
    let page = page::render(&overview, choice.paused.is_some());
    ([(CONTENT_SECURITY_POLICY, POLICY), (CACHE_CONTROL, "no-store")], Html(page)).into_response()
}

async fn metrics(State(site): State<Arc<Site>>) -> impl IntoResponse {
    let (router, connections) = (&site.frontend.router, site.frontend.open_connections());
    (
        [(CONTENT_TYPE, "text/plain; version=0.0.4")],
        router.cluster.metrics.render(|| gauges::set(router, connections)),
    )
}

/// The proxy is ready if it has a lease on any shard. If it needed all, one shard that is down would make
/// every proxy unready, and take the others' data offline too.
async fn readiness(State(site): State<Arc<Site>>) -> (StatusCode, String) {
    let cluster = &site.frontend.router.cluster;
    let shards = cluster.table().shard_ids();
    let leased = shards
        .iter()
        .filter(|&id| cluster.shard(id).is_ok_and(|shard| !shard.lease_left().is_zero()))
        .count();
    match leased {
        _ if site.frontend.is_stopping() => (StatusCode::SERVICE_UNAVAILABLE, "stopping\n".to_owned()),
        0 => (StatusCode::SERVICE_UNAVAILABLE, "no shard is in reach\n".to_owned()),
        _ => (StatusCode::OK, format!("ready for {leased} of {} shards\n", shards.len())),
    }
}
