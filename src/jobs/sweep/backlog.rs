//! Lists what a sweep must delete, in the order in which the shard stores it. In the order of a hashed
//! key, each document would dirty a page of its own.

use super::super::collections::{id_of, key_of, key_with_size, size_in};
use super::super::pace::{MOST, PAGE_BYTES};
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
    pub async fn new(source: &Source, documents: i64, time: Timestamp) -> Result<Self> {
        let fields =
            raw! { "projection" => key_with_size(&source.collection.pattern), "showRecordId" => true };
        let is_everywhere = documents > MOST as i64
            && documents * WHOLE_SCAN_SHARE
                >= size_of(&source.backend, source.collection.namespace()).await?.documents
            && source.stride(time).await? > PAGE_RECORDS;
        let stored = is_everywhere.then(|| source.scan_as_stored(&fields));
        Ok(Backlog { fields, stored, from: None, is_complete: false, listed: Vec::new(), taken: 0 })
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
        match &mut self.stored {
            Some(scan) => match scan.next(time).await {
                Ok(Some(documents)) => self.listed.extend(documents.iter().filter_map(Listed::of)),
                // A shard may forbid such scans, and the index serves too.
                Ok(None) | Err(_) => self.stored = None,
            },
            None if self.listed.is_empty() => self.read_index(source, ranges, time).await?,
            None => {}
        }
        for index in known.max(1)..self.listed.len() {
            let records = self.listed[index].record.abs_diff(self.listed[index - 1].record) as usize;
            let bytes = &mut self.listed[index].dirtied;
            *bytes = bytes.saturating_mul(records.max(1)).min(*bytes + 2 * PAGE_BYTES);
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
