//! Frames over TCP or TLS, for clients and backends alike.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use smallvec::SmallVec;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::TlsStream;
use tokio_util::either::Either;

use crate::core::wire::{Outgoing, frame_length};

/// The most that is read before a frame's length is known.
const FIRST_READ_BYTES: usize = 32 * 1024;
/// Up to here, copying a frame's parts together is cheaper than handing the kernel a list of them.
const JOINED_BYTES_MAX: usize = 2048;

thread_local! {
    /// Takes the start of each frame, so that an idle socket needs no buffer, and joins small ones for sending.
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; FIRST_READ_BYTES]);
}

pub struct Socket {
    stream: Either<TcpStream, Box<TlsStream<TcpStream>>>,
    buffer: BytesMut,
}

impl Socket {
    pub fn plain(stream: TcpStream) -> Self {
        Socket { stream: Either::Left(stream), buffer: BytesMut::new() }
    }

    pub fn encrypted(stream: impl Into<TlsStream<TcpStream>>) -> Self {
        Socket { stream: Either::Right(Box::new(stream.into())), buffer: BytesMut::new() }
    }

    pub async fn read(&mut self) -> io::Result<Bytes> {
        let size = self.next_size().await?;
        self.fill_to(size).await?;
        Ok(self.take(size))
    }

    /// Waits for the start of a frame. An impossible length is `InvalidData`.
    pub async fn next_size(&mut self) -> io::Result<usize> {
        loop {
            match frame_length(&self.buffer).map_err(|cause| io::Error::new(ErrorKind::InvalidData, cause))? {
                Some(size) => return Ok(size),
                None => poll_fn(|context| self.poll_some(context)).await?,
            }
        }
    }

    pub fn buffered(&self) -> &[u8] {
        &self.buffer
    }

    /// Makes room for a whole frame that will be read in steps.
    pub fn expect(&mut self, size: usize) {
        self.buffer.reserve(size.saturating_sub(self.buffer.len()));
    }

    pub async fn fill_to(&mut self, size: usize) -> io::Result<()> {
        while self.buffer.len() < size {
            self.fill(size - self.buffer.len()).await?;
        }
        Ok(())
    }

    /// Takes a frame of this size out of the buffer, where all of it must be already.
    pub fn take(&mut self, size: usize) -> Bytes {
        match size == self.buffer.len() {
            true => std::mem::take(&mut self.buffer).freeze(),
            false => self.buffer.split_to(size).freeze(),
        }
    }

    /// Reads past this many bytes without keeping them.
    pub async fn skip(&mut self, mut size: usize) -> io::Result<()> {
        while size > self.buffer.len() {
            size -= self.buffer.len();
            self.buffer.clear();
            poll_fn(|context| self.poll_some(context)).await?;
        }
        self.buffer = BytesMut::from(&self.buffer[size..]);
        Ok(())
    }

    async fn fill(&mut self, room: usize) -> io::Result<()> {
        self.buffer.reserve(room);
        more(self.stream.read_buf(&mut self.buffer).await?)
    }

    /// Adds what has arrived to the buffer, which grows by no more than that.
    fn poll_some(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        SCRATCH.with_borrow_mut(|scratch| {
            let mut read = ReadBuf::new(scratch);
            ready!(Pin::new(&mut self.stream).poll_read(context, &mut read))?;
            self.buffer.extend_from_slice(read.filled());
            Poll::Ready(more(read.filled().len()))
        })
    }

    pub async fn write(&mut self, frame: &Outgoing<'_>) -> io::Result<()> {
        let mut sent = 0;
        while sent < frame.size() {
            let written = poll_fn(|context| self.poll_write(context, frame, sent)).await?;
            more(written)?;
            sent += written;
        }
        self.stream.flush().await
    }

