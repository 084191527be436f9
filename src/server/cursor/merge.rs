//! Merges shards' batches into one stream, with skip and limit, as a state machine.

use std::cmp::Ordering;
use std::ops::Range;

use bytes::{Buf, Bytes};

use super::index_key;
use crate::core::error::{Error, Result};
use crate::core::key::compare;
use crate::core::plan::{MergeSpec, OWNED, SORT_KEY};
use crate::core::wire::{DOCUMENT_BYTES_MAX, Doc, DocBuf, Elements, Encode, List, Value, kind};

/// The size of a batch when the client gives no `batchSize`. It keeps a large merge small in memory.
const BATCH_BYTES: usize = 2 * 1024 * 1024;

/// A batch reserves room for up to this many buffered bytes, which saves a small one from growing in steps.
const RESERVED_BYTES_MAX: usize = 32 * 1024;

/// [`Merge::feed`] each source once, then [`Merge::fill`] batches, feeding the sources it asks for.
pub struct Merge {
    spec: MergeSpec,
    sources: Vec<Source>,
    /// The sources that have a document, sorted so that the one with the next document comes last.
    ready: Vec<usize>,
    /// The sources that have no document left, but whose cursors haven't ended.
    starved: Vec<usize>,
}

#[derive(Default)]
struct Source {
    /// What is left of the batch: the elements of an array.
    rest: Bytes,
    /// Where in `rest` the first document's sort key is.
    key: Range<usize>,
    is_last: bool,
}

/// A client's batch under construction.
pub struct Batch {
    pub documents: List,
    count_max: Option<usize>,
}

#[derive(Debug, PartialEq)]
pub enum Filled {
    Full,
    Ended,
    Needs(Vec<usize>),
}

impl Batch {
    pub fn new(count_max: Option<usize>) -> Self {
        Batch { documents: List::new(), count_max }
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        let bytes_max = if self.count_max.is_some() { DOCUMENT_BYTES_MAX } else { BATCH_BYTES };
        self.count_max.is_none_or(|max| self.documents.len() < max)
            && (self.documents.is_empty() || self.documents.size() + bytes <= bytes_max)
    }
}

impl Merge {
    pub fn new(spec: MergeSpec, sources: usize) -> Self {
        let starved = (0..sources).collect();
        Merge { spec, sources: (0..sources).map(|_| Source::default()).collect(), ready: Vec::new(), starved }
    }

    /// `batch` is an array of documents.
    pub fn feed(&mut self, source: usize, batch: &DocBuf, is_last: bool) -> Result<()> {
        self.starved.retain(|&starved| starved != source);
        let is_by_index = self.spec.index.is_some();
        let batch =
            if self.spec.needs_rework || is_by_index { &rework(batch.doc(), is_by_index) } else { batch };
        self.sources[source] =
            Source { rest: batch.bytes().slice_ref(batch.doc().iter().rest()), key: 0..0, is_last };
        self.enqueue(source)
    }

    pub fn buffered_bytes(&self) -> usize {
        self.sources.iter().map(|source| source.rest.len()).sum()
    }

    pub fn fill(&mut self, batch: &mut Batch) -> Result<Filled> {
        batch.documents.reserve(self.buffered_bytes().min(RESERVED_BYTES_MAX));
        loop {
            if self.spec.limit == Some(0) || (self.ready.is_empty() && self.starved.is_empty()) {
                return Ok(Filled::Ended);
            }
            // The next document may be one that a starved source hasn't sent.
            let is_later = |starved: usize, next: usize| self.spec.descending.is_empty() && starved > next;
            let next = self
                .ready
                .last()
                .filter(|&&next| self.starved.iter().all(|&starved| is_later(starved, next)));
            let Some(&next) = next else {
                return Ok(if batch.has_room(0) {
                    Filled::Needs(self.starved.clone())
                } else {
                    Filled::Full
                });
            };
            let source = &mut self.sources[next];
            let mut elements = Elements::resume(&source.rest);
            let document = elements.next().and_then(|element| element.value.as_doc()).ok_or_else(damaged)?;
            if !batch.has_room(document.bytes().len()) {
                return Ok(Filled::Full);
            }
            if self.spec.skip > 0 {
                self.spec.skip -= 1;
            } else {
                self.spec.limit = self.spec.limit.map(|limit| limit - 1);
                let key = source.rest.get(source.key.clone()).filter(|key| !key.is_empty());
                batch.documents.push(WithoutKey { document, key });
            }
            source.rest.advance(source.rest.len() - elements.rest().len());
            self.ready.pop();
            self.enqueue(next)?;
        }
    }

    /// How many documents may still be taken from any one source.
    pub fn wanted(&self) -> Option<u64> {
        self.spec.limit.map(|limit| limit.saturating_add(self.spec.skip))
    }

