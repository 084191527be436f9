//! Compares the donors' documents with the recipients' copies, byte for byte.

use std::collections::HashMap;

use xxhash_rust::xxh3::xxh3_128;

use super::super::collections::id_of;
use super::Copy;
use super::access::{BatchWriter, Batched, ChangeFeed, CopyAccess, Documents};
use crate::core::error::Result;
use crate::core::key::Key;
use crate::core::routing::ShardId;
use crate::core::wire::{DocBuf, ValueBuf};

const DONOR: usize = 0;
const RECIPIENT: usize = 1;

/// A comparison under way, of all documents or of some `_id`s.
pub struct Reading<L: CopyAccess> {
    /// The streams that haven't ended.
    streams: Vec<Stream<<L::Source as Documents>::Scan>>,
    comparison: Comparison,
}

struct Stream<S> {
    side: usize,
    shard: ShardId,
    scan: S,
    last: Option<Key>,
}

/// Keeps only the documents that have no equal on the other side yet. Both sides come in nearly the
/// same order, so these are few while the side that is behind is read next.
#[derive(Default)]
struct Comparison {
    /// The donors' digests less the recipients'. Several shards may each have a document of one `_id`.
    unmatched: HashMap<ValueBuf, u128>,
    seen: [usize; 2],
}

impl<L: CopyAccess> Reading<L> {
    pub fn new(copy: &Copy<L>, ids: Option<&[ValueBuf]>) -> Self {
        let stream = |side, shard: &ShardId, source: &L::Source| {
            let scan = ids.map_or_else(|| source.scan(None), |ids| source.lookup(ids));
            Stream { side, shard: *shard, scan, last: None }
        };
        let copies = copy.recipients.iter().map(|(shard, to)| stream(RECIPIENT, shard, &to.source));
        let originals = copy.donors.iter().map(|(shard, from)| stream(DONOR, shard, &from.source));
        Reading { streams: copies.chain(originals).collect(), comparison: Comparison::default() }
    }

    /// Reads on where it is furthest behind, so that few documents wait for their match. False at the end.
    pub async fn advance(&mut self, copy: &Copy<L>) -> Result<bool> {
        let lead =
            |&index: &usize| (self.comparison.seen[self.streams[index].side], &self.streams[index].last);
        let Some(index) = (0..self.streams.len()).min_by_key(lead) else { return Ok(false) };
        let stream = &mut self.streams[index];
        let (source, time, recipient) = match stream.side {
            DONOR => (&copy.donors[&stream.shard].source, copy.donors[&stream.shard].changes.time(), None),
            _ => {
                let recipient = &copy.recipients[&stream.shard];
                (&recipient.source, recipient.batches.time(), Some(recipient))
            }
        };
        let Some(documents) = stream.scan.next_batch(time).await? else {
            self.streams.remove(index);
            return Ok(true);
        };
        stream.last = documents.last().map(|last| source.position(last)).transpose()?.or(stream.last.take());
        let mut copied = Vec::with_capacity(documents.len());
        for document in documents {
            let key = source.key_of(&copy.target.pattern, &document)?;
            let is_copied = recipient
                .map_or_else(|| copy.destinations.get(&key).is_some(), |to| to.ranges.get(&key).is_some());
            copied.extend(is_copied.then_some(document));
        }
        self.comparison.add(stream.side, &copied);
        Ok(true)
    }

    pub fn differing(self) -> Vec<ValueBuf> {
        self.comparison.differing()
    }
}

impl Comparison {
    fn add(&mut self, side: usize, documents: &[DocBuf]) {
        self.seen[side] += documents.len();
        for (id, document) in documents.iter().filter_map(|document| Some((id_of(document)?, document))) {
            let digest = xxh3_128(document.bytes());
            let signed = if side == DONOR { digest } else { digest.wrapping_neg() };
            let balance = self.unmatched.remove(&id).unwrap_or(0).wrapping_add(signed);
            if balance != 0 {
                self.unmatched.insert(id, balance);
            }
        }
    }

    fn differing(self) -> Vec<ValueBuf> {
        self.unmatched.into_keys().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_extra_and_changed_documents_differ_in_any_order() {
        let mut comparison = Comparison::default();
        let document = |id: i32, value: f64| raw! { "_id" => id, "v" => value };
        comparison.add(DONOR, &[document(1, 1.1), document(2, 0.0), document(3, 0.0)]);
        comparison.add(RECIPIENT, &[document(4, 0.0), document(3, 0.0), document(1, 1.2), document(5, 0.0)]);
        comparison.add(DONOR, &[document(4, 0.0)]);
        let mut differing = comparison.differing();
        differing.sort();
        assert_eq!(differing, [1, 2, 5].map(ValueBuf::new));
    }
}