    /// Writes some of what follows the first `sent` bytes.
    fn poll_write(
        &mut self,
        context: &mut Context,
        frame: &Outgoing,
        sent: usize,
    ) -> Poll<io::Result<usize>> {
        if frame.size() <= JOINED_BYTES_MAX {
            return SCRATCH.with_borrow_mut(|scratch| {
                let mut end = 0;
                for part in frame.parts() {
                    scratch[end..][..part.len()].copy_from_slice(part);
                    end += part.len();
                }
                Pin::new(&mut self.stream).poll_write(context, &scratch[sent..end])
            });
        }
        let mut parts: SmallVec<[IoSlice; 6]> = frame.parts().map(IoSlice::new).collect();
        let mut rest = &mut parts[..];
        IoSlice::advance_slices(&mut rest, sent);
        match &mut self.stream {
            Either::Left(stream) => Pin::new(stream).poll_write_vectored(context, rest),
            Either::Right(encrypted) => Pin::new(encrypted).poll_write_vectored(context, rest),
        }
    }

    pub async fn write_part(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.write_all(bytes).await?;
        self.stream.flush().await
    }

    /// Moves the socket to the current runtime, which from now on polls it in place of the previous one.
    pub fn adopt(&mut self) -> io::Result<()> {
        let stream = match &mut self.stream {
            Either::Left(stream) => stream,
            Either::Right(encrypted) => encrypted.get_mut().0,
        };
        *stream = TcpStream::from_std(stream.as_fd().try_clone_to_owned()?.into())?;
        Ok(())
    }

    /// Whether a socket at rest is still open. It costs no system call unless the peer has acted.
    pub fn is_quiet(&self) -> bool {
        let stream = match &self.stream {
            Either::Left(stream) => stream,
            Either::Right(encrypted) => encrypted.get_ref().0,
        };
        matches!(stream.try_read(&mut [0]), Err(error) if error.kind() == ErrorKind::WouldBlock)
    }

    /// Ends when the peer hangs up without having sent more.
    pub async fn closed(&mut self) {
        if !self.buffer.is_empty() || poll_fn(|context| self.poll_some(context)).await.is_ok() {
            std::future::pending().await
        }
    }
}

fn more(bytes: usize) -> io::Result<()> {
    if bytes > 0 {
        Ok(())
    } else {
        Err(io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed"))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::net::TcpSocket;
    use tokio::time::timeout;

    use super::*;
    use crate::core::wire::{Frame, Header, Sequence};

    #[tokio::test]
    async fn frames_arrive_whole_through_a_full_buffer() {
        let (near, far) = (TcpSocket::new_v4().unwrap(), TcpSocket::new_v4().unwrap());
        near.set_send_buffer_size(1).unwrap();
        near.set_nodelay(true).unwrap();
        far.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let listener = far.listen(1).unwrap();
        let mut sender = Socket::plain(near.connect(listener.local_addr().unwrap()).await.unwrap());
        let mut receiver = Socket::plain(listener.accept().await.unwrap().0);
        // The frames fall on both sides of `JOINED_BYTES_MAX`.
        let docs: Vec<_> = (0..300).map(|n| raw! { "text" => format!("{n} ").repeat(n * 2) }).collect();
        let sending = async {
            for doc in &docs {
                let sequences = ["a", "b"].map(|name| Sequence::new(name, [doc.doc()]));
                sender
                    .write(&Outgoing::new(Header::default(), doc.clone(), &sequences).unwrap())
                    .await
                    .unwrap();
            }
        };
        let receiving = async {
            for doc in &docs {
                let message = Frame::decode(receiver.read().await.unwrap()).unwrap().message;
                assert_eq!(&message.body, doc);
                let sequences: Vec<_> =
                    message.sequences.iter().map(|own| (&own.name[..], &own.bytes)).collect();
                assert_eq!(sequences, [(&b"a"[..], doc.bytes()), (b"b", doc.bytes())]);
            }
        };
        timeout(Duration::from_secs(60), async { tokio::join!(sending, receiving) }).await.unwrap();
    }
}
