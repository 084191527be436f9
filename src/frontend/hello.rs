//! The handshake, and the other commands that are about the connection itself.

use std::time::Duration;

use super::Frontend;
use super::connection::Connection;
use super::fail_point::is_for_fail_point;
use crate::command::Command;
use crate::error::{Code, Error, Result};
use crate::session::SESSION_TIMEOUT;
use crate::wire::{Compressor, DOCUMENT_BYTES_MAX, DocBuf, Header, List, MESSAGE_BYTES_MAX, WRITE_BATCH_MAX};

/// mongod 8.0, the newest whose commands the planner knows.
const WIRE_VERSION_MAX: i32 = 25;

pub fn is_hello(command: &Command) -> bool {
    matches!(command.name, "hello" | "isMaster" | "ismaster")
}

/// Whether the client wants to hear only after a change, or after `maxAwaitTimeMS`.
pub fn is_awaited(command: &Command) -> bool {
    is_hello(command) && command.body.has("maxAwaitTimeMS")
}

impl Connection {
    /// `None` if the command is for the router.
    pub(super) async fn answer_locally(
        &self,
        command: &Command<'_>,
        header: Header,
    ) -> Option<Result<DocBuf>> {
        Some(Ok(match command.name {
            _ if is_hello(command) => return Some(Box::pin(self.hello(command)).await),
            name if header.is_legacy => {
                let message =
                    format!("OP_QUERY is only for the handshake, not for {name}; upgrade the driver");
                return Some(Err(Error::new(Code::UNSUPPORTED_OP_QUERY, message)));
            }
            _ if is_for_fail_point(command) => {
                let Frontend { fail_point, router, .. } = &*self.frontend;
                return Some(Box::pin(fail_point.configure(&router.fence, command)).await);
            }
            "ping" | "logout" => raw! { "ok" => 1.0 },
            "serverStatus" => Box::pin(self.frontend.server_status(command.body)).await,
            "isdbgrid" => raw! { "isdbgrid" => 1, "ok" => 1.0 },
            "whatsmyuri" => raw! { "you" => self.peer.to_string(), "ok" => 1.0 },
            _ => return None,
        }))
    }

    async fn hello(&self, command: &Command<'_>) -> Result<DocBuf> {
        let body = command.body;
        match (body.doc("topologyVersion"), body.get("maxAwaitTimeMS").map(|wait| wait.as_int())) {
            (None, None) => {}
            (Some(seen), Some(Some(wait @ 0..)))
                if seen.get("processId") == self.topology_version().doc().get("processId") =>
            {
                let wait = tokio::time::sleep(Duration::from_millis(wait as u64));
                self.frontend.draining.run_until_cancelled(wait).await;
            }
            (Some(_), Some(Some(0..))) => {}
            _ => {
                return Err(Error::new(
                    Code::BAD_VALUE,
                    "an awaitable hello needs a topologyVersion, and a maxAwaitTimeMS of 0 or more",
                ));
            }
        }
        let accepted = body
            .array("compression")
            .values()
            .filter(|name| name.as_str().and_then(Compressor::named).is_some());
        let wire_version =
            self.frontend.router.fence.wire_version().unwrap_or(WIRE_VERSION_MAX).min(WIRE_VERSION_MAX);
        Ok(raw! {
            if command.name == "hello" { "isWritablePrimary" } else { "ismaster" } => true,
            "helloOk" => body.flag("helloOk").then_some(true),
            "msg" => "isdbgrid",
            "topologyVersion" => self.topology_version(),
            "maxBsonObjectSize" => DOCUMENT_BYTES_MAX as i32,
            "maxMessageSizeBytes" => MESSAGE_BYTES_MAX as i32,
            "maxWriteBatchSize" => WRITE_BATCH_MAX as i32,
            "localTime" => bson::DateTime::now(),
            "logicalSessionTimeoutMinutes" => (SESSION_TIMEOUT.as_secs() / 60) as i32,
            "connectionId" => self.id,
            "minWireVersion" => 0,
            "maxWireVersion" => wire_version,
            "compression" => Some(accepted.collect::<List>()).filter(|accepted| !accepted.is_empty()),
            "ok" => 1.0,
        })
    }

    /// It never changes while the proxy runs.
    pub(super) fn topology_version(&self) -> DocBuf {
        raw! { "processId" => self.frontend.process, "counter" => 0i64 }
    }
}
