//! Has writes that pick the same document take turns, so that they don't all chase each first match.
//!
//! No result depends on this. It only spares the shards the attempts that would miss.

use std::hash::{BuildHasher, Hash, RandomState};

use tokio::sync::{Mutex, MutexGuard};

const STRIPES: usize = 1024;

pub struct Lines {
    hasher: RandomState,
    /// Held while a write is under way to a document that it has picked.
    picks: Box<[Mutex<()>]>,
    /// Held by the one that goes next, of the writes that have found their pick taken.
    lines: Box<[Mutex<()>]>,
}

impl Default for Lines {
    fn default() -> Self {
        let stripes = || (0..STRIPES).map(|_| Mutex::new(())).collect();
        Lines { hasher: RandomState::new(), picks: stripes(), lines: stripes() }
    }
}

impl Lines {
    /// Reserves a document. If it is taken, this waits for `turn` in the line of its `kind` and for that write to end,
    /// and gives `None`.
    pub async fn pick<'l>(
        &'l self,
        kind: impl Hash,
        document: impl Hash,
        turn: &mut Option<MutexGuard<'l, ()>>,
    ) -> Option<MutexGuard<'l, ()>> {
        let pick = &self.picks[self.hasher.hash_one(document) as usize % STRIPES];
        if let Ok(reserved) = pick.try_lock() {
            return Some(reserved);
        }
        if turn.is_none() {
            *turn = Some(self.lines[self.hasher.hash_one(kind) as usize % STRIPES].lock().await);
        }
        drop(pick.lock().await);
        None
    }
}
