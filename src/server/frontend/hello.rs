//! The handshake, and the other commands that are about the connection itself.

use std::time::Duration;

use super::client::Client;
use super::fail_point::is_for_fail_point;
use super::member::Member;
use super::transfer::SMALL_BYTES;
use super::{Frontend, Port};
use crate::cluster::auth::needs_login;
use crate::cluster::session::SESSION_TIMEOUT;
use crate::core::command::{Command, CommandId as Id};
use crate::core::error::{Code, Error, Result};
use crate::core::wire::{
    Compressor, DOCUMENT_BYTES_MAX, DocBuf, Header, List, MESSAGE_BYTES_MAX, WRITE_BATCH_MAX,
};
use crate::server::authorization::Rules;
use crate::support::future::boxed;

/// The wire version of MongoDB 8.0, the newest release whose commands the planner knows.
const WIRE_VERSION_MAX: i32 = 25;

pub fn is_hello(command: &Command) -> bool {
    matches!(command.id, Id::Hello | Id::IsMaster)
}

/// Whether the client wants its reply only after a change of topology, or after `maxAwaitTimeMS`.
pub fn is_awaited(command: &Command) -> bool {
    is_hello(command) && command.body.has("maxAwaitTimeMS")
}

impl Client {
    /// Answers a command about the connection or the proxy. Returns `None` if the command is for the router.
    pub(super) async fn answer_locally(
        &mut self,
        command: &Command<'_>,
        header: Header,
    ) -> Option<Result<DocBuf>> {
        let name = command.name;
        Some(Ok(match command.id {
            _ if header.is_legacy && !command.spec().allows_op_query => {
                let message =
                    format!("OP_QUERY is only for the handshake, not for {name}; upgrade the driver");
                return Some(Err(Error::new(Code::UNSUPPORTED_OP_QUERY, message)));
            }
            Id::Hello | Id::IsMaster => return Some(boxed(|| self.hello(command)).await),
            Id::Ping => raw! { "ok" => 1.0 },
            Id::SaslStart | Id::Authenticate => {
                return Some(boxed(|| self.start_login(command.database, command.body)).await);
            }
            Id::SaslContinue => return Some(boxed(|| self.continue_login(command.body)).await),
            Id::Logout => {
                (self.user, self.report_login) = (None, None);
                raw! { "ok" => 1.0 }
            }
            Id::ConnectionStatus if self.is_unauthenticated() => {
                let nobody = raw! { "authenticatedUsers" => list![], "authenticatedUserRoles" => list![] };
                raw! { "authInfo" => nobody, "ok" => 1.0 }
            }
            Id::BuildInfo if self.is_unauthenticated() => {
                return Some(boxed(|| self.frontend.public_build_info()).await);
            }
            Id::ClusterStatus | Id::DiagnoseCluster if self.report_login.is_some() => {
                return Some(boxed(|| self.report(command)).await);
            }
            // Every command below this arm, and every one for the router, needs a login.
            _ if self.is_unauthenticated() => return Some(Err(needs_login(name))),
            _ if is_for_fail_point(command) => {
                let Frontend { fail_points, router, .. } = &*self.frontend;
                return Some(boxed(|| fail_points.configure(&router.cluster, command)).await);
            }
            Id::ServerStatus => return Some(boxed(|| self.server_status(command)).await),
            Id::IsDbGrid => raw! { "isdbgrid" => 1, "ok" => 1.0 },
            Id::WhatsMyUri => raw! { "you" => self.peer.to_string(), "ok" => 1.0 },
            _ => return None,
        }))
    }

    async fn server_status(&self, command: &Command<'_>) -> Result<DocBuf> {
        if let Some(user) = &self.user {
            Rules { user, privileges: &user.privileges.load(), command }.declared()?;
        }
        Ok(self.frontend.server_status(command.body).await)
    }

