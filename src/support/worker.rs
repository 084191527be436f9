//! The threads that serve clients.
//!
//! Each has a runtime of its own, so a request is read, forwarded and answered on one thread, and
//! wakes no other. Leases and jobs stay on the runtime that started the proxy, clear of that load.

use std::cell::Cell;
use std::io;
use std::sync::Arc;

use tokio::runtime::{Builder, Handle};
use tokio_util::sync::{CancellationToken, DropGuard};

thread_local!(static NUMBER: Cell<usize> = const { Cell::new(0) });

/// The worker threads. Dropping this ends all their tasks.
pub struct Workers {
    /// Each task holds a clone of its worker's `Arc`, so the reference count tells how many tasks a worker
    /// has.
    runtimes: Vec<Arc<Handle>>,
    _stop: DropGuard,
}

impl Workers {
    pub fn start(count: usize) -> io::Result<Workers> {
        let stop = CancellationToken::new();
        let mut workers = Workers { runtimes: Vec::new(), _stop: stop.clone().drop_guard() };
        for number in 1..=count {
            let (send, receive) = std::sync::mpsc::channel();
            let stop = stop.clone();
            std::thread::Builder::new().name(format!("clients-{number}")).spawn(move || {
                NUMBER.set(number);
                match Builder::new_current_thread().enable_all().build() {
                    Ok(runtime) => {
                        let _ = send.send(Ok(runtime.handle().clone()));
                        runtime.block_on(stop.cancelled());
                    }
                    Err(error) => drop(send.send(Err(error))),
                }
            })?;
            workers.runtimes.push(Arc::new(receive.recv().map_err(io::Error::other)??));
        }
        Ok(workers)
    }

    /// Runs the task on the worker with the fewest tasks.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Some(runtime) = self.runtimes.iter().min_by_key(|runtime| Arc::strong_count(runtime)) {
            let counted = runtime.clone();
            runtime.spawn(futures_util::FutureExt::map(task, |()| drop(counted)));
        }
    }
}

/// This thread's number, from 1. Any thread that is no worker has 0.
pub fn current() -> usize {
    NUMBER.get()
}
