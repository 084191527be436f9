//! Whole frames over TCP, for clients and backends alike.

use std::io::{self, ErrorKind};

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::wire::{Outgoing, frame_length};

/// What an idle socket keeps. A larger frame gets a buffer of its own, which leaves with it.
const READ_BUFFER_BYTES: usize = 4096;
/// Up to here, copying a frame's parts together is cheaper than a system call for each.
const JOINED_BYTES_MAX: usize = 64 * 1024;

pub struct Socket {
    stream: TcpStream,
    buffer: BytesMut,
}

impl Socket {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Socket { stream, buffer: BytesMut::new() })
    }

    /// A frame with an impossible length is `InvalidData`.
    pub async fn read(&mut self) -> io::Result<Bytes> {
        let size = loop {
            match frame_length(&self.buffer).map_err(|cause| io::Error::new(ErrorKind::InvalidData, cause))? {
                Some(size) => break size,
                None => self.fill(READ_BUFFER_BYTES - self.buffer.len()).await?,
            }
        };
        while self.buffer.len() < size {
            self.fill(size - self.buffer.len()).await?;
        }
        let frame = self.buffer.split_to(size).freeze();
        if size > READ_BUFFER_BYTES {
            self.buffer = BytesMut::from(&self.buffer[..]);
        }
        Ok(frame)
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
            return self.stream.write_all(&joined).await;
        }
        for part in frame.parts() {
            self.stream.write_all(part).await?;
        }
        Ok(())
    }

    /// Whether a socket at rest is still open. It costs no system call unless the peer has acted.
    pub fn is_quiet(&self) -> bool {
        matches!(self.stream.try_read(&mut [0]), Err(error) if error.kind() == ErrorKind::WouldBlock)
    }

    /// Ends when the peer hangs up without having sent more.
    pub async fn closed(&self) {
        if !self.buffer.is_empty() || matches!(self.stream.peek(&mut [0]).await, Ok(1)) {
            std::future::pending().await
        }
    }
}
