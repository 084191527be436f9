//! Asks the hosts in a URI what they are. Discovery drops the wrong ones without saying why.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use mongodb::options::ServerAddress;
use tokio::time::timeout;

use super::{Backend, CONNECT_TIMEOUT, Lane, Server};
use crate::error::{Code, Error, Result};
use crate::wire::DocBuf;

impl Backend {
    /// Fails if every host that we were given is something other than a member of this set. Hosts that are down
    /// or not yet initiated may still become one, so they only get a warning.
    pub async fn check_seeds(&self) -> Result<()> {
        let mut answers: FuturesUnordered<_> =
            self.seeds.iter().map(|host| async move { (host, hello(host).await) }).collect();
        let (mut wrong, mut absent) = (Vec::new(), Vec::new());
        while let Some((host, answer)) = answers.next().await {
            match answer.as_ref().map(DocBuf::doc).map(|hello| (hello, hello.str("setName"))) {
                Ok((_, Some(name))) if name == self.name => return Ok(()),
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
                Err(error) => absent.push(error.to_string()),
            }
        }
        if absent.is_empty() {
            return Err(Error::new(Code::OPERATION_FAILED, wrong.join(". ")));
        }
        absent.append(&mut wrong);
        tracing::warn!("waiting up to {:?} for {}: {}", self.failover_wait, self.name, absent.join(". "));
        Ok(())
    }
}

async fn hello(host: &ServerAddress) -> Result<DocBuf> {
    let server = Arc::new(Server::new(host.to_string(), 1, CONNECT_TIMEOUT));
    let mut connection = server.clone().connect(Lane::Control, &"shardgate".into(), false).await?;
    let reply = connection.exchange(raw! { "hello" => 1, "$db" => "admin" }, &[]);
    timeout(CONNECT_TIMEOUT, reply).await.map_err(|elapsed| server.unreachable(elapsed))?
}