    fn enqueue(&mut self, index: usize) -> Result<()> {
        let source = &mut self.sources[index];
        let Some(head) = Elements::resume(&source.rest).next() else {
            self.starved.extend((!source.is_last).then_some(index));
            return Ok(());
        };
        if !self.spec.descending.is_empty() {
            let key = head
                .value
                .as_doc()
                .and_then(|document| document.get(SORT_KEY)?.as_array())
                .filter(|key| !key.is_empty())
                .ok_or_else(damaged)?;
            let start = key.bytes().as_ptr().addr() - source.rest.as_ptr().addr();
            source.key = start..start + key.bytes().len();
        }
        let at = self.ready.partition_point(|&other| self.order(other, index).is_gt());
        self.ready.insert(at, index);
        Ok(())
    }

    /// Ties go by source, so that the same query gives the same order.
    fn order(&self, a: usize, b: usize) -> Ordering {
        let key = |source: usize| {
            Doc::at(&self.sources[source].rest[self.sources[source].key.clone()]).unwrap_or(Doc::EMPTY)
        };
        compare_sort_keys(key(a), key(b), &self.spec.descending).then(a.cmp(&b))
    }
}

/// Drops the documents that their shard doesn't own, and gives each sort key the usual form.
fn rework(batch: Doc, is_by_index: bool) -> DocBuf {
    let key = |document| if is_by_index { Some(index_key(document)) } else { sort_key(document) };
    let owned = batch.docs().filter(|document| document.get(OWNED).is_none_or(Value::is_truthy));
    let reworked =
        owned.map(|document| document.without(&[OWNED, SORT_KEY]).put(SORT_KEY, key(document)).finish());
    reworked.collect::<List>().into_doc()
}

pub fn sort_key(document: Doc) -> Option<List> {
    let key = document.get(SORT_KEY)?;
    Some(key.as_array().map_or_else(|| list![key], |values| values.values().collect()))
}

pub fn compare_sort_keys(a: Doc, b: Doc, descending: &[bool]) -> Ordering {
    let field = |((a, b), &descending): ((Value, Value), &bool)| {
        if descending { compare(b, a) } else { compare(a, b) }
    };
    a.values()
        .zip(b.values())
        .zip(descending)
        .map(field)
        .find(|order| order.is_ne())
        .unwrap_or(Ordering::Equal)
}

/// A document with its sort key cut out. `key` lies within it.
struct WithoutKey<'a> {
    document: Doc<'a>,
    key: Option<&'a [u8]>,
}

impl Encode for WithoutKey<'_> {
    fn encode(&self, out: &mut Vec<u8>) -> Option<u8> {
        let Some(key) = self.key else { return self.document.encode(out) };
        let bytes = self.document.bytes();
        let value = key.as_ptr().addr() - bytes.as_ptr().addr();
        let cut = value - SORT_KEY.len() - 2..value + key.len();
        out.extend_from_slice(&((bytes.len() - cut.len()) as i32).to_le_bytes());
        out.extend_from_slice(&bytes[4..cut.start]);
        out.extend_from_slice(&bytes[cut.end..]);
        Some(kind::DOCUMENT)
    }
}

fn damaged() -> Error {
    Error::internal("a shard sent a document without its sort key")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Merges the shards' values, which arrive `step` at a time, into batches of `size`.
    fn merged(mut shards: Vec<Vec<i32>>, spec: MergeSpec, step: usize, size: usize) -> Vec<i32> {
        let is_sorted = !spec.descending.is_empty();
        let mut merge = Merge::new(spec, shards.len());
        let mut values = Vec::new();
        loop {
            let mut batch = Batch::new(Some(size));
            let mut filled = merge.fill(&mut batch).unwrap();
            while let Filled::Needs(sources) = filled {
                for source in sources {
                    let shard = &mut shards[source];
                    let sent = shard.drain(..step.min(shard.len()));
                    let sent = sent
                        .map(|v| raw! { "v" => v, SORT_KEY => is_sorted.then(|| list![v]), "after" => true });
                    merge.feed(source, &sent.collect::<List>().into_doc(), shard.is_empty()).unwrap();
                }
                filled = merge.fill(&mut batch).unwrap();
            }
            assert!(batch.documents.len() == size || filled == Filled::Ended);
            for document in batch.documents.into_doc().doc().docs() {
                values.push(document.int("v").unwrap() as i32);
                assert_eq!(document.to_buf(), raw! { "v" => values[values.len() - 1], "after" => true });
            }
            if filled == Filled::Ended {
                return values;
            }
        }
    }

    proptest! {
        #[test]
        fn it_equals_sorting_everything(
            mut shards in prop::collection::vec(prop::collection::vec(0..50, 0..30), 1..5),
            descending: bool, skip in 0u64..20, limit in prop::option::of(1u64..60), step in 1usize..9, size in 1usize..9,
        ) {
            let order = |values: &mut Vec<i32>| values.sort_by_key(|v| if descending { -v } else { *v });
            shards.iter_mut().for_each(order);
            let mut all = shards.concat();
            order(&mut all);
            let page: Vec<i32> = all.iter().copied().skip(skip as usize).take(limit.unwrap_or(999) as usize).collect();
            prop_assert_eq!(merged(shards.clone(), MergeSpec { descending: vec![descending], index: None, skip, limit, needs_rework: step == 3 }, step, size), page);

            prop_assert_eq!(merged(shards.clone(), MergeSpec::default(), step, size), shards.concat());
        }
    }
}
