//! Shares one run of some work among all who need a result from after they asked.

use std::sync::atomic::{AtomicU64, Ordering};

pub struct Fresh<T> {
    begun: AtomicU64,
    /// The last result, with the number of its run. Its lock is held during each run.
    last: tokio::sync::Mutex<Option<(u64, T)>>,
}

impl<T> Default for Fresh<T> {
    fn default() -> Self {
        Fresh { begun: AtomicU64::new(0), last: tokio::sync::Mutex::new(None) }
    }
}

impl<T: Clone> Fresh<T> {
    /// Gives the result of a run that began after this call, and runs `work` if there is none.
    pub async fn get(&self, work: impl Future<Output = T>) -> T {
        let begun = self.begun.load(Ordering::SeqCst);
        let mut last = self.last.lock().await;
        if let Some((_, result)) = last.as_ref().filter(|(number, _)| *number > begun) {
            return result.clone();
        }
        let number = self.begun.fetch_add(1, Ordering::SeqCst) + 1;
        last.insert((number, work.await)).1.clone()
    }
}
