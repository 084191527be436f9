//! The PROXY protocol, by which a load balancer names the client of a connection.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use ppp::{v1, v2};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::support::network::Network;

const TEXT_BYTES_MAX: usize = 107;

/// Reads a header of either version, and not a byte more, since a TLS handshake may follow. Gives the client's
/// address, or the balancer's if the header names no client, as that of a health check doesn't.
pub async fn read_client(
    stream: &mut (impl AsyncRead + Unpin),
    balancer: SocketAddr,
    trusted: &[Network],
) -> io::Result<SocketAddr> {
    if !trusted.iter().any(|network| network.contains(balancer.ip())) {
        return Err(refusal("its address is not in proxy_protocol_from"));
    }
    // No header of version 1 is shorter than the prefix of version 2.
    let mut header = vec![0; v2::PROTOCOL_PREFIX.len()];
    stream.read_exact(&mut header).await?;
    let client = if header == v2::PROTOCOL_PREFIX {
        read_binary(stream, header).await?
    } else if header.starts_with(v1::PROTOCOL_PREFIX.as_bytes()) {
        read_text(stream, header).await?
    } else {
        return Err(refusal(
            "it sent no PROXY header; have the balancer send one, or use the port in listen",
        ));
    };
    Ok(client.unwrap_or(balancer))
}

async fn read_binary(
    stream: &mut (impl AsyncRead + Unpin),
    mut header: Vec<u8>,
) -> io::Result<Option<SocketAddr>> {
    let (kind, length) = (stream.read_u16().await?, stream.read_u16().await?);
    header.extend([kind, length].map(u16::to_be_bytes).as_flattened());
    stream.take(length.into()).read_to_end(&mut header).await?;
    let header = v2::Header::try_from(&header[..]).map_err(damaged)?;
    Ok(match (header.command, header.addresses) {
        (v2::Command::Proxy, v2::Addresses::IPv4(ends)) => {
            Some((ends.source_address, ends.source_port).into())
        }
        (v2::Command::Proxy, v2::Addresses::IPv6(ends)) => {
            Some((ends.source_address, ends.source_port).into())
        }
        _ => None,
    })
}

async fn read_text(
    stream: &mut (impl AsyncRead + Unpin),
    mut header: Vec<u8>,
) -> io::Result<Option<SocketAddr>> {
    while header.last() != Some(&b'\n') && header.len() < TEXT_BYTES_MAX {
        header.push(stream.read_u8().await?);
    }
    Ok(match v1::Header::try_from(&header[..]).map_err(damaged)?.addresses {
        v1::Addresses::Tcp4(ends) => Some((ends.source_address, ends.source_port).into()),
        v1::Addresses::Tcp6(ends) => Some((ends.source_address, ends.source_port).into()),
        v1::Addresses::Unknown => None,
    })
}

fn damaged(cause: impl std::fmt::Display) -> io::Error {
    refusal(&format!("its PROXY header is damaged: {cause}"))
}

/// The kind tells a refusal from a failed TLS handshake, and from a lost connection.
fn refusal(cause: &str) -> io::Error {
    io::Error::new(ErrorKind::PermissionDenied, cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    const BALANCER: &str = "[::ffff:10.0.0.5]:9";

    /// The client's address and the bytes that are left, or the error.
    async fn read(header: &[u8], trusted: &str) -> Result<String, String> {
        let bytes = [header, b"what follows the header"].concat();
        let mut rest = &bytes[..];
        let client = read_client(&mut rest, BALANCER.parse().unwrap(), &[trusted.parse().unwrap()]).await;
        let client = client.map_err(|error| error.to_string())?;
        assert_eq!(rest, b"what follows the header");
        Ok(client.to_string())
    }

    fn binary(command: u8) -> Vec<u8> {
        let (ends, extension) = ([192, 0, 2, 7, 10, 0, 0, 1, 0, 80, 0, 81], [4, 0, 1, 0]);
        [v2::PROTOCOL_PREFIX, &[0x20 | command, 0x11, 0, 16], &ends, &extension].concat()
    }

    #[tokio::test]
    async fn either_version_names_the_client_and_leaves_the_rest_unread() {
        for (header, client) in [
            (&b"PROXY TCP4 192.0.2.7 10.0.0.1 80 81\r\n"[..], "192.0.2.7:80"),
            (b"PROXY TCP6 2001:db8::7 ::1 80 81\r\n", "[2001:db8::7]:80"),
            (b"PROXY UNKNOWN\r\n", BALANCER),
            (&binary(1), "192.0.2.7:80"),
            (&binary(0), BALANCER),
        ] {
            assert_eq!(read(header, "10.0.0.0/24").await.as_deref(), Ok(client));
        }
    }

    #[tokio::test]
    async fn a_header_that_is_untrusted_missing_or_damaged_is_refused() {
        assert!(read(&binary(1), "10.0.0.6").await.unwrap_err().contains("not in proxy_protocol_from"));
        assert!(read(b"", "10.0.0.5").await.unwrap_err().contains("no PROXY header"));
        let endless = format!("PROXY UNKNOWN {}", "x".repeat(200));
        for header in [&b"PROXY TCP4 192.0.2.7 nowhere 80 81\r\n"[..], endless.as_bytes(), &binary(9)] {
            assert!(read(header, "10.0.0.5").await.unwrap_err().contains("damaged"));
        }
    }
}
