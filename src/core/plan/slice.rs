//! A `find` that reads only some of a collection's shards, so that a backup can read several at once.
//!
//! The slices of one version of a collection together have each document once, as a whole `find` has.

use super::planner::optional_count;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Collection, ShardId};
use crate::core::wire::{Doc, DocBuf};

/// The option of a `find` that names its slice.
pub const SLICE: &str = "shardgateSlice";

/// Of the shards that a `find` would go to, it has every `count`th, from the one at `index` on.
#[derive(Clone, Copy)]
pub struct Slice {
    pub index: u64,
    pub count: u64,
    /// The `version` in the collection's record, which each change of an owner raises.
    pub version: u64,
}

impl Slice {
    pub fn encode(self) -> DocBuf {
        raw! { "index" => self.index as i64, "count" => self.count as i64, "version" => self.version as i64 }
    }

    pub(super) fn parse(option: Doc) -> Result<Slice> {
        let number = |name| optional_count(option, name);
        match (number("index")?, number("count")?, number("version")?) {
            (Some(index), Some(count), Some(version)) if index < count => Ok(Slice { index, count, version }),
            _ => Err(Error::new(
                Code::BAD_VALUE,
                format!("{SLICE} needs a version, a count, and an index below that"),
            )),
        }
    }

    /// Keeps its own of the shards' commands.
    pub(super) fn cut(self, collection: &Collection, parts: &mut Vec<(ShardId, DocBuf)>) -> Result<()> {
        if collection.record.version.unsigned_abs() != self.version || (parts.len() as u64) < self.count {
            return Err(Slice::outdated());
        }
        *parts = parts.drain(..).skip(self.index as usize).step_by(self.count as usize).collect();
        Ok(())
    }

    pub(super) fn outdated() -> Error {
        let cause = format!("{SLICE} doesn't fit the collection's routing");
        Error::new(Code::STALE_ROUTING, format!("{cause}; read config.collections again, or leave it out"))
    }
}
