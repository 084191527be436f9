//! A copy's reads on one shard: a scan that can pause, and the changes that clients make meanwhile.

use serde::{Deserialize, Serialize};

use super::super::pace;
use super::access::{Batched, ChangeFeed, CopyAccess, Documents};
use crate::core::error::Result;
use crate::core::key::Key;
use crate::core::wire::{DOCUMENT_BYTES_MAX, DocBuf, List, ValueBuf};

pub struct Donor<L: CopyAccess> {
    pub source: L::Source,
    pub changes: L::Changes,
    pub has_marker: bool,
    pub frontier: Frontier,
    reading: Option<Reading<<L::Source as Documents>::Scan>>,
}

/// How far a scan has come.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Frontier {
    Start,
    /// All documents before this position have been given. It holds the position's values.
    At(DocBuf),
    End,
}

struct Reading<S> {
    scan: S,
    /// The documents at the last position that was read, which may have more.
    held: Vec<DocBuf>,
    /// Whether a new scan from the frontier would give nothing twice, and begin later than this one did.
    is_at_bound: bool,
}

impl<L: CopyAccess> Donor<L> {
    pub fn new(source: L::Source, changes: L::Changes, frontier: Frontier) -> Self {
        Donor { source, changes, has_marker: false, frontier, reading: None }
    }

    /// The next documents of the scan, which may be none.
    pub async fn next(&mut self) -> Result<Vec<DocBuf>> {
        if self.has_ended() {
            return Ok(Vec::new());
        }
        let from = self.frontier.position();
        let reading = self.reading.get_or_insert_with(|| Reading {
            scan: self.source.scan(from.as_ref()),
            held: Vec::new(),
            is_at_bound: false,
        });
        let Some(batch) = reading.scan.next_batch(self.changes.time()).await? else {
            self.frontier = Frontier::End;
            return Ok(self.reading.take().map(|reading| reading.held).unwrap_or_default());
        };
        reading.held.extend(batch);
        let Some(last) = reading.held.last() else { return Ok(Vec::new()) };
        let position = self.source.position(last)?;
        let is_earlier = |document: &DocBuf| self.source.position(document).is_ok_and(|own| own != position);
        let Some(earlier) = reading.held.iter().rposition(is_earlier) else {
            // One key can have more documents than memory holds. The scan can't pause among them.
            let bytes: usize = reading.held.iter().map(|document| document.bytes().len()).sum();
            let is_too_many = reading.held.len() > pace::MOST || bytes > DOCUMENT_BYTES_MAX;
            reading.is_at_bound &= !is_too_many;
            return Ok(if is_too_many { std::mem::take(&mut reading.held) } else { Vec::new() });
        };
        self.frontier = Frontier::At(position.values().collect::<List>().into_doc());
        reading.is_at_bound = true;
        Ok(reading.held.drain(..=earlier).collect())
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.frontier, Frontier::End)
    }

    pub fn may_pause(&self) -> bool {
        self.reading.as_ref().is_none_or(|reading| reading.is_at_bound)
    }

    /// Forgets what was read ahead. It may be older than a change that is being copied, and would undo that.
    pub fn pause(&mut self) {
        self.reading = None;
    }

    /// Whether the scan, once it goes on, will give this document as it is by then.
    pub fn will_give(&self, document: &DocBuf) -> Result<bool> {
        // In a group, a member's scan waits for those before it, while the rounds go on.
        let is_waiting = matches!(self.frontier, Frontier::Start) && self.reading.is_none();
        self.frontier.position().map_or(Ok(is_waiting), |from| self.source.will_meet(&from, document))
    }

    pub async fn read_dirty(&mut self) -> Result<Vec<ValueBuf>> {
        let dirty;
        (dirty, self.has_marker) = self.changes.read_dirty().await?;
        Ok(dirty)
    }
}

impl Frontier {
    fn position(&self) -> Option<Key> {
        if let Frontier::At(values) = self { Some(values.doc().values().collect()) } else { None }
    }
}
