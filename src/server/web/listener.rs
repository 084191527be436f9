//! Serves HTTP connections, with the same TLS as clients' connections.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::serve::Listener;
use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;

use crate::server::frontend::Frontend;

/// How long a client may take for the TLS handshake, or for a request's headers.
const SILENCE_MAX: Duration = Duration::from_secs(5);
const LIFE_MAX: Duration = Duration::from_secs(120);
/// Further connections wait to be accepted, so they can't take the descriptors that clients and leases need.
const CONNECTIONS_MAX: usize = 64;

#[derive(Clone, Copy)]
pub struct Ends {
    pub peer: IpAddr,
    pub local: IpAddr,
}

pub async fn serve(mut listener: TcpListener, frontend: &Frontend, routes: Router) {
    let mut open = JoinSet::new();
    loop {
        tokio::select! {
            (stream, peer) = Listener::accept(&mut listener), if open.len() < CONNECTIONS_MAX => {
                open.spawn(timeout(LIFE_MAX, answer(stream, peer, frontend.tls.load_full(), routes.clone())));
            }
            Some(_) = open.join_next() => {}
        }
    }
}

async fn answer(
    stream: TcpStream,
    peer: SocketAddr,
    tls: Option<Arc<ServerConfig>>,
    routes: Router,
) -> anyhow::Result<()> {
    let ends = Ends { peer: peer.ip(), local: stream.local_addr()?.ip() };
    let stream = match tls {
        Some(tls) => Either::Right(timeout(SILENCE_MAX, TlsAcceptor::from(tls).accept(stream)).await??),
        None => Either::Left(stream),
    };
    let service = TowerToHyperService::new(routes.layer(Extension(ends)));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(SILENCE_MAX).keep_alive(false);
    Ok(http.serve_connection(TokioIo::new(stream), service).await?)
}
