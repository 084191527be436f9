//! Bounds the memory of the requests that are merging shards' results.
//!
//! A merge reserves memory as its shards' replies announce their sizes, and leaves a reply unread until it
//! has enough. Merges that all want more could wait for each other for ever, so one at a time may go beyond
//! the limit. What a merge holds at once is bounded, and so is that excess.

use std::pin::pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Mutex as Turn, MutexGuard, Semaphore};
use tokio::time::{Instant, timeout_at};

use crate::core::error::{Code, Error};
use crate::core::wire::DOCUMENT_BYTES_MAX;

/// A reply up to this size isn't counted, since it has arrived by the time that its size is known.
const FREE_BYTES: usize = 16 * 1024;
/// Merges that need at most this much have a pool of their own, so that large ones can't hold them up.
const SMALL_KIB: usize = 4 * 1024;
/// A merge that waits for memory gives up once no other large merge has ended for this long.
const PATIENCE: Duration = Duration::from_secs(30);

/// The memory that all merges share: half of `max_buffered_mb`. `small` and `large` count it in KiB.
pub struct MergeMemory {
    megabytes: usize,
    small: Semaphore,
    large: Semaphore,
    excess: Semaphore,
    /// Merges with no share of `large` yet queue here, so that those under way get memory first, and end.
    door: Turn<()>,
    /// Refused merges take turns here to read their replies, since only those name the cursors to kill.
    discarding: Turn<()>,
    ended: AtomicU64,
}

/// One request's reservation of merge memory, which it keeps until it ends.
pub struct Room<'a> {
    memory: &'a MergeMemory,
    deadline: Option<Instant>,
    usage: Mutex<Usage>,
    waiting: Turn<()>,
}

#[derive(Default)]
struct Usage {
    /// The largest reply of each source.
    largest: Vec<(u16, usize)>,
    received: usize,
    small_kib: usize,
    large_kib: usize,
    exceeds: bool,
    is_refused: bool,
}

impl MergeMemory {
    pub fn new(megabytes: usize) -> Self {
        MergeMemory {
            megabytes,
            small: Semaphore::new(megabytes * 1024 / 8),
            large: Semaphore::new(megabytes * 1024 / 8 * 3),
            excess: Semaphore::new(1),
            door: Turn::new(()),
            discarding: Turn::new(()),
            ended: AtomicU64::new(0),
        }
    }

    /// Starts an empty reservation for a request, which waits for memory until `deadline` at most.
    pub fn room(&self, deadline: Option<Instant>) -> Room<'_> {
        Room { memory: self, deadline, usage: Mutex::default(), waiting: Turn::new(()) }
    }
}

impl Usage {
    /// A merge holds one reply from each source and one batch of its own, each with a copy at times.
    fn needed_kib(&self) -> usize {
        let replies: usize = self.largest.iter().map(|(_, bytes)| bytes).sum();
        (2 * (replies + self.received.min(DOCUMENT_BYTES_MAX))).div_ceil(1024)
    }

    fn lacking_kib(&self) -> usize {
        if self.exceeds { 0 } else { self.needed_kib().saturating_sub(self.small_kib + self.large_kib) }
    }
}

