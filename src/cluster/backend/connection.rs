//! One connection to a member, from its handshake and login on.

use std::io;
use std::sync::Arc;

use bson::oid::ObjectId;
use rustls::ClientConfig;

use super::Server;
use super::dialer::dial;
use crate::cluster::auth::User;
use crate::cluster::auth::scram::{self, Keys, Mechanism, Prover, Salting};
use crate::core::error::{Code, Error, Result, succeeded};
use crate::core::wire::{Doc, DocBuf, Frame, Header, Outgoing, Sequence};
use crate::support::clock::Moment;
use crate::support::socket::Socket;
use crate::support::worker;

/// Who is at this end of a connection.
#[derive(Clone, Copy)]
pub struct Identity<'a> {
    pub app_name: &'a Arc<str>,
    /// The user to log in as. `None` means the proxy's own account.
    pub user: Option<&'a Arc<User>>,
    /// The command about to be sent. When connections are scarce, similar commands share a few spares.
    pub command: Doc<'a>,
}

/// The server's `connectionId`, with its process id, since the numbers start again after a restart.
#[derive(Clone, Copy, Default)]
pub struct ConnectionId {
    pub number: i64,
    process: Option<ObjectId>,
}

pub struct Connection {
    pub socket: Socket,
    pub app_name: Arc<str>,
    /// The serial of the user that it is logged in as.
    pub user: u64,
    pub id: ConnectionId,
    pub used: Moment,
    /// The worker whose runtime watches the socket.
    pub home: usize,
    requests: i32,
}

impl<'a> Identity<'a> {
    pub fn own(app_name: &'a Arc<str>) -> Self {
        Identity { app_name, user: None, command: Doc::EMPTY }
    }
}

impl ConnectionId {
    /// Whether the server that sent this `hello` has restarted since the connection was opened.
    pub fn is_from_before(&self, hello: Doc) -> bool {
        process_of(hello) != self.process
    }
}

fn process_of(hello: Doc) -> Option<ObjectId> {
    Some(ObjectId::from_bytes(hello.doc("topologyVersion")?.get("processId")?.bytes.try_into().ok()?))
}

impl Connection {
    pub async fn open(server: &Server, identity: Identity<'_>) -> Result<Connection> {
        let account = server.dialer.account.as_ref();
        let asks =
            account.filter(|_| identity.user.is_none()).map(|own| format!("{}.{}", own.database, own.name));
        let greeted =
            Connection::greet(&server.address, server.dialer.tls.load_full(), identity.app_name, asks).await;
        let (mut connection, hello) = greeted.map_err(|cause| server.unreachable(cause))?;
        server.hear_term(hello.doc().term().unwrap_or(0));
        if let Some(user) = identity.user {
            let keys = user.keys.load_full();
            let mechanism = keys.salting.mechanism;
            let known = async move |salting| (keys.salting == salting).then(|| Keys::clone(&keys));
            let cure = "the user has been dropped or its password changed; log in again";
            connection.log_in(server, [&user.database, &user.name, cure], mechanism, known).await?;
            connection.user = user.serial;
        } else if let Some(account) = account {
            let offered = hello.doc().array("saslSupportedMechs").values();
            let offered: Vec<_> = offered.filter_map(|name| Mechanism::named(name.as_str()?)).collect();
            let best = if offered == [Mechanism::Sha1] { Mechanism::Sha1 } else { Mechanism::Sha256 };
            let cure = "give the replica set the proxy's account, with the password that the proxy has";
            let derived = async move |salting| account.keys(salting).await;
            let mechanism = account.mechanism.unwrap_or(best);
            connection.log_in(server, [&account.database, &account.name, cure], mechanism, derived).await?;
        }
        Ok(connection)
    }

