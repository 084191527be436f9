//! Frames over TCP or TLS, for clients and backends alike.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsStream;
use tokio_util::either::Either;

use crate::wire::{Outgoing, frame_length};

/// What an idle socket keeps. A larger frame gets a buffer of its own, which leaves with it.
const READ_BUFFER_BYTES: usize = 4096;
/// Up to here, copying a frame's parts together is cheaper than a system call for each.
const JOINED_BYTES_MAX: usize = 64 * 1024;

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
                None => self.fill(READ_BUFFER_BYTES - self.buffer.len()).await?,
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

    /// The frame must be buffered.
    pub fn take(&mut self, size: usize) -> Bytes {
        let frame = self.buffer.split_to(size).freeze();
        if size > READ_BUFFER_BYTES {
            self.buffer = BytesMut::from(&self.buffer[..]);
        }
        frame
    }

    /// Reads past this many bytes without keeping them.
    pub async fn skip(&mut self, mut size: usize) -> io::Result<()> {
        while size > self.buffer.len() {
            size -= self.buffer.len();
            self.buffer.clear();
            self.fill(READ_BUFFER_BYTES).await?;
        }
        self.buffer.advance(size);
        Ok(())
    }

    async fn fill(&mut self, room: usize) -> io::Result<()> {
        self.buffer.reserve(room);
        match self.stream.read_buf(&mut self.buffer).await? {
            0 => Err(io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed")),
            _ => Ok(()),
        }
    }

    pub async fn write(&mut self, frame: &Outgoing) -> io::Result<()> {
        if frame.size() <= JOINED_BYTES_MAX {
            let mut joined = Vec::with_capacity(frame.size());
            frame.parts().for_each(|part| joined.extend_from_slice(part));
            return self.write_part(&joined).await;
        }
        for part in frame.parts() {
            self.write_part(part).await?;
        }
        Ok(())
    }

    pub async fn write_part(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.write_all(bytes).await?;
        self.stream.flush().await
    }

    /// From now on, the current runtime hears of its traffic, and no longer the one that did.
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
        if !self.buffer.is_empty() || self.fill(1).await.is_ok() {
            std::future::pending().await
        }
    }
}
