//! Opens a TCP connection to a member, as the drivers' specifications ask.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rustix::net::sockopt;
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

/// Firewalls and load balancers forget a connection that is silent for a few minutes, as one is
/// during a long query. Its reply would then never come.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(120);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);
const KEEPALIVE_PROBES: u32 = 9;
/// How long one address has to itself before the next is tried too.
const HEAD_START: Duration = Duration::from_millis(250);

pub async fn connect(address: &str) -> io::Result<TcpStream> {
    let stream = first_to_answer(by_turns(lookup_host(address).await?.collect()), TcpStream::connect).await?;
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(&stream, true)?;
    // An operator may have set shorter times for the whole system.
    sockopt::set_tcp_keepidle(&stream, sockopt::tcp_keepidle(&stream)?.min(KEEPALIVE_IDLE))?;
    sockopt::set_tcp_keepintvl(&stream, sockopt::tcp_keepintvl(&stream)?.min(KEEPALIVE_INTERVAL))?;
    sockopt::set_tcp_keepcnt(&stream, sockopt::tcp_keepcnt(&stream)?.min(KEEPALIVE_PROBES))?;
    Ok(stream)
}

/// IPv6 and IPv4 take turns, since one of the two may be broken as a whole.
fn by_turns(mut addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
    for at in 1..addresses.len() {
        let last = addresses[at - 1].is_ipv6();
        if let Some(other) = addresses[at..].iter().position(|address| address.is_ipv6() != last) {
            addresses[at..=at + other].rotate_right(1);
        }
    }
    addresses
}

/// Races the addresses, since one that drops packets would otherwise use up all the time for connecting.
async fn first_to_answer<T, F: Future<Output = io::Result<T>>>(
    addresses: Vec<SocketAddr>,
    attempt: impl Fn(SocketAddr) -> F,
) -> io::Result<T> {
    let (mut untried, mut attempts) = (addresses.into_iter(), FuturesUnordered::new());
    let mut failure = io::Error::other("the host has no address");
    loop {
        attempts.extend(untried.next().map(&attempt));
        match timeout(HEAD_START, attempts.next()).await {
            Ok(Some(Ok(stream))) => return Ok(stream),
            Ok(Some(Err(error))) => failure = error,
            Ok(None) => return Err(failure),
            Err(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_connection_sends_keepalives_within_two_minutes() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let stream = connect(&listener.local_addr().unwrap().to_string()).await.unwrap();
        assert!(sockopt::socket_keepalive(&stream).unwrap());
        assert!(sockopt::tcp_keepidle(&stream).unwrap() <= Duration::from_secs(120));
    }

    #[tokio::test]
    async fn a_silent_address_does_not_keep_the_others_waiting() {
        let addresses = ["[::1]:1", "[::1]:2", "[::1]:3", "127.0.0.1:4"].map(|text| text.parse().unwrap());
        let addresses = by_turns(addresses.to_vec());
        assert_eq!(Vec::from_iter(addresses.iter().map(SocketAddr::port)), [1, 4, 2, 3]);
        let attempt = async |address: SocketAddr| match address.port() {
            1 => std::future::pending().await,
            2 => Ok(2),
            _ => Err(io::Error::from(io::ErrorKind::ConnectionRefused)),
        };
        let racing = timeout(Duration::from_secs(60), first_to_answer(addresses.clone(), attempt));
        assert_eq!(racing.await.unwrap().unwrap(), 2);
        let refused = first_to_answer(addresses[3..].to_vec(), attempt).await;
        assert_eq!(refused.unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
    }
}