    /// Connects without logging in. Also returns the server's `hello`, which lists the SASL mechanisms of the
    /// user named in `asks`.
    pub async fn greet(
        address: &str,
        tls: Option<Arc<ClientConfig>>,
        app_name: &Arc<str>,
        asks: Option<String>,
    ) -> io::Result<(Connection, DocBuf)> {
        let socket = dial(address, tls).await?;
        let mut connection = Connection {
            socket,
            app_name: app_name.clone(),
            user: 0,
            id: ConnectionId::default(),
            requests: 0,
            used: Moment::now(),
            home: worker::current(),
        };
        let client = raw! {
            "application" => raw! { "name" => &**app_name },
            "driver" => raw! { "name" => "shardgate", "version" => env!("CARGO_PKG_VERSION") },
            "os" => raw! { "type" => std::env::consts::OS },
        };
        let hello = raw! {
            "hello" => 1, "client" => client, "backpressure" => true, "saslSupportedMechs" => asks, "$db" => "admin",
        };
        let hello = succeeded(connection.exchange(hello, &[]).await?).map_err(io::Error::other)?;
        let number = hello.doc().int("connectionId").unwrap_or_default();
        connection.id = ConnectionId { number, process: process_of(hello.doc()) };
        Ok((connection, hello))
    }

    async fn log_in(
        &mut self,
        server: &Server,
        [database, name, cure]: [&str; 3],
        mechanism: Mechanism,
        keys: impl AsyncFnOnce(Salting) -> Option<Keys>,
    ) -> Result<()> {
        let refused = || {
            let message = format!("{} refuses the login of {name}@{database}: {cure}", server.address);
            Error::new(Code::AUTHENTICATION_FAILED, message)
        };
        let prover = Prover::new(name, scram::nonce());
        let start = raw! {
            "saslStart" => 1, "mechanism" => mechanism.name(), "payload" => prover.greeting().as_bytes(),
            "options" => raw! { "skipEmptyExchange" => true }, "$db" => database,
        };
        let started = self.step(server, start).await?;
        let challenge = payload(started.doc()).ok_or_else(refused)?;
        let keys =
            keys(prover.salting(mechanism, challenge).ok_or_else(refused)?).await.ok_or_else(refused)?;
        let (proof, expected) = prover.prove(&keys, challenge);
        let finish = raw! {
            "saslContinue" => 1, "conversationId" => started.doc().get("conversationId"), "payload" => proof.as_bytes(),
            "$db" => database,
        };
        let finished = self.step(server, finish).await?;
        (payload(finished.doc()) == Some(&expected) && finished.doc().flag("done"))
            .then_some(())
            .ok_or_else(refused)
    }

    /// Runs one step of a login. A transient error, as from a member that is shutting down or changing state,
    /// is reported as an unreachable host and not as a wrong password.
    async fn step(&mut self, server: &Server, command: DocBuf) -> Result<DocBuf> {
        let reply = self.exchange(command, &[]).await.map_err(|cause| server.unreachable(cause))?;
        match succeeded(reply.clone()) {
            Err(error) if error.is_transient() => Err(server.unreachable(error)),
            _ => Ok(reply),
        }
    }

    pub async fn exchange(&mut self, body: DocBuf, sequences: &[Sequence]) -> io::Result<DocBuf> {
        self.send(body, sequences).await?;
        self.receive().await
    }

    pub async fn send(&mut self, body: DocBuf, sequences: &[Sequence]) -> io::Result<()> {
        self.requests = self.requests.wrapping_add(1);
        let header = Header { id: self.requests, ..Header::default() };
        self.socket.write(&Outgoing::new(header, body, sequences)?).await
    }

    pub async fn receive(&mut self) -> io::Result<DocBuf> {
        let Frame { header, message } = Frame::decode(self.socket.read().await?).map_err(io::Error::other)?;
        if header.response_to != self.requests {
            return Err(io::Error::other("the reply answers another request"));
        }
        Ok(message.body)
    }
}

fn payload(reply: Doc<'_>) -> Option<&str> {
    str::from_utf8(reply.get("payload")?.as_binary()?.1).ok()
}
