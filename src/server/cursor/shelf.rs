//! Keeps documents in order until they are wanted: the first in memory, and the rest in the temporary file.

use std::collections::VecDeque;
use std::sync::Arc;

use tokio::task::spawn_blocking;

use super::ahead::ReadAhead;
use super::spool::Page;
use crate::core::error::{Error, Result};
use crate::core::wire::{Doc, DocBuf, Encode, List, Timestamp};

/// Documents gather up to this size before they go on.
const BATCH_BYTES: usize = 128 * 1024;

pub struct Shelf {
    common: Arc<ReadAhead>,
    memory_max: usize,
    file_max: usize,
    /// Arrays of documents. Then come the `pages`, and then those in `open`.
    batches: VecDeque<DocBuf>,
    pages: VecDeque<Page>,
    open: List,
    /// How many bytes have been put on it.
    pub bytes: usize,
    /// The latest time at which a shard has read the documents.
    pub operation_time: Option<Timestamp>,
}

impl Shelf {
    pub(super) fn new(common: Arc<ReadAhead>, memory_max: usize, file_max: usize) -> Self {
        let (batches, pages, open) = Default::default();
        Shelf { common, memory_max, file_max, batches, pages, open, bytes: 0, operation_time: None }
    }

    /// Declines if the file has no room. As for a cursor, that is half of what the others leave.
    pub async fn push(&mut self, document: impl Encode) -> Result<()> {
        self.open.push(document);
        if self.open.size() < BATCH_BYTES {
            return Ok(());
        }
        let batch = std::mem::take(&mut self.open).into_doc();
        self.bytes += batch.bytes().len();
        if self.bytes <= self.memory_max {
            self.batches.push_back(batch);
            return Ok(());
        }
        let (common, bytes, file_max) = (self.common.clone(), self.bytes, self.file_max);
        let store =
            move || Some(common.spool().filter(|spool| bytes < spool.room(file_max))?.store(batch.doc()));
        self.pages.extend(spawn_blocking(store).await.map_err(Error::internal)?.ok_or_else(Error::declined)?);
        Ok(())
    }

    /// Takes an array of the next documents off it, and tells whether they are the last.
    pub async fn pop(&mut self) -> Result<(DocBuf, bool)> {
        if let Some(batch) = self.batches.pop_front() {
            return Ok((batch, false));
        }
        let Some(page) = self.pages.pop_front() else {
            return Ok((std::mem::take(&mut self.open).into_doc(), true));
        };
        let bytes =
            spawn_blocking(move || page.read()).await.map_err(Error::internal)?.map_err(Error::internal)?;
        let (mut batch, mut rest) = (List::new(), &bytes[..]);
        while !rest.is_empty() {
            let document = Doc::at(rest).ok_or_else(|| Error::internal("the temporary file is damaged"))?;
            batch.push(document);
            rest = &rest[document.bytes().len()..];
        }
        Ok((batch.into_doc(), false))
    }

    pub(super) fn buffered_bytes(&self) -> usize {
        self.batches.iter().map(|batch| batch.bytes().len()).sum::<usize>() + self.open.size()
    }
}
