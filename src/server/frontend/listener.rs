//! Lets clients in, up to the limit on connections.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use rustix::process::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::client::Client;
use super::connection::Connection;
use super::proxy_protocol::read_client;
use super::{Frontend, Port};
use crate::core::error::{Code, Error};
use crate::support::socket::Socket;
use crate::support::worker::Workers;

const HANDSHAKE_WAIT: Duration = Duration::from_secs(10);
/// This many clients beyond the connection limit get an error. Any more are disconnected without one.
const REFUSALS_MAX: usize = 64;
const REFUSAL_WAIT: Duration = Duration::from_secs(1);
/// This many file descriptors, but at most half of all, are reserved for the connections to shards.
const FILES_KEPT: u64 = 4096;

impl Frontend {
    pub async fn accept(self: Arc<Self>, listeners: Vec<(Port, TcpListener)>, workers: Arc<Workers>) {
        let (mut id, limit) = (0i32, self.connections_max());
        let mut arrivals = stream::select_all(listeners.into_iter().map(|(port, listener)| {
            stream::poll_fn(move |context| {
                listener.poll_accept(context).map(|accepted| Some((port, accepted)))
            })
        }));
        while let Some(Some((port, accepted))) = self.leaving.run_until_cancelled(arrivals.next()).await {
            id = id.checked_add(1).unwrap_or(1);
            let accepted = accepted.and_then(|(stream, peer)| Ok((stream.into_std()?, peer)));
            match (accepted, self.connections.len()) {
                (Ok((stream, peer)), open) if open < limit + REFUSALS_MAX => {
                    let visit = self.clone().visit(stream, port, peer, id, (open >= limit).then_some(limit));
                    workers.spawn(self.connections.track_future(visit));
                }
                (Ok(_), _) => {}
                (Err(error), _) => {
                    tracing::warn!(%error, "can't accept a client");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    fn connections_max(&self) -> usize {
        let (wanted, files) =
            (self.settings().max_connections, getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX));
        let possible = usize::try_from(files - FILES_KEPT.min(files / 2)).unwrap_or(usize::MAX);
        if possible < wanted {
            tracing::info!(
                "the limit of {files} open files allows {possible} connections, fewer than max_connections"
            );
        }
        wanted.min(possible)
    }

    async fn visit(
        self: Arc<Self>,
        stream: std::net::TcpStream,
        port: Port,
        peer: SocketAddr,
        id: i32,
        exceeded: Option<usize>,
    ) {
        // The future is boxed, so that an idle connection doesn't carry the state of a handshake.
        let greeting = Box::pin(async {
            let mut stream = TcpStream::from_std(stream)?;
            let local = stream.local_addr()?.ip();
            stream.set_nodelay(true)?;
            let peer = match port {
                Port::ProxyProtocol => {
                    read_client(&mut stream, peer, &self.settings().proxy_protocol_from).await?
                }
                _ => peer,
            };
            let socket = match self.tls.load_full() {
                Some(config) => Socket::encrypted(TlsAcceptor::from(config).accept(stream).await?),
                None => Socket::plain(stream),
            };
            Ok::<_, io::Error>(Connection::new(socket, Client::new(self.clone(), port, peer, local, id)))
        });
        match (
            timeout(if exceeded.is_some() { REFUSAL_WAIT } else { HANDSHAKE_WAIT }, greeting).await,
            exceeded,
        ) {
            (Ok(Ok(connection)), None) => connection.serve().await,
            (Ok(Ok(connection)), Some(limit)) => {
                let cause = format!("this proxy has {limit} connections, which is its limit");
                let cure =
                    "make the drivers' pools smaller, or raise max_connections and the limit on open files";
                let error = Error::new(Code::OUT_OF_MEMORY, format!("{cause}; {cure}"));
                let _ = timeout(REFUSAL_WAIT, Box::pin(connection.refuse(error))).await;
            }
            (Ok(Err(error)), _) if error.kind() == io::ErrorKind::InvalidData => {
                tracing::info!(client = %peer, %error, "refused a TLS handshake; {}", crate::support::tls::cure(&error.to_string()));
            }
            (Ok(Err(error)), _) if error.kind() == io::ErrorKind::PermissionDenied => {
                tracing::info!(client = %peer, %error, "refused a connection on the port for the PROXY protocol");
            }
            // Any other failure this early affects only that client, and is not worth a log line.
            _ => {}
        }
    }
}
