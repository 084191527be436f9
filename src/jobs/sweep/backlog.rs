//! Picks the order of a sweep's deletes. In the order of a hashed key, each batch would dirty pages all
//! over the collection, which doubles the shard's work.

use super::super::batch_size::BatchSize;
use super::super::collections::id_of;
use crate::backend::Backend;
use crate::error::Result;
use crate::wire::{Builder, DocBuf, ValueBuf};

const IDS_MAX: i64 = 250_000;
const ID_BYTES_MAX: usize = 16 * 1024 * 1024;

/// `_id`s in the order in which the shard stores their documents. It is only a hint: the sweep looks
/// each up again, and ends with a scan that finds nothing.
#[derive(Default)]
pub struct Backlog {
    ids: Vec<ValueBuf>,
    taken: usize,
}

impl Backlog {
    /// Of the first documents that `find` gives.
    pub async fn read(backend: &Backend, database: &str, mut find: Builder) -> Result<Self> {
        let size = raw! { "batchSize" => 20_000 };
        find.put("projection", raw! { "_id" => 1 }).put("showRecordId", true).put("limit", IDS_MAX);
        let mut cursor = backend.open(database, find.extend(size.doc()).finish()).await?;
        let (mut records, mut bytes) = (Vec::new(), 0);
        while bytes < ID_BYTES_MAX
            && let Some(batch) = cursor.next(size.doc()).await?
        {
            for (id, document) in batch.iter().filter_map(|document| Some((id_of(document)?, document))) {
                bytes += id.value().bytes.len();
                records.push((record_of(document), id));
            }
        }
        records.sort_unstable_by_key(|(record, _)| *record);
        Ok(Backlog { ids: records.into_iter().map(|(_, id)| id).collect(), taken: 0 })
    }

    /// The next batch, or `None` once all are taken.
    pub fn take(&mut self, size: &BatchSize, bytes_max: usize) -> Option<Vec<ValueBuf>> {
        let batch = size.first(&self.ids[self.taken..], bytes_max, |id| id.value().bytes.len())?;
        self.taken += batch.len();
        Some(batch.to_vec())
    }
}

/// Whether a scan with `showRecordId` jumps about. In a random order, every other step goes back.
pub fn is_scattered(documents: &[DocBuf]) -> bool {
    let back = documents.windows(2).filter(|pair| record_of(&pair[1]) < record_of(&pair[0]));
    back.count() > documents.len() / 4
}

/// A clustered collection has no numbers for its records.
fn record_of(document: &DocBuf) -> Option<i64> {
    document.doc().int("$recordId")
}
