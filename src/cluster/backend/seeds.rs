//! Asks the hosts in a URI what they are. Discovery drops the wrong ones without saying why.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rustls::ClientConfig;
use tokio::time::timeout;

use super::connection::Connection;
use super::{Backend, CONNECT_TIMEOUT};
use crate::core::error::{Code, Error, Result};
use crate::core::wire::DocBuf;

impl Backend {
    /// Fails if every host in the URI is something other than a member of this set. Hosts that are down or
    /// not yet initiated may still become members, so they only cause a warning, which is logged and
    /// returned.
    pub async fn check_seeds(&self) -> Result<Option<String>> {
        let tls = self.dialer.tls.load_full();
        let ask = async |host| (host, greet(host, tls.clone()).await.map(|(_, hello)| hello));
        let hosts: Vec<String> = self.options.hosts.iter().map(ToString::to_string).collect();
        let mut answers: FuturesUnordered<_> = hosts.iter().map(String::as_str).map(ask).collect();
        let (mut wrong, mut absent) = (Vec::new(), Vec::new());
        while let Some((host, answer)) = answers.next().await {
            match answer.as_ref().map(DocBuf::doc).map(|hello| (hello, hello.str("setName"))) {
                Ok((_, Some(name))) if name == self.name => return Ok(None),
                Ok((_, Some(name))) => {
                    wrong.push(format!("{host} is in the replica set {name}, not {}; correct the name", self.name))
                }
                Ok((hello, None)) if hello.flag("isreplicaset") => {
                    absent.push(format!("{host} is not initiated; run rs.initiate() on it"))
                }
                Ok((hello, None)) if hello.str("msg") == Some("isdbgrid") => {
                    wrong.push(format!("{host} is a router; give the replica set's own members"))
                }
                Ok(_) => wrong.push(format!(
                    "{host} is a standalone mongod; restart it with --replSet {}, and run rs.initiate() on it",
                    self.name
                )),
                Err(error) => match error.kind() {
                    ErrorKind::InvalidData if tls.is_some() => wrong.push(format!(
                        "TLS with {host} failed: {error}; {}", crate::support::tls::cure(&error.to_string())
                    )),
                    ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => absent.push(format!(
                        "{host} hung up; check that the URI has tls=true exactly if it uses TLS, and a \
                         tlsCertificateKeyFile if it asks for one"
                    )),
                    _ => absent.push(format!("no answer from {host}: {error}")),
                },
            }
        }
        if absent.is_empty() {
            return Err(Error::new(Code::OPERATION_FAILED, wrong.join(". ")));
        }
        absent.append(&mut wrong);
        tracing::warn!("waiting up to {:?} for {}: {}", self.failover_wait, self.name, absent.join(". "));
        Ok(Some(absent.join(". ")))
    }

    /// Whether the primary refuses a client that hasn't logged in.
    pub async fn requires_login(&self) -> Result<bool> {
        let primary = self.primary().await?;
        let ask = async {
            let (mut connection, _) = greet(&primary.address, self.dialer.tls.load_full()).await?;
            let list = raw! { "listDatabases" => 1, "nameOnly" => true, "$db" => "admin" };
            timeout(CONNECT_TIMEOUT, connection.exchange(list, &[])).await?
        };
        let reply = ask.await.map_err(|cause: io::Error| primary.unreachable(cause))?;
        Ok(reply.doc().int("code") == Some(Code::UNAUTHORIZED.0.into()))
    }
}

pub(super) async fn greet(host: &str, tls: Option<Arc<ClientConfig>>) -> io::Result<(Connection, DocBuf)> {
    timeout(CONNECT_TIMEOUT, Connection::greet(host, tls, &"shardgate".into(), None)).await?
}