    async fn hello(&mut self, command: &Command<'_>) -> Result<DocBuf> {
        let body = command.body;
        // An awaited `hello` could wait for days, and a large one would use the memory budget all that time.
        if body.bytes().len() > SMALL_BYTES || !command.sequences.is_empty() {
            return Err(Error::new(Code::INVALID_LENGTH, "a hello must fit 16 KiB"));
        }
        let is_balanced = body.flag("loadBalanced");
        if is_balanced {
            self.opened.get_or_insert_default();
        } else if self.port == Port::ProxyProtocol && self.opened.is_none() {
            let cause =
                "this connection came through a load balancer, where cursors and transactions would fail";
            return Err(Error::new(
                Code::LOAD_BALANCER_MISMATCH,
                format!("{cause}; add loadBalanced=true to the URI"),
            ));
        }
        match (body.doc("topologyVersion"), body.get("maxAwaitTimeMS").map(|wait| wait.as_int())) {
            (None, None) => {}
            (Some(seen), Some(Some(wait @ 0..)))
                if seen.get("processId") == self.topology_version().doc().get("processId") =>
            {
                let wait = tokio::time::timeout(Duration::from_millis(wait as u64), self.members_changed());
                self.frontend.leaving.run_until_cancelled(wait).await;
            }
            (Some(_), Some(Some(0..))) => {}
            _ => {
                return Err(Error::new(
                    Code::BAD_VALUE,
                    "an awaitable hello needs a topologyVersion, and a maxAwaitTimeMS of 0 or more",
                ));
            }
        }
        if self.frontend.leaving.is_cancelled() {
            let leaving = Error::new(Code::SHUTTING_DOWN, "this proxy is stopping; use another").to_reply();
            return Ok(leaving.doc().with("topologyVersion", self.topology_version()));
        }
        let mechanisms = match body.str("saslSupportedMechs") {
            Some(user) => self.mechanisms_of(user).await,
            None => None,
        };
        // If a speculative login fails, the driver logs in the ordinary way, and then learns why.
        let login = match body.doc("speculativeAuthenticate") {
            Some(start) => self.start_login(start.str("db").unwrap_or(command.database), start).await.ok(),
            None => None,
        };
        let accepted = body
            .array("compression")
            .values()
            .filter(|name| name.as_str().and_then(Compressor::named).is_some());
        let wire_version =
            self.frontend.router.cluster.wire_version().unwrap_or(WIRE_VERSION_MAX).min(WIRE_VERSION_MAX);
        let set = self.member().map(Member::describe);
        self.changes_told = set.as_ref().map(|set| set.changes);
        let reply = raw! {
            if command.id == Id::Hello { "isWritablePrimary" } else { "ismaster" } => set.as_ref().is_none_or(|set| set.is_primary),
            "helloOk" => body.flag("helloOk").then_some(true),
            "msg" => set.is_none().then_some("isdbgrid"),
            "topologyVersion" => self.topology_version(),
            "serviceId" => is_balanced.then_some(self.frontend.process),
            "maxBsonObjectSize" => DOCUMENT_BYTES_MAX as i32,
            "maxMessageSizeBytes" => MESSAGE_BYTES_MAX as i32,
            "maxWriteBatchSize" => WRITE_BATCH_MAX as i32,
            "localTime" => bson::DateTime::now(),
            "logicalSessionTimeoutMinutes" => (SESSION_TIMEOUT.as_secs() / 60) as i32,
            "connectionId" => self.id,
            "minWireVersion" => 0,
            "maxWireVersion" => wire_version,
            "compression" => Some(accepted.collect::<List>()).filter(|accepted| !accepted.is_empty()),
            "saslSupportedMechs" => mechanisms,
            "speculativeAuthenticate" => login.map(|login| login.doc().without(&["ok"]).finish()),
            "ok" => 1.0,
        };
        Ok(match set {
            Some(set) => reply.into_builder().extend(set.fields.doc()).finish(),
            None => reply,
        })
    }

    fn member(&self) -> Option<&Member> {
        self.frontend.member.as_ref().filter(|_| self.port == Port::ReplicaSet)
    }

    /// Returns once this connection has news to hear. A router never has any.
    async fn members_changed(&self) {
        match (self.member(), self.changes_told) {
            (Some(member), Some(told)) => member.changed_since(told).await,
            (Some(_), None) => {}
            (None, _) => std::future::pending().await,
        }
    }

    /// The proxy's `topologyVersion` changes only when it sends drivers away, or when its set's members change.
    pub(super) fn topology_version(&self) -> DocBuf {
        let counter =
            self.member().map_or(0, Member::changes) + i64::from(self.frontend.leaving.is_cancelled());
        raw! { "processId" => self.frontend.process, "counter" => counter }
    }
}
