//! What passes between the runner and a job that takes long.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::cluster::catalog::ProgressRecord;

#[derive(Clone, Default)]
pub struct Signals {
    /// Go back into the queue, if the job is a move that is only waiting.
    pub make_way: CancellationToken,
    /// Roll back for good, unless it is too late.
    pub cancelled: CancellationToken,
    pub progress: Arc<Mutex<ProgressRecord>>,
}

impl Signals {
    pub fn report(&self, step: &str) {
        step.clone_into(&mut self.progress.lock().step);
    }
}
