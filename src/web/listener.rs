//! Accepts HTTP connections, with the same TLS as clients' connections.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::extract::connect_info::Connected;
use axum::serve::IncomingStream;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;

use crate::frontend::Frontend;

const HANDSHAKE_WAIT: Duration = Duration::from_secs(10);
const HANDSHAKES_MAX: usize = 64;

type Stream = Either<TcpStream, TlsStream<TcpStream>>;

pub struct Listener {
    tcp: TcpListener,
    frontend: Arc<Frontend>,
    handshakes: JoinSet<io::Result<(Stream, Ends)>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Ends {
    pub peer: IpAddr,
    pub local: IpAddr,
}

impl Listener {
    pub fn new(tcp: TcpListener, frontend: Arc<Frontend>) -> Self {
        Listener { tcp, frontend, handshakes: JoinSet::new() }
    }

    fn greet(&mut self, stream: TcpStream, peer: SocketAddr) {
        let tls = self.frontend.tls.load_full();
        self.handshakes.spawn(async move {
            let ends = Ends { peer: peer.ip(), local: stream.local_addr()?.ip() };
            let Some(tls) = tls else { return Ok((Either::Left(stream), ends)) };
            Ok((Either::Right(timeout(HANDSHAKE_WAIT, TlsAcceptor::from(tls).accept(stream)).await??), ends))
        });
    }
}

impl axum::serve::Listener for Listener {
    type Io = Stream;
    type Addr = Ends;

    async fn accept(&mut self) -> (Stream, Ends) {
        loop {
            tokio::select! {
                (stream, peer) = axum::serve::Listener::accept(&mut self.tcp), if self.handshakes.len() < HANDSHAKES_MAX => self.greet(stream, peer),
                Some(greeted) = self.handshakes.join_next() => {
                    if let Ok(Ok(greeted)) = greeted {
                        return greeted;
                    }
                }
            }
        }
    }

    fn local_addr(&self) -> io::Result<Ends> {
        self.tcp.local_addr().map(|own| Ends { peer: own.ip(), local: own.ip() })
    }
}

impl Connected<IncomingStream<'_, Listener>> for Ends {
    fn connect_info(stream: IncomingStream<'_, Listener>) -> Self {
        *stream.remote_addr()
    }
}
