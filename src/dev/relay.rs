//! A TCP relay on loopback that cuts connections and delays requests, as a bad network would.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, OnceLock};

use bson::Document;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::{CancellationToken, DropGuard};

/// Where the body of an OP_MSG reply starts, after the header, the flags and the section's kind.
const BODY_OFFSET: usize = 21;

/// Passes MongoDB's messages to and from one server, on the current runtime, until it is dropped.
#[derive(Debug)]
pub struct Relay {
    address: SocketAddr,
    state: Arc<State>,
    _stop: DropGuard,
}

/// Keeps one request from its server. Dropping this delivers the request.
#[derive(Debug)]
pub struct Interception {
    trap: Arc<Trap>,
    _release: DropGuard,
}

#[derive(Debug, Default)]
struct State {
    links: Mutex<Vec<Arc<Link>>>,
    traps: Mutex<Vec<Arc<Trap>>>,
    editor: OnceLock<fn(&mut Document)>,
}

#[derive(Debug)]
struct Link {
    /// The first request, which names the application.
    handshake: OnceLock<Vec<u8>>,
    ended: CancellationToken,
}

#[derive(Debug, Default)]
struct Trap {
    text: String,
    caught: CancellationToken,
    hung_up: CancellationToken,
    released: CancellationToken,
}

impl Relay {
    /// Listens on a free port. While `server` is down, each connection is closed at once.
    pub async fn start(server: SocketAddr) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let (address, state, stop) =
            (listener.local_addr()?, Arc::<State>::default(), CancellationToken::new());
        let accepting = state.clone().accept(listener, server, stop.clone());
        tokio::spawn(stop.clone().run_until_cancelled_owned(accepting));
        Ok(Self { address, state, _stop: stop.drop_guard() })
    }

    /// Where clients connect.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Closes both ends of each connection whose handshake contains `text`, such as its `appName`.
    pub fn cut(&self, text: &str) {
        for link in self.state.links.lock().iter() {
            if link.handshake.get().is_some_and(|handshake| contains(handshake, text)) {
                link.ended.cancel();
            }
        }
    }

    /// Changes each later reply, so that the server can stand in for another version. The first editor stays.
    pub fn edit_replies(&self, editor: fn(&mut Document)) {
        self.state.editor.get_or_init(|| editor);
    }

    /// Holds back the next request that contains `text`. The server's end of its connection stays
    /// open meanwhile, even if the sender dies.
    pub fn intercept(&self, text: &str) -> Interception {
        let trap = Arc::new(Trap { text: text.to_owned(), ..Trap::default() });
        self.state.traps.lock().push(trap.clone());
        Interception { _release: trap.released.clone().drop_guard(), trap }
    }
}

impl Interception {
    /// Waits until a request is held.
    pub async fn caught(&self) {
        self.trap.caught.cancelled().await;
    }

    /// Closes the sender's end, now or when a request is caught, so that it never gets the reply.
    pub fn hang_up(&self) {
        self.trap.hung_up.cancel();
    }
}

impl State {
    async fn accept(self: Arc<Self>, listener: TcpListener, server: SocketAddr, stop: CancellationToken) {
        loop {
            let Ok((sender, _)) = listener.accept().await else { continue };
            let link = Arc::new(Link { handshake: OnceLock::new(), ended: stop.child_token() });
            self.links.lock().push(link.clone());
            let state = self.clone();
            tokio::spawn(async move {
                link.ended.run_until_cancelled(state.carry(&link, sender, server)).await;
                state.links.lock().retain(|other| !Arc::ptr_eq(other, &link));
            });
        }
    }

    async fn carry(&self, link: &Link, mut sender: TcpStream, server: SocketAddr) -> io::Result<()> {
        let mut server = TcpStream::connect(server).await?;
        sender.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let ((requests, mut to_sender), (mut replies, mut to_server)) = (sender.split(), server.split());
        let until_hung_up = async {
            let mut requests = BufReader::new(requests);
            loop {
                let request = read_message(&mut requests).await?;
                link.handshake.get_or_init(|| request.clone());
                if let Some(trap) = self.spring(&request) {
                    tokio::select! {
                        biased;
                        () = trap.hung_up.cancelled() => return io::Result::Ok((trap.clone(), request)),
                        () = trap.released.cancelled() => {}
                    }
                }
                to_server.write_all(&request).await?;
            }
        };
        let answering = async {
            loop {
                to_sender.write_all(&self.edited(read_message(&mut replies).await?)).await?;
            }
        };
        let (trap, request) = tokio::select! {
            held = until_hung_up => held?,
            ended = answering => return ended,
        };
        drop(sender);
        trap.released.cancelled().await;
        server.write_all(&request).await?;
        // A server that saw the connection close might not run the request.
        read_message(&mut server).await.map(drop)
    }

    fn edited(&self, reply: Vec<u8>) -> Vec<u8> {
        let edit = || {
            let (editor, (head, body)) = (self.editor.get()?, reply.split_at_checked(BODY_OFFSET)?);
            let mut body = Document::from_reader(body).ok()?;
            editor(&mut body);
            let body = body.to_vec().ok()?;
            Some([&((BODY_OFFSET + body.len()) as u32).to_le_bytes(), &head[4..], &body].concat())
        };
        edit().unwrap_or(reply)
    }

    fn spring(&self, request: &[u8]) -> Option<Arc<Trap>> {
        let mut traps = self.traps.lock();
        traps.retain(|trap| !trap.released.is_cancelled());
        let index = traps.iter().position(|trap| contains(request, &trap.text))?;
        traps[index].caught.cancel();
        Some(traps.remove(index))
    }
}

async fn read_message(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let length = stream.read_u32_le().await?;
    let mut message = length.to_le_bytes().to_vec();
    stream.take(length.saturating_sub(4).into()).read_to_end(&mut message).await?;
    Ok(message)
}

fn contains(bytes: &[u8], text: &str) -> bool {
    text.is_empty() || bytes.windows(text.len()).any(|window| window == text.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(text: &str) -> Vec<u8> {
        [&(text.len() as u32 + 4).to_le_bytes(), text.as_bytes()].concat()
    }

    /// Both ends of a connection over which `handshake` has gone.
    async fn link(relay: &Relay, server: &TcpListener, handshake: &str) -> (TcpStream, TcpStream) {
        let mut near = TcpStream::connect(relay.address()).await.unwrap();
        near.write_all(&message(handshake)).await.unwrap();
        let (mut far, _) = server.accept().await.unwrap();
        assert_eq!(read_message(&mut far).await.unwrap(), message(handshake));
        (near, far)
    }

    #[tokio::test]
    async fn it_cuts_only_the_named_connections_and_delivers_a_request_after_hanging_up() {
        let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let relay = Relay::start(server.local_addr().unwrap()).await.unwrap();
        let (mut near, mut far) = link(&relay, &server, "I am one").await;
        let mut cut = link(&relay, &server, "I am two").await;
        relay.cut("two");
        assert!(read_message(&mut cut.0).await.is_err() && read_message(&mut cut.1).await.is_err());
        far.write_all(&message("a reply")).await.unwrap();
        assert_eq!(read_message(&mut near).await.unwrap(), message("a reply"));

        let held = relay.intercept("write");
        near.write_all(&message("a write")).await.unwrap();
        held.caught().await;
        held.hang_up();
        assert!(read_message(&mut near).await.is_err());
        assert_eq!(far.try_read(&mut [0]).unwrap_err().kind(), io::ErrorKind::WouldBlock);
        drop(held);
        assert_eq!(read_message(&mut far).await.unwrap(), message("a write"));
    }
}
