//! Lists what a sweep must delete, in the order in which the shard stores it. In the order of a hashed
//! key, each document would dirty a page of its own. In a large collection, the stored order does that to
//! the key's index instead, so each stretch of the collection is then taken in the order of the key.

use super::super::collections::{id_of, key_of, key_with_size, size_in};
use super::super::pace::{MOST, PAGE_BYTES, Pace};
use super::super::scan::{PAGE_RECORDS, Scan, Source, WHOLE_SCAN_SHARE, record_of};
use super::super::size_of;
use crate::error::{Error, Result};
use crate::key::{Key, RangeMap};
use crate::wire::{DocBuf, Timestamp, ValueBuf};

/// So many are sorted at a time.
const IDS_MAX: usize = 250_000;
const ID_BYTES_MAX: usize = 16 * 1024 * 1024;

/// The sweep looks each document up again, since its `_id` may have come to mean another.
pub struct Backlog {
    fields: DocBuf,
    /// A scan of the whole collection, while it lasts. The key's index then shows what is left.
    stored: Option<Scan>,
    /// How many bytes of that scan's pages are sorted by the key at a time, if any are.
    stretch: usize,
    /// Where the scan of the index goes on. From its start it would wade through the deleted entries.
    from: Option<Key>,
    is_complete: bool,
    listed: Vec<Listed>,
    taken: usize,
}

pub struct Listed {
    pub id: ValueBuf,
    record: i64,
    /// How much of the collection's pages its delete dirties, beyond what the one before it does.
    pub dirtied: usize,
}

impl Backlog {
    /// `documents` is about how many the ranges have.
    pub async fn new(source: &Source, documents: i64, pace: &Pace, time: Timestamp) -> Result<Self> {
        let fields =
            raw! { "projection" => key_with_size(&source.collection.pattern), "showRecordId" => true };
        let (mut stored, mut stretch) = (None, 0);
        if documents > MOST as i64 {
            let all = size_of(&source.backend, source.collection.namespace()).await?.documents;
            if documents * WHOLE_SCAN_SHARE >= all && source.scatter(time).await?.stride > PAGE_RECORDS {
                stored = Some(source.scan_as_stored(&fields));
                stretch = if pace.needs_sorting(all) { pace.kept_bytes() } else { 0 };
            }
        }
        Ok(Backlog { fields, stored, stretch, from: None, is_complete: false, listed: Vec::new(), taken: 0 })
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
        if self.stored.is_some() {
            self.read_stored(source, time).await;
        } else if self.listed.is_empty() {
            self.read_index(source, ranges, time).await?;
            count_pages(&mut self.listed);
        }
        Ok(())
    }

    async fn read_stored(&mut self, source: &Source, time: Timestamp) {
        let (mut stretch, mut bytes) = (Vec::new(), 0);
        while let Some(scan) = &mut self.stored {
            // A shard may forbid such scans, and the index serves too.
            let Ok(Some(documents)) = scan.next(time).await else {
                self.stored = None;
                break;
            };
            let mut listed = Vec::from_iter(documents.iter().filter_map(Listed::of));
            count_pages(&mut listed);
            bytes += listed.iter().map(|listed| listed.dirtied).sum::<usize>();
            let keys = documents.iter().map(|document| source.collection.pattern.key_of(document.doc()).ok());
            stretch.extend(keys.zip(listed));
            if documents.is_empty() || bytes >= self.stretch || stretch.len() >= IDS_MAX {
                break;
            }
        }
        // A batch can reach every page of a sorted stretch, so one with larger documents keeps its order.
        if bytes <= 2 * self.stretch {
            stretch.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
        }
        self.listed.extend(stretch.into_iter().map(|(_, listed)| listed));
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

/// Raises each document's own bytes by those that lie between it and the one before, up to a page.
fn count_pages(listed: &mut [Listed]) {
    for index in 1..listed.len() {
        let records = listed[index].record.abs_diff(listed[index - 1].record) as usize;
        let bytes = &mut listed[index].dirtied;
        *bytes = bytes.saturating_mul(records.max(1)).min(*bytes + 2 * PAGE_BYTES);
    }
}

impl Listed {
    fn of(document: &DocBuf) -> Option<Listed> {
        Some(Listed { id: id_of(document)?, record: record_of(document), dirtied: size_in(document) })
    }
}
