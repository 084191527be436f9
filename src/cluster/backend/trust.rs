//! Keeps requests and jobs off a shard until its gate has shown that it is the right replica set.
//!
//! A set can come back from a restore only after all its members were gone. So after each such outage, only
//! `Lane::Lease` and `Lane::Release` reach the set until its gate has been read again.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::core::error::Error;

#[derive(Default)]
pub struct Trust {
    /// Derived from `state`, so that a request needn't take the lock.
    is_withheld: AtomicBool,
    state: Mutex<State>,
    doubted: Notify,
}

#[derive(Default)]
struct State {
    /// Whether the set has a lease. Without one nothing reads its gate, so an outage must not block it.
    is_guarded: bool,
    outages: u64,
    /// The value of `outages` just before the last read that found the gate in order.
    cleared: Option<u64>,
    refusal: Option<Error>,
    failure: Option<Error>,
}

impl Trust {
    pub fn set_guarded(&self, is_guarded: bool) {
        self.change(|state| state.is_guarded = is_guarded);
    }

    /// Counts the outages. Call this before reading the gate, and pass the result to [`Trust::clear`].
    pub fn outages(&self) -> u64 {
        self.state.lock().outages
    }

    pub(super) fn clear(&self, outages: u64) {
        self.change(|state| (state.cleared, state.refusal) = (Some(outages), None));
    }

    /// Requests fail at once with this cause, until the set is cleared.
    pub fn refuse(&self, cause: Error) {
        self.change(|state| state.refusal = Some(cause));
    }

    pub fn refusal(&self) -> Option<Error> {
        self.state.lock().refusal.clone()
    }

    /// Why the last step of the lease failed, if it did.
    pub fn failure(&self) -> Option<Error> {
        self.state.lock().failure.clone()
    }

    pub fn set_failure(&self, failure: Option<Error>) {
        self.state.lock().failure = failure;
    }

    pub fn has_been_cleared(&self) -> bool {
        self.state.lock().cleared.is_some()
    }

    pub fn is_withheld(&self) -> bool {
        self.is_withheld.load(Relaxed)
    }

    pub async fn doubted(&self) {
        self.doubted.notified().await;
    }

    pub(super) fn doubt(&self) {
        self.change(|state| state.outages += 1);
        self.doubted.notify_one();
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let is_in_doubt = state.is_guarded && state.cleared != Some(state.outages);
        self.is_withheld.store(is_in_doubt || state.refusal.is_some(), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sight_from_before_an_outage_settles_no_doubt() {
        let trust = Trust::default();
        trust.set_guarded(true);
        let before = trust.outages();
        trust.doubt();
        trust.clear(before);
        assert!(trust.is_withheld());
        trust.clear(trust.outages());
        assert!(!trust.is_withheld());
    }
}
