//! Whether a copy that has failed goes on, begins again or gives up, without I/O.

use std::time::Duration;

use super::super::pace::is_overload;
use crate::core::error::{Code, Error};

/// So many failures with no checkpoint of the scan between them end a job, and so do so many restarts.
const FAILURES_MAX: u32 = 4;

#[derive(Default)]
pub struct Attempts {
    failures: u32,
    restarts: u32,
}

pub enum Recovery {
    /// Go on from the checkpoint.
    Resume,
    /// Roll the copy back, and begin again.
    Restart,
    GiveUp,
}

impl Attempts {
    /// The scan has stored a checkpoint, so a job that keeps gaining outlasts any number of failovers.
    pub fn note_gain(&mut self) {
        self.failures = 0;
    }

    /// `has_copy` is whether the catalog has one to go on with, and `is_reopening` whether that is what failed.
    pub fn after(&mut self, error: &Error, has_copy: bool, is_reopening: bool) -> Recovery {
        // There is no checkpoint, or the oplog no longer reaches back to it.
        let is_lost = error.is(Code::HISTORY_LOST);
        let is_cut_off = [Code::CURSOR_NOT_FOUND, Code::CURSOR_KILLED, Code::INTERRUPTED]
            .iter()
            .any(|&code| error.is(code));
        // Finding no checkpoint is no second failure.
        self.failures += u32::from(!(is_reopening && is_lost));
        let may_pass = is_lost || is_cut_off || error.is_transient() || is_overload(error);
        let resumes = has_copy && !is_lost;
        self.restarts += u32::from(!resumes);
        match may_pass && self.failures.max(self.restarts) < FAILURES_MAX {
            true if resumes => Recovery::Resume,
            true => Recovery::Restart,
            false => Recovery::GiveUp,
        }
    }

    /// Gives the pause before the next attempt.
    pub fn pause(&self) -> Duration {
        Duration::from_millis(500) * self.failures
    }
}
