//! Lists what a range deletion must delete, in the order in which the shard stores it. In the order of a hashed
//! key, each document would dirty a page of its own.

use std::collections::VecDeque;

use super::super::collections::{id_of, key_of, key_with_size, size_in};
use super::super::pace::{MOST, PAGE_BYTES};
use super::super::scan::{PAGE_RECORDS, Scan, Source, WHOLE_SCAN_SHARE, record_of};
use super::super::{size_of, stripes};
use crate::cluster::context::Cluster;
use crate::core::error::{Error, Result};
use crate::core::key::{Key, KeyRange, RangeMap};
use crate::core::routing::ShardId;
use crate::core::wire::{DocBuf, Timestamp, ValueBuf};

/// At most this many `_id`s are sorted at a time.
const IDS_MAX: usize = 250_000;
const ID_BYTES_MAX: usize = 16 * 1024 * 1024;
/// What an entry of the index of `_id` takes in the cache.
const ENTRY_BYTES: usize = 64;

/// The range deletion looks each document up again, since its `_id` may have come to mean another.
pub struct Backlog {
    fields: DocBuf,
    /// A scan of the whole collection for each stripe that is still to do. The key's index then shows what is left.
    stored: VecDeque<Scan>,
    /// Where the scan of the index goes on. From its start it would wade through the deleted entries.
    from: Option<Key>,
    is_complete: bool,
    /// Whether the part of the key's index that is worked on at a time is no more than a batch may pin.
    is_key_index_bounded: bool,
    /// Whether neighbours in the index of `_id` are stored side by side, so that a batch changes few of its pages.
    is_id_index_in_order: bool,
    listed: Vec<Listed>,
    taken: usize,
}

pub struct Listed {
    pub id: ValueBuf,
    record: i64,
    /// How much of the collection and of the index of `_id` its delete dirties, beyond what the one before it does.
    pub dirtied: usize,
}

impl Backlog {
    /// Each range comes with about how many documents it has.
    pub async fn new(
        cluster: &Cluster,
        (source, shard): (&Source, ShardId),
        ranges: Vec<(KeyRange, i64)>,
        time: Timestamp,
    ) -> Result<Self> {
        let fields =
            raw! { "projection" => key_with_size(&source.collection.pattern), "showRecordId" => true };
        let mut backlog = Backlog {
            fields,
            stored: VecDeque::new(),
            from: None,
            is_complete: false,
            is_key_index_bounded: false,
            is_id_index_in_order: false,
            listed: Vec::new(),
            taken: 0,
        };
        let documents: i64 = ranges.iter().map(|(_, documents)| documents).sum();
        let Some(index) = source.index().filter(|_| documents > MOST as i64) else { return Ok(backlog) };
        let all = size_of(&source.backend, source.collection.namespace()).await?.documents;
        let fitting = stripes::stripe_entries(cluster, &source.collection, shard, shard).await?;
        let mut at_once = documents.min(IDS_MAX as i64);
        if documents * WHOLE_SCAN_SHARE >= all && source.stride(time).await? > PAGE_RECORDS {
            let entries = fitting.max(all / WHOLE_SCAN_SHARE);
            let pieces = stripes::cut(&source.backend, index, ranges, entries).await?;
            let scan = |stripe: Vec<KeyRange>| source.scan_as_stored(&stripe, &backlog.fields);
            backlog.stored = stripes::pack(pieces, entries).into_iter().map(scan).collect();
            // The index serves if a scan fails.
            at_once = at_once.max(documents.min(entries));
        }
        backlog.is_key_index_bounded = stripes::parts(at_once, fitting) == 1;
        let whole = vec![source.collection.pattern.full_range()];
        let by_id = Source::new(cluster, &source.collection, shard, whole, false).await?;
        backlog.is_id_index_in_order = by_id.stride(time).await? <= PAGE_RECORDS;
        Ok(backlog)
    }

    /// How many of the collection's indexes a batch needn't count beyond [`Listed::dirtied`].
    pub fn counted_indexes(&self, source: &Source) -> usize {
        let is_apart = source.index().is_some_and(|(index, _)| index.name() != "_id_");
        usize::from(self.is_id_index_in_order) + usize::from(self.is_key_index_bounded && is_apart)
    }

    pub fn rest(&self) -> &[Listed] {
        &self.listed[self.taken..]
    }

    pub fn take(&mut self, count: usize) {
        self.taken += count;
    }

    /// Whether the ranges have nothing but [`Backlog::rest`].
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// Lists some more, or none if that takes long. It sees what a majority had at `time`.
    pub async fn refill<T>(&mut self, source: &Source, ranges: &RangeMap<T>, time: Timestamp) -> Result<()> {
        self.listed.drain(..std::mem::take(&mut self.taken));
        let known = self.listed.len();
        match self.stored.front_mut() {
            Some(scan) => match scan.next(time).await {
                Ok(Some(documents)) => self.listed.extend(documents.iter().filter_map(Listed::of)),
                Ok(None) => _ = self.stored.pop_front(),
                // A shard may forbid such scans, and the index serves too.
                Err(_) => self.stored.clear(),
            },
            None if self.listed.is_empty() => self.read_index(source, ranges, time).await?,
            None => {}
        }
        for index in known.max(1)..self.listed.len() {
            let records = self.listed[index].record.abs_diff(self.listed[index - 1].record) as usize;
            // Where `_id`s are stored in no order, every other step goes down, and each is to another page.
            let jumps = Key::of(self.listed[index].id.value()) < Key::of(self.listed[index - 1].id.value());
            let bytes = &mut self.listed[index].dirtied;
            *bytes = bytes.saturating_mul(records.max(1)).min(*bytes + 2 * PAGE_BYTES);
            if self.is_id_index_in_order {
                *bytes +=
                    if jumps { 2 * PAGE_BYTES } else { records.min(PAGE_BYTES / ENTRY_BYTES) * ENTRY_BYTES };
            }
        }
        Ok(())
    }

    async fn read_index<T>(&mut self, source: &Source, ranges: &RangeMap<T>, time: Timestamp) -> Result<()> {
        let (mut scan, mut bytes) = (source.scan_with(self.from.as_ref(), &self.fields), 0);
        while self.listed.len() < IDS_MAX && bytes < ID_BYTES_MAX && !self.is_complete {
            let documents = scan.next(time).await?;
            self.is_complete = documents.is_none();
            for document in documents.iter().flatten() {
                if ranges.get(&key_of(&source.collection.pattern, document.doc(), &source.backend)?).is_none()
                {
                    return Err(Error::internal(
                        "the shard's index and the proxy disagree on which keys are in the range",
                    ));
                }
                bytes += document.bytes().len();
                self.listed.extend(Listed::of(document));
            }
            if let Some(last) = documents.iter().flatten().next_back() {
                self.from = Some(source.position(last)?);
            }
        }
        self.listed.sort_unstable_by_key(|listed| listed.record);
        Ok(())
    }
}

impl Listed {
    fn of(document: &DocBuf) -> Option<Listed> {
        Some(Listed { id: id_of(document)?, record: record_of(document), dirtied: size_in(document) })
    }
}
