//! One client's connection: read a frame, run it, write the reply.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::pin;
use std::task::Poll;

use futures_util::future::{Either, select};
use futures_util::poll;

use super::Frontend;
use super::client::Client;
use super::hello::{is_awaited, is_hello};
use super::transfer::Received;
use crate::core::command::{Command, CommandId};
use crate::core::error::{Code, Error};
use crate::core::wire::{DocBuf, Frame, Header, List, Message, Outgoing};
use crate::support::future::boxed;
use crate::support::socket::Socket;

/// These document sequences stay beside the body. Any other is folded into it.
const BATCHES: [&str; 5] = ["documents", "updates", "deletes", "ops", "nsInfo"];

pub struct Connection {
    socket: Socket,
    client: Client,
    replies: i32,
}

impl Connection {
    pub fn new(socket: Socket, client: Client) -> Self {
        Connection { socket, client, replies: 0 }
    }

    pub async fn serve(mut self) {
        let frontend = self.client.frontend.clone();
        let _open = frontend.totals.connection();
        if let Err(error) = self.serve_requests(&frontend).await
            && matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::TimedOut)
        {
            tracing::info!(client = %self.client.peer, %error, "closed a connection");
        }
        if let Some(opened) = self.client.opened.take() {
            boxed(|| opened.end(&frontend.router)).await;
        }
    }

    /// Answers the first request with this error.
    pub async fn refuse(mut self, error: Error) -> io::Result<()> {
        let (frontend, size) = (self.client.frontend.clone(), self.socket.next_size().await?);
        let header = match frontend.budget.receive(&mut self.socket, size, true).await? {
            Received::Frame(frame, _) => Frame::decode(frame).map_err(broken)?.header,
            Received::Refused(header, _) => header,
        };
        self.reply(header, error.to_reply(), false).await.map(drop)
    }

    async fn serve_requests(&mut self, frontend: &Frontend) -> io::Result<()> {
        // Polling the token takes locks. The first poll registers this task's waker, so no other is needed
        // until the proxy stops.
        let mut cancelled = pin!(frontend.closing.cancelled());
        let _ = poll!(&mut cancelled);
        let mut closing = poll_fn(|context| match frontend.is_stopping() {
            true => cancelled.as_mut().poll(context),
            false => Poll::Pending,
        });
        loop {
            let size = match select(&mut closing, pin!(self.socket.next_size())).await {
                Either::Left(_) => return Ok(()),
                Either::Right((size, _)) => size?,
            };
            frontend.totals.traffic(self.client.id).received(size);
            // The future is boxed, so that an idle connection doesn't carry the state of a request.
            boxed(|| self.serve_request(frontend, size)).await?;
        }
    }

    async fn serve_request(&mut self, frontend: &Frontend, size: usize) -> io::Result<()> {
        match frontend.budget.receive(&mut self.socket, size, self.client.is_unauthenticated()).await? {
            // Nothing in a broken frame can be trusted, not even that it wants a reply.
            Received::Frame(frame, _room) => self.answer(Frame::decode(frame).map_err(broken)?).await,
            Received::Refused(header, error) => {
                self.reply(Header { compressor: None, ..header }, error.to_reply(), false).await?;
                // The client may expect no reply, so only a closed connection tells it of the loss.
                match header.more_to_come || header.compressor.is_some() {
                    true => Err(broken(error)),
                    false => Ok(()),
                }
            }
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
            self.client.application =
                application.and_then(|application| application.str("name")).map(Box::from);
        }
        let (mut request, mut command) = (header, command);
        let awaiting = is_awaited(&command)
            .then(|| message.body.doc().with("topologyVersion", self.client.topology_version()));
        loop {
            let reply = self.run(&command, header).await?;
            let streams = header.exhaust_allowed
                && !header.more_to_come
                && !self.client.frontend.closing.is_cancelled();
            let goes_on = streams
                && match command.id {
                    CommandId::GetMore => reply.doc().cursor_id() != 0,
                    _ => awaiting.is_some() && reply.doc().flag("ok"),
                };
            let cursor = goes_on.then(|| reply.doc().cursor_id());
            let sent = self.reply(request, reply, goes_on).await;
            if let (Err(_), Some(cursor)) = (&sent, cursor) {
                // The client can't tell which batches it has missed, so the cursor can never be continued.
                boxed(|| self.client.frontend.router.cursors.abandon(cursor)).await;
            }
            request.id = sent?;
            if !goes_on {
                return Ok(());
            }
            // The client now has the proxy's `topologyVersion`, so the next round waits for a change of that.
            command.body = awaiting.as_ref().map_or(command.body, DocBuf::doc);
        }
    }

    /// As on mongod, a read ends when its client leaves, and a write runs to its end.
    async fn run(&mut self, command: &Command<'_>, header: Header) -> io::Result<DocBuf> {
        let ends_with_client = is_read(command) && !header.more_to_come && !command.in_transaction;
        // `select!` would copy the request's kilobytes of state twice, and so would `pin!`.
        let running = boxed(|| self.client.run(command, header));
        if !ends_with_client {
            return running.await;
        }
        match select(running, pin!(self.socket.closed())).await {
            Either::Left((reply, _)) => reply,
            Either::Right(_) => Err(ErrorKind::UnexpectedEof.into()),
        }
    }

    /// Sends a reply if the client expects one, and returns the reply's message id.
    async fn reply(&mut self, request: Header, body: DocBuf, more_to_come: bool) -> io::Result<i32> {
        self.replies = self.replies.wrapping_add(1);
        if !request.more_to_come {
            let header = Header { id: self.replies, response_to: request.id, more_to_come, ..request };
            let (frame, frontend) = (Outgoing::new(header, body, &[])?, &self.client.frontend);
            frontend.totals.traffic(self.client.id).sent(frame.size());
            frontend.budget.send(&mut self.socket, &frame).await?;
        }
        Ok(self.replies)
    }
}

pub fn is_read(command: &Command) -> bool {
    match command.id {
        CommandId::Aggregate => {
            !command.body.array("pipeline").docs().any(|stage| stage.has("$out") || stage.has("$merge"))
        }
        _ => command.spec().is_query || is_hello(command),
    }
}

fn broken(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, cause)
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
