//! The steps of a copy, what they give, and how it can fail.

use std::time::Duration;

use bson::Uuid;

use super::super::collections::naming;
use super::super::fencing_token::Counts;
use super::rounds::CRITICAL_SECTIONS_MAX;
use crate::core::error::{Code, Error};
use crate::core::routing::ShardId;
use crate::core::wire::{Timestamp, ValueBuf};

/// Why the copy is given up.
pub enum Failure {
    Differs(Vec<ValueBuf>),
    Busy,
    Flooded,
    Clash(Error),
    Unexpected(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Work {
    /// The next batch of the scan.
    Copy,
    /// Write a marker on the donor.
    Mark,
    /// The next batch of the donor's changes.
    ReadChanges,
    /// Replace the copies of these `_id`s by the donor's present documents, less those that the scan
    /// has yet to reach. The scan must then read afresh.
    Sync(Vec<ValueBuf>),
    /// Delete the copies of these `_id`s, and insert none.
    Evict(Vec<ValueBuf>),
    /// Compare the next batch of the range on both shards. The last one gives `Differing`.
    Verify,
    /// Compare these `_id`s again.
    Recheck(Vec<ValueBuf>),
    /// Store the checkpoint from which the copy can go on after a failure.
    Save,
    /// Read what the migration commit must record.
    Conclude,
}

#[derive(Debug)]
pub enum Outcome {
    Done,
    /// Other work on the collection is waiting.
    Interrupted,
    /// For each recipient, the collection's UUID there, and when it had nothing in the ranges.
    Prepared(Vec<(ShardId, Uuid, Timestamp)>),
    Copied {
        /// The `_id`s that collided in a unique index, and so weren't copied.
        dirty: Vec<ValueBuf>,
        is_last: bool,
        /// Whether the scan is at a position from which it can go on.
        may_pause: bool,
        /// The most bytes that it wrote to a shard which is also a donor.
        logged: i64,
    },
    Changed {
        dirty: Vec<ValueBuf>,
        has_marker: bool,
    },
    Collided(Error),
    Differing(Vec<ValueBuf>),
    Concluded(Conclusion),
}

/// What a migration commit records.
#[derive(Debug)]
pub struct Conclusion {
    /// How many documents each incoming range has.
    pub documents: Counts,
    /// The time of the last write on each recipient.
    pub min_cluster_times: Vec<(ShardId, Timestamp)>,
    /// The time of the donor's last marker.
    pub marked: Timestamp,
    pub sessions: Vec<(Uuid, i64)>,
}

impl Failure {
    /// `stays` says what is left as it was, and `to` where the copy is.
    pub fn into_error(self, stays: &str, to: &str, hold_limit: Duration) -> Error {
        let (code, cause) = match self {
            Failure::Differs(ids) => (
                Code::OPERATION_FAILED,
                format!(
                    "its copy on {to} differs in {}; make sure that no client writes to {to} directly, and move it again",
                    naming(&ids)
                ),
            ),
            Failure::Busy => (
                Code::OPERATION_FAILED,
                format!(
                    "its writes couldn't be drained and copied within {hold_limit:?} in any of {CRITICAL_SECTIONS_MAX} holds; \
                     raise hold_limit_ms, or move it when writes are fewer and transactions shorter"
                ),
            ),
            Failure::Flooded => (
                Code::OPERATION_FAILED,
                "clients change it faster than the changes can be copied; move it when the load is lower"
                    .to_owned(),
            ),
            Failure::Clash(error) => (
                Code::DUPLICATE_KEY,
                format!(
                    "a document clashes with one that {to} already has; if `shardgate check --repair` leaves both, give one of them another _id: {error}"
                ),
            ),
            Failure::Unexpected(event) => (Code::INTERNAL, format!("the mover got {event}")),
        };
        Error::new(code, format!("{stays}, whole: {cause}"))
    }
}

impl Work {
    pub fn name(&self) -> &'static str {
        match self {
            Work::Copy => "copy",
            Work::Mark => "mark",
            Work::ReadChanges => "read changes",
            Work::Sync(_) => "sync",
            Work::Evict(_) => "evict",
            Work::Verify => "verify",
            Work::Recheck(_) => "recheck",
            Work::Save => "save",
            Work::Conclude => "conclude",
        }
    }
}
