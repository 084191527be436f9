//! The client at the other end of a connection, and the path of its commands to the router.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::load_balanced::{Opened, send_away};
use super::login::Exchange;
use super::report::ReportLogin;
use super::{Counted, Frontend, Port};
use crate::cluster::auth::User;
use crate::cluster::fence::Peer;
use crate::cluster::metrics::Reach;
use crate::core::command::{Command, CommandId};
use crate::core::error::{Code, Error, is_state_change};
use crate::core::wire::{DocBuf, Header};
use crate::server::execute::of_error;
use crate::support::future::boxed;

pub struct Client {
    pub frontend: Arc<Frontend>,
    pub port: Port,
    pub peer: SocketAddr,
    /// The proxy's address that the client connected to.
    pub local: IpAddr,
    pub id: i32,
    /// The `appName` from the client's handshake.
    pub application: Option<Box<str>>,
    pub user: Option<Arc<User>>,
    pub exchange: Option<Box<Exchange>>,
    pub report_login: Option<Box<ReportLogin>>,
    /// What ends with this connection. It is `None` unless the handshake had `loadBalanced`.
    pub opened: Option<Box<Opened>>,
    /// On the replica set's port, how often the members had changed by the last `hello`.
    pub changes_told: Option<i64>,
}

impl Client {
    pub fn new(frontend: Arc<Frontend>, port: Port, peer: SocketAddr, local: IpAddr, id: i32) -> Self {
        Client {
            frontend,
            port,
            peer,
            local,
            id,
            application: None,
            user: None,
            exchange: None,
            report_login: None,
            opened: None,
            changes_told: None,
        }
    }

    /// Whether the client has yet to log in to a proxy that requires it.
    pub fn is_unauthenticated(&self) -> bool {
        self.user.as_ref().map_or(self.frontend.router.cluster.account().is_some(), |user| user.is_dropped())
    }

    pub async fn run(&mut self, command: &Command<'_>, header: Header) -> io::Result<DocBuf> {
        self.frontend.totals.traffic(self.id).count(command);
        self.frontend.router.cursors.note_session(command, self.user.as_ref());
        if self.opened.is_some()
            && self.frontend.is_leaving()
            && let Some(refusal) = send_away(command)?
        {
            return Ok(self.frontend.router.cluster.stamp(refusal));
        }
        let failure = self.frontend.fail_points.failure_for(command, self.application.as_deref());
        if let Some(failure) = &failure
            && let Some(reply) = boxed(|| failure.before(command)).await?
        {
            return Ok(self.frontend.router.cluster.stamp(reply));
        }
        let reply = match self.answer_locally(command, header).await {
            Some(result) => {
                self.frontend.router.cluster.stamp(result.unwrap_or_else(|error| error.to_reply()))
            }
            None => self.route(command).await,
        };
        if let Some(opened) = &mut self.opened {
            opened.note(&self.frontend.router, command, self.user.as_ref(), reply.doc());
        }
        Ok(match failure {
            Some(failure) => failure.after(reply),
            None => reply,
        })
    }

    async fn route(&self, command: &Command<'_>) -> DocBuf {
        let Frontend { router, requests, was_asked, .. } = &*self.frontend;
        if !was_asked.load(Relaxed) {
            was_asked.store(true, Relaxed);
        }
        let ((_running, others), began) = (Counted::new(requests), Instant::now());
        let reach = Reach::default();
        // An open transaction may have locks that the running requests are waiting for.
        let releases = command.spec().frees_resources || command.continues_transaction();
        if others >= self.frontend.settings().max_requests && !releases {
            let cause = format!(
                "this proxy is running {} requests, which is its max_requests",
                self.frontend.settings().max_requests
            );
            let error = Error::new(
                Code::EXCEEDED_TIME_LIMIT,
                format!("{cause}, so this one was not run; try again, or raise it"),
            );
            router.cluster.metrics.request(command, &reach, Duration::ZERO, false);
            return router.cluster.stamp(of_error(&error, command));
        }
        let proxy = SocketAddr::new(self.local, self.frontend.address.port());
        let peer = Peer {
            address: self.peer,
            proxy,
            application: self.application.as_deref(),
            sees_replica_set: self.port == Port::ReplicaSet,
        };
        let reply = router.run(command, self.user.as_ref(), &peer, &reach).await;
        let time = began.elapsed();
        let (mut is_ok, mut has_error) = (false, false);
        for field in reply.doc() {
            match field.name {
                b"ok" => is_ok = field.value.is_truthy(),
                b"code" | b"writeConcernError" => has_error = true,
                _ => {}
            }
        }
        router.cluster.metrics.request(command, &reach, time, is_ok);
        self.log_if_slow(command, &reply, time, &reach);
        if has_error { self.as_own_topology(reply) } else { reply }
    }

    /// The log leaves out the command's fields, since they may contain passwords and users' data.
    fn log_if_slow(&self, command: &Command, reply: &DocBuf, time: Duration, reach: &Reach) {
        let is_waiting = || {
            let cursor = reply.doc().doc("cursor").filter(|_| command.id == CommandId::GetMore);
            cursor.is_some_and(|own| own.has("postBatchResumeToken") || own.array("nextBatch").is_empty())
        };
        if time.as_millis() >= u128::from(self.frontend.settings().slow_ms) && !is_waiting() {
            let (table, slowest) = (self.frontend.router.cluster.table(), reach.slowest());
            tracing::info!(
                target: "shardgate::slow",
                command = command.name,
                database = command.database,
                collection = command.subject.as_str().filter(|name| !name.contains("://")).or(command.body.str("collection")),
                ms = time.as_millis() as u64,
                shard = slowest.map(|(shard, _)| table.shard_name(shard)),
                shard_ms = slowest.map(|(_, wait)| wait.as_millis() as u64),
                code = reply.doc().int("code"),
                reply_bytes = reply.bytes().len(),
                client = %self.peer,
                application = self.application.as_deref(),
                user = self.user.as_ref().map(|user| user.name.as_str()),
                "slow request"
            );
        }
    }

    /// A driver takes "not primary" as news about the server that said it, and would stop using this
    /// proxy until the next heartbeat. An unchanged `topologyVersion` keeps the proxy in use.
    /// While the proxy drains, the version is newer, so that a change stream doesn't resume here.
    fn as_own_topology(&self, reply: DocBuf) -> DocBuf {
        let concern_error = reply.doc().doc("writeConcernError");
        if !concern_error.unwrap_or(reply.doc()).int("code").is_some_and(is_state_change) {
            return reply;
        }
        let version = self.topology_version();
        let concern_error = concern_error.map(|error| error.with("topologyVersion", &version));
        reply.doc().with("writeConcernError", concern_error).doc().with("topologyVersion", version)
    }
}
