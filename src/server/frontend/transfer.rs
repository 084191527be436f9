//! Moves frames to and from clients, within one memory budget that all large frames share.

use std::io::{self, ErrorKind};
use std::pin::pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use futures_util::poll;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use super::Counted;
use crate::core::error::{Code, Error};
use crate::core::wire::{Header, Outgoing, Preview};
use crate::support::future::boxed;
use crate::support::socket::Socket;

/// Frames up to this size need no room in the budget, so no other client can delay them. This is
/// also the most that a client may send before it has logged in.
pub const SMALL_BYTES: usize = 16 * 1024;
/// A frame in transit must advance by this much within `PATIENCE_SECONDS`, or within one second if other
/// frames are waiting for room.
const STEP_BYTES: usize = 1024 * 1024;
const PATIENCE_SECONDS: u32 = 60;
const ROOM_WAIT: Duration = Duration::from_secs(3);

pub struct Budget {
    megabytes: usize,
    /// Each permit stands for 1 KiB of the budget.
    room: Semaphore,
    /// The number of frames that found no room in the budget.
    wanting: AtomicUsize,
}

pub enum Received<'a> {
    /// The frame keeps its room in the budget until the request has ended.
    Frame(Bytes, Option<SemaphorePermit<'a>>),
    /// The frame's bytes were read and discarded, so the connection can go on.
    Refused(Header, Error),
}

impl Budget {
    pub fn new(megabytes: usize) -> Budget {
        Budget { megabytes, room: Semaphore::new(megabytes * 1024), wanting: AtomicUsize::new(0) }
    }

    /// Reads a frame of this size, which has begun to arrive.
    pub async fn receive(
        &self,
        socket: &mut Socket,
        size: usize,
        is_unauthenticated: bool,
    ) -> io::Result<Received<'_>> {
        if socket.buffered().len() < size.min(SMALL_BYTES) {
            boxed(|| async { self.in_time(pin!(socket.fill_to(size.min(SMALL_BYTES)))).await }).await?;
        }
        let preview = Preview::of(&socket.buffered()[..size.min(SMALL_BYTES)]);
        match size + preview.unpacked_bytes {
            0..=SMALL_BYTES => Ok(Received::Frame(socket.take(size), None)),
            _ => boxed(|| self.receive_large(socket, size, preview, is_unauthenticated)).await,
        }
    }

    async fn receive_large(
        &self,
        socket: &mut Socket,
        size: usize,
        preview: Preview,
        is_unauthenticated: bool,
    ) -> io::Result<Received<'_>> {
        let room = match is_unauthenticated {
            true => Err(Error::new(Code::UNAUTHORIZED, "a message over 16 KiB requires authentication")),
            false => self.room_for(size + preview.unpacked_bytes).await,
        };
        let steps = (0..size).step_by(STEP_BYTES).map(|start| (start, size.min(start + STEP_BYTES)));
        match room {
            Ok(room) => {
                socket.expect(size);
                for (_, end) in steps {
                    self.in_time(pin!(socket.fill_to(end))).await?;
                }
                Ok(Received::Frame(socket.take(size), Some(room)))
            }
            Err(error) => {
                for (start, end) in steps {
                    self.in_time(pin!(socket.skip(end - start))).await?;
                }
                Ok(Received::Refused(preview.header, error))
            }
        }
    }

    async fn room_for(&self, bytes: usize) -> Result<SemaphorePermit<'_>, Error> {
        if let Ok(room) = self.room.try_acquire_many(kibibytes(bytes)) {
            return Ok(room);
        }
        let _wanting = self.want();
        timeout(ROOM_WAIT, self.room.acquire_many(kibibytes(bytes)))
            .await
            .ok()
            .and_then(Result::ok)
            .ok_or_else(|| {
                let cause =
                    format!("large messages fill this proxy's max_buffered_mb of {} MiB", self.megabytes);
                Error::new(
                    Code::OUT_OF_MEMORY,
                    format!("{cause}, so this one was not run; try again, or raise it"),
                )
            })
    }

    pub async fn send(&self, socket: &mut Socket, frame: &Outgoing<'_>) -> io::Result<()> {
        match frame.size() {
            0..=SMALL_BYTES => self.in_time(pin!(socket.write(frame))).await,
            _ => boxed(|| self.send_large(socket, frame)).await,
        }
    }

    async fn send_large(&self, socket: &mut Socket, frame: &Outgoing<'_>) -> io::Result<()> {
        // The reply is already in memory, so waiting for room would save nothing. If there is none, all slow
        // transfers get the short timeout, including this one.
        let _room = self.room.try_acquire_many(kibibytes(frame.size())).map_err(|_| self.want());
        if frame.size() <= STEP_BYTES {
            return self.in_time(pin!(socket.write(frame))).await;
        }
        for part in frame.parts() {
            for step in part.chunks(STEP_BYTES) {
                self.in_time(pin!(socket.write_part(step))).await?;
            }
        }
        Ok(())
    }

    async fn in_time(&self, mut step: impl Future<Output = io::Result<()>> + Unpin) -> io::Result<()> {
        // Most steps finish at once, and so need no timer.
        if let Poll::Ready(result) = poll!(&mut step) {
            return result;
        }
        for _ in 0..PATIENCE_SECONDS {
            match timeout(Duration::from_secs(1), &mut step).await {
                Ok(result) => return result,
                Err(_) if self.wanting.load(Relaxed) > 0 => break,
                Err(_) => {}
            }
        }
        Err(io::Error::new(ErrorKind::TimedOut, "it stalled in the middle of a message"))
    }

    fn want(&self) -> Counted<'_> {
        Counted::new(&self.wanting).0
    }
}

fn kibibytes(bytes: usize) -> u32 {
    bytes.div_ceil(1024) as u32
}
