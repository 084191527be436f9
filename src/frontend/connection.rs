//! One client's connection: read a frame, run it, write the reply.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::net::TcpStream;

use super::Frontend;
use super::hello::{is_awaited, is_hello};
use crate::command::Command;
use crate::error::{Code, Error, is_state_change};
use crate::socket::Socket;
use crate::wire::{DocBuf, Frame, Header, List, Message, Outgoing};

/// The document sequences that stay beside the body.
const BATCHES: [&str; 5] = ["documents", "updates", "deletes", "ops", "nsInfo"];

pub struct Connection {
    pub(super) frontend: Arc<Frontend>,
    pub(super) peer: SocketAddr,
    pub(super) id: i32,
    /// The `appName` of the client's handshake.
    application: Option<Box<str>>,
    socket: Socket,
    replies: i32,
}

impl Connection {
    pub fn new(frontend: Arc<Frontend>, stream: TcpStream, peer: SocketAddr, id: i32) -> io::Result<Self> {
        Ok(Connection { frontend, peer, id, application: None, socket: Socket::new(stream)?, replies: 0 })
    }

    pub async fn serve(mut self) {
        let frontend = self.frontend.clone();
        let _open = frontend.metrics.connection();
        if let Err(error) = self.serve_requests(&frontend).await
            && error.kind() == ErrorKind::InvalidData
        {
            tracing::info!(client = %self.peer, %error, "closed a connection that sent a broken frame");
        }
    }

    async fn serve_requests(&mut self, frontend: &Frontend) -> io::Result<()> {
        let mut draining = std::pin::pin!(frontend.draining.child_token().cancelled_owned());
        loop {
            let frame = tokio::select! {
                biased;
                () = &mut draining => return Ok(()),
                frame = self.socket.read() => frame?,
            };
            frontend.metrics.traffic(self.id).received(frame.len());
            // Nothing in a broken frame can be trusted, not even that it wants a reply.
            let frame =
                Frame::decode(frame).map_err(|cause| io::Error::new(ErrorKind::InvalidData, cause))?;
            // Boxed, so that an idle connection doesn't carry the state of a request.
            Box::pin(self.answer(frame)).await?;
        }
    }

    async fn answer(&mut self, Frame { header, mut message }: Frame) -> io::Result<()> {
        let checked = message.validate().map_err(|cause| Error::new(Code::INVALID_BSON, cause));
        fold_sequences(&mut message);
        let command = match checked.and_then(|()| Command::parse(&message)) {
            Ok(command) => command,
            Err(error) => return self.reply(header, error.to_reply(), false).await.map(drop),
        };
        if self.replies == 0 && is_hello(&command) {
            let application = command.body.doc("client").and_then(|client| client.doc("application"));
            self.application = application.and_then(|application| application.str("name")).map(Box::from);
        }
        let (mut request, mut command) = (header, command);
        let awaiting =
            is_awaited(&command).then(|| message.body.doc().with("topologyVersion", self.topology_version()));
        loop {
            let reply = self.run(&command, header).await?;
            let streams =
                header.exhaust_allowed && !header.more_to_come && !self.frontend.draining.is_cancelled();
            let goes_on = streams
                && match command.name {
                    "getMore" => reply.doc().cursor_id() != 0,
                    _ => awaiting.is_some() && reply.doc().flag("ok"),
                };
            let cursor = reply.doc().cursor_id();
            let sent = self.reply(request, reply, goes_on).await;
            if sent.is_err() && goes_on {
                // Its client can't tell which batches it has missed, so it can never go on.
                self.frontend.router.cursors.abandon(cursor).await;
            }
            request.id = sent?;
            if !goes_on {
                return Ok(());
            }
            // The client now has our version, whichever it sent.
            command.body = awaiting.as_ref().map_or(command.body, DocBuf::doc);
        }
    }

    async fn run(&self, command: &Command<'_>, header: Header) -> io::Result<DocBuf> {
        let router = &self.frontend.router;
        self.frontend.metrics.traffic(self.id).count(command);
        let failure = self.frontend.fail_point.failure_for(command.name, self.application.as_deref());
        if let Some(failure) = &failure
            && let Some(reply) = Box::pin(failure.before(command)).await?
        {
            return Ok(router.stamp(reply));
        }
        let running = async {
            match self.answer_locally(command, header).await {
                Some(result) => router.stamp(result.unwrap_or_else(|error| error.to_reply())),
                None => router.run(command).await,
            }
        };
        // As on mongod, a read ends when its client leaves, and a write runs to its end.
        let is_read = match command.name {
            "aggregate" => {
                !command.body.array("pipeline").docs().any(|stage| stage.has("$out") || stage.has("$merge"))
            }
            name => matches!(name, "find" | "count" | "distinct") || is_hello(command),
        };
        let ends_with_client = is_read && !header.more_to_come && !command.in_transaction;
        let reply = tokio::select! {
            biased;
            reply = running => reply,
            () = self.socket.closed(), if ends_with_client => return Err(ErrorKind::UnexpectedEof.into()),
        };
        self.frontend.metrics.request(reply.doc().flag("ok"));
        let reply = self.as_own_topology(reply);
        Ok(match failure {
            Some(failure) => failure.after(reply),
            None => reply,
        })
    }

    /// A driver takes "not primary" as news about the server that said it, and would stop using us
    /// until our next heartbeat. With our unchanged `topologyVersion` it keeps the error, and us.
    fn as_own_topology(&self, reply: DocBuf) -> DocBuf {
        let concern_error = reply.doc().doc("writeConcernError");
        if !concern_error.unwrap_or(reply.doc()).int("code").is_some_and(is_state_change) {
            return reply;
        }
        let version = self.topology_version();
        let concern_error = concern_error.map(|error| error.with("topologyVersion", &version));
        reply.doc().with("writeConcernError", concern_error).doc().with("topologyVersion", version)
    }

    /// Gives the reply's own id.
    async fn reply(&mut self, request: Header, body: DocBuf, more_to_come: bool) -> io::Result<i32> {
        self.replies = self.replies.wrapping_add(1);
        if !request.more_to_come {
            let header = Header { id: self.replies, response_to: request.id, more_to_come, ..request };
            let frame = Outgoing::new(header, body, &[])?;
            self.frontend.metrics.traffic(self.id).sent(frame.size());
            self.socket.write(&frame).await?;
        }
        Ok(self.replies)
    }
}

/// Any array may travel as a sequence, but the planner reads only batches of writes from there.
fn fold_sequences(message: &mut Message) {
    for sequence in
        message.sequences.extract_if(.., |sequence| !BATCHES.iter().any(|name| sequence.name == name))
    {
        message.body =
            message.body.doc().without(&[]).put(&sequence.name, sequence.docs().collect::<List>()).finish();
    }
}
