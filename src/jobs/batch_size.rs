//! How many documents a job puts in one transaction.

use std::time::Duration;

use crate::wire::batches;

const FIRST: usize = 1000;
/// Each commit costs several waits, but a larger one would hold up the shard's replication.
pub const MOST: usize = 4000;
const QUICK: Duration = Duration::from_millis(200);
const SLOW: Duration = Duration::from_secs(1);

/// Grows while the shard is quick, and shrinks long before a transaction could time out.
pub struct BatchSize {
    size: usize,
    most: usize,
}

impl Default for BatchSize {
    fn default() -> Self {
        BatchSize { size: FIRST, most: MOST }
    }
}

impl BatchSize {
    /// For work that is slowed by a pause after each batch, which larger batches would undo.
    pub fn steady() -> Self {
        BatchSize { size: FIRST, most: FIRST }
    }

    pub fn get(&self) -> usize {
        self.size
    }

    /// The first of `items` that make a batch of at most `bytes_max`, or `None` if there are none.
    pub fn first<'i, T>(
        &self,
        items: &'i [T],
        bytes_max: usize,
        bytes: impl Fn(&T) -> usize,
    ) -> Option<&'i [T]> {
        batches(&items[..items.len().min(self.size)], bytes_max, bytes).next()
    }

    /// A batch of `documents` was committed. A small one says nothing of how a large one would do.
    pub fn took(&mut self, documents: usize, time: Duration) {
        if time < QUICK {
            self.size = self.size.max(documents * 2).min(self.most);
        } else if time > SLOW {
            // A shard whose commits are slow at any size must still get on.
            self.size = (self.size / 2).max(FIRST).min(self.most);
        }
    }

    /// After a batch was too large for the shard. False if none can be smaller.
    pub fn halve_for_good(&mut self) -> bool {
        let can = self.size > 1;
        self.size = self.size.div_ceil(2);
        self.most = self.size;
        can
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(size: &mut BatchSize, millis: u64) -> usize {
        size.took(size.get(), Duration::from_millis(millis));
        size.get()
    }

    #[test]
    fn it_follows_the_shards_speed_within_bounds() {
        let mut size = BatchSize::default();
        size.took(3, Duration::ZERO);
        assert_eq!(size.get(), FIRST);
        let sizes = [50, 500, 50, 50, 2000, 2000, 2000].map(|millis| after(&mut size, millis));
        assert_eq!(after(&mut BatchSize::steady(), 50), FIRST);
        assert_eq!(sizes, [2000, 2000, 4000, 4000, 2000, 1000, 1000]);
    }

    #[test]
    fn it_never_returns_to_a_size_that_was_too_large() {
        let mut size = BatchSize::default();
        assert!(size.halve_for_good());
        assert_eq!([50, 2000].map(|millis| after(&mut size, millis)), [500, 500]);
        while size.halve_for_good() {}
        assert_eq!(size.get(), 1);
    }
}