impl Room<'_> {
    /// Counts a reply that has begun to arrive. Unless it fits, call [`Room::wait`] before reading it.
    pub fn fits(&self, source: u16, bytes: usize) -> bool {
        if bytes <= FREE_BYTES {
            return true;
        }
        let mut usage = self.usage.lock();
        usage.received += bytes;
        match usage.largest.iter_mut().find(|(own, _)| *own == source) {
            Some((_, largest)) => *largest = bytes.max(*largest),
            None => usage.largest.push((source, bytes)),
        }
        let lacking = usage.lacking_kib();
        let take = |from: &Semaphore| from.try_acquire_many(lacking as u32).map(|room| room.forget()).is_ok();
        if usage.needed_kib() <= SMALL_KIB && take(&self.memory.small) {
            usage.small_kib += lacking;
        } else if take(&self.memory.large) {
            usage.large_kib += lacking;
        }
        usage.lacking_kib() == 0
    }

    /// Returns once the reply may be read. If there is a [`Room::refusal`], keep the result while reading it.
    pub async fn wait(&self, may_wait: bool) -> Option<MutexGuard<'_, ()>> {
        let _alone = self.waiting.lock().await;
        if may_wait && self.refusal().is_none() && self.grow_in_time().await {
            return None;
        }
        self.usage.lock().is_refused = true;
        Some(self.memory.discarding.lock().await)
    }

    async fn grow_in_time(&self) -> bool {
        let mut growing = pin!(self.grow());
        loop {
            let (ended, until) = (self.memory.ended.load(Relaxed), Instant::now() + PATIENCE);
            let limit = self.deadline.map_or(until, |deadline| deadline.min(until));
            if timeout_at(limit, &mut growing).await.is_ok() {
                return true;
            }
            if limit < until || self.memory.ended.load(Relaxed) == ended {
                return false;
            }
        }
    }

    async fn grow(&self) {
        let (lacking, is_new) = {
            let usage = self.usage.lock();
            (usage.lacking_kib(), usage.large_kib == 0)
        };
        if lacking == 0 {
            return;
        }
        let _door = if is_new { Some(self.memory.door.lock().await) } else { None };
        tokio::select! {
            biased;
            Ok(room) = self.memory.large.acquire_many(lacking as u32) => {
                room.forget();
                self.usage.lock().large_kib += lacking;
            }
            Ok(right) = self.memory.excess.acquire() => {
                right.forget();
                self.usage.lock().exceeds = true;
            }
        }
    }

    /// The error, if the request was refused memory. It must then drop its replies and fail.
    pub fn refusal(&self) -> Option<Error> {
        self.usage.lock().is_refused.then(|| {
            let cause = format!(
                "other requests that merge shards' results fill their half of this proxy's max_buffered_mb of {} MiB",
                self.memory.megabytes
            );
            Error::new(Code::OUT_OF_MEMORY, format!("{cause}; run fewer at once, or raise it"))
        })
    }
}

impl Drop for Room<'_> {
    fn drop(&mut self) {
        let (usage, memory) = (self.usage.get_mut(), self.memory);
        memory.small.add_permits(usage.small_kib);
        memory.large.add_permits(usage.large_kib);
        memory.excess.add_permits(usage.exceeds.into());
        if !usage.is_refused && (usage.exceeds || usage.large_kib > 0) {
            memory.ended.fetch_add(1, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    const MIB: usize = 1 << 20;

    #[tokio::test]
    async fn merges_that_all_want_more_go_on_one_by_one_and_leave_room_for_a_small_one() {
        let memory = MergeMemory::new(96);
        let [first, second] = [(); 2].map(|()| memory.room(None));
        assert!(first.fits(0, 4 * MIB) && second.fits(0, 4 * MIB));
        assert!(!first.fits(1, 16 * MIB) && !second.fits(1, 16 * MIB));
        assert!(first.wait(true).await.is_none());
        let mut waiting = pin!(second.wait(true));
        assert!((&mut waiting).now_or_never().is_none());
        assert!(memory.room(None).fits(0, MIB / 2));
        drop(first);
        assert!(waiting.await.is_none());
    }

    #[tokio::test]
    async fn a_merge_is_refused_at_its_deadline_and_all_room_comes_back() {
        let memory = MergeMemory::new(96);
        let (first, late) = (memory.room(None), memory.room(Some(Instant::now())));
        assert!(!first.fits(0, 16 * MIB) && first.wait(true).await.is_none());
        assert!(!late.fits(0, 16 * MIB) && late.wait(true).await.is_some());
        assert!(late.refusal().unwrap().to_string().contains("max_buffered_mb"));
        drop((first, late));
        assert_eq!((memory.large.available_permits(), memory.excess.available_permits()), (36 * 1024, 1));
    }
}
